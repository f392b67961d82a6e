"""The transport to a server whose program runs in a sandbox. It never starts one outside."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ciel.runtime import ThreadPool
from ciel_bridges._consume.config import Server
from ciel_bridges._consume.stdio import StdioTransport
from ciel_sandbox import Sandbox, SandboxedProcess, python_paths

_SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin")


class SandboxedTransport(StdioTransport):
    _process: SandboxedProcess

    def diagnosis(self) -> str:
        if (text := super().diagnosis()) and not self._reader.answers:
            text += (
                f" It is isolated, and reaches only what [isolation.{self._server.name}] grants."
            )
        return text

    async def _launch(self, program: str, environment: dict[str, str]) -> None:
        with contextlib.closing(ThreadPool(1)) as thread:
            search_path = environment.get("PATH")
            sandbox, program = await thread.run(_prepare, self._server, program, search_path)
        process = self._process = await sandbox.astart([program, *self._server.config.args])
        pipes = _Pipes(process, self)
        try:
            await pipes.connect()
        except BaseException:
            pipes.close()
            raise

    def _signal(self, *, force: bool) -> None:
        self._process.kill()

    def _describe_exit(self) -> str:
        if self._process.stopped:
            return f"Its sandbox stopped it. {self._process.stopped}"
        return super()._describe_exit()


def _prepare(server: Server, program: str, search_path: str | None) -> tuple[Sandbox, str]:
    """Return the operator's sandbox with the program's installation added, and what to run."""
    assert server.isolation
    if "node_modules" in Path(program).resolve().parts:
        program = os.path.realpath(program)  # Its link lies outside what it may read.
    programs = [Path(program), *_interpreter_of(program, search_path)]
    needed = [path for each in programs for path in _installation_of(each, server.folder)]
    system = Sandbox.system_paths()
    read = [path for path in needed if not any(map(path.is_relative_to, system))]
    folders = dict.fromkeys([*(str(each.parent) for each in programs), *_SYSTEM_PATH])
    sandbox = server.isolation.to_sandbox(
        read=read,
        env={"PATH": os.pathsep.join(folders)} | server.config.env,
        cwd=Path(server.config.cwd or "."),
    )
    return sandbox, program


def _interpreter_of(program: str, search_path: str | None) -> list[Path]:
    """Return the Python or Node that a script's first line names.

    The script is not trusted, so it must not get to read any other file by naming it.
    """
    with open(program, "rb") as file:
        line = os.fsdecode(file.readline(1000))
    words = line[2:].split() if line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-")]
    found = shutil.which(words[0], path=search_path) if words else None
    if found is None or not os.path.isabs(found):
        return []
    return [Path(found)] if _is_python(Path(found)) or _is_node(Path(found)) else []


def _installation_of(program: Path, config_folder: Path) -> Iterator[Path]:
    real = program.resolve()
    if _is_python(program):
        yield from python_paths(program, private=[config_folder])
    elif packages := [folder for folder in real.parents if folder.name == "node_modules"]:
        yield packages[-1]  # A package finds its dependencies in every such folder above it.
    else:
        yield from (program, real)
        if _is_node(program) and (real.parent.parent / "lib" / "node_modules").is_dir():
            yield real.parent.parent / "lib"  # It has npm, and perhaps Node's shared libraries.


def _is_python(program: Path) -> bool:
    return program.name.rstrip("0123456789.t") in ("python", "pypy")


def _is_node(program: Path) -> bool:
    return program.name == "node"


class _Pipes(asyncio.SubprocessTransport):
    """Presents a sandboxed process to a protocol as asyncio presents one of its own."""

    def __init__(self, process: SandboxedProcess, protocol: asyncio.SubprocessProtocol) -> None:
        super().__init__()
        self._process = process
        self._protocol = protocol
        self._files: dict[int, IO[bytes]] = {0: process.stdin, 1: process.stdout, 2: process.stderr}
        self._pipes: dict[int, asyncio.BaseTransport] = {}
        self._open_parts = 3  # These are the two outputs and the process itself.

    async def connect(self) -> None:
        loop = asyncio.get_running_loop()
        for fd in list(self._files):
            connect = loop.connect_read_pipe if fd else loop.connect_write_pipe
            pipe = _Pipe(self, fd)
            await connect(lambda pipe=pipe: pipe, self._files.pop(fd))  # type: ignore[misc]
        asyncio.wrap_future(self._process.exited).add_done_callback(self._on_exit)

    def get_pipe_transport(self, fd: int) -> asyncio.BaseTransport | None:
        return self._pipes.get(fd)

    def get_returncode(self) -> int | None:
        return self._process.exited.result() if self._process.exited.done() else None

    def close(self) -> None:
        self._process.kill()
        for pipe in self._pipes.values():
            pipe.close()
        for file in self._files.values():  # These were never connected.
            file.close()

    def on_opened(self, fd: int, pipe: asyncio.BaseTransport) -> None:
        self._pipes[fd] = pipe
        self._protocol.connection_made(self)

    def on_data(self, fd: int, data: bytes) -> None:
        self._protocol.pipe_data_received(fd, data)

    def on_closed(self, fd: int, error: Exception | None) -> None:
        self._protocol.pipe_connection_lost(fd, error)
        if fd:
            self._count_ended_part()

    def _on_exit(self, _: object) -> None:
        self._protocol.process_exited()
        self._count_ended_part()

    def _count_ended_part(self) -> None:
        self._open_parts -= 1
        if not self._open_parts:
            self._protocol.connection_lost(None)


class _Pipe(asyncio.Protocol):
    def __init__(self, pipes: _Pipes, fd: int) -> None:
        self._pipes = pipes
        self._fd = fd

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._pipes.on_opened(self._fd, transport)

    def data_received(self, data: bytes) -> None:
        self._pipes.on_data(self._fd, data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._pipes.on_closed(self._fd, exc)
