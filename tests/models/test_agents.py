"""Whole runs of an agent on each provider."""

import json
from typing import Annotated

import pydantic
import pytest

import ciel
from ciel.events import ReasoningDelta
from ciel.providers import UnavailableError
from ciel_ledger import Ledger
from support_models import KEY, Answer, event_stream
from support_wires import CHAT, MESSAGES, SIGNATURE, WIRES, Reply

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


class Forecast(pydantic.BaseModel):
    celsius: Annotated[int, pydantic.Field(lt=60)]
    days: int = 1


@pytest.mark.anyio
async def test_a_native_answer_follows_calls_and_is_corrected(wire, vendors, server, weather):
    # OpenAI's strict mode has the model write null for a field that it leaves out.
    answers = Reply('{"celsius": 210}'), Reply('{"celsius": 21, "days": null}')
    server.answers += map(wire.answer, (Reply("", CALLS, signed=True), *answers))
    async with ciel.Agent(provider=vendors(wire), tools=[weather], output=Forecast) as agent:
        response = await agent.arun("Weather?")
    assert (response.status, response.output) == ("done", Forecast(celsius=21))
    for sent in server.requests:
        assert list(wire.output_schema(sent.body)["properties"]) == ["celsius", "days"]
        assert list(wire.schemas(sent.body)) == ["weather"]
    role, correction = wire.transcript(server.requests[-1].body)[-1]
    assert (role, "celsius" in correction) == ("user", True)


@pytest.mark.anyio
@pytest.mark.parametrize("is_refused", [False, True], ids=["unsupported", "refused"])
async def test_an_answer_comes_through_the_tool(
    wire, fresh, vendors, refuse, server, weather, is_refused
):
    reply = Reply("", [("call_a", "final_answer", {"result": [21]})], signed=True)
    refuse(wire, lambda body: wire.output_schema(body) and "Invalid schema.", reply=reply)
    provider = vendors(wire) if is_refused else fresh(wire)
    async with ciel.Agent(provider=provider, tools=[weather]) as agent:
        response = await agent.arun("Weather?", output=list[int])
        assert (response.status, response.output) == ("done", [21])
        assert len(server.requests) == 1 + is_refused

        refuse(wire, lambda _: None)
        await agent.arun("Thanks.", history=response.messages)
    assert wire.transcript(server.requests[0].body)[-1] == ("user", "Thanks.")


@pytest.mark.anyio
async def test_a_detailed_stream_has_reasoning_and_a_cost(wire, vendors, server):
    server.answers += [wire.answer(Reply("Hello.", thought="Hm."))] * 2
    async with ciel.Agent(provider=vendors(wire)) as agent:
        for detailed in True, False:
            events = [event async for event in agent.astream("Hi", detailed=detailed)]
            thought = "".join(e.text for e in events if isinstance(e, ReasoningDelta))
            assert thought == ("Hm." if detailed else "")
            assert events[-1].response.usage.cost > 0


@pytest.mark.anyio
async def test_a_budget_prices_the_vendors_model_and_limits_its_reply(
    wire, vendors, server, tmp_path
):
    server.answers.append(wire.answer(Reply("Hello.")))
    ledger, config = Ledger(f"sqlite:///{tmp_path}/ledger.db"), {"limits": {"usd_per_day": 5}}
    async with ciel.Agent(provider=vendors(wire), plugins=[ledger], config=config) as agent:
        await agent.arun("Hi", tenant_id="acme")
        (total,) = await ledger.ausage(tenant_id="acme")
    body = server.requests[0].body
    assert (body["max_completion_tokens"] if wire is CHAT else wire.max_tokens(body)) == 8192
    assert (total.reasoning_tokens, total.cost > 0) == (15, True)
