"""Runs on a real Temporal server, with the worker in this process."""

import asyncio
import json

import pytest
import temporalio.activity
import temporalio.client

import ciel
import ciel_ledger
import ciel_temporal
from ciel.testing import ScriptedProvider, tool_call
from support_temporal import SECRET, agent_in, history_bytes, plan, until, workflow_of

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

ACME = {"tenant_id": "acme"}


def call(tool, order="A1", **more):
    return tool, {"order": order, **more}


async def test_a_run_gives_what_it_gives_in_process(shop, serving):
    prompt = plan([call("look"), call("charge"), call("nonesuch"), ("charge", {})], call("look"))
    local = await shop.agent.arun(prompt, **ACME)
    async with serving(shop.agent):
        remote = await shop.client.arun(prompt, user="u1", session_id="s1", **ACME)
        again = await shop.client.arun(plan(), history=remote.messages, **ACME)
        short = await shop.client.arun(prompt, max_turns=1, **ACME)

    assert (remote.status, remote.text) == ("done", local.text)
    kinds = [result.error_kind for result in remote.tool_results]
    assert kinds == [None, None, "unknown_tool", "invalid_arguments", None]
    assert len(again.messages) == len(remote.messages) + 2
    assert short.status == "max_turns"
    audit = list(shop.ledger.audit(run_id=remote.run_id, **ACME))
    assert [(record.user, record.session_id) for record in audit] == [("u1", "s1")] * 5


async def test_the_calls_of_a_turn_run_side_by_side(shop, serving):
    async with serving(shop.agent):
        prompt = plan([call("transfer", str(n), gate="open") for n in range(8)])
        run_id = await shop.client.astart(prompt, **ACME)
        await asyncio.to_thread(until, lambda: len(shop.effects()) == 8)
        (shop.folder / "open").touch()
        response = await shop.client.aresult(run_id, **ACME)
    assert [result.text for result in response.tool_results] == [
        f"transferred {n}" for n in range(8)
    ]


async def test_another_client_comes_back_later_and_only_as_the_tenant(shop, serving):
    run_id = await shop.client.astart(plan(call("charge")), **ACME)
    with pytest.raises(TimeoutError, match="see that a worker serves"):
        await shop.client.aresult(run_id, timeout=0, **ACME)

    async with agent_in(shop.folder) as agent:
        client = ciel_temporal.Client(agent)
        for method in (client.aresult, client.acancel, client.aresume):
            for stranger in ("globex", None):
                with pytest.raises(ciel.UnknownRun):
                    await method(run_id, tenant_id=stranger)
        async with serving(shop.agent):
            assert (await client.aresult(run_id, **ACME)).text == "charged A1"
        await client.acancel(run_id, **ACME)
        await client.aresume(run_id, **ACME)
        assert (await client.aresult(run_id, **ACME)).text == "charged A1"
    assert len(shop.effects()) == 1


async def test_history_holds_ids_only_and_megabytes_pass(shop, serving):
    big = ("statement", {"text": "private-argument", "times": 200_000})
    async with serving(shop.agent):
        waiting = await shop.client.arun(
            plan([big, call("refund", "private-order")]) + " " * 3_000_000,
            user="private-user",
            metadata={"note": "private-note"},
            **ACME,
        )
        await shop.ledger.aapprove(waiting.pending[0].id, by="private-approver", **ACME)
        response = await shop.client.aresult(waiting.run_id, **ACME)

    assert len(response.tool_results[0].data) == 3_200_000
    assert len(shop.effects("statement")) == 1
    assert response.tool_results[1].text.startswith("refunded private-order with")
    assert SECRET not in json.dumps(list(shop.ledger.export(**ACME)))
    history = await history_bytes(shop.address, response.run_id)
    assert response.run_id.encode() in history
    assert len(history) < 20_000
    for text in (SECRET, "private", "refund"):
        assert text.encode() not in history


