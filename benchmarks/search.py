"""How well and how fast `Toolbox.search` finds a tool.

    search.py [FOLDER]

FOLDER holds the Berkeley Function Calling Leaderboard v4 (the Gorilla project, Apache-2.0).
"""

import asyncio
import itertools
import json
import sys
import time
from pathlib import Path

import ciel
from ciel.runtime import Tool, ToolSpec

BFCL = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[2] / "shared/data/bfcl")


def lines(name):
    return map(json.loads, (BFCL / f"{name}.jsonl").read_text("utf-8").splitlines())


def pooled():
    """The first definition of each function name, and each question with its right tool."""
    functions, questions = {}, []
    for part in ("simple_python", "multiple"):
        for question, answer in zip(
            lines(f"{part}.questions"), lines(f"{part}.answers"), strict=True
        ):
            for function in question["function"]:
                functions.setdefault(function["name"], function)
            (right,) = answer["ground_truth"][0]
            questions.append((question["question"][0][-1]["content"], right))
    return list(functions.values()), questions


def toolbox_of(functions):
    return ciel.Toolbox(tools=[Tool(ToolSpec(**f), lambda arguments: None) for f in functions])


async def seconds_per_search(toolbox, questions):
    """Each question is asked once, since the index remembers the words that it has scored."""
    await toolbox.asearch("build the index")
    started = time.perf_counter()
    for text, _right in questions:
        await toolbox.asearch(text)
    return (time.perf_counter() - started) / len(questions)


async def main():
    functions, questions = pooled()
    toolbox = toolbox_of(functions)
    hits = [right in [s.name for s in await toolbox.asearch(text)] for text, right in questions]
    print(
        f"{len(functions)} tools: the right one is in the top five for {sum(hits)} of {len(hits)}"
    )

    times = {}
    for size in (1000, 10_000):
        copies = enumerate(itertools.islice(itertools.cycle(functions), size))
        toolbox = toolbox_of({**f, "name": f"{f['name']}_{n}"} for n, f in copies)
        times[size] = await seconds_per_search(toolbox, questions)
        print(f"{size} tools: {times[size] * 1000:.2f} ms a search")
    print(f"ratio {times[10_000] / times[1000]:.1f}")


if __name__ == "__main__":
    if not BFCL.is_dir():
        sys.exit(f"Skipped: the BFCL data is not at {BFCL}.")
    asyncio.run(main())
