"""What every provider does alike, through its vendor's real SDK against a loopback server."""

import json
import socket
import time
import traceback

import pytest

from ciel import Media
from ciel.providers import (
    AuthenticationError,
    BadRequestError,
    ContextTooLongError,
    RateLimitError,
    UnavailableError,
)
from ciel.runtime import ChatMessage, ToolCall, ToolSpec, Usage
from support_models import (
    KEY,
    WEATHER,
    Answer,
    arguments,
    ask,
    chat,
    event_stream,
    image,
    result,
    saved,
)
from support_wires import SIGNATURE, WIRES, Reply

pytestmark = pytest.mark.anyio

CALLS = (
    ("call_a", "weather", {"city": "Logroño"}),
    ("call_b", "weather", {"city": "Lima", "day_count": None, "tags": []}),
)
PNG = image()


@pytest.fixture
def provider(providers, wire):
    return providers[wire]


@pytest.fixture
def sent(wire, provider, server):
    """Send a request, and return the transcript that the server read."""

    async def send(request):
        server.answers.append(wire.answer(Reply("Fine.")))
        await provider.complete(request)
        return wire.transcript(server.requests[-1].body)

    return send


async def test_an_answer_has_text_usage_and_model(wire, provider, server, streamed):
    server.answers.append(wire.answer(Reply("Hace sol ☀")))
    reply = await ask(provider, chat(ChatMessage("system", "Be brief."), "¿Sol?"), streamed)

    assert reply.choice.message == ChatMessage(
        "assistant", "Hace sol ☀", extra=reply.choice.message.extra
    )
    assert reply.choice.finish_reason == "stop"
    assert reply.usage == Usage(input_tokens=100, output_tokens=20, cached_tokens=60)
    assert reply.model == "m-1-dated"
    (request,) = server.requests
    assert KEY in request.headers[wire.key_header]
    assert wire.transcript(request.body) == [("system", "Be brief."), ("user", "¿Sol?")]
    assert wire.schemas(request.body) == {"weather": WEATHER.parameters}


async def test_a_request_may_name_its_own_model(sent, server):
    await sent(chat(model="m-2"))
    (request,) = server.requests
    assert request.body.get("model") == "m-2" or "/m-2:" in request.path


async def test_parallel_calls_and_their_signature_go_back(wire, provider, server, sent, streamed):
    server.answers.append(wire.answer(Reply("Let me look.", CALLS, signed=True)))
    choice = (await ask(provider, chat(), streamed)).choice
    first, second = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert [(call.id, call.name, arguments(call)) for call in (first, second)] == list(CALLS)

    results = result(first, "21 °C"), result(second, "No such city.", is_error=True)
    transcript = await sent(chat("Hi", saved(choice.message), *results))
    transcript.remove(("signature", SIGNATURE))
    assert transcript == [
        ("user", "Hi"),
        ("assistant", "Let me look."),
        *(("call", *call) for call in CALLS),
        ("result", "call_a", "21 °C"),
        ("result", "call_b", "No such city."),
    ]


async def test_a_history_that_was_edited_is_sent_as_it_stands(wire, provider, server, sent):
    server.answers.append(wire.answer(Reply("The code is 1234.", CALLS, signed=True)))
    stored = (await provider.complete(chat())).choice.message.to_dict()
    stored["content"] = "[redacted]"
    stored["tool_calls"] = [{"id": "mended", "name": "weather", "arguments": {}}]
    assert "1234" not in json.dumps(stored)

    message = ChatMessage.from_dict(stored)
    transcript = await sent(chat("Hi", message, result(message.tool_calls[0], "ok")))
    transcript.remove(("signature", SIGNATURE))
    assert transcript[1:3] == [("assistant", "[redacted]"), ("call", "mended", "weather", {})]


@pytest.mark.parametrize("source", WIRES, ids=lambda wire: f"from-{wire.prefix}")
async def test_a_saved_history_continues_on_any_provider(source, wire, providers, server, sent):
    server.answers.append(source.answer(Reply("", CALLS, signed=True)))
    message = saved((await providers[source].complete(chat())).choice.message)
    results = [result(call, "ok") for call in message.tool_calls]

    transcript = await sent(
        chat("Hi", message, *results, ChatMessage("assistant", "Warm."), "Why?")
    )
    assert [entry[1:] for entry in transcript if entry[0] == "call"] == list(CALLS)
    assert transcript[-2:] == [("assistant", "Warm."), ("user", "Why?")]
    assert (SIGNATURE in json.dumps(server.requests[-1].body)) == (source is wire)


