"""Every toolset that a config can name, and whether the config's names are right."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ciel._setup import discovery
from ciel._setup.config import Config
from ciel._setup.plugins import load_toolset
from ciel._setup.registry import ToolRegistry
from ciel._setup.table import Place, Table
from ciel._setup.tenant import check_keys
from ciel._tools.toolset import Toolset
from ciel._values.errors import ConfigError, choices


class _Stock(NamedTuple):
    toolsets: dict[str, Toolset | None]  # Also those that only define another's tools.
    tools: set[str]


class Shelf:
    """Takes toolsets from the registry or, on first mention, from an installed package."""

    def __init__(self, registry: ToolRegistry, config: Config) -> None:
        self._registry = registry
        self._config = config
        self._stock = _Stock({}, set())

    def fetch(self, layer: Table, tenant_id: str | None = None) -> None:
        """Put the toolsets that a layer names in the registry, switched off."""
        for name in layer.toolsets:
            if not self._registry._has(name, tenant_id):
                try:
                    self._registry._stock(load_toolset(name, config=self._config))
                except ConfigError:
                    if name in self._installed:
                        raise
                    raise self._unknown(name, layer, layer.place / "toolsets") from None

    def check_toolsets(self, layer: Table) -> None:
        """Refuse the name of a toolset or setting that does not exist."""
        for name in layer.toolsets:
            self._find(name, layer, layer.place / "toolsets")
        for name in layer.settings:
            if toolset := self._find(name, layer, layer.place / "settings" / name):
                if toolset.settings is None:
                    raise (layer.place / "settings" / name).error("this toolset has no settings.")
                check_keys(layer, name, toolset.settings)

    def check_policy(
        self, layer: Table, offered: set[str], discovered: list[Toolset] | None
    ) -> None:
        """Refuse the name of a tool that does not exist: a misspelt policy would not apply.

        A toolset that discovers its tools may have any name, unless it is among `discovered`.
        None says that no such toolset matters to this layer.
        """
        for key, names in (("deny", layer.deny), ("approval", layer.approval)):
            for name in names:
                if name in offered or self._may_be_elsewhere(name, discovered):
                    continue
                # It may be in a toolset that only other tenants have.
                for tenant_id, table in self._config._tenants.items():
                    self.fetch(table, tenant_id)
                stocked = self._take_stock().tools
                if not self._may_be_elsewhere(name, discovered):
                    known = offered | stocked if layer.trusted else offered
                    problem = f"no tool is named {name!r}.{choices(name, known)}"
                    raise (layer.place / key).error(problem)

    def _may_be_elsewhere(self, tool: str, discovered: list[Toolset] | None) -> bool:
        if tool in self._stock.tools or discovered is None:
            return tool in self._stock.tools
        toolsets = self._stock.toolsets.values()
        return any(
            toolset and toolset.discover and toolset not in discovered for toolset in toolsets
        )

    def _find(self, name: str, layer: Table, place: Place) -> Toolset | None:
        """The toolset if it is loaded, None if it only exists."""
        if name in self._stock.toolsets:
            return self._stock.toolsets[name]
        if name not in self._take_stock().toolsets and name not in self._installed:
            raise self._unknown(name, layer, place)
        return self._stock.toolsets.setdefault(name, None)

    def _take_stock(self) -> _Stock:
        stock = _Stock({}, set())
        for name, group in self._registry._everything():
            stock.toolsets[name] = group.source or stock.toolsets.get(name)
            stock.tools.update(group.tools)
            stock.toolsets.update(
                (t.toolset.name, t.toolset) for t in group.tools.values() if t.toolset
            )
        self._stock = stock
        return stock

    def _unknown(self, name: str, layer: Table, place: Place) -> Exception:
        # A tenant may see an error about its own table, and must not learn of others' toolsets.
        known = self._installed.union(self._take_stock().toolsets if layer.trusted else ()) - {name}
        return place.error(discovery.absence(discovery.TOOLSETS, name, known))

    @functools.cached_property
    def _installed(self) -> set[str]:
        return discovery.names(discovery.TOOLSETS)
