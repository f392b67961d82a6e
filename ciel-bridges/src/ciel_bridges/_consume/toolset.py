"""A toolset whose tools are those of an MCP server."""

import asyncio
import importlib
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, Unpack

import ciel
from ciel.runtime import Tool, ToolSpec
from ciel_bridges._consume.definition import Additions, Definition, settings_model
from ciel_bridges._extras import require
from ciel_bridges._tables import read, suggestion

if TYPE_CHECKING:
    from mcp import types

    from ciel_bridges._consume.link import Link

_log = logging.getLogger("ciel")


class ServerOptions(TypedDict, total=False):
    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]]
    env: Mapping[str, str]
    cwd: str | os.PathLike[str]
    url: str
    headers: Mapping[str, str]
    type: Literal["stdio", "http", "sse"]
    description: str
    prefix: str
    tools: Sequence[str]
    exclude: Sequence[str]
    timeout: float
    start_timeout: float


def mcp_toolset(name: str, **options: Unpack[ServerOptions]) -> ciel.Toolset:
    """The tools of an MCP server. The options are the keys of `[mcp.NAME]`.

    The server starts, or is connected to, once per tenant and on first use.
    """

    def blame(problem: str, *keys: str) -> Exception:
        return ciel.DefinitionError(": ".join([f"The MCP server {name!r}", *keys, problem]))

    return toolset_of(name, read(Definition, options, blame), Path.cwd())


def toolset_of(name: str, definition: Definition, folder: Path) -> ciel.Toolset:
    async def connect(settings: Additions, context: ciel.Context) -> AsyncIterator["Link"]:
        require("mcp")
        # The SDK takes about a second to import, and other tenants' calls share this loop.
        module = await asyncio.to_thread(importlib.import_module, f"{__package__}.link")
        own = definition.for_tenant(context.tenant_id, settings, folder)
        link = module.Link(name, own, folder)
        try:
            yield link
        finally:
            await link.close()

    server = ciel.Resource(connect)

    async def discover(link: Annotated[Any, server]) -> list[Tool]:
        tools = []
        for remote in _chosen(name, await link.list_tools(), definition):
            try:
                tools.append(_tool(remote, definition, server))
            except ciel.DefinitionError:
                _log.warning("%r of the MCP server %r has an unusable schema.", remote.name, name)
        return tools

    return ciel.Toolset(
        name,
        description=definition.description or f"The tools of the MCP server {name}.",
        settings=settings_model(definition),
        discover=discover,
    )


def _chosen(server: str, offered: "list[types.Tool]", definition: Definition) -> "list[types.Tool]":
    by_name = {tool.name: tool for tool in offered}
    wanted = by_name if definition.tools is None else definition.tools
    for name in wanted:
        if name not in by_name:
            raise ciel.ToolError(f"It has no tool {name!r}. {suggestion(name, list(by_name))}")
    excluded = {
        n if n in by_name else n.removeprefix(definition.prefix) for n in definition.exclude
    }
    # No error, because the server may offer that tool to other tenants only.
    for name in sorted(excluded - by_name.keys()):
        hint = suggestion(name, list(by_name))
        _log.warning("The MCP server %r has no tool %r to exclude. %s", server, name, hint)
    return [by_name[name] for name in wanted if name not in excluded]


def _tool(remote: "types.Tool", definition: Definition, server: ciel.Resource) -> Tool:
    hints = remote.annotations
    read_only = bool(hints and hints.read_only_hint)

    async def call(
        arguments: dict[str, Any], context: ciel.Context, link: Annotated[Any, server]
    ) -> Any:
        return await link.call(remote.name, arguments, context, read_only=read_only)

    description = remote.description or remote.title or ""
    return Tool(
        ToolSpec(definition.prefix + remote.name, description, remote.input_schema),
        call,
        timeout=definition.timeout,
        read_only=read_only,
        idempotent=bool(hints and hints.idempotent_hint),
    )
