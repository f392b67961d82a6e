"""The server's memory under open streams, its requests a second, and its inbox as runs pile up.

`python benchmarks/server.py [streams] [requests] [inbox]`. It needs Linux, and pydantic-ai for
`requests`. Each server is a process of its own on loopback, with uvicorn and a SQLite ledger.

- `streams` holds 500 runs open, each of which streams a word a second.
- `requests` sends runs over AG-UI from 16 clients at once, each with one call and a streamed
  answer, and takes the median of 7 rounds. Ciel stores the run, the conversation, the usage and the
  audit record, while pydantic-ai's adapter stores nothing.
- `inbox` takes the median of 100 reads at 10,000 and at 100,000 runs. Every tenth run has asked for
  approval, and every hundredth still waits.
"""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import socket
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import uvicorn

STREAMS, MOST_MEGABYTES = 500, 300
CLIENTS, REQUESTS, ROUNDS = 16, 160, 7
SIZES, READS = (10_000, 100_000), 100
ANSWER = "It is 21 degrees in Lima, with a clear sky and a light wind from the south."
WORDS = re.findall(r"\s*\S+", ANSWER)

numbers = itertools.count()


async def weather(city: str) -> str:
    """The weather in a city."""
    return "21 degrees"


def ciel_app(folder):
    """The prompt "weather" makes one call, "refund" waits, and "talk" streams until told to end."""
    import ciel
    import ciel_server
    from ciel.testing import ScriptedProvider, tool_call

    @ciel.tool(approval=True)
    async def refund(order: str) -> str:
        """Give money back."""
        return "refunded"

    class Model(ScriptedProvider):
        async def stream(self, request):
            last, reply = request.messages[-1].content, ANSWER
            while last == "talk" and not (folder / "end").exists():
                yield "word "
                await asyncio.sleep(1)
            if last == "weather":
                reply = tool_call("weather", city="Lima")
            elif last == "refund":
                reply = tool_call("refund", order="A1")
            async for piece in ScriptedProvider(reply).stream(request):
                yield piece

    async def authenticate(request):
        return ciel.Caller("acme", user=request.headers["user"], roles=["approver", "auditor"])

    config = {"ledger": {"url": f"sqlite:///{folder}/ciel.db"}}
    agent = ciel.Agent(provider=Model(), tools=[ciel.tool(weather), refund], config=config)
    return ciel_server.app(agent, authenticate=authenticate)


def pydantic_ai_app(_folder):
    from pydantic_ai import Agent
    from pydantic_ai.models.function import DeltaToolCall, FunctionModel
    from pydantic_ai.ui.ag_ui import AGUIAdapter
    from starlette.applications import Starlette
    from starlette.routing import Route

    async def model(messages, _info):
        if len(messages) == 1:
            yield {0: DeltaToolCall("weather", '{"city": "Lima"}')}
        else:
            for word in WORDS:
                yield word

    agent = Agent(FunctionModel(stream_function=model), tools=[weather])

    async def run(request):
        return await AGUIAdapter.dispatch_request(request, agent=agent)

    return Starlette(routes=[Route("/ag-ui", run, methods=["POST"])])


def serve(build, folder, listener):
    settings = uvicorn.Config(build(folder), log_level="warning", timeout_keep_alive=600)
    uvicorn.Server(settings).run([listener])


class Server:
    def __init__(self, process, client, folder):
        self._process, self.client, self.folder = process, client, folder

    def megabytes(self, name="VmRSS"):
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.search(rf"{name}:\s*(\d+)", status)[1]) * 1024 / 1e6

    def cpu_seconds(self):
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def chat(self, prompt):
        """Open the stream of a new user's first message."""
        name = f"u{next(numbers)}"
        message = {"id": "1", "role": "user", "content": prompt}
        body = {"threadId": name, "runId": name, "messages": [message]}
        return self.client.stream("POST", "/ag-ui", json=body, headers={"user": name})

    async def answer(self, prompt):
        async with self.chat(prompt) as response:
            lines = [line async for line in response.aiter_lines() if line.startswith("data: ")]
        events = [json.loads(line.removeprefix("data: ")) for line in lines]
        assert events[-1]["type"] == "RUN_FINISHED", events
        return events


@contextlib.asynccontextmanager
async def server(build):
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0), backlog=2048) as listener,
    ):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        arguments = (build, Path(folder), listener)
        process = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
        process.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        limits = httpx2.Limits(max_connections=None)
        try:
            async with httpx2.AsyncClient(
                base_url=url, limits=limits, timeout=120, trust_env=False
            ) as client:
                started = Server(process, client, Path(folder))
                await started.answer("weather")
                yield started
        finally:
            process.kill()
            process.join()


