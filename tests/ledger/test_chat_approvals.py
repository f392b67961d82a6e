"""Approvals in a chat: repeated calls, edited arguments, streams, and runs that come due."""

import asyncio
import json
from datetime import timedelta

import pytest

import ciel
from ciel import events
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import ApprovalClosed

ANA = {"tenant_id": "acme", "user": "ana", "session_id": "s1"}
REFUND = tool_call("refund", order="A1", cents=4900)


def agent_of(desk, *replies, remember=False, **options):
    model = ScriptedProvider(*replies)
    return ciel.Agent(provider=model, toolbox=desk.toolbox(**options), remember=remember)


def ask(desk, call=REFUND, **who):
    return agent_of(desk, call).run("Refund me.", **ANA | who)


def edit(ledger, run, **arguments):
    return ledger.approve(run.pending[0].id, tenant_id="acme", by="mia", arguments=arguments)


class Cap:
    def __init__(self):
        self.seen = []

    @ciel.hookimpl
    def ciel_middleware(self):
        async def cap(call, proceed):
            self.seen.append(call.arguments["cents"])
            if call.arguments["cents"] > 5000:
                raise ciel.ToolError("Over the cap")
            return await proceed(call)

        return cap


# Repeated calls


@pytest.mark.parametrize("remember", [False, True])
@pytest.mark.parametrize("first_resumed", [0, 1])
def test_a_repeated_refund_pays_once(desk, ledger, remember, first_resumed):
    respelled = tool_call("refund", cents="4900", order="A1")
    agent = agent_of(desk, REFUND, respelled, "Done.", "Done.", REFUND, remember=remember)
    runs = [agent.run("Refund me.", **ANA), agent.run("Hello? Refund me!", **ANA)]
    assert runs[0].pending[0].id == runs[1].pending[0].id
    approval = desk.approve()
    assert {run.run_id for run in ledger.take_due_runs()} == {run.run_id for run in runs}
    for run in (runs[first_resumed], runs[1 - first_resumed]):
        (result,) = agent.resume(run.run_id, tenant_id="acme").tool_results
        assert result.data == {"refunded": 4900}
        assert run is runs[0] or "ran only once" in result.text
    assert desk.refunds == [("A1", 4900)]
    again = agent.run("And again.", **ANA).pending[0]
    assert ledger.approval(again.id, tenant_id="acme").repeats == approval.id


def test_only_an_identical_call_of_the_same_session_joins(desk):
    others = [{"user": "bo"}, {"session_id": "s2"}, {"tenant_id": "globex"}]
    others += [{"session_id": None}] * 2 + [{"call": tool_call("refund", order="A1", cents=1)}]
    assert len({ask(desk, **who).pending[0].id for who in [{}, *others]}) == 7
    keyed = [
        desk.toolbox().call("refund", REFUND.arguments, idempotency_key=k, **ANA) for k in "ab"
    ]
    assert len({result.metadata["approval_id"] for result in keyed}) == 2


@pytest.mark.anyio
async def test_identical_calls_at_once_make_one_approval(desk, ledger):
    runs = await asyncio.gather(
        *[agent_of(desk, REFUND).arun("Refund me.", **ANA) for _ in range(8)]
    )
    (approval,) = ledger.pending(tenant_id="acme")
    assert {run.pending[0].id for run in runs} == {approval.id}
    assert all(ledger.pending(tenant_id="acme", run_id=run.run_id) == [approval] for run in runs)
    assert len(ledger.runs(tenant_id="acme", waiting_for=approval.id)) == 8


def test_twin_calls_of_one_reply_end_in_one_resume(desk):
    run = ask(desk, [REFUND, REFUND])
    desk.approve()
    response = desk.resume(run)
    assert [result.data for result in response.tool_results] == [{"refunded": 4900}] * 2
    assert (response.status, len(desk.refunds)) == ("done", 1)


def test_a_call_joins_an_approved_one_that_has_not_run(desk):
    first = ask(desk)
    desk.approve()
    assert agent_of(desk, REFUND, "Done.").run("Well?", **ANA).status == "done"
    assert (desk.resume(first).status, len(desk.refunds)) == ("done", 1)


def test_a_denial_and_an_expiry_reach_the_call_that_joined(desk, ledger, expire):
    first, second = ask(desk), ask(desk)
    ledger.deny(first.pending[0].id, tenant_id="acme", by="mia", reason="too late")
    assert "too late" in desk.resume(second).tool_results[0].error
    third, fourth = ask(desk), ask(desk)
    assert third.pending[0].id != first.pending[0].id
    expire()
    assert "expired" in desk.resume(fourth).tool_results[0].error


def test_a_joined_call_does_not_run_by_itself_when_policy_changes(desk):
    first, second, third = ask(desk), ask(desk), ask(desk)
    desk.approve()
    desk.resume(first)
    assert desk.resume(second, approval=False).tool_results[0].error_kind == "denied"
    hidden = desk.resume(third, config={"deny": ["refund"]})
    assert (hidden.tool_results[0].error_kind, len(desk.refunds)) == ("outcome_unknown", 1)


