"""What one tenant's flood costs another on Temporal.

`python benchmarks/neighbours_temporal.py [sqlite] [postgresql]` starts a development server, with
its fairness turned on unless `--no-fairness` is given, and one worker process. PostgreSQL is found
as the tests find it. It exits with an error if a median beside a flood is over 3 times that alone.

Each time is the median of 11 runs. A run takes a few hundred milliseconds even alone, which hides
small delays, so read the slowest run too. "Under way" counts the flood's calls or requests that
hold a slot.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import statistics
import sys
import time
from pathlib import Path

import ciel
import ciel_temporal
from ciel.providers import ChatProvider
from ciel.testing import ScriptedProvider, tool_call
from ledger import new_database

KINDS = ["sqlite", "postgresql"]
RUNS = 11
MOST_RATIO = 3

# Each flood is a prompt, and the number of runs that have it.
FLOODS = {
    "110 slow calls in a reply": ("slow 110", 1),
    "110 runs with a slow call": ("slow 1", 110),
    "110 slow model requests": ("think 1", 110),
}
PROCESSES = multiprocessing.get_context("spawn")


def agent_on(config, hanging):
    """`hanging` counts the flood's calls and model requests that have begun."""

    async def hang():
        hanging.value += 1
        await asyncio.sleep(600)

    @ciel.tool
    async def quick() -> str:
        """Change something."""
        return "done"

    @ciel.tool(timeout=900)
    async def slow() -> None:
        """Outlast the benchmark."""
        await hang()

    class Model(ChatProvider):
        """Makes the calls that the prompt asks for, and then answers."""

        async def complete(self, request):
            tool, count = request.messages[0].content.split()
            if tool == "think":
                await hang()
            reply = "Done." if len(request.messages) > 1 else [tool_call(tool)] * int(count)
            return await ScriptedProvider(reply).complete(request)

    return ciel.Agent(provider=Model(), tools=[quick, slow], config=config)


def serve(config, hanging):
    ciel_temporal.Worker(agent_on(config, hanging)).run()


@contextlib.contextmanager
def worker(config, hanging):
    process = PROCESSES.Process(target=serve, args=[config, hanging])
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


async def quiet_runs(client, count):
    """The times of the quiet tenant's runs, each with one call, in milliseconds."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        async with asyncio.timeout(60):
            response = await client.arun("quick 1", tenant_id="quiet")
        times.append((time.perf_counter() - start) * 1000)
        assert response.tool_results[0].text == "done"
    return times


async def measure(config, hanging, prompt, runs):
    async with agent_on(config, hanging) as agent:
        client = ciel_temporal.Client(agent)
        await quiet_runs(client, 2)
        alone = await quiet_runs(client, RUNS)
        await asyncio.gather(*(client.astart(prompt, tenant_id="busy") for _ in range(runs)))
        beside = await quiet_runs(client, RUNS)  # The first ones meet the flood as it arrives.
    assert hanging.value, "The flood never reached the worker."
    return statistics.median(alone), statistics.median(beside), max(beside)


def report(address, kind, name):
    """Print a flood's row, and return its ratio."""
    hanging = PROCESSES.Value("i", 0, lock=False)
    with new_database(kind) as url:
        temporal = {"address": address, "task_queue": f"{kind}-{name}".replace(" ", "-")}
        config = {"ledger": {"url": url}, "temporal": temporal}
        with worker(config, hanging):
            alone, beside, slowest = asyncio.run(measure(config, hanging, *FLOODS[name]))
    times = f"{alone:.0f} ms | {beside:.0f} ms | {beside / alone:.1f} | {slowest:.0f} ms"
    print(f"| {kind} | {name} | {hanging.value} | {times} |", flush=True)
    return beside / alone


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=KINDS, metavar="sqlite|postgresql")
    parser.add_argument("--no-fairness", action="store_true")
    options = parser.parse_args()
    if not set(options.kinds) <= set(KINDS):
        parser.error(f"The ledgers are {' and '.join(KINDS)}.")
    sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
    import support_temporal

    print("| ledger | the other tenant's flood | under way | alone | beside it | ratio | slowest |")
    print("|---|---|--:|--:|--:|--:|--:|")
    fairness = "false" if options.no_fairness else "true"
    with support_temporal.server(f"matching.enableFairness={fairness}") as address:
        ratios = [report(address, kind, name) for kind in options.kinds for name in FLOODS]
    if max(ratios) > MOST_RATIO:
        raise SystemExit(f"A ratio is over {MOST_RATIO}.")


if __name__ == "__main__":
    main()
