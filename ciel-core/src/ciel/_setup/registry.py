"""Which tools are in which toolsets, and for whom those are enabled."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable

import attrs

from ciel._setup.config import check_tenant_id
from ciel._tools.decorator import ToolLike, as_tool
from ciel._tools.tool import Tool, clash, is_same
from ciel._tools.toolset import Toolset, check_settings
from ciel._values.errors import ConfigError, DefinitionError, choices
from ciel._values.spec import ToolSpec

Offer = tuple[str, Tool]  # A tool, and the name of a toolset that offers it.


@attrs.frozen
class ToolsetSchema:
    """A toolset described as data."""

    name: str
    description: str = ""
    tools: tuple[ToolSpec, ...] = ()


@attrs.define
class _Group:
    tools: dict[str, Tool] = attrs.Factory(dict)
    source: Toolset | None = None


class ToolRegistry:
    """Tools by toolset, for all tenants or for one. It may be changed while it is in use."""

    def __init__(self, *, default_toolset: str = "default") -> None:
        self.default_toolset = default_toolset
        self._lock = threading.RLock()
        # Each of these is keyed by tenant, with None for all tenants.
        self._groups: dict[str | None, dict[str, _Group]] = {None: {}}
        self._switches: dict[str | None, dict[str, bool]] = {None: {}}
        self._on_request: set[str] = set()  # Common toolsets that are off until asked for.
        self._can_discover = False
        self._changes: Counter[str | None] = Counter()

    def register_tool(
        self, toolset: str | None, tool: ToolLike, tenant_id: str | None = None
    ) -> None:
        """Add a tool. With `tenant_id` it is that tenant's alone, ahead of a common namesake."""
        name, new = toolset or self.default_toolset, as_tool(tool)
        check_settings(new.name, new._binding.injections, new.toolset)
        with self._lock:
            present = self._group(name, tenant_id).tools.setdefault(new.name, new)
        if not is_same(present, new):
            raise clash((name, present), (name, new))

    def register_toolset(
        self, toolset: Toolset, *, tenant_id: str | None = None, enabled: bool = True
    ) -> None:
        """Add a toolset with its tools, for all tenants or for one.

        If it is not `enabled`, it is off until it is enabled or a tenant's config names it.
        """
        with self._lock:
            group = self._group(toolset.name, tenant_id)
            if group.source not in (None, toolset):
                raise DefinitionError(f"Two toolsets are named {toolset.name!r}. Rename one.")
            group.source = toolset
            self._can_discover |= toolset.discover is not None
            for tool in toolset.tools:
                self.register_tool(toolset.name, tool, tenant_id)
            if not enabled and tenant_id is None:
                self._on_request.add(toolset.name)
            elif not enabled:
                self.disable_toolset(toolset.name, tenant_id=tenant_id)

    def enable_toolset(self, name: str, *, tenant_id: str | None = None) -> None:
        """Offer a toolset, to all or to one tenant. A tenant's own switch comes first."""
        self._switch(name, tenant_id, True)

    def disable_toolset(self, name: str, *, tenant_id: str | None = None) -> None:
        """Withdraw a toolset, from all or from one tenant."""
        self._switch(name, tenant_id, False)

    def toolsets(self, *, tenant_id: str | None = None) -> list[ToolsetSchema]:
        """The toolsets that are enabled here for a tenant, before any config applies."""
        offers, sources = self._select(tenant_id, ())
        specs: dict[str, list[ToolSpec]] = {}
        for name, tool in offers:
            specs.setdefault(name, []).append(tool.spec)
        specs |= {source.name: [] for source in sources if source.name not in specs}
        descriptions = {source.name: source.description for source in sources}
        return [
            ToolsetSchema(name, descriptions.get(name, ""), tuple(specs[name])) for name in specs
        ]

    def _version(self, tenant_id: str | None) -> tuple[int, int]:
        """Moves whenever this tenant's tools may have; the second part is 0 if it has none."""
        return self._changes.get(None, 0), self._changes.get(tenant_id, 0) if tenant_id else 0

    def _select(
        self, tenant_id: str | None, also: Iterable[str]
    ) -> tuple[list[Offer], list[Toolset]]:
        """A tenant's tools and their `Toolset` objects. `also` names toolsets to switch on."""
        with self._lock:
            own_switches = self._switches.get(tenant_id, {}) if tenant_id else {}
            switches, off = self._switches[None] | own_switches, self._on_request.difference(also)
            common = [
                (n, g) for n, g in self._groups[None].items() if switches.get(n, n not in off)
            ]
            own_groups = self._groups.get(tenant_id or "", {})
            own = [(name, group) for name, group in own_groups.items() if switches.get(name, True)]
            shadowed = {name for _, group in own for name in group.tools}
            offers = [(n, t) for n, g in common for t in g.tools.values() if t.name not in shadowed]
            offers += [(name, tool) for name, group in own for tool in group.tools.values()]
            return offers, [group.source for _, group in common + own if group.source]

    def _has(self, name: str, tenant_id: str | None) -> bool:
        return name in self._groups[None] or name in self._groups.get(tenant_id, ())

    def _everything(self) -> list[tuple[str, _Group]]:
        with self._lock:
            return [pair for groups in self._groups.values() for pair in groups.items()]

    def _stock(self, toolset: Toolset) -> None:
        """Hold a toolset that only some tenants enable. No tenant's present view changes."""
        with self._lock:
            tools = {tool.name: tool for tool in toolset.tools}
            if toolset.name not in self._groups[None]:
                self._groups[None][toolset.name] = _Group(tools, toolset)
                self._on_request.add(toolset.name)
                self._can_discover |= toolset.discover is not None

    def _group(self, name: str, tenant_id: str | None) -> _Group:
        self._note_change(tenant_id)
        return self._groups.setdefault(tenant_id, {}).setdefault(name, _Group())

    def _switch(self, name: str, tenant_id: str | None, on: bool) -> None:
        with self._lock:
            if not self._has(name, tenant_id):
                known = {name for name, _ in self._everything()}
                if tenant_id or name not in known:
                    known.discard(name)
                    raise ConfigError(f"No toolset {name!r} is registered.{choices(name, known)}")
            self._note_change(tenant_id)
            self._switches.setdefault(tenant_id, {})[name] = on

    def _note_change(self, tenant_id: str | None) -> None:
        if tenant_id is not None:
            check_tenant_id(tenant_id)
        self._changes[tenant_id] += 1
