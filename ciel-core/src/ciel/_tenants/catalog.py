"""Which tools exist for a caller.

A tool exists for a caller only if all of these hold:

1. One of the tenant's toolsets offers it, and `deny` does not name it.
2. If the tool has `roles=`, the caller has one of them.
3. If `[roles]` lists the tool under any role, the caller has one of those roles.
4. If the tool has `available=`, that function returns true for the caller.
5. In a sub-agent, the `deny` and `[roles]` of every toolbox above it allow the tool too.

Listing, search, suggestions and calls all ask this module, so they cannot disagree.
"""

from __future__ import annotations

import asyncio
import fnmatch
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs
from pydantic_core import to_json

from ciel._aio import threads
from ciel._aio.cache import Cache
from ciel._aio.forks import new_lock
from ciel._aio.slots import Slots, call_in_slots
from ciel._aio.tasks import deadline, must_propagate
from ciel._config.layer import ConfigLayer
from ciel._tenants.registry import Offer
from ciel._tools.tool import Tool, Toolset, binding_of, clash, is_same, settings_owner
from ciel._values.context import Context
from ciel._values.errors import log_failure
from ciel._values.names import nearest_name
from ciel._values.spec import ToolSpec

if TYPE_CHECKING:
    from ciel._tenants.search import KeywordIndex

_MAX_VIEWS = 256
_TYPO_SIMILARITY = 0.8
RANKER_SECONDS = 30

_ranker_threads = Slots(16)


class Policy(NamedTuple):
    """What a tenant's layers say about tools. `roles` holds pairs of a role and a pattern."""

    deny: frozenset[str]
    approval: frozenset[str]
    roles: frozenset[tuple[str, str]]
    pinned: frozenset[str]

    @classmethod
    def of(cls, layers: Iterable[ConfigLayer]) -> Policy:
        deny: set[str] = set()
        approval: set[str] = set()
        roles: set[tuple[str, str]] = set()
        pinned: set[str] = set()
        for layer in layers:
            pinned.update(layer.pinned_tools)
            deny.update(layer.deny)
            approval.update(layer.approval)
            for role, patterns in layer.roles.items():
                roles.update((role, pattern) for pattern in patterns)
        return cls(frozenset(deny), frozenset(approval), frozenset(roles), frozenset(pinned))

    def roles_of(self, name: str) -> frozenset[str]:
        """Return the roles under which `[roles]` lists a tool."""
        return frozenset(role for role, pattern in self.roles if matches(name, pattern))

    def allows(self, name: str, roles: frozenset[str]) -> bool:
        """Tell whether `deny` and `[roles]` leave a tool of this name to a caller."""
        listed_under = self.roles_of(name)
        return name not in self.deny and not (listed_under and roles.isdisjoint(listed_under))

    def with_likely_typos(self, offered: set[str], entries: Policy) -> Policy:
        """Also apply each of `entries` that matches no tool to the tool that it nearly spells.

        During an outage, a typo cannot be told from the name of a missing tool, and must not
        leave the tool that it was meant for unguarded.
        """
        meant_by = functools.partial(meant_if_unmatched, offered=offered)
        roles = set(self.roles)
        for role, pattern in entries.roles:
            # A guess may restrict an open tool, but never opens a restricted one to another role.
            roles.update((role, name) for name in meant_by(pattern) if not self.roles_of(name))
        deny = self.deny.union(*map(meant_by, entries.deny))
        approval = self.approval.union(*map(meant_by, entries.approval))
        return Policy(deny, approval, frozenset(roles), self.pinned)


def meant_if_unmatched(entry: str, offered: set[str]) -> set[str]:
    """Return the tools that an entry was likely meant for, unless it matches one as it is."""
    return set() if any(matches(name, entry) for name in offered) else likely_meant(entry, offered)


def likely_meant(entry: str, offered: set[str]) -> set[str]:
    """Return the tools whose name an entry nearly spells, or spells without its prefix."""
    nearest = nearest_name(entry, offered, _TYPO_SIMILARITY)
    return {name for name in offered if name == nearest or name.endswith(f"_{entry}")}


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(matches(name, pattern) for pattern in patterns)


