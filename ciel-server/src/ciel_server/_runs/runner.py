"""Driving runs in tasks of their own, so that a run outlives the request that began it."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Hashable
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import attrs

import ciel
from ciel import events
from ciel.providers import ProviderError
from ciel.runtime import ChatMessage, RunConflict
from ciel_ledger import Ledger, Run
from ciel_server._http.limits import Limiter
from ciel_server._refusals import STOPPED, Refusal, not_found, refusal_for
from ciel_server._runs.changes import Changes
from ciel_server._runs.requesters import Requesters
from ciel_server._runs.transcript import Transcript
from ciel_server._runs.turn import METADATA_KEY, Conversation, Turn

if TYPE_CHECKING:
    from ciel_server._runs.temporal import TemporalRuns

Events = AsyncGenerator[events.Event, None]

_STOPPING = Refusal(503, "The server is restarting. Try again in a moment.", retry_after=2)
_SETTLE_SECONDS = 5


@attrs.frozen
class Message:
    """What a user has written. `id` is a chat client's own name for it."""

    text: str
    media: tuple[ciel.Media, ...] = ()
    id: str | None = None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:32]

    def run_id(self, conversation: Conversation) -> str | None:
        """Derive the run's id from the message, so that the ledger refuses a second run."""
        if not self.id:
            return None
        return hashlib.sha256(ascii([conversation, self.id, self.digest]).encode()).hexdigest()[:32]

    def began(self, turn: Turn) -> bool:
        """Tell whether this is the turn's prompt again. A stored prompt may have been masked."""
        has_same_text = self.text == turn.prompt.content or self.digest == turn.note.get("digest")
        return self.id == turn.message_id and has_same_text


@attrs.define(eq=False)
class _Job:
    """The task that drives one run. `begun` is set once it has a turn, or has failed."""

    task: asyncio.Task[None] = attrs.field(init=False)
    begun: asyncio.Event = attrs.field(factory=asyncio.Event)
    turn: Turn | None = None
    error: Refusal | None = None

    async def turn_once_begun(self) -> Turn:
        await self.begun.wait()
        if self.turn is None:
            raise _copy_of(self.error or _STOPPING)
        return self.turn


