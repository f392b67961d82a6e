"""One tenant's connections to a server at which each user signs in. The rules:

1. Each user has a connection of their own, so no session is shared.
2. A connection that nobody is using closes when it has been idle for long, or when the tenant has
   too many. Those in use are bounded by the tenant's slots.
"""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from ciel_bridges._consume.connection import McpConnection

MAX_IDLE = 64
IDLE_SECONDS = 300


@attrs.define
class _Entry:
    connection: "McpConnection"
    requests: int = 0
    used_at: float = 0.0


class UserConnections:
    """It is built and closed on the connections' event loop, and used from any thread."""

    def __init__(self, connect: Callable[[str | None], "McpConnection"]) -> None:
        self._connect = connect
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._entries: dict[str | None, _Entry] = {}  # The one that was used last comes last.
        self._closing: set[asyncio.Task[None]] = set()
        self._timer = self._loop.call_later(IDLE_SECONDS / 10, self._close_idle_regularly)

    @contextlib.contextmanager
    def of(self, user: str | None) -> Iterator["McpConnection"]:
        with self._lock:
            entry = self._entries.pop(user, None) or _Entry(self._connect(user))
            self._entries[user] = entry
            entry.requests += 1
        try:
            yield entry.connection
        finally:
            with self._lock:
                entry.requests -= 1
                entry.used_at = time.monotonic()
            if len(self._entries) > MAX_IDLE:
                with contextlib.suppress(RuntimeError):  # The loop has ended.
                    self._loop.call_soon_threadsafe(self._close_idle)

    async def close(self) -> None:
        self._timer.cancel()
        with self._lock:
            entries, self._entries = self._entries, {}
        closing = [entry.connection.close() for entry in entries.values()]
        await asyncio.gather(*closing, *self._closing)

    def _close_idle_regularly(self) -> None:
        self._close_idle()
        self._timer = self._loop.call_later(IDLE_SECONDS / 10, self._close_idle_regularly)

    def _close_idle(self) -> None:
        with self._lock:
            idle = [user for user, entry in self._entries.items() if not entry.requests]
            oldest = time.monotonic() - IDLE_SECONDS
            expired = [user for user in idle if self._entries[user].used_at < oldest]
            for user in {*idle[:-MAX_IDLE], *expired}:
                task = self._loop.create_task(self._entries.pop(user).connection.close())
                self._closing.add(task)
                task.add_done_callback(self._closing.discard)
