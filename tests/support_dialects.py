"""What must hold of every schema dialect, shared by the tests and the fuzzer."""

import copy
import json

import jsonschema_rs

from ciel.providers import map_schema
from ciel_models import _dialects

NAMES = ["a", "b", "type", "properties", "$ref", "a/b"]
TYPES = ["object", "array", "string", "integer", "number", "boolean", "null"]
SCALARS = [None, True, False, 0, 1, -2, 2.5, "", "a", "b", "object", "2020-01-01"]
VALUES = [*SCALARS, [], [1], ["a", 1], {}, {"a": 1}, {"b": "a", "c": None}]
ARGUMENTS = [{}, *({name: value} for name in ("a", "b", "type") for value in VALUES)]
POINTERS = [
    *("#", "#/$defs/a", "#/$defs/b", "#/definitions/a", "#/$defs/a~1b", "#/properties/a"),
    *("#/anyOf/0", "#/oneOf/0", "#/not", "#/$defs", "#/default", "#anchor", "other.json#/a"),
]
GEMINI_KEYWORDS = {
    *("$defs", "$ref", "type", "format", "description", "enum", "items", "prefixItems"),
    *("minItems", "maxItems", "minimum", "maximum", "anyOf", "properties", "required"),
    "additionalProperties",
}


class Drawer:
    """Reads bytes as a series of choices, and so as schemas and values, well formed or not."""

    def __init__(self, data):
        self._bytes = iter(data)

    def pick(self, options):
        return options[next(self._bytes, 0) % len(options)]

    def several(self, draw, most=3):
        return [draw() for _ in range(self.pick(range(most + 1)))]

    def table(self, draw):
        return dict(self.several(lambda: (self.pick(NAMES), draw())))

    def value(self, depth=2):
        kind = self.pick(["scalar", "scalar", "list", "object"]) if depth else "scalar"
        if kind == "scalar":
            return self.pick(SCALARS)
        return (self.several if kind == "list" else self.table)(lambda: self.value(depth - 1))

    def schema(self, depth=3):
        def inner():
            return self.schema(depth - 1) if self.pick(range(12)) < 11 else self.pick([True, False])

        kinds = {
            "type": lambda: self.pick(TYPES),
            "type ": lambda: self.several(lambda: self.pick(TYPES)),
            "$ref": lambda: self.pick(POINTERS),
            "required": lambda: self.several(lambda: self.pick(NAMES)),
            "const default": self.value,
            "enum examples": lambda: self.several(self.value),
            "minimum exclusiveMaximum multipleOf minItems maxLength": lambda: self.pick(range(3)),
            "description title format pattern": lambda: self.pick(["date", "^a", r"\p{L}", "("]),
            "$id": lambda: self.pick(["urn:a", "urn:b"]),
        }
        if depth:
            kinds |= {
                "properties": lambda: self.table(inner),
                "properties $defs definitions patternProperties": lambda: self.table(inner),
                "items additionalProperties not if then contains propertyNames": inner,
                "anyOf oneOf allOf prefixItems items": lambda: self.several(inner),
            }

        def entry():
            keywords = self.pick(list(kinds))
            is_broken = self.pick(range(30)) == 29
            return self.pick(keywords.split()), self.value() if is_broken else kinds[keywords]()

        return dict(self.several(entry, most=4))


def validator(schema):
    def never_fetch(uri):
        raise LookupError(uri)

    return jsonschema_rs.Draft202012Validator(schema, retriever=never_fetch, validate_formats=False)


def nodes(schema):
    found = []
    map_schema(schema, lambda node: found.append(node) or node)
    return found


def check_bytes(data):
    draw = Drawer(data)
    properties, definitions = ({"a": draw.schema(2), "b": draw.schema(2)} for _ in range(2))
    schema = {"properties": properties, "$defs": definitions, **draw.schema(), "type": "object"}
    if draw.pick([False, True]):  # The parameters are in the branches of a choice instead.
        branch = {"properties": schema.pop("properties"), **draw.schema(1)}
        schema[draw.pick(["anyOf", "oneOf", "allOf"])] = [branch, draw.schema(2)]
    check(schema, [draw.table(draw.value), *ARGUMENTS])


def check(schema, arguments):
    """Each dialect of `schema` keeps its vendor's rules, and takes the arguments that it does."""
    original = copy.deepcopy(schema)
    general, gemini = _dialects.general(schema), _dialects.gemini(schema)
    openai, anthropic = _dialects.openai_strict(schema), _dialects.anthropic_strict(schema)
    assert _dialects.openai_output(schema) in (None, openai)
    assert _dialects.anthropic_output(schema) in (None, anthropic)
    assert _dialects.gemini_output(schema) in (None, gemini)
    assert schema == original

    for dialect in filter(None, (general, gemini, openai, anthropic)):
        json.dumps(dialect, allow_nan=False)
        validator(dialect)
        assert dialect["type"] == "object"
        assert isinstance(dialect["properties"], dict)
        assert not dialect.keys() & {"anyOf", "oneOf", "allOf", "enum", "not", "$ref"}
        for node in nodes(dialect):
            assert "array" not in node.get("type", ()) or isinstance(node["items"], dict)
            assert "$ref" not in node or node["$ref"].removeprefix("#/$defs/") in dialect["$defs"]
    for node in nodes(gemini):
        assert node.keys() <= GEMINI_KEYWORDS
        assert node.get("format", "date") in ("date-time", "date", "time")
        assert "$ref" not in node or len(node) == 1
        assert set(node.get("required", ())) <= set(node.get("properties", ()))
    for dialect in filter(None, (openai, anthropic)):
        for node in nodes(dialect):
            assert node.keys() & {"type", "anyOf", "$ref"}
            assert "$ref" not in node or len(node) == 1
            if "object" in node.get("type", ()):
                assert node["additionalProperties"] is False
                assert dialect is anthropic or node["required"] == list(node["properties"])

    try:
        full = validator(schema)
    except (ValueError, jsonschema_rs.ReferencingError):
        return
    accepted = list(filter(full.is_valid, arguments))
    for dialect in map(validator, (general, gemini)):
        for value in accepted:
            dialect.validate(value)
