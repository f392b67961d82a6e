"""The Landlock back end, which needs no namespace, no privilege and no other program.

Landlock, seccomp and capabilities bind a thread and what it starts. So a short-lived thread
confines itself and starts the command, and the host is never forked.
"""

import ctypes
import glob
import os
import signal
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import landlockpy
from landlockpy import AccessFS, AccessNet, Ruleset, Scope
from seccompy.notify import Listener

from ciel_sandbox._backends import seccomp
from ciel_sandbox._backends.broker import Broker
from ciel_sandbox._backends.job import Job, Started, reap, scratch_folder, spawn, system_paths

_OLDEST_ABI = 3  # before it, any file could be truncated
_READ_FILE = AccessFS.READ_FILE | AccessFS.EXECUTE
_READ_FOLDER = _READ_FILE | AccessFS.READ_DIR
_WRITE_FILE = _READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_NEVER = AccessFS.MAKE_CHAR | AccessFS.MAKE_BLOCK | AccessFS.IOCTL_DEV
# Landlock cannot hide a file, and programs that do without these fail when they are refused.
_HARMLESS = """
    /proc/cpuinfo /proc/meminfo /sys/devices/system/cpu/online /etc/debian_version
    /etc/ssl/openssl.cnf /etc/mime.types /etc/python3*/sitecustomize.py
"""
_CAPABILITY_VERSION = 0x20080522

_Launched = tuple[str, Listener, subprocess.Popen[bytes]]


@contextmanager
def start(job: Job) -> Iterator[Started]:
    if landlockpy.abi_version() < _OLDEST_ABI:
        raise OSError("this kernel's Landlock is missing, disabled or too old")
    with ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        group = stack.enter_context(_guarded_group())
        with _ruleset(job, scratch) as ruleset:
            launch = _in_new_thread(partial(_launch, job, scratch, ruleset, group, _this_thread()))
        thread, listener, process = launch
        stack.enter_context(listener)
        # That thread shares the command's sandbox and our memory: it must be gone first.
        while os.path.exists(thread):
            time.sleep(0.0001)
        broker = Broker(listener=listener, writable=job.writable(scratch), group=group)
        yield Started(process=process, group=group, readers={listener.fileno(): broker.answer})


def _in_new_thread(function: Callable[[], _Launched]) -> _Launched:
    """Call a function in a thread that ends with it. A confined thread must not join a pool."""
    outcome: Future[_Launched] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, name="ciel-sandbox", daemon=True).start()
    return outcome.result()


def _this_thread() -> str:
    """Return the kernel's folder for this thread. Without a true /proc, it raises."""
    return "/proc/" + os.readlink("/proc/thread-self")


def _launch(job: Job, scratch: Path, ruleset: Ruleset, group: int, host_thread: str) -> _Launched:
    """Confine this thread for good, and start the command from it."""
    if (thread := _this_thread()) == host_thread:
        raise OSError("threads are greenlets here, as under gevent, so it would confine the host")
    program = seccomp.for_landlock(
        network=job.network, signals_are_scoped=Scope.SIGNAL in ruleset.scoped
    )
    argv, options = job.argv(), job.at_real_paths(scratch)
    seccomp.keep_in_group(group)
    ruleset.restrict()
    _drop_capabilities()
    listener = seccomp.load(program)
    process = spawn(argv, process_group=group, **options)
    return thread, listener, process


def _ruleset(job: Job, scratch: Path) -> Ruleset:
    # Sockets are left to seccomp, which sees every kind on every kernel.
    ruleset = Ruleset(handled_net=AccessNet.NONE, scoped=Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET)
    harmless = [path for pattern in _HARMLESS.split() for path in glob.glob(pattern)]
    for path in (
        *system_paths(network=job.network),
        *harmless,
        *map(str, job.read),
    ):
        ruleset.allow_path(path, _READ_FOLDER if os.path.isdir(path) else _READ_FILE)
    for device in ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"):
        ruleset.allow_path(device, AccessFS.READ_FILE | AccessFS.WRITE_FILE)
    for place in job.writable(scratch):
        ruleset.allow_path(place, ruleset.handled_fs & ~_NEVER if place.is_dir() else _WRITE_FILE)
    return ruleset


def _drop_capabilities() -> None:
    """With no_new_privs set, not even root's programs get them back."""
    header = ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION, 0))
    seccomp.checked(seccomp.libc.capset(header, bytes(24)))


@contextmanager
def _guarded_group() -> Iterator[int]:
    """A new process group. Its leader stays outside the sandbox, and kills it if the host dies."""
    script = "trap '' HUP; read _; kill -s KILL -- -$$"
    guard = subprocess.Popen(
        ["/bin/sh", "-c", script], stdin=subprocess.PIPE, env={}, process_group=0
    )
    with guard:
        try:
            yield guard.pid
        finally:
            os.killpg(guard.pid, signal.SIGKILL)
    reap(guard.pid)
