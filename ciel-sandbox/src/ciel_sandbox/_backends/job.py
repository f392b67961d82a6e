"""What every back end is asked to run, and what it hands back."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import attrs

# Not all of /usr or /etc: applications live in /usr/src, and their secrets in /etc.
_SYSTEM = """
    /bin /sbin /lib /lib64
    /usr/bin /usr/sbin /usr/lib /usr/lib64 /usr/libexec /usr/include /usr/share /usr/local
    /etc/alternatives /etc/ld.so.cache /etc/passwd /etc/group /etc/hosts /etc/os-release
"""
_SYSTEM_FOR_NETWORK = """
    /etc/resolv.conf /etc/nsswitch.conf /etc/services /etc/ssl/certs /etc/ssl/cert.pem
    /etc/ssl/openssl.cnf /etc/pki/tls/certs /etc/pki/ca-trust /etc/ca-certificates
"""
_VARIABLES = {
    "PATH": "/usr/local/bin:/usr/bin:/bin:/usr/local/sbin:/usr/sbin:/sbin",
    "LANG": "C.UTF-8",
    "TZ": "UTC",
    "GIT_CONFIG_NOSYSTEM": "1",  # git gives up if /etc/gitconfig is there but unreadable
}


@attrs.frozen(kw_only=True)
class Job:
    """One command, and all that it may reach. `workspace` is a real path."""

    command: str | Sequence[str]
    network: bool = False
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    no_write: tuple[Path, ...] = ()
    workspace: Path | None = None
    cwd: Path | None = None
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    memory_mb: int = 2048
    max_processes: int = 256

    def argv(self) -> list[str]:
        """A shell that sets its limits, and runs the command once it is sent an empty line."""
        shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
        if isinstance(self.command, str):
            action, words = 'exec </dev/null; eval "shift; $1"', [self.command]
        else:
            action, words = 'exec "$@"', list(self.command)
        script = f"{self._limits()} && read -r _ || exit 126; {action}"
        return [shell, "-c", script, os.path.basename(shell), *words]

    def environment(self, *, home: Path | str, scratch: Path | str) -> dict[str, str]:
        """Every variable of the command. None comes from this process."""
        return {**_VARIABLES, "HOME": str(home), "TMPDIR": str(scratch), **self.env}

    def writable(self, scratch: Path) -> tuple[Path, ...]:
        """The real path of all that it may change."""
        return (self.workspace or scratch, scratch, *(path.resolve() for path in self.write))

    def at_real_paths(self, scratch: Path) -> dict[str, Any]:
        """The options of `spawn` for a back end under which every folder keeps its path."""
        home = self.workspace or scratch
        return {"cwd": self.cwd or home, "env": self.environment(home=home, scratch=scratch)}

    def _limits(self) -> str:
        if sys.platform != "linux":
            return "ulimit -c 0"
        import resource

        memory = self.memory_mb * 2**20
        _, ceiling = resource.getrlimit(resource.RLIMIT_DATA)
        if ceiling != resource.RLIM_INFINITY:
            memory = min(memory, ceiling)
        # Data, not address space: Node, Java and Go reserve far more than they ever touch.
        return f"ulimit -c 0 && ulimit -d {memory // 1024}"


@attrs.frozen(kw_only=True)
class Started:
    """A command that waits for a line on its stdin. Killing `group` ends all that it starts."""

    process: subprocess.Popen[bytes]
    group: int
    # Descriptors to watch while it runs, and what to call when one is readable.
    readers: Mapping[int, Callable[[], None]] = attrs.Factory(dict)


Backend = Callable[[Job], AbstractContextManager[Started]]
"""A back end. It raises OSError, and runs nothing, if it cannot confine the job."""


@cache
def system_paths(*, network: bool) -> tuple[str, ...]:
    """The system's folders and files that a command may read."""
    names = _SYSTEM + (_SYSTEM_FOR_NETWORK if network else "")
    return tuple(filter(os.path.exists, names.split()))


def spawn(argv: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
    pipe = subprocess.PIPE
    return subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0, **options)


def reap(group: int) -> None:
    """Collect a killed group. A host that is a container's first process inherits its orphans."""
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A place for temporary files that lasts as long as one command."""
    folder = Path(tempfile.mkdtemp(prefix="ciel-sandbox-")).resolve()
    try:
        yield folder
    finally:
        try:
            folder.rmdir()
        except OSError:
            # Unlike shutil, these cope with any depth and with folders that were made unreadable.
            script = 'chmod -R u+rwx "$0"; rm -rf "$0"'
            subprocess.run(["/bin/sh", "-c", script, folder], capture_output=True, check=False)
