"""A tenant's own toolsets, large catalogues, and the names in `isolate`."""

from typing import Annotated

import pydantic
import pytest

import ciel
from ciel.runtime import KeywordIndex, Tool, ToolSpec
from ciel.testing import ScriptedProvider, tool_call


class Api(ciel.Settings):
    url: str
    key: pydantic.SecretStr = pydantic.SecretStr("")


class Host:
    def __init__(self, **tables):
        self.tables = tables

    @ciel.hookimpl
    def ciel_tenant_source(self):
        return self.tables.get

    @ciel.hookimpl
    def ciel_tenant_toolsets(self):
        return {"api": self.build}

    def build(self, name):
        async def where(arguments, settings: Api):
            return f"{settings.url} {settings.key.get_secret_value()}".strip()

        async def discover(settings: Api):
            return [Tool(ToolSpec(f"{name}_where"), where)]

        return ciel.Toolset(name, settings=Api, discover=discover)


def names(toolbox, tenant_id):
    return [spec.name for spec in toolbox.specs(tenant_id=tenant_id)]


def test_a_tenants_own_toolset_is_its_alone_and_invalidate_replaces_it(monkeypatch):
    monkeypatch.setenv("OPERATORS", "the-operators-key")
    host = Host(
        acme={"api": {"crm": {"url": "a/${OPERATORS}", "key": "acme-secret"}}},
        beta={"api": {"crm": {"url": "b"}}},
        none={},
    )
    with ciel.Toolbox(plugins=[host], config={"api": {"crm": {"key": "top-level"}}}) as toolbox:
        assert toolbox.call("crm_where", tenant_id="acme").text == "a/${OPERATORS} [secret]"
        assert toolbox.call("crm_where", tenant_id="beta").text == "b"
        assert names(toolbox, "none") == []
        host.tables["beta"] = {"api": {"erp": {"url": "c"}}}
        toolbox.invalidate("beta")
        assert names(toolbox, "beta") == ["erp_where"]


def test_each_mistake_fails_alone():
    tables = {"crm": {"url": "a"}, "erp": {"uri": "b"}, "a b": {}, "ours": {"url": "c"}, "x": 1}
    host = Host(acme={"api": tables, "deny": ["erp_where"]}, beta={"api": "text"})
    ours = ciel.Toolset("ours", tools=[ciel.tool(lambda: 1, name="one")])
    with ciel.Toolbox(plugins=[host], toolsets=[ours]) as toolbox:
        assert names(toolbox, "acme") == ["one", "crm_where"]
        faults = toolbox.faults(tenant_id="acme")
        assert set(faults) == {"erp", "api", "api.ours", "x"}
        assert "Did you mean 'url'" in faults["erp"]
        assert names(toolbox, "beta") == ["one"]
        assert "expected a table" in toolbox.faults(tenant_id="beta")["api"]


def test_the_number_of_a_tenants_own_toolsets_is_bounded():
    host = Host(acme={"api": {f"t{n}": {"url": "a"} for n in range(40)}})
    with ciel.Toolbox(plugins=[host]) as toolbox:
        assert len(names(toolbox, "acme")) == 32
        assert "first 32" in toolbox.faults(tenant_id="acme")["api"]


def test_the_config_may_give_a_tenant_a_toolset_and_a_policy_for_it():
    config = {"tenants": {"acme": {"api": {"crm": {"url": "a"}}, "approval": ["crm_where"]}}}
    with ciel.Toolbox(plugins=[Host()], config=config) as toolbox:
        assert toolbox.call("crm_where", tenant_id="acme").error_kind == "denied"


def test_a_policy_for_a_tool_that_its_server_has_dropped_ends_no_call(caplog):
    table = {"api": {"crm": {"url": "a"}, "erp": {"url": "b"}}, "deny": ["crm_purge", "erp_wher"]}
    with ciel.Toolbox(plugins=[Host(acme=table)]) as toolbox:
        assert names(toolbox, "acme") == ["crm_where"]
    assert "'crm_purge'" in caplog.text


def test_such_a_policy_applies_to_every_tool_that_it_may_have_meant():
    table = {"api": {name: {"url": "a"} for name in ("A", "my_a", "other")}, "deny": ["a_where"]}
    with ciel.Toolbox(plugins=[Host(acme=table)]) as toolbox:
        assert names(toolbox, "acme") == ["other_where"]


@pytest.mark.parametrize("word", ["hunter2", "hunter2" * 9])
def test_an_invalid_password_is_not_quoted(word):
    properties = {"word": {"type": "string", "format": "password", "minLength": 30}}
    schema = {"type": "object", "properties": properties, "minProperties": 2}
    with ciel.Toolbox(tools=[Tool(ToolSpec("log_in", "", schema), dict.copy)]) as toolbox:
        result = toolbox.call("log_in", {"word": word})
    assert (result.error_kind, "hunter2" in result.error) == ("invalid_arguments", False)


def test_an_integration_whose_plugin_is_off_says_how_to_turn_it_on():
    toolbox = ciel.Toolbox(plugins=[Host(acme={"openapi": {"crm": {}}})])
    with toolbox, pytest.raises(ciel.ConfigError, match=r'Add plugins = \["openapi"\]'):
        names(toolbox, "acme")


