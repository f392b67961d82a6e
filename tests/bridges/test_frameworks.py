"""One toolset in each framework, on that framework's own fake model."""

import pydantic
import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route, Router

import ciel
import ciel_bridges
from ciel.runtime import Tool, ToolRegistry, ToolSpec
from support import ROOT
from support_bridges import FRAMEWORKS, hosted, in_langchain, in_openai_agents, need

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


@pytest.fixture(params=FRAMEWORKS)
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
    [seen] = framework(toolbox, [("forecast", {"city": "Lima"})], ["acme"], tenant_id="globex")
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


@ciel.tool(roles=["manager"])
def refund(ctx: ciel.Context) -> str:
    return f"{sorted(ctx.roles)} {ctx.deps}"


@ciel.tool(available=lambda ctx: ctx.deps == "beta" and ctx.user == "u")
def preview() -> str:
    return "Soon."


def test_roles_and_deps_come_from_the_run(framework):
    runs = [{"roles": ["manager"], "deps": "stable"}, {"roles": None, "deps": "beta"}]
    options = {"roles": lambda run: run["roles"], "deps": lambda run: run["deps"]}
    toolbox = ciel.Toolbox(tools=[refund, preview])
    manager, guest = framework(toolbox, [("refund", {})], runs, tenant_id="acme", **options)
    assert manager == (["refund"], ["['manager'] stable"])
    assert guest[0] == ["preview"]
    assert "beta" not in guest[1][0]


def test_fixed_roles_and_deps_serve_every_run(framework):
    options = {"tenant_id": "acme", "roles": iter(["manager"]), "deps": "beta"}
    seen = framework(ciel.Toolbox(tools=[refund, preview]), [("refund", {})], "ab", **options)
    assert seen == [(["refund", "preview"], ["['manager'] beta"])] * 2


def test_wrong_options_raise_at_once(toolbox):
    need("pydantic_ai")

    async def look_up(run): ...

    with pytest.raises(TypeError, match="roles= is a list of names"):
        ciel_bridges.for_pydantic_ai(toolbox, roles={"manager": False})
    with pytest.raises(TypeError, match="deps= takes a value or a plain function"):
        ciel_bridges.for_pydantic_ai(toolbox, deps=look_up)


def test_langchain_refuses_one_list_for_users_who_may_see_different_tools():
    need("langchain")
    assert len(ciel_bridges.for_langchain(ciel.Toolbox(tools=[refund]), user=str)) == 0
    with pytest.raises(ciel.DefinitionError, match="Make tenant_id a function too"):
        ciel_bridges.for_langchain(ciel.Toolbox(tools=[preview]), user=str)


def test_openai_agents_asks_available_afresh_in_each_turn_but_not_for_each_tool():
    asked, is_open = [], [True]

    @ciel.tool(available=lambda ctx: asked.append(ctx) or is_open)
    def close() -> None:
        is_open.clear()

    others = [ciel.tool(lambda: None, name=f"other_{number}") for number in range(30)]
    [(offered, _)] = in_openai_agents(ciel.Toolbox(tools=[close, *others]), [("close", {})], "a")
    assert (is_open, "close" in offered) == ([], False)
    assert len(asked) < 15


def test_the_model_reads_which_nested_call_waits_and_can_go_on(framework, tmp_path):
    from ciel_ledger import Ledger

    @ciel.tool(idempotent=True)
    async def water(ctx: ciel.Context) -> str:
        return (await ctx.acall("seed_clouds")).text

    ledger = Ledger(f"sqlite:///{tmp_path}/ledger.db")
    with ciel.Toolbox(tools=[water], toolsets=[weather], config=CONFIG, plugins=[ledger]) as box:
        [(_, [read])] = framework(box, [("water", {})], ["acme"])
        [approval] = ledger.pending(tenant_id="acme")
        assert read.endswith(
            f"seed_clouds waits for a person's approval. Its approval id is {approval.id}."
        )
        ledger.approve(approval.id, tenant_id="acme", by="finance")
        assert framework(box, [("water", {})], ["acme"])[0][1] == ["It rains."]
    ledger.close()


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

    page = (ROOT / "docs/guides/frameworks.md").read_text(encoding="utf-8")
    example = page.rpartition("```python no-run\n")[2].partition("```")[0]
    with hosted(Router([Route("/chat/completions", complete, methods=["POST"])])) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        exec(example, {"toolbox": toolbox})
    assert capsys.readouterr().out.startswith("Lima in metric for acme")
