"""What every request passes first: the checks of Host and Origin, and the security headers."""

import ipaddress
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ciel_server._http.responses import error_response
from ciel_server._refusals import Refusal, refusal_for
from ciel_server._settings import Settings

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; "
    "font-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'"
)
_HEADERS = {
    b"content-security-policy": CONTENT_SECURITY_POLICY.encode(),
    b"x-content-type-options": b"nosniff",
    b"x-frame-options": b"DENY",
    b"referrer-policy": b"same-origin",
    b"cross-origin-opener-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
    b"cache-control": b"no-store",
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?", re.ASCII)
_READS = ("GET", "HEAD", "OPTIONS")
_CALLBACK = re.compile(r".*/connect/[^/]+/callback")


def base_of(request: Request) -> str:
    """Return the path under which the app is mounted, without a trailing slash."""
    return str(request.scope.get("root_path", "")).rstrip("/")


def is_callback(scope: Scope) -> bool:
    """Tell whether a provider sends a user back with this request, whose query is then secret."""
    return scope["method"] == "GET" and _CALLBACK.fullmatch(scope["path"]) is not None


class Protected:
    """Wraps the routes. It also turns every exception into a response that tells no secret."""

    def __init__(
        self, routes: ASGIApp, settings: Settings, error_page: Callable[[str, Refusal], Response]
    ) -> None:
        self._routes = routes
        self._error_page = error_page
        self._hosts = [*settings.allowed_hosts]
        if settings.public_url:
            self._hosts.append(urlsplit(settings.public_url).hostname or "")
        origins = [re.escape(origin).replace(r"\*", r"\d+") for origin in settings.allowed_origins]
        self._origins = re.compile("|".join(origins) or "(?!)", re.IGNORECASE)
        self._app: ASGIApp = self._check_and_route
        if origins:
            self._app = CORSMiddleware(
                self._app,
                allow_origin_regex=f"(?i){self._origins.pattern}",
                allow_methods=["GET", "POST"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["Retry-After"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _check_and_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal has_started
            if message["type"] == "http.response.start":
                has_started, own = True, list(message.get("headers", ()))
                if is_callback(scope):  # Even the page's own files would get the code as referrer.
                    own.append((b"referrer-policy", b"no-referrer"))
                names = {name for name, _ in own}
                added = [header for header in _HEADERS.items() if header[0] not in names]
                message = {**message, "headers": own + added}
            await send(message)

        try:
            self._check(scope)
            await self._routes(scope, receive, send_with_headers)
        except ClientDisconnect:
            pass
        except Exception as error:
            is_starlettes = isinstance(error, HTTPException)
            refusal = _without_detail(error) if is_starlettes else refusal_for(error)
            if not has_started:
                await self._response_to(Request(scope), refusal)(scope, receive, send_with_headers)

    def _response_to(self, request: Request, refusal: Refusal) -> Response:
        if request.headers.get("sec-fetch-dest") == "document":  # A person will read it.
            return self._error_page(base_of(request), refusal)
        return error_response(refusal)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        host = headers.get("host", "").lower()
        # A load balancer asks for the health route under any name, and that route tells nothing.
        is_health = scope["path"].removeprefix(scope.get("root_path", "")) == "/health"
        if not is_health and not _is_allowed_host(host, self._hosts, scope):
            raise Refusal(
                400, "This host name is not served. Add it to allowed_hosts under [server]."
            )
        origin = headers.get("origin")
        if (origin is not None and self._origins.fullmatch(origin)) or is_callback(scope):
            is_foreign = False
        elif site := headers.get("sec-fetch-site"):
            # A link from another site may open a page, but its scripts and forms may do nothing.
            is_plain_read = origin is None and scope["method"] in _READS
            is_foreign = site not in ("same-origin", "none") and not is_plain_read
        else:
            is_foreign = origin is not None and origin.lower().partition("://")[2] != host
        if is_foreign:
            raise Refusal(
                403, "This origin is not allowed. Add it to allowed_origins under [server]."
            )
        # No form can send this type, and no foreign script can without asking first.
        media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
        if scope["method"] == "POST" and media_type != "application/json":
            raise Refusal(415, "Send a JSON body, with the header Content-Type: application/json.")


def _is_allowed_host(host: str, allowed: Sequence[str], scope: Scope) -> bool:
    """Refuse the names that anybody can point at this server, as in DNS rebinding."""
    if not (match := _HOST.fullmatch(host)):
        return False
    name = match[1] or match[2]
    listens_as, _ = scope.get("server") or ("", 0)
    if name in ("localhost", listens_as) or any(fnmatchcase(name, each) for each in allowed):
        return True
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _without_detail(error: Exception) -> Refusal:
    status: int = getattr(error, "status_code", 500)
    messages = {404: "There is nothing at this path.", 405: "This path does not take that method."}
    return Refusal(status, messages.get(status, "The request was refused."))