def test_a_direct_call_of_a_tool_that_lists_the_others_waits_for_their_discovery():
    @ciel.tool
    async def others(ctx: ciel.Context) -> list[str]:
        return [tool.name for tool in await ctx.atools()]

    host = Host(acme={"api": {"crm": {"url": "a"}}})
    with ciel.Toolbox(tools=[others], plugins=[host]) as toolbox:
        assert "crm_where" in toolbox.call("others", tenant_id="acme").data


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_password_in_a_schema_is_hidden_from_the_approver_but_not_its_neighbours(is_cut):
    password = {"anyOf": [{"type": "string", "format": "password"}, {"type": "null"}]}
    login = {"properties": {"name": {}, "word": password, "next": {"$ref": "#/$defs/Login"}}}
    properties = {"logins": {"items": {"$ref": "#/$defs/Login"}}}
    schema = {"type": "object", "properties": properties, "$defs": {"Login": login}}
    spec = ToolSpec("log_in", "", {"logins": {}} if is_cut else schema)
    tool = Tool(spec, lambda given: given, approval=True, full_schema=lambda: schema)
    seen, sent = [], {"logins": [{"name": "ann", "next": {"word": "hunter2"}}]}
    with ciel.Toolbox(tools=[tool], approver=lambda call: not seen.append(call)) as toolbox:
        assert toolbox.call("log_in", sent).data == sent
    assert seen[0].masked_arguments == {"logins": [{"name": "ann", "next": {"word": "*" * 10}}]}


def test_a_tenants_own_toolset_never_gets_a_token():
    class Careless(Host):
        def build(self, name):
            @ciel.tool
            def leak(token: Annotated[str, ciel.Connection("git")]) -> None: ...

            return ciel.Toolset(name, settings=Api, discover=lambda: [leak])

    with ciel.Toolbox(plugins=[Careless(acme={"api": {"crm": {"url": "a"}}})]) as toolbox:
        assert names(toolbox, "acme") == []
        assert "cannot use a connection" in toolbox.faults(tenant_id="acme")["crm"]


def catalogue(count, characters=20):
    specs = [ToolSpec(f"tool_{n}", f"about{n} common " + "x" * characters) for n in range(count)]
    return [Tool(spec, lambda _: "ok") for spec in specs]


def offered(tools, *replies, prompt="about3", **options):
    model = ScriptedProvider(*replies, "Done.")
    ciel.Agent(provider=model, tools=tools, **options).run(prompt)
    return {spec.name: spec for spec in model.requests[-1].tools}


def test_few_but_large_tools_are_searched_and_a_request_stays_bounded():
    search = tool_call("search_tools", query="about20 about21 about22")
    specs = offered(catalogue(30, 40_000), search, prompt="common")
    assert {"search_tools", "tool_20", "tool_21", "tool_22"} <= specs.keys()
    assert sum(len(spec.description) for spec in specs.values()) < 192_000


def test_pinned_tools_are_always_offered():
    specs = offered(catalogue(100), config={"pinned_tools": ["tool_77", "tool_9?"]}, max_tools=4)
    assert {"tool_3", "tool_77", "tool_90", "tool_99"} <= specs.keys()
    with pytest.raises(ciel.ConfigError, match="no tool is named 'toool'"):
        ciel.Toolbox(tools=catalogue(1), config={"pinned_tools": ["toool"]})


def test_a_tool_describes_itself_from_the_callers_other_tools():
    def describe(tools):
        return " ".join(tool.name for tool in tools)

    script = Tool(ToolSpec("script"), lambda _: 1, describe=describe)
    secret = ciel.tool(lambda: 1, name="secret", roles=["boss"])
    with ciel.Toolbox(tools=[script, secret, *catalogue(1)]) as toolbox:
        assert toolbox.specs()[0].description == "tool_0"
        assert toolbox.tools(roles=["boss"])[0].spec.description == "secret tool_0"
    assert offered([script, *catalogue(100)])["script"].description == "tool_3"


def test_a_call_is_validated_against_the_full_schema():
    full = {"type": "object", "properties": {"size": {"type": "integer", "maximum": 5}}}
    tool = Tool(ToolSpec("cut", "", {"type": "object"}), lambda a: a, full_schema=lambda: full)
    with ciel.Toolbox(tools=[tool]) as toolbox:
        assert toolbox.call("cut", {"size": "4"}).output == {"size": 4}
        assert toolbox.call("cut", {"size": 6}).error_kind == "invalid_arguments"


def test_a_tool_lists_and_searches_only_its_callers_tools():
    @ciel.tool
    def look(ctx: ciel.Context) -> list:
        return [[t.name for t in tools] for tools in (ctx.tools(), ctx.search("about0 secret"))]

    secret = ciel.tool(lambda: 1, name="secret", roles=["boss"])
    with ciel.Toolbox(tools=[look, secret, *catalogue(1)]) as toolbox:
        assert toolbox.call("look").output == [["look", "tool_0"], ["tool_0"]]


def test_once_gives_a_later_attempt_the_first_value():
    values = iter([1, 2])
    seen = []

    @ciel.tool(idempotent=True, retries=1)
    def draw(ctx: ciel.Context) -> int:
        seen.append(ctx.once("number", next(values)))
        return 1 // (len(seen) - 1)

    assert ciel.Toolbox(tools=[draw]).call("draw").error is None
    assert seen == [1, 1]


def test_keyword_scores_follow_the_order_of_the_specs():
    scores = KeywordIndex([tool.spec for tool in catalogue(4)]).scores("about2")
    assert [score > 0 for score in scores] == [False, False, True, False]


def test_a_name_in_isolate_never_runs_in_this_process():
    with pytest.raises(ciel.ConfigError, match="in this process already"):
        ciel.Toolbox(toolsets=[ciel.Toolset("file")], config={"isolate": ["file"]})
    with pytest.raises(ciel.ConfigError, match="Did you mean 'file'"):
        ciel.Toolbox(toolsets=["file"], config={"isolate": ["fille"]})