def test_pruning_keeps_an_approval_that_a_waiting_run_has_joined(desk, ledger):
    first, second = ask(desk), ask(desk)
    desk.approve()
    desk.resume(first)
    ledger.prune(older_than=timedelta(0))
    assert desk.resume(second).tool_results[0].data == {"refunded": 4900}
    assert len(desk.refunds) == 1


# Edited arguments


def test_an_edit_runs_and_the_audit_keeps_both_versions(desk, ledger):
    run, cap = ask(desk), Cap()
    approval = edit(ledger, run, cents="2000")
    assert (approval.arguments["cents"], approval.edited_arguments["order"]) == (4900, "A1")
    (result,) = desk.resume(run, plugins=[cap]).tool_results
    assert (desk.refunds, cap.seen) == ([("A1", 2000)], [4900, 2000])
    assert result.text.startswith('The approver changed these arguments: {"cents": "2000"}.')
    (paid,) = ledger.audit(tenant_id="acme", outcome="ok")
    assert (paid.arguments["cents"], paid.requested_arguments["cents"]) == (2000, 4900)
    assert paid.approver == "mia"
    as_paid = ask(desk, tool_call("refund", order="A1", cents=2000)).pending[0]
    assert ledger.approval(as_paid.id, tenant_id="acme").repeats == approval.id


@pytest.mark.parametrize(
    ("edits", "options", "kind"),
    [
        ({"cents": "lots"}, {}, "invalid_arguments"),
        ({"amount": 1}, {}, "invalid_arguments"),
        ({"cents": 9000}, {"plugins": [Cap()]}, "denied"),
        (
            {"cents": 9000},
            {"approver": lambda c: c.arguments["cents"] < 5000 and ciel.Decision.wait()},
            "denied",
        ),
        ({"cents": 1}, {"approval": False}, "denied"),
    ],
)
def test_an_edit_is_validated_and_meets_policy_again(desk, ledger, edits, options, kind):
    run = ask(desk)
    edit(ledger, run, **edits)
    assert (desk.resume(run, **options).tool_results[0].error_kind, desk.refunds) == (kind, [])
    assert ask(desk).pending[0].id != run.pending[0].id


def test_the_first_edit_stands(desk, ledger):
    run = ask(desk)
    assert edit(ledger, run, cents=1) == edit(ledger, run, order="A1", cents=1)
    for other in ({"cents": 2}, {}):
        with pytest.raises(ApprovalClosed, match="other arguments"):
            edit(ledger, run, **other)


def test_an_edit_keeps_the_real_value_of_what_is_masked(desk, ledger):
    def learn(ctx: ciel.Context):
        ctx.add_secret("s3cret-token")

    toolbox, arguments = desk.toolbox(learn), {"order": "A s3cret-token", "cents": 9}
    toolbox.call("learn", **ANA)
    id = toolbox.call("refund", arguments, **ANA).metadata["approval_id"]
    with pytest.raises(ValueError, match="would reach the tool"):
        ledger.approve(id, tenant_id="acme", by="mia", arguments={"order": "B [secret]"})
    ledger.approve(id, tenant_id="acme", by="mia", arguments={"order": "A [secret]", "cents": 5})
    toolbox.call("refund", arguments, **ANA)
    assert desk.refunds == [("A s3cret-token", 5)]


def test_after_a_refused_edit_a_call_without_a_key_can_ask_again(desk, ledger):
    id = desk.call().metadata["approval_id"]
    ledger.approve(id, tenant_id="acme", by="mia", arguments={"cents": "lots"})
    assert [desk.call().error_kind for _ in range(2)] == ["invalid_arguments", "approval_pending"]


def test_a_nested_call_can_be_edited(desk, ledger):
    @ciel.tool(idempotent=True)
    async def close(ctx: ciel.Context):
        return (await ctx.acall("refund", REFUND.arguments)).data

    agent = ciel.Agent(
        provider=ScriptedProvider(tool_call(close), "Ok."), toolbox=desk.toolbox(close)
    )
    run = agent.run("Close it.", **ANA)
    assert run.pending[0].tool_call_id == run.tool_results[0].id
    edit(ledger, run, cents=7)
    assert agent.resume(run.run_id, tenant_id="acme").tool_results[0].data == {"refunded": 7}


# Streams and due runs


@pytest.mark.anyio
async def test_a_run_and_its_resume_stream_in_detail(desk):
    agent = agent_of(desk, ["<think>Hm, a refund.</think>", REFUND], "Done.")
    first = [event async for event in agent.astream("Refund me.", detailed=True, **ANA)]
    assert "".join(e.text for e in first if isinstance(e, events.ReasoningDelta)) == "Hm, a refund."
    desk.approve()
    stream = agent.astream_resume(first[0].run_id, tenant_id="acme", detailed=True)
    second = [event async for event in stream]

    def types(stream):
        return " ".join(dict.fromkeys(json.loads(json.dumps(e.to_dict()))["type"] for e in stream))

    assert types(first) == (
        "run_started reasoning_delta model_replied call_started call_finished call_pending "
        "run_finished"
    )
    assert (
        types(second)
        == "run_started call_started call_finished text_delta model_replied run_finished"
    )


