"""Waiting for a workflow to close, and turning its failure into an error."""

from __future__ import annotations

import asyncio
from typing import Any

import attrs
from temporalio import exceptions
from temporalio.client import WorkflowExecutionStatus, WorkflowFailureError, WorkflowHandle

import ciel
from ciel.runtime import RunState
from ciel_temporal._errors import RunCancelled, RunFailed
from ciel_temporal._runs import held_up
from ciel_temporal._server import REQUEST_TIMEOUT, ignore_not_found, wrap_rpc_errors
from ciel_temporal._stops import failure_of, is_cancelled, limit_of
from ciel_temporal._workflow import GAVE_UP, LONGEST_DELAY

# The error at the root of a workflow's failure. None if it completed, or if there is no workflow.
Cause = BaseException | None


async def watch_workflow(handle: WorkflowHandle[Any, Any]) -> asyncio.Task[Cause]:
    """Return a task that ends when the workflow closes. It is done if none is running."""
    status = None
    with wrap_rpc_errors(f"look up {handle.id}"), ignore_not_found():
        status = (await handle.describe(rpc_timeout=REQUEST_TIMEOUT)).status
    closing = asyncio.create_task(_cause(handle))
    if status not in (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW):
        await closing
    return closing


async def _cause(handle: WorkflowHandle[Any, Any]) -> Cause:
    with wrap_rpc_errors(f"wait for {handle.id}"), ignore_not_found():
        try:
            await handle.result()
        except WorkflowFailureError as failure:
            cause = failure.cause
            return cause.cause if isinstance(cause, exceptions.ActivityError) else cause
    return None


def error_of(state: RunState, cause: Cause) -> ciel.CielError:
    """Return the error of a run that has not ended, though its workflow is closed."""
    error: ciel.CielError
    was_stopped = isinstance(cause, exceptions.CancelledError | exceptions.TerminatedError)
    if was_stopped or is_cancelled(state):
        error = RunCancelled(f"The run {state.info.run_id} was cancelled.")
    elif limit := limit_of(state):
        error = limit
    else:
        why = (failure_of(state) or _explain(cause)).rstrip(".")
        error = RunFailed(
            f"The run {state.info.run_id} failed. {why}. "
            "Once that is fixed, Client.resume() goes on from where it stopped."
        )
    error.run = attrs.evolve(state.to_response(), status="interrupted", pending=[])
    return error


def why_held_up(state: RunState) -> str | None:
    """Say what keeps a run's calls from being made, if anything does."""
    if not (results := held_up(state)):
        return None
    faults = [f"The toolset {name!r}: {why}" for name, why in state.faults.items()]
    return " ".join([f"Its call of {results[0].name!r} is held up. {results[0].error}", *faults])


def _explain(cause: Cause) -> str:
    """Describe a failure that no worker could write into the ledger."""
    if cause is None:
        return "Temporal has no workflow for it: it began elsewhere, or stopped long ago"
    if isinstance(cause, exceptions.TimeoutError):
        return "In its last attempt at a step, the worker died or stopped answering"
    kind = getattr(cause, "type", None) or type(cause).__name__
    if kind == GAVE_UP:
        return f"An outage held it up for {LONGEST_DELAY.days} days, and the worker's log says more"
    if kind == "UnknownRun":
        return "The worker's ledger does not hold it. Give clients and workers the same ledger"
    return f"A step raised {kind}, and the worker's log says more"
