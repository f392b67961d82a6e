"""The operator's configuration."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ciel._config import entry_points, file
from ciel._config.layer import KEYS, ConfigLayer, Location, expanded
from ciel._config.limits import ToolboxLimits, read_prices
from ciel._config.tables import Model, read_table
from ciel._values.context import Context, scope_of
from ciel._values.errors import ConfigError, PluginError, UnknownTenant
from ciel._values.markers import public

MAX_TENANT_ID = 128
ISOLATION = "isolation"  # This plugin runs the toolsets that `isolate` names.

Source = str | os.PathLike[str] | Mapping[str, Any] | None

_TOP_LEVEL_KEYS = ("plugins", "tenants", "prices", "isolate")


class ParsedConfig:
    """A config with its shape checked, as the rest of the core reads it."""

    def __init__(self, source: Source) -> None:
        if source is None or isinstance(source, Mapping):
            written, location, self.folder = source or {}, Location("The config"), Path.cwd()
        else:
            path = Path(os.path.expanduser(source))
            text = file.read_text(path)
            written, location = file.parse(text, str(path)), Location(str(path), text)
            self.folder = path.absolute().parent

        self.named_plugins = (location / "plugins").names(written.get("plugins", ()))
        self.isolated = (location / "isolate").names(written.get("isolate", ()))
        common = {key: value for key, value in written.items() if key not in _TOP_LEVEL_KEYS}
        self.common = ConfigLayer.read(common, location, is_top_level=True)
        self.declares_tenants = "tenants" in written
        self.tenants = _read_tenants(written.get("tenants", {}), location / "tenants")
        self.limits = ToolboxLimits.of(self.common.limits)
        self.prices = read_prices(written.get("prices", {}), location / "prices")
        self.tables_read: set[str] = set()

    def plugins_with_tables(self) -> list[str]:
        """Return the installed plugins that a table is named after, at the top or in a tenant."""
        keys = [key for layer in (self.common, *self.tenants.values()) for key in layer.tables]
        installed = entry_points.names(entry_points.PLUGINS) if keys else ()
        return [key for key in dict.fromkeys(keys) if key in installed]

    def check_tables(self, top_level: Collection[str], per_tenant: Collection[str]) -> None:
        """Refuse a key that neither Ciel nor a plugin owns."""
        if self.common.tables:
            installed = entry_points.names(entry_points.PLUGINS)
            known = {*KEYS, *_TOP_LEVEL_KEYS, *installed, *top_level}
            self.common.location.table(self.common.tables, known)
        for layer in self.tenants.values():
            layer.location.table(layer.tables, (*KEYS, *per_tenant))


@public("ciel.runtime")
class Config:
    """A config file or mapping, with its shape checked. Plugins receive it in their hooks.

    Args:
        source: The path of a file, or a mapping.
        check_plugin_keys: Refuse at once a key that no installed plugin owns. If false, the
            toolbox checks it, since a plugin object that is given there may own it.

    Attributes:
        folder: Where relative paths start: the file's folder, or else the current one.
        plugins: The plugins that it names, in `plugins` or by having a table of their name.
        isolated: The toolsets that must run in a sandbox.
    """

    folder: Path
    isolated: tuple[str, ...]
    plugins: tuple[str, ...]

    def __init__(self, source: Source = None, *, check_plugin_keys: bool = True) -> None:
        self._parsed = ParsedConfig(source)
        self.folder = self._parsed.folder
        named = [*self._parsed.named_plugins, *self._parsed.plugins_with_tables()]
        self.isolated = self._parsed.isolated
        self.plugins = tuple(dict.fromkeys([*named, ISOLATION] if self.isolated else named))
        if check_plugin_keys:
            self._parsed.check_tables((), self.plugins)

    @property
    def tenants(self) -> tuple[str, ...]:
        """The ids under `[tenants]`, with `"*"` if it is there."""
        return tuple(self._parsed.tenants)

    @property
    def model(self) -> str | None:
        """The name of the top-level model."""
        common = self._parsed.common
        name: str | None = expanded(common.model.get("name"), common.location / "model")
        return name

    def read(self, name: str, model: type[Model], *, context: Context | None = None) -> Model:
        """Return a plugin's table as a pydantic model. A `ConfigError` names each mistake.

        With the `context` of a call, that tenant's table is laid over the top-level one. For
        that, the plugin must declare the table in the hook `ciel_tenant_tables`.
        """
        if context is None:
            location = self._parsed.common.location / name
            paths = {"base": self.folder}
            return read_table(model, self.section(name), location.error, context=paths)
        if not isinstance(table := scope_of(context).tenant_table(name), model):
            raise PluginError(
                f"No plugin of this call's toolbox declares the table {name!r} as "
                f"{model.__name__}. Return it from the hook ciel_tenant_tables."
            )
        return table

    def section(self, plugin: str, *keys: str) -> Any:
        """Return a plugin's own top-level table, or a value in it, with variables filled in.

        It is an empty dict if the config has none.
        """
        self._parsed.tables_read.add(plugin)
        value: Any = self._parsed.common.tables
        location = self._parsed.common.location
        for key in (plugin, *keys):
            value, location = location.table(value).get(key, {}), location / key
        return expanded(value, location)

    def error(self, problem: str, *keys: str) -> ConfigError:
        """Return a `ConfigError` that names a key's file and line, for a plugin to raise."""
        return self._parsed.common.location.error(problem, *keys)


ConfigLike = Config | Source


def parsed(config: Config) -> ParsedConfig:
    return config._parsed


def check_tenant_id(tenant_id: object) -> None:
    if not isinstance(tenant_id, str) or not 0 < len(tenant_id) <= MAX_TENANT_ID:
        raise UnknownTenant(
            f"A tenant id is text of 1 to {MAX_TENANT_ID} characters, not {tenant_id!r:.140}."
        )


def _read_tenants(written: object, location: Location) -> dict[str, ConfigLayer]:
    tenants = {}
    for tenant_id, table in location.table(written).items():
        try:
            check_tenant_id(tenant_id)
        except UnknownTenant as error:
            raise location.error(str(error), tenant_id) from None
        tenants[tenant_id] = ConfigLayer.read(table, location / tenant_id)
    return tenants
