"""Finding an MCP server's OAuth settings, and registering a client there. The rules:

1. The operator names the MCP server. Every other address comes from a document, and is untrusted.
2. Each document must be about what was asked for: this resource (RFC 9728), and this issuer
   (RFC 8414). Otherwise one server could collect the tokens that are meant for another.
3. Every address uses https. Only a server on loopback may name plain http, and only on loopback.
4. A server at a public address may name only public addresses. That is checked at connect time.
5. An outage raises `ciel.ToolUnavailable`, and a lasting fault raises `ciel.ToolError`.
"""

import asyncio
import contextlib
import json
import re
import socket
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

import attrs
import httpx2

import ciel
from ciel.runtime import ThreadPool
from ciel_http import HttpSettings, guarded_transport
from ciel_ledger._connections.settings import is_loopback

MOST_SECONDS = 30
MAX_DOCUMENT_BYTES = 256 * 1024
MAX_TEXT = 2048
MAX_SCOPES = 200
_MOST_REDIRECTS = 3
SECRET_METHODS = ("client_secret_basic", "client_secret_post")
_SCOPE = re.compile(r"[!#-\[\]-~]{1,256}")
# A scheme's name, or a parameter with a quoted or a bare value.
_CHALLENGE_PART = re.compile(r'([^\s,="]++)(?:\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^\s,]*+)))?')

Document = dict[str, Any]


@attrs.frozen(kw_only=True)
class AuthorizationServer:
    """Where and how to get a token for one MCP server.

    Attributes:
        authorize_url: It is None if the server issues tokens only for client credentials.
        resource: The value of `resource` in every authorization and token request (RFC 8707).
        scopes: The scopes to ask for now.
        known_scopes: Those, and the others that the MCP server may ask for later.
        sends_issuer: The server promises an `iss` in its redirects (RFC 9207).
        public_only: Requests to these addresses must go through `transport_for(True)`.
    """

    issuer: str
    authorize_url: str | None
    token_url: str
    registration_url: str | None
    revocation_url: str | None
    resource: str
    scopes: tuple[str, ...]
    known_scopes: tuple[str, ...]
    auth_methods: tuple[str, ...]
    accepts_client_metadata_url: bool
    sends_issuer: bool
    public_only: bool


@attrs.frozen(kw_only=True)
class RegisteredClient:
    """What a server has issued. `secret_expires_at` is a Unix time, or None for never."""

    client_id: str
    client_secret: str | None = attrs.field(repr=False)
    auth_method: str
    secret_expires_at: float | None = None


class _Answer(NamedTuple):
    status: int
    document: Document | None


async def discover(
    resource_url: str, challenge: str | None = None, *, for_user: bool = True
) -> AuthorizationServer:
    """Return the OAuth settings of an MCP server.

    Args:
        challenge: The server's WWW-Authenticate header. Without it, the server is asked for one.
        for_user: A person will sign in, so the server must offer a sign-in with PKCE.
    """
    url = _checked_url(resource_url, "The MCP server's url", allows_http=True)
    async with _failing_as(f"The OAuth settings of {_origin(url)} could not be read."):
        public_only = await _is_public(url)
        async with _client(public_only) as http:
            parameters = _bearer_parameters(challenge or await _challenge_of(http, url))
            about = await _read_resource(http, url, parameters.get("resource_metadata"))
            if about is None:
                metadata = await _read_older_server(http, url)
            else:
                metadata = await _read_issuer(http, _issuer_in(about, url))
        if for_user:
            _require_sign_in_with_pkce(metadata)
        return _server_of(url, about or {}, metadata, parameters, for_user, public_only)


async def register(server: AuthorizationServer, redirect_uri: str) -> RegisteredClient:
    """Register Ciel as a client of a server (RFC 7591)."""
    advice = "Register a client there, and give its client_id in the connection's table."
    async with _failing_as(f"Ciel could not register with {server.issuer}."):
        methods = [method for method in (*SECRET_METHODS, "none") if method in server.auth_methods]
        if server.registration_url is None or not methods:
            raise ciel.ToolError(f"It offers no registration that Ciel can use. {advice}")
        request = {
            "client_name": "Ciel",
            "application_type": "native" if is_loopback(httpx2.URL(redirect_uri).host) else "web",
            "redirect_uris": [redirect_uri],
            "grant_types": ["authorization_code", "refresh_token"],
            "response_types": ["code"],
            "token_endpoint_auth_method": methods[0],
        }
        if server.known_scopes:
            request["scope"] = " ".join(server.known_scopes)
        async with (
            _client(server.public_only) as http,
            http.stream("POST", server.registration_url, json=request) as response,
        ):
            status, document = await _answer_of(response)
        if status not in (200, 201) or document is None:
            code = _quoted(document["error"]) if document and "error" in document else "no client"
            raise ciel.ToolError(f"It answered HTTP {status} with {code}. {advice}")
        return _client_of(document, methods[0])


