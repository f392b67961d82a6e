"""Driving the loop in this process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any

import attrs

from ciel._agent.events import CallPending, Emit, Event, RunFinished, RunStarted
from ciel._agent.history import Prompt
from ciel._agent.loop import Finished, RunCalls, advance, next_step, resumed
from ciel._agent.options import RunOptions
from ciel._agent.output import format_of_type
from ciel._agent.state import RunState, RunStore
from ciel._agent.steps import StepRunner, traced
from ciel._calls import telemetry
from ciel._calls.scope import Scope
from ciel._values.context import read_roles
from ciel._values.errors import CielError, RunConflict, UnknownRun
from ciel._values.response import AgentResponse
from ciel._values.result import ToolResult


class Driver:
    """Takes a run to its end, and saves each step if there is a store."""

    def __init__(self, steps: StepRunner) -> None:
        self._steps = steps
        self._pipeline = steps.pipeline
        self._store: RunStore | None = steps.pipeline.run_store

    async def run(
        self, prompt: Prompt, options: RunOptions, emit: Emit | None = None, detailed: bool = False
    ) -> AgentResponse:
        scope = await self._pipeline.open_scope(options)
        scope.emit, scope.is_detailed = emit, detailed
        async with self._steps.open_deps(scope):
            state = await self._steps.start(scope, prompt, options)
            with telemetry.run_span(scope, None) as span:
                state = traced(state, span)
                if self._store:
                    await self._store.save(state, expected_version=None)
                if emit and detailed:
                    emit(RunStarted(state.info.run_id, state.info.session_id))
                return await self._drive(scope, state, span)

    async def resume(
        self, run_id: str, options: Any, emit: Emit | None = None, detailed: bool = False
    ) -> AgentResponse:
        changes: dict[str, Any] = {}
        if (roles := options.get("roles")) is not None:
            changes["roles"] = read_roles(roles)
        output = None if (kind := options.get("output")) is None else format_of_type(kind)
        if output:
            changes["output"] = output.stored
        state = await self._load(run_id, options.get("tenant_id"), changes)
        if parent := state.info.parent_run_id:  # By itself it would escape its parent's guards.
            raise CielError(f"The run {run_id!r} is a sub-agent's. Resume its parent, {parent!r}.")
        scope = await self._steps.open_scope(state.info, options.get("deps"))
        scope.emit, scope.is_detailed, scope.output = emit, detailed, output or scope.output
        if emit and detailed:
            emit(RunStarted(run_id, state.info.session_id, resumed=True))
        async with self._steps.open_deps(scope):
            with telemetry.run_span(scope, state.info.traceparent) as span:
                return await self._drive(scope, state, span)

    async def run_inner(
        self, scope: Scope, run_id: str, prompt: str, max_turns: int
    ) -> AgentResponse:
        """Start a sub-agent's run, or go on with it if it is stored."""
        options: RunOptions = {"max_turns": max_turns, "remember": False, "run_id": run_id}
        state = await self._steps.start(scope, prompt, options)
        if self._store:
            try:
                await self._store.save(state, expected_version=None)
            except RunConflict:
                state = await self._load(run_id, scope.tenant.id, {})
        with telemetry.run_span(scope, None) as span:
            return await self._drive(scope, state, span)

    async def _drive(self, scope: Scope, state: RunState, span: telemetry.Span) -> AgentResponse:
        results: dict[int, ToolResult] = {}
        used_before, turn = state.usage, None
        try:
            if state.info.remember and not state.status:
                turn = contextlib.AsyncExitStack()
                await turn.enter_async_context(self._steps.turn(state, keep=False))
            while not isinstance(step := next_step(state), Finished):
                version = state.version
                try:
                    if isinstance(step, RunCalls):
                        await self._steps.call(scope, state, step.positions, results)
                        state, results = advance(state, results), {}
                    else:
                        state = advance(state, await self._steps.ask(scope, state))
                    if (faults := scope.tenant.faults()) != state.faults:
                        state = attrs.evolve(state, faults=faults)
                    if self._store:
                        await self._store.save(state, expected_version=version)
                except RunConflict:
                    if not self._pipeline.journal:  # Without one, a call could run twice.
                        raise
                    # Another driver was faster, so go on from its state and with its roles.
                    state = await self._load(state.info.run_id, scope.tenant.id, {})
                    scope.roles = scope.roles if scope.outer else state.info.roles
            response = await self._steps.response(state, scope.output)
        except BaseException as error:
            so_far = (advance(state, results) if results else state).to_response()
            with contextlib.suppress(AttributeError):  # The exception may be frozen.
                error.run = attrs.evolve(so_far, status="interrupted")  # type: ignore[attr-defined]
            raise
        finally:
            if turn:
                await turn.aclose()
        if span:
            telemetry.record_usage(span, state.usage, used_before)
            span.set_attribute("ciel.run.status", step.status)
        if scope.emit and scope.is_detailed:
            for call in response.pending:
                scope.emit(CallPending(call))
        return response

    async def _load(self, run_id: str, tenant_id: str | None, changes: dict[str, Any]) -> RunState:
        """Return a stored run, ready to go on. Changes to its info are saved before any step."""
        if self._store is None:
            raise CielError(
                "Only a stored run can be resumed. Add a run store, such as the ledger."
            )
        await self._pipeline.tenants.resolve(tenant_id)
        while True:
            state = await self._store.load(run_id, tenant_id=tenant_id)
            if state is None or state.info.tenant_id != tenant_id:
                raise UnknownRun(f"There is no run {run_id!r} for this tenant.")
            info = attrs.evolve(state.info, **changes)
            if info == state.info or info.parent_run_id or state.status not in (None, "waiting"):
                return resumed(state)
            changed = attrs.evolve(state, info=info, version=state.version + 1)
            try:
                await self._store.save(changed, expected_version=state.version)
                return resumed(changed)
            except RunConflict:
                if not self._pipeline.journal:
                    raise


async def events_of(run: Callable[[Emit], Awaitable[AgentResponse]]) -> AsyncGenerator[Event, None]:
    """A run's events as they happen. Leaving early cancels the run and waits for it to settle."""
    queue: asyncio.Queue[Event | BaseException] = asyncio.Queue()
    ending: list[BaseException] = []

    async def produce() -> None:
        try:
            queue.put_nowait(RunFinished(await run(queue.put_nowait)))
        except BaseException as error:
            ending.append(error)
            queue.put_nowait(error)

    producer = asyncio.create_task(produce())
    try:
        while not isinstance(event := await queue.get(), BaseException):
            yield event
            if isinstance(event, RunFinished):
                return
        raise event
    except BaseException as leaving:
        producer.cancel()
        await asyncio.wait([producer])
        if ending and hasattr(ending[0], "run") and leaving is not ending[0]:
            leaving.run = ending[0].run  # type: ignore[attr-defined]
        raise
