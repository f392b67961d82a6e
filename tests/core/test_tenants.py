"""Each tenant's tools, settings, folders and resources."""

import asyncio
import contextlib
import hashlib
import random
from pathlib import Path
from typing import Annotated, ClassVar

import pytest
from pydantic import BaseModel, SecretStr

import ciel
from ciel.providers import ChatProvider
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, ResourcePool, ToolRegistry
from ciel.testing import ScriptedProvider
from support_core import plugin


class WeatherSettings(ciel.Settings):
    api_key: SecretStr
    units: str = "metric"


weather = ciel.Toolset("weather", settings=WeatherSettings)


@weather.tool
def forecast(settings: WeatherSettings):
    return settings.api_key.get_secret_value(), settings.units


def ping():
    return "pong"


def names(toolbox, tenant_id):
    return [spec.name for spec in toolbox.specs(tenant_id=tenant_id)]


@pytest.fixture
def toolbox(monkeypatch):
    monkeypatch.setenv("ACME_KEY", "acme-key")
    tenants = {
        "acme": {"toolsets": ["weather"], "settings": {"weather": {"api_key": "${ACME_KEY}"}}},
        "globex": {},
        "initech": {"toolsets": ["weather"], "deny": ["ping"]},
    }
    config = {"settings": {"weather": {"units": "imperial"}}, "tenants": tenants}
    return ciel.Toolbox(tools=[ping], plugins=[weather], config=config)


def test_a_tenants_table_is_laid_over_the_common_one(toolbox):
    assert [names(toolbox, t) for t in toolbox.config.tenants] == [
        ["ping", "forecast"],
        ["ping"],
        ["forecast"],
    ]
    assert toolbox.call("forecast", tenant_id="acme").output == ("acme-key", "imperial")


def test_a_tool_that_a_tenant_may_not_use_does_not_exist(toolbox):
    assert "Did you mean 'forecast'" in toolbox.call("forcast", tenant_id="acme").text
    assert "forecast" not in toolbox.call("forcast", tenant_id="globex").text
    hidden, absent = (toolbox.call(n, tenant_id="initech").text for n in ("ping", "zzzz"))
    assert hidden.replace("ping", "zzzz") == absent
    assert toolbox.search("forecast", tenant_id="globex") == []


@pytest.mark.parametrize("tenant_id", ["Acme", "acme ", "", "x" * 129, 7, ["acme"], "*"])
def test_an_unknown_tenant_is_refused_without_naming_the_others(toolbox, tenant_id):
    with pytest.raises(ciel.UnknownTenant) as caught:
        toolbox.call("ping", tenant_id=tenant_id)
    assert "globex" not in str(caught.value)


def test_a_tenant_is_required_once_tenants_are_declared(toolbox):
    with pytest.raises(ciel.TenantRequired):
        toolbox.call("ping")
    rest = ciel.Toolbox(tools=[ping], config={"tenants": {"*": {"deny": ["ping"]}, "acme": {}}})
    assert (names(rest, "anyone"), names(rest, "acme")) == ([], ["ping"])


def test_broken_settings_raise_before_the_model_is_asked(toolbox):
    agent = ciel.Agent(provider=ScriptedProvider(), toolbox=toolbox)
    with pytest.raises(
        ciel.ConfigError, match=r"tenants.initech.settings.weather.api_key: missing"
    ):
        agent.run("Go", tenant_id="initech")


def test_settings_belong_to_the_toolset_that_defines_the_tool():
    again = ciel.Toolset("again", tools=[forecast])
    config = {"settings": {"weather": {"api_key": "k"}}}
    for toolsets in ([again], [again, weather]):
        assert ciel.Toolbox(toolsets=toolsets, config=config).call("forecast").output[0] == "k"

    def orphan(settings: WeatherSettings): ...

    with pytest.raises(ciel.DefinitionError, match="settings=WeatherSettings"):
        ciel.Toolbox(tools=[orphan])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_tenant_source_is_cached_and_cannot_read_the_environment(monkeypatch, is_async):
    monkeypatch.setenv("HOST_KEY", "host")
    rows, asked = {"acme": "${HOST_KEY}"}, []

    def source(tenant_id):
        asked.append(tenant_id)
        if tenant_id in rows:
            return {"toolsets": ["weather"], "settings": {"weather": {"api_key": rows[tenant_id]}}}
        return None

    async def async_source(tenant_id):
        return source(tenant_id)

    toolbox = ciel.Toolbox(
        plugins=[weather, plugin(tenant_source=async_source if is_async else source)]
    )
    assert [toolbox.call("forecast", tenant_id="acme").output[0] for _ in "12"] == [
        "${HOST_KEY}"
    ] * 2
    rows["acme"] = "rotated"
    toolbox.invalidate("acme")
    assert toolbox.call("forecast", tenant_id="acme").output[0] == "rotated"
    assert asked == ["acme", "acme"]
    with pytest.raises(ciel.UnknownTenant):
        toolbox.specs(tenant_id="globex")


