"""Mending the slips that models make in arguments, where the schema leaves no doubt.

At any depth, and only where the schema does not accept the value as it is: text is decoded, a
whole number becomes text, and an empty value for an optional property is dropped.
"""

from __future__ import annotations

import contextlib
import re
from typing import Any

from ciel._tools import problems
from ciel._values.arguments import CheckedCopy, InvalidArguments, decode
from ciel._values.schema import Schema

Path = tuple[str | int, ...]

_NOT_FINITE = re.compile(r"(?i)\s*[+-]?(nan|inf|infinity)\s*")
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
    """Repairs values against one schema. Validation comes after."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema
        self._branches_of: dict[int, list[Schema]] = {}

    def repair(self, arguments: dict[str, Any]) -> dict[str, Any]:
        repaired: dict[str, Any] = self._repair(arguments, self._branches(self._root), ())
        return repaired

    def _repair(self, value: Any, branches: list[Schema], path: Path) -> Any:
        fitting = _fitting(value, branches)
        if _is_number_for_date(value, fitting or branches):
            problem = problems.wrong(path, value, "Write a date in ISO 8601, as in 2030-01-31")
            raise problems.refusal([problem], self._root)
        if not fitting:
            value = self._convert(value, branches, path)
            fitting = _fitting(value, branches)
        if fitting and isinstance(value, list):
            return [
                self._repair(item, self._union([_item(b, index) for b in fitting]), (*path, index))
                for index, item in enumerate(value)
            ]
        if fitting and isinstance(value, dict):
            return self._repair_object(value, fitting, path)
        return value

    def _convert(self, value: Any, branches: list[Schema], path: Path) -> Any:
        # pydantic would read these as the numbers 1, 0, NaN and infinity.
        is_no_number = type(value) is bool or (type(value) is str and _NOT_FINITE.fullmatch(value))
        if is_no_number and _fitting(0, branches):
            raise problems.refusal([problems.wrong(path, value, "It is not a number")], self._root)
        if type(value) is int:
            is_plain_text = any("format" not in branch for branch in _fitting("", branches))
            return str(value) if is_plain_text else value
        if type(value) is str:
            with contextlib.suppress(InvalidArguments):
                decoded = CheckedCopy().of(decode(value), len(path) + 1)
                if _fitting(decoded, branches):
                    return decoded
        return value

    def _repair_object(self, sent: Schema, shapes: list[Schema], path: Path) -> Schema:
        repaired = {}
        for name, value in sent.items():
            owners = [shape for shape in shapes if name in shape.get("properties", ())]
            branches = self._union(
                [shape["properties"][name] for shape in owners]
                or [shape.get("additionalProperties") for shape in shapes]
            )
            optional = any(name not in shape.get("required", ()) for shape in owners)
            value = self._repair(value, branches, (*path, name))
            if not (optional and value in (None, "", "null") and not _fitting(value, branches)):
                repaired[name] = value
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


def _is_number_for_date(value: Any, branches: list[Schema]) -> bool:
    """pydantic would take 20300131 for seconds since 1970."""
    formats = {branch.get("format") for branch in branches if branch.get("type") != "null"}
    is_for_date = bool(formats) and formats <= {"date", "date-time"}
    return is_for_date and re.fullmatch(r"-?[0-9.]+", str(value)) is not None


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
