"""Servers and clients for the tests of ciel-bridges."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
import time

import anyio
import httpx2
import uvicorn
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from support import ROOT

SERVERS = ROOT / "tests" / "bridges" / "servers"
SERVE = [sys.executable, "-m", "ciel_cli", "mcp", "serve"]
PROTOCOLS = {"2025-11-25": "legacy", "2026-07-28": "auto"}
PATIENCE = 60


@contextlib.contextmanager
def hosted(app, port=0):
    """Run an ASGI app on loopback in a thread, and give its address."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        settings = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0.2)
        server = uvicorn.Server(settings)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


@contextlib.contextmanager
def served_by_command(*options, cwd):
    """Run `ciel mcp serve --http` on a free port, and give its address."""
    log = cwd / "server.log"
    command = [*SERVE, "--http", "--port", "0", *map(str, options)]
    with log.open("w") as file, subprocess.Popen(command, stderr=file, cwd=cwd) as server:
        try:
            wait_for(lambda: "/mcp" in log.read_text() or server.poll() is not None)
            found = re.search(r"http://\S+", log.read_text())
            assert found, log.read_text()
            yield found[0]
        finally:
            server.terminate()


@contextlib.asynccontextmanager
async def connected(url, token=None, mode="auto"):
    """The SDK's client."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.01)


async def until(condition):
    await anyio.to_thread.run_sync(wait_for, condition)


def is_running(pid):
    """A zombie that nobody has collected does not count."""
    try:
        os.kill(pid, 0)
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except ProcessLookupError:
        return False
    return True
