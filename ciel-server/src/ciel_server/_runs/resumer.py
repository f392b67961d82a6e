"""Resuming a run once what it waits for has been decided, whoever decided it and wherever.

The ledger hands each due run to one process, and hands it out again if it is still due a minute
later. So a decision survives a restart, a crash and an outage of the model.
"""

from __future__ import annotations

import contextlib

import attrs

import ciel
from ciel_ledger import ALL_TENANTS, Approval, Ledger, LedgerError, Run
from ciel_server._refusals import STOPPED, Refusal
from ciel_server._runs.requesters import Requesters
from ciel_server._runs.runner import Runner
from ciel_server._runs.transcript import Transcript
from ciel_server._runs.turn import Turn

ATTEMPTS = 10  # After so many failures, a run is left for its user to try again.


@attrs.frozen
class Resumer:
    _ledger: Ledger
    _runner: Runner
    _transcript: Transcript
    _requesters: Requesters

    async def after_decision(self, approval: Approval) -> None:
        """Resume at once after a decision in this process. If that fails, `resume_due` will."""
        tenant_id = approval.tenant_id
        with contextlib.suppress(LedgerError):
            if not self._runner.is_on_temporal and not self._runner.is_draining:
                due = await self._ledger.atake_due_runs(
                    tenant_id=tenant_id, waiting_for=approval.id
                )
                self._resume(due)
            elif self._runner.is_on_temporal:  # A run that began in a process has no workflow.
                await self._resume_all_that_wait_for(approval)

    async def resume_due(self, decided: list[Approval]) -> None:
        """Resume the runs that are due. On Temporal, the workers watch for decisions themselves."""
        if self._runner.is_on_temporal or self._runner.is_draining:
            return
        self._resume(await self._ledger.atake_due_runs(tenant_id=ALL_TENANTS))
        for approval in decided:
            # The process that was handed the run may lack the `deps` that this one has.
            if self._requesters.has_deps_of(approval.tenant_id, approval.user):
                await self._resume_all_that_wait_for(approval)

    async def for_its_user(self, turn: Turn, caller: ciel.Caller) -> Turn:
        """Resume a due run that has waited for its user's `deps`, and return its turn."""
        is_due = not turn.is_local and turn.decided_ids()
        if (
            is_due
            and turn.user == caller.user
            and self._requesters.has_deps_of(*turn.conversation[:2])
        ):
            run = await self._ledger.arun(turn.run_id, tenant_id=turn.tenant_id)
            if self._should_resume(run):
                with contextlib.suppress(Refusal):
                    return await self._runner.resume(run)()
        return turn

    async def _resume_all_that_wait_for(self, approval: Approval) -> None:
        for run in await self._ledger.aruns(tenant_id=approval.tenant_id, waiting_for=approval.id):
            turn = await self._transcript.turn(run)
            if approval.id in turn.awaited and turn.error is not STOPPED:
                self._resume([run])

    def _resume(self, runs: list[Run]) -> None:
        for run in filter(self._should_resume, runs):
            with contextlib.suppress(Refusal):  # Its user has too many runs. It stays due.
                self._runner.resume(run)

    def _should_resume(self, run: Run) -> bool:
        if run.is_active:  # When its driver stops, the ledger makes it due again.
            return False
        failure = self._transcript.failures.get((run.tenant_id, run.run_id))
        if failure is None or failure.version != run.version:
            return True
        return failure.error.code == "needs_user" or not (
            failure.is_final or failure.count >= ATTEMPTS
        )
