"""The routes of the inbox: approvals, sign-ins, and results that a call has deferred."""

import contextlib
from functools import partial
from typing import Any, Literal, Self

import pydantic

import ciel
from ciel_ledger import Approval, UnknownApproval
from ciel_server._access import is_auditor
from ciel_server._api import shapes
from ciel_server._api.queries import Paged
from ciel_server._api.views import approval_view, turn_view
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Id, Input, Reason
from ciel_server._runs.decisions import Decision
from ciel_server._runs.turn import Turn
from ciel_server._service import Service

_TURNS_BEFORE = 4
_SCAN_PAGE = 200
_SCAN_PAGES = 10


class ApprovalsQuery(Paged):
    status: Literal["pending", "all"] = "pending"
    """Those that wait come oldest first, and all of them newest first."""
    kind: Literal["approval", "result", "sign_in"] | None = None
    run_id: Id | None = None
    can_decide: bool = False
    """List only those that the caller can decide now."""


class Approve(Input):
    arguments: dict[str, Any] | None = None
    """Arguments to change. The others stay as they were requested."""


class Deny(Input):
    reason: Reason | None = None
    """The model reads it."""


class Complete(Input):
    """Give either `output` or `error`."""

    output: Any = None
    error: Reason | None = None

    @pydantic.model_validator(mode="after")
    def _check_one_is_given(self) -> Self:
        has_output = self.output is not None or (
            "output" in self.model_fields_set and not self.error
        )
        if has_output == bool(self.error):
            raise ValueError("Give either output or error")
        return self


async def list_approvals(exchange: Exchange, query: ApprovalsQuery) -> shapes.Page[shapes.Approval]:
    """List what the caller may decide or has asked for. An auditor sees all of the tenant's."""
    service, caller = exchange.service, exchange.caller
    items: list[shapes.Approval] = []
    cursor, size = query.cursor, query.limit + 1
    for _ in range(_SCAN_PAGES):
        found = await _read_page(service, caller, query, cursor, size)
        for approval in found:
            if not service.approvers.may_see(caller, approval):
                continue
            view = approval_view(service, caller, approval)
            if query.kind in (None, approval.kind) and (view["can_decide"] or not query.can_decide):
                if len(items) == query.limit:
                    return {"items": items, "next": items[-1]["id"]}
                items.append(view)
        if len(found) < size:
            return {"items": items, "next": None}
        cursor, size = found[-1].id, _SCAN_PAGE
    return {"items": items, "next": cursor}


async def _read_page(
    service: Service, caller: ciel.Caller, query: ApprovalsQuery, cursor: str | None, size: int
) -> list[Approval]:
    """Read from the ledger, with as much of the caller's filter as a query can apply."""
    ledger, is_pending = service.ledger, query.status == "pending"
    read = (
        partial(ledger.apending, after=cursor)
        if is_pending
        else partial(ledger.aapprovals, before=cursor)
    )
    read = partial(read, tenant_id=caller.tenant_id, run_id=query.run_id, limit=size)
    tools = service.approvers.tools_of(caller)
    if tools is None or (is_auditor(caller) and not query.can_decide):
        return await read()
    found = [*await read(user=caller.user), *(await read(tools=tools) if tools else ())]
    by_place = {(approval.requested_at, approval.id): approval for approval in found}
    return [by_place[place] for place in sorted(by_place, reverse=not is_pending)[:size]]


async def read_approval(exchange: Exchange, approval_id: str) -> shapes.ApprovalDetail:
    """Read one approval, with its tool's schema and the conversation around it."""
    service, caller = exchange.service, exchange.caller
    approval = await service.decisions.find(caller, approval_id)
    tool = await service.decisions.tool_of(approval)
    repeated = None
    if approval.repeats:
        with contextlib.suppress(UnknownApproval):
            earlier = await service.ledger.aapproval(approval.repeats, tenant_id=caller.tenant_id)
            if service.approvers.may_see(caller, earlier):
                repeated = approval_view(service, caller, earlier)
    return {
        **approval_view(service, caller, approval),
        "description": tool.spec.description if tool else "",
        "schema": tool.spec.parameters if tool else None,
        "repeated": repeated,
        "conversation": [
            await turn_view(service, caller, turn, approval_id=approval.id)
            for turn in await turns_around(service, approval)
        ],
    }


async def turns_around(service: Service, approval: Approval) -> list[Turn]:
    """Return the turns that an approval opens to its approver: its own, and a few before it."""
    if approval.run_id is None:
        return []
    try:
        run = await service.ledger.arun(approval.run_id, tenant_id=approval.tenant_id)
    except ciel.UnknownRun:
        return []
    earlier: list[Turn] = []
    if run.session_id is not None:
        conversation = (run.tenant_id, run.user, run.session_id)
        earlier, _ = await service.transcript.page(
            conversation, before=run.run_id, limit=_TURNS_BEFORE
        )
    return [*earlier, await service.transcript.turn(run)]


async def approve(exchange: Exchange, approval_id: str, body: Approve) -> shapes.Approval:
    """Let the call run once, and resume its run. Approving it again changes nothing."""
    return await _decide(exchange, approval_id, Decision("approve", arguments=body.arguments))


async def deny(exchange: Exchange, approval_id: str, body: Deny) -> shapes.Approval:
    """Refuse the call, decline a sign-in or cancel a deferred result, and resume its run."""
    return await _decide(exchange, approval_id, Decision("deny", reason=body.reason or None))


async def complete(exchange: Exchange, approval_id: str, body: Complete) -> shapes.Approval:
    """Supply the result that a call has deferred, and resume its run."""
    decision = Decision("complete", output=body.output, reason=body.error or None)
    return await _decide(exchange, approval_id, decision)


async def _decide(exchange: Exchange, approval_id: str, decision: Decision) -> shapes.Approval:
    service, caller = exchange.service, exchange.caller
    approval = await service.decisions.find(caller, approval_id)
    return approval_view(
        service, caller, await service.decisions.decide(caller, approval, decision)
    )
