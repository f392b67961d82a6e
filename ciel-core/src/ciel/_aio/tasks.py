"""Tasks that outlive whoever started them."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

_kept: set[asyncio.Task[Any]] = set()


def start(work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop) -> asyncio.Task[T]:
    """A task that begins at once where Python can, which spares two turns of the loop."""
    if sys.version_info >= (3, 12) and isinstance(loop, asyncio.BaseEventLoop):
        return asyncio.Task(work, loop=loop, eager_start=True)
    return loop.create_task(work)


def keep(task: asyncio.Task[T]) -> asyncio.Task[T]:
    """Hold a task until it ends, since the loop itself holds it only weakly."""
    _kept.add(task)
    task.add_done_callback(_kept.discard)
    return task


def is_leaving(error: BaseException) -> bool:
    """Whether this task must end. Awaiting a future that another cancelled is only a failure."""
    if isinstance(error, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return not isinstance(error, Exception | SystemExit)


async def despite_cancellation(work: Coroutine[Any, Any, T]) -> T:
    """Await work that goes on to its end even if the caller is cancelled."""
    return await asyncio.shield(keep(asyncio.create_task(work)))
