"""The calls that a running tool makes with `ctx.call`. The rules:

1. A nested call goes through the whole pipeline, as the same caller, in a task of its own.
2. While any nested call runs, the parent holds no slot.
3. A nested call that must wait never returns. Once the others have ended, the parent is stopped,
   and it starts again on resume. So it may wait only if every tool above it is safe to repeat.
4. Its key is made from the parent's key and its own `key`, or else from its arguments and how
   often they have come. The order of arrival does not count, since it varies under `gather`.
5. If the parent may start again, the journal records each answer, refusals too. Otherwise a
   change of policy could send the parent down a second branch with a second effect.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from ciel._aio.slots import Slots
from ciel._aio.tasks import keep, resolve
from ciel._calls.journal import HostOutage, is_open
from ciel._calls.scope import CallRecord, Phase
from ciel._tools.tool import Tool, is_repeatable, prefix_of
from ciel._values.arguments import InvalidArguments, read_arguments
from ciel._values.chat import NO_USAGE
from ciel._values.context import Arguments
from ciel._values.encoding import digest_of
from ciel._values.errors import CielError, ToolError
from ciel._values.names import wire_name
from ciel._values.response import WAITS, pending_calls
from ciel._values.result import SUB_AGENT_USAGE, ToolResult, sub_agent_usage
from ciel._values.spec import ToolSpec

if TYPE_CHECKING:
    from ciel._calls.pipeline import Pipeline

T = TypeVar("T")

MAX_DEPTH = 8
MAX_NESTED_CALLS = 10_000

_TOO_DEEP = f"calls are nested over the limit of {MAX_DEPTH} levels"
_ONCE = ToolSpec("ciel.once", "Record a value.", {"key": "string"})
_POLL_SECONDS = 1
_MOST_AT_ONCE = 128  # More would wait in the journal's queue until their deadlines had passed.


class NestedCalls:
    """The nested calls of one attempt at a tool.

    Attributes:
        is_used: The tool has made a nested call.
        may_still_run: A nested call has ended as `outcome_unknown`.
        sub_run_results: If the tool is a sub-agent, the results of all its calls.
    """

    is_used = False
    may_still_run = False
    sub_run_results: Sequence[ToolResult] = ()
    _is_closed = False  # No further call may start.
    _is_stopping = False  # The tool's task has been cancelled.
    _is_taking_slot = False
    _on_suspended: Callable[[], None] | None = None

    def __init__(
        self,
        parent: CallRecord,
        tool: Tool,
        pipeline: Pipeline,
        slots: Slots,
    ) -> None:
        self.parent = parent
        self.pipeline = pipeline
        self._tool = tool
        self._slots = slots
        self._journal = pipeline.journal
        self._adopted: list[CallRecord] = []
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()
        self._running: dict[asyncio.Task[ToolResult], CallRecord] = {}
        self._queued: dict[CallRecord, None] = {}  # These are in `_running`, but await their turn.
        self._waiting: list[ToolResult] = []
        self._parked: list[asyncio.Future[None]] = []
        self._occurrences: dict[str, int] = {}
        self._with_own_key: dict[str, tuple[str, CallRecord, asyncio.Task[ToolResult]]] = {}

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return wait_from_thread(work, self._loop, self._thread)

    async def tools(self, query: str | None, limit: int) -> list[Tool]:
        scope = self.parent.scope
        await scope.refresh(self.pipeline.tenants)  # A direct call has not waited for discovery.
        view = await scope.visible_tools()
        if query is None:
            return list(view.tools)
        return await view.search(query, limit, self.pipeline.ranker, scope.tenant.id)

    async def once(self, key: str, value: Any) -> Any:
        """Record a value as the result of a nested call, so that it is replayed like one."""
        if self._journal is None and not self._tool.retries:
            return value

        async def recorded(arguments: Arguments) -> Any:
            return value

        recorder = Tool(_ONCE, recorded, read_only=True)
        result = await self.acall(_ONCE.name, {"key": key}, key, recorder)
        if result.error:
            raise ToolError(f"The value {key!r} could not be recorded. {result.error}")
        return result.data

    async def acall(
        self, name: str, arguments: Arguments, key: str | None, own_tool: Tool | None = None
    ) -> ToolResult:
        if asyncio.get_running_loop() is not self._loop:
            work = self.acall(name, arguments, key, own_tool)
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        if not isinstance(name, str):
            raise TypeError(f"A tool is called by its name, not by {name!r}. Pass tool.name.")
        if self._is_closed and self._waiting:
            await self._wait_to_be_stopped()
        if self._is_closed or self.parent.phase is Phase.ENDED:
            raise CielError("This tool's call has ended, so it cannot call other tools any more.")

        self.is_used = True
        digest = _digest(arguments)
        nested_key = self._key(name, digest, key)
        if self.parent.nested_answers and nested_key in self.parent.nested_answers:
            return self.parent.nested_answers[nested_key]
        if nested_key in self._with_own_key:
            first_digest, record, task = self._with_own_key[nested_key]
            if first_digest != digest:
                raise ValueError(f"The key {key!r} was used for {name!r} with other arguments.")
        else:
            record = self._new_record(name, arguments, nested_key)
            record.agent_tool = own_tool
            task = self._start(record)
            if key is not None:
                self._with_own_key[nested_key] = digest, record, task
        return await self._answer(record, task)

    def begin_sub_run(self) -> None:
        """Prepare for a sub-agent, which runs the calls that it has had adopted by itself."""
        if self.parent.depth >= MAX_DEPTH:
            raise ToolError(f"The agent did not run: {_TOO_DEEP}.")
        self.is_used = True
        self._give_up_slot()

    def adopt(self, record: CallRecord) -> None:
        record.parent, record.depth = self.parent, self.parent.depth + 1
        record.must_be_recorded = True
        record.why_it_cannot_wait = self._why_nested_calls_cannot_wait()
        _apply_limits(record)
        self._adopted.append(record)

    def note_outage(self, error: Exception) -> None:
        if not self._why_nested_calls_cannot_wait():
            self._waiting.append(self.parent.fail("failed", "", HostOutage(error)))

    async def end_sub_run(self, results: Sequence[ToolResult]) -> None:
        """Return if the sub-agent waits for nothing, and otherwise have the tool stopped."""
        self.sub_run_results = results
        self._take_in_adopted()
        self.may_still_run |= any(result.error_kind == "outcome_unknown" for result in results)
        if self._waiting:
            self._suspend_if_idle()
            await self._wait_to_be_stopped()

    def _take_in_adopted(self) -> None:
        for record in {record.key: record for record in self._adopted}.values():
            if record.result and is_open(record.result) and record.why_it_cannot_wait is None:
                self._waiting.append(record.result)
        self._adopted.clear()

    def when_suspended(self, callback: Callable[[], None]) -> None:
        self._on_suspended = callback
        self._suspend_if_idle()

    def close(self) -> list[asyncio.Task[ToolResult]]:
        """Cancel the nested calls that still run, and return their tasks."""
        self._is_closed = self._is_stopping = True
        for task, record in self._running.items():
            record.must_be_recorded = False  # The parent will never see this answer.
            task.cancel()
        for record in self._adopted:
            record.must_be_recorded = False
        self._take_in_adopted()
        for parked in self._parked:
            parked.cancel()
        return list(self._running)

    def result_of_waiting(self) -> ToolResult | None:
        """Return the parent's result if a nested call must wait, and otherwise None."""
        for result in self._waiting:
            if isinstance(result.exception, HostOutage):
                text = "The tool stopped: a call that it made could not be checked or recorded."
                return self.parent.fail("failed", text, result.exception)
        pending = [call for result in self._waiting for call in pending_calls(result)]
        if pending:
            names = ", ".join(dict.fromkeys(call.tool for call in pending))
            first = next(call for kind in WAITS for call in pending if call.kind == kind)
            kind, id_key, what = WAITS[first.kind]
            metadata = {
                id_key: first.id,
                "arguments": first.arguments,
                "pending": [call.to_dict() for call in pending],
            }
            if first.kind == "sign_in":
                metadata["connection"] = first.data["connection"]
            text = f"The tool has not finished: its call of {names} waits for {what}."
            return self.parent.encode(ToolResult(error=text, error_kind=kind, metadata=metadata))
        if self._waiting:
            text = "The tool has not finished: a call that it made has no result yet."
            return self.parent.fail("in_progress", text)
        return None

    def _key(self, name: str, digest: str, own_key: str | None) -> str:
        """Stored results and approvals are found by this key, so its recipe must never change."""
        which: list[Any] = [wire_name(name), str(own_key)]
        if own_key is None:
            same = f"{wire_name(name)} {digest}"
            self._occurrences[same] = self._occurrences.get(same, 0) + 1
            which = [wire_name(name), digest, self._occurrences[same]]
        return "ciel-nested-" + digest_of([self.parent.key, self.parent.scope.user, which])[:32]

    def _new_record(self, name: str, arguments: Arguments, key: str) -> CallRecord:
        parent = self.parent
        record = parent.new_child(f"call_{key[-32:]}", self._full_name(name), arguments, key)
        record.keyed = record.must_be_recorded = is_repeatable(self._tool)
        record.why_it_cannot_wait = self._why_nested_calls_cannot_wait()
        return record

    def _full_name(self, name: str) -> str:
        """In a prefixed toolset, a sibling's old name must not reach another toolset's tool."""
        toolset, catalog = self._tool.toolset, self.parent.scope.tenant.catalog
        if toolset and (prefix := prefix_of(toolset)):
            is_static_sibling = any(tool.name == prefix + name for tool in toolset.tools)
            if is_static_sibling or (toolset.discover and catalog.has(prefix + name)):
                return prefix + name
        return name

    def _why_nested_calls_cannot_wait(self) -> str | None:
        parent = self.parent
        if not is_repeatable(self._tool):
            return (
                f"{self._tool.name!r}, which called it, would have to start again, but is "
                "neither idempotent nor read_only"
            )
        if parent.parent:
            return parent.why_it_cannot_wait
        if self._journal is None:
            return "a nested call needs the ledger for that"
        if not parent.keyed and not hasattr(self._journal, "suspended_key"):
            return "this journal needs the outer call to have an idempotency key for that"
        return None

    def _start(self, record: CallRecord) -> asyncio.Task[ToolResult]:
        if len(self._running) - len(self._queued) >= _MOST_AT_ONCE:
            record.turn, self._queued[record] = self._loop.create_future(), None
        task = keep(self._loop.create_task(self._run_within_limits(record)))
        self._running[task] = record
        task.add_done_callback(self._on_ended)
        self._give_up_slot()
        return task

    async def _run_within_limits(self, record: CallRecord) -> ToolResult:
        _apply_limits(record)
        return await self.pipeline.run(record)

    def _on_ended(self, task: asyncio.Task[ToolResult]) -> None:
        record = self._running.pop(task)
        if not task.cancelled():
            task.exception()  # Its waiter raises it, if there still is one.
        self._pass_turn_on(record)
        if record.is_settling and record.why_it_cannot_wait is None:
            # The parent's time ran out while the journal hung, which must not end it for good.
            self._waiting.append(record.fail("in_progress", "Its result is not yet stored."))
        elif result := record.result:
            self.may_still_run |= result.error_kind == "outcome_unknown"
            if SUB_AGENT_USAGE in result.metadata:
                self.parent.add_usage(record.key, sub_agent_usage([result], NO_USAGE))
            if is_open(result) and record.why_it_cannot_wait is None:
                self._waiting.append(result)
            elif self._tool.retries and (not self._is_closed or _must_not_repeat(record)):
                self.parent.nested_answers = self.parent.nested_answers or {}
                self.parent.nested_answers[record.key] = result
        self._suspend_if_idle()

    def _pass_turn_on(self, ended: CallRecord) -> None:
        following = ended if ended in self._queued else next(iter(self._queued), None)
        if following and following.turn:
            del self._queued[following]
            resolve(following.turn, "ended")

    def _suspend_if_idle(self) -> None:
        if self._waiting and not self._running and self._on_suspended:
            self._is_closed = True
            self._on_suspended()

    async def _answer(self, record: CallRecord, task: asyncio.Task[ToolResult]) -> ToolResult:
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:
            # The tool may go on to another call, so this one must have ended by then.
            if not self._is_closed:
                task.cancel()
                await asyncio.wait([task])
                await self.take_slot_back()
            raise
        if task.cancelled():  # The tool has given up on an earlier call with this key.
            result = record.result or record.fail("cancelled", "The call was cancelled.")
        else:
            result = task.result()
        if self._is_closed or any(result is waiting for waiting in self._waiting):
            await self._wait_to_be_stopped()
        await self.take_slot_back()
        return result

    async def _wait_to_be_stopped(self) -> NoReturn:
        """An exception could be caught, and the tool would then act as if it had been refused."""
        if not self._is_stopping:
            self._parked.append(self._loop.create_future())
            await self._parked[-1]
        raise asyncio.CancelledError

    def _give_up_slot(self) -> None:
        parent, slot = self.parent, (self._slots, self.parent.scope.tenant.id)
        if slot in parent.slots:
            parent.slots = tuple(held for held in parent.slots if held != slot)
            self._slots.release(slot[1])

    async def take_slot_back(self) -> None:
        parent, slot = self.parent, (self._slots, self.parent.scope.tenant.id)
        if self._running or self._is_taking_slot or slot in parent.slots:
            return
        self._is_taking_slot = True
        try:
            if await self._slots.take(slot[1], self._tool.timeout, first=True):
                parent.slots += (slot,)
                if self._running or parent.phase is Phase.ENDED:
                    self._give_up_slot()
        finally:
            self._is_taking_slot = False