async def streams():
    """Every stream belongs to a run whose model writes a word a second."""
    async with server(ciel_app) as ciel:
        idle, all_open, arriving = (
            ciel.megabytes(),
            asyncio.Barrier(STREAMS + 1),
            asyncio.Semaphore(CLIENTS),
        )

        async def listen():
            async with contextlib.AsyncExitStack() as stack:
                async with arriving:
                    lines = (await stack.enter_async_context(ciel.chat("talk"))).aiter_lines()
                    while "word" not in await anext(lines):
                        pass
                await all_open.wait()
                assert "RUN_FINISHED" in [line async for line in lines if line][-1]

        async with asyncio.timeout(300), asyncio.TaskGroup() as group:
            for _ in range(STREAMS):
                group.create_task(listen())
            await all_open.wait()
            before = ciel.cpu_seconds()
            await asyncio.sleep(10)
            share = (ciel.cpu_seconds() - before) / 10
            (ciel.folder / "end").touch()
        peak = ciel.megabytes("VmHWM")
    print(
        f"{STREAMS} open streams: {peak:.0f} MB at the peak, {idle:.0f} MB before them, "
        f"{share:.0%} of a core."
    )
    return peak < MOST_MEGABYTES


async def requests():
    """Each request is a run with one call and a streamed answer. The servers take turns."""

    async def round_of(served):
        async def client():
            for _ in range(REQUESTS // CLIENTS):
                events = await served.answer("weather")
                assert (
                    "".join(e["delta"] for e in events if e["type"] == "TEXT_MESSAGE_CONTENT")
                    == ANSWER
                )
                assert "21 degrees" in [event.get("content") for event in events]

        start, cpu = time.perf_counter(), served.cpu_seconds()
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return REQUESTS / (time.perf_counter() - start), (served.cpu_seconds() - cpu) / REQUESTS

    async with server(ciel_app) as ciel, server(pydantic_ai_app) as other:
        rounds = [[await round_of(ciel), await round_of(other)] for _ in range(ROUNDS)]
    print("| server | requests a second | its CPU time for one |\n|---|--:|--:|")
    for name, own in zip(["ciel", "pydantic-ai"], zip(*rounds, strict=True), strict=True):
        rate, cpu = map(statistics.median, zip(*own, strict=True))
        print(f"| {name} | {rate:.0f} | {cpu * 1000:.1f} ms |")
    return True


def copy_row(database, table, count, **changes):
    """Copy the waiting run's row in a table. `changes` are SQL, in which `i` counts the copies."""
    columns = [column for _, column, *_ in database.execute(f"PRAGMA table_info({table})")]
    values = ", ".join(changes.get(column, column) for column in columns)
    first_run = "SELECT run_id FROM ciel_approvals LIMIT 1"
    database.execute(
        f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count}) "
        f"INSERT INTO {table} SELECT {values} FROM n, "
        f"(SELECT * FROM {table} WHERE run_id = ({first_run}) LIMIT 1)"
    )


def fill(folder, size):
    """One tenant's history: every tenth run asked for approval, and every hundredth still waits."""
    whose = {"user_id": "'user' || (i % 1000)", "session_id": "'s' || i", "run_id": "'r' || i"}
    with contextlib.closing(sqlite3.connect(folder / "ciel.db", timeout=60)) as database, database:
        copy_row(database, "ciel_runs", size, status="iif(i % 100, 'done', 'waiting')", **whose)
        copy_row(
            database,
            "ciel_approvals",
            size // 10,
            id="'a' || i",
            key_hash="'k' || i",
            status="iif(i % 10, 'approved', 'pending')",
            wake_at="iif(i % 10, NULL, wake_at)",
            **whose | {"run_id": "'r' || (i * 10)"},
        )


async def inbox():
    paths = {
        "the inbox": "/api/approvals",
        "the console's inbox page": "/inbox",
        "one approval, with its conversation": "/api/approvals/{id}",
        "the list of runs": "/api/runs",
    }
    async with server(ciel_app) as small, server(ciel_app) as large:
        ids, times = {}, {}
        for served, size in zip((small, large), SIZES, strict=True):
            ids[served] = (await served.answer("refund"))[-1]["outcome"]["interrupts"][0]["id"]
            fill(served.folder, size)
        for number, name, served in itertools.product(range(READS), paths, (small, large)):
            start, path = time.perf_counter(), paths[name].format(id=ids[served])
            response = await served.client.get(path, headers={"user": f"reader{number}"})
            times.setdefault((name, served), []).append(time.perf_counter() - start)
            assert response.is_success, response.text
            assert name != "the inbox" or len(response.json()["items"]) == 50
    print(f"| median of {READS} | {SIZES[0]:,} runs | {SIZES[1]:,} runs | ratio |")
    print("|---|--:|--:|--:|")
    ratios = []
    for name in paths:
        few, many = (statistics.median(times[name, served]) * 1000 for served in (small, large))
        ratios.append(many / few)
        print(f"| {name} | {few:.1f} ms | {many:.1f} ms | {many / few:.2f} |")
    return max(ratios) <= 2


if __name__ == "__main__":
    measurements = {each.__name__: each for each in (streams, requests, inbox)}
    if not set(sys.argv[1:]) <= set(measurements):
        sys.exit(__doc__)
    missed = [
        name for name in sys.argv[1:] or measurements if not asyncio.run(measurements[name]())
    ]
    sys.exit(f"Over its bound: {', '.join(missed)}." if missed else 0)
