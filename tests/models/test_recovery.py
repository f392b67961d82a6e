"""After a refusal that a vendor's rule explains, the request goes again without its cause."""

import base64
import json

import pytest

import ciel
from ciel.providers import ProviderError
from ciel.runtime import ChatMessage, ToolCall
from support_models import KEY, Answer, ask, chat, event_stream, image, result, saved
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, SIGNATURE, Reply

pytestmark = pytest.mark.anyio

OLD, GOOD, BAD = (image(shade=shade) for shade in (1, 2, 3))
CALL = ToolCall("call_a", "weather", {})


def media_of(wire, body):
    return [ciel.Media(e[2], e[1]) for e in wire.transcript(body) if e[0] == "media"]


def with_images(*new):
    earlier = ChatMessage("user", "Look.", media=(OLD,)), ChatMessage("assistant", "", [CALL])
    return [*earlier, result(CALL, "A map.", media=new)]


async def test_a_refused_image_becomes_a_note_for_good(wire, refuse, fresh, server, streamed):
    refuse(wire, lambda body: BAD in media_of(wire, body) and f"Could not process image. {KEY}")
    reply = await ask(fresh(wire), chat(*with_images(BAD)), streamed)
    later = ChatMessage("user", "And this?", media=(GOOD,))
    await ask(fresh(wire), chat(*with_images(BAD), saved(reply.choice.message), later), streamed)

    _, retried, resumed = (request.body for request in server.requests)
    assert (media_of(wire, retried), media_of(wire, resumed)) == ([OLD], [OLD, GOOD])
    assert "refused it. Could not process image. [secret]" in json.dumps(retried)
    assert wire.transcript(resumed)[:-3] == wire.transcript(retried)


async def test_an_image_that_was_left_out_on_a_guess_can_be_attached_again(refuse, fresh, server):
    refuse(MESSAGES, lambda body: BAD in media_of(MESSAGES, body) and "Could not process image.")
    reply = await ask(fresh(MESSAGES), chat(*with_images(GOOD, BAD)))
    later = saved(reply.choice.message), ChatMessage("user", "This one.", media=(GOOD,))
    await ask(fresh(MESSAGES), chat(*with_images(GOOD, BAD), *later))
    assert [media_of(MESSAGES, sent.body) for sent in server.requests[1:]] == [[OLD], [OLD, GOOD]]


async def test_media_are_the_last_suspect_of_an_unexplained_refusal(refuse, fresh, server):
    refuse(CHAT, lambda body: BAD in media_of(CHAT, body) and "unsupported content[].type")
    await ask(fresh(CHAT), chat(*with_images(BAD)))
    assert media_of(CHAT, server.requests[1].body) == [OLD]


async def test_an_error_with_an_image_is_not_flagged_for_anthropic(refuse, fresh, server):
    refuse(MESSAGES, lambda body: None)
    failed = ChatMessage("tool", "Error: No.", tool_call_id=CALL.id, media=(GOOD,), is_error=True)
    await ask(fresh(MESSAGES), chat(*with_images()[:2], failed))
    (block,) = server.requests[0].body["messages"][2]["content"]
    assert (block["is_error"], len(block["content"])) == (False, 2)


async def test_the_images_that_the_server_points_at_are_left_out_alone(refuse, fresh, server):
    def reason(body):
        for index, block in enumerate(body["messages"][2]["content"][0]["content"]):
            if "source" in block and base64.b64decode(block["source"]["data"]) != GOOD.data:
                return f"messages.2.content.0.tool_result.content.{index}.image: It is corrupt."
        return None

    refuse(MESSAGES, reason)
    await ask(fresh(MESSAGES), chat(*with_images(BAD, GOOD)))
    assert media_of(MESSAGES, server.requests[1].body) == [OLD, GOOD]

    refuse(MESSAGES, lambda body: len(media_of(MESSAGES, body)) > 1 and reason(body))
    await ask(fresh(MESSAGES), chat(*with_images(*(image(shade=9 + n) for n in range(15)))))
    assert media_of(MESSAGES, server.requests[-1].body) == [OLD]


@pytest.mark.parametrize("message", ["This image is not supported.", "We don't support image/gif."])
async def test_one_unsupported_image_does_not_stand_for_all(refuse, fresh, server, message):
    refuse(CHAT, lambda body: BAD in media_of(CHAT, body) and message)
    await ask(fresh(CHAT), chat(*with_images(BAD)))
    assert media_of(CHAT, server.requests[1].body) == [OLD]


