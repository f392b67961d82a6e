"""Counting a request's tokens without the model's tokenizer."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from pydantic_core import to_json

from ciel._values.chat import ChatMessage
from ciel._values.media import Media
from ciel._values.provider import ChatRequest
from ciel._values.spec import ToolSpec

CHARS_PER_TOKEN = 3.5  # English prose has about 4, and code or JSON has about 3.

_PER_MESSAGE = 5
_PER_REQUEST_WITH_TOOLS = 600  # Vendors add a system text about tools.
_PER_IMAGE, _MOST_PER_IMAGE = 1500, 6000
_BYTES_PER_TOKEN_OF_MEDIA, _FEWEST_BYTES_PER_TOKEN_OF_MEDIA = 100, 10


def estimate(messages: Iterable[ChatMessage] = (), tools: Iterable[ToolSpec] = ()) -> int:
    """Return about how many tokens these take."""
    return _count(messages, tools, estimate_text, _estimate_media)


def estimate_text(text: str) -> int:
    if text.isascii():
        return int(len(text) / CHARS_PER_TOKEN)
    # Other scripts take up to a token for each character, which has up to two further bytes.
    return int(len(text) / CHARS_PER_TOKEN + (_bytes_of(text) - len(text)) / 3)


def most_input_tokens(request: ChatRequest) -> int:
    """Return an upper bound, since a token of text has at least one byte."""
    tools = (*request.tools, request.output) if request.output else request.tools
    # A vendor may bill the reasoning that is sent back to it.
    reasoning = sum(len(to_json(m.extra, fallback=str)) for m in request.messages if m.extra)
    counted = _count(request.messages, tools, _bytes_of, _bound_media) + reasoning
    return counted + (_PER_REQUEST_WITH_TOOLS if tools else 0)


def _count(
    messages: Iterable[ChatMessage],
    tools: Iterable[ToolSpec],
    of_text: Callable[[str], int],
    of_media: Callable[[Media], int],
) -> int:
    total = 0
    for message in messages:
        total += _PER_MESSAGE + of_text(message.content)
        for call in message.tool_calls:
            total += _PER_MESSAGE + of_text(_json([call.id, call.name, call.arguments]))
        for media in message.media:
            total += of_media(media)
    for tool in tools:
        total += _PER_MESSAGE + of_text(_json([tool.name, tool.description, tool.parameters]))
    return total


def _json(value: object) -> str:
    return to_json(value, fallback=str).decode()


def _bytes_of(text: str) -> int:
    return len(text.encode(errors="replace"))


def _estimate_media(media: Media) -> int:
    if media.mime_type.startswith("image/"):
        return _PER_IMAGE
    return _PER_IMAGE + len(media.data) // _BYTES_PER_TOKEN_OF_MEDIA


def _bound_media(media: Media) -> int:
    if media.mime_type.startswith("image/"):
        return _MOST_PER_IMAGE
    if media.mime_type.startswith("text/"):
        return len(media.data)
    return _MOST_PER_IMAGE + len(media.data) // _FEWEST_BYTES_PER_TOKEN_OF_MEDIA
