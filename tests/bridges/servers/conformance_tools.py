"""The tools that the official conformance suite expects of a server."""

import asyncio
import base64

import ciel
from ciel.runtime import Tool, ToolSpec

PIXEL = ciel.Media(
    base64.b64decode(
        "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8DwHwAFBQIAX8jx0gAAAABJRU5ErkJggg=="
    ),
    "image/png",
)
DOCUMENT = ciel.Media(b'{"test": "data"}', "application/json")


@ciel.tool
def test_simple_text() -> str:
    """Answer with text."""
    return "This is a simple text response for testing."


@ciel.tool
def test_image_content() -> ciel.Media:
    """Answer with an image."""
    return PIXEL


@ciel.tool
def test_audio_content() -> ciel.Media:
    """Answer with a sound."""
    return ciel.Media(b"RIFF\x04\0\0\0WAVE", "audio/wav")


@ciel.tool
def test_embedded_resource() -> ciel.Media:
    """Answer with a file."""
    return DOCUMENT


@ciel.tool
def test_multiple_content_types():
    """Answer with text, an image and a file."""
    return ["Several kinds of content:", PIXEL, DOCUMENT]


@ciel.tool
def test_error_handling() -> str:
    """Fail."""
    raise ciel.ToolError("This tool always fails.")


@ciel.tool
async def test_tool_with_progress(ctx: ciel.Context) -> str:
    """Report progress three times."""
    for done in (0, 50, 100):
        ctx.progress(done, 100)
        await asyncio.sleep(0.05)
    return "Done."


ADDRESS = {"type": "object", "properties": {"street": {"type": "string"}}}
schema_tool = Tool(
    ToolSpec(
        "json_schema_2020_12_tool",
        "Takes a schema with the keywords of 2020-12.",
        {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            "type": "object",
            "$defs": {"address": ADDRESS},
            "properties": {"name": {"type": "string"}, "address": {"$ref": "#/$defs/address"}},
            "additionalProperties": False,
        },
    ),
    lambda arguments: arguments,
)
