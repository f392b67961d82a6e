"""Results that a job or a person supplies later."""

import asyncio
from datetime import timedelta

import pytest

import ciel
from ciel.runtime import ToolCall
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import ApprovalClosed, UnknownApproval


@pytest.fixture
def jobs():
    return []


@pytest.fixture
def toolbox(ledger, jobs):
    def render(pages: int, ctx: ciel.Context):
        jobs.append(ctx.idempotency_key)
        ctx.add_secret("s3cret-token")
        if pages == 0:
            ledger.complete(ctx.idempotency_key, tenant_id="acme", output="empty")
        return ciel.Deferred({"job": len(jobs)})

    async def publish(ctx: ciel.Context):
        return f"Published {(await ctx.acall('render', {'pages': 1})).text}"

    tools = [
        render,
        ciel.tool(render, name="approved_render", approval=True),
        ciel.tool(publish, idempotent=True),
        ciel.tool(publish, name="publish_once"),
    ]
    return ciel.Toolbox(tools=tools, plugins=[ledger])


def start(toolbox, name="render", **arguments):
    agent = ciel.Agent(
        provider=ScriptedProvider(tool_call(name, **arguments), "Ok."), toolbox=toolbox
    )
    run = agent.run("Go.", tenant_id="acme")
    return run, lambda: agent.resume(run.run_id, tenant_id="acme")


def test_a_run_waits_for_its_result_and_the_tool_runs_once(toolbox, ledger, jobs):
    run, resume = start(toolbox, pages=3)
    (pending,) = run.pending
    assert (run.status, pending.kind, pending.data) == ("waiting", "result", {"job": 1})
    assert (pending.arguments, run.messages[-1].is_error) == ({"pages": 3}, False)
    assert "job" not in run.messages[-1].content
    ledger.prune(older_than=timedelta(0))
    assert resume().pending == [pending]
    assert [entry.id for entry in ledger.pending(tenant_id="acme", kind="result")] == [pending.id]
    with pytest.raises(UnknownApproval):
        ledger.complete(pending.id, tenant_id="globex", output="forged")
    with pytest.raises(ApprovalClosed, match="Complete it"):
        ledger.approve(pending.id, tenant_id="acme", by="mia")
    for id in (pending.id, jobs[0]):
        ledger.complete(id, tenant_id="acme", output={"url": "/x?key=s3cret-token"})
    with pytest.raises(ApprovalClosed, match="already completed"):
        ledger.complete(pending.id, tenant_id="acme", output="other")
    assert [due.run_id for due in ledger.take_due_runs()] == [run.run_id]
    assert (resume().tool_results[0].data, len(jobs)) == ({"url": "/x?key=[secret]"}, 1)
    ledger.prune(older_than=timedelta(0))
    assert list(ledger.export(tenant_id="acme")) == []


@pytest.mark.parametrize(
    ("ending", "kind", "text"),
    [
        ("error", "failed", "No paper"),
        ("deny", "outcome_unknown", "slow"),
        ("expire", "outcome_unknown", "in time"),
    ],
)
def test_the_model_is_told_when_no_result_comes(toolbox, ledger, expire, ending, kind, text):
    run, resume = start(toolbox, pages=3)
    if ending == "error":
        ledger.complete(run.pending[0].id, tenant_id="acme", error="No paper.")
    elif ending == "deny":
        ledger.deny(run.pending[0].id, tenant_id="acme", by="mia", reason="too slow")
    else:
        expire()
    (result,) = resume().tool_results
    assert (result.error_kind, text in result.error) == (kind, True)


def test_a_job_may_end_before_its_tool_has_returned(toolbox, ledger):
    _, resume = start(toolbox, pages=0)
    assert len(ledger.take_due_runs()) == 1
    assert resume().tool_results[0].data == "empty"


def test_an_approved_call_can_defer(toolbox, ledger, jobs):
    run, resume = start(toolbox, "approved_render", pages=1)
    with pytest.raises(ApprovalClosed, match="Approve or deny"):
        ledger.complete(run.pending[0].id, tenant_id="acme", output="forged")
    ledger.approve(run.pending[0].id, tenant_id="acme", by="mia", arguments={"pages": 2})
    (pending,) = resume().pending
    assert (pending.kind, pending.arguments) == ("result", {"pages": 2})
    ledger.complete(pending.id, tenant_id="acme", output="ready")
    assert (resume().tool_results[0].data, len(jobs)) == ("ready", 1)


def test_a_nested_call_defers_only_under_a_parent_that_can_start_again(toolbox, ledger, jobs):
    run, resume = start(toolbox, "publish")
    assert [(call.tool, call.kind) for call in run.pending] == [("render", "result")]
    ledger.complete(run.pending[0].id, tenant_id="acme", output="it")
    assert (resume().tool_results[0].data, len(jobs)) == ("Published it", 1)
    assert "cannot wait" in start(toolbox, "publish_once")[0].tool_results[0].text
    assert ledger.pending(tenant_id="acme") == []


