"""Reading a server's list of tools, so that a wrong tool or page costs only itself."""

import asyncio
import json
from typing import Any

import attrs
from mcp import Client, types
from mcp.shared.inbound import find_invalid_x_mcp_header

import ciel
from ciel_bridges._consume.exchange import Exchange
from ciel_bridges._consume.limits import Limits
from ciel_bridges._consume.session import Session, announces_changes, is_modern

MAX_PAGES = 1000


class _TooMuch(ciel.ToolError):
    """The list is over a limit, so reading it again would not help."""


@attrs.define
class RemoteList:
    """What a server offers.

    Attributes:
        tools: Each tool as the server wrote it, by name.
        unusable: Why a tool cannot be used, by name.
        faults: Whatever else went wrong.
        is_cut_short: A page could not be read, though a further attempt might read it.
        may_change: The server says that it adds or removes tools.
        changes_seen: The number of changes that had been announced when the reading began.
        size: The characters of the tools and cursors so far, if there is a limit on them.
    """

    tools: dict[str, dict[str, Any]] = attrs.Factory(dict)
    unusable: dict[str, str] = attrs.Factory(dict)
    faults: list[str] = attrs.Factory(list)
    is_cut_short: bool = False
    may_change: bool = False
    changes_seen: int = 0
    size: int = 0


async def read_list(session: Session, client: Client, seconds: float, limits: Limits) -> RemoteList:
    """Read every page. It raises only if no tool has been read, or a token is refused."""
    found = RemoteList(may_change=announces_changes(client))
    if client.server_capabilities.tools is None:
        return found
    try:
        async with asyncio.timeout(seconds):
            await _read_pages(session, client, found, limits)
    except Exception as error:
        if not found.tools or isinstance(error, ciel.TokenRejected):
            raise
        found.is_cut_short = not isinstance(error, _TooMuch)
        found.faults.append(f"The rest of its list is missing. {session.explain(error)}")
    if is_modern(client):
        for name, tool in found.tools.items():
            if problem := find_invalid_x_mcp_header(tool.get("inputSchema")):
                found.unusable[name] = problem  # The protocol demands that it is left out.
            await asyncio.sleep(0)
    found.faults = list(dict.fromkeys(found.faults))
    return found


async def _read_pages(session: Session, client: Client, found: RemoteList, limits: Limits) -> None:
    cursor: str | None = None
    cursors: set[str] = set()
    for number in range(1, MAX_PAGES + 1):
        exchange, known = Exchange(), len(found.tools)
        try:
            with session.exchanges.recording(exchange):
                page = await client.list_tools(cursor=cursor)
        except Exception:
            if exchange.rejection:
                raise exchange.rejection from None
            if cursor == "" and exchange.error_code == types.INVALID_PARAMS:
                return
            raise
        _add_page(found, (exchange.result or {}).get("tools"), number, limits)
        # An empty cursor is a cursor. Some servers mean the end by it, and then refuse it or
        # start again from the first page.
        if (cursor := page.next_cursor) is None:
            return
        if cursor in cursors and len(found.tools) == known:
            if "" not in cursors:
                found.faults.append("Its list repeats a page, so later tools may be missing.")
            return
        _count(found, cursor, limits)
        cursors.add(cursor)
    raise ciel.ToolError(f"Its list has over {MAX_PAGES:,} pages.")


def _count(found: RemoteList, kept: object, limits: Limits) -> None:
    if limits.list_size:
        found.size += len(json.dumps(kept, ensure_ascii=False))
        if found.size > limits.list_size:
            raise _TooMuch(f"Its list has over {limits.list_size:,} characters.")


def _add_page(found: RemoteList, tools: object, number: int, limits: Limits) -> None:
    if not isinstance(tools, list):
        found.faults.append(f"Page {number} of its list has no list of tools.")
        return
    if limits.list_size and len(tools) > limits.tools:
        tools = tools[: limits.tools + 1]  # The loop that reads them is shared with other tenants.
    for tool in tools:
        _count(found, tool, limits)
        match tool:
            case {"name": str(name)} if name.strip():
                if name not in found.tools and len(found.tools) == limits.tools:
                    raise _TooMuch(f"It has over {limits.tools:,} tools.")
                if found.tools.setdefault(name, tool) != tool:
                    found.unusable[name] = "the server lists two different tools of this name"
            case _:
                fault = f"A tool on page {number} has no name, so it is left out."
                if fault not in found.faults[-1:]:
                    found.faults.append(fault)
