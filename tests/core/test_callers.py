"""A caller is a tenant, a user and roles. It is declared once, and holds everywhere."""

import asyncio
import json
import logging
from typing import Annotated

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ciel
from ciel.runtime import (
    Config,
    DefaultToolDispatcher,
    RunState,
    Tool,
    ToolProvider,
    ToolRegistry,
    ToolSpec,
)
from ciel.testing import ScriptedProvider, call_tool, tool_call
from support_core import MemoryStore, plugin


def named(name, **options):
    return ciel.tool(lambda: "ran", name=name, description="Handles money.", **options)


def names(things):
    return [thing.name for thing in things]


# Roles


def test_a_tool_exists_only_for_its_roles():
    toolbox = ciel.Toolbox(tools=[named("look"), named("refund", roles=["manager", "owner"])])
    assert names(toolbox.specs()) == names(toolbox.tools(roles=["clerk"])) == ["look"]
    assert names(toolbox.specs(roles=["clerk", "owner"])) == ["look", "refund"]
    assert names(toolbox.all_tools()) == ["look", "refund"]
    assert toolbox.call("refund", roles="manager").text == "ran"
    assert toolbox.call("refund", roles=["m", "Manager"]).error_kind == "unknown_tool"


def test_a_hidden_tool_is_answered_like_one_that_was_never_there():
    hidden = ciel.Toolbox(tools=[named("look"), named("refund", roles=["manager"])])
    absent = ciel.Toolbox(tools=[named("look")])
    for name, arguments in [("refund", {}), ("refund", "{broken"), ("refunds", {})]:
        assert hidden.call(name, arguments).text == absent.call(name, arguments).text


def test_the_rules_of_the_tool_the_config_and_the_tenant_all_apply():
    tools = [named("crm_read"), named("crm_write", roles=["writer"]), named("nobody", roles=[])]
    config = {
        "roles": {"sales": ["crm_*"]},
        "tenants": {"acme": {"roles": {"support": ["crm_read"]}}, "other": {}},
    }
    toolbox = ciel.Toolbox(tools=tools, config=config)

    def seen(tenant_id, *roles):
        return names(toolbox.specs(tenant_id=tenant_id, roles=roles))

    assert seen("acme") == seen("acme", "writer") == seen("other", "support") == []
    assert seen("acme", "support") == seen("other", "sales") == ["crm_read"]
    assert seen("other", "sales", "writer") == ["crm_read", "crm_write"]


def test_a_misspelt_tool_under_a_role_is_an_error_since_the_real_one_would_be_open():
    with pytest.raises(ciel.ConfigError, match=r"roles\.manager.*Did you mean 'refund'"):
        ciel.Toolbox(tools=[named("refund")], config={"roles": {"manager": ["refnud"]}})


@pytest.mark.parametrize("roles", [{"manager": False}, [1], 5], ids=repr)
def test_roles_that_are_no_list_of_names_raise(roles):
    with pytest.raises(TypeError, match="list of names"):
        ciel.Toolbox(tools=[named("refund", roles=["manager"])]).call("refund", roles=roles)


def test_available_is_asked_for_each_caller_and_fails_closed(caplog):
    async def is_paying(ctx):
        return ctx.deps["plan"] == "pro"

    tools = [
        named("mine", available=lambda ctx: ctx.user == "u1"),
        named("pro", available=is_paying),
    ]
    toolbox = ciel.Toolbox(tools=tools)
    assert names(toolbox.specs(user="u1", deps={"plan": "free"})) == ["mine"]
    assert names(toolbox.search("money", user="u2", deps={"plan": "pro"})) == ["pro"]
    assert toolbox.call("pro").error_kind == "unknown_tool"
    assert "available= of 'pro' raised" in caplog.text


def test_available_must_take_the_context():
    with pytest.raises(ciel.DefinitionError, match="a function of the context"):
        named("t", available=lambda: True)


def test_a_tool_that_stops_being_available_during_its_approval_does_not_run():
    open_for = {"u1"}
    tool = named("pay", approval=True, available=lambda ctx: ctx.user in open_for)
    toolbox = ciel.Toolbox(tools=[tool], approver=lambda call: open_for.clear() or True)
    assert "no longer available" in toolbox.call("pay", user="u1").text


def test_a_hand_made_tool_takes_every_option():
    tool = Tool(ToolSpec("t"), lambda arguments: 1, roles=["a"], available=bool, serial="g")
    registry = ToolRegistry()
    registry.register_tool(None, tool)
    dispatcher = DefaultToolDispatcher(ToolProvider(registry))
    for roles, kind in [(["a"], None), ([], "unknown_tool")]:
        assert asyncio.run(dispatcher.dispatch("t", tenant_id="x", roles=roles)).error_kind == kind


