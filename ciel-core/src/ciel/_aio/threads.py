"""Worker threads for plain functions.

`concurrent.futures` joins its workers at exit, so one stuck tool would keep the process alive.
These are daemons, started on demand and gone when idle.
"""

from __future__ import annotations

import asyncio
import contextvars
import functools
import inspect
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

MAX_THREADS = 1024
_IDLE_SECONDS = 30


class Job:
    """One function on its way through a thread. It cannot be stopped once it has started."""

    __slots__ = ("_after", "_context", "_function", "_lock", "_outcome", "started", "stopped")

    def __init__(self, function: Callable[[], Any]) -> None:
        self.started = self.stopped = False
        self._function = function
        self._context = contextvars.copy_context()
        self._outcome: asyncio.Future[tuple[Any, BaseException | None]]
        self._outcome = asyncio.get_running_loop().create_future()
        self._lock = threading.Lock()
        self._after: Callable[[], object] | None = None
        _workers.submit(self)

    async def result(self) -> Any:
        try:
            value, error = await self._outcome
        except asyncio.CancelledError:
            with self._lock:
                self.stopped |= not self.started  # One that still waits for a thread never runs.
            _workers.withdraw(self)
            raise
        if error is not None:
            raise error
        return value

    def when_stopped(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if not self.stopped:
                self._after = callback
                return
        callback()

    def run(self, on_free: Callable[[], None]) -> None:
        with self._lock:
            self.started = not self.stopped
        value = error = None
        try:
            if self.started:
                value = self._context.run(self._function)
        except BaseException as raised:
            error = raised
        with self._lock:
            self.stopped = True
        on_free()
        if self._after:
            self._after()
        call_soon(self._outcome.get_loop(), resolve, self._outcome, (value, error))


def resolve(future: asyncio.Future[Any], value: Any = None) -> None:
    if not future.done():
        future.set_result(value)


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., Any], *args: Any) -> bool:
    """Schedule a callback from any thread. False if the loop has closed."""
    try:
        loop.call_soon_threadsafe(callback, *args)
    except RuntimeError:
        return False
    return True


async def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function, sync or async, without blocking the loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    value = await Job(functools.partial(function, *args, **kwargs)).result()
    return await value if inspect.isawaitable(value) else value


class _Workers:
    """The thread that was idle last works first, so that after a burst the others can end."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._threads = 0
        # Both are ordered sets: the inboxes of idle threads, and jobs for which none is left.
        self._idle: dict[queue.SimpleQueue[Job], None] = {}
        self._waiting: dict[Job, None] = {}

    def submit(self, job: Job) -> None:
        with self._lock:
            if self._idle:
                inbox, _ = self._idle.popitem()
            elif self._threads < MAX_THREADS:
                inbox = queue.SimpleQueue()
                threading.Thread(target=self._work, args=[inbox], name="ciel", daemon=True).start()
                self._threads += 1
            else:
                self._waiting[job] = None
                return
        inbox.put(job)

    def withdraw(self, job: Job) -> None:
        with self._lock:
            self._waiting.pop(job, None)

    def _free(self, inbox: queue.SimpleQueue[Job]) -> None:
        with self._lock:
            if job := next(iter(self._waiting), None):
                del self._waiting[job]
                inbox.put(job)
            else:
                self._idle[inbox] = None

    def _work(self, inbox: queue.SimpleQueue[Job]) -> None:
        on_free = functools.partial(self._free, inbox)
        while True:
            try:
                inbox.get(timeout=_IDLE_SECONDS).run(on_free)
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        del self._idle[inbox]
                        self._threads -= 1
                        return


_workers = _Workers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_workers.reset)
