"""An agent built by hand from the low-level API: a registry, a dispatcher and a provider.

MODEL chooses the model, as in quickstart.py.
"""

import asyncio
import os

from ciel.providers import load_provider
from ciel.runtime import ChatMessage, ChatRequest, DefaultToolDispatcher, ToolProvider
from ciel.runtime.tools import Tool, ToolRegistry, ToolResult, ToolSpec


def add(arguments, *, tool_call_id="", tenant_id=None) -> ToolResult:
    return ToolResult(id=tool_call_id, name="add", output={"sum": arguments["a"] + arguments["b"]})


spec = ToolSpec(
    name="add",
    description="Add two whole numbers.",
    parameters={
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    },
)
registry = ToolRegistry(default_toolset="default")
registry.register_tool("default", Tool(spec=spec, callable_=add), tenant_id="acme")
tools = ToolProvider(registry=registry)
dispatcher = DefaultToolDispatcher(provider=tools, default_toolset="default")


async def main() -> None:
    for tenant_id in ("acme", "globex"):
        result = await dispatcher.dispatch("add", {"a": 2, "b": 3}, tenant_id=tenant_id)
        print(f"{tenant_id:<8}{result.text}")

    model = load_provider(os.environ.get("MODEL", "local"))
    specs = tuple(await tools.specs(tenant_id="acme"))
    messages = [ChatMessage("user", "Use the tool to add 1234 and 4321.")]
    for _turn in range(5):
        reply = (await model.complete(ChatRequest(tuple(messages), specs))).choice.message
        if not reply.tool_calls:
            print(f"answer  {reply.content}")
            break
        results = await dispatcher.dispatch_all(reply.tool_calls, tenant_id="acme")
        print(*(f"result  {result.text}" for result in results), sep="\n")
        messages += [reply, *(result.to_message() for result in results)]
    await model.aclose()


asyncio.run(main())
