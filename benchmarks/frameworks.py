"""Ciel beside other frameworks, on a scripted model. Run it with `make bench`.

    frameworks.py [--rounds N] [--chart FILE.svg] [NAME ...]

Each framework has a process of its own. A figure is the median of seven batches, and every
batch checks that the tool ran as often as it should. On a noisy machine, take several rounds:
the frameworks then take turns, and a figure is the median of the rounds.
"""

import argparse
import asyncio
import importlib
import json
import statistics
import subprocess
import sys
import time

import workload
from contenders import FUNCTION

NAMES = ["ciel", "pydantic_ai", "openai_agents", "langchain", "fastmcp", "floor"]
BATCHES = 7
BATCH_SECONDS = 0.15
PEAK_MEMORY = "print([l.split()[1] for l in open('/proc/self/status') if 'VmHWM' in l][0])"


async def seconds(work, calls):
    """What one piece of work takes. `calls` is how often it must run the tool."""

    async def batch(size):
        before, started = workload.ran[0], time.perf_counter()
        for _ in range(size):
            await work()
        taken = time.perf_counter() - started
        assert workload.ran[0] - before == size * calls, "the tool did not run"
        return taken / size

    await batch(1)
    size = max(1, int(BATCH_SECONDS / await batch(2)))
    return statistics.median([await batch(size) for _ in range(BATCHES)])


async def measure(name):
    contender = importlib.import_module(f"contenders.with_{name}")

    def run(tools, calls):
        runner = contender.runner(workload.catalogue(tools), calls)
        return seconds(lambda: runner(next(workload.PROMPTS)), calls)

    async def make_tool():
        contender.to_tool(workload.async_function())

    figures = {}
    if hasattr(contender, "caller"):
        figures["one call, async tool"] = await seconds(
            contender.caller(workload.async_function()), 1
        )
        figures["one call, plain function"] = await seconds(
            contender.caller(workload.plain_function()), 1
        )
    if hasattr(contender, "runner"):
        figures["a run with one call"] = await run(1, 1)
        figures["a run of 100 turns"] = await run(1, 100)
        figures["a run with 1,000 tools"] = await run(1000, 1)
    figures["function to tool"] = await seconds(make_tool, 0)
    return figures | start_up(f"{FUNCTION}\n{contender.START}\n{PEAK_MEMORY}")


def start_up(program):
    times = []
    for _ in range(BATCHES):
        started = time.perf_counter()
        kibibytes = subprocess.check_output([sys.executable, "-c", program])
        times.append(time.perf_counter() - started)
    return {"new process, one tool": statistics.median(times), "its memory": int(kibibytes) / 1024}


def shown(row, value):
    if value is None:
        return ""
    if row == "its memory":
        return f"{value:.0f} MiB"
    scale, unit = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.3g} {unit}"


def draw(figures, path):
    from matplotlib import pyplot

    rows = ["a run with one call", "a run of 100 turns", "a run with 1,000 tools"]
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "ciel", "font.size": 10}
    chart, panels = pyplot.subplots(1, 3, figsize=(9.5, 1.9), sharey=True, layout="constrained")
    for panel, row in zip(panels, rows, strict=True):
        times = {n.replace("_", "-"): f[row] for n, f in reversed(figures.items()) if row in f}
        colours = ["#1f6feb" if name == "ciel" else "#afb8c1" for name in times]
        bars = panel.barh(list(times), list(times.values()), color=colours)
        panel.bar_label(bars, [shown(row, value) for value in times.values()], padding=4)
        panel.set(title=row, xticks=[], xlim=(0, max(times.values()) * 1.35))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    chart.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--chart")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(asyncio.run(measure(*options.names))))
        return
    rounds = {name: [] for name in options.names}
    for name in options.names * options.rounds:
        output = subprocess.check_output([sys.executable, __file__, "--child", name])
        rounds[name].append(json.loads(output.splitlines()[-1]))
    figures = {
        name: {row: statistics.median(each[row] for each in taken) for row in taken[0]}
        for name, taken in rounds.items()
    }
    print("| work | " + " | ".join(name.replace("_", "-") for name in figures) + " |")
    print("|---|" + "--:|" * len(figures))
    for row in dict.fromkeys(row for measured in figures.values() for row in measured):
        print(f"| {row} | " + " | ".join(shown(row, f.get(row)) for f in figures.values()) + " |")
    if options.chart:
        draw(figures, options.chart)


if __name__ == "__main__":
    main()
