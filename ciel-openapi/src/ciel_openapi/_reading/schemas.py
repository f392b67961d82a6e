"""The schemas of Swagger and OpenAPI as JSON Schema 2020-12, for what a request may hold.

A keyword that is malformed is dropped, which leaves that check to the server. A named schema is
converted once, when something first needs it.
"""

import functools
import json
import math
from collections.abc import Iterator
from typing import Any

import jsonschema_rs

from ciel_openapi._reading.document import Document, as_dict, as_list, as_prose, legal_name
from ciel_openapi._reading.limits import MAX_DESCRIPTION, DocumentError, check_cpu

Schema = dict[str, Any]
# The names of the schemas that are being applied to one value, or None outside a named schema.
Chain = tuple[str, ...] | None

DEFS = "#/$defs/"
ANNOTATIONS = {"description", "default", "deprecated"}
ONE_INNER = ("items", "additionalProperties", "propertyNames", "contains")
NAMED_INNER = ("properties", "patternProperties")
ONE_BESIDE = ("not", "if", "then", "else")
LISTS = ("allOf", "anyOf", "prefixItems")

_TYPES = {name: name for name in ("string", "number", "integer", "boolean", "array", "object")}
_TYPES |= {"null": "null", "file": "string", "int": "integer", "float": "number", "bool": "boolean"}
_COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_FLAGS = {"uniqueItems", "deprecated"}
_LABELS = {"format", "contentEncoding", "contentMediaType"}


