"""A toolset whose tools are those of an MCP server."""

import asyncio
import functools
import importlib
import logging
import os
import weakref
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, Unpack

import ciel
from ciel.runtime import ThreadPool, Tool, ToolList, did_you_mean, read_table
from ciel_bridges._consume.changes import ListChanges
from ciel_bridges._consume.config import Server, ServerConfig, TenantSettings, settings_model
from ciel_bridges._consume.tools import ToolBuilder
from ciel_bridges._consume.users import UserConnections

if TYPE_CHECKING:
    from ciel_bridges._consume.connection import McpConnection
    from ciel_bridges._consume.listing import RemoteList
    from ciel_sandbox import IsolationSettings

_LONGEST_PROBLEM = 200
_MOST_HINTS = 10

_log = logging.getLogger("ciel")
_importer = ThreadPool(1, name="ciel-mcp-import")  # The host may have filled the loop's executor.


class ServerOptions(TypedDict, total=False):
    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]]
    env: Mapping[str, str]
    cwd: str | os.PathLike[str]
    url: str
    headers: Mapping[str, str]
    connection: str
    type: Literal["stdio", "http", "sse"]
    description: str
    prefix: str
    tools: Sequence[str]
    exclude: Sequence[str]
    timeout: float
    start_timeout: float


def mcp_toolset(name: str, **options: Unpack[ServerOptions]) -> ciel.Toolset:
    """Return the tools of an MCP server as a toolset. The options are the keys of `[mcp.NAME]`.

    Each tenant gets one connection, which opens on first use and serves every event loop. While
    the server is down, its tools are missing and `Toolbox.faults` says why.

    The model reads a result's text and media, and also its structured content unless the text says
    the same. `data` is the structured content if the text is just its JSON. Otherwise `data` is the
    text, and a result without media has its structure in `metadata["structured_content"]`.

    The server's calls form one `serial` group. If the server is Ciel and waits for an approval of
    its own, your run waits too, so resume it after that decision. Under `hide_errors`, the model
    still reads a result with `isError`, because a server words it for the model.

    A server that is idle for five minutes is stopped, and loses whatever it held in memory.
    """

    def error(problem: str, *keys: str) -> Exception:
        return ciel.DefinitionError(": ".join([f"The MCP server {name!r}", *keys, problem]))

    return toolset_of(name, read_table(ServerConfig, options, error), Path.cwd())


def toolset_of(
    name: str,
    config: ServerConfig,
    folder: Path,
    isolation_for: "Callable[[str | None], IsolationSettings] | None" = None,
) -> ciel.Toolset:
    """Return the toolset of a server that the operator has configured."""

    def server_for(tenant_id: str | None, settings: TenantSettings) -> Server:
        server = Server(name, config.for_tenant(tenant_id, settings, folder), folder)
        return server.isolated(isolation_for(tenant_id)) if isolation_for else server

    return build_toolset(
        name,
        settings_model(name, config, folder),
        server_for,
        description=config.description,
        account=config.account,
        isolated=isolation_for is not None,
    )


def build_toolset(
    name: str,
    settings: type[ciel.Settings],
    server_for: Callable[[str | None, Any], Server],
    *,
    description: str = "",
    account: ciel.Connection | None = None,
    isolated: bool = False,
) -> ciel.Toolset:
    """Return a toolset that connects to `server_for(tenant_id, settings)`.

    With an `account`, it lists and calls the server with each user's own token.
    """
    # A caller's list keeps its entry, so that it hears from a connection that opens later.
    changes = weakref.WeakValueDictionary[tuple[str | None, str | None], ListChanges]()

    async def connect(
        own: Any, context: ciel.Context
    ) -> AsyncIterator["McpConnection | UserConnections"]:
        tenant_id, loop = context.tenant_id, asyncio.get_running_loop()
        server = server_for(tenant_id, own)
        # The SDK takes about a second to import, and other tenants' calls share this loop.
        new_connection = await _importer.run(_import_connection, server)

        def connection_of(user: str | None) -> "McpConnection":
            return new_connection(
                server, changes.setdefault((tenant_id, user), ListChanges()), loop
            )

        opened = UserConnections(connection_of) if account else connection_of(None)
        try:
            yield opened
        finally:
            await opened.close()

    connect.__annotations__["own"] = settings  # The core fills it by its type.
    # With any_loop, the server stays up under a host that makes a loop for each request.
    resource = ciel.Resource(connect, any_loop=True)

    async def discover(connection: Annotated[Any, resource], context: ciel.Context) -> ToolList:
        return await _list_tools(connection, None, builder, context)

    async def discover_as_user(
        users: Annotated[Any, resource], token: Annotated[str, account], context: ciel.Context
    ) -> ToolList:
        with users.of(context.user) as connection:
            return await _list_tools(connection, token, builder, context)

    toolset = ciel.Toolset(
        name,
        description=description or f"The tools of the MCP server {name}.",
        settings=settings,
        discover=discover_as_user if account else discover,
        isolated=isolated,
    )
    builder = ToolBuilder(toolset, functools.partial(_callable_of, resource, account))
    return toolset


