"""Which tools a model is offered when a caller has too many to offer them all."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, cast

import attrs
from pydantic import Field

from ciel._agent.loop import FROM_CIEL
from ciel._agent.state import RunInfo
from ciel._calls.scope import Scope
from ciel._tenants.catalog import Catalog, ToolView
from ciel._tools.tool import Tool, tool
from ciel._values.chat import ChatMessage, ToolCall
from ciel._values.context import Context, scope_of
from ciel._values.provider import ToolSearch
from ciel._values.spec import ToolSpec

MOST_SUGGESTED = 16
MOST_FOUND = 8
CHARS_PER_TOOL = 3000  # This is the average that a request has room for.

_MOST_RECALLED = 64
_FOUND = "You can now call:"


class ToolSelection:
    """Offers `search_tools`, pinned tools, the best matches for the prompt, and what was found.

    What it found is read back from the messages, so it lasts wherever the history goes.
    """

    def __init__(self, max_tools: int, ranker: Callable[..., Any] | None) -> None:
        if max_tools < 2:
            raise ValueError("max_tools must be at least 2: one to search with and one to find.")
        self._max_tools = max_tools
        self._max_chars = max(max_tools, 64) * CHARS_PER_TOOL
        self._ranker = ranker
        self._search_tool: Tool | None = None

    def may_be_search(self, call: ToolCall) -> bool:
        return call.name.endswith("search_tools")

    def search_tool(self, view: ToolView) -> Tool | None:
        """Return the tool to search with, if a caller has too many tools to be offered all."""
        if self._fits(view):
            return None
        search = self._search_tool = (
            self._search_tool or tool(self.search_tools, read_only=True).as_tool
        )
        while view.find(search.name):  # The caller has a tool of that name.
            search = attrs.evolve(
                search, spec=attrs.evolve(search.spec, name=f"ciel_{search.name}")
            )
        return search

    def is_needed(self, scope: Scope) -> bool:
        return not self._fits(scope.tenant.catalog)

    def _fits(self, offer: Catalog | ToolView) -> bool:
        return len(offer.tools) <= self._max_tools and offer.size <= self._max_chars

    async def suggest(self, scope: Scope, messages: Sequence[ChatMessage]) -> tuple[str, ...]:
        """Return the names of the tools that best match the end of a conversation."""
        view, limit = await scope.visible_tools(), min(MOST_SUGGESTED, self._max_tools // 2)
        if self._fits(view):
            return ()
        typed = [m for m in messages if m.role == "user" and FROM_CIEL not in m.extra]
        *earlier, prompt = [message.content for message in typed]
        tools = await view.search(prompt, limit, self._ranker, scope.tenant.id)
        if earlier:  # The prompt may be a bare "Tuesday", in answer to the model's question.
            before = await view.search(" ".join(earlier[-2:]), limit, self._ranker, scope.tenant.id)
            tools = list(dict.fromkeys(tools[: (limit + 1) // 2] + before + tools))[:limit]
        return tuple([tool.name for tool in tools])

    def offer(
        self, view: ToolView, info: RunInfo, messages: Sequence[ChatMessage]
    ) -> tuple[tuple[ToolSpec, ...], ToolSearch | None]:
        """Return the tools to offer in a run's next request, and what a search could add."""
        search_tool = self.search_tool(view)
        if search_tool is None:
            return view.wire_specs, None
        suggested = self._that_fit(view, filter(None, map(view.find, info.suggested)))
        first = list(dict.fromkeys([*view.pinned, *suggested]))
        all_specs = view.wire_specs_of(view.tools, first) if view.pinned else view.wire_specs
        search = ToolSearch(search_tool.name, all_specs)
        found = list(filter(None, map(view.find, _names_in(messages, search))))
        kept = {*view.pinned, *self._that_fit(view, [*reversed(found), *suggested])}
        # New ones go last, which keeps caches warm.
        offered = [tool for tool in dict.fromkeys([*first, *found]) if tool in kept]
        return (search_tool.spec, *view.wire_specs_of(offered, first)), search

    def _that_fit(self, view: ToolView, by_priority: Iterable[Tool]) -> list[Tool]:
        """Keep the tools that a request has room for, beside the pinned ones."""
        pinned, sizes = set(view.pinned), view.catalog.sizes
        most = max(self._max_tools - 1 - len(pinned), min(MOST_FOUND, self._max_tools - 1))
        kept: list[Tool] = []
        room = self._max_chars
        for each in dict.fromkeys(by_priority):
            if each not in pinned and len(kept) < most and (sizes[each] <= room or not kept):
                kept.append(each)
                room -= sizes[each]
        return kept

    async def search_tools(
        self,
        query: Annotated[str, Field(description="A few keywords for what the tool should do.")],
        ctx: Context,
    ) -> str:
        """Search the many tools that you do not see yet. You can then call what it finds."""
        view = await cast(Scope, scope_of(ctx)).visible_tools()
        limit = min(MOST_FOUND, self._max_tools - 1)
        found = await view.search(query, limit, self._ranker, ctx.tenant_id)
        lines = [
            f"- {t.spec.wire_name}: {' '.join(t.spec.description.split())[:200]}" for t in found
        ]
        return "\n".join([_FOUND, *lines]) if lines else "None match. Try other words."


def recalled_search(messages: Sequence[ChatMessage], search: ToolSearch) -> list[ChatMessage]:
    """Return a search and its result that keep the tools of these messages on offer."""
    known = {spec.name for spec in search.tools}
    latest_first = dict.fromkeys(reversed(list(_names_in(messages, search))))
    names = [name for name in latest_first if name in known][:_MOST_RECALLED]
    if not names:
        return []
    call = ToolCall("call_earlier_searches", search.name, {"query": "the tools used so far"})
    text = "\n".join([_FOUND, *[f"- {name}: found earlier" for name in reversed(names)]])
    result = ChatMessage("tool", text, tool_call_id=call.id, name=search.name)
    return [ChatMessage("assistant", "", (call,)), result]


def _names_in(messages: Sequence[ChatMessage], search: ToolSearch) -> Iterator[str]:
    for message in messages:
        if message.name == search.name:
            yield from search.found_in(message)
        for call in message.tool_calls:
            yield call.name
