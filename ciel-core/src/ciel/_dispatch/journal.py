"""The seam through which calls become durable."""

from __future__ import annotations

from typing import Protocol

from ciel._dispatch.log import log_failure
from ciel._tools.call import Call, Decision
from ciel._values.result import ToolResult, failure


class CallJournal(Protocol):
    """Keeps approvals, and lets each call run at most once across processes.

    A call is known by its tenant and `context.idempotency_key`. If `review` or `claim` raises,
    the call is denied, unless its tool is read-only and needs no approval. A stored run ends with
    that exception instead, so that it can be resumed with its approvals intact.
    """

    async def review(self, call: Call) -> Decision:
        """Decide a call that needs approval, when there is no approver or it says to wait."""

    async def claim(self, call: Call, *, lease: float) -> ToolResult | None:
        """Take the right to run the call for `lease` seconds, and return None.

        Or return what to answer instead: the stored result, `in_progress` or `outcome_unknown`.
        """

    async def settle(self, call: Call, result: ToolResult) -> None:
        """Store the result of a claimed call. It gets the very `call` that `claim` got."""

    async def release(self, call: Call) -> None:
        """Give up a claim, in place of `settle`, because the tool never began."""

    async def has_begun(self, call: Call) -> bool:
        """Whether a run's call was claimed before. It is asked when the call is now refused."""


class Unrecorded(Exception):
    """The `exception` of a result that was denied because the journal raised `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def unrecorded(call: Call, error: Exception) -> ToolResult:
    log_failure(f"The journal failed for {call.name!r}.", error, call._secrets)
    message = "The tool did not run: the call could not be recorded."
    return failure("denied", message, Unrecorded(error))
