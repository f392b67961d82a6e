"""A tool's schema as each vendor accepts it. Ciel validates calls against the full schema."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from typing import Any, TypeVar

from ciel.providers import map_schema
from ciel_models._messages import Json
from ciel_models._portable import described, is_choice, portable, reachable, types_of

_Result = TypeVar("_Result")

_STRUCTURE = {
    *("type", "title", "description", "enum", "anyOf", "$ref", "$defs"),
    *("properties", "required", "additionalProperties", "items"),
}
_BOUNDS = {"minimum", "maximum", "minItems", "maxItems"}
_GEMINI = {*_STRUCTURE, *_BOUNDS, "format", "prefixItems"}
_ANTHROPIC_STRICT = {*_STRUCTURE, "const", "default", "format"}
_OPENAI_STRICT = {
    *(*_STRUCTURE, *_BOUNDS, "const", "format", "pattern"),
    *("exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_ANTHROPIC_OPTIONAL, _ANTHROPIC_UNIONS = 24, 16  # The most properties of each kind in a request.
_STRICT_FORMATS = (
    "date-time",
    "time",
    "date",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
)


def _dialect(rewrite: Callable[[Json], _Result]) -> Callable[[Json], _Result]:
    """Give `rewrite` a copy of the schema, and remember its result, which must not be altered."""

    @functools.lru_cache(maxsize=4096)
    def from_text(text: str) -> _Result:
        # JSON has no infinity, yet a default or a bound may be one.
        return rewrite(json.loads(text, parse_constant=str))

    return lambda schema: from_text(json.dumps(schema, default=str))


@_dialect
def general(schema: Json) -> Json:
    """For OpenAI, Anthropic and compatible servers."""
    return portable(schema)


@_dialect
def gemini(schema: Json) -> Json:
    """For Gemini, which knows few keywords, and recursion only through optional properties."""
    schema = map_schema(portable(schema), _for_gemini)
    definitions = schema.get("$defs", {})
    for name in _recursive(definitions):
        loosen = functools.partial(_optional_where_recursive, name, definitions)
        definitions[name] = map_schema(definitions[name], loosen)
    return schema


@_dialect
def openai_strict(schema: Json) -> Json | None:
    """For OpenAI's strict mode, where every property is required. None if it cannot be said so."""
    if is_choice(schema):
        return None
    schema = portable(schema)
    required = schema.get("required", ())
    # Ciel reads null for an optional parameter as leaving it out.
    schema["properties"] = {
        name: inner if name in required else _nullable(inner)
        for name, inner in schema["properties"].items()
    }
    schema["required"] = list(dict.fromkeys([*schema["properties"], *required]))
    return _closed(schema, _OPENAI_STRICT, all_required=True)


@_dialect
def anthropic_strict(schema: Json) -> Json | None:
    """For Anthropic's strict mode, which has no recursion. None if it cannot be said so."""
    schema = portable(schema)
    if _recursive(schema.get("$defs", {})):
        return None
    return _closed(schema, _ANTHROPIC_STRICT, all_required=False)


def openai_output(schema: Json) -> Json | None:
    """For an answer in OpenAI's strict mode. None if it cannot be said so."""
    return None if _is_free_form(schema) else openai_strict(schema)


@_dialect
def anthropic_output(schema: Json) -> Json | None:
    """For Anthropic's `output_config`. None if it cannot be said so, or is over its limits."""
    exact = None if _is_free_form(schema) else anthropic_strict(schema)
    optional = unions = 0
    for node in _nodes(exact or {}):
        for name, inner in node.get("properties", {}).items():
            optional += name not in node["required"]
            unions += "anyOf" in inner or len(types_of(inner)) > 1
    return exact if optional <= _ANTHROPIC_OPTIONAL and unions <= _ANTHROPIC_UNIONS else None


@_dialect
def gemini_output(schema: Json) -> Json | None:
    """For Gemini's response schema. None if its grammar would rule a right answer out."""
    schema = gemini(schema)
    if _recursive(schema.get("$defs", {})):  # It unrolls recursion only a few times.
        return None
    for node in _nodes(schema):
        has_keys = node.get("properties") or isinstance(node.get("additionalProperties"), dict)
        if not node.keys() & {"type", "anyOf", "$ref", "enum"}:
            return None
        if "object" in types_of(node) and not has_keys:
            return None
    return schema


