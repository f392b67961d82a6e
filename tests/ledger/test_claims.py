"""A call runs at most once, and what is said of it is true."""

import asyncio
import contextlib
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import attrs
import pytest

import ciel
from ciel.runtime import RunConflict, RunInfo, RunState
from ciel.testing import ScriptedProvider
from ciel_ledger import LedgerError
from support_waiting import until


def keyed_call(**options):
    @ciel.tool(**options)
    def charge() -> None:
        """Charge a card."""

    context = ciel.Context(tenant_id="acme", idempotency_key="k")
    return ciel.Call(charge.as_tool.spec, {}, context, tool=charge.as_tool, keyed=True)


def test_a_key_replays_the_stored_result(desk, ledger):
    first, second = (desk.call(key="k", approval=False) for _ in range(2))
    assert (second.data, second.text) == (first.data, first.text)
    assert (first.metadata, second.metadata) == ({}, {"replayed": True})
    assert [record.replayed for record in ledger.audit(tenant_id="acme")] == [False, True]
    assert len(desk.refunds) == 1
    desk.call(key="k", approval=False, tenant_id="globex")
    assert len(desk.refunds) == 2


def test_failures_and_media_replay_too(desk):
    calls = []

    @ciel.tool
    def chart(broken: bool) -> list:
        """Draw a chart."""
        calls.append(broken)
        if broken:
            raise ciel.ToolError("No data.")
        return ["A chart", ciel.Media(b"\0\xff", "image/png")]

    toolbox = desk.toolbox(chart)
    for broken in (True, False):
        first, second = (
            toolbox.call("chart", {"broken": broken}, idempotency_key=str(broken)) for _ in range(2)
        )
        assert (first.text, first.media) == (second.text, second.media)
        assert first.error_kind == second.error_kind
    assert calls == [True, False]
    assert second.media[0].data == b"\0\xff"


@pytest.mark.parametrize("other", [{"order": "A2"}, {"user": "u2"}])
@pytest.mark.parametrize("needs_approval", [True, False])
def test_a_key_serves_only_the_call_that_first_used_it(desk, other, needs_approval):
    def refused():
        result = desk.call(key="k", approval=needs_approval, **other)
        return result.error_kind == "denied" and "another tool, arguments or user" in result.error

    desk.call(key="k")
    assert refused()
    desk.approve()
    assert refused()
    assert desk.call(key="k").error is None
    assert refused()
    assert desk.refunds == [("A1", 100)]


def test_a_finished_call_is_not_put_to_a_person_afterwards(desk, ledger):
    desk.call(key="k", approval=False)
    assert desk.call(key="k").metadata == {"replayed": True}
    assert ledger.pending(tenant_id="acme") == []


def test_threads_with_their_own_loops_share_one_ledger(desk):
    toolbox = desk.toolbox(approval=False)

    async def calls():
        return await asyncio.gather(
            *[toolbox.acall("refund", {"order": o}, idempotency_key=o) for o in "ABCDE"]
        )

    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda _: asyncio.run(calls()), range(4)))
    assert {result.error_kind for batch in batches for result in batch} <= {None, "in_progress"}
    assert sorted(order for order, _ in desk.refunds) == list("ABCDE")
    assert len(desk.outcomes(None)) == 20


