"""One attempt at running a tool and encoding its result, under a deadline.

An async tool runs in a task of its own, and a plain function in a thread. The caller only waits
for them, so it can leave at the deadline whatever the tool does.
"""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from ciel._aio import tasks
from ciel._aio.background import run_in_background
from ciel._aio.threads import Job
from ciel._calls.connections import SOURCE_SECONDS
from ciel._calls.injection import Injector
from ciel._calls.iterators import drain_on_this_loop
from ciel._calls.journal import HostOutage
from ciel._calls.nested import NestedCalls
from ciel._calls.scope import CallRecord
from ciel._tenants.tenant import Tenant
from ciel._tools.tool import Tool, binding_of
from ciel._values.context import Context
from ciel._values.deferred import Deferred
from ciel._values.encoding import Encoder, QuickEncoder, TooSlowForLoop, digest_of, drained
from ciel._values.errors import TokenRejected, ToolError, ToolUnavailable, innermost
from ciel._values.result import (
    PROVISIONAL,
    REFUSALS,
    RESERVED_KEYS,
    ErrorKind,
    ToolResult,
    failure,
    with_fields,
)

GRACE_SECONDS = 0.25  # A cancelled tool has this long to unwind before it counts as running.

_PLAIN_TYPES = (str, dict, list)
_LONGEST_PAUSE = 2.0


def pause_before_retry(attempts: int) -> float:
    return min(0.05 * 2.0 ** min(attempts, 10), _LONGEST_PAUSE)


def longest_seconds(tool: Tool | None) -> float:
    """Return how long all the attempts at one call can take."""
    if tool is None:
        return 0
    attempts, seconds = tool.retries + 1, tool.timeout + GRACE_SECONDS
    if connections := len(binding_of(tool).connections):  # A refused token gives a further attempt.
        attempts, seconds = attempts + 1, seconds + connections * SOURCE_SECONDS
    return attempts * seconds + tool.retries * _LONGEST_PAUSE


def _is_pending(error: BaseException) -> bool:
    return isinstance(error, ToolUnavailable) and error.pending


