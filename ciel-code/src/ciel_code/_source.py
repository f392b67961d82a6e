"""From the text that a model sent to the source that runs. Line numbers stay as they were.

The host's own parser is not used. It may know an older Python than Monty does, and it warns
about what it reads. A small scanner finds the strings, comments and statements instead.
"""

from __future__ import annotations

import dataclasses
import re
import textwrap
from collections.abc import Iterator

_FENCED = re.compile(r"^[ \t]*(`{3,}|~{3,})[ \t]*(?:python3?|py)?[ \t]*\n", re.I | re.M)
_STRING_OR_COMMENT = re.compile(
    r"""(?sx)
    \#[^\n]*
    | '''(?: [^'\\]++ | \\. | '(?!'') )*+ (?:''')?
    | \"\"\"(?: [^"\\]++ | \\. | "(?!"") )*+ (?:\"\"\")?
    | '(?: [^'\\\n]++ | \\. )*+ '?
    | "(?: [^"\\\n]++ | \\. )*+ "?
    """
)
_BLOCK = re.compile(r"(?:async|class|def|elif|else|except|finally|for|if|try|while|with)\b")
_DEFINITION = re.compile(r"(?:async\s+)?def\b")
_NOT_AN_EXPRESSION = re.compile(
    r"^(?:assert|break|continue|del|from|global|import|nonlocal|pass|raise|return)\b"
    r"|^@|:|(?<![=!<>])=(?!=)|<<=|>>="
)


@dataclasses.dataclass(frozen=True)
class Source:
    """A script that is ready to run.

    Attributes:
        written: The script as the model wrote it, without a fence.
        runnable: The same, but it hands its result to `ciel_keep`.
        words: Each word that could be a name, including those in strings.
        is_async: If not, the script awaits nothing, and its tools are plain functions.
    """

    written: str
    runnable: str
    words: frozenset[str]
    is_async: bool

    def line(self, number: int) -> str:
        lines = self.written.split("\n")
        return lines[number - 1].strip()[:200] if 0 < number <= len(lines) else ""


def prepare(text: str) -> Source:
    written = _without_fence(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    if written.lstrip("\n").startswith((" ", "\t")):
        written = textwrap.dedent(written)
    bare = _STRING_OR_COMMENT.sub(_blanked, written)
    edits = [*_result_edits(bare), *_idiom_edits(bare)]
    pieces, at = [], 0
    for start, end, new in sorted(edits, key=lambda edit: edit[:2]):
        pieces += [written[at:start], new]
        at = end
    awaits = re.search(r"\b(?:await|async|gather|create_task)\b|\basyncio\.(?:run|wait)\b", bare)
    return Source(
        written,
        "".join([*pieces, written[at:]]),
        frozenset(re.findall(r"\w+", written)),
        is_async=bool(awaits or re.search(r"\{\(?await ", written)),
    )


def _without_fence(text: str) -> str:
    opening = _FENCED.search(text)
    # A fence that follows code may be part of a string. One that follows a sentence is not.
    if opening is None or re.search(r"[=(]|'''|\"\"\"", text[: opening.start()]):
        return text
    body = text[opening.end() :]
    closings = list(re.finditer(rf"{opening[1][0]}{{3,}}+[ \t]*$", body, re.M))
    return body[: closings[-1].start()] if closings else body


def _blanked(found: re.Match[str]) -> str:
    return (" " if found[0].startswith("#") else '"') * len(found[0])


def _idiom_edits(bare: str) -> Iterator[tuple[int, int, str]]:
    """Replace the idioms that models often write and Monty does not have."""
    for found in re.finditer(r"^from __future__ import annotations\b", bare, re.M):
        yield found.start(), found.end(), "pass"
    if "return_exceptions" in bare and "def gather" not in bare:
        for found in re.finditer(r"(?<![\w.])(?:asyncio\.)?gather(?=\()", bare):
            yield found.start(), found.end(), "ciel_gather"
    # A method of a built-in type is no value there, as `max(counts, key=counts.get)` needs.
    for found in re.finditer(r"\bkey ?= ?(\w++\.get|str\.(?:lower|casefold))(?= ?[,)])", bare):
        call = f"ciel_key.{found[1][4:]}()" if found[1][-3:] != "get" else f"{found[1]}(ciel_key)"
        yield found.start(1), found.end(1), f"lambda ciel_key: {call}"


def _result_edits(bare: str) -> Iterator[tuple[int, int, str]]:
    """Wrap the last expression, and the value of each `return` that is outside any function.

    So the result stays in the worker, which encodes and cuts it under the script's own limits.
    """
    outline = _outline(bare)
    function_indent: int | None = None
    result_indent: int | None = 0  # The indent at which a last expression counts.
    last: tuple[int, int] | None = None
    for line in re.finditer(r"^([ \t\f]*+)(\S[^\n]*)", outline, re.M):
        indent, last = len(line[1]), None
        if indent == 0:
            result_indent = None if re.match(r"if\s+__name__\s*==", line[2]) else 0
        elif result_indent is None:
            result_indent = indent
        if function_indent is not None and indent > function_indent:
            continue
        function_indent = indent if _DEFINITION.match(line[2]) else None
        if function_indent is not None:
            continue
        for part in re.finditer(r"[^;\s][^;]*", line[2]):
            start, statement = line.start(2) + part.start(), part[0].rstrip()
            end, last = start + len(statement), None
            if returned := re.search(r"\breturn\b(?=\s*+\S)", statement):
                yield start + returned.end(), start + returned.end(), " ciel_keep(("
                yield end, end, "))"
            elif indent == result_indent and not _BLOCK.match(line[2]):
                if assigned := re.match(r"(?:result|answer|output) *=(?!=)", statement):
                    last = start + assigned.end(), end
                elif not _NOT_AN_EXPRESSION.search(statement):
                    last = start, end
    if last:
        yield last[0], last[0], "ciel_keep(("
        yield last[1], last[1], "))"


def _outline(bare: str) -> str:
    """Return the source with all that is in brackets blanked, so that a statement is one line."""
    characters, depth = list(bare.replace("\\\n", "  ")), 0
    for at, character in enumerate(characters):
        depth += character in "([{"
        if depth:
            characters[at] = '"'
        depth -= depth > 0 and character in ")]}"
    return "" if depth else "".join(characters)  # Monty will report the open bracket.
