"""Real exchanges with the vendors, replayed from a loopback server."""

import json

import attrs
import pytest

from ciel.providers import BadRequestError, RateLimitError
from ciel.runtime import ChatMessage, ToolCall, ToolSpec
from support import shared_data
from support_models import Answer, arguments, ask, chat, result
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, camel

pytestmark = pytest.mark.anyio

# Read off the recordings. For each reply: how its text starts, the tools that it calls, and its
# input, output and cached tokens.
REPLIES = {
    "anthropic-parallel-tools": [
        ("I'll help you find out", ["retrieve_entity_info"] * 4, (423, 202, 0)),
        ("Based on the retrieved", [], (771, 77, 0)),
    ],
    "anthropic-thinking-replayed": [
        ("I'll help you find the", ["get_user_country"], (398, 155, 0)),
        ("Based on the information", [], (566, 126, 0)),
    ],
    "compatible-call-without-id": [
        ("", ["get_current_time"], (35, 74, 0)),
        ("The current time is Noon.", [], (66, 34, 0)),
    ],
    "compatible-reasoning-replayed": [
        ("Let me load the dice", ["load_capability"], (563, 116, 512)),
        ("Let me get your name", ["get_player_name", "roll_dice"], (875, 79, 0)),
        ("🎉 **Congratulations, Anne!**", [], (976, 61, 896)),
    ],
    "compatible-tool-use-failed": [
        ("", ["get_something_by_name"], (0, 0, 0)),
        ("", ["get_something_by_name"], (301, 52, 0)),
        ("The first call failed", [], (336, 96, 256)),
    ],
    "gemini-signature-streamed": [
        ("", ["get_country"], (29, 212, 0)),
        ("The capital of Mexico is Mexico City.", [], (257, 8, 0)),
    ],
    "gemini-tool-without-arguments": [
        ("", ["bar"], (21, 1, 0)),
        ("", ["final_result"], (27, 5, 0)),
    ],
    "gemini-tool": [
        ("", ["get_user_country"], (49, 148, 0)),
        ("The largest city in Mexico is Mexico City.", [], (80, 73, 0)),
    ],
    "openai-chat-tool-streamed": [
        ("", ["get_capital"], (53, 15, 0)),
        ("The capital of the UK is London.", [], (78, 9, 0)),
    ],
    "openai-chat-tool": [
        ("", ["get_temperature"], (50, 15, 0)),
        ("The temperature in Tokyo", [], (75, 15, 0)),
    ],
    "openai-responses-reasoning": [
        ("", ["update_plan"], (124, 1926, 0)),
        ("Softly old fountains", [], (2087, 124, 2048)),
    ],
    "openai-responses-tool-streamed": [
        ("", ["get_capital"], (255, 16, 0)),
        ("The capital of France is Paris.", [], (278, 9, 0)),
    ],
    "openai-responses-tool": [
        ("", ["get_capital"], (40, 18, 0)),
        ("The capital of PotatoLand is Potato City.", [], (67, 11, 0)),
    ],
}
ERRORS = {
    "anthropic-error": (BadRequestError, "does not support effort level 'xhigh'"),
    "compatible-rate-limited": (RateLimitError, "temporarily rate-limited upstream"),
    "openai-chat-error": (BadRequestError, "does not support 'system' with this model"),
}
URL_SAFE = str.maketrans("+/", "-_")


def load(name):
    exchanges = json.loads((shared_data("recorded") / f"{name}.json").read_text(encoding="utf-8"))
    endings = {"/chat/completions": CHAT, "/responses": RESPONSES, "/messages": MESSAGES}
    url = exchanges[0]["url"]
    return next((wire for end, wire in endings.items() if end in url), GEMINI), exchanges


def conversation(body):
    """A request's messages, without the differences in spelling that mean nothing."""

    def plain(value):
        if isinstance(value, list):
            return [plain(item) for item in value]
        if not isinstance(value, dict):
            return value
        fields = {name: plain(inner) for name, inner in value.items() if inner is not None}
        if "arguments" in fields:
            fields["arguments"] = json.loads(fields["arguments"])
        if "return_value" in fields:
            return {"output": fields["return_value"]}
        if "thoughtSignature" in fields:
            fields["thoughtSignature"] = fields["thoughtSignature"].translate(URL_SAFE)
        return fields

    return plain(body.get("messages") or body.get("input") or camel(body)["contents"])


