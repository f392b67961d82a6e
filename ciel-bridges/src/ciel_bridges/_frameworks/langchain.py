"""LangChain and LangGraph."""

from collections.abc import Awaitable, Callable
from typing import Any, overload

import pydantic
from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.runtime import get_runtime

import ciel
from ciel.runtime import Tool
from ciel_bridges._frameworks.entrance import Entrance, FromRun, Who, parameters_of
from ciel_bridges._results import text_of


@overload
def for_langchain(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: str | None = None,
    user: FromRun = None,
    session_id: FromRun = None,
) -> list[BaseTool]: ...
@overload
def for_langchain(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: Callable[[Any], str | None],
    user: FromRun = None,
    session_id: FromRun = None,
) -> AgentMiddleware[Any, Any]: ...
def for_langchain(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: FromRun = None,
    user: FromRun = None,
    session_id: FromRun = None,
) -> list[BaseTool] | AgentMiddleware[Any, Any]:
    """Tools for `create_agent(tools=…)`. Each option may be a function of the run's `Runtime`.

    Where `tenant_id` is a function, the result is for `create_agent(middleware=[…])`: only
    middleware can show each run a list of its own.
    """
    entrance = Entrance(toolbox, tenant_id, user, session_id)
    if callable(tenant_id):
        return CielMiddleware(entrance)
    return [CielTool.of(tool, entrance) for tool in toolbox.tools(tenant_id=tenant_id)]


class CielTool(BaseTool):
    _entrance: Entrance = pydantic.PrivateAttr()

    @classmethod
    def of(cls, tool: Tool, entrance: Entrance) -> BaseTool:
        spec = tool.spec
        made = cls(
            name=spec.wire_name, description=spec.description, args_schema=parameters_of(tool)
        )
        made._entrance = entrance
        return made

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> tuple[Any, Any]:
        # In one piece, so that a parameter may be named `config`, `run_manager` or `self`.
        return (tool_input, tool_call_id), {}

    def _run(self, arguments: Any, call_id: str | None) -> Any:
        toolbox = self._entrance.toolbox
        result = toolbox.call(self.name, arguments, tool_call_id=call_id, **self._who())
        return self._reply(result, call_id)

    async def _arun(self, arguments: Any, call_id: str | None) -> Any:
        toolbox = self._entrance.toolbox
        result = await toolbox.acall(self.name, arguments, tool_call_id=call_id, **self._who())
        return self._reply(result, call_id)

    def _who(self) -> Who:
        entrance = self._entrance
        in_a_run = any(map(callable, (entrance.tenant_id, entrance.user, entrance.session_id)))
        return entrance.who(get_runtime() if in_a_run else None)

    def _reply(self, result: ciel.ToolResult, call_id: str | None) -> Any:
        content: Any = text_of(result)
        if result.media:
            content = [{"type": "text", "text": content}, *map(_block, result.media)]
        if call_id is None:
            return content
        status = "success" if result.error is None else "error"
        return ToolMessage(content, tool_call_id=call_id, name=self.name, status=status)


def _block(media: ciel.Media) -> dict[str, str]:
    kind = media.mime_type.partition("/")[0]
    return {
        "type": kind if kind in ("image", "audio", "video") else "file",
        "base64": media.to_dict()["data"],
        "mime_type": media.mime_type,
    }


class CielMiddleware(AgentMiddleware[Any, Any]):
    """Adds the run's tenant's tools to each model request, and runs their calls."""

    def __init__(self, entrance: Entrance) -> None:
        self._entrance = entrance

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        tools = self._entrance.toolbox.tools(tenant_id=self._entrance.tenant(request.runtime))
        return handler(self._offering(request, tools))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        tenant_id = self._entrance.tenant(request.runtime)
        tools = await self._entrance.toolbox.atools(tenant_id=tenant_id)
        return await handler(self._offering(request, tools))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        tools = self._entrance.toolbox.tools(tenant_id=self._entrance.tenant(get_runtime()))
        return handler(self._routed(request, tools))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        tools = await self._entrance.toolbox.atools(tenant_id=self._entrance.tenant(get_runtime()))
        return await handler(self._routed(request, tools))

    def _offering(self, request: ModelRequest[Any], tools: list[Tool]) -> ModelRequest[Any]:
        ours = [CielTool.of(tool, self._entrance) for tool in tools]
        taken = {tool.name for tool in request.tools if isinstance(tool, BaseTool)}
        for name in taken.intersection(tool.name for tool in ours):
            raise ciel.DefinitionError(
                f"The agent and the toolbox both have a tool named {name!r}. Rename one."
            )
        return request.override(tools=[*request.tools, *ours])

    def _routed(self, request: ToolCallRequest, tools: list[Tool]) -> ToolCallRequest:
        for tool in tools:
            if tool.spec.wire_name == request.tool_call["name"]:
                return request.override(tool=CielTool.of(tool, self._entrance))
        return request
