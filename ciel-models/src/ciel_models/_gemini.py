"""Google's Gemini API, in the field names of its SDK."""

from __future__ import annotations

import contextlib
import re
from collections.abc import AsyncGenerator, Iterable
from typing import Any

import ciel
from ciel import Media
from ciel.providers import BadRequestError
from ciel.runtime import ChatMessage, ChatRequest, ChatResponse, ToolCall, ToolSpec, Usage
from ciel_models import _citations, _dialects
from ciel_models._base import SdkPackage, SdkProvider
from ciel_models._deadline import WHOLE_SECONDS
from ciel_models._failures import NO_KEY, ReplyError
from ciel_models._layout import Layout, laid_out, without
from ciel_models._media import MB, PDF, MediaLimits
from ciel_models._messages import (
    UNSIGNED,
    Json,
    arguments_object,
    count,
    from_base64,
    instructions,
    response,
)
from ciel_models._options import option, vendor_options
from ciel_models._repair import Repaired, Rules

# The SDK sends its timeout to Google as a deadline, and Google refuses a shorter one than this.
SHORTEST_DEADLINE_SECONDS = 10
_LONGEST_DEADLINE_SECONDS = 86_400

_ENDINGS = {
    "STOP": None,
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    "MALFORMED_FUNCTION_CALL": "malformed_call",
}
_is_refusal = re.compile(
    "SAFETY|RECITATION|LANGUAGE|BLOCKLIST|PROHIBITED|SPII|ESCALATION|PUP_|MODEL_ARMOR"
).search
_TYPES_IN_RESULTS = {"image/png", "image/jpeg", "image/webp", PDF}
_TYPES = {
    *(*_TYPES_IN_RESULTS, "image/heic", "image/heif"),
    *(f"audio/{kind}" for kind in ("wav", "mpeg", "aiff", "aac", "ogg", "flac", "m4a", "opus")),
    *(f"video/{kind}" for kind in ("mp4", "mpeg", "mpg", "mov", "avi", "x-flv", "wmv", "3gpp")),
    *("audio/webm", "video/webm"),
}
_MEDIA = MediaLimits(
    types=frozenset(_TYPES), images=3_000, pdf_bytes=50 * MB * 4 / 3, total_bytes=95 * MB
)
# Gemini 3 demands signatures on calls, and is the first to take media inside a result.
_is_before_gemini_3 = re.compile(r"gemini-[12]\b").search
_is_gemini_text = re.compile(r"gemini-(?!.*(image|tts|audio|live))").search
_thinks = re.compile(r"gemini-(2\.5|[3-9]|\w+(-lite)?-latest)").search
_LEAST_THINKING_TOKENS = 512  # Some models refuse a smaller budget.
_FORMAT_OPTIONS = ("response_mime_type", "response_schema", "response_json_schema")
_SOURCE_FIELDS = {"grounding_metadata", "citation_metadata"}


class _ChunkAccumulator:
    """Each chunk is a reply of its own, with the next parts and the usage so far."""

    def __init__(self) -> None:
        self._reply: Json = {}
        self._candidate: Json = {}
        self._parts: list[Json] = []

    def reasoning_in(self, event: Json) -> str:
        parts = _candidate(event).get("content", {}).get("parts", [])
        return "".join(part.get("text", "") for part in parts if part.get("thought"))

    def add(self, event: Json) -> str:
        candidate = _candidate(event)
        self._reply |= event
        for name in candidate.keys() & self._candidate.keys() & _SOURCE_FIELDS:
            candidate[name] = _merged(self._candidate[name], candidate[name])
        self._candidate |= candidate
        parts = candidate.get("content", {}).get("parts", [])
        for part in parts:
            if part.keys() == {"text"} and self._parts and self._parts[-1].keys() == {"text"}:
                self._parts[-1] = {"text": self._parts[-1]["text"] + part["text"]}
            elif part != {"text": ""}:
                self._parts.append(part)
        return "".join(part.get("text", "") for part in parts if not part.get("thought"))

    def whole(self) -> Json | None:
        if "finish_reason" not in self._candidate and not _is_blocked(self._reply):
            return None
        candidate = {**self._candidate, "content": {"parts": self._parts}}
        return {**self._reply, "candidates": [candidate]}


