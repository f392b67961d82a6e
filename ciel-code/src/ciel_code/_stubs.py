"""Typed Python stubs of tools, written from their JSON Schemas.

A schema may come from a stranger's server, so its size and shape are never trusted. Its text
enters a stub only as a quoted literal or a one-line comment.
"""

from __future__ import annotations

import itertools
import json
import keyword
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ciel.runtime import Tool
from ciel_code._names import RESERVED, identifier, parameter_names

_MAX_DEPTH = 6
_MAX_NODES = 300  # The parts of one tool's schemas that are read. The rest is `Any`.
_MAX_PARAMETERS = 100
_MAX_FIELDS = 60
_MAX_CHOICES = 20
_SIMPLE = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_ANY_OBJECT = "dict[str, Any]"


def parameters_of(tool: Tool) -> dict[str, str]:
    """Map the Python name of each of a tool's parameters to its own. Required ones come first."""
    schema = tool.spec.parameters
    required = _required(schema)
    names = sorted(_properties(schema), key=lambda name: name not in required)
    return parameter_names(names[:_MAX_PARAMETERS])


def shown_stubs(tools: Mapping[str, Tool], room: int, *, detailed: bool) -> tuple[str, list[str]]:
    """Return the stubs that fit in `room` characters, and the names of the tools left out."""
    writer, stubs, left_out = _Writer(tools), [], list[str]()
    for name, tool in tools.items():
        if len(left_out) >= 5:  # Little room is left, and trying every tool would be slow.
            left_out.append(name)
            continue
        known = len(writer.classes)
        function = f"async def {writer.signature(name, tool)}:\n{_documentation(tool, detailed)}"
        stub = "\n".join([*list(writer.classes.values())[known:], function])
        if len(stub) > room:
            writer.forget_classes_after(known)
            left_out.append(name)
        else:
            stubs.append(stub)
            room -= len(stub) + 1
    return "\n".join(stubs), left_out


def checked_stubs(tools: Mapping[str, Tool], *, is_async: bool) -> str:
    """Return the stubs for the type checker, which hold no description."""
    writer, start = _Writer(tools, for_checker=True), "async def" if is_async else "def"
    functions = [f"{start} {writer.signature(name, tool)}: ..." for name, tool in tools.items()]
    imports = "from typing import Any, Literal, NotRequired, TypedDict"
    return "\n".join([imports, *writer.classes.values(), *functions])


