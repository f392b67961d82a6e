"""The transport to a server that is a child process.

The SDK has such a transport too, but it keeps the exit code to itself and reads without limit.
"""

import asyncio
import contextlib
import math
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, cast

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

import ciel
from ciel_bridges._consume.config import Server
from ciel_bridges._consume.rate import RateLimit
from ciel_bridges._consume.reader import MessageReader
from ciel_bridges._lines import Lines

_GRACE_SECONDS = 1.0
_KEPT_OUTPUT_BYTES = 2000
_MOST_UNREAD = 65_536
_MOST_UNSENT = 64 * 1024 * 1024
_ERROR_BYTES_PER_SECOND = 10_000_000


class StdioTransport(asyncio.SubprocessProtocol):
    # Some older servers crash or stay silent on the newer handshake, while newer ones reject it.
    modes: tuple[str, ...] = ("legacy", "auto")
    rejection: ciel.TokenRejected | None = None

    def __init__(self, server: Server, reader: MessageReader) -> None:
        self.is_broken = False
        self.is_wedged = False
        self._server = server
        self._reader = reader
        self._loop = asyncio.get_running_loop()
        self._lines = Lines(server.limits.message_bytes)
        self._deliver, self._incoming = anyio.create_memory_object_stream[str](math.inf)
        self._unread = 0  # Past a limit, the pipe is not read, and so the server must wait.
        self._error_output = RateLimit(burst=1_000_000, per_second=_ERROR_BYTES_PER_SECOND)
        self._exited = asyncio.Event()
        self._was_stopped_by_us = False
        self._exit_reason = ""
        self._output = b""

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        with self._deliver, self._incoming:
            await self._start()
            stdin = self._transport.get_pipe_transport(0)
            assert isinstance(stdin, asyncio.WriteTransport)
            try:
                yield _Incoming(self._next_message), _Outgoing(stdin)
            finally:
                self._was_stopped_by_us = not self.is_broken
                stdin.close()
                await self._stop()

    def diagnosis(self) -> str:
        output = self._output.decode(errors="replace")
        if len(self._output) == _KEPT_OUTPUT_BYTES:  # Half a secret would not be masked.
            output = re.sub(r"^\S*", "…", output)
        output = re.sub(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", output).strip()
        return f"{self._exit_reason} {output and f'Its last output: {output}'}".strip()

    async def _start(self) -> None:
        config = self._server.config
        environment = get_default_environment() | config.env
        program = config.find_program(self._server.folder, environment.get("PATH"))
        if program is None:
            # What follows a space is not quoted, because it may be an argument with a secret.
            name, space, _ = (config.command or "").partition(" ")
            raise ciel.ToolError(
                f"Its command {name + (space and ' …')!r} was not found. "
                "Install it, or give its full path."
            )
        try:
            await self._launch(program, environment)
        except (OSError, ValueError) as error:
            raise ciel.ToolError(f"Its command cannot be run: {error}.") from None

    async def _launch(self, program: str, environment: dict[str, str]) -> None:
        await self._loop.subprocess_exec(
            lambda: self,
            program,
            *self._server.config.args,
            cwd=self._server.config.cwd,
            env=environment,
            start_new_session=True,
        )

    async def _stop(self) -> None:
        """Wait for the server to exit, then terminate it, and finally kill its process group."""
        try:
            if self.is_wedged or not await self._exits_soon():
                self._signal(force=False)
                await self._exits_soon()
        finally:
            self._signal(force=True)
            try:
                await self._exits_soon()
            finally:
                self._transport.close()

    async def _exits_soon(self) -> bool:
        with anyio.move_on_after(_GRACE_SECONDS, shield=True):
            await self._exited.wait()
        return self._exited.is_set()

    def _signal(self, *, force: bool) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if sys.platform == "win32":
                self._transport.kill()
            else:
                os.killpg(self._transport.get_pid(), signal.SIGKILL if force else signal.SIGTERM)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == 2:
            self._keep_output(data)
            if pause := self._error_output.take(len(data)):
                self._pipe(2).pause_reading()
                self._loop.call_later(pause, self._pipe(2).resume_reading)
            return
        for line in self._lines.feed(data):
            if line is None:
                self._exit_reason = self._server.limits.too_large
                self._mark_broken(after=0)
                continue
            with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                self._deliver.send_nowait(line)
                self._unread += len(line)
        if self._unread > _MOST_UNREAD:
            self._pipe(1).pause_reading()

    async def _next_message(self) -> SessionMessage:
        while True:
            try:
                line = self._incoming.receive_nowait()
            except anyio.WouldBlock:
                self._pipe(1).resume_reading()
                line = await self._incoming.receive()
            self._unread -= len(line)
            if message := await self._reader.read(line, on_stray_text=self._keep_stray_line):
                return SessionMessage(message)

    def _pipe(self, fd: int) -> asyncio.ReadTransport:
        return cast(asyncio.ReadTransport, self._transport.get_pipe_transport(fd))

    def _keep_stray_line(self, line: str) -> None:
        self._keep_output(f"{line}\n".encode())

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != 2:
            self._mark_broken(after=_GRACE_SECONDS)

    def process_exited(self) -> None:
        if not self._exit_reason and not self._was_stopped_by_us:
            self._exit_reason = self._describe_exit()
        self._exited.set()
        self._mark_broken(after=_GRACE_SECONDS)  # A child of its own may hold the pipes open.

    def _describe_exit(self) -> str:
        code = self._transport.get_returncode() or 0
        return f"It exited with code {code}." if code >= 0 else f"It was killed by signal {-code}."

    def connection_lost(self, exc: Exception | None) -> None:
        self._mark_broken(after=0)

    def _mark_broken(self, *, after: float) -> None:
        """Fail the waiting calls, after a delay in which the last output and exit code arrive."""
        self.is_broken = True
        self._loop.call_later(after, self._deliver.close)

    def _keep_output(self, output: bytes) -> None:
        self._output = (self._output + output)[-_KEPT_OUTPUT_BYTES:]


class _Incoming(ObjectReceiveStream[SessionMessage]):
    def __init__(self, next_message: Callable[[], Awaitable[SessionMessage]]) -> None:
        self._next_message = next_message

    async def receive(self) -> SessionMessage:
        return await self._next_message()

    async def aclose(self) -> None:
        """The pipe closes with the process."""


class _Outgoing(ObjectSendStream[SessionMessage]):
    def __init__(self, stdin: asyncio.WriteTransport) -> None:
        self._stdin = stdin

    async def send(self, item: SessionMessage) -> None:
        if self._stdin.get_write_buffer_size() > _MOST_UNSENT:  # The server no longer reads.
            raise anyio.BrokenResourceError
        if not self._stdin.is_closing():
            line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
            self._stdin.write(f"{line}\n".encode())

    async def aclose(self) -> None:
        """The pipe closes with the process."""
