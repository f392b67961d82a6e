"""What is set for tenants: the top of the config, `[tenants.ID]`, or a tenant source's answer."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import attrs

from ciel._config.file import line_of
from ciel._config.limits import read_limits
from ciel._values.errors import ConfigError
from ciel._values.names import did_you_mean

KEYS = (
    *("model", "toolsets", "deny", "approval", "roles"),
    *("settings", "instructions", "hide_errors", "limits", "guard", "pinned_tools"),
)
_MODEL_KEYS = ("name", "api_key", "base_url", "options")
_MAX_DEPTH = 32


@attrs.frozen
class Location:
    """Where a value was written, for errors to name."""

    origin: str
    text: str = attrs.field(default="", repr=False, eq=False)
    keys: tuple[str, ...] = ()

    def __truediv__(self, key: object) -> Location:
        return Location(self.origin, self.text, (*self.keys, str(key)))

    def error(self, problem: str, *below: str) -> ConfigError:
        keys = (*self.keys, *map(str, below))
        line = line_of(self.text, keys)
        origin = f"{self.origin}, line {line}" if line else self.origin
        return ConfigError(": ".join(filter(None, [origin, ".".join(keys), problem])))

    def table(self, value: object, keys: Collection[str] | None = None) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise self.error(f"expected a table, not {type(value).__name__}.")
        for key in value if keys is not None else ():
            if key not in (keys or ()):
                hint = did_you_mean(str(key), keys or (), or_list=True)
                raise self.error(f"unknown key.{hint}", key)
        return value

    def filled(self, value: object, keys: Collection[str] | None = None) -> dict[str, Any]:
        """Return a table without the keys whose value is None, such as a database's NULLs."""
        return {key: item for key, item in self.table(value, keys).items() if item is not None}

    def names(self, value: object) -> tuple[str, ...]:
        if not isinstance(value, list | tuple | set) or not all(isinstance(v, str) for v in value):
            raise self.error('expected a list of names, such as ["one", "two"].')
        return tuple(value)


class ModelChoice(NamedTuple):
    """`model = "…"`, or the table `model`."""

    name: str | None = None
    api_key: str | None = None
    base_url: str | None = None
    options: Mapping[str, Any] | None = None

    def over(self, base: ModelChoice) -> ModelChoice:
        """This choice laid over another, whose key never goes to another vendor or address."""
        if self.name and base.name and self.name.partition(":")[0] != base.name.partition(":")[0]:
            base = ModelChoice()
        if self.base_url and self.base_url != base.base_url:
            # An empty key also keeps the vendor's variable from being read.
            harmless = {k: v for k, v in (base.options or {}).items() if not k.startswith("extra_")}
            base = base._replace(api_key="", options=harmless)
        return ModelChoice(
            self.name or base.name,
            base.api_key if self.api_key is None else self.api_key,
            self.base_url or base.base_url,
            {**(base.options or {}), **(self.options or {})},
        )

    def __repr__(self) -> str:
        return f"ModelChoice({self.name!r})"


class GuardTable(NamedTuple):
    """The table `[guard]`. `targets` maps the name of a tool to the names of parameters."""

    known: tuple[str, ...]
    targets: Mapping[str, tuple[str, ...]]

    @classmethod
    def read(cls, given: object, location: Location) -> GuardTable:
        table = location.table({} if given is True else given, cls._fields)
        targets = (location / "targets").table(table.get("targets", {}))
        return cls(
            (location / "known").names(table.get("known", ())),
            {name: (location / "targets" / name).names(targets[name]) for name in targets},
        )


