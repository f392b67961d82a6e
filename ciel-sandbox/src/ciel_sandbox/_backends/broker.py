"""Answers the system calls that Landlock does not judge: chmod, chown, touch; kill before 6.12.

A command could change a path after it was checked. So the broker opens the file, checks what it
opened, and makes the change itself.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from errno import EFAULT, EPERM
from pathlib import Path

import attrs
from seccompy import syscall_name
from seccompy.notify import Listener, Notification, RespFlag

from ciel_sandbox._backends.seccomp import checked, libc

_AT_FDCWD = -100
_AT_SYMLINK_NOFOLLOW = 0x100
_PATH_MAX = 4096
_TWO_TIMESPECS = 32


@attrs.frozen(kw_only=True)
class Broker:
    listener: Listener
    writable: tuple[Path, ...]
    group: int

    def answer(self) -> None:
        """Answer the call that is waiting."""
        with suppress(OSError):  # the caller may die at any point
            call = self.listener.recv()
            try:
                flags = self._carry_out(call)
            except OSError as error:
                self.listener.respond(call.id, error=error.errno or EPERM)
            else:
                self.listener.respond(call.id, flags=flags)

    def _carry_out(self, call: Notification) -> RespFlag:
        match syscall_name(call.nr), call.args:
            case "chmod", [path, mode, *_]:
                self._chmod(call, (_AT_FDCWD, path, 0), mode)
            case "fchmod", [descriptor, mode, *_]:
                self._chmod(call, (descriptor, 0, 0), mode)
            case "fchmodat", [folder, path, mode, *_]:
                self._chmod(call, (folder, path, 0), mode)
            case "fchmodat2", [folder, path, mode, flags, *_]:
                self._chmod(call, (folder, path, flags), mode)
            case "chown", [path, user, group, *_]:
                self._chown(call, (_AT_FDCWD, path, 0), user, group)
            case "lchown", [path, user, group, *_]:
                self._chown(call, (_AT_FDCWD, path, _AT_SYMLINK_NOFOLLOW), user, group)
            case "fchown", [descriptor, user, group, *_]:
                self._chown(call, (descriptor, 0, 0), user, group)
            case "fchownat", [folder, path, user, group, flags, *_]:
                self._chown(call, (folder, path, flags), user, group)
            case "utimensat", [folder, path, times, flags, *_]:
                self._touch(call, (folder, path, flags), times)
            case _:
                # A signal. Its target is a plain number, which cannot change after this check.
                self._check_target(_signed(call.args[0]))
                return RespFlag.CONTINUE
        return RespFlag.NONE

    def _chmod(self, call: Notification, place: tuple[int, int, int], mode: int) -> None:
        with self._writable_file(call, *place) as file:
            os.chmod(file, mode & 0o3777)

    def _chown(self, call: Notification, place: tuple[int, int, int], *owner: int) -> None:
        """Files cannot be given away, but `cp -p` and `tar` ask for the owner that they have."""
        with self._writable_file(call, *place) as file:
            status = os.stat(file)
            for wanted, present in zip(owner, (status.st_uid, status.st_gid), strict=True):
                _require(_signed(wanted) in (-1, _signed(present)))

    def _touch(self, call: Notification, place: tuple[int, int, int], address: int) -> None:
        times = _memory(call.pid, address, _TWO_TIMESPECS) if address else None
        _require(times is None or len(times) == _TWO_TIMESPECS, EFAULT)
        with self._writable_file(call, *place) as file:
            checked(libc.utimensat(_AT_FDCWD, os.fsencode(file), times, 0))

    def _check_target(self, pid: int) -> None:
        _require(pid > 0 and pid != self.group and os.getpgid(pid) == self.group)

    @contextmanager
    def _writable_file(
        self, call: Notification, folder: int, address: int, flags: int
    ) -> Iterator[str]:
        """A name, which cannot be redirected, for the file that the caller means."""
        descriptor = _open_as(call.pid, _signed(folder), address, flags)
        try:
            _require(self.listener.valid(call.id))  # the pid was still the caller's
            name = f"/proc/self/fd/{descriptor}"
            location, status = Path(os.readlink(name)), os.fstat(descriptor)
            _require(any(map(location.is_relative_to, self.writable)))
            # Another sandbox's mounts can bear the same names as ours.
            _require(status.st_nlink == 0 or os.path.samestat(status, location.lstat()))
            yield name
        finally:
            os.close(descriptor)


def _open_as(pid: int, folder: int, address: int, flags: int) -> int:
    """Find a file as the process would: from its folder or descriptor, by a path in its memory."""
    path = os.fsdecode(_memory(pid, address, _PATH_MAX).partition(b"\0")[0]) if address else ""
    start = f"/proc/{pid}/cwd" if folder == _AT_FDCWD else f"/proc/{pid}/fd/{folder}"
    if not path:
        return os.open(start, os.O_PATH)
    if path.startswith("/proc/self/"):  # how glibc changes the mode of a file that it has open
        path = path.replace("self", str(pid), 1)
    no_follow = os.O_NOFOLLOW if flags & _AT_SYMLINK_NOFOLLOW else 0
    return os.open(os.path.join(start, path), os.O_PATH | no_follow)


def _memory(pid: int, address: int, size: int) -> bytes:
    _require(address < 2**62, EFAULT)
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _signed(argument: int) -> int:
    return ctypes.c_int(argument).value


def _require(condition: bool, error: int = EPERM) -> None:
    if not condition:
        raise OSError(error, os.strerror(error))