def _merged(old: Json, new: Json) -> Json:
    """A chunk lists only its new sources, and its indices count those of the whole stream."""
    lists = {name: old.get(name, []) for name, value in new.items() if isinstance(value, list)}
    for name, earlier in lists.items():
        is_whole = new[name][: len(earlier)] == earlier
        lists[name] = new[name] if is_whole else earlier + new[name]
    return old | new | lists


class GeminiProvider(SdkProvider):
    """Gemini, on Google's own API or on Vertex.

    Other options become fields of `GenerateContentConfig`. `http_options` is refused, because it
    could send the key to another address, and `parallel_tool_calls` is left out. If a
    `thinking_budget` would take all of `max_tokens`, it becomes half of that, provided that the
    half is 512 or more.

    From Gemini 3 on, typed answers use the API's own format beside tools, unless `tool_choice`
    forces a call. Older models get that format only without tools. Only this provider takes video.
    """

    vendor = "gcp.gemini"
    _package = SdkPackage(
        module="google.genai",
        extra="gemini",
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),  # in the SDK's order
        url_variable="GOOGLE_GEMINI_BASE_URL",
    )
    _accumulator = _ChunkAccumulator

    def _new_client(self, key: str) -> Any:
        import httpx2
        from google import genai

        from ciel_models._connections import http_client

        # Left to itself, the SDK changes to aiohttp wherever that happens to be installed.
        transport = http_client(httpx2.AsyncClient, follow_redirects=True)
        http: Any = {"timeout": WHOLE_SECONDS * 1000, "httpx_async_client": transport}
        if self._base_url:
            # The SDK adds a version to the URL, so one that is there already moves out.
            url = re.fullmatch(r"(.*?)(?:/(v1\w*))?/*", self._base_url, re.DOTALL)
            assert url
            http |= {"base_url": url[1], "api_version": url[2]}
        # Given no key, the SDK would take the one in the environment.
        client = genai.Client(vertexai=False, api_key=key or NO_KEY, http_options=http)
        return _Client(client, transport)

    def _checked_client(self, client: Any) -> Any:
        if not hasattr(getattr(client, "aio", None), "models"):
            raise ciel.ConfigError(
                f"GeminiProvider takes a google.genai.Client, not {type(client).__name__}."
            )
        return _Client(client)

    def _takes_output(self, request: ChatRequest, schema: Json) -> bool:
        model = request.model or ""
        if not _is_gemini_text(model) or any(option(request, name) for name in _FORMAT_OPTIONS):
            return False
        # Older models refuse a response schema beside tools, and all refuse it beside forced calls.
        is_forced = option(request, "tool_choice") not in (None, "auto", "none")
        has_tools = request.tools or option(request, "tools")
        if has_tools and (is_forced or _is_before_gemini_3(model)):
            return False
        return _dialects.gemini_output(schema) is not None

    def _rules(self, request: ChatRequest, client: Any) -> Rules:
        return Rules(api=client.extra_key, media=_MEDIA, takes_prefill=False, takes_own_media=True)

    def _encode(self, sent: Repaired, *, client: Any, streamed: bool) -> Json:
        request = sent.request
        config = vendor_options(
            request,
            choice=self._tool_choice,
            max_tokens="max_output_tokens",
            stop="stop_sequences",
            parallel_tool_calls=None,
        )
        config["http_options"] = _http_options(config)
        if thinking := _thinking_config(config, sent):
            config["thinking_config"] = thinking
        if request.output:
            config["response_mime_type"] = "application/json"
            config["response_json_schema"] = _dialects.gemini_output(request.output.parameters)
        if system := instructions(request.messages):
            config["system_instruction"] = system
        if request.tools:
            functions = {"function_declarations": [_declaration(spec) for spec in request.tools]}
            config["tools"] = [functions, *config.get("tools", ())]
            if self._strict:
                config = {**self._tool_choice("auto", None), **config}
        config["automatic_function_calling"] = {"disable": True}
        is_old = bool(_is_before_gemini_3(request.model or ""))
        contents = _contents(request.messages, client.extra_key, is_old)
        return {"model": request.model, "contents": contents, "config": config, "stream": streamed}

    def _tool_choice(self, mode: str, tool: str | None) -> Json:
        modes = {"auto": "VALIDATED" if self._strict else "AUTO", "none": "NONE", "required": "ANY"}
        calling = {"mode": modes[mode], "allowed_function_names": [tool] if tool else None}
        return {"tool_config": {"function_calling_config": calling}}

    async def _send(self, client: Any, body: Json) -> Json:
        return _as_json(await client.models.generate_content(**body))

    async def _send_streamed(self, client: Any, body: Json) -> AsyncGenerator[Json]:
        chunks = await client.models.generate_content_stream(**body)
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                yield _as_json(chunk)

    def _decode(self, reply: Json, sent: Repaired, client: Any) -> ChatResponse:
        candidate, layout = _candidate(reply), Layout()
        for part in candidate.get("content", {}).get("parts", ()):
            if function := part.get("function_call"):
                call = ToolCall(function.get("id", ""), function["name"], function.get("args", {}))
                layout.add_call(call, without(part, "function_call"))
            elif "text" in part and not part.get("thought"):
                layout.add_text(part["text"], without(part, "text"))
            elif (blob := part.get("inline_data")) and not part.get("thought"):
                media = from_base64(blob["data"], blob.get("mime_type", "image/png"))
                layout.add_media(media, without(part, "inline_data"))
            elif part:
                layout.add_opaque(part)
        usage = reply.get("usage_metadata")
        return response(
            layout.text,
            layout.calls,
            ending=_ending(reply),
            extra=layout.extra(client.extra_key),
            usage=Usage(
                input_tokens=count(usage, "prompt_token_count")
                + count(usage, "tool_use_prompt_token_count"),
                output_tokens=count(usage, "candidates_token_count")
                + count(usage, "thoughts_token_count"),
                cached_tokens=count(usage, "cached_content_token_count"),
                reasoning_tokens=count(usage, "thoughts_token_count"),
            ),
            model=reply.get("model_version"),
            media=layout.media,
            citations=list(_citations.from_gemini(candidate, layout.text)),
        )


