"""The ASGI app."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

from starlette.requests import Request
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

import ciel
from ciel_bridges.serving import BearerTokens
from ciel_server import _console
from ciel_server._api.table import ENDPOINTS
from ciel_server._http import endpoints
from ciel_server._http.authentication import HostFunction, TokenSignIn
from ciel_server._http.protection import Protected, is_callback
from ciel_server._pages import Pages
from ciel_server._service import Service, ledger_of
from ciel_server._signals import draining_first

if TYPE_CHECKING:
    from ciel_server._runs.temporal import TemporalRuns

Answer = ciel.Caller | Awaitable[ciel.Caller | None] | None
Authenticate = Callable[[Request], Answer]
Restore = Callable[[ciel.Caller], Answer]


def app(
    agent: ciel.Agent,
    *,
    authenticate: Authenticate | None = None,
    restore: Restore | None = None,
    temporal: Any = None,
) -> App:
    """Return an ASGI app that serves an agent at any mount path, without lifespan wiring.

    Sending a message again with the same id and text gives the same answer, and resumes a run that
    had failed. Attachments must be sent as data, since the server fetches no URL. A tool's progress
    is the custom event `ciel.progress` in AG-UI, and the transient part `data-progress` in the AI
    SDK. In that SDK, `part.approval.descriptor` describes an approval, and a message's
    `metadata.ciel` has the `runId`, the `status` and all that is `pending`.

    With tokens, a person pastes theirs into the console or opens `/sign-in?token=TOKEN`. The cookie
    then holds it for 14 days. Without `public_url`, a sign-in to another service works only if the
    request's host is loopback, or stands in `allowed_hosts` without a wildcard.

    Args:
        agent: An agent with a ledger.
        authenticate: A sync or async function from a Starlette request to a `ciel.Caller`, or to
            None for a stranger. Without it, callers send the bearer tokens of `[[mcp.tokens]]`.
        restore: A sync or async function that is asked before a run is resumed after a decision.
            It gets the requester as stored, and returns that user's `Caller` of today, with roles
            and `deps`. If it returns None, the run does not go on.
        temporal: A `ciel_temporal.Client`, to hand the runs to workers. A `[temporal]` table in
            the config has the same effect.
    """
    ledger_of(agent)
    if authenticate is not None:
        return App(agent, HostFunction(authenticate, "authenticate"), restore, temporal)
    if not (tokens := BearerTokens(agent.toolbox)).are_set_up:
        raise ciel.ConfigError(
            "Nobody could sign in. Pass authenticate=, or add [[mcp.tokens]] to the config."
        )
    return App(agent, TokenSignIn(tokens.verify), restore, temporal)


class App:
    """What `ciel_server.app` returns. It serves one event loop at a time."""

    __module__ = "ciel_server"

    def __init__(
        self,
        _agent: ciel.Agent,
        _authenticate: Any,
        _restore: Restore | None,
        _temporal: Any,
    ) -> None:
        restore = None if _restore is None else HostFunction(_restore, "restore")
        temporal = _temporal_runs(_agent, _temporal)
        if restore and temporal:
            raise ciel.ConfigError(
                "On Temporal the workers resume runs, so restore= would never be asked. "
                "Change a waiting run's roles with Client.resume(roles=)."
            )
        service = Service(_agent, _authenticate, restore, temporal)
        routes = [*endpoints.routes(service, ENDPOINTS), *_console.routes(Pages(service))]
        self._service = service
        self._router = Router(routes, redirect_slashes=False, lifespan=self.lifespan)
        self._protected = Protected(self._router, service.settings, _console.error_page)
        self._watching: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await Router(lifespan=self.lifespan)(scope, receive, send)
            return
        self._start()
        # With an "app" in the scope, the router raises its 404 and 405, which then become JSON.
        own_scope = {"app": self, **scope}
        if is_callback(scope):
            scope["query_string"] = b""  # The server's access log reads it from here afterwards.
        await self._protected(own_scope, receive, send)

    @contextlib.asynccontextmanager
    async def lifespan(self, _app: object = None) -> AsyncIterator[None]:
        """Optional, for a host that mounts the app: resume runs before its first request."""
        self._service.runner.is_draining = self._service.changes.is_closed = False
        self._start()
        try:
            yield
        finally:
            await self._drain()
            if watching := self._watching:
                watching.cancel()
                await asyncio.wait([watching])

    def _start(self) -> None:
        watching = self._watching
        if watching is None or watching.done() or watching.get_loop().is_closed():
            # The empty context keeps one request's trace out of everything that follows.
            self._watching = asyncio.create_task(self._watch(), context=contextvars.Context())

    async def _watch(self) -> None:
        with draining_first(self._drain):
            await self._service.watcher.keep_watching()

    async def _drain(self) -> None:
        await self._service.runner.drain(self._service.settings.drain_seconds)
        self._service.changes.close()


def _temporal_runs(agent: ciel.Agent, client: Any) -> TemporalRuns | None:
    if client is None and "temporal" not in agent.toolbox.config.plugins:
        return None
    from ciel_server._runs.temporal import TemporalRuns

    return TemporalRuns(agent, client)
