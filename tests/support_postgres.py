"""A real PostgreSQL for tests and benchmarks.

`with database() as url:` gives the URL of a new, empty database. The server is the one that
`CIEL_TEST_POSTGRES` names, or else a throwaway one on loopback that ends with this process.
"""

import atexit
import contextlib
import functools
import os
import secrets
import shutil
import socket
import tempfile
from pathlib import Path

import sqlalchemy as sa

from support import missing, run


@contextlib.contextmanager
def database():
    server = sa.make_url(server_url()).set(drivername="postgresql+psycopg")
    name = f"ciel_test_{secrets.token_hex(6)}"
    admin = sa.create_engine(server, isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    with admin.connect() as sql:
        sql.exec_driver_sql(f"CREATE DATABASE {name}")
    try:
        yield server.set(database=name).render_as_string(hide_password=False)
    finally:
        with admin.connect() as sql:
            sql.exec_driver_sql(f"DROP DATABASE {name} WITH (FORCE)")


@functools.cache
def server_url():
    try:
        import psycopg  # noqa: F401
    except ImportError:
        missing("psycopg is not installed")
    return os.environ.get("CIEL_TEST_POSTGRES") or _start_server()


def _start_server():
    on_debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    pg_ctl = shutil.which("pg_ctl") or (on_debian and on_debian[-1])
    if not pg_ctl:
        missing("PostgreSQL is not installed, and CIEL_TEST_POSTGRES is not set")
    home = Path(tempfile.mkdtemp(prefix="ciel-postgres-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    owner = {}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        owner = {"user": "nobody"}
        shutil.chown(home, **owner)
    control = functools.partial(run, pg_ctl, "-D", home / "data", cwd=home, **owner)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    control("init", "-o", "-U ciel -A trust -E UTF8 --no-locale --no-sync")
    options = f"-h 127.0.0.1 -p {port} -c unix_socket_directories=''"
    control("start", "-w", "-l", home / "log", "-o", options)
    atexit.register(control, "stop", "-m", "immediate", check=False)
    return f"postgresql://ciel@127.0.0.1:{port}/postgres"
