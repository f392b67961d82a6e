"""Reading a database's URL, and connecting in the way that the ledger's guarantees need."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
import time
from pathlib import Path

import sqlalchemy as sa

import ciel

CONNECTIONS = 8
PATIENCE_SECONDS = 30
_FORMS = 'Write "sqlite:///PATH" or "postgresql://USER:PASSWORD@HOST/DATABASE".'
_creating = threading.Lock()  # Closing a file drops every lock that this process has on it.


def read_url(given: str | os.PathLike[str] | sa.URL, folder: Path) -> sa.URL:
    """The URL, with a SQLite path made absolute. No error repeats it: it may hold a password."""
    if isinstance(given, os.PathLike):
        given = sa.URL.create("sqlite", database=os.fspath(given))
    try:
        url = sa.make_url(given.strip() if isinstance(given, str) else given)
    except (sa.exc.ArgumentError, ValueError):
        url = None
    # After an unescaped @ in a password, its rest would be shown as the host or the database.
    if url is None or (url.host and "@" in f"{url.host}{url.database}"):
        raise ciel.ConfigError(
            f"The ledger's URL cannot be read. {_FORMS} In a password, write @ as %40."
        )
    if url.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        return url.set(drivername="postgresql")
    if url.drivername not in ("sqlite", "sqlite+pysqlite"):
        raise ciel.ConfigError(f"The ledger cannot use {url.drivername!r}. {_FORMS}")
    if url.database in (None, "", ":memory:") or url.host or url.query:
        raise ciel.ConfigError('A ledger on SQLite needs a file, such as "sqlite:///ciel.db".')
    return sa.URL.create("sqlite", database=_file_name(url.database or "", folder))


def _file_name(written: str, folder: Path) -> str:
    path = os.path.join(folder, os.path.expanduser(written))
    with contextlib.suppress(UnicodeError):
        if b"\0" not in os.fsencode(path):
            return path
    raise ciel.ConfigError(
        f"No file can be named {written!a} here. Use a UTF-8 locale, or a plainer name."
    )


def shown(url: sa.URL) -> str:
    """The URL without its password, and without its query, where one may stand too."""
    if url.drivername == "sqlite":
        return f"sqlite:///{url.database}"
    return url.set(query={}).render_as_string(hide_password=True)


def create(url: sa.URL) -> sa.Engine:
    options = {"pool_size": CONNECTIONS, "pool_timeout": PATIENCE_SECONDS, "hide_parameters": True}
    if url.drivername == "sqlite":
        path = Path(url.database or "")
        return sa.create_engine(url, creator=lambda: _open_sqlite(path), **options)
    defaults = {
        "client_encoding": "utf8",
        "connect_timeout": "10",
        "tcp_user_timeout": str(PATIENCE_SECONDS * 1000),
    }
    try:
        return sa.create_engine(
            url.set(drivername="postgresql+psycopg", query={**defaults, **url.query}),
            # A transaction must see what was committed while it waited for its lock.
            isolation_level="READ COMMITTED",
            pool_pre_ping=True,
            **options,
        )
    except ImportError:
        raise ciel.ConfigError(
            "A ledger on PostgreSQL needs psycopg. In Ciel's folder, run: "
            "pip install ./ciel-core './ciel-ledger[postgres]'"
        ) from None


def _open_sqlite(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    with _creating, contextlib.suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)  # It will hold every tenant's conversations.
    connection = sqlite3.connect(
        path, timeout=PATIENCE_SECONDS, isolation_level=None, check_same_thread=False
    )
    try:
        _use_write_ahead_log(connection)
        connection.execute("PRAGMA synchronous = FULL")  # A claim must outlast a power cut.
        connection.execute("PRAGMA secure_delete = ON")
    except BaseException:
        connection.close()
        raise
    return connection


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """SQLite does not wait for its lock here, so processes that start together must retry."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").close()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
