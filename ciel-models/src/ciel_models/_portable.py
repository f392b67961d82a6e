"""Any JSON Schema, rewritten in the plain core of draft 2020-12 that vendors accept.

A rewritten schema allows what its source allows, so it does not rule a right call out.
What is taken out is told to the model in the description, and Ciel still enforces it.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import unquote

from ciel.providers import map_schema
from ciel_models._messages import Json

_DEFS = "#/$defs/"
_TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


def _each(is_right: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda values: isinstance(values, list) and bool(values) and all(map(is_right, values))


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _is_type(value: Any) -> bool:
    return value in _TYPES or (_each(_TYPES.__contains__)(value) and len(set(value)) == len(value))


def _is_pattern(text: Any) -> bool:
    # Vendors compile patterns with engines that lack Unicode classes, lookaround and named groups.
    if not isinstance(text, str) or re.search(r"\\[pP1-9]|\(\?[^:]|\[\[", text):
        return False
    try:
        return bool(re.compile(text))
    except (re.error, OverflowError):
        return False


_is_schema, _is_number = _is(dict, bool), _is(int, float)

# The keywords that are kept, each with a test of its value.
_KEYWORDS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("title", "description", "format", "$ref"), _is(str)),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), _is_count),
    **dict.fromkeys(("minProperties", "maxProperties"), _is_count),
    **dict.fromkeys(("anyOf", "allOf", "prefixItems"), _each(_is_schema)),
    **dict.fromkeys(("items", "additionalProperties"), _is_schema),
    **dict.fromkeys(("default", "const"), lambda _: True),
    **dict.fromkeys(("enum", "examples"), _each(lambda _: True)),
    "type": _is_type,
    "properties": _is(dict),
    "required": lambda names: names == [] or _each(_is(str))(names),
    "uniqueItems": _is(bool),
    "multipleOf": lambda value: _is_number(value) and value > 0,
    "pattern": _is_pattern,
}
# Taken out without a word: a model learns nothing from these.
_SILENT = ("$", "x-", "definitions", "discriminator")


def portable(schema: Json) -> Json:
    """The schema of a tool's arguments, as one object whose references all lead into `$defs`."""
    root, definitions = _in_plain_keywords(schema)
    root = _one_object(root, definitions)
    used = reachable(root, definitions)
    return {**root, "$defs": {name: definitions[name] for name in sorted(used)}} if used else root


def is_choice(schema: Json) -> bool:
    """Whether a tool takes one of several sets of parameters."""
    return any("anyOf" in part for part, _ in _parts(*_in_plain_keywords(schema)))


def _in_plain_keywords(schema: Json) -> tuple[Json, dict[str, Json]]:
    """The schema's root, and the definitions that its references now name."""
    names: dict[str, str] = {}
    pending: list[tuple[str, Json]] = []
    # An inner `$id` moves the base of the references below it. Those are not followed.
    targets = {} if _has_inner_id(schema) else schema

    def rewrite(node: Json) -> Json:
        pointer = node.pop("$ref", None)
        if isinstance(pointer, str) and (target := _resolve(pointer, targets)):
            if pointer not in names:
                names[pointer] = _new_name(pointer, names.values())
                pending.append((names[pointer], target))
            node["$ref"] = _DEFS + names[pointer]
        return _plain(node)

    root, definitions = map_schema(schema, rewrite), {}
    while pending:
        name, target = pending.pop()
        definitions[name] = map_schema(target, rewrite)
    return root, definitions


def reachable(schema: Json, definitions: dict[str, Json]) -> set[str]:
    """The names of the definitions that a schema refers to, directly or not."""
    found: set[str] = set()
    pending = [schema]

    def note(node: Json) -> Json:
        if "$ref" in node and (name := node["$ref"].removeprefix(_DEFS)) not in found:
            found.add(name)
            pending.append(definitions[name])
        return node

    while pending:
        map_schema(pending.pop(), note)
    return found


def described(node: Json, keywords: Collection[str]) -> Json:
    """The node with these keywords moved into its description."""
    told = [f"{k}: {json.dumps(v, ensure_ascii=False)}" for k, v in node.items() if k in keywords]
    kept = {keyword: value for keyword, value in node.items() if keyword not in keywords}
    if told:
        kept["description"] = f"{kept.get('description', '')} ({'; '.join(told)})".lstrip()
    return kept


def types_of(node: Json) -> list[str]:
    kind = node.get("type", [])
    return kind if isinstance(kind, list) else [kind]


def _has_inner_id(schema: Json) -> bool:
    ids: list[Any] = []

    def note(node: Json) -> Json:
        ids.append(node.get("$id"))
        return node

    map_schema(schema, note)
    return any(isinstance(id, str) and not id.startswith("#") for id in ids[:-1])