@pytest.mark.anyio
class TestLeases:
    async def test_a_live_lease_means_in_progress(self, desk, journal):
        assert await journal.claim(keyed_call(idempotent=True), lease=600) is None
        assert (
            await journal.claim(keyed_call(idempotent=True), lease=1)
        ).error_kind == "in_progress"
        assert desk.outcomes() == ["in_progress"]

    async def test_a_late_result_replaces_outcome_unknown(self, desk, journal):
        slow = keyed_call()
        await journal.claim(slow, lease=0)
        assert (await journal.claim(keyed_call(), lease=600)).error_kind == "outcome_unknown"
        assert desk.outcomes() == ["outcome_unknown"]
        await journal.settle(slow, ciel.ToolResult(error="Declined.", error_kind="failed"))
        assert (await journal.claim(keyed_call(), lease=600)).error == "Declined."
        assert desk.outcomes() == ["failed"]

    @pytest.mark.parametrize("option", ["idempotent", "read_only"])
    async def test_a_safe_call_is_taken_over_and_the_old_holder_is_ignored(self, journal, option):
        old, new, third = (keyed_call(**{option: True}) for _ in range(3))
        await journal.claim(old, lease=0)
        assert await journal.claim(new, lease=600) is None
        await journal.settle(old, ciel.ToolResult(error="old", error_kind="failed"))
        assert (await journal.claim(third, lease=600)).error_kind == "in_progress"
        await journal.settle(new, ciel.ToolResult(error="new", error_kind="failed"))
        assert (await journal.claim(third, lease=600)).error == "new"

    @pytest.mark.parametrize("was_safe", [True, False])
    async def test_a_tool_must_be_safe_to_repeat_both_then_and_now(self, journal, was_safe):
        await journal.claim(keyed_call(idempotent=was_safe), lease=0)
        answer = await journal.claim(keyed_call(idempotent=not was_safe), lease=600)
        assert answer.error_kind == "outcome_unknown"

    async def test_a_late_result_never_answers_a_new_use_of_its_key(self, ledger, journal):
        slow = keyed_call()
        other = attrs.evolve(slow, context=attrs.evolve(slow.context, user="u2"))
        await journal.claim(slow, lease=0)
        await ledger.aerase(tenant_id="acme")
        await journal.claim(other, lease=600)
        await journal.settle(slow, ciel.ToolResult(error="Declined.", error_kind="failed"))
        assert (await journal.claim(other, lease=600)).error_kind == "in_progress"

    async def test_releasing_a_second_attempt_does_not_forget_the_first(self, journal):
        await journal.claim(keyed_call(idempotent=True), lease=0)
        await journal.claim(second := keyed_call(idempotent=True), lease=600)
        await journal.release(second)
        assert (await journal.claim(keyed_call(), lease=600)).error_kind == "outcome_unknown"

    async def test_nothing_starts_after_its_approval_expired(self, ledger, journal, expire):
        call = keyed_call()
        await ledger.aapprove((await journal.review(call)).id, tenant_id="acme", by="manager")
        assert await journal.review(call)
        expire()
        assert (await journal.claim(call, lease=600)).error_kind == "denied"

    async def test_nothing_starts_again_after_its_approval_expired(self, ledger, journal, expire):
        call = keyed_call(idempotent=True)
        await ledger.aapprove((await journal.review(call)).id, tenant_id="acme", by="manager")
        await journal.claim(call, lease=0)
        expire()
        assert await journal.review(call)
        assert (await journal.claim(call, lease=600)).error_kind == "outcome_unknown"

    async def test_an_interrupted_call_that_now_needs_approval_stays_unknown(self, journal):
        await journal.claim(keyed_call(idempotent=True), lease=0)
        call = keyed_call(idempotent=True, approval=True)
        await journal.review(call)
        assert (await journal.claim(call, lease=600)).error_kind == "outcome_unknown"

    async def test_a_crashed_call_without_a_key_is_not_run_again(self, desk, journal):
        def unkeyed(key, *, approved=False):
            call = keyed_call()
            return attrs.evolve(
                call, keyed=approved, context=attrs.evolve(call.context, idempotency_key=key)
            )

        await journal.review(unkeyed("random"))
        desk.approve()
        key = (await journal.review(unkeyed("other"))).idempotency_key
        assert await journal.claim(unkeyed(key, approved=True), lease=0) is None
        assert (await journal.review(unkeyed("third"))).idempotency_key == key
        again = await journal.claim(unkeyed(key, approved=True), lease=600)
        assert again.error_kind == "outcome_unknown"
        assert (await journal.review(unkeyed("fourth"))).verdict == "wait"
        assert desk.approve().repeats in key


