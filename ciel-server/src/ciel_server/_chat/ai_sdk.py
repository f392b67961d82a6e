"""The UI message stream of the Vercel AI SDK, versions 6 and 7. A turn is one assistant message."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import pydantic
from starlette.responses import Response

from ciel_server._api.views import attachment_path
from ciel_server._chat.messages import NO_URLS, is_stored_attachment, read_message
from ciel_server._chat.protocol import Chat, ChatQuery, Writer
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Id, Reason, validate
from ciel_server._http.protection import base_of
from ciel_server._http.responses import EventStream, event
from ciel_server._refusals import Refusal
from ciel_server._runs.decisions import Decision
from ciel_server._runs.runner import Message
from ciel_server._runs.turn import Call, Text, Turn
from ciel_server._settings import Limits

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
_DONE = "data: [DONE]\n\n"
_DATA_URL = re.compile(r"data:[^,]{0,300};base64,")
_FINISH_REASONS = {
    "done": "stop",
    "waiting": "tool-calls",
    "truncated": "length",
    "refused": "content-filter",
}


class AiSdkRequest(pydantic.BaseModel):
    """What `useChat` sends. `message` may stand for `messages`, of which only one is read."""

    id: Id
    messages: list[dict[str, Any]] = pydantic.Field(default=[], fail_fast=True)
    message: dict[str, Any] | None = None
    trigger: str = "submit-message"
    messageId: str | None = None


class _Answer(pydantic.BaseModel):
    id: Id
    approved: pydantic.StrictBool | None = None
    reason: Reason | None = None


class _Part(pydantic.BaseModel):
    type: str
    text: str = ""
    mediaType: str = ""
    url: str = ""
    toolCallId: str = ""
    state: str = ""
    approval: _Answer | None = None


class _UiMessage(pydantic.BaseModel):
    id: str | None = None
    role: Literal["user", "assistant"]
    parts: list[_Part] = pydantic.Field(max_length=10_000, fail_fast=True)


async def run_ai_sdk(exchange: Exchange, query: ChatQuery, body: AiSdkRequest) -> EventStream:
    """Speak the AI SDK's protocol: send a new message, or answer requests for approval."""
    chat = Chat(exchange.service, exchange.caller, body.id)
    writer, sent = _AiSdkWriter(exchange, wait=query.wait), _message_meant(body)
    if sent.role == "assistant":
        turn, step = await chat.decide(_decisions(sent))
        answered = [part.toolCallId for part in sent.parts if part.state.startswith("output-")]
        writer.skip_through(turn, step, answered)
        return _stream(chat, writer, turn, message_id=None)
    message = _new_message(sent, exchange.service.settings.limits)
    repeated = await chat.repeated_turn(message)
    if repeated is None and body.trigger == "regenerate-message" and body.messageId:
        raise Refusal(409, "An earlier answer cannot be regenerated. Send a new message.")
    turn = repeated or await chat.start(message)
    return _stream(chat, writer, turn, message_id=turn.run_id)


async def replay_ai_sdk(exchange: Exchange, session_id: str, query: ChatQuery) -> Response:
    """Send a chat's newest answer from its start, and follow it. This serves `resumeStream`."""
    chat = Chat(exchange.service, exchange.caller, session_id)
    if (turn := await chat.newest_turn()) is None:
        return Response(status_code=204)
    return _stream(chat, _AiSdkWriter(exchange, wait=query.wait), turn, message_id=turn.run_id)


async def read_ai_sdk_messages(
    exchange: Exchange, session_id: str, query: ChatQuery
) -> list[dict[str, Any]]:
    """Read a chat's latest messages as `UIMessage`s, with which to start `useChat`."""
    chat = Chat(exchange.service, exchange.caller, session_id)
    writer, messages = _AiSdkWriter(exchange, wait=query.wait), []
    for turn in await chat.history():
        messages.append(_user_message(turn, base_of(exchange.request)))
        if parts := list(writer.parts_of(turn)):
            messages.append({"id": turn.run_id, "role": "assistant", "parts": parts})
    return messages


def _stream(chat: Chat, writer: Writer, turn: Turn, *, message_id: str | None) -> EventStream:
    opening = event({"type": "start"} | ({"messageId": message_id} if message_id else {}))
    return EventStream(chat.stream(writer, opening, [turn]), _HEADERS)


def _message_meant(body: AiSdkRequest) -> _UiMessage:
    """Return the last message, or the earlier one whose approvals the request answers."""
    messages = [body.message] if body.message else body.messages
    if not messages:
        raise Refusal(422, "messages: Send at least the new message.")
    named = [m for m in messages if body.messageId and m.get("id") == body.messageId]
    is_answer = named and named[-1].get("role") == "assistant"
    return validate(_UiMessage, named[-1] if is_answer else messages[-1])


def _new_message(sent: _UiMessage, limits: Limits) -> Message:
    attachments = []
    for part in sent.parts:
        if part.type != "file":
            continue
        if prefix := _DATA_URL.match(part.url):
            attachments.append((part.mediaType, part.url[prefix.end() :]))
        elif not is_stored_attachment(part.url):
            raise Refusal(422, NO_URLS)
    text = "\n\n".join(part.text for part in sent.parts if part.type == "text")
    return read_message(limits, text, attachments, sent.id)


