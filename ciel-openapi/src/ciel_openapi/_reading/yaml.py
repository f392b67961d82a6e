"""YAML as JSON data, built from the parser's events.

PyYAML's own loader follows YAML 1.1, where `NO`, `on`, `12:30` and dates are not text. It also
takes several times the memory, and does not bound aliases.
"""

import re
import sys
from typing import Any

import attrs
import yaml  # type: ignore[import-untyped,unused-ignore]

from ciel_openapi._reading.limits import MAX_DEPTH, DocumentError, Limits, check_cpu

_MAX_ALIASED_VALUES = 1_000_000
_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["", "~", "null", "Null", "NULL"]),
    **dict.fromkeys(["true", "True", "TRUE"], True),
    **dict.fromkeys(["false", "False", "FALSE"], False),
}
# With a leading zero, as in a postcode, digits stay text.
_NUMBER = re.compile(
    r"[-+]?(?:(0|[1-9][0-9]{0,99})|(?:0|[1-9][0-9]*|(?=\.[0-9]))(\.[0-9]*)?([eE][-+]?[0-9]+)?)"
)
# Pasted descriptions hold these. The parser would refuse them, or take them for line ends.
_STRAYS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028\u2029\ufffe\uffff]")
# The fast parser refuses these two things, although they are valid.
_ONLY_IN_C = ("tab character where an indentation space", "invalid Unicode character escape")
_MERGE = object()


@attrs.define
class _Collection:
    """A list or mapping whose end has not come yet."""

    value: Any
    anchor: str | None
    values_before: int
    key: Any = None


def parse_yaml(text: str, limits: Limits) -> Any:
    text = _STRAYS.sub(" ", text)
    try:
        try:
            return _Builder(limits).build(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except yaml.MarkedYAMLError as error:
            if not any(problem in str(error.problem) for problem in _ONLY_IN_C):
                raise
        return _Builder(limits).build(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise DocumentError(_explain(error, text)) from None
    except yaml.YAMLError as error:
        raise DocumentError(f"it is not YAML ({error}).") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    mark, start = error.problem_mark, error.context_mark
    if mark is None:
        return f"{error.problem}."
    problem = f"line {mark.line + 1}, column {mark.column + 1}: {error.problem}"
    if start and start.line != mark.line:
        problem += f" ({error.context} that starts on line {start.line + 1})"
    line = "".join(text.splitlines()[mark.line : mark.line + 1])
    return problem + (". Indent YAML with spaces, not tabs." if re.match(r" *\t", line) else ".")


class _Builder:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._documents: list[Any] = []
        self._open = [_Collection(self._documents, None, 0)]
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0  # An alias counts as all the values that it stands for.
        self._aliased = 0

    def build(self, text: str, loader: Any) -> Any:
        for event in yaml.parse(text, Loader=loader):
            if isinstance(event, yaml.ScalarEvent):
                self._scalar(event)
            elif isinstance(event, yaml.CollectionStartEvent):
                self._start(event)
            elif isinstance(event, yaml.CollectionEndEvent):
                self._end(event)
            elif isinstance(event, yaml.AliasEvent):
                self._alias(event)
            if self._values - self._aliased > self._limits.values:
                raise _error(event, f"it has more than {self._limits.values:,} values")
        documents = [document for document in self._documents if document is not None]
        if len(documents) > 1:
            raise DocumentError("it holds several YAML documents. Keep one in the file.")
        return documents[0] if documents else None

    def _scalar(self, event: Any) -> None:
        text, parent = event.value, self._open[-1]
        is_plain = not event.style and event.tag != "tag:yaml.org,2002:str"
        if event.style == '"' and not text.isascii():  # An emoji may be escaped in two halves.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        value: Any = text
        if parent.key is None and type(parent.value) is dict:
            value = _MERGE if is_plain and text == "<<" else sys.intern(text)
        elif is_plain:
            value = _plain_value(text)
        self._values += 1
        if event.anchor:
            self._anchors[event.anchor] = text if value is _MERGE else value, 1
        self._add(value, event)

    def _start(self, event: Any) -> None:
        check_cpu()
        if len(self._open) > MAX_DEPTH:
            raise _error(event, f"it is nested more than {MAX_DEPTH} levels deep")
        empty: Any = {} if isinstance(event, yaml.MappingStartEvent) else []
        self._open.append(_Collection(empty, event.anchor, self._values))
        self._values += 1

    def _end(self, event: Any) -> None:
        ended = self._open.pop()
        if ended.anchor:
            self._anchors[ended.anchor] = ended.value, self._values - ended.values_before
        self._add(ended.value, event)

    def _alias(self, event: Any) -> None:
        if event.anchor not in self._anchors:
            raise _error(event, f"the alias *{event.anchor[:50]} has no complete anchor above it")
        value, count = self._anchors[event.anchor]
        self._values += count
        self._aliased += count
        if self._aliased > _MAX_ALIASED_VALUES:
            raise _error(event, f"its aliases expand to over {_MAX_ALIASED_VALUES:,} values")
        self._add(value, event)

    def _add(self, value: Any, event: Any) -> None:
        parent = self._open[-1]
        if type(parent.value) is list:
            parent.value.append(value)
        elif parent.key is None:
            if isinstance(value, dict | list):
                raise _error(event, "a key must be text. Put quotes around what has { or [")
            parent.key = value if value is _MERGE else str(value)
        else:
            if parent.key is _MERGE:
                _merge(parent.value, value, event)
            else:
                parent.value[parent.key] = value
            parent.key = None


def _merge(mapping: dict[str, Any], sources: Any, event: Any) -> None:
    for source in sources if isinstance(sources, list) else [sources]:
        if not isinstance(source, dict):
            raise _error(event, "<< takes a mapping, or a list of mappings")
        for key, value in source.items():
            mapping.setdefault(key, value)


def _plain_value(text: str) -> Any:
    if text in _WORDS:
        return _WORDS[text]
    if text[0] in "+-.0123456789" and (number := _NUMBER.fullmatch(text)):
        return int(text) if number[1] else WrittenFloat(text)
    return text


class WrittenFloat(float):
    """A number that remembers its spelling, since `1.10` in an enum of strings is not "1.1"."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _error(event: Any, problem: str) -> DocumentError:
    return DocumentError(f"line {event.start_mark.line + 1}: {problem}.")