class Catalog:
    """One tenant's tools under their own and their wire names. Tenants may share a catalog.

    Attributes:
        offered: The name of every tool that a toolset offers, denied ones too.
        of_sub_agents: The names of the tools of the sub-agents among them.
        left_out: For each toolset, the discovered tools whose name another tool has.
    """

    def __init__(
        self, offers: Iterable[Offer], discovered: Iterable[Offer], policy: Policy
    ) -> None:
        self.offered: set[str] = set()
        self.of_sub_agents: set[str] = set()
        self.left_out: dict[str, list[str]] = {}
        self._policy = policy
        self._by_name: dict[str, Offer] = {}
        self._by_toolset: dict[str, dict[str, Tool]] = {}
        self._clashes: dict[str, tuple[Offer, Offer]] = {}
        self._config_roles: dict[str, frozenset[str]] = {}
        self._views: Cache[frozenset[str], ToolView] = Cache(_MAX_VIEWS)
        self._index: KeywordIndex | None = None
        self._indexing = new_lock()
        for toolset, tool in offers:
            self._add(toolset, tool, is_discovered=False)
        for toolset, tool in discovered:
            self._add(toolset, tool, is_discovered=True)

        owners: list[Toolset | None] = []
        for tools in self._by_toolset.values():
            owners += map(settings_owner, tools.values())
        self.settings_owners = [owner for owner in dict.fromkeys(owners) if owner]

    def _add(self, toolset: str, tool: Tool, *, is_discovered: bool) -> None:
        self.offered.add(tool.name)
        self.of_sub_agents.update(binding_of(tool).inner_tool_names)
        if tool.name in self._policy.deny:
            return
        if tool.name in self._policy.approval:
            tool = attrs.evolve(tool, approval=True)
        if roles := self._policy.roles_of(tool.name):
            self._config_roles[tool.name] = roles

        names = {tool.name, tool.spec.wire_name}
        for name in names:
            self._by_toolset.setdefault(toolset, {}).setdefault(name, tool)
        earlier = {name: self._by_name[name] for name in names if name in self._by_name}
        rivals = {name: offer for name, offer in earlier.items() if not is_same(offer[1], tool)}
        if rivals and is_discovered:  # A server must not break, or replace, the tenant's others.
            self.left_out.setdefault(toolset, []).append(tool.name)
            return
        for name, rival in rivals.items():
            self._clashes[name] = rival, (toolset, tool)
        for name in names:
            self._by_name.setdefault(name, (toolset, tool))

    def has(self, name: str) -> bool:
        """Tell whether a toolset offers a tool of this name, to anyone."""
        return name in self._by_name or name in self.offered

    def find(self, name: str, toolset: str | None = None) -> Tool | None:
        """Return the tenant's tool of this name. Whether a caller may see it is not checked."""
        if toolset is not None:
            return self._by_toolset.get(toolset, {}).get(name)
        if name in self._clashes:
            raise clash(*self._clashes[name])
        offer = self._by_name.get(name)
        return offer[1] if offer else None

    def find_any(self, name: str) -> Tool | None:
        """Like `find`, but if two tools have the name, it returns the first."""
        offer = self._by_name.get(name)
        return offer[1] if offer else None

    def allows(self, tool: Tool, roles: frozenset[str]) -> bool:
        """Tell whether a caller's roles pass both the tool's own rule and the config's."""
        if tool.roles is not None and roles.isdisjoint(tool.roles):
            return False
        listed_under = self._config_roles.get(tool.spec.name)
        return listed_under is None or not roles.isdisjoint(listed_under)

    def view(self, roles: frozenset[str]) -> ToolView:
        """Return the tools that these roles allow. Their `available` is not asked yet."""
        return self._views.get(roles) or self._views.put(roles, self._allowed(self.tools, roles))

    def candidates(self, roles: frozenset[str], toolset: str | None) -> ToolView:
        """Like `view`, for suggesting a name. It does not raise if two tools have one name."""
        if toolset is not None:
            return self._allowed(self._by_toolset.get(toolset, {}).values(), roles)
        if self._clashes:
            return self._allowed((tool for _, tool in self._by_name.values()), roles)
        return self.view(roles)

    def _allowed(self, tools: Iterable[Tool], roles: frozenset[str]) -> ToolView:
        allowed = [tool for tool in dict.fromkeys(tools) if self.allows(tool, roles)]
        return ToolView(self, allowed)

    def without_restricted_names(self, text: str) -> str:
        """Return a text without the name of any tool that some caller may not see."""

        def hide(word: re.Match[str]) -> str:
            return "[a tool]" if self._is_restricted(word[0]) else word[0]

        for name in sorted(filter(self._is_restricted, self.offered), key=len, reverse=True):
            text = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "[a tool]", text)
        return re.sub(r"[\w-]+(?:[./][\w-]+)*", hide, text)

    def _is_restricted(self, name: str) -> bool:
        if name in self._policy.deny or self._policy.roles_of(name):
            return True
        namesakes = [tools[name] for tools in self._by_toolset.values() if name in tools]
        return any(tool.roles is not None or tool.available for tool in namesakes)

    async def rank(self, query: str, limit: int, view: ToolView) -> list[str]:
        """Return the names of a view's tools that best match a query."""
        index = self._index or await threads.call(self._build_index)
        return index.rank(query, limit, view if len(view.tools) < len(self.tools) else None)

    def _build_index(self) -> KeywordIndex:
        from ciel._tenants.search import shared_index

        with self._indexing:
            self._index = self._index or shared_index([tool.spec for tool in self.tools])
            return self._index

    @functools.cached_property
    def wire_specs(self) -> dict[Tool, ToolSpec]:
        """Each tool's spec, under its wire name."""
        return {tool: _under_wire_name(tool.spec) for tool in self.tools}

    @functools.cached_property
    def sizes(self) -> dict[Tool, int]:
        """The characters that each tool takes in a request."""
        return {tool: _size_of(tool.spec) for tool in self.tools}

    @functools.cached_property
    def size(self) -> int:
        return sum(self.sizes.values())

    def is_pinned(self, tool: Tool) -> bool:
        return matches_any(tool.name, self._policy.pinned) or tool.describe is not None

    @functools.cached_property
    def tools(self) -> tuple[Tool, ...]:
        """All tools, in the order of registration, which keeps a vendor's prompt cache warm."""
        if self._clashes:
            raise clash(*next(iter(self._clashes.values())))
        return tuple(dict.fromkeys(tool for _, tool in self._by_name.values()))


