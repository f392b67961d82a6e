"""Whatever a history holds, the request that is sent is valid."""

import random

import pytest

from ciel import Media
from ciel.runtime import ChatMessage, ToolCall
from support_models import chat, image, result
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES

pytestmark = pytest.mark.anyio

CALL = ToolCall("call_a", "weather", {})


@pytest.fixture
def sent(exchange):
    async def send(wire, *messages, **options):
        body, _ = await exchange(wire, chat(*messages, **options))
        return wire.transcript(body)

    return send


def showing(*media):
    return ChatMessage("user", "Look.", media=media)


def media_in(transcript):
    return [Media(entry[2], entry[1]) for entry in transcript if entry[0] == "media"]


def text_in(transcript):
    return " ".join(entry[-1] for entry in transcript if entry[0] in ("user", "result"))


async def test_orphans_and_system_messages_are_repaired(sent, wire):
    system = [ChatMessage("system", text) for text in ("Be brief.", "Be kind.")]
    transcript = await sent(wire, system[0], result(CALL, "Orphan."), system[1], "Hi")
    assert transcript == [("system", "Be brief.\n\nBe kind."), ("user", "Hi")]


@pytest.mark.parametrize("role", ["assistant", "system"])
async def test_the_user_has_the_first_word(sent, wire, role):
    transcript = await sent(wire, ChatMessage(role, "Welcome."))
    assert next(entry for entry in transcript if entry[0] != "system")[0] == "user"
    assert (role, "Welcome.") in transcript


async def test_empty_content_gets_a_word(sent, wire):
    transcript = await sent(wire, " ", ChatMessage("assistant", "", [CALL]), result(CALL, ""))
    assert text_in(transcript) == "(empty) (empty)"


@pytest.mark.parametrize(
    ("wire", "model", "last"),
    [
        (MESSAGES, "claude-opus-5-5", "user"),
        (MESSAGES, "claude-haiku-4-5", "assistant"),
        (MESSAGES, "claude-sonnet-4-20250514", "assistant"),
        (GEMINI, "gemini-3-flash", "user"),
        (CHAT, "mistral-small", "user"),
        (CHAT, "qwen3", "assistant"),
        (RESPONSES, "gpt-5", "assistant"),
    ],
)
async def test_only_a_model_that_takes_a_prefill_gets_one(sent, wire, model, last):
    assert (await sent(wire, "Hi", ChatMessage("assistant", "So"), model=model))[-1][0] == last


def random_history(rng):
    for number in range(rng.randint(1, 8)):
        text = rng.choice(["", " ", f"Text {number}."])
        calls = [ToolCall(rng.choice(["", "a", "b:1"]), "weather", {}) for _ in range(2)]
        media = rng.choice([(), (), (image(label="image/gif"),), (Media(b"x", "image/png"),)])
        match rng.choice(["user", "assistant", "calls", "orphan"]):
            case "calls":
                answered = rng.sample(calls, rng.randint(0, 2))
                results = [result(call, text, media=media) for call in answered]
                yield [ChatMessage("assistant", text, calls), *results]
            case "orphan":
                yield [result(CALL, text)]
            case role:
                yield [ChatMessage(role, text, media=media)]


async def test_any_history_is_valid_and_starts_the_next_request(sent, wire):
    for seed in range(25):
        history = [message for turn in random_history(random.Random(seed)) for message in turn]
        first = await sent(wire, *history, "Well?")
        second = await sent(wire, *history, "Well?", ChatMessage("assistant", "So."), "More.")
        assert first[0][0] == "user", seed
        assert all(entry[-1].strip() for entry in first if entry[0] in ("user", "result")), seed
        assert second[: len(first)] == first, seed


@pytest.mark.parametrize("label", ["image/png", "application/octet-stream", "text/plain"])
async def test_media_go_under_their_true_type(sent, wire, label):
    jpeg = image(kind="JPEG", label=label)
    assert media_in(await sent(wire, showing(jpeg))) == [Media(jpeg.data, "image/jpeg")]


