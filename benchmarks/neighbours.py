"""What one tenant's flood costs another: `python benchmarks/neighbours.py [sqlite] [postgresql]`.

Both tenants share one agent, one ledger and one event loop. The flood starts again as soon as it
has ended, and its model answers at once. PostgreSQL is found as the tests find it.

The quiet tenant makes runs with one call each. Its times are the medians of three rounds of 2 s
alone and 2 s beside the flood. The rows with the cap lifted raise `calls_per_reply` from 128 to
5,000. The script fails if a median beside a flood is over 3 times that alone.
"""

import asyncio
import contextlib
import functools
import statistics
import sys
import tempfile
import time

import ciel
from ciel.providers import ChatProvider
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, ToolCall
from ciel_ledger import Ledger
from ledger import new_database, note, refund

ROUNDS = 3
SECONDS = 2
MOST_RATIO = 3
UNCAPPED = 5000

# Each flood is the tool that a reply calls, how often, the cap on that, and the runs at once.
FLOODS = {
    "5,000 unknown calls in a reply": ("nothing", 5000, 128, 1),
    "5,000 calls in a reply": ("note", 5000, 128, 1),
    "1,000 approvals in a reply": ("refund", 1000, 128, 1),
    "5,000 calls, the cap lifted": ("note", 5000, UNCAPPED, 1),
    "1,000 approvals, the cap lifted": ("refund", 1000, UNCAPPED, 1),
    "200 runs at once": ("note", 1, 128, 200),
    "64 sleeping commands": ("shell", 1, 128, 64),
}


@functools.cache
def reply_with(tool, count):
    def arguments(n):
        return '{"command": "sleep 60"}' if tool == "shell" else f'{{"order": {n}}}'

    calls = [ToolCall(f"call-{n}", tool, arguments(n)) for n in range(count)]
    return ChatResponse(ChatChoice(ChatMessage("assistant", "", calls), "tool_calls"))


class Model(ChatProvider):
    """Makes the calls that the prompt asks for, and then answers."""

    async def complete(self, request):
        await asyncio.sleep(0)
        if len(request.messages) > 1:
            return ChatResponse(ChatChoice(ChatMessage("assistant", "Done.")))
        tool, count = request.messages[0].content.split()
        return reply_with(tool, int(count))


async def quiet_runs(agent):
    """The times of the quiet tenant's runs, each with one call, in milliseconds."""
    times, end = [], time.monotonic() + SECONDS
    while time.monotonic() < end:
        start = time.perf_counter()
        response = await agent.arun("note 1", tenant_id="quiet")
        times.append((time.perf_counter() - start) * 1000)
        assert response.tool_results[0].text == "noted"
        await asyncio.sleep(0.005)
    return times


@contextlib.asynccontextmanager
async def flooding(agent, tool, count, runs):
    async def flood():
        while True:
            response = await agent.arun(f"{tool} {count}", tenant_id="busy")
            assert len(response.tool_results) == count

    tasks = [asyncio.create_task(flood()) for _ in range(runs)]
    await asyncio.sleep(5 if tool == "shell" else 0)  # Until all commands have started.
    yield
    assert not any(task.done() and task.result() for task in tasks)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


async def until_idle(ledger):
    """Wait until the cancelled calls are recorded, which would slow down the runs alone."""
    before, newest = None, []
    while newest != before:
        await asyncio.sleep(1)
        before = newest
        newest = await asyncio.to_thread(list, ledger.audit(tenant_id="busy", last=1))


async def measure(url, folder, tool, count, cap, runs):
    config = {
        "limits": {"calls_per_reply": cap},
        "settings": {"shell": {"root": folder + "/{tenant_id}"}},
    }
    ledger, alone, beside = Ledger(url), [], []
    options = {"tools": [note, refund], "toolsets": ["shell"], "config": config}
    async with ciel.Agent(provider=Model(), plugins=[ledger], **options) as agent:
        await agent.arun("note 1", tenant_id="quiet")
        for _ in range(ROUNDS):
            alone += await quiet_runs(agent)
            async with flooding(agent, tool, count, runs):
                beside += await quiet_runs(agent)
            await until_idle(ledger)
    ledger.close()
    return statistics.median(alone), statistics.median(beside), max(beside)


def main(kinds):
    print("| ledger | the other tenant's flood | alone | beside it | ratio | slowest |")
    print("|---|---|--:|--:|--:|--:|")
    ratios = []
    for kind in kinds:
        for name, flood in FLOODS.items():
            with new_database(kind) as url, tempfile.TemporaryDirectory() as folder:
                alone, beside, slowest = asyncio.run(measure(url, folder, *flood))
            ratios.append(beside / alone)
            times = f"{alone:.1f} ms | {beside:.1f} ms | {ratios[-1]:.1f} | {slowest:.0f} ms"
            print(f"| {kind} | {name} | {times} |", flush=True)
    if max(ratios) > MOST_RATIO:
        raise SystemExit(f"A ratio is over {MOST_RATIO}.")


if __name__ == "__main__":
    main(sys.argv[1:] or ["sqlite", "postgresql"])
