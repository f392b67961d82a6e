"""The adapter for the OpenAI Agents SDK."""

import asyncio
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
from ciel.runtime import Tool, ToolSpec
from ciel_bridges._frameworks.adapter import Adapter, RolesOption, TextOption, parameters_of
from ciel_bridges._frameworks.openai_pausing import pausing_tool
from ciel_bridges._frameworks.pausing import is_sign_in_tool
from ciel_bridges._results import text_of


def for_openai_agents(
    toolbox: ciel.Toolbox,
    *,
    tenant_id: TextOption = None,
    user: TextOption = None,
    session_id: TextOption = None,
    roles: RolesOption = None,
    deps: Any = None,
    tenants: Iterable[str] | None = None,
    pause: bool = False,
) -> list[AgentsTool]:
    """Return tools for `Agent(tools=…)`. The caller's options may be functions of the run.

    An agent of that SDK has a fixed list, so the list has the tools of every role, and a run is
    offered only its caller's. Where `tenant_id` is a function, the list has the tools of all
    `tenants`, which by default are those in the config.

    With `pause=True`, a call that waits becomes one of the run's `interruptions`.

    Building the list starts those tenants' MCP servers. It includes hidden tools, so do not show it
    to users.
    """
    adapter = Adapter(toolbox, tenant_id, user, session_id, roles, deps, pause)
    distinct: dict[str, list[Tool]] = {}
    for tenant in _tenants(toolbox, tenants) if callable(tenant_id) else [tenant_id]:
        tools = toolbox.all_tools(tenant_id=tenant)
        if isinstance(user, str):
            tools += toolbox.all_tools(tenant_id=tenant, user=user)
        for tool in tools:
            namesakes = distinct.setdefault(tool.name, [])
            if all(tool.spec != other.spec for other in namesakes):
                namesakes.append(tool)
    listings = _SharedListings(adapter)
    return [
        _function_tool(tool, adapter, listings) for tools in distinct.values() for tool in tools
    ]


def _tenants(toolbox: ciel.Toolbox, given: Iterable[str] | None) -> Iterable[str | None]:
    if given is not None:
        return [given] if isinstance(given, str) else given
    if toolbox.plugins.ask("ciel_tenant_source"):
        raise ciel.TenantRequired(
            "A tenant source cannot list its tenants. Name them in tenants=, or build the tools "
            "for each run with a fixed tenant_id=."
        )
    return toolbox.config.tenants or [None]


class _SharedListings:
    """Lists a caller's tools once for all the `is_enabled` checks that a run makes together.

    Otherwise each `available` function would be asked once for every tool. Nothing is kept
    after a listing has ended, so the next turn gets a fresh one.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._running: dict[int, asyncio.Task[dict[str, ToolSpec]]] = {}

    async def specs_for(self, run: RunContextWrapper[Any]) -> dict[str, ToolSpec]:
        listing = self._running.get(id(run))
        if listing is None or listing.done():
            listing = self._running[id(run)] = asyncio.create_task(self._list(run))
            listing.add_done_callback(lambda _: self._running.pop(id(run), None))
        return await asyncio.shield(listing)

    async def _list(self, run: RunContextWrapper[Any]) -> dict[str, ToolSpec]:
        toolbox, caller = self._adapter.toolbox, self._adapter.listing_options(run)
        tools = await toolbox.atools(**caller)
        if self._adapter.pause:
            # The SDK leaves a run paused for good if the tool of its call is no longer enabled.
            toolsets = {tool.toolset for tool in tools}
            signed_out = await toolbox.aall_tools(tenant_id=caller["tenant_id"])
            tools += [t for t in signed_out if is_sign_in_tool(t) and t.toolset in toolsets]
        return {tool.name: tool.spec for tool in tools}


def _function_tool(tool: Tool, adapter: Adapter, listings: _SharedListings) -> FunctionTool:
    async def is_enabled(run: RunContextWrapper[Any], _: object) -> bool:
        return (await listings.specs_for(run)).get(tool.name) == tool.spec

    async def invoke(run: ToolContext[Any], arguments: str) -> Any:
        result = await adapter.toolbox.acall(
            tool.name, arguments, tool_call_id=run.tool_call_id, **adapter.call_options(run)
        )
        return _to_output(result)

    plain = FunctionTool(
        name=tool.spec.wire_name,
        description=tool.spec.description,
        params_json_schema=parameters_of(tool),
        on_invoke_tool=invoke,
        strict_json_schema=False,
        is_enabled=is_enabled,
    )
    return pausing_tool(plain, tool.name, adapter, _to_output) if adapter.pause else plain


def _to_output(result: ciel.ToolResult) -> Any:
    text = text_of(result)
    return [ToolOutputText(text=text), *map(_output, result.media)] if result.media else text


def _output(media: ciel.Media) -> ToolOutputImage | ToolOutputFileContent:
    url = f"data:{media.mime_type};base64,{media.to_dict()['data']}"
    if media.mime_type.startswith("image/"):
        return ToolOutputImage(image_url=url)
    extension = mimetypes.guess_extension(media.mime_type) or ""
    return ToolOutputFileContent(file_data=url, filename=f"result{extension}")
