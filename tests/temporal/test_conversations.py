"""Remembered conversations and typed answers, on the workers."""

import asyncio

import attrs
import pydantic
import pytest

import ciel
import ciel_temporal
from ciel.providers import AuthenticationError
from ciel.testing import ScriptedProvider, tool_call
from support_temporal import events_of, history_bytes, plan, until_paused

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

CHAT = {"user": "ana", "session_id": "private-chat"}


def said(ledger, role="user"):
    messages = ledger.messages("private-chat", user="ana")
    return [message.content for message in messages if message.role == role]


def echo(request):
    return f"Heard {request.messages[-1].content}."


class Gate:
    """A tool that runs until the gate is opened."""

    def __init__(self):
        self.is_reached, self.is_open = asyncio.Event(), asyncio.Event()

        @ciel.tool
        async def hold() -> str:
            """Wait for the gate."""
            self.is_reached.set()
            await self.is_open.wait()
            return "through"

        self.tool = hold


async def test_messages_are_answered_in_the_order_of_their_start(url, build, serving, address):
    model = ScriptedProvider(*[echo] * 6)
    agent, client, ledger = build(provider=model, remember=True)
    prompts = [f"private {number}" for number in range(5)]
    ids = [await client.astart(prompt, **CHAT) for prompt in prompts]
    assert all(ledger.run(run_id).is_active for run_id in ids)
    async with serving(agent):
        responses = await asyncio.gather(*map(client.aresult, ids))
        apart = await client.arun("apart", remember=False, **CHAT)

    turns = [text for prompt in prompts for text in (prompt, f"Heard {prompt}.")]
    assert [message.content for message in responses[-1].messages] == turns
    assert [len(request.messages) for request in model.requests] == [1, 3, 5, 7, 9, 1]
    assert (len(apart.messages), said(ledger)) == (2, prompts)
    assert b"private" not in await history_bytes(address, ids[-1])


async def test_a_run_that_waits_for_its_turn_holds_no_slot_and_can_be_cancelled(
    build, serving, address
):
    gate = Gate()
    model = ScriptedProvider(tool_call("hold"), echo, "Done.", echo)
    # The tenant has two slots, and the first run holds one.
    agent, client, ledger = build(
        provider=model, tools=[gate.tool], remember=True, temporal={"concurrency": 4}
    )
    async with serving(agent):
        await client.astart("first", **CHAT)
        await gate.is_reached.wait()
        dropped, last = [await client.astart(prompt, **CHAT) for prompt in ("dropped", "last")]
        for run_id in (dropped, last):
            await until_paused(address, run_id)
        assert (await client.arun("elsewhere")).text == "Heard elsewhere."

        await client.acancel(dropped)
        with pytest.raises(ciel_temporal.RunCancelled):
            await client.aresult(dropped)
        gate.is_open.set()
        assert (await client.aresult(last)).text == "Heard last."
    assert said(ledger) == ["first", "last"]
    assert not ledger.run(dropped).is_active
    assert await events_of(address, last, "workflow_execution_signaled")


async def test_a_stopping_worker_hands_over_the_runs_that_wait(build, serving, address):
    gate = Gate()
    model = ScriptedProvider(tool_call("hold"), "Done.", echo)
    agent, client, _ = build(provider=model, tools=[gate.tool], remember=True)
    first = asyncio.create_task(agent.arun("in process", **CHAT))
    await gate.is_reached.wait()
    async with serving(agent):
        run_id = await client.astart("on a worker", **CHAT)
        await until_paused(address, run_id)
    assert await events_of(address, run_id, "workflow_execution_signaled")
    gate.is_open.set()
    assert (await first).text == "Done."


async def test_a_run_keeps_its_turn_between_steps(build, serving, monkeypatch):
    monkeypatch.setattr("ciel._agent.conversations.TURN_SECONDS", 0)
    toolsets = [ciel.Toolset("far", tools=[Gate().tool])]
    agent, client, ledger = build(toolsets=toolsets, queues={"far": "unserved"}, remember=True)
    async with serving(agent):
        run_id = await client.astart(plan(("hold", {})), **CHAT)
        while not ledger.run(run_id).version:
            await asyncio.sleep(0.05)
    assert ledger.run(run_id).is_active


async def test_a_run_that_fails_or_cannot_start_frees_its_turn(build, serving):
    model = ScriptedProvider(AuthenticationError("The key is wrong."), echo, "At last.")
    agent, client, ledger = build(provider=model, remember=True)
    _, lost, _ = build(remember=True, temporal={"namespace": "not-used"})
    with pytest.raises(ciel_temporal.TemporalError):
        await lost.astart("lost", **CHAT)
    assert not ledger.runs()[0].is_active
    async with serving(agent):
        with pytest.raises(ciel_temporal.RunFailed, match="The key is wrong") as raised:
            await client.arun("failed", **CHAT)
        failed = raised.value.run.run_id
        assert not ledger.run(failed).is_active
        await client.arun("next", **CHAT)
        await client.aresume(failed)
        assert (await client.aresult(failed)).text == "At last."
    assert said(ledger, "assistant") == ["Heard next.", "At last."]
    assert "key is wrong" not in str(ledger.messages("private-chat", user="ana"))


async def test_a_run_that_changes_before_its_request_uses_up_no_attempt(build, serving):
    agent, client, ledger = build(remember=True, temporal={"attempts": 1})
    ask = agent.steps.ask

    async def change_first(state):
        agent.steps.ask = ask
        changed = attrs.evolve(state, version=state.version + 1)
        await ledger.save(changed, expected_version=state.version)
        return await ask(state)

    agent.steps.ask = change_first
    async with serving(agent):
        assert (await client.arun(plan(), **CHAT)).text == "Hello."


async def test_errors_are_hidden_for_one_run(build, serving):
    @ciel.tool
    def crash() -> None:
        """Fail."""
        raise RuntimeError("the password is hunter2")

    agent, client, _ = build(tools=[crash])
    async with serving(agent):
        runs = (client.arun(plan(("crash", {})), hide_errors=hide) for hide in (False, True))
        assert ["hunter2" in run.text for run in await asyncio.gather(*runs)] == [True, False]


class Verdict(pydantic.BaseModel):
    private_amount: int


async def test_typed_answers(url, build, serving, address):
    model = ScriptedProvider(
        tool_call("final_answer", private_amount="a lot"),
        tool_call("final_answer", private_amount=3),
        tool_call("final_answer", result=[1, 2]),
        AuthenticationError("The key is wrong."),
        tool_call("final_answer", result=True),
    )
    agent, client, _ = build(provider=model, output=Verdict)
    async with serving(agent):
        first = await client.arun("How much?")
        assert first.output == Verdict(private_amount=3)
        assert "not accepted" in model.requests[1].messages[-1].content
        assert (await client.aresult(first.run_id, output=dict)).output == {"private_amount": 3}

        run_id = await client.astart("Which?", output=tuple[int, ...])
        assert (await client.aresult(run_id, output=tuple[int, ...])).output == (1, 2)

        with pytest.raises(ciel_temporal.RunFailed) as raised:
            await client.arun("Really?")
        await client.aresume(raised.value.run.run_id, output=bool)
        assert (await client.aresult(raised.value.run.run_id)).output is True
    assert b"private" not in await history_bytes(address, first.run_id)