def _resolve(pointer: str, root: Json) -> Json | None:
    """What a reference within the schema points at. No other is ever followed."""
    start, *steps = unquote(pointer).split("/")
    target: Any = root if start == "#" else None
    for step in steps:
        if isinstance(target, list):
            target = {str(position): item for position, item in enumerate(target)}
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else None


def _new_name(pointer: str, taken: Collection[str]) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "", pointer.rpartition("/")[2]) or "Arguments"
    return name if name not in taken else _new_name(f"{name}_{len(taken)}", taken)


def _plain(node: Json) -> Json:
    if isinstance(node.get("items"), list):  # a tuple, as drafts before 2020 wrote it
        node["prefixItems"] = node.pop("items")
        node["items"] = node.pop("additionalItems", {})
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if "patternProperties" in node:
        node.pop("additionalProperties", None)
    node = {
        keyword: value
        for keyword, value in node.items()
        if keyword in _KEYWORDS or not keyword.startswith(_SILENT)
    }
    unfit = [k for k, value in node.items() if k not in _KEYWORDS or not _KEYWORDS[k](value)]
    node = described(node, unfit)

    if "required" in node:
        node["required"] = list(dict.fromkeys(node["required"]))
    if "properties" in node:
        node["properties"] = {name: _as_dict(inner) for name, inner in node["properties"].items()}
    for keyword in node.keys() & {"anyOf", "allOf", "prefixItems"}:
        node[keyword] = [_as_dict(inner) for inner in node[keyword]]
    if "array" in types_of(node) or "items" in node:  # OpenAI refuses an array without items
        node["items"] = {} if "prefixItems" in unfit else _as_dict(node.get("items"))
    return node


def _as_dict(schema: Any) -> Json:
    return schema if isinstance(schema, dict) else {}


def _one_object(root: Json, definitions: dict[str, Json]) -> Json:
    """Vendors refuse a choice or a reference at the top, so their properties are listed there."""
    unfit = root.keys() & {"enum", "const"}
    if not root.keys() & {"$ref", "anyOf", "allOf"}:
        return {
            **described(root, unfit),
            "type": "object",
            "properties": root.get("properties", {}),
        }

    parts = list(_parts(root, definitions))
    names = dict.fromkeys(name for part, _ in parts for name in part.get("properties", ()))
    required = [name for part, always in parts if always for name in part.get("required", ())]
    top = described({k: v for k, v in root.items() if k in ("title", "description", *unfit)}, unfit)
    for part, always in parts:
        if always and "anyOf" in part:
            top = described({**top, "anyOf": part["anyOf"]}, {"anyOf"})
    return {
        **top,
        "type": "object",
        "properties": {name: _parameter(name, root, definitions) for name in names},
        "required": list(dict.fromkeys(required)),
    }


def _parts(root: Json, definitions: dict[str, Json]) -> Iterator[tuple[Json, bool]]:
    """The schemas that describe the same object as `root`, and whether each always applies."""
    unseen = dict(definitions)

    def walk(node: Json, always: bool) -> Iterator[tuple[Json, bool]]:
        yield node, always
        if target := unseen.pop(node.get("$ref", "").removeprefix(_DEFS), None):
            yield from walk(target, always)
        for inner in node.get("allOf", ()):
            yield from walk(inner, always)
        for inner in node.get("anyOf", ()):
            yield from walk(inner, False)

    return walk(root, True)


def _parameter(name: str, root: Json, definitions: dict[str, Json]) -> Json:
    """A schema that allows whatever this parameter may be, in any branch of `root`."""
    known: dict[str, list[Json]] = {}

    def forms(node: Json) -> list[Json]:
        """The schemas of which its value fits one. `{}` is any value; with none, it is refused."""
        own = node.get("properties", {}).get(name, node.get("additionalProperties", True))
        rules = [[] if own is False else [_as_dict(own)], *map(forms, node.get("allOf", ()))]
        if pointer := node.get("$ref"):
            if pointer not in known:
                known[pointer] = [{}]  # for a definition that leads back to itself
                known[pointer] = forms(definitions[pointer.removeprefix(_DEFS)])
            rules.append(known[pointer])
        if "anyOf" in node:
            either = [form for inner in node["anyOf"] for form in forms(inner)]
            rules.append([form for i, form in enumerate(either) if form not in either[:i]])
        # Every rule holds, so any one of them may stand for all. The most telling is taken.
        return min(rules, key=lambda rule: ({} in rule, rule == [{}], not rule))

    found = sorted(forms(root), key=lambda form: not form) or [{}]
    return found[0] if len(found) == 1 else {"anyOf": found}
