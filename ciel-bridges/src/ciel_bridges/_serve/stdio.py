"""Serving one client, which started this process, over standard input and output."""

import asyncio
import contextlib
import json
import signal
import threading
from collections.abc import Iterable
from typing import Any, BinaryIO, Self

from mcp import stdio_server, types

import ciel
from ciel_bridges._lines import Lines
from ciel_bridges._serve import streams
from ciel_bridges._serve.in_flight import InFlight
from ciel_bridges._serve.server import MAX_MESSAGE_BYTES, server_for

MOST_CALLS = 10_000


def serve_stdio(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: str | None = None,
    user: str | None = None,
    roles: Iterable[str] | None = None,
    deps: Any = None,
    name: str = "ciel",
) -> None:
    """Serve one caller's tools over stdio, until the client closes its end.

    From this call on, anything else that the process prints goes to standard error.
    """
    caller = ciel.Caller(tenant_id, user=user, roles=roles, deps=deps)
    asyncio.run(_serve(toolbox, caller, name, *streams.take_over()))


async def _serve(
    toolbox: ciel.Toolbox, caller: ciel.Caller, name: str, requests: BinaryIO, replies: BinaryIO
) -> None:
    await toolbox.aall_tools(tenant_id=caller.tenant_id)  # A wrong tenant stops the start.
    server = server_for(toolbox, name, lambda _: caller, InFlight(MOST_CALLS))
    pipe: Any = _Pipe(requests, replies)
    # Clients stop a server with this signal, and its tools' resources should close all the same.
    with contextlib.suppress(NotImplementedError, RuntimeError):  # Windows, or in a thread.
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, pipe.close)
    async with stdio_server(pipe, pipe) as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


class _Pipe:
    """Replaces the SDK's stdin and stdout, which have no size limit and cost three thread hops."""

    def __init__(self, requests: BinaryIO, replies: BinaryIO) -> None:
        self._replies = replies
        self._loop = asyncio.get_running_loop()
        self._lines: asyncio.Queue[str | None] = asyncio.Queue()
        threading.Thread(target=self._read, args=[requests], name="ciel-stdin", daemon=True).start()

    def close(self) -> None:
        self._lines.put_nowait("")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while (line := await self._lines.get()) is None:
            problem = f"A message is over the limit of {MAX_MESSAGE_BYTES:,} bytes. Send less."
            error = {"code": types.INVALID_REQUEST, "message": problem}
            await self.write(json.dumps({"jsonrpc": "2.0", "id": None, "error": error}) + "\n")
        if not line:
            raise StopAsyncIteration
        return line

    async def write(self, text: str) -> None:
        try:
            self._replies.write(text.encode())
            self._replies.flush()
        except OSError:  # The client is gone.
            self.close()

    async def flush(self) -> None:
        """Every write is flushed already."""

    def _read(self, requests: BinaryIO) -> None:
        lines = Lines(MAX_MESSAGE_BYTES)
        with contextlib.suppress(RuntimeError):  # The loop has ended first.
            with contextlib.suppress(OSError):
                while chunk := requests.read(65536):
                    self._enqueue(lines.feed(chunk))
            self._enqueue([*lines.feed(b"\n"), ""])

    def _enqueue(self, lines: list[str | None]) -> None:
        for line in lines:
            self._loop.call_soon_threadsafe(self._lines.put_nowait, line)
