"""One tenant's tools, settings and secrets."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable
from pathlib import Path

import pydantic
from pydantic_core import ErrorDetails

from ciel._setup.catalog import Catalog
from ciel._setup.table import Table, expanded, laid_over
from ciel._setup.workspaces import Workspaces
from ciel._tools.settings import Settings, WorkspaceSettings
from ciel._tools.toolset import Toolset
from ciel._values.errors import ConfigError, choices
from ciel._values.secrets import Secrets, secrets_in


class Tenant:
    """Broken settings are kept as errors, so that the tenant's tools can still be listed."""

    def __init__(
        self,
        id: str | None,
        layers: tuple[Table, ...],
        catalog: Catalog,
        *,
        folder: Path,
        workspaces: Workspaces | None,
    ) -> None:
        self.id = id
        self.layers = layers
        self.catalog = catalog
        self.secrets = Secrets()
        self._folder = folder
        self._workspaces = workspaces
        self._settings: dict[Toolset, Settings] = {}
        self._faults: dict[Toolset, ConfigError] = {}
        self.prepare(catalog.settings_owners)

    def prepare(self, toolsets: Iterable[Toolset]) -> None:
        """Read the settings of these toolsets, and learn their secrets."""
        models = {t: t.settings for t in toolsets if t.settings and t not in self._settings}
        for toolset, model in models.items():
            if self._workspaces and issubclass(model, WorkspaceSettings):
                self._workspaces.learn(toolset.name, model)
        for toolset, model in models.items():
            try:
                self._settings[toolset] = self._read(toolset.name, model)
            except ConfigError as fault:
                self._faults[toolset] = fault
        self._refuse_nested_roots()
        keys = (_model_key(layer) for layer in self.layers)
        self.secrets = Secrets([*secrets_in(list(self._settings.values())), *filter(None, keys)])

    def settings(self, toolset: Toolset | None) -> Settings | None:
        if toolset in self._faults:
            raise copy.copy(self._faults[toolset])
        return self._settings.get(toolset) if toolset else None

    def check(self) -> None:
        """Raise if any of its settings are broken."""
        if self._faults:
            self.settings(next(iter(self._faults)))

    @property
    def is_sound(self) -> bool:
        return not self._faults

    def _read(self, name: str, model: type[Settings]) -> Settings:
        merged: dict[str, object] = {}
        for layer in self.layers:
            check_keys(layer, name, model)
            merged = laid_over(merged, layer.settings.get(name, {}))
        places = {key: self._layer_of(name, key).place / "settings" / name / key for key in merged}
        values = {key: expanded(value, places[key]) for key, value in merged.items()}
        faults = []
        try:
            settings = model.model_validate(
                values, context={"tenant_id": self.id, "base": self._folder}
            )
        except pydantic.ValidationError as failure:
            faults = [self._describe(name, error) for error in failure.errors(include_input=False)]
        except Exception as error:
            place = self.layers[-1].place / "settings" / name
            faults = [str(place.error(f"a validator raised {error!r}."))]
        if faults:
            # A validator may quote the value that it refuses, which may be a secret.
            raise ConfigError(Secrets(_secret_inputs(model, values)).mask("\n".join(faults)))
        if self._workspaces and self.id and isinstance(settings, WorkspaceSettings):
            self._workspaces.claim(self.id, name, settings, self._layer_of(name, "root"))
        return settings

    def _describe(self, toolset: str, error: ErrorDetails) -> str:
        place = self._layer_of(toolset, *error["loc"][:1]).place / "settings" / toolset
        for key in error["loc"]:
            place /= key
        return str(place.error("missing. Set it." if error["type"] == "missing" else error["msg"]))

    def _refuse_nested_roots(self) -> None:
        """A command in the outer folder could swap the inner one for a link."""
        spaces = {t: s for t, s in self._settings.items() if isinstance(s, WorkspaceSettings)}
        for (inner, within), (outer, around) in itertools.permutations(spaces.items(), 2):
            if around.runs_commands and around.root in within.root.parents:
                place = self._layer_of(outer.name, "root").place / "settings" / outer.name / "root"
                self._faults[inner] = place.error(
                    f"the root of {inner.name!r} lies inside the root of {outer.name!r}, "
                    "whose commands could redirect it. Make them the same, or keep them apart."
                )

    def _layer_of(self, toolset: str, key: object = None) -> Table:
        """The layer that sets a key, or else the one in which it is best set."""
        setting = (
            layer for layer in reversed(self.layers) if key in layer.settings.get(toolset, ())
        )
        return next(setting, self.layers[-1])


def check_keys(layer: Table, name: str, model: type[Settings]) -> None:
    if model.model_config.get("extra") == "forbid" and name in layer.settings:
        fields = model.model_fields.items()
        if all(isinstance(field.validation_alias, str | None) for _, field in fields):
            known = [str(field.validation_alias or key) for key, field in fields]
            if key := next((key for key in layer.settings[name] if key not in known), None):
                place = layer.place / "settings" / name / key
                raise place.error(f"unknown key.{choices(str(key), known)}")


def _secret_inputs(model: type[Settings], values: dict[str, object]) -> list[str]:
    secret = (key for key, field in model.model_fields.items() if "Secret" in str(field.annotation))
    return [value for key in secret if isinstance(value := values.get(key), str)]


def _model_key(layer: Table) -> str | None:
    try:
        return layer.model_choice().api_key if layer.model else None
    except ConfigError:  # An agent raises it when it needs the model.
        return None
