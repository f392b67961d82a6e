"""The bubblewrap back end: the command gets namespaces of its own, and sees only what is bound.

Mounts are most of its cost, so small files are copied and /usr is bound in one piece.
"""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

from ciel_sandbox._backends import seccomp
from ciel_sandbox._backends.job import Job, Started, reap, scratch_folder, spawn, system_paths

_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/shm": "/tmp",
    "/dev/random": "/dev/urandom",
}


@contextmanager
def start(job: Job) -> Iterator[Started]:
    program, sizes_tmpfs = _installed()
    with ExitStack() as stack:
        if sizes_tmpfs:
            temporary = ["--size", str(job.memory_mb * 2**20), "--tmpfs", "/tmp"]
        else:
            temporary = ["--bind", str(stack.enter_context(scratch_folder())), "/tmp"]
        # These are closed at once, since all tenants share the host's limit on descriptors.
        with ExitStack() as inherited:
            files = _Files(inherited)
            # Options go by descriptor, so that no variable shows in a list of processes.
            options = os.fsencode("\0".join([*temporary, *_options(job, files), ""]))
            argv = [program, "--args", files.holding(options), *job.argv()]
            # Linux may share the CPU by session, whatever the niceness, so none is started. The
            # host's terminal stays out of reach: there is no /dev/tty, and seccomp bars TIOCSTI.
            process = spawn(argv, env={}, pass_fds=files.descriptors, process_group=0)
        # The group holds the namespace's first process, whose death ends all the others.
        yield Started(process=process, group=process.pid)
    reap(process.pid)


@cache
def _installed() -> tuple[str, bool]:
    """Where bwrap is, and whether it is new enough to bound a folder that lives in memory."""
    program = shutil.which("bwrap")
    if program is None:
        raise FileNotFoundError("bwrap is not on PATH")
    usage = subprocess.run([program, "--help"], capture_output=True, timeout=20).stdout
    return program, b"--size" in usage


class _Files:
    """Open files for bwrap to inherit. Each method returns the descriptor, as an argument."""

    def __init__(self, stack: ExitStack) -> None:
        self.descriptors: list[int] = []
        self._stack = stack

    def at(self, path: str) -> str:
        return self._keep(os.open(path, os.O_RDONLY))

    def holding(self, data: bytes) -> str:
        if hasattr(os, "memfd_create"):
            descriptor = os.memfd_create("ciel-sandbox")
        else:  # a Python that was built for old systems
            descriptor, path = tempfile.mkstemp()
            os.unlink(path)
        argument = self._keep(descriptor)
        if os.pwrite(descriptor, data, 0) != len(data):
            raise OSError("there is no room for the sandbox's options")
        return argument

    def _keep(self, descriptor: int) -> str:
        self._stack.callback(os.close, descriptor)
        self.descriptors.append(descriptor)
        return str(descriptor)


def _options(job: Job, files: _Files) -> Iterator[str]:
    yield from ("--unshare-all", "--die-with-parent", "--cap-drop", "ALL", "--hostname", "sandbox")
    yield from ("--seccomp", files.holding(seccomp.for_bubblewrap()))
    if job.network:
        yield "--share-net"

    system = system_paths(network=job.network)
    with os.scandir("/usr") as entries:
        covered = [entry.path for entry in entries if entry.path not in system and _holds(entry)]
    covered = [name for name in covered if not _is_granted(Path(name), job)]
    yield from ("--ro-bind", "/usr", "/usr")
    for name in covered:
        yield from ("--tmpfs", name) if os.path.isdir(name) else ("--ro-bind", os.devnull, name)
    for name in system:
        if name.startswith("/usr/"):
            continue
        if os.path.isfile(name):
            yield from ("--file", files.at(name), name)
        elif os.path.islink(name) and os.path.dirname(name) == "/":  # /bin, where /usr is merged
            yield from ("--symlink", os.readlink(name), name)
        else:
            yield from ("--ro-bind", name, name)

    for device in ("/dev/null", "/dev/zero", "/dev/urandom"):
        yield from ("--dev-bind", device, device)
    for link, target in _LINKS.items():
        yield from ("--symlink", target, link)
    yield from ("--proc", "/proc")
    sealed = list(_folders_to_seal(job))
    for name in sealed:
        yield from ("--tmpfs", name)
    if job.cwd:  # It is empty, unless one of the mounts below fills it.
        yield from ("--dir", str(job.cwd))
    for path in job.read:
        yield from ("--ro-bind", str(path), str(path))
    # Last, so that no mount ever follows a link that a command has left there.
    for path in job.write:
        yield from ("--bind", str(path), str(path))
    home = "/workspace" if job.workspace else "/tmp"
    if job.workspace:
        yield from ("--bind", str(job.workspace), home)
    yield from ("--chdir", str(job.cwd or home))
    for name in ("/proc", *covered, *sealed, "/"):
        yield from ("--remount-ro", name)

    for name, value in job.environment(home=home, scratch="/tmp").items():
        yield from ("--setenv", name, value)


def _folders_to_seal(job: Job) -> Iterator[str]:
    """Outside /tmp, all that is not granted is read-only already."""
    for folder in job.no_write:
        if Path("/tmp") in folder.parents and not _is_granted(folder, job):
            yield str(folder)


def _is_granted(folder: Path, job: Job) -> bool:
    return any(folder.is_relative_to(path) for path in (*job.read, *job.write))


def _holds(entry: os.DirEntry[str]) -> bool:
    """Whether there is anything here to hide."""
    try:
        return not entry.is_symlink() and bool(os.listdir(entry))
    except OSError:
        return True
