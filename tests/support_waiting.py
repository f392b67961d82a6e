"""Waiting for what another thread or process does."""

import time

import anyio.to_thread


def until(condition, seconds=60):
    """Call a function until its value is true, and return that value."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(pause)
        pause = min(1.2 * pause, 0.05)
    return value


async def auntil(condition):
    """The async version of `until`."""
    return await anyio.to_thread.run_sync(until, condition)