def challenge_scopes(challenge: str | None) -> tuple[str, ...]:
    """Return the scopes that a WWW-Authenticate header asks for."""
    return _scopes(_bearer_parameters(challenge).get("scope", "").split())


def needs_more_scope(challenge: str | None) -> bool:
    """Tell whether a WWW-Authenticate header says that a valid token has too few rights."""
    return _bearer_parameters(challenge).get("error") == "insufficient_scope"


def is_outage(status: int) -> bool:
    """Tell whether an HTTP status means that the same request may succeed later."""
    return status >= 500 or status in (408, 429)


def transport_for(
    public_only: bool,
) -> contextlib.AbstractAsyncContextManager[httpx2.AsyncBaseTransport]:
    """Open the transport for a discovered server. It never reaches a cloud's metadata."""
    return guarded_transport(HttpSettings(allow_private=not public_only))


# Reading the documents


async def _challenge_of(http: httpx2.AsyncClient, url: httpx2.URL) -> str | None:
    """Ask without a token. Some servers let anyone open a session, so this asks for the tools."""
    listing = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    accept = {"accept": "application/json, text/event-stream"}
    for method, body in (("POST", listing), ("GET", None)):
        async with _following(http, method, url, json=body, headers=accept) as response:
            if response.status_code not in (404, 405):  # The older transport begins with a GET.
                return ", ".join(response.headers.get_list("www-authenticate")) or None
    return None


async def _read_resource(
    http: httpx2.AsyncClient, url: httpx2.URL, named: str | None
) -> Document | None:
    """Return the MCP server's own metadata, or None for a server of 2025-03-26, which has none."""
    root = f"{_origin(url)}/.well-known/oauth-protected-resource"
    places = [root + _path(url), root]
    if named:
        places.insert(0, str(_checked_url(named, "Its resource_metadata", is_loopback(url.host))))
    about = await _first_document(http, places)
    if about is None and named:
        raise ciel.ToolError("There is no JSON document at the resource_metadata that it names.")
    if about is not None and not _covers(about.get("resource"), url):
        raise ciel.ToolError(
            f"They are for the resource {_quoted(about.get('resource'))}, which is not this "
            "server. Check its url."
        )
    return about


def _covers(resource: object, url: httpx2.URL) -> bool:
    """Tell whether a resource is this server, or a path above it at the same origin."""
    try:
        named = _checked_url(resource, "", allows_http=True)
    except ciel.ToolError:
        return False
    return _origin(named) == _origin(url) and f"{_path(url)}/".startswith(f"{_path(named)}/")


def _issuer_in(about: Document, url: httpx2.URL) -> str:
    issuers = _texts(about.get("authorization_servers"))
    if not issuers:
        raise ciel.ToolError("They name no authorization server.")
    _checked_url(issuers[0], "Its authorization server", is_loopback(url.host))
    return issuers[0]


async def _read_issuer(http: httpx2.AsyncClient, issuer: str) -> Document:
    origin, path = _origin(httpx2.URL(issuer)), _path(httpx2.URL(issuer))
    places = [
        f"{origin}/.well-known/oauth-authorization-server{path}",
        f"{origin}/.well-known/openid-configuration{path}",
        f"{origin}{path}/.well-known/openid-configuration",
    ]
    metadata = await _first_document(http, places)
    if metadata is None:
        raise ciel.ToolError(f"Its authorization server {_quoted(issuer)} has no metadata.")
    # Many libraries add a slash to a bare origin, and both spellings have the same metadata.
    spellings = [issuer] if path else [issuer.rstrip("/"), issuer.rstrip("/") + "/"]
    if metadata.get("issuer") not in spellings:
        raise ciel.ToolError(
            f"The metadata of {_quoted(issuer)} is for another issuer, "
            f"{_quoted(metadata.get('issuer'))}."
        )
    return metadata


