"""Anthropic's Messages API."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from ciel import Media
from ciel.runtime import ChatMessage, ChatRequest, ChatResponse, ToolCall, ToolSpec, Usage
from ciel_models import _citations, _dialects
from ciel_models._anthropic_stream import EventAccumulator
from ciel_models._base import SdkPackage
from ciel_models._deferral import Deferral
from ciel_models._failures import NO_KEY, ReplyError
from ciel_models._layout import THINKING, Layout, laid_out
from ciel_models._media import IMAGE_TYPES, MB, PDF, MediaLimits
from ciel_models._messages import (
    Json,
    arguments_object,
    count,
    in_base64,
    instructions,
    response,
    with_legal_ids,
)
from ciel_models._options import option, vendor_options
from ciel_models._repair import Repaired, Rules
from ciel_models._rest import RestProvider

LEAST_THINKING_TOKENS = 1_024
DEFAULT_MAX_TOKENS = 32_000  # The API has no default of its own.
MOST_UNSTREAMED_TOKENS = 21_333  # The SDK expects more to take over 10 minutes.

_MEDIA = MediaLimits(
    types=IMAGE_TYPES | {PDF},
    image_bytes=10 * 2**20,
    image_side=8_000,
    images=100,
    many_images=20,
    many_images_side=2_000,
    total_bytes=30 * MB,  # A request may have 32 MB, with its text.
)
_CLOUD_MEDIA = attrs.evolve(_MEDIA, image_bytes=5 * 2**20, total_bytes=18 * MB)
_EXTRA_KEY = "anthropic"
_ENDINGS = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "server_timeout": "length",
    "pause_turn": "pause",
    "compaction": "pause",
    "refusal": "refusal",
}
_is_legal_id = re.compile(r"[A-Za-z0-9_-]+").fullmatch
_is_legal_key = re.compile(r"[A-Za-z0-9_.-]{1,64}").fullmatch
_is_before_claude_4_5 = re.compile(r"claude-(3|(opus|sonnet)-4(-[01])?(?!-\d\b))").search
_is_claude_4_5 = re.compile(r"claude-\w+-4-5\b").search
# Servers of other models may ignore deferral without a word.
_is_other_family = re.compile(
    r"(?i)deepseek|glm|kimi|qwen|minimax|llama|gemma|gemini|gpt|grok|granite|stral|nemotron|gguf"
).search


class AnthropicProvider(RestProvider):
    """Claude, and other servers of the Messages API.

    The key is read from `ANTHROPIC_API_KEY` or `ANTHROPIC_AUTH_TOKEN`. `max_tokens` is 32,000 plus
    the thinking budget by default. If it is over 21,333, the reply is streamed internally, since a
    long silent connection may be dropped. On Bedrock, that needs `botocore`. `seed` is left out.

    The prompt cache is on unless the option `cache_control` is false. From Claude 4.5 on, typed
    answers use the API's own format if it can describe the type, and tools are deferred by default.
    Every deferred tool is sent with each request, so that default ends at 2,000 tools or 2,000,000
    characters.
    """

    vendor = "anthropic"
    _package = SdkPackage(
        module="anthropic",
        extra="anthropic",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        url_variable="ANTHROPIC_BASE_URL",
    )
    _path = "/v1/messages"
    _accumulator = EventAccumulator

    def _new_client(self, key: str) -> Any:
        from ciel_models._connections import http_client

        return self._sdk.AsyncAnthropic(
            http_client=http_client(self._sdk.DefaultAsyncHttpxClient),
            # The SDK adds /v1 itself, where OpenAI's expects it in the URL.
            base_url=self._base_url and self._base_url.rstrip("/").removesuffix("/v1"),
            api_key=key or NO_KEY,
            max_retries=0,
            default_headers=self._withheld_headers("ANTHROPIC_CUSTOM_HEADERS"),
        )

    def _takes_output(self, request: ChatRequest, schema: Json) -> bool:
        model = request.model or ""
        if "claude" not in model or _is_before_claude_4_5(model):
            return False
        has_own_format = option(request, "output_config", "format")
        return not has_own_format and _dialects.anthropic_output(schema) is not None

    def _rules(self, request: ChatRequest, client: Any) -> Rules:
        model = request.model or ""
        is_older = bool(_is_before_claude_4_5(model) or _is_other_family(model))
        return Rules(
            api=_EXTRA_KEY,
            media=_CLOUD_MEDIA if self.vendor in ("aws.bedrock", "gcp.vertex_ai") else _MEDIA,
            takes_prefill=is_older or bool(_is_claude_4_5(model) and not request.output),
            defers_tools=not is_older,
        )

    def _encode(self, sent: Repaired, *, client: Any, streamed: bool) -> Json:
        request, adjustments = sent.request, sent.adjustments
        body = vendor_options(request, choice=_tool_choice, stop="stop_sequences", seed=None)
        default = DEFAULT_MAX_TOKENS + count(body, "thinking", "budget_tokens")
        body.setdefault("max_tokens", min(default, adjustments.max_tokens or default))
        if "thinking_budget" in adjustments.without:
            _fit_thinking(body)
        is_thinking = option(request, "thinking", "type") in ("enabled", "adaptive")
        wants_summary = request.stream_reasoning and "summary" not in adjustments.without
        if wants_summary and is_thinking and "thinking" in body:
            body["thinking"] = {"display": "summarized", **body["thinking"]}
        if request.output:
            schema = _dialects.anthropic_output(request.output.parameters)
            form = {"type": "json_schema", "schema": schema}
            body["output_config"] = {**body.get("output_config", {}), "format": form}
        is_long = count(body, "max_tokens") > MOST_UNSTREAMED_TOKENS
        can_stream = "stream" not in adjustments.without and self._can_stream(client)
        body["stream"] = streamed or (is_long and can_stream)
        cache = request.options.get("cache_control", "cache_control" not in adjustments.without)
        if body.setdefault("cache_control", cache) is True:
            body["cache_control"] = {"type": "ephemeral"}
        elif not body["cache_control"]:
            del body["cache_control"]
        if body.pop("parallel_tool_calls", True) is False:
            choice = body.get("tool_choice", {"type": "auto"})
            if choice["type"] != "none":
                body["tool_choice"] = {**choice, "disable_parallel_tool_use": True}
        if system := instructions(request.messages):
            body["system"] = system
        called = dict.fromkeys(call.name for m in request.messages for call in m.tool_calls)
        if request.tools:
            tools = [_tool(spec, self._strict) for spec in request.tools]
            for spec in sent.deferral.deferred.values() if sent.deferral else ():
                tools.append({**_tool(spec, self._strict), "defer_loading": True})
            body["tools"] = [*tools, *body.get("tools", ())]
        elif called and "tools" not in body:
            # A history with calls may be refused unless some tools are declared.
            body["tools"] = [_tool(ToolSpec(name), strict=False) for name in called]
            body["tool_choice"] = {"type": "none"}
        messages = _messages(with_legal_ids(request.messages, _is_legal_id), sent.deferral)
        if "thinking" in adjustments.without and _began_without_thinking(messages):
            body.pop("thinking", None)
        return {**body, "model": request.model, "messages": messages}

    def _can_stream(self, client: Any) -> bool:
        """Bedrock's streams have a format of their own, which the SDK reads with botocore."""
        is_bedrock = isinstance(client, self._sdk.AsyncAnthropicBedrock)
        return not is_bedrock or importlib.util.find_spec("botocore") is not None

    def _decode(self, reply: Json, sent: Repaired, client: Any) -> ChatResponse:
        reason = reply.get("stop_reason") or ""
        if reason == "schema_enforcement_failed":
            raise ReplyError("The model's reply did not fit a strict schema.")
        layout = Layout()
        tools = [*sent.request.tools, *(sent.deferral.deferred.values() if sent.deferral else ())]
        for block in reply["content"]:
            if block["type"] == "text":
                layout.citations += _citations.from_anthropic(block, len(layout.text))
                cited = [_sendable(citation) for citation in block.get("citations") or ()]
                layout.add_text(block["text"], {"citations": cited} if cited else {})
            elif block["type"] == "tool_use":
                layout.add_call(_read_call(block, tools), {})
            elif block["type"] != "thinking" or block.get("signature"):
                layout.add_opaque(block)
        return response(
            layout.text or (reply.get("stop_details") or {}).get("explanation") or "",
            layout.calls,
            ending=_ENDINGS.get(reason),
            extra=layout.extra(_EXTRA_KEY) or ({_EXTRA_KEY: []} if reason == "pause_turn" else {}),
            usage=_usage(reply.get("usage") or {}),
            model=reply.get("model"),
            citations=layout.citations,
        )


