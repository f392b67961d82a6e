"""One run of a server's program, or one session with its URL. The rules:

1. The SDK's client lives in a task of its own, since the task that enters it must exit it.
2. A session that is retired takes no new call, and ends when its running calls have ended.
3. After a call has timed out, the server is asked for a sign of life, and new calls wait for it.
   A server that gives none is wedged. So is one that lets several calls in a row time out.
"""

import asyncio
import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

from mcp import Client, ConnectionClosedError, MCPError
from mcp.types import PARSE_ERROR
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

import ciel
from ciel_bridges._consume.config import ServerConfig
from ciel_bridges._consume.exchange import Exchange, Exchanges, RecordingStream
from ciel_bridges._consume.reader import MessageReader
from ciel_bridges._consume.transport import Transport

LONGEST_CHECK_SECONDS = 5
MOST_TIMEOUTS_IN_A_ROW = 3
CLOSE_SECONDS = 4
_SUBSCRIBE_SECONDS = 1
_LONGEST_PAUSE = 60


class Session:
    """Connects to a server, and watches whether it still answers."""

    task: asyncio.Task[None]

    def __init__(
        self,
        config: ServerConfig,
        new_transport: Callable[[MessageReader], Transport],
        on_list_changed: Callable[[], None],
    ) -> None:
        self.client: Client | None = None
        self.failure = "It was closed."
        self.running_calls = 0
        self.exchanges = Exchanges()
        self._config = config
        self._loop = asyncio.get_running_loop()
        self._on_list_changed = on_list_changed
        self._reader = MessageReader(self.exchanges, on_list_changed)
        self._new_transport = functools.partial(new_transport, self._reader)
        self._transport = self._new_transport()
        self._start_is_over = asyncio.Event()
        self._ending = asyncio.Event()
        self._is_retired = False
        self._helpers: set[asyncio.Task[None]] = set()
        # Half of the next call's time is left for starting another server.
        self._patience = min(config.timeout / 2, LONGEST_CHECK_SECONDS)
        self._check: asyncio.Task[None] | None = None
        self._later_check: asyncio.Task[None] | None = None
        self._timeouts = 0
        self._last_timeout_at = 0.0

    @property
    def is_usable(self) -> bool:
        is_gone = self.client is not None and self._transport.is_broken
        return not (self._is_retired or self._ending.is_set() or self.task.done() or is_gone)

    @property
    def rejection(self) -> ciel.TokenRejected | None:
        """The server's refusal of the user's token, if that is why it did not start."""
        return self._transport.rejection if self.client is None else None

    def start(self, on_end: Callable[[], None]) -> None:
        # The context is empty, so that the first caller's variables do not live on in it.
        self.task = asyncio.create_task(self._run(), context=contextvars.Context())
        self.task.add_done_callback(lambda _: on_end())
        self.task.add_done_callback(lambda _: self._start_is_over.set())

    async def wait_until_started(self) -> None:
        await self._start_is_over.wait()

    async def wait_for_check(self) -> None:
        if self._check and not self._check.done():
            await asyncio.wait([self._check])

    def retire(self) -> None:
        self._is_retired = True
        if not self.running_calls:
            self.end()

    def end(self) -> None:
        if not self._start_is_over.is_set() and not self._ending.is_set():
            self.task.cancel()
        self._ending.set()

    @contextlib.contextmanager
    def calling(self, exchange: Exchange) -> Iterator[None]:
        exchange.on_abandoned = functools.partial(self._note_abandoned_call, self._loop.time())
        self.running_calls += 1
        try:
            with self.exchanges.recording(exchange):
                yield
        finally:
            self.running_calls -= 1
            if exchange.result is not None or exchange.error_code is not None:
                self._timeouts = 0
            if self._is_retired:
                self.retire()

    def explain(self, error: BaseException) -> str:
        """Describe an error together with what the transport knows. The core masks the text."""
        error, diagnosis = _innermost(error), self._transport.diagnosis()
        if isinstance(error, TimeoutError):
            reason = "It did not answer in time. If it is only slow, raise its start_timeout."
        elif isinstance(error, ConnectionClosedError):
            reason = _sentence(error.__cause__ or error) if error.__cause__ or not diagnosis else ""
        else:
            reason = _sentence(error)
        return f"{reason} {diagnosis}".strip()

    # Connecting

    async def _run(self) -> None:
        for number, mode in enumerate(self._transport.modes):
            if number:
                self._transport = self._new_transport()
            try:
                await self._stay_connected(mode)
            except Exception as error:
                self.failure = self.explain(error)
                if self.client is None and type(_innermost(error)) is MCPError:
                    continue  # The server is up, but has rejected this kind of handshake.
            break

    async def _stay_connected(self, mode: str) -> None:
        client = Client(self._open(), mode=mode, cache=None, validate_tool_results=False)
        async with asyncio.timeout(self._config.start_timeout) as deadline, client:
            deadline.reschedule(None)
            try:
                if announces_changes(client) and is_modern(client):
                    is_subscribed = self._loop.create_future()
                    self._start_helper(self._stay_subscribed(client, is_subscribed))
                    await asyncio.wait([is_subscribed], timeout=_SUBSCRIBE_SECONDS)
                self.client = client
                self._start_is_over.set()
                await self._ending.wait()
            finally:
                self._ending.set()
                for helper in self._helpers:
                    helper.cancel()
                deadline.reschedule(self._loop.time() + CLOSE_SECONDS)

    @contextlib.asynccontextmanager
    async def _open(self) -> AsyncIterator[Any]:
        async with self._transport.open() as (incoming, outgoing):
            yield incoming, RecordingStream(outgoing, self.exchanges)

    def _start_helper(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        helper = asyncio.create_task(work, context=contextvars.Context())
        self._helpers.add(helper)
        helper.add_done_callback(self._helpers.discard)
        return helper

    async def _stay_subscribed(self, client: Client, is_subscribed: asyncio.Future[None]) -> None:
        """Ask for announcements, which a server of 2026-07-28 sends only on request."""
        pause = 0.5
        while True:
            began = self._loop.time()
            with contextlib.suppress(Exception):  # The list still expires without them.
                async with client.listen(tools_list_changed=True) as subscription:
                    if self._start_is_over.is_set():
                        self._on_list_changed()  # One may have been missed until now.
                    elif not is_subscribed.done():
                        is_subscribed.set_result(None)
                    async for _ in subscription:
                        pass  # The reader takes each announcement, so this only waits for the end.
            if not is_subscribed.done():
                is_subscribed.set_result(None)
            has_lasted = self._loop.time() - began > _LONGEST_PAUSE
            pause = 1 if has_lasted else min(pause * 2, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    # Finding out whether the server is wedged

    def _note_abandoned_call(self, sent_at: float) -> None:
        if not self.is_usable:
            return
        now = self._loop.time()
        # A call that was cancelled early may keep the server busy for as long as it was allowed.
        if (time_left := sent_at + self._config.timeout - now) > self._patience:
            if self._later_check is None or self._later_check.done():
                check = self._check_if_silent(time_left, self._reader.answers)
                self._later_check = self._start_helper(check)
            return
        if sent_at >= self._last_timeout_at:  # Calls that overlap count as one.
            self._timeouts, self._last_timeout_at = self._timeouts + 1, now
        if self._timeouts >= MOST_TIMEOUTS_IN_A_ROW:
            self._give_up()
        else:
            self._start_check()

    async def _check_if_silent(self, seconds: float, answers: int) -> None:
        await asyncio.sleep(seconds)
        if self._reader.answers == answers and not self.running_calls:
            self._start_check()

    def _start_check(self) -> None:
        if self._check is None or self._check.done():
            self._check = self._start_helper(self._check_for_life(self._reader.answers))

    async def _check_for_life(self, answers: int) -> None:
        assert self.client
        # Every version has this request, while 2026-07-28 has no ping. Any answer will do.
        with self.exchanges.recording(Exchange()):
            request = asyncio.create_task(self.client.list_tools())
            request.add_done_callback(lambda _: request.cancelled() or request.exception())
            try:
                await asyncio.wait([request], timeout=self._patience)
            finally:
                request.cancel()  # It is not awaited, since telling the server may block.
        if self._reader.answers == answers:
            self._give_up()

    def _give_up(self) -> None:
        self._transport.is_wedged = True
        self.retire()


def announces_changes(client: Client) -> bool:
    tools = client.server_capabilities.tools
    return bool(tools and tools.list_changed)


def is_modern(client: Client) -> bool:
    return client.protocol_version in MODERN_PROTOCOL_VERSIONS


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _sentence(error: BaseException) -> str:
    if isinstance(error, MCPError) and error.code == PARSE_ERROR:
        return "A message could not be read."  # The SDK's own text is a long validation report.
    return f"{str(error).rstrip('.') or type(error).__name__}."
