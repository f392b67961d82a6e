"""Python names for tools and parameters whose own names are not, such as `get-user` or `from`."""

from __future__ import annotations

import functools
import keyword
import re
import unicodedata
import zlib
from collections.abc import Iterable

from ciel.runtime import Tool

SEARCH = "find_tools"
# A script that uses one of these without an import gets it all the same.
COMMON_MODULES = (
    "asyncio",
    "collections",
    "itertools",
    "json",
    "math",
    "random",
    "re",
    "statistics",
)
# This is not `dir(builtins)`, since the names must not depend on the host's version of Python.
_BUILTINS = """
    abs all any bin bool bytes callable chr dict divmod enumerate eval exec filter float format
    frozenset getattr hasattr hash hex id int isinstance iter len list map max min next object oct
    open ord pow print range repr reversed round set setattr slice sorted str sum super tuple type
    zip datetime time Exception ToolError Any Literal NotRequired TypedDict ciel_gather ciel_keep
"""
RESERVED = frozenset([*_BUILTINS.split(), *COMMON_MODULES, SEARCH])


@functools.lru_cache(maxsize=8192)
def identifier(name: str) -> str:
    """Return the nearest name that Python accepts."""
    letters = unicodedata.normalize("NFKD", name[:100])
    letters = "".join(c for c in letters if not unicodedata.combining(c))
    stem = re.sub(r"[^A-Za-z0-9_]+", "_", letters).strip("_") or "unnamed"
    if stem[0].isdigit():
        return f"n{stem}"  # The type checker hides a name that starts with an underscore.
    return f"{stem}_" if keyword.iskeyword(stem) else stem


def parameter_names(names: Iterable[str]) -> dict[str, str]:
    """Map a Python name to each parameter. A name that is already one is kept."""
    given = list(names)
    usable = {n for n in given if n.isascii() and n.isidentifier() and not keyword.iskeyword(n)}
    mapped: dict[str, str] = {}
    for position, name in enumerate(given):
        chosen = name if name in usable else identifier(name)
        while name not in usable and (chosen in usable or chosen in mapped):
            chosen += f"_{position}"
        mapped[chosen] = name
    return mapped


class Functions:
    """Some tools under their Python names.

    Where two tools would share a name, neither gets it. A model may have seen only one of them
    under that name, and its call must not reach the other.

    Attributes:
        tools: Each tool by its Python name.
        ambiguous: Each name that several tools would share, with the names that they have instead.
    """

    def __init__(self, tools: Iterable[Tool]) -> None:
        namesakes: dict[str, list[Tool]] = {}
        for tool in tools:
            name = identifier(tool.name)
            namesakes.setdefault(f"{name}_" if name in RESERVED else name, []).append(tool)
        self.tools: dict[str, Tool] = {}
        self.ambiguous: dict[str, list[str]] = {}
        for name, group in namesakes.items():
            if len(group) == 1:
                self.tools[name] = group[0]
                continue
            for tool in group:
                distinct = f"{name}_{zlib.crc32(tool.name.encode(errors='replace')):08x}"
                self.tools[distinct] = tool
                self.ambiguous.setdefault(name, []).append(distinct)
