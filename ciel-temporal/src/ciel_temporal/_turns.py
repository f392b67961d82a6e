"""How the runs of a remembered conversation take turns, without holding a worker's slot.

A run whose turn has not come leaves its activity at once. The worker then keeps the run's place,
and signals it when its turn comes. If that worker dies, the run's own timer wakes it.

A place lasts for 90 s after the start and after each step. If no worker gets to a run in that time,
later messages may be answered before it or beside it. The transcript stays valid even then.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import time
from collections.abc import AsyncIterator

import ciel
from ciel.runtime import ConversationStore, RunState
from ciel_ledger import LedgerError
from ciel_temporal._runs import StoredRuns
from ciel_temporal._signals import Wake
from ciel_temporal._stops import is_stopped

# No process renews a run's place between its steps, so the place outlasts their usual pauses.
_PLACE_SECONDS = 90
_MOST_WAITING = 1000
_SECONDS_PER_PLACE, _LONGEST_PAUSE = 0.1, 10


class Turns:
    """The places of runs in their conversations. A run that is not remembered needs none."""

    def __init__(self, agent: ciel.Agent) -> None:
        self._store: ConversationStore = agent.toolbox.plugins.ask_one("ciel_conversation_store")

    async def take(self, state: RunState) -> int:
        """Queue a run unless it is queued, and return how many runs are ahead of it."""
        if not state.info.remember:
            return 0
        return await self._store.take_turn(state, lease=_PLACE_SECONDS)

    @contextlib.asynccontextmanager
    async def kept_after(self, state: RunState) -> AsyncIterator[None]:
        """A step holds the turn by a short lease. Lengthen it for the next step or attempt."""
        try:
            yield
        finally:
            if state.info.remember:
                with contextlib.suppress(LedgerError):
                    await self._store.renew_turn(state.info, lease=_PLACE_SECONDS)

    async def end(self, state: RunState) -> None:
        if state.info.remember:
            with contextlib.suppress(LedgerError):  # The lease ends by itself.
                await self._store.end_turn(state.info)


class TurnWatcher:
    """The runs that one worker has sent away to wait. Only the worker's event loop uses it."""

    def __init__(self, turns: Turns, runs: StoredRuns, wake: Wake) -> None:
        self._turns = turns
        self._runs = runs
        self._wake = wake
        self._waiting: dict[str | None, dict[str, asyncio.Task[None]]] = {}

    async def must_wait(self, state: RunState) -> bool:
        """Queue a run. If others are ahead of it, signal it once they are not."""
        if not (ahead := await self._turns.take(state)):
            return False
        tenant_id, run_id = state.info.tenant_id, state.info.run_id
        waiting = self._waiting.setdefault(tenant_id, {})
        if earlier := waiting.pop(run_id, None):
            earlier.cancel()
        if len(waiting) < _MOST_WAITING:
            watch = self._watch(tenant_id, run_id, ahead)
            waiting[run_id] = asyncio.create_task(watch, context=contextvars.Context())
        return True

    def hand_over(self) -> None:
        """Wake every run, so that another worker keeps its place."""
        for tenant_id, waiting in self._waiting.items():
            for run_id, task in waiting.items():
                task.cancel()
                self._wake(tenant_id, run_id)
        self._waiting.clear()

    async def _watch(self, tenant_id: str | None, run_id: str, ahead: int) -> None:
        try:
            if await self._turn_comes(tenant_id, run_id, ahead):
                self._wake(tenant_id, run_id)
        finally:
            waiting = self._waiting.get(tenant_id, {})
            if waiting.get(run_id) is asyncio.current_task():
                del waiting[run_id]
                if not waiting:
                    del self._waiting[tenant_id]

    async def _turn_comes(self, tenant_id: str | None, run_id: str, ahead: int) -> bool:
        began = time.monotonic()
        while ahead:
            slowing = min((time.monotonic() - began) / 20, 1)
            await asyncio.sleep(min(_SECONDS_PER_PLACE * ahead, _LONGEST_PAUSE) + slowing)
            try:
                state = await self._runs.load(run_id, tenant_id)
                if is_stopped(state):  # Its prompt must not join the conversation.
                    return False
                ahead = 0 if state.status else await self._turns.take(state)
            except LedgerError:
                continue
            except ciel.UnknownRun:  # It was erased, which its next step reports.
                break
        return True
