"""What the model is shown of the tools, and that it is shown only the caller's."""

import ast

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ciel
import ciel_code
from ciel.runtime import Tool, ToolSpec
from ciel.testing import ScriptedProvider, tool_call


def echo(name, *parameters, description=""):
    schema = {"type": "object", "properties": {p: {"type": "integer"} for p in parameters}}
    return Tool(ToolSpec(name, description, schema), lambda arguments: [name, arguments])


def description(toolbox, **caller):
    return next(spec for spec in toolbox.specs(**caller) if spec.name == "run_code").description


def test_stubs_have_types(shop):
    text = description(shop.toolbox())
    assert 'Order = TypedDict("Order", {"id": int, "customer": str, "cents": int, "coupon"' in text
    assert 'status: Literal["open", "paid"] = "open") -> list[Order]:\n    ...  # List' in text
    assert "Python 3.14" in text
    assert "run_code(" not in text


def test_names_that_python_cannot_write(shop):
    tools = echo("get-user", "from", "from_", "X-Id"), echo("list"), echo("3d.view", "é")
    code = "[await get_user(from__0=1, from_=2, X_Id=3), await list_(), await n3d_view(e=4)]"
    assert shop.run(code, *tools).data == [
        ["get-user", {"from": 1, "from_": 2, "X-Id": 3}],
        ["list", {}],
        ["3d.view", {"é": 4}],
    ]


def test_a_name_that_two_tools_would_share_reaches_neither(shop):
    tools = echo("get-user"), echo("get_user")
    error = shop.run("await get_user()", *tools).error
    first, second = error.partition("Write ")[2].partition(".")[0].split(" or ")
    assert shop.run(f"[await {first}(), await {second}()]", *tools).data == [
        ["get-user", {}],
        ["get_user", {}],
    ]


@pytest.mark.parametrize("type_check", [True, False])
def test_a_tool_of_another_role_is_unknown(shop, type_check):
    toolbox = shop.toolbox(type_check=type_check)

    def run(code, **caller):
        return toolbox.call("run_code", {"code": code}, **caller).text

    assert run("await payroll()", roles=["manager"]) == "7"
    assert "def payroll" in description(toolbox, roles=["manager"])
    assert "payroll" not in description(toolbox)
    assert "payroll" not in run("await payrol()") + run("await find_tools('read salaries')")
    assert run("await payroll()") == run("await zzyzxqq()").replace("zzyzxqq", "payroll")


@pytest.mark.parametrize("name", ["payroll", "run_code"])
def test_the_host_does_not_trust_the_prelude(shop, name):
    result = shop.run(f"await _ciel_host('{name}', '{{}}')", type_check=False)
    assert "not one of its tools" in result.error


def test_a_prefixed_run_code_cannot_be_called_either():
    with ciel.Toolbox(toolsets=[ciel_code.toolset.prefixed("py_")]) as toolbox:
        assert "not defined" in toolbox.call("py_run_code", {"code": "py_run_code(code='1')"}).error


def test_a_large_catalogue_is_searched_from_a_script():
    tools = [echo(f"tool_{n}", "a", description=f"Handle thing{n}. " * 20) for n in range(500)]
    model = ScriptedProvider(
        tool_call("run_code", code="await find_tools('thing321')"),
        tool_call("run_code", code="await tool_321(a=1)"),
        "Done.",
    )
    with ciel.Agent(provider=model, tools=tools, toolsets=["code"]) as agent:
        found, called = agent.run("Use thing7.").tool_results
        everything = description(agent.toolbox)
    offered = [next(s for s in r.tools if s.name == "run_code") for r in model.requests]
    assert "def tool_7(" in offered[0].description
    assert offered[0] == offered[2]  # A vendor's prompt cache stays warm.
    assert found.text.startswith("async def tool_321(*, a: int = ...) -> Any:")
    assert called.data == ["tool_321", {"a": 1}]
    assert len(everything) < 10_000
    assert everything.endswith(" more.")


TEXT = st.text("ab_-\"'\\\n\r\x00 #é\u2028😀9", max_size=6) | st.sampled_from(
    ["from", "Any", "None"]
)
KINDS = st.sampled_from(["string", "integer", "null", "array", "object", ["string", "null"]])
SCHEMAS = st.recursive(
    st.booleans()
    | st.just({"$ref": "#"})
    | st.fixed_dictionaries({"enum": st.lists(TEXT | st.integers() | st.none(), min_size=1)}),
    lambda inner: st.fixed_dictionaries(
        {"type": KINDS},
        optional={
            "title": TEXT,
            "description": TEXT,
            "default": TEXT,
            "items": inner,
            "anyOf": st.lists(inner, min_size=1, max_size=2),
            "properties": st.dictionaries(TEXT, inner, max_size=3),
        },
    ),
    max_leaves=6,
)


@settings(max_examples=20)
@given(TEXT.filter(str.strip), TEXT, st.dictionaries(TEXT, SCHEMAS, max_size=3))
def test_any_schema_gives_a_stub_that_is_only_a_stub(name, text, properties):
    schema = {"type": "object", "properties": properties}
    tool = Tool(ToolSpec(name, text, schema), lambda arguments: 1)
    with ciel.Toolbox(tools=[tool], toolsets=["code"]) as toolbox:
        *classes, function = ast.parse(description(toolbox).split("```python")[1][:-3]).body
        assert all(isinstance(statement, ast.Assign) for statement in classes)
        assert len(function.args.kwonlyargs) == len(properties)
        assert toolbox.call("run_code", {"code": f"await {function.name}()"}).data == 1
