"""Fitting a conversation into a model's context. Only the request changes, never the transcript.

The steps are taken in this order, and only as far as they are needed:

1. The tool results that the model has already read are cut.
2. The older messages give way to a summary. A call and its result stay on the same side.
3. The newest results are cut.

Each step makes far more room than is needed, so that many later requests start alike and a
vendor's prompt cache stays useful. For the same reason, a reply records in its `extra` what was
done to its request, and the next request repeats that:

- `shortened` maps a call's id to a number of characters, for its result and all before it.
- `summary` has the summary's `messages`, and how many messages before the reply were `kept`. In
  later replies it is only True. A remembered conversation keeps its summary in its store instead.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import attrs

from ciel._agent import tokens
from ciel._agent.summaries import Summarizer, is_from_user
from ciel._values.chat import ChatMessage
from ciel._values.errors import ContextTooLongError
from ciel._values.provider import ChatResponse, ToolSearch

Messages = tuple[ChatMessage, ...]

_CUTS, _SUMMARY = "shortened", "summary"
_OLDER_CHARS = (1000, 200)
_NEWEST_CHARS = (8000, 1000, 200)
_NOTE = "[The rest of this result is left out, because the conversation is too long for the model.]"


def was_compacted(messages: Messages) -> bool:
    """Tell whether the last request was compacted, which the next one must then repeat."""
    notes = _notes_in(messages)
    return _CUTS in notes or _SUMMARY in notes


class Compaction:
    """The messages of one request, apart from the system message.

    Args:
        summary: The messages of a stored summary, which come before `messages`.
        store: Keeps a new summary, and is told how many more of `messages` it stands for.
    """

    def __init__(
        self,
        summary: Messages,
        messages: Messages,
        search: ToolSearch | None,
        summarizer: Summarizer,
        store: Callable[[Messages, int], Awaitable[None]] | None,
    ) -> None:
        self._summary, self._messages = summary, messages
        self._search = search
        self._summarizer = summarizer
        self._store = store
        self._dropped = 0
        self._can_summarize = True
        notes = _notes_in(messages)
        self._cuts = _read_cuts(notes.get(_CUTS))
        if store is None and _SUMMARY in notes:
            self._summary, self._messages = _recorded_summary(messages)

    async def fit(self, room: int) -> None:
        """Bring the messages under an estimated number of tokens, or raise."""
        if self._size() <= room:
            return
        for chars in _OLDER_CHARS:
            self._cut(chars, newest=False)
            if self._size() <= room * 3 // 4:
                return
        await self._summarize(room, least=room // 4)
        chars = int(room * tokens.CHARS_PER_TOKEN)
        while self._size() > room and chars > _NEWEST_CHARS[-1]:
            self._cut(chars := max(chars * 2 // 3, _NEWEST_CHARS[-1]), newest=True)
        if self._size() > room:
            await self._summarize(room, least=1)
        if self._size() > room:
            raise ContextTooLongError(
                f"The newest message does not fit: with what must stay beside it, it takes about "
                f"{self._size():,} tokens, and context_tokens leaves {room:,} after the "
                "instructions and tools. Shorten it, or raise context_tokens."
            )

    async def ask(
        self,
        ask: Callable[[Messages], Awaitable[ChatResponse]],
        refusal: ContextTooLongError | None,
    ) -> ChatResponse:
        """Ask the model, with less after each refusal. The reply's usage includes the summaries."""
        while refusal is None or await self._shrink():
            try:
                reply = await ask(self._shown())
            except ContextTooLongError as error:
                refusal = error
            else:
                return attrs.evolve(reply, usage=reply.usage + self._summarizer.usage)
        refusal.args = (
            f"{refusal} The newest message is too long for the model, even without the earlier "
            "ones. Shorten it, or use fewer tools or a larger model.",
        )
        raise refusal

    async def _shrink(self) -> bool:
        """Take the next step that leaves less to send. Return False if there is none."""
        size = self._size()
        if self._cut(_OLDER_CHARS[0], newest=False):
            return True
        try:
            if self._can_summarize and await self._summarize(size * 3 // 4, least=size // 3):
                return True
        except ContextTooLongError:
            self._can_summarize = False
        return any(self._cut(chars, newest=True) for chars in _NEWEST_CHARS)

    def recorded_in(self, reply: ChatResponse) -> ChatResponse:
        """Return the reply with what the next request needs in order to start like this one."""
        notes: dict[str, Any] = {}
        if cuts := _cuts_in_effect(self._messages, self._cuts):
            notes[_CUTS] = cuts
        if self._summary and self._store is None:
            whole = {"messages": [m.to_dict() for m in self._summary], "kept": len(self._messages)}
            notes[_SUMMARY] = whole if self._dropped else True
        if not notes:
            return reply
        said = attrs.evolve(reply.choice.message, extra={**reply.choice.message.extra, **notes})
        return attrs.evolve(reply, choice=attrs.evolve(reply.choice, message=said))

    def _shown(self) -> Messages:
        return self._summary + _shortened(self._messages, self._cuts, self._search)

    def _size(self) -> int:
        return tokens.estimate(self._shown())

    def _cut(self, chars: int, *, newest: bool) -> bool:
        """Cut all results, or those that the model has read. Return whether any got shorter."""
        read = latest = None
        for message in self._messages:
            if message.role == "assistant":
                read = latest
            elif message.role == "tool":
                latest = message.tool_call_id
        if not (id := latest if newest else read):
            return False
        before = self._shown()
        self._cuts = {**self._cuts, id: min(chars, self._cuts.get(id, chars))}
        return self._shown() != before

    async def _summarize(self, room: int, *, least: int) -> bool:
        """Keep a third of the room as it is, unless that would summarize under `least` tokens."""
        shown = _shortened(self._messages, self._cuts, self._search)
        start = _start_of_newest(shown, room // 3)
        older = self._messages[:start]
        if not older or tokens.estimate(shown[:start]) < least:
            return False
        prompt = None
        if not any(map(is_from_user, self._messages[start:])):  # The task must stay as it was put.
            prompt = next(filter(is_from_user, reversed(self._summary + older)), None)
            if older == (prompt,):
                return False
        before = self._size()
        summary = await self._summarizer.summarize(self._summary + older, prompt, room)
        self._summary, self._messages = summary, self._messages[start:]
        self._dropped += start
        if self._store:
            await self._store(summary, self._dropped)
        return self._size() < before


def _notes_in(messages: Messages) -> Mapping[str, Any]:
    for message in reversed(messages):
        if message.role == "assistant":
            return message.extra
    return {}


def _read_cuts(cuts: object) -> dict[str, int]:
    if not isinstance(cuts, Mapping):  # It may come from a host's `history`.
        return {}
    return {id: chars for id, chars in cuts.items() if type(chars) is int}


def _recorded_summary(messages: Messages) -> tuple[Messages, Messages]:
    """Return the latest summary and the messages after it. A host may have edited its history."""
    for place in reversed(range(len(messages))):
        if isinstance(record := messages[place].extra.get(_SUMMARY), Mapping):
            with contextlib.suppress(LookupError, TypeError, ValueError):
                start = place - record["kept"]
                if 0 < start <= place and messages[start].role != "tool":
                    return tuple(map(ChatMessage.from_dict, record["messages"])), messages[start:]
            break
    return (), messages


def _start_of_newest(messages: Messages, room: int) -> int:
    """Return where the newest messages that fit begin: at a prompt if possible, never at a result.

    The last message always stays, with its call if it is a result.
    """
    starts: list[int] = []
    for place in reversed(range(len(messages))):
        room -= tokens.estimate(messages[place : place + 1])
        if room < 0 and starts:
            break
        if messages[place].role != "tool":
            starts.append(place)
    prompts = [place for place in starts if is_from_user(messages[place])]
    return min(prompts or starts, default=0)


def _cuts_in_effect(messages: Messages, cuts: dict[str, int]) -> dict[str, int]:
    """Leave out the cuts that a later one covers, so that the record does not grow."""
    kept: dict[str, int] = {}
    for message in reversed(messages if cuts else ()):
        chars = cuts.get(id := message.tool_call_id or "")
        if chars is not None and all(chars < later for later in kept.values()):
            kept[id] = chars
    return kept


def _shortened(messages: Messages, cuts: dict[str, int], search: ToolSearch | None) -> Messages:
    if not cuts:
        return messages
    result, most = [], None
    for message in reversed(messages):
        if message.role == "tool":
            if (chars := cuts.get(message.tool_call_id or "")) is not None:
                most = chars if most is None else min(most, chars)
            # A provider loads the tools that a search result names, so that stays whole.
            if most is not None and not (search and search.found_in(message)):
                message = _cut_result(message, most)
        result.append(message)
    return tuple(reversed(result))


def _cut_result(message: ChatMessage, chars: int) -> ChatMessage:
    if len(message.content) <= chars + len(_NOTE) and not message.media:
        return message
    text = f"{message.content[:chars]}\n{_NOTE}"
    return ChatMessage(
        "tool",
        text,
        tool_call_id=message.tool_call_id,
        name=message.name,
        is_error=message.is_error,
    )
