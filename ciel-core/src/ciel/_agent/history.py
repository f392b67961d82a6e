"""Bringing a prompt and a host's history into the shape that providers are promised."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs

from ciel._agent.loop import well_formed
from ciel._agent.state import unanswered
from ciel._values.chat import ChatMessage, ToolCall
from ciel._values.media import Media
from ciel._values.secrets import Secrets

Prompt = str | Sequence[str | Media]
History = Iterable[ChatMessage | Mapping[str, Any]]


def conversation(history: History, prompt: Prompt, secrets: Secrets) -> tuple[ChatMessage, ...]:
    """The history, with every call well formed and answered, and then the prompt."""
    messages: list[ChatMessage] = []
    open_calls: dict[str | None, ToolCall] = {}
    for given in (*history, _user_message(prompt, secrets)):
        message = given if isinstance(given, ChatMessage) else ChatMessage.from_dict(given)
        if message.role == "tool":
            open_calls.pop(message.tool_call_id, None)
        elif open_calls or message.tool_calls:
            messages += [unanswered(call).to_message() for call in open_calls.values()]
            calls = [well_formed(call, None) for call in message.tool_calls]
            open_calls = {call.id: call for call in calls}
            message = attrs.evolve(message, tool_calls=calls)
        messages.append(message)
    return tuple(messages)


def _user_message(prompt: Prompt, secrets: Secrets) -> ChatMessage:
    """A secret that was pasted into a prompt reaches neither the model nor a store."""
    if isinstance(prompt, str):
        return ChatMessage("user", secrets.mask(prompt))
    if not isinstance(prompt, Sequence) or not all(isinstance(p, str | Media) for p in prompt):
        raise TypeError(
            "A prompt is text, or a list of text and ciel.Media. Messages go in history=."
        )
    text = "\n\n".join(part for part in prompt if isinstance(part, str))
    media = tuple(part for part in prompt if isinstance(part, Media))
    return ChatMessage("user", secrets.mask(text), media=media)
