"""Making a worker give way to the host, and one that spins to other scripts as well."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_NICENESS = 5  # At the lowest priority from the start, a short script would starve on a busy host.
_LOWEST_PRIORITY = 19
_SPINNING_SECONDS = 0.5


@contextlib.contextmanager
def giving_way(pid: int | None) -> Iterator[None]:
    if pid is None or not hasattr(os, "setpriority"):
        yield
        return
    _set_niceness(pid, os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS)
    watching = asyncio.ensure_future(_demote_if_spinning(pid))
    try:
        yield
    finally:
        watching.cancel()


async def _demote_if_spinning(pid: int) -> None:
    with contextlib.suppress(OSError):  # The worker has ended, or the system has no /proc.
        while _cpu_seconds(pid) < _SPINNING_SECONDS:
            await asyncio.sleep(_SPINNING_SECONDS / 2)
        _set_niceness(pid, _LOWEST_PRIORITY)


def _cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _set_niceness(pid: int, niceness: int) -> None:
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, pid, niceness)
        for thread in os.listdir(f"/proc/{pid}/task"):  # On Linux, each thread has its own.
            os.setpriority(os.PRIO_PROCESS, int(thread), niceness)