async def test_an_image_that_was_once_accepted_can_be_the_cause(wire, refuse, fresh, server):
    refuse(wire, lambda body: OLD in media_of(wire, body) and "Invalid image.")
    assert (await ask(fresh(wire), chat(*with_images(GOOD)))).choice.message.content == "Fine."
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("status", "message"), [(413, "Too large."), (400, "At most 1 image(s) may be provided.")]
)
async def test_a_full_request_keeps_its_newest_media(wire, refuse, fresh, server, status, message):
    refuse(wire, lambda body: len(media_of(wire, body)) > 1 and message, status)
    await ask(fresh(wire), chat(*with_images(GOOD)))
    assert media_of(wire, server.requests[1].body) == [GOOD]


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (400, "Invalid content type. image_url is only supported by certain models."),
        (400, "unknown variant `image_url`, expected `text`"),
        (404, "No endpoints found that support image input"),
        (500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_a_model_without_vision_gets_no_more_images(refuse, fresh, server, status, message):
    refuse(CHAT, lambda body: media_of(CHAT, body) and message, status)
    reply = await ask(fresh(CHAT), chat(*with_images(BAD)))
    later = ChatMessage("user", "And this?", media=(GOOD,))
    history = [*with_images(BAD), saved(reply.choice.message), later]
    await ask(fresh(CHAT), chat(*history))
    assert len(server.requests) == 3

    refuse(CHAT, lambda _: None)
    await ask(fresh(CHAT), chat(*history, model="one-with-vision"))
    assert media_of(CHAT, server.requests[0].body) == [OLD, BAD, GOOD]


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (MESSAGES, "messages.1.content.0: Invalid `signature` in `thinking` block"),
        (RESPONSES, "The encrypted content for item rs_1 could not be verified."),
        (GEMINI, "Corrupted thought signature."),
        (CHAT, "messages.1: property 'reasoning_content' is unsupported"),
    ],
)
async def test_refused_reasoning_is_left_out_for_good(
    refuse, fresh, server, streamed, wire, message
):
    refuse(wire, lambda _: None, reply=Reply("", [("call_a", "weather", {})], signed=True))
    history = ["Hi", (await ask(fresh(wire), chat())).choice.message, result(CALL, "ok")]
    refuse(wire, lambda body: ("signature", SIGNATURE) in wire.transcript(body) and message)
    reply = await ask(fresh(wire), chat(*history), streamed)
    await ask(fresh(wire), chat(*history, saved(reply.choice.message), "More."), streamed)
    assert len(server.requests) == 3
    assert ("call", "call_a", "weather", {}) in wire.transcript(server.requests[-1].body)


@pytest.mark.parametrize(
    ("wire", "field", "message"),
    [
        (MESSAGES, "cache_control", "cache_control: Extra inputs are not permitted"),
        (RESPONSES, "include", "Encrypted content is not supported with this model."),
        (CHAT, "stream_options", "Unrecognized request argument supplied: stream_options"),
        (CHAT, "max_tokens", "'max_tokens' is not supported. Use 'max_completion_tokens' instead."),
    ],
)
async def test_a_default_that_a_server_rejects_is_dropped(
    refuse, fresh, server, wire, field, message
):
    refuse(wire, lambda body: field in body and message)
    provider = fresh(wire)
    await ask(provider, chat(max_tokens=9), streamed=True)
    other = await ask(provider, chat("Another run.", max_tokens=9), streamed=True)
    resumed = chat("Another run.", saved(other.choice.message), "More.", max_tokens=9)
    await ask(fresh(wire), resumed, streamed=True)
    assert [field in request.body for request in server.requests] == [True, False, False, False]


async def test_one_conversations_trouble_does_not_cost_the_others_their_cache(
    refuse, fresh, server
):
    message = "A maximum of 4 blocks with cache_control may be provided."
    refuse(MESSAGES, lambda body: "cache_control" in body and "metadata" in body and message)
    provider = fresh(MESSAGES)
    await ask(provider, chat(metadata={}))
    await ask(provider, chat())
    assert ["cache_control" in request.body for request in server.requests] == [True, False, True]


