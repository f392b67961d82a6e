"""Which tools a model is offered when a tenant has too many to offer them all."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import attrs
from pydantic import Field

from ciel._agent.state import RunState
from ciel._dispatch.engine import Engine
from ciel._setup.catalog import Catalog
from ciel._tools.decorator import tool
from ciel._tools.tool import Tool
from ciel._values.chat import ChatMessage
from ciel._values.context import Context
from ciel._values.spec import ToolSpec

MOST_SUGGESTED = 16
MOST_FOUND = 8
_LISTED = re.compile(r"(?m)^- ([\w-]+):")


class Offer:
    """Offers `search_tools`, the best matches for the prompt, and what the conversation found.

    What it found is read back from the messages, so it lasts wherever the history goes.
    """

    def __init__(self, engine: Engine, max_tools: int) -> None:
        if max_tools < 2:
            raise ValueError("max_tools must be at least 2: one to search with and one to find.")
        self._engine = engine
        self._max_tools = max_tools
        self._search_tool: Tool | None = None

    def search_tool(self, catalog: Catalog) -> Tool | None:
        """The tool to search with, if this catalog needs one."""
        if len(catalog.tools) <= self._max_tools:
            return None
        search = self._search_tool = (
            self._search_tool or tool(self.search_tools, read_only=True).as_tool
        )
        while catalog.find(search.name):  # The tenant has a tool of that name.
            search = attrs.evolve(
                search, spec=attrs.evolve(search.spec, name=f"ciel_{search.name}")
            )
        return search

    async def suggest(self, catalog: Catalog, messages: Sequence[ChatMessage]) -> tuple[str, ...]:
        if len(catalog.tools) <= self._max_tools:
            return ()
        limit = min(MOST_SUGGESTED, self._max_tools // 2)
        *earlier, prompt = [message.content for message in messages if message.role == "user"]
        tools = await self._engine.search(catalog, prompt, limit)
        if earlier:  # The prompt may be a bare "Tuesday", in answer to the model's question.
            before = await self._engine.search(catalog, " ".join(earlier[-2:]), limit)
            tools = list(dict.fromkeys(tools[: (limit + 1) // 2] + before + tools))[:limit]
        return tuple([tool.name for tool in tools])

    def specs(self, catalog: Catalog, state: RunState) -> tuple[ToolSpec, ...]:
        search = self.search_tool(catalog)
        if search is None:
            return tuple(catalog.wire_specs.values())
        suggested = list(filter(None, map(catalog.find, state.info.suggested)))
        found = list(filter(None, map(catalog.find, _names_in(state.messages, search.name))))
        offered = dict.fromkeys([*suggested, *found])  # New ones go last, which keeps caches warm.
        by_priority = list(dict.fromkeys([*reversed(found), *suggested]))
        for surplus in by_priority[self._max_tools - 1 :]:
            del offered[surplus]
        return (search.spec, *map(catalog.wire_specs.__getitem__, offered))

    async def search_tools(
        self,
        query: Annotated[str, Field(description="A few keywords for what the tool should do.")],
        ctx: Context,
    ) -> str:
        """Search the many tools that you do not see yet. You can then call what it finds."""
        catalog = (await self._engine.tenancy.resolve(ctx.tenant_id)).catalog
        found = await self._engine.search(catalog, query, min(MOST_FOUND, self._max_tools - 1))
        lines = [
            f"- {t.spec.wire_name}: {' '.join(t.spec.description.split())[:200]}" for t in found
        ]
        return "\n".join(["You can now call:", *lines]) if lines else "None match. Try other words."


def _names_in(messages: Sequence[ChatMessage], search_name: str) -> Iterator[str]:
    for message in messages:
        if message.name == search_name:
            yield from _LISTED.findall(message.content)
        for call in message.tool_calls:
            yield call.name
