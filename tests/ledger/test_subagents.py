"""`agent.as_tool`: whose rights a sub-agent has, and what rises to its parent."""

import asyncio

import pydantic
import pytest

import ciel
from ciel import events
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, Usage
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger, LedgerError

ANA = {"tenant_id": "acme", "user": "ana", "session_id": "s1"}
REFUND, DELEGATE = tool_call("refund", order="A1"), tool_call("billing", prompt="Refund A1.")


def paid_for(reply, tokens):
    message = ChatMessage("assistant", *([reply] if isinstance(reply, str) else ["", [reply]]))
    return ChatResponse(ChatChoice(message), usage=Usage(input_tokens=tokens))


class Team:
    def __init__(self, *replies, approval=True, own=None, timeout=600, **parent):
        self.refunds = []

        @ciel.tool(approval=approval)
        def refund(order: str, ctx: ciel.Context):
            ctx.progress(1)
            self.refunds.append((order, ctx.tenant_id, ctx.user, set(ctx.roles), ctx.deps))
            return "Paid."

        async def stall():
            await asyncio.sleep(60)

        self.inner_model = ScriptedProvider(*replies)
        self.inner = ciel.Agent(provider=self.inner_model, tools=[refund, stall], **own or {})
        tool = self.inner.as_tool(name="billing", description="Handles money.", timeout=timeout)
        self.model = ScriptedProvider(paid_for(DELEGATE, 1), paid_for("All done.", 1))
        self.agent = ciel.Agent(provider=self.model, tools=[tool], **parent)


@pytest.mark.parametrize("has_own_ledger", [False, True])
def test_its_approval_and_usage_rise_and_it_goes_on_where_it_stood(ledger, url, has_own_ledger):
    with Ledger(url) as second:
        own = {"plugins": [second]} if has_own_ledger else {}
        team = Team(paid_for(REFUND, 10), paid_for("Refunded.", 100), own=own, plugins=[ledger])
        run = team.agent.run("Refund.", **ANA, roles=["admin"])
        (approval,) = ledger.pending(tenant_id="acme")
        assert (approval.tool, approval.run_id, approval.user) == ("refund", run.run_id, "ana")
        assert (run.pending[0].id, run.usage.input_tokens) == (approval.id, 11)
        assert team.agent.resume(run.run_id, tenant_id="acme").usage.input_tokens == 11
        ledger.approve(approval.id, tenant_id="acme", by="mia")
        assert [due.run_id for due in ledger.take_due_runs()] == [run.run_id]
        done = team.agent.resume(run.run_id, tenant_id="acme", roles=["clerk"], deps="desk")
    assert (done.tool_results[0].text, done.usage.input_tokens) == ("Refunded.", 112)
    assert team.refunds == [("A1", "acme", "ana", {"clerk"}, "desk")]
    assert [r.outcome for r in ledger.audit(tenant_id="acme", tool="refund")].count("ok") == 1
    assert len(ledger.requests(tenant_id="acme", run_id=run.run_id)) == 4
    assert [each.run_id for each in ledger.runs(tenant_id="acme")] == [run.run_id]


def test_its_run_cannot_be_resumed_past_its_parent(ledger):
    team = Team(REFUND, own={"plugins": [ledger]}, plugins=[ledger])
    run = team.agent.run("Refund.", **ANA)
    (inner,) = ledger.runs(tenant_id="acme", parent_run_id=run.run_id)
    with pytest.raises(ciel.CielError, match="Resume its parent"):
        team.inner.resume(inner.run_id, tenant_id="acme", roles=["admin"])


class Refuse:
    @ciel.hookimpl
    def ciel_middleware(self):
        async def refuse(call, proceed):
            if call.name == "refund":
                raise ciel.ToolError("No refunds")
            return await proceed(call)

        return refuse


@pytest.mark.parametrize(
    ("parent", "is_offered"),
    [
        ({"config": {"tenants": {"acme": {"deny": ["refund"]}}}}, False),
        ({"config": {"roles": {"manager": ["ref*"]}}}, False),
        ({"config": {"approval": ["refund"]}}, True),
        ({"plugins": [Refuse()]}, True),
    ],
)
def test_it_has_no_more_rights_than_its_caller(parent, is_offered):
    team = Team(REFUND, "No.", approval=False, own={"approver": lambda call: True}, **parent)
    assert (team.agent.run("Refund.", **ANA).status, team.refunds) == ("done", [])
    assert ("refund" in [spec.name for spec in team.inner_model.requests[0].tools]) == is_offered


def test_it_spends_its_callers_budget_and_goes_on_when_there_is_more(ledger, sql):
    config = {"limits": {"requests_per_minute": 2}}
    team = Team(REFUND, "Later.", approval=False, plugins=[ledger], config=config)
    with pytest.raises(ciel.LimitExceeded) as refusal:
        team.agent.run("Refund.", **ANA)
    sql("DELETE FROM ciel_rates")
    done = team.agent.resume(refusal.value.run.run_id, tenant_id="acme")
    assert (done.tool_results[0].text, len(team.refunds)) == ("Later.", 1)


def test_it_masks_what_its_parent_masks():
    def learn(ctx: ciel.Context):
        ctx.add_secret("s3cret-token")

    inner_model = ScriptedProvider(tool_call("read"), "Read.")
    inner = ciel.Agent(provider=inner_model, tools=[ciel.tool(lambda: "s3cret-token", name="read")])
    model = ScriptedProvider(tool_call(learn), DELEGATE, "Ok.")
    ciel.Agent(provider=model, tools=[learn, inner.as_tool(name="billing", description="x")]).run(
        "Go"
    )
    assert inner_model.requests[1].messages[-1].content == "[secret]"