@attrs.frozen(kw_only=True)
class ConfigLayer:
    """One layer of the config.

    Its strings are templates: `${VAR}` is a variable and `$${` is a plain `${`. A tenant source's
    layer is not `trusted` to read the environment. `tables` holds the keys that plugins own.
    """

    location: Location
    trusted: bool = True
    toolsets: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    approval: tuple[str, ...] = ()
    pinned_tools: tuple[str, ...] = ()
    guard: GuardTable | None = None
    roles: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)
    instructions: str = attrs.field(default="", repr=False)
    hide_errors: bool | None = None
    limits: Mapping[str, Any] = attrs.field(factory=dict)
    settings: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict, repr=False)
    model: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    tables: Mapping[str, Any] = attrs.field(factory=dict, repr=False)

    @classmethod
    def read(
        cls, given: object, location: Location, *, trusted: bool = True, is_top_level: bool = False
    ) -> ConfigLayer:
        """Check the shape of Ciel's own keys. Other keys go to `tables`, unchecked."""
        written = location.table(given)
        model = written.get("model") or {}
        model = {"name": model} if isinstance(model, str) else model
        model = (location / "model").filled(model, _MODEL_KEYS)
        for key, value in model.items():
            if key == "options":
                (location / "model" / key).table(value)
            elif not isinstance(value, str):
                raise location.error("expected text.", "model", key)
        settings = (location / "settings").table(written.get("settings", {}))
        for name, values in settings.items():
            (location / "settings" / name).table(values)
        roles = (location / "roles").table(written.get("roles", {}))
        instructions = written.get("instructions")
        if not isinstance(instructions, str | None):
            raise location.error("expected text.", "instructions")
        hide_errors = written.get("hide_errors")
        if not isinstance(hide_errors, bool | None):
            raise location.error("expected true or false, without quotes.", "hide_errors")
        guard, limits = written.get("guard"), written.get("limits")
        tables = {key: value for key, value in written.items() if key not in KEYS}

        def copied(text: str, _: Location) -> str:
            return text if trusted else text.replace("${", "$${")

        return cls(
            location=location,
            trusted=trusted,
            toolsets=(location / "toolsets").names(written.get("toolsets", ())),
            deny=(location / "deny").names(written.get("deny", ())),
            approval=(location / "approval").names(written.get("approval", ())),
            pinned_tools=(location / "pinned_tools").names(written.get("pinned_tools", ())),
            guard=None if guard is None else GuardTable.read(guard, location / "guard"),
            roles={role: (location / "roles" / role).names(roles[role]) for role in roles},
            instructions=copied(instructions or "", location),
            hide_errors=hide_errors,
            limits=read_limits(
                {} if limits is None else limits, location / "limits", is_top_level=is_top_level
            ),
            settings=_map_text(settings, location / "settings", copied),
            model=_map_text(model, location / "model", copied),
            tables=_map_text(tables, location, copied),
        )

    def model_choice(self) -> ModelChoice:
        return ModelChoice(**expanded(self.model, self.location / "model"))


def laid_over(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge at every depth; any other value replaces."""
    merged = dict(base)
    for key, value in layer.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = laid_over(base[key], value) if both_tables else value
    return merged


def expanded(value: Any, location: Location) -> Any:
    """The value with the environment's variables filled in."""
    return _map_text(value, location, _expand)


def _expand(text: str, location: Location) -> str:
    def fill(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not match[1]:
            raise location.error(
                "write a variable as ${NAME} or ${NAME:-default}, and a plain ${ as $${."
            )
        if match[2] is not None:  # As in a shell, an empty variable also gives the default.
            return os.environ.get(match[1]) or match[2]
        if match[1] not in os.environ:
            raise location.error(f"the environment variable {match[1]} is not set. Set it.")
        return os.environ[match[1]]

    return re.sub(r"\$\$\{|\$\{(?:(\w+)(?::-([^{}]*))?\})?", fill, text)


def _map_text(
    value: Any, location: Location, change: Callable[[str, Location], str], depth: int = 0
) -> Any:
    if depth > _MAX_DEPTH:
        raise location.error(f"nested over the limit of {_MAX_DEPTH} levels.")
    if isinstance(value, str):
        return change(value, location) if "${" in value else value
    if isinstance(value, Mapping):
        return {k: _map_text(item, location / k, change, depth + 1) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, location, change, depth + 1) for item in value]
    return value
