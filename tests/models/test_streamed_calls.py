"""Calls come out of a stream once each, however a server numbers, cuts or repeats them."""

import json
import random

import pytest

import ciel
from support_models import Answer, arguments, chat, event_stream
from support_wires import CHAT, MESSAGES, RESPONSES, Reply, chunks, piece

pytestmark = pytest.mark.anyio

ONE, TWO = '{"n":1}', '{"n":2}'
TWO_CALLS = {
    "one index": [piece("a", "f", ONE, 0), piece("b", "f", '{"n"', 0), piece(None, None, ":2}", 0)],
    "no index": [piece("a", "f", '{"n"'), piece(None, None, ":1}"), piece("b", "f", TWO)],
    "no id": [piece("", "f", ONE, 0), piece("", "f", TWO, 1)],
    "neither": [piece(None, "f", ONE), piece(None, "f", ""), piece(None, None, TWO)],
    "one id": [piece("a", "f", ONE, 0), piece("a", "f", TWO, 1)],
    "one id and index": [piece("a", "f", ONE, 0), piece("a", "f", TWO, 0)],
    "interleaved": [
        *(piece("a", "f", "", 1), piece("b", "f", '{"n"', 2)),
        *(piece(None, None, ONE, 1), piece(None, None, ":2}", 2)),
    ],
    "interleaved by id": [piece("a", "f"), piece("b", "f", TWO), piece("a", None, ONE)],
    "interleaved at one index": [
        *(piece("a", "f", '{"n"', 0), piece("b", "f", '{"n"', 0)),
        *(piece("a", None, ":1}", 0), piece("b", None, ":2}", 0)),
    ],
    "head repeated": [
        *(piece("a", "f", '{"n"', 0), piece("a", "f", ":1}", 0), piece("a", "f", "", 0)),
        piece("b", "f", TWO, 1),
    ],
    "late id": [piece(None, "f", "", 0), piece("a", None, ONE, 0), piece("b", "f", TWO, 1)],
    "late name": [piece("a", "f", ONE, 0), piece("b", None, "", 1), piece(None, "f", TWO, 1)],
    "objects": [piece("a", "f", {"n": 1}, 0), piece("b", "f", {"n": 2}, 1)],
}
ONE_CALL = {
    "under a second index": [piece("a", "f", ONE, 0), piece("a", "f", '{"n": 1}', 1)],
    "under the same index": [piece("a", "f", ONE, 0)] * 2,
    "again without its id": [piece("a", "f", ONE, 0), piece(None, "f", ONE, 0)],
    "its head again": [piece("a", "f", ONE, 0), piece("a", "f", "", 1)],
    "its head first": [piece("a", "f", "", 0), piece("a", "f", ONE, 1)],
    "arguments twice": [piece("a", "f", ONE, 0), piece(None, None, ONE, 0)],
    "twice in one piece": [piece("a", "f", ONE + ONE, 0)],
    "a placeholder first": [piece("a", "f", "{}", 0), piece("a", "f", ONE, 0)],
    "a placeholder last": [piece("a", "f", ONE, 0), piece(None, None, "{}", 0)],
    "all so far": [piece("a", "f", ONE[:end], 0) for end in (2, 4, 7)],
    "new ids": [piece("a", "f", "", 0), piece("b", None, '{"n"', 0), piece("c", None, ":1}", 0)],
    "new ids, with the name": [piece("a", "f", '{"n"', 0), piece("b", "f", ":1}", 0)],
    "new ids, no index": [piece("a", "f", '{"n"'), piece("b", None, ":1}")],
    "new indices": [piece("a", "f", "", 0), piece("", "", '{"n"', 1), piece("a", "", ":1}", 2)],
}


@pytest.fixture
def gathered(exchange):
    async def gather(pieces):
        _, choice = await exchange(CHAT, chat(), chunks(*({"tool_calls": [p]} for p in pieces)))
        return choice.message.tool_calls

    return gather


