"""Databases that stop answering, and a PgBouncer. Each server is the tests' own, on loopback."""

import contextlib
import functools
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import sqlalchemy as sa

import support_postgres
from support import missing
from support_waiting import until

_HOLD_LOCK = """
import sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=60)
database.execute("BEGIN EXCLUSIVE")
print(flush=True)
sys.stdin.read()
"""


def execute(url, *statements):
    """Run statements behind the ledger's back, and return the first column of the last."""
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as sql:
        for statement in statements:
            result = sql.exec_driver_sql(statement)
        return result.scalars().all() if result.returns_rows else None


@functools.cache
def _own_server():
    support_postgres.server_url()  # It skips the test if something is missing.
    return support_postgres._start_server()


def own_database():
    """Return the URL of a new database on a server that no other process uses."""
    name = f"ciel_{secrets.token_hex(6)}"
    execute(_own_server(), f"CREATE DATABASE {name}")
    return sa.make_url(_own_server()).set(database=name).render_as_string()


@contextlib.contextmanager
def outage(url):
    """Lock a SQLite file from another process, or pause the server of an `own_database`."""
    if url.startswith("sqlite"):
        command = [sys.executable, "-c", _HOLD_LOCK, sa.make_url(url).database]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline()
            yield
        return
    assert sa.make_url(url).port == sa.make_url(_own_server()).port
    (folder,) = execute(url, "SHOW data_directory")
    server = int(Path(folder, "postmaster.pid").read_text().split()[0])
    others = execute(url, "SELECT pid FROM pg_stat_activity WHERE pid <> pg_backend_pid()")
    try:
        _send(signal.SIGSTOP, [server, *others])
        yield
    finally:
        _send(signal.SIGCONT, [*others, server])


@contextlib.contextmanager
def silent_connections(url):
    """Pause the open connections to an `own_database`, as a failover does. New ones work."""
    assert sa.make_url(url).port == sa.make_url(_own_server()).port
    ours = "datname = current_database() AND pid <> pg_backend_pid() AND state = 'idle'"
    processes = execute(url, f"SELECT pid FROM pg_stat_activity WHERE {ours}")
    try:
        _send(signal.SIGSTOP, processes)
        yield
    finally:
        _send(signal.SIGCONT, processes)


def _send(number, processes):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


@contextlib.contextmanager
def pgbouncer(url):
    """Yield the URL of a pooler that shares three server connections, one transaction at a time."""
    program = shutil.which("pgbouncer", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    if not program:
        missing("pgbouncer is not installed")
    server = sa.make_url(url)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pgbouncer.ini").write_text(
            f"[databases]\n* = host={server.host} port={server.port} user={server.username}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        owner = {"user": "nobody"} if os.geteuid() == 0 else {}  # It refuses to run as root.
        if owner:
            shutil.chown(folder, **owner)
        with subprocess.Popen([program, "-q", "pgbouncer.ini"], cwd=folder, **owner) as pooler:
            try:
                until(lambda: _is_listening(port))
                yield server.set(port=port).render_as_string()
            finally:
                pooler.kill()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
