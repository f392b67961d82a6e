"""The cost of a one-tool run over HTTP, beside the same two requests made with the bare SDK.

    python benchmarks/over_http.py             the table
    python benchmarks/over_http.py --profile   how much of an SDK's time goes to converting requests

The scripted server runs in another process, and what is timed is this process's CPU time.
The bare SDK gets the very bodies that Ciel sent, through the SDK's usual method.

A figure is the median of 7 rounds of 15 runs. The SDKs of OpenAI and Google convert the whole
history on every request. Ciel skips OpenAI's conversion by sending plain JSON through
`client.post`, so it can be quicker than the bare SDK. It keeps Google's, which also adapts a
request to Vertex.
"""

import asyncio
import contextlib
import cProfile
import multiprocessing
import pstats
import statistics
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import ciel

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
from support_models import ModelServer
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, WIRES, Reply

ROUNDS, RUNS = 7, 15
EARLIER_TURNS = (0, 20)
CONVERSIONS = {
    CHAT: "async_maybe_transform",
    RESPONSES: "async_maybe_transform",
    GEMINI: "_GenerateContentParameters_to_mldev",
}
REPLIES = Reply("", [("call_1", "weather", {"city": "Lima"})]), Reply("It is warm.")


@ciel.tool
async def weather(city: str) -> str:
    """The weather in a city."""
    return "21 degrees"


def serve(pipe):
    """Answer for each wire that is named, and give back the bodies of the last run."""
    with ModelServer() as server:
        pipe.send(server.url)
        while prefix := pipe.recv():
            wire = next(wire for wire in WIRES if wire.prefix == prefix)
            server.answers[:] = [wire.answer(reply) for reply in REPLIES] * 1_000
            pipe.send([request.body for request in server.requests[-2:]])
            server.requests.clear()


def bare_request(wire, client, body):
    if wire is GEMINI:
        config = {"tools": body["tools"], "automatic_function_calling": {"disable": True}}
        return client.aio.models.generate_content(
            model="m", contents=body["contents"], config=config
        )
    if wire is CHAT:
        return client.chat.completions.create(**body)
    return (client.messages if wire is MESSAGES else client.responses).create(**body)


@contextlib.asynccontextmanager
async def contenders(wire, turns, pipe, server):
    """Two functions that each make the requests of one run: through Ciel, and bare."""
    history = [
        {"role": role, "content": f"Message {turn}."}
        for turn in range(turns)
        for role in ("user", "assistant")
    ]
    provider, client = wire.provider(server), wire.client(server.url)
    # With a larger limit, Anthropic's requests are streamed, and the bare SDK's here are not.
    agent = ciel.Agent(provider=provider, tools=[weather], options={"max_tokens": 1000})

    async def with_ciel():
        response = await agent.arun("Weather in Lima?", history=history)
        assert response.tool_results[0].output == "21 degrees"

    async def bare():
        for body in bodies:
            await bare_request(wire, client, body)

    def restart():
        pipe.send(wire.prefix)
        return pipe.recv()

    restart()
    await with_ciel()
    bodies = restart()
    await bare()
    yield with_ciel, bare
    await provider.aclose()
    await (client.aio.aclose() if wire is GEMINI else client.close())


async def milliseconds(run):
    start = time.process_time()
    for _ in range(RUNS):
        await run()
    return (time.process_time() - start) / RUNS * 1000


async def table(pipe, server):
    print("| provider | earlier messages | Ciel's run, ms | bare SDK, ms |\n|---|--:|--:|--:|")
    for wire in WIRES:
        for turns in EARLIER_TURNS:
            async with contenders(wire, turns, pipe, server) as runs:
                rounds = [[await milliseconds(run) for run in runs] for _ in range(ROUNDS)]
            ours, bare = map(statistics.median, zip(*rounds, strict=True))
            print(f"| `{wire.prefix}` | {turns * 2} | {ours:.1f} | {bare:.1f} |", flush=True)


async def profile(pipe, server):
    print("| provider | earlier messages | bare SDK's time in its conversion |\n|---|--:|--:|")
    for wire, function in CONVERSIONS.items():
        for turns in EARLIER_TURNS:
            async with contenders(wire, turns, pipe, server) as (_, bare):
                with cProfile.Profile(time.process_time) as profiler:
                    await milliseconds(bare)
            stats = pstats.Stats(profiler).get_stats_profile()
            share = stats.func_profiles[function].cumtime / stats.total_tt
            print(f"| `{wire.prefix}` | {turns * 2} | {share:.0%} |", flush=True)


def main():
    pipe, other_end = multiprocessing.Pipe()
    process = multiprocessing.Process(target=serve, args=(other_end,), daemon=True)
    process.start()
    server = SimpleNamespace(url=pipe.recv())
    asyncio.run((profile if "--profile" in sys.argv else table)(pipe, server))
    pipe.send(None)
    process.join()


if __name__ == "__main__":
    main()
