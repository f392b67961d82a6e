"""Bringing a prompt and a host's history into the shape that providers are promised."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from ciel._agent.loop import FROM_CIEL, well_formed
from ciel._values.chat import ChatMessage, ToolCall, with_unique_ids
from ciel._values.media import Media
from ciel._values.names import wire_name
from ciel._values.result import unanswered

Prompt = str | Sequence[str | Media]
History = Iterable[ChatMessage | Mapping[str, Any]]
Mask = Callable[[str], str]


def conversation(history: History, prompt: Prompt, mask: Mask) -> tuple[ChatMessage, ...]:
    """Return the repaired history, and then the prompt.

    A secret that was pasted into either reaches neither the model nor a store.
    """
    earlier = [_masked_message(given, mask) for given in history]
    return (*(repair_messages(earlier) if earlier else ()), _user_message(prompt, mask))


def repair_messages(messages: Iterable[ChatMessage]) -> tuple[ChatMessage, ...]:
    """Return a conversation in the shape that every vendor accepts. A valid one is unchanged.

    System messages become one, which comes first. Each call gets an id of its own, and exactly one
    result, directly after its message. A result whose call is not there is left out.
    """
    system: list[ChatMessage] = []
    others: list[tuple[ChatMessage, dict[int, ChatMessage]]] = []
    # For each id, the latest message that uses it: its results so far, and the calls' positions.
    asked: dict[str, tuple[dict[int, ChatMessage], list[int]]] = {}
    for message in messages:
        if message.role == "system":
            system.append(message)
        elif message.role != "tool":
            results: dict[int, ChatMessage] = {}
            others.append((message, results))
            positions: dict[str, list[int]] = {}
            for position, call in enumerate(message.tool_calls):
                positions.setdefault(str(call.id or ""), []).append(position)
            asked.update({id: (results, places) for id, places in positions.items()})
        elif found := asked.get(str(message.tool_call_id or "")):
            results, places = found
            # A second result for one call is newer, such as the one after an approval.
            results[places.pop(0) if len(places) > 1 else places[0]] = message

    repaired, ids = joined_system_messages(system), set[str]()
    for message, results in others:
        repaired += _with_results(message, results, ids) if message.tool_calls else [message]
    return tuple(repaired)


def joined_system_messages(messages: list[ChatMessage]) -> list[ChatMessage]:
    texts = dict.fromkeys(message.content for message in messages if message.content.strip())
    if len(messages) == len(texts) == 1:
        return messages
    return [ChatMessage("system", "\n\n".join(texts))] if texts else []


def _with_results(
    message: ChatMessage, results: Mapping[int, ChatMessage], ids: set[str]
) -> list[ChatMessage]:
    calls = with_unique_ids(message.tool_calls, ids)
    calls = [call if _is_well_formed(call) else well_formed(call, None) for call in calls]
    ids.update(call.id for call in calls)
    if any(new is not old for new, old in zip(calls, message.tool_calls, strict=True)):
        message = attrs.evolve(message, tool_calls=calls)
    answered = [message]
    for position, call in enumerate(calls):
        result = results.get(position) or unanswered(call).to_message()
        if result.tool_call_id != call.id:
            result = attrs.evolve(result, tool_call_id=call.id)
        answered.append(result)
    return answered


def _is_well_formed(call: ToolCall) -> bool:
    return type(call.arguments) is dict and wire_name(call.name) == call.name


def _masked_message(given: ChatMessage | Mapping[str, Any], mask: Mask) -> ChatMessage:
    message = given if isinstance(given, ChatMessage) else ChatMessage.from_dict(given)
    calls = [well_formed(call, None) for call in message.tool_calls]
    written = [message.content, message.extra, [[c.arguments, c.fault, c.extra] for c in calls]]
    masked = _masked(written, mask)
    if masked == written:
        return attrs.evolve(message, tool_calls=calls) if calls else message
    # What a vendor has signed cannot be edited, so `extra` is dropped.
    calls = [
        ToolCall(call.id, call.name, arguments, fault=fault)
        for call, (arguments, fault, _) in zip(calls, masked[2], strict=True)
    ]
    extra = {FROM_CIEL: True} if FROM_CIEL in message.extra else {}
    return attrs.evolve(message, content=masked[0], tool_calls=calls, extra=extra)


def _masked(value: Any, mask: Mask) -> Any:
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, Mapping):
        return {_masked(key, mask): _masked(item, mask) for key, item in value.items()}
    return [_masked(item, mask) for item in value] if isinstance(value, list) else value


def _user_message(prompt: Prompt, mask: Mask) -> ChatMessage:
    if isinstance(prompt, str):
        return ChatMessage("user", mask(prompt))
    if not isinstance(prompt, Sequence) or not all(isinstance(p, str | Media) for p in prompt):
        raise TypeError(
            "A prompt is text, or a list of text and ciel.Media. Messages go in history=."
        )
    text = "\n\n".join(part for part in prompt if isinstance(part, str))
    media = tuple(part for part in prompt if isinstance(part, Media))
    return ChatMessage("user", mask(text), media=media)
