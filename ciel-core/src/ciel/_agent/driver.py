"""Driving the loop in this process."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable

import attrs

from ciel._agent.loop import Finished, RunCalls, advance, next_step, resumed
from ciel._agent.response import AgentResponse, Event, RunFinished
from ciel._agent.state import RunState
from ciel._agent.steps import Emit, Steps
from ciel._agent.store import RunStore
from ciel._dispatch import tracing
from ciel._values.errors import CielError, RunConflict, UnknownRun
from ciel._values.result import ToolResult


class Driver:
    """Takes a run to its end, and saves each step if there is a store."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._store = steps._store

    async def begin(self, state: RunState, emit: Emit | None = None) -> AgentResponse:
        if self._store:
            await self._store.save(state, expected_version=None)
        return await self._drive(state, emit)

    async def resume(self, run_id: str, tenant_id: str | None) -> AgentResponse:
        return await self._drive(await self._load(run_id, tenant_id), None)

    async def _drive(self, state: RunState, emit: Emit | None) -> AgentResponse:
        info = state.info
        results: dict[int, ToolResult] = {}
        with tracing.run_span(info.tenant_id, info.session_id, info.run_id) as span:
            try:
                while not isinstance(step := next_step(state), Finished):
                    version = state.version
                    if isinstance(step, RunCalls):
                        await self._steps._call_into(results, state, step.positions, emit)
                        state, results = advance(state, results), {}
                    else:
                        state = advance(state, await self._steps.ask(state, emit=emit))
                    if self._store:
                        state = await self._save(self._store, state, version)
            except BaseException as error:
                so_far = (advance(state, results) if results else state).to_response()
                with contextlib.suppress(AttributeError):  # A frozen exception.
                    error.run = attrs.evolve(so_far, status="interrupted")  # type: ignore[attr-defined]
                raise
            if span:
                tracing.record_usage(span, state.usage)
                span.set_attribute("ciel.run.status", step.status)
        return state.to_response()

    async def _save(self, store: RunStore, state: RunState, expected: int) -> RunState:
        """The state to go on from: this one, or that of a driver that was faster."""
        try:
            await store.save(state, expected_version=expected)
        except RunConflict:
            if not self._steps._engine.journal:  # Then a call could run twice.
                raise
            return await self._load(state.info.run_id, state.info.tenant_id)
        return state

    async def _load(self, run_id: str, tenant_id: str | None) -> RunState:
        if self._store is None:
            raise CielError(
                "Only a stored run can be resumed. Add a run store, such as the ledger."
            )
        await self._steps._engine.tenancy.resolve(tenant_id)
        state = await self._store.load(run_id, tenant_id=tenant_id)
        if state is None or state.info.tenant_id != tenant_id:
            raise UnknownRun(f"There is no run {run_id!r} for this tenant.")
        return resumed(state)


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
