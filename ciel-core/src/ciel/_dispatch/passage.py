"""The way of one call, from a model's request to its one result.

    find → read and validate → middleware → approve → wait for a slot → claim
         → inject and invoke (deadline, retries) → mask, encode, cap → settle → observers

Only the host's own mistakes raise, and cancellation. A cancelled call still gets its result.
"""

from __future__ import annotations

import asyncio
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from ciel._aio.tasks import despite_cancellation, is_leaving
from ciel._dispatch import approval, tracing
from ciel._dispatch.changes import Snapshot
from ciel._dispatch.engine import Engine
from ciel._dispatch.execution import Execution
from ciel._dispatch.journal import CallJournal, Unrecorded, unrecorded
from ciel._dispatch.log import describe, log_failure
from ciel._setup.tenant import Tenant
from ciel._tools.call import Call
from ciel._tools.tool import Tool
from ciel._values.arguments import InvalidArguments, read_arguments
from ciel._values.chat import ToolCall
from ciel._values.context import Context
from ciel._values.errors import ToolError, did_you_mean
from ciel._values.result import ToolResult, failure, finished
from ciel._values.spec import ToolSpec

_NOT_RUN = "The tool did not run: the call was cancelled."
_REFUSALS = ("denied", "unknown_tool", "invalid_arguments")
_RAN_BEFORE = (
    "This call began earlier and may have taken effect, but its result is withheld: policy no "
    "longer allows the call. Check its effect before making it again."
)
_WITHHELD = "The tool ran, but its result is withheld: {}."


