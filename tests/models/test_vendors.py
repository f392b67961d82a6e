"""What is particular to one vendor, or to one kind of compatible server."""

import json
from types import SimpleNamespace

import pytest

from ciel import Media
from ciel.providers import BadRequestError, ContextTooLongError, RateLimitError, UnavailableError
from ciel.runtime import ChatMessage, ToolCall, ToolSpec
from support_models import WEATHER, Answer, arguments, chat, event_stream, image, result
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, SIGNATURE, Reply, camel, chunks, piece

pytestmark = pytest.mark.anyio

CALL = ToolCall("call_a", "weather", {"city": "Lima"})
ANSWERED = ("Hi", ChatMessage("assistant", "", [CALL]), result(CALL, "21 °C"))
COMMON = {"temperature": 0, "top_p": 0.5, "max_tokens": 9, "seed": 3}


@pytest.mark.parametrize(
    ("wire", "own", "expected"),
    [
        (CHAT, {"stop": "END", "min_p": 0.1}, {**COMMON, "stop": ["END"], "min_p": 0.1}),
        (CHAT, {"extra_body": {"top_k": 4}, "seed": None}, {"top_k": 4, "seed": None}),
        (CHAT, {"stream": True}, {"stream": None}),
        (
            RESPONSES,
            {"reasoning": {"effort": "low"}},
            {"max_output_tokens": 9, "seed": None, "reasoning": {"effort": "low"}, "top_p": 0.5},
        ),
        (
            MESSAGES,
            {"stop": ["END"], "cache_control": {"type": "ephemeral"}},
            {"temperature": 0, "max_tokens": 9, "seed": None, "stop_sequences": ["END"]}
            | {"cache_control": {"type": "ephemeral"}},
        ),
        (
            MESSAGES,
            {
                "max_tokens": None,
                "thinking": {"budget_tokens": 9_000},
                "parallel_tool_calls": False,
            },
            {"max_tokens": 41_000, "parallel_tool_calls": None}
            | {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        ),
    ],
)
async def test_options_are_mapped_or_passed_through(exchange, wire, own, expected):
    body, _ = await exchange(wire, chat(**COMMON | own))
    assert {name: body.get(name) for name in expected} == expected


async def test_gemini_options_are_those_of_its_sdk(exchange):
    options = {**COMMON, "stop": "END", "thinking_config": {"thinking_budget": 0}}
    body, _ = await exchange(GEMINI, chat(**options))
    assert camel(body)["generationConfig"] == {
        "temperature": 0,
        "topP": 0.5,
        "maxOutputTokens": 9,
        "seed": 3,
        "stopSequences": ["END"],
        "thinkingConfig": {"thinkingBudget": 0},
    }
    with pytest.raises(BadRequestError, match="temprature"):
        await exchange(GEMINI, chat(temprature=1))


async def test_responses_refuses_a_stop_option_that_it_would_ignore(exchange):
    with pytest.raises(BadRequestError, match="no stop option"):
        await exchange(RESPONSES, chat(stop="END"))


CHOICES = {
    CHAT: ["auto", "none", "required", {"type": "function", "function": {"name": "weather"}}],
    RESPONSES: ["auto", "none", "required", {"type": "function", "name": "weather"}],
    MESSAGES: [
        *({"type": t} for t in ("auto", "none", "any")),
        {"type": "tool", "name": "weather"},
    ],
    GEMINI: [
        *({"mode": mode} for mode in ("AUTO", "NONE", "ANY")),
        {"mode": "ANY", "allowedFunctionNames": ["weather"]},
    ],
}


async def test_tool_choice_forces_only_the_first_call(exchange, wire):
    async def sent(choice, *messages):
        body, _ = await exchange(wire, chat(*messages, tool_choice=choice))
        return body.get("tool_choice") or camel(body)["toolConfig"]["functionCallingConfig"]

    assert [await sent(c) for c in ("auto", "none", "required", "weather")] == CHOICES[wire]
    assert await sent("required", *ANSWERED) == CHOICES[wire][0]
    with pytest.raises(BadRequestError, match="not 'wether'"):
        await sent("wether")


async def test_strict_mode_is_opt_in_and_spares_a_tool_that_cannot_have_it(exchange, wire, server):
    tools = [WEATHER, ToolSpec("store", "", {"data": {"type": "object"}})]
    body, _ = await exchange(wire, chat(tools=tools))
    assert '"strict": true' not in json.dumps(body)
    assert "VALIDATED" not in json.dumps(body)

    provider = wire.provider(server, strict=True)
    server.answers.append(wire.answer(Reply("Fine.")))
    await provider.complete(chat(tools=tools))
    await provider.aclose()
    body = server.requests[-1].body
    if wire is GEMINI:
        assert camel(body)["toolConfig"] == {"functionCallingConfig": {"mode": "VALIDATED"}}
    else:
        assert ['"strict": true' in json.dumps(tool) for tool in body["tools"]] == [True, False]
        assert wire.schemas(body)["weather"]["additionalProperties"] is False


async def test_streamed_reasoning_and_signatures_go_back_whole(exchange):
    signature = {"google": {"thought_signature": SIGNATURE}}
    thought = {"type": "reasoning.text", "index": 0}
    sealed = {"type": "reasoning.encrypted", "index": 0, "data": "xyz"}
    answer = chunks(
        {"reasoning": "Let ", "reasoning_details": [{**thought, "text": "Let "}]},
        {"reasoning": "me.", "reasoning_details": [{**thought, "text": "me.", "signature": ""}]},
        {"reasoning": None, "reasoning_details": [{**thought, "signature": "s"}, sealed]},
        {"tool_calls": [piece("x" * 60, "weather", "{}", 0, extra_content=signature)]},
    )
    _, choice = await exchange(CHAT, chat(), answer)
    (call,) = choice.message.tool_calls
    body, _ = await exchange(CHAT, chat("Hi", choice.message, result(call, "ok")))
    sent = body["messages"][1]
    assert sent["reasoning"] == "Let me."
    assert sent["reasoning_details"] == [{**thought, "text": "Let me.", "signature": "s"}, sealed]
    assert sent["tool_calls"][0]["extra_content"] == signature
    assert sent["tool_calls"][0]["id"] == "x" * 60


async def sent_to(host, request, reply=Reply("Fine.")):  # noqa: B008
    """The body that a client set up for `host` hands to its transport, and the reply's message."""
    script = SimpleNamespace(answers=[CHAT.answer(reply)], requests=[])
    got = await CHAT.provider_at(host, script, "m").complete(request)
    return script.requests[0].body, got.choice.message


async def test_each_compatible_vendor_gets_what_it_demands():
    request = chat(*ANSWERED, max_tokens=9)
    body, _ = await sent_to("api.openai.com", request)
    assert (body["max_completion_tokens"], body.get("max_tokens")) == (9, None)
    body, _ = await sent_to("api.mistral.ai", request)
    call_id = body["messages"][1]["tool_calls"][0]["id"]
    assert (len(call_id), call_id.isalnum()) == (9, True)
    assert body["messages"][2]["tool_call_id"] == call_id
    body, _ = await sent_to("api.deepseek.com", request)
    assert body["messages"][1]["reasoning_content"] == ""
    body, _ = await sent_to("generativelanguage.googleapis.com", request)
    assert body["messages"][1]["tool_calls"][0]["extra_content"]["google"]["thought_signature"]


@pytest.mark.parametrize(
    ("host", "model", "seed"),
    [("api.mistral.ai", "m", "random_seed"), ("vllm.test", "mistralai/Devstral-Small", "seed")],
)
async def test_mistral_gets_no_user_message_right_after_a_result(host, model, seed):
    pictured = result(CALL, "A map.", media=[image()])
    body, _ = await sent_to(host, chat(*ANSWERED[:2], pictured, model=model, seed=3))
    roles = [message["role"] for message in body["messages"]]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]
    assert len(body["messages"][2]["tool_call_id"]) == 9
    assert body.keys() & {"seed", "random_seed"} == {seed}


