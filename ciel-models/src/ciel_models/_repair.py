"""The one step that makes a request valid for its server, before any provider encodes it.

What becomes of a message depends only on it and on the messages before it. So each request of a
conversation starts with the one before, which prompt caches and bound thinking depend on.
The one exception is a conversation that outgrows the server's room for media.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator

import attrs

from ciel import Media
from ciel.providers import BadRequestError
from ciel.runtime import ChatMessage, ChatRequest, repair_messages
from ciel_models import _deferral
from ciel_models._adjustments import NONE, Adjustments
from ciel_models._layout import has_parts, without_thinking
from ciel_models._media import MediaLimits, with_media_fitted
from ciel_models._messages import EMPTY, PAUSED, count, instructions
from ciel_models._output import with_output_as_tool, with_output_described

_START = ChatMessage("user", "(The conversation starts here.)")
_ATTACHED = "(The result is attached.)"
_CONTINUE = ChatMessage("user", "Continue.")


@attrs.frozen(kw_only=True)
class Rules:
    """What a server demands of a conversation.

    Attributes:
        api: The key of `extra` under which its own parts of a reply are kept.
        media: Its limits on media.
        takes_prefill: A request may end with an assistant's message, for the model to continue.
        takes_own_media: An assistant's message may hold media.
        defers_tools: Whether tools are deferred by default, or None if the API cannot defer them.
        hides_output: The server may hold the model to an answer's schema without showing it.
    """

    api: str
    media: MediaLimits
    takes_prefill: bool = True
    takes_own_media: bool = False
    defers_tools: bool | None = None
    hides_output: bool = False


@attrs.frozen
class Repaired:
    """A request that is ready to encode. With a `deferral`, its tools are the loaded ones."""

    request: ChatRequest
    adjustments: Adjustments
    deferral: _deferral.Deferral | None


def repair(request: ChatRequest, rules: Rules, adjustments: Adjustments = NONE) -> Repaired:
    """Return the request as the server accepts it, with the adjustments that it took."""
    if adjustments.without & {"output", "output_schema"}:
        request = with_output_as_tool(request)
    if adjustments.max_tokens and count(request.options, "max_tokens") > adjustments.max_tokens:
        request = request.replace(options={**request.options, "max_tokens": adjustments.max_tokens})
    tools, deferral = request.tools, None
    if _defers(request, rules, adjustments) and request.search:
        loaded = adjustments.loaded
        if loaded is None:
            loaded = _deferral.first_loaded(request, request.search)
            adjustments = attrs.evolve(adjustments, loaded=loaded)
        deferral = _deferral.deferral(request, request.search, loaded)
        tools = deferral.loaded
    request = attrs.evolve(request, tools=tools)
    if adjustments.prefix is not None and adjustments.prefix != (prefix := _prefix(request)):
        # This server is known to refuse thinking from before such a change.
        before = len(request.messages)
        adjustments = attrs.evolve(adjustments, prefix=prefix, thinking_before=before)

    if rules.hides_output:
        request = with_output_described(request)
    messages: Iterable[ChatMessage] = _without_refused_parts(request, rules.api, adjustments)
    messages = with_media_fitted(repair_messages(messages), rules.media, adjustments.media)
    if "system" in adjustments.without:
        messages = [attrs.evolve(m, role="user") if m.role == "system" else m for m in messages]
    if not rules.takes_own_media:
        messages = _with_own_media_moved(messages)
    messages = _without_empty_messages(messages, rules.api)
    takes_prefill = rules.takes_prefill and "prefill" not in adjustments.without
    messages = _in_turns(messages, rules.api, takes_prefill)
    if adjustments.without & {"system", "repeated_roles"}:
        messages = with_user_messages_joined(messages)
    return Repaired(attrs.evolve(request, messages=tuple(messages)), adjustments, deferral)


def _defers(request: ChatRequest, rules: Rules, adjustments: Adjustments) -> bool:
    asked = request.options.get("defer_tools")
    if not isinstance(asked, bool | None):
        raise BadRequestError(f"The option defer_tools is true or false, not {asked!r:.50}.")
    if not request.search or rules.defers_tools is None or "deferral" in adjustments.without:
        return False
    if asked is None:
        return rules.defers_tools and _deferral.fits(request.search)
    return asked


def _prefix(request: ChatRequest) -> str:
    text = repr((instructions(request.messages), request.tools))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _without_refused_parts(
    request: ChatRequest, api: str, adjustments: Adjustments
) -> Iterator[ChatMessage]:
    drops_all = "reasoning" in adjustments.without
    for position, message in enumerate(request.messages):
        if message.role == "assistant" and (drops_all or position < adjustments.parts_before):
            calls = [attrs.evolve(call, extra={}) for call in message.tool_calls]
            message = attrs.evolve(message, tool_calls=calls, extra={})
        elif position < adjustments.thinking_before:
            message = without_thinking(message, api)
        yield message


def _with_own_media_moved(messages: Iterable[ChatMessage]) -> Iterator[ChatMessage]:
    """Show what a model has generated with the user's next message, where every vendor takes it."""
    generated: list[Media] = []
    for message in messages:
        if message.role == "assistant" and message.media:
            generated += message.media
            text = message.content.strip() and message.content
            message = attrs.evolve(message, content=text or "(I generated a file.)", media=())
        elif message.role == "user" and generated:
            note = f"(You generated the first {len(generated)} of the attached files.)"
            media, generated = (*generated, *message.media), []
            message = attrs.evolve(message, content=f"{note}\n\n{message.content}", media=media)
        yield message


def _without_empty_messages(messages: Iterable[ChatMessage], api: str) -> Iterator[ChatMessage]:
    for message in messages:
        if message.content.strip() or message.tool_calls:
            yield message
        elif message.media:
            yield attrs.evolve(message, content=_ATTACHED if message.role == "tool" else "")
        elif message.role != "assistant":
            yield attrs.evolve(message, content=EMPTY)
        elif _is_paused(message, api) or has_parts(message, api, "compaction"):
            yield message


def _in_turns(
    messages: Iterable[ChatMessage], api: str, takes_prefill: bool
) -> Iterator[ChatMessage]:
    """Add a user message at the start, and after a reply that the model cannot continue."""
    last: ChatMessage | None = None

    def is_users_turn() -> bool:
        if last is None or last.role == "system":
            return True
        return last.role == "assistant" and not (takes_prefill or _is_paused(last, api))

    for message in messages:
        if message.role == "assistant" and is_users_turn():
            yield _CONTINUE if last and last.role == "assistant" else _START
        yield (last := message)
    if is_users_turn():
        yield _CONTINUE if last and last.role == "assistant" else _START


def _is_paused(message: ChatMessage, api: str) -> bool:
    return bool(message.extra.get(PAUSED)) and api in message.extra


def with_user_messages_joined(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """For chat templates that demand alternating roles."""
    joined: list[ChatMessage] = []
    for message in messages:
        if joined and joined[-1].role == message.role == "user":
            earlier = joined.pop()
            text = f"{earlier.content}\n\n{message.content}"
            extra = message.extra if earlier.extra.get("from_ciel") else earlier.extra
            message = ChatMessage("user", text, media=(*earlier.media, *message.media), extra=extra)
        joined.append(message)
    return joined
