"""Chat Completions, as OpenAI defined it and as a hundred other servers bend it."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Iterable, Iterator
from typing import Any, TypeVar

import attrs

from ciel import Media
from ciel.runtime import ChatMessage, ChatRequest, ChatResponse, ToolCall, ToolSpec, Usage
from ciel_models import _citations, _dialects
from ciel_models._base import WholeReply
from ciel_models._compatible_calls import CALL_FIELDS
from ciel_models._compatible_stream import (
    MESSAGE_FIELDS,
    ChunkAccumulator,
    parts_of,
    text_of,
)
from ciel_models._failures import ReplyError, error_body
from ciel_models._layout import Layout
from ciel_models._media import PDF
from ciel_models._messages import (
    UNSIGNED,
    Json,
    arguments_text,
    count,
    data_url,
    from_base64,
    in_base64,
    response,
    with_legal_ids,
)
from ciel_models._options import option, vendor_options
from ciel_models._repair import Repaired, Rules
from ciel_models._repeats import joined_arguments
from ciel_models._rest import OPENAI_MEDIA, OpenAISdkProvider, output_format

T = TypeVar("T")

_MAX_ID_LENGTH = 40
_GOOGLE, _MISTRAL = ".googleapis.com", ".mistral.ai"
_ENDINGS = {
    "length": "length",
    "model_length": "length",
    "content_filter": "refusal",
    "malformed_call": "malformed_call",
}
_AUDIO_FORMATS = {"audio/wav": "wav", "audio/mpeg": "mp3"}
_MEDIA = attrs.evolve(OPENAI_MEDIA, types=OPENAI_MEDIA.types.union(_AUDIO_FORMATS))
_THINKING_PARTS = "thinking_parts"
_DATA_URL = re.compile(r"data:([^;,]*);base64,(.*)", re.DOTALL)
# Mistral's rules for a history are in its tokenizer, so they hold wherever its models are served.
_is_mistral_model = re.compile(r"(?i)(mi[sx]|pix|vox|(code|dev|magi|mini)s)tral").search


class OpenAICompatibleProvider(OpenAISdkProvider):
    """Any server that speaks Chat Completions: Ollama, vLLM, llama.cpp, Groq, OpenRouter…

    On vLLM and Ollama, a grammar for a typed answer silently rules out tool calls. So a server
    other than OpenAI's or Azure's gets the answer's schema only in a request without tools, even if
    it is a gateway to an OpenAI model. Otherwise the model answers through the tool `final_answer`.
    """

    _path = "/chat/completions"
    _accumulator = ChunkAccumulator

    def _needs_key(self) -> bool:
        return self._base_url is None

    def _advice(self, status: int | None) -> str:
        if status == 404 and self._base_url and "/v1" not in self._base_url:
            return "On most servers, base_url ends in /v1."
        return super()._advice(status)

    def _takes_output(self, request: ChatRequest, schema: Json) -> bool:
        # DeepSeek refuses a schema, and Anthropic's Chat Completions ignore it.
        if self.vendor in ("deepseek", "anthropic") or option(request, "response_format"):
            return False
        return super()._takes_output(request, schema)

    def _rules(self, request: ChatRequest, client: Any) -> Rules:
        host = client.base_url.host
        refuses_prefill = _is_mistral(request, host) or host.endswith(_GOOGLE)
        return Rules(
            api=_extra_key(host),
            media=_MEDIA,
            takes_prefill=not refuses_prefill,
            hides_output=not self._is_openai,
        )

    def _encode(self, sent: Repaired, *, client: Any, streamed: bool) -> Json:
        request, refused, host = sent.request, sent.adjustments.without, client.base_url.host
        # OpenAI's reasoning models refuse the old name, and many other servers ignore the new.
        is_openai = self._is_openai or "max_tokens" in refused
        limit = "max_completion_tokens" if is_openai else "max_tokens"
        seed = "random_seed" if host.endswith(_MISTRAL) else "seed"
        body = vendor_options(request, choice=_tool_choice, max_tokens=limit, seed=seed)
        body |= {"model": request.model, "messages": _messages(request, host), "stream": streamed}
        # Mistral reports usage unasked.
        if streamed and not host.endswith(_MISTRAL) and "stream_options" not in refused:
            body.setdefault("stream_options", {"include_usage": True})
        if request.output:
            schema = output_format(request.output)
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        if request.tools:
            tools = [_tool(spec, host, self._strict) for spec in request.tools]
            body["tools"] = [*tools, *body.get("tools", ())]
        return body

    async def _send(self, client: Any, body: Json) -> Json:
        try:
            return await super()._send(client, body)
        except self._sdk.APIError as error:
            return {"choices": [_rejected_call(error, "message")]}

    async def _send_streamed(self, client: Any, body: Json) -> AsyncGenerator[Json | WholeReply]:
        try:
            async with contextlib.aclosing(super()._send_streamed(client, body)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except self._sdk.APIError as error:
            yield {"choices": [_rejected_call(error, "delta")]}

    def _stream_class(self) -> Any:
        return _stream_that_notes_its_end()

    def _decode(self, reply: Json, sent: Repaired, client: Any) -> ChatResponse:
        choice = reply["choices"][0]
        reason = choice.get("finish_reason")
        if choice.get("error") or reason in ("error", "abort", "insufficient_system_resource"):
            raise ReplyError(choice.get("error") or f"The server gave the reply up ({reason}).")
        message, key = choice["message"], _extra_key(client.base_url.host)
        layout = Layout()
        for call in message.get("tool_calls") or ():
            layout.add_call(_read_call(call, key), {})
        calls, kept = layout.calls, _fields(message, MESSAGE_FIELDS)
        if thinking := parts_of(message.get("content"), "thinking"):
            kept[_THINKING_PARTS] = thinking
        has_long_id = any(len(call.id) > _MAX_ID_LENGTH for call in calls)
        return response(
            text_of(message.get("content")) or message.get("refusal") or "",
            calls,
            ending="refusal" if message.get("refusal") else _ENDINGS.get(reason),
            extra={key: kept} if kept or has_long_id else {},
            usage=_usage(reply.get("usage")),
            model=reply.get("model"),
            media=_generated_images(message),
            citations=list(_citations.from_annotations(message, 0))
            or list(_citations.from_sources(reply)),
        )


@functools.cache
def _stream_that_notes_its_end() -> Any:
    """The SDK's stream ends alike at `[DONE]` and where the connection closes."""
    import openai

    class Stream(openai.AsyncStream[T]):
        is_done = False

        async def _iter_events(self) -> AsyncIterator[Any]:
            events: Any = super()._iter_events()
            async with contextlib.aclosing(events):
                async for event in events:
                    self.is_done = event.data.startswith("[DONE]")
                    yield event

    return Stream[object]


