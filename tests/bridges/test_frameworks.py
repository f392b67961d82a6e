"""One toolset, for two tenants, in each framework and on that framework's own fake model.

Each `in_…` function runs one agent once per tenant. The model makes the given calls, and the
function gives, per tenant, the names that the model was offered and the results that it read.
"""

import asyncio
import importlib.util

import pydantic
import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route, Router

import ciel
import ciel_bridges
from ciel.runtime import Tool, ToolRegistry, ToolSpec
from support import ROOT, missing
from support_bridges import hosted

pytestmark = pytest.mark.slow


class WeatherSettings(ciel.Settings):
    api_key: pydantic.SecretStr
    units: str = "metric"


weather = ciel.Toolset("weather", settings=WeatherSettings)


@weather.tool(read_only=True)
def forecast(city: str, settings: WeatherSettings, ctx: ciel.Context) -> str:
    """The weather in a city."""
    key = settings.api_key.get_secret_value()
    return f"{city} in {settings.units} for {ctx.tenant_id}/{ctx.user}/{ctx.tool_call_id} by {key}"


@weather.tool(approval=True)
def seed_clouds() -> str:
    """Make it rain."""
    return "It rains."


@weather.tool
def radar(config: str, run_manager: str, runtime: str) -> list:
    """A picture. Its parameters have names that frameworks like to keep for themselves."""
    return [config + run_manager + runtime, ciel.Media(b"\x89PNG", "image/png")]


CONFIG = {
    "tenants": {
        "acme": {"settings": {"weather": {"api_key": "acme-key"}}},
        "globex": {
            "deny": ["seed_clouds"],
            "settings": {"weather": {"api_key": "globex-key", "units": "imperial"}},
        },
    }
}


def need(package):
    if importlib.util.find_spec(package) is None:
        missing(f"{package} is not installed")


def in_pydantic_ai(toolbox, calls, tenants, fixed=None):
    need("pydantic_ai")
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(*call, f"c{n}") for n, call in enumerate(calls)])
        return ModelResponse([TextPart(" ".join(tool.name for tool in info.function_tools))])

    tools = ciel_bridges.for_pydantic_ai(toolbox, tenant_id=fixed or (lambda c: c.deps), user="u")
    agent = Agent(FunctionModel(respond), deps_type=str, toolsets=[tools])

    async def run(tenant):
        result = await agent.run("Go.", deps=tenant)
        return result.output.split(), [part.content for part in result.all_messages()[2].parts]

    return at_once(run, tenants)


def in_openai_agents(toolbox, calls, tenants, fixed=None):
    need("agents")
    from agents import Agent, RunConfig, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call

    tenant_id = fixed or (lambda run: run.context)
    agent = Agent("a", tools=ciel_bridges.for_openai_agents(toolbox, tenant_id=tenant_id, user="u"))

    async def run(tenant):
        step = [function_call(*call, call_id=f"c{n}") for n, call in enumerate(calls)]
        model = ScriptedModel([step, [assistant_message("Done.")]])
        options = RunConfig(model=model, tracing_disabled=True)
        await Runner.run(agent, "Go.", context=tenant, run_config=options)
        read = [item["output"] for item in model.last_call.input if "output" in item]
        return [tool.name for tool in model.last_call.tools], read

    return at_once(run, tenants)


def in_langchain(toolbox, calls, tenants, fixed=None, sync=False):
    need("langchain")
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.runnables import RunnableLambda
    from langchain_core.utils.function_calling import convert_to_openai_tool

    step = [{"name": name, "args": args, "id": f"c{n}"} for n, (name, args) in enumerate(calls)]

    class Model(GenericFakeChatModel):
        """LangChain's fake models cannot be given tools."""

        def bind_tools(self, tools, **_):
            names = " ".join(convert_to_openai_tool(tool)["function"]["name"] for tool in tools)
            return RunnableLambda(lambda messages: scripted(messages, names))

    def scripted(messages, names):
        reply = AIMessage(names) if len(messages) > 1 else AIMessage("", tool_calls=step)
        return GenericFakeChatModel(messages=iter([reply]))

    made = ciel_bridges.for_langchain(toolbox, tenant_id=fixed or (lambda r: r.context), user="u")
    options = {"tools": made} if fixed else {"middleware": [made]}
    agent = create_agent(Model(messages=iter([])), **options)

    def outcome(state):
        *results, last = state["messages"][2:]
        assert all((r.status == "error") == r.text.startswith("Error") for r in results)
        return last.text.split(), [result.content for result in results]

    async def run(tenant):
        return outcome(await agent.ainvoke({"messages": "Go."}, context=tenant))

    if sync:
        return [outcome(agent.invoke({"messages": "Go."}, context=tenant)) for tenant in tenants]
    return at_once(run, tenants)


