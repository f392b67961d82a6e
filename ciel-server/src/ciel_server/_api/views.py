"""Turns and approvals as JSON, for one viewer."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import attrs

import ciel
from ciel.runtime import Usage
from ciel_ledger import Approval
from ciel_server import _markdown
from ciel_server._api import shapes
from ciel_server._runs.turn import Call, Text, Turn
from ciel_server._service import Service


def approval_view(service: Service, viewer: ciel.Caller, approval: Approval) -> shapes.Approval:
    can_decide = approval.status == "pending" and service.approvers.may_decide(viewer, approval)
    can_sign_in = can_decide and approval.kind == "sign_in"
    return {
        "id": approval.id,
        "kind": approval.kind,
        "status": approval.status,
        "tool": approval.tool,
        "arguments": approval.arguments,
        "edited_arguments": approval.edited_arguments,
        "data": approval.data,
        "concerns": list(approval.concerns),
        "only_guard_asks": approval.only_guard_asks,
        "repeats": approval.repeats,
        "user": approval.user,
        "session_id": approval.session_id,
        "run_id": approval.run_id,
        "requested_at": approval.requested_at,
        "expires_at": approval.expires_at,
        "decided_at": approval.decided_at,
        "decided_by": approval.decided_by,
        "reason": approval.reason,
        "can_decide": can_decide,
        "can_edit": can_decide and service.approvers.may_edit(viewer, approval),
        "sign_in_path": f"{sign_in_path(approval.data['connection'])}?request={approval.id}"
        if can_sign_in
        else None,
    }


def sign_in_path(connection: str) -> str:
    return f"/connect/{quote(connection, safe='')}"


async def turn_view(
    service: Service, viewer: ciel.Caller, turn: Turn, *, approval_id: str | None = None
) -> shapes.Turn:
    """`approval_id` is the approval through which the viewer may see another user's turn."""
    if turn.user != viewer.user and turn.is_local:
        # A live turn has the prompt as it was sent, and the stored one has its secrets masked.
        run = await service.ledger.arun(turn.run_id, tenant_id=turn.tenant_id)
        turn.prompt = (await service.transcript.stored(run)).prompt
    masked = None
    if turn.user != viewer.user and turn.calls:
        # A transcript has the arguments as the model wrote them. The audit trail's are masked.
        records = service.ledger.aaudit(tenant_id=turn.tenant_id, run_id=turn.run_id)
        masked = {
            record.tool_call_id: record.requested_arguments or record.arguments
            async for record in records
            if record.parent_key is None
        }
    query = f"?approval_id={approval_id}" if approval_id else ""
    return _TurnView(service, viewer, turn, masked, query).whole()


@attrs.define
class _TurnView:
    _service: Service
    _viewer: ciel.Caller
    _turn: Turn
    _masked: Mapping[str | None, Mapping[str, Any]] | None
    _query: str
    _attachments_so_far: int = 0

    def whole(self) -> shapes.Turn:
        turn, error = self._turn, self._turn.error
        return {
            "run_id": turn.run_id,
            "session_id": turn.session_id,
            "user": turn.user,
            "started_at": turn.started_at,
            "status": turn.status,
            "error": None
            if error is None
            else {"code": error.code, "message": error.message, "retry_after": error.retry_after},
            "prompt": {
                "text": turn.prompt.content,
                "attachments": self._attachments(turn.prompt.media),
            },
            "parts": [self._call(p) if isinstance(p, Call) else _text(p) for p in turn.parts],
        }

    def _call(self, call: Call, *, is_nested: bool = False) -> shapes.CallPart:
        arguments = call.arguments if isinstance(call.arguments, Mapping) else None
        if self._masked is not None:
            arguments = None if is_nested else self._masked.get(call.id)
        known = self._turn.approvals
        approvals = [known[id] for id in call.approval_ids if id in known]
        result = call.result
        return {
            "type": "call",
            "id": call.id,
            "tool": call.tool,
            "arguments": arguments,
            "status": self._turn.status_of(call),
            "error_kind": result.error_kind if result else None,
            "output": call.output,
            "attachments": self._attachments(result.media) if result and not is_nested else [],
            "progress": call.progress,
            "waits_for": []
            if is_nested
            else [approval_view(self._service, self._viewer, each) for each in approvals],
            "calls": [self._call(inner, is_nested=True) for inner in call.calls],
        }

    def _attachments(self, media: tuple[ciel.Media, ...]) -> list[shapes.Attachment]:
        first, self._attachments_so_far = (
            self._attachments_so_far,
            self._attachments_so_far + len(media),
        )
        return [
            {
                "mime_type": each.mime_type,
                "size": len(each.data),
                "url": attachment_path(self._turn, number) + self._query,
            }
            for number, each in enumerate(media, first)
        ]


def attachment_path(turn: Turn, number: int) -> str:
    return f"/api/runs/{turn.run_id}/attachments/{number}"


def _text(part: Text) -> shapes.TextPart | shapes.ReasoningPart:
    if part.kind == "reasoning":
        return {"type": "reasoning", "text": part.text}
    if part.rendered[0] != part.text:
        part.rendered = (part.text, _markdown.render(part.text))
    return {"type": "text", "text": part.text, "html": part.rendered[1]}


def usage_view(usage: Usage) -> shapes.Usage:
    return {
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cached_tokens": usage.cached_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
        "reasoning_tokens": usage.reasoning_tokens,
        "total_tokens": usage.total_tokens,
        "cost": None if usage.cost is None else f"{usage.cost:f}",
    }
