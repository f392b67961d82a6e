"""What is set for tenants: the top of the config, `[tenants.ID]`, or a tenant source's answer."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import attrs

from ciel._setup.config_file import line_of
from ciel._values.errors import ConfigError, choices

KEYS = ("model", "toolsets", "deny", "approval", "settings")
_MODEL_KEYS = ("name", "api_key", "base_url", "options")
_MAX_DEPTH = 32


@attrs.frozen
class Place:
    """Where a value was written, for errors to name."""

    origin: str
    text: str = attrs.field(default="", repr=False, eq=False)
    keys: tuple[str, ...] = ()

    def __truediv__(self, key: object) -> Place:
        return Place(self.origin, self.text, (*self.keys, str(key)))

    def error(self, problem: str) -> ConfigError:
        line = line_of(self.text, self.keys)
        origin = f"{self.origin}, line {line}" if line else self.origin
        return ConfigError(": ".join(filter(None, [origin, ".".join(self.keys), problem])))

    def table(self, value: object, keys: Collection[str] | None = None) -> Mapping[str, Any]:
        if not isinstance(value, Mapping):
            raise self.error(f"expected a table, not {type(value).__name__}.")
        for key in value if keys is not None else ():
            if key not in (keys or ()):
                raise (self / key).error(f"unknown key.{choices(str(key), keys or ())}")
        return value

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


@attrs.frozen(kw_only=True)
class Table:
    """One layer. Its strings are templates: `${VAR}` is a variable and `$${` is a plain `${`."""

    place: Place
    trusted: bool = True
    toolsets: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    approval: tuple[str, ...] = ()
    settings: Mapping[str, Mapping[str, Any]] = attrs.field(factory=dict, repr=False)
    model: Mapping[str, Any] = attrs.field(factory=dict, repr=False)

    @classmethod
    def read(cls, given: object, place: Place, *, trusted: bool = True) -> Table:
        """Check a layer's shape. A tenant source's is not `trusted` to read the environment."""
        written = place.table(given, KEYS)
        model = written.get("model") or {}
        model = {"name": model} if isinstance(model, str) else model
        for key, value in (place / "model").table(model, _MODEL_KEYS).items():
            if key == "options":
                (place / "model" / key).table(value)
            elif not isinstance(value, str):
                raise (place / "model" / key).error("expected text.")
        settings = (place / "settings").table(written.get("settings", {}))
        for name, values in settings.items():
            (place / "settings" / name).table(values)

        def copied(text: str, _: Place) -> str:
            return text if trusted else text.replace("${", "$${")

        return cls(
            place=place,
            trusted=trusted,
            toolsets=(place / "toolsets").names(written.get("toolsets", ())),
            deny=(place / "deny").names(written.get("deny", ())),
            approval=(place / "approval").names(written.get("approval", ())),
            settings=_map_text(settings, place / "settings", copied),
            model=_map_text(model, place / "model", copied),
        )

    def model_choice(self) -> ModelChoice:
        return ModelChoice(**expanded(self.model, self.place / "model"))


def laid_over(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge at every depth; any other value replaces."""
    merged = dict(base)
    for key, value in layer.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = laid_over(base[key], value) if both_tables else value
    return merged


def expanded(value: Any, place: Place) -> Any:
    """The value with the environment's variables filled in."""
    return _map_text(value, place, _expand)


def _expand(text: str, place: Place) -> str:
    def fill(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not match[1]:
            raise place.error("write a variable as ${NAME}, and a plain ${ as $${.")
        if match[1] not in os.environ:
            raise place.error(f"the environment variable {match[1]} is not set. Set it.")
        return os.environ[match[1]]

    return re.sub(r"\$\$\{|\$\{(?:(\w+)\})?", fill, text)


def _map_text(value: Any, place: Place, change: Callable[[str, Place], str], depth: int = 0) -> Any:
    if depth > _MAX_DEPTH:
        raise place.error(f"nested over the limit of {_MAX_DEPTH} levels.")
    if isinstance(value, str):
        return change(value, place) if "${" in value else value
    if isinstance(value, Mapping):
        return {k: _map_text(item, place / k, change, depth + 1) for k, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, place, change, depth + 1) for item in value]
    return value
