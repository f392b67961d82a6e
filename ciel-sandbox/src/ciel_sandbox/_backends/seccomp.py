"""The system calls that a command may not make. For each call, the first rule that fits wins."""

import ctypes
import fcntl
import os
import socket
import stat
import struct
import termios
from collections.abc import Iterator
from contextlib import suppress
from errno import EACCES, ENOSYS, ENOTTY, EOPNOTSUPP, EPERM
from functools import cache

from seccompy import Action, ArgCmp, CmpOp, Filter, FilterFlag, syscall_nr
from seccompy.notify import Listener

libc = ctypes.CDLL(None, use_errno=True)

_PRIVILEGED = """
    unshare setns mount umount2 pivot_root chroot open_tree open_tree_attr move_mount fsopen
    fsconfig fsmount fspick mount_setattr bpf perf_event_open userfaultfd syslog fanotify_init
    keyctl add_key request_key open_by_handle_at
    ptrace process_vm_readv process_vm_writev process_madvise pidfd_getfd kcmp
"""
# Programs do without these when told that the kernel lacks them. The first five hide their
# arguments from a filter; the others hold memory that no process is charged for, or are shared.
_ABSENT = """
    clone3 openat2 io_uring_setup io_uring_enter io_uring_register
    memfd_create memfd_secret shmget shmat shmctl msgget msgsnd msgrcv msgctl
    semget semop semtimedop semctl mq_open mq_unlink
"""
_EXTENDED_ATTRIBUTES = """
    setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr removexattrat
    getxattr lgetxattr getxattrat listxattr llistxattr listxattrat file_setattr
"""
_ON_ANY_PROCESS = "prlimit64 sched_setaffinity sched_setscheduler sched_setparam sched_setattr"
_FILE_CHANGES = "chmod fchmod fchmodat fchmodat2 chown lchown fchown fchownat utimensat"
_SIGNALS = "kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"
_MODE_ARGUMENT = {
    "chmod": 1,
    "fchmod": 1,
    "fchmodat": 2,
    "fchmodat2": 2,
    "creat": 1,
    "mknod": 1,
    "mknodat": 2,
}
_CLONE_NEWUSER = 0x10000000
_F_SETOWN_EX = 15
_SET_SOCKET_OWNER = (0x8901, 0x8902)
_SET_MODE_FILTER = 1

# Goes before every filter: a call newer than these rules, or in the x32 numbering, is absent.
_ONLY_KNOWN_CALLS = b"".join(
    struct.pack("HBBI", *instruction)
    for instruction in [
        (0x20, 0, 0, 0),  # load the call's number
        (0x25, 0, 1, 469),  # if it is above that of file_setattr...
        (0x06, 0, 0, Action.ERRNO | ENOSYS),  # ...return this
    ]
)


@cache
def for_bubblewrap() -> bytes:
    """Namespaces do most of the work. This shuts the parts of the kernel that they share."""
    rules = _common_rules()
    for family in socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK:
        rules.allow("socket", args=[_equals(0, family)])
    rules.errno("socket", EACCES)
    return _ONLY_KNOWN_CALLS + rules.program


@cache
def for_landlock(*, network: bool, signals_are_scoped: bool) -> bytes:
    """Landlock guards what files hold. This guards the rest, with the broker's help."""
    rules = _common_rules()

    for family in (socket.AF_INET, socket.AF_INET6) if network else ():
        rules.allow("socket", args=[_equals(0, family)])
    rules.errno("socket", EACCES)
    for kind in socket.SOCK_STREAM, socket.SOCK_SEQPACKET:  # a datagram pair can send elsewhere
        rules.allow("socketpair", args=[_equals(0, socket.AF_UNIX), _equals(1, kind, mask=0xF)])
    rules.errno("socketpair", EACCES)

    for call in _numbers(_FILE_CHANGES):
        rules.notify(call)
    _refuse(rules, "utime utimes futimesat inotify_init inotify_init1", ENOSYS)
    _refuse(rules, _EXTENDED_ATTRIBUTES, EOPNOTSUPP)
    for request in _SET_SOCKET_OWNER:
        rules.errno("ioctl", EPERM, args=[_equals(1, request)])
    for family_of_requests in 0x5400, 0x8900:  # terminals and sockets, but no file systems
        rules.allow("ioctl", args=[_equals(1, family_of_requests, mask=0xFFFFFF00)])
    rules.errno("ioctl", ENOTTY)

    _refuse(rules, "setsid ioprio_set migrate_pages move_pages", EPERM)
    for call in _numbers(_ON_ANY_PROCESS):
        rules.allow(call, args=[_equals(0, 0)])
        rules.errno(call, EPERM)
    rules.allow("setpriority", args=[_equals(0, os.PRIO_PROCESS), _equals(1, 0)])
    rules.errno("setpriority", EPERM)
    # timeout(1) signals "its" group, which here would be the whole command.
    rules.errno("kill", EPERM, args=[_equals(0, 0)])
    if not signals_are_scoped:
        for call in _numbers(_SIGNALS):
            rules.notify(call)
        _refuse(rules, "pidfd_send_signal", ENOSYS)
        for request in fcntl.F_SETOWN, _F_SETOWN_EX:
            rules.errno("fcntl", EPERM, args=[_equals(1, request)])
    return _ONLY_KNOWN_CALLS + rules.program


def keep_in_group(group: int) -> None:
    """Let what this thread starts join one process group, and never leave it."""
    rules = Filter()
    rules.allow("setpgid", args=[_equals(1, group)])
    rules.errno("setpgid", EPERM)
    rules.load()


def load(program: bytes) -> Listener:
    """Put a compiled filter on this thread. seccompy would compile it anew for each command."""
    instructions = ctypes.create_string_buffer(program, len(program))
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    flags = int(FilterFlag.NEW_LISTENER)
    return Listener(checked(libc.syscall(syscall_nr("seccomp"), _SET_MODE_FILTER, flags, header)))


def checked(result: int) -> int:
    """The result of a call into libc, or its error."""
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _common_rules() -> Filter:
    rules = Filter()
    _refuse(rules, _PRIVILEGED, EPERM)
    _refuse(rules, _ABSENT, ENOSYS)
    rules.errno("clone", EPERM, args=[_has(0, _CLONE_NEWUSER)])
    for request in termios.TIOCSTI, termios.TIOCLINUX:
        rules.errno("ioctl", EPERM, args=[_equals(1, request)])
    # A set-user-id file in the workspace would lend this user's rights to whoever runs it.
    for name, mode in _MODE_ARGUMENT.items():
        for call in _numbers(name):
            rules.errno(call, EPERM, args=[_has(mode, stat.S_ISUID)])
    for name, flags in ("open", 1), ("openat", 2):
        for call in _numbers(name):
            for creates in os.O_CREAT, os.O_TMPFILE:
                rules.errno(call, EPERM, args=[_has(flags, creates), _has(flags + 1, stat.S_ISUID)])
    return rules


def _refuse(rules: Filter, names: str, error: int) -> None:
    for call in _numbers(names):
        rules.errno(call, error)


def _numbers(names: str) -> Iterator[int]:
    for name in names.split():
        with suppress(ValueError):  # ARM never had the oldest calls, such as chmod
            yield syscall_nr(name)


def _equals(index: int, value: int, *, mask: int = 0xFFFFFFFF) -> ArgCmp:
    """The kernel ignores the upper half of an int argument, so a rule must too."""
    return ArgCmp(index, CmpOp.MASKED_EQ, value, mask)


def _has(index: int, bits: int) -> ArgCmp:
    return _equals(index, bits, mask=bits)
