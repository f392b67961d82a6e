"""The part of a schema that fits a number of characters.

Every argument starts with its type alone. Then each in turn gains one level of detail for as
long as there is room, so that one huge argument cannot crowd out the others.
"""

import json
from json.encoder import encode_basestring_ascii as quoted
from typing import Any, NamedTuple

from ciel_openapi._reading.limits import MAX_DESCRIPTION, check_cpu
from ciel_openapi._reading.schemas import (
    LISTS,
    NAMED_INNER,
    ONE_BESIDE,
    ONE_INNER,
    Schema,
    Schemas,
)

MARK = "[cut]"
_NOTE = (
    f"This schema is too long to show in full. {MARK} marks a value with more fields or rules "
    "than are shown, and some descriptions and limits are left out. An error will say more."
)
_NOTE_OF_DROPPED = " Some arguments are not shown at all."
_INNER = {"$ref", *LISTS, *NAMED_INNER, *ONE_BESIDE, *ONE_INNER}
_STRUCTURE = {"description", *_INNER}
_LONG_KEYWORD = 400
_GENEROUS_LENGTH = 1000


class _Detail(NamedTuple):
    """How deep to go, and how long the descriptions at the top and further in may be."""

    depth: int
    text: int
    inner_text: int

    def inner(self) -> "_Detail":
        return _Detail(self.depth - 1, self.inner_text, self.inner_text)


class _Part(NamedTuple):
    """`size` is at least the length of `schema` as JSON. A part that is too long is unfinished."""

    schema: Schema
    size: int
    is_cut: bool


_WHOLE = _Detail(16, MAX_DESCRIPTION, MAX_DESCRIPTION)
# The names of inner fields come before long descriptions, since a model cannot guess them.
_LEVELS = (*(_Detail(depth, 90, 0) for depth in (0, 1, 2, 3, 4, 6)), _Detail(6, 300, 90), _WHOLE)


