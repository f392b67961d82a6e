"""Wording invalid arguments so that a model can fix them in one try."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

from ciel._values.arguments import InvalidArguments, preview
from ciel._values.names import did_you_mean
from ciel._values.schema import Schema, secret_properties

_MOST_SHOWN = 8


class Problem(NamedTuple):
    """One fault, at a path that starts with the parameter's name."""

    path: Sequence[str | int]
    text: str
    got: str = ""


def missing(path: Sequence[str | int]) -> Problem:
    return Problem(path, "is required")


def wrong(path: Sequence[str | int], value: Any, reason: str) -> Problem:
    return Problem(path, reason[:400], preview(value))


def unknown(path: Sequence[str | int], schema: Schema) -> Problem:
    shapes = [schema] if len(path) == 1 else schema.get("$defs", {}).values()
    known = [name for shape in shapes for name in shape.get("properties", ())]
    text = f"is unknown.{did_you_mean(str(path[-1]), known)}"
    if len(path) == 1:
        text += f" The parameters are: {', '.join(known) or 'none'}"
    return Problem(path, text)


def refusal(problems: Iterable[Problem], schema: Schema) -> InvalidArguments:
    """An error that names each parameter, what came, and what is allowed."""
    shown = list(islice(problems, _MOST_SHOWN + 1))
    lines = ["The tool did not run, because of its arguments:"]
    secret = secret_properties(schema)
    for path, reason, got in shown[:_MOST_SHOWN]:
        text = reason if not got or (path and path[0] in secret) else f"got {got}. {reason}"
        line = f"- {'.'.join(map(str, path))[:120] or 'arguments'}: {text.rstrip('.')}."
        allowed = schema.get("properties", {}).get(path[0]) if len(path) == 1 else None
        if isinstance(allowed, dict) and "$ref" not in allowed:
            rules = {key: rule for key, rule in allowed.items() if key != "description"}
            line += f" Allowed: {preview(rules, 300)}"
        lines.append(line)
    if len(shown) > _MOST_SHOWN:
        lines.append("- and more.")
    return InvalidArguments("\n".join(lines))
