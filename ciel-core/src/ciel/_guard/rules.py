"""Which values of a call someone must vouch for. The model is taken to be hijacked. The rules:

1. The guard looks at a call that writes, or whose tool has `targets`.
2. Each target, and each link in the other arguments, must appear whole in the user's own
   messages, or be known to the tenant.
3. A write asks if its tool declares no targets, or if the declared ones are all empty.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ciel._config.layer import GuardTable
from ciel._guard.links import LONGEST_LINK, addresses_in, links_in
from ciel._guard.trust import KnownTargets, UserMessages
from ciel._tools.tool import Tool, unknown_target
from ciel._values.schema import Schema, map_schema

MOST_VALUES = 1000

_LONGEST_SHOWN = 300


class Value(NamedTuple):
    """A target or a link, and the parameter that holds it."""

    text: str
    parameter: str
    is_link: bool


class Findings(NamedTuple):
    """The concerns that nobody can lift, and the values that need someone to vouch for them."""

    concerns: list[str]
    values: list[Value]


class Guard:
    """A tenant's `[guard]`. Its own table adds to the top-level one."""

    def __init__(self, tables: Sequence[GuardTable]) -> None:
        self._tables = tables

    @functools.cached_property
    def known(self) -> KnownTargets:
        return KnownTargets(pattern for table in self._tables for pattern in table.known)

    def targets_of(self, tool: Tool) -> tuple[str, ...] | None:
        declared = [
            table.targets[tool.name] for table in self._tables if tool.name in table.targets
        ]
        return tuple(itertools.chain(*declared)) if declared else tool.targets

    def looks_at(self, tool: Tool) -> bool:
        return bool(self.targets_of(tool)) or not (tool.read_only or tool.only_calls_tools)

    def examine(self, tool: Tool, arguments: Mapping[str, Any]) -> Findings:
        """Look at a call's arguments, which are JSON data."""
        targets, concerns = self.targets_of(tool), []
        walk = _Walk(tool, targets or ())
        values = list(itertools.islice(walk.arguments(arguments), MOST_VALUES + 1))
        if targets is None:
            concerns.append(f"{tool.name} changes something, and does not declare its targets.")
        elif misspelt := unknown_target(tool, targets):
            concerns.append(f"[guard] names the target {misspelt!r}, which {tool.name} lacks.")
        elif len(values) > MOST_VALUES:
            concerns.append(f"The call has over {MOST_VALUES:,} targets and links.")
        elif targets and not tool.read_only and all(value.is_link for value in values):
            concerns.append(f"The call names no target: {', '.join(targets)} is empty or left out.")
        return Findings(concerns, list(dict.fromkeys(values)))


class _Walk:
    """Yields the targets of a call, and the links in its other arguments."""

    def __init__(self, tool: Tool, targets: Sequence[str]) -> None:
        self._tool = tool
        self._targets = targets

    def arguments(self, arguments: Mapping[str, Any]) -> Iterator[Value]:
        for name, value in arguments.items():
            yield from self._values(value, name, is_target=False)

    def _values(self, value: Any, path: str, *, is_target: bool) -> Iterator[Value]:
        is_target = is_target or path in self._targets
        if isinstance(value, Mapping):
            for key, item in value.items():
                # In a target, a key that the schema does not name is the model's choice too.
                if key not in self._property_names:
                    yield from self._values(key, path, is_target=is_target)
                inner = path if is_target else f"{path}.{key}"
                yield from self._values(item, inner, is_target=is_target)
        elif isinstance(value, list):
            for item in value:
                yield from self._values(item, path, is_target=is_target)
        elif value is None or value == "":
            return
        elif is_target or any(target.startswith(f"{path}.") for target in self._targets):
            text = str(int(value)) if isinstance(value, bool) else str(value).strip(" ")
            addresses = addresses_in(text) if "@" in text else None
            yield from (Value(each, path, False) for each in addresses or [text])
            if addresses:  # A display name may hold a link.
                yield from (Value(link, path, True) for link in links_in(text))
        elif isinstance(value, str):
            yield from (Value(link, path, True) for link in links_in(value))

    @functools.cached_property
    def _property_names(self) -> set[str]:
        names: set[str] = set()

        def collect(schema: Schema) -> Schema:
            names.update(schema.get("properties", ()))
            return schema

        map_schema(self._tool.spec.parameters, collect)
        return names


def not_known(values: Sequence[Value], known: KnownTargets) -> list[Value]:
    return [v for v in values if _is_too_long(v) or not known.has(v.text, is_link=v.is_link)]


def not_named(values: Sequence[Value], messages: UserMessages) -> list[Value]:
    return [v for v in values if _is_too_long(v) or not messages.names(v.text)]


def _is_too_long(value: Value) -> bool:
    return len(value.text) >= LONGEST_LINK


def concern_about(value: Value, masked: str) -> str:
    """Name a value for the approver. Look-alike characters are spelt out."""
    text = masked if len(masked) <= _LONGEST_SHOWN else f"{masked[:_LONGEST_SHOWN]}…"
    shown = repr(text) if masked.isascii() else f"{text!r} (spelt {text!a})"
    where = f"{'The link' if value.is_link else 'The target'} {shown} in {value.parameter!r:.100}"
    if masked.isdigit():
        return f"{where} is a bare number, and is not a known target."
    return f"{where} is not in the user's own messages, and is not a known target."