@pytest.mark.anyio
async def test_a_call_cancelled_before_it_began_keeps_its_approval(desk, journal, monkeypatch):
    toolbox, claim = desk.toolbox(), journal.claim

    async def claim_and_be_cancelled(call, *, lease):
        task.cancel()
        return await claim(call, lease=lease)

    await toolbox.acall("refund", {"order": "A1"}, tenant_id="acme")
    desk.approve()
    with monkeypatch.context() as patch:
        patch.setattr(journal, "claim", claim_and_be_cancelled)
        task = asyncio.create_task(toolbox.acall("refund", {"order": "A1"}, tenant_id="acme"))
        with pytest.raises(asyncio.CancelledError):
            await task
    assert not desk.refunds
    assert (await toolbox.acall("refund", {"order": "A1"}, tenant_id="acme")).error is None
    assert desk.outcomes() == ["approval_pending", "cancelled", "ok"]


@pytest.mark.anyio
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_call_cancelled_half_way_runs_again_only_if_that_is_safe(desk, idempotent):
    began = asyncio.Event()

    @ciel.tool(idempotent=idempotent)
    async def sync() -> str:
        """Copy the orders."""
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()
        return "copied"

    toolbox = desk.toolbox(sync)
    task = asyncio.create_task(toolbox.acall("sync", idempotency_key="k"))
    await began.wait()
    task.cancel()
    await asyncio.wait([task])
    again = await toolbox.acall("sync", idempotency_key="k")
    assert again.error_kind in ([None] if idempotent else ["cancelled", "outcome_unknown"])


@contextlib.contextmanager
def without_table(sql, table):
    sql(f"ALTER TABLE {table} RENAME TO away")
    try:
        yield
    finally:
        sql(f"ALTER TABLE away RENAME TO {table}")


def test_without_a_record_only_read_only_tools_run(desk, sql):
    @ciel.tool(read_only=True)
    def balance() -> int:
        """Get the balance."""
        return 7

    with without_table(sql, "ciel_audit"):
        assert desk.call(approval=False).error_kind == "denied"
        assert desk.call(approval=False, key="k").error_kind == "denied"
        assert desk.toolbox(balance).call("balance").data == 7
    assert not desk.refunds
    assert desk.call(approval=False, key="k").error is None


@pytest.mark.parametrize("table", ["ciel_approvals", "ciel_audit"])
def test_an_outage_during_a_resume_loses_no_approval(desk, sql, table):
    run = desk.start()
    desk.approve()
    with without_table(sql, table), pytest.raises(LedgerError):
        desk.resume(run)
    assert not desk.refunds
    assert desk.resume(run).tool_results[0].data == {"refunded": 100}


class Halve:
    @ciel.hookimpl
    def ciel_middleware(self):
        return lambda call, proceed: proceed(call.with_arguments({**call.arguments, "cents": 50}))


@pytest.fixture
def refunded_but_unsaved(desk, ledger, monkeypatch):
    """A run that stopped between its refund and the saving of that step."""

    async def fail(state, *, expected_version):
        raise LedgerError("The database is restarting.")

    run = desk.start()
    desk.approve()
    with monkeypatch.context() as patch:
        patch.setattr(ledger, "save", fail)
        with pytest.raises(LedgerError):
            desk.resume(run)
    return run


def test_a_call_that_ran_is_told_though_its_arguments_would_now_differ(desk, refunded_but_unsaved):
    (result,) = desk.resume(refunded_but_unsaved, plugins=[Halve()]).tool_results
    assert (result.data, result.metadata["replayed"]) == ({"refunded": 100}, True)
    assert desk.refunds == [("A1", 100)]


@pytest.mark.parametrize(
    "policy",
    [{"approver": lambda call: False}, {"config": {"tenants": {"acme": {"deny": ["refund"]}}}}],
)
def test_a_new_policy_cannot_say_that_it_did_not_run(desk, refunded_but_unsaved, policy):
    (result,) = desk.resume(refunded_but_unsaved, **policy).tool_results
    assert result.error_kind == "outcome_unknown"
    assert desk.refunds == [("A1", 100)]