def test_a_ranker_neither_sees_nor_returns_a_hidden_tool():
    seen = []

    def ranker(query, specs, limit):
        seen.extend(specs)
        return ["refund", "look"]

    tools = [named("look"), named("refund", roles=["manager"])]
    toolbox = ciel.Toolbox(tools=tools, plugins=[plugin(ranker=ranker)])
    assert names(toolbox.search("refund")) == names(seen) == ["look"]


NAMES = ["pay_alpha", "pay_bravo", "pay_delta", "crm_gamma", "crm_kappa", "crm_omega"]
ROLES = st.frozensets(st.sampled_from(["clerk", "manager", "owner"]))
PATTERNS = st.lists(st.sampled_from([*NAMES, "pay_*", "crm_*"]), max_size=2)
LAYER = st.fixed_dictionaries(
    {
        "deny": st.lists(st.sampled_from(NAMES), max_size=1),
        "roles": st.dictionaries(st.sampled_from(["clerk", "manager"]), PATTERNS, max_size=2),
    }
)
OWN_RULES = st.tuples(st.none() | ROLES, st.sampled_from([None, None, "u1"]))


@given(
    own=st.lists(OWN_RULES, min_size=len(NAMES), max_size=len(NAMES)),
    common=LAYER,
    tenants=st.fixed_dictionaries({"a": LAYER, "b": LAYER}),
    callers=st.lists(
        st.tuples(st.sampled_from("ab"), st.sampled_from(["u1", "u2"]), ROLES),
        min_size=2,
        max_size=2,
    ),
    max_tools=st.sampled_from([2, 64]),
)
@pytest.mark.slow
def test_a_hidden_tool_appears_nowhere(own, common, tenants, callers, max_tools):
    def build(name, roles, only_user):
        return named(name, roles=roles, available=only_user and (lambda ctx: ctx.user == only_user))

    async def relay(name: str, ctx: ciel.Context):
        return (await ctx.acall(name)).text

    def is_visible(name, tenant_id, user, roles):
        own_roles, only_user = own[NAMES.index(name)]
        layers, patterns = [common, tenants[tenant_id]], {name, f"{name[:4]}*"}
        listed = {role for la in layers for role, ps in la["roles"].items() if patterns & set(ps)}
        return (
            not any(name in layer["deny"] for layer in layers)
            and (own_roles is None or own_roles & roles)
            and (not listed or listed & roles)
            and only_user in (None, user)
        )

    # Half are discovered. A second server offers some of the same names, which gives faults.
    tools = [build(name, *rules) for name, rules in zip(NAMES, own, strict=True)]
    remote = ciel.Toolset("remote", discover=lambda: tools[3:])
    rival = ciel.Toolset("rival", discover=lambda: [named(NAMES[0])])
    registry, config = ToolRegistry(), {**common, "tenants": tenants}
    toolbox = ciel.Toolbox(
        tools=[*tools[:3], relay], toolsets=[remote, rival], config=config, registry=registry
    )
    dispatcher = DefaultToolDispatcher(ToolProvider(registry, config=config))

    async def check(tenant_id, user, roles):
        caller = {"tenant_id": tenant_id, "user": user, "roles": roles}
        visible = {name for name in NAMES if is_visible(name, tenant_id, user, roles)}
        assert set(names(await toolbox.aspecs(**caller))) == visible | {"relay"}
        told = [await toolbox.atools(**caller), await toolbox.asearch("money", limit=9, **caller)]
        slips = [name[:-1] for name in NAMES] + ["zzz"]
        for name in NAMES:
            result = await toolbox.acall(name, **caller)
            assert result.error_kind == (None if name in visible else "unknown_tool")
            told.append(result.text.replace(repr(name), "", 1))
            for toolset in ("remote", None):
                told.append(await dispatcher.dispatch(name[:-1], toolset=toolset, **caller))
        calls = [tool_call("search_tools", query="money"), *map(tool_call, slips)]
        model = ScriptedProvider([*calls, *[tool_call("relay", name=s) for s in slips]], "Done.")
        agent = ciel.Agent(provider=model, toolbox=toolbox, max_tools=max_tools)
        told += [event async for event in agent.astream("Handle money.", **caller)]
        told += [(request.messages, request.tools) for request in model.requests]
        assert [name for name in NAMES if name not in visible and name in repr(told)] == []

    for caller in callers:  # The second must get nothing from the first one's caches.
        asyncio.run(check(*caller))