class Attempt:
    """Starts a tool once, and tells how far it got.

    Attributes:
        may_retry: The tool has failed in a way that a further attempt could fix.
        tenant_has_changed: The tenant changed while resources opened, so the tool did not begin.
        rejection: The service has refused the tool's access token, and nothing was done.
    """

    may_retry = False
    tenant_has_changed = False
    rejection: TokenRejected | None = None
    _work: asyncio.Future[None]  # The tool's task, or a future that stands for its thread.
    _job: Job | None = None
    _stop_reason: tuple[ErrorKind, str] | None = None
    _result: ToolResult | None = None
    _error: BaseException | None = None
    _wake: asyncio.Future[None] | None = None

    def __init__(
        self,
        record: CallRecord,
        tool: Tool,
        injector: Injector,
        is_current: Callable[[Tenant], bool],
        nested: NestedCalls | None,
        can_defer: bool,
    ) -> None:
        self._can_defer = can_defer
        self._record = record
        self._tool = tool
        self._binding = binding_of(tool)
        self._injector = injector
        self._is_current = is_current
        self._nested = nested
        self._began_earlier = record.has_begun

    async def run(self) -> ToolResult:
        """Run the tool until it ends, its deadline passes or a nested call must wait."""
        loop = asyncio.get_running_loop()
        if (attempts := self._record.scope.attempts) is not None:
            attempts.append(self)
        if self._binding.is_async or self._binding.injections:
            self._work = tasks.start(self._keep_outcome(self._invoke), loop)
            if not self._work.done():
                await asyncio.sleep(0)  # A tool that ends in its first step needs no timer.
        else:
            self._start_thread(loop)
        if not self._work.done():
            wake = self._wake = loop.create_future()
            timer = loop.call_later(self._tool.timeout, tasks.resolve, wake)
            if self._nested:
                self._nested.when_suspended(lambda: tasks.resolve(wake))
            try:
                await wake
            finally:
                timer.cancel()
        if self._work.done() and not self._stop_reason and not self._has_made_nested_calls():
            return self._own_result()
        # The tool is late or must wait, or else it has ended and may have left nested calls behind.
        late = f"The call passed its limit of {self._tool.timeout:g} s"
        result = await self.stop("timeout", late)
        if self._stop_reason and result.error_kind in ("timeout", "busy"):
            self.may_retry = True
        return result

    async def stop(self, kind: ErrorKind, why: str) -> ToolResult:
        """Cancel whatever still runs of the tool and its nested calls, and say how far they got."""
        unwinding = self._nested.close() if self._nested else []
        if not self._work.done():
            self._stop_reason = self._stop_reason or (kind, why)
            self._work.cancel()
            if self._job:
                self._job.abandon()
        if unwinding:  # Each ends within its own grace, and must be settled before its parent.
            await asyncio.wait(unwinding)
        if not self._work.done():
            await asyncio.wait([tasks.keep(self._work)], timeout=GRACE_SECONDS)

        if self._nested and (waiting := self._nested.result_of_waiting()):
            self._record.is_suspended = True
            await self._wait_for_thread()
            return waiting
        if not self._stop_reason:
            return self._own_result()
        return self._describe_stop(*self._stop_reason)

    def is_running(self) -> bool:
        return not self._work.done() or (self._job is not None and not self._job.stopped)

    def when_stopped(self, callback: Callable[[], None]) -> None:
        if not self._work.done():
            self._work.add_done_callback(lambda _: self.when_stopped(callback))
        elif self._job:
            self._job.when_stopped(callback)
        else:
            callback()

    def _own_result(self) -> ToolResult:
        record, error = self._record, self._error
        if error is None:
            return self._result or self._describe_stop("cancelled", "The call was cancelled")
        self.may_retry = not isinstance(innermost(error), ToolError) and not self._may_still_run()
        text = record.scope.report(f"The tool {self._tool.name!r} raised.", error)
        if self._did_nothing(innermost(error)):
            record.has_begun = False
            if isinstance(rejection := innermost(error), TokenRejected) and record.tokens:
                self.rejection = rejection
                return record.fail("failed", text, error)
            if _is_pending(innermost(error)) and not record.why_it_cannot_wait:
                metadata = {"arguments": record.call().masked_arguments}
                waits = ToolResult(error=text, error_kind="approval_pending", metadata=metadata)
                return record.encode(waits)
            if record.approval is not None and record.may_have_approval():
                return record.postpone(text.rstrip("."))
        return record.fail("failed", text, error)

    def _did_nothing(self, error: BaseException) -> bool:
        """Tell whether the call had no effect: a resource or the tool reported an outage first."""
        if self._began_earlier or self._has_made_nested_calls():
            return False
        if isinstance(error, ToolUnavailable):
            # A tool that raises another call's exception again may itself have done something.
            return bool(vars(error).setdefault("_call_key", self._record.key) == self._record.key)
        return not (isinstance(error, ToolError) or self._record.has_begun)

    def _may_still_run(self) -> bool:
        return self.is_running() or (self._nested is not None and self._nested.may_still_run)

    def _has_made_nested_calls(self) -> bool:
        return self._nested is not None and self._nested.is_used

    def _describe_stop(self, kind: ErrorKind, why: str) -> ToolResult:
        record, is_read_only = self._record, self._tool.read_only
        if self._job and self._job.started:  # Its thread may not have said so yet.
            record.has_begun = True
        if isinstance(self._error, ToolUnavailable) and self._did_nothing(self._error):
            record.has_begun = False
        # A cancelled tool may answer that its request is still under way on another machine.
        says_unknown = self._result is not None and self._result.error_kind == "outcome_unknown"
        if says_unknown or self._may_still_run():
            warning = "" if is_read_only else " Check its effect before calling it again."
            return record.fail("outcome_unknown", f"{why}, and may still be running.{warning}")
        if record.has_begun:
            warning = "" if is_read_only else " It may have done part of its work."
            return record.fail(kind, f"{why}, and was stopped.{warning}")
        if self._job and kind == "timeout":
            return record.fail("busy", "The tool did not run: no thread was free. Try again later.")
        return record.fail(kind, f"{why} before it could begin.")

    async def _wait_for_thread(self) -> None:
        """Let a suspended function unwind, so that it does not overlap with its next start."""
        if self._job and not self._job.stopped:
            loop = asyncio.get_running_loop()
            stopped = loop.create_future()
            self._job.when_stopped(lambda: tasks.call_soon(loop, tasks.resolve, stopped))
            await asyncio.wait([stopped], timeout=GRACE_SECONDS)

    def _start_thread(self, loop: asyncio.AbstractEventLoop) -> None:
        """Without resources to open, a plain function needs no task. That saves two loop turns."""

        def on_end(value: Any, error: BaseException | None) -> None:
            if self._work.done():
                return
            if error is None and not isinstance(value, ToolResult):  # It returned an awaitable.
                self._work = tasks.start(self._keep_outcome(lambda: self._finish(value)), loop)
                return
            self._result, self._error = value, error
            self._work.set_result(None)
            if self._wake:
                tasks.resolve(self._wake)

        self._work = loop.create_future()
        self._job = Job(lambda: self._call_in_thread({}, self._context()))
        try:
            self._job.start(loop, on_end)
        except RuntimeError as error:  # The system has no thread to give.
            on_end(None, error)

    # The methods below run in the tool's own task, or in its thread.

    async def _keep_outcome(self, work: Callable[[], Awaitable[ToolResult | None]]) -> None:
        try:
            self._result = await work()
        except BaseException as error:  # Not even SystemExit may end the run.
            self._error = error
        if self._wake and not self._wake.get_loop().is_closed():
            tasks.resolve(self._wake)

    async def _invoke(self) -> ToolResult | None:
        context = self._context()
        if not (context and self._binding.injections):
            return await self._finish(self._call({}, context))
        async with contextlib.AsyncExitStack() as leases:
            record, owner = self._record, self._tool.toolset
            injected = await self._injector.fill(
                self._binding.injections, record.scope, owner, context, leases, record.tokens
            )
            if not self._is_current(record.scope.tenant):
                self.tenant_has_changed = True
                return None
            try:
                if self._binding.is_async:
                    return await self._finish(self._call(injected, context))
                self._job = Job(lambda: self._call_in_thread(injected, context))
                value = await self._job.run()
                return value if isinstance(value, ToolResult) else await self._finish(value)
            finally:
                if self._job and not self._job.stopped:  # The thread still uses its resources.
                    in_use = leases.pop_all()
                    self._job.when_stopped(lambda: run_in_background(in_use.aclose()))

    def _context(self) -> Context | None:
        return self._record.context(self._nested) if self._binding.needs_context else None

    def _call(self, injected: dict[str, Any], context: Context | None) -> Any:
        arguments = self._record.arguments
        assert arguments is not None
        # The next attempt must get the arguments unchanged.
        arguments = copy.deepcopy(arguments) if self._tool.retries else arguments.copy()
        self._record.has_begun = True
        return self._binding.call(arguments, injected, context)

    def _call_in_thread(self, injected: dict[str, Any], context: Context | None) -> Any:
        """Return the encoded result, or else the awaitable that the function has returned."""
        value = self._call(injected, context)
        is_awaitable = type(value) not in _PLAIN_TYPES and inspect.isawaitable(value)
        if is_awaitable:
            return value
        return self._encode_in_thread(value, lambda items: drained(items, self._is_abandoned))

    async def _finish(self, awaitable: Awaitable[Any]) -> ToolResult:
        """Await a tool's value, and encode it: here if that is quick, and else in a thread."""
        value = await awaitable
        while type(value) not in _PLAIN_TYPES and inspect.isawaitable(value):
            value = await value
        try:
            return self._encode(value, QuickEncoder(self._record.scope.mask))
        except TooSlowForLoop:
            drain = drain_on_this_loop(self._is_abandoned)
            self._job = Job(lambda: self._encode_in_thread(value, drain))
        result: ToolResult = await self._job.run()
        return result

    def _is_abandoned(self) -> bool:
        return self._stop_reason is not None

    def _encode_in_thread(self, value: Any, drain: Callable[[Any], Any]) -> ToolResult:
        # An exception from the outermost iterator is the tool's own failure.
        value = value if type(value) in _PLAIN_TYPES else drain(value)
        return self._encode(value, Encoder(self._record.scope.mask, drain=drain))

    def _waiting_for(self, deferred: Deferred) -> ToolResult:
        record = self._record
        reason = record.why_it_cannot_wait if self._can_defer else "that needs the ledger"
        if reason:
            text = f"The tool has begun its work, but cannot wait for the result: {reason}."
            return failure("outcome_unknown", text)
        metadata = {
            "result_id": digest_of([record.key, "result"])[:16],
            "arguments": record.call().masked_arguments,
        }
        if not record.keyed:  # Only with this key can the caller ask for the result later.
            metadata["idempotency_key"] = record.key
        return ToolResult(
            output=deferred.data,
            error="The tool has begun its work, and the call is waiting for it to end.",
            error_kind="result_pending",
            metadata=metadata,
        )

    def _encode(self, value: Any, encoder: Encoder) -> ToolResult:
        if isinstance(value, Deferred):
            return self._record.encode(self._waiting_for(value), encoder)
        if not isinstance(value, ToolResult):
            return self._record.encode(value, encoder)
        if value.error_kind in (*REFUSALS, "busy") and self._has_made_nested_calls():
            text = f"The tool ran, but a call that it made was refused. {value.name}: {value.error}"
            value = ToolResult(error=text, error_kind="failed")
        result = self._record.encode(value, encoder)
        # Only Ciel may make a run wait, or say who approved a call.
        return with_fields(
            result,
            error_kind="failed" if result.error_kind in PROVISIONAL else result.error_kind,
            exception=None if isinstance(result.exception, HostOutage) else result.exception,
            metadata={k: v for k, v in result.metadata.items() if k not in RESERVED_KEYS},
        )
