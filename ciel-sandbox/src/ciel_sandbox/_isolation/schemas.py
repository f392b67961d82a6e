"""Refusing a worker's schema that would make the host's validator stall."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

MAX_DEPTH = 64
MAX_CHECKS = 20_000

# These keywords apply schemas to the value itself, and those to its parts.
_IN_PLACE = ("allOf", "anyOf", "oneOf", "not", "if", "then", "else")
_IN_PARTS = (
    *("items", "prefixItems", "contains", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
_UNSUPPORTED = ("$dynamicRef", "$recursiveRef")


def check_schema(schema: dict[str, Any]) -> None:
    """Raise a `ValueError` that completes "The tool is left out: "."""
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        groups = [each.values() if isinstance(each, dict) else each for each in level]
        level = [item for group in groups for item in group if isinstance(item, dict | list)]
        # An inner $id would give references another meaning than the one that is counted here.
        if any(isinstance(each, dict) and isinstance(each.get("$id"), str) for each in level):
            raise ValueError("its schema has an inner $id")
    try:
        is_too_large = bool(level) or _checks(schema, schema, {}) > MAX_CHECKS
    except RecursionError:
        is_too_large = True
    if is_too_large:
        raise ValueError(f"its schema has over {MAX_DEPTH} levels, or {MAX_CHECKS:,} branches")


def _checks(node: Any, root: dict[str, Any], known: dict[int, int]) -> int:
    """Count the schemas that one value can meet. A few references can make billions of them."""
    if not isinstance(node, dict):
        return 1
    if id(node) not in known:
        known[id(node)] = 1  # This ends a circle.
        if any(keyword in node for keyword in _UNSUPPORTED):
            raise ValueError("its schema has a dynamic reference")
        every = [*_under(node, *_IN_PLACE, *_IN_PARTS)]
        every += _named(node, "dependentSchemas", "dependencies", "patternProperties")
        every += [_target(node["$ref"], root)] if "$ref" in node else []
        by_name = [_checks(inner, root, known) for inner in _named(node, "properties")]
        total = sum(_checks(inner, root, known) for inner in every)
        known[id(node)] = 1 + total + max(by_name, default=0)
    return known[id(node)]


def _under(node: dict[str, Any], *keywords: str) -> Iterator[Any]:
    for value in (node[keyword] for keyword in keywords if keyword in node):
        yield from value if isinstance(value, list) else [value]


def _named(node: dict[str, Any], *keywords: str) -> Iterator[Any]:
    for value in map(node.get, keywords):
        yield from value.values() if isinstance(value, dict) else ()


def _target(reference: object, root: Any) -> Any:
    start, *steps = unquote(str(reference)).split("/")
    try:
        if start != "#":
            raise LookupError
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
    except (LookupError, TypeError, ValueError):
        raise ValueError(f"the reference {reference!r:.100} is not a path in its schema") from None
    return root