def as_ciel_would_send(name, recorded):
    """Where the recording's client did something other than send back what it was given."""
    first_reply = recorded[0]["response"]
    if name == "compatible-call-without-id":  # it dropped Google's signature
        message = first_reply["choices"][0]["message"]
        signature = {field: message[field] for field in ("extra_content", "thought_signature")}
        recorded[1]["request"]["messages"][1] |= signature
    if name == "compatible-tool-use-failed":  # it moved the reasoning into the text
        reasoning = recorded[1]["response"]["choices"][0]["message"]["reasoning"]
        recorded[2]["request"]["messages"][4] |= {"content": None, "reasoning": reasoning}
    if name == "openai-responses-tool-streamed":  # it sent the item's id as the call's
        for item in recorded[1]["request"]["input"][1:]:
            item["call_id"] = "call_kL0PCQV7M2WMoVX8V8OtYSAL"
    return [exchange["request"] for exchange in recorded]


def transcript(wire, recorded_request):
    """Leniently, since the recording's client kept state at OpenAI and signed no calls."""
    body = json.loads(json.dumps({**recorded_request, "store": False}))
    for content in body.get("contents", ()):
        content["parts"][0].setdefault("thoughtSignature", "skip_thought_signature_validator")
    for message in body.get("messages", ()):
        message.setdefault("content", None)
    return list(wire.read(body))


def test_every_recording_is_replayed():
    assert {path.stem for path in shared_data("recorded").glob("*.json")} == {*REPLIES, *ERRORS}


@pytest.mark.parametrize("name", REPLIES)
async def test_replies_are_read_and_sent_back(name, server):
    wire, exchanges = load(name)
    requests = as_ciel_would_send(name, exchanges)
    model = requests[0].get("model") or exchanges[0]["url"].split("/")[-1].partition(":")[0]
    provider = wire.provider(server, default_model=model)
    history = [ChatMessage(*entry) for entry in transcript(wire, requests[0])]
    # The ids that the recording's client gave to calls, and the results of its tools.
    entries = transcript(wire, requests[-1])
    calls = [ToolCall(*entry[1:]) for entry in entries if entry[0] == "call"]
    results = {entry[1]: entry[2] for entry in entries if entry[0] == "result"}

    for exchange, request, expected in zip(exchanges, requests, REPLIES[name], strict=True):
        server.answers.append(Answer(exchange["response"], exchange["status"]))
        tools = [ToolSpec(tool) for tool in expected[1]]
        reply = await ask(
            provider, chat(*history, tools=tools), isinstance(exchange["response"], str)
        )
        assert conversation(server.requests[-1].body) == conversation(request)

        message, usage = reply.choice.message, reply.usage
        assert message.content.startswith(expected[0])
        assert bool(message.content) == bool(expected[0])
        assert [call.name for call in message.tool_calls] == expected[1]
        assert (usage.input_tokens, usage.output_tokens, usage.cached_tokens) == expected[2]
        assert reply.choice.finish_reason == ("tool_calls" if expected[1] else "stop")
        if exchange is exchanges[-1]:
            break

        made = [attrs.evolve(call, id=call.id or calls[0].id) for call in message.tool_calls]
        assert [arguments(call) for call in made] == [calls.pop(0).arguments for _ in made]
        stored = json.dumps(attrs.evolve(message, tool_calls=made).to_dict())
        history += [ChatMessage.from_dict(json.loads(stored))]
        history += [result(call, results[call.id]) for call in made]
        if calls and calls[0].id.startswith("auto_load"):  # a call that no model made
            call = calls.pop(0)
            history += [ChatMessage("assistant", "", [call]), result(call, results[call.id])]
    await provider.aclose()


@pytest.mark.parametrize("name", ERRORS)
async def test_errors_are_read(name, server):
    wire, exchanges = load(name)
    provider = wire.provider(server)
    for exchange in exchanges:
        server.answers.append(Answer(exchange["response"], exchange["status"]))
        with pytest.raises(ERRORS[name][0], match=ERRORS[name][1]):
            await provider.complete(chat())
    assert len(server.requests) == len(exchanges)
    await provider.aclose()