async def test_call_ids_are_made_legal_the_same_way_each_time(sent):
    ids = ["functions.weather:0", "functions.weather:1", "x" * 90 + "a", "x" * 90 + "b", "año 1"]
    calls = [ToolCall(call_id, "weather", {}) for call_id in ids]
    request = chat("Hi", ChatMessage("assistant", "", calls), *(result(c, "ok") for c in calls))
    transcript = await sent(request)
    assert len(transcript) == 11
    assert await sent(request) == transcript


@pytest.mark.parametrize("blank", ["", " \n"])
async def test_empty_results_and_turns_are_accepted(sent, blank):
    call = ToolCall("call_a", "weather", {})
    history = [ChatMessage("assistant", blank, [call]), result(call, blank, is_error=True)]
    transcript = await sent(chat("Hi", *history, ChatMessage("assistant", blank), "Well?"))
    kinds = [entry[0] for entry in transcript if entry != ("assistant", blank)]
    assert kinds == ["user", "call", "result", "user"]


@pytest.mark.parametrize("broken", [None, "", '{"city": "Li', "[1]", 7])
async def test_broken_arguments_in_a_history_become_an_empty_object(sent, broken):
    call = ToolCall("call_a", "weather", broken)
    transcript = await sent(chat("Hi", ChatMessage("assistant", "", [call]), result(call, "No.")))
    assert transcript[1] == ("call", "call_a", "weather", {})


async def test_a_history_with_calls_continues_without_tools(sent, server):
    call = ToolCall("call_a", "weather", {})
    history = ChatMessage("assistant", "", [call]), result(call, "ok")
    assert len(await sent(chat("Hi", *history, tools=(), tool_choice="required"))) == 3
    body = server.requests[0].body
    assert body.get("tool_choice") == ({"type": "none"} if "tools" in body else None)


async def test_media_travel_in_prompts_and_results(sent):
    pdf, jpeg = Media(b"%PDF-1.7", "application/pdf"), Media(b"\xff\xd8\xff", "Image/JPG; q=1")
    calls = [ToolCall(*call) for call in CALLS]
    transcript = await sent(
        chat(
            ChatMessage("user", "Look.", media=(jpeg, pdf)),
            ChatMessage("assistant", "", calls),
            result(calls[0], "A map.", media=(PNG,)),
            result(calls[1], "None."),
        )
    )
    assert [entry[1:] for entry in transcript if entry[0] == "media"] == [
        ("image/jpeg", jpeg.data),
        ("application/pdf", pdf.data),
        ("image/png", PNG.data),
    ]


async def test_tools_keep_their_order_and_bytes_between_turns(wire, sent, server):
    odd = {"type": "object", "properties": {"z": {"not": {}}, "a": {"const": 1}}}
    tools = [ToolSpec(name, "A tool.", odd) for name in ("zeta", "alpha", "mu")]
    await sent(chat("Hi", tools=tools))
    await sent(chat("Hi", ChatMessage("assistant", "Hello."), "Again", tools=tools))
    first, second = (request.body for request in server.requests)
    assert json.dumps(first["tools"]) == json.dumps(second["tools"])
    assert list(wire.schemas(first)) == ["zeta", "alpha", "mu"]
    assert list(wire.schemas(first)["mu"]["properties"]) == ["z", "a"]


async def test_the_token_limit_is_reported_even_after_a_call(wire, provider, server, streamed):
    server.answers.append(wire.answer(Reply("So", CALLS[:1], ending="length")))
    choice = (await ask(provider, chat(), streamed)).choice
    assert (choice.finish_reason, choice.message.content) == ("length", "So")


async def test_a_refusal_has_no_calls(wire, provider, server, streamed):
    server.answers.append(wire.answer(Reply("", CALLS, ending="refusal")))
    choice = (await ask(provider, chat(), streamed)).choice
    assert (choice.finish_reason, choice.message.tool_calls) == ("refusal", ())


