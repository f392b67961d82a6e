"""The steps of a run as public methods, for a driver outside the core."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Unpack

import attrs

from ciel._agent.events import Emit
from ciel._agent.history import Prompt
from ciel._agent.options import RUN_OPTIONS, RunOptions
from ciel._agent.output import format_of_type
from ciel._agent.state import RunState
from ciel._agent.steps import StepRunner, traced
from ciel._calls import telemetry
from ciel._values.markers import public
from ciel._values.names import check_options
from ciel._values.provider import ChatResponse
from ciel._values.response import AgentResponse
from ciel._values.result import ToolResult


@public("ciel.runtime")
class Steps:
    """What an agent does in each step of its loop. Get it as `agent.steps`.

    A run's `deps` is never stored in its state, so give it to every step. A run that is
    remembered must be saved to the run store before each step.
    """

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner

    async def start(self, prompt: Prompt, **options: Unpack[RunOptions]) -> RunState:
        """The first state of a run. An unknown tenant, or one with broken settings, raises."""
        check_options("Steps.start", options, RUN_OPTIONS)
        scope = await self._runner.pipeline.open_scope(options)
        async with self._runner.open_deps(scope):
            state = await self._runner.start(scope, prompt, options)
        with telemetry.run_span(scope, None) as span:
            return traced(state, span)

    async def ask(
        self, state: RunState, *, emit: Emit | None = None, deps: Any = None
    ) -> ChatResponse:
        """Do an `AskModel` step. With `emit`, the reply is streamed."""
        scope = await self._runner.open_worker_scope(state.info, deps)
        scope.emit = emit
        async with self._runner.turn(state, keep=True), self._runner.open_deps(scope):
            with telemetry.within_run(state.info.traceparent):
                return await self._runner.ask(scope, state)

    async def call(
        self,
        state: RunState,
        positions: Iterable[int],
        *,
        emit: Emit | None = None,
        deps: Any = None,
    ) -> dict[int, ToolResult]:
        """Do a `RunCalls` step, or a part of one."""
        results: dict[int, ToolResult] = {}
        scope = await self._runner.open_worker_scope(state.info, deps)
        scope.emit = emit
        async with self._runner.turn(state, keep=True), self._runner.open_deps(scope):
            with telemetry.within_run(state.info.traceparent):
                await self._runner.call(scope, state, positions, results)
        return results

    def with_output(self, state: RunState, output: Any) -> RunState:
        """The same state, for a run that must now give an answer of that type."""
        info = attrs.evolve(state.info, output=format_of_type(output).stored)
        return attrs.evolve(state, info=info)

    async def response(self, state: RunState, *, output: Any = None) -> AgentResponse:
        """Like `state.to_response()`, with the typed `output` and the remembered messages."""
        known = self._runner.output_of(state.info) if output is None else format_of_type(output)
        return await self._runner.response(state, known)

    async def startable(self, state: RunState) -> list[int]:
        """The open calls that follow no other open call of their `serial` group.

        A driver that runs each call by itself starts these, and asks again when they have ended.
        """
        return await self._runner.startable(state)
