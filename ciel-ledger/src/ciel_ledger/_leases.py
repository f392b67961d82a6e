"""Renewing the short leases of this process's calls, model requests and refreshes.

A lease lasts for 5 seconds, and is renewed every second. A caller that finds one ended watches it
for 2 more seconds, since its holder may only have been cut off from the database.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import os
import threading
import time
from datetime import timedelta
from typing import NamedTuple

import sqlalchemy as sa

from ciel_ledger._database import Database
from ciel_ledger._deadlines import Operation
from ciel_ledger._forks import fork_aware
from ciel_ledger._tables import audit
from ciel_ledger._values import LedgerError
from ciel_ledger._workers import start_thread

SHORT_LEASE = timedelta(seconds=5)
RETRY_SECONDS = 0.25
# How often a rival finds a short lease unrenewed before it takes the holder for dead. It counts
# its transactions and not seconds, because no holder can renew while the database is away.
LOOKS = 8
_RENEWAL_SECONDS = 1.0
_FIRST_TRY_SECONDS = 1.5
_BATCH = 500
_log = logging.getLogger("ciel.ledger")

# A row that another transaction has locked must not hold up the renewal of the others.
_RUNNING = (
    sa.select(audit.c.id)
    .where(audit.c.id.in_(sa.bindparam("ids", expanding=True)), audit.c.lease_until.is_not(None))
    .with_for_update(skip_locked=True)
    .correlate(None)
)
RENEW_CALLS = audit.update().where(audit.c.id.in_(_RUNNING))


class _Held(NamedTuple):
    began: float
    ends: float
    loop: asyncio.AbstractEventLoop


class Leases:
    """A thread of its own renews them, so that no queue or loop can delay it.

    `renewal` updates the rows that have the parameter `ids`.
    """

    def __init__(self, database: Database, renewal: sa.Update) -> None:
        self._renewal = renewal
        self._database = database
        self.after_fork_in_child()
        fork_aware.add(self)

    def after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._held: dict[int | str, _Held] = {}
        self._is_renewing = False

    def keep(self, record_id: int | str, seconds: float, loop: asyncio.AbstractEventLoop) -> None:
        """Renew a claim's lease until it is dropped, for that many seconds at most.

        Renewal also ends when the call's event loop closes, since nothing could then settle it.
        """
        now = time.monotonic()
        with self._lock:
            self._held[record_id] = _Held(now, now + seconds, loop)
            if self._is_renewing:
                return
            self._is_renewing = True
        if not start_thread(self._serve, "ciel-ledger-leases"):
            self._is_renewing = False

    def drop(self, record_id: int | str) -> None:
        with self._lock:
            self._held.pop(record_id, None)

    def _serve(self) -> None:
        process, pause = os.getpid(), _RENEWAL_SECONDS
        seconds = first_try = min(_FIRST_TRY_SECONDS, self._database.timeout)
        while True:
            time.sleep(pause)
            # Under gevent, this loop goes on in a forked child.
            if process != os.getpid() or (due := self._due()) is None:
                return
            pause = RETRY_SECONDS
            try:
                for start in range(0, len(due), _BATCH):
                    renew = functools.partial(self._renew, due[start : start + _BATCH])
                    self._database.perform(Operation(self, seconds), renew)
                pause, seconds = _RENEWAL_SECONDS, first_try
            except Exception as error:  # If this thread ended, running calls would look dead.
                if not isinstance(error, LedgerError):
                    _log.error("The ledger could not renew its leases: %s.", type(error).__name__)
                if seconds == first_try:
                    # After a failover, the open connections stay silent while new ones work.
                    self._database.close_idle_connections()
                seconds = self._database.timeout

    def _due(self) -> list[int | str] | None:
        """Return the leases to renew, or None if none is held and the thread is to end."""
        now = time.monotonic()
        with self._lock:
            self._held = {
                id: held
                for id, held in self._held.items()
                if held.ends > now and not held.loop.is_closed()
            }
            self._is_renewing = bool(self._held)
            due = [id for id, held in self._held.items() if now - held.began > RETRY_SECONDS]
            return due if self._held else None

    def _renew(self, ids: list[int | str]) -> None:
        with self._database.write() as tx:
            tx.sql.execute(self._renewal, {"ids": ids, "alive_until": tx.now + SHORT_LEASE})
