"""Real exchanges with the vendors, replayed from a loopback server."""

import base64
import json

import attrs
import pytest

import ciel
from ciel.providers import BadRequestError, RateLimitError, UnavailableError
from ciel.runtime import ChatMessage, ToolCall, ToolSpec, Usage
from support import shared_data
from support_models import Answer, arguments, ask, chat, reasoning_of, result, saved
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, Reply, camel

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
    if name == "compatible-reasoning-replayed":  # it sent two system messages
        for exchange in recorded:
            first, second, *rest = exchange["request"]["messages"]
            first["content"] += f"\n\n{second['content']}"
            exchange["request"]["messages"] = [first, *rest]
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
    more = {path.stem.replace("-", "_") for path in shared_data("recorded/more").glob("*.json")}
    assert len(more) == 6
    assert {f"test_{name}" for name in more} <= globals().keys()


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


@pytest.fixture
def replay(server, fresh):
    """Queue a recording's answers, and return a provider for its model with its exchanges."""

    def start(name):
        wire, exchanges = load(f"more/{name}")
        server.answers += [Answer(exchange["response"]) for exchange in exchanges]
        return fresh(wire, default_model=exchanges[0]["request"]["model"]), exchanges

    return start


def events_of(exchange):
    lines = exchange["response"].splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


async def test_anthropic_pause_turn(replay, server):
    provider, (paused, last) = replay("anthropic-pause-turn")
    options = {name: paused["request"][name] for name in ("max_tokens", "thinking", "tools")}
    async with ciel.Agent(provider=provider, options=options) as agent:
        run = await agent.arun(paused["request"]["messages"][0]["content"][0]["text"])
        assert server.requests[1].body["messages"] == last["request"]["messages"]
        assert (run.status, run.usage.output_tokens) == ("done", 792 + 1245)

        citations = run.messages[-1].extra["citations"]
        cited = [block for block in last["response"]["content"] if block.get("citations")]
        assert [(run.text[c["start"] : c["end"]], c["url"], c["quote"]) for c in citations] == [
            (block["text"], c["url"], c["cited_text"])
            for block in cited
            for c in block["citations"]
        ]

        server.answers += [MESSAGES.answer(Reply("Fine."))] * 2
        await agent.arun("Thanks.", history=map(saved, run.messages))
        both = paused["response"]["content"] + last["response"]["content"]
        filled = [block for block in both if block.get("text", "x").strip()]
        assert server.requests[-1].body["messages"][1]["content"] == filled

        # The user speaks again while the turn is paused, so its last search will never run.
        await agent.arun("Stop.", history=run.messages[:2])
        sent = server.requests[-1].body["messages"][1]["content"]
        assert sent == paused["response"]["content"][:-1]


async def test_anthropic_compaction_streamed(replay, server, streamed):
    provider, (exchange,) = replay("anthropic-compaction-streamed")
    reply = await ask(provider, chat(), streamed)
    assert reply.choice.message.content == "Hello! 👋"
    assert reply.usage == Usage(input_tokens=55_377, output_tokens=91, cached_tokens=55_096)

    server.answers.append(MESSAGES.answer(Reply("Fine.")))
    await provider.complete(chat("Hi", saved(reply.choice.message), "Again"))
    summary = next(e["delta"]["content"] for e in events_of(exchange) if "delta" in e)
    sent = server.requests[-1].body["messages"][1]["content"]
    assert sent[0] == {"type": "compaction", "content": summary}


async def test_compatible_stream_without_finish(replay, server):
    provider, (exchange,) = replay("compatible-stream-without-finish")
    reply = await ask(provider, chat(), streamed=True)
    assert (reply.choice.message.content, reply.choice.finish_reason) == ("4", "stop")
    assert reply.usage == Usage(input_tokens=22, output_tokens=5)

    server.answers += [Answer(exchange["response"].partition("data: [DONE]")[0])]
    server.answers += [Answer("data: [DONE]\n\n")]
    while server.answers:
        with pytest.raises(UnavailableError, match="broke off"):
            await ask(provider, chat(), streamed=True)


async def test_mistral_document_cached(replay, server):
    provider, (_, second) = replay("mistral-document-cached")
    document = second["request"]["messages"][-1]["content"][-1]
    data = base64.b64decode(document["document_url"].partition(",")[2])

    @ciel.tool
    def get_file() -> ciel.Media:
        return ciel.Media(data, "application/pdf")

    async with ciel.Agent(provider=provider, tools=[get_file]) as agent:
        run = await agent.arun("Describe the file.")
    assert run.text.startswith("The document you provided")
    assert run.usage == Usage(input_tokens=1_061, output_tokens=161, cached_tokens=1_008)
    sent = server.requests[1].body["messages"]
    assert [m["role"] for m in sent] == [m["role"] for m in second["request"]["messages"]]
    assert sent[-1]["content"][-1] == document


async def test_mistral_thinking(replay, server):
    provider, (exchange,) = replay("mistral-thinking")
    contents = [event["choices"][0]["delta"]["content"] for event in events_of(exchange)]
    text = "".join(content for content in contents if isinstance(content, str))
    parts = [part for content in contents if isinstance(content, list) for part in content]
    thought = "".join(piece["text"] for part in parts for piece in part["thinking"])
    message = (await ask(provider, chat(), streamed=True)).choice.message
    assert message.content == text
    assert thought.startswith("Okay, the")

    server.answers.append(CHAT.answer(Reply("Fine.")))
    await provider.complete(chat("Hi", saved(message), "Again"))
    assert server.requests[-1].body["messages"][1]["content"] == [
        {"type": "thinking", "thinking": [{"type": "text", "text": thought}]},
        {"type": "text", "text": text},
    ]
    assert await reasoning_of(replay("mistral-thinking")[0], chat()) == thought


async def test_openai_responses_reasoning_streamed(replay, server):
    provider, (_, second) = replay("openai-responses-reasoning-streamed")
    prompt, reasoning, _, call, _ = second["request"]["input"]
    message = saved((await ask(provider, chat(prompt["content"]), streamed=True)).choice.message)
    request = chat(prompt["content"], message, result(message.tool_calls[0], "Potato City"))
    reply = await ask(provider, request, streamed=True)
    assert reply.choice.message.content == "The capital of PotatoLand is **Potato City**."
    sent = server.requests[1].body["input"]
    assert sent[1] == {**reasoning, "content": []}
    assert (sent[2]["phase"], sent[3]) == ("commentary", call)