class Schemas:
    """Converts the schemas of one document. `faults` has the `$ref`s that lead nowhere.

    Patterns can take very long to match, so only a trusted document keeps them.
    """

    def __init__(self, document: Document, *, is_trusted: bool) -> None:
        self.document = document
        self.faults: dict[str, str] = {}
        self._is_trusted = is_trusted
        self._references: dict[str, str] = {}
        self._definitions: dict[str, Schema] = {}
        self._flat: dict[object, Schema] = {}

    def convert(self, written: Any, chain: Chain = None) -> Schema:
        if not isinstance(written, dict):
            return {"not": {}} if written is False else {}
        kinds = tuple(map(type, written.values()))
        if chain is not None or dict in kinds or list in kinds:
            return self._convert(written, chain)
        # The same few parameters come in hundreds of operations.
        key = tuple(written.items()), kinds
        if key not in self._flat:
            self._flat[key] = self._convert(written, chain)
        return self._flat[key]

    def _convert(self, written: Schema, chain: Chain) -> Schema:
        check_cpu()
        schema = self._plain_keywords(written)
        self._add_inner_schemas(schema, written)
        self._add_combinations(schema, written, chain)
        if isinstance(written.get("$ref"), str):
            schema["allOf"] = [self._refer(written["$ref"], chain), *schema.get("allOf", [])]
        if len(schema.get("allOf", ())) == 1 and schema.keys() <= {"allOf", *ANNOTATIONS}:
            schema = schema.pop("allOf")[0] | schema
        is_nullable = written.get("nullable") is True or written.get("x-nullable") is True
        return _or_null(schema) if is_nullable else schema

    def definition(self, reference: str, chain: tuple[str, ...] = ()) -> Schema:
        """Return the schema that the `$ref` of a converted schema stands for."""
        name = reference.removeprefix(DEFS)
        if name not in self._definitions:
            written = self.document.target(self._references[name])
            self._definitions.setdefault(name, self.convert(written, (*chain, name)))
        return self._definitions[name]

    def definitions_for(self, schema: Schema) -> Iterator[tuple[str, Schema]]:
        """Yield the `$defs` that a converted schema needs."""
        seen, waiting = set(), [schema]
        while waiting:
            node = waiting.pop()
            waiting += inner_schemas(node)
            if (reference := node.get("$ref")) and reference not in seen:
                seen.add(reference)
                waiting.append(self.definition(reference))
                yield reference.removeprefix(DEFS), waiting[-1]

    def is_read_only(self, written: Any) -> bool:
        resolved = self.document.resolve_or_empty(written)
        parts = map(self.document.resolve_or_empty, as_list(resolved.get("allOf"))[:10])
        return any(part.get("readOnly") is True for part in (resolved, *parts))

    def _refer(self, reference: str, chain: Chain) -> Schema:
        try:
            self.document.target(reference)
        except DocumentError as error:
            self.faults[reference] = str(error)
            return {}
        name = stem = legal_name(reference.rpartition("/")[2], 100) or "schema"
        number = 1
        while self._references.setdefault(name, reference) != reference:
            number += 1
            name = f"{stem}_{number}"
        if chain is not None:
            # A schema that includes itself for the same value would be checked without end.
            if name in chain:
                return {}
            self.definition(name, chain)
        return {"$ref": DEFS + name}

    def _plain_keywords(self, written: Schema) -> Schema:
        schema: Schema = {}
        if kind := _type_of(written.get("type")):
            schema["type"] = kind
        for key, value in written.items():
            if key in _COUNTS or key in _BOUNDS:
                value = _as_type(value, "number")
            if key == "description" and (text := as_prose(value, MAX_DESCRIPTION)):
                schema[key] = text
            elif key in _COUNTS and _is_number(value) and value >= 0:
                schema[key] = int(value)
            elif key in _BOUNDS and _is_number(value) and (key != "multipleOf" or value > 0):
                schema[key] = value if type(value) is int else float(value)
            elif (key in _FLAGS and value is True) or (key in _LABELS and isinstance(value, str)):
                schema[key] = value if value is True else as_prose(value, 100)
            elif key == "pattern" and self._can_match(value):
                schema[key] = value
            elif key in ("enum", "const", "default"):
                schema |= _literal(key, value, kind)
            elif key == "dependentRequired" and isinstance(value, dict):
                schema[key] = {name: names_in(needed) for name, needed in value.items()}
        for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if written.get(flag) is True and bound in schema:
                schema[flag] = schema.pop(bound)
        if kind != "array":
            schema.pop("uniqueItems", None)
        elif "enum" in schema and not any(isinstance(v, list) for v in schema["enum"]):
            schema["items"] = {"enum": schema.pop("enum")}  # Authors mean the items by it.
        return schema

    def _add_inner_schemas(self, schema: Schema, written: Schema) -> None:
        for key in ONE_INNER:
            if isinstance(value := written.get(key), dict):
                schema[key] = schema.get(key, {}) | self.convert(value)
            elif key == "additionalProperties" and isinstance(value, bool):
                schema[key] = value
        if items := as_list(written.get("prefixItems")):
            schema["prefixItems"] = [self.convert(item) for item in items]
        if schema.get("type") == "array":
            schema.setdefault("items", {})  # Vendors refuse an array without it.
        if patterns := as_dict(written.get("patternProperties")):
            if all(map(self._can_match, patterns)):
                schema["patternProperties"] = {p: self.convert(s) for p, s in patterns.items()}
            else:
                schema.pop("additionalProperties", None)
        if "properties" in written or "required" in written:
            self._add_properties(schema, written, self._read_only_names(written))

    def _add_properties(self, schema: Schema, written: Schema, read_only: set[str]) -> None:
        if isinstance(properties := written.get("properties"), dict):
            schema["properties"] = {
                name: marking_password(name, self.convert(inner))
                for name, inner in properties.items()
                if name not in read_only
            }
        if required := [n for n in names_in(written.get("required")) if n not in read_only]:
            schema["required"] = required

    def _add_combinations(self, schema: Schema, written: Schema, chain: Chain) -> None:
        parts = [self.convert(part, chain) for part in as_list(written.get("allOf"))]
        if any("required" in part for part in parts):
            read_only = self._read_only_names(written)
            for part in parts:
                if required := [n for n in part.pop("required", ()) if n not in read_only]:
                    part["required"] = required
        # The branches of a real oneOf often overlap, and it would then refuse every value.
        for key in ("anyOf", "oneOf"):
            branches = [self.convert(branch, chain) for branch in as_list(written.get(key))]
            if branches and all(branches) and "anyOf" in schema:
                parts.append({"anyOf": branches})
            elif branches and all(branches):
                schema["anyOf"] = branches
        if parts := [part for part in parts if part]:
            schema["allOf"] = parts
        # An empty schema may be one that could not be read, and must not be negated or tested.
        for key in ONE_BESIDE if self._is_trusted else ():
            if key in written and (inner := self.convert(written[key], chain)):
                schema[key] = inner

    def _read_only_names(self, written: Schema) -> set[str]:
        names = set()
        for part in (written, *map(self.document.resolve_or_empty, as_list(written.get("allOf")))):
            properties = as_dict(part.get("properties"))
            names |= {name for name, inner in properties.items() if self.is_read_only(inner)}
        return names

    def _can_match(self, pattern: object) -> bool:
        return self._is_trusted and isinstance(pattern, str) and _compiles(pattern)


