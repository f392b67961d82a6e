"""One tenant's connection to one server. It is made again after a crash; a call never is."""

import asyncio
import contextvars
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx2
from mcp import Client, ConnectionClosedError, MCPError, SessionNotFoundError, types

import ciel
from ciel_bridges._consume.channel import Channel
from ciel_bridges._consume.content import result_of
from ciel_bridges._consume.definition import Definition
from ciel_bridges._consume.process import Process
from ciel_bridges._consume.remote import Remote

MAX_PAGES = 1000


class Link:
    def __init__(self, name: str, definition: Definition, folder: Path) -> None:
        self._title = f"The MCP server {name!r}"
        self._definition = definition
        self._folder = folder
        self._session: _Session | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def list_tools(self) -> list[types.Tool]:
        session, client = await self._connected()
        try:
            async with asyncio.timeout(self._definition.start_timeout):
                return await _all_tools(client)
        except Exception as error:
            session.end()
            raise ciel.ToolError(f"{self._title} did not list them. {session.why(error)}") from None

    async def call(
        self, name: str, arguments: dict[str, Any], context: ciel.Context, *, read_only: bool
    ) -> ciel.ToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            context.progress(progress, total, message)

        for _ in range(2):
            session, client = await self._connected()
            try:
                return result_of(await client.call_tool(name, arguments, progress_callback=report))
            except SessionNotFoundError:
                # It was restarted, and turned the request away unread. So this is no repeat.
                session.end()
            except ConnectionClosedError as error:
                return self._lost(session, error, read_only=read_only)
            except MCPError as error:
                raise ciel.ToolError(f"{self._title} refused. {session.why(error)}") from None
        raise ciel.ToolError(f"The tool did not run. {self._title} keeps losing its sessions.")

    async def close(self) -> None:
        if self._session:
            self._session.end()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _lost(self, session: "_Session", error: Exception, *, read_only: bool) -> ciel.ToolResult:
        why = session.why(error)
        if self._definition.command or self._definition.type == "sse":
            session.end()  # Over streamable HTTP, other calls have connections of their own.
        if isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
            return ciel.ToolResult(error=f"The tool did not run. {self._title} is down. {why}")
        if read_only:
            return ciel.ToolResult(error=f"{self._title} stopped before it answered. {why}")
        return ciel.ToolResult(
            error=f"{self._title} stopped before it answered. "
            f"Check the call's effect before making it again. {why}",
            error_kind="outcome_unknown",
        )

    async def _connected(self) -> tuple["_Session", Client]:
        if self._session is None or not self._session.is_usable:
            if self._session:
                self._session.end()
            self._session = _Session(self._channel, self._definition.start_timeout)
            self._tasks.add(self._session.task)
            self._session.task.add_done_callback(self._tasks.discard)
        session = self._session
        await session.settled.wait()
        if session.client is None:
            raise ciel.ToolError(f"{self._title} did not start. {session.failure}")
        return session, session.client

    def _channel(self) -> Channel:
        if self._definition.command:
            return Process(self._definition, self._folder)
        return Remote(self._definition)


class _Session:
    """A client in a task of its own, because the SDK must be left by the task that entered it."""

    def __init__(self, new_channel: Callable[[], Channel], seconds: float) -> None:
        self.client: Client | None = None
        self.failure = "It was closed."
        self.settled = asyncio.Event()
        self._channel = new_channel()
        self._ending = asyncio.Event()
        work = self._run(new_channel, seconds)
        self.task = asyncio.create_task(work, context=contextvars.Context())
        self.task.add_done_callback(lambda _: self.settled.set())

    @property
    def is_usable(self) -> bool:
        is_gone = self.client is not None and self._channel.is_broken
        return not (self._ending.is_set() or self.task.done() or is_gone)

    def end(self) -> None:
        if not self.settled.is_set() and not self._ending.is_set():
            self.task.cancel()
        self._ending.set()

    def why(self, error: BaseException) -> str:
        error, diagnosis = _innermost(error), self._channel.diagnosis()
        if isinstance(error, TimeoutError):
            reason = "It did not answer in time. If it is only slow, raise its start_timeout."
        elif isinstance(error, ConnectionClosedError):
            reason = _sentence(error.__cause__ or error) if error.__cause__ or not diagnosis else ""
        else:
            reason = _sentence(error)
        return f"{reason} {diagnosis}".strip()

    async def _run(self, new_channel: Callable[[], Channel], seconds: float) -> None:
        for number, mode in enumerate(self._channel.modes):
            if number:
                self._channel = new_channel()
            try:
                await self._hold(mode, seconds)
            except Exception as error:
                self.failure = self.why(error)
                if self.client is None and type(_innermost(error)) is MCPError:
                    continue  # It is there, and said no to this greeting.
            return

    async def _hold(self, mode: str, seconds: float) -> None:
        client = Client(self._channel.open(), mode=mode, cache=None, validate_tool_results=False)
        async with asyncio.timeout(seconds) as deadline, client:
            deadline.reschedule(None)
            self.client = client
            self.settled.set()
            await self._ending.wait()


async def _all_tools(client: Client) -> list[types.Tool]:
    if client.server_capabilities.tools is None:
        return []
    tools, cursor = [], None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ciel.ToolError(f"Its list has over {MAX_PAGES} pages.")


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _sentence(error: BaseException) -> str:
    return f"{str(error).rstrip('.') or type(error).__name__}."
