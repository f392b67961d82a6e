"""One tenant's tools, settings and secrets."""

from __future__ import annotations

import copy
import itertools
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pydantic

from ciel._aio.cache import Cache
from ciel._config.layer import ConfigLayer, Location, expanded, laid_over
from ciel._config.limits import metered_limits
from ciel._config.tables import Model, check_keys, read_table
from ciel._guard.rules import Guard
from ciel._tenants.catalog import Catalog, Policy, likely_meant
from ciel._tenants.discovery import Discovery, Listing
from ciel._tenants.integrations import NO_OWN_TOOLSETS, OwnToolsets
from ciel._tenants.registry import Offer
from ciel._tenants.workspaces import Workspaces
from ciel._tools.settings import Settings, WorkspaceSettings
from ciel._tools.tool import Toolset, connections_to_list
from ciel._values.context import NO_ROLES
from ciel._values.errors import ConfigError
from ciel._values.secrets import RecentSecrets, Secrets, count_of

MAX_USERS = 1000  # This many users of one tenant keep their lists of tools.


class StaticTools(NamedTuple):
    """A tenant's tools that are known in advance, and its toolsets that discover more."""

    offers: list[Offer]
    policy: Policy
    catalog: Catalog
    discovering: list[Toolset]
    # Tenants and users that discover the very same tools share the catalog that has them.
    shared_catalogs: weakref.WeakValueDictionary[object, Catalog]


class SettingsRules(NamedTuple):
    """What reading settings needs, which is the same for every tenant of a toolbox."""

    folder: Path
    workspaces: Workspaces | None
    plugin_tables: Mapping[str, type[pydantic.BaseModel]]


