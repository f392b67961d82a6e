"""Running several calls side by side."""

from __future__ import annotations

import asyncio

from ciel._aio.tasks import despite_cancellation
from ciel._dispatch.passage import Passage
from ciel._values.result import ToolResult


async def run_all(passages: list[Passage]) -> list[ToolResult]:
    """Run calls side by side. If the caller leaves, every one of them is settled first."""
    if len(passages) < 2:
        return [await passages[0].run()] if passages else []
    running = [asyncio.create_task(passage.run()) for passage in passages]
    try:
        await asyncio.wait(running)
    except asyncio.CancelledError:
        await despite_cancellation(_cancel_all(passages, running))
        raise
    if errors := [error for task in running if (error := task.exception())]:
        raise errors[0]
    return [task.result() for task in running]


async def _cancel_all(passages: list[Passage], running: list[asyncio.Task[ToolResult]]) -> None:
    for task in running:
        task.cancel()
    await asyncio.gather(*running, return_exceptions=True)
    for passage in passages:
        if passage.result is None:
            await passage.cancel()
