"""The one event loop on which every sync method runs its async twin."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import os
import threading
from collections.abc import Coroutine
from typing import Any, Generic, TypeVar

from ciel._aio.tasks import keep

T = TypeVar("T")

_WIND_DOWN_SECONDS = 5
_WAKE_SECONDS = 0.2  # A Ctrl-C that lands just before a wait begins does not interrupt it.

_lock = threading.Lock()
_loop: asyncio.AbstractEventLoop | None = None


def run_sync(work: Coroutine[Any, Any, T]) -> T:
    """Wait for a coroutine. Ctrl-C cancels it, lets it wind down, and is raised again."""
    loop = _loop or _start()
    if asyncio._get_running_loop() is loop:
        work.close()
        raise RuntimeError(
            "A sync method of Ciel was called from async code that Ciel runs, and would wait for "
            "itself. Await its async twin instead, such as arun() or acall()."
        )
    errand = _Errand(work)
    try:
        loop.call_soon_threadsafe(errand.start)
        while not errand.done.acquire(timeout=_WAKE_SECONDS):
            pass
    except BaseException as interrupt:
        loop.call_soon_threadsafe(errand.cancel)
        if errand.done.acquire(timeout=_WIND_DOWN_SECONDS) and hasattr(errand.error, "run"):
            interrupt.run = errand.error.run  # type: ignore[attr-defined, union-attr]
        raise
    if errand.error is not None:
        raise errand.error
    return errand.value


class _Errand(Generic[T]):
    """Unlike a concurrent future, it keeps the very exception and can be awaited once cancelled."""

    value: T

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self.error: BaseException | None = None
        self.done = threading.Lock()
        self.done.acquire()
        self._work = work
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = keep(asyncio.create_task(self._run()))

    def cancel(self) -> None:
        if self._task:
            self._task.get_loop().call_soon(self._task.cancel)  # After its first step.

    async def _run(self) -> None:
        try:
            self.value = await self._work
        except BaseException as error:
            self.error = error
        self.done.release()


def _start() -> asyncio.AbstractEventLoop:
    global _loop
    with _lock:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_serve, args=[_loop], name="ciel-loop", daemon=True).start()
        return _loop


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # A task that a tool spawned may raise these, and they must not stop every other run.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


@atexit.register
def _wind_down() -> None:
    """Cancel what is left, which closes the resources that nobody closed."""

    async def cancel_all() -> None:
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=2)

    if _loop is not None:
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(cancel_all(), _loop).result(2.5)


def _forget_after_fork() -> None:
    global _lock, _loop
    _lock, _loop = threading.Lock(), None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_after_fork)
