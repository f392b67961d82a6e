"""Agents that share a toolbox, each with a part of its tools."""

from typing import Annotated

import pytest

import ciel
from ciel.runtime import RunState, advance
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger


@ciel.tool
def crm_find() -> str:
    """Find a client."""
    return "Found."


@ciel.tool(roles=["manager"])
def crm_export() -> str:
    """Export all clients."""
    return "Exported."


@ciel.tool
def pay() -> str:
    """Pay a client."""
    return "Paid."


@ciel.tool(approval=True)
def crm_delete() -> str:
    """Delete a client."""
    return "Deleted."


@ciel.tool
async def relay(ctx: ciel.Context) -> list:
    """Try to pay through a nested call."""
    return [(await ctx.acall("pay")).error_kind, [tool.name for tool in await ctx.atools()]]


@pytest.fixture
def toolbox(tmp_path):
    tools = [crm_find, crm_export, crm_delete, pay, relay]
    with Ledger(tmp_path / "ciel.db") as ledger, ciel.Toolbox(tools=tools, plugins=[ledger]) as box:
        yield box


def agent_on(toolbox, allowed_tools, *replies):
    model = ScriptedProvider(*replies)
    return ciel.Agent(provider=model, toolbox=toolbox, allowed_tools=allowed_tools), model


def offered(model):
    return [spec.name for spec in model.requests[-1].tools]


def test_other_tools_are_neither_offered_nor_run_nor_suggested(toolbox):
    calls = [tool_call("pay"), tool_call("payy"), tool_call("crm_export"), tool_call("crm_find")]
    agent, model = agent_on(toolbox, ["crm_*"], calls, "Done.")
    results = agent.run("Go.").tool_results
    assert offered(model) == ["crm_find", "crm_delete"]
    assert [result.error_kind for result in results] == [*["unknown_tool"] * 3, None]
    assert "'pay'" not in results[1].error
    assert toolbox.call("pay").text == "Paid."


def test_the_tool_that_signs_a_user_in_is_limited_too(tmp_path):
    def discover(token: Annotated[str, ciel.Connection("crm")]):
        return [crm_find]

    class Vault:
        @ciel.hookimpl
        def ciel_connection_source(self):
            return lambda request: None

    config = {"ledger": {"url": tmp_path / "ciel.db"}}
    crm = ciel.Toolset("crm", discover=discover)
    with ciel.Toolbox(toolsets=[crm], plugins=[Vault()], config=config) as toolbox:
        for allowed, kind in [(None, "sign_in_pending"), ([], "unknown_tool")]:
            agent, _ = agent_on(toolbox, allowed, tool_call("connect_crm"), "Done.")
            assert agent.run("Go.", user="ana").tool_results[0].error_kind == kind


def test_a_nested_call_is_limited_too(toolbox):
    agent, _ = agent_on(toolbox, ["relay"], tool_call("relay"), "Done.")
    assert agent.run("Go.").tool_results[0].data == ["unknown_tool", ["relay"]]


@pytest.mark.parametrize("second", [None, [], ["pay"]])
def test_a_run_keeps_its_list_whichever_agent_resumes_it(toolbox, second):
    waiting = agent_on(toolbox, ["crm_*"], tool_call("crm_delete"))[0].run("Go.")
    toolbox.plugins.ask_one("ciel_run_store").approve(waiting.pending[0].id, by="manager")
    agent, _ = agent_on(toolbox, second, tool_call("pay"), "Done.")
    results = agent.resume(waiting.run_id).tool_results
    assert [result.error_kind for result in results] == [None, "unknown_tool"]


@pytest.mark.anyio
@pytest.mark.parametrize(("client", "worker"), [([], None), (None, [])])
async def test_the_list_of_a_client_or_else_of_its_worker_holds(toolbox, client, worker):
    state = await agent_on(toolbox, client)[0].steps.start("Go.")
    stored = RunState.from_json(state.to_json())
    assert stored.info == state.info
    steps = agent_on(toolbox, worker, tool_call("pay"))[0].steps
    asked = advance(stored, await steps.ask(stored))
    assert (await steps.call(asked, [0]))[0].error_kind == "unknown_tool"


