"""Sharing a worker's activity slots between tenants.

A tenant gets another slot only while it holds fewer than are free. One tenant can therefore take
half of them, a second one half of the rest, and so on. A run that gets none leaves the worker at
once, and is signalled when its tenant has room.

A running activity is never interrupted to make room. So seven tenants that flood one after another
fill 100 slots, and each doubling of `concurrency` makes room for one more such tenant.
"""

from __future__ import annotations

import asyncio
import time
from collections import Counter

from ciel_temporal._messages import Job
from ciel_temporal._signals import Wake

_MOST_WAITING = 10_000
_TICK_SECONDS = 0.2
_ARRIVAL_SECONDS = 5


class Admission:
    """The slots of one worker on one task queue. Only the worker's event loop uses it."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._held: Counter[str | None] = Counter()
        self._waiting: dict[str | None, dict[str, None]] = {}  # Run ids, in order of arrival.
        self._woken: dict[tuple[str | None, str], float] = {}  # When each run was signalled.

    def enter(self, job: Job) -> bool:
        """Take a slot, or else queue the run. If the queue is full, its own timer wakes it."""
        tenant_id = job.tenant_id
        self._woken.pop((tenant_id, job.run_id), None)
        if self._has_room(self._held, tenant_id):
            self._held[tenant_id] += 1
            return True
        waiting = self._waiting.setdefault(tenant_id, {})
        if len(waiting) < _MOST_WAITING:
            waiting[job.run_id] = None
        return False

    def leave(self, job: Job) -> None:
        self._held[job.tenant_id] -= 1
        if not self._held[job.tenant_id]:
            del self._held[job.tenant_id]

    async def keep_waking(self, wake: Wake) -> None:
        """Wake runs as room appears, and all of them when the worker stops.

        Waking on a tick, not in `leave`, lets a run's next step take the slot of its last one.
        """
        try:
            while True:
                await asyncio.sleep(_TICK_SECONDS)
                self._wake_those_with_room(wake)
        finally:
            for tenant_id, waiting in self._waiting.items():
                for run_id in waiting:
                    wake(tenant_id, run_id)
            self._waiting.clear()

    def _wake_those_with_room(self, wake: Wake) -> None:
        now = time.monotonic()
        # A woken run may have gone to another worker, or have been cancelled.
        self._woken = {run: at for run, at in self._woken.items() if now - at < _ARRIVAL_SECONDS}
        expected = self._held + Counter(tenant_id for tenant_id, _ in self._woken)
        for tenant_id in sorted(self._waiting, key=expected.__getitem__):
            waiting = self._waiting[tenant_id]
            while waiting and self._has_room(expected, tenant_id):
                run_id = next(iter(waiting))
                del waiting[run_id]
                self._woken[tenant_id, run_id] = now
                expected[tenant_id] += 1
                wake(tenant_id, run_id)
            if not waiting:
                del self._waiting[tenant_id]

    def _has_room(self, held: Counter[str | None], tenant_id: str | None) -> bool:
        return held[tenant_id] < self._slots - held.total()
