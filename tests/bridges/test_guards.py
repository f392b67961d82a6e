"""Bounds that an ordinary server or client never reaches. Each test lowers one to reach it."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from support_bridges import HELLO, PATIENCE, journal
from support_waiting import auntil

pytestmark = pytest.mark.anyio

SERVER_OF_TWO_CALLS = """
import asyncio
from pathlib import Path

import ciel
from ciel_bridges._serve import stdio

@ciel.tool
async def wait(for_file: str) -> None:
    while not Path(for_file).exists():
        await asyncio.sleep(0.01)

stdio.MOST_CALLS = 2
stdio.serve_stdio(ciel.Toolbox(tools=[wait]))
"""


async def test_requests_do_not_pile_up_for_a_server_that_has_stopped_reading(scripted, monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.stdio._MOST_UNSENT", 100_000)
    toolbox = scripted("--one-at-a-time")
    first = asyncio.create_task(toolbox.acall("write", {"wait_for": "go"}))
    await auntil(lambda: "call" in journal())
    large = [toolbox.acall("write", {"text": "x" * 900_000}) for _ in range(2)]
    results = asyncio.as_completed(large, timeout=PATIENCE)

    refused = await next(results)
    assert (refused.error_kind, "did not run" in refused.error) == ("failed", True)
    Path("go").touch()
    assert ((await first).error, (await next(results)).error) == (None, None)
    assert journal().count("call") == 2


@pytest.mark.parametrize(("asked_ms", "pause"), [(0, 0.1), (1, 0.1), (250, 0.25)])
async def test_a_stream_is_never_resumed_without_a_pause(scripted, monkeypatch, asked_ms, pause):
    pauses = []

    async def resume(self, context, last_event_id, retry_ms=None, *_, **__):
        pauses.append(retry_ms and retry_ms / 1000)
        raise httpx2.ReadError("The test has seen enough.")

    transport = "mcp.client.streamable_http.StreamableHTTPTransport"
    monkeypatch.setattr(f"{transport}._handle_reconnection", resume)
    body = f"id: 1\nretry: {asked_ms}\ndata: \n\n"
    await scripted("--http").acall(
        "read", {"status": 200, "kind": "text/event-stream", "body": body}
    )
    assert pauses == [pause]


async def test_a_session_whose_connections_are_all_taken_is_replaced(scripted, monkeypatch):
    clients = []

    class SmallClient(httpx2.AsyncClient):
        def __init__(self, **options):
            super().__init__(**options, limits=httpx2.Limits(max_connections=4))
            clients.append(self)

    monkeypatch.setattr(httpx2, "AsyncClient", SmallClient)
    toolbox = scripted("--http")
    assert (await toolbox.acall("read")).error is None
    await auntil(lambda: "listening" in journal())  # That stream takes the first connection.
    waiting = [asyncio.create_task(toolbox.acall("write", {"wait_for": "go"})) for _ in range(3)]
    await auntil(lambda: journal().count("call") == 4)

    clients[0].timeout = httpx2.Timeout(None, pool=0.01)
    assert "did not run" in (await toolbox.acall("write")).error
    assert (await toolbox.acall("write")).error is None
    assert journal().count("start") == 2
    Path("go").touch()
    assert [result.error for result in await asyncio.gather(*waiting)] == [None] * 3


def test_a_call_over_the_limit_of_a_stdio_server_is_busy(tmp_path):
    def send(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)

    def call(id, file):
        send(id=id, method="tools/call", params={"name": "wait", "arguments": {"for_file": file}})

    def error_kind():
        result = json.loads(server.stdout.readline())["result"]
        return result.get("_meta", {}).get("ciel/error_kind")

    command = [sys.executable, "-c", SERVER_OF_TWO_CALLS]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as server:
        send(**HELLO)
        server.stdout.readline()
        send(method="notifications/initialized")
        call(2, "go")
        call(3, "go")
        call(4, ".")
        assert error_kind() == "busy"
        (tmp_path / "go").touch()
        assert [error_kind(), error_kind()] == [None, None]
        call(5, ".")
        assert error_kind() is None