def _is_mistral(request: ChatRequest, host: str) -> bool:
    return host.endswith(_MISTRAL) or bool(_is_mistral_model(request.model or ""))


def _extra_key(host: str) -> str:
    # One server refuses the fields that another demands, so each gets back only its own.
    return f"chat@{host}"


def _tool_choice(mode: str, tool: str | None) -> Json:
    return {"tool_choice": {"type": "function", "function": {"name": tool}} if tool else mode}


def _tool(spec: ToolSpec, host: str, strict: bool) -> Json:
    dialect = _dialects.gemini if host.endswith(_GOOGLE) else _dialects.general
    exact = _dialects.openai_strict(spec.parameters) if strict else None
    schema = (
        {"parameters": exact, "strict": True} if exact else {"parameters": dialect(spec.parameters)}
    )
    function = {"name": spec.name, "description": spec.description, **schema}
    return {"type": "function", "function": function}


def _messages(request: ChatRequest, host: str) -> list[Json]:
    key = _extra_key(host)
    is_mistral = _is_mistral(request, host)
    # Routers, which put the maker before a model's name, translate OpenAI's form of a file.
    wants_document_url = is_mistral and "/" not in (request.model or "")
    own_ids = {call.id for m in request.messages if key in m.extra for call in m.tool_calls}
    form = r"[A-Za-z0-9]{9}" if is_mistral else rf".{{1,{_MAX_ID_LENGTH}}}"
    history = with_legal_ids(request.messages, lambda id: id in own_ids or re.fullmatch(form, id))
    messages: list[Json] = []
    for message in _each_message(history, key):
        if is_mistral and message["role"] == "user" and messages and messages[-1]["role"] == "tool":
            messages.append({"role": "assistant", "content": "OK."})  # only it may follow a result
        if wants_document_url and isinstance(message["content"], list):
            message["content"] = list(map(_with_document_url, message["content"]))
        messages.append(message)

    # Two vendors refuse a call that comes without the reasoning that their own would have.
    wants_reasoning = host.endswith(".deepseek.com") or any(
        "reasoning_content" in message for message in messages
    )
    for message in messages:
        if "tool_calls" in message and wants_reasoning:
            message.setdefault("reasoning_content", "")
        if "tool_calls" in message and host.endswith(_GOOGLE):
            signature = {"google": {"thought_signature": UNSIGNED}}
            message["tool_calls"][0].setdefault("extra_content", signature)
    return messages


