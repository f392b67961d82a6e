"""Pydantic AI."""

from typing import Any

from pydantic_ai import BinaryContent, RunContext, ToolReturn
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.tools import ToolAnnotations, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

import ciel
from ciel.runtime import Tool
from ciel_bridges._frameworks.entrance import Entrance, FromRun, parameters_of
from ciel_bridges._results import text_of

_LEFT_TO_THE_TOOLBOX = SchemaValidator(core_schema.any_schema())


def for_pydantic_ai(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: FromRun = None,
    user: FromRun = None,
    session_id: FromRun = None,
) -> AbstractToolset[Any]:
    """A toolset for `Agent(toolsets=[…])`. Each option may be a function of the `RunContext`."""
    return CielToolset(Entrance(toolbox, tenant_id, user, session_id))


class CielToolset(AbstractToolset[Any]):
    def __init__(self, entrance: Entrance) -> None:
        self._entrance = entrance

    @property
    def id(self) -> str | None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await self._entrance.toolbox.atools(tenant_id=self._entrance.tenant(ctx))
        return {
            tool.spec.wire_name: ToolsetTool(
                toolset=self,
                tool_def=_definition(tool),
                max_retries=ctx.max_retries,
                args_validator=_LEFT_TO_THE_TOOLBOX,
            )
            for tool in tools
        }

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        result = await self._entrance.toolbox.acall(
            name, tool_args, tool_call_id=ctx.tool_call_id, **self._entrance.who(ctx)
        )
        if result.error is not None:
            raise ToolFailed(text_of(result))  # Unlike ModelRetry, it never ends the run.
        files = [BinaryContent(media.data, media_type=media.mime_type) for media in result.media]
        return ToolReturn(result.text, content=files) if files else result.text


def _definition(tool: Tool) -> ToolDefinition:
    return ToolDefinition(
        name=tool.spec.wire_name,
        description=tool.spec.description,
        parameters_json_schema=parameters_of(tool),
        annotations=ToolAnnotations(read_only=tool.read_only, idempotent=tool.idempotent),
    )