@attrs.define(eq=False)
class Passage:
    """One call. `tool` is None if the tenant has no such tool. `result` is set at the end."""

    engine: Engine
    tenant: Tenant
    request: ToolCall
    tool: Tool | None
    context: Context
    toolset: str | None = None
    run_id: str | None = None
    keyed: bool = False
    on_result: Callable[[ToolResult], object] | None = None
    result: ToolResult | None = None
    _call: Call | None = None
    _finished: ToolResult | None = None
    _execution: Execution | None = None
    _is_over: bool = False
    _started: float = attrs.Factory(time.perf_counter)

    async def run(self) -> ToolResult:
        with tracing.tool_span(self.request, self.tool, self.context) as span:
            try:
                outcome = await self._reach_tool()
                if self.run_id and self.engine.journal and not self._execution:
                    outcome = await self._unless_it_ran_before(self.engine.journal, outcome)
                result = self._finish(outcome)
            except asyncio.CancelledError:
                await despite_cancellation(self.cancel())
                raise
            self.result, self._execution = result, None  # No cycle is left for the collector.
            if span:
                tracing.record_result(span, self._seen(), result)
        if self.on_result:
            self.on_result(result)
        if self.engine.observers:
            await despite_cancellation(self._observe(result))
        return result

    async def cancel(self) -> None:
        """Give the call its result after its caller has left, or before it has begun."""
        result = await self._stop_execution()
        if result and result.error is None and self.engine.middleware:
            result = failure("failed", _WITHHELD.format("the call was cancelled"))
        self.result = self._finish(result or failure("cancelled", _NOT_RUN))
        await self._observe(self.result)

    async def _reach_tool(self) -> ToolResult:
        tool = self.tool
        if tool is None:
            return failure("unknown_tool", self._no_such_tool())
        self.tenant.settings(tool.toolset)
        if self.request.fault:
            return failure("invalid_arguments", self.request.fault)
        call = self._validate(tool, self.request.arguments)
        if isinstance(call, ToolResult):
            return call
        return await self._through_middleware(tool, call, 0)

    async def _unless_it_ran_before(self, journal: CallJournal, refusal: ToolResult) -> ToolResult:
        """A resumed call meets today's policy, which cannot say that it never ran."""
        if refusal.error_kind not in _REFUSALS or isinstance(refusal.exception, Unrecorded):
            return refusal
        try:
            has_begun = await journal.has_begun(self._seen())
        except Exception as error:
            return unrecorded(self._seen(), error)
        return failure("outcome_unknown", _RAN_BEFORE) if has_begun else refusal

    def _validate(self, tool: Tool, sent: Any) -> Call | ToolResult:
        try:
            sent, arguments = tool._binding.validate(read_arguments(sent))
        except InvalidArguments as error:
            return failure("invalid_arguments", str(error))
        except (Exception, SystemExit) as error:  # A validator of the tool's own broke.
            log_failure(f"A validator of {tool.name!r} raised.", error, self.tenant.secrets)
            return failure("invalid_arguments", f"The tool did not run: {describe(error)}", error)
        self._call = self._as_call(tool.spec, arguments, sent)
        return self._call

    def _through_middleware(self, tool: Tool, call: Call, depth: int) -> Awaitable[ToolResult]:
        if depth == len(self.engine.middleware):
            return self._approve_and_run(tool, call)
        return self._wrap(tool, call, depth)

    async def _wrap(self, tool: Tool, call: Call, depth: int) -> ToolResult:
        may_proceed = True

        async def proceed(changed: Call = call) -> ToolResult:
            nonlocal may_proceed
            if not may_proceed:
                raise RuntimeError(
                    "Middleware may call proceed() only once, and before it returns."
                )
            may_proceed = False
            replaced = snapshot.to_validate(changed)
            onward = call if replaced is None else self._validate(tool, replaced)
            if isinstance(onward, ToolResult):
                return self._finish(onward)
            return self._finish(await self._through_middleware(tool, onward, depth + 1))

        try:
            snapshot = Snapshot(call)
            answer = self.engine.middleware[depth](call, proceed)
            answer = await answer if inspect.isawaitable(answer) else answer
        except ToolError as error:
            reason = describe(error).rstrip(".")
        except BaseException as error:
            if is_leaving(error):
                raise
            log_failure("Middleware raised.", error, self.tenant.secrets)
            reason = "a policy failed"
        else:
            if answer is not None:
                # It may have left `proceed` unfinished, as under a timeout of its own.
                await self._stop_execution()
                return self._finish(answer, afresh=True)
            reason = "a policy gave no result"
        finally:
            may_proceed = False
        result = await self._stop_execution()
        if result is None:
            return failure("denied", f"The tool did not run: {reason}.")
        if result.error_kind in (None, "failed"):
            return failure("failed", _WITHHELD.format(reason))
        return result

    async def _stop_execution(self) -> ToolResult | None:
        self._is_over = True
        return await self._execution.cancel() if self._execution else None

    async def _approve_and_run(self, tool: Tool, call: Call) -> ToolResult:
        engine, decision = self.engine, None
        if engine.observers:
            call.masked_arguments  # noqa: B018  Fixed now, before the tool can alter them.
        if tool.approval is not False:
            try:
                decision = await engine.gate.decide(call, tool.approval)
            except Exception as error:
                return unrecorded(call, error)
        if decision is not None:
            if not decision:
                return approval.refusal(call, decision)
            if decision.idempotency_key:
                context = attrs.evolve(call.context, idempotency_key=decision.idempotency_key)
                call = self._call = attrs.evolve(call, context=context, keyed=True)
        if self._is_over:  # Middleware has answered, and left `proceed` running.
            return failure("cancelled", _NOT_RUN)
        self._execution = Execution(engine, self.tenant, tool, call, decision, self._finish)
        return await self._execution.run()

    def _finish(self, outcome: Any, *, afresh: bool = False) -> ToolResult:
        """Mask, encode and cap, unless that is what made this very result."""
        if self._finished and outcome is self._finished and not afresh:
            return self._finished
        self._finished = finished(
            outcome,
            self.request.id,
            self.tool.spec.name if self.tool else self.tenant.secrets.mask(self.request.name[:200]),
            (time.perf_counter() - self._started) * 1000,
            self.tenant.secrets,
            self.engine.limits.result_chars,
        )
        return self._finished

    async def _observe(self, result: ToolResult) -> None:
        for observer in self.engine.observers:
            try:
                if inspect.isawaitable(pending := observer(self._seen(), result)):
                    await pending
            except BaseException as error:
                if is_leaving(error):
                    raise
                log_failure("An observer raised.", error, self.tenant.secrets)

    def _seen(self) -> Call:
        """The call for observers, also if it was refused before validation."""
        if self._call is None:
            try:
                sent = read_arguments(self.request.arguments)
            except InvalidArguments:
                sent = {}
            name = self.tenant.secrets.mask(self.request.name[:200]).strip() or "(unnamed)"
            self._call = self._as_call(self.tool.spec if self.tool else ToolSpec(name), sent, sent)
        return self._call

    def _as_call(self, spec: ToolSpec, arguments: dict[str, Any], sent: dict[str, Any]) -> Call:
        return Call(
            spec,
            arguments,
            self.context,
            tool=self.tool,
            run_id=self.run_id,
            keyed=self.keyed,
            sent=sent,
            secrets=self.tenant.secrets,
        )

    def _no_such_tool(self) -> str:
        name, known = self.request.name[:200], self.tenant.catalog.wire_names(self.toolset)
        listing = f" The tools are: {', '.join(sorted(known))}." if 0 < len(known) <= 20 else ""
        return f"There is no tool named {name!r}.{did_you_mean(name, known) or listing}"