def test_outside_a_run_the_key_fetches_the_result(toolbox, ledger, jobs):
    waiting = toolbox.call("render", {"pages": 1}, tenant_id="acme")
    ledger.prune(older_than=timedelta(0))
    ledger.complete(waiting.metadata["result_id"], tenant_id="acme", output="ready")
    key = waiting.metadata["idempotency_key"]
    assert (
        toolbox.call("render", {"pages": 1}, tenant_id="acme", idempotency_key=key).data == "ready"
    )
    assert len(jobs) == 1


def test_a_supplied_result_passes_middleware(ledger):
    class Redact:
        @ciel.hookimpl
        def ciel_middleware(self):
            async def redact(call, proceed):
                result = await proceed(call)
                return result.replace(output=str(result.output).replace("4111", "#"))

            return redact

    card = ciel.tool(lambda: ciel.Deferred("card 4111"), name="card")
    run, resume = start(ciel.Toolbox(tools=[card], plugins=[ledger, Redact()]), "card")
    assert ledger.pending(tenant_id="acme")[0].data == "card #"
    ledger.complete(run.pending[0].id, tenant_id="acme", output="paid by 4111")
    assert resume().tool_results[0].text == "paid by #"


def test_bad_results_and_a_missing_ledger_are_named(ledger):
    with pytest.raises(ValueError, match="either"):
        ledger.complete("x", output=1, error="No.")
    with pytest.raises(ValueError, match="JSON data"):
        ledger.complete("x", output=object())
    result = ciel.testing.call_tool(ciel.tool(lambda: ciel.Deferred(), name="later"))
    assert (result.error_kind, "needs the ledger" in result.error) == ("outcome_unknown", True)


def test_runs_that_share_an_approval_also_share_its_result(toolbox, ledger, jobs):
    model = ScriptedProvider(*[tool_call("approved_render", pages=1)] * 2)
    agent = ciel.Agent(provider=model, toolbox=toolbox)
    runs = [agent.run("Go.", tenant_id="acme", session_id="s1") for _ in range(2)]
    ledger.approve(runs[0].pending[0].id, tenant_id="acme", by="mia")
    (id,) = {agent.resume(run.run_id, tenant_id="acme").pending[0].id for run in runs * 2}
    ledger.complete(id, tenant_id="acme", output="ready")
    assert (len(ledger.take_due_runs()), len(jobs)) == (2, 1)


def test_a_repeat_of_a_deferred_call_starts_no_second_job(toolbox, ledger, jobs):
    def ask(pages=1, **caller):
        model = ScriptedProvider(tool_call("render", pages=pages), "Ok.")
        agent = ciel.Agent(provider=model, toolbox=toolbox)
        run = agent.run("Go.", **{"tenant_id": "acme", "user": "ana", "session_id": "s"} | caller)
        return run, lambda: agent.resume(run.run_id, tenant_id="acme").tool_results[0]

    (first, resume_first), (second, resume_second) = ask(), ask("1")
    assert (second.pending[0].id, second.pending[0].data) == (first.pending[0].id, {"job": 1})
    for other in [{"pages": 2}, {"user": "bo"}, {"session_id": "t"}, {"tenant_id": "globex"}]:
        assert ask(**other)[0].pending[0].data != {"job": 1}

    ledger.complete(jobs[0], tenant_id="acme", output="ready")
    assert {due.run_id for due in ledger.take_due_runs()} == {first.run_id, second.run_id}
    assert resume_first().text == "ready"
    ledger.prune(older_than=timedelta(0))
    result = resume_second()
    assert (result.data, "ran only once" in result.text) == ("ready", True)
    assert ask()[0].pending[0].data == {"job": 6}


def test_deferred_calls_that_may_be_meant_as_two_start_two_jobs(ledger, jobs):
    @ciel.tool
    def render():
        jobs.append(True)
        return ciel.Deferred()

    @ciel.tool(idempotent=True)
    def publish(ctx: ciel.Context):
        return ctx.call("render", {})

    chat = {"tenant_id": "acme", "session_id": "s"}
    replies = [tool_call("render"), tool_call("publish"), tool_call("publish")]
    agent = ciel.Agent(
        provider=ScriptedProvider(*replies), tools=[render, publish], plugins=[ledger]
    )
    agent.toolbox.call("render", {}, idempotency_key="mine", **chat)
    for _ in replies:
        agent.run("Go.", **chat)
    agent.toolbox.call("render", {}, idempotency_key="mine too", **chat)
    assert len(jobs) == 5


def test_deferred_calls_of_one_reply_or_of_a_sub_agent_do_not_join(ledger, jobs):
    async def one_after_the_other(call):
        while call.context.tool_call_id == "second" and not await ledger.apending():
            await asyncio.sleep(0.01)
        return True

    @ciel.tool(approval=True)
    def render():
        jobs.append(True)
        return ciel.Deferred()

    inner = ciel.Agent(
        provider=ScriptedProvider(tool_call(render)), tools=[render], approver=lambda call: True
    )
    twice = [ToolCall(id, "render", {}) for id in ("first", "second")]
    agent = ciel.Agent(
        provider=ScriptedProvider(twice, tool_call("studio", prompt="Render.")),
        tools=[render, inner.as_tool(name="studio", description="Renders.")],
        plugins=[ledger],
        approver=one_after_the_other,
    )
    for _ in range(2):
        agent.run("Go.", session_id="s")
    assert len(jobs) == 3
