"""A run as a workflow. Its rules:

1. The run's state is in the ledger, and history holds only what `_messages.py` describes.
2. Each activity does a step of the agent loop, saves the state, and returns the next `Step`.
   Any activity may be repeated, because the ledger's journal lets a call run only once.
3. A reply's calls run in a few batches for each queue, however many there are. When a batch ends,
   the calls that waited for it start at once, while the other batches go on.
4. A run that cannot go on waits for a signal, with a timer behind it. It then holds no worker.
5. A signal only means "look again". The flag that it sets is cleared before an activity reads the
   ledger, so a signal is either seen by that activity or ends the wait that follows it.

The workflow's name and the order of its commands are a stored format.
"""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import replace
from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError

from ciel_temporal import _released
from ciel_temporal._messages import (
    BATCHES_PER_QUEUE,
    CALLS,
    STEP,
    WAKE,
    WITHDRAW,
    Batch,
    Delay,
    Job,
    Step,
)

LONGEST_BACKOFF = timedelta(minutes=1)
LONGEST_DELAY = timedelta(days=7)
GAVE_UP = "HeldUpTooLong"

_STEP_SECONDS = 3600
_WITHDRAW_SECONDS = 600
_FIRST_ROOM_SECONDS, _LONGEST_ROOM_SECONDS = 15, 300


@workflow.defn(name="ciel.run", sandboxed=False)
class RunWorkflow:
    """Takes a stored run from its current state to its end."""

    @workflow.init
    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_woken = False
        self._room_seconds = _FIRST_ROOM_SECONDS
        self._limited_seconds = 0.0

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._is_woken = True

    @workflow.run
    async def run(self, job: Job) -> None:
        try:
            if not await _released.replay(job):
                await self._run_to_end()
        except asyncio.CancelledError:
            await self._start_activity(WITHDRAW, _WITHDRAW_SECONDS)
            raise

    async def _run_to_end(self) -> None:
        step = Step("ask")  # If no model request is due, its activity only returns the next step.
        while step.kind != "end":
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(self._job)
            self._is_woken = False
            if step.batches:
                step = await self._run_batches(step)
            else:
                [step] = await _steps_of([self._start_activity(STEP, _STEP_SECONDS)])
            await self._wait_if_needed(step)

    # Calls

    async def _run_batches(self, step: Step) -> Step:
        """Start a step's batches, and then the calls that become startable as those end."""
        started = {self._start_batch(batch): batch for batch in step.batches}
        taken = {position for batch in step.batches for position in batch.positions}
        running = list(started)
        try:
            while running:
                ended, running = await workflow.wait(running, return_when=asyncio.FIRST_COMPLETED)
                if any(handle.cancelled() or handle.exception() for handle in ended):
                    break
                if workflow.info().is_continue_as_new_suggested():
                    break
                for batch in _newest([handle.result() for handle in ended]).batches:
                    positions = [place for place in batch.positions if place not in taken]
                    on_queue = sum(started[handle].queue == batch.queue for handle in running)
                    if positions and batch.turn == step.turn and on_queue < BATCHES_PER_QUEUE:
                        rest = replace(batch, positions=positions)
                        running.append(self._start_batch(rest))
                        started[running[-1]] = rest
                        taken.update(positions)
        except asyncio.CancelledError:
            for handle in running:
                handle.cancel()
            await asyncio.gather(*started, return_exceptions=True)
            raise
        return _step_after(step, list(started.values()), await _steps_of(list(started)))

    def _start_batch(self, batch: Batch) -> workflow.ActivityHandle[Step]:
        return self._start_activity(CALLS, batch.seconds, batch)

    def _start_activity(
        self, name: str, seconds: float, batch: Batch | None = None
    ) -> workflow.ActivityHandle[Step]:
        return workflow.start_activity(
            name,
            args=[self._job, batch] if batch else [self._job],
            result_type=Step,
            task_queue=batch.queue if batch else None,
            start_to_close_timeout=timedelta(seconds=seconds),
            heartbeat_timeout=timedelta(seconds=self._job.heartbeat_seconds),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
            retry_policy=RetryPolicy(
                initial_interval=timedelta(seconds=1),
                backoff_coefficient=2,
                maximum_interval=LONGEST_BACKOFF,
                maximum_attempts=self._job.attempts,
            ),
        )

    # Waiting

    async def _wait_if_needed(self, step: Step) -> None:
        if step.kind == "full":
            # The timer matters only if the worker that owes the signal dies.
            await self._wait(self._room_seconds * workflow.random().uniform(1, 1.25))
            self._room_seconds = min(self._room_seconds * 2, _LONGEST_ROOM_SECONDS)
            return
        self._room_seconds, delay = _FIRST_ROOM_SECONDS, self._job.delay
        if step.kind != "limited":
            self._limited_seconds = 0
        if step.kind == "outage":
            delay = replace(delay, ledger_seconds=await self._back_off(delay.ledger_seconds))
        elif step.kind == "wait":
            await self._wait(step.seconds)
            delay = Delay(step.turn)
        elif step.kind == "limited":
            await self._wait_for_limit(step.seconds)
            delay = replace(delay, ledger_seconds=0)
        else:
            so_far = delay.call_seconds if delay.turn == step.turn else 0
            delay = Delay(
                step.turn, await self._back_off(so_far) if step.kind == "retry" else so_far
            )
        self._job = replace(self._job, delay=delay)

    async def _back_off(self, so_far: float) -> float:
        """Pause for a quarter of the delay so far, and return the new delay."""
        if so_far > LONGEST_DELAY.total_seconds():
            raise ApplicationError("The run was held up for too long.", type=GAVE_UP)
        began = workflow.time()
        await self._wait(min(max(so_far / 4, 1), self._job.poll_seconds))
        return so_far + workflow.time() - began

    async def _wait_for_limit(self, seconds: float) -> None:
        """Runs that share a rate are all told the same time, so they spread out and slow down."""
        least = min(max(self._limited_seconds / 4, 1), LONGEST_BACKOFF.total_seconds())
        pause = max(seconds, least) * workflow.random().uniform(1, 1.25)
        self._limited_seconds += pause
        await self._wait(pause)

    async def _wait(self, seconds: float) -> None:
        if not self._is_woken:
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(lambda: self._is_woken, timeout=seconds)


