"""Whether one tenant slows another, and what ten times the tools, tenants or turns costs.

python benchmarks/scaling.py

In the first table, one tenant has 500 calls out: 64 wait on silent sockets, and the rest queue.
Another tenant makes 1,000 calls, one after another. Each p99 is the lowest of seven rounds, taken
in turns with and without the neighbour, since a busy machine only adds time.

In the second, a time is processor time, and the lower of two runs. Memory is the peak that
`tracemalloc` sees in a third run. The config's peak includes a read buffer of 16 MiB, whatever the
size of the file.
"""

import asyncio
import contextlib
import gc
import socket
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import pydantic

import ciel
from ciel.providers import ChatProvider
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, ToolCall

REPEATS = 7
TIMED_CALLS = 1000
BLOCKED_CALLS = 500


class AccountSettings(ciel.WorkspaceSettings):
    key: pydantic.SecretStr = pydantic.SecretStr("sk-common")


account = ciel.Toolset("account", settings=AccountSettings)


@account.tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@account.tool
def add_plain(a: int, b: int) -> int:
    """Add two numbers in a thread."""
    return a + b


@account.tool
async def read() -> None:
    """Wait on a silent socket."""
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        await asyncio.get_running_loop().sock_recv(near, 1)


@account.tool
def read_plain(ctx: ciel.Context) -> None:
    """Block a thread on a socket that is silent until its other end closes."""
    ctx.metadata["socket"].recv(1)


async def call_add(toolbox, name="add", tenant_id=None):
    result = await toolbox.acall(name, '{"a": 1, "b": 2}', tenant_id=tenant_id)
    assert result.output == 3, result


async def p99(toolbox, name):
    times = []
    for _ in range(TIMED_CALLS):
        started = time.perf_counter()
        await call_add(toolbox, name, "quiet")
        times.append(time.perf_counter() - started)
    return statistics.quantiles(times, n=100)[-1] * 1e6


@contextlib.asynccontextmanager
async def blocked_neighbour(toolbox, name):
    """Every slot of another tenant waits on I/O, and its further calls queue behind them."""
    near, far = socket.socketpair()
    with near, far:
        options = {"tenant_id": "noisy", "metadata": {"socket": near}}
        calls = [asyncio.create_task(toolbox.acall(name, **options)) for _ in range(BLOCKED_CALLS)]
        await asyncio.sleep(0.3)
        yield
        assert not any(call.done() for call in calls)
        for call in calls:
            call.cancel()
        far.close()
        await asyncio.wait(calls)


async def neighbours():
    print("| the tenant's tool | the blocked tools | p99 alone | p99 beside them | ratio |")
    print("|---|---|---|---|---|")
    async with ciel.Toolbox(toolsets=[account]) as toolbox:
        for own_kind, own in (("async", "add"), ("plain", "add_plain")):
            for other_kind, other in (("async", "read"), ("plain", "read_plain")):
                pairs = []
                for _ in range(REPEATS):  # In turns, so that the machine's noise hits both.
                    alone = await p99(toolbox, own)
                    async with blocked_neighbour(toolbox, other):
                        pairs.append((alone, await p99(toolbox, own)))
                alone, beside = map(min, zip(*pairs, strict=True))
                figures = f"{alone:,.0f} µs | {beside:,.0f} µs | {beside / alone:.1f}"
                print(f"| {own_kind} | {other_kind} | {figures} |", flush=True)


class Caller(ChatProvider):
    """Calls `add` in each of its turns, then answers. It keeps no requests, which would count."""

    def __init__(self, turns):
        self.left = turns

    async def complete(self, request):
        self.left -= 1
        calls = [ToolCall(f"call_{self.left}", "add", '{"a": 1, "b": 2}')] if self.left else []
        return ChatResponse(ChatChoice(ChatMessage("assistant", "", calls)))


def many_tools(count):
    async def find(record: int) -> int:
        return record

    return [
        ciel.tool(find, name=f"find_{number}", description=f"Find a record of kind {number}.")
        for number in range(count)
    ]


def config_file(tenants, folder):
    path = folder / "ciel.toml"
    table = '[tenants.t{0}.settings.account]\nkey = "sk-{0}"\nroot = "data/t{0}"\n'
    path.write_text("".join(map(table.format, range(tenants))))
    return path


# Each workload prepares, yields, and then does the measured work and yields what that keeps.


async def define_tools(count, folder):
    yield
    yield ciel.Toolbox(tools=many_tools(count))


async def first_run_with_tools(count, folder):
    agent = ciel.Agent(provider=Caller(2), tools=many_tools(count), toolsets=[account])
    yield
    assert (await agent.arun("Add two numbers.")).tool_results[0].output == 3
    yield agent


async def read_tenants(count, folder):
    path = config_file(count, folder)
    yield
    yield ciel.Toolbox(toolsets=[account], config=path)


async def first_calls(count, folder):
    toolbox = ciel.Toolbox(toolsets=[account], config=config_file(count, folder))
    yield
    for number in range(count):
        await call_add(toolbox, tenant_id=f"t{number}")
    yield toolbox


async def long_run(count, folder):
    agent = ciel.Agent(provider=Caller(count), toolsets=[account])
    yield
    response = await agent.arun("Keep adding.", max_turns=count)
    assert [result.output for result in response.tool_results] == [3] * (count - 1)
    yield response


WORKLOADS = [
    ("tools: define them and build the toolbox", define_tools, 100),
    ("tools: the first run, with its search index", first_run_with_tools, 100),
    ("tenants: read the config and build the toolbox", read_tenants, 1000),
    ("tenants: the first call of each", first_calls, 1000),
    ("turns of one run", long_run, 100),
]


async def cost(workload, count, *, traced=False):
    """Processor seconds, and peak bytes if `traced`, which slows the work down."""
    with tempfile.TemporaryDirectory() as folder:
        async with contextlib.aclosing(workload(count, Path(folder))) as steps:
            await anext(steps)
            gc.collect()
            if traced:
                tracemalloc.start()
            started = time.process_time()
            await anext(steps)
            spent = time.process_time() - started, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
    return spent


async def growth():
    print("| work | sizes | time, ms | ratio | peak memory, MiB | ratio |")
    print("|---|---|---|---|---|---|")
    for title, workload, small in WORKLOADS:
        times, peaks = [], []
        for count in (small, small * 10):
            times.append(min([(await cost(workload, count))[0] for _ in range(2)]) * 1000)
            peaks.append((await cost(workload, count, traced=True))[1] / 2**20)
        figures = " | ".join(f"{a:,.1f} → {b:,.1f} | {b / a:.1f}" for a, b in (times, peaks))
        print(f"| {title} | {small:,} → {small * 10:,} | {figures} |", flush=True)


def main():
    asyncio.run(neighbours())
    print()
    asyncio.run(growth())


if __name__ == "__main__":
    main()
