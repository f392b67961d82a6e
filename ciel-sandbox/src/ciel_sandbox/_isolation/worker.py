"""One worker process, and the thread that reads from it. It belongs to no event loop."""

import itertools
import os
import re
import select
import signal
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, Protocol

from ciel_sandbox._errors import SandboxError
from ciel_sandbox._isolation import messages
from ciel_sandbox._isolation.messages import MAX_MESSAGE_BYTES, BrokenMessage, Message, Ready, Reply
from ciel_sandbox._process import SandboxedProcess

START_SECONDS = 60
CLOSE_SECONDS = 2
_TICK_SECONDS = 0.25
_LATE_SECONDS = 1  # A caller that still waits stops the worker itself, and sooner.
_READ_BYTES = 65_536
_KEPT_OUTPUT_BYTES = 2000
_MOST_UNSENT_BYTES = 4 * MAX_MESSAGE_BYTES
_REST_PER_SECOND_OF_WORK = 4
_SHORTEST_REST = 0.005
_SIGNALS = frozenset(signal.Signals)


class Listener(Protocol):
    """Hears all about one request, in the worker's thread. `deadline` is on the monotonic clock."""

    deadline: float

    def receive(self, message: Message) -> None: ...

    def lose(self, why: str) -> None: ...


class Worker:
    """Starts a process, passes requests to it, and kills it when it breaks a rule.

    Attributes:
        ready: Gives None once the toolset is imported, or else the reason why it never was.
        ended: Is done once the process has gone.
        why_stopped: Completes "The worker …". Once it is set, no request is sent.
        has_failed: It did not stop by the host's own choice, so its successor may have to wait.
    """

    def __init__(self, start: Callable[[], SandboxedProcess], on_tick: Callable[[], None]) -> None:
        self.ready: Future[str | None] = _signal()
        self.ended: Future[None] = _signal()
        self.why_stopped: str | None = None
        self.has_failed = False
        self._start = start
        self._on_tick = on_tick
        self._process: SandboxedProcess | None = None
        self._lock = threading.RLock()
        self._ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._unsent = bytearray()
        self._received = bytearray()
        self._output = b""
        self._waker: int | None = None
        self._kill_at = time.monotonic() + START_SECONDS
        self._rest = 0.0

    def start(self) -> None:
        threading.Thread(target=self._run, name="ciel-isolation", daemon=True).start()

    def request(self, message: dict[str, Any], listener: Listener) -> int | None:
        """Send a request and return its id, or return None if the worker has stopped."""
        message["id"] = request_id = next(self._ids)
        line = messages.encode(message)
        with self._lock:
            if self.why_stopped:
                return None
            self._listeners[request_id] = listener
            self._write(line)
        return request_id

    def send(self, message: Mapping[str, Any]) -> None:
        line = messages.encode(message)
        with self._lock:
            if not self.why_stopped:
                self._write(line)

    def forget(self, request_id: int) -> None:
        with self._lock:
            self._listeners.pop(request_id, None)

    def kill(self, why: str, *, is_failure: bool = True) -> None:
        """Kill all its processes now. `why` completes "The worker was stopped: "."""
        with self._lock:
            self._stop(f"was stopped: {why}", is_failure)
            if self._process:
                self._process.kill()

    def kill_if_alone(self, request_id: int) -> bool:
        with self._lock:
            if is_alone := self._listeners.keys() <= {request_id}:
                self.kill("its call was cancelled", is_failure=False)
            return is_alone

    def close(self) -> None:
        """Let it close its resources and exit. It is killed if that takes long."""
        with self._lock:
            self._stop("was closed", False)
            self._kill_at = time.monotonic() + (CLOSE_SECONDS if self.ready.done() else 0)
            self._wake()

    def last_output(self) -> str:
        """The end of what it has printed, without control characters. It is not masked."""
        text = self._output.decode(errors="replace")
        if len(self._output) == _KEPT_OUTPUT_BYTES:  # Half a secret would not be masked.
            text = "…" + "".join(text.split(maxsplit=1)[1:])
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text).strip()

    def _stop(self, why: str, is_failure: bool) -> None:
        with self._lock:
            if not self.why_stopped:
                self.has_failed, self.why_stopped = is_failure, why

    def _write(self, line: bytes) -> None:
        was_empty = not self._unsent
        self._unsent += line
        if was_empty:
            self._flush()
        if len(self._unsent) > _MOST_UNSENT_BYTES:
            self.kill("it does not read its requests")
        elif self._unsent and was_empty:
            self._wake()

    def _flush(self) -> None:
        assert self._process
        try:
            del self._unsent[: os.write(self._process.stdin.fileno(), self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # It has died, which its thread is about to see.
            self._unsent.clear()

    def _wake(self) -> None:
        with self._lock, suppress(BlockingIOError):
            if self._waker is not None:
                os.write(self._waker, b".")

    # The methods below run in the worker's thread.

    def _run(self) -> None:
        try:
            process = self._start()
            with process.stdin, process.stdout, process.stderr:
                try:
                    self._process = process
                    self._serve(process)
                except BrokenMessage as error:
                    self.kill(str(error))
                finally:
                    process.kill()
                    self._explain_exit(process)
        except Exception as error:
            why = str(error) if isinstance(error, SandboxError) else repr(error)
            self._stop(f"could not start: {why.rstrip('.')}", True)
        finally:
            with self._lock:
                self._stop("was lost", True)
                listeners, self._listeners = self._listeners, {}
            if not self.ready.done():
                output = self.last_output()
                detail = f" Its last output: {output}" if output else ""
                self.ready.set_result(f"{self.why_stopped}.{detail}")
            for listener in listeners.values():
                listener.lose(str(self.why_stopped))
            self.ended.set_result(None)

    def _serve(self, process: SandboxedProcess) -> None:
        woken, self._waker = os.pipe()
        try:
            for pipe in self._waker, *(p.fileno() for p in (process.stdin, process.stdout)):
                os.set_blocking(pipe, False)
            os.set_blocking(process.stderr.fileno(), False)
            process.exited.add_done_callback(lambda _: self._wake())
            self._pump(process, woken)
        finally:
            with self._lock:
                os.close(woken)
                os.close(self._waker)
                self._waker = None

    def _pump(self, process: SandboxedProcess, woken: int) -> None:
        requests, replies = process.stdin.fileno(), process.stdout.fileno()
        poller, next_tick = select.poll(), 0.0
        for pipe in replies, process.stderr.fileno(), woken:
            poller.register(pipe, select.POLLIN)
        while True:
            has_exited = process.exited.done()
            with self._lock:
                if self.why_stopped:  # The end of its input tells it to close.
                    process.stdin.close()
                if is_writing := bool(self._unsent) and not self.why_stopped:
                    poller.register(requests, select.POLLOUT)
            events = poller.poll(0 if has_exited else _TICK_SECONDS * 1000)
            if is_writing:
                poller.unregister(requests)
            for pipe, _ in events:
                if pipe == requests:
                    with self._lock:
                        self._flush()
                elif pipe == woken:
                    os.read(woken, _READ_BYTES)
                elif not self._read(pipe, is_message=pipe == replies):
                    poller.unregister(pipe)
                    if pipe == replies:  # Its exit code should follow at once.
                        self._kill_at = min(self._kill_at, time.monotonic() + CLOSE_SECONDS)
            if time.monotonic() >= next_tick:
                next_tick = time.monotonic() + _TICK_SECONDS
                self._check_clocks()
            if has_exited and (not events or time.monotonic() > self._kill_at):
                return
            if has_exited:  # On macOS, a process that has left the group may go on writing.
                self._kill_at = min(self._kill_at, time.monotonic() + CLOSE_SECONDS)
            if self._rest >= _SHORTEST_REST:
                time.sleep(self._rest)
                self._rest = 0

    def _read(self, pipe: int, *, is_message: bool) -> bool:
        """Read what has come, and return False at the pipe's end."""
        began, is_wanted = time.thread_time(), False
        chunk = os.read(pipe, _READ_BYTES)
        if not is_message:
            self._output = (self._output + chunk[-_KEPT_OUTPUT_BYTES:])[-_KEPT_OUTPUT_BYTES:]
        else:
            *ends, rest = chunk.split(b"\n")
            wanted = []
            for end in ends:
                line, self._received = self._received + end, bytearray()
                wanted.append(self._deliver(messages.decode(line)))
            is_wanted = all(wanted)
            self._received += rest
            if len(self._received) > MAX_MESSAGE_BYTES:
                raise BrokenMessage(f"it sent a message of over {MAX_MESSAGE_BYTES >> 20} MB")
        # Replies are bounded by requests. All else is paid for with a rest, since it holds the
        # interpreter's lock.
        if not is_wanted:
            self._rest += (time.thread_time() - began) * _REST_PER_SECOND_OF_WORK
        return bool(chunk)

    def _deliver(self, message: Message) -> bool:
        """Pass a message on, and tell whether it was one that the host waited for."""
        with self._lock:
            if isinstance(message, Ready):
                if self.ready.done():
                    raise BrokenMessage("it sent a message that is not in the protocol")
                if not self.why_stopped:
                    self._kill_at = float("inf")
                self.ready.set_result(None)
                return True
            is_reply = isinstance(message, Reply)
            listener = (self._listeners.pop if is_reply else self._listeners.get)(message.id, None)
        if listener:
            listener.receive(message)
        return is_reply and listener is not None

    def _check_clocks(self) -> None:
        now = time.monotonic()
        with self._lock:
            if any(now > each.deadline + _LATE_SECONDS for each in self._listeners.values()):
                self.kill("a call passed its deadline")
            elif now > self._kill_at and not self.ready.done():
                self.kill(f"it took over {START_SECONDS} s to start")
            elif now > self._kill_at:
                self.kill("it closed its pipe")
        self._on_tick()

    def _explain_exit(self, process: SandboxedProcess) -> None:
        wait([process.exited], START_SECONDS)
        if process.stopped:
            self._stop(f"was stopped: i{process.stopped[1:].rstrip('.')}", True)
        code = process.poll() or 0
        cause = f" ({signal.Signals(code - 128).name})" if code - 128 in _SIGNALS else ""
        self._stop(f"exited with code {code}{cause}", True)


def _signal() -> Future[Any]:
    """Return a future that any loop can wait for, and that no waiter can cancel."""
    signal: Future[Any] = Future()
    signal.set_running_or_notify_cancel()
    return signal
