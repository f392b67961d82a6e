"""Deciding whether a call may run. Whatever goes wrong here, the answer is no."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from ciel._aio import threads
from ciel._dispatch.journal import CallJournal
from ciel._dispatch.log import log_failure
from ciel._tools.call import Call, Decision
from ciel._tools.tool import Approval
from ciel._values.result import ToolResult

Approver = Callable[[Call], bool | Decision | Awaitable[bool | Decision]]


async def decide(
    call: Call, rule: Approval, approver: Approver | None, journal: CallJournal | None
) -> Decision | None:
    """The decision on a call, or None if it needs none. Only the journal's errors are raised."""
    try:
        if callable(rule):
            needed = rule(call)
            if (await needed if inspect.isawaitable(needed) else needed) is False:
                return None
        if approver is None and journal is None:
            return Decision.deny("it needs approval, and there is nobody to approve it")
        decision = _decision(await threads.call(approver, call)) if approver else Decision.wait()
    except (Exception, SystemExit) as error:
        log_failure(f"The approval of {call.name!r} failed.", error, call._secrets)
        return Decision.deny("its approval could not be checked")
    if decision.verdict == "wait" and journal:
        return _decision(await journal.review(call))
    return decision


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
    reason = decision.reason or "it was not approved"
    error = f"The tool did not run: {reason.rstrip('.')}."
    return ToolResult(error=error, error_kind="denied", metadata=trail(decision))


def trail(decision: Decision) -> dict[str, Any]:
    """What a result's metadata says of its approval."""
    known = {"approval_id": decision.id, "decided_by": decision.by}
    return {key: value for key, value in known.items() if value is not None}
