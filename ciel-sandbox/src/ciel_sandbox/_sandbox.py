"""What a command may reach, and the two ways to start one."""

import asyncio
import os
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Literal

import attrs

from ciel_sandbox._backends.choice import choose
from ciel_sandbox._backends.job import Job, system_paths
from ciel_sandbox._errors import SandboxError
from ciel_sandbox._process import SandboxedProcess, opened, supervise

BackendName = Literal["auto", "bubblewrap", "landlock", "sandbox-exec", "none"]


@attrs.frozen(kw_only=True)
class Sandbox:
    """The rules for a command. It can also read the system's programs, and write in `$TMPDIR`.

    A command is a list of words, or else text that a shell runs without input.

    On Linux, it needs x86-64 or ARM64. A command cannot use debuggers, nested namespaces, mounts,
    keyrings, io_uring, System V IPC, pseudo-terminals or 32-bit programs. Landlock also goes
    without `ps`, `setsid`, Unix sockets, extended attributes, inotify and `/dev/shm`, and allows
    temporary files only in `$TMPDIR`. Under bubblewrap, `network` also opens the host's abstract
    Unix sockets.

    Run the host as an ordinary user. Under bubblewrap, root's commands can change the mode of
    `/dev/null`, `/dev/zero` and `/dev/urandom`. They have no capabilities, so they cannot write in
    a folder that belongs to another user.

    Args:
        backend: `auto` takes the first that works. `none` confines nothing.
        network: Whether it has the host's network.
        read: Folders and files that it may read and run.
        write: Folders and files that it may also change.
        workspace: A folder to change that is also its `$HOME`. Bubblewrap shows it at `/workspace`.
        cwd: Where it starts, by default in `$HOME`. This grants no access.
        env: Its variables, over a few defaults. None comes from this process.
        memory_mb: The most memory of all its processes together.
        max_processes: The most processes at once.
    """

    backend: BackendName = "auto"
    network: bool = False
    read: Sequence[Path] = ()
    write: Sequence[Path] = ()
    workspace: Path | None = None
    cwd: Path | None = None
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    memory_mb: int = 2048
    max_processes: int = 256

    @staticmethod
    def require(backend: BackendName = "auto") -> None:
        """Raise `SandboxError`, with the causes and their fixes, unless that back end works."""
        choose(backend)

    @staticmethod
    @cache
    def system_paths() -> tuple[str, ...]:
        """Return the real path of each folder and file of the system that a command may read."""
        return tuple(map(os.path.realpath, system_paths(network=True)))

    def start(self, command: str | Sequence[str]) -> SandboxedProcess:
        """Start a command, with a thread that enforces its limits. It dies with this process.

        The caller reads and closes the three pipes. `SandboxError` means that nothing ran.
        """
        return self._start(command).result()

    async def astart(self, command: str | Sequence[str]) -> SandboxedProcess:
        """The async version of `start`."""
        starting = self._start(command)
        try:
            return await asyncio.wrap_future(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(_discard)
            raise

    def open(self, command: str | Sequence[str]) -> AbstractContextManager[SandboxedProcess]:
        """Run a command for the length of a `with` block, without a thread.

        The caller must serve the process's `readers`, and ask for its `excess` now and then.
        """
        return opened(choose(self.backend), self._job(command))

    def _start(self, command: str | Sequence[str]) -> Future[SandboxedProcess]:
        starting: Future[SandboxedProcess] = Future()
        starting.set_running_or_notify_cancel()

        def run() -> None:
            try:
                job = self._job(command)
                with opened(choose(self.backend), job, closes_pipes=False) as process:
                    starting.set_result(process)
                    supervise(process)
            except Exception as error:
                if starting.done():
                    raise
                starting.set_exception(SandboxError(str(error).rstrip(".") + "."))
            finally:
                if starting.done() and not starting.exception():
                    starting.result().exited.set_result(starting.result().poll() or 0)

        threading.Thread(target=run, name="ciel-sandbox", daemon=True).start()
        return starting

    def _job(self, command: str | Sequence[str]) -> Job:
        words = [command] if isinstance(command, str) else list(command)
        if not words or (not isinstance(command, str) and words[0].startswith("-")):
            raise SandboxError("the command names no program.")
        if any("\0" in text for text in (*words, *self.env, *self.env.values())):
            raise SandboxError("the command or a variable holds a NUL character. Remove it.")
        job = Job(
            command=command,
            network=self.network,
            read=tuple(map(_absolute, self.read)),
            write=tuple(map(_absolute, self.write)),
            workspace=self.workspace and Path(self.workspace).resolve(),
            cwd=self.cwd and _absolute(self.cwd),
            env=self.env,
            memory_mb=self.memory_mb,
            max_processes=self.max_processes,
        )
        if self.backend != "none":
            _check_paths(job)
        return job


@attrs.frozen(kw_only=True)
class WorkerSandbox(Sandbox):
    """A sandbox in which a write to the folder `no_write` fails, unless it is granted.

    If that folder is under `/tmp`, bubblewrap would otherwise let the write succeed in the
    command's own `/tmp`, where it is lost.
    """

    no_write: Path

    def _job(self, command: str | Sequence[str]) -> Job:
        return attrs.evolve(super()._job(command), no_write=(_absolute(self.no_write),))


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))


def _check_paths(job: Job) -> None:
    writable = [path.resolve() for path in (*job.write, job.workspace) if path]
    for path in (*job.read, *job.write):
        if not path.exists():
            raise SandboxError(f"{path} does not exist. Create it, or take it out of the config.")
        if path.resolve() == Path("/"):  # Its /proc would show the host's variables.
            raise SandboxError(f"{path} is the whole system. Grant only the folders that it needs.")
        # A command could swap it for a link to anywhere, which the next one would be given.
        steps = [step.resolve() for step in path.parents] if writable else []
        for folder in writable:
            if any(step.is_relative_to(folder) for step in steps):
                raise SandboxError(f"{path} lies inside {folder}, which is writable. Move it out.")


def _discard(starting: Future[SandboxedProcess]) -> None:
    if not starting.exception():
        process = starting.result()
        process.kill()
        for pipe in process.stdin, process.stdout, process.stderr:
            pipe.close()