def test_an_approvers_key_joins_calls_that_have_none(desk):
    for _ in range(2):
        desk.call(approver=lambda call: ciel.Decision.approve(idempotency_key="k"))
    assert len(desk.refunds) == 1


def test_an_approved_call_does_not_run_with_changed_arguments(desk):
    run = desk.start()
    desk.approve()
    (result,) = desk.resume(run, plugins=[Halve()]).tool_results
    assert "arguments have changed" in result.error
    assert not desk.refunds


def test_an_approval_that_is_used_and_pruned_serves_no_straggler(desk, ledger, journal):
    claim = journal.claim

    async def claim_after_a_rival(call, *, lease):
        journal.claim = claim
        await toolbox.acall("refund", {"order": "A1"}, tenant_id="acme", user="u1")
        await ledger.aprune(older_than=timedelta(0))
        return await claim(call, lease=lease)

    toolbox = desk.toolbox()
    desk.call()
    desk.approve()
    journal.claim = claim_after_a_rival
    assert desk.call().error_kind == "denied"
    assert len(desk.refunds) == 1


def test_a_result_outlasts_a_short_outage(desk, sql):
    recovery = threading.Timer(0.05, sql, ["ALTER TABLE away RENAME TO ciel_calls"])

    @ciel.tool
    def charge() -> str:
        """Charge a card."""
        sql("ALTER TABLE ciel_calls RENAME TO away")
        recovery.start()
        return "charged"

    toolbox = desk.toolbox(charge)
    toolbox.call("charge", idempotency_key="k")
    recovery.join()
    assert toolbox.call("charge", idempotency_key="k").data == "charged"


@pytest.mark.anyio
async def test_a_run_is_saved_only_over_the_expected_version(ledger):
    state = RunState(RunInfo(run_id="r", tenant_id="acme", metadata={"big": "x" * 3_000_000}), ())
    with pytest.raises(RunConflict):
        await ledger.save(state, expected_version=0)
    await ledger.save(state, expected_version=None)
    with pytest.raises(RunConflict):
        await ledger.save(state, expected_version=None)
    rivals = [attrs.evolve(state, version=1, turn=turn) for turn in range(4)]
    saves = [ledger.save(rival, expected_version=0) for rival in rivals]
    errors = await asyncio.gather(*saves, return_exceptions=True)
    assert sum(isinstance(error, RunConflict) for error in errors) == 3
    assert await ledger.load("r", tenant_id="acme") == rivals[errors.index(None)]
    assert await ledger.load("r", tenant_id=None) is None


@pytest.mark.anyio
async def test_a_late_result_never_answers_an_equal_call_after_an_erase(ledger, journal):
    await journal.claim(slow := keyed_call(), lease=0)
    await ledger.aerase(tenant_id="acme")
    await journal.claim(keyed_call(), lease=600)
    await journal.settle(slow, ciel.ToolResult(error="Declined.", error_kind="failed"))
    assert (await journal.claim(keyed_call(), lease=600)).error_kind == "in_progress"


@pytest.fixture
def backlog_runs(on_engines):
    """Until this event is set, statements fail in all contexts but the test's own."""
    allowed, own = threading.Event(), contextvars.ContextVar("is_the_tests", default=False)
    own.set(True)

    def refuse(*_):
        if not (allowed.is_set() or own.get()):
            raise OSError("The database is away.")

    on_engines("before_cursor_execute", refuse)
    yield allowed
    allowed.set()


def settle_in_vain(journal, call):
    """Settle a call from a context whose writes `backlog_runs` refuses."""
    settle = journal.settle(call, ciel.ToolResult(error="Declined.", error_kind="failed"))
    with pytest.raises(LedgerError):
        contextvars.Context().run(asyncio.run, settle)


