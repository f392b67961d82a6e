"""Serving many clients over streamable HTTP."""

import contextlib
import json
import sys
from collections.abc import AsyncIterator, Iterable
from typing import Any

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import ciel
from ciel.runtime import ResourcePool
from ciel_bridges._serve.authentication import Authenticator
from ciel_bridges._serve.in_flight import InFlight
from ciel_bridges._serve.limits import TimedClient, too_many
from ciel_bridges._serve.network import is_loopback, serve_asgi
from ciel_bridges._serve.server import MAX_MESSAGE_BYTES, Request, server_for
from ciel_bridges._serve.settings import ServeSettings

SESSION_IDLE_SECONDS = 30 * 60
_CALLER = "ciel.caller"


def mcp_app(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: str | None = None,
    user: str | None = None,
    roles: Iterable[str] | None = None,
    deps: Any = None,
    name: str = "ciel",
    max_body_bytes: int = MAX_MESSAGE_BYTES,
) -> ASGIApp:
    """Return an ASGI app that serves a toolbox at any mount path, without lifespan wiring.

    With `[[mcp.tokens]]` or a `ciel_token_verifier` plugin, each request's bearer token names its
    tenant, user and roles. Without them, the app serves the caller that is given here, and only
    to clients on this machine. Tools get `deps` unless the token's `Caller` brings its own.

    A session belongs to the tenant, user and roles that opened it. If a token's roles change, its
    session answers 404, and the client must open a new one. Each request and stream holds a file
    descriptor, so set `ulimit -n` to match the limits of `[mcp]`.

    A return hint other than `str` or `None` becomes the tool's `outputSchema`, with a value that is
    not an object under `result`. An error result's `_meta` has `ciel/error_kind`. For a call that
    waits, it also has `ciel/approval_id`, or `ciel/sign_in_id` and `ciel/connection`, and
    `ciel/pending` lists the nested calls that wait.
    """
    caller = ciel.Caller(tenant_id, user=user, roles=roles, deps=deps)
    return _App(toolbox, Authenticator(toolbox, caller), name, max_body_bytes)


def serve_http(
    toolbox: ciel.Toolbox,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    tenant_id: str | None = None,
    user: str | None = None,
    roles: Iterable[str] | None = None,
    deps: Any = None,
    name: str = "ciel",
    max_body_bytes: int = MAX_MESSAGE_BYTES,
) -> None:
    """Serve `mcp_app` at `/mcp` until interrupted. The address is printed to standard error."""
    caller = ciel.Caller(tenant_id, user=user, roles=roles, deps=deps)
    authenticator = Authenticator(toolbox, caller)
    if not authenticator.has_authentication:
        if not is_loopback(host):
            raise ciel.ConfigError(
                f"Without authentication, anyone who reaches {host!r} could run these tools. "
                "Add [[mcp.tokens]] to the config, or serve on 127.0.0.1."
            )
        toolbox.all_tools(tenant_id=tenant_id)  # A wrong tenant stops the start.
    app = _App(toolbox, authenticator, name, max_body_bytes)
    serve_asgi(
        Router([Route("/mcp", app)], lifespan=app.lifespan),
        host=host,
        port=port,
        on_listening=lambda url: print(f"Serving MCP at {url}/mcp", file=sys.stderr),
    )


class _App:
    def __init__(
        self, toolbox: ciel.Toolbox, authenticator: Authenticator, name: str, max_body_bytes: int
    ) -> None:
        if max_body_bytes < 1:
            raise ValueError(f"max_body_bytes must be at least 1, not {max_body_bytes}.")
        self._authenticator = authenticator
        self._settings = ServeSettings.of(toolbox.config)
        limit = self._settings.requests_per_tenant
        self._requests, self._streams = InFlight(limit), InFlight(limit // 2)
        # A call of 2025-11-25 goes on after its request has ended, so calls are counted too.
        self._server = server_for(toolbox, name, _caller_of, InFlight(limit))
        self._max_body_bytes = max_body_bytes
        self._origins = authenticator.origin_check(self._settings.allowed_origins)
        # A mounted app hears no lifespan events, so a tenant's first request starts its table of
        # sessions. No table closes to make room for another tenant's.
        self._pool = ResourcePool(idle_seconds=SESSION_IDLE_SECONDS, max_idle=sys.maxsize)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await Router(lifespan=self.lifespan)(scope, receive, send)
            return
        refusal = await self._origins.validate_request(HttpRequest(scope))
        caller = refusal or await self._authenticator.authenticate(scope)
        if not isinstance(caller, ciel.Caller):
            await caller(scope, receive, send)
            return
        is_stream = scope["method"] == "GET"
        in_flight = self._streams if is_stream else self._requests
        with contextlib.ExitStack() as counted:
            if counted.enter_context(in_flight.entering(caller.tenant_id)):
                client = TimedClient(receive, send, counted.close, is_stream=is_stream)
                await self._serve(caller, scope, client)
                await client.finish()
                return
        if is_stream:  # A client goes on without the stream, on which Ciel sends nothing.
            refusal = Response(status_code=405, headers={"Allow": "POST, DELETE"})
        else:
            refusal = too_many(
                f"This tenant has {self._requests.limit:,} requests in flight. Try again later."
            )
        await refusal(scope, receive, send)

    async def _serve(self, caller: ciel.Caller, scope: Scope, client: TimedClient) -> None:
        is_full = False

        async def send(message: Message) -> None:
            nonlocal is_full
            is_full = is_full or message.get("status") == 503  # The SDK's table has no room.
            if not is_full:
                await client.send(message)

        # The SDK lets only the `user` who opened a session use it.
        user = AuthenticatedUser(AccessToken(token="", client_id=_session_owner(caller), scopes=[]))
        scope = {**scope, "user": user, _CALLER: caller}
        async with self._pool.lease(caller.tenant_id, self._sessions) as sessions:
            await sessions.handle_request(scope, client.receive, send)
        if is_full:
            refusal = too_many(
                f"This tenant has {self._settings.sessions_per_tenant:,} open sessions. Close one "
                "with DELETE, or wait until one has been idle for 30 minutes."
            )
            await refusal(scope, client.receive, client.send)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        yield
        await self._pool.aclose()

    @contextlib.asynccontextmanager
    async def _sessions(self) -> AsyncIterator[StreamableHTTPSessionManager]:
        sessions = StreamableHTTPSessionManager(
            self._server,
            session_idle_timeout=SESSION_IDLE_SECONDS,
            max_request_body_size=self._max_body_bytes,
            max_sessions=self._settings.sessions_per_tenant,
        )
        async with sessions.run():
            yield sessions


def _session_owner(caller: ciel.Caller) -> str:
    """Identify who may use a session. `deps` is left out, since it may differ in each request.

    A caller whose roles have changed must open a new session, and so lists its tools again.
    """
    return json.dumps([caller.tenant_id, caller.user, sorted(caller.roles)])


def _caller_of(request: Request) -> ciel.Caller:
    """Return the caller that this very request was authenticated as."""
    assert request.request is not None
    caller: ciel.Caller = request.request.scope[_CALLER]
    return caller