def wait_from_thread(
    work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop, loop_thread: int
) -> T:
    """Run one of the context's async methods on the call's loop, for a plain function."""
    if threading.get_ident() == loop_thread:
        name = work.__name__  # type: ignore[attr-defined]
        work.close()
        raise RuntimeError(f"In an async tool, write `await ctx.{name}(…)`, not ctx.{name[1:]}(…).")
    answer = asyncio.run_coroutine_threadsafe(work, loop)
    while not loop.is_closed():
        try:
            answer.exception(_POLL_SECONDS)
            return answer.result()
        except concurrent.futures.CancelledError:
            break
        except TimeoutError:
            if answer.done():
                return answer.result()
    raise asyncio.CancelledError  # Unlike the other kind, `except Exception` lets it pass.


def _apply_limits(record: CallRecord) -> None:
    root = record
    while root.parent:
        root = root.parent
    root.nested_count += 1
    if record.depth > MAX_DEPTH:
        record.denial = _TOO_DEEP
    elif root.nested_count > MAX_NESTED_CALLS:
        record.denial = f"one call may make at most {MAX_NESTED_CALLS:,} nested calls"


def _must_not_repeat(record: CallRecord) -> bool:
    return record.has_begun and record.tool is not None and not is_repeatable(record.tool)


def _digest(arguments: Arguments) -> str:
    try:
        return digest_of(read_arguments(arguments))
    except (InvalidArguments, TypeError, ValueError):  # The pipeline will refuse them.
        return digest_of(str(arguments)[:1000])
