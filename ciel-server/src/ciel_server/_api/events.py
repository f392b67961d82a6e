"""Live updates, as Server-Sent Events."""

import asyncio
import time
from collections.abc import AsyncGenerator

import ciel
from ciel_server._api import shapes
from ciel_server._api.views import turn_view
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Id, Input
from ciel_server._http.responses import KEEP_ALIVE, KEEP_ALIVE_SECONDS, EventStream, event
from ciel_server._runs.changes import Subscription
from ciel_server._runs.turn import Conversation, Turn
from ciel_server._service import Service

_TURNS_FOLLOWED = 20
_PAUSE_SECONDS = 0.1
_RETRY = "retry: 1000\n\n"


class EventsQuery(Input):
    session_id: Id | None = None
    """One of the caller's conversations, which need not have begun."""


async def follow(exchange: Exchange, query: EventsQuery) -> EventStream:
    """Follow changes: the events are `ready`, `turn`, `part`, `inbox` and `runs`."""
    service, caller = exchange.service, exchange.caller
    conversation = (caller.tenant_id, caller.user, query.session_id) if query.session_id else None
    return EventStream(_events(service, caller, conversation))


async def _events(
    service: Service, caller: ciel.Caller, conversation: Conversation | None
) -> AsyncGenerator[str, None]:
    with service.changes.subscribe(caller, conversation, to_lists=True) as subscription:
        shown = _ShownTurns(service, caller)
        turns, cursor = await shown.read(conversation) if conversation else ("", None)
        yield _RETRY + turns + event({"next": cursor} if conversation else {}, "ready")
        while not subscription.is_over:
            if not await subscription.wait(KEEP_ALIVE_SECONDS):
                # Nothing is written when an approval expires, or when a process dies.
                subscription.is_stale |= shown.has_open_turns
            began = time.thread_time()
            text = await _news(subscription, shown)
            spent = time.thread_time() - began
            yield text or KEEP_ALIVE
            # Changes pile up meanwhile. A text that is slow to render is sent less often.
            await asyncio.sleep(min(max(_PAUSE_SECONDS, 5 * spent), 1))
        yield await _news(subscription, shown)  # These include the runs that a drain waited for.


async def _news(subscription: Subscription, shown: "_ShownTurns") -> str:
    turns, subscription.turns = subscription.turns, {}
    approvals, subscription.approvals = subscription.approvals, {}
    is_stale, subscription.is_stale = subscription.is_stale, False
    has_run_news, subscription.has_run_news = subscription.has_run_news, False
    texts = [await shown.difference(turn) for turn in turns.values()]
    if is_stale and subscription.conversation:
        texts.append((await shown.read(subscription.conversation))[0])
    texts += [event({"id": id, "status": status}, "inbox") for id, status in approvals.items()]
    return "".join(texts) + (event({}, "runs") if has_run_news else "")


class _ShownTurns:
    """What one client has been sent. Of a turn that has ended, only the id is kept."""

    def __init__(self, service: Service, caller: ciel.Caller) -> None:
        self._service = service
        self._caller = caller
        self._open: dict[str, shapes.Turn] = {}
        self._ended: set[str] = set()

    @property
    def has_open_turns(self) -> bool:
        return bool(self._open)

    async def read(self, conversation: Conversation) -> tuple[str, str | None]:
        """Return the events that bring the newest turns up to date, and the older ones' cursor."""
        transcript, texts = self._service.transcript, []
        runs, cursor = await transcript.runs(conversation, limit=_TURNS_FOLLOWED)
        for run in reversed(runs):
            if run.run_id not in self._ended:
                turn = await transcript.turn(run)
                turn = await self._service.resumer.for_its_user(turn, self._caller)
                texts.append(await self.difference(turn))
        return "".join(texts), cursor

    async def difference(self, turn: Turn) -> str:
        if turn.run_id in self._ended:
            return ""
        view = await turn_view(self._service, self._caller, turn)
        before = self._open.pop(turn.run_id, None)
        if turn.has_ended:
            self._ended.add(turn.run_id)
        else:
            self._open[turn.run_id] = view
        if (
            before is None
            or {**before, "parts": None} != {**view, "parts": None}
            or len(before["parts"]) > len(view["parts"])
        ):
            return event(view, "turn")
        return "".join(
            event({"run_id": turn.run_id, "index": index, "part": part}, "part")
            for index, part in enumerate(view["parts"])
            if [part] != before["parts"][index : index + 1]
        )
