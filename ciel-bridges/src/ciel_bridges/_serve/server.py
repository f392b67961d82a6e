"""MCP's two tool requests, answered by a toolbox. Both transports use this one server."""

import asyncio
import collections
import contextlib
import importlib.metadata
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

import ciel
from ciel.runtime import Tool
from ciel_bridges._serve import messages
from ciel_bridges._serve.in_flight import InFlight

MAX_MESSAGE_BYTES = 8 * 1024 * 1024
_MOST_UNSENT_REPORTS = 100

Request = ServerRequestContext[Any, Any]

_log = logging.getLogger("ciel")


def server_for(
    toolbox: ciel.Toolbox, name: str, caller_of: Callable[[Request], ciel.Caller], calls: InFlight
) -> Server[Any]:
    async def tools_of(caller: ciel.Caller) -> list[Tool]:
        return await toolbox.atools(
            tenant_id=caller.tenant_id, user=caller.user, roles=caller.roles, deps=caller.deps
        )

    async def list_tools(request: Request, _: object) -> types.ListToolsResult:
        caller = caller_of(request)
        with _host_errors_kept_private():
            tools = await tools_of(caller)
        return types.ListToolsResult(tools=[messages.tool_definition(tool) for tool in tools])

    async def call_tool(request: Request, call: types.CallToolRequestParams) -> Any:
        caller = caller_of(request)
        with calls.entering(caller.tenant_id) as has_room:
            return await run(request, caller, call) if has_room else messages.busy_result()

    async def run(request: Request, caller: ciel.Caller, call: types.CallToolRequestParams) -> Any:
        progress = _Progress(request) if "progress_token" in (request.meta or ()) else None
        with _host_errors_kept_private():
            # Only the output schema of a tool that has run for this caller is read from these.
            tools = await toolbox.aall_tools(tenant_id=caller.tenant_id)
            result = await toolbox.acall(
                call.name,
                call.arguments,
                tenant_id=caller.tenant_id,
                user=caller.user,
                roles=caller.roles,
                deps=caller.deps,
                on_progress=progress.report if progress else None,
            )
            tool = next((t for t in tools if t.name == result.name), None)
            if tool is None and result.error_kind is None:  # It was listed for this caller alone.
                tool = next((t for t in await tools_of(caller) if t.name == result.name), None)
        if progress:
            await progress.flush()
        return messages.call_result(result, tool)

    return Server(
        name,
        version=importlib.metadata.version("ciel-bridges"),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        # Else the SDK lists every tool at each call, to look for arguments that headers mirror.
        get_tool_input_schema=lambda _: None,
    )


@contextlib.contextmanager
def _host_errors_kept_private() -> Iterator[None]:
    """Log a host's error and send a plain one, since it may name files, variables or tools."""
    try:
        yield
    except Exception as error:
        reason = error if isinstance(error, ciel.CielError) else type(error).__name__
        _log.error("An MCP request could not be served: %s", reason)
        message = "The server is not set up for this caller. Its log says why."
        raise MCPError(types.INTERNAL_ERROR, message) from None


class _Progress:
    """Sends a tool's reports in order. A slow client misses old ones, and holds up no tool."""

    def __init__(self, request: Request) -> None:
        self._session = request.session
        self._unsent: collections.deque[tuple[float, float | None, str | None]]
        self._unsent = collections.deque(maxlen=_MOST_UNSENT_REPORTS)
        self._sender: asyncio.Task[None] | None = None
        self._done = -math.inf

    def report(self, done: float, total: float | None, message: str | None) -> None:
        if self._done < done < math.inf:  # The protocol demands that progress rises.
            self._done = done
            self._unsent.append((done, total, message))
            if self._sender is None or self._sender.done():
                self._sender = asyncio.create_task(self._send())

    async def flush(self) -> None:
        if self._sender:
            await self._sender

    async def _send(self) -> None:
        with contextlib.suppress(Exception):  # A lost report must not lose the result.
            while self._unsent:
                await self._session.report_progress(*self._unsent.popleft())