def broken_toolset(name: str, problem: str, *, isolated: bool) -> ciel.Toolset:
    """Return a toolset that has only a fault, for an imported server that cannot be used."""

    async def discover() -> list[Tool]:
        raise ciel.ToolError(problem)

    return ciel.Toolset(
        name,
        description=f"The tools of the MCP server {name}.",
        settings=TenantSettings,
        discover=discover,
        isolated=isolated,
    )


def _import_connection(server: Server) -> "type[McpConnection]":
    from ciel_bridges._consume.connection import McpConnection

    if server.isolation:
        importlib.import_module(f"{__package__}.sandboxed")
    if server.allow_private is not None:
        importlib.import_module(f"{__package__}.guarded")
    return McpConnection


def _callable_of(
    resource: ciel.Resource, account: ciel.Connection | None, name: str, read_only: bool
) -> Callable[..., Any]:
    async def call(
        arguments: dict[str, Any], context: ciel.Context, connection: Annotated[Any, resource]
    ) -> Any:
        return await connection.call(name, arguments, context, read_only=read_only)

    async def call_as_user(
        arguments: dict[str, Any],
        context: ciel.Context,
        users: Annotated[Any, resource],
        token: Annotated[str, account],
    ) -> Any:
        with users.of(context.user) as connection:
            return await connection.call(name, arguments, context, read_only=read_only, token=token)

    return call_as_user if account else call


async def _list_tools(
    connection: "McpConnection", token: str | None, builder: ToolBuilder, context: ciel.Context
) -> ToolList:
    server = connection.server

    def warn(problem: str) -> None:
        _log.warning("%s", context.mask(f"The MCP server {server.name!r} {problem}"))

    found = await connection.list_tools(token)
    tools, faults = [], list(found.faults)
    for remote_name in _select(found, server.config, faults.append, warn):
        problem = found.unusable.get(remote_name)
        try:
            if problem is None:
                tools.append(builder.build(found.tools[remote_name], server))
        except Exception as error:  # A schema can be wrong in ways that the core has not met.
            problem = str(error).partition("\n")[0][:_LONGEST_PROBLEM].rstrip(".")
        if problem is not None:
            name = (server.config.prefix + remote_name)[:_LONGEST_PROBLEM]
            faults.append(f"Its tool {name!r} is left out: {problem}.")
        await asyncio.sleep(0)  # Compiling thousands of schemas must not hold the loop.
    return ToolList(
        tools,
        faults=faults,
        is_outdated=connection.changes.watch(found.changes_seen, is_cut_short=found.is_cut_short),
        is_complete=not (faults or found.may_change),
    )


def _select(
    found: "RemoteList",
    config: ServerConfig,
    add_fault: Callable[[str], None],
    warn: Callable[[str], None],
) -> list[str]:
    """Apply the keys `tools` and `exclude` to the names that a server offers."""
    offered, prefix = found.tools, config.prefix
    wanted = dict.fromkeys(offered if config.tools is None else config.tools)
    missing = sorted(wanted.keys() - offered.keys())
    for name in missing[:_MOST_HINTS]:  # Each hint compares the name with every other one.
        # The core removes restricted names from a fault, and knows them with their prefix.
        hint = did_you_mean(prefix + name, [prefix + known for known in offered])
        advice = " Write names in tools without the prefix." if prefix else ""
        add_fault(f"It has no tool {prefix + name!r}, which the key tools asks for.{hint}{advice}")
    if len(missing) > _MOST_HINTS:
        add_fault(f"It lacks {len(missing) - _MOST_HINTS} more of the tools that are asked for.")
    excluded = {name if name in offered else name.removeprefix(prefix) for name in config.exclude}
    # This is no fault, because the server may offer that tool to other tenants only.
    for name in sorted(excluded - offered.keys())[:_MOST_HINTS]:
        warn(f"has no tool {name!r} to exclude.{did_you_mean(name, offered, or_list=True)}")
    return [name for name in wanted if name in offered and name not in excluded]
