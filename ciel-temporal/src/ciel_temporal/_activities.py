"""The steps of the agent loop, as activities. Each can be repeated, on any worker."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Coroutine
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

import ciel
from ciel.providers import ProviderError, RateLimitError, UnavailableError
from ciel.runtime import AskModel, RunCalls, RunState, Tool, advance, next_step, resumed
from ciel_temporal._routes import Routes
from ciel_temporal._runs import StoredRuns, with_failure
from ciel_temporal._settings import Settings
from ciel_temporal._workflow import ASK, CALL, WAIT, WITHDRAW, Errand, Job, Step

_log = logging.getLogger("ciel.temporal")

_PASSING = (RateLimitError, UnavailableError)
_LASTING = (
    ProviderError,
    ciel.ConfigError,
    ciel.DefinitionError,
    ciel.PluginError,
    ciel.TenantRequired,
    ciel.UnknownRun,
    ciel.UnknownTenant,
)
_LONGEST_PAUSE = 3
_SPARE_SECONDS = 600


class _Undecided(Exception):
    """Nobody has approved or denied yet."""


class Activities:
    """What a worker does for an agent's runs."""

    def __init__(self, agent: ciel.Agent, settings: Settings) -> None:
        self._agent = agent
        self._routes = Routes(agent.toolbox, settings)
        self._runs = StoredRuns(agent)

    @activity.defn(name=ASK)
    async def ask(self, job: Job) -> Step:
        return await self._attempt(job, self._ask(job), job.attempts)

    @activity.defn(name=CALL)
    async def call(self, job: Job, errand: Errand) -> Step:
        return await self._attempt(job, self._call(job, errand), job.attempts)

    @activity.defn(name=WAIT)
    async def wait(self, job: Job) -> Step:
        return await self._attempt(job, self._wait(job), None)

    @activity.defn(name=WITHDRAW)
    async def withdraw(self, job: Job) -> Step:
        return await self._attempt(job, self._withdraw(job), job.attempts)

    async def _ask(self, job: Job) -> Step:
        state = await self._runs.load(job.run_id, job.tenant_id)
        if isinstance(next_step(state), AskModel):
            turn, reply = state.turn, await self._agent.steps.ask(state)
            state = await self._runs.change(
                state, lambda now: advance(now, reply) if now.turn == turn else None
            )
        return await self._next(state)

    async def _call(self, job: Job, errand: Errand) -> Step:
        state = await self._runs.load(job.run_id, job.tenant_id)
        if _is_open(state, errand):
            await self._check_queue(state, errand)
            result = await self._result(state, errand.position)
            outcome = {errand.position: result}
            state = await self._runs.change(
                state, lambda now: advance(now, outcome) if _is_open(now, errand) else None
            )
        return await self._next(state)

    async def _result(self, state: RunState, position: int) -> ciel.ToolResult:
        """Outwait full slots, or another worker's claim until it is settled or its lease ends."""
        pause = 1
        while True:
            result = (await self._agent.steps.call(state, [position]))[position]
            if result.error_kind != "in_progress":
                return result
            await asyncio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    async def _wait(self, job: Job) -> Step:
        state = await self._runs.load(job.run_id, job.tenant_id)
        if await self._runs.needs_person(state):
            raise _Undecided
        state = await self._runs.change(
            state, lambda now: resumed(now) if now.status == "waiting" else None
        )
        return await self._next(state)

    async def _withdraw(self, job: Job) -> Step:
        await self._runs.withdraw_approvals(job.run_id, job.tenant_id)
        return Step("end")

    async def _next(self, state: RunState) -> Step:
        step = next_step(state)
        if isinstance(step, AskModel):
            return Step("ask", state.version, state.turn)
        if isinstance(step, RunCalls):
            return Step("call", state.version, state.turn, await self._errands(state, step))
        return Step("wait" if step.status == "waiting" else "end", state.version, state.turn)

    async def _errands(self, state: RunState, step: RunCalls) -> list[Errand]:
        tools = await self._agent.toolbox.atools(tenant_id=state.info.tenant_id)
        by_name = {tool.spec.wire_name: tool for tool in tools}
        called = {position: by_name.get(state.calls[position].name) for position in step.positions}
        return [
            Errand(state.turn, position, self._routes.queue_of(tool), _time_limit(tool))
            for position, tool in called.items()
        ]

    async def _check_queue(self, state: RunState, errand: Errand) -> None:
        """A tool never runs on a machine that this worker's own config keeps it from."""
        [own] = await self._errands(state, RunCalls((errand.position,)))
        if own.queue != errand.queue:
            raise ciel.ConfigError(
                f"A call of {state.calls[errand.position].name!r} came on the queue "
                f"{errand.queue!r}, but by this worker's config it belongs on {own.queue!r}. "
                "Give every worker the same toolsets and [temporal.queues]."
            )

    async def _attempt(
        self, job: Job, work: Coroutine[Any, Any, Step], attempts: int | None
    ) -> Step:
        """Do the work. Of an error, Temporal learns only its class and whether to try again."""
        try:
            return await _with_heartbeat(work, job.heartbeat_seconds / 5)
        except _Undecided:
            failure = ApplicationError(
                "The run is waiting for a person's approval.",
                type="ApprovalPending",
                category=ApplicationErrorCategory.BENIGN,
            )
        except Exception as error:
            is_lasting = isinstance(error, _LASTING) and not isinstance(error, _PASSING)
            is_final = is_lasting or activity.info().attempt == attempts
            await self._report(job, error, is_final=is_final)
            failure = ApplicationError(
                "A step failed. The worker's log says why.",
                type=type(error).__name__,
                non_retryable=is_final,
                category=ApplicationErrorCategory.BENIGN,  # It is in the log already.
            )
        raise failure  # Out here, so that the error is not chained to it and sent along.

    async def _report(self, job: Job, error: Exception, *, is_final: bool) -> None:
        what = _describe(error)
        then = "The run has failed" if is_final else "It will be tried again"
        trace = "" if isinstance(error, ciel.CielError) else _frames(error)
        _log.warning("A step of the run %s failed. %s. %s%s", job.run_id, then, what, trace)
        if is_final:
            with contextlib.suppress(Exception):  # The ledger may be what failed.
                state = await self._runs.load(job.run_id, job.tenant_id)
                await self._runs.change(state, lambda now: with_failure(now, what))