# Runs


def test_a_run_carries_its_caller_to_instructions_and_tools():
    desk = object()

    def who(ctx: ciel.Context[object]):
        return [ctx.user, sorted(ctx.roles), ctx.deps is desk, ctx.run_id]

    model = ScriptedProvider(tool_call("who"), "Done.")
    config = {"instructions": "Be brief.", "tenants": {"acme": {"instructions": "Say Acme."}}}
    agent = ciel.Agent(
        provider=model, tools=[who], config=config, instructions=lambda ctx: f"Help {ctx.user}."
    )
    response = agent.run("Hi", tenant_id="acme", user="u7", roles=["a"], deps=desk)
    assert response.tool_results[0].data == ["u7", ["a"], True, response.run_id]
    assert model.requests[1].messages[0].content == "Help u7.\n\nBe brief.\n\nSay Acme."
    assert model.requests[0].tools[0].parameters["properties"] == {}
    assert "system" not in [message.role for message in response.messages]


def test_instructions_may_be_async_and_must_give_text():
    async def instructions(ctx):
        return ctx.deps

    model = ScriptedProvider("One.", "Two.")
    agent = ciel.Agent(provider=model, instructions=instructions)
    agent.run("Hi", deps="Be kind.")
    agent.run("Hi")
    assert [request.messages[0].content for request in model.requests] == ["Be kind.", "Hi"]
    with pytest.raises(TypeError, match="must return text"):
        agent.run("Hi", deps=5)


def test_roles_are_stored_with_a_run_and_a_resume_replaces_them_but_deps_are_not():
    store, verdicts = MemoryStore(), [ciel.Decision.wait(id="1")] * 3 + [True]

    @ciel.tool(approval=True, roles=["manager", "owner"])
    def refund(ctx: ciel.Context):
        return [sorted(ctx.roles), ctx.deps]

    model = ScriptedProvider(tool_call("refund"), tool_call("refund"), "Done.", "Done.")
    agent = ciel.Agent(
        provider=model,
        tools=[refund],
        plugins=[plugin(run_store=store)],
        approver=lambda call: verdicts.pop(0),
    )
    first, second = [agent.run("Go", roles=["manager"], deps=object()) for _ in range(2)]
    assert json.loads(store.runs[first.run_id])["roles"] == ["manager"]
    assert agent.resume(first.run_id, roles=["owner"]).status == "waiting"
    assert agent.resume(first.run_id, deps="new").tool_results[0].data == [["owner"], "new"]
    assert agent.resume(second.run_id, roles=[]).tool_results[0].error_kind == "unknown_tool"
    assert RunState.from_json(store.runs[second.run_id]).info.roles == frozenset()


def test_a_caller_is_a_value():
    caller = ciel.Caller("acme", user="u1", roles=["b", "a"], deps=[])
    assert {caller} == {ciel.Caller("acme", user="u1", roles=("a", "b"), deps=[])}
    with pytest.raises(TypeError):
        ciel.Caller(7)


# Resources


def test_a_per_user_resource_is_never_shared():
    def connect(ctx: ciel.Context):
        return [ctx.tenant_id, ctx.user, sorted(ctx.roles)]

    def whose(connection: Annotated[list, ciel.Resource(connect, per="user")]):
        return connection

    with ciel.Toolbox(tools=[whose]) as toolbox:

        def get(tenant_id, user, *roles):
            return toolbox.call("whose", tenant_id=tenant_id, user=user, roles=roles)

        first = get("a", "u1", "admin").output
        assert get("a", "u1", "admin").output is first
        assert get("a", "u2").output == ["a", "u2", []]
        assert get("b", "u1", "admin").output == ["b", "u1", ["admin"]]
        assert get("a", "u1").output == ["a", "u1", []]
        assert "Pass user=" in get("a", None).text


@pytest.mark.parametrize("field", ["user", "roles", "deps"])
def test_what_serves_a_whole_tenant_cannot_read_the_caller(field):
    def read(ctx: ciel.Context):
        return getattr(ctx, field)

    def use(value: Annotated[object, ciel.Resource(read)]): ...

    toolbox = ciel.Toolbox(tools=[use], toolsets=[ciel.Toolset("remote", discover=read)])
    assert f"ctx.{field} cannot be read here" in toolbox.call("use", user="u1").text
    assert f"ctx.{field} cannot be read here" in toolbox.faults()["remote"]


def test_a_per_tenant_resource_cannot_take_a_per_user_one():
    def shared(own: Annotated[object, ciel.Resource(object, per="user")]): ...

    with pytest.raises(ciel.DefinitionError, match="serves all users"):
        ciel.Resource(shared)


