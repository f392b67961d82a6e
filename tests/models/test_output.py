"""Typed answers: in the vendor's own form where that works beside tools, and else as a tool."""

import json

import attrs
import pydantic
import pytest

from ciel.providers import BadRequestError, ContextTooLongError
from ciel.runtime import ChatMessage, ToolCall, ToolSearch, ToolSpec
from support_models import CITY, WEATHER, ask, chat, result, saved
from support_wires import CHAT, GEMINI, MESSAGES, MODELS, RESPONSES, Reply

pytestmark = pytest.mark.anyio

CALL = ToolCall("call_a", "weather", {"city": "Lima"})


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def holding(kind):
    return pydantic.create_model("Answer", result=(kind, ...)).model_json_schema()


def with_fields(number, kind, default):
    fields = {f"f{n}": (kind, default) for n in range(number)}
    return pydantic.create_model("Answer", **fields).model_json_schema()


def typed(*messages, schema=CITY, **more):
    return attrs.evolve(chat(*messages, **more), output=ToolSpec("final_answer", "Ends.", schema))


async def test_the_schema_goes_beside_the_tools(wire, vendors, refuse, server, streamed):
    refuse(wire, lambda _: None, reply=Reply('{"city": "Lima"}'))
    provider = vendors(wire)
    assert provider.supports_output(typed())
    assert not provider.supports_output(chat())
    reply = await ask(provider, typed(), streamed)
    (body,) = (request.body for request in server.requests)
    assert wire.output_schema(body)["properties"] == CITY["properties"]
    assert (list(wire.schemas(body)), wire.transcript(body)) == (["weather"], [("user", "Hi")])
    assert json.loads(reply.choice.message.content) == {"city": "Lima"}


@pytest.mark.parametrize(
    ("schema", "takers"),
    [
        (holding(int | str | None), {CHAT, RESPONSES, MESSAGES, GEMINI}),
        (Tree.model_json_schema(), {CHAT, RESPONSES}),
        (holding(dict[str, int]), {GEMINI}),
        (holding(tuple[int, str]), set()),
        (holding(dict), set()),
        (holding(object), set()),
        ({"type": "object"}, set()),
        ({"type": "object", "patternProperties": {"^a": {"type": "string"}}}, set()),
        (with_fields(24, int, 0), {CHAT, RESPONSES, MESSAGES, GEMINI}),
        (with_fields(25, int, 0), {CHAT, RESPONSES, GEMINI}),
        (with_fields(17, int | None, ...), {CHAT, RESPONSES, GEMINI}),
    ],
)
async def test_a_vendor_takes_only_what_its_grammar_can_say(vendors, schema, takers):
    assert {w for w in MODELS if vendors(w).supports_output(typed(schema=schema))} == takers


@pytest.mark.parametrize(
    ("wire", "model", "options", "alone", "beside_tools"),
    [
        (RESPONSES, "gpt-4o-mini", {}, True, True),
        (CHAT, "gpt-4-turbo", {}, False, False),
        (CHAT, "gpt-4o-2024-05-13", {}, False, False),
        (CHAT, "gpt-5", {"response_format": {"type": "json_object"}}, False, False),
        (RESPONSES, "gpt-5", {"extra_body": {"text": {"format": {"type": "text"}}}}, False, False),
        (MESSAGES, "us.anthropic.claude-opus-5", {}, True, True),
        (MESSAGES, "claude-sonnet-4-20250514", {}, False, False),
        (MESSAGES, "deepseek-chat", {}, False, False),
        (MESSAGES, "claude-opus-5", {"output_config": {"format": {"a": 1}}}, False, False),
        (GEMINI, "gemini-2.5-flash", {}, True, False),
        (GEMINI, "gemini-3-pro", {"tool_choice": "required"}, True, False),
        (GEMINI, "gemini-3-pro-image", {}, False, False),
        (GEMINI, "gemma-3-27b-it", {}, False, False),
        (GEMINI, "gemini-3-pro", {"response_mime_type": "text/plain"}, False, False),
    ],
)
async def test_the_model_and_options_decide_too(vendors, wire, model, options, alone, beside_tools):
    provider = vendors(wire)
    assert provider.supports_output(typed(model=model, tools=(), **options)) is alone
    assert provider.supports_output(typed(model=model, **options)) is beside_tools


