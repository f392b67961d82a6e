"""Finding out who sent a request. Whatever goes wrong here refuses the request."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from urllib.parse import quote, unquote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

import ciel
from ciel.runtime import ThreadPool
from ciel_bridges.serving import BearerTokens
from ciel_server._http.protection import base_of
from ciel_server._refusals import Refusal, log

CallerFunction = Callable[..., "ciel.Caller | Awaitable[ciel.Caller | None] | None"]
Verify = Callable[[str], Awaitable[ciel.Caller | None]]

HOST_SECONDS = 10
_HOST_THREADS = 64
_COOKIE_SECONDS = 14 * 24 * 3600


class HostFunction:
    """A function of the host, sync or async, that returns a `Caller` or None."""

    def __init__(self, function: CallerFunction, name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name}= is a function that returns a ciel.Caller or None.")
        self._function = function
        self._name = name
        self._is_async = inspect.iscoroutinefunction(function)
        self._threads = ThreadPool(_HOST_THREADS, name=f"ciel-{name}")

    async def __call__(self, argument: object) -> ciel.Caller | None:
        try:
            async with asyncio.timeout(HOST_SECONDS):
                if self._is_async:
                    answer = self._function(argument)
                else:
                    answer = await self._threads.run(self._function, argument)
                caller = await answer if inspect.isawaitable(answer) else answer
        except Exception as error:
            # A FastAPI dependency says "no" in this way.
            if isinstance(error, HTTPException) and error.status_code in (401, 403):
                return None
            # Only its type: the message may quote a credential.
            log.error("%s= raised %s.", self._name, type(error).__name__)
            raise _unchecked() from None
        if caller is not None and not isinstance(caller, ciel.Caller):
            kind = type(caller).__name__
            log.error("%s= must return a ciel.Caller or None, not %s.", self._name, kind)
            raise _unchecked()
        return caller


class TokenSignIn:
    """Authenticates by a token: in the `Authorization` header, or in the console's cookie.

    The cookie holds the token itself, so it works in every process and ends when the token does.
    """

    def __init__(self, verify: Verify) -> None:
        self._verify = verify

    async def __call__(self, request: Request) -> ciel.Caller | None:
        if credentials := request.headers.getlist("authorization"):
            token = BearerTokens.in_header(credentials)
        else:
            token = unquote(request.cookies.get(_cookie_name(request), ""))
        return await self._caller_of(token) if token else None

    async def sign_in(self, token: str, request: Request, response: Response) -> bool:
        """Set the cookie if the token is valid, and tell whether it is."""
        is_valid = await self._caller_of(token) is not None
        if is_valid:
            _set_cookie(request, response, quote(token, safe=""), _COOKIE_SECONDS)
        return is_valid

    def sign_out(self, request: Request, response: Response) -> None:
        _set_cookie(request, response, "", 0)

    async def _caller_of(self, token: str) -> ciel.Caller | None:
        try:
            return await self._verify(token)
        except ciel.PluginError:
            raise _unchecked() from None


def _unchecked() -> Refusal:
    return Refusal(503, "Your sign-in could not be checked. Try again later.", retry_after=5)


def _cookie_name(request: Request) -> str:
    # A browser shares cookies between the ports of a host, so two servers would overwrite them.
    port = request.headers.get("host", "").rpartition(":")[2]
    return f"ciel_token_{port}" if port.isdecimal() else "ciel_token"


def _set_cookie(request: Request, response: Response, value: str, seconds: int) -> None:
    # Behind a proxy that ends TLS, only the browser's own headers may show the scheme.
    schemes = [request.scope["scheme"], request.headers.get("x-forwarded-proto")]
    response.set_cookie(
        _cookie_name(request),
        value,
        max_age=seconds,
        path=quote(base_of(request)) or "/",
        secure="https" in schemes or request.headers.get("origin", "").startswith("https:"),
        httponly=True,
        samesite="lax",
    )
