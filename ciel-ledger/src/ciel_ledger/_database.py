"""Transactions, from any thread, event loop or forked process."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from typing import ParamSpec, TypeVar

import attrs
import sqlalchemy as sa

from ciel_ledger import _engines, _migrations
from ciel_ledger._tables import hashed
from ciel_ledger._values import LedgerError

P = ParamSpec("P")
T = TypeVar("T")

_CLOCK = sa.select(sa.func.clock_timestamp())
_CLOCK_AFTER_LOCK = sa.text("SELECT clock_timestamp() FROM pg_advisory_xact_lock(:lock)")
_migrating = threading.Lock()  # Alembic keeps its context in a global.


@attrs.frozen
class Transaction:
    """`now` is by the database's clock, so that machines agree on leases and expiry."""

    sql: sa.Connection
    now: datetime


class Database:
    """Connects and migrates on first use."""

    def __init__(self, url: sa.URL) -> None:
        self.name = _engines.shown(url)
        self._engine = _engines.create(url)
        self._is_sqlite = url.drivername == "sqlite"
        self._is_migrated = False
        self._start()

    def _start(self) -> None:
        self._process = os.getpid()
        # Its own threads: tools that fill the loop's default pool must not hold up their records.
        self._threads = ThreadPoolExecutor(_engines.CONNECTIONS, "ciel-ledger")
        # SQLite's writers poll for their turn, so those of one process queue here instead.
        self._turn = threading.Lock() if self._is_sqlite else contextlib.nullcontext()

    def _leave_parent(self) -> None:
        if self._process != os.getpid():
            self._engine.dispose(close=False)
            self._start()

    def close(self) -> None:
        """Work that is under way finishes, and later work connects again."""
        self._leave_parent()
        threads, self._threads = (
            self._threads,
            ThreadPoolExecutor(_engines.CONNECTIONS, "ciel-ledger"),
        )
        threads.shutdown(wait=False)
        self._engine.dispose()

    async def in_thread(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._leave_parent()
        job = functools.partial(work, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self._threads, job)

    @contextlib.contextmanager
    def read(self) -> Iterator[Transaction]:
        with self._ready(), self._engine.connect() as sql:
            yield Transaction(sql, self._now(sql))

    @contextlib.contextmanager
    def write(self, *subject: object) -> Iterator[Transaction]:
        """Transactions that name the same subject run one after another, in all processes."""
        with self._ready(), self._locked(subject) as transaction:
            yield transaction

    @contextlib.contextmanager
    def _locked(self, subject: tuple[object, ...]) -> Iterator[Transaction]:
        with self._turn, self._engine.begin() as sql:
            if self._is_sqlite:
                sql.exec_driver_sql("BEGIN IMMEDIATE")
            if self._is_sqlite or not subject:
                yield Transaction(sql, self._now(sql))
            else:
                lock = int(hashed("ciel", *subject)[:15], 16)
                now = sql.execute(_CLOCK_AFTER_LOCK, {"lock": lock}).scalar_one()
                yield Transaction(sql, now.astimezone(UTC))

    def _now(self, sql: sa.Connection) -> datetime:
        now: datetime = datetime.now(UTC) if self._is_sqlite else sql.execute(_CLOCK).scalar_one()
        return now.astimezone(UTC)

    @contextlib.contextmanager
    def _ready(self) -> Iterator[None]:
        self._leave_parent()
        try:
            if not self._is_migrated:
                self._migrate()
            yield
        except (sa.exc.SQLAlchemyError, OSError) as error:
            cause = str(getattr(error, "orig", None) or error).partition("\n")[0].rstrip(".")
            # Not chained: the driver's frames hold the password, and its details hold rows.
            raise LedgerError(f"The ledger at {self.name} cannot be used: {cause}.") from None

    def _migrate(self) -> None:
        with self._engine.connect() as sql:
            found = _migrations.revision(sql)
        if found != _migrations.HEAD:
            with self._locked(("schema",)) as transaction, _migrating:
                _migrations.upgrade(transaction.sql)
        self._is_migrated = True