async def test_approvals_of_one_turn_are_decided_one_by_one(shop, serving):
    async with serving(shop.agent):
        waiting = await shop.client.arun(plan([call("refund", "A"), call("refund", "B")]), **ACME)
        first, second = waiting.pending
        await shop.ledger.aapprove(second.id, by="finance", **ACME)
        assert (await shop.client.aresult(waiting.run_id, **ACME)).pending == [first]
        await shop.ledger.adeny(first.id, by="finance", reason="too late", **ACME)
        response = await shop.client.aresult(waiting.run_id, **ACME)
    assert [result.error_kind for result in response.tool_results] == ["denied", None]
    assert "too late" in response.text
    assert [effect["order"] for effect in shop.effects()] == ["B"]


async def test_an_expired_approval_ends_the_wait(open_shop, serving):
    shop = open_shop(ttl="1s")
    async with serving(shop.agent):
        run_id = await shop.client.astart(plan(call("refund")), **ACME)
        response = await shop.client.aresult(run_id, past_approvals=True, **ACME)
    assert "expired" in response.text
    assert not shop.effects()


async def test_a_long_run_continues_as_a_new_workflow(shop, serving):
    async with serving(shop.agent):
        response = await shop.client.arun(plan(*(call("charge", n) for n in "123456")), **ACME)
    assert [effect["order"] for effect in shop.effects()] == list("123456")
    history = await (await workflow_of(shop.address, response.run_id)).fetch_history()
    assert history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id


async def test_cancelling_stops_the_tool_under_way(open_shop, serving):
    shop = open_shop(heartbeat_seconds=4)
    async with serving(shop.agent):
        prompt = plan(call("transfer", gate="never"), call("charge"))
        run_id = await shop.client.astart(prompt, **ACME)
        await asyncio.to_thread(until, shop.effects)
        await shop.client.acancel(run_id, **ACME)
        with pytest.raises(ciel_temporal.RunCancelled) as raised:
            await shop.client.aresult(run_id, **ACME)
    assert [effect["what"] for effect in shop.effects()] == ["transfer", "stopped"]
    assert raised.value.run.status == "interrupted"
    assert [result.error_kind for result in raised.value.run.tool_results] == ["outcome_unknown"]


@pytest.mark.parametrize("through", ["ciel", "temporal"])
async def test_cancelling_takes_only_its_own_approvals_out_of_the_inbox(shop, serving, through):
    async with serving(shop.agent):
        kept, dropped = [await shop.client.arun(plan(call("refund")), **ACME) for _ in range(2)]
        if through == "ciel":
            await shop.client.acancel(dropped.run_id, **ACME)
        else:
            await (await workflow_of(shop.address, dropped.run_id)).cancel()
        with pytest.raises(ciel_temporal.RunCancelled):
            await shop.client.aresult(dropped.run_id, past_approvals=through == "temporal", **ACME)
    assert [approval.run_id for approval in shop.ledger.pending(**ACME)] == [kept.run_id]
    with pytest.raises(ciel_ledger.ApprovalClosed):
        shop.ledger.approve(dropped.pending[0].id, by="finance", **ACME)


async def test_a_run_cancelled_before_any_worker_saw_it_does_nothing(shop, serving):
    run_id = await shop.client.astart(plan(call("charge")), **ACME)
    await shop.client.acancel(run_id, **ACME)
    async with serving(shop.agent):
        with pytest.raises(ciel_temporal.RunCancelled):
            await shop.client.aresult(run_id, **ACME)
    assert not shop.effects()


@pytest.mark.parametrize(
    ("trouble", "told", "attempts"),
    [
        ("bad-key", "AuthenticationError: The vendor refuses the key for .*private", 1),
        ("outage", "UnavailableError: The vendor is down", 2),
        ("bug", r"RuntimeError was raised in .*support_temporal.py, line \d+", 2),
    ],
)
async def test_a_failed_run_says_why_and_can_go_on(
    open_shop, serving, caplog, trouble, told, attempts
):
    shop = open_shop(attempts=2)
    (shop.folder / trouble).touch()
    async with serving(shop.agent):
        with pytest.raises(ciel_temporal.RunFailed, match=told) as raised:
            await shop.client.arun(plan(call("charge", "private")), **ACME)
        run_id = raised.value.run.run_id
        history = await history_bytes(shop.address, run_id)

        (shop.folder / trouble).unlink()
        await shop.client.aresume(run_id, **ACME)
        assert (await shop.client.aresult(run_id, **ACME)).text == "charged private"

    assert caplog.text.count(f"A step of the run {run_id} failed") == attempts
    assert b"private" not in history
    assert SECRET not in f"{history} {caplog.text} {raised.value}"


