"""Run a command to its end, within its limits, and leave nothing behind."""

import os
import select
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NotRequired, TypedDict

from ciel_sandbox import SandboxedProcess
from ciel_shell._settings import ShellSettings
from ciel_shell._terminal import Terminal
from ciel_shell._turns import turns_of

_CHECK_EVERY = 0.1  # seconds between looks at memory and processes
_FLOOD_BYTES = 32 * 2**20
_READ_BYTES = 16_384
_EXIT_POLL_SECONDS = 0.02  # where no descriptor tells of an exit
_DRAIN_SECONDS = 1.0


class Outcome(TypedDict):
    exit_code: int | None
    stdout: str
    stderr: str
    stopped: NotRequired[str]


class Supervisor:
    """Collects a command's output and enforces its limits, in the thread that started it."""

    def __init__(
        self,
        process: SandboxedProcess,
        settings: ShellSettings,
        workspace: Path,
        cancelled: threading.Event,
    ) -> None:
        self._process = process
        self._readers = dict(process.readers)
        self._settings = settings
        self._cancelled = cancelled
        self._stdout = Terminal(settings.max_output_bytes)
        self._stderr = Terminal(settings.max_output_bytes)
        self._turns = turns_of(workspace)
        self._deadline = time.monotonic() + settings.timeout
        self._poller = select.poll()
        self._poll_seconds = _EXIT_POLL_SECONDS

    def supervise(self) -> Outcome:
        process = self._process
        stdout, stderr = process.stdout.fileno(), process.stderr.fileno()
        self._readers[stdout] = partial(self._read, stdout, self._stdout)
        self._readers[stderr] = partial(self._read, stderr, self._stderr)
        if (at_exit := process.exit_descriptor) is not None:
            self._readers[at_exit] = partial(self._forget, at_exit)
            self._poll_seconds = _CHECK_EVERY
        for descriptor in self._readers:
            self._poller.register(descriptor, select.POLLIN)
        stopped = self._wait()
        process.kill()
        self._drain(stdout, stderr)

        outcome = Outcome(
            exit_code=None, stdout=self._stdout.finish(), stderr=self._stderr.finish()
        )
        if stopped:
            outcome["stopped"] = f"The command was killed. {stopped}"
        else:
            outcome["exit_code"] = process.poll()
        return outcome

    def _wait(self) -> str | None:
        """Collect output until the shell exits, or return the reason to stop it."""
        next_check = time.monotonic() + _CHECK_EVERY
        flood = max(_FLOOD_BYTES, 2 * self._settings.max_output_bytes)
        while self._process.poll() is None:
            now = time.monotonic()
            if self._cancelled.is_set():
                return "The call was cancelled."
            if now >= self._deadline:
                return f"It timed out after {self._settings.timeout:g} s."
            if self._stdout.received + self._stderr.received > flood:
                return f"It printed more than {flood // 2**20} MB; send long output to a file."
            if now >= next_check:
                if reason := self._process.excess():
                    return reason
                next_check = time.monotonic() + _CHECK_EVERY
            seconds = max(min(next_check - time.monotonic(), self._poll_seconds), 0)
            if self._poller.poll(seconds * 1000):
                with self._turns.take(seconds) as is_our_turn:
                    if is_our_turn:
                        self._serve()
        return None

    def _drain(self, *pipes: int) -> None:
        """Read what is left. The pipes close as the last processes die."""
        seconds = _DRAIN_SECONDS  # waiting for a turn does not count, or output would be lost
        while self._readers.keys() & pipes and seconds > 0:
            with self._turns.take(_CHECK_EVERY) as is_our_turn:
                if is_our_turn or self._cancelled.is_set() or time.monotonic() > self._deadline:
                    seconds -= _timed(self._serve, time.thread_time)
            if self._readers.keys() & pipes:
                seconds -= _timed(partial(self._poller.poll, _CHECK_EVERY * 1000), time.monotonic)

    def _serve(self) -> None:
        for descriptor, events in self._poller.poll(0):
            if events & select.POLLIN:
                self._readers[descriptor]()
            else:
                self._forget(descriptor)

    def _read(self, pipe: int, terminal: Terminal) -> None:
        if chunk := os.read(pipe, _READ_BYTES):
            self._turns.charge(_timed(partial(terminal.add, chunk), time.thread_time))
        else:
            self._forget(pipe)

    def _forget(self, descriptor: int) -> None:
        self._poller.unregister(descriptor)
        del self._readers[descriptor]


def _timed(function: Callable[[], object], clock: Callable[[], float]) -> float:
    start = clock()
    function()
    return clock() - start
