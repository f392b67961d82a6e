"""The one background task: it reads from the ledger what other processes have done."""

import asyncio
import math
import time
from collections.abc import Coroutine
from typing import Any

from ciel_ledger import LedgerError
from ciel_server._refusals import log
from ciel_server._runs.changes import Changes
from ciel_server._runs.resumer import Resumer

POLL_SECONDS = 0.5
_HEALTHY_SECONDS = 10
_LOOKS_PER_SECOND = 100  # With many tenants, each is looked at less often.


class Watcher:
    def __init__(self, changes: Changes, resumer: Resumer) -> None:
        self._changes = changes
        self._resumer = resumer
        self._looking: set[str | None] = set()
        self._is_failing = False
        self._answered_at: float | None = None
        self._has_looked = asyncio.Event()

    async def is_healthy(self) -> bool:
        """Tell whether the ledger has answered lately. Asking costs the ledger nothing."""
        if not self._has_looked.is_set():
            await self._has_looked.wait()
        age = math.inf if self._answered_at is None else time.monotonic() - self._answered_at
        return age < _HEALTHY_SECONDS

    async def keep_watching(self) -> None:
        self._looking.clear()
        async with asyncio.TaskGroup() as looks:
            while True:
                # Each tenant has a task of its own, so that a busy one delays no other.
                for tenant_id in set(self._changes.watched_tenants()) - self._looking:
                    self._looking.add(tenant_id)
                    looks.create_task(self._look(tenant_id))
                await self._survive(self._resume_decided())
                self._has_looked.set()
                await asyncio.sleep(POLL_SECONDS)

    async def _look(self, tenant_id: str | None) -> None:
        try:
            await self._survive(self._changes.look(tenant_id))
            await asyncio.sleep(len(self._changes.watched_tenants()) / _LOOKS_PER_SECOND)
        finally:
            self._looking.discard(tenant_id)

    async def _resume_decided(self) -> None:
        await self._resumer.resume_due(await self._changes.look_for_decisions())
        self._is_failing, self._answered_at = False, time.monotonic()

    async def _survive(self, work: Coroutine[Any, Any, None]) -> None:
        """Log the first failure of an outage, and go on."""
        try:
            await work
        except Exception as error:
            if not self._is_failing:
                is_expected = isinstance(error, LedgerError)
                log.error("The ledger cannot be watched. %s", error, exc_info=not is_expected)
            self._is_failing = True