async def test_gemini_gets_sound_and_film_in_its_own_spelling_or_not_at_all(exchange):
    media = [Media(b"x", kind) for kind in ("audio/x-wav", "video/quicktime", "audio/midi")]
    request = chat(ChatMessage("user", "", media=media))
    body, _ = await exchange(GEMINI, request, GEMINI.answer(Reply("Fine.")))
    tune, sound, film = camel(body["contents"][0]["parts"])
    assert [part["inlineData"]["mimeType"] for part in (sound, film)] == ["audio/wav", "video/mov"]
    assert "left out" in tune["text"]


async def test_one_servers_reasoning_is_not_sent_to_another():
    _, message = await sent_to("one.test", chat(), Reply("Hello.", signed=True))
    for host, is_sent in [("one.test", True), ("two.test", False)]:
        body, _ = await sent_to(host, chat("Hi", message, "Again"))
        assert ("reasoning_content" in body["messages"][1]) == is_sent


async def test_a_call_that_groq_rejects_reaches_the_agent(exchange):
    def rejection(generated):
        return {
            "error": {"code": "tool_use_failed", "message": "No.", "failed_generation": generated}
        }

    stream = event_stream([rejection('{"name": "weather", "arguments": {"town": 1}}')])
    _, choice = await exchange(CHAT, chat(), Answer(stream))
    assert [arguments(call) for call in choice.message.tool_calls] == [{"town": 1}]
    _, choice = await exchange(CHAT, chat(), Answer(rejection("<function=weather{"), 400))
    assert (choice.finish_reason, choice.message.tool_calls) == ("malformed_call", ())