async def test_an_empty_reply_is_an_empty_answer(wire, provider, server, streamed):
    server.answers.append(wire.answer(Reply()))
    assert (await ask(provider, chat(), streamed)).choice.message == ChatMessage("assistant", "")


async def test_a_stream_that_breaks_off_anywhere_gives_no_reply(wire, provider, server):
    events = wire.events(Reply("Hm.", CALLS[:1]))
    whole = event_stream(events)
    server.answers += [Answer(event_stream(events[:n])) for n in range(len(events))]
    server.answers += [Answer(whole[:-9]), Answer(whole[: len(whole) // 2], cut=True)]
    while server.answers:
        with pytest.raises(UnavailableError):
            await ask(provider, chat(), streamed=True)


async def test_an_error_inside_a_stream_is_raised(wire, provider, server):
    events = wire.events(Reply("Hm.", CALLS))[:-1]
    server.answers.append(Answer(event_stream([*events, wire.error_event()])))
    with pytest.raises(UnavailableError, match=r"^Overloaded"):
        await ask(provider, chat(), streamed=True)


async def test_a_stream_may_be_left_early(wire, provider, server, sent):
    server.answers.append(wire.answer(Reply("abcd")))
    stream = provider.stream(chat())
    assert await anext(stream) == "ab"
    await stream.aclose()
    assert await sent(chat()) == [("user", "Hi")]


async def test_errors_are_one_family_with_the_message_and_no_key(wire, provider, server, streamed):
    for status, message, kind in [
        (401, "Who is that?", AuthenticationError),
        (403, "Not for you.", AuthenticationError),
        (400, "API key not valid.", AuthenticationError),
        (429, "Slow down.", RateLimitError),
        (400, wire.too_long, ContextTooLongError),
        (413, "Too large.", ContextTooLongError),
        (400, "No such option.", BadRequestError),
        (404, "No such model.", BadRequestError),
        (500, "Our fault.", UnavailableError),
        (529, "Overloaded.", UnavailableError),
    ]:
        server.requests.clear()
        server.answers.append(Answer(wire.error(status, f"{message} Key:\x1b[0m{KEY}"), status))
        with pytest.raises(kind) as caught:
            await ask(provider, chat(), streamed)
        assert str(caught.value).startswith(f"{message} Key: [0m[secret]")
        assert caught.value.status == status
        assert KEY not in "".join(traceback.format_exception(caught.value)) + repr(provider)
        assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "7"}, 7),
        ({"retry-after": "7", "retry-after-ms": "6500"}, 6.5),
        ({"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        ({"retry-after": "nan"}, None),
    ],
)
async def test_retry_after_is_read(wire, provider, server, headers, seconds):
    server.answers.append(Answer(wire.error(429, "Slow down."), 429, headers))
    with pytest.raises(RateLimitError) as caught:
        await provider.complete(chat())
    assert caught.value.retry_after == seconds


async def test_what_is_no_reply_is_unavailable(provider, server, streamed):
    page, html = "<html>" + "Bad gateway " * 9_000, {"content-type": "text/html"}
    server.answers += [Answer(page, 502, html), Answer(page, 200, html)]
    server.answers += [Answer(body) for body in ({}, [], None, {"error": "Model is loading"})]
    while server.answers:
        with pytest.raises(UnavailableError) as caught:
            await ask(provider, chat(), streamed)
        assert len(str(caught.value)) < 2_200


async def test_a_server_that_is_down_is_named(wire):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*closed.getsockname())
        provider = wire.provider_class(base_url=f"http://{address}", api_key=KEY, default_model="m")
        with pytest.raises(UnavailableError, match=f"connection to {address} failed"):
            await provider.complete(chat())
    await provider.aclose()


async def test_an_option_that_cannot_be_sent_is_a_bad_request(provider, server):
    with pytest.raises(BadRequestError, match="cannot be sent"):
        await provider.complete(chat(temperature=object()))
    assert not server.requests


async def test_headers_and_a_timeout_are_options(provider, server, sent):
    await sent(chat(extra_headers={"x-trace": "1"}, timeout=30))
    (request,) = server.requests
    assert request.headers["x-trace"] == "1"
    assert not {"extra_headers", "timeout"} & request.body.keys()

    server.answers.append(lambda _: time.sleep(5))
    with pytest.raises(UnavailableError, match="Timeout"):
        await provider.complete(chat(timeout=0.05))
