"""Images that a model generates, and the sources that it cites, come in one shape."""

import base64
import json

import pytest

from support_models import Answer, chat, event_stream, image, saved
from support_wires import CHAT, GEMINI, MESSAGES, RESPONSES, SIGNATURE, WIRES, Reply, camel, chunks

pytestmark = pytest.mark.anyio

PICTURE = image(kind="JPEG", shade=251)
DATA = base64.b64encode(PICTURE.data).decode()
IMAGE_URL = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{DATA}"}}
BLOB = {"inlineData": {"mimeType": "image/jpeg", "data": DATA}, "thoughtSignature": SIGNATURE}
GENERATION = [
    {"type": "reasoning", "id": "rs_1", "encrypted_content": SIGNATURE},
    {"type": "image_generation_call", "id": "ig_1", "status": "completed", "result": DATA},
]

FIRST, SECOND, URL = "Añó. ", "It is warm.", "https://weather.test/lima"
CITED = {"url": URL, "title": "Lima", "start": 5, "end": 16}
SPAN = {"url": URL, "title": "Lima", "start_index": 5, "end_index": 16}
ANNOTATIONS = [{"type": "url_citation", "url_citation": SPAN}]


def completion(beside=None, **message):
    return Answer({"choices": [{"message": message}], **(beside or {})})


def candidate(*parts, **fields):
    return {"candidates": [{"content": {"parts": parts}, **fields}]}


@pytest.mark.parametrize(
    ("source", "answer"),
    [
        (CHAT, completion(images=[IMAGE_URL])),
        (CHAT, completion(content=[IMAGE_URL])),
        (CHAT, chunks({"images": [IMAGE_URL]})),
        (RESPONSES, Answer({"output": GENERATION})),
        (GEMINI, Answer(candidate(BLOB, finishReason="STOP"))),
        (GEMINI, Answer(event_stream([candidate(BLOB), candidate(finishReason="STOP")]))),
    ],
)
async def test_a_generated_image_is_media_that_any_model_then_sees(exchange, source, answer):
    _, choice = await exchange(source, chat(), answer)
    assert choice.message.media == (PICTURE,)
    assert DATA not in json.dumps(choice.message.extra)
    for wire in WIRES:
        body, _ = await exchange(wire, chat("Draw.", saved(choice.message), "Brighter."))
        assert wire.transcript(body).count(("media", "image/jpeg", PICTURE.data)) == 1
        if wire is source is GEMINI:
            (part,) = camel(body)["contents"][1]["parts"]
            assert part["thoughtSignature"] == SIGNATURE
        if wire is RESPONSES:
            assert not any("id" in item for item in body["input"])


def anthropic_stream():
    citation = {"type": "web_search_result_location", "url": URL, "title": "Lima"}
    start, *first = MESSAGES.events(Reply(FIRST))[:-2]
    second = [{**e, "index": 1} if "index" in e else e for e in MESSAGES.events(Reply(SECOND))[1:]]
    delta = {"type": "citations_delta", "citation": citation}
    second.insert(1, {"type": "content_block_delta", "index": 1, "delta": delta})
    return Answer(event_stream([start, *first, *second]))


def responses_output():
    annotation = {"type": "url_citation", **SPAN, "start_index": 0, "end_index": 11}
    parts = [{"text": FIRST}, {"text": SECOND, "annotations": [annotation]}]
    content = [{"type": "output_text", **part} for part in parts]
    return Answer({"output": [{"type": "message", "content": content}]})


def gemini_stream():
    sources = {"groundingChunks": [{"web": {"uri": URL, "title": "Lima"}}]}
    support = {"segment": {"startIndex": 7, "endIndex": 18}, "groundingChunkIndices": [0]}
    supports = {"groundingSupports": [support]}
    first = candidate({"text": FIRST}, groundingMetadata=sources)
    last = candidate({"text": SECOND}, groundingMetadata=supports, finishReason="STOP")
    return Answer(event_stream([first, last]))


@pytest.mark.parametrize(
    ("wire", "answer", "expected"),
    [
        (CHAT, completion(content=FIRST + SECOND, annotations=ANNOTATIONS), CITED),
        (CHAT, chunks({"content": FIRST + SECOND}, {"annotations": ANNOTATIONS}), CITED),
        (CHAT, completion({"citations": [URL]}, content=FIRST + SECOND), {"url": URL}),
        (RESPONSES, responses_output(), CITED),
        (MESSAGES, anthropic_stream(), CITED),
        (GEMINI, gemini_stream(), CITED),
    ],
)
async def test_citations_have_one_shape(exchange, wire, answer, expected):
    _, choice = await exchange(wire, chat(), answer)
    assert choice.message.content == FIRST + SECOND
    assert saved(choice.message).extra["citations"] == [expected]
