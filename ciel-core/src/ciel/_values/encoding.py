"""From whatever a tool returns to JSON and text. Nothing here raises."""

from __future__ import annotations

import dataclasses
import io
import itertools
import math
from collections.abc import (
    Collection,
    ItemsView,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    MappingView,
    Set,
    ValuesView,
)
from types import SimpleNamespace
from typing import Any

import attrs
import pydantic
from pydantic_core import to_json, to_jsonable_python

from ciel._values.media import Media
from ciel._values.secrets import MASK, Secrets

MAX_DEPTH = 100
MAX_VALUES = 1_000_000
MAX_CHARACTERS = 20_000_000
MAX_MEDIA_BYTES = 32 * 1024 * 1024
MAX_ITERATOR_ITEMS = 10_000
_MAX_INT_BITS = 14_000  # Python refuses to print integers of over 4,300 digits.


class Encoder:
    """Turns one value into JSON data with its secrets masked, and sets its media aside."""

    def __init__(self, secrets: Secrets, *, every_field: bool = False) -> None:
        self._every_field = every_field
        self.media: list[Media] = []
        self.used_up_iterator = False
        self._mask = secrets.mask
        self._budget = MAX_VALUES
        self._characters = MAX_CHARACTERS
        self._media_bytes = MAX_MEDIA_BYTES
        self._open: set[int] = set()

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind is int:
            if value.bit_length() > _MAX_INT_BITS:
                return hex(value)
            # A secret may be a PIN or an account number.
            return MASK if value > 999 and self._mask(str(value)) == MASK else value
        if kind is float:
            return value if math.isfinite(value) else str(value)
        if value is None or kind is bool:
            return value
        if id(value) in self._open:
            return "[circular reference]"
        if len(self._open) >= MAX_DEPTH:
            return "[cut: nested too deeply]"
        self._open.add(id(value))
        try:
            if kind is dict:
                return self._object(value)
            return self._array(value) if kind is list else self._other(value)
        except (Exception, SystemExit):
            return f"<{kind.__name__}>"
        finally:
            self._open.discard(id(value))

    def _text(self, text: str) -> str:
        if self._characters < 0:
            return f"[cut: {len(text)} characters]"
        self._characters -= len(text)
        return self._mask(text)

    def _object(self, mapping: Mapping[Any, Any]) -> Any:
        if not self._afford(len(mapping)):
            return f"[cut: {len(mapping)} entries]"
        encoded: dict[str, Any] = {}
        for key, item in mapping.items():
            name = self._text(key) if type(key) is str else as_text(self.encode(key))
            while name in encoded:  # 1 and "1" are two keys.
                name += f"_{len(encoded)}"
            encoded[name] = self.encode(item)
        return encoded

    def _array(self, items: Collection[Any]) -> list[Any]:
        size, room = len(items), max(self._budget, 0)
        if self._afford(size):
            return [self.encode(item) for item in items]
        kept = [self.encode(item) for item in itertools.islice(items, room)]
        return [*kept, f"[cut: {size - room} more items]"]

    def _afford(self, values: int) -> bool:
        self._budget -= values
        return self._budget >= 0

    def _other(self, value: Any) -> Any:
        if isinstance(value, Media):
            self._media_bytes -= len(value.data)
            if self._media_bytes < 0:
                return f"[cut: {value.mime_type} of {len(value.data)} bytes is too large]"
            self.media.append(value)
            return str(value)
        if isinstance(value, bytes | bytearray | memoryview):
            try:
                return self._text(bytes(value).decode())
            except UnicodeDecodeError:
                return f"[{len(value)} bytes of binary data]"
        if isinstance(value, Mapping):
            return self._object(value)
        if isinstance(value, Set) and not isinstance(value, MappingView):
            return sorted(self._array(value), key=_set_order)
        if isinstance(value, tuple | list | range | KeysView | ValuesView | ItemsView):
            return self._array(value)
        if isinstance(value, Iterator):
            self.used_up_iterator = True
            try:
                items = drained(value)
            except Exception as error:
                return f"[cut: reading these items raised {type(error).__name__}]"
            return f"<{type(value).__name__}>" if items is value else self._array(items)
        if self._every_field and isinstance(value, pydantic.BaseModel):
            return self._object(dict(value))
        if isinstance(value, pydantic.BaseModel) or not (names := _field_names(value)):
            return self._through_pydantic(value)
        return self._object({name: getattr(value, name) for name in names})

    def _through_pydantic(self, value: Any) -> Any:
        """Models, dates, decimals, enums and the like; then whatever is left."""
        if _holds_iterator(value):  # pydantic would read it to its end, if it has one.
            return self._object(_model_fields(value))
        try:
            plain = to_jsonable_python(
                value, fallback=lambda inner: _refuse() if inner is value else self.encode(inner)
            )
        except Exception:
            plain = _last_resort(value)
        return self.encode(plain)


def _refuse() -> None:
    raise TypeError


def _field_names(value: Any) -> list[str]:
    """The fields of a dataclass, an attrs class or a namespace."""
    if isinstance(value, SimpleNamespace):
        return list(vars(value))
    if dataclasses.is_dataclass(type(value)):
        return [field.name for field in dataclasses.fields(value)]
    if attrs.has(type(value)):
        return [field.name for field in attrs.fields(type(value)) if field.name[0] != "_"]
    return []


def _holds_iterator(value: Any) -> bool:
    fields = vars(value).values() if isinstance(value, pydantic.BaseModel) else ()
    return any(isinstance(item, Iterator) or _holds_iterator(item) for item in fields)


def _model_fields(model: pydantic.BaseModel) -> dict[str, Any]:
    hidden = {name for name, field in type(model).model_fields.items() if field.exclude}
    return {name: item for name, item in model if name not in hidden}


def _last_resort(value: Any) -> Any:
    if isinstance(value, pydantic.BaseModel):
        return _model_fields(value)
    if hasattr(value, "to_dict"):  # A table of pandas or Polars, and many an SDK's objects
        return value.to_dict()
    if hasattr(value, "tolist"):  # NumPy and its relatives
        return value.tolist()
    if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # A database's row
        return dict(value)
    if any("__str__" in vars(kind) for kind in type(value).__mro__[:-1]):
        return "".join(str(value))  # A plain str, even from a subclass.
    if isinstance(value, Collection):
        return drained(iter(value))
    return f"<{type(value).__name__}>"


def _set_order(item: Any) -> tuple[float, str]:
    return (item, "") if isinstance(item, int | float) else (math.inf, as_text(item))


def drained(value: Any) -> Any:
    """The items of a lazy iterator, up to a limit; any other value as it is."""
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase):
        return value
    source: Iterable[Any] = value
    items = list(itertools.islice(source, MAX_ITERATOR_ITEMS + 1))
    if len(items) > MAX_ITERATOR_ITEMS:
        items[-1] = "[cut: there are more items]"
    return items


def as_text(data: Any) -> str:
    """What a model reads: text as it is, anything else as compact JSON."""
    return data if type(data) is str else to_json(data).decode()


def capped(text: str, limit: int) -> str:
    """At most `limit` characters: the head, a note of how much is missing, and the tail."""
    if len(text) <= limit:
        return text
    note = "\n[cut: {} of {} characters are missing here]\n"
    kept = limit - len(note.format(len(text), len(text)))
    head = kept * 2 // 3
    return text[:head] + note.format(len(text) - kept, len(text)) + text[head - kept :]
