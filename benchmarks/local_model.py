"""How often a local model makes the right call, on a seeded sample of BFCL.

    python benchmarks/local_model.py [--each 5] [CANDIDATE ...]

A candidate is `granite` (the default model), `smollm2-360m`, `smollm2-1.7b` or a GGUF file. Calls
are right if every name and value is one that BFCL accepts, and none is missing or extra. Each
sampled tool of the "simple" part is also offered with a general question that needs no tool.

BFCL is the Berkeley Function Calling Leaderboard (the Gorilla project, Apache-2.0). The sample has
seed 0, and the model runs at temperature 0. The general questions are model-written, and a reply to
one is right if it holds the expected word and no call. So small a sample shows only large gaps, and
is not comparable with the leaderboard.

Each row is one of the techniques in `ciel_models/_local/_techniques.py`. `native` is the model's
own chat template, and `coached` is what `model="local"` uses.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import statistics
import time
from collections import defaultdict
from pathlib import Path

from ciel.runtime import ChatMessage, ChatRequest, ToolSpec
from ciel_models._local import _provider, _server, _techniques, _weights

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "bfcl"
PARTS = "simple_python", "multiple", "parallel"
SEED = 0
OPTIONS = {"temperature": 0, "max_tokens": 256}
CHECKPOINTS = {
    "granite": _weights.DEFAULT,
    "smollm2-360m": _weights.Checkpoint(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "a10cc1512eabd3dde888204e902eca88bddb4951",
        "smollm",
        "0.7 GB",
    ),
    "smollm2-1.7b": _weights.Checkpoint(
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "31b70e2e869a7173562077fd711b654946d38674",
        "smollm",
        "3.4 GB",
    ),
}
# Model-written, each with a word that a right answer has.
GENERAL = {
    "What is the capital of Japan?": "tokyo",
    "Who painted the Mona Lisa?": "vinci",
    "What language do they speak in Brazil?": "portuguese",
    "What is the opposite of hot?": "cold",
    "Which animal says moo?": "cow",
    "What color is a ripe banana?": "yellow",
    "Which day comes after Monday?": "tuesday",
    "How do you say 'thank you' in French?": "merci",
    "On which continent is Kenya?": "africa",
    "What do bees make?": "honey",
    "What is the plural of mouse?": "mice",
    "Who wrote Pride and Prejudice?": "austen",
}


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def cases(data, each):
    """Yield the part, the request, and a function that judges the model's message."""
    general = itertools.cycle(GENERAL.items())
    for part in PARTS:
        truth = {row["id"]: row["ground_truth"] for row in lines(data / f"{part}.answers.jsonl")}
        for row in random.Random(SEED).sample(lines(data / f"{part}.questions.jsonl"), each):
            specs = [ToolSpec(**function) for function in row["function"]]
            tools = tuple(ToolSpec(s.wire_name, s.description, s.parameters) for s in specs)
            messages = tuple(map(ChatMessage.from_dict, row["question"][0]))
            yield part, ChatRequest(messages, tools, options=OPTIONS), calls_are(truth[row["id"]])
            if part == "simple_python":
                question, word = next(general)
                asked = (ChatMessage("user", question),)
                short = {**OPTIONS, "max_tokens": 48}
                yield "no tool", ChatRequest(asked, tools, options=short), says(word)


def says(word):
    return lambda message: not message.tool_calls and word in message.content.lower()


def calls_are(wanted):
    def fits(call, accepted):
        [(name, arguments)] = accepted.items()
        try:
            given = json.loads(call.arguments)
        except ValueError:
            return False
        return call.name == ToolSpec(name).wire_name and matches(given, arguments)

    return lambda message: (
        len(message.tool_calls) == len(wanted)
        and any(
            all(map(fits, calls, wanted)) for calls in itertools.permutations(message.tool_calls)
        )
    )


def matches(given, accepted):
    """In BFCL an object lists the accepted values of each key, with "" if it may be left out."""
    if isinstance(accepted, dict):
        return (
            isinstance(given, dict)
            and given.keys() <= accepted.keys()
            and all(any(matches(given.get(k, ""), v) for v in accepted[k]) for k in accepted)
        )
    if isinstance(accepted, list):
        same_length = isinstance(given, list) and len(given) == len(accepted)
        return same_length and all(map(matches, given, accepted))
    if isinstance(accepted, str) and isinstance(given, str):
        return len({re.sub(r"[ ,./\-_*^]", "", text).lower() for text in (given, accepted)}) == 1
    return given == accepted


async def measure(candidate, sample):
    checkpoint = CHECKPOINTS.get(candidate)
    server = _server.Server(
        _weights.converted(checkpoint) if checkpoint else _weights.locate(candidate)
    )
    techniques = [_techniques.native if server.template_has_tools else _techniques.prompted]
    if checkpoint is _weights.DEFAULT:
        techniques.insert(0, _techniques.coached)
    verdicts = {technique: defaultdict(list) for technique in techniques}
    seconds = []
    async with contextlib.aclosing(_provider.connect(server.url, server.api_key)) as chat:
        for (part, request, is_right), technique in itertools.product(sample, techniques):
            start = time.perf_counter()
            *_, response = [piece async for piece in technique(chat, request)]
            verdicts[technique][part].append(is_right(response.choice.message))
            if technique is techniques[0] and part in PARTS:  # the others find the prompt cached
                seconds.append(time.perf_counter() - start)
    server.stop()
    for technique, parts in verdicts.items():
        scores = [f"{sum(parts[part])}/{len(parts[part])}" for part in (*PARTS, "no tool")]
        median = f"{statistics.median(seconds):.1f}" if technique is techniques[0] else ""
        show(candidate, technique.__name__, *scores, median)


def show(*cells):
    print("".join(f"{cell:15}" for cell in cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("candidates", nargs="*", default=["granite"])
    parser.add_argument("--each", type=int, default=5, help="questions from each part")
    parser.add_argument("--data", type=Path, default=DATA, help="the folder of BFCL's files")
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"BFCL is not at {options.data}; name its folder with --data")
    sample = list(cases(options.data, options.each))
    show("model", "technique", *PARTS, "no tool", "median seconds")
    for candidate in options.candidates:
        asyncio.run(measure(candidate, sample))


if __name__ == "__main__":
    main()