@pytest.mark.parametrize("case", TWO_CALLS)
async def test_two_calls_are_told_apart(gathered, case):
    calls = [(call.name, arguments(call)) for call in await gathered(TWO_CALLS[case])]
    assert calls == [("f", {"n": 1}), ("f", {"n": 2})]


@pytest.mark.parametrize("case", ONE_CALL)
async def test_one_call_stays_one(gathered, case):
    calls = [(call.id, call.name, arguments(call)) for call in await gathered(ONE_CALL[case])]
    assert calls == [("a", "f", {"n": 1})]


async def test_two_different_objects_are_not_guessed_between(gathered):
    (call,) = await gathered([piece("a", "f", ONE, 0), piece(None, None, TWO, 0)])
    assert call.arguments == ONE + TWO


def faulty_pieces(calls, rng):
    """Cut calls into pieces, with a server's own numbering and at most one fault in each call."""
    numbering, repeats_head = rng.choice(["counted", "zero", "none"]), rng.random() < 0.3
    for position, text in enumerate(map(json.dumps, calls)):
        index = {"counted": position, "zero": 0, "none": None}[numbering]
        fault = rng.choice([None, "again", "twice", "ids", "growing", "placeholder"])
        size, id = rng.randint(1, 9), f"id{position}"
        starts = range(0, len(text), size)
        texts = [text[0 if fault == "growing" else start : start + size] for start in starts]
        texts = {"twice": [*texts, text], "placeholder": ["{}", *texts]}.get(fault, texts)
        yield piece(id, "f", texts[0], index)
        for number, part in enumerate(texts[1:]):
            head = (id, "f") if repeats_head else (None, None)
            yield piece(*((f"{id}-{number}", None) if fault == "ids" else head), part, index)
        if fault == "again":
            yield piece(id, "f", text, None if index is None else 100 + position)


async def test_calls_survive_any_cutting_and_any_fault(gathered):
    for seed in range(150):
        rng = random.Random(seed)
        words = ["".join(rng.choices('{}":,añ\\ ', k=rng.randint(0, 5))) for _ in range(3)]
        values = [{}, {words[0]: words[1]}, {"a": {words[2]: [{}, {"a": 1}]}}]
        calls = rng.choices(values, k=rng.randint(1, 4))
        got = [(call.id, arguments(call)) for call in await gathered(faulty_pieces(calls, rng))]
        assert got == [(f"id{position}", call) for position, call in enumerate(calls)], seed


@pytest.mark.parametrize(("second_id", "times"), [("a", 1), ("b", 2)])
async def test_an_identical_call_runs_again_only_under_another_id(
    wire, providers, server, streamed, second_id, times
):
    shipped = []

    @ciel.tool
    async def ship(order: int) -> None:
        shipped.append(order)

    calls = [(id, "ship", {"order": 7}) for id in ("a", second_id)]
    server.answers += [wire.answer(Reply("", calls)), wire.answer(Reply("Shipped."))]
    agent = ciel.Agent(provider=providers[wire], tools=[ship])
    if streamed:
        run = [event async for event in agent.astream("Ship.")][-1].response
    else:
        run = await agent.arun("Ship.")
    assert (run.status, shipped) == ("done", [7] * times)


async def test_arguments_that_come_twice_on_the_other_apis(exchange):
    reply = Reply("", [("a", "weather", {"n": 1})])
    events = MESSAGES.events(reply)
    events[4:4] = events[2:4]
    whole = RESPONSES.whole(reply)
    whole["output"][0]["arguments"] *= 2
    for wire, body in [(MESSAGES, event_stream(events)), (RESPONSES, whole)]:
        _, choice = await exchange(wire, chat(), Answer(body))
        assert list(map(arguments, choice.message.tool_calls)) == [{"n": 1}]


async def test_a_call_that_anthropic_marks_incomplete_is_dropped(exchange):
    events = MESSAGES.events(Reply("", [("a", "weather", {}), ("b", "weather", {})]))
    next(e for e in events if e["type"] == "content_block_stop")["incomplete"] = True
    _, choice = await exchange(MESSAGES, chat(), Answer(event_stream(events)))
    assert [call.id for call in choice.message.tool_calls] == ["b"]
