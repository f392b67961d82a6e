"""The routes of runs."""

import mimetypes
from typing import Literal

from starlette.responses import Response

from ciel_ledger import Run
from ciel_server._access import may_read
from ciel_server._api import shapes
from ciel_server._api.account import Nothing
from ciel_server._api.approvals import turns_around
from ciel_server._api.queries import OfUser, Paged, Period, user_filter
from ciel_server._api.timeline import timeline_of
from ciel_server._api.views import turn_view, usage_view
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Id, Input, Name
from ciel_server._refusals import Refusal, not_found
from ciel_server._service import Service

# A browser can run nothing in these. Any other type, SVG and HTML above all, is only downloaded.
_SHOWN_INLINE = ("image/png", "image/jpeg", "image/gif", "image/webp")


class RunsQuery(Paged, OfUser, Period):
    session_id: Name | None = None
    status: (
        Literal["running", "interrupted", "waiting", "done", "max_turns", "truncated", "refused"]
        | None
    ) = None
    """`running` also finds the interrupted ones."""


class AttachmentQuery(Input):
    approval_id: Id | None = None
    """An approval whose conversation shows the run."""


async def list_runs(exchange: Exchange, query: RunsQuery) -> shapes.Page[shapes.Run]:
    """List the caller's runs, newest first. An auditor sees all of the tenant's."""
    service, caller = exchange.service, exchange.caller
    found = await service.ledger.aruns(
        tenant_id=caller.tenant_id,
        user=user_filter(caller, query.user),
        session_id=query.session_id,
        status="running" if query.status == "interrupted" else query.status,
        since=query.since,
        until=query.until,
        before=query.cursor,
        limit=query.limit + 1,
    )
    page = found[: query.limit]
    items = [_run_view(service, run) for run in page if may_read(caller, run.user)]
    if query.status == "interrupted":
        items = [item for item in items if item["status"] == "interrupted"]
    return {"items": items, "next": page[-1].run_id if len(found) > query.limit else None}


async def read_run(exchange: Exchange, run_id: str) -> shapes.RunDetail:
    """Read one run, with a timeline of its model requests and calls."""
    service, caller = exchange.service, exchange.caller
    run = await _readable(exchange, run_id)
    turn = await service.resumer.for_its_user(await service.transcript.turn(run), caller)
    timeline, is_cut = await timeline_of(service.ledger, run)
    return {
        **_run_view(service, run),
        "status": turn.status,
        "turn": await turn_view(service, caller, turn),
        "timeline": timeline,
        "is_cut": is_cut,
    }


async def cancel_run(exchange: Exchange, run_id: str, body: Nothing) -> None:
    """Stop one of the caller's own runs, which can be resumed, or take back what it waits for."""
    service, run = exchange.service, await _own(exchange, run_id)
    if service.transcript.status(run) == "waiting" and not service.runner.is_on_temporal:
        await service.decisions.take_back(exchange.caller, run_id)
    else:
        await service.runner.cancel(run)


async def resume_run(exchange: Exchange, run_id: str, body: Nothing) -> shapes.Turn:
    """Go on with one of the caller's own runs that was interrupted."""
    service, caller = exchange.service, exchange.caller
    turn = await service.transcript.turn(await _own(exchange, run_id))
    return await turn_view(service, caller, await service.runner.try_again(turn, caller))


async def read_attachment(
    exchange: Exchange, run_id: str, number: str, query: AttachmentQuery
) -> Response:
    """Download an attachment of a run's prompt, or of one of its results."""
    service = exchange.service
    if query.approval_id:
        approval = await service.decisions.find(exchange.caller, query.approval_id)
        turns = [turn for turn in await turns_around(service, approval) if turn.run_id == run_id]
    else:
        turns = [await service.transcript.turn(await _readable(exchange, run_id))]
    attachments = turns[0].media() if turns else []
    if not number.isdecimal() or int(number) >= len(attachments):
        raise not_found("attachment")
    media = attachments[int(number)]
    is_inline = media.mime_type in _SHOWN_INLINE
    name = f"attachment-{int(number) + 1}{mimetypes.guess_extension(media.mime_type) or ''}"
    headers = {
        "Content-Disposition": f'{"inline" if is_inline else "attachment"}; filename="{name}"',
        "Content-Security-Policy": "default-src 'none'; frame-ancestors 'none'; sandbox",
    }
    media_type = media.mime_type if is_inline else "application/octet-stream"
    return Response(media.data, media_type=media_type, headers=headers)


async def _readable(exchange: Exchange, run_id: str) -> Run:
    run = await exchange.service.ledger.arun(run_id, tenant_id=exchange.caller.tenant_id)
    if not may_read(exchange.caller, run.user):
        raise not_found("run")
    return run


async def _own(exchange: Exchange, run_id: str) -> Run:
    run = await _readable(exchange, run_id)
    if run.user != exchange.caller.user:
        raise Refusal(403, "Only the user who began a run may stop or resume it.")
    if run.parent_run_id:
        raise Refusal(409, "This is a sub-agent's run. Stop or resume its parent.")
    return run


def _run_view(service: Service, run: Run) -> shapes.Run:
    return {
        "run_id": run.run_id,
        "user": run.user,
        "session_id": run.session_id,
        "status": service.transcript.status(run),
        "prompt": run.prompt,
        "started_at": run.started_at,
        "updated_at": run.updated_at,
        "parent_run_id": run.parent_run_id,
        "usage": usage_view(run.usage),
    }
