"""Whole runs of an agent on each provider."""

import json
from typing import Annotated

import pydantic
import pytest

import ciel
from ciel.providers import UnavailableError
from support_models import KEY, Answer, event_stream
from support_wires import MESSAGES, SIGNATURE, WIRES, Reply

CALLS = (("call_a", "weather", {"city": "Lima"}), ("call_b", "weather", {"city": "Quito"}))
NOW = {"retry-after": "0"}


@pytest.fixture
def asked():
    return []


@pytest.fixture
def weather(asked):
    @ciel.tool
    def weather(city: str, days: int = 1) -> str:
        """The weather in a city."""
        asked.append((city, days))
        return f"21 °C in {city}"

    return weather


def model_table(wire, server, **more):
    return {"model": {"name": f"{wire.prefix}:m", "base_url": server.url + wire.suffix, **more}}


def test_a_run_from_a_model_string_survives_a_rate_limit(wire, server, weather, asked):
    config = model_table(wire, server, api_key=KEY)
    server.answers += [
        wire.answer(Reply("", CALLS, signed=True)),
        Answer(wire.error(429, "Slow down."), 429, NOW),
        wire.answer(Reply("Warm.")),
    ]
    with ciel.Agent(tools=[weather], config=config) as agent:
        response = agent.run("Weather?")

    assert (response.status, response.text, response.usage.cached_tokens) == ("done", "Warm.", 120)
    assert sorted(asked) == [("Lima", 1), ("Quito", 1)]
    _, refused, repeated = (request.body for request in server.requests)
    assert refused == repeated
    assert ("signature", SIGNATURE) in wire.transcript(repeated)
    assert wire.transcript(repeated)[-1] == ("result", "call_b", "21 °C in Quito")


def test_one_conversation_goes_round_every_provider_as_json(server, weather):
    stored = "[]"
    for wire in (*WIRES, WIRES[0]):
        server.answers += [
            wire.answer(Reply("Hm.", CALLS, signed=True)),
            wire.answer(Reply("Warm.")),
        ]
        with ciel.Agent(provider=wire.provider(server), tools=[weather]) as agent:
            response = agent.run("Weather?", history=json.loads(stored))
        stored = json.dumps([message.to_dict() for message in response.messages])
        transcript = wire.transcript(server.requests[-1].body)
    assert sum(entry[0] == "result" for entry in transcript) == 10


def test_each_tenant_has_its_own_model_and_key(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the-operators-key")
    tenants = {w.prefix: model_table(w, server, api_key=f"key-of-{w.prefix}") for w in WIRES}
    tenants["keyless"] = model_table(MESSAGES, server)
    with ciel.Agent(config={"tenants": tenants}) as agent:
        for wire in WIRES:
            server.answers.append(wire.answer(Reply("Hello.")))
            assert agent.run("Hi", tenant_id=wire.prefix).text == "Hello."
            assert server.requests[-1].headers[wire.key_header].endswith(f"key-of-{wire.prefix}")
        server.answers.append(MESSAGES.answer(Reply("Hello.")))
        agent.run("Hi", tenant_id="keyless")
    assert "the-operators-key" not in repr(server.requests)


@pytest.mark.anyio
async def test_no_call_runs_from_a_stream_that_broke_off(wire, server, weather, asked):
    server.answers.append(Answer(event_stream(wire.events(Reply("Hm.", CALLS))[:-1])))
    async with ciel.Agent(provider=wire.provider(server), tools=[weather]) as agent:
        with pytest.raises(UnavailableError):
            async for _ in agent.astream("Weather?"):
                pass
    assert asked == []


def test_the_full_schema_is_enforced_whatever_was_sent(wire, server):
    @ciel.tool
    def book(seats: Annotated[int, pydantic.Field(multiple_of=2)], page: int = 7) -> int:
        return page

    calls = ("a", "book", {"seats": 3, "page": None}), ("b", "book", {"seats": 4, "page": None})
    server.answers += [wire.answer(Reply("", calls)), wire.answer(Reply("Booked."))]
    with ciel.Agent(provider=wire.provider(server, strict=True), tools=[book]) as agent:
        odd, even = agent.run("Book.").tool_results
    assert (odd.error_kind, even.output) == ("invalid_arguments", 7)


@pytest.mark.parametrize(("ending", "status"), [("length", "truncated"), ("refusal", "refused")])
def test_an_early_end_is_the_status_of_the_run(wire, server, ending, status):
    server.answers.append(wire.answer(Reply("So", ending=ending)))
    with ciel.Agent(provider=wire.provider(server)) as agent:
        assert agent.run("Hi").status == status
