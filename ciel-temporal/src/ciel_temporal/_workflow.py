"""A run as a workflow. Its rules:

1. The run's state is in the ledger. History holds ids and numbers, never a prompt, an argument,
   a result or the text of an error.
2. Each activity does one step of the agent loop, saves the state, and answers with the next
   `Step`. Any of them may be repeated: the ledger's journal lets a call run once.
3. A wait for a person is one activity that the server retries, which adds nothing to history.

The names and fields here are a stored format: runs under way replay against them.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal

from temporalio import workflow
from temporalio.common import RetryPolicy

ASK, CALL, WAIT, WITHDRAW = "ciel.ask", "ciel.call", "ciel.wait", "ciel.withdraw"

_SECOND = timedelta(seconds=1)
_LONGEST_BACKOFF = timedelta(minutes=1)
_MODEL_LIMIT = timedelta(hours=1)


@dataclass(frozen=True)
class Job:
    """Which run it is, and how patient to be with it."""

    run_id: str
    tenant_id: str | None
    attempts: int
    heartbeat_seconds: float
    poll_seconds: float


@dataclass(frozen=True)
class Errand:
    """One open call: its place in the run, where it runs and how long it may take."""

    turn: int
    position: int
    queue: str
    seconds: float


@dataclass(frozen=True)
class Step:
    """What comes next for the stored state of that version."""

    kind: Literal["ask", "call", "wait", "end"]
    version: int = 0
    turn: int = 0
    errands: list[Errand] = field(default_factory=list)


@workflow.defn(name="ciel.run", sandboxed=False)
class Run:
    """Takes a stored run to its end, from wherever it stands."""

    @workflow.init
    def __init__(self, job: Job) -> None:
        self._job = job
        self._waits_by_turn: dict[int, int] = {}

    @workflow.run
    async def run(self, job: Job) -> None:
        step = Step("ask")  # Where no question is due, this only tells the next step.
        try:
            while step.kind != "end":
                if workflow.info().is_continue_as_new_suggested():
                    workflow.continue_as_new(job)
                step = await self._take(step)
        except asyncio.CancelledError:
            await self._work(WITHDRAW, _LONGEST_BACKOFF)
            raise

    async def _take(self, step: Step) -> Step:
        if step.kind == "call":
            started = [self._work(CALL, e.seconds * _SECOND, e) for e in step.errands]
        elif step.kind == "wait":
            await self._pace(step.turn)
            started = [self._wait()]
        else:
            started = [self._work(ASK, _MODEL_LIMIT)]
        # This lets every call settle first, and raises a cancellation that an activity outran.
        steps = []
        for outcome in await asyncio.gather(*started, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
            steps.append(outcome)
        return max(steps, key=lambda step: step.version)

    async def _pace(self, turn: int) -> None:
        """A call may be pending on something other than the inbox. Do not spin on it."""
        waits = self._waits_by_turn[turn] = self._waits_by_turn.get(turn, 0) + 1
        if waits > 1:
            await workflow.sleep(min(waits / 4, self._job.poll_seconds))

    def _work(
        self, name: str, limit: timedelta, errand: Errand | None = None
    ) -> workflow.ActivityHandle[Step]:
        return workflow.start_activity(
            name,
            args=[self._job, errand] if errand else [self._job],
            result_type=Step,
            task_queue=errand.queue if errand else None,
            start_to_close_timeout=limit,
            heartbeat_timeout=self._job.heartbeat_seconds * _SECOND,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            retry_policy=RetryPolicy(
                initial_interval=_SECOND,
                backoff_coefficient=2,
                maximum_interval=_LONGEST_BACKOFF,
                maximum_attempts=self._job.attempts,
            ),
        )

    def _wait(self) -> workflow.ActivityHandle[Step]:
        return workflow.start_activity(
            WAIT,
            self._job,
            result_type=Step,
            start_to_close_timeout=_LONGEST_BACKOFF,
            heartbeat_timeout=self._job.heartbeat_seconds * _SECOND,
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            retry_policy=RetryPolicy(
                initial_interval=_SECOND / 2,
                backoff_coefficient=1.2,
                maximum_interval=self._job.poll_seconds * _SECOND,
                maximum_attempts=0,  # No limit: the approval's expiry ends the wait.
            ),
        )