class _Writer:
    """Writes signatures, and collects the `TypedDict` classes that they name."""

    def __init__(self, functions: Iterable[str], *, for_checker: bool = False) -> None:
        self.classes: dict[str, str] = {}
        self._names_by_fields: dict[tuple[tuple[str, str], ...], str] = {}
        self._taken = RESERVED.union(functions)
        self._for_checker = for_checker
        self._root: Any = None
        self._nodes = 0

    def signature(self, name: str, tool: Tool) -> str:
        self._root, self._nodes = tool.output_schema, 0
        returns = self._type(self._root, f"{name}_result", 0)
        schema = self._root = tool.spec.parameters
        properties, required, parts = _properties(schema), _required(schema), ["*"]
        self._nodes = 0
        for python_name, own_name in parameters_of(tool).items():
            default = "" if own_name in required else f" = {_default(properties[own_name])}"
            parts.append(f"{python_name}: {self._type(properties[own_name], own_name, 1)}{default}")
        parts = parts if properties else []
        # The schema that a model sees of a tool with `full_schema` may lack some parameters.
        may_be_cut = self._for_checker and tool.full_schema is not None
        if may_be_cut or len(properties) > _MAX_PARAMETERS or _takes_other_names(schema):
            parts.append("**other_arguments: Any")
        return f"{name}({', '.join(parts)}) -> {returns}"

    def forget_classes_after(self, count: int) -> None:
        while len(self.classes) > count:
            self.classes.popitem()
            self._names_by_fields.popitem()

    def _type(self, schema: Any, hint: str, depth: int) -> str:
        self._nodes += 1
        if not isinstance(schema, Mapping) or depth > _MAX_DEPTH or self._nodes > _MAX_NODES:
            return "Any"
        if isinstance(reference := schema.get("$ref"), str):
            return self._referenced(reference, depth)
        if literal := _literal(schema):
            return literal
        options = schema.get("anyOf") or schema.get("oneOf")
        if isinstance(only := schema.get("allOf"), list) and len(only) == 1:
            options = only
        if isinstance(kind := schema.get("type"), list):
            options = [{**schema, "type": one} for one in kind[:_MAX_CHOICES]]
        if isinstance(options, list) and options:
            types = dict.fromkeys(self._type(o, hint, depth + 1) for o in options[:_MAX_CHOICES])
            return "Any" if "Any" in types or len(options) > _MAX_CHOICES else " | ".join(types)
        if kind == "array":
            items = None if "prefixItems" in schema else schema.get("items")
            return f"list[{self._type(items, hint, depth + 1)}]"
        if kind == "object":
            return self._object(schema, hint, depth)
        return _SIMPLE.get(kind, "Any") if isinstance(kind, str) else "Any"

    def _referenced(self, reference: str, depth: int) -> str:
        target, (start, *path) = self._root, reference.split("/", 10)
        for step in path:
            step = step.replace("~1", "/").replace("~0", "~")
            target = target.get(step) if isinstance(target, Mapping) else None
        # A type that contains itself ends at the limit of depth.
        return (
            self._type(target, path[-1] if path else "item", depth + 1) if start == "#" else "Any"
        )

    def _object(self, schema: Mapping[str, Any], hint: str, depth: int) -> str:
        properties, required = _properties(schema), _required(schema)
        if not properties:
            return f"dict[str, {self._type(schema.get('additionalProperties'), hint, depth + 1)}]"
        is_too_large = len(properties) > _MAX_FIELDS or max(map(len, properties)) > 100
        if is_too_large or (self._for_checker and _takes_other_names(schema)):
            return _ANY_OBJECT
        fields = []
        for name, field in properties.items():
            written = self._type(field, name, depth + 1)
            fields.append((name, written if name in required else f"NotRequired[{written}]"))
        title = schema.get("title")
        return self._class(title if isinstance(title, str) else hint, tuple(fields))

    def _class(self, hint: str, fields: tuple[tuple[str, str], ...]) -> str:
        if fields in self._names_by_fields:
            return self._names_by_fields[fields]
        stem = "".join(word[:1].upper() + word[1:] for word in identifier(hint).split("_"))[:40]
        if stem[:1].isdigit() or keyword.iskeyword(stem) or re.search("(Error|Exception)$", stem):
            stem = f"Json{stem}Data"
        candidates = itertools.chain([stem], (f"{stem}{n}" for n in itertools.count(2)))
        name = next(c for c in candidates if c not in self.classes and c not in self._taken)
        entries = ", ".join(f"{_quoted(key)}: {written}" for key, written in fields)
        self.classes[name] = f'{name} = TypedDict("{name}", {{{entries}}})'
        self._names_by_fields[fields] = name
        return name


def _properties(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    properties = schema.get("properties")
    return properties if isinstance(properties, Mapping) else {}


def _required(schema: Mapping[str, Any]) -> set[str]:
    names = schema.get("required")
    return {n for n in names if isinstance(n, str)} if isinstance(names, list | tuple) else set()


def _takes_other_names(schema: Mapping[str, Any]) -> bool:
    if schema.get("additionalProperties", False) is not False or "properties" not in schema:
        return True
    is_composed = schema.keys() & {"patternProperties", "allOf", "anyOf", "oneOf", "$ref"}
    return bool(is_composed or _required(schema) - _properties(schema).keys())


def _quoted(value: object) -> str:
    is_plain = isinstance(value, str) and value.isprintable()
    return json.dumps(value, ensure_ascii=False) if is_plain else ascii(value)


def _literal(schema: Mapping[str, Any]) -> str | None:
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if not isinstance(choices, list) or not 0 < len(choices) <= _MAX_CHOICES:
        return None
    if not all(choice is None or isinstance(choice, str | int) for choice in choices):
        return None
    written = ", ".join(map(_quoted, choices))
    return f"Literal[{written}]" if len(written) <= 400 else None


def _default(schema: Any) -> str:
    value = schema.get("default", ...) if isinstance(schema, Mapping) else ...
    is_simple = isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return _quoted(value) if is_simple and len(str(value)) <= 40 else "..."


def _documentation(tool: Tool, detailed: bool) -> str:
    """A tool on offer has its own description, so only a search needs to repeat much of it."""
    lines = [_one_line(tool.spec.description, 500 if detailed else 100)]
    if detailed:
        properties = _properties(tool.spec.parameters)
        for python_name, own_name in itertools.islice(parameters_of(tool).items(), 20):
            schema = properties[own_name]
            if isinstance(schema, Mapping) and isinstance(text := schema.get("description"), str):
                lines.append(f"{python_name}: {_one_line(text, 120)}")
    return "    ...  # " + "\n    # ".join(lines) if any(lines) else "    ..."


def _one_line(text: str, limit: int) -> str:
    line = "".join(c for c in " ".join(text[: 2 * limit].split()) if c.isprintable())
    return line if len(line) <= limit else f"{line[:limit]}…"
