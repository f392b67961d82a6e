"""Loading the toolsets that a config names, and checking that the config's names exist."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from ciel._config import entry_points
from ciel._config.config import ISOLATION, Config, parsed
from ciel._config.layer import ConfigLayer, Location
from ciel._config.tables import check_keys
from ciel._plugins.manager import Plugins, isolated_toolset, load_toolset
from ciel._tenants.catalog import matches
from ciel._tenants.registry import Offer, Overlay, ToolGroup, ToolRegistry, contents_of
from ciel._tools.tool import Toolset
from ciel._values.errors import ConfigError
from ciel._values.names import did_you_mean

_log = logging.getLogger("ciel.faults")


class _KnownNames(NamedTuple):
    """What any tenant has. A toolset is None if only its name is known."""

    toolsets: dict[str, Toolset | None]
    tools: set[str]


class _PolicyName(NamedTuple):
    """A tool's name in `deny` or `approval`, or a pattern, as in `[roles]`."""

    text: str
    keys: tuple[str, ...]

    def is_among(self, names: Collection[str]) -> bool:
        if self.text in names:
            return True
        is_pattern = self.keys[0] in ("roles", "pinned_tools")
        return is_pattern and any(matches(name, self.text) for name in names)


class ToolsetLoader:
    """Takes toolsets from the registry, from plugins or, on first mention, from a package."""

    def __init__(self, registry: ToolRegistry, config: Config, plugins: Plugins) -> None:
        self._plugins = plugins
        self.overlay = Overlay()
        self._registry = registry
        self._contents = contents_of(registry)
        self._config = config
        self._known = _KnownNames({}, set())

    def add_from_plugins(self, toolsets: Iterable[Toolset], *, enabled: bool) -> None:
        for toolset in toolsets:
            registered = self._contents.find_group(toolset.name, None)
            if registered:
                registered.check_source(toolset)
            self._add(toolset, enabled=enabled or registered is not None)

    def register(self, names: Iterable[str]) -> None:
        """Enable the toolsets of `Toolbox(toolsets=)`. Installed ones join the registry."""
        for name in names:
            if name in self.overlay.groups:
                self.overlay.enabled.add(name)
                continue
            if not self._contents.find_group(name, None):
                self._registry.register_toolset(self._load(name, Location(""), is_trusted=True))
            self._registry.enable_toolset(name)

    def enable_for_all(self, layer: ConfigLayer) -> None:
        self.load(layer, None)
        self.overlay.enabled.update(layer.toolsets)
        self.overlay.since = self._contents.changes

    def load(self, layer: ConfigLayer, tenant_id: str | None) -> None:
        """Load the toolsets that a layer names, switched off, so no other tenant's view changes."""
        for name in layer.toolsets:
            if name not in self.overlay.groups and not self._contents.find_group(name, tenant_id):
                self._add(self._load(name, layer.location, layer.trusted), enabled=False)

    def select(
        self, tenant_id: str | None, requested: Collection[str]
    ) -> tuple[list[Offer], list[Toolset]]:
        offers, toolsets = self._contents.select(tenant_id, self.overlay, requested)
        if self._config.isolated:
            self._refuse_unisolated([*toolsets, *(tool.toolset for _, tool in offers)])
        return offers, toolsets

    def _refuse_unisolated(self, toolsets: Iterable[Toolset | None]) -> None:
        for toolset in toolsets:
            if toolset and toolset.name in self._config.isolated and not toolset.isolated:
                raise self._config.error(
                    f"{toolset.name!r} was given as an object, or inside another toolset, so its "
                    "code is in this process already. Enable it by its name alone.",
                    "isolate",
                )

    def check_isolated(self) -> None:
        """Refuse a misspelt name in `isolate`, which would leave its toolset in this process."""
        if not self._config.isolated:
            return
        in_other_environments = self._config.section(ISOLATION)
        known = {*entry_points.names(entry_points.TOOLSETS), *self.overlay.groups}
        for name in self._config.isolated:
            if name not in known and name not in in_other_environments:
                problem = entry_points.absence(entry_points.TOOLSETS, name, known)
                raise self._config.error(problem, "isolate")

    def _load(self, name: str, location: Location, is_trusted: bool) -> Toolset:
        if name in self._config.isolated:
            return isolated_toolset(name, self._plugins)
        try:
            return load_toolset(name, config=self._config)
        except ConfigError:
            if name in self._installed:
                raise
            raise self._unknown(name, location / "toolsets", is_trusted) from None

    def _add(self, toolset: Toolset, *, enabled: bool) -> None:
        group = ToolGroup(toolset.name)
        group.add_toolset(toolset)
        with self._contents.lock:
            self.overlay.groups.setdefault(toolset.name, group)
            self._contents.overlay_names.add(toolset.name)
            if not enabled:
                self.overlay.on_request.add(toolset.name)

    def check_toolsets(self, layer: ConfigLayer) -> None:
        """Refuse the name of a toolset or setting that does not exist."""
        for name in layer.toolsets:
            self._find(name, layer.location / "toolsets", layer.trusted)
        for name, values in layer.settings.items():
            location = layer.location / "settings" / name
            if toolset := self._find(name, location, layer.trusted):
                if toolset.settings is None:
                    raise location.error("this toolset has no settings.")
                check_keys(toolset.settings, values, location.error)

    def names_only_known_tools(self, layer: ConfigLayer, offered: set[str]) -> bool:
        return not any(self._unmatched(layer, offered))

    def check_policy(
        self,
        layer: ConfigLayer,
        offered: set[str],
        discovered: Collection[Toolset] | None,
        is_mistake: Callable[[str], bool] = lambda _: True,
    ) -> None:
        """Refuse the name of a tool that does not exist, since a misspelt policy would not apply.

        A toolset that discovers its tools may have any name, unless it is among `discovered`.
        None says that no such toolset matters to this layer.
        """
        if self.names_only_known_tools(layer, offered) or self._may_discover_more(discovered):
            return
        # The tool may be in a toolset that only other tenants have.
        for tenant_id, other in parsed(self._config).tenants.items():
            self.load(other, tenant_id)
        self._read_known_names()
        if self._may_discover_more(discovered):
            return
        for name in self._unmatched(layer, offered):
            if not is_mistake(name.text):
                _log.warning("%s names %r, which no toolset offers yet.", name.keys[0], name.text)
                continue
            known = offered | self._known.tools if layer.trusted else offered
            hint = did_you_mean(name.text, known, or_list=True)
            raise layer.location.error(f"no tool is named {name.text!r}.{hint}", *name.keys)

    def _unmatched(self, layer: ConfigLayer, offered: set[str]) -> Iterator[_PolicyName]:
        lists = {("deny",): layer.deny, ("approval",): layer.approval}
        lists[("pinned_tools",)] = layer.pinned_tools
        guarded = {("guard", "targets"): tuple(layer.guard.targets if layer.guard else ())}
        roles = {("roles", role): patterns for role, patterns in layer.roles.items()}
        for keys, texts in [*lists.items(), *guarded.items(), *roles.items()]:
            for text in texts:
                name = _PolicyName(text, keys)
                if not name.is_among(offered) and not name.is_among(self._known.tools):
                    yield name

    def _may_discover_more(self, discovered: Collection[Toolset] | None) -> bool:
        if discovered is None:
            return False
        asked = {toolset.name for toolset in discovered}
        others = [t for t in list(self._known.toolsets.values()) if t and t.name not in asked]
        return any(toolset.discover for toolset in others)

    def _find(self, name: str, location: Location, is_trusted: bool) -> Toolset | None:
        """Return the toolset if it is loaded, or None if it only exists."""
        if name not in self._known.toolsets:
            self._read_known_names()
            if name not in self._known.toolsets and name not in self._installed:
                raise self._unknown(name, location, is_trusted)
        return self._known.toolsets.setdefault(name, None)

    def _read_known_names(self) -> None:
        known = _KnownNames({}, set())
        for group in [*self._contents.all_groups(), *list(self.overlay.groups.values())]:
            known.toolsets.setdefault(group.name, None)
            known.tools.update(group.tools)
            # A toolset that only defines another's tools can have settings too.
            definers = [tool.toolset for tool in group.tools.values() if tool.toolset]
            known.toolsets.update((toolset.name, toolset) for toolset in group.sources + definers)
        self._known = known

    def _unknown(self, name: str, location: Location, is_trusted: bool) -> Exception:
        # A tenant may see an error about its own table, and must not learn of others' toolsets.
        self._read_known_names()
        known = self._installed.union(self._known.toolsets if is_trusted else ()) - {name}
        return location.error(entry_points.absence(entry_points.TOOLSETS, name, known))

    @functools.cached_property
    def _installed(self) -> set[str]:
        return entry_points.names(entry_points.TOOLSETS).union(self._config.isolated)
