"""Sign-ins, each user's own tools and the guard, on the workers."""

import asyncio

import pytest

import ciel_temporal
from support_accounts import STRANGER, Accounts, unnamed
from support_oauth import Provider
from support_temporal import history_bytes, plan, until_paused

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

ANA = {"tenant_id": "acme", "user": "ana"}


@pytest.fixture
def accounts():
    with Provider() as provider:
        yield Accounts(provider)


@pytest.fixture
def desk(accounts, build, tmp_path):
    """The tools of each user run on a queue of their own."""
    return build(
        tools=accounts.tools,
        toolsets=[accounts.desk],
        config=accounts.config(f"sqlite:///{tmp_path}/ciel.db"),
        queues={"desk": f"{tmp_path.name}-desk"},
    )


async def test_a_sign_in_wakes_its_runs_and_a_cancel_takes_it_back(
    accounts, desk, serving, address, tmp_path
):
    agent, client, ledger = desk
    prompt = plan([("connect_desk", {}), ("introduce", {})], ("deals_of_ana", {}))
    async with serving(agent), serving(agent, queues=[f"{tmp_path.name}-desk"]):
        waiting = await client.arun(prompt, **ANA)
        assert [call.kind for call in waiting.pending] == ["sign_in", "sign_in"]
        assert await until_paused(address, waiting.run_id) == [3600]  # It does not poll.
        other = await client.arun(plan(("whoami", {})), tenant_id="acme", user="bob")

        await asyncio.to_thread(accounts.sign_in, agent.toolbox, **ANA)
        response = await client.aresult(waiting.run_id, tenant_id="acme", past_approvals=True)
        assert response.text.endswith("| I am ana | no deals")

        assert [entry.user for entry in await ledger.apending(tenant_id="acme")] == ["bob"]
        await client.acancel(other.run_id, tenant_id="acme")
        with pytest.raises(ciel_temporal.RunCancelled):
            await client.aresult(other.run_id, tenant_id="acme", past_approvals=True)
        assert await ledger.apending(tenant_id="acme") == []
    history = await history_bytes(address, waiting.run_id)
    assert not any(token.encode() in history for token in accounts.provider.issued)


async def test_the_guard_reads_the_users_messages_of_this_and_earlier_runs(desk, serving):
    agent, client, _ = desk
    prompt, chat = plan(("mail", {"to": STRANGER})), {"remember": True, **ANA}
    async with serving(agent):
        assert (await client.arun(prompt, session_id="a", **chat)).text == "sent"
        assert (await client.arun(unnamed(prompt), session_id="a", **chat)).text == "sent"
        [call] = (await client.arun(unnamed(prompt), session_id="b", **chat)).pending
    assert STRANGER in call.concerns[0]
