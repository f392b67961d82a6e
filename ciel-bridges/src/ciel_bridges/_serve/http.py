"""Serving many clients over streamable HTTP."""

import contextlib
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Iterator

import uvicorn
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

import ciel
from ciel.runtime import ResourcePool
from ciel_bridges._serve.gate import Gate, is_loopback
from ciel_bridges._serve.server import MAX_MESSAGE_BYTES, Request, server_for
from ciel_bridges._serve.tokens import Caller

SESSION_IDLE_SECONDS = 30 * 60
_SHUTDOWN_SECONDS = 5
_CALLER = "ciel.caller"


def mcp_app(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: str | None = None,
    name: str = "ciel",
    max_body_bytes: int = MAX_MESSAGE_BYTES,
) -> ASGIApp:
    """An ASGI app that serves a toolbox wherever it is mounted. It needs no lifespan wiring.

    With `[[mcp.tokens]]` or a `ciel_token_verifier` plugin, each request's bearer token names its
    tenant and user. Without, it serves `tenant_id`, and only to clients on this machine.
    """
    return _App(toolbox, Gate(toolbox, tenant_id), name, max_body_bytes)


def serve_http(
    toolbox: ciel.Toolbox,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    tenant_id: str | None = None,
    name: str = "ciel",
    max_body_bytes: int = MAX_MESSAGE_BYTES,
) -> None:
    """Serve `mcp_app` at `/mcp` until interrupted. The address is printed to standard error."""
    gate = Gate(toolbox, tenant_id)
    if not gate.has_authentication:
        if not is_loopback(host):
            raise ciel.ConfigError(
                f"Without authentication, anyone who reaches {host!r} could run these tools. "
                "Add [[mcp.tokens]] to the config, or serve on 127.0.0.1."
            )
        toolbox.tools(tenant_id=tenant_id)  # A wrong tenant stops the start.
    app = _App(toolbox, gate, name, max_body_bytes)
    settings = uvicorn.Config(
        Router([Route("/mcp", app)], lifespan=app.lifespan),
        log_level="warning",
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(settings)
    with _listen(host, port) as listener, _surviving_termination(server):
        address = f"[{host}]" if ":" in host else host
        print(f"Serving MCP at http://{address}:{listener.getsockname()[1]}/mcp", file=sys.stderr)
        server.run([listener])


@contextlib.contextmanager
def _surviving_termination(server: uvicorn.Server) -> Iterator[None]:
    """Uvicorn raises SIGTERM again when it has stopped, which would leave resources unclosed."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            earlier = signal.signal(signal.SIGTERM, server.handle_exit)
            stack.callback(signal.signal, signal.SIGTERM, earlier)
        yield


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        problem = f"Cannot listen on {host!r}, port {port}: {error}. Choose another address."
        raise ciel.ConfigError(problem) from None
    # Connections inherit this. Without it, each reply waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _App:
    def __init__(self, toolbox: ciel.Toolbox, gate: Gate, name: str, max_body_bytes: int) -> None:
        if max_body_bytes < 1:
            raise ValueError(f"max_body_bytes must be at least 1, not {max_body_bytes}.")
        self._gate = gate
        self._server = server_for(toolbox, name, _caller_of)
        self._max_body_bytes = max_body_bytes
        # A mounted app hears no lifespan events, so the first request starts the sessions' task.
        self._pool = ResourcePool(idle_seconds=SESSION_IDLE_SECONDS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await Router(lifespan=self.lifespan)(scope, receive, send)
            return
        caller = await self._gate.admit(scope)
        if not isinstance(caller, Caller):
            await caller(scope, receive, send)
            return
        # The SDK lets only the `user` who opened a session use it.
        user = AuthenticatedUser(AccessToken(token="", client_id=repr(caller), scopes=[]))
        async with self._pool.lease("sessions", self._sessions) as sessions:
            await sessions.handle_request({**scope, "user": user, _CALLER: caller}, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object) -> AsyncIterator[None]:
        yield
        await self._pool.aclose()

    @contextlib.asynccontextmanager
    async def _sessions(self) -> AsyncIterator[StreamableHTTPSessionManager]:
        sessions = StreamableHTTPSessionManager(
            self._server,
            security_settings=self._gate.host_rules(),
            session_idle_timeout=SESSION_IDLE_SECONDS,
            max_request_body_size=self._max_body_bytes,
        )
        async with sessions.run():
            yield sessions


def _caller_of(request: Request) -> Caller:
    assert request.request is not None
    caller: Caller = request.request.scope[_CALLER]
    return caller
