"""A server that is a child process.

The SDK has such a transport too, but it keeps the exit code to itself and reads without limit.
"""

import asyncio
import contextlib
import json
import math
import os
import re
import shutil
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ObjectSendStream
from mcp import types
from mcp.client.stdio import get_default_environment
from mcp.shared.message import SessionMessage

import ciel
from ciel_bridges._consume.channel import MAX_REPLY_BYTES, TOO_LARGE
from ciel_bridges._consume.definition import Definition
from ciel_bridges._lines import Lines

_GRACE_SECONDS = 1.0
_KEPT_OUTPUT_BYTES = 2000


class Process(asyncio.SubprocessProtocol):
    # Some older servers crash or stay silent on the newer greeting, while newer ones say no.
    modes: tuple[str, ...] = ("legacy", "auto")

    def __init__(self, definition: Definition, folder: Path) -> None:
        self.is_broken = False
        self._definition = definition
        self._folder = folder
        self._loop = asyncio.get_running_loop()
        self._lines = Lines(MAX_REPLY_BYTES)
        self._deliver, self._incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
        self._exited = asyncio.Event()
        self._is_dismissed = False
        self._fate = ""
        self._output = b""

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        with self._deliver, self._incoming:
            await self._start()
            stdin = self._transport.get_pipe_transport(0)
            assert isinstance(stdin, asyncio.WriteTransport)
            try:
                yield self._incoming, _Outgoing(stdin)
            finally:
                self._is_dismissed = not self.is_broken
                stdin.close()
                await self._stop()

    def diagnosis(self) -> str:
        output = self._output.decode(errors="replace")
        if len(self._output) == _KEPT_OUTPUT_BYTES:  # Half a secret would escape the mask.
            output = re.sub(r"^\S*", "…", output)
        output = re.sub(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", output).strip()
        return f"{self._fate} {output and f'Its last output: {output}'}".strip()

    async def _start(self) -> None:
        definition = self._definition
        environment = get_default_environment() | definition.env
        program = _find(definition.command or "", self._folder, environment.get("PATH"))
        try:
            await self._loop.subprocess_exec(
                lambda: self,
                program,
                *definition.args,
                cwd=definition.cwd,
                env=environment,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise ciel.ToolError(f"Its command cannot be run: {error}.") from None

    async def _stop(self) -> None:
        """Let it leave, then tell it to, and in any case leave none of its children behind."""
        try:
            if not await self._exits_soon():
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
            self._remember(data)
            return
        for line in self._lines.feed(data):
            if line is None:
                self._fate = TOO_LARGE
                self._break(after=0)
            elif message := _message(line):
                with contextlib.suppress(anyio.ClosedResourceError, anyio.BrokenResourceError):
                    self._deliver.send_nowait(message)
            else:  # A banner or a stray print.
                self._remember(f"{line}\n".encode())

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != 2:
            self._break(after=_GRACE_SECONDS)

    def process_exited(self) -> None:
        code = self._transport.get_returncode() or 0
        fate = f"It exited with code {code}." if code >= 0 else f"It was killed by signal {-code}."
        if not self._fate and not self._is_dismissed:  # How it takes our goodbye explains nothing.
            self._fate = fate
        self._exited.set()
        self._break(after=_GRACE_SECONDS)  # A child of its own may hold the pipes open.

    def connection_lost(self, exc: Exception | None) -> None:
        self._break(after=0)

    def _break(self, *, after: float) -> None:
        """Fail the calls that wait, once its last words and exit code have had time to come."""
        self.is_broken = True
        self._loop.call_later(after, self._deliver.close)

    def _remember(self, output: bytes) -> None:
        self._output = (self._output + output)[-_KEPT_OUTPUT_BYTES:]


class _Outgoing(ObjectSendStream[SessionMessage]):
    def __init__(self, stdin: asyncio.WriteTransport) -> None:
        self._stdin = stdin

    async def send(self, item: SessionMessage) -> None:
        if not self._stdin.is_closing():
            line = item.message.model_dump_json(by_alias=True, exclude_unset=True)
            self._stdin.write(f"{line}\n".encode())

    async def aclose(self) -> None:
        """The pipe closes with the process."""


def _find(command: str, folder: Path, path: str | None) -> str:
    wanted = os.path.expanduser(command)
    if program := shutil.which(folder / wanted if os.path.dirname(wanted) else wanted, path=path):
        return os.path.abspath(program)
    # No more than the program is quoted, because a whole command line may hold a secret.
    name, has_more, _ = command.partition(" -" if os.path.isabs(wanted) else " ")
    mend = f"Put what follows {name} in args" if has_more else "Install it, or give its full path"
    what = "must be a program alone" if has_more else f"{name!r} was not found"
    raise ciel.ToolError(f"Its command {what}. {mend}.")


def _message(line: str) -> SessionMessage | None:
    read = types.jsonrpc_message_adapter.validate_json
    with contextlib.suppress(ValueError):
        return SessionMessage(read(line, by_name=False))
    with contextlib.suppress(ValueError, RecursionError):
        # JavaScript can cut a text inside an emoji, and pydantic refuses the half that is left.
        mended = json.dumps(json.loads(line), ensure_ascii=False).encode(errors="replace")
        return SessionMessage(read(mended, by_name=False))
    return None