async def test_a_call_that_gemini_cannot_read_is_malformed(exchange):
    answer = Answer({"candidates": [{"finishReason": "MALFORMED_FUNCTION_CALL"}]})
    assert (await exchange(GEMINI, chat(), answer))[1].finish_reason == "malformed_call"


async def test_refusals_in_words_keep_their_words(exchange):
    item = {"type": "message", "content": [{"type": "refusal", "refusal": "I can't."}]}
    details = {"stop_reason": "refusal", "stop_details": {"explanation": "I can't."}}
    for wire, answer in [
        (CHAT, Answer({"choices": [{"message": {"content": None, "refusal": "I can't."}}]})),
        (CHAT, chunks({"refusal": "I "}, {"refusal": "can't."})),
        (RESPONSES, Answer({"status": "completed", "output": [item]})),
        (MESSAGES, Answer({"content": [], **details})),
    ]:
        _, choice = await exchange(wire, chat(), answer)
        assert (choice.finish_reason, choice.message.content) == ("refusal", "I can't.")


async def test_a_prompt_that_gemini_blocks_is_a_refusal(exchange):
    blocked = {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}
    for body in (blocked, event_stream([blocked])):
        assert (await exchange(GEMINI, chat(), Answer(body)))[1].finish_reason == "refusal"


@pytest.mark.parametrize(
    ("wire", "body", "kind"),
    [
        (CHAT, {"choices": [{"message": {}, "finish_reason": "error"}]}, UnavailableError),
        (CHAT, {"error": {"code": 429, "message": "Upstream is busy"}}, RateLimitError),
        (CHAT, {"error": {"type": "exceed_context_size_error"}}, ContextTooLongError),
        (RESPONSES, {"status": "failed", "error": {"code": "rate_limit_exceeded"}}, RateLimitError),
        (RESPONSES, {"status": "cancelled", "output": []}, UnavailableError),
        (MESSAGES, {"content": [], "stop_reason": "schema_enforcement_failed"}, UnavailableError),
        (GEMINI, {"candidates": [{"finishReason": "OTHER"}]}, UnavailableError),
    ],
)
async def test_a_failure_with_status_200_is_an_error(exchange, wire, body, kind):
    with pytest.raises(kind):
        await exchange(wire, chat(), Answer(body))


