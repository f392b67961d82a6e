"""Counting open requests against a limit."""

import collections
import contextlib
import threading
from collections.abc import Hashable, Iterator


class InFlight:
    """Counts what each tenant, or any other owner, has in flight."""

    __module__ = "ciel_bridges.serving"

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._counts = collections.Counter[Hashable]()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def entering(self, owner: Hashable) -> Iterator[bool]:
        """Count one more until the block ends, and tell whether that is within the limit."""
        with self._lock:
            self._counts[owner] += 1
            has_room = self._counts[owner] <= self.limit
        try:
            yield has_room
        finally:
            with self._lock:
                self._counts[owner] -= 1
                if not self._counts[owner]:
                    del self._counts[owner]