def _with_document_url(part: Json) -> Json:
    if part["type"] != "file":
        return part
    return {"type": "document_url", "document_url": part["file"]["file_data"]}


def _each_message(history: list[ChatMessage], key: str) -> Iterator[Json]:
    # A tool message holds only text, so its media follow the last result, in a user message.
    shown: list[Json] = []
    for message, following in zip(history, [*history[1:], None], strict=False):
        if message.role == "tool":
            yield {"role": "tool", "tool_call_id": message.tool_call_id, "content": message.content}
            if message.media:
                shown += _parts(f"From the result of call {message.tool_call_id}:", message.media)
            if shown and (following is None or following.role != "tool"):
                yield {"role": "user", "content": shown}
                shown = []
        elif message.role != "assistant":
            content = _parts(message.content, message.media) if message.media else message.content
            yield {"role": message.role, "content": content}
        else:
            yield _assistant(message, key)


def _assistant(message: ChatMessage, key: str) -> Json:
    sent = {"role": "assistant", "content": message.content or None, **message.extra.get(key, {})}
    if thinking := sent.pop(_THINKING_PARTS, None):
        sent["content"] = [*thinking, *_parts(message.content, ())]
    if message.tool_calls:
        sent["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": arguments_text(call)},
                **call.extra.get(key, {}),
            }
            for call in message.tool_calls
        ]
    return sent


def _parts(text: str, media: Iterable[Media]) -> list[Json]:
    return [*([{"type": "text", "text": text}] if text else []), *map(_media_part, media)]


def _media_part(media: Media) -> Json:
    if media.mime_type in _AUDIO_FORMATS:
        audio = {"data": in_base64(media), "format": _AUDIO_FORMATS[media.mime_type]}
        return {"type": "input_audio", "input_audio": audio}
    if media.mime_type == PDF:
        return {"type": "file", "file": {"filename": "file.pdf", "file_data": data_url(media)}}
    return {"type": "image_url", "image_url": {"url": data_url(media)}}


def _generated_images(message: Json) -> list[Media]:
    images = []
    for part in [*(message.get("images") or ()), *parts_of(message.get("content"), "image_url")]:
        url = part.get("image_url") or ""
        if inline := _DATA_URL.fullmatch(url if isinstance(url, str) else url["url"]):
            images.append(from_base64(inline[2], inline[1]))
    return images


def _fields(source: Json, names: Iterable[str]) -> Json:
    return {name: source[name] for name in names if source.get(name) is not None}


def _read_call(call: Json, key: str) -> ToolCall:
    function, kept = call.get("function") or {}, _fields(call, CALL_FIELDS)
    arguments = function.get("arguments")
    return ToolCall(
        str(call.get("id") or ""),
        str(function.get("name") or ""),
        joined_arguments([arguments]) if isinstance(arguments, str) else arguments,
        extra={key: kept} if kept else {},
    )


def _rejected_call(error: Exception, field: str) -> Json:
    """Groq answers a call that misfits its schema with a 400. The model should hear of it."""
    body = error_body(error)
    if not isinstance(body, dict) or body.get("code") != "tool_use_failed":
        raise error
    try:
        call = json.loads(body["failed_generation"])
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    except (LookupError, TypeError, ValueError):
        return {field: {}, "finish_reason": "malformed_call"}
    return {field: {"tool_calls": [{"function": function}]}, "finish_reason": "tool_calls"}


def _usage(usage: Json | None) -> Usage:
    sent = count(usage, "prompt_tokens")
    written = count(usage, "completion_tokens")
    # Some servers count reasoning in the total alone.
    unlisted = max(count(usage, "total_tokens") - sent - written, 0)
    return Usage(
        input_tokens=sent,
        output_tokens=written + unlisted,
        reasoning_tokens=count(usage, "completion_tokens_details", "reasoning_tokens")
        or count(usage, "reasoning_tokens")
        or unlisted,
        cache_write_tokens=count(usage, "prompt_tokens_details", "cache_write_tokens")
        or count(usage, "cache_creation_input_tokens"),
        cached_tokens=count(usage, "prompt_tokens_details", "cached_tokens")
        or count(usage, "prompt_cache_hit_tokens")
        or count(usage, "num_cached_tokens")
        or count(usage, "cached_tokens"),
    )
