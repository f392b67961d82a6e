"""Reading and changing the runs that the ledger stores."""

from __future__ import annotations

import asyncio
import contextlib
import time
import weakref
from collections.abc import Callable
from datetime import datetime

import attrs

import ciel
from ciel.runtime import RunConflict, RunState, pending_calls, resumed
from ciel_ledger import Approval, ApprovalClosed, Ledger, LedgerError
from ciel_temporal._stops import has_ended, is_cancelled, with_cancellation, with_cancelled_calls

Change = Callable[[RunState], RunState | None]

_KEEP_SECONDS = 30


class StoredRuns:
    """An agent's runs and what they wait for in the ledger's inbox."""

    def __init__(self, agent: ciel.Agent) -> None:
        ledger = agent.toolbox.plugins.ask_one("ciel_run_store")
        if not isinstance(ledger, Ledger):
            raise ciel.ConfigError(
                "Runs on Temporal are kept in a ledger, and this agent has none. "
                "Add [ledger] to the config, or pass plugins=[ciel_ledger.Ledger(url)]."
            )
        self.ledger = ledger
        self._saving = weakref.WeakValueDictionary[tuple[str | None, str], asyncio.Lock]()

    async def add(self, state: RunState) -> None:
        await self.ledger.save(state, expected_version=None)

    async def load(self, run_id: str, tenant_id: str | None) -> RunState:
        state = await self.ledger.load(run_id, tenant_id=tenant_id)
        if state is None:
            raise ciel.UnknownRun(f"There is no run {run_id!r} for this tenant.")
        return state

    async def change(self, state: RunState, change: Change) -> RunState:
        """Save `change(state)`, unless that is None. After a conflict, reload and try again."""
        while changed := change(state):
            changed = attrs.evolve(changed, version=state.version + 1)
            try:
                await self.ledger.save(changed, expected_version=state.version)
            except RunConflict:
                state = await self.load(state.info.run_id, state.info.tenant_id)
            else:
                return changed
        return state

    async def keep(self, run_id: str, tenant_id: str | None, change: Change) -> RunState:
        """Save a step's outcome. Only this worker has it, so a short outage is waited out."""
        deadline = time.monotonic() + _KEEP_SECONDS
        # A run's batches take turns, since all but one of their saves would be refused.
        async with self._saving.setdefault((tenant_id, run_id), asyncio.Lock()):
            while True:
                try:
                    return await self.change(await self.load(run_id, tenant_id), change)
                except LedgerError:
                    if time.monotonic() > deadline:
                        raise
                await asyncio.sleep(1)

    async def first_expiry(self, state: RunState) -> datetime | None:
        """If all that the run waits for is still in the inbox, say when the first expires."""
        awaited = state.pending if state.status == "waiting" else []
        if not awaited:
            return None
        info = state.info
        inbox = await self.ledger.apending(tenant_id=info.tenant_id, run_id=info.run_id)
        expiries = {approval.id: approval.expires_at for approval in inbox}
        if all(call.id in expiries for call in awaited):
            return min(expiries[call.id] for call in awaited)
        return None

    async def waiting_for(self, entry: Approval) -> set[str]:
        """Return the ids of the runs that may wait for an entry: its own, and any that joined."""
        own = {entry.run_id} if entry.run_id else set()
        if entry.session_id is None:
            return own
        runs = await self.ledger.aruns(tenant_id=entry.tenant_id, waiting_for=entry.id, limit=None)
        return own | {run.run_id for run in runs}

    async def left_waiting_by(self, state: RunState) -> set[str]:
        """Return the runs that have joined an approval which this run has since withdrawn."""
        info, left = state.info, set[str]()
        if info.session_id is not None:
            for entry in await self.ledger.aapprovals(tenant_id=info.tenant_id, run_id=info.run_id):
                if entry.status == "withdrawn":
                    left |= await self.waiting_for(entry)
        return left - {info.run_id}

    async def cancel(self, state: RunState) -> None:
        """Mark a run as cancelled, and deny what it waits for unless another run does so too."""
        tenant_id, run_id = state.info.tenant_id, state.info.run_id
        # The mark comes first, so that of two runs cancelled at once, one sees the other's.
        state = await self.change(state, with_cancellation)
        denied = set()
        for entry in await self.ledger.apending(tenant_id=tenant_id, run_id=run_id):
            if not await self._is_awaited(entry, other_than=run_id):
                with contextlib.suppress(ApprovalClosed):
                    await self.ledger.adeny(
                        entry.id, tenant_id=tenant_id, by="ciel", reason="the run was cancelled"
                    )
                    denied.add(entry.id)
        await self.change(state, lambda now: with_cancelled_calls(now, denied))

    async def _is_awaited(self, entry: Approval, *, other_than: str) -> bool:
        if entry.run_id is None:  # It belongs to a call outside any run, which this run joined.
            return True
        for run_id in await self.waiting_for(entry) - {other_than}:
            other = await self.ledger.load(run_id, tenant_id=entry.tenant_id)
            if other and other.answers and not is_cancelled(other):
                return True
        return False


def held_up(state: RunState) -> list[ciel.ToolResult]:
    """Return the results of the calls that wait for something other than the ledger's inbox."""
    return [answer for answer in state.answers if answer and _is_held_up(answer)]


def _is_held_up(result: ciel.ToolResult) -> bool:
    if result.error_kind == "approval_pending":  # Another service may wait for its own approval.
        return not result.metadata.keys() & {"approval_id", "pending"}
    return result.error_kind == "in_progress" and not result.metadata.get("waits_for_earlier_call")


def reopen(state: RunState) -> RunState | None:
    """Return a waiting run with its waiting calls open again, or None for any other run.

    The core lets a call in `reopened` outwait any outage, to protect what a person has done for
    it. So only a pending call is listed there, and the others wait for `outage_seconds`.
    """
    if state.status != "waiting":
        return None
    reopened = set(state.reopened)
    for place, answer in enumerate(state.answers):
        if answer and pending_calls(answer):
            reopened.add(place)
    return attrs.evolve(resumed(state), reopened=tuple(sorted(reopened)))


def with_roles(state: RunState, roles: frozenset[str]) -> RunState | None:
    """Return the state with these roles, or None if that changes nothing.

    Waiting calls are reopened, so that one whose tool is now hidden stops waiting for approval.
    """
    if roles == state.info.roles or has_ended(state):
        return None
    changed = attrs.evolve(state, info=attrs.evolve(state.info, roles=roles))
    return reopen(changed) or changed