async def _steps_of(activities: list[workflow.ActivityHandle[Step]]) -> list[Step]:
    """Wait for all the activities, and then raise the first failure or return their steps."""
    steps = []
    # Unlike a plain await, gather raises a cancellation even if the activity completes anyway.
    for outcome in await asyncio.gather(*activities, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
        steps.append(outcome)
    return steps


def _step_after(before: Step, batches: list[Batch], steps: list[Step]) -> Step:
    """Return what comes next, given the step that each of these batches returned."""
    if any(step.kind == "outage" for step in steps):
        return Step("outage")
    if refused := [b for b, step in zip(batches, steps, strict=True) if step.kind == "full"]:
        return replace(before, kind="full", batches=_one_for_each_queue(refused))
    newest = _newest(steps)
    if newest.kind == "call" and newest.version == before.version:
        return replace(newest, kind="retry")  # Workers disagree on a route, so do not spin.
    return newest


def _one_for_each_queue(batches: list[Batch]) -> list[Batch]:
    """Join batches, because a signal that there is room stands for one activity."""
    joined: dict[str, Batch] = {}
    for batch in batches:
        if other := joined.get(batch.queue):
            positions, seconds = other.positions + batch.positions, other.seconds + batch.seconds
            batch = replace(batch, positions=positions, seconds=seconds)
        joined[batch.queue] = batch
    return list(joined.values())


def _newest(steps: list[Step]) -> Step:
    return max(steps, key=lambda step: step.version)