class Shortener:
    """Shortens the schemas of one document. It remembers its work, since they share most parts."""

    def __init__(self, schemas: Schemas, limit: int) -> None:
        self._schemas = schemas
        self._limit = limit
        self._sizes: dict[str, int] = {}
        # Each entry holds its schema, so that no other object can get the same id.
        self._parts: dict[tuple[int, _Detail], tuple[_Part, Schema]] = {}

    def fit(self, root: Schema, *, may_refer: bool = True) -> tuple[Schema, int]:
        """Return a schema within the limit, and its size. With `may_refer`, it may have `$defs`."""
        whole = self._part(root, _WHOLE)
        if whole.size <= self._limit and not whole.is_cut:
            return whole.schema, whole.size
        return (self._with_definitions(root) if may_refer else None) or self._cut(root)

    def _with_definitions(self, root: Schema) -> tuple[Schema, int] | None:
        """A schema that is recursive, or uses one part often, may fit if it keeps its `$ref`s."""
        size, definitions = len(json.dumps(root | {"$defs": {}})), {}
        if size > self._limit:
            return None
        for name, definition in self._schemas.definitions_for(root):
            definitions[name] = definition
            if name not in self._sizes:
                self._sizes[name] = len(json.dumps({name: definition}))
            size += self._sizes[name]
            if size > self._limit:
                return None
        return root | {"$defs": definitions} if definitions else root, size

    def _cut(self, root: Schema) -> tuple[Schema, int]:
        properties, required = root["properties"], dict.fromkeys(root.get("required", ()))
        shown: Schema = {"type": "object", "description": _NOTE + _NOTE_OF_DROPPED}
        shown |= {"properties": {}, "required": [], "additionalProperties": False}
        size = len(json.dumps(shown))
        parts: dict[str, _Part] = {}
        for name in required | properties:
            part = _type_alone(properties[name])
            needed = part.size + (len(quoted(name)) + 4) * (2 if name in required else 1)
            if size + needed <= self._limit:
                parts[name], size = part, size + needed
        growing = list(parts)
        for detail in _LEVELS:
            candidates, growing = growing, []
            for name in candidates:
                part = self._part(properties[name], detail)
                if size + part.size - parts[name].size <= self._limit:
                    parts[name], size = part, size + part.size - parts[name].size
                    growing += [name] if part.is_cut else []
        shown["properties"] = {name: parts[name].schema for name in properties if name in parts}
        shown["required"] = [name for name in required if name in parts]
        if len(parts) == len(properties):
            shown["description"] = _NOTE
        if len(parts) < len(properties) or root["additionalProperties"] is not False:
            shown["additionalProperties"] = True
        return shown, size

    def _part(self, schema: Schema, detail: _Detail) -> _Part:
        if _INNER.isdisjoint(schema):
            detail = _Detail(0, detail.text, 0)
        key = id(schema), detail
        if key not in self._parts:
            check_cpu()
            self._parts[key] = self._new_part(schema, detail), schema
        return self._parts[key][0]

    def _new_part(self, schema: Schema, detail: _Detail) -> _Part:
        shown = {key: value for key, value in schema.items() if key not in _STRUCTURE}
        text = schema.get("description", "")
        is_cut = len(text) > detail.text
        if is_cut:
            text = detail.text and f"{text[: detail.text - 1]}…"
        if detail.text < MAX_DESCRIPTION and shown.get("maxLength", 0) >= _GENEROUS_LENGTH:
            del shown["maxLength"]
            is_cut = True
        has_hidden = detail.text < MAX_DESCRIPTION and _drop_long_keywords(shown)
        if detail.depth <= 0 and any(schema.get(key) for key in NAMED_INNER):
            has_hidden = True
            shown.pop("required", None)
        if has_hidden or (detail.depth < 0 and any(schema.get(key) for key in ONE_INNER)):
            text, is_cut = f"{text or ''} {MARK}".strip(), True
        if text:
            shown["description"] = text
        part = _Part(shown, len(json.dumps(shown)), is_cut)
        if _INNER.isdisjoint(schema):
            return part
        if "$ref" not in schema:
            return self._with_inner_parts(part, schema, detail)
        target = self._part(self._schemas.definition(schema["$ref"]), detail)
        if text and target.schema.get("description", "").endswith(MARK):
            shown["description"] = f"{text} {MARK}"
        size = target.size + part.size + len(MARK) + 1
        return _Part(target.schema | shown, size, target.is_cut or is_cut)

    def _with_inner_parts(self, part: _Part, schema: Schema, detail: _Detail) -> _Part:
        shown, size, is_cut = part

        def show(inner: Any, inner_detail: _Detail, name: str = "") -> Any:
            nonlocal size, is_cut
            if size > self._limit or isinstance(inner, bool):
                size += len("false")
                return inner
            found = self._part(inner, inner_detail)
            size += found.size + (len(quoted(name)) + 4 if name else 6)
            is_cut |= found.is_cut
            return found.schema

        for key, value in schema.items():
            if key in NAMED_INNER and detail.depth > 0:
                inner_detail = detail.inner()
                shown[key] = {n: show(inner, inner_detail, n) for n, inner in value.items()}
            elif key in LISTS and key != "prefixItems":
                shown[key] = [show(branch, detail) for branch in value]
            elif key == "prefixItems" and detail.depth >= 0:
                shown[key] = [show(item, detail.inner()) for item in value]
            elif key in ONE_INNER and detail.depth > (-1 if key == "items" else 0):
                shown[key] = show(value, detail.inner())
            elif key == "items":
                shown[key] = {}
            elif key in ONE_BESIDE and not self._has_cut_condition(schema, detail):
                shown[key] = show(value, detail)
            else:
                is_cut |= key in _INNER
                continue
            size += len(key) + 8
        return _Part(shown, size, is_cut)

    def _has_cut_condition(self, schema: Schema, detail: _Detail) -> bool:
        """A shortened schema accepts more, so under `not` or `if` it would refuse valid values."""
        return any(self._part(schema[key], detail).is_cut for key in ("not", "if") if key in schema)


def _drop_long_keywords(shown: Schema) -> bool:
    long = [
        key
        for key, value in shown.items()
        if isinstance(value, list | dict | str) and len(str(value)) > _LONG_KEYWORD
    ]
    for key in long:
        del shown[key]
    return bool(long)


def _type_alone(schema: Schema) -> _Part:
    shown = {"type": schema["type"]} if "type" in schema else {}
    if "items" in schema:
        shown["items"] = {}
    if schema.keys() - {"type", "description"}:
        shown["description"] = MARK
    return _Part(shown, len(json.dumps(shown)), True)
