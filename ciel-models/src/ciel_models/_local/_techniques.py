"""Ways to ask a small model. In each, the model decides whether to call a tool, and which."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any, cast

import attrs

from ciel.providers import ChatProvider, map_schema
from ciel.runtime import (
    ChatChoice,
    ChatMessage,
    ChatRequest,
    ChatResponse,
    ToolCall,
    ToolSpec,
    Usage,
)
from ciel_models._messages import Piece, count
from ciel_models._output import may_call_tools
from ciel_models._repair import with_user_messages_joined

Reply = AsyncGenerator[Piece, None]
Technique = Callable[[ChatProvider, ChatRequest], Reply]

_CALL_TOKEN = 100270  # <tool_call>, in the default model's vocabulary
_SURE = 3.0  # in logits: twenty times as likely as the best other token
_DIRECT_ANSWER = (
    ChatMessage("user", "What is the largest planet?"),
    ChatMessage("assistant", "Jupiter is the largest planet."),
)
_HOW_TO_CHOOSE = """\
You choose the tool that answers the user's question. The tools:
{tools}
Reply with {{"tool": NAME, "arguments": {{...}}}}, or with {{"tool": null}} if none is needed."""
_CHOICES = (
    ChatMessage("user", "What time is it in Tokyo?"),
    ChatMessage("assistant", '{"tool": "clock", "arguments": {"place": "Tokyo"}}'),
    ChatMessage("user", "What is the largest planet?"),
    ChatMessage("assistant", '{"tool": null}'),
)


async def native(chat: ChatProvider, request: ChatRequest, spent: Usage | None = None) -> Reply:
    """Leave tools to the model's own chat template."""
    async with aclosing(cast(Reply, chat.stream(request))) as pieces:
        async for piece in pieces:
            if spent and isinstance(piece, ChatResponse):
                piece = attrs.evolve(piece, usage=piece.usage + spent)
            yield piece


async def coached(chat: ChatProvider, request: ChatRequest) -> Reply:
    """For the default model, which bends any question towards the tools that it is shown.

    An example of a direct answer cures that, but costs some needed calls. So the example is shown
    only when the model's first token says that it is not sure of a call.
    """
    spent = None
    if _awaits_choice(request):
        handicap = {"logit_bias": {str(_CALL_TOKEN): -_SURE}, "max_tokens": 1, "temperature": 0}
        options = {**handicap, "timeout": request.options.get("timeout")}
        first = await chat.complete(attrs.evolve(request, options=options))
        spent = first.usage
        if first.choice.message.content.strip() not in ("", "<tool_call>"):
            instructions, talk = _split(request.messages)
            request = attrs.evolve(request, messages=(*instructions, *_DIRECT_ANSWER, *talk))
    async with aclosing(native(chat, request, spent)) as pieces:
        async for piece in pieces:
            yield piece


async def prompted(chat: ChatProvider, request: ChatRequest) -> Reply:
    """For a chat template that drops tools: one choice under a grammar, then a plain answer.

    The answer is asked for without tools, as such models would repeat their call.
    """
    spent = None
    if _awaits_choice(request):
        choice = await chat.complete(_choosing(request))
        if call := _chosen(choice):
            reason = "length" if choice.choice.finish_reason == "length" else "tool_calls"
            yield attrs.evolve(
                choice, choice=ChatChoice(ChatMessage("assistant", "", call), reason)
            )
            return
        spent = choice.usage
    plain = attrs.evolve(request, messages=_without_calls(request.messages), tools=())
    async with aclosing(native(chat, plain, spent)) as pieces:
        async for piece in pieces:
            yield piece