def _decisions(sent: _UiMessage) -> dict[str, Decision | None]:
    decisions: dict[str, Decision | None] = {}
    for part in sent.parts:
        answer = part.approval
        if answer and answer.approved is not None and part.state == "approval-responded":
            denial = Decision("deny", reason=answer.reason or None)
            decisions[answer.id] = Decision("approve") if answer.approved else denial
    if not decisions:
        raise Refusal(422, "The request has neither a new message nor an answer to an approval.")
    return decisions


def _user_message(turn: Turn, base: str) -> dict[str, Any]:
    files = [
        {"type": "file", "mediaType": media.mime_type, "url": base + attachment_path(turn, number)}
        for number, media in enumerate(turn.prompt.media)
    ]
    parts = [*files, {"type": "text", "text": turn.prompt.content}]
    return {"id": turn.message_id, "role": "user", "parts": parts}


class _AiSdkWriter(Writer):
    _step: int | None = None  # The step whose start has been sent.

    def start_text(self, part: Text, id: str) -> Iterator[str]:
        yield from self._enter(part.step)
        yield event({"type": f"{part.kind}-start", "id": id})

    def add_text(self, kind: str, id: str, text: str) -> str:
        return event({"type": f"{kind}-delta", "id": id, "delta": text})

    def end_text(self, kind: str, id: str) -> Iterator[str]:
        yield event({"type": f"{kind}-end", "id": id})

    def start_call(self, turn: Turn, call: Call) -> Iterator[str]:
        yield from self._enter(call.step)
        # The server runs every tool, so the client must not look for one of its own.
        about = {"toolCallId": call.id, "toolName": call.tool, "providerExecuted": True}
        yield event({"type": "tool-input-available", **about, "input": call.arguments})

    def report_progress(self, progress: Mapping[str, Any]) -> str:
        return event({"type": "data-progress", "data": progress, "transient": True})

    def end_call(self, turn: Turn, call: Call) -> str:
        state, fields = _outcome(call)
        return event({"type": f"tool-{state}", "toolCallId": call.id, **fields})

    def finish(self, turn: Turn) -> Iterator[str]:
        for call_id, approval in self._questions(turn).items():
            request = {"toolCallId": call_id, "approvalId": approval["id"]}
            if approval["concerns"]:
                request["reason"] = "\n".join(approval["concerns"])
            yield event(
                {"type": "tool-approval-request", **request, "approvalDescriptor": approval}
            )
        yield from map(event, self._sign_ins(turn))
        yield from self._enter(None)
        about = {"runId": turn.run_id, "status": turn.status}
        about_pending = {"pending": [approval for _, approval in self.approvals(turn)]}
        yield event(
            {
                "type": "finish",
                "finishReason": _FINISH_REASONS.get(turn.status, "other"),
                "messageMetadata": {"ciel": about | about_pending},
            }
        )
        yield _DONE

    def fail(self, error: Refusal) -> Iterator[str]:
        yield event({"type": "error", "errorText": error.message})
        yield _DONE

    def parts_of(self, turn: Turn) -> Iterator[dict[str, Any]]:
        """Yield the parts that a client has once it has read the turn's stream."""
        questions, step = self._questions(turn), None
        for part in turn.parts:
            if part.step != step:
                step = part.step
                yield {"type": "step-start"}
            if isinstance(part, Text):
                yield {"type": part.kind, "text": part.text, "state": "done"}
                continue
            state, fields = _outcome(part)
            if approval := questions.get(part.id):
                state = "approval-requested"
                fields = {"approval": {"id": approval["id"], "descriptor": approval}}
                if approval["concerns"]:
                    fields["approval"]["requestReason"] = "\n".join(approval["concerns"])
            elif state == "output-denied":
                fields = {"approval": {"id": part.approval_ids[-1], "approved": False}}
            about = {"toolCallId": part.id, "input": part.arguments, "providerExecuted": True}
            yield {"type": f"tool-{part.tool}", "state": state, **about, **fields}
        yield from self._sign_ins(turn)

    def _sign_ins(self, turn: Turn) -> Iterator[dict[str, Any]]:
        """Yield a data part for each sign-in. A later one of the same id replaces it."""
        for call in turn.calls:
            for id in call.approval_ids:
                if (entry := turn.approvals.get(id)) and entry.kind == "sign_in":
                    data = {"toolCallId": call.id, **self.view_of(entry)}
                    yield {"type": "data-sign-in", "id": id, "data": data}

    def _questions(self, turn: Turn) -> dict[str, dict[str, Any]]:
        """Return one approval for each call that waits. A part can hold no more than one."""
        questions: dict[str, dict[str, Any]] = {}
        for call, approval in self.questions(turn):
            if approval["kind"] == "approval":
                questions.setdefault(call.id, approval)
        return questions

    def _enter(self, step: int | None) -> Iterator[str]:
        if step != self._step:
            if self._step is not None:
                yield event({"type": "finish-step"})
            if step is not None:
                yield event({"type": "start-step"})
            self._step = step


def _outcome(call: Call) -> tuple[str, dict[str, Any]]:
    """Return the state of a call's part, and the fields that go with it."""
    if call.result is None or call.output is None:
        return "input-available", {}
    if call.status == "ok":
        return "output-available", {"output": call.result.data}
    if call.result.error_kind == "denied" and call.approval_ids:
        return "output-denied", {}
    return "output-error", {"errorText": call.output}
