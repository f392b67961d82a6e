"""How a value is written in a path, a query, a form, a header or a cookie."""

import json
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote

from ciel_openapi._reading.operations import Field, kind_of

Escape = Callable[[str], str]

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}
# Of the reserved characters, `& = ; # +` stay escaped, since they would end or change the value.
_ALLOWED_RESERVED = ":/?[]@!$'()*,"


def as_json(value: Any) -> str:
    return json.dumps(_with_integers(value), ensure_ascii=False, separators=(",", ":"))


def _with_integers(value: Any) -> Any:
    """JSON Schema takes 3.0 for an integer, and servers do not."""
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else as_json(value)


def as_document(value: Any, media_type: str) -> str:
    return as_json(value) if kind_of(media_type) == "json" else as_text(value)


def escape(text: str) -> str:
    return quote(text, safe="", errors="replace")


def escape_for(field: Field) -> Escape:
    if field.allow_reserved:
        return lambda text: quote(text, safe=_ALLOWED_RESERVED, errors="replace")
    return escape


def in_path(field: Field, value: Any) -> str:
    if field.style == "label":
        return "." + joined(field, value, escape, "." if field.explode else ",")
    if field.style == "matrix":
        found = pairs(field, value, escape)
        return "".join(f";{escape(name)}={text}".removesuffix("=") for name, text in found)
    return joined(field, value, escape)


def joined(field: Field, value: Any, escape: Escape, delimiter: str = ",") -> str:
    """Return a value as one text, as the style `simple` has it."""
    if field.media_type:
        return escape(as_document(value, field.media_type))
    if field.style in _DELIMITERS:
        delimiter = escape(_DELIMITERS[field.style])
    if isinstance(value, dict):
        between = "=" if field.explode else delimiter
        return delimiter.join(
            f"{escape(key)}{between}{escape(as_text(item))}"
            for key, item in value.items()
            if item is not None
        )
    items = value if isinstance(value, list) else [value]
    return delimiter.join(escape(as_text(item)) for item in items if item is not None)


def pairs(field: Field, value: Any, escape: Escape) -> Iterator[tuple[str, str]]:
    """Yield the names, and the escaped texts, that a value becomes in a query or a form."""
    if value is None:
        return
    if field.style == "content":  # A field of a form that has no style: an object is JSON.
        is_repeated = isinstance(value, list) and kind_of(field.media_type) != "json"
        for item in value if is_repeated else [value]:
            yield field.name, escape(as_text(item))
    elif field.media_type:
        yield field.name, joined(field, value, escape)
    elif field.style == "deepObject":
        yield from _in_brackets(field.name, value, escape)
    elif not field.explode or not isinstance(value, list | dict):
        if value not in ([], {}):
            yield field.name, joined(field, value, escape)
    elif isinstance(value, list):
        yield from ((field.name, escape(as_text(item))) for item in value if item is not None)
    else:
        for name, inner in value.items():
            for item in inner if isinstance(inner, list) else [inner]:
                yield from _in_brackets(name, item, escape)


def _in_brackets(name: str, value: Any, escape: Escape) -> Iterator[tuple[str, str]]:
    """Yield `items[0][price]=5`, as Stripe, Rails and PHP read it."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _in_brackets(f"{name}[{key}]", item, escape)
    elif value is not None:
        yield name, escape(as_text(value))
