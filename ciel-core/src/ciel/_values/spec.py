"""What a model is told about a tool."""

from __future__ import annotations

import re
import unicodedata
import zlib

import attrs

from ciel._values.errors import DefinitionError
from ciel._values.schema import Schema, object_schema

# What OpenAI, Anthropic and Gemini all accept.
_is_legal = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}").fullmatch


def wire_name(name: str) -> str:
    """A name that every vendor accepts. It depends on `name` alone, so it never shifts."""
    if _is_legal(name):
        return name
    letters = unicodedata.normalize("NFKD", name[:200]).encode("ascii", "ignore").decode()
    stem = re.sub(r"[^A-Za-z0-9_-]+", "_", letters)
    if not stem[:1].isalpha():
        stem = f"tool_{stem}"
    return f"{stem[:55]}_{zlib.crc32(name.encode(errors='replace')):08x}"


@attrs.frozen
class ToolSpec:
    """A tool's name, its description and the JSON Schema of its arguments."""

    name: str = attrs.field()
    description: str = ""
    parameters: Schema = attrs.field(default=None, converter=object_schema)

    @name.validator
    def _check_name(self, _: object, name: object) -> None:
        if not isinstance(name, str) or not name.strip():
            raise DefinitionError(f"A tool's name is non-empty text, not {name!r}.")

    @property
    def wire_name(self) -> str:
        """The name in a form that every vendor accepts. Calls may use either name."""
        return wire_name(self.name)