@pytest.mark.parametrize(
    ("message", "cap", "holds_for_all"),
    [
        ("max_tokens: 32000 > 4096, which is the maximum allowed number of tokens", 4096, True),
        (
            "input length and `max_tokens` exceed context limit: 188240 + 32000 > 200000",
            8192,
            False,
        ),
    ],
)
async def test_the_default_max_tokens_gives_way(refuse, fresh, server, message, cap, holds_for_all):
    refuse(MESSAGES, lambda body: body["max_tokens"] > cap and message)
    provider = fresh(MESSAGES)
    reply = await ask(provider, chat())
    await ask(fresh(MESSAGES), chat("Hi", saved(reply.choice.message), "More."))
    await ask(provider, chat())
    limits = [request.body["max_tokens"] for request in server.requests]
    assert limits[:4] == [32_000, cap, cap, cap if holds_for_all else 32_000]


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, "Streaming is not supported."), (403, "No bedrock:InvokeModelWithResponseStream.")],
)
async def test_a_server_that_refuses_streams_still_answers(refuse, fresh, status, message):
    refuse(MESSAGES, lambda body: body.get("stream") and message, status)
    assert (await ask(fresh(MESSAGES), chat())).choice.message.content == "Fine."


@pytest.mark.parametrize(
    ("message", "is_refused", "roles"),
    [
        ("System role not supported", lambda r: "system" in r, "user assistant"),
        ("Conversation roles must alternate", lambda r: "user user" in r, "system user assistant"),
        (
            "This model does not support assistant message prefill.",
            lambda roles: roles.endswith("assistant"),
            "system user user assistant user",
        ),
    ],
)
async def test_a_templates_rule_for_roles_is_met(refuse, fresh, server, message, is_refused, roles):
    def roles_of(body):
        return " ".join(message["role"] for message in body["messages"])

    refuse(CHAT, lambda body: is_refused(roles_of(body)) and message)
    history = ChatMessage("system", "One."), "Two.", "Three.", ChatMessage("assistant", "Four.")
    await ask(fresh(CHAT), chat(*history))
    body = server.requests[1].body
    assert roles_of(body) == roles
    assert " ".join(m["content"] for m in body["messages"]).split()[:4] == [
        *("One.", "Two.", "Three.", "Four.")
    ]


async def test_thinking_is_off_only_amid_calls_that_began_without_it(refuse, fresh, server):
    message = "messages.1.content.0.type: Expected `thinking` or `redacted_thinking`."
    refuse(MESSAGES, lambda body: "thinking" in body and len(body["messages"]) == 3 and message)
    history = ["Hi", ChatMessage("assistant", "", [CALL]), result(CALL, "ok")]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    reply = await ask(fresh(MESSAGES), chat(*history, thinking=thinking))
    await ask(fresh(MESSAGES), chat(*history, reply.choice.message, "More.", thinking=thinking))
    assert ["thinking" in request.body for request in server.requests] == [True, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": 9}, "temperature: must be at most 1"),
        ({"cache_control": {"type": "ephemeral"}}, "cache_control: Extra inputs"),
        ({"max_tokens": 99_000}, "max_tokens. exceed context limit"),
    ],
)
async def test_the_hosts_own_options_are_never_dropped(refuse, fresh, server, options, message):
    refuse(MESSAGES, lambda _: message)
    with pytest.raises(ProviderError, match=message):
        await ask(fresh(MESSAGES), chat(*with_images(GOOD), **options))
    assert len(server.requests) == 1


async def test_a_remedy_that_did_not_help_is_withdrawn(refuse, fresh, server):
    message = "Invalid image. The request was: {'cache_control': ...}"
    refuse(MESSAGES, lambda body: BAD in media_of(MESSAGES, body) and message)
    await ask(fresh(MESSAGES), chat(*with_images(BAD)))
    assert ["cache_control" in request.body for request in server.requests] == [True, False, True]


async def test_a_refusal_inside_a_stream_is_remedied_until_text_is_shown(fresh, server):
    error = {"type": "error", "code": "invalid_image", "message": "The image is invalid."}
    server.answers += [Answer(event_stream([error])), RESPONSES.answer(Reply("Fine."))]
    reply = await ask(fresh(RESPONSES), chat(*with_images(BAD)), streamed=True)
    assert reply.choice.message.content == "Fine."

    server.answers.append(Answer(event_stream([RESPONSES.events(Reply("Hm."))[0], error])))
    with pytest.raises(ProviderError, match="image is invalid"):
        await ask(fresh(RESPONSES), chat(*with_images(BAD)), streamed=True)
    assert len(server.requests) == 3


@pytest.mark.parametrize("fields", [{"media": 7}, {"media": {"image": 7}}, {"loaded": 7}, None])
async def test_a_mangled_record_does_no_harm(refuse, fresh, fields):
    refuse(MESSAGES, lambda _: None)
    record = fields and {"api": "anthropic", "model": "m-1", **fields}
    earlier = ChatMessage("assistant", "Hello.", extra={"adjustments": record})
    reply = await ask(fresh(MESSAGES), chat("Hi", earlier, *with_images(GOOD)))
    assert reply.choice.message.content == "Fine."
