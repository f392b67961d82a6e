"""Typed answers: what the vendors' native forms share, and the way back to a tool."""

from __future__ import annotations

import json

import attrs

from ciel.runtime import ChatMessage, ChatRequest, ToolSpec
from ciel_models import _dialects


def may_call_tools(request: ChatRequest) -> bool:
    """Tell whether the model is free to call one of Ciel's tools, or one of the vendor's."""
    has_tools = bool(request.tools or request.options.get("tools"))
    return has_tools and request.options.get("tool_choice") != "none"


def with_output_as_tool(request: ChatRequest) -> ChatRequest:
    """Offer the answer's schema as one more tool, which an agent accepts in either mode."""
    if request.output is None:
        return request
    return attrs.evolve(request, tools=(*request.tools, request.output), output=None)


def with_output_described(request: ChatRequest) -> ChatRequest:
    """Put the answer's schema in the instructions, as a server's grammar is unseen by the model."""
    if request.output is None:
        return request
    note = ChatMessage("system", description_of(request.output))
    return attrs.evolve(request, messages=(*request.messages, note))


def description_of(output: ToolSpec) -> str:
    schema = json.dumps(_dialects.general(output.parameters), ensure_ascii=False)
    return f"Answer with one JSON object that fits this schema:\n{schema}"