class _Client:
    """The async half of a client. It holds the other half too, which closes when dropped."""

    def __init__(self, client: Any, transport: Any = None) -> None:
        self._client = client
        self._transport = transport
        self.models = client.aio.models
        # Vertex and Google's own API refuse each other's signatures.
        self.extra_key = "gemini@vertex" if client.vertexai else "gemini"
        # Only to be masked in errors. The SDK has no public way to it.
        self.api_key = getattr(getattr(client, "_api_client", None), "api_key", None)

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        # Each is closed even if another raises, as one does whose event loop has closed.
        async with contextlib.AsyncExitStack() as stack:
            if self._transport:
                stack.push_async_callback(self._transport.aclose)
            stack.callback(self._client.close)
            await self._client.aio.aclose()


def _http_options(config: Json) -> Json | None:
    """Take the options of the HTTP request out of the config."""
    if config.keys() & {"http_options", "httpOptions"}:
        # They can name an address, and a tenant's options would send the operator's key there.
        raise BadRequestError(
            "http_options is not an option. Use timeout and extra_headers, or pass a client."
        )
    http = {"headers": config.pop("extra_headers")} if "extra_headers" in config else {}
    if "timeout" in config:
        seconds = max(config.pop("timeout"), SHORTEST_DEADLINE_SECONDS)
        http["timeout"] = int(min(seconds, _LONGEST_DEADLINE_SECONDS) * 1000)
    return http or None


