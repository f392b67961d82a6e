"""AG-UI. A thread is a conversation, and a call that waits is an interrupt."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import pydantic
import pydantic_core
from ag_ui import core
from ag_ui.encoder import EventEncoder
from pydantic.alias_generators import to_camel

from ciel_server._api.views import attachment_path
from ciel_server._chat.messages import NO_URLS, is_stored_attachment, read_message
from ciel_server._chat.protocol import LOOK_AGAIN, Chat, ChatQuery, Writer, reply_id
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Id, Reason, validate
from ciel_server._http.protection import base_of
from ciel_server._http.responses import EventStream, to_json
from ciel_server._refusals import Refusal
from ciel_server._runs.decisions import Decision
from ciel_server._runs.runner import Message
from ciel_server._runs.turn import Call, Text, Turn
from ciel_server._settings import Limits

_encode = EventEncoder().encode


class _Camel(pydantic.BaseModel, alias_generator=to_camel, validate_by_name=True):
    pass


class ResumePayload(_Camel):
    """`approved` answers an approval, and `output` or `error` a result. A sign-in needs none."""

    approved: pydantic.StrictBool | None = None
    edited_args: dict[str, Any] | None = None
    reason: Reason | None = None
    output: Any = None
    error: Reason | None = None


class Resume(_Camel):
    interrupt_id: Id
    status: Literal["resolved", "cancelled"]
    payload: ResumePayload | None = None


class AgUiRequest(_Camel):
    """AG-UI's `RunAgentInput`. Its `tools`, `context` and `state` are ignored."""

    thread_id: Id
    run_id: str = pydantic.Field(max_length=200)
    messages: list[dict[str, Any]] = pydantic.Field(default=[], fail_fast=True)
    resume: list[Resume] | None = pydantic.Field(default=None, max_length=1000)


_RESPONSE_SCHEMAS = {
    "approval": {
        "type": "object",
        "properties": {
            "approved": {"type": "boolean"},
            "editedArgs": {"type": "object"},
            "reason": {"type": "string"},
        },
        "required": ["approved"],
    },
    "result": {"type": "object", "properties": {"output": {}, "error": {"type": "string"}}},
}
_AWAITED = {"approval": "approval", "sign_in": "you to sign in", "result": "its result"}


async def run_ag_ui(exchange: Exchange, query: ChatQuery, body: AgUiRequest) -> EventStream:
    """Speak AG-UI: send a new message, answer interrupts, or catch up by sending neither."""
    chat = Chat(exchange.service, exchange.caller, body.thread_id)
    writer = _AgUiWriter(exchange, body, wait=query.wait)
    opening = _encode(core.RunStartedEvent(thread_id=body.thread_id, run_id=body.run_id))
    message = _new_message(body, exchange.service.settings.limits)
    decisions = {entry.interrupt_id: _decision(entry) for entry in body.resume or ()}
    turns = []
    if decisions:
        turn, step = await chat.decide(decisions)
        writer.skip_through(turn, step, [each.get("toolCallId") for each in body.messages])
        turns.append(turn)
    repeated = await chat.repeated_turn(message) if message else None
    if message and not repeated:
        turns.append(await chat.start(message))
    elif not turns:
        if (newest := await chat.newest_turn()) is None:
            return EventStream.of(opening + "".join(writer.finish_with(None)))
        turns.append(newest)
        # The snapshot drops whatever the client has of that turn, which is then sent whole.
        history = await chat.history()
        messages = _snapshot(history, newest, base_of(exchange.request))
        opening += _encode(core.MessagesSnapshotEvent(messages=list(messages)))
    return EventStream(chat.stream(writer, opening, turns))


def _new_message(body: AgUiRequest, limits: Limits) -> Message | None:
    if not body.messages or body.messages[-1].get("role") != "user":
        return None
    last = validate(core.UserMessage, body.messages[-1])
    if isinstance(last.content, str):
        return read_message(limits, last.content, [], last.id)
    texts, attachments = [], []
    for part in last.content:
        if isinstance(part, core.TextPart):
            texts.append(part.text)
        elif isinstance(part.source, core.DataSource):
            attachments.append((part.source.mime_type, part.source.value))
        elif not is_stored_attachment(part.source.value):
            raise Refusal(422, NO_URLS)
    return read_message(limits, "\n\n".join(texts), attachments, last.id)


def _decision(entry: Resume) -> Decision | None:
    payload = entry.payload or ResumePayload()
    if entry.status == "cancelled":
        return None
    if payload.approved:
        return Decision("approve", arguments=payload.edited_args)
    if payload.approved is not None:
        return Decision("deny", reason=payload.reason or None)
    if payload.error:
        return Decision("complete", reason=payload.error)
    if "output" in payload.model_fields_set:
        return Decision("complete", output=payload.output)
    return LOOK_AGAIN


