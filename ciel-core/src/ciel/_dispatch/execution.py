"""Running an approved call: its slot, its claim and its attempts."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable
from typing import Any

import attrs

from ciel._aio.tasks import despite_cancellation, keep
from ciel._dispatch import approval
from ciel._dispatch.attempt import GRACE_SECONDS, Attempt
from ciel._dispatch.engine import Engine
from ciel._dispatch.journal import unrecorded
from ciel._dispatch.log import log_failure
from ciel._setup.tenant import Tenant
from ciel._tools.call import Call, Decision
from ciel._tools.tool import Tool
from ciel._values.result import ToolResult, failure

_LONGEST_PAUSE = 2.0
_LEASE_MARGIN = 5.0


@attrs.define(eq=False)
class Execution:
    """Whoever starts it must see `run` return, or else await `cancel`."""

    _engine: Engine
    _tenant: Tenant
    _tool: Tool
    _call: Call
    _decision: Decision | None
    _finish: Callable[[Any], ToolResult]
    _has_slot: bool = False
    _has_begun: bool = False
    _claim: asyncio.Task[ToolResult | None] | None = None
    _attempt: Attempt | None = None
    _result: ToolResult | None = None

    async def run(self) -> ToolResult:
        engine, tool = self._engine, self._tool
        self._has_slot = await engine.slots.take(self._tenant.id, tool.timeout)
        if self._result:  # Cancelled from another task, while it waited.
            self._free_slot()
            return self._result
        if not self._has_slot:
            return self._end(self._busy())
        if engine.journal:
            self._claim = keep(asyncio.create_task(self._ask_for_claim()))
            if instead := await asyncio.shield(self._claim):
                return self._end(instead)

        for number in range(tool.retries + 1):
            if number:
                await asyncio.sleep(min(0.05 * 2**number, _LONGEST_PAUSE))
            if self._result:  # Cancelled from another task.
                return self._result
            self._attempt = Attempt(tool, self._call, self._tenant, engine.injector)
            outcome = await self._attempt.outcome()
            if not self._attempt.may_retry:
                break
            self._has_begun |= self._attempt.has_begun
        result = self._end(outcome)
        if self._claim:
            await despite_cancellation(self._settle(result))
        return result

    async def cancel(self) -> ToolResult | None:
        """Stop what is under way. The result, or None if the tool has not begun."""
        if self._result is None:
            if self._claim and (instead := await self._claim):
                return self._end(instead)
            if self._attempt:
                outcome = await self._attempt.stop("cancelled", "The call was cancelled")
            else:
                outcome = failure("cancelled", "The tool did not run: the call was cancelled.")
            await self._settle(self._end(outcome))
        return self._result

    def _busy(self) -> ToolResult:
        if self._engine.journal and self._call.run_id:
            # Not final: the call may be approved, or be running in another process.
            return failure("in_progress", "The call waits for a free slot. Resume the run later.")
        return failure("busy", "The tool did not run: too many calls are in flight.")

    def _free_slot(self) -> None:
        """Free the slot once the tool has really stopped."""
        if self._has_slot:
            self._has_slot = False
            slots, tenant_id = self._engine.slots, self._tenant.id
            if self._attempt and self._attempt.is_running:
                slots.abandon(tenant_id)
                release = functools.partial(slots.release, tenant_id, abandoned=True)
                self._attempt.when_stopped(release)
            else:
                slots.release(tenant_id)

    def _end(self, outcome: Any) -> ToolResult:
        self._free_slot()
        if self._decision is not None:
            plain = outcome if isinstance(outcome, ToolResult) else ToolResult(output=outcome)
            outcome = plain.replace(
                metadata={**(plain.metadata or {}), **approval.trail(self._decision)}
            )
        self._result = self._finish(outcome)
        return self._result

    async def _ask_for_claim(self) -> ToolResult | None:
        journal, tool = self._engine.journal, self._tool
        assert journal
        attempts = (tool.retries + 1) * (tool.timeout + GRACE_SECONDS)
        try:
            lease = attempts + tool.retries * _LONGEST_PAUSE + _LEASE_MARGIN
            return await journal.claim(self._call, lease=lease)
        except Exception as error:
            self._claim = None
            denied = unrecorded(self._call, error)
            return None if tool.read_only and self._decision is None else denied

    async def _settle(self, result: ToolResult) -> None:
        if self._claim and (journal := self._engine.journal):
            try:
                if self._has_begun or (self._attempt and self._attempt.has_begun):
                    await journal.settle(self._call, result)
                else:
                    await journal.release(self._call)
            except Exception as error:
                what = f"The journal could not settle {self._tool.name!r}."
                log_failure(what, error, self._tenant.secrets)
