"""The tools that a tenant sees. Tenants with the same tools share one catalog."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import attrs

from ciel._setup.registry import Offer
from ciel._tools.tool import Tool, clash, is_same, settings_owner
from ciel._values.spec import ToolSpec

if TYPE_CHECKING:
    from ciel._setup.index import Index


class Catalog:
    """Tools by their own and their wire names, with `deny` and `approval` applied."""

    def __init__(
        self, offers: Iterable[Offer], deny: Collection[str] = (), approval: Collection[str] = ()
    ) -> None:
        self.offered: set[str] = set()
        self.index: Index | None = None
        self._indexing = threading.Lock()
        self._by_toolset: dict[str, dict[str, Tool]] = {}
        self._by_name: dict[str, Tool] = {}
        self._clashes: dict[str, tuple[Offer, Offer]] = {}
        first: dict[str, Offer] = {}
        for toolset, tool in offers:
            self.offered.add(tool.name)
            if tool.name in deny:
                continue
            if tool.name in approval:
                tool = attrs.evolve(tool, approval=True)
            for name in (tool.name, tool.spec.wire_name):
                earlier = first.setdefault(name, (toolset, tool))
                if not is_same(earlier[1], tool):
                    self._clashes[name] = earlier, (toolset, tool)
                self._by_name[name] = earlier[1]
                self._by_toolset.setdefault(toolset, {})[name] = tool
        everything = (tool for tools in self._by_toolset.values() for tool in tools.values())
        self.settings_owners = list(dict.fromkeys(filter(None, map(settings_owner, everything))))

    def find(self, name: str, toolset: str | None = None) -> Tool | None:
        if toolset is not None:
            return self._by_toolset.get(toolset, {}).get(name)
        if name in self._clashes:
            raise clash(*self._clashes[name])
        return self._by_name.get(name)

    def build_index(self) -> Index:
        from ciel._setup.index import Index

        with self._indexing:
            self.index = self.index or Index([tool.spec for tool in self.tools])
            return self.index

    def wire_names(self, toolset: str | None = None) -> set[str]:
        tools = self._by_name if toolset is None else self._by_toolset.get(toolset, {})
        return {tool.spec.wire_name for tool in tools.values()}

    @functools.cached_property
    def tools(self) -> tuple[Tool, ...]:
        """In the order of registration, which keeps a vendor's prompt cache warm."""
        if self._clashes:
            raise clash(*next(iter(self._clashes.values())))
        return tuple(dict.fromkeys(self._by_name.values()))

    @functools.cached_property
    def wire_specs(self) -> dict[Tool, ToolSpec]:
        """Each tool's spec, under its wire name."""
        return {tool: _on_the_wire(tool.spec) for tool in self.tools}


def _on_the_wire(spec: ToolSpec) -> ToolSpec:
    return spec if spec.wire_name == spec.name else attrs.evolve(spec, name=spec.wire_name)
