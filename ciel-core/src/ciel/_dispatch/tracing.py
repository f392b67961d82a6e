"""OpenTelemetry spans, by the GenAI conventions.

A host that has set up an SDK has imported `opentelemetry`. Until then there is nothing to
record for, so Ciel neither imports it nor depends on it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ciel._tools.call import Call
from ciel._tools.tool import Tool
from ciel._values.chat import ChatMessage, ChatRequest, ChatResponse, ToolCall, Usage
from ciel._values.context import Context
from ciel._values.encoding import Encoder, as_text
from ciel._values.result import ToolResult
from ciel._values.secrets import Secrets

CONTENT_VARIABLE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"

Span = Any
_NO_SPAN = contextlib.nullcontext()


def tool_span(
    request: ToolCall, tool: Tool | None, context: Context
) -> AbstractContextManager[Span]:
    if not _is_on():
        return _NO_SPAN
    name = tool.name if tool else "unknown"  # A span's name must not be a model's free text.
    attributes = {
        "gen_ai.tool.name": name,
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": request.id,
        "gen_ai.conversation.id": context.session_id,
    }
    return _span("execute_tool", name, context.tenant_id, attributes)


def run_span(
    tenant_id: str | None, session_id: str | None, run_id: str
) -> AbstractContextManager[Span]:
    if not _is_on():
        return _NO_SPAN
    attributes = {"gen_ai.conversation.id": session_id, "ciel.run.id": run_id}
    return _span("invoke_agent", None, tenant_id, attributes)


def chat_span(
    tenant_id: str | None, vendor: str, model: str | None
) -> AbstractContextManager[Span]:
    if not _is_on():
        return _NO_SPAN
    attributes = {"gen_ai.provider.name": vendor, "gen_ai.request.model": model}
    return _span("chat", model, tenant_id, attributes, kind="CLIENT")


def record_result(span: Span, call: Call, result: ToolResult) -> None:
    if result.error_kind:
        _fail(span, result.error_kind)
    if _wants_content():
        span.set_attribute("gen_ai.tool.call.arguments", as_text(call.masked_arguments))
        span.set_attribute("gen_ai.tool.call.result", result.text)


def record_reply(span: Span, request: ChatRequest, reply: ChatResponse, secrets: Secrets) -> None:
    record_usage(span, reply.usage)
    reason = reply.choice.finish_reason or "stop"
    span.set_attribute("gen_ai.response.finish_reasons", [reason])
    if reply.model:
        span.set_attribute("gen_ai.response.model", reply.model)
    if _wants_content():
        output = [{**_messages([reply.choice.message])[0], "finish_reason": reason}]
        for side, messages in (("input", _messages(request.messages)), ("output", output)):
            span.set_attribute(
                f"gen_ai.{side}.messages", as_text(Encoder(secrets).encode(messages))
            )


def record_usage(span: Span, usage: Usage) -> None:
    span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
    span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)
    span.set_attribute("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens)


def _is_on() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    # The SDK's own module need not be there: vendors ship providers of their own.
    return trace is not None and getattr(trace, "_TRACER_PROVIDER", True) is not None


def _wants_content() -> bool:
    return os.environ.get(CONTENT_VARIABLE, "").lower() in ("true", "span_only", "span_and_event")


@contextlib.contextmanager
def _span(
    operation: str,
    subject: str | None,
    tenant_id: str | None,
    attributes: dict[str, Any],
    kind: str = "INTERNAL",
) -> Iterator[Span]:
    trace = sys.modules["opentelemetry.trace"]
    attributes = {"gen_ai.operation.name": operation, "ciel.tenant.id": tenant_id, **attributes}
    with trace.get_tracer("ciel").start_as_current_span(
        f"{operation} {subject}" if subject else operation,
        kind=trace.SpanKind[kind],
        attributes={key: value for key, value in attributes.items() if value},
        # An exception's message may hold a secret, so only its type is recorded.
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            yield span if span.is_recording() else None
        except BaseException as error:
            _fail(span, type(error).__name__)
            raise


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)


def _messages(messages: Sequence[ChatMessage]) -> list[dict[str, Any]]:
    def parts(message: ChatMessage) -> Iterator[dict[str, Any]]:
        if message.role == "tool":
            answer = {"id": message.tool_call_id, "response": message.content}
            yield {"type": "tool_call_response", **answer}
        elif message.content:
            yield {"type": "text", "content": message.content}
        for call in message.tool_calls:
            yield {
                "type": "tool_call",
                "id": call.id,
                "name": call.name,
                "arguments": call.arguments,
            }

    return [{"role": message.role, "parts": list(parts(message))} for message in messages]
