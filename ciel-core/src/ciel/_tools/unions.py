"""Bounding what a recursive union costs to validate.

pydantic tries each member of a union on a value. Where members hold the union again under the
same key, the work multiplies at every level, and a few hundred bytes could stall the process.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from ciel._values.arguments import InvalidArguments
from ciel._values.schema import Schema, map_schema

MAX_WORK = 50_000


def branching(schema: Schema) -> int:
    """How often one level of nesting may be validated: 1 unless a recursive union is untagged."""
    models: dict[str, Schema] = schema.get("$defs", {})
    widest = 1

    def measure(node: Schema) -> Schema:
        nonlocal widest
        members = [models[name] for branch in node.get("anyOf", ()) for name in _names(branch)]
        fields = (field for member in members for field in member.get("properties", {}).items())
        shared = Counter(key for key, field in fields if _names(field))
        widest = max(widest, *shared.values(), 1)
        return node

    for name, model in models.items():
        if name in _reachable(model, models):
            map_schema(model, measure)
    return widest


def check_work(arguments: dict[str, Any], factor: int) -> None:
    work = 0
    pending: list[tuple[Any, int]] = [(value, 1) for value in arguments.values()]
    while pending:
        value, cost = pending.pop()
        if isinstance(value, list):
            pending += [(item, cost) for item in value]
        elif isinstance(value, dict):
            pending += [(item, cost * factor) for item in value.values()]
            if (work := work + cost) > MAX_WORK:
                raise InvalidArguments("The arguments are too deeply nested to check. Nest less.")


def _names(schema: Schema) -> list[str]:
    """The models that a schema refers to."""
    names: list[str] = []

    def note(node: Schema) -> Schema:
        if node.get("$ref", "").startswith("#/$defs/"):
            names.append(node["$ref"].removeprefix("#/$defs/"))
        return node

    map_schema(schema, note)
    return names


def _reachable(model: Schema, models: dict[str, Schema]) -> set[str]:
    found: set[str] = set()
    pending = _names(model)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += _names(models[name])
    return found