async def _read_older_server(http: httpx2.AsyncClient, url: httpx2.URL) -> Document:
    """A server of 2025-03-26 is its own issuer, and that version fixes its default paths."""
    origin = _origin(url)
    metadata = await _first_document(http, [f"{origin}/.well-known/oauth-authorization-server"])
    if metadata is None:
        return {
            "issuer": origin,
            "authorization_endpoint": f"{origin}/authorize",
            "token_endpoint": f"{origin}/token",
            "registration_endpoint": f"{origin}/register",
            "code_challenge_methods_supported": ["S256"],
            "token_endpoint_auth_methods_supported": [*SECRET_METHODS, "none"],
        }
    issuer = _checked_url(metadata.get("issuer"), "Its issuer", is_loopback(url.host))
    if _origin(issuer) != origin:  # Only the issuer itself may say where its endpoints are.
        return await _read_issuer(http, metadata["issuer"])
    return metadata


def _require_sign_in_with_pkce(metadata: Document) -> None:
    if not metadata.get("authorization_endpoint"):
        raise ciel.ToolError("Its authorization server has no page on which to sign in.")
    if "S256" not in _texts(metadata.get("code_challenge_methods_supported")):
        raise ciel.ToolError("Its authorization server does not offer PKCE with S256.")


def _server_of(
    url: httpx2.URL,
    about: Document,
    metadata: Document,
    parameters: dict[str, str],
    for_user: bool,
    public_only: bool,
) -> AuthorizationServer:
    def endpoint(key: str) -> str:
        return str(_checked_url(metadata.get(key), f"Its {key}", is_loopback(url.host)))

    def optional(key: str) -> str | None:
        return endpoint(key) if metadata.get(key) else None

    supported = _scopes(_texts(about.get("scopes_supported")))
    scopes = _scopes(parameters.get("scope", "").split()) or supported
    # Alone, this scope would take the place of the server's default scopes.
    if scopes and for_user and "offline_access" in _texts(metadata.get("scopes_supported")):
        scopes = _scopes([*scopes, "offline_access"])
    methods = _texts(metadata.get("token_endpoint_auth_methods_supported"))
    return AuthorizationServer(
        issuer=metadata["issuer"],
        authorize_url=optional("authorization_endpoint"),
        token_url=endpoint("token_endpoint"),
        registration_url=optional("registration_endpoint"),
        revocation_url=optional("revocation_endpoint"),
        resource=about.get("resource") or _origin(url) + _path(url),
        scopes=scopes,
        known_scopes=_scopes([*scopes, *supported]),
        auth_methods=tuple(methods[:20]) or SECRET_METHODS[:1],
        accepts_client_metadata_url=metadata.get("client_id_metadata_document_supported") is True,
        sends_issuer=metadata.get("authorization_response_iss_parameter_supported") is True,
        public_only=public_only,
    )


def _client_of(document: Document, requested_method: str) -> RegisteredClient:
    client_id, secret = document.get("client_id"), document.get("client_secret") or None
    if not _texts([client_id]) or not (secret is None or _texts([secret])):
        raise ciel.ToolError("Its answer has no client_id and client_secret that can be used.")
    method = document.get("token_endpoint_auth_method") or requested_method
    if secret is None or method == "none":
        secret, method = None, "none"
    elif method not in SECRET_METHODS:
        raise ciel.ToolError(f"It demands the authentication method {_quoted(method)}.")
    expiry = document.get("client_secret_expires_at")
    return RegisteredClient(
        client_id=str(client_id),
        client_secret=secret,
        auth_method=method,
        secret_expires_at=expiry if secret and type(expiry) is int and 0 < expiry < 2**40 else None,
    )


# Requests


@contextlib.asynccontextmanager
async def _failing_as(what: str) -> AsyncIterator[None]:
    """Set the deadline, and begin each error with what has failed."""
    try:
        async with asyncio.timeout(MOST_SECONDS):
            yield
    except TimeoutError:
        raise ciel.ToolUnavailable(f"{what} It took over {MOST_SECONDS} s.") from None
    except (httpx2.HTTPError, OSError) as error:
        # The error's own text may quote an address, and so a key in its query.
        raise ciel.ToolUnavailable(f"{what} A request failed: {type(error).__name__}.") from None
    except ciel.ToolUnavailable as error:
        raise ciel.ToolUnavailable(f"{what} {error}") from None
    except (ciel.ToolError, httpx2.InvalidURL, UnicodeError) as error:
        raise ciel.ToolError(f"{what} {error}") from None