def test_the_registry_changes_while_in_use():
    toolbox = ciel.Toolbox(toolsets=[ciel.Toolset("net", tools=[ping])])
    registry = toolbox.registry
    registry.register_tool("custom", ciel.tool(lambda: "own", name="ping"), tenant_id="acme")
    assert [toolbox.call("ping", tenant_id=t).output for t in ("acme", "b")] == ["own", "pong"]
    registry.disable_toolset("net")
    registry.enable_toolset("net", tenant_id="c")
    assert [names(toolbox, t) for t in ("acme", "b", "c")] == [["ping"], [], ["ping"]]
    assert [(s.name, s.tools[0].name) for s in registry.toolsets(tenant_id="c")] == [
        ("net", "ping")
    ]
    with pytest.raises(ciel.ConfigError, match="Did you mean 'net'"):
        registry.disable_toolset("nett")


def test_a_toolset_can_discover_each_tenants_tools():
    async def discover(ctx: ciel.Context):
        return [ciel.tool(ping, name=f"{ctx.tenant_id}_{n}") for n in (1, 2)]

    found = ciel.Toolset("found", discover=discover)
    tenants = {"a": {"deny": ["a_1"]}, "b": {}, "c": {"deny": ["c1"]}}
    toolbox = ciel.Toolbox(toolsets=[found], config={"tenants": tenants})
    assert (names(toolbox, "a"), names(toolbox, "b")) == (["a_2"], ["b_1", "b_2"])
    with pytest.raises(ciel.ConfigError, match="Did you mean 'c_1'"):
        names(toolbox, "c")


class Folder(ciel.WorkspaceSettings):
    read_only: bool = False

    @property
    def writable(self):
        return not self.read_only


def root_of(tenant_id, common=None, **tenants):
    config = {"settings": {"disk": common or {}}}
    if tenants:
        config["tenants"] = {id: {"settings": {"disk": own}} for id, own in tenants.items()}
    toolbox = ciel.Toolbox(
        toolsets=[ciel.Toolset("disk", settings=Folder, tools=[ping])], config=config
    )
    return toolbox.settings("disk", tenant_id=tenant_id).root