def _fit_thinking(body: Json) -> None:
    """Leave half of `max_tokens` for the answer, if the budget for thinking would take it all."""
    limit = count(body, "max_tokens")
    if count(body, "thinking", "budget_tokens") >= limit:
        thinking = body.pop("thinking", {})
        if limit // 2 >= LEAST_THINKING_TOKENS:
            body["thinking"] = {**thinking, "budget_tokens": limit // 2}


def _usage(usage: Json) -> Usage:
    cached = count(usage, "cache_read_input_tokens")
    written = count(usage, "cache_creation_input_tokens")
    own = Usage(
        input_tokens=count(usage, "input_tokens") + cached + written,
        output_tokens=count(usage, "output_tokens"),
        cached_tokens=cached,
        cache_write_tokens=written,
        reasoning_tokens=count(usage, "output_tokens_details", "thinking_tokens"),
    )
    # The figures at the top leave out what a compaction has cost.
    compactions = [step for step in usage.get("iterations") or () if step["type"] == "compaction"]
    return sum(map(_usage, compactions), own)


def _sendable(citation: Json) -> Json:
    """A reply's citation has a `file_id`, which a request's may not have."""
    return {name: value for name, value in citation.items() if name != "file_id"}


def _tool_choice(mode: str, tool: str | None) -> Json:
    kind = "any" if mode == "required" else mode
    return {"tool_choice": {"type": "tool", "name": tool} if tool else {"type": kind}}


def _legal_key(name: str) -> str:
    """The API refuses a parameter named `año` or `$filter`, so it travels under another name."""
    return name if _is_legal_key(name) else ToolSpec(f"{name}?").wire_name


def _tool(spec: ToolSpec, strict: bool) -> Json:
    exact = _dialects.anthropic_strict(spec.parameters) if strict else None
    schema = dict(exact or _dialects.general(spec.parameters))
    schema["properties"] = {_legal_key(name): inner for name, inner in schema["properties"].items()}
    if "required" in schema:
        schema["required"] = [_legal_key(name) for name in schema["required"]]
    tool = {"name": spec.name, "description": spec.description, "input_schema": schema}
    return {**tool, "strict": True} if exact else tool


def _read_call(block: Json, tools: Iterable[ToolSpec]) -> ToolCall:
    arguments = block.get("input")
    spec = next((spec for spec in tools if spec.name == block["name"]), None)
    if spec and isinstance(arguments, dict):
        names = {_legal_key(n): n for n in _dialects.general(spec.parameters)["properties"]}
        arguments = {names.get(key, key): value for key, value in arguments.items()}
    return ToolCall(block.get("id") or "", block["name"], arguments)


def _messages(history: Iterable[ChatMessage], deferral: Deferral | None) -> list[Json]:
    """Turns that alternate: all the results of one reply stand in one user message."""
    turns: list[Json] = []
    for message in history:
        role = "assistant" if message.role == "assistant" else "user"
        if message.role == "user" and turns and turns[-1]["role"] == "assistant":
            _drop_unanswered_server_calls(turns)
        blocks = _blocks(message, deferral)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _drop_unanswered_server_calls(turns: list[Json]) -> None:
    """A paused turn that was never continued ends in a call which the server has not run."""
    blocks = turns[-1]["content"]
    answered = {block.get("tool_use_id") for block in blocks}
    blocks[:] = [
        block
        for block in blocks
        if block["type"] not in ("server_tool_use", "mcp_tool_use") or block["id"] in answered
    ]
    if all(block["type"] in THINKING for block in blocks):
        turns.pop()


def _began_without_thinking(turns: Sequence[Json]) -> bool:
    """Tell whether the model is amid calls that it began without thinking, or another model did."""
    first = None
    for turn in turns:
        if turn["role"] == "assistant":
            first = first or turn["content"][0]
        elif turn["content"][0]["type"] != "tool_result":
            first = None
    return first is not None and first["type"] not in THINKING


def _blocks(message: ChatMessage, deferral: Deferral | None) -> list[Json]:
    if message.role == "system":
        return []
    if message.role == "assistant":
        return laid_out(message, _EXTRA_KEY, text_part=_text_block, call_part=_call_block)
    blocks = [*filter(None, [_text_block(message.content, {})]), *map(_media_block, message.media)]
    if message.role == "user":
        return blocks
    content = blocks if message.media else message.content
    if deferral and (found := deferral.found_in(message)):
        # The API refuses a result that has text beside its references.
        content = [{"type": "tool_reference", "tool_name": name} for name in found]
    result = {"tool_use_id": message.tool_call_id, "content": content}
    # The API refuses an error that holds anything but text. The text itself says that it is one.
    return [{"type": "tool_result", **result, "is_error": message.is_error and not message.media}]


def _text_block(text: str, fields: Json) -> Json | None:
    return {"type": "text", "text": text, **fields} if text.strip() else None


def _call_block(call: ToolCall, _: Json) -> Json:
    arguments = {_legal_key(name): value for name, value in arguments_object(call).items()}
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _media_block(media: Media) -> Json:
    source = {"type": "base64", "media_type": media.mime_type, "data": in_base64(media)}
    return {"type": "document" if media.mime_type == PDF else "image", "source": source}