class Tenant:
    """A tenant's view of a toolbox.

    Broken settings raise only when they are used, so that the tenant's tools can still be
    listed. They are read again each time, because a missing variable may have been set since.

    Attributes:
        secrets: Those of its settings and model key. It is empty if there are none.
        added_secrets: Those that its tools have passed to `ctx.add_secret`.
        policy_is_checked: Every name in `deny`, `approval` and `[roles]` has matched a tool.
        guard: The `[guard]` of its layers, or None if the guard is off.
        common: If this is one user's view, the tenant's own.
    """

    common: Tenant | None = None

    def __init__(
        self,
        id: str | None,
        layers: tuple[ConfigLayer, ...],
        static: StaticTools,
        discoveries: list[Discovery],
        added_secrets: RecentSecrets,
        rules: SettingsRules,
        own: OwnToolsets = NO_OWN_TOOLSETS,
    ) -> None:
        self.id = id
        self.layers = layers
        self.static = static
        self.catalog = static.catalog
        self.discoveries = discoveries
        self.secrets: tuple[Secrets, ...] = ()
        self.added_secrets = added_secrets
        self.policy_is_checked = False
        choices = [layer.hide_errors for layer in layers if layer.hide_errors is not None]
        self.hides_errors = bool(choices) and choices[-1]
        self.has_instructions = any(layer.instructions for layer in layers)
        self.limits = metered_limits(layer.limits for layer in layers)
        caps = [la.limits["calls_per_reply"] for la in layers if "calls_per_reply" in la.limits]
        self.calls_per_reply: int | None = caps[-1] if caps else None
        tables = [layer.guard for layer in layers if layer.guard]
        self.guard = Guard(tables) if tables else None
        self.own = own
        lists_per_user = any(connections_to_list(each.toolset) for each in discoveries)
        self.user_views: Cache[object, Tenant] | None = Cache(MAX_USERS) if lists_per_user else None
        self.user: str | None = None
        self.roles = NO_ROLES
        self._rules = rules
        self._listings: list[Listing | None] = [None] * len(discoveries)
        # A key is a toolset, or the name of a plugin's table.
        self._settings: dict[Toolset | str, Any] = dict(own.settings.items())
        self._broken: dict[Toolset | str, ConfigError] = {}

    def as_seen_by(self, user: str, roles: frozenset[str]) -> Tenant:
        """Return a user's view, in which toolsets that list with a user's token list anew."""
        assert self.user_views
        if view := self.user_views.get((user, roles)):
            return view
        view = copy.copy(self)
        view.common, view.user, view.roles, view.catalog = self, user, roles, self.static.catalog
        view.discoveries = [
            Discovery(each.toolset) if connections_to_list(each.toolset) else each
            for each in self.discoveries
        ]
        view._listings = [None] * len(view.discoveries)
        return self.user_views.put((user, roles), view)

    def settings(self, toolset: Toolset | None) -> Settings | None:
        """Return a toolset's settings, or raise `ConfigError` if they are broken."""
        settings: Settings | None = self._settings_of(toolset) if toolset else None
        return settings

    def plugin_table(self, name: str) -> object:
        return self._settings_of(name)

    def check_settings(self) -> None:
        """Raise if any of the tenant's settings are broken."""
        for owner in list(self._broken):
            self._settings_of(owner)

    def instructions(self) -> list[str]:
        written = [layer for layer in self.layers if layer.instructions]
        return [expanded(layer.instructions, layer.location / "instructions") for layer in written]

    def listings(self) -> list[Listing | None]:
        """Return each discovering toolset's latest listing, or None until its first has come."""
        return [discovery.listing for discovery in self.discoveries]

    def has_outage(self) -> bool:
        return not all(discovery.is_up for discovery in self.discoveries)

    def has_left_out_tools(self) -> bool:
        if self.own.faults:
            return True
        return any(each and each.fault and not each.is_complete for each in self.listings())

    def is_mistake(self, layer: ConfigLayer, unmatched: str) -> bool:
        """Tell whether a policy's name that matches no tool must be the host's mistake."""
        # A tenant's own server may drop a tool at any time, and that must not end its runs.
        if self.has_left_out_tools() or (self.own.settings and layer is self.layers[-1]):
            return False
        is_complete = all(each.is_complete for each in self.listings() if each)
        return is_complete or bool(likely_meant(unmatched, self.catalog.offered))

    def faults(self) -> dict[str, str]:
        """Return why each toolset, or some of its tools, cannot be offered."""
        if not self.discoveries:
            return dict(self.own.faults)
        reasons = {name: [fault] for name, fault in self.own.faults.items()}
        for discovery in self.discoveries:
            if discovery.listing and discovery.listing.fault:
                reasons.setdefault(discovery.toolset.name, []).append(discovery.listing.fault)
        for toolset, names in self.catalog.left_out.items():
            reasons.setdefault(toolset, []).append(
                f"Other tools have these names, so its own are left out: {', '.join(names)}. "
                "Give this toolset a prefix."
            )
        hide = self.catalog.without_restricted_names
        return {toolset: hide(" ".join(texts)) for toolset, texts in reasons.items()}

    def update_catalog(self) -> None:
        """Take in what discoveries have found since the last time."""
        listings = self.listings()
        if all(new is old for new, old in zip(listings, self._listings, strict=True)):
            return
        discovered: list[Offer] = []
        for discovery, listing in zip(self.discoveries, listings, strict=True):
            if listing and listing.tools:
                discovered += [(discovery.toolset.name, tool) for tool in listing.tools]
        policy = self.static.policy
        is_unsure = self.has_left_out_tools() or (self.has_outage() and not self.policy_is_checked)
        if is_unsure or self.own.settings:
            offered = self.static.catalog.offered.union(tool.name for _, tool in discovered)
            entries = policy if is_unsure else Policy.of(self.layers[-1:])
            policy = policy.with_likely_typos(offered, entries)
        key = policy, tuple(discovered)
        catalog = self.static.shared_catalogs.get(key) or self.static.shared_catalogs.setdefault(
            key, Catalog(self.static.offers, discovered, policy)
        )
        self.read_settings(catalog.settings_owners)
        self.catalog, self._listings = catalog, listings

    def read_settings(self, owners: Iterable[Toolset | str]) -> None:
        """Read the settings of these toolsets and plugins, and learn their secrets."""
        unread = [owner for owner in owners if owner not in self._settings]
        if workspaces := self._rules.workspaces:
            for owner in unread:
                model = None if isinstance(owner, str) else owner.settings
                if isinstance(owner, Toolset) and model and issubclass(model, WorkspaceSettings):
                    workspaces.learn(owner.name, model)
        settings, broken = dict(self._settings), dict(self._broken)
        for owner in unread:
            try:
                settings[owner] = self._read(owner)
                broken.pop(owner, None)
            except ConfigError as error:
                broken[owner] = error
        secrets = Secrets(list(settings.values()), *filter(None, map(_model_key, self.layers)))
        for inner, problem in self._nested_roots(settings).items():
            broken[inner] = problem
            del settings[inner]
        # Other threads must never see settings whose secrets are not masked yet.
        self.secrets = (secrets,) if count_of(secrets) else ()
        self._settings, self._broken = settings, broken

    def _settings_of(self, owner: Toolset | str) -> Any:
        if owner in self._broken:
            self.read_settings([owner])
            if error := self._broken.get(owner):
                raise ConfigError(*error.args)
        return self._settings.get(owner)

    def _read(self, owner: Toolset | str) -> pydantic.BaseModel | None:
        if isinstance(owner, str):
            tables = [(la.tables.get(owner, {}), la.location / owner) for la in self.layers]
            return self._merge_and_validate(self._rules.plugin_tables[owner], tables)
        if owner.settings is None:
            return None
        name, workspaces = owner.name, self._rules.workspaces
        tables = [
            (la.settings.get(name, {}), la.location / "settings" / name) for la in self.layers
        ]
        settings = self._merge_and_validate(owner.settings, tables)
        if workspaces and self.id and isinstance(settings, WorkspaceSettings):
            workspaces.claim(self.id, name, settings, self._layer_of_root(name))
        return settings

    def _merge_and_validate(
        self, model: type[Model], tables: list[tuple[Mapping[str, Any], Location]]
    ) -> Model:
        merged: dict[str, Any] = {}
        written_at: dict[str, Location] = {}
        for table, location in tables:
            check_keys(model, location.table(table), location.error)
            merged = laid_over(merged, table)
            written_at |= dict.fromkeys(table, location)
        values = {key: expanded(value, written_at[key] / key) for key, value in merged.items()}

        def error_at(problem: str, *keys: str) -> ConfigError:
            return written_at.get(keys[0] if keys else "", tables[-1][1]).error(problem, *keys)

        paths = {"tenant_id": self.id, "base": self._rules.folder}
        return read_table(model, values, error_at, context=paths)

    def _nested_roots(self, settings: dict[Toolset | str, Any]) -> dict[Toolset, ConfigError]:
        """Find roots inside a root that runs commands, which could swap them for a link."""
        spaces = [
            (owner, values)
            for owner, values in settings.items()
            if isinstance(owner, Toolset) and isinstance(values, WorkspaceSettings)
        ]
        errors = {}
        for (inner, within), (outer, around) in itertools.permutations(spaces, 2):
            if around.runs_commands and around.root in within.root.parents:
                errors[inner] = self._layer_of_root(outer.name).location.error(
                    f"the root of {inner.name!r} lies inside the root of {outer.name!r}, "
                    "whose commands could redirect it. Make them the same, or keep them apart.",
                    *("settings", outer.name, "root"),
                )
        return errors

    def _layer_of_root(self, toolset: str) -> ConfigLayer:
        """Return the layer that sets a toolset's root, or else the one where it is best set."""
        for layer in reversed(self.layers):
            if "root" in layer.settings.get(toolset, ()):
                return layer
        return self.layers[-1]


def _model_key(layer: ConfigLayer) -> str | None:
    try:
        return layer.model_choice().api_key if layer.model else None
    except ConfigError:  # An agent raises it when it needs the model.
        return None
