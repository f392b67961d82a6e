"""What every vendor's format needs: legal call ids, base64, and replies in Ciel's terms."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from ciel import Media
from ciel.documents import media_type
from ciel.events import ReasoningDelta
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, ToolCall, Usage

Json = dict[str, Any]
Piece = str | ReasoningDelta | ChatResponse  # What a stream yields.

EMPTY = "(empty)"  # for vendors that refuse a message without text
UNSIGNED = "skip_thought_signature_validator"  # Google's signature for another model's call
PAUSED = "paused"  # the key of `extra` on a reply that the model has yet to continue


def instructions(messages: Iterable[ChatMessage]) -> str:
    """All the system messages as one text."""
    return "\n\n".join(m.content for m in messages if m.role == "system" and m.content.strip())


def has_called_tools(messages: Sequence[ChatMessage]) -> bool:
    """Tell whether a tool has answered since the user's prompt. Ciel's own notes are no prompt."""
    for message in reversed(messages):
        if message.role == "tool":
            return True
        if message.role == "user" and not message.extra.get("from_ciel"):
            break
    return False


def with_legal_ids(
    messages: Iterable[ChatMessage], is_legal: Callable[[str], object]
) -> list[ChatMessage]:
    """Replace the call ids that a vendor would refuse, the same way on every turn."""

    def legal(call_id: str) -> str:
        if is_legal(call_id):
            return call_id
        # Nine letters or digits suit even Mistral, which takes nothing else.
        digest = hashlib.sha256(call_id.encode(errors="replace")).digest()
        return base64.b32encode(digest)[:9].decode()

    def repaired(message: ChatMessage) -> ChatMessage:
        if message.role == "tool" and not is_legal(message.tool_call_id or ""):
            return attrs.evolve(message, tool_call_id=legal(message.tool_call_id or ""))
        if all(is_legal(call.id) for call in message.tool_calls):
            return message
        calls = [attrs.evolve(call, id=legal(call.id)) for call in message.tool_calls]
        return attrs.evolve(message, tool_calls=calls)

    return [repaired(message) for message in messages]


def arguments_object(call: ToolCall) -> Json:
    """A past call's arguments as an object. What is none stands as an empty one."""
    arguments = call.arguments
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return dict(arguments) if isinstance(arguments, Mapping) else {}


def arguments_text(call: ToolCall) -> str:
    return json.dumps(arguments_object(call), ensure_ascii=False, separators=(",", ":"))


def in_base64(media: Media) -> str:
    return base64.b64encode(media.data).decode()


def data_url(media: Media) -> str:
    return f"data:{media.mime_type};base64,{in_base64(media)}"


def from_base64(data: str, label: str) -> Media:
    """Read generated media. Google's SDK uses the alphabet for URLs, and the others do not."""
    decoded = base64.urlsafe_b64decode(data + "==")
    return Media(decoded, media_type(decoded) or label)


def count(fields: Any, *path: str) -> int:
    """A number of tokens from a usage report, any part of which a server may leave out."""
    for name in path:
        fields = fields.get(name) if isinstance(fields, Mapping) else None
    return int(fields) if isinstance(fields, int | float) else 0


def response(
    text: str,
    calls: Sequence[ToolCall],
    *,
    ending: str | None,
    extra: Json,
    usage: Usage,
    model: str | None,
    media: Sequence[Media] = (),
    citations: Sequence[Json] = (),
) -> ChatResponse:
    """A reply in Ciel's terms. `ending` is its finish reason, or None for a natural end."""
    if ending == "refusal":
        # A filter can strike in the middle of a call.
        calls, extra = (), {}
    if ending == "pause":
        extra = {**extra, PAUSED: True}
    if citations:
        extra = {**extra, "citations": list(citations)}
    message = ChatMessage("assistant", text, calls, media=tuple(media), extra=extra)
    reason = ending or ("tool_calls" if calls else "stop")
    return ChatResponse(ChatChoice(message, reason), usage=usage, model=model)
