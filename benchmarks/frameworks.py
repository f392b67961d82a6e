"""Ciel beside other frameworks, on a scripted model. Run it with `make bench`.

    frameworks.py [--rounds N] [--only TEXT] [--chart FILE.svg] [NAME ...]

Each framework has a process of its own. For each piece of work the frameworks take turns, one
batch each, so that all meet the same noise. A figure is the median of the rounds, and every batch
checks that the tool ran as often as it should.

There are 15 rounds by default. Each framework is used through its public async API, with default
settings apart from its limit on turns. `workload.py` has the tool, and `contenders/` has the code.

- Ciel has validation, deadlines, tenancy and encoding on. Its guarded call adds a boolean argument,
  three pass-through middleware and one async observer.
- The calls of openai-agents and langchain go to their bare tools, with no dispatch or deadline.
  pydantic-ai has no public call outside a run, and fastmcp has no run.
- Two things favour the others: openai-agents' trace upload is off, and langchain's scripted model
  converts no schemas.
- With 1,000 tools, Ciel ranks them for each new prompt and offers 17, while the others offer all.
  The prompts share a distinctive word with a quarter of the tools, or with all. They differ from
  each other but reuse their words, and Ciel's index remembers each word's scores.

Ratios depend on the processor and on the version of Python. From 3.12 on, a task can start without
a turn of the event loop, which makes Ciel's async call quicker.
"""

import argparse
import asyncio
import contextlib
import importlib
import json
import statistics
import subprocess
import sys
import time

import workload
from contenders import FUNCTION

NAMES = ["ciel", "pydantic_ai", "openai_agents", "langchain", "fastmcp", "floor"]
CALLS = ["one call, async tool", "one call, plain function", "one guarded call"]
ROWS = [
    *CALLS,
    "a run with one call",
    "a run of 100 turns",
    "1,000 tools, a quarter match",
    "1,000 tools, all match",
    "function to tool",
    "new process, one tool",
    "its memory",
]
BATCH_SECONDS = 0.15
PEAK_MEMORY = "print([l.split()[1] for l in open('/proc/self/status') if 'VmHWM' in l][0])"


async def timer(work, calls):
    """Return a function that times one batch. `calls` is how often `work` must run the tool."""

    async def batch(size):
        before, started = workload.ran[0], time.perf_counter()
        for _ in range(size):
            await work()
        taken = time.perf_counter() - started
        assert workload.ran[0] - before == size * calls, "the tool did not run"
        return taken / size

    await batch(1)
    size = max(1, int(BATCH_SECONDS / await batch(3)))
    return lambda: batch(size)


async def prepare(contender, row):
    """Return an async function that measures a row once, or None if the framework lacks it."""

    def run(tools, calls, prompts=workload.PROMPTS):
        runner = contender.runner(workload.catalogue(tools), calls)
        return timer(lambda: runner(next(prompts)), calls)

    async def make_tool():
        contender.to_tool(workload.async_function())

    async def start_up():
        program, started = f"{FUNCTION}\n{contender.START}\n{PEAK_MEMORY}", time.perf_counter()
        kibibytes = subprocess.check_output([sys.executable, "-c", program])
        return int(kibibytes) / 1024 if row == "its memory" else time.perf_counter() - started

    match row:
        case "one call, async tool" if hasattr(contender, "caller"):
            return await timer(contender.caller(workload.async_function()), 1)
        case "one call, plain function" if hasattr(contender, "caller"):
            return await timer(contender.caller(workload.plain_function()), 1)
        case "one guarded call" if hasattr(contender, "guarded_caller"):
            return await timer(contender.guarded_caller(workload.function_with_flag()), 1)
        case "a run with one call" if hasattr(contender, "runner"):
            return await run(1, 1)
        case "a run of 100 turns" if hasattr(contender, "runner"):
            return await run(1, 100)
        case "1,000 tools, a quarter match" if hasattr(contender, "runner"):
            return await run(1000, 1)
        case "1,000 tools, all match" if hasattr(contender, "runner"):
            return await run(1000, 1, workload.BROAD_PROMPTS)
        case "function to tool":
            return await timer(make_tool, 0)
        case "new process, one tool" | "its memory":
            return start_up
    return None


async def serve(name):
    """Answer each row that the parent names with one measurement."""
    contender, prepared = importlib.import_module(f"contenders.with_{name}"), {}
    answers, sys.stdout = sys.stdout, sys.stderr
    for row in map(str.strip, sys.stdin):
        if row not in prepared:
            if row not in CALLS:  # A thousand tools must not slow another row's garbage collection.
                prepared.clear()
            prepared[row] = await prepare(contender, row)
        print(json.dumps(prepared[row] and await prepared[row]()), file=answers, flush=True)


def measure(names, rows, rounds):
    figures = {name: {} for name in names}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        commands = {name: [sys.executable, __file__, "--child", name] for name in names}
        children = {n: stack.enter_context(subprocess.Popen(commands[n], **pipes)) for n in names}

        def ask(name, row):
            print(row, file=children[name].stdin, flush=True)
            return json.loads(children[name].stdout.readline())

        # The calls take turns with each other too, since they are compared with each other.
        calls = [row for row in rows if row in CALLS]
        for group in [calls, *([row] for row in rows if row not in CALLS)]:
            # This first round only warms up, and finds out who can do what.
            taken = {(name, row): [] for row in group for name in names if ask(name, row)}
            for name, row in list(taken) * (1 if group == ["its memory"] else rounds):
                taken[name, row].append(ask(name, row))
            for (name, row), values in taken.items():
                figures[name][row] = statistics.median(values)
    return figures


def shown(row, value):
    if value is None:
        return ""
    if row == "its memory":
        return f"{value:.0f} MiB"
    scale, unit = (1e6, "µs") if value < 1e-3 else (1e3, "ms") if value < 1 else (1, "s")
    return f"{value * scale:.3g} {unit}"


def draw(figures, path):
    from matplotlib import pyplot

    rows = ["a run with one call", "a run of 100 turns", "1,000 tools, all match"]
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
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="Only the rows that contain this text.")
    parser.add_argument("--chart")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        asyncio.run(serve(*options.names))
        return
    rows = [row for row in ROWS if options.only in row]
    figures = measure(options.names, rows, options.rounds)
    print("| work | " + " | ".join(name.replace("_", "-") for name in figures) + " |")
    print("|---|" + "--:|" * len(figures))
    for row in rows:
        print(f"| {row} | " + " | ".join(shown(row, f.get(row)) for f in figures.values()) + " |")
    if options.chart:
        draw(figures, options.chart)


if __name__ == "__main__":
    main()
