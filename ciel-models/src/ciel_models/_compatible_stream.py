"""Gathering the chunks of a Chat Completions stream."""

from __future__ import annotations

from typing import Any

from ciel_models._compatible_calls import CallAccumulator
from ciel_models._failures import ReplyError
from ciel_models._messages import Json
from ciel_models._rest import DONE

# Reasoning and signatures, which servers want back as they sent them.
MESSAGE_FIELDS = (
    *("reasoning_content", "reasoning", "reasoning_details", "thinking_blocks"),
    *("extra_content", "thought_signature"),
)
_GROWING_FIELDS = ("text", "summary", "thinking")
_REPLY_FIELDS = ("model", "usage", "citations", "search_results")


def parts_of(content: Any, kind: str) -> list[Json]:
    """The parts of one type in a message's content, if that is a list of parts."""
    return [p for p in content if p.get("type") == kind] if isinstance(content, list) else []


def text_of(content: Any) -> str:
    """A message's text, which some servers give as a list of parts."""
    if isinstance(content, list):
        return "".join(part["text"] for part in parts_of(content, "text"))
    return "" + (content or "")


class ChunkAccumulator:
    """Builds the completion that the chunks are pieces of."""

    def __init__(self) -> None:
        self._reply: Json = {}
        self._text: list[str] = []
        self._parts: list[Json] = []
        self._lists: dict[str, list[Json]] = {"images": [], "annotations": []}
        self._fields: Json = {}
        self._calls = CallAccumulator()
        self._finish_reason: str | None = None

    def reasoning_in(self, event: Json) -> str:
        delta = _first_choice(event).get("delta") or {}
        # A router repeats the same words in several of these fields, so the first one counts.
        for name in ("reasoning_content", "reasoning"):
            if delta.get(name) and isinstance(delta[name], str):
                return str(delta[name])
        blocks = delta.get("reasoning_details") or delta.get("thinking_blocks")
        blocks = blocks or parts_of(delta.get("content"), "thinking")
        return "".join(text_of(block.get(name)) for block in blocks for name in _GROWING_FIELDS)

    def add(self, event: Json) -> str:
        if event is DONE and self._text:
            self._finish_reason = self._finish_reason or "stop"  # Some servers give no reason.
        self._reply |= {name: event[name] for name in _REPLY_FIELDS if event.get(name)}
        choice = _first_choice(event)
        if not choice:
            return ""
        if choice.get("error"):
            raise ReplyError(choice)
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        delta = choice.get("delta") or {}
        for name in (*MESSAGE_FIELDS, "refusal"):
            if delta.get(name) is not None:
                self._fields[name] = _joined(self._fields.get(name), delta[name])
        for piece in delta.get("tool_calls") or ():
            self._calls.add(piece)
        for name, items in self._lists.items():
            items += [item for item in delta.get(name) or () if item not in items]
        for part in parts_of(delta.get("content"), "thinking"):
            self._add_thinking(part)
        self._parts += parts_of(delta.get("content"), "image_url")
        self._text.append(text_of(delta.get("content")))
        return self._text[-1] or delta.get("refusal") or ""

    def whole(self) -> Json | None:
        if not self._finish_reason:
            return None
        content = [*self._parts, {"type": "text", "text": "".join(self._text)}]
        calls = self._calls.whole()
        message = {**self._fields, **self._lists, "content": content, "tool_calls": calls}
        choice = {"message": message, "finish_reason": self._finish_reason}
        return {**self._reply, "choices": [choice]}

    def _add_thinking(self, part: Json) -> None:
        """Mistral's thinking is a list of parts, and each chunk has a few words of it."""
        if not self._parts or self._parts[-1]["type"] != "thinking":
            self._parts.append({"type": "thinking", "thinking": []})
        thoughts = self._parts[-1]["thinking"]
        self._parts[-1] |= {**part, "thinking": thoughts}
        given = part.get("thinking") or ()
        for thought in [{"type": "text", "text": given}] if isinstance(given, str) else given:
            if thoughts and thoughts[-1].get("type") == thought.get("type") == "text":
                thoughts[-1]["text"] += thought["text"]
            else:
                thoughts.append(thought)


def _first_choice(event: Json) -> Json:
    return next((c for c in event.get("choices") or () if not c.get("index")), {})


def _joined(old: Any, new: Any) -> Any:
    if isinstance(new, str):
        return (old or "") + new
    if isinstance(new, dict):
        return {**(old or {}), **new}
    blocks = old or []
    for block in new:
        last = blocks[-1] if blocks else {}
        is_same = all(last.get(name) == block.get(name) for name in ("type", "index"))
        if last and is_same and not last.get("signature") and "data" not in block:
            grown = {n: (last.get(n) or "") + block[n] for n in _GROWING_FIELDS if block.get(n)}
            last |= {name: value for name, value in block.items() if value} | grown
        else:
            blocks.append(dict(block))
    return blocks
