"""Walking JSON Schemas, and reading the loose ones that people write by hand."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

Schema = dict[str, Any]

HIDDEN = "**********"  # A `SecretStr` is shown in the same way.

_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "contentSchema"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_PYTHON_TYPES = {
    "dict": "object",
    "list": "array",
    "tuple": "array",
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
}
_TYPE_NAMES = (*_PYTHON_TYPES, *_PYTHON_TYPES.values())


def map_schema(schema: Mapping[str, Any], change: Callable[[Schema], Schema]) -> Schema:
    """Copy a schema, passing each schema in it through `change`, innermost first.

    `change` gets a dict of its own to alter. It sees schemas only: never a table of property
    names, a default or an example, so a property may be named `title` or `type`.
    """

    def visit(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [visit(item) for item in value]
        return map_schema(value, change) if isinstance(value, Mapping) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _SCHEMAS:
            copy[keyword] = visit(value)
        elif keyword in _NAMED_SCHEMAS and isinstance(value, Mapping):
            copy[keyword] = {name: visit(inner) for name, inner in value.items()}
    return change(copy)


def secret_properties(schema: Mapping[str, Any]) -> frozenset[str]:
    """Return the properties that are or hold a password, as a `SecretStr` is described."""

    def holds_secret(node: Any, seen: set[str]) -> bool:
        if isinstance(node, list):
            return any(holds_secret(item, seen) for item in node)
        if not isinstance(node, Mapping):
            return False
        if isinstance(reference := node.get("$ref"), str) and reference not in seen:
            seen.add(reference)
            if holds_secret(schema.get("$defs", {}).get(reference.rpartition("/")[2]), seen):
                return True
        return node.get("format") == "password" or holds_secret(list(node.values()), seen)

    properties = schema.get("properties", {})
    return frozenset(name for name, each in properties.items() if holds_secret(each, set()))


def has_passwords(schema: Mapping[str, Any]) -> bool:
    return "'format': 'password'" in repr(schema)  # This is far quicker than a walk.


def without_passwords(value: Any, schema: Mapping[str, Any]) -> Any:
    """Copy JSON data, and hide each part that any branch of its schema calls a password."""

    def branches(nodes: list[Any]) -> list[Mapping[str, Any]]:
        found: dict[int, Mapping[str, Any]] = {}
        while nodes:
            if isinstance(node := nodes.pop(), list):
                nodes += node
            elif isinstance(node, Mapping) and id(node) not in found:
                found[id(node)] = node
                nodes += [node.get(keyword) for keyword in ("allOf", "anyOf", "oneOf")]
                if isinstance(reference := node.get("$ref"), str):
                    definitions = schema.get("$defs") or schema.get("definitions") or {}
                    nodes.append(definitions.get(reference.rpartition("/")[2]))
        return list(found.values())

    def of_field(node: Mapping[str, Any], name: str) -> Any:
        return node.get("properties", {}).get(name, node.get("additionalProperties"))

    def hide(value: Any, nodes: list[Any]) -> Any:
        nodes = branches(nodes)
        if not nodes or value is None:
            return value
        if isinstance(value, Mapping):
            return {k: hide(v, [of_field(node, k) for node in nodes]) for k, v in value.items()}
        if isinstance(value, list):
            items = branches([node.get(key) for node in nodes for key in ("items", "prefixItems")])
            return [hide(item, list(items)) for item in value]
        return HIDDEN if any(node.get("format") == "password" for node in nodes) else value

    return hide(value, [schema])


def object_schema(written: Mapping[str, Any] | None) -> Schema:
    """The schema of a tool's arguments, from a full schema, bare properties or nothing."""
    if written and "type" not in written and all(v in _TYPE_NAMES for v in written.values()):
        written = {name: {"type": kind} for name, kind in written.items()}
    if not written or _is_bare_properties(written):
        written = {"type": "object", "properties": written or {}}
    return {"type": "object", **map_schema(written, _with_json_type)}


def _is_bare_properties(written: Mapping[str, Any]) -> bool:
    if not all(isinstance(value, Mapping) for value in written.values()):
        return False
    # {"properties": {"type": "string"}} is one parameter that happens to have that name.
    properties = written.get("properties")
    return properties is None or not all(isinstance(p, Mapping | bool) for p in properties.values())


def _with_json_type(schema: Schema) -> Schema:
    kind = schema.get("type")
    if kind == "any":
        del schema["type"]
    elif isinstance(kind, str):
        schema["type"] = _PYTHON_TYPES.get(kind, kind)
    return schema
