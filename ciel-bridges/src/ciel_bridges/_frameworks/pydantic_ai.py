"""The adapter for Pydantic AI."""

from typing import Any

from pydantic_ai import BinaryContent, RunContext, ToolReturn
from pydantic_ai.exceptions import ToolFailed
from pydantic_ai.tools import ToolAnnotations, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, ToolsetTool
from pydantic_core import SchemaValidator, core_schema

import ciel
from ciel.runtime import Tool
from ciel_bridges._frameworks import pydantic_pausing
from ciel_bridges._frameworks.adapter import Adapter, RolesOption, TextOption, parameters_of
from ciel_bridges._results import text_of

_LEFT_TO_THE_TOOLBOX = SchemaValidator(core_schema.any_schema())


def for_pydantic_ai(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: TextOption = None,
    user: TextOption = None,
    session_id: TextOption = None,
    roles: RolesOption = None,
    deps: Any = None,
    pause: bool = False,
) -> AbstractToolset[Any]:
    """Return a toolset for `Agent(toolsets=…)`. The caller's options may be functions of the run.

    With `pause=True`, a call that waits ends the run with `DeferredToolRequests`.
    """
    return CielToolset(Adapter(toolbox, tenant_id, user, session_id, roles, deps, pause))


class CielToolset(AbstractToolset[Any]):
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    @property
    def id(self) -> str | None:
        return None

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = []
        if self._adapter.pause:
            await pydantic_pausing.close_rejected_calls(self._adapter, ctx)
            tools = await pydantic_pausing.awaited_sign_in_tools(self._adapter, ctx)
        tools += await self._adapter.toolbox.atools(**self._adapter.listing_options(ctx))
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
        if self._adapter.pause:
            result = await pydantic_pausing.call_or_pause(self._adapter, ctx, name, tool_args)
        else:
            result = await self._adapter.toolbox.acall(
                name, tool_args, tool_call_id=ctx.tool_call_id, **self._adapter.call_options(ctx)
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
