"""Operations and transactions, from any thread, event loop or forked process. The rules:

1. An operation belongs to one tenant, waits for that tenant's turn, and runs in a worker thread.
2. Its caller leaves at the deadline, or at once if it is cancelled, whatever the worker is doing.
3. After that, the operation starts no commit. If one had started, the error says so.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import sqlalchemy as sa

import ciel
from ciel_ledger import _engines, _migrations
from ciel_ledger._deadlines import Operation, current
from ciel_ledger._engines import Transaction
from ciel_ledger._forks import fork_aware
from ciel_ledger._sqlite import Sqlite
from ciel_ledger._values import LedgerError
from ciel_ledger._workers import Job, Workers

if TYPE_CHECKING:
    from ciel_ledger._postgres import Postgres

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_MIGRATION_SECONDS = 3600


class Database:
    """Connects and migrates on first use."""

    def __init__(self, url: sa.URL, timeout: float) -> None:
        self.name = _engines.shown(url)
        self.timeout = timeout
        self._backend = Sqlite(url) if url.drivername == "sqlite" else _postgres(url)
        self.last_commit_at = 0.0
        self._is_migrated = False
        # Tools that fill the shared threads must not hold up their own records.
        self._workers = Workers()
        weakref.finalize(self, self._backend.engine.dispose)
        fork_aware.add(self._backend)
        fork_aware.add(self)

    def close(self) -> None:
        """Work that is under way finishes, and later work connects again."""
        self._workers.end_idle_threads()
        self._backend.engine.dispose()

    def close_idle_connections(self) -> None:
        if not isinstance(self._backend, Sqlite):  # A connection to a file cannot go silent.
            self._backend.engine.pool.dispose()

    def after_fork_in_child(self) -> None:
        self._workers = Workers()

    # Operations

    def run(self, tenant: Hashable, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """Call `work(*args)` as one operation, and wait for it."""
        ended = threading.Event()
        job = self._submit(tenant, functools.partial(work, *args), ended.set)
        try:
            ended.wait(job.operation.seconds_left())
        finally:
            self._give_up(job)
        return self._outcome(job)

    async def arun(self, tenant: Hashable, work: Callable[[*Ts], T], *args: *Ts) -> T:
        """The async version of `run`."""
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def on_end() -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        job = self._submit(tenant, functools.partial(work, *args), on_end)
        timer = loop.call_later(job.operation.seconds_left(), ended.set)
        try:
            await ended.wait()
        finally:
            timer.cancel()
            self._give_up(job)
        return self._outcome(job)

    def perform(self, operation: Operation, work: Callable[[], T]) -> T:
        """Run an operation in this thread, without waiting for a worker."""
        try:
            with operation.as_current():
                operation.check()
                return work()
        except (sa.exc.SQLAlchemyError, OSError) as error:
            # Not chained: the driver's frames hold the password, and its details hold rows.
            raise self._error(operation, error) from None

    def _submit(
        self, tenant: Hashable, work: Callable[[], T], on_end: Callable[[], object]
    ) -> Job[T]:
        operation = Operation(tenant, self.timeout)
        job = Job(operation, functools.partial(self.perform, operation, work), on_end)
        try:
            self._workers.submit(job)
        except BlockingIOError as error:
            raise self._error(operation, error) from None
        return job

    def _give_up(self, job: Job[T]) -> None:
        if not job.has_ended:
            job.operation.give_up()
            self._workers.withdraw(job)

    def _outcome(self, job: Job[T]) -> T:
        if not job.has_ended:
            raise self._error(job.operation, TimeoutError())
        return job.outcome()

    def _error(self, operation: Operation, error: Exception) -> LedgerError:
        cause = str(getattr(error, "orig", None) or error).partition("\n")[0].rstrip(".")
        if operation.is_over():
            cause = (
                f"it did not answer within its timeout of {self.timeout:g} s. It may be stopped, "
                "locked, overloaded or in the middle of a migration"
            )
        doubt = " The change may have been stored." if operation.may_have_written else ""
        return LedgerError(f"The ledger at {self.name} cannot be used: {cause}.{doubt}")

    # Transactions, for use inside an operation

    def read(self) -> contextlib.AbstractContextManager[Transaction]:
        self._migrate()
        return self._backend.read()

    @contextlib.contextmanager
    def write(self, *subject: object) -> Iterator[Transaction]:
        """Transactions that name the same subject run one after another, in all processes."""
        self._migrate()
        with self._backend.write(subject) as tx:
            yield tx
            current.get().before_commit()
            tx.sql.commit()
        self.last_commit_at = time.monotonic()

    def lock(self, tx: Transaction, *subject: object) -> None:
        """Name a second subject in a write. Callers must keep one order of subjects."""
        self._backend.lock(tx, subject)

    def empty_log(self) -> None:
        self._backend.empty_log()

    def _migrate(self) -> None:
        current.get().check()
        if self._is_migrated:
            return
        with self._backend.read() as tx:
            found = _migrations.revision(tx.sql)
        if found != _migrations.HEAD:
            with self._backend.write(("schema",)) as tx, _migrations.alembic_in_use():
                # It outlasts its caller's deadline, or else a long one could never finish.
                self._backend.allow_seconds(tx, _MIGRATION_SECONDS)
                with Operation(None, _MIGRATION_SECONDS).as_current():
                    _migrations.upgrade(tx.sql)
                    tx.sql.commit()
        self._is_migrated = True


def _postgres(url: sa.URL) -> Postgres:
    try:
        from ciel_ledger._postgres import Postgres
    except ImportError:
        raise ciel.ConfigError(
            "A ledger on PostgreSQL needs psycopg. In Ciel's folder, run: "
            "pip install ./ciel-core './ciel-ledger[postgres]'"
        ) from None
    return Postgres(url)
