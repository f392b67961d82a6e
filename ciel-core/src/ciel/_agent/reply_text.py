"""Text in a reply that is not meant for the user: the model's reasoning, or a miswritten call."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Container
from typing import Any

import attrs

from ciel._values.provider import ChatResponse, ToolSearch

_REASONING_TAGS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
}
_OPENING_TAGS = tuple(_REASONING_TAGS)
_LONGEST_TAG = max(map(len, _REASONING_TAGS.values()))

# These are the marks that chat templates put around a call, when a server has failed to parse it.
_CALL_MARKUP = re.compile(
    r"<(?:tool_call|tool_use|function_call|toolcall)s?>\s*(?:[{\[]|<\w|[\w.-]+\s*(?:[({]|<\w)|```)"
    r"|<tools?>\s*[{\[]|<function=[\w.-]+>|<invoke name="
    r"|(?:\[TOOL_CALLS\]|<\|python_tag\|>)\s*(?:[{\[]|\w[\w.-]*[({\[])"
    r"|<\|tool_calls?[_a-z]*\|?>(?! [a-z]|[.,])"
    r"|<｜tool▁calls?▁begin｜>(?! [a-z]|[.,])|<\|channel\|>commentary to=",
    re.IGNORECASE,
)
# Llama writes a call as a list of Python calls, and Gemini inside `print`.
_PYTHON_CALL = re.compile(r"\[?\s*(?:print\()?([\w.-]+)\(.*\)\s*\]?", re.DOTALL)
_CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
_WHOLE_FENCE = re.compile(r"```(\w*)\s(.*)```", re.DOTALL)
_JSON_AT_LINE_START = re.compile(r"(?m)^[{\[]")
_ARGUMENT_KEYS = {"arguments", "parameters", "args", "input", "action_input", "tool_input"}
_NAME_KEYS = ("name", "tool", "function", "tool_name", "action")
_MOST_JSON_STARTS = 8


def _split_reasoning(text: str, *, is_whole_answer: bool) -> tuple[str, str]:
    """Split a text into the reasoning that it starts with, tags included, and the answer."""
    answer = text
    if text.lstrip().startswith(_OPENING_TAGS):
        reasoning = ReasoningFilter()
        answer = reasoning.add(text, is_last=True)
        if is_whole_answer and not reasoning.has_reasoned:  # A tag that never closes is only text.
            answer = text
    elif "</think>" in text:  # Some templates put the opening tag in the prompt.
        before, _, after = text.partition("</think>")
        answer = text if _quotes_closing_tag(before) else after.lstrip()
    return text[: len(text) - len(answer)], answer


def _quotes_closing_tag(before: str) -> bool:
    """Tell from the text before a `</think>` whether an answer only mentions that tag."""
    is_indented = before.rpartition("\n")[2].startswith(("    ", "\t"))
    is_in_code = (
        is_indented or before.count("`") % 2 == 1 or before.lstrip().startswith(("{", "[", "<"))
    )
    is_announced = before.endswith((" ", '"', "'")) or before.rstrip().endswith(":")
    return is_in_code or is_announced or "<think>" in before


class ReasoningFilter:
    """Drops the reasoning at the start of a streamed text, wherever its pieces are cut."""

    def __init__(self, on_reasoning: Callable[[str], object] | None = None) -> None:
        self._on_reasoning = on_reasoning
        self._held = ""
        self._closing_tag: str | None = None
        self.has_reasoned = False
        self._is_in_answer = False

    def add(self, piece: str, *, is_last: bool = False) -> str:
        """Take the next piece, and return what can now be shown."""
        if self._is_in_answer:
            return piece
        self._held += piece
        while True:
            if self._closing_tag:
                before, found, after = self._held.partition(self._closing_tag)
                if self._on_reasoning and (thought := before if found else before[:-_LONGEST_TAG]):
                    self._on_reasoning(thought)
                if not found:
                    self._held = self._held[-_LONGEST_TAG:]
                    return ""
                self._held, self._closing_tag, self.has_reasoned = after, None, True
            rest = self._held.lstrip()
            opening = next((tag for tag in _OPENING_TAGS if rest.startswith(tag)), None)
            if opening is None:
                break
            self._held, self._closing_tag = rest[len(opening) :], _REASONING_TAGS[opening]
        if not is_last and any(tag.startswith(rest) for tag in _OPENING_TAGS):
            return ""
        self._is_in_answer = True
        return rest if self.has_reasoned else self._held


def without_reasoning(reply: ChatResponse) -> ChatResponse:
    """Move the reasoning from a reply's text to `extra["think"]`."""
    message = reply.choice.message
    if not message.content:
        return reply
    is_whole_answer = reply.choice.finish_reason in ("stop", None) and not message.tool_calls
    reasoning, answer = _split_reasoning(message.content, is_whole_answer=is_whole_answer)
    if not reasoning:
        return reply
    message = attrs.evolve(message, content=answer, extra={**message.extra, "think": reasoning})
    return attrs.evolve(reply, choice=attrs.evolve(reply.choice, message=message))


def is_call_in_text(
    reply: ChatResponse, tool_names: Container[str], search: ToolSearch | None
) -> bool:
    """Tell whether a reply's text is a call. One that an explanation quotes as code is not."""
    choice, text = reply.choice, reply.choice.message.content
    if choice.message.tool_calls or not ("<" in text or "{" in text or "[" in text or "(" in text):
        return False
    if choice.finish_reason not in ("stop", "tool_calls", None):
        return False

    def is_tool(written: str) -> bool:
        names = {written, written.rpartition(".")[2]}
        return any(name in tool_names or (search and name == search.name) for name in names)

    text, language = text.strip(), None
    if fenced := _WHOLE_FENCE.fullmatch(text):
        language, text = fenced[1], fenced[2].strip()
    if _CALL_MARKUP.match(text) or _CALL_MARKUP.search(_CODE.sub("code", text)):
        return True
    if language in (None, "tool_code", "tool_call") and (call := _PYTHON_CALL.fullmatch(text)):
        return is_tool(call[1])
    return any(_names_a_tool(value, is_tool) for value in _closing_json(text))


def _closing_json(text: str) -> list[Any]:
    """Return the JSON value that starts on a line of its own and ends the text, or its items."""
    if not text.endswith(("}", "]")):
        return []
    starts = [match.start() for match in _JSON_AT_LINE_START.finditer(text)]
    for start in starts[-_MOST_JSON_STARTS:]:
        try:
            value = json.loads(text[start:], strict=False)
        except (ValueError, RecursionError):
            continue
        if isinstance(value, dict) and isinstance(value.get("tool_calls"), list):
            value = value["tool_calls"]
        return value if isinstance(value, list) else [value]
    return []


def _names_a_tool(value: Any, is_tool: Callable[[str], bool]) -> bool:
    if not isinstance(value, dict):
        return False
    call = value["function"] if isinstance(value.get("function"), dict) else value
    name = next(filter(None, map(call.get, _NAME_KEYS)), None)
    is_definition = "description" in call and "arguments" not in call
    has_arguments = not _ARGUMENT_KEYS.isdisjoint(call)
    return isinstance(name, str) and has_arguments and not is_definition and is_tool(name)
