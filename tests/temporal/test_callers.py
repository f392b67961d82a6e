"""A caller's roles and instructions hold on the workers."""

import asyncio

import pytest
import temporalio.activity

import ciel
from support_temporal import Planner, plan, until, until_paused

pytestmark = [pytest.mark.slow, pytest.mark.anyio]


@ciel.tool
def whoami(ctx: ciel.Context) -> str:
    """Name the caller's roles."""
    return " ".join(sorted(ctx.roles))


@ciel.tool(roles=["manager"], approval=True)
def refund() -> str:
    """Give the money back."""
    return "refunded"


@ciel.tool
async def payroll() -> str:
    """Name the task queue."""
    return temporalio.activity.info().task_queue


async def test_a_hidden_tool_is_not_offered_run_or_suggested(build, serving, tmp_path):
    model = Planner(tmp_path)
    agent, client, ledger = build(
        provider=model,
        tools=[whoami, refund],
        toolsets=[ciel.Toolset("office", tools=[payroll])],
        config={"roles": {"hr": ["pay*"]}},
        queues={"office": "upstairs"},
    )
    prompt = plan([(name, {}) for name in ("whoami", "payroll", "payrol", "refund", "refun")])
    async with serving(agent, queues=[tmp_path.name, "upstairs"]):
        clerk = await client.arun(prompt, roles=["clerk"], deps=None)
        offered = {spec.name for request in model.requests for spec in request.tools}
        hr = await client.arun(plan([("whoami", {}), ("payroll", {})]), roles=iter(["hr", "x"]))

    assert offered == {"whoami"}
    assert [result.error_kind for result in clerk.tool_results] == [None] + ["unknown_tool"] * 4
    assert "payroll" not in clerk.tool_results[2].text
    assert "refund" not in clerk.tool_results[4].text
    assert not ledger.pending(tenant_id=None)
    assert hr.text == "hr x | upstairs"


async def test_resume_keeps_or_replaces_the_roles_of_a_waiting_workflow(build, serving, address):
    agent, client, ledger = build(tools=[whoami, refund])
    prompt = plan(("refund", {}), ("whoami", {}))
    async with serving(agent):
        runs = await asyncio.gather(*(client.arun(prompt, roles=["manager"]) for _ in range(3)))
        kept, widened, demoted = runs
        await until_paused(address, demoted.run_id)
        await client.aresume(kept.run_id)
        await client.aresume(widened.run_id, roles=iter(["manager", "hr"]))
        await client.aresume(demoted.run_id, roles=[])

        # Nobody decides the demoted run's approval, and the widened run keeps its own.
        demoted = await client.aresult(demoted.run_id)
        assert (await client.aresult(widened.run_id)).pending == widened.pending
        for run in (kept, widened):
            await ledger.aapprove(run.pending[0].id, tenant_id=None, by="finance")
        assert (await client.aresult(kept.run_id)).text == "refunded | manager"
        assert (await client.aresult(widened.run_id)).text == "refunded | hr manager"

    assert [result.error_kind for result in demoted.tool_results] == ["unknown_tool", None]
    assert not ledger.pending(tenant_id=None)
    await client.aresume(kept.run_id, roles=["hr"])
    assert (await ledger.load(kept.run_id, tenant_id=None)).info.roles == {"manager"}


async def test_new_roles_apply_to_a_call_that_waits_for_a_slot(build, serving):
    started, release = asyncio.Event(), asyncio.Event()

    @ciel.tool
    async def hold() -> None:
        """Take the only slot."""
        started.set()
        await release.wait()

    @ciel.tool(roles=["manager"], timeout=0.05)
    async def wipe() -> None:
        """Delete everything."""

    agent, client, ledger = build(tools=[hold, wipe], config={"limits": {"calls_per_tenant": 1}})
    holding = asyncio.create_task(agent.toolbox.acall("hold"))
    await started.wait()
    async with serving(agent):
        run_id = await client.astart(plan(("wipe", {})), roles=["manager"])
        await asyncio.to_thread(until, lambda: list(ledger.audit(tenant_id=None, tool="wipe")))
        await client.aresume(run_id, roles=[])
        response = await client.aresult(run_id)
    release.set()
    await holding
    assert response.tool_results[0].error_kind == "unknown_tool"


async def test_instructions_and_model_middleware_apply_to_every_request(build, serving, tmp_path):
    class Tagging:
        @ciel.hookimpl
        def ciel_model_middleware(self):
            async def tag(request, ctx, proceed):
                return await proceed(request.replace(options={"run": ctx.run_id}))

            return tag

    model = Planner(tmp_path)
    agent, client, _ = build(
        provider=model,
        tools=[whoami],
        instructions=lambda ctx: f"You help {ctx.user}, a {min(ctx.roles)}.",
        config={"instructions": "Be brief.", "tenants": {"acme": {"instructions": "Be kind."}}},
        plugins=[Tagging()],
    )
    async with serving(agent):
        run = await client.arun(plan(("whoami", {})), tenant_id="acme", user="ana", roles=["clerk"])
    expected = ("You help ana, a clerk.\n\nBe brief.\n\nBe kind.", {"run": run.run_id})
    assert [(each.messages[0].content, each.options) for each in model.requests] == [expected] * 2


async def test_a_worker_opens_deps_and_keeps_to_the_allowed_tools(build, serving):
    @ciel.tool
    def session(ctx: ciel.Context) -> str:
        """Name the session."""
        return ctx.deps

    agent, client, _ = build(
        tools=[session, whoami],
        allowed_tools=["session"],
        open_deps=lambda caller: f"session of {caller.user}",
    )
    async with serving(agent):
        response = await client.arun(plan([("session", {}), ("whoami", {})]), user="ana")
    assert response.tool_results[0].text == "session of ana"
    assert response.tool_results[1].error_kind == "unknown_tool"
