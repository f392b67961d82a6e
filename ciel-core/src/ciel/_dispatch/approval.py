"""Deciding whether a call may run. Whatever goes wrong here, the answer is no."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import attrs

from ciel._aio import threads
from ciel._aio.slots import Slots
from ciel._aio.tasks import is_leaving
from ciel._dispatch.journal import CallJournal
from ciel._dispatch.log import log_failure
from ciel._tools.call import Call, Decision
from ciel._tools.tool import Approval
from ciel._values.result import ToolResult

_PATIENCE_SECONDS = 60

Approver = Callable[[Call], bool | Decision | Awaitable[bool | Decision]]


@attrs.frozen
class Gate:
    """Asks the approver, and then the journal."""

    approver: Approver | None
    journal: CallJournal | None
    slots: Slots

    async def decide(self, call: Call, rule: Approval) -> Decision | None:
        """The decision on a call, or None if it needs none. Only the journal's errors raise."""
        try:
            if callable(rule):
                needed = rule(call)
                if (await needed if inspect.isawaitable(needed) else needed) is False:
                    return None
            decision = await self._ask_approver(call)
        except BaseException as error:
            if is_leaving(error):
                raise
            log_failure(f"The approval of {call.name!r} failed.", error, call._secrets)
            return Decision.deny("its approval could not be checked")
        if decision.verdict == "wait" and self.journal:
            return _decision(await self.journal.review(call))
        return decision

    async def _ask_approver(self, call: Call) -> Decision:
        if self.approver is None:
            if self.journal:
                return Decision.wait()
            return Decision.deny("it needs approval, and there is nobody to approve it")
        if inspect.iscoroutinefunction(self.approver):
            return _decision(await self.approver(call))
        # A sync approver holds a thread, and one tenant must not take them all.
        if not await self.slots.take(call.context.tenant_id, _PATIENCE_SECONDS):
            return Decision.deny("too many calls are waiting for approval")
        try:
            return _decision(await threads.call(self.approver, call))
        finally:
            self.slots.release(call.context.tenant_id)


def _decision(answer: object) -> Decision:
    if isinstance(answer, Decision):
        return answer
    return Decision.approve() if answer is True else Decision.deny()


def refusal(call: Call, decision: Decision) -> ToolResult:
    """The result of a call that was not approved."""
    if decision.verdict == "wait":
        return ToolResult(
            error="The tool has not run: the call is waiting for a person's approval.",
            error_kind="approval_pending",
            metadata={**trail(decision), "arguments": call.masked_arguments},
        )
    reason = str(decision.reason or "it was not approved")
    error = f"The tool did not run: {reason.rstrip('.')}."
    return ToolResult(error=error, error_kind="denied", metadata=trail(decision))


def trail(decision: Decision) -> dict[str, Any]:
    """What a result's metadata says of its approval."""
    known = {"approval_id": decision.id, "decided_by": decision.by}
    return {key: value for key, value in known.items() if value is not None}
