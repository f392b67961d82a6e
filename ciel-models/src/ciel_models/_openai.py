"""OpenAI's Responses API, without state: nothing is stored there, and each request is whole."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ciel import Media
from ciel.providers import BadRequestError
from ciel.runtime import ChatMessage, ChatRequest, ChatResponse, ToolCall, ToolSpec, Usage
from ciel_models import _citations, _dialects
from ciel_models._failures import ReplyError
from ciel_models._layout import Layout, laid_out, without
from ciel_models._media import PDF
from ciel_models._messages import (
    Json,
    arguments_text,
    count,
    data_url,
    from_base64,
    instructions,
    response,
    with_legal_ids,
)
from ciel_models._options import option, vendor_options
from ciel_models._repair import Repaired, Rules
from ciel_models._repeats import joined_arguments
from ciel_models._rest import OPENAI_MEDIA, OpenAISdkProvider, output_format

_is_legal_id = re.compile(r"[A-Za-z0-9_-]{1,64}").fullmatch
# These models may refuse a request that asks for their reasoning.
_never_reasons = re.compile(r"^(ft:)?(gpt-[34]|chatgpt)|-chat\b").search
_reasons = re.compile(r"(ft:)?(o[3-9]|gpt-[5-9])(?!.*-chat\b)").match
_loads_tools_late = re.compile(r"gpt-(5\.([4-9]|\d\d)|[6-9])(?!-nano)").match


class _EventAccumulator:
    """The last event of a stream holds the whole reply."""

    def __init__(self) -> None:
        self._reply: Json | None = None
        self._items: list[Json] = []

    def reasoning_in(self, event: Json) -> str:
        match event.get("type"):
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                return str(event["delta"])
            case "response.reasoning_summary_part.added" if event.get("summary_index"):
                return "\n\n"
        return ""

    def add(self, event: Json) -> str:
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                return str(event["delta"])
            case "response.output_item.done":
                self._items.append(event["item"])
            case "response.completed" | "response.incomplete" | "response.failed":
                status = event["type"].removeprefix("response.")
                self._reply = {"status": status, **event["response"]}
            case "error":
                raise ReplyError(event)
        return ""

    def whole(self) -> Json | None:
        if self._reply is None:
            return None
        # The last event's copy of encrypted reasoning differs, and is not the one to send back.
        done = {item.get("id"): item for item in self._items if item.get("encrypted_content")}
        output = self._reply.get("output") or self._items
        output = [done.get(item["id"], item) if item.get("id") else item for item in output]
        return {**self._reply, "output": output}


class OpenAIProvider(OpenAISdkProvider):
    """OpenAI's models, and other servers of the Responses API.

    Requests are sent with `store: false`. This API has no `stop`, so that option is refused, and
    `seed` is left out.

    Typed answers use strict mode on GPT-4o, o1 and later, if it can describe the type. A server
    with its own `base_url`, Azure aside, gets a schema only in a request without tools. Tools are
    deferred by default on GPT-5.4 and later, except nano, at `api.openai.com`. A detailed stream
    asks a reasoning model for a summary of its reasoning.
    """

    _path = "/responses"
    _accumulator = _EventAccumulator

    def _advice(self, status: int | None) -> str:
        if status in (404, 405, 501) and self._base_url:
            return "If this server has only Chat Completions, use 'openai-compatible:MODEL'."
        return super()._advice(status)

    def _takes_output(self, request: ChatRequest, schema: Json) -> bool:
        return not option(request, "text", "format") and super()._takes_output(request, schema)

    def _rules(self, request: ChatRequest, client: Any) -> Rules:
        # Other servers may skip the item that adds tools without a word.
        is_openai = client.base_url.host.endswith("api.openai.com")
        defers = is_openai and bool(_loads_tools_late(request.model or ""))
        return Rules(
            api=_extra_key(client),
            media=OPENAI_MEDIA,
            defers_tools=defers,
            hides_output=not self._is_openai,
        )

    def _encode(self, sent: Repaired, *, client: Any, streamed: bool) -> Json:
        request = sent.request
        body: Json = {"store": False, "stream": streamed}
        if not (_never_reasons(request.model or "") or "include" in sent.adjustments.without):
            body["include"] = ["reasoning.encrypted_content"]
        body |= vendor_options(
            request, choice=_tool_choice, max_tokens="max_output_tokens", seed=None
        )
        if "stop" in body:
            raise BadRequestError(
                "The Responses API has no stop option. OpenAICompatibleProvider has one."
            )
        wants_summary = request.stream_reasoning and "summary" not in sent.adjustments.without
        if wants_summary and ("reasoning" in body or _reasons(request.model or "")):
            body["reasoning"] = {"summary": "auto", **body.get("reasoning", {})}
        if request.output:
            form = {"type": "json_schema", **output_format(request.output)}
            body["text"] = {**body.get("text", {}), "format": form}
        if system := instructions(request.messages):
            body["instructions"] = system
        if request.tools:
            tools = [_tool(spec, self._strict) for spec in request.tools]
            body["tools"] = [*tools, *body.get("tools", ())]
        items = _items(sent, _extra_key(client), self._strict)
        return {**body, "model": request.model, "input": list(items)}

    def _decode(self, reply: Json, sent: Repaired, client: Any) -> ChatResponse:
        status = reply.get("status") or "completed"
        if status not in ("completed", "incomplete"):
            raise ReplyError(f"The reply is not finished: its status is {status}.")
        layout, usage = _read_items(reply["output"]), reply.get("usage")
        return response(
            layout.text,
            layout.calls,
            ending=_ending(reply),
            extra=layout.extra(_extra_key(client)),
            usage=Usage(
                input_tokens=count(usage, "input_tokens"),
                output_tokens=count(usage, "output_tokens"),
                cached_tokens=count(usage, "input_tokens_details", "cached_tokens"),
                cache_write_tokens=count(usage, "input_tokens_details", "cache_write_tokens"),
                reasoning_tokens=count(usage, "output_tokens_details", "reasoning_tokens"),
            ),
            model=reply.get("model"),
            media=layout.media,
            citations=layout.citations,
        )


def _extra_key(client: Any) -> str:
    # Only the server that encrypted some reasoning can read it.
    return f"responses@{client.base_url.host}"


def _tool_choice(mode: str, tool: str | None) -> Json:
    return {"tool_choice": {"type": "function", "name": tool} if tool else mode}


def _tool(spec: ToolSpec, strict: bool) -> Json:
    exact = _dialects.openai_strict(spec.parameters) if strict else None
    return {
        "type": "function",
        "name": spec.name,
        "description": spec.description,
        "parameters": exact or _dialects.general(spec.parameters),
        "strict": exact is not None,  # left out, it would be on
    }


def _items(sent: Repaired, key: str, strict: bool) -> Iterator[Json]:
    history = with_legal_ids(sent.request.messages, _is_legal_id)
    deferred = dict(sent.deferral.deferred) if sent.deferral else {}
    found: list[ToolSpec] = []
    for message, following in zip(history, [*history[1:], None], strict=True):
        if message.role == "user":
            yield {"role": "user", "content": _content(message)}
        elif message.role == "assistant":
            yield from laid_out(message, key, text_part=_text_item, call_part=_call_item)
        elif message.role == "tool":
            output = {"call_id": message.tool_call_id, "output": _content(message)}
            yield {"type": "function_call_output", **output}
            names = sent.deferral.found_in(message) if sent.deferral else ()
            found += [deferred.pop(name) for name in names if name in deferred]
        if found and (following is None or following.role != "tool"):
            tools, found = [_tool(spec, strict) for spec in found], []
            yield {"type": "additional_tools", "role": "developer", "tools": tools}


def _content(message: ChatMessage) -> str | list[Json]:
    if not message.media:
        return message.content
    text = [{"type": "input_text", "text": message.content}] if message.content else []
    return [*text, *map(_media_part, message.media)]


def _media_part(media: Media) -> Json:
    if media.mime_type == PDF:
        return {"type": "input_file", "filename": "file.pdf", "file_data": data_url(media)}
    return {"type": "input_image", "image_url": data_url(media), "detail": "auto"}


def _text_item(text: str, fields: Json) -> Json | None:
    item = {"type": "message", "role": "assistant", **fields}
    if "id" in fields:
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {**item, "status": "completed", "content": content}
    return {**item, "content": text} if text else None


def _call_item(call: ToolCall, fields: Json) -> Json:
    named = {"call_id": call.id, "name": call.name, "arguments": arguments_text(call)}
    return {"type": "function_call", **fields, **named}


def _read_items(items: list[Json]) -> Layout:
    # Reasoning that is neither encrypted nor spelt out cannot be sent back. An item's id ties it
    # to the reasoning before it, so the ids go back only where all the reasoning does.
    reasoning = [item for item in items if item["type"] == "reasoning"]
    is_whole = all(item.get("encrypted_content") or item.get("content") for item in reasoning)
    # Nor can the item of a generated image, which the server would look up among stored ones.
    is_whole &= all(item["type"] != "image_generation_call" for item in items)
    dropped = ("type", "status") if reasoning and is_whole else ("type", "status", "id")
    layout = Layout()
    for item in items:
        if item["type"] == "message":
            text = ""
            for part in item["content"]:
                layout.citations += _citations.from_annotations(part, len(layout.text) + len(text))
                text += part.get("text") or part.get("refusal") or ""
            layout.add_text(text, without(item, *dropped, "role", "content"))
        elif item["type"] == "function_call":
            arguments = item.get("arguments")
            arguments = joined_arguments([arguments]) if isinstance(arguments, str) else arguments
            call = ToolCall(item.get("call_id") or "", item["name"], arguments)
            layout.add_call(call, without(item, *dropped, "call_id", "name", "arguments"))
        elif item["type"] == "image_generation_call" and item.get("result"):
            label = "image/svg+xml" if item.get("output_format") == "svg" else "image/png"
            layout.add_media(from_base64(item["result"], label), {})
        elif is_whole:
            layout.add_opaque(without(item))
    return layout


def _ending(reply: Json) -> str | None:
    messages = [item for item in reply["output"] if item["type"] == "message"]
    refused = any(part["type"] == "refusal" for item in messages for part in item["content"])
    if refused or (reply.get("incomplete_details") or {}).get("reason") == "content_filter":
        return "refusal"
    return "length" if reply.get("status") == "incomplete" else None
