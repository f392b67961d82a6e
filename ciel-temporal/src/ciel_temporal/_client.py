"""The client, which starts, awaits, cancels and resumes runs."""

from __future__ import annotations

import asyncio
import hashlib
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Generic, TypedDict, Unpack, overload

from temporalio.client import WorkflowHandle
from temporalio.common import Priority, RetryPolicy, WorkflowIDConflictPolicy
from typing_extensions import TypeForm, TypeVar

import ciel
from ciel.runtime import ChatMessage, RunState, run_sync
from ciel_ledger import LedgerError
from ciel_temporal._messages import WAKE, Job, workflow_id
from ciel_temporal._outcome import error_of, watch_workflow, why_held_up
from ciel_temporal._runs import StoredRuns, with_roles
from ciel_temporal._server import (
    REQUEST_TIMEOUT,
    Connection,
    Server,
    ignore_not_found,
    wrap_rpc_errors,
)
from ciel_temporal._settings import Settings
from ciel_temporal._stops import has_ended, is_cancelled, without_stop
from ciel_temporal._turns import Turns
from ciel_temporal._workflow import RunWorkflow

Prompt = str | Sequence[str | ciel.Media]
Output = TypeVar("Output", default=Any, covariant=True)
T = TypeVar("T")

_log = logging.getLogger("ciel.temporal")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0
_LOOK_SECONDS = 5  # A look at the run may end this long after a `timeout`, which can be zero.
_FAIRNESS_KEY_BYTES = 64
_NO_KNOWN_CAUSE = (
    "It may be waiting for a rate limit, or for an earlier run of its conversation. "
    "If it does not move, see that a worker serves each of its queues."
)


class RunOptions(TypedDict, total=False):
    tenant_id: str | None
    session_id: str | None
    user: str | None
    roles: Iterable[str] | None
    deps: None
    metadata: Mapping[str, Any] | None
    history: Iterable[ChatMessage | Mapping[str, Any]] | None
    max_turns: int
    remember: bool | None
    hide_errors: bool
    run_id: str | None


class ResultOptions(TypedDict, total=False):
    tenant_id: str | None
    timeout: float | None
    past_approvals: bool


