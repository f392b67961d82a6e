"""Mending the slips that models make in arguments, where the schema leaves no doubt.

Two rules, at any depth: text is decoded where the schema does not accept text, and `null` is
dropped where the schema does not accept it and does not require the property.
"""

from __future__ import annotations

from typing import Any

from ciel._values.arguments import CheckedCopy, InvalidArguments, decode
from ciel._values.schema import Schema

_JSON_TYPES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class Repairer:
    """Repairs values against one schema. It never judges: validation comes after."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._branches_of: dict[int, list[Schema]] = {}

    def repair(self, arguments: dict[str, Any]) -> dict[str, Any]:
        repaired: dict[str, Any] = self._repair(arguments, self._branches(self._root), 1)
        return repaired

    def accepts(self, parameter: str, value: Any) -> bool:
        """Whether a parameter takes values of this one's JSON type."""
        return bool(_fitting(value, self._branches(self._root["properties"][parameter])))

    def _repair(self, value: Any, branches: list[Schema], depth: int) -> Any:
        fitting = _fitting(value, branches)
        if isinstance(value, str) and not fitting:
            try:
                decoded = CheckedCopy().of(decode(value), depth)
            except InvalidArguments:
                return value
            if fitting := _fitting(decoded, branches):
                value = decoded
        if not fitting:
            return value
        if isinstance(value, list):
            return [
                self._repair(item, self._union([_item(b, index) for b in fitting]), depth + 1)
                for index, item in enumerate(value)
            ]
        return self._repair_object(value, fitting, depth) if isinstance(value, dict) else value

    def _repair_object(self, sent: Schema, shapes: list[Schema], depth: int) -> Schema:
        repaired = {}
        for name, value in sent.items():
            owners = [shape for shape in shapes if name in shape.get("properties", ())]
            branches = self._union(
                [shape["properties"][name] for shape in owners]
                or [shape.get("additionalProperties") for shape in shapes]
            )
            optional = any(name not in shape.get("required", ()) for shape in owners)
            if value is not None or not optional or _fitting(None, branches):
                repaired[name] = self._repair(value, branches, depth + 1)
        return repaired

    def _union(self, schemas: list[Any]) -> list[Schema]:
        unique = {id(branch): branch for schema in schemas for branch in self._branches(schema)}
        return list(unique.values())

    def _branches(self, schema: Any) -> list[Schema]:
        """The plain schemas that one stands for, through references and unions."""
        if not isinstance(schema, dict):
            return [_ANYTHING]
        if id(schema) not in self._branches_of:
            self._branches_of[id(schema)] = self._flatten(schema, set())
        return self._branches_of[id(schema)]

    def _flatten(self, schema: Any, seen: set[int]) -> list[Schema]:
        if not isinstance(schema, dict):
            return [_ANYTHING]
        if id(schema) in seen:
            return []
        seen.add(id(schema))
        inner = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
        if "$ref" in schema:
            inner.append(self._follow(schema["$ref"]))
        if not inner or "properties" in schema or schema.get("type") not in (None, "object"):
            return [schema]
        return [branch for member in inner for branch in self._flatten(member, seen)]

    def _follow(self, reference: str) -> Any:
        target: Any = self._root
        for step in reference.split("/")[1:]:
            target = target.get(step) if isinstance(target, dict) else None
        return target


_ANYTHING: Schema = {}


def _item(array: Schema, index: int) -> Any:
    leading = array.get("prefixItems", ())
    return leading[index] if index < len(leading) else array.get("items")


def _fitting(value: Any, branches: list[Schema]) -> list[Schema]:
    """The branches that take values of this one's JSON type."""
    kinds = _JSON_TYPES.get(type(value), set())
    return [branch for branch in branches if (types := _types(branch)) is None or types & kinds]


def _types(schema: Schema) -> set[str] | None:
    if declared := schema.get("type"):
        return {declared} if isinstance(declared, str) else set(declared)
    if listed := [schema["const"]] if "const" in schema else schema.get("enum"):
        return {kind for value in listed for kind in _JSON_TYPES.get(type(value), ())}
    return None
