"""What the chat protocols share: reading a request's intent, and streaming the turn that follows.

A client sends its whole history with each request. None of it reaches the model or a tool: a
request contributes at most one new message, and decisions on approvals that the ledger holds.
"""

from __future__ import annotations

import abc
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs

import ciel
from ciel_ledger import Approval
from ciel_server._api.views import approval_view
from ciel_server._http.addresses import link_base
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Input
from ciel_server._http.responses import KEEP_ALIVE, KEEP_ALIVE_SECONDS
from ciel_server._refusals import Refusal, not_found, refusal_for
from ciel_server._runs.decisions import Decision
from ciel_server._runs.runner import Message
from ciel_server._runs.turn import PROMPT_SUFFIX, Call, Conversation, Text, Turn
from ciel_server._service import Service

HISTORY_TURNS = 50
MOST_DECISIONS = 128
LOOK_AGAIN = Decision("complete")  # An answer without content, which only a sign-in takes.
_TURNS_SEARCHED = 20
_LOOK_SECONDS = 2
_STREAM_ENDED = Refusal(
    503, "The stream has ended before its run. Reconnect to catch up.", code="reconnect"
)


class ChatQuery(Input, extra="ignore"):
    wait: bool = False
    """Keep the stream open while the run waits for somebody else's decision."""


class Writer(abc.ABC):
    """Writes what is new in a turn since the last look, in the events of one protocol."""

    def __init__(self, exchange: Exchange, *, wait: bool) -> None:
        self.service = exchange.service
        self.caller = exchange.caller
        self.waits_for_others = wait
        self._link_base = link_base(exchange.request, self.service.settings)
        self.open_text: tuple[str, str] | None = None  # Its kind and its id.
        self._lengths: dict[str, int] = {}
        self._calls: set[str] = set()
        self._answered: set[str] = set()
        self._progress: dict[str, Mapping[str, Any]] = {}

    def skip_through(self, turn: Turn, step: int, answered: Collection[object]) -> None:
        """Leave out what a client has had before a pause, but for the results that it lacks."""
        for part in turn.parts:
            if part.step > step:
                break
            if isinstance(part, Text):
                self._lengths[text_id(turn, part)] = len(part.text)
            else:
                self._calls.add(part.id)
                if part.id in answered or part.step < step:
                    self._answered.add(part.id)

    def difference(self, turn: Turn) -> Iterator[str]:
        for part in turn.parts:
            if isinstance(part, Text):
                yield from self._text_difference(turn, part)
            else:
                yield from self._call_difference(turn, part)

    def close_text(self) -> Iterator[str]:
        if self.open_text:
            yield from self.end_text(*self.open_text)
            self.open_text = None

    def _text_difference(self, turn: Turn, part: Text) -> Iterator[str]:
        id = text_id(turn, part)
        if added := part.text[self._lengths.get(id, 0) :]:
            if self.open_text != (part.kind, id):
                yield from self.close_text()
                yield from self.start_text(part, id)
                self.open_text = (part.kind, id)
            self._lengths[id] = len(part.text)
            yield self.add_text(part.kind, id, added)

    def _call_difference(self, turn: Turn, call: Call) -> Iterator[str]:
        if call.id not in self._calls:
            self._calls.add(call.id)
            yield from self.close_text()
            yield from self.start_call(turn, call)
        if call.progress and call.progress != self._progress.get(call.id):
            self._progress[call.id] = call.progress
            yield self.report_progress({"toolCallId": call.id, **call.progress})
        if call.output is not None and call.id not in self._answered:
            self._answered.add(call.id)
            yield self.end_call(turn, call)

    def approvals(self, turn: Turn) -> Iterator[tuple[Call, dict[str, Any]]]:
        """Yield what the turn waits for, as the JSON API shows it."""
        for call, approval in turn.open_approvals():
            if approval.status == "pending":
                yield call, self.view_of(approval)

    def questions(self, turn: Turn) -> Iterator[tuple[Call, dict[str, Any]]]:
        """Yield what to ask the client. One that waits for others is asked what nobody else can."""
        is_left_to_user = self.service.approvers.is_left_to_its_user
        for call, view in self.approvals(turn):
            if not self.waits_for_others or is_left_to_user(turn.approvals[view["id"]]):
                yield call, view

    def view_of(self, approval: Approval) -> dict[str, Any]:
        view = approval_view(self.service, self.caller, approval)
        path = view["sign_in_path"]
        return {**view, "sign_in_url": self._link_base + path} if path else dict(view)

    @abc.abstractmethod
    def start_text(self, part: Text, id: str) -> Iterator[str]: ...

    @abc.abstractmethod
    def add_text(self, kind: str, id: str, text: str) -> str: ...

    @abc.abstractmethod
    def end_text(self, kind: str, id: str) -> Iterator[str]: ...

    @abc.abstractmethod
    def start_call(self, turn: Turn, call: Call) -> Iterator[str]: ...

    @abc.abstractmethod
    def report_progress(self, progress: Mapping[str, Any]) -> str: ...

    @abc.abstractmethod
    def end_call(self, turn: Turn, call: Call) -> str: ...

    @abc.abstractmethod
    def finish(self, turn: Turn) -> Iterator[str]:
        """End the stream of a turn that has ended, or that waits."""

    @abc.abstractmethod
    def fail(self, error: Refusal) -> Iterator[str]: ...


def text_id(turn: Turn, part: Text) -> str:
    reply = reply_id(turn, part.step)
    return reply if part.kind == "text" else f"{reply}-reasoning"


def reply_id(turn: Turn, step: int) -> str:
    return f"{turn.run_id}-{step}"