async def typed(ask: Technique, chat: ChatProvider, request: ChatRequest) -> Reply:
    """For a typed answer. Its grammar rules calls out, so the model first gets a turn without it.

    If that turn makes no call, its text is dropped. The two replies share `max_tokens`.
    """
    spent, options = None, dict(request.options)
    if may_call_tools(request) and not _corrects_answer(request.messages):
        limit = count(options, "max_tokens")
        half = {"max_tokens": (limit + 1) // 2} if limit > 0 else {}
        free = attrs.evolve(request, output=None, options=options | half)
        async with aclosing(ask(chat, free)) as pieces:
            async for piece in pieces:
                if isinstance(piece, ChatResponse):
                    reply = piece
                elif not isinstance(piece, str):
                    yield piece
        if reply.choice.message.tool_calls:
            if reply.choice.message.content:
                yield reply.choice.message.content
            yield reply
            return
        spent = reply.usage
        if half:
            options["max_tokens"] = max(limit - spent.output_tokens, 1)
    messages = _without_calls(request.messages)
    answer = attrs.evolve(request, messages=messages, tools=(), options=options)
    async with aclosing(native(chat, answer, spent)) as pieces:
        async for piece in pieces:
            yield piece


def _corrects_answer(messages: tuple[ChatMessage, ...]) -> bool:
    """Tell whether Ciel has sent an answer back. Offered tools then, a model repeats its calls."""
    if len(messages) < 2 or not messages[-1].extra.get("from_ciel"):
        return False
    return messages[-2].role == "assistant" and messages[-2].content.lstrip().startswith("{")


def forced_tools(request: ChatRequest) -> tuple[ToolSpec, ...]:
    """The tools of which `tool_choice` demands one in this turn, if it does."""
    choice = request.options.get("tool_choice")
    if not isinstance(choice, str) or choice in ("", "auto") or not _awaits_choice(request):
        return ()
    if choice in ("required", "any"):
        return request.tools
    return tuple(tool for tool in request.tools if tool.name == ToolSpec(choice).wire_name)


def _awaits_choice(request: ChatRequest) -> bool:
    asked = bool(request.messages) and request.messages[-1].role == "user"
    return asked and bool(request.tools) and request.options.get("tool_choice") != "none"


def _split(messages: tuple[ChatMessage, ...]) -> tuple[tuple[ChatMessage, ...], ...]:
    """The instructions, if there are any, and the rest."""
    cut = int(messages[0].role == "system")
    return messages[:cut], messages[cut:]


def _choosing(request: ChatRequest) -> ChatRequest:
    forced = forced_tools(request)
    tools = forced or request.tools
    listing = "\n".join(
        json.dumps(attrs.asdict(tool, recurse=False), ensure_ascii=False) for tool in tools
    )
    instructions, talk = _split(_without_calls(request.messages))
    system = "\n\n".join([*(m.content for m in instructions), _HOW_TO_CHOOSE.format(tools=listing)])
    calls = [_call_schema(position, tool) for position, tool in enumerate(tools)]
    schema = {"anyOf": calls if forced else [*calls, _exactly(tool=None)]}
    grammar = {"type": "json_schema", "json_schema": {"name": "choice", "schema": schema}}
    return ChatRequest(
        (ChatMessage("system", system), *_CHOICES, *talk),
        options={**request.options, "temperature": 0, "response_format": grammar},
    )


def _call_schema(position: int, tool: ToolSpec) -> dict[str, Any]:
    def rebase(schema: Any) -> Any:
        target = schema.get("$ref")
        if not isinstance(target, str):
            return schema
        return {**schema, "$ref": f"#/anyOf/{position}/properties/arguments{target[1:]}"}

    return _exactly(tool=tool.name, arguments=map_schema(tool.parameters, rebase))


def _exactly(*, tool: str | None, **rest: Any) -> dict[str, Any]:
    properties = {"tool": {"const": tool}, **rest}
    return {"type": "object", "properties": properties, "required": list(properties)}


def _chosen(response: ChatResponse) -> tuple[ToolCall, ...]:
    """The call, if there is one. Cut-off arguments are passed on, for the agent to refuse."""
    head, _, arguments = response.choice.message.content.partition('"arguments"')
    if not arguments:
        return ()
    name = json.loads(head.rstrip().removesuffix(",") + "}")["tool"]
    return (ToolCall("", name, arguments.strip().removeprefix(":").removesuffix("}").strip()),)


def _without_calls(messages: Iterable[ChatMessage]) -> tuple[ChatMessage, ...]:
    """Fold calls and results into the question that they served, so that roles still alternate."""
    plain: list[ChatMessage] = []
    calls: dict[str | None, str] = {}
    for message in messages:
        if message.tool_calls:
            for call in message.tool_calls:
                calls[call.id] = f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})"
        elif message.role == "tool":
            question = plain.pop().content if plain and plain[-1].role == "user" else ""
            fact = f"The tool {calls.get(message.tool_call_id, '')} gave: {message.content}"
            plain.append(ChatMessage("user", f"{fact}\n\n{question}"))
        else:
            plain.append(message)
    return tuple(with_user_messages_joined(plain))
