"""One tenant's, or one user's, connection to one MCP server. The rules:

1. The connection lives on one event loop, and requests may come from any loop.
2. A server that has stopped or is wedged is started again by the next request. A call that may
   have reached a server is never repeated.
3. After a failed start, calls fail at once for a pause that doubles. A listing never waits for
   that pause, because the core already backs off between listings.
4. A call carries the token that it was given, and every other request the latest one. A refused
   token ends its session, and starts no pause, since the core comes back with another.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

import httpx2
from mcp import Client, ConnectionClosedError, SessionNotFoundError

import ciel
from ciel_bridges._consume import failures
from ciel_bridges._consume.changes import ListChanges
from ciel_bridges._consume.config import Server
from ciel_bridges._consume.content import error_kind_of, result_of
from ciel_bridges._consume.exchange import Exchange
from ciel_bridges._consume.http import HttpTransport
from ciel_bridges._consume.listing import RemoteList, read_list
from ciel_bridges._consume.reader import MessageReader
from ciel_bridges._consume.session import Session
from ciel_bridges._consume.stdio import StdioTransport
from ciel_bridges._consume.transport import Transport

T = TypeVar("T")

FIRST_PAUSE = 1.0
LONGEST_PAUSE = 60.0


class McpConnection:
    """Lists and calls the tools of one server. It connects on the first request."""

    def __init__(
        self, server: Server, changes: ListChanges, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.server = server
        self.changes = changes
        self._title = f"The MCP server {server.name!r}"
        self._config = server.config
        self._loop = loop
        self._token: str | None = None
        self._awaits_sign_in = False
        self._session: Session | None = None
        self._open_sessions: set[Session] = set()
        self._announced: Session | None = None
        self._failed_at: float | None = None  # It is set while the latest start has failed.
        self._pause = FIRST_PAUSE

    async def list_tools(self, token: str | None) -> RemoteList:
        self._token = token
        return await self._on_own_loop(self._list_tools())

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        context: ciel.Context,
        *,
        read_only: bool,
        token: str | None = None,
    ) -> ciel.ToolResult:
        self._token = token
        exchange = Exchange(token)
        try:
            call = self._call(exchange, name, arguments, context, read_only=read_only)
            return await self._on_own_loop(call)
        except asyncio.CancelledError:
            # The core has cancelled this task, and waits briefly to hear how far the call got.
            exchange.is_abandoned = True
            if not exchange.was_sent:
                raise ciel.ToolUnavailable(f"{self._title} did not get the call.") from None
            with contextlib.suppress(RuntimeError):  # The connection's loop has ended.
                self._loop.call_soon_threadsafe(exchange.on_abandoned)
            if read_only:
                raise
            what = f"{self._title} was told to cancel it, but may have carried it out."
            return failures.unknown_outcome(what, read_only=False)

    async def close(self) -> None:
        """Stop the server. Only the connection's own loop may call this."""
        sessions = list(self._open_sessions)
        for session in sessions:
            session.end()
        await asyncio.gather(*(session.task for session in sessions), return_exceptions=True)

    async def _on_own_loop(self, request: Coroutine[Any, Any, T]) -> T:
        """Await a request from any loop. A cancelled caller cancels it, and leaves at once."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(request, self._loop))

    async def _list_tools(self, *, may_retry: bool = True) -> RemoteList:
        session, client = await self._connect()
        if client is None:
            raise ciel.ToolUnavailable(f"{self._title} did not start. {session.failure}")
        changes_seen = self.changes.count
        try:
            found = await read_list(session, client, self._config.start_timeout, self.server.limits)
        except ciel.TokenRejected:
            session.retire()
            raise
        except Exception as error:
            is_forgotten = isinstance(error, SessionNotFoundError)
            # A server may be too busy to list its tools, and need not be replaced for that.
            if is_forgotten or not session.running_calls:
                session.retire()
            if not (is_forgotten and may_retry):
                reason = session.explain(error)
                raise ciel.ToolError(f"{self._title} did not list its tools. {reason}") from None
            return await self._list_tools(may_retry=False)
        found.changes_seen = changes_seen
        return found

    async def _call(
        self,
        exchange: Exchange,
        name: str,
        arguments: dict[str, Any],
        context: ciel.Context,
        *,
        read_only: bool,
    ) -> ciel.ToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            context.progress(progress, total, message)

        for _ in range(2):
            session, client = await self._connect(respects_pause=True)
            if client is None:
                reason = context.error_text(session.failure)
                raise ciel.ToolUnavailable(f"{self._title} did not start. {reason}")
            try:
                with session.calling(exchange):
                    await client.call_tool(name, arguments, progress_callback=report)
            except SessionNotFoundError:
                # A restarted server rejects the request unread, so sending it again is safe.
                exchange.was_sent = False
                session.retire()
                continue
            except Exception as error:
                if exchange.rejection:
                    session.retire()
                    raise exchange.rejection from None
                reason = session.explain(error)
                if self._spoils_session(exchange, error):
                    session.retire()
                return failures.result_of_failure(
                    self._title, exchange, error, reason, context, read_only=read_only
                )
            what = f"{self._title} sent a result that could not be read."
            self._note_sign_in(exchange.result or {})
            result = result_of(exchange.result or {})
            return result or failures.unknown_outcome(what, read_only=read_only)
        raise ciel.ToolUnavailable(
            f"The tool did not run. {self._title} keeps losing its sessions."
        )

    def _note_sign_in(self, result: dict[str, Any]) -> None:
        """A server that is Ciel has more tools after a sign-in, and does not announce them."""
        was_waiting = self._awaits_sign_in
        self._awaits_sign_in = error_kind_of(result) == "sign_in_pending"
        if was_waiting and not self._awaits_sign_in:
            self.changes.announce()

    def _spoils_session(self, exchange: Exchange, error: Exception) -> bool:
        if self._config.command or self._config.type == "sse":
            return isinstance(error, ConnectionClosedError)
        # Many servers answer 400 for a session that they have forgotten. A pool runs out when a
        # server leaves the streams of cancelled calls open.
        is_stuck = isinstance(error.__cause__, httpx2.PoolTimeout) or not exchange.was_sent
        # A session may belong to an account that the user has since exchanged for another.
        is_foreign = exchange.status == 403 and exchange.token is not None
        return exchange.status == 400 or is_stuck or is_foreign

    async def _connect(self, *, respects_pause: bool = False) -> tuple[Session, Client | None]:
        """Return a session, which is started if need be. It has no client if it did not start."""
        if self._session:
            await self._session.wait_for_check()
        session = self._session
        if session is None or not (session.is_usable or (respects_pause and self._is_pausing())):
            session = self._start_session()
        await session.wait_until_started()
        if session.rejection:
            raise ciel.TokenRejected(challenge=session.rejection.challenge)
        if session.client and session is not self._announced:
            self._announced = session
            self.changes.announce()  # A server that has started again may have other tools.
        return session, session.client

    def _is_pausing(self) -> bool:
        return self._failed_at is not None and time.monotonic() < self._failed_at + self._pause

    def _start_session(self) -> Session:
        if self._session:
            self._session.retire()
        self._pause = min(self._pause * 2, LONGEST_PAUSE) if self._failed_at else FIRST_PAUSE
        self._failed_at = None
        session = self._session = Session(self._config, self._new_transport, self.changes.announce)
        session.start(on_end=functools.partial(self._forget, session))
        self._open_sessions.add(session)
        return session

    def _forget(self, session: Session) -> None:
        self._open_sessions.discard(session)
        if session is self._session and session.client is None and not session.rejection:
            self._failed_at = time.monotonic()

    def _new_transport(self, reader: MessageReader) -> Transport:
        if self.server.isolation:
            from ciel_bridges._consume.sandboxed import SandboxedTransport

            return SandboxedTransport(self.server, reader)
        if self._config.command:
            return StdioTransport(self.server, reader)
        return HttpTransport(self.server, reader, lambda: self._token)
