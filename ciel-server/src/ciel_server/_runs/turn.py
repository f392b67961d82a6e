"""A run as a person sees it: a prompt, and then text and calls.

A turn is built from a stored run, from the events of a run in this process, or from both. Its parts
have the same ids either way. Every stream is written as the difference between two looks at a turn,
so a slow client needs no queue, and a new one catches up by starting from nothing.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, Literal

import attrs

import ciel
from ciel import events
from ciel.runtime import ChatMessage, RunState, ToolCall
from ciel_ledger import Approval
from ciel_server._refusals import Refusal, without_exception

# The key under which the server keeps its own facts in a run's metadata.
METADATA_KEY = "ciel.server"
PROMPT_SUFFIX = "-prompt"

WAITING_KINDS = ("approval_pending", "sign_in_pending", "result_pending", "in_progress")
_UNFINISHED = ("running", "waiting", "interrupted")

Conversation = tuple[str | None, str | None, str | None]  # A tenant, a user and a session.


@attrs.define(eq=False)
class Text:
    """What the model wrote, or reasoned, in its reply number `step`."""

    kind: Literal["text", "reasoning"]
    step: int
    text: str = ""
    rendered: tuple[str, str] = ("", "")  # The text that was last rendered, and its HTML.


@attrs.define(eq=False)
class Call:
    id: str
    tool: str
    arguments: Any
    step: int = 0
    may_quote_exception: bool = True
    result: ciel.ToolResult | None = None
    progress: Mapping[str, Any] | None = None
    approval_ids: list[str] = attrs.field(factory=list)
    calls: list[Call] = attrs.field(factory=list)

    @property
    def status(self) -> Literal["running", "waiting", "ok", "error"]:
        if self.result is None:
            return "running"
        if self.result.error_kind in WAITING_KINDS:
            return "waiting"
        return "ok" if self.result.error is None else "error"

    @property
    def output(self) -> str | None:
        """The text of its final result."""
        if self.result is None or self.status == "waiting":
            return None
        error = self.result.error
        return (without_exception(error) if self.may_quote_exception else error) or self.result.text

    def take(self, result: ciel.ToolResult) -> None:
        self.result, self.tool, self.progress = result, result.name or self.tool, None
        own = [result.metadata.get(key) for key in ("sign_in_id", "approval_id", "result_id")]
        nested = [call["id"] for call in result.metadata.get("pending", ())]
        for id in [*own, *nested]:
            self.add_approval(id)

    def add_approval(self, id: str | None) -> None:
        if id and id not in self.approval_ids:
            self.approval_ids.append(id)


@attrs.define(eq=False, kw_only=True, slots=False)
class Turn:
    """One run of a conversation.

    Attributes:
        note: What the server wrote in the run's metadata, if it began the run.
        awaited: The ids of the approvals, sign-ins and results that it waits for.
        is_local: A task of this process keeps this very object up to date, until it is at rest.
    """

    run_id: str
    conversation: Conversation
    started_at: datetime
    prompt: ChatMessage
    note: Mapping[str, Any] = attrs.field(factory=dict)
    status: str = "running"
    error: Refusal | None = None
    parts: list[Text | Call] = attrs.field(factory=list)
    approvals: dict[str, Approval] = attrs.field(factory=dict)
    awaited: list[str] = attrs.field(factory=list)
    is_local: bool = False
    _step: int = 0

    @property
    def tenant_id(self) -> str | None:
        return self.conversation[0]

    @property
    def user(self) -> str | None:
        return self.conversation[1]

    @property
    def session_id(self) -> str | None:
        return self.conversation[2]

    @property
    def message_id(self) -> str:
        """The id by which a chat client knows the prompt."""
        return str(self.note.get("message_id") or self.run_id + PROMPT_SUFFIX)

    @property
    def has_ended(self) -> bool:
        return self.status not in _UNFINISHED

    @functools.cached_property
    def _calls_by_id(self) -> dict[str, Call]:
        return {}

    @property
    def calls(self) -> list[Call]:
        return list(self._calls_by_id.values())

    def media(self) -> list[ciel.Media]:
        """Return the prompt's attachments and then the results', in the order of their URLs."""
        results = [call.result for call in self.calls if call.result]
        return [*self.prompt.media, *(media for result in results for media in result.media)]

    def status_of(self, call: Call) -> Literal["running", "waiting", "interrupted", "ok", "error"]:
        """Return a call's status. In a stopped run, an open call may or may not have begun."""
        if self.status != "interrupted" or call.status in ("ok", "error"):
            return call.status
        approvals = [self.approvals[id] for id in call.approval_ids if id in self.approvals]
        return "waiting" if any(each.status == "pending" for each in approvals) else "interrupted"

    def open_approvals(self) -> Iterator[tuple[Call, Approval]]:
        for call in self.calls:
            for id in call.approval_ids:
                if id in self.awaited and id in self.approvals:
                    yield call, self.approvals[id]

    def decided_ids(self) -> set[str]:
        """Return what it waits for that has been decided, so that the run is due to go on."""
        return {each.id for _, each in self.open_approvals() if each.status != "pending"}

    def take_approvals(self, approvals: list[Approval]) -> None:
        """Take the run's entries in the inbox, oldest first."""
        for approval in approvals:
            self.approvals[approval.id] = approval
            if call := self._calls_by_id.get(approval.tool_call_id or ""):
                call.add_approval(approval.id)
        # A stored result names only the latest entry, and a sign-in may have come before it.
        places = {approval.id: place for place, approval in enumerate(approvals)}
        for call in self.calls:
            call.approval_ids.sort(key=lambda id: places.get(id, len(places)))

    def read(self, state: RunState) -> None:
        """Take the parts from a stored run, and keep what only a live one has."""
        reasoning = {p.step: p for p in self.parts if isinstance(p, Text) and p.kind == "reasoning"}
        earlier = dict(self._calls_by_id)
        self.parts, self._step = [], 0
        self._calls_by_id.clear()
        for message in state.messages[prompt_position(state) + 1 :]:
            if message.role == "assistant" and (message.content or message.tool_calls):
                if self._step in reasoning:
                    self.parts.append(reasoning[self._step])
                self._take_reply(message)
                for call in message.tool_calls:
                    added = self._add_call(call)
                    if before := earlier.get(call.id):
                        added.calls, added.approval_ids = before.calls, before.approval_ids
        self._take_results([*state.results, *filter(None, state.answers)])
        pending = state.to_response().pending if state.status == "waiting" else []
        self.awaited = [call.id for call in pending]

    def apply(self, event: events.Event) -> None:
        """Take one event of the run. Its status is left to whoever drives the run."""
        match event:
            case events.TextDelta(text=text):
                self._text("text").text += _encodable(text)
            case events.ReasoningDelta(text=text):
                self._text("reasoning").text += _encodable(text)
            case events.ModelReplied(message=message, parent_call_id=None):
                self._take_reply(message)
            case events.CallStarted(call=started, parent_call_id=parent):
                call = self._find(started.id, parent) or self._add_call(started, parent)
                call.result = None
            case events.CallProgress(call=running, parent_call_id=parent):
                if found := self._find(running.id, parent):
                    progress = {"done": event.done, "total": event.total, "message": event.message}
                    found.progress = progress
            case events.CallFinished(result=result, parent_call_id=parent):
                if found := self._find(result.id, parent):
                    found.take(result)
            case events.RunFinished(response=response):
                self._take_results(response.tool_results)
                self.awaited = [call.id for call in response.pending]

    def _take_reply(self, message: ChatMessage) -> None:
        if message.content:
            self._text("text").text = _encodable(message.content)
        if message.content or message.tool_calls:
            self._step += 1

    def _take_results(self, results: list[ciel.ToolResult]) -> None:
        for result in results:
            if call := self._calls_by_id.get(result.id):
                call.take(result)

    def _text(self, kind: Literal["text", "reasoning"]) -> Text:
        for part in self.parts[-2:]:
            if isinstance(part, Text) and (part.kind, part.step) == (kind, self._step):
                return part
        self.parts.append(added := Text(kind, self._step))
        return added

    def _add_call(self, started: ToolCall, parent_id: str | None = None) -> Call:
        call = Call(started.id, started.name, started.arguments, self._step - 1, not self.note)
        if parent_id is None:
            self.parts.append(call)
            self._calls_by_id[call.id] = call
        elif parent := _among(self.calls, parent_id):
            parent.calls.append(call)
        return call

    def _find(self, id: str, parent_id: str | None) -> Call | None:
        if parent_id is None:
            return self._calls_by_id.get(id)
        parent = _among(self.calls, parent_id)
        return next((call for call in parent.calls if call.id == id), None) if parent else None


def prompt_position(state: RunState) -> int:
    """Return where the run's prompt is. A history that a host passed in comes before it."""
    written = [
        position
        for position, message in enumerate(state.messages)
        if message.role == "user" and not message.extra.get("from_ciel")
    ]
    return written[-1] if written else 0


def _among(calls: list[Call], id: str) -> Call | None:
    """Find a call at any depth. A sub-agent may repeat an id, so the outermost comes first."""
    if not calls:
        return None
    found = next((call for call in calls if call.id == id), None)
    return found or _among([inner for call in calls for inner in call.calls], id)


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()
