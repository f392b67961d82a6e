"""The adapter for LangChain and LangGraph."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, overload

import pydantic
from langchain.agents.middleware import AgentMiddleware, ModelRequest, ToolCallRequest
from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool
from langgraph.runtime import get_runtime

import ciel
from ciel.runtime import Tool, run_sync
from ciel_bridges._frameworks.adapter import (
    Adapter,
    CallOptions,
    RolesOption,
    TextOption,
    parameters_of,
)
from ciel_bridges._frameworks.langchain_pausing import PausingCall
from ciel_bridges._frameworks.pausing import SIGN_IN_PREFIX, is_sign_in_tool
from ciel_bridges._results import text_of


@overload
def for_langchain(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: Callable[[Any], str | None],
    user: TextOption = None,
    session_id: TextOption = None,
    roles: RolesOption = None,
    deps: Any = None,
    pause: bool = False,
) -> AgentMiddleware[Any, Any]: ...
@overload
def for_langchain(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: str | None = None,
    user: TextOption = None,
    session_id: TextOption = None,
    roles: Callable[[Any], Iterable[str] | None],
    deps: Any = None,
    pause: bool = False,
) -> AgentMiddleware[Any, Any]: ...
@overload
def for_langchain(  # type: ignore[overload-overlap]
    toolbox: ciel.Toolbox,
    *,
    tenant_id: str | None = None,
    user: TextOption = None,
    session_id: TextOption = None,
    roles: Iterable[str] | None = None,
    deps: Callable[[Any], object],
    pause: bool = False,
) -> AgentMiddleware[Any, Any]: ...
@overload
def for_langchain(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: str | None = None,
    user: TextOption = None,
    session_id: TextOption = None,
    roles: Iterable[str] | None = None,
    deps: object = None,
    pause: bool = False,
) -> list[BaseTool]: ...
def for_langchain(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: TextOption = None,
    user: TextOption = None,
    session_id: TextOption = None,
    roles: RolesOption = None,
    deps: Any = None,
    pause: bool = False,
) -> list[BaseTool] | AgentMiddleware[Any, Any]:
    """Return tools for `create_agent(tools=…)`. The caller's options may be functions of the run.

    Where `tenant_id`, `roles` or `deps` is a function, the result is for
    `create_agent(middleware=[…])`, because only middleware can offer each run its own tools.

    With `pause=True`, a call that waits interrupts the graph, which needs a checkpointer.

    Resume with `True`, `False`, `{"type": "approve"}` or `{"type": "reject", "message": "…"}`.
    LangGraph stores any other value and then raises. To recover, resume with a valid value
    directly, as in `Command(resume=True)`, and not with a mapping of ids.
    """
    adapter = Adapter(toolbox, tenant_id, user, session_id, roles, deps, pause)
    if callable(tenant_id) or callable(adapter.roles) or callable(deps):
        return CielMiddleware(adapter)
    if callable(user):
        _refuse_conditional_tools(toolbox.all_tools(tenant_id=tenant_id))
        user = None
    tools = toolbox.tools(tenant_id=tenant_id, user=user, roles=adapter.roles, deps=deps)
    return [CielTool.of(tool, adapter) for tool in tools]


def _refuse_conditional_tools(tools: list[Tool]) -> None:
    for tool in tools:
        if tool.available:
            raise ciel.DefinitionError(
                f"The tool {tool.name!r} has available=, so one list cannot serve every user. "
                "Make tenant_id a function too, and pass the result in middleware=[…]."
            )


class CielTool(BaseTool):
    _adapter: Adapter = pydantic.PrivateAttr()

    @classmethod
    def of(cls, tool: Tool, adapter: Adapter) -> BaseTool:
        spec = tool.spec
        made = cls(
            name=spec.wire_name, description=spec.description, args_schema=parameters_of(tool)
        )
        made._adapter = adapter
        return made

    def _to_args_and_kwargs(self, tool_input: Any, tool_call_id: str | None) -> tuple[Any, Any]:
        # In one piece, so that a parameter may be named `config`, `run_manager` or `self`.
        return (tool_input, tool_call_id), {}

    def _run(self, arguments: Any, call_id: str | None) -> Any:
        toolbox = self._adapter.toolbox
        if self._adapter.pause:
            call = PausingCall(toolbox, self.name, arguments, call_id, self._call_options())
            return self._reply(run_sync(call.make()), call_id)
        result = toolbox.call(self.name, arguments, tool_call_id=call_id, **self._call_options())
        return self._reply(result, call_id)

    async def _arun(self, arguments: Any, call_id: str | None) -> Any:
        toolbox = self._adapter.toolbox
        if self._adapter.pause:
            call = PausingCall(toolbox, self.name, arguments, call_id, self._call_options())
            return self._reply(await call.make(), call_id)
        result = await toolbox.acall(
            self.name, arguments, tool_call_id=call_id, **self._call_options()
        )
        return self._reply(result, call_id)

    def _call_options(self) -> CallOptions:
        return self._adapter.call_options(get_runtime() if self._adapter.reads_the_run else None)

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


def _may_be_sign_in(request: ToolCallRequest) -> bool:
    return request.tool is None and request.tool_call["name"].startswith(SIGN_IN_PREFIX)


class CielMiddleware(AgentMiddleware[Any, Any]):
    """Adds the tools of the run's caller to each model request, and runs their calls."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    def wrap_model_call(self, request: ModelRequest[Any], handler: Callable[..., Any]) -> Any:
        tools = self._adapter.toolbox.tools(**self._adapter.listing_options(request.runtime))
        return handler(self._with_tools(request, tools))

    async def awrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        tools = await self._adapter.toolbox.atools(**self._adapter.listing_options(request.runtime))
        return await handler(self._with_tools(request, tools))

    def wrap_tool_call(self, request: ToolCallRequest, handler: Callable[..., Any]) -> Any:
        toolbox, caller = self._adapter.toolbox, self._adapter.listing_options(get_runtime())
        tools = toolbox.tools(**caller)
        if _may_be_sign_in(request):
            tools += filter(is_sign_in_tool, toolbox.all_tools(tenant_id=caller["tenant_id"]))
        return handler(self._with_called_tool(request, tools))

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[..., Awaitable[Any]]
    ) -> Any:
        toolbox, caller = self._adapter.toolbox, self._adapter.listing_options(get_runtime())
        tools = await toolbox.atools(**caller)
        if _may_be_sign_in(request):
            signed_out = await toolbox.aall_tools(tenant_id=caller["tenant_id"])
            tools += filter(is_sign_in_tool, signed_out)
        return await handler(self._with_called_tool(request, tools))

    def _with_tools(self, request: ModelRequest[Any], tools: list[Tool]) -> ModelRequest[Any]:
        ours = [CielTool.of(tool, self._adapter) for tool in tools]
        taken = {tool.name for tool in request.tools if isinstance(tool, BaseTool)}
        for name in taken.intersection(tool.name for tool in ours):
            raise ciel.DefinitionError(
                f"The agent and the toolbox both have a tool named {name!r}. Rename one."
            )
        return request.override(tools=[*request.tools, *ours])

    def _with_called_tool(self, request: ToolCallRequest, tools: list[Tool]) -> ToolCallRequest:
        for tool in tools:
            if tool.spec.wire_name == request.tool_call["name"]:
                return request.override(tool=CielTool.of(tool, self._adapter))
        return request
