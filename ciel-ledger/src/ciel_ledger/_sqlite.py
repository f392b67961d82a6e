"""Connections and transactions on SQLite."""

from __future__ import annotations

import contextlib
import logging
import sqlite3
import threading
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from ciel_ledger._deadlines import current
from ciel_ledger._engines import POOL, Transaction
from ciel_ledger._forks import sqlite_users
from ciel_ledger._turns import FairLock

_STEPS_BETWEEN_CHECKS = 200_000
_creating = threading.Lock()  # Closing a file drops every lock that this process has on it.
_log = logging.getLogger("ciel.ledger")


class Sqlite:
    """One file. This process's writers take turns by tenant, and poll for other processes."""

    def __init__(self, url: sa.URL) -> None:
        path = Path(url.database or "")
        self.engine = sa.create_engine(url, creator=lambda: _open(path), **POOL)
        self._writer = FairLock()

    @contextlib.contextmanager
    def read(self) -> Iterator[Transaction]:
        with sqlite_users.transaction(), self.engine.connect() as sql:
            yield Transaction(sql, datetime.now(UTC))

    @contextlib.contextmanager
    def write(self, subject: tuple[object, ...]) -> Iterator[Transaction]:
        with self._writer.held_for(current.get()), self.read() as tx:
            tx.sql.exec_driver_sql("BEGIN IMMEDIATE")
            yield Transaction(tx.sql, datetime.now(UTC))

    def lock(self, tx: Transaction, subject: tuple[object, ...]) -> None:
        """A write has locked the whole file."""

    def allow_seconds(self, tx: Transaction, seconds: float) -> None:
        """SQLite has no timeouts of its own to extend."""

    def empty_log(self) -> None:
        """Drop the copies of deleted rows that the write-ahead log still holds."""
        operation = current.get()
        reserve = operation.seconds_left() / 2
        while operation.seconds_left() > reserve:
            with self._writer.held_for(operation), self.read() as tx:
                if not tx.sql.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one().busy:
                    return
            time.sleep(0.01)
        _log.warning("SQLite's log is in use, so it still holds erased text. Erase again later.")

    def before_fork(self) -> None:
        self.engine.dispose()

    def after_fork_in_child(self) -> None:
        self.engine.dispose(close=False)
        self._writer = FairLock()


class _Cursor(sqlite3.Cursor):
    """It waits for locks in Python, where a cancellation is seen and gevent can switch."""

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        tries = 0
        while True:
            try:
                return super().execute(sql, parameters)
            except sqlite3.OperationalError as error:
                is_locked = getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY
                if not is_locked or current.get().is_over():
                    raise
            tries += 1
            # A busy process leaves only short gaps between its transactions.
            time.sleep(0.001 if tries < 1000 else 0.02)


class _Connection(sqlite3.Connection):
    def cursor(self, factory: Any = _Cursor) -> Any:
        return super().cursor(factory)


def _open(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _creating, contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)  # It will hold every tenant's conversations.
    connection = sqlite3.connect(
        path, timeout=0, isolation_level=None, check_same_thread=False, factory=_Connection
    )
    try:
        with contextlib.closing(connection.cursor()) as cursor:
            cursor.execute("PRAGMA journal_mode = WAL")
            cursor.execute("PRAGMA synchronous = FULL")  # A claim must outlast a power cut.
            cursor.execute("PRAGMA secure_delete = ON")
        connection.set_progress_handler(lambda: current.get().is_over(), _STEPS_BETWEEN_CHECKS)
    except BaseException:
        connection.close()
        raise
    return connection
