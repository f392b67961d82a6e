"""The steps of the agent loop, as activities. Each can be repeated, on any worker."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from functools import partial

import attrs
from temporalio import activity

import ciel
from ciel.runtime import (
    AskModel,
    ChatResponse,
    RunCalls,
    RunConflict,
    RunState,
    Tool,
    advance,
    next_step,
)
from ciel_temporal._admission import Admission
from ciel_temporal._attempts import Work, attempt, unless_ledger_is_down, unless_limited
from ciel_temporal._batches import batches_of
from ciel_temporal._messages import APPROVAL_POLL_SECONDS, CALLS, STEP, WITHDRAW, Batch, Job, Step
from ciel_temporal._queue_guard import IsServed, QueueGuard
from ciel_temporal._routes import Routes
from ciel_temporal._runs import StoredRuns, held_up, reopen
from ciel_temporal._settings import Settings
from ciel_temporal._signals import Wake
from ciel_temporal._stops import is_stopped
from ciel_temporal._turns import Turns, TurnWatcher

Results = Mapping[int, ciel.ToolResult]


class Activities:
    """What a worker on these task queues does for an agent's runs."""

    def __init__(
        self, agent: ciel.Agent, settings: Settings, queues: Collection[str], wake: Wake
    ) -> None:
        self.admissions = {queue: Admission(settings.concurrency) for queue in queues}
        self._steps = agent.steps
        self._toolbox = agent.toolbox
        self._settings = settings
        self._routes = Routes(agent.toolbox, settings)
        self._guard = QueueGuard.of(agent.toolbox)
        self._runs = StoredRuns(agent)
        self._turns = Turns(agent)
        self._wake = wake
        self.turn_watcher = TurnWatcher(self._turns, self._runs, wake)

    @activity.defn(name=STEP)
    async def step(self, job: Job) -> Step:
        return await self._if_there_is_room(job, partial(self._step, job))

    @activity.defn(name=CALLS)
    async def calls(self, job: Job, batch: Batch) -> Step:
        return await self._if_there_is_room(job, partial(self._calls, job, batch))

    @activity.defn(name=WITHDRAW)
    async def withdraw(self, job: Job) -> Step:
        return await attempt(self._runs, self._turns, job, partial(self._withdraw, job))

    async def _if_there_is_room(self, job: Job, work: Work) -> Step:
        admission, runs = self.admissions[activity.info().task_queue], self._runs
        if not admission.enter(job):
            return Step("full")
        try:
            patient = partial(unless_ledger_is_down, runs, job, partial(unless_limited, work))
            return await attempt(runs, self._turns, job, patient)
        finally:
            admission.leave(job)

    # The steps

    async def _step(self, job: Job) -> Step:
        """Ask the model if that is due, or reopen the calls of a run that need wait no longer."""
        state = await self._runs.load(job.run_id, job.tenant_id)
        if isinstance(next_step(state), AskModel):
            if await self.turn_watcher.must_wait(state):
                return Step("full")
            state = await self._ask(job, state)
        elif state.status == "waiting":
            if (step := await self._next_step(state)).kind == "wait":
                return step
            state = await self._runs.change(state, reopen)
        return await self._next_step(state)

    async def _ask(self, job: Job, state: RunState) -> RunState:
        faults = await self._faults_of(state)
        try:
            async with self._turns.kept_after(state):
                reply = await self._steps.ask(state)
        except RunConflict:  # The run has changed since it was read, so its next step may have.
            return await self._runs.load(job.run_id, job.tenant_id)
        change = partial(_with_reply, state, reply, faults)
        return await self._runs.keep(job.run_id, job.tenant_id, change)

    async def _calls(self, job: Job, batch: Batch) -> Step:
        """Make a batch's calls: all that may start, and then those that had to follow them."""
        state = await self._runs.load(job.run_id, job.tenant_id)
        has_waited = bool(state.reopened)
        while positions := await self._startable_here(state, batch):
            if await self.turn_watcher.must_wait(state):
                return Step("full")
            faults = await self._faults_of(state)
            with self._guard.checking(job.run_id, await self._served_calls(state, faults)):
                async with self._turns.kept_after(state):
                    if job.delay.call_seconds < self._settings.outage_seconds:
                        results = await self._call_or_postpone(state, positions, faults)
                    else:
                        results = await self._steps.call(state, positions)
            change = partial(_with_results, batch, results, faults)
            state = await self._runs.keep(job.run_id, job.tenant_id, change)
        if has_waited:  # A withdrawal is no decision, so nothing else wakes those runs.
            for run_id in await self._runs.left_waiting_by(state):
                self._wake(job.tenant_id, run_id)
        return await self._next_step(state)

    async def _call_or_postpone(
        self, state: RunState, positions: list[int], faults: Mapping[str, str]
    ) -> Results:
        """Make calls, but leave open each one that an outage keeps from beginning."""
        if faults:
            # The core postpones a reopened call if its tool may belong to the missing toolset.
            # It does the same if `available` raises, which is no outage.
            tools = await self._tools_of_calls(state)
            more = [place for place in positions if not getattr(tools[place], "available", None)]
            state = attrs.evolve(state, reopened=(*state.reopened, *more))
        results = await self._steps.call(state, positions)
        return {place: _open_if_unavailable(result) for place, result in results.items()}

    async def _withdraw(self, job: Job) -> Step:
        state = await self._runs.load(job.run_id, job.tenant_id)
        await self._runs.cancel(state)
        await self._turns.end(state)
        return Step("end")

    # Order and routing

    async def _next_step(self, state: RunState) -> Step:
        step, version, turn = next_step(state), state.version, state.turn
        if is_stopped(state):  # This step may have taken the turn again after the run stopped.
            await self._turns.end(state)
        if isinstance(step, AskModel):
            return Step("ask", version, turn)
        if isinstance(step, RunCalls):
            tools, startable = await self._tools_of_calls(state), await self._steps.startable(state)
            return Step("call", version, turn, batches_of(state, tools, startable, self._routes))
        if step.status != "waiting":
            return Step("end", version, turn)
        expiry = None if held_up(state) else await self._runs.first_expiry(state)
        # If the approval is still open after its expiry, this clock is ahead of the database's.
        if expiry and (left := (expiry - datetime.now(UTC)).total_seconds()) > 0:
            return Step("wait", version, turn, seconds=min(left, APPROVAL_POLL_SECONDS))
        return Step("retry", version, turn)

    async def _startable_here(self, state: RunState, batch: Batch) -> list[int]:
        """Return a batch's calls that are open, next in their `serial` group and on this queue."""
        if not _has_open_calls(state, batch):
            return []
        startable = set(batch.positions).intersection(await self._steps.startable(state))
        tools = await self._tools_of_calls(state)
        return [place for place in sorted(startable) if self._belongs_on(batch.queue, tools[place])]

    def _belongs_on(self, queue: str, tool: Tool | None) -> bool:
        own = self._routes.queue_of(tool)
        if tool is None or own == queue:
            return True
        if queue == self._settings.task_queue:
            return False  # It was routed while its toolset was out of reach, so route it again.
        # The tool is not named, since it may be hidden from the run's caller.
        raise ciel.ConfigError(
            f"A call came on the queue {queue!r}, but by this worker's config it belongs on "
            f"{own!r}. Give every worker the same toolsets and [temporal.queues]."
        )

    async def _tools_of_calls(self, state: RunState) -> list[Tool | None]:
        """Return each call's tool whatever the run's roles, which may change before it starts."""
        by_name = {tool.spec.wire_name: tool for tool in await self._tools_of(state)}
        if any(call.name not in by_name for call in state.calls):
            # A call of `connect_TOOLSET` goes on when its user has the toolset's own tools instead.
            signed_out = await self._toolbox.aall_tools(tenant_id=state.info.tenant_id)
            by_name = {tool.spec.wire_name: tool for tool in signed_out} | by_name
        return [by_name.get(call.name) for call in state.calls]

    async def _tools_of(self, state: RunState) -> list[Tool]:
        """A toolset that is listed with an access token has other tools for each user."""
        return await self._toolbox.aall_tools(tenant_id=state.info.tenant_id, user=state.info.user)

    async def _faults_of(self, state: RunState) -> Mapping[str, str]:
        return await self._toolbox.afaults(tenant_id=state.info.tenant_id, user=state.info.user)

    async def _served_calls(self, state: RunState, faults: Mapping[str, str]) -> IsServed:
        """A tool that only a sub-agent has runs where that agent does, unless it is routed."""
        is_routing = bool(self._settings.queues)
        tools = await self._tools_of(state) if is_routing else []
        own = {tool.name for tool in tools}

        def is_served(call: ciel.Call) -> bool:
            tool = call.tool
            if call.parent and tool and not self._routes.named_queue_of(tool):
                may_be_own = tool.name in own or (tool.toolset and tool.toolset.name in faults)
                if not may_be_own:
                    return True
            return self._routes.queue_of(tool) in self.admissions

        return is_served


def _with_reply(
    asked: RunState, reply: ChatResponse, faults: Mapping[str, str], now: RunState
) -> RunState | None:
    """Return the state after a reply, or None if another worker has stored its own."""
    if now.status or (now.turn, len(now.messages)) != (asked.turn, len(asked.messages)):
        return None
    return attrs.evolve(advance(now, reply), faults=faults)


def _with_results(
    batch: Batch, results: Results, faults: Mapping[str, str], now: RunState
) -> RunState | None:
    if not _has_open_calls(now, batch):
        return None
    return attrs.evolve(advance(now, results), faults=faults)


def _has_open_calls(state: RunState, batch: Batch) -> bool:
    if state.status or state.turn != batch.turn or not state.answers:
        return False
    return any(state.answers[place] is None for place in batch.positions)


def _open_if_unavailable(result: ciel.ToolResult) -> ciel.ToolResult:
    """This cannot repeat an effect: if the tool did begin, the journal has stored its result."""
    if result.error_kind == "failed" and isinstance(result.exception, ciel.ToolUnavailable):
        return ciel.ToolResult.from_dict(result.to_dict() | {"error_kind": "in_progress"})
    return result
