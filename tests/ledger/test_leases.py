"""A claim is a short lease, which lasts for as long as its process does."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import ciel
from support_waiting import until

pytestmark = pytest.mark.slow

HOLDER = Path(__file__).with_name("holder.py")


def toolbox_of(desk):
    def work():
        return "taken over"

    safe = ciel.tool(work, name="sync", idempotent=True, timeout=900)
    return desk.toolbox(safe, ciel.tool(work, name="charge", timeout=900))


@pytest.mark.anyio
async def test_leases_end_with_their_process_and_not_before(own_url, open_desk):
    """Each holder forks a child that outlives it, and must not renew the leases for it."""
    desk = open_desk(own_url)
    toolbox, tenants = (
        toolbox_of(desk),
        ["dies", "dies under gevent", "lives", "lives under gevent"],
    )
    desk.ledger.pending()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    holders = [subprocess.Popen([sys.executable, HOLDER, own_url, t], **pipes) for t in tenants]

    async def told(tenant_id):
        calls = [
            toolbox.acall(n, tenant_id=tenant_id, idempotency_key=n) for n in ("sync", "charge")
        ]
        return [result.error_kind for result in await asyncio.gather(*calls)]

    try:
        assert [holder.stdout.readline() for holder in holders] == [b"forked\n"] * 4
        for holder in holders[:2]:
            os.kill(holder.pid, signal.SIGKILL)
        for tenant_id in tenants[:2]:
            until(lambda t=tenant_id: desk.outcomes(t) == ["outcome_unknown"] * 2)
        assert await asyncio.gather(*map(told, tenants)) == (
            [[None, "outcome_unknown"]] * 2 + [["in_progress", "in_progress"]] * 2
        )
    finally:
        for holder in holders:
            holder.kill()
            holder.communicate()  # This closes the pipe that its child waits on.


@pytest.mark.anyio
async def test_a_lease_is_renewed_only_for_the_time_that_was_asked_for(desk, journal):
    tool = ciel.tool(lambda: None, name="sync", idempotent=True).as_tool
    context = ciel.Context(tenant_id="acme", idempotency_key="k")
    stuck, rival = (ciel.Call(tool.spec, {}, context, tool=tool, keyed=True) for _ in range(2))
    assert await journal.claim(stuck, lease=1.2) is None
    until(lambda: desk.outcomes() == ["outcome_unknown"])
    assert await journal.claim(rival, lease=0) is None


@pytest.mark.anyio
async def test_renewals_go_on_after_an_unexpected_error(own_url, open_desk, on_engines, caplog):
    journal, renewals = open_desk(own_url).ledger.ciel_call_journal(), []

    def fail_once(connection):
        if own_url.endswith(connection.engine.url.database):
            renewals.append(connection)
            assert len(renewals) > 1

    tool = ciel.tool(lambda: None, name="sync").as_tool
    call = ciel.Call(tool.spec, {}, ciel.Context(idempotency_key="k"), tool=tool, keyed=True)
    assert await journal.claim(call, lease=60) is None
    on_engines("commit", fail_once)
    until(lambda: len(renewals) > 1)
    await journal.release(call)
    assert "could not renew its leases: AssertionError" in caplog.text


def test_a_lease_ends_with_the_event_loop_of_its_call(own_url, open_desk):
    desk, tool = open_desk(own_url), ciel.tool(lambda: None, name="sync").as_tool
    call = ciel.Call(tool.spec, {}, ciel.Context(idempotency_key="k"), tool=tool, keyed=True)
    assert asyncio.run(desk.ledger.ciel_call_journal().claim(call, lease=900)) is None
    until(lambda: desk.outcomes(None) == ["outcome_unknown"])