class Client(Generic[Output]):
    """Hands an agent's runs to workers. It serves all tenants, threads and event loops at once.

    To any tenant but its own, a run does not exist: every method raises `ciel.UnknownRun`.

    Args:
        agent: An agent like the workers', on the same ledger. Its model and tools are not called.
        connection: A `temporalio.client.Client` of your own, such as one with certificates.
    """

    __module__ = "ciel_temporal"

    def __init__(self, agent: ciel.Agent[Output], *, connection: Connection | None = None) -> None:
        self._agent = agent
        self._settings = Settings.of(agent)
        self._runs = StoredRuns(agent)
        self._turns = Turns(agent)
        self._server = Server(self._settings, connection)

    @overload
    def run(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[RunOptions]
    ) -> ciel.AgentResponse[Output]: ...
    @overload
    def run(
        self, prompt: Prompt, *, output: TypeForm[T], **options: Unpack[RunOptions]
    ) -> ciel.AgentResponse[T]: ...
    def run(
        self, prompt: Prompt, *, output: Any = None, **options: Unpack[RunOptions]
    ) -> ciel.AgentResponse[Any]:
        """Like `Agent.run`, but on the workers: `start`, then `result`."""
        return run_sync(self._run(prompt, output, options))

    @overload
    async def arun(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[RunOptions]
    ) -> ciel.AgentResponse[Output]: ...
    @overload
    async def arun(
        self, prompt: Prompt, *, output: TypeForm[T], **options: Unpack[RunOptions]
    ) -> ciel.AgentResponse[T]: ...
    async def arun(
        self, prompt: Prompt, *, output: Any = None, **options: Unpack[RunOptions]
    ) -> ciel.AgentResponse[Any]:
        """The async version of `run`."""
        return await self._run(prompt, output, options)

    def start(self, prompt: Prompt, *, output: object = None, **options: Unpack[RunOptions]) -> str:
        """Start a run, with the options of `Agent.run`, and return its id at once.

        `deps` is refused, since an object cannot reach the workers. Use a `ciel.Resource`.
        The runs of a remembered conversation are answered in the order in which they start.

        The workflow's id is `ciel-RUN_ID`. It keeps this client's `attempts`, `heartbeat_seconds`,
        `poll_seconds` and `calls_per_reply`. With tracing, this emits a short `invoke_agent` span,
        which has neither the run's duration nor its tokens. The workers' spans are its children.
        """
        return run_sync(self.astart(prompt, output=output, **options))

    async def astart(
        self, prompt: Prompt, *, output: object = None, **options: Unpack[RunOptions]
    ) -> str:
        """The async version of `start`."""
        return (await self._start(prompt, output, options)).info.run_id

    @overload
    def result(
        self, run_id: str, *, output: None = None, **options: Unpack[ResultOptions]
    ) -> ciel.AgentResponse[Output]: ...
    @overload
    def result(
        self, run_id: str, *, output: TypeForm[T], **options: Unpack[ResultOptions]
    ) -> ciel.AgentResponse[T]: ...
    def result(
        self,
        run_id: str,
        *,
        tenant_id: str | None = None,
        timeout: float | None = None,
        past_approvals: bool = False,
        output: Any = None,
    ) -> ciel.AgentResponse[Any]:
        """Wait until the run ends or, unless `past_approvals`, until it has a pending call.

        Raises `RunFailed`, `RunCancelled` or `ciel.LimitExceeded` if it did not finish. After
        `timeout` seconds it raises `TimeoutError`, and the run goes on. `output` is the type to
        read the answer as, by default the one that the run was given.

        If a toolset or the ledger holds the run up, this logs why and keeps waiting. `ledger.runs`
        lists a failed or cancelled run as `running` or `waiting`, because it can still be resumed,
        so ask here why it stopped.
        """
        return run_sync(self._result(run_id, tenant_id, timeout, past_approvals, output))

    @overload
    async def aresult(
        self, run_id: str, *, output: None = None, **options: Unpack[ResultOptions]
    ) -> ciel.AgentResponse[Output]: ...
    @overload
    async def aresult(
        self, run_id: str, *, output: TypeForm[T], **options: Unpack[ResultOptions]
    ) -> ciel.AgentResponse[T]: ...
    async def aresult(
        self,
        run_id: str,
        *,
        tenant_id: str | None = None,
        timeout: float | None = None,
        past_approvals: bool = False,
        output: Any = None,
    ) -> ciel.AgentResponse[Any]:
        """The async version of `result`."""
        return await self._result(run_id, tenant_id, timeout, past_approvals, output)

    def cancel(self, run_id: str, *, tenant_id: str | None = None) -> None:
        """Ask a run to stop, and deny what only it waits for. `result` tells how it ended.

        An async tool is cancelled at its next heartbeat, but a plain function cannot be stopped. A
        request that another run also waits for stays in the inbox.
        """
        run_sync(self.acancel(run_id, tenant_id=tenant_id))

    async def acancel(self, run_id: str, *, tenant_id: str | None = None) -> None:
        """The async version of `cancel`."""
        if has_ended(state := await self._load_outermost(run_id, tenant_id)):
            return
        handle = _handle(await self._server.connect(), run_id)
        with wrap_rpc_errors(f"cancel the run {run_id}"), ignore_not_found():
            await handle.cancel(rpc_timeout=REQUEST_TIMEOUT)
        # The workflow does this too, but only once a worker gets to it.
        await self._runs.cancel(state)

    def resume(
        self,
        run_id: str,
        *,
        tenant_id: str | None = None,
        roles: Iterable[str] | None = None,
        deps: None = None,
        output: object = None,
    ) -> None:
        """Hand a stored run to the workers: one that has stopped, or that began in process.

        `roles` and `output` replace the run's own from its next step on, also if it is under way or
        waiting. A run that has ended is left as it is.
        """
        run_sync(self.aresume(run_id, tenant_id=tenant_id, roles=roles, deps=deps, output=output))

    async def aresume(
        self,
        run_id: str,
        *,
        tenant_id: str | None = None,
        roles: Iterable[str] | None = None,
        deps: None = None,
        output: object = None,
    ) -> None:
        """The async version of `resume`."""
        _refuse_deps(deps)
        new_roles = None if roles is None else ciel.Caller(None, roles=roles).roles
        state = await self._load_outermost(run_id, tenant_id)
        if new_roles is not None:  # This comes first, so that it holds if Temporal is out of reach.
            state = await self._runs.change(state, lambda now: with_roles(now, new_roles))
        if output is not None:
            state = await self._runs.change(state, lambda now: self._with_output(now, output))
        if not has_ended(state):
            connection = await self._server.connect()
            state = await self._runs.change(state, without_stop)
            await self._start_workflow(connection, state, signal=WAKE)

    def _with_output(self, state: RunState, output: object) -> RunState | None:
        changed = self._agent.steps.with_output(state, output)
        return None if changed.info == state.info or has_ended(state) else changed

    async def _load_outermost(self, run_id: str, tenant_id: str | None) -> RunState:
        """By itself, a sub-agent's run would escape the guards of its parent."""
        state = await self._runs.load(run_id, tenant_id)
        if parent := state.info.parent_run_id:
            raise ciel.CielError(
                f"The run {run_id!r} is a sub-agent's. Resume or cancel its parent, {parent!r}."
            )
        return state

    async def _run(
        self, prompt: Prompt, output: object, options: RunOptions
    ) -> ciel.AgentResponse[Any]:
        # The state is not read again first, so an outage cannot cost the caller the run's id.
        state = await self._start(prompt, output, options)
        return await self._wait_for(state, output, past_approvals=False)

    async def _start(self, prompt: Prompt, output: object, options: RunOptions) -> RunState:
        _refuse_deps(options.get("deps"))
        state = await self._agent.steps.start(prompt, output=output, **options)
        connection = await self._server.connect()
        await self._runs.add(state)
        try:
            await self._turns.take(state)  # Workers get to a conversation's runs in any order.
            await self._start_workflow(connection, state)
        except BaseException:
            await self._turns.end(state)
            raise
        return state

    async def _result(
        self,
        run_id: str,
        tenant_id: str | None,
        timeout: float | None,
        past_approvals: bool,
        output: object,
    ) -> ciel.AgentResponse[Any]:
        seconds = math.inf if timeout is None else timeout
        deadline = asyncio.get_running_loop().time() + seconds
        cut = asyncio.timeout(None if seconds == math.inf else max(seconds, 0) + _LOOK_SECONDS)
        try:
            async with cut:
                state = await self._runs.load(run_id, tenant_id)
                return await self._wait_for(state, output, past_approvals, seconds, deadline)
        except TimeoutError:
            if not cut.expired():
                raise
        raise TimeoutError(
            f"The run {run_id} could not be looked up in time, and is not affected. "
            "The ledger or Temporal does not answer."
        )

    async def _wait_for(
        self,
        state: RunState,
        output: object,
        past_approvals: bool,
        timeout: float = math.inf,
        deadline: float = math.inf,
    ) -> ciel.AgentResponse[Any]:
        steps = self._agent.steps
        if has_ended(state):
            return await steps.response(state, output=output)
        run_id, tenant_id = state.info.run_id, state.info.tenant_id
        closing = await watch_workflow(_handle(await self._server.connect(), run_id))
        pause, why = _FIRST_PAUSE, None
        try:
            while True:
                is_closed = closing.done()
                try:
                    state = await self._runs.load(run_id, tenant_id)
                    if is_closed and not has_ended(state):
                        raise error_of(state, closing.result())
                    may_pause = not (past_approvals or is_cancelled(state))
                    if is_closed or (may_pause and await self._runs.first_expiry(state)):
                        return await steps.response(state, output=output)
                    # Between two tries of a call, its state does not show what holds it up.
                    latest = why_held_up(state) or (why if state.answers else None)
                except LedgerError as error:  # The run outwaits this, so its caller does too.
                    latest = f"The ledger is out of reach. {error}"
                if latest and not why:
                    _log.warning("The run %s is waiting. %s", run_id, latest)
                why = latest
                if (left := deadline - asyncio.get_running_loop().time()) <= 0:
                    raise TimeoutError(
                        f"The run {run_id} has not ended after {timeout:g} s, and goes on. "
                        + (why or _NO_KNOWN_CAUSE)
                    )
                if is_closed:
                    await asyncio.sleep(min(pause, left))
                else:
                    await asyncio.wait([closing], timeout=min(pause, left))
                pause = min(pause * 1.5, _LONGEST_PAUSE)
        finally:
            closing.cancel()

    async def _start_workflow(
        self, connection: Connection, state: RunState, signal: str | None = None
    ) -> None:
        settings, info = self._settings, state.info
        job = Job(
            info.run_id,
            info.tenant_id,
            settings.attempts,
            settings.heartbeat_seconds,
            settings.poll_seconds,
        )
        with wrap_rpc_errors(f"start the run {info.run_id}"):
            await connection.start_workflow(
                RunWorkflow.run,
                job,
                id=workflow_id(info.run_id),
                task_queue=settings.task_queue,
                id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
                retry_policy=RetryPolicy(maximum_attempts=1),
                task_timeout=timedelta(seconds=min(settings.heartbeat_seconds, 10)),
                start_signal=signal,
                priority=Priority(fairness_key=_fairness_key(info.tenant_id)),
                rpc_timeout=REQUEST_TIMEOUT,
            )


def _refuse_deps(deps: object) -> None:
    if deps is not None:
        raise TypeError(
            "A run on Temporal cannot take deps=, because its tools run in other processes. "
            "Give each tool what it needs as a ciel.Resource, which the worker builds, "
            "and pass plain data in metadata=."
        )


def _handle(connection: Connection, run_id: str) -> WorkflowHandle[Any, Any]:
    return connection.get_workflow_handle(workflow_id(run_id))


def _fairness_key(tenant_id: str | None) -> str | None:
    """Return the key by which a server with fairness turned on serves tenants in turn."""
    if tenant_id and len(tenant_id.encode()) > _FAIRNESS_KEY_BYTES:
        return hashlib.sha256(tenant_id.encode()).hexdigest()
    return tenant_id