def test_a_decided_run_is_due_until_it_comes_to_rest(desk, ledger):
    def due(**options):
        return [run.run_id for run in ledger.take_due_runs(**options)]

    run, no_lease = ask(desk), {"lease": timedelta(0)}
    assert due() == []
    desk.approve()
    assert due(tenant_id="globex") == due(waiting_for="other") == []
    assert due(**no_lease) == [run.run_id]
    with pytest.raises(OSError, match="down"):
        agent_of(desk, OSError("down")).resume(run.run_id, tenant_id="acme")
    assert due(**no_lease) == due() == [run.run_id]
    assert due() == []
    other = ask(desk, session_id="s2")
    desk.approve()
    desk.resume(other)
    assert due() == []


def test_a_decision_before_the_run_is_saved_is_not_missed(desk, ledger):
    class Quick:
        @ciel.hookimpl
        def ciel_observer(self):
            return lambda call, result: desk.approve()

    run = agent_of(desk, REFUND, plugins=[Quick()]).run("Refund me.", **ANA)
    assert [due.run_id for due in ledger.take_due_runs()] == [run.run_id]


def test_a_withdrawn_call_cannot_start(desk, ledger):
    desk.call(key="waits"), desk.call("A2", key="approved")
    ledger.approve(ledger.pending(tenant_id="acme")[1].id, tenant_id="acme", by="mia")
    for key in ("waits", "approved", "unknown"):
        ledger.withdraw(key, tenant_id="acme")
    assert ledger.pending(tenant_id="acme") == []
    assert (desk.call("A2", key="approved").error_kind, desk.refunds) == ("denied", [])


def test_nested_calls_join_only_under_identical_parents_and_one_for_one(desk):
    @ciel.tool(idempotent=True)
    async def send_back(item: str, ctx: ciel.Context):
        await asyncio.gather(*[ctx.acall("refund", REFUND.arguments) for _ in range(2)])

    def ids(item):
        model = ScriptedProvider(tool_call(send_back, item=item))
        run = ciel.Agent(provider=model, toolbox=desk.toolbox(send_back)).run("Go.", **ANA)
        return {call.id for call in run.pending}

    shirt, hat = ids("shirt"), ids("hat")
    assert (len(shirt | hat), ids("shirt")) == (4, shirt)


def test_a_call_like_an_edit_that_has_yet_to_run_carries_a_warning(desk, ledger):
    approval = edit(ledger, ask(desk), cents=40)
    id = ask(desk, tool_call("refund", order="A1", cents=40)).pending[0].id
    assert ledger.approval(id, tenant_id="acme").repeats == approval.id


def test_what_runs_is_what_the_approver_gave(desk, ledger):
    class Fee:
        @ciel.hookimpl
        def ciel_middleware(self):
            def add_fee(call, proceed):
                return proceed(
                    call.with_arguments({**call.arguments, "cents": call.arguments["cents"] + 5})
                )

            return add_fee

    for edits, kind in [
        ({"cents": 40}, "denied"),
        ({"cents": None}, "invalid_arguments"),
        ({"order": "B"}, None),
    ]:
        run = agent_of(desk, REFUND, plugins=[Fee()]).run("Refund me.", **ANA)
        edit(ledger, run, **edits)
        assert desk.resume(run, plugins=[Fee()]).tool_results[0].error_kind == kind
    assert desk.refunds == [("B", 4905)]


@pytest.mark.anyio
async def test_a_run_that_was_cut_off_beside_its_request_comes_due(desk, ledger):
    async def stall():
        await asyncio.sleep(60)

    agent = ciel.Agent(
        provider=ScriptedProvider([REFUND, tool_call(stall)]), toolbox=desk.toolbox(stall)
    )
    run = asyncio.create_task(agent.arun("Refund me.", **ANA))
    while not await ledger.apending(tenant_id="acme"):
        await asyncio.sleep(0.01)
    run.cancel()
    await asyncio.wait([run])
    assert [desk.approve().run_id] == [due.run_id for due in ledger.take_due_runs()]


def test_what_replaces_a_known_secret_is_masked_too(ledger):
    @ciel.tool(approval=True)
    def connect(key: str):
        """Open a connection."""

    def learn(ctx: ciel.Context):
        ctx.add_secret("old-s3cret")

    toolbox = ciel.Toolbox(tools=[connect, learn], plugins=[ledger])
    toolbox.call("learn", {})
    id = toolbox.call("connect", {"key": "old-s3cret"}).metadata["approval_id"]
    approval = ledger.approve(id, by="mia", arguments={"key": "new-s3cret"})
    assert approval.edited_arguments == {"key": "[new secret]"}