@attrs.define(eq=False)
class Runner:
    _agent: ciel.Agent
    _ledger: Ledger
    _transcript: Transcript
    _changes: Changes
    _requesters: Requesters
    _limiter: Limiter
    _temporal: TemporalRuns | None
    _max_turns: int
    _jobs: dict[Hashable, _Job] = attrs.field(factory=dict, init=False)
    is_draining: bool = attrs.field(default=False, init=False)

    @property
    def is_on_temporal(self) -> bool:
        return self._temporal is not None

    async def start(self, caller: ciel.Caller, session_id: str, message: Message) -> Turn:
        """Begin a run, and return its turn. A message with an id begins at most one run."""
        conversation = (caller.tenant_id, caller.user, session_id)
        key = (conversation, message.id, message.digest) if message.id else object()
        if (job := self._jobs.get(key)) is None:
            self._limiter.message_rate.take(caller)
            job = self._spawn(
                key, caller, lambda job: self._start_once(job, caller, conversation, message)
            )
        return await job.turn_once_begun()

    def resume(self, run: Run, caller: ciel.Caller | None = None) -> Callable[[], Awaitable[Turn]]:
        """Go on with a stored run, unless this process is at it already.

        `caller` is the run's own user, if that user asks for it. The result waits for the turn.
        """
        key = (run.tenant_id, run.run_id)
        if (job := self._job_of(run)) is None:
            owner = ciel.Caller(run.tenant_id, user=run.user)
            job = self._spawn(key, owner, lambda job: self._resume(job, run, caller))
        return job.turn_once_begun

    async def try_again(self, turn: Turn, caller: ciel.Caller) -> Turn:
        """Resume a turn for its own user if it is interrupted, and else return it as it is."""
        if turn.status != "interrupted":
            return turn
        self._limiter.message_rate.take(caller)
        run = await self._ledger.arun(turn.run_id, tenant_id=turn.tenant_id)
        return await self.resume(run, caller)()

    async def cancel(self, run: Run) -> None:
        if self._temporal:
            with self._temporal.refusing_outages():
                await self._temporal.client.acancel(run.run_id, tenant_id=run.tenant_id)
        elif job := self._job_of(run):
            job.task.cancel()
            await asyncio.wait([job.task], timeout=_SETTLE_SECONDS)
        else:
            raise Refusal(409, "The run is not under way in this process, so it cannot be stopped.")

    async def drain(self, seconds: float) -> None:
        """Begin no more runs, and give the others this long. Those left can be resumed later."""
        self.is_draining = True
        if tasks := [job.task for job in self._jobs.values()]:
            _, late = await asyncio.wait(tasks, timeout=seconds)
            for task in late:
                task.cancel()
            await asyncio.wait(tasks, timeout=_SETTLE_SECONDS)

    def _job_of(self, run: Run) -> _Job | None:
        key = (run.tenant_id, run.run_id)
        if turn := self._transcript.live.get(key):
            return next((job for job in self._jobs.values() if job.turn is turn), None)
        return self._jobs.get(key)

    def _spawn(
        self, key: Hashable, owner: ciel.Caller, work: Callable[[_Job], Awaitable[None]]
    ) -> _Job:
        if self.is_draining:
            raise _copy_of(_STOPPING)
        held, job = contextlib.ExitStack(), _Job()
        held.enter_context(self._limiter.runs.holding(owner))
        held.callback(job.begun.set)
        held.callback(self._jobs.pop, key)
        self._jobs[key] = job
        job.task = asyncio.create_task(self._work(job, work, held))
        job.task.add_done_callback(lambda _: held.close())  # It may be cancelled before it starts.
        return job

    async def _work(
        self, job: _Job, work: Callable[[_Job], Awaitable[None]], held: contextlib.ExitStack
    ) -> None:
        try:
            await work(job)
        except (Exception, asyncio.CancelledError) as error:
            is_cancelled = isinstance(error, asyncio.CancelledError)
            stop = _STOPPING if self.is_draining else STOPPED
            # The copy has no traceback, which would keep the whole run in memory.
            job.error = _copy_of(stop if is_cancelled else refusal_for(error))
            if job.turn:
                is_final = is_cancelled or (
                    isinstance(error, ProviderError) and not error.retryable
                )
                await self._transcript.note_failure(job.turn, job.error, is_final=is_final)
        finally:
            held.close()
            if job.turn:
                if job.error:
                    job.turn.status, job.turn.error = "interrupted", job.error
                self._release(job.turn)

    async def _start_once(
        self, job: _Job, caller: ciel.Caller, conversation: Conversation, message: Message
    ) -> None:
        try:
            await self._start(job, caller, conversation, message)
        except RunConflict:  # Another process has just been sent the same message.
            if job.turn or not (run_id := message.run_id(conversation)):
                raise
            run = await self._ledger.arun(run_id, tenant_id=caller.tenant_id)
            job.turn = await self._transcript.stored(run)

    async def _start(
        self, job: _Job, caller: ciel.Caller, conversation: Conversation, message: Message
    ) -> None:
        note = {"message_id": message.id, "digest": message.digest}
        options: dict[str, Any] = {
            "tenant_id": caller.tenant_id,
            "user": caller.user,
            "roles": caller.roles,
            "deps": caller.deps,
            "session_id": conversation[2],
            "metadata": {METADATA_KEY: note | {"has_deps": caller.deps is not None}},
            "max_turns": self._max_turns,
            "run_id": message.run_id(conversation),
            "remember": True,
            "hide_errors": True,
        }
        prompt: Any = [message.text, *message.media] if message.media else message.text
        if self._temporal:
            with self._temporal.refusing_outages():
                run_id = await self._temporal.client.astart(prompt, **options)
            run = await self._ledger.arun(run_id, tenant_id=caller.tenant_id)
            job.turn = await self._transcript.stored(run)
            return
        async with contextlib.aclosing(
            self._agent.astream(prompt, detailed=True, **options)
        ) as run_events:
            started = await anext(run_events)
            assert isinstance(started, events.RunStarted)
            turn = Turn(
                run_id=started.run_id,
                conversation=conversation,
                started_at=datetime.now(UTC),
                prompt=ChatMessage("user", message.text, media=message.media),
                note=note,
            )
            self._hold(job, turn)
            status = await self._relay(turn, run_events)
        await self._come_to_rest(turn, status, caller, tried=set())

    async def _resume(self, job: _Job, run: Run, caller: ciel.Caller | None) -> None:
        job.turn = turn = await self._transcript.stored(run)
        if turn.has_ended:
            return
        caller = caller or await self._requester_of(turn)
        if self._temporal:
            with self._temporal.refusing_outages():
                await self._temporal.client.aresume(
                    run.run_id, tenant_id=run.tenant_id, roles=caller.roles
                )
            turn.status = "running"
            return
        self._hold(job, turn)
        tried = turn.decided_ids()
        await self._come_to_rest(turn, await self._go_on(turn, caller), caller, tried)
        self._transcript.failures.pop((run.tenant_id, run.run_id), None)

    async def _requester_of(self, turn: Turn) -> ciel.Caller:
        if (state := await self._ledger.load(turn.run_id, tenant_id=turn.tenant_id)) is None:
            raise not_found("run")
        return await self._requesters.of(state.info)

    async def _go_on(self, turn: Turn, caller: ciel.Caller) -> str:
        stream = self._agent.astream_resume(
            turn.run_id,
            detailed=True,
            tenant_id=turn.tenant_id,
            roles=caller.roles,
            deps=caller.deps,
        )
        async with contextlib.aclosing(stream):
            status = await self._relay(turn, stream)
        # Another process may have taken some of the steps.
        if state := await self._ledger.load(turn.run_id, tenant_id=turn.tenant_id):
            turn.read(state)
        return status

    async def _relay(self, turn: Turn, run_events: Events) -> str:
        """Show a run's events in its turn, and return the status with which it stops."""
        async for event in run_events:
            turn.apply(event)
            self._changes.turn_changed(turn)
            if isinstance(event, events.RunFinished):
                return event.response.status
        raise AssertionError("A run's last event is RunFinished.")

    async def _come_to_rest(
        self, turn: Turn, status: str, caller: ciel.Caller, tried: set[str]
    ) -> None:
        """Read the turn's approvals. One may have been decided while this process drove the run."""
        while any(call.approval_ids for call in turn.calls):
            await self._transcript.read_approvals(turn)
            if status != "waiting" or not (decided := turn.decided_ids() - tried):
                break
            tried |= decided
            status = await self._go_on(turn, caller)
        turn.status = status

    def _hold(self, job: _Job, turn: Turn) -> None:
        job.turn, turn.is_local, turn.status = turn, True, "running"
        self._transcript.live[turn.tenant_id, turn.run_id] = turn
        job.begun.set()
        self._changes.turn_changed(turn)
        self._changes.conversation_changed(turn.conversation)

    def _release(self, turn: Turn) -> None:
        if turn.is_local:
            del self._transcript.live[turn.tenant_id, turn.run_id]
            self._changes.turn_changed(turn)
        self._changes.conversation_changed(turn.conversation)
        for _, approval in turn.open_approvals():
            self._changes.approval_changed(approval)


def _copy_of(refusal: Refusal) -> Refusal:
    status, message = refusal.status, refusal.message
    return Refusal(status, message, code=refusal.code, retry_after=refusal.retry_after)