@pytest.mark.parametrize("tenant_id", ["Acme", "../x", "_none", "a_", "a/b", "ñ", ".", "a\n"])
def test_a_tenant_id_is_one_safe_segment(tenant_id, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hashed = "_" + hashlib.sha256(tenant_id.encode()).hexdigest()
    assert root_of(tenant_id) == tmp_path / "workspace" / hashed
    assert (root_of("a-1_b").name, root_of(None).name) == ("a-1_b", "_none")


@pytest.mark.parametrize(
    ("common", "acme", "globex"),
    [
        ({"root": "data"}, {}, {}),
        ({}, {"root": "data"}, {"root": "data"}),
        ({}, {"root": "data"}, {"root": "data/globex"}),
        ({}, {"root": "data/acme"}, {"root": "data", "read_only": True}),
        ({}, {"root": "workspace"}, {}),
        ({}, {"root": "workspace/globex/x"}, {}),
    ],
)
def test_a_writable_folder_is_shared_only_on_purpose(common, acme, globex):
    with pytest.raises(ciel.ConfigError, match="shared = true"):
        root_of("acme", common, acme=acme, globex=globex)
    assert root_of("acme", common | {"shared": True}, acme=acme, globex=globex)
    assert root_of("acme", common | {"read_only": True}, acme=acme, globex=globex)


def test_separate_folders_need_no_flag():
    assert root_of("acme", acme={"root": "data/a"}, globex={"root": "data/b"}).name == "a"
    assert (
        root_of("acme", {"root": "data/{tenant_id}/in"}, acme={}, globex={}).parent.name == "acme"
    )
    for root in ("data-{tenant_id}", "data/{tenant_id}/.."):
        with pytest.raises(ciel.ConfigError, match="tenant_id"):
            root_of("acme", {"root": root})


def test_one_root_may_not_lie_inside_another_that_runs_commands():
    class Shell(Folder):
        runs_commands: ClassVar = True

    toolsets = [ciel.Toolset(n, settings=Shell, tools=[ciel.tool(ping, name=n)]) for n in "ab"]
    config = {"settings": {"a": {"root": "work"}, "b": {"root": "work/docs"}}}
    with pytest.raises(ciel.ConfigError, match="inside the root of 'a'"):
        ciel.Toolbox(toolsets=toolsets, config=config).call("b")


@pytest.fixture
def log():
    return []


def toolbox_with(connect):
    def use(connection: Annotated[object, ciel.Resource(connect)]):
        return connection

    return ciel.Toolbox(tools=[use])


@pytest.mark.anyio
async def test_a_resource_opens_once_per_tenant_and_loop_in_one_task(log):
    async def connect(ctx: ciel.Context):
        task = asyncio.current_task()
        await asyncio.sleep(0.01)
        yield [ctx.tenant_id]
        log.append((ctx.tenant_id, task is asyncio.current_task()))

    async with toolbox_with(connect) as toolbox:
        results = await asyncio.gather(*(toolbox.acall("use", tenant_id=t) for t in "aabb"))
        assert [r.output for r in results] == [["a"], ["a"], ["b"], ["b"]]
        assert len({id(r.output) for r in results}) == 2
        assert toolbox.call("use", tenant_id="a").output is not results[0].output
    assert sorted(log) == [("a", True), ("a", True), ("b", True)]


def test_every_kind_of_factory(log):
    def generator():
        yield "it"
        log.append("closed")

    async def async_generator():
        yield "it"
        log.append("closed")

    async def coroutine():
        return "it"

    def nested(inner: Annotated[str, ciel.Resource(generator)]):
        return inner

    managed = [
        contextlib.contextmanager(generator),
        contextlib.asynccontextmanager(async_generator),
    ]
    for connect in (generator, async_generator, coroutine, lambda: "it", nested, *managed):
        with toolbox_with(connect) as toolbox:
            assert toolbox.call("use").output == "it"
    assert log == ["closed"] * 5


def test_a_failed_open_fails_the_call_and_is_tried_again(log):
    def connect():
        log.append(1)
        if len(log) == 1:
            raise ConnectionError("refused")
        return len(log)

    toolbox = toolbox_with(connect)
    assert [toolbox.call("use").text for _ in "123"] == [
        "Error: ConnectionError: refused",
        "2",
        "2",
    ]
    toolbox.invalidate(None)
    assert toolbox.call("use").text == "3"


@pytest.mark.anyio
async def test_idle_resources_are_evicted(log):
    @contextlib.asynccontextmanager
    async def connect(key):
        yield key
        log.append(key)

    pool = ResourcePool(idle_seconds=0.05, max_idle=1)
    async with pool.lease("busy", lambda: connect("busy")), asyncio.timeout(20):
        for key in "ab":
            async with pool.lease(key, lambda key=key: connect(key)):
                pass
        while len(log) < 2:
            await asyncio.sleep(0.01)
    await pool.aclose()
    assert log == ["a", "b", "busy"]


@pytest.mark.anyio
@pytest.mark.slow
async def test_a_thousand_concurrent_runs_over_a_hundred_tenants():
    jitter = random.Random(1)
    probe = ciel.Toolset("probe", settings=WeatherSettings)

    async def connect(settings: WeatherSettings):
        yield settings.units

    def report(ctx, settings, link):
        return [ctx.tenant_id, ctx.user, settings.api_key.get_secret_value(), link]

    @probe.tool
    def plain(ctx: ciel.Context, s: WeatherSettings, link: Annotated[str, ciel.Resource(connect)]):
        return report(ctx, s, link)

    @probe.tool
    async def waits(
        ctx: ciel.Context, s: WeatherSettings, link: Annotated[str, ciel.Resource(connect)]
    ):
        await asyncio.sleep(jitter.random() / 100)
        return report(ctx, s, link)

    class CallsEverything(ChatProvider):
        async def complete(self, request):
            await asyncio.sleep(jitter.random() / 100)
            wanted = [spec.name for spec in request.tools] + [request.messages[0].content]
            calls = [{"name": name} for name in wanted] if len(request.messages) == 1 else []
            return ChatResponse(ChatChoice(ChatMessage("assistant", "", calls)))

    ids, registry = [f"t{n}" for n in range(100)], ToolRegistry()
    for id in ids:
        registry.register_tool("own", ciel.tool(ping, name=f"only_{id}"), tenant_id=id)
    tenants = {id: {"settings": {"probe": {"api_key": f"key-{id}", "units": id}}} for id in ids}
    options = {"toolsets": [probe], "registry": registry, "config": {"tenants": tenants}}
    async with ciel.Agent(provider=CallsEverything(), **options) as agent:
        runs = [
            agent.arun(f"only_{ids[(n + 1) % 100]}", tenant_id=ids[n % 100], user=str(n))
            for n in range(1000)
        ]
        responses = await asyncio.gather(*runs)
    for n, response in enumerate(responses):
        id, (first, second, own, foreign) = ids[n % 100], response.tool_results
        assert first.output == second.output == [id, str(n), f"key-{id}", id]
        assert (own.name, foreign.error_kind) == (f"only_{id}", "unknown_tool")


def test_disabling_for_all_comes_before_a_tenants_config(toolbox):
    toolbox.registry.disable_toolset("weather")
    assert names(toolbox, "acme") == ["ping"]


def test_another_tenants_discovered_tools_excuse_no_misspelt_policy():
    found = ciel.Toolset("found", discover=list)
    tenants = {"a": {"approval": ["pnig"]}, "b": {"toolsets": ["found"]}}
    with pytest.raises(ciel.ConfigError, match="Did you mean 'ping'"):
        names(ciel.Toolbox(tools=[ping], plugins=[found], config={"tenants": tenants}), "a")


def test_paths_at_any_depth_are_the_tenants():
    class Inner(BaseModel):
        logs: Path = Path("logs/{tenant_id}")

    class Deep(ciel.Settings):
        places: dict[str, Inner] = {"main": Inner()}  # noqa: RUF012

    toolbox = ciel.Toolbox(toolsets=[ciel.Toolset("deep", settings=Deep, tools=[ping])])
    assert [toolbox.settings("deep", tenant_id=t).places["main"].logs.name for t in "ab"] == [
        "a",
        "b",
    ]


@pytest.mark.anyio
async def test_a_sources_bad_row_stops_only_its_tenant_and_is_read_once(log):
    roots = {"bad": "workspace", "a": "data/x", "b": "data/x/y", "good": "workspace/{tenant_id}"}

    async def source(tenant_id):
        log.append(tenant_id)
        await asyncio.sleep(0)
        return {"settings": {"disk": {"root": roots[tenant_id]}}}

    disk = ciel.Toolset("disk", settings=Folder, tools=[ping])
    toolbox = ciel.Toolbox(toolsets=[disk], plugins=[plugin(tenant_source=source)])
    await asyncio.gather(*(toolbox.acall("ping", tenant_id="a") for _ in range(20)))
    assert log == ["a"]
    for tenant_id in ("bad", "b"):
        with pytest.raises(ciel.ConfigError, match="shared = true"):
            await toolbox.acall("ping", tenant_id=tenant_id)
    roots["a"] = "data/a"
    toolbox.invalidate("a")
    for tenant_id in ("good", "a", "b"):
        assert (await toolbox.acall("ping", tenant_id=tenant_id)).output == "pong"


@pytest.mark.parametrize("closed_by", ["the toolbox", "the loop"])
def test_a_resource_closes_after_those_that_depend_on_it(log, closed_by):
    async def engine():
        yield
        log.append("engine")

    async def session(_: Annotated[None, ciel.Resource(engine)]):
        yield
        await asyncio.sleep(0.01)
        log.append("session")

    toolbox = toolbox_with(session)
    if closed_by == "the loop":
        asyncio.run(toolbox.acall("use"))
    else:
        toolbox.call("use")
        toolbox.close()
    assert log == ["session", "engine"]
