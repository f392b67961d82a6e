"""How well and how fast `Toolbox.search` finds a tool.

    search.py [FOLDER]

FOLDER holds the Berkeley Function Calling Leaderboard v4 (the Gorilla project, Apache-2.0).
If `ciel-models[semantic]` is installed, semantic search is measured beside BM25.

It pools the 589 distinct functions of the parts `simple_python` and `multiple`, and searches once
with each of their 600 questions. Neither ranking has weights or word lists that were tuned to that
data. The larger catalogues are copies of those tools.
"""

import asyncio
import importlib.util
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


def toolbox_of(functions, plugins=()):
    tools = [Tool(ToolSpec(**f), lambda arguments: None) for f in functions]
    return ciel.Toolbox(tools=tools, plugins=plugins)


def copies(functions, size):
    repeated = enumerate(itertools.islice(itertools.cycle(functions), size))
    return [{**f, "name": f"{f['name']}_{n}"} for n, f in repeated]


async def recall(toolbox, questions):
    """Say for how many questions the right tool is first, among five, and among 16."""
    places = []
    for text, right in questions:
        names = [spec.name for spec in await toolbox.asearch(text, limit=16)]
        places.append(names.index(right) if right in names else 16)
    counts = [f"top {top}: {sum(place < top for place in places)}" for top in (1, 5, 16)]
    return f"{', '.join(counts)} of {len(places)}"


async def seconds_until_embedded(toolbox):
    """Keywords find nothing for this query, so an answer shows that the vectors are ready."""
    started = time.perf_counter()
    while not await toolbox.asearch("zzzqqq"):
        if time.perf_counter() - started > 600:
            sys.exit("The embedding model did not load.")
        await asyncio.sleep(0.1)
    return time.perf_counter() - started


async def semantic(functions, questions):
    toolbox = toolbox_of(functions, ["semantic"])
    await seconds_until_embedded(toolbox)
    print(f"semantic, {len(functions)} tools: {await recall(toolbox, questions)}")
    toolbox = toolbox_of(copies(functions, 1000), ["semantic"])
    print(f"semantic, 1000 tools: {await seconds_until_embedded(toolbox):.1f} s to embed")
    seconds = await seconds_per_search(toolbox, questions)
    print(f"semantic, 1000 tools: {seconds * 1000:.2f} ms a search")


async def seconds_per_search(toolbox, questions):
    """Each question is asked once, since the index remembers the words that it has scored."""
    await toolbox.asearch("build the index")
    started = time.perf_counter()
    for text, _right in questions:
        await toolbox.asearch(text)
    return (time.perf_counter() - started) / len(questions)


async def main():
    functions, questions = pooled()
    print(f"BM25, {len(functions)} tools: {await recall(toolbox_of(functions), questions)}")

    times = {}
    for size in (1000, 10_000):
        times[size] = await seconds_per_search(toolbox_of(copies(functions, size)), questions)
        print(f"BM25, {size} tools: {times[size] * 1000:.2f} ms a search")
    print(f"ratio {times[10_000] / times[1000]:.1f}")

    if importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("tokenizers"):
        await semantic(functions, questions)
    else:
        print("Skipped semantic search: install './ciel-models[semantic]'.")


if __name__ == "__main__":
    if not BFCL.is_dir():
        sys.exit(f"Skipped: the BFCL data is not at {BFCL}.")
    asyncio.run(main())
