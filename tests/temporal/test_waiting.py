"""Joined and edited approvals, deferred results and sub-agents, on the workers."""

import asyncio

import pytest
import temporalio.activity

import ciel
import ciel_temporal
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, Usage
from ciel.testing import ScriptedProvider, tool_call
from support_temporal import history_bytes, plan, until_paused

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

CHAT = {"user": "ana", "session_id": "chat"}
REFUND = plan(("refund", {"amount": 90}))


@pytest.fixture
def paid():
    return []


@pytest.fixture
def refund(paid):
    @ciel.tool(approval=True, roles=["clerk"])
    async def refund(amount: int) -> str:
        """Give money back."""
        paid.append(amount)
        return f"refunded {amount}"

    return refund


@pytest.fixture
def ask_twice(address):
    """Start two runs that wait for one approval, and whose workflows have come to rest."""

    async def ask_twice(client, prompt=REFUND):
        runs = [await client.arun(prompt, roles=["clerk"], **CHAT) for _ in range(2)]
        assert runs[0].pending == runs[1].pending
        for run in runs:
            await until_paused(address, run.run_id)
        return runs[0].pending[0].id, runs[0].run_id, runs[1].run_id

    return ask_twice


async def test_a_double_refund_pays_once_as_edited(url, build, serving, refund, paid, ask_twice):
    agent, client, ledger = build(tools=[refund], remember=True)
    async with serving(agent):
        approval, *ids = await ask_twice(client)
        assert (await client.arun(plan(), **CHAT)).text == "Hello."
        await ledger.aapprove(approval, by="finance", arguments={"amount": 40})
        responses = await asyncio.gather(*map(client.aresult, ids))
    assert paid == [40]
    for response in responses:
        assert response.status == "done"
        assert response.tool_results[0].text.endswith("refunded 40")
    [record] = [each for each in ledger.audit(run_id=ids[0]) if each.requested_arguments][:1]
    assert (record.arguments, record.requested_arguments) == ({"amount": 40}, {"amount": 90})


@pytest.mark.parametrize("dropped", [0, 1], ids=["first", "joined"])
async def test_cancelling_leaves_an_approval_to_the_other_run(
    build, serving, refund, paid, ask_twice, dropped
):
    agent, client, ledger = build(tools=[refund])
    async with serving(agent):
        approval, *ids = await ask_twice(client)
        await client.acancel(ids[dropped])
        with pytest.raises(ciel_temporal.RunCancelled):
            await client.aresult(ids[dropped])
        await ledger.aapprove(approval, by="finance")
        assert (await client.aresult(ids[1 - dropped])).text.endswith("refunded 90")
    assert paid == [90]


async def test_cancelling_both_runs_denies_their_approval(build, serving, refund, ask_twice):
    agent, client, ledger = build(tools=[refund])
    async with serving(agent):
        approval, *ids = await ask_twice(client)
        await asyncio.gather(*map(client.acancel, ids))
    assert ledger.approval(approval).status == "denied"


@pytest.mark.parametrize("messages_between", [0, 1])
async def test_the_conversation_says_that_a_cancelled_call_waits_no_more(
    build, serving, refund, messages_between
):
    model = ScriptedProvider(tool_call("refund", amount=90), *["Ok."] * 3)
    agent, client, _ = build(provider=model, tools=[refund], remember=True)
    async with serving(agent):
        waiting = await client.arun("Refund it.", roles=["clerk"], **CHAT)
        for _ in range(messages_between):
            await client.arun("Hello?", **CHAT)
        await client.acancel(waiting.run_id)
        with pytest.raises(ciel_temporal.RunCancelled):
            await client.aresult(waiting.run_id, past_approvals=True)
        await client.arun("Any news?", **CHAT)
        [told] = [each.content for each in model.requests[-1].messages if each.role == "tool"]
        assert "no longer waits" in told

        await client.aresume(waiting.run_id)
        assert (await client.aresult(waiting.run_id)).tool_results[0].error_kind == "denied"


async def test_a_withdrawal_wakes_the_run_that_joined(build, serving, refund, paid, ask_twice):
    agent, client, _ = build(tools=[refund])
    async with serving(agent):
        _, first, joined = await ask_twice(client)
        await client.aresume(first, roles=[])
        assert "withdrawn" in (await client.aresult(joined, past_approvals=True)).text
    assert not paid


