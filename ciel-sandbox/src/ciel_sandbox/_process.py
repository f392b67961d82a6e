"""A process in a sandbox, and the work that the host must do for it while it runs."""

import os
import select
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import IO

from ciel_sandbox._backends.job import Backend, Job, Started
from ciel_sandbox._backends.processes import CHECK_EVERY
from ciel_sandbox._backends.usage import Usage

_NICENESS = 10
_BUSY_SECONDS = 3
_BUSY_SHARE = 0.7
_REST_PER_SECOND_OF_WORK = 4


class SandboxedProcess:
    """A command that `Sandbox.start` or `Sandbox.open` has started, with all its descendants.

    Attributes:
        stdin: An unbuffered pipe, as are `stdout` and `stderr`.
        exited: Gives the exit code once every process has ended. A signal is 128 plus its number.
        stopped: The limit for which `start` killed it, as a sentence, or None.
        readers: For a caller of `open`: descriptors, and what to call when one is readable.
        exit_descriptor: For a caller of `open`: it becomes readable at the exit, if there is one.
    """

    stdin: IO[bytes]
    stdout: IO[bytes]
    stderr: IO[bytes]
    exited: Future[int]
    stopped: str | None
    readers: Mapping[int, Callable[[], None]]
    exit_descriptor: int | None

    def __init__(self, _started: Started, _job: Job) -> None:
        self._popen = popen = _started.process
        assert popen.stdin and popen.stdout and popen.stderr  # noqa: PT018
        self.stdin, self.stdout, self.stderr = popen.stdin, popen.stdout, popen.stderr
        self.readers, self.stopped, self.exit_descriptor = _started.readers, None, None
        self.exited = Future()
        self.exited.set_running_or_notify_cancel()  # A waiter that gives up cannot cancel it.
        self._job = _job
        self._group = _started.group
        self._last_look = time.monotonic(), 0.0
        self._is_lowered = False
        self._is_killed = False
        self._killing = threading.Lock()

    def poll(self) -> int | None:
        """Return the first process's exit code, or None while it runs."""
        code = self._popen.poll()
        return code if code is None or code >= 0 else 128 - code

    def kill(self) -> None:
        """Kill every process, without waiting. It may be called again, and from any thread."""
        with self._killing:
            if not self._is_killed:  # Later, the group's number may be another's.
                self._is_killed = True
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._group, signal.SIGKILL)

    def excess(self) -> str | None:
        """Return the limit on memory or processes that the command has passed, or None.

        Only a caller of `Sandbox.open` needs to call it, since `Sandbox.start` checks by itself.
        From the first call on, the command runs at a lower priority.
        """
        self._lower_priority()
        return self._usage.excess()

    @cached_property
    def _usage(self) -> Usage:
        return Usage(self._group, self._popen.pid, self._job)

    def _check(self) -> None:
        """Record a limit that was passed, and lower the priority if a core was busy for seconds."""
        self.stopped, (then, used) = self._usage.excess(), self._last_look
        if (seconds := time.monotonic() - then) >= _BUSY_SECONDS:
            if self._usage.cpu_seconds() - used >= _BUSY_SHARE * seconds:
                self._lower_priority()
            self._last_look = time.monotonic(), self._usage.cpu_seconds()

    def _lower_priority(self) -> None:
        """Let the host, and commands that have only just begun, go first from now on."""
        with self._killing, suppress(OSError):
            if not self._is_lowered and not self._is_killed:
                self._is_lowered = True
                own = os.getpriority(os.PRIO_PROCESS, 0)
                os.setpriority(os.PRIO_PGRP, self._group, own + _NICENESS)


@contextmanager
def opened(backend: Backend, job: Job, *, closes_pipes: bool = True) -> Iterator[SandboxedProcess]:
    """Start a job, and kill it at the end. Bubblewrap also dies with the thread that calls this."""
    with backend(job) as started:
        process = SandboxedProcess(started, job)
        try:
            with suppress(OSError, AttributeError):
                process.exit_descriptor = os.pidfd_open(started.process.pid)
            with suppress(BrokenPipeError):  # A sandbox that gave up says why on stderr.
                process.stdin.write(b"\n")
            if isinstance(job.command, str):
                process.stdin.close()
            yield process
        finally:
            process.kill()
            for pipe in (process.stdin, process.stdout, process.stderr) if closes_pipes else ():
                pipe.close()
            started.process.wait()
            if process.exit_descriptor is not None:
                os.close(process.exit_descriptor)
    if closes_pipes:
        process.exited.set_result(process.poll() or 0)


def supervise(process: SandboxedProcess, *, seconds: float = float("inf")) -> None:
    """Answer the back end and check the limits until the process exits. Then kill the rest."""
    poller = select.poll()
    for descriptor in (*process.readers, process.exit_descriptor):
        if descriptor is not None:
            poller.register(descriptor, select.POLLIN)
    deadline, next_check = time.monotonic() + seconds, time.monotonic() + CHECK_EVERY
    while process.poll() is None and not process.stopped and time.monotonic() < deadline:
        for descriptor, events in poller.poll(CHECK_EVERY * 1000):
            if descriptor in process.readers and events & select.POLLIN:
                before = time.thread_time()
                process.readers[descriptor]()
                # That work holds the interpreter's lock, so a process may not ask for it nonstop.
                time.sleep((time.thread_time() - before) * _REST_PER_SECOND_OF_WORK)
            else:
                poller.unregister(descriptor)
        if time.monotonic() >= next_check:
            process._check()
            next_check = time.monotonic() + CHECK_EVERY
    process.kill()