def _thinking_config(config: Json, sent: Repaired) -> Json | None:
    """Ask for thoughts if they are streamed, and keep thinking from using up the whole reply."""
    given = config.get("thinking_config", {})
    if "thinkingConfig" in config or not isinstance(given, dict):
        return None  # The host's own spelling, or an object of the SDK, goes as it is.
    thinking, limit = dict(given), count(config, "max_output_tokens")
    if count(thinking, "thinking_budget") >= limit >= 2 * _LEAST_THINKING_TOKENS:
        thinking["thinking_budget"] = limit // 2
    model = sent.request.model or ""
    is_thinking = _thinks(model) and _is_gemini_text(model) and given.get("thinking_budget") != 0
    wants_summary = sent.request.stream_reasoning and "summary" not in sent.adjustments.without
    if is_thinking and wants_summary and "includeThoughts" not in given:
        thinking.setdefault("include_thoughts", True)
    return thinking


def _as_json(reply: Any) -> Json:
    fields: Json = reply.model_dump(mode="json", exclude_none=True, exclude={"sdk_http_response"})
    return fields


def _candidate(reply: Json) -> Json:
    return next((c for c in reply.get("candidates", ()) if not c.get("index")), {})


def _is_blocked(reply: Json) -> bool:
    return "block_reason" in reply.get("prompt_feedback", {})


def _ending(reply: Json) -> str | None:
    if _is_blocked(reply):
        return "refusal"
    candidate = reply["candidates"][0]
    reason = candidate.get("finish_reason", "STOP")
    if _is_refusal(reason):
        return "refusal"
    if reason not in _ENDINGS:
        # A second try usually fixes these.
        raise ReplyError(f"The model stopped with {reason}. {candidate.get('finish_message', '')}")
    return _ENDINGS[reason]


def _declaration(spec: ToolSpec) -> Json:
    schema = _dialects.gemini(spec.parameters)
    return {"name": spec.name, "description": spec.description, "parameters_json_schema": schema}


def _contents(history: Iterable[ChatMessage], key: str, is_old: bool) -> list[Json]:
    contents: list[Json] = []
    names: dict[str | None, str] = {}
    results: list[Json] = []
    shown: list[Json] = []
    for message in history:
        if message.role == "assistant":
            names |= {call.id: call.name for call in message.tool_calls}
            # All the results of these calls stand in one turn, and nothing else does.
            results, shown = [], []
            said = _model_parts(message, key, is_old)
            turns = [("model", said), ("user", results), ("user", shown)]
            contents += [{"role": role, "parts": parts} for role, parts in turns]
        elif message.role == "tool":
            inside = [m for m in message.media if not is_old and m.mime_type in _TYPES_IN_RESULTS]
            results.append(_result(message, names.get(message.tool_call_id, message.name), inside))
            shown += [_media_part(media) for media in message.media if media not in inside]
        elif message.role == "user":
            text = [{"text": message.content}] if message.content else []
            parts = [*text, *map(_media_part, message.media)]
            contents.append({"role": "user", "parts": parts})
    return [content for content in contents if content["parts"]]


def _model_parts(message: ChatMessage, key: str, is_old: bool) -> list[Json]:
    parts = laid_out(
        message, key, text_part=_text_part, call_part=_call_part, media_part=_media_part
    )
    first_call = next((part for part in parts if "function_call" in part), None)
    if first_call and not is_old:
        first_call.setdefault("thought_signature", UNSIGNED)
    return parts


def _text_part(text: str, fields: Json) -> Json | None:
    return {"text": text, **fields} if text or fields else None


def _call_part(call: ToolCall, fields: Json) -> Json:
    function = {"id": call.id, "name": call.name, "args": arguments_object(call)}
    return {"function_call": function, **fields}


def _result(message: ChatMessage, name: str | None, media: list[Media]) -> Json:
    result = {
        "id": message.tool_call_id,
        "name": name,
        "response": {"error" if message.is_error else "output": message.content},
        "parts": [_media_part(item) for item in media] or None,
    }
    return {"function_response": result}


def _media_part(media: Media) -> Json:
    return {"inline_data": {"mime_type": media.mime_type, "data": media.data}}