class ToolView:
    """The part of a catalog that one caller sees."""

    def __init__(self, catalog: Catalog, tools: Sequence[Tool]) -> None:
        self.catalog = catalog
        self.tools = tuple(tools)
        self.conditional = [tool for tool in tools if tool.available]
        self._members = set(tools)
        self._narrowed: dict[tuple[str, ...], ToolView] = {}

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.find(name) is not None

    def find(self, name: str) -> Tool | None:
        tool = self.catalog.find(name)
        return tool if tool in self._members else None

    @functools.cached_property
    def wire_specs(self) -> tuple[ToolSpec, ...]:
        return self.wire_specs_of(self.tools, self.tools)

    def wire_specs_of(self, tools: Iterable[Tool], offered: Sequence[Tool]) -> tuple[ToolSpec, ...]:
        """Return specs under their wire names. A tool with `describe` is told of `offered`."""
        specs = self.catalog.wire_specs
        return tuple([_described(specs[t], t, offered) if t.describe else specs[t] for t in tools])

    @functools.cached_property
    def described_tools(self) -> tuple[Tool, ...]:
        """The tools, each with the description that this caller gets."""
        return tuple(
            attrs.evolve(t, spec=_described(t.spec, t, self.tools)) if t.describe else t
            for t in self.tools
        )

    @functools.cached_property
    def pinned(self) -> list[Tool]:
        return list(filter(self.catalog.is_pinned, self.tools))

    @functools.cached_property
    def size(self) -> int:
        return sum(map(self.catalog.sizes.__getitem__, self.tools))

    def narrowed_to(self, patterns: tuple[str, ...]) -> ToolView:
        """Return this view with only the tools that an agent's `allowed_tools` match."""
        if patterns not in self._narrowed:
            tools = [tool for tool in self.tools if matches_any(tool.name, patterns)]
            self._narrowed[patterns] = ToolView(self.catalog, tools)
        return self._narrowed[patterns]

    async def available_to(self, context: Context) -> ToolView:
        """Return this view without the tools whose `available` says no."""
        hidden = set()
        for tool in self.conditional:
            if not await is_available(tool, context):
                hidden.add(tool)
        if not hidden:
            return self
        return ToolView(self.catalog, [tool for tool in self.tools if tool not in hidden])

    async def search(
        self, query: str, limit: int, ranker: Callable[..., Any] | None, tenant_id: str | None
    ) -> list[Tool]:
        """Return the tools that best match a query, best first."""
        if ranker:
            specs, slots = [tool.spec for tool in self.tools], [(_ranker_threads, tenant_id)]
            late = f"The ranker has not answered within {RANKER_SECONDS} s."
            async with deadline(RANKER_SECONDS, late):
                ranked = await call_in_slots(ranker, query, specs, limit, slots=slots)
            names = [getattr(item, "name", item) for item in ranked]
        else:
            names = await self.catalog.rank(query, limit, self)
        # Whatever a ranker says, only this caller's tools come back.
        found = dict.fromkeys(map(self.find, names))
        return [tool for tool in found if tool][:limit]


async def is_available(tool: Tool, context: Context) -> bool | None:
    """Ask a tool's `available`. If it raises or passes the tool's timeout, the answer is None."""
    if tool.available is None:
        return True
    try:
        answer = tool.available(context)
        if inspect.isawaitable(answer):
            async with asyncio.timeout(tool.timeout):
                answer = await answer
        return bool(answer)
    except BaseException as error:
        if must_propagate(error):
            raise
        log_failure(f"available= of {tool.name!r} raised, so it is hidden.", error, context.mask)
        return None


def _described(spec: ToolSpec, tool: Tool, offered: Sequence[Tool]) -> ToolSpec:
    assert tool.describe
    try:
        description = tool.describe([other for other in offered if other is not tool])
    except Exception as error:
        log_failure(f"describe= of {tool.name!r} raised.", error, str)
        return spec
    return attrs.evolve(spec, description=description)


def _size_of(spec: ToolSpec) -> int:
    try:
        schema = len(to_json(spec.parameters, fallback=str))
    except ValueError:  # It holds a lone surrogate.
        schema = len(ascii(spec.parameters))
    return len(spec.name) + len(spec.description or "") + schema


def _under_wire_name(spec: ToolSpec) -> ToolSpec:
    return spec if spec.wire_name == spec.name else attrs.evolve(spec, name=spec.wire_name)
