"""The forms in which a person edits a call, by its tool's JSON Schema, or supplies its result.

The browser sends back the text of each field that was changed. The text is read here, because
JavaScript would round a large integer. The tool itself validates the values afterwards.
"""

import copy
import json
import math
import re
from collections.abc import Iterator, Mapping
from types import NoneType
from typing import Any, Literal

import attrs

from ciel_server._console.formats import as_text

_MASK = re.compile(r"\[secret]|\*{10}")  # For a known secret, and for a `SecretStr`.
_DEEPEST_GROUP = 3  # Objects that are nested deeper are edited as JSON.
_LONGEST_LINE = 80

Kind = Literal["line", "text", "lines", "integer", "number", "choice", "json"]
Schema = Mapping[str, Any]


class FormError(Exception):
    """The text of the control named `key` cannot be read."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(message)
        self.key = key


@attrs.frozen(kw_only=True)
class Field:
    """One control. `path` leads to its value in the arguments, and `text` is what it shows."""

    path: tuple[str, ...]
    kind: Kind
    text: str
    description: str = ""
    is_nullable: bool = False
    choices: Mapping[str, str] = attrs.field(factory=dict)  # From JSON to its label.
    minimum: float | None = None
    maximum: float | None = None

    @property
    def key(self) -> str:
        """The control's name, which is the JSON Pointer of its value."""
        return "".join("/" + name.replace("~", "~0").replace("/", "~1") for name in self.path)

    @property
    def label(self) -> str:
        """The argument's name, after those of the objects that hold it."""
        return ".".join(self.path)

    @property
    def hint(self) -> str:
        """What the control accepts, where that is not plain to see."""
        hints = {
            "One on each line.": self.kind == "lines",
            "Written as JSON.": self.kind == "json",
            f"At least {self.minimum}.": self.minimum is not None,
            f"At most {self.maximum}.": self.maximum is not None,
            "May be empty.": self.is_nullable and self.kind != "choice",
            "Left as it is, a secret keeps its value.": _MASK.search(self.text),
        }
        return " ".join(hint for hint, applies in hints.items() if applies)

    def read(self, text: str) -> Any:
        """Return the value that the text stands for, or raise `FormError`."""
        if self.kind == "lines":
            return [line for line in text.splitlines() if line.strip()]
        if self.kind in ("line", "text"):
            return None if self.is_nullable and not text else text
        if self.is_nullable and not text.strip():
            return None
        if self.kind == "choice" and text not in self.choices:
            raise self._error(f"must be one of {', '.join(self.choices.values())}")
        try:
            return int(text) if self.kind == "integer" else self._read_json(text)
        except (ValueError, RecursionError) as error:
            expected = {"integer": "a whole number", "number": "a number, such as 12.5"}
            problem = expected.get(self.kind, f"valid JSON ({error})")
            raise self._error(f"must be {problem}") from None

    def _error(self, problem: str) -> FormError:
        return FormError(self.key, f"{self.label} {problem}.")

    def _read_json(self, text: str) -> Any:
        if self.kind == "number":
            return int(text) if text.strip().removeprefix("-").isdecimal() else _finite(text)
        return _parse_json(text)


def fields_of(schema: Schema, arguments: Mapping[str, Any]) -> list[Field]:
    """Return a field for each property of the schema, and for each other argument."""
    return list(_fields(schema, arguments, (), root=schema))


def changes_of(
    fields: list[Field], arguments: Mapping[str, Any], texts: Mapping[str, str]
) -> dict[str, Any]:
    """Return the top-level arguments that differ once each text is put in its field's place."""
    by_key = {field.key: field for field in fields}
    edited = copy.deepcopy(dict(arguments))
    for key, text in texts.items():
        if key not in by_key:
            raise FormError(key, "The tool has changed since this page was made. Reload it.")
        *parents, name = by_key[key].path
        holder = edited
        for parent in parents:
            holder = holder[parent]
        holder[name] = by_key[key].read(text)
    changes = {}
    for key in texts:
        name = by_key[key].path[0]
        before, after = json.dumps(arguments.get(name)), json.dumps(edited[name])
        if name in arguments and before == after:
            continue
        # An argument is replaced as a whole, so the tool would get the mask for the secret.
        if _MASK.search(before) and _MASK.search(after):
            advice = "Replace the secret too, or leave all of it as it is."
            raise FormError(key, f"{name} holds a hidden secret. {advice}")
        changes[name] = edited[name]
    return changes


