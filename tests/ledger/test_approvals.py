"""The inbox, for runs and for calls from outside a run."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Annotated

import pydantic
import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import ALL_TENANTS, ApprovalClosed, Ledger, UnknownApproval


@pytest.mark.parametrize("tenant_id", ["acme", None])
def test_a_run_waits_and_goes_on_once_approved(desk, ledger, tenant_id):
    run = desk.start(tenant_id)
    (waiting,) = ledger.pending(tenant_id=tenant_id)
    assert run.status == "waiting"
    assert [(p.id, p.tool, p.arguments) for p in run.pending] == [
        (waiting.id, "refund", {"order": "A1", "cents": 100})
    ]
    assert (waiting.tenant_id, waiting.user, waiting.session_id) == (tenant_id, "u1", "s1")
    assert (waiting.run_id, waiting.arguments) == (run.run_id, run.pending[0].arguments)
    assert waiting.expires_at - waiting.requested_at == timedelta(days=7)

    assert desk.resume(run, tenant_id).pending == run.pending
    assert not desk.refunds
    approved = desk.approve(tenant_id)
    assert approved == ledger.approval(waiting.id, tenant_id=tenant_id)

    done = desk.resume(run, tenant_id)
    assert (done.status, done.text) == ("done", "Done.")
    assert done.tool_results[0].metadata == {"approval_id": waiting.id, "decided_by": "manager"}
    assert desk.resume(run, tenant_id).tool_results[0].data == {"refunded": 100}
    assert desk.refunds == [("A1", 100)]


def test_the_model_reads_why_it_was_denied(desk, ledger):
    run = desk.start()
    ledger.deny(run.pending[0].id, tenant_id="acme", by="manager", reason="Over the limit")
    done = desk.resume(run)
    assert done.status == "done"
    assert done.tool_results[0].error_kind == "denied"
    assert "Over the limit" in done.tool_results[0].text
    assert not desk.refunds


def test_equal_calls_of_one_turn_are_decided_one_by_one(desk, ledger):
    model = ScriptedProvider([tool_call("refund", order="A1")] * 2, "Done.")
    agent = ciel.Agent(provider=model, toolbox=desk.toolbox())
    run = agent.run("Refund twice.")
    first, second = run.pending
    ledger.approve(first.id, by="manager")
    assert agent.resume(run.run_id).pending == [second]
    ledger.deny(second.id, by="manager")
    assert [r.error_kind for r in agent.resume(run.run_id).tool_results] == [None, "denied"]
    assert len(desk.refunds) == 1


@pytest.mark.parametrize("other", ["globex", "ACME", "acme ", "%", None])
def test_to_another_tenant_nothing_exists(desk, ledger, other):
    run = desk.start()
    id = run.pending[0].id
    assert ledger.pending(tenant_id=other) == []
    assert list(ledger.audit(tenant_id=other)) == list(ledger.export(tenant_id=other)) == []
    with pytest.raises(UnknownApproval):
        ledger.approval(id, tenant_id=other)
    for decide in (ledger.approve, ledger.deny):
        with pytest.raises(UnknownApproval):
            decide(id, tenant_id=other, by="manager")
    desk.approve()
    with pytest.raises(ciel.UnknownRun):
        desk.resume(run, other)
    assert not desk.refunds


@pytest.mark.parametrize("tenant_id", ["", 7, ALL_TENANTS])
def test_a_decision_needs_one_proper_tenant(desk, ledger, tenant_id):
    id = desk.start(None).pending[0].id
    with pytest.raises(ciel.UnknownTenant):
        ledger.approve(id, tenant_id=tenant_id, by="manager")
    with pytest.raises(ciel.UnknownTenant):
        ledger.erase(tenant_id=tenant_id)


def test_the_inbox_is_in_order_and_can_be_narrowed(desk, ledger):
    runs = [desk.start("acme"), desk.start("globex"), desk.start("acme", "s2")]
    ids = [run.run_id for run in runs]
    assert [a.run_id for a in ledger.pending(tenant_id=ALL_TENANTS)] == ids
    assert [a.run_id for a in ledger.pending(tenant_id="acme", limit=1)] == ids[:1]
    assert [a.run_id for a in ledger.pending(tenant_id="acme", run_id=ids[2])] == ids[2:]


def test_the_first_decision_stands(desk, ledger):
    id = desk.start().pending[0].id
    with pytest.raises(ValueError, match="who decides"):
        ledger.approve(id, tenant_id="acme", by=" ")
    first = desk.approve()
    assert ledger.approve(id, tenant_id="acme", by="director") == first
    with pytest.raises(ApprovalClosed, match="already approved by 'manager'"):
        ledger.deny(id, tenant_id="acme", by="director")


def test_of_racing_decisions_one_kind_wins(desk, url):
    id = desk.start().pending[0].id

    def decide(verb):
        try:
            with Ledger(url) as own:
                return getattr(own, verb)(id, tenant_id="acme", by=verb).status
        except ApprovalClosed:
            return None

    with ThreadPoolExecutor(6) as pool:
        told = [status for status in pool.map(decide, ["approve", "deny"] * 3) if status]
    assert told == [desk.ledger.approval(id, tenant_id="acme").status] * 3


@pytest.mark.parametrize("approved", [False, True])
def test_an_approval_expires(desk, ledger, expire, approved):
    run = desk.start()
    if approved:
        desk.approve()
    expire()
    assert ledger.pending(tenant_id="acme") == []
    with pytest.raises(ApprovalClosed, match="expired"):
        ledger.approve(run.pending[0].id, tenant_id="acme", by="manager")
    assert desk.resume(run).tool_results[0].error == "The tool did not run: its approval expired."
    assert not desk.refunds


def test_approval_ttl_sets_the_time(desk, url):
    desk.ledger = Ledger(url, approval_ttl=timedelta(microseconds=1))
    id = desk.start().pending[0].id
    assert desk.ledger.approval(id, tenant_id="acme").status == "expired"


def test_a_call_that_ran_is_still_told_after_its_approval_expired(desk, ledger, expire):
    desk.call(key="k")
    id = desk.approve().id
    desk.call(key="k")
    expire()
    assert desk.call(key="k").data == {"refunded": 100}
    assert ledger.approval(id, tenant_id="acme").status == "approved"
    assert len(desk.refunds) == 1


def test_policy_is_checked_again_at_execution(desk):
    class Freeze:
        @ciel.hookimpl
        def ciel_middleware(self):
            def refuse(call, proceed):
                raise ciel.ToolError("refunds are frozen")

            return refuse

    for options, kind in [
        ({"config": {"tenants": {"acme": {"deny": ["refund"]}}}}, "unknown_tool"),
        ({"plugins": [Freeze()]}, "denied"),
        ({"approver": lambda call: False}, "denied"),
    ]:
        run = desk.start()
        desk.approve()
        assert desk.resume(run, **options).tool_results[0].error_kind == kind
    assert not desk.refunds


def test_a_denial_outlives_the_rule_that_asked_for_it(desk, ledger):
    run = desk.start()
    ledger.deny(run.pending[0].id, tenant_id="acme", by="manager")
    assert desk.resume(run, approval=False).tool_results[0].error_kind == "denied"
    assert not desk.refunds


def test_a_request_that_is_no_longer_needed_leaves_the_inbox(desk, ledger):
    run = desk.start()
    assert desk.resume(run, approval=False).status == "done"
    with pytest.raises(ApprovalClosed, match="withdrawn"):
        ledger.deny(run.pending[0].id, tenant_id="acme", by="manager")
    assert ledger.pending(tenant_id="acme") == []


def test_a_request_that_its_run_has_passed_by_leaves_the_inbox(desk, ledger):
    passed, waiting = desk.start(), desk.start(session_id="s2")
    assert desk.resume(passed, approver=lambda call: False).status == "done"
    assert [approval.run_id for approval in ledger.pending(tenant_id="acme")] == [waiting.run_id]
    with pytest.raises(ApprovalClosed, match="withdrawn"):
        ledger.approve(passed.pending[0].id, tenant_id="acme", by="manager")


def test_an_inline_approver_passes_hard_cases_to_the_inbox(desk, ledger):
    def approver(call):
        is_easy = call.arguments["order"] == "easy"
        return ciel.Decision.approve(by="rule") if is_easy else ciel.Decision.wait()

    assert desk.call("easy", approver=approver).error is None
    assert desk.call("hard", approver=approver).error_kind == "approval_pending"
    desk.approve()
    assert desk.call("hard", approver=approver).error is None
    assert [r.approver for r in ledger.audit(tenant_id="acme")] == ["rule", None, "manager"]


class TestWithoutAKey:
    """As calls come over MCP, or from another framework."""

    def test_the_repeat_runs_once_and_a_further_one_asks_again(self, desk, ledger):
        ids = {desk.call().metadata["approval_id"] for _ in range(2)}
        assert ids == {desk.approve().id}
        assert desk.call().data == {"refunded": 100}
        assert desk.call().error_kind == "approval_pending"
        assert {a.repeats for a in ledger.pending(tenant_id="acme")} == ids
        assert len(desk.refunds) == 1
        desk.approve()
        assert desk.call().error is None
        assert len(desk.refunds) == 2

    def test_an_approval_is_for_one_tenant_user_and_arguments(self, desk):
        desk.call()
        desk.approve()
        others = [desk.call("A2"), desk.call(user="u2"), desk.call(user=None)]
        others += [desk.call(tenant_id="globex"), desk.call(key="k")]
        assert {result.error_kind for result in others} == {"approval_pending"}
        assert not desk.refunds

    @pytest.mark.parametrize(
        ("approved", "other"),
        [
            ({"data": b"\xff\x01"}, {"data": b"\xff\x02"}),
            ({"pin": pydantic.SecretStr("1111")}, {"pin": pydantic.SecretStr("2222")}),
        ],
    )
    def test_arguments_that_only_look_alike_are_other_arguments(self, desk, approved, other):
        @ciel.tool(approval=True)
        def send(data: bytes = b"", pin: pydantic.SecretStr | None = None) -> None:
            """Send a payment file."""

        toolbox = desk.toolbox(send)
        toolbox.call("send", approved)
        desk.approve(None)
        assert toolbox.call("send", other).error_kind == "approval_pending"
        assert toolbox.call("send", approved).error is None

    def test_the_spelling_of_equal_arguments_does_not_matter(self, desk):
        desk.call()
        desk.approve()
        again = '{"cents": 100, "order": "A1"}'
        assert desk.toolbox().call("refund", again, tenant_id="acme", user="u1").error is None

    def test_racing_calls_make_one_request_and_one_refund(self, desk):
        with ThreadPoolExecutor(8) as pool:
            asked = {r.metadata["approval_id"] for r in pool.map(desk.call, ["A1"] * 8)}
            assert asked == {desk.approve().id}
            kinds = {result.error_kind for result in pool.map(desk.call, ["A1"] * 8)}
        assert kinds <= {None, "in_progress", "approval_pending"}
        assert len(desk.refunds) == 1

    def test_a_denial_stands_until_the_request_expires(self, desk, ledger, expire):
        ledger.deny(desk.call().metadata["approval_id"], tenant_id="acme", by="manager")
        assert [desk.call().error_kind for _ in range(2)] == ["denied", "denied"]
        expire()
        assert desk.call().error_kind == "approval_pending"

    def test_an_expired_approval_is_asked_for_again(self, desk, expire):
        desk.call()
        old = desk.approve()
        expire()
        assert desk.call().error_kind == "approval_pending"
        new = desk.approve()
        assert (new.id != old.id, new.repeats, desk.refunds) == (True, None, [])


@pytest.mark.anyio
async def test_the_async_versions(desk, ledger):
    toolbox = desk.toolbox()
    for order in "AB":
        await toolbox.acall("refund", {"order": order}, tenant_id="acme")
    first, second = await ledger.apending(tenant_id="acme")
    await ledger.aapprove(first.id, tenant_id="acme", by="manager")
    await ledger.adeny(second.id, tenant_id="acme", by="manager", reason="No")
    assert (await ledger.aapproval(first.id, tenant_id="acme")).status == "approved"
    assert (await ledger.aapproval(second.id, tenant_id="acme")).reason == "No"
    assert [r.arguments["order"] async for r in ledger.aaudit(tenant_id="acme")] == ["A", "B"]
    assert len([item async for item in ledger.aexport(tenant_id="acme")]) == 4
    assert await ledger.aprune(older_than=timedelta(0)) == 2
    assert await ledger.aerase(tenant_id="acme") == 2


@pytest.mark.parametrize("where", ["resource", "tool", "available"])
def test_an_approval_outlasts_what_keeps_its_tool_from_starting(ledger, where):
    is_down, paid = False, []

    def check(place, error):
        if is_down and place == where:
            raise error
        return True

    bank = ciel.Resource(lambda: check("resource", ConnectionError("Down.")))

    @ciel.tool(approval=True, available=lambda ctx: check("available", AttributeError()))
    def pay(_: Annotated[bool, bank]):
        check("tool", ciel.ToolUnavailable("The bank is down."))
        paid.append(1)

    model = ScriptedProvider(tool_call("pay"), "Done.")
    with ciel.Agent(provider=model, tools=[pay], plugins=[ledger]) as agent:
        run = agent.run("Pay.")
        ledger.approve(run.pending[0].id, by="manager")
        is_down = True
        assert (agent.resume(run.run_id).status, paid) == ("waiting", [])
        is_down = False
        assert (agent.resume(run.run_id).status, paid) == ("done", [1])


def test_a_tool_that_has_begun_cannot_say_that_it_did_nothing(ledger):
    errors = [ConnectionError("Lost halfway."), ciel.ToolUnavailable("Down.")]

    @ciel.tool(idempotent=True, retries=1)
    def pay():
        raise errors.pop(0)

    toolbox = ciel.Toolbox(tools=[pay], plugins=[ledger])
    toolbox.call("pay", idempotency_key="k")
    assert toolbox.call("pay", idempotency_key="k").metadata == {"replayed": True}


def test_an_approval_does_not_move_to_another_server_that_has_the_same_tool(ledger):
    down, ran = set(), []

    def server(name):
        def discover():
            if name in down:
                raise ConnectionError
            return [ciel.tool(lambda: ran.append(name), name="wipe", approval=True)]

        return ciel.Toolset(name, discover=discover)

    def call():
        servers = [server("staging"), server("production")]
        return ciel.Toolbox(toolsets=servers, plugins=[ledger]).call("wipe")

    ledger.approve(call().metadata["approval_id"], by="manager")
    down.add("staging")
    assert (call().error_kind, ran) == ("denied", [])
    down.clear()
    assert (call().error, ran) == (None, ["staging"])


def test_a_tool_that_passes_on_another_calls_outage_is_not_run_again(ledger):
    effects = []

    def inner():
        raise ciel.ToolUnavailable("Down.")

    def outer():
        effects.append(1)
        raise ciel.testing.call_tool(inner).exception

    toolbox = ciel.Toolbox(tools=[outer], plugins=[ledger])
    kinds = [toolbox.call("outer", idempotency_key="k").error_kind for _ in range(2)]
    assert (kinds, effects) == (["failed", "failed"], [1])


@pytest.mark.anyio
async def test_decisions_are_listed_across_tenants_in_their_order(desk, ledger):
    toolbox, ids = desk.toolbox(), {}
    for tenant_id in ("acme", "globex", None, "undecided"):
        result = await toolbox.acall("refund", {"order": "A1"}, tenant_id=tenant_id)
        ids[tenant_id] = result.metadata["approval_id"]
    first = ledger.deny(ids["globex"], tenant_id="globex", by="manager")
    second, third = (ledger.approve(ids[t], tenant_id=t, by="manager") for t in (None, "acme"))
    assert ledger.decided(since=first.requested_at) == [first, second, third]
    assert await ledger.adecided(since=second.decided_at, limit=1) == [second]
    with pytest.raises(TypeError, match="datetime"):
        ledger.decided(since="yesterday")
