"""A limit on calls in flight for each tenant, across threads and event loops."""

from __future__ import annotations

import asyncio
import threading

from ciel._aio.threads import call_soon, resolve


class _Lane:
    __slots__ = ("abandoned", "taken", "waiting")

    def __init__(self) -> None:
        self.taken = 0
        self.abandoned = 0
        self.waiting: dict[asyncio.Future[None], None] = {}  # An ordered set.


class Slots:
    """Each key has `limit` slots, handed out in order of arrival."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._lock = threading.Lock()
        self._lanes: dict[str | None, _Lane] = {}

    async def take(self, key: str | None, patience: float) -> bool:
        """Wait up to `patience` seconds for a slot, unless abandoned work holds them all."""
        with self._lock:
            if (lane := self._lanes.get(key)) is None:
                lane = self._lanes[key] = _Lane()
            if lane.taken < self._limit:
                lane.taken += 1
                return True
            if lane.abandoned >= self._limit:
                return False
            loop = asyncio.get_running_loop()
            turn = loop.create_future()
            lane.waiting[turn] = None
        timer = loop.call_later(patience, resolve, turn)
        try:
            await turn
        except asyncio.CancelledError:
            if self._was_served(lane, turn):
                self.release(key)
            raise
        finally:
            timer.cancel()
        return self._was_served(lane, turn)

    def abandon(self, key: str | None) -> None:
        """Note that a slot is held by work that nobody waits for any more."""
        with self._lock:
            self._lanes[key].abandoned += 1

    def release(self, key: str | None, *, abandoned: bool = False) -> None:
        with self._lock:
            lane = self._lanes[key]
            lane.abandoned -= abandoned
            while lane.waiting:
                turn = next(iter(lane.waiting))
                del lane.waiting[turn]
                if call_soon(turn.get_loop(), resolve, turn):
                    return
            lane.taken -= 1
            if not lane.taken:
                del self._lanes[key]

    def _was_served(self, lane: _Lane, turn: asyncio.Future[None]) -> bool:
        """Leave the queue. Whoever is no longer in it has been handed a slot."""
        with self._lock:
            return lane.waiting.pop(turn, True) is True