def _snapshot(history: list[Turn], newest: Turn, base: str) -> Iterator[Any]:
    for turn in history:
        yield _user_message(turn, base)
        if turn.run_id == newest.run_id:
            return
        for step in dict.fromkeys(part.step for part in turn.parts):
            parts = [part for part in turn.parts if part.step == step]
            texts = [p.text for p in parts if isinstance(p, Text) and p.kind == "text"]
            calls = [part for part in parts if isinstance(part, Call)]
            yield core.AssistantMessage(
                id=reply_id(turn, step),
                content="".join(texts),
                tool_calls=[_tool_call(call) for call in calls] or None,
            )
            for call in calls:
                if call.output is not None:
                    yield core.ToolMessage(
                        id=_result_id(turn, call),
                        tool_call_id=call.id,
                        content=call.output,
                        error=call.output if call.status == "error" else None,
                    )


def _user_message(turn: Turn, base: str) -> core.UserMessage:
    if not turn.prompt.media:
        return core.UserMessage(id=turn.message_id, content=turn.prompt.content)
    parts: list[Any] = [core.TextPart(text=turn.prompt.content)]
    for number, media in enumerate(turn.prompt.media):
        source = core.UrlSource(
            value=base + attachment_path(turn, number), mime_type=media.mime_type
        )
        is_image = media.mime_type.startswith("image/")
        parts.append(
            core.ImagePart(source=source) if is_image else core.DocumentPart(source=source)
        )
    return core.UserMessage(id=turn.message_id, content=parts)


def _tool_call(call: Call) -> core.ToolCall:
    function = core.FunctionCall(name=call.tool, arguments=to_json(call.arguments))
    return core.ToolCall(id=call.id, function=function)


def _result_id(turn: Turn, call: Call) -> str:
    return f"{turn.run_id}-result-{call.id}"


class _AgUiWriter(Writer):
    def __init__(self, exchange: Exchange, body: AgUiRequest, *, wait: bool) -> None:
        super().__init__(exchange, wait=wait)
        self._thread_id = body.thread_id
        self._run_id = body.run_id

    def start_text(self, part: Text, id: str) -> Iterator[str]:
        if part.kind == "text":
            yield _encode(core.TextMessageStartEvent(message_id=id, role="assistant"))
        else:
            yield _encode(core.ReasoningStartEvent(message_id=id))
            yield _encode(core.ReasoningMessageStartEvent(message_id=id))

    def add_text(self, kind: str, id: str, text: str) -> str:
        if kind == "text":
            return _encode(core.TextMessageContentEvent(message_id=id, delta=text))
        return _encode(core.ReasoningMessageContentEvent(message_id=id, delta=text))

    def end_text(self, kind: str, id: str) -> Iterator[str]:
        if kind == "text":
            yield _encode(core.TextMessageEndEvent(message_id=id))
        else:
            yield _encode(core.ReasoningMessageEndEvent(message_id=id))
            yield _encode(core.ReasoningEndEvent(message_id=id))

    def start_call(self, turn: Turn, call: Call) -> Iterator[str]:
        yield _encode(
            core.ToolCallStartEvent(
                tool_call_id=call.id,
                tool_call_name=call.tool,
                parent_message_id=reply_id(turn, call.step),
            )
        )
        yield _encode(core.ToolCallArgsEvent(tool_call_id=call.id, delta=to_json(call.arguments)))
        yield _encode(core.ToolCallEndEvent(tool_call_id=call.id))

    def report_progress(self, progress: Mapping[str, Any]) -> str:
        return _encode(core.CustomEvent(name="ciel.progress", value=dict(progress)))

    def end_call(self, turn: Turn, call: Call) -> str:
        return _encode(
            core.ToolCallResultEvent(
                message_id=_result_id(turn, call),
                tool_call_id=call.id,
                content=call.output or "",
                role="tool",
                metadata={"errorKind": call.result.error_kind}
                if call.result and call.status == "error"
                else None,
            )
        )

    def finish(self, turn: Turn) -> Iterator[str]:
        # A stream whose time is up has no question, and must still say that its run waits.
        asked = list(self.questions(turn)) or self.approvals(turn)
        interrupts = [_interrupt(call, approval) for call, approval in asked]
        outcome = core.RunFinishedInterruptOutcome(interrupts=interrupts) if interrupts else None
        return self.finish_with(outcome, {"runId": turn.run_id, "status": turn.status})

    def finish_with(
        self, outcome: core.RunFinishedInterruptOutcome | None, about: Any = None
    ) -> Iterator[str]:
        yield _encode(
            core.RunFinishedEvent(
                thread_id=self._thread_id,
                run_id=self._run_id,
                outcome=outcome or core.RunFinishedSuccessOutcome(),
                metadata={"ciel": about} if about else None,
            )
        )

    def fail(self, error: Refusal) -> Iterator[str]:
        yield _encode(core.RunErrorEvent(message=error.message, code=error.code))


def _interrupt(call: Call, approval: dict[str, Any]) -> core.Interrupt:
    kind = approval["kind"]
    message = f"{approval['tool']} waits for {_AWAITED[kind]}."
    return core.Interrupt(
        id=approval["id"],
        reason="tool_call" if kind == "approval" else f"ciel:{kind}",
        message="\n".join([message, *approval["concerns"]]),
        tool_call_id=call.id,
        response_schema=_RESPONSE_SCHEMAS.get(kind),
        expires_at=approval["expires_at"].isoformat(),
        metadata={"ciel": pydantic_core.to_jsonable_python(approval)},
    )
