"""Making a Ciel tool of what a server says about one of its own."""

import functools
import json
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import ciel
from ciel.runtime import Tool, ToolSpec
from ciel_bridges._consume.config import Server

Schema = dict[str, Any]
CallableFor = Callable[[str, bool], Callable[..., Any]]

_LONGEST_NAME = 128
_PASSWORD_STEPS = 20_000
_PASSWORD_DEPTH = 12
_CUT = "… [cut]"
_DRAFTS = (
    "https://json-schema.org/draft/2020-12/schema",
    "http://json-schema.org/draft-07/schema#",
    "http://json-schema.org/draft-04/schema#",
)
_OPEN_ENDED = {"additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref"}


class ToolBuilder:
    """Builds one toolset's tools. Callers who are offered the same tool share its object.

    Args:
        callable_for: Gives the callable for a tool's remote name, and whether it is read-only.
    """

    def __init__(self, toolset: ciel.Toolset, callable_for: CallableFor) -> None:
        self._toolset = toolset
        self._callable_for = callable_for
        self._built = weakref.WeakValueDictionary[str, Tool]()

    def build(self, remote: dict[str, Any], server: Server) -> Tool:
        config, hints = server.config, remote.get("annotations")
        hints = hints if isinstance(hints, dict) and server.believes_hints else {}
        name, description = remote["name"], _description(remote, server)
        schema = _input_schema(remote.get("inputSchema"))
        options: dict[str, Any] = {
            "timeout": config.timeout,
            "read_only": hints.get("readOnlyHint") is True,
            "idempotent": hints.get("idempotentHint") is True,
        }
        key = json.dumps([config.prefix, name, description, schema, options])
        if built := self._built.get(key):
            return built
        if server.limits.schema_size:
            _check_untrusted(name, schema, server.limits.schema_size)
            options["full_schema"] = functools.partial(_outline_with_passwords, schema)
        built = self._built[key] = Tool(
            ToolSpec(config.prefix + name, description, schema),
            self._callable_for(name, options["read_only"]),
            serial=f"mcp:{server.name}",
            toolset=self._toolset,
            **options,
        )
        return built


def _description(remote: dict[str, Any], server: Server) -> str:
    texts = [remote.get("description"), remote.get("title")]
    text = next((text for text in texts if text and isinstance(text, str)), "")
    longest = server.limits.description_size
    return text[: longest - len(_CUT)] + _CUT if longest and len(text) > longest else text


def _input_schema(written: object) -> Schema:
    """Repair a schema whose meaning is plain. The core adds a missing type."""
    if written in (None, [], {}):
        return {"type": "object"}
    if not isinstance(written, dict):
        raise ValueError("its inputSchema is no object")
    # Go writes what is empty as null, and PHP writes an empty object as a list.
    schema = {key: value for key, value in written.items() if value is not None and value != []}
    kind = schema.get("type", "object")
    if "object" not in (kind if isinstance(kind, list) else [str(kind).lower()]):
        raise ValueError("its inputSchema does not describe an object")
    return schema | {"type": "object"} if "type" in schema or not schema else schema


def _check_untrusted(name: str, schema: Schema, longest: int) -> None:
    import jsonschema_rs

    if len(name) > _LONGEST_NAME or not name.isprintable():
        raise ValueError(f"its name is not up to {_LONGEST_NAME} printable characters")
    if len(json.dumps(schema, ensure_ascii=False)) > longest:
        raise ValueError(f"its inputSchema has over {longest:,} characters")
    # A provider would refuse the whole request for it, and so take the other tools with it.
    if not any(jsonschema_rs.meta.is_valid(schema | {"$schema": draft}) for draft in _DRAFTS):
        raise ValueError("its inputSchema is no JSON Schema")


def _outline_with_passwords(schema: Schema) -> Schema:
    """The core masks what any branch calls a password. Validation stops at the empty branch."""
    outline: Schema = _outline(schema)
    if '"password"' in json.dumps(schema):
        fields = schema.get("properties", {})
        for name, written in fields.items():
            steps = iter(range(_PASSWORD_STEPS // len(fields), 0, -1))
            if marks := _passwords(written, schema, steps, _PASSWORD_DEPTH):
                outline["properties"][name]["anyOf"] = [{}, marks]
    return outline


def _passwords(schema: Any, root: Schema, steps: Iterator[int], depth: int) -> Schema:
    """Return a schema without rules or references that marks the same values as passwords.

    Each field and branch takes one of `steps`, since references can multiply them without end.
    """
    if not isinstance(schema, dict) or not depth:
        return {}
    if schema.get("format") == "password":
        return {"format": "password"}

    def inner(part: Any) -> Schema:
        return _passwords(part, root, steps, depth - 1) if next(steps, 0) else {}

    def get(holder: Schema, key: str, kind: type) -> Any:
        return holder[key] if isinstance(holder.get(key), kind) else kind()

    definitions = get(root, "$defs", dict) or get(root, "definitions", dict)
    target = definitions.get(get(schema, "$ref", str).rpartition("/")[2])
    branches = chain([target], *(get(schema, key, list) for key in ("allOf", "anyOf", "oneOf")))
    written = zip(get(schema, "properties", dict).items(), steps, strict=False)
    fields = {name: inner(each) for (name, each), _ in written}
    others = inner(schema.get("additionalProperties"))
    marks = {
        "properties": {name: each for name, each in fields.items() if each or others},
        "additionalProperties": others,
        "items": inner(schema.get("items")),
        "anyOf": [mark for each, _ in zip(branches, steps, strict=False) if (mark := inner(each))],
    }
    return {key: value for key, value in marks.items() if value}


def _outline(schema: Any) -> Any:
    """Return the part of a schema that is cheap to check. The server checks the rest.

    A few references or patterns can take minutes to compile or apply, on a shared event loop.
    """
    if not isinstance(schema, dict):
        return schema is not False
    outline = {key: schema[key] for key in ("type", "enum") if key in schema}
    if isinstance(schema.get("required"), list):
        outline["required"] = schema["required"]
    if "items" in schema and "prefixItems" not in schema:
        outline["items"] = _outline(schema["items"])
    if "properties" in schema:
        outline["properties"] = {key: _outline(item) for key, item in schema["properties"].items()}
    if opening := _OPEN_ENDED & schema.keys():
        is_closed = opening == {"additionalProperties"} and schema["additionalProperties"] is False
        outline["additionalProperties"] = not is_closed
    return outline
