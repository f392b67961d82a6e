"""Connections and transactions on PostgreSQL.

Nothing outlasts a transaction: no setting, lock or prepared statement. So a pooler may give each
transaction another server connection.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Generator, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import psycopg
import sqlalchemy as sa
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.pq import Format

from ciel_ledger._deadlines import current
from ciel_ledger._engines import POOL, Transaction
from ciel_ledger._tables import hashed

T = TypeVar("T")

_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
_DEFAULTS = {"connect_timeout": "10", "tcp_user_timeout": "30000", "keepalives_idle": "60"}
_TIMEOUTS = (
    "set_config('statement_timeout', :patience, true)"
    " || set_config('idle_in_transaction_session_timeout', :patience, true)"
)
# In one round trip: bound every wait, take the lock unless it is NULL, and read the clock.
_OPENING = sa.text(
    "SELECT clock_timestamp() FROM pg_advisory_xact_lock(CASE"
    f" WHEN set_config('lock_timeout', :patience, true) || {_TIMEOUTS} <> ''"
    " THEN CAST(:lock AS bigint) END)"
)
_LOCK = sa.text("SELECT 1 FROM pg_advisory_xact_lock(CAST(:lock AS bigint))")
_SET = sa.text("SELECT set_config(:name, :value, true)")
_SETTING = r"\s*(?:-c\s*|--)([\w.-]+)=((?:\\.|[^\s\\])*)"


class Postgres:
    """One database, reached directly or through a pooler."""

    def __init__(self, url: sa.URL) -> None:
        query = {**_DEFAULTS, **url.query, "client_encoding": "utf8"}
        self.engine = sa.create_engine(
            url.set(drivername="postgresql+psycopg", query=query),
            # A transaction must see what was committed while it waited for its lock.
            isolation_level="READ COMMITTED",
            use_native_hstore=False,
            **POOL,
        )
        sa.event.listen(self.engine, "do_connect", _connect)

    def read(self) -> contextlib.AbstractContextManager[Transaction]:
        return self.write(())

    @contextlib.contextmanager
    def write(self, subject: tuple[object, ...]) -> Iterator[Transaction]:
        lock = _lock_of(subject) if subject else None
        with self.engine.connect() as sql:
            try:
                now = _begin(sql, lock)
            except sa.exc.DBAPIError as error:
                if not error.connection_invalidated or current.get().is_over():
                    raise
                sql.rollback()  # The connection was dropped while it was idle. Open another.
                now = _begin(sql, lock)
            yield Transaction(sql, now)

    def lock(self, tx: Transaction, subject: tuple[object, ...]) -> None:
        tx.sql.execute(_LOCK, {"lock": _lock_of(subject)})

    def allow_seconds(self, tx: Transaction, seconds: float) -> None:
        """Give the rest of a transaction more time, though not for waiting on locks."""
        tx.sql.execute(sa.text(f"SELECT {_TIMEOUTS}"), {"patience": _milliseconds(seconds)})

    def empty_log(self) -> None:
        """Only the server's own vacuum removes deleted rows."""

    def after_fork_in_child(self) -> None:
        self.engine.dispose(close=False)


def _lock_of(subject: tuple[object, ...]) -> int:
    return int(hashed("ciel", *subject)[:15], 16)


def _begin(sql: sa.Connection, lock: int | None) -> datetime:
    patience = _milliseconds(current.get().seconds_left())
    for name, value in sql.info["settings"]:
        sql.execute(_SET, {"name": name, "value": value})
    now: datetime = sql.execute(_OPENING, {"lock": lock, "patience": patience}).scalar_one()
    return now


def _milliseconds(seconds: float) -> str:
    return str(max(math.ceil(seconds * 1000), 1))  # Zero would mean no limit.


def _connect(_: object, record: Any, arguments: Any, keywords: dict[str, Any]) -> _Connection:
    """If a pooler refuses the `options` of the URL, each transaction applies them instead."""
    keywords = keywords | {"prepare_threshold": None, "cursor_factory": _BinaryCursor}
    record.info["settings"] = []
    try:
        connection = _Connection.connect(*arguments, **keywords)
    except psycopg.OperationalError as error:
        options = keywords.get("options", os.environ.get("PGOPTIONS", "")).strip()
        is_refused = "unsupported startup parameter" in str(error)
        if not (is_refused and re.fullmatch(f"(?:{_SETTING})+", options)):
            raise
        keywords["options"] = ""
        connection = _Connection.connect(*arguments, **keywords)
        record.info["settings"] = [
            (name.replace("-", "_"), re.sub(r"\\(.)", r"\1", value))
            for name, value in re.findall(_SETTING, options)
        ]
    connection.adapters.register_loader("timestamptz", _InstantLoader)
    return connection


class _Connection(psycopg.Connection[Any]):
    """It stops waiting for the server at the deadline of the current operation."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._process = os.getpid()

    def wait(self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        try:
            return super().wait(self._until_deadline(gen), *args, **kwargs)
        except TimeoutError:
            self.close()
            raise psycopg.OperationalError("the server did not answer in time") from None

    def close(self) -> None:
        if self._process == os.getpid():  # A forked child must not end its parent's session.
            super().close()

    def _until_deadline(self, exchange: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        """psycopg resumes this when the socket is ready, and also ten times a second."""
        ready = None
        while self._process == os.getpid():
            try:
                awaited = exchange.send(ready)
            except StopIteration as end:
                value: T = end.value
                return value
            ready = yield awaited
            if not ready and not current.get().seconds_left():
                break
        raise TimeoutError


class _BinaryCursor(psycopg.Cursor[Any]):
    """Results in binary form depend on no setting, such as `DateStyle`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.format = Format.BINARY


class _InstantLoader(Loader):
    """It gives UTC, since Python may not know the session's `TimeZone`."""

    format = Format.BINARY

    def load(self, data: Buffer) -> datetime:
        return _EPOCH + timedelta(microseconds=int.from_bytes(data, signed=True))
