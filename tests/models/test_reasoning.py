"""Reasoning is streamed only when it is asked for."""

import attrs
import pytest

from ciel.events import ReasoningDelta
from support_models import chat, reasoning_of
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, Reply, camel, chunks

pytestmark = pytest.mark.anyio

ADAPTIVE = {"thinking": {"type": "adaptive"}}


def summary_option(body):
    thinking = camel(body).get("generationConfig", {}).get("thinkingConfig", {})
    found = body.get("reasoning", {}).get("summary"), body.get("thinking", {}).get("display")
    return found[0] or found[1] or thinking.get("includeThoughts")


async def test_reasoning_comes_before_the_text_if_asked_for(wire, fresh, refuse):
    refuse(wire, lambda _: None, reply=Reply("Hi", thought="Hm"))
    provider, asking = fresh(wire), attrs.evolve(chat(), stream_reasoning=True)
    *plain, reply = [piece async for piece in provider.stream(chat())]
    *detailed, same_reply = [piece async for piece in provider.stream(asking)]
    assert (plain, detailed) == (["H", "i"], [ReasoningDelta("H"), ReasoningDelta("m"), "H", "i"])
    assert (reply, reply.choice.message.content) == (same_reply, "Hi")


@pytest.mark.parametrize(
    "delta",
    [
        {"reasoning_content": "Hm."},
        {"reasoning": "Hm.", "reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hm."}, {"data": "x"}]},
        {"thinking_blocks": [{"type": "thinking", "thinking": "Hm."}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ],
)
async def test_each_compatible_servers_field_is_read_once(fresh, server, delta):
    server.answers.append(chunks(delta, {"content": "Hi"}))
    assert await reasoning_of(fresh(CHAT), chat()) == "Hm."


@pytest.mark.parametrize(
    ("wire", "model", "options", "asked"),
    [
        (RESPONSES, "gpt-5", {}, "auto"),
        (RESPONSES, "gpt-5", {"reasoning": {"summary": "concise"}}, "concise"),
        (RESPONSES, "gpt-4.1", {}, None),
        (MESSAGES, "claude-opus-5", ADAPTIVE, "summarized"),
        (MESSAGES, "claude-opus-5", {"thinking": {"type": "disabled"}}, None),
        (GEMINI, "gemini-2.5-flash", {}, True),
        (GEMINI, "gemini-2.5-flash", {"thinking_config": {"thinking_budget": 0}}, None),
        (GEMINI, "gemini-2.0-flash", {}, None),
    ],
)
async def test_a_model_that_reasons_is_asked_for_a_summary(
    fresh, refuse, server, wire, model, options, asked
):
    refuse(wire, lambda _: None)
    provider, request = fresh(wire), chat(model=model, **options)
    await reasoning_of(provider, request)
    await provider.complete(attrs.evolve(request, stream_reasoning=True))
    unstreamed = asked if asked == "concise" else None
    assert [summary_option(sent.body) for sent in server.requests] == [asked, unstreamed]


@pytest.mark.parametrize(
    ("wire", "model", "message"),
    [
        (RESPONSES, "o3", "Your organization must be verified to generate reasoning summaries."),
        (MESSAGES, "claude-opus-5", "thinking.adaptive.display: Extra inputs are not permitted"),
        (GEMINI, "gemini-3-pro", "Unable to submit request: thinking is not supported here."),
    ],
)
async def test_a_refused_summary_is_asked_for_once(fresh, refuse, server, wire, model, message):
    refuse(wire, lambda body: summary_option(body) and message)
    provider, request = fresh(wire), chat(model=model, **ADAPTIVE if wire is MESSAGES else {})
    assert [await reasoning_of(provider, request) for _ in range(2)] == ["", ""]
    assert [bool(summary_option(sent.body)) for sent in server.requests] == [True, False, False]
