"""The text of a result, for a model that runs outside Ciel's own agent loop."""

import ciel
from ciel.runtime import PendingCall, pending_calls


def pending_approvals(result: ciel.ToolResult) -> list[dict[str, str]]:
    """Return the id and tool of each entry in the inbox that a call waits for."""
    return [{"id": call.id, "tool": call.tool} for call in _in_inbox(result)]


def text_of(result: ciel.ToolResult) -> str:
    """Return a result's text with the ids of what it waits for, since no run lists them."""
    text, calls = result.text, _in_inbox(result)
    if result.error_kind == "result_pending":  # Without a key, a repeat starts the work again.
        text = f"{text} Its result cannot be delivered here. Do not repeat the call."
    if not calls:
        return text
    kinds = {call.kind for call in calls}
    kind = "approval" if kinds == {"approval"} else "sign-in" if kinds == {"sign_in"} else "pending"
    if len(calls) == 1:
        return f"{text} Its {kind} id is {calls[0].id}."
    ids = ", ".join(f"{call.id} ({call.tool})" for call in calls)
    return f"{text} Its {kind} ids are {ids}."


def _in_inbox(result: ciel.ToolResult) -> list[PendingCall]:
    """An approver may say to wait without an id. The call's own id then stands in for one."""
    has_id = result.metadata.keys() & {"approval_id", "sign_in_id", "result_id", "pending"}
    return pending_calls(result) if has_id else []
