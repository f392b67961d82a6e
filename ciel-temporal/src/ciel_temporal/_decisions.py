"""Watching the ledger for decisions, sign-ins and results, so that each wakes its runs."""

from __future__ import annotations

import asyncio
import logging
import time
from datetime import UTC, datetime, timedelta

from ciel_ledger import LedgerError
from ciel_temporal._messages import APPROVAL_POLL_SECONDS
from ciel_temporal._runs import StoredRuns
from ciel_temporal._signals import Signals

_log = logging.getLogger("ciel.temporal")

_PAUSE_SECONDS = 0.5
_PAGE = 500
_OVERLAP = timedelta(seconds=30)  # A decision can become visible after a later one.


class DecisionWatcher:
    """Reads the decisions of all runs with one query, which costs Temporal nothing."""

    def __init__(self, runs: StoredRuns, signals: Signals) -> None:
        self._runs = runs
        self._signals = signals
        # A run whose approval was decided before this time has been woken by its timer.
        self._newest = datetime.now(UTC) - timedelta(seconds=APPROVAL_POLL_SECONDS)
        self._seen: dict[tuple[str | None, str], datetime] = {}

    async def keep_watching(self) -> None:
        overlap, last_news, is_failing = _OVERLAP, time.monotonic(), False
        while True:
            began = time.monotonic()
            try:
                if await self._wake_decided(self._newest - overlap):
                    overlap, last_news = _OVERLAP, time.monotonic()
                elif began - last_news > _OVERLAP.total_seconds():
                    overlap = timedelta(microseconds=-1)  # No earlier one can appear any more.
                is_failing = False
            except LedgerError as error:
                if not is_failing:
                    _log.warning("Decisions cannot be read until the ledger is back. %s", error)
                is_failing = True
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _wake_decided(self, since: datetime) -> bool:
        """Wake the runs of the decisions that are new, and return whether there were any."""
        has_news, limit = False, _PAGE
        while True:
            page = await self._runs.ledger.adecided(since=since, limit=limit)
            for approval in page:
                key, at = (approval.tenant_id, approval.id), approval.decided_at or since
                if key not in self._seen:
                    for run_id in await self._runs.waiting_for(approval):
                        self._signals.wake(approval.tenant_id, run_id, approval.id)
                    has_news, self._seen[key], self._newest = True, at, max(self._newest, at)
            if len(page) < limit:
                break
            if at == since:  # The whole page was decided at one instant.
                limit *= 2
            since = at
        if has_news:
            oldest = self._newest - _OVERLAP
            self._seen = {key: at for key, at in self._seen.items() if at >= oldest}
        return has_news
