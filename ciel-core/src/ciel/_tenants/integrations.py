"""A tenant's own toolsets, such as `mcp.NAME` in its table. Each one fails alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ciel._aio.cache import Cache
from ciel._config.layer import KEYS, ConfigLayer, Location, expanded
from ciel._config.tables import read_table
from ciel._plugins.manager import Plugins
from ciel._tools.settings import Settings
from ciel._tools.tool import Toolset, connections_to_list
from ciel._values.errors import ConfigError, PluginError

MAX_PER_KEY = 32

_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_LONGEST_FAULT = 4000


class OwnToolsets(NamedTuple):
    """The usable toolsets with their settings, and why each of the others is not."""

    settings: dict[Toolset, Settings]
    faults: dict[str, str]


NO_OWN_TOOLSETS = OwnToolsets({}, {})


class Integrations:
    """Builds toolsets with the answers to `ciel_tenant_toolsets`.

    Tenants that use the same name share the toolset, and differ in its settings. Those come from
    the tenant's own table alone, so none of the operator's credentials can reach a tenant's URL.
    """

    def __init__(self, plugins: Plugins, folder: Path) -> None:
        self.builders: dict[str, Callable[[str], Toolset]] = {}
        self._folder = folder
        self._toolsets: Cache[tuple[str, str], Toolset] = Cache(10_000)
        for answer in plugins.ask("ciel_tenant_toolsets"):
            if not isinstance(answer, Mapping) or not all(map(callable, answer.values())):
                raise PluginError("ciel_tenant_toolsets must map each key to a function.")
            if taken := answer.keys() & {*KEYS, *self.builders}:
                raise PluginError(f"The key {min(taken)!r} of a tenant's table has an owner.")
            self.builders.update(answer)

    def are_in(self, layer: ConfigLayer) -> bool:
        return any(layer.tables.get(key) for key in self.builders)

    def read(self, layer: ConfigLayer, tenant_id: str, taken: Collection[str]) -> OwnToolsets:
        """Return the toolsets of a tenant's table. `taken` has the names of its other ones."""
        own, names = OwnToolsets({}, {}), set(taken)
        for key in self.builders:
            location = layer.location / key
            try:
                tables = list(location.filled(layer.tables.get(key) or {}).items())
            except ConfigError as error:
                _add_fault(own, key, error)
                continue
            if len(tables) > MAX_PER_KEY:
                text = f"only the first {MAX_PER_KEY} of these {len(tables)} are used."
                _add_fault(own, key, location.error(text))
            for name, table in tables[:MAX_PER_KEY]:
                if not isinstance(name, str) or not _NAME.fullmatch(name):
                    text = f"{name!r:.80} is no name. Use up to 64 letters, digits, _ and -."
                    _add_fault(own, key, location.error(text))
                elif name in names:
                    text = "another toolset has this name. Rename this one."
                    _add_fault(own, f"{key}.{name}", location.error(text, name))
                else:
                    names.add(name)
                    self._add(own, self._toolset(key, name), table, location / name, tenant_id)
        return own

    def _add(
        self, own: OwnToolsets, toolset: Toolset, table: Any, location: Location, tenant_id: str
    ) -> None:
        assert toolset.settings
        paths = {"tenant_id": tenant_id, "base": self._folder}
        try:
            values = expanded(location.table(table), location)
            settings = read_table(toolset.settings, values, location.error, context=paths)
        except ConfigError as error:
            _add_fault(own, toolset.name, error)
        else:
            own.settings[toolset] = settings

    def _toolset(self, key: str, name: str) -> Toolset:
        if cached := self._toolsets.get((key, name)):
            return cached
        toolset = self.builders[key](name)
        is_usable = isinstance(toolset, Toolset) and toolset.discover and toolset.settings
        if not is_usable or toolset.name != name or toolset.tools:
            raise PluginError(
                f"For {key!r}, ciel_tenant_toolsets must build a toolset of the given name, with "
                "settings= and discover=, and without other tools."
            )
        if connections_to_list(toolset):
            raise PluginError("A tenant's own toolset cannot use the operator's connections.")
        return self._toolsets.put((key, name), toolset)


def _add_fault(own: OwnToolsets, name: str, error: ConfigError) -> None:
    own.faults[name] = f"{own.faults.get(name, '')} {error}".strip()[:_LONGEST_FAULT]