async def test_a_run_that_paused_in_process_moves_to_the_workers(shop, serving):
    waiting = await shop.agent.arun(plan(call("charge"), call("refund")), **ACME)
    with pytest.raises(ciel_temporal.RunFailed, match="no workflow for it"):
        await shop.client.aresult(waiting.run_id, **ACME)
    await shop.ledger.aapprove(waiting.pending[0].id, by="finance", **ACME)
    await asyncio.gather(*(shop.client.aresume(waiting.run_id, **ACME) for _ in range(4)))
    async with serving(shop.agent):
        responses = await asyncio.gather(
            shop.client.aresult(waiting.run_id, **ACME), shop.agent.aresume(waiting.run_id, **ACME)
        )
    assert responses[0].status == "done"
    assert [effect["what"] for effect in shop.effects()] == ["charge", "refund"]


async def test_a_worker_on_another_ledger_is_named_as_the_cause(shop, serving):
    other = shop.folder / "other"
    other.mkdir()
    (other / "ciel.toml").write_bytes((shop.folder / "ciel.toml").read_bytes())
    async with agent_in(other) as agent, serving(agent):
        with pytest.raises(ciel_temporal.RunFailed, match="the same ledger"):
            await shop.client.arun(plan(), **ACME)


async def test_a_worker_refuses_a_tool_that_its_own_config_routes_elsewhere(open_shop, serving):
    shop = open_shop(**{"queues.yard": "docks"})
    config = shop.folder / "ciel.toml"
    config.write_text(config.read_text("utf-8").replace("queues.yard", "queues.bank"), "utf-8")
    async with agent_in(shop.folder) as odd, serving(odd, queues="docks"), serving(shop.agent):
        with pytest.raises(ciel_temporal.RunFailed, match="Give every worker the same") as raised:
            await shop.client.arun(plan(call("yard.ship")), **ACME)
    assert "ship" not in str(raised.value)  # The tool may be hidden from the caller.
    assert not shop.effects()


async def test_a_host_may_bring_its_own_connection(open_shop, serving, address):
    shop = open_shop(namespace="not-used")
    with pytest.raises(ciel_temporal.TemporalError, match="namespace 'not-used'"):
        await ciel_temporal.Worker(shop.agent).arun()
    with pytest.raises(ciel_temporal.TemporalError, match="not-used"):
        await shop.client.astart(plan(), **ACME)

    connection = await temporalio.client.Client.connect(address)
    client = ciel_temporal.Client(shop.agent, connection=connection)
    async with serving(shop.agent, connection=connection):
        assert (await client.arun(plan(), **ACME)).text == "Hello."


async def test_a_route_holds_for_tools_that_a_toolset_only_offers(address, tmp_path, serving):
    @ciel.tool
    async def where() -> str:
        """Name the task queue."""
        return temporalio.activity.info().task_queue

    config = {
        "ledger": {"url": f"sqlite:///{tmp_path}/ciel.db"},
        "temporal": {"address": address, "task_queue": "near", "queues": {"bundle": "far"}},
    }
    model = ScriptedProvider(tool_call("where"), "Done.")
    toolsets = [ciel.Toolset("bundle", tools=[where])]
    agent = ciel.Agent(provider=model, toolsets=toolsets, config=config)
    async with agent, serving(agent, queues=["near", "far"]):
        response = await ciel_temporal.Client(agent).arun("Where?")
    assert response.tool_results[0].text == "far"
