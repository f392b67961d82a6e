"""Bringing a database to the schema of this release."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

import sqlalchemy as sa

from ciel_ledger._deadlines import current
from ciel_ledger._migrations.statistics import write_statistics
from ciel_ledger._values import LedgerError

HEAD = "0005"
VERSION_TABLE = "ciel_ledger_version"  # Not Alembic's default, which the host may be using.

_locks: dict[int, threading.Lock] = {}  # By process, since a forked child needs a free one.


@contextlib.contextmanager
def alembic_in_use() -> Iterator[None]:
    """Alembic keeps its context in a global, so a process migrates one database at a time."""
    lock = _locks.setdefault(os.getpid(), threading.Lock())
    if not lock.acquire(timeout=current.get().seconds_left()):
        raise TimeoutError
    try:
        yield
    finally:
        lock.release()


def revision(connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    return connection.scalar(
        sa.select(sa.column("version_num")).select_from(sa.table(VERSION_TABLE))
    )


def upgrade(connection: sa.Connection) -> None:
    """Migrate inside the caller's transaction, which must keep other processes out."""
    from alembic import command
    from alembic.config import Config

    found = revision(connection)
    if found and found > HEAD:
        raise LedgerError(
            f"The ledger has schema {found}, and this release knows only {HEAD}. Upgrade Ciel."
        )
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    command.upgrade(config, HEAD)
    if connection.dialect.name == "sqlite":
        write_statistics(connection)
