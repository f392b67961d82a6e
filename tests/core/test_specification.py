"""The facade and the low-level API, under the names that the specification fixes."""

import pytest

import ciel
from ciel.runtime import DefaultToolDispatcher, ToolProvider
from ciel.runtime.tools import Tool, ToolRegistry, ToolResult, ToolSpec


def test_a_decorated_function_is_still_a_function():
    @ciel.tool
    def take(names: list[str], limit: int | None = None) -> list:
        "Keep the first names."
        return names[:limit]

    assert take(["a", "b"], 1) == take.as_tool.callable_({"names": ["a"]}) == ["a"]
    assert (take.name, take.description, take.__name__) == ("take", "Keep the first names.", "take")
    assert isinstance(take.as_tool, Tool)
    assert take.as_tool.output_schema == {"type": "array", "items": {}}
    renamed = ciel.tool(name="first", description="Other words.")(take)
    assert (renamed.name, renamed.description) == ("first", "Other words.")


def add(arguments, *, tool_call_id="", tenant_id=None):
    total = arguments["a"] + arguments["b"]
    return ToolResult(id=tool_call_id, name="add", output={"total": total, "for": tenant_id})


def dispatcher(**options):
    registry = ToolRegistry(default_toolset="default")
    numbers = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
    spec = ToolSpec(name="add", description="Add.", parameters=numbers)
    registry.register_tool("default", Tool(spec=spec, callable_=add))
    registry.register_tool("other", Tool(spec, lambda arguments, context: context.user))
    provider = ToolProvider(registry=registry, **options)
    return DefaultToolDispatcher(provider=provider, default_toolset="default")


@pytest.mark.anyio
async def test_manual_dispatch():
    open_to_all = dispatcher(require_tenant_on_execution=False)
    result = await open_to_all.dispatch(
        name="add", arguments={"a": "2", "b": "3"}, tool_call_id="1"
    )
    assert (result.id, result.output["total"], result.text) == ("1", 5, '{"total":5,"for":null}')
    assert (await open_to_all.dispatch("add", toolset="other", user="u")).output == "u"
    assert (await open_to_all.dispatch("add", toolset="none")).error_kind == "unknown_tool"


@pytest.mark.anyio
async def test_a_tenant_is_required_by_default():
    with pytest.raises(ciel.TenantRequired):
        await dispatcher().dispatch(name="add", arguments={})
    calls = [{"id": "x", "name": "add", "arguments": {"a": n, "b": 1}} for n in (1, 2)]
    results = await dispatcher().dispatch_all(calls, tenant_id="acme")
    assert [r.output for r in results] == [{"total": n, "for": "acme"} for n in (2, 3)]
    assert results[0].id != results[1].id
