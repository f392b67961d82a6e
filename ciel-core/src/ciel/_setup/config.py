"""The operator's configuration."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from ciel._setup import config_file, discovery
from ciel._setup.table import KEYS, Place, Table, expanded
from ciel._values.errors import ConfigError, UnknownTenant

MAX_TENANT_ID = 128


@attrs.frozen(kw_only=True)
class Limits:
    """`[limits]`."""

    result_chars: int = 40_000
    calls_per_tenant: int = 64


_LOWEST_LIMITS = {"result_chars": 100, "calls_per_tenant": 1}


class Config:
    """A config file or mapping, with its shape checked. Plugins receive it in their hooks.

    Attributes:
        folder: Where relative paths start: the file's folder, or else the current one.
        plugins: The plugins that it names, in `plugins` or by having a table of their name.
    """

    def __init__(self, source: str | os.PathLike[str] | Mapping[str, Any] | None = None) -> None:
        if source is None or isinstance(source, Mapping):
            written, place, self.folder = source or {}, Place("The config"), Path.cwd()
        else:
            path = Path(os.path.expanduser(source))
            text = config_file.read_text(path)
            written, place = config_file.parse(text, str(path)), Place(str(path), text)
            self.folder = path.absolute().parent

        own_keys = (*KEYS, "plugins", "tenants", "limits")
        self._sections = {key: value for key, value in written.items() if key not in own_keys}
        if self._sections:
            place.table(written, (*own_keys, *discovery.names(discovery.PLUGINS)))
        named = (place / "plugins").names(written.get("plugins", ()))
        self.plugins = tuple(dict.fromkeys([*named, *self._sections]))

        self._common = Table.read({key: written[key] for key in KEYS if key in written}, place)
        self._declares_tenants = "tenants" in written
        self._tenants: dict[str, Table] = {}
        for tenant_id, table in (place / "tenants").table(written.get("tenants", {})).items():
            try:
                check_tenant_id(tenant_id)
            except UnknownTenant as error:
                raise (place / "tenants" / tenant_id).error(str(error)) from None
            self._tenants[tenant_id] = Table.read(table, place / "tenants" / tenant_id)

        limits = (place / "limits").table(written.get("limits", {}), _LOWEST_LIMITS)
        for name, value in limits.items():
            if type(value) is not int or value < _LOWEST_LIMITS[name]:
                problem = f"expected a whole number of at least {_LOWEST_LIMITS[name]}."
                raise (place / "limits" / name).error(problem)
        self._limits = Limits(**limits)

    @property
    def tenants(self) -> tuple[str, ...]:
        """The ids under `[tenants]`, with `"*"` if it is there."""
        return tuple(self._tenants)

    @property
    def model(self) -> str | None:
        """The name of the top-level model."""
        name: str | None = expanded(self._common.model.get("name"), self._common.place / "model")
        return name

    def section(self, plugin: str, *keys: str) -> Any:
        """A plugin's own top-level table, or a value in it, with variables filled in.

        It is an empty dict if the config has none.
        """
        value, place = self._sections, self._common.place
        for key in (plugin, *keys):
            value, place = place.table(value).get(key, {}), place / key
        return expanded(value, place)

    def error(self, problem: str, *keys: str) -> ConfigError:
        """A `ConfigError` that names the file and the line of a key, for a plugin to raise."""
        return attrs.evolve(self._common.place, keys=keys).error(problem)


ConfigLike = Config | str | os.PathLike[str] | Mapping[str, Any] | None


def check_tenant_id(tenant_id: object) -> None:
    if not isinstance(tenant_id, str) or not 0 < len(tenant_id) <= MAX_TENANT_ID:
        raise UnknownTenant(
            f"A tenant id is text of 1 to {MAX_TENANT_ID} characters, not {tenant_id!r:.140}."
        )