def test_nothing_enters_the_inbox_that_no_run_can_wait_for(ledger):
    team = Team(REFUND, "Sorry.", own={"plugins": [ledger]})
    assert team.agent.run("Refund.", **ANA).status == "done"
    assert "cannot wait" in team.inner_model.requests[1].messages[-1].content
    assert ledger.pending(tenant_id="acme") == []


def test_a_request_stays_wanted_when_the_sub_agent_times_out_beside_it(ledger):
    team = Team([REFUND, tool_call("stall")], timeout=1.5, plugins=[ledger])
    run = team.agent.run("Refund.", **ANA)
    assert [a.id for a in ledger.pending(tenant_id="acme")] == [call.id for call in run.pending]


def test_its_request_leaves_the_inbox_with_its_call(ledger):
    run = Team(REFUND, plugins=[ledger]).agent.run("Refund.", **ANA)
    without = ciel.Agent(provider=ScriptedProvider("Sorry."), plugins=[ledger])
    assert without.resume(run.run_id, tenant_id="acme").status == "done"
    assert ledger.pending(tenant_id="acme") == []


def test_an_outage_of_the_store_does_not_use_up_its_approval(ledger, monkeypatch):
    team = Team(REFUND, "Refunded.", plugins=[ledger])
    run = team.agent.run("Refund.", **ANA)
    ledger.approve(run.pending[0].id, tenant_id="acme", by="mia")
    load = ledger.load

    async def load_only_parent(run_id, **options):
        if run_id != run.run_id:
            raise LedgerError("Down.")
        return await load(run_id, **options)

    with monkeypatch.context() as patch, pytest.raises(LedgerError):  # noqa: PT012
        patch.setattr(ledger, "load", load_only_parent)
        team.agent.resume(run.run_id, tenant_id="acme")
    assert (team.agent.resume(run.run_id, tenant_id="acme").status, len(team.refunds)) == (
        "done",
        1,
    )


@pytest.mark.anyio
async def test_the_events_of_its_calls_rise_and_its_text_does_not():
    stream = Team(REFUND, "Refunded.", approval=False).agent.astream("Refund.", detailed=True)
    seen = [event async for event in stream]
    outer, inner = [event for event in seen if isinstance(event, events.CallStarted)]
    assert (outer.parent_call_id, inner.call.name) == (None, "refund")
    assert inner.call.id != outer.call.id
    risen = {type(e).__name__ for e in seen if getattr(e, "parent_call_id", None) == outer.call.id}
    assert risen == {"ModelReplied", "CallStarted", "CallProgress", "CallFinished"}
    assert "".join(e.text for e in seen if isinstance(e, events.TextDelta)) == "All done."


def test_its_typed_answer_is_the_result_and_its_failure_is_no_crash():
    class Verdict(pydantic.BaseModel):
        ok: bool

    typed = Team('{"ok": true}', own={"output": Verdict}).agent.run("Go.")
    assert typed.tool_results[0].output == Verdict(ok=True)
    broken = Team(paid_for(REFUND, 10), OSError("down"), approval=False).agent.run("Go.")
    assert (broken.tool_results[0].error_kind, broken.usage.input_tokens) == ("outcome_unknown", 12)
    assert broken.tool_results[0].error.endswith("not be repeated:\n- refund: Paid.")
    assert Team(OSError("down")).agent.run("Go.").tool_results[0].error_kind == "failed"
    looping = Team(*[REFUND] * 10, approval=False).agent.run("Go.")
    assert "used up its turns" in looping.tool_results[0].error


def test_an_agent_that_calls_itself_is_stopped_and_needs_only_one_slot():
    def reply(request):
        last = request.messages[-1]
        return last.content if last.role == "tool" else DELEGATE

    registry, model = ciel.runtime.ToolRegistry(), ScriptedProvider(*[reply] * 30)
    agent = ciel.Agent(
        provider=model, registry=registry, config={"limits": {"calls_per_tenant": 1}}
    )
    registry.register_tool(None, agent.as_tool(name="billing", description="Itself."))
    assert "limit of 8 levels" in agent.run("Go.").text


def test_the_toolbox_that_asks_for_approval_decides_at_any_depth(ledger):
    middle = Team(REFUND, approval=False, approver=lambda call: True)
    tools = [middle.agent.as_tool(name="billing", description="Delegates.")]
    config = {"approval": ["refund"]}
    top = ciel.Agent(
        provider=ScriptedProvider(DELEGATE), tools=tools, plugins=[ledger], config=config
    )
    assert ([call.tool for call in top.run("Go.", **ANA).pending], middle.refunds) == (
        ["refund"],
        [],
    )


def test_its_requests_pass_its_parents_model_middleware():
    class Watch:
        @ciel.hookimpl
        def ciel_model_middleware(self):
            return lambda request, ctx, proceed: proceed(request.replace(options={"seen": True}))

    team = Team("Done.", plugins=[Watch()])
    team.agent.run("Go.")
    assert team.inner_model.requests[0].options == {"seen": True}


def test_a_repeat_joins_within_one_sub_agent_and_only_warns_across_two(ledger):
    tools = [
        Team(REFUND, REFUND).inner.as_tool(name=name, description="x")
        for name in ("hotel", "flight")
    ]
    script = [
        tool_call(name, prompt=f"Refund, take {n}.")
        for n, name in enumerate(["hotel", "hotel", "flight"])
    ]
    agent = ciel.Agent(provider=ScriptedProvider(*script), tools=tools, plugins=[ledger])
    first, again, other = (agent.run("Refund.", **ANA).pending[0].id for _ in script)
    assert first == again == ledger.approval(other, tenant_id="acme").repeats