def _is_free_form(schema: Json) -> bool:
    """Strict mode would allow only `{}` for an object that lists no properties."""
    return not general(schema)["properties"]


def _nodes(schema: Json) -> list[Json]:
    found: list[Json] = []

    def note(node: Json) -> Json:
        found.append(node)
        return node

    map_schema(schema, note)
    return found


def _recursive(definitions: dict[str, Json]) -> list[str]:
    return [name for name, inner in definitions.items() if name in reachable(inner, definitions)]


def _with_lone_reference(node: Json) -> Json:
    """Nothing may stand beside `$ref`, so it moves down into a choice of one."""
    if "$ref" not in node or len(node) == 1:
        return node
    node = described(node, node.keys() & {"anyOf"})
    node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node


def _for_gemini(node: Json) -> Json:
    node.pop("title", None)  # its SDK lists this, but users report that it harms calls
    if "const" in node:
        node["enum"] = [node.pop("const")]
    if len(node.get("allOf", ())) == 1 and "anyOf" not in node:
        node["anyOf"] = node.pop("allOf")
    unfit = node.keys() - _GEMINI
    if any(type(value) not in (str, int, float) for value in node.get("enum", ())):
        unfit.add("enum")
    if node.get("format", "date") not in ("date-time", "date", "time"):
        unfit.add("format")
    if "required" in node:  # it refuses a name that is not among the properties
        node["required"] = [name for name in node["required"] if name in node.get("properties", ())]
    return _with_lone_reference(described(node, unfit))


def _optional_where_recursive(name: str, definitions: dict[str, Json], node: Json) -> Json:
    if "required" in node:
        node["required"] = [
            key
            for key in node["required"]
            if name not in reachable(node["properties"][key], definitions)
        ]
    return node


def _takes_null(node: Json) -> bool:
    return "null" in types_of(node) or any(map(_takes_null, node.get("anyOf", ())))


def _nullable(node: Json) -> Json:
    if _takes_null(node):
        return node
    notes: Json = {k: node[k] for k in ("description", "default") if k in node}
    inner = {keyword: value for keyword, value in node.items() if keyword not in notes}
    return {"anyOf": [inner, {"type": "null"}], **notes}


class _TooLoose(Exception):
    """The schema allows values that strict mode cannot describe, such as a free-form object."""


def _closed(schema: Json, keywords: set[str], *, all_required: bool) -> Json | None:
    # A property with a default can be demanded, as the model may repeat that default.
    def demand(node: Json) -> Json:
        for name, inner in node.get("properties", {}).items():
            if name not in node.get("required", ()) and ("default" in inner or _takes_null(inner)):
                node["required"] = [*node.get("required", ()), name]
        return node

    def close(node: Json) -> Json:
        if not _is_definite(node):
            raise _TooLoose
        if "object" in types_of(node):
            names, required = node["properties"].keys(), set(node.get("required", ()))
            if required - names or (all_required and names - required):
                raise _TooLoose
            node |= {"required": [n for n in names if n in required], "additionalProperties": False}
        unfit = node.keys() - keywords
        if node.get("format", "date") not in _STRICT_FORMATS:
            unfit.add("format")
        return _with_lone_reference(described(node, unfit))

    try:
        return map_schema(map_schema(schema, demand) if all_required else schema, close)
    except _TooLoose:
        return None


def _is_definite(node: Json) -> bool:
    literals: list[Any] = [*node.get("enum", ()), node.get("const")]
    if node.keys() & {"allOf", "prefixItems"} or any(isinstance(v, dict | list) for v in literals):
        return False
    if len(node.keys() & {"type", "anyOf", "$ref"}) != 1:
        return False
    if "object" not in types_of(node):
        return not node.keys() & {"properties", "required", "additionalProperties"}
    return "properties" in node and node.get("additionalProperties", False) is False