def test_a_sub_agent_on_the_same_toolbox_has_its_own_list(toolbox):
    payer, inner = agent_on(toolbox, ["pay"], tool_call("pay"), "It is paid.")
    toolbox.registry.register_tool("agents", payer.as_tool(name="payer", description="Pays."))
    agent, outer = agent_on(toolbox, ["payer"], tool_call("payer", prompt="Pay."), "Done.")
    assert agent.run("Go.").tool_results[0].text == "It is paid."
    assert (offered(outer), offered(inner)) == (["payer"], ["pay"])
    assert inner.requests[-1].messages[-1].content == "Paid."


def payer(*allowed_tools, **options):
    return ciel.Agent(allowed_tools=allowed_tools, **options).as_tool(
        name="payer", description="Pays."
    )


def test_a_sub_agent_without_a_toolbox_borrows_the_parents_tools_model_and_policy(tmp_path):
    model = ScriptedProvider(
        tool_call("payer", prompt="Pay."), tool_call("pay"), "It is paid.", "Done."
    )
    asked = []

    class Vendor:
        @ciel.hookimpl
        def ciel_provider(self, api_key):
            asked.append(api_key)
            return model

    tenants = {"acme": {"model": {"api_key": "acmes-key"}}}
    config = {
        "ledger": {"url": tmp_path / "ciel.db"},
        "approval": ["payer", "pay"],
        "tenants": tenants,
    }
    tools = [pay, crm_find, payer("pay", options={"temperature": 0})]
    with ciel.Agent(
        model="own:big", tools=tools, allowed_tools=["payer"], config=config, plugins=[Vendor()]
    ) as agent:
        ledger = agent.toolbox.plugins.ask_one("ciel_run_store")
        run = agent.run("Go.", tenant_id="acme")
        for name in ("payer", "pay"):
            assert [call.tool for call in run.pending] == [name]
            ledger.approve(run.pending[0].id, tenant_id="acme", by="manager")
            run = agent.resume(run.run_id, tenant_id="acme")
    assert (run.status, run.tool_results[0].text) == ("done", "It is paid.")
    inner = model.requests[1]
    assert ([t.name for t in inner.tools], inner.model, inner.options) == (
        ["pay"],
        "big",
        {"temperature": 0},
    )
    assert asked == [None, "acmes-key"]


def test_a_borrowing_sub_agent_may_have_its_own_model_also_outside_a_run():
    tool = payer(
        "pay", provider=ScriptedProvider(tool_call("pay"), lambda r: r.messages[-1].content)
    )
    assert ciel.Toolbox(tools=[pay, tool]).call("payer", {"prompt": "Pay."}).text == "Paid."


def test_a_borrowing_sub_agents_own_model_does_not_go_to_the_parents_provider(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:9")
    model = ScriptedProvider(tool_call("payer", prompt="Pay."), "Sorry.")
    response = ciel.Agent(provider=model, tools=[pay, payer("pay", model="openai:m")]).run("Go.")
    assert "OPENAI_API_KEY" in response.tool_results[0].error


def test_a_sub_agent_that_has_none_of_its_tools_fails_without_asking_its_model(caplog):
    model = ScriptedProvider(tool_call("payer", prompt="Export."), "Sorry.")
    response = ciel.Agent(
        provider=model, tools=[crm_export, payer("crm_export", "crm_exprot")]
    ).run("Go.")
    assert "none of its tools is available" in response.tool_results[0].error
    assert "'crm_exprot' in allowed_tools matches no tool" in caplog.text


def test_search_finds_only_allowed_tools():
    tools = [
        ciel.tool(lambda: 1, name=f"{kind}_{n}", description="A client.")
        for kind in "ab"
        for n in range(9)
    ]
    model = ScriptedProvider(tool_call("search_tools", query="client"), "Done.")
    agent = ciel.Agent(provider=model, tools=tools, allowed_tools=["b_*"], max_tools=4)
    found = agent.run("Find a client.").tool_results[0].text
    assert "b_" in found
    assert "a_" not in found + " ".join(offered(model))


def test_a_likely_typo_is_logged_once(toolbox, caplog):
    agent, _ = agent_on(toolbox, ["crm_fnid", "other_tenants_*"], "Hi.", "Hi.")
    agent.run("Hi.")
    agent.run("Hi.")
    assert caplog.messages == [
        "'crm_fnid' in allowed_tools matches no tool. Did you mean 'crm_find'?"
    ]


@pytest.mark.parametrize("given", ["pay", [pay], 3])
def test_only_a_list_of_names_is_taken(toolbox, given):
    with pytest.raises(TypeError, match="list of names or patterns"):
        agent_on(toolbox, given)