def result_of(text: str, form: str) -> dict[str, Any]:
    """Return the `output` or `error` of a deferred result, whose form is text, json or error."""
    if not text.strip():
        raise FormError("result", "Write the result first.")
    if form != "json":
        return {"error" if form == "error" else "output": text}
    try:
        return {"output": _parse_json(text)}
    except (ValueError, RecursionError) as error:
        raise FormError("result", f"The result must be valid JSON ({error}).") from None


def type_name(schema: Any, root: Schema) -> str:
    """Describe a property's type in a few words."""
    schema, is_nullable = _plain(schema, root)
    if isinstance(schema.get("enum"), list):
        return " | ".join(as_text(choice, None) for choice in schema["enum"])
    name = schema.get("type")
    name = " or ".join(map(str, name)) if isinstance(name, list) else str(name or "any")
    return f"{name} or null" if is_nullable else name


def _fields(
    schema: Schema, values: Mapping[str, Any], path: tuple[str, ...], root: Schema
) -> Iterator[Field]:
    properties = schema.get("properties") or {}
    for name in {**properties, **values}:
        child, is_nullable = _plain(properties.get(name), root)
        value = values.get(name)
        if child.get("properties") and isinstance(value, dict) and len(path) < _DEEPEST_GROUP:
            yield from _fields(child, value, (*path, name), root)
        else:
            yield _field(child, value, (*path, name), is_nullable)


def _field(schema: Schema, value: Any, path: tuple[str, ...], is_nullable: bool) -> Field:
    kind = _kind(schema, value)
    choices = {}
    if kind == "choice":
        listed = schema.get("enum") or [True, False]
        # The present value is always a choice, or else the control would show another one.
        for choice in [*listed, *([None] if is_nullable else []), value]:
            choices[json.dumps(choice)] = "(none)" if choice is None else as_text(choice, None)
        text = json.dumps(value)
    elif value is None:
        text = ""
    elif kind == "lines":
        text = "\n".join(value)
    else:
        text = json.dumps(value, ensure_ascii=False, indent=2) if kind == "json" else str(value)
    return Field(
        path=path,
        kind=kind,
        text=text,
        description=str(schema.get("description") or ""),
        is_nullable=is_nullable,
        choices=choices,
        minimum=schema.get("minimum"),
        maximum=schema.get("maximum"),
    )


def _kind(schema: Schema, value: Any) -> Kind:
    declared = schema.get("type")
    if isinstance(schema.get("enum"), list) or declared == "boolean":
        return "choice"
    if declared == "integer" and type(value) in (int, NoneType):
        return "integer"
    if declared == "number" and type(value) in (int, float, NoneType):
        return "number"
    if isinstance(value, str) or (declared == "string" and value is None):
        is_long = value is not None and (len(value) > _LONGEST_LINE or not value.isprintable())
        return "text" if is_long else "line"
    items = schema.get("items")
    holds_text = isinstance(items, Mapping) and items.get("type") == "string"
    return (
        "lines" if holds_text and isinstance(value, list) and all(map(_is_line, value)) else "json"
    )


def _is_line(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip()) and value.isprintable()


def _plain(schema: Any, root: Schema) -> tuple[Schema, bool]:
    """Return a schema without its reference and its `null` branch, and whether it had that."""
    schema = _followed(schema, root)
    options = schema.get("anyOf") or schema.get("oneOf") or []
    if isinstance(schema.get("type"), list):
        options = [{"type": name} for name in schema["type"]]
    options = [_followed(option, root) for option in options]
    others = [option for option in options if option.get("type") != "null"]
    is_nullable = len(others) < len(options)
    if len(others) == 1:
        return {**others[0], **schema, "type": others[0].get("type")}, is_nullable
    if others:
        return {**schema, "type": [option.get("type", "any") for option in others]}, is_nullable
    return schema, is_nullable


def _followed(schema: Any, root: Schema) -> Schema:
    if not isinstance(schema, Mapping):  # `true` is a valid schema too.
        return {}
    section, _, name = str(schema.get("$ref", "")).removeprefix("#/").partition("/")
    target = root.get(section, {}).get(name) if section in ("$defs", "definitions") else None
    return {**target, **schema} if isinstance(target, Mapping) else schema


def _parse_json(text: str) -> Any:
    """Parse JSON, without the infinities and NaN that Python would accept."""
    return json.loads(text, parse_float=_finite, parse_constant=_finite)


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a finite number")
    return number