@pytest.mark.parametrize("wire", [CHAT, RESPONSES], ids=["chat", "responses"])
async def test_another_servers_grammar_never_stands_beside_tools(wire, fresh, refuse, server):
    refuse(wire, lambda _: None)
    provider = fresh(wire, default_model="gpt-5")
    assert not provider.supports_output(typed())
    assert provider.supports_output(typed(tool_choice="none"))
    await ask(provider, typed())
    await ask(provider, typed(ChatMessage("system", "Be brief."), "Hi", tools=()))

    beside, alone = (request.body for request in server.requests)
    assert list(wire.schemas(beside)) == ["weather", "final_answer"]
    assert (wire.output_schema(beside), wire.schemas(alone)) == (None, {})
    assert wire.output_schema(alone)["required"] == ["city"]
    (_, instructions), _ = wire.transcript(alone)
    assert instructions.startswith("Be brief.")
    assert json.dumps(CITY) in instructions


async def test_deepseek_is_not_asked_for_a_schema(server):
    provider = CHAT.provider_at("api.deepseek.com", server, "deepseek-chat")
    assert not provider.supports_output(typed(tools=()))


@pytest.mark.parametrize(
    ("wire", "name", "value"),
    [(RESPONSES, "text", {"verbosity": "low"}), (MESSAGES, "output_config", {"effort": "low"})],
)
async def test_the_hosts_options_beside_the_format_stay(vendors, refuse, server, wire, name, value):
    refuse(wire, lambda _: None)
    await ask(vendors(wire), typed(**{name: value}))
    assert server.requests[0].body[name].keys() == {*value, "format"}
    assert "format" not in value


async def test_claude_is_not_asked_to_continue_a_typed_answer(vendors, refuse, server):
    refuse(MESSAGES, lambda _: None)
    await ask(vendors(MESSAGES), typed("Hi", ChatMessage("assistant", "So")))
    assert MESSAGES.transcript(server.requests[0].body)[-1] == ("user", "Continue.")


@pytest.mark.parametrize(
    ("wire", "message", "holds_for_all"),
    [
        (CHAT, "'response_format' of type 'json_schema' is not supported with this model.", True),
        (RESPONSES, "Invalid schema for response_format 'final_answer': not permitted.", False),
        (MESSAGES, "output_config: Extra inputs are not permitted", True),
        (MESSAGES, "Schema is too complex for compilation.", False),
        (GEMINI, "Function calling with a response mime type: 'a/json' is unsupported", True),
        (GEMINI, "Request contains an invalid argument.", False),
    ],
)
async def test_a_refused_form_becomes_a_tool(vendors, refuse, server, wire, message, holds_for_all):
    refuse(wire, lambda body: wire.output_schema(body) and message)
    provider = vendors(wire)
    reply = await ask(provider, typed())
    await ask(vendors(wire), typed("Hi", saved(reply.choice.message), "More."))
    offered = [list(wire.schemas(request.body)) for request in server.requests]
    assert offered == [["weather"], ["weather", "final_answer"], ["weather", "final_answer"]]
    assert provider.supports_output(typed()) is not holds_for_all


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ("temperature: must be at most 1", BadRequestError),
        ("Over the context length, with 9 in the response_format schemas.", ContextTooLongError),
    ],
)
async def test_another_cause_is_not_blamed_on_the_form(vendors, refuse, server, message, error):
    refuse(CHAT, lambda _: message)
    with pytest.raises(error):
        await ask(vendors(CHAT), typed(temperature=9))
    assert len(server.requests) == 1


@pytest.mark.parametrize("wire", [MESSAGES, RESPONSES], ids=["anthropic", "openai"])
async def test_the_answers_tool_is_never_deferred(wire, vendors, refuse, server):
    refuse(wire, lambda _: None)
    search = ToolSearch("search_tools", (WEATHER, ToolSpec("other")))
    tools = ToolSpec("search_tools"), WEATHER, ToolSpec("final_answer", "Ends.", CITY)
    request = attrs.evolve(chat(tools=tools, defer_tools=True), search=search)
    reply = await ask(vendors(wire), request)
    later = (*request.messages, saved(reply.choice.message), ChatMessage("user", "More."))
    await ask(vendors(wire), attrs.evolve(request, messages=later))
    for sent in server.requests:
        shown = {tool["name"] for tool in sent.body["tools"] if not tool.get("defer_loading")}
        assert shown == {"search_tools", "weather", "final_answer"}


@pytest.mark.parametrize(("is_ours", "choice"), [(True, "auto"), (False, "required")])
async def test_a_correction_does_not_force_another_call(fresh, refuse, server, is_ours, choice):
    refuse(CHAT, lambda _: None)
    called = "Hi", ChatMessage("assistant", "", [CALL]), result(CALL, "21 °C")
    again = ChatMessage("user", "Not valid.", extra={"from_ciel": True} if is_ours else {})
    request = chat(*called, ChatMessage("assistant", "{}"), again, tool_choice="required")
    await ask(fresh(CHAT), request)
    assert server.requests[0].body["tool_choice"] == choice
