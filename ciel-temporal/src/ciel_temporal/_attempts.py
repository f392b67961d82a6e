"""One try of an activity: its heartbeat, and what Temporal is told when it raises."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Awaitable, Callable
from datetime import timedelta

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

import ciel
from ciel.providers import ProviderError
from ciel_ledger import LedgerError
from ciel_temporal._messages import Job, Step
from ciel_temporal._runs import StoredRuns
from ciel_temporal._stops import with_failure, with_limit
from ciel_temporal._turns import Turns
from ciel_temporal._workflow import LONGEST_BACKOFF

Work = Callable[[], Awaitable[Step]]

_log = logging.getLogger("ciel.temporal")

_PERMANENT_ERRORS = (
    ciel.ConfigError,
    ciel.DefinitionError,
    ciel.LimitExceeded,
    ciel.PluginError,
    ciel.TenantRequired,
    ciel.UnknownRun,
    ciel.UnknownTenant,
)
_LONGEST_RETRY_AFTER = 86_400

LONGEST_LIMIT_WAIT = 60  # This covers every limit per minute.


async def attempt(runs: StoredRuns, turns: Turns, job: Job, work: Work) -> Step:
    """Do the work. If it raises, tell Temporal only the error's class and when to retry."""
    try:
        return await _with_heartbeat(work, job.heartbeat_seconds / 5)
    except Exception as error:
        is_final = _is_permanent(error) or activity.info().attempt >= job.attempts
        _log_failure(job, error, is_final=is_final)
        if is_final:
            await _stop(runs, turns, job, error)
        failure = ApplicationError(
            "A step failed. The worker's log says why.",
            type=type(error).__name__,
            non_retryable=is_final,
            next_retry_delay=_delay_asked_for(error),
            category=ApplicationErrorCategory.BENIGN,  # It is in the log already.
        )
    raise failure  # Out here, so that the error is not chained to it and sent along.


async def unless_ledger_is_down(runs: StoredRuns, job: Job, work: Work) -> Step:
    """Do the work, or return `outage`, which uses up none of the step's attempts.

    After an outage the run is saved first, so that no model is paid for a reply that cannot be
    stored. If that works and the step still fails, the cause is not an outage.
    """
    is_writable = False
    try:
        if job.delay.ledger_seconds:
            await runs.change(await runs.load(job.run_id, job.tenant_id), lambda now: now)
            is_writable = True
        return await work()
    except LedgerError as error:
        if is_writable:
            raise
        _log.warning("The run %s waits for the ledger. %s", job.run_id, error)
        return Step("outage")


async def unless_limited(work: Work) -> Step:
    """Do the work, or return `limited` if a limit will soon allow it. That uses up no attempt."""
    try:
        return await work()
    except ciel.LimitExceeded as error:
        if error.retry_after is None or error.retry_after > LONGEST_LIMIT_WAIT:
            raise
        return Step("limited", seconds=error.retry_after)


async def _with_heartbeat(work: Work, seconds: float) -> Step:
    """Do the work, and cancel it only if the run is cancelled or the worker shuts down.

    If the server has only timed this attempt out, a running tool is left to finish. The next
    worker then gets its result instead of `outcome_unknown`.
    """
    task = asyncio.ensure_future(work())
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


def _is_permanent(error: Exception) -> bool:
    if isinstance(error, ProviderError):
        return not error.retryable
    return isinstance(error, _PERMANENT_ERRORS)


def _delay_asked_for(error: Exception) -> timedelta | None:
    """Return a vendor's `Retry-After`, unless the usual pause is longer."""
    asked = error.retry_after if isinstance(error, ProviderError) else None
    usual = min(2 ** (activity.info().attempt - 1), LONGEST_BACKOFF.total_seconds())
    return timedelta(seconds=min(asked, _LONGEST_RETRY_AFTER)) if asked and asked > usual else None


def _log_failure(job: Job, error: Exception, *, is_final: bool) -> None:
    then = "The run has failed" if is_final else "It will be tried again"
    trace = "" if isinstance(error, ciel.CielError) else _format_traceback(error)
    _log.warning("A step of the run %s failed. %s. %s%s", job.run_id, then, _describe(error), trace)


async def _stop(runs: StoredRuns, turns: Turns, job: Job, error: Exception) -> None:
    """Store why the run has stopped, and let the next run of its conversation begin."""
    with contextlib.suppress(Exception):  # The ledger may be what failed.
        state = await runs.load(job.run_id, job.tenant_id)
        if isinstance(error, ciel.LimitExceeded):
            await runs.change(state, lambda now: with_limit(now, error))
        else:
            await runs.change(state, lambda now: with_failure(now, _describe(error)))
        await turns.end(state)


def _describe(error: Exception) -> str:
    """Describe an error. The text of one that is not Ciel's may hold a secret, so omit it."""
    if isinstance(error, ciel.CielError):
        return f"{type(error).__name__}: {error}"
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} was raised in {last.filename}, line {last.lineno}."


def _format_traceback(error: Exception) -> str:
    lines = traceback.format_tb(error.__traceback__)
    return "".join(["\nTraceback (most recent call last):\n", *lines]).rstrip()