async def test_gemini_says_in_the_body_when_to_retry(exchange):
    error = {"code": 429, "message": "Quota.", "details": [{"retryDelay": "34s"}]}
    with pytest.raises(RateLimitError) as caught:
        await exchange(GEMINI, chat(), Answer({"error": error}, 429))
    assert caught.value.retry_after == 34


async def test_gemini_2_gets_no_stand_in_signature_and_media_after_results(exchange):
    seen = result(CALL, "A map.", media=(image(),))
    body, _ = await exchange(GEMINI, chat(*ANSWERED[:2], seen, model="gemini-2.5-flash"))
    kinds = [[list(part) for part in content["parts"]] for content in camel(body)["contents"]]
    assert kinds == [[["text"]], [["functionCall"]], [["functionResponse"]], [["inlineData"]]]
    assert "png" not in json.dumps(body["contents"][2])


async def test_anthropic_blocks_go_back_in_order(exchange):
    blocks = [
        {"type": "redacted_thinking", "data": "xyz"},
        {"type": "text", "text": "First "},
        {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
        {"type": "thinking", "thinking": "", "signature": SIGNATURE},
        {"type": "text", "text": "then"},
        {"type": "tool_use", "id": "b", "name": "weather", "input": {}},
    ]
    _, choice = await exchange(MESSAGES, chat(), Answer({"content": blocks}))
    body, _ = await exchange(MESSAGES, chat("Hi", choice.message))
    assert body["messages"][1]["content"] == blocks


async def test_anthropic_call_that_is_cut_off_stays_text(exchange):
    events = MESSAGES.events(Reply("", [("a", "weather", {"city": "Lima"})], ending="length"))
    del events[3]
    _, choice = await exchange(MESSAGES, chat(), Answer(event_stream(events)))
    assert (choice.finish_reason, choice.message.tool_calls[0].arguments) == ("length", '{"city":')


async def test_parameter_names_that_anthropic_refuses_are_mapped_both_ways(exchange):
    names = ["año", "ano", "$filter", "n" * 70]
    tool = ToolSpec("find", "", {"properties": {name: {} for name in names}, "required": names})

    def call_with_every_name(request):
        schema = MESSAGES.schemas(request.body)["find"]
        assert schema["required"] == list(schema["properties"])
        return Answer(MESSAGES.whole(Reply("", [("a", "find", dict.fromkeys(schema["required"]))])))

    first, choice = await exchange(MESSAGES, chat(tools=[tool]), call_with_every_name)
    assert list(choice.message.tool_calls[0].arguments) == names
    second, _ = await exchange(MESSAGES, chat("Hi", choice.message, tools=[tool]))
    legal = list(second["messages"][1]["content"][0]["input"])
    assert legal == MESSAGES.schemas(first)["find"]["required"]
    assert all(name.isascii() and name.isidentifier() and len(name) <= 64 for name in legal)


async def test_responses_sends_back_only_what_needs_no_stored_state(exchange):
    said = {
        "type": "message",
        "id": "msg_1",
        "phase": "commentary",
        "content": [{"type": "output_text", "text": "Hm."}],
    }
    output = [{"type": "reasoning", "id": "rs_1", "summary": []}, said]
    body, choice = await exchange(RESPONSES, chat(model="gpt-4.1"), Answer({"output": output}))
    assert "include" not in body
    body, _ = await exchange(RESPONSES, chat("Hi", choice.message, "Go on", model="gpt-5"))
    assert body["include"] == ["reasoning.encrypted_content"]
    assert body["input"][1:-1] == [
        {"type": "message", "role": "assistant", "phase": "commentary", "content": "Hm."}
    ]
