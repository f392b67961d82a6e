"""A PostgreSQL under SIGSTOP, and a SQLite file that another process has locked."""

import asyncio
import contextlib
import logging
import sys
import threading
import time

import pytest

import ciel
from ciel.runtime import RunInfo, RunState
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import ALL_TENANTS, Ledger, LedgerError
from ciel_ledger._database import Database
from ledger.servers import execute, outage
from support import run
from support_waiting import until

pytestmark = pytest.mark.slow

TIMEOUT = 2


def ledger_threads():
    return {thread for thread in threading.enumerate() if thread.name == "ciel-ledger"}


@pytest.fixture
def desk(own_url, open_desk):
    open_desk(own_url).ledger.pending()  # The migration may take longer than the timeout.
    return open_desk(own_url, timeout=TIMEOUT)


@pytest.mark.anyio
async def test_every_caller_is_answered_and_nothing_is_done_later(desk, own_url, caplog):
    caplog.set_level(logging.CRITICAL)
    ledger, toolbox, before = desk.ledger, desk.toolbox(), ledger_threads()
    waiting, approved = (desk.call(order).metadata["approval_id"] for order in ("W", "A"))
    ledger.approve(approved, tenant_id="acme", by="manager")

    def refund(order, tenant_id="acme"):
        return toolbox.acall("refund", {"order": order}, tenant_id=tenant_id, user="u1")

    with outage(own_url):
        calls = asyncio.gather(refund("A"), *[refund(str(n), f"t{n % 5}") for n in range(100)])
        errors = await asyncio.gather(
            ledger.save(RunState(RunInfo(run_id="r"), ()), expected_version=None),
            ledger.adeny(waiting, tenant_id="acme", by="manager"),
            asyncio.to_thread(ledger.deny, waiting, tenant_id="acme", by="manager"),
            return_exceptions=True,
        )
        assert {result.error_kind for result in await calls} == {"denied"}
        assert len(ledger_threads() - before) <= 16
    for error in errors:
        assert isinstance(error, LedgerError)
        assert "timeout of 2 s" in str(error)
        assert "may have been stored" not in str(error)

    with Ledger(own_url) as patient:
        everyone = {"tenant_id": ALL_TENANTS}
        until(lambda: len(list(patient.audit(outcome="denied", **everyone))) == 101)
        assert [approval.id for approval in patient.pending(**everyone)] == [waiting]
        assert await patient.load("r", tenant_id=None) is None
    assert not desk.refunds
    assert (await refund("A")).error is None
    assert desk.refunds == [("A", 100)]
    if own_url.startswith("postgresql"):
        connections = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
        until(lambda: len(execute(own_url, connections)) <= 20)


@pytest.mark.anyio
async def test_a_cancelled_caller_leaves_and_its_change_is_never_made(own_url, open_desk):
    desk = open_desk(own_url, timeout=3600)
    id = desk.call().metadata["approval_id"]
    with outage(own_url):
        denials = [desk.ledger.adeny(id, tenant_id="acme", by="manager") for _ in range(20)]
        call = desk.toolbox(approval=False).acall("refund", {"order": "B"}, tenant_id="globex")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.gather(call, *denials), 0.3)
    await asyncio.to_thread(until, lambda: desk.outcomes("globex") == ["cancelled"])
    assert desk.approve().status == "approved"
    assert not desk.refunds


def test_the_first_use_has_a_deadline_and_the_process_can_exit(own_url):
    program = """
import sys, ciel
config = {"ledger": {"url": sys.argv[1], "timeout": "0.5s"}}
toolbox = ciel.Toolbox(tools=[ciel.tool(lambda: 1, name="note")], config=config)
print(toolbox.call("note").error_kind)
"""
    with outage(own_url):
        done = run(sys.executable, "-c", program, own_url, timeout=120)
    assert (done.stdout, "timeout of 0.5 s" in done.stderr) == ("denied\n", True)


@pytest.fixture
def stall_next_commit(on_engines, own_url):
    """Hold the next commit back at the last moment, until the event that is returned is set."""
    stalls = []

    def before_commit(connection):
        # The ledger of an earlier test may still be renewing a lease.
        if stalls and own_url.endswith(connection.engine.url.database):
            if own_url.startswith("postgresql"):
                # This stands for a slow commit, which the server would not end as idle.
                connection.connection.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
            stalls.pop().wait(60)

    on_engines("commit", before_commit)

    def stall():
        stalls.append(go_on := threading.Event())
        return go_on

    return stall


@pytest.mark.parametrize("key", ["k", None])
def test_a_claim_that_lands_late_does_not_lock_the_call(
    desk, own_url, open_desk, stall_next_commit, key
):
    go_on = stall_next_commit()
    assert desk.call(key=key, approval=False).error_kind == "denied"
    go_on.set()
    rival = open_desk(own_url)
    until(lambda: rival.outcomes() == ["denied"])
    assert rival.call(key=key, approval=False).error is None
    assert (desk.refunds, rival.refunds) == ([], [("A1", 100)])


