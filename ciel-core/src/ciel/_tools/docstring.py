"""A tool's description, and its parameters', from a docstring in any common style."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection

_INDENTED = r"(?:\n+[ \t].*)"
# The lines that list parameters, in each of docstring_parser's styles.
_SECTIONS = {
    "REST": rf"(?m)^:(?:param|parameter|arg|argument|key|keyword|type) .*{_INDENTED}*",
    "NUMPYDOC": r"(?m)^Parameters *\n-{3,}(?:\n(?!.+\n-{3,}|\n\S.* \w+ \w+.*\.$).*)*",
    "GOOGLE": rf"(?m)^(?:Args|Arguments|Parameters|Params): *{_INDENTED}+",
    "EPYDOC": rf"(?m)^@(?:param|keyword|type) .*{_INDENTED}*",
}


def read_docstring(docstring: object, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The docstring less its list of parameters, and the text of each. An odd one is kept whole."""
    text = inspect.cleandoc(docstring).strip() if isinstance(docstring, str) else ""
    for style, section in _SECTIONS.items():
        if (found := re.findall(section, text)) and (entries := _parse("\n".join(found), style)):
            rest = re.sub(r"\n{3,}", "\n\n", re.sub(section, "", text)).strip()
            return rest, {name: entries[name] for name in parameters if name in entries}
    return text, {}


def _parse(section: str, style: str) -> dict[str, str]:
    import docstring_parser

    try:
        parsed = docstring_parser.parse(
            f"Summary.\n\n{section}", docstring_parser.DocstringStyle[style]
        )
    except Exception:
        return {}
    return {
        name: " ".join(entry.description.split())
        for entry in parsed.params
        if entry.description
        for name in re.split(r"\s*,\s*", entry.arg_name)  # NumPy style allows "x, y : int".
    }
