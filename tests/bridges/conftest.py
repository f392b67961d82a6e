import contextlib
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest

import ciel
from ciel_bridges import mcp_toolset
from support import node_modules

NODE_PACKAGES = [
    "@modelcontextprotocol/conformance@0.1.13",
    "@modelcontextprotocol/server-everything@2026.8.31",
    "@modelcontextprotocol/server-filesystem@2026.8.31",
]


@pytest.fixture
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """Stop the clock of both back-offs, so that a test moves `now` instead of waiting."""
    clock = types.SimpleNamespace(now=time.monotonic())
    clock.monotonic = lambda: clock.now
    for module in ("ciel._tenants.discovery", "ciel_bridges._consume.connection"):
        monkeypatch.setattr(f"{module}.time", clock)
    return clock


@pytest.fixture
def scripted(in_an_empty_folder):
    """A function that gives a toolbox on servers/scripted.py. Its flags may include --http."""
    script = ["-S", str(Path(__file__).parent / "servers" / "scripted.py")]

    def toolbox(*flags, config=None, plugins=(), **options):
        if "--http" in flags:
            server = subprocess.Popen([sys.executable, *script, *flags], stdout=subprocess.PIPE)
            stack.enter_context(server)
            stack.callback(server.kill)
            options["url"] = f"http://127.0.0.1:{int(server.stdout.readline())}"
        else:
            options |= {"command": sys.executable, "args": [*script, *flags]}
        toolsets = [mcp_toolset("scripted", **options)]
        return stack.enter_context(ciel.Toolbox(toolsets=toolsets, config=config, plugins=plugins))

    with contextlib.ExitStack() as stack:
        yield toolbox


@pytest.fixture(
    params=[(), ("--newer",), ("--http",), ("--http", "--newer")],
    ids=["stdio-2025", "stdio-2026", "http-2025", "http-2026"],
)
def way(request):
    """The scripted server's flags for each transport in each protocol version."""
    return request.param


@pytest.fixture(scope="session")
def node_programs():
    """The folder with the official MCP programs."""
    return node_modules(*NODE_PACKAGES) / ".bin"