def test_a_record_that_lands_late_is_not_written_twice(desk, stall_next_commit):
    go_on = stall_next_commit()
    assert desk.toolbox().call("nothing", tenant_id="acme").error_kind == "unknown_tool"
    go_on.set()
    until(lambda: "ciel-ledger-backlog" not in [t.name for t in threading.enumerate()])
    assert desk.outcomes() == ["unknown_tool"]


def test_an_error_says_when_the_change_may_have_been_stored(desk, stall_next_commit):
    id = desk.call().metadata["approval_id"]
    go_on = stall_next_commit()
    with pytest.raises(LedgerError, match="may have been stored"):
        desk.ledger.approve(id, tenant_id="acme", by="manager")
    go_on.set()
    until(lambda: desk.ledger.approval(id, tenant_id="acme").status == "approved")


@pytest.mark.anyio
async def test_live_calls_outlast_an_outage_that_is_longer_than_their_lease(
    desk, own_url, open_desk
):
    began, may_end = [], {name: asyncio.Event() for name in ("ends", "goes on", "safe")}

    async def work(name: str):
        began.append(name)
        await may_end[name].wait()
        return f"{name} " * 200

    tools = [ciel.tool(work, name="charge"), ciel.tool(work, name="sync", idempotent=True)]
    holder, rival = desk.toolbox(*tools), open_desk(own_url, timeout=60).toolbox(*tools)

    def call(toolbox, name):
        tool = "sync" if name == "safe" else "charge"
        return asyncio.create_task(toolbox.acall(tool, {"name": name}, idempotency_key=name))

    first = {name: call(holder, name) for name in may_end}
    await asyncio.to_thread(until, lambda: len(began) == 3)
    with outage(own_url):
        ends_at = time.monotonic() + 6.5
        rivals = {name: call(rival, name) for name in may_end}
        may_end["ends"].set()
        assert (await first["ends"]).data == "ends " * 200
        await asyncio.sleep(ends_at - time.monotonic())
    assert (await rivals.pop("ends")).error_kind in (None, "in_progress")
    assert [(await task).error_kind for task in rivals.values()] == ["in_progress"] * 2

    for name, event in may_end.items():
        event.set()
        await first[name]
    await asyncio.to_thread(until, lambda: desk.outcomes(None).count("ok") >= 3)
    for name in may_end:
        assert (await call(rival, name)).data == f"{name} " * 200
    assert sorted(began) == sorted(may_end)


@pytest.fixture
def operations(monkeypatch):
    """The operations that a caller has had to wait for."""
    begun, arun = [], Database.arun

    def counted(*arguments):
        begun.append(arguments)
        return arun(*arguments)

    monkeypatch.setattr(Database, "arun", counted)
    return begun


def payments(desk, on_first, timeout=60):
    paid = []

    @ciel.tool(serial="bank")
    def pay(number: int):
        paid.append(number)
        if len(paid) == 1:
            on_first()

    @ciel.tool(idempotent=True, timeout=timeout)
    async def pay_two(depth: int, ctx: ciel.Context):
        if depth:
            return await ctx.acall("pay_two", {"depth": depth - 1})
        return [(await ctx.acall("pay", {"number": number})).error for number in range(2)]

    return desk.toolbox(pay, pay_two), paid


@pytest.mark.parametrize(
    "reply", [[tool_call("pay", number=n) for n in range(2)] * 6, [tool_call("pay_two", depth=3)]]
)
def test_the_calls_of_a_run_wait_out_an_outage_only_once(desk, own_url, operations, reply):
    with contextlib.ExitStack() as stopped:
        toolbox, paid = payments(
            desk, lambda: (stopped.enter_context(outage(own_url)), operations.clear())
        )
        agent = ciel.Agent(provider=ScriptedProvider(reply, "Done."), toolbox=toolbox)
        with pytest.raises(LedgerError) as raised:
            agent.run("Pay.")
        assert (len(operations), paid) == (1, [0])
    while (response := agent.resume(raised.value.run.run_id)).status == "waiting":
        time.sleep(0.1)
    assert (response.text, paid) == ("Done.", [0, 1] * (6 if len(reply) > 1 else 1))


def test_nested_calls_outside_a_run_wait_out_an_outage_only_once(desk, own_url, operations):
    with contextlib.ExitStack() as stopped:
        toolbox, paid = payments(
            desk, lambda: (stopped.enter_context(outage(own_url)), operations.clear())
        )
        assert toolbox.call("pay_two", {"depth": 3}).error_kind == "failed"
        assert (len(operations), paid) == (1, [0])


def test_a_parent_whose_time_runs_out_in_an_outage_can_be_resumed(own_url, open_desk):
    desk, stopped = open_desk(own_url, timeout=60), contextlib.ExitStack()

    def stop_for_a_while():
        stopped.enter_context(outage(own_url))
        threading.Timer(5, stopped.close).start()

    toolbox, paid = payments(desk, stop_for_a_while, timeout=2)
    model = ScriptedProvider(tool_call("pay_two", depth=0), "Done.")
    agent = ciel.Agent(provider=model, toolbox=toolbox)
    response = agent.run("Pay.")
    while response.status == "waiting":
        response = agent.resume(response.run_id)
    assert (response.tool_results[0].data, paid) == ([None, None], [0, 1])
