"""A tool's description, and its parameters', from a docstring in any common style."""

from __future__ import annotations

import inspect
import re
from collections.abc import Collection

# Only a docstring that lists parameters is worth loading and running the parser for.
_STYLES = {
    "REST": r"(?m)^:(param|parameter|arg|argument|key|keyword) ",
    "NUMPYDOC": r"(?m)^(Parameters|Params|Args|Arguments) *\n-{3,}",
    "GOOGLE": r"(?m)^(Args|Arguments|Parameters|Params): *$",
    "EPYDOC": r"(?m)^@(param|keyword) ",
}


def read_docstring(docstring: object, parameters: Collection[str]) -> tuple[str, dict[str, str]]:
    """The description and the text of each parameter. An odd docstring is kept whole."""
    text = inspect.cleandoc(docstring).strip() if isinstance(docstring, str) else ""
    style = next((name for name, mark in _STYLES.items() if re.search(mark, text)), None)
    if style is None:
        return text, {}
    import docstring_parser

    try:
        parsed = docstring_parser.parse(f"\n{text}", docstring_parser.DocstringStyle[style])
    except Exception:
        return text, {}
    if not parsed.params:
        return text, {}
    described = {
        name: " ".join(entry.description.split())
        for entry in parsed.params
        if entry.description
        for name in re.split(r"\s*,\s*", entry.arg_name)  # NumPy style allows "x, y : int".
        if name in parameters
    }
    paragraphs = [(parsed.description or "").strip()]
    for section in parsed.meta:
        if section.description and not isinstance(section, docstring_parser.DocstringParam):
            paragraphs.append(f"{section.args[0].capitalize()}: {section.description}")
    return "\n\n".join(filter(None, paragraphs)), described
