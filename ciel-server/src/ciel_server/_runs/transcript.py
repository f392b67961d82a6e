"""Reading turns: the live one if this process drives its run, and else the stored one."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

import attrs

import ciel
from ciel_ledger import Ledger, Run, UnknownApproval
from ciel_server._refusals import Refusal, not_found
from ciel_server._runs.turn import METADATA_KEY, Conversation, Turn, prompt_position

if TYPE_CHECKING:
    from ciel_server._runs.temporal import TemporalRuns

RunKey = tuple[str | None, str]  # A tenant and a run's id.

_FAILURES_KEPT = 10_000
_APPROVALS_OF_A_RUN = 500
_JUST_SAVED = timedelta(seconds=5)
_LONGEST_STEP = timedelta(minutes=10)
_NO_DRIVER = Refusal(503, "The run was interrupted. Try it again.", code="interrupted")


@attrs.frozen
class Failure:
    """Why this process stopped driving a run, which then had this `version`."""

    error: Refusal
    version: int
    count: int
    is_final: bool


class Transcript:
    """It also keeps the live turns and the failures, which the runner writes."""

    def __init__(self, ledger: Ledger, temporal: TemporalRuns | None) -> None:
        self._ledger = ledger
        self._temporal = temporal
        self.live: dict[RunKey, Turn] = {}
        self.failures = collections.OrderedDict[RunKey, Failure]()

    async def runs(
        self, conversation: Conversation, *, before: str | None = None, limit: int
    ) -> tuple[list[Run], str | None]:
        """Return a conversation's runs, newest first, and the cursor of the older ones."""
        tenant_id, user, session_id = conversation
        found = await self._ledger.aruns(
            tenant_id=tenant_id, user=user, session_id=session_id, before=before, limit=limit + 1
        )
        cursor = found[limit - 1].run_id if len(found) > limit else None
        # To the ledger, a user of None means anybody.
        return [run for run in found[:limit] if run.user == user], cursor

    async def newest_first(self, conversation: Conversation, limit: int) -> AsyncIterator[Turn]:
        runs, _ = await self.runs(conversation, limit=limit)
        for run in runs:
            yield await self.turn(run)

    async def page(
        self, conversation: Conversation, *, before: str | None = None, limit: int
    ) -> tuple[list[Turn], str | None]:
        """Return the newest turns in the order of their start, and the cursor of older ones."""
        runs, cursor = await self.runs(conversation, before=before, limit=limit)
        return [await self.turn(run) for run in reversed(runs)], cursor

    async def current(self, turn: Turn) -> Turn:
        return await self.turn(await self._ledger.arun(turn.run_id, tenant_id=turn.tenant_id))

    async def turn(self, run: Run) -> Turn:
        key = (run.tenant_id, run.run_id)
        if live := self.live.get(key):
            return live
        turn = await self.stored(run)
        if turn.status == "waiting" and turn.decided_ids():
            turn.status = "running"  # It is about to be resumed.
        if turn.status == "running" and (error := await self._interruption(run)):
            turn.status, turn.error = "interrupted", error
        return self.live.get(key, turn)

    async def stored(self, run: Run) -> Turn:
        """Return a run just as the ledger has it."""
        if (state := await self._ledger.load(run.run_id, tenant_id=run.tenant_id)) is None:
            raise not_found("run")
        note = state.info.metadata.get(METADATA_KEY)
        turn = Turn(
            run_id=run.run_id,
            conversation=(run.tenant_id, run.user, run.session_id),
            started_at=run.started_at,
            prompt=state.messages[prompt_position(state)],
            note=note if isinstance(note, dict) else {},
            status=state.status or "running",
        )
        turn.read(state)
        if turn.calls:
            await self.read_approvals(turn)
        return turn

    async def read_approvals(self, turn: Turn) -> None:
        tenant_id = turn.tenant_id
        found = await self._ledger.aapprovals(
            tenant_id=tenant_id, run_id=turn.run_id, limit=_APPROVALS_OF_A_RUN
        )
        named = {id for call in turn.calls for id in call.approval_ids}
        for id in named - {approval.id for approval in found}:
            # The id may be another service's, or its record may have been pruned.
            with contextlib.suppress(UnknownApproval):
                approval = await self._ledger.aapproval(id, tenant_id=tenant_id)
                if approval.user == turn.user:
                    found.append(approval)
        turn.take_approvals(sorted(found, key=lambda each: (each.requested_at, each.id)))

    async def note_failure(self, turn: Turn, error: Refusal, *, is_final: bool) -> None:
        key, version = (turn.tenant_id, turn.run_id), -1
        with contextlib.suppress(ciel.CielError):  # The ledger may be what has failed.
            version = (await self._ledger.arun(turn.run_id, tenant_id=turn.tenant_id)).version
        earlier = self.failures.pop(key, None)
        self.failures[key] = Failure(error, version, earlier.count + 1 if earlier else 1, is_final)
        if len(self.failures) > _FAILURES_KEPT:
            self.failures.popitem(last=False)

    def status(self, run: Run) -> str:
        """Return a run's status for a list, without loading it."""
        if (run.tenant_id, run.run_id) in self.live:
            return "running"
        is_stopped = run.status == "running" and not self._temporal and self._why_stopped(run)
        return "interrupted" if is_stopped else run.status

    async def _interruption(self, run: Run) -> Refusal | None:
        return await self._temporal.failure_of(run) if self._temporal else self._why_stopped(run)

    def _why_stopped(self, run: Run) -> Refusal | None:
        if run.is_active:
            return None
        failure = self.failures.get((run.tenant_id, run.run_id))
        if failure and failure.version == run.version:
            return failure.error
        # Only a run of a conversation shows whether a process holds it.
        patience = _JUST_SAVED if run.session_id else _LONGEST_STEP
        is_left = run.status == "running" and datetime.now(UTC) - run.updated_at > patience
        return _NO_DRIVER if is_left else None