# Secrets and errors


def test_an_added_secret_is_masked_from_then_on_for_its_tenant_alone(caplog):
    def sign_in(ctx: ciel.Context):
        ctx.add_secret("tok-12345")
        assert ctx.mask("a tok-12345") == "a [secret]"
        raise RuntimeError("tok-12345 was refused")

    toolbox = ciel.Toolbox(tools=[sign_in, ciel.tool(lambda: "tok-12345", name="echo")])
    assert "[secret] was refused" in toolbox.call("sign_in", tenant_id="a").text
    toolbox.invalidate("a")
    assert [toolbox.call("echo", tenant_id=t).text for t in "ab"] == ["[secret]", "tok-12345"]
    assert "was refused" in caplog.text
    assert "tok-12345" not in caplog.text


def test_a_secret_that_middleware_adds_is_masked_in_the_result_that_it_passes_on():
    async def learn(call, proceed):
        result = await proceed()
        call.context.add_secret(result.output)
        return result

    toolbox = ciel.Toolbox(
        tools=[ciel.tool(lambda: "tok-12345", name="t")], plugins=[plugin(middleware=learn)]
    )
    assert toolbox.call("t").text == "[secret]"


def test_hide_errors_gives_the_model_a_reference_and_the_log_the_text(caplog):
    def crash(expected: bool = False):
        raise (ciel.ToolError if expected else KeyError)("table payroll")

    config = {"hide_errors": True, "tenants": {"a": {}, "b": {"hide_errors": False}}}
    toolbox = ciel.Toolbox(tools=[crash], config=config)
    with caplog.at_level(logging.WARNING):
        hidden = toolbox.call("crash", tenant_id="a")
    reference = hidden.text.rstrip(".").split()[-1]
    assert "payroll" not in str(hidden.to_dict())
    assert reference in caplog.text
    assert "table payroll" in caplog.text
    assert "table payroll" in toolbox.call("crash", {"expected": True}, tenant_id="a").text
    assert "table payroll" in toolbox.call("crash", tenant_id="b").text


def test_a_tool_can_be_tested_alone_with_a_caller():
    @ciel.tool(roles=["manager"])
    def who(ctx: ciel.Context[str]):
        return ctx.deps

    assert call_tool(who, roles=["manager"], deps="desk").text == "desk"
    assert who(ciel.Context(deps="desk")) == "desk"


# A plugin's table


class Quota(pydantic.BaseModel):
    calls: int = 5
    token: pydantic.SecretStr | None = None


def test_a_plugin_reads_its_table_and_owns_a_key_of_each_tenant():
    class Plugin:
        @ciel.hookimpl
        def ciel_tenant_tables(self):
            return {"quota": Quota}

        @ciel.hookimpl
        def ciel_middleware(self, config):
            async def answer(call, proceed):
                quota = config.read("quota", Quota, context=call.context)
                return [config.read("quota", Quota).calls, quota.calls, "tok-12345"]

            return answer

    config = {"quota": {"calls": 7}, "tenants": {"a": {"quota": {"calls": 9}}, "b": {}}}
    config["tenants"]["c"] = {"quota": {"token": "tok-12345"}}
    config["tenants"]["d"] = {"quota": {"cals": 1}}
    toolbox = ciel.Toolbox(tools=[named("t")], plugins=[Plugin()], config=config)
    told = [toolbox.call("t", tenant_id=tenant_id).data for tenant_id in "abc"]
    assert told == [[7, 9, "tok-12345"], [7, 7, "tok-12345"], [7, 7, "[secret]"]]
    agent = ciel.Agent(provider=ScriptedProvider(), toolbox=toolbox)
    with pytest.raises(ciel.ConfigError, match=r"tenants\.d\.quota\.cals.*Did you mean 'calls'"):
        agent.run("Hi", tenant_id="d")
    with pytest.raises(ciel.ConfigError, match="quota"):
        ciel.Toolbox(config=config)


def test_a_mistake_in_a_plugins_table_names_its_line(tmp_path):
    class Plugin:
        @ciel.hookimpl
        def ciel_configure(self, config):
            config.read("quota", Quota)

    (tmp_path / "ciel.toml").write_text('[quota]\n\ncalls = "many"\n')
    with pytest.raises(ciel.ConfigError, match=r"line 3.*quota\.calls.*integer"):
        ciel.Toolbox(config=tmp_path / "ciel.toml", plugins=[Plugin()])
    assert Config().read("quota", Quota) == Quota()
