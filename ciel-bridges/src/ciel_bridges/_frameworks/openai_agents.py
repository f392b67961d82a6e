"""The OpenAI Agents SDK."""

import mimetypes
from collections.abc import Iterable
from typing import Any

from agents import (
    FunctionTool,
    RunContextWrapper,
    ToolOutputFileContent,
    ToolOutputImage,
    ToolOutputText,
)
from agents import Tool as AgentsTool
from agents.tool_context import ToolContext

import ciel
from ciel.runtime import Tool
from ciel_bridges._frameworks.entrance import Entrance, FromRun, parameters_of
from ciel_bridges._results import text_of


def for_openai_agents(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: FromRun = None,
    user: FromRun = None,
    session_id: FromRun = None,
    tenants: Iterable[str] | None = None,
) -> list[AgentsTool]:
    """Tools for `Agent(tools=…)`. The first three options may be functions of the run's context.

    An agent there has a fixed list. So where `tenant_id` is a function, the list has the tools of
    all `tenants` (by default, those in the config), and a run sees only its own tenant's.
    """
    entrance = Entrance(toolbox, tenant_id, user, session_id)
    distinct: dict[str, list[Tool]] = {}
    for tenant in _tenants(toolbox, tenants) if callable(tenant_id) else [tenant_id]:
        for tool in toolbox.tools(tenant_id=tenant):
            namesakes = distinct.setdefault(tool.name, [])
            if all(tool.spec != other.spec for other in namesakes):
                namesakes.append(tool)
    return [_function_tool(tool, entrance) for tools in distinct.values() for tool in tools]


def _tenants(toolbox: ciel.Toolbox, given: Iterable[str] | None) -> Iterable[str | None]:
    if given is not None:
        return [given] if isinstance(given, str) else given
    if toolbox.plugins.ask("ciel_tenant_source"):
        raise ciel.TenantRequired(
            "A tenant source cannot list its tenants. Name them in tenants=, or build the tools "
            "for each run with a fixed tenant_id=."
        )
    return toolbox.config.tenants or [None]


def _function_tool(tool: Tool, entrance: Entrance) -> FunctionTool:
    async def is_enabled(run: RunContextWrapper[Any], _: object) -> bool:
        return tool.spec in await entrance.toolbox.aspecs(tenant_id=entrance.tenant(run))

    async def invoke(run: ToolContext[Any], arguments: str) -> Any:
        result = await entrance.toolbox.acall(
            tool.name, arguments, tool_call_id=run.tool_call_id, **entrance.who(run)
        )
        text = text_of(result)
        return [ToolOutputText(text=text), *map(_output, result.media)] if result.media else text

    return FunctionTool(
        name=tool.spec.wire_name,
        description=tool.spec.description,
        params_json_schema=parameters_of(tool),
        on_invoke_tool=invoke,
        strict_json_schema=False,
        is_enabled=is_enabled,
    )


def _output(media: ciel.Media) -> ToolOutputImage | ToolOutputFileContent:
    url = f"data:{media.mime_type};base64,{media.to_dict()['data']}"
    if media.mime_type.startswith("image/"):
        return ToolOutputImage(image_url=url)
    extension = mimetypes.guess_extension(media.mime_type) or ""
    return ToolOutputFileContent(file_data=url, filename=f"result{extension}")