def in_langchain_sync(*arguments, **options):
    return in_langchain(*arguments, **options, sync=True)


def at_once(run, tenants):
    async def run_all():
        return await asyncio.gather(*map(run, tenants))

    return asyncio.run(run_all())


@pytest.fixture(params=[in_pydantic_ai, in_openai_agents, in_langchain, in_langchain_sync])
def framework(request):
    return request.param


@pytest.fixture
def toolbox():
    with ciel.Toolbox(toolsets=[weather], config=CONFIG) as toolbox:
        yield toolbox


def test_one_agent_serves_two_tenants(framework, toolbox):
    acme, globex = framework(toolbox, [("forecast", {"city": "Lima"})], ["acme", "globex"])
    assert acme == (
        ["forecast", "seed_clouds", "radar"],
        ["Lima in metric for acme/u/c0 by [secret]"],
    )
    assert globex == (["forecast", "radar"], ["Lima in imperial for globex/u/c0 by [secret]"])


def test_a_fixed_tenant_ignores_the_run(framework, toolbox):
    [seen] = framework(toolbox, [("forecast", {"city": "Lima"})], ["acme"], fixed="globex")
    assert seen == (["forecast", "radar"], ["Lima in imperial for globex/u/c0 by [secret]"])


def test_refusals_reach_the_model_and_the_run_goes_on(framework, toolbox):
    calls = [("forecast", {"town": "Lima"}), ("seed_clouds", {})]
    [(_, (invalid, denied))] = framework(toolbox, calls, ["acme"])
    assert "town" in invalid
    assert "city" in invalid
    assert "nobody to approve" in denied


def test_media_and_awkward_parameter_names(framework, toolbox):
    call = ("radar", {"config": "x", "run_manager": "y", "runtime": "z"})
    [(_, read)] = framework(toolbox, [call], ["acme"])
    assert "xyz" in repr(read)
    assert "iVBORw==" in repr(read) or "BinaryContent" in repr(read)


def test_tenants_may_have_different_tools_of_one_name(framework):
    registry = ToolRegistry()
    for tenant in ("acme", "globex"):
        tool = Tool(ToolSpec("report", f"For {tenant}."), lambda _, own=tenant: own)
        registry.register_tool("reports", tool, tenant_id=tenant)
    toolbox = ciel.Toolbox(registry=registry, config={"tenants": {"acme": {}, "globex": {}}})
    seen = framework(toolbox, [("report", {})], ["acme", "globex"])
    assert seen == [(["report"], ["acme"]), (["report"], ["globex"])]


def test_an_unknown_tenant_raises(framework, toolbox):
    with pytest.raises(ciel.UnknownTenant):
        framework(toolbox, [("forecast", {"city": "Lima"})], ["initech"])


def test_langchain_runs_no_tool_of_another_tenant(toolbox):
    [(_, [read])] = in_langchain(toolbox, [("seed_clouds", {})], ["globex"])
    assert "not a valid tool" in read


def test_openai_agents_must_be_told_the_tenants_of_a_source():
    need("agents")

    class Source:
        @ciel.hookimpl
        def ciel_tenant_source(self):
            return CONFIG["tenants"].get

    toolbox = ciel.Toolbox(toolsets=[weather], plugins=[Source()])
    with pytest.raises(ciel.TenantRequired, match="tenants="):
        ciel_bridges.for_openai_agents(toolbox, tenant_id=str)
    assert len(ciel_bridges.for_openai_agents(toolbox, tenant_id=str, tenants=["globex"])) == 2


def test_the_documented_loop_on_a_bare_vendor_sdk(toolbox, monkeypatch, capsys):
    need("openai")

    async def complete(request):
        last = (await request.json())["messages"][-1]
        call = {"name": "forecast", "arguments": '{"city": "Lima"}'}
        asking = {"tool_calls": [{"id": "c0", "type": "function", "function": call}]}
        message = {"content": last["content"]} if last["role"] == "tool" else asking
        return JSONResponse({"choices": [{"message": {"role": "assistant", **message}}]})

    page = (ROOT / "docs" / "frameworks.md").read_text(encoding="utf-8")
    example = page.rpartition("```python no-run\n")[2].partition("```")[0]
    with hosted(Router([Route("/chat/completions", complete, methods=["POST"])])) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        exec(example, {"toolbox": toolbox})
    assert capsys.readouterr().out.startswith("Lima in metric for acme")