async def test_a_deferred_result_wakes_its_run(url, build, serving, address):
    keys = []

    @ciel.tool
    def render(ctx: ciel.Context) -> ciel.Deferred:
        """Start a job."""
        keys.append(ctx.idempotency_key)
        return ciel.Deferred({"job": "private-job"})

    agent, client, ledger = build(tools=[render])
    async with serving(agent):
        done, dropped = await asyncio.gather(*(client.arun(plan(("render", {}))) for _ in "ab"))
        [call] = done.pending
        assert (done.status, call.kind, call.data) == ("waiting", "result", {"job": "private-job"})
        assert await until_paused(address, done.run_id) == [3600]
        await client.acancel(dropped.run_id)
        assert [entry.id for entry in ledger.pending()] == [call.id]
        await ledger.acomplete(call.id, output="private-film")
        assert (await client.aresult(done.run_id)).text == "private-film"
    assert len(keys) == 2
    assert b"private" not in await history_bytes(address, done.run_id)


async def test_joined_runs_share_a_deferred_result(build, serving, ask_twice):
    starts = []

    @ciel.tool(approval=True)
    def render() -> ciel.Deferred:
        """Start a job."""
        starts.append(True)
        return ciel.Deferred()

    agent, client, ledger = build(tools=[render], remember=True)
    async with serving(agent):
        approval, *ids = await ask_twice(client, plan(("render", {})))
        await ledger.aapprove(approval, by="finance")
        first, second = [await client.aresult(run_id) for run_id in ids]
        assert first.pending[0].id == second.pending[0].id != approval
        await ledger.acomplete(first.pending[0].id, output="film")
        own, joined = [(await client.aresult(run_id)).text for run_id in ids]
    assert (own, joined.endswith("ran only once.\nfilm")) == ("film", True)
    assert starts == [True]


def costing(tokens, text="", *calls):
    message = ChatMessage("assistant", text, calls)
    return ChatResponse(ChatChoice(message, "stop"), usage=Usage(output_tokens=tokens))


async def test_a_sub_agents_approval_and_usage_rise(url, build, serving, refund, paid):
    model = ScriptedProvider(costing(7, "", tool_call("refund", amount=5)), costing(11, "Paid."))
    with ciel.Agent(provider=model, tools=[refund]) as clerk:
        agent, client, ledger = build(tools=[clerk.as_tool(name="clerk", description="Refunds.")])
        async with serving(agent):
            waiting = await client.arun(plan(("clerk", {"prompt": "Pay."})), roles=["clerk"])
            assert [call.tool for call in waiting.pending] == ["refund"]
            [inner] = ledger.runs(parent_run_id=waiting.run_id)
            for method in (client.aresume, client.acancel):
                with pytest.raises(ciel.CielError, match=f"its parent, '{waiting.run_id}'"):
                    await method(inner.run_id)
            await ledger.aapprove(waiting.pending[0].id, by="finance")
            response = await client.aresult(waiting.run_id)
    assert (response.text, paid, len(model.requests)) == ("Paid.", [5], 2)
    assert (waiting.usage.output_tokens, response.usage.output_tokens) == (7, 18)


async def test_a_sub_agents_own_tools_run_on_its_queue_and_no_others(build, serving):
    def reporter(name):
        async def report() -> str:
            """Name the task queue."""
            return temporalio.activity.info().task_queue

        return ciel.tool(report, name=name)

    shared, jail = reporter("shared"), ciel.Toolset("jail", tools=[reporter("jailed")])
    model = ScriptedProvider([tool_call(name) for name in ("own", "shared", "jailed")], "Done.")
    with ciel.Agent(provider=model, tools=[reporter("own"), shared], toolsets=[jail]) as scout:
        team = ciel.Toolset("team", tools=[scout.as_tool(name="scout", description="Looks.")])
        setup = {"tools": [shared], "toolsets": [team, jail]}
        setup["queues"] = {"team": "scouts", "jail": "cells"}
        (main, client, _), (far, _, _) = build(**setup), build(**setup)
        async with serving(main), serving(far, queues="scouts"):
            await client.arun(plan(("scout", {"prompt": "Look."})))
    own, *others = [message.content for message in model.requests[1].messages[-3:]]
    assert own == "scouts"
    assert ["runs on other machines" in text for text in others] == [True, True]
