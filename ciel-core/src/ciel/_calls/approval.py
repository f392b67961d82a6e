"""Asking a tool's rule and the approver about a call. Whatever goes wrong, the answer is no."""

import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal, Self

import attrs

from ciel._aio.slots import NoFreeThread, Slots, call_in_slots
from ciel._aio.tasks import must_propagate
from ciel._tools.tool import Approval, Call
from ciel._values.arguments import preview
from ciel._values.errors import log_failure
from ciel._values.markers import public
from ciel._values.result import PROVISIONAL, ToolResult, with_fields


@public("ciel")
@attrs.frozen
class Decision:
    """An approver's answer. Build it with `approve`, `deny` or `wait`."""

    verdict: Literal["approve", "deny", "wait"]
    reason: str | None = attrs.field(default=None, kw_only=True)
    by: str | None = attrs.field(default=None, kw_only=True)
    id: str | None = attrs.field(default=None, kw_only=True)
    idempotency_key: str | None = attrs.field(default=None, kw_only=True)
    arguments: Mapping[str, Any] | None = attrs.field(
        default=None, kw_only=True, repr=False, hash=False
    )

    @classmethod
    def approve(
        cls,
        *,
        by: str | None = None,
        id: str | None = None,
        idempotency_key: str | None = None,
        arguments: Mapping[str, Any] | None = None,
    ) -> Self:
        """Let the call run. With `idempotency_key`, it runs as the earlier call of that key.

        `arguments` are laid over the requested ones. The call is then validated and meets policy
        again.
        """
        edits = dict(arguments) if arguments else None
        return cls("approve", by=by, id=id, idempotency_key=idempotency_key, arguments=edits)

    @classmethod
    def deny(
        cls, reason: str | None = None, *, by: str | None = None, id: str | None = None
    ) -> Self:
        """Refuse the call. The model reads the reason."""
        return cls("deny", reason=reason, by=by, id=id)

    @classmethod
    def wait(cls, *, id: str | None = None) -> Self:
        """Leave the call pending, under the approval `id`, until a person has decided."""
        return cls("wait", id=id)

    def __bool__(self) -> bool:
        return self.verdict == "approve"


Approver = Callable[[Call], bool | Decision | Awaitable[bool | Decision]]


async def ask_rule(call: Call, rule: Approval) -> bool | Decision:
    """Tell whether a tool's own rule wants approval for a call. If it raises, deny the call."""
    if not callable(rule):
        return rule
    try:
        needed = rule(call)
        return (await needed if inspect.isawaitable(needed) else needed) is not False
    except BaseException as error:
        return _deny_after(error, call)


async def ask_approver(call: Call, approver: Approver, threads: Slots) -> Decision:
    try:
        slots = [(threads, call.context.tenant_id)]
        return as_decision(await call_in_slots(approver, call, slots=slots))
    except NoFreeThread:
        return Decision.deny("too many calls are waiting for approval")
    except BaseException as error:
        return _deny_after(error, call)


def _deny_after(error: BaseException, call: Call) -> Decision:
    if must_propagate(error):
        raise error
    log_failure(f"The approval of {call.name!r} failed.", error, call.context.mask)
    return Decision.deny("its approval could not be checked")


async def leave_to_journal(call: Call) -> Decision:
    return Decision.wait()


async def deny_for_lack_of_approver(call: Call) -> Decision:
    return Decision.deny("it needs approval, and there is nobody to approve it")


def as_decision(answer: object) -> Decision:
    if isinstance(answer, Decision):
        return answer
    return Decision.approve() if answer is True else Decision.deny()


def refusal(call: Call, decision: Decision) -> ToolResult:
    """Return the outcome of a call that was not approved."""
    metadata = audit_fields(decision) | ({"concerns": list(call.concerns)} if call.concerns else {})
    if decision.verdict == "wait":
        return ToolResult(
            error="The tool has not run: the call is waiting for a person's approval.",
            error_kind="approval_pending",
            metadata={**metadata, "arguments": call.masked_arguments},
        )
    reason = str(decision.reason or "it was not approved")
    error = f"The tool did not run: {reason.rstrip('.')}."
    if call.only_guard_asks:  # The model can then ask the user to name the target.
        error = " ".join([error, *call.concerns])
    return ToolResult(error=error, error_kind="denied", metadata=metadata)


def with_notes(result: ToolResult) -> ToolResult:
    """Tell the model what became of its call on the way, whatever middleware made of the result."""
    notes = []
    if result.metadata.get("joined"):
        notes.append("This call was identical to an earlier one, and the two ran only once.")
    if edits := result.metadata.get("edited_arguments"):
        notes.append(f"The approver changed these arguments: {preview(edits, 2000)}.")
    if not notes or result.error_kind in PROVISIONAL:
        return result
    return with_fields(result, text="\n".join([*notes, result.text]))


def audit_fields(decision: Decision) -> dict[str, Any]:
    """Return what a result's metadata says of its approval."""
    known = {"approval_id": decision.id, "decided_by": decision.by}
    return {key: value for key, value in known.items() if value is not None}