@pytest.mark.parametrize(
    ("media", "note"),
    [
        (Media("\ufeffaño,1".encode(), "text/csv"), "\n\naño,1"),
        (Media(b"PK\x03", "application/zip"), "[application/zip, 3 bytes] is left out: this model"),
        (image(kind="BMP", label="image/png"), "does not take that type"),
        (Media(b"<html>404</html>", "image/png"), "not an image"),
        (Media(b"<html>404</html>", "application/pdf"), "not a PDF"),
        (Media(b"", "image/png"), "it is empty"),
    ],
)
async def test_media_that_cannot_be_sent_become_text(sent, wire, media, note):
    answered = ChatMessage("assistant", "", [CALL]), result(CALL, "A file.", media=(media,))
    transcript = await sent(wire, showing(media, image()), *answered)
    assert media_in(transcript) == [image()]
    assert text_in(transcript).count(note) == 2


async def test_anthropics_limits_on_one_image(sent):
    tall, heavy = image(1280, 9000), Media(image().data + bytes(8_000_000), "image/png")
    transcript = await sent(MESSAGES, showing(tall, heavy, image(1, 8000)))
    assert media_in(transcript) == [image(1, 8000)]
    assert "it is 1280x9000 pixels, and this model takes at most 8000" in text_in(transcript)
    assert "at most 7864320 bytes" in text_in(transcript)
    assert media_in(await sent(RESPONSES, showing(tall))) == [tall]


@pytest.mark.parametrize(("side", "most"), [(2000, 100), (2001, 20)])
async def test_the_older_half_of_too_many_images_leaves_at_once(sent, side, most):
    images = [image(side, 1, shade=shade) for shade in range(most + 5)]
    assert media_in(await sent(MESSAGES, *map(showing, images[:most]))) == images[:most]
    first = await sent(MESSAGES, *map(showing, images[: most + 1]))
    later = await sent(MESSAGES, *map(showing, images))
    assert media_in(later) == images[most // 2 :]
    assert later[: len(first)] == first
    assert text_in(later).count("the oldest are dropped") == most // 2


async def test_media_that_would_overfill_a_request_make_room_for_the_newest(sent):
    files = [Media(b"%PDF-" + bytes([n]) * 12_000_000, "application/pdf") for n in range(2)]
    assert media_in(await sent(MESSAGES, *map(showing, files))) == files[1:]


async def test_a_stored_conversation_is_valid_everywhere(wire, exchange):
    first, repeated = (ToolCall(id, "weather", {"city": "Lima"}) for id in ("call_a", "call_b"))
    ours = {"from_ciel": True, "of_a_later_release": {"part": 7}}
    history = [
        ChatMessage("user", "A summary.", extra=ours),
        "Weather?",
        ChatMessage("assistant", "", [first], extra=ours),
        result(first, "It waits.", extra={"pending": ["p1"], "error_kind": "approval_pending"}),
        "Are you there?",
        ChatMessage("assistant", "Yes."),
        ChatMessage("user", "It was approved.", extra=ours),
        ChatMessage("assistant", "", [repeated], extra={"repeats_calls": {"call_b": "call_a"}}),
        result(repeated, "21 °C"),
    ]
    body, _ = await exchange(wire, chat(*history))
    assert wire.transcript(body) == [
        ("user", "A summary."),
        ("user", "Weather?"),
        ("call", "call_a", "weather", {"city": "Lima"}),
        ("result", "call_a", "It waits."),
        ("user", "Are you there?"),
        ("assistant", "Yes."),
        ("user", "It was approved."),
        ("call", "call_b", "weather", {"city": "Lima"}),
        ("result", "call_b", "21 °C"),
    ]
    assert not any(key in str(body) for key in (*ours, "pending", "error_kind", "repeats_calls"))