async def _with_heartbeat(work: Coroutine[Any, Any, Step], seconds: float) -> Step:
    """Only a cancelled run or a stopping worker stops the work.

    If the server has merely given this worker up, a tool under way is left to finish: the next
    worker then gets its result instead of `outcome_unknown`.
    """
    task = asyncio.create_task(work)
    while not task.done():
        try:
            if not (await asyncio.wait([task], timeout=seconds))[0]:
                activity.heartbeat()
        except asyncio.CancelledError:
            why = activity.cancellation_details()
            if why is None or why.cancel_requested or why.worker_shutdown:
                task.cancel()
                await asyncio.wait([task])
                raise
    return task.result()


def _is_open(state: RunState, errand: Errand) -> bool:
    step = next_step(state)
    return (
        isinstance(step, RunCalls)
        and state.turn == errand.turn
        and errand.position in step.positions
    )


def _time_limit(tool: Tool | None) -> float:
    """A last resort, above a wait for a slot, for a dead worker's lease, and the call itself."""
    return _SPARE_SECONDS + (3 * tool.timeout * (tool.retries + 1) if tool else 0)


def _describe(error: Exception) -> str:
    """Ciel's own errors hold no secret. Any other might, so only its class and place are told."""
    if isinstance(error, ciel.CielError):
        return f"{type(error).__name__}: {error}"
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} was raised in {last.filename}, line {last.lineno}."


def _frames(error: Exception) -> str:
    lines = traceback.format_tb(error.__traceback__)
    return "".join(["\nTraceback (most recent call last):\n", *lines]).rstrip()