@attrs.frozen
class Chat:
    """One request's view of its caller's conversation."""

    service: Service
    caller: ciel.Caller
    session_id: str

    @property
    def conversation(self) -> Conversation:
        return (self.caller.tenant_id, self.caller.user, self.session_id)

    async def newest_turn(self) -> Turn | None:
        turns, _ = await self.service.transcript.page(self.conversation, limit=1)
        return await self.service.resumer.for_its_user(turns[0], self.caller) if turns else None

    async def history(self) -> list[Turn]:
        turns, _ = await self.service.transcript.page(self.conversation, limit=HISTORY_TURNS)
        return turns

    async def repeated_turn(self, message: Message) -> Turn | None:
        """If the client has sent this message before, return its turn, resumed if interrupted."""
        turn = await self._turn_begun_by(message)
        return turn and await self.service.runner.try_again(turn, self.caller)

    async def _turn_begun_by(self, message: Message) -> Turn | None:
        run_ids = [message.run_id(self.conversation)]
        if message.id and message.id.endswith(PROMPT_SUFFIX):  # The server gave it that id.
            run_ids.append(message.id.removesuffix(PROMPT_SUFFIX))
        for run_id in filter(None, run_ids):
            if turn := await self._turn_of(run_id, message):
                return await self.service.resumer.for_its_user(turn, self.caller)
        # A reloaded prompt has its secrets masked, so its text leads to another run id.
        turn = await self.newest_turn()
        return turn if turn and message.began(turn) else None

    async def _turn_of(self, run_id: str, message: Message) -> Turn | None:
        try:
            run = await self.service.ledger.arun(run_id, tenant_id=self.caller.tenant_id)
        except ciel.UnknownRun:
            return None
        if (run.tenant_id, run.user, run.session_id) != self.conversation:
            return None
        turn = await self.service.transcript.turn(run)
        return turn if message.began(turn) else None

    async def start(self, message: Message) -> Turn:
        return await self.service.runner.start(self.caller, self.session_id, message)

    async def decide(self, decisions: Mapping[str, Decision | None]) -> tuple[Turn, int]:
        """Apply a client's answers. Return the turn that had paused, and the step of the pause.

        None stands for an abandoned question: it is denied if the caller may decide it, and else
        left to those who may. What somebody has already decided stays as it is.
        """
        service, caller, due = self.service, self.caller, []
        if len(decisions) > MOST_DECISIONS:
            raise Refusal(413, f"A request may hold {MOST_DECISIONS} decisions at most.")
        for id, decision in decisions.items():
            approval = await service.decisions.find(caller, id)
            if (approval.tenant_id, approval.user, approval.session_id) != self.conversation:
                raise not_found("approval")
            if decision is None and service.approvers.may_decide(caller, approval):
                decision = Decision("deny")
            elif decision is LOOK_AGAIN and approval.kind != "sign_in":
                raise Refusal(422, 'Answer an interrupt with a payload such as {"approved": true}.')
            if decision and decision.action != "deny" and approval.kind == "sign_in":
                continue  # Only the provider can say yes to this, so the answer is "look again".
            if decision and approval.status == "pending":
                await service.decisions.check(caller, approval, decision)
                due.append((approval, decision))
        paused, step = await self._pause_at(decisions)
        for approval, decision in due:
            await service.decisions.decide(caller, approval, decision)
        turn = await service.resumer.for_its_user(await service.transcript.current(paused), caller)
        return await service.runner.try_again(turn, caller), step

    async def _pause_at(self, ids: Collection[str]) -> tuple[Turn, int]:
        # An approval names only the first run that asked for it, and a later one may have joined.
        async for turn in self.service.transcript.newest_first(self.conversation, _TURNS_SEARCHED):
            steps = [call.step for call in turn.calls if any(id in ids for id in call.approval_ids)]
            if steps:
                return turn, max(steps)
        raise Refusal(409, "The approval belongs to none of the conversation's latest turns.")

    async def stream(
        self, writer: Writer, opening: str, turns: Sequence[Turn]
    ) -> AsyncGenerator[str, None]:
        """Write each turn until it is at rest. The last one's outcome ends the stream."""
        text, last, wait = opening, turns[-1], writer.waits_for_others
        try:
            for turn in turns:
                async for last in self._looks_at(turn, wait=wait and turn is turns[-1]):
                    text += "".join(writer.difference(last))
                    if last.status == "running" or wait:
                        yield text or KEEP_ALIVE
                        text = ""
            text += "".join(writer.difference(last))
            error = _STREAM_ENDED if last.status == "running" else last.error
        except Exception as raised:
            error = refusal_for(raised)
        ending = writer.fail(error) if error else writer.finish(last)
        yield "".join([text, *writer.close_text(), *ending])

    async def _looks_at(self, turn: Turn, *, wait: bool) -> AsyncGenerator[Turn, None]:
        """Yield a turn now and after each change, until it is at rest or the stream must end."""
        service = self.service
        with service.changes.subscribe(self.caller, self.conversation) as subscription:
            is_first = True
            while True:
                status = turn.status  # A live turn may change while its look is being sent.
                waits_for_others = wait and status == "waiting" and not self._needs_its_user(turn)
                yield turn
                if not (status == "running" or waits_for_others) or subscription.is_over:
                    return
                if turn.is_local and status == "running":
                    await subscription.wait(KEEP_ALIVE_SECONDS)
                    continue
                if not is_first:  # The first look was taken before the subscription began.
                    await subscription.wait(
                        _LOOK_SECONDS if status == "running" else KEEP_ALIVE_SECONDS
                    )
                subscription.turns.clear()
                turn, is_first = await service.transcript.current(turn), False

    def _needs_its_user(self, turn: Turn) -> bool:
        pending = [each for _, each in turn.open_approvals() if each.status == "pending"]
        return any(map(self.service.approvers.is_left_to_its_user, pending))