@pytest.mark.slow
def test_a_repeat_gets_the_result_that_still_waits_in_the_backlog(journal, backlog_runs):
    asyncio.run(journal.claim(first := keyed_call(), lease=600))
    settle_in_vain(journal, first)
    assert asyncio.run(journal.claim(keyed_call(), lease=600)).error == "Declined."


def test_an_erase_drops_the_records_that_wait_in_the_backlog(desk, backlog_runs):
    toolbox, earlier = desk.toolbox(), set(threading.enumerate())
    contextvars.Context().run(toolbox.call, "nothing", tenant_id="acme")
    (writer,) = [t for t in set(threading.enumerate()) - earlier if t.name == "ciel-ledger-backlog"]
    desk.ledger.erase(tenant_id="acme")
    backlog_runs.set()
    writer.join()
    assert desk.outcomes() == []


@pytest.mark.slow
def test_the_backlog_is_bounded_for_each_tenant(desk, backlog_runs, caplog):
    toolbox = desk.toolbox()

    def lost_after(tenant_id, calls):
        for _ in range(calls):
            contextvars.Context().run(toolbox.call, "nothing", tenant_id=tenant_id)
        return caplog.text.count("backlog is full")

    assert [lost_after("acme", 1000), lost_after("acme", 1), lost_after("globex", 1)] == [0, 1, 1]
    for tenant_id in ("acme", "globex"):
        desk.ledger.erase(tenant_id=tenant_id)


@pytest.mark.anyio
async def test_a_holder_that_renews_late_is_not_taken_for_dead(journal, sql, monkeypatch):
    pauses, sleep = [], asyncio.sleep

    def renew_in_the_third_pause(seconds):
        pauses.append(seconds)
        if len(pauses) == 3:
            sql("UPDATE ciel_audit SET alive_until = lease_until")
        return sleep(0)

    await journal.claim(keyed_call(idempotent=True), lease=0)
    later = "lease_until = '2999-01-01 00:00:00.0'"
    sql(f"UPDATE ciel_calls SET {later}", f"UPDATE ciel_audit SET {later}, alive_until = at")
    monkeypatch.setattr(asyncio, "sleep", renew_in_the_third_pause)
    answer = await journal.claim(keyed_call(idempotent=True), lease=600)
    assert answer.error_kind == "in_progress"


def test_a_record_is_not_lost_when_another_takes_its_id(desk, backlog_runs, on_engines):
    failures = [OSError("The disk is full.")]

    def fail_once(connection):
        if failures:
            connection.connection.rollback()
            raise failures.pop()

    on_engines("commit", fail_once)
    for _ in range(2):
        desk.toolbox().call("nothing", tenant_id="acme")
    backlog_runs.set()
    until(lambda: len(desk.outcomes()) == 2)


def test_settling_waits_for_a_short_outage_to_end(desk, journal, backlog_runs, monkeypatch):
    sleep = asyncio.sleep

    def end_the_outage(seconds):
        backlog_runs.set()
        until(lambda: desk.outcomes() == ["ok"])
        return sleep(seconds)

    asyncio.run(journal.claim(call := keyed_call(), lease=600))
    monkeypatch.setattr(asyncio, "sleep", end_the_outage)
    contextvars.Context().run(asyncio.run, journal.settle(call, ciel.ToolResult()))
    assert desk.outcomes() == ["ok"]


def test_a_run_with_an_id_of_its_own_starts_once(ledger):
    agent = ciel.Agent(provider=ScriptedProvider("Once."), plugins=[ledger])
    assert agent.run("Go.", tenant_id="acme", run_id="order-7").run_id == "order-7"
    with pytest.raises(ciel.runtime.RunConflict):
        agent.run("Go.", tenant_id="acme", run_id="order-7")
    assert agent.resume("order-7", tenant_id="acme").text == "Once."
    with pytest.raises(TypeError, match="run_id= is text"):
        agent.run("Go.", run_id=7)