async def _is_public(url: httpx2.URL) -> bool:
    with contextlib.closing(ThreadPool(1)) as thread:
        answers = await thread.run(socket.getaddrinfo, url.raw_host, None, type=socket.SOCK_STREAM)
    return any(HttpSettings().allows_address(str(answer[4][0])) for answer in answers)


@contextlib.asynccontextmanager
async def _client(public_only: bool) -> AsyncIterator[httpx2.AsyncClient]:
    # A compressed body could unpack to far more than the limit.
    headers = {"accept": "application/json", "accept-encoding": "identity"}
    async with transport_for(public_only) as transport:
        yield httpx2.AsyncClient(
            transport=transport, headers=headers, timeout=MOST_SECONDS, trust_env=False
        )


@contextlib.asynccontextmanager
async def _following(
    http: httpx2.AsyncClient, method: str, url: httpx2.URL, **options: Any
) -> AsyncIterator[httpx2.Response]:
    """Open a response. Only redirects within the origin are followed."""
    for redirects in range(_MOST_REDIRECTS + 1):
        async with http.stream(method, url, **options) as response:
            target = response.next_request and response.next_request.url
            if not target or _origin(target) != _origin(url) or redirects == _MOST_REDIRECTS:
                yield response
                return
        url = target


async def _first_document(http: httpx2.AsyncClient, places: list[str]) -> Document | None:
    for place in dict.fromkeys(places):
        async with _following(http, "GET", httpx2.URL(place)) as response:
            status, document = await _answer_of(response)
        if status == 200 and document is not None:
            return document
    return None


async def _answer_of(response: httpx2.Response) -> _Answer:
    status = response.status_code
    if is_outage(status):  # An outage must not look like a missing document.
        raise ciel.ToolUnavailable(f"{_origin(response.url)} answered HTTP {status}.")
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) > MAX_DOCUMENT_BYTES:
            if response.is_success and body.lstrip().startswith(b"{"):
                raise ciel.ToolError(f"{_origin(response.url)} sent a document of over 256 KiB.")
            return _Answer(status, None)  # A site's own page may stand at any path.
    try:
        document = json.loads(body)
    except (ValueError, RecursionError):
        return _Answer(status, None)
    return _Answer(status, document if isinstance(document, dict) else None)


# Untrusted values


def _bearer_parameters(challenge: str | None) -> dict[str, str]:
    """Return the parameters of the Bearer scheme in a header that may list several schemes."""
    found: dict[str, str] = {}
    is_bearer = False
    for part in _CHALLENGE_PART.finditer((challenge or "")[: MAX_TEXT * 4]):
        name, quoted, bare = part.groups()
        if quoted is None and bare is None:
            is_bearer = name.lower() == "bearer"
        elif is_bearer:
            value = bare if quoted is None else re.sub(r"\\(.)", r"\1", quoted)
            found.setdefault(name.lower(), value)
    return found


def _checked_url(value: object, what: str, allows_http: bool) -> httpx2.URL:
    """Return a URL that uses https, or else plain http on loopback if that is allowed."""
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        if isinstance(value, str) and _texts([value]) and not re.search(r"[\s\\#]", value):
            url = httpx2.URL(value)
            is_plain = url.scheme == "http" and allows_http and is_loopback(url.host)
            is_whole = url.host and not url.userinfo and 0 < (url.port or 1) < 65_536
            if is_whole and (url.scheme == "https" or is_plain):
                return url
    raise ciel.ToolError(f"{what} must be an https address without a user or a fragment.")


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def _path(url: httpx2.URL) -> str:
    return url.raw_path.decode().partition("?")[0].rstrip("/")


def _texts(values: object) -> list[str]:
    """Return the items of a list that are short, printable text."""
    items = values if isinstance(values, list) else []
    return [v for v in items if isinstance(v, str) and 0 < len(v) <= MAX_TEXT and v.isprintable()]


def _scopes(names: list[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(_SCOPE.fullmatch, names)))[:MAX_SCOPES]


def _quoted(value: object) -> str:
    return ascii(value[:200]) if isinstance(value, str) else "none"