def inner_schemas(schema: Schema) -> list[Schema]:
    found = []
    for key, value in schema.items():
        if key in NAMED_INNER:
            found += value.values()
        elif key in LISTS:
            found += value
        elif (key in ONE_INNER or key in ONE_BESIDE) and isinstance(value, dict):
            found.append(value)
    return found


def marking_password(name: str, schema: Schema) -> Schema:
    """Many descriptions, such as Gitea's, give a password no format. The core masks by that."""
    is_text = "string" in schema.get("type", ())
    if is_text and name.lower().endswith(("password", "passphrase")):
        return schema | {"format": "password"}
    return schema


def names_in(written: object) -> list[str]:
    names = (str(name) for name in as_list(written) if isinstance(name, str | int))
    return list(dict.fromkeys(names))


@functools.lru_cache(maxsize=4096)
def _compiles(pattern: str) -> bool:
    if len(pattern) > 2 and pattern.startswith("/^"):
        return False  # It is a literal of JavaScript or Ruby, which as a pattern matches nothing.
    try:
        jsonschema_rs.validator_for({"pattern": pattern})
    except ValueError:
        return False
    return True


def _type_of(written: object) -> str | list[str] | None:
    if isinstance(written, str):
        return _TYPES.get(written.lower())
    # In YAML, the null of `[string, null]` is no text.
    kinds = [_type_of("null" if kind is None else kind) for kind in as_list(written)]
    names = [kind for kind in kinds if isinstance(kind, str)]
    return list(dict.fromkeys(names)) if names and len(names) == len(kinds) else None


def _is_number(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    return type(value) is int and abs(value) < 2**64


def _literal(key: str, value: Any, kind: object) -> Schema:
    """Return an enum, a constant or a default, in the type that the schema declares."""
    if key == "enum":
        value = [_as_type(item, kind) for item in as_list(value)]
        if not value:
            return {}
    else:
        value = _as_type(value, kind)
    try:
        return {key: json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())}
    except ValueError:
        return {}


def _as_type(value: Any, kind: object) -> Any:
    if kind == "string" and isinstance(value, int | float):
        return str(value).lower() if isinstance(value, bool) else str(value)
    if kind in ("integer", "number", "boolean") and isinstance(value, str):
        try:
            return json.loads(value)
        except ValueError:
            return value
    return value


def _or_null(schema: Schema) -> Schema:
    if schema.keys() & {"$ref", "allOf", "anyOf", "const", "not"}:
        notes = {key: schema.pop(key) for key in list(schema) if key in ANNOTATIONS}
        branches = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
        return {"anyOf": [*branches, {"type": "null"}], **notes}
    if kind := schema.get("type"):
        kinds = [kind] if isinstance(kind, str) else kind
        schema["type"] = kinds if "null" in kinds else [*kinds, "null"]
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"] = [*schema["enum"], None]
    return schema
