"""A short wait for a limit is sat out, and a long one stops the run."""

import asyncio

import pytest
from temporalio.worker import Replayer

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_temporal._workflow import RunWorkflow
from support_temporal import histories, history_bytes, plan, until_paused

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

CHAT = {"user": "ana", "session_id": "chat"}


async def test_a_rate_is_waited_out_with_no_attempt_and_no_worker(url, build, serving, address):
    limits = {"limits": {"requests_per_minute": 1}}
    tight, client, _ = build(config=limits, temporal={"attempts": 1})
    loose, _, _ = build()
    async with serving(tight):
        await client.arun(plan())
        run_id = await client.astart(plan())
        [pause] = await until_paused(address, run_id)
    assert 1 < pause <= 75
    async with serving(loose):
        await client.aresume(run_id)  # This spares the test the rest of the minute.
        assert (await client.aresult(run_id)).text == "Hello."
    async for history in histories(address, run_id):
        await Replayer(workflows=[RunWorkflow]).replay_workflow(history)


@pytest.mark.parametrize(
    ("limits", "told"),
    [({"tokens_per_day": 10}, "10 tokens a day"), ({"usd_per_day": 5}, "no price")],
)
async def test_a_budget_stops_a_run_until_it_is_resumed(
    build, serving, address, caplog, limits, told
):
    tight, client, ledger = build(config={"limits": limits}, remember=True)
    loose, _, _ = build()
    async with serving(tight):
        with pytest.raises(ciel.LimitExceeded, match=told) as raised:
            await client.arun(plan(), **CHAT)
    stopped = raised.value.run
    assert raised.value.retry_after is None  # No wait would make room for this request.
    assert (stopped.status, ledger.run(stopped.run_id).is_active) == ("interrupted", False)
    assert caplog.text.count(f"A step of the run {stopped.run_id} failed") == 1
    assert told.encode() not in await history_bytes(address, stopped.run_id)

    async with serving(loose):
        await client.aresume(stopped.run_id)
        assert (await client.aresult(stopped.run_id)).text == "Hello."


async def test_a_limit_that_refuses_a_sub_agent_stops_the_run(build, serving, monkeypatch):
    monkeypatch.setattr("ciel_temporal._attempts.LONGEST_LIMIT_WAIT", 0)
    config = {"limits": {"requests_per_minute": 1}}
    inner = ScriptedProvider("Found.")
    outer = ScriptedProvider(tool_call("scout", prompt="Look."), "Ok.")
    with ciel.Agent(provider=inner) as scout:
        setup = {"provider": outer, "tools": [scout.as_tool(name="scout", description="Looks.")]}
        (tight, client, _), (loose, _, _) = build(config=config, **setup), build(**setup)
        async with serving(tight):
            with pytest.raises(ciel.LimitExceeded) as raised:
                await client.arun("Go.")
        assert 0 <= raised.value.retry_after <= 60
        async with serving(loose):
            await client.aresume(raised.value.run.run_id)
            response = await client.aresult(raised.value.run.run_id)
    assert response.tool_results[0].text == "Found."


async def test_a_call_over_its_rate_is_busy_unless_it_is_approved(build, serving):
    @ciel.tool
    def look() -> str:
        """Look."""
        return "seen"

    @ciel.tool(approval=True)
    def pay() -> str:
        """Pay."""
        return "paid"

    tight, client, ledger = build(tools=[look, pay], config={"limits": {"calls_per_minute": 1}})
    loose, _, _ = build(tools=[look, pay])
    async with serving(tight):
        waiting = await client.arun(plan(("pay", {})))
        response = await client.arun(plan(("look", {}), ("look", {})))
        assert [result.error_kind for result in response.tool_results] == [None, "busy"]
        await ledger.aapprove(waiting.pending[0].id, by="finance")
        while "a minute" not in await why_unfinished(client, waiting.run_id):
            await asyncio.sleep(0.05)
    async with serving(loose):
        assert (await client.aresult(waiting.run_id)).text == "paid"


async def why_unfinished(client, run_id):
    with pytest.raises(TimeoutError) as raised:
        await client.aresult(run_id, timeout=0)
    return str(raised.value)
