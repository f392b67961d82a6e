"""The routes of conversations."""

import pydantic

from ciel_server._access import is_auditor, may_read
from ciel_server._api import shapes
from ciel_server._api.queries import OfUser, Paged, user_filter
from ciel_server._api.views import turn_view
from ciel_server._chat.messages import read_message
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Input
from ciel_server._refusals import Refusal, not_found


class SessionsQuery(Paged, OfUser):
    everyone: bool = False
    """For an auditor: list the conversations of all users."""


class TurnsQuery(Paged, OfUser):
    limit: int = pydantic.Field(default=20, ge=1, le=100)


class NewAttachment(Input):
    mime_type: str
    data: str
    """In base64."""


class NewMessage(Input):
    text: str = ""
    attachments: list[NewAttachment] = pydantic.Field(default=[], fail_fast=True)


async def list_sessions(exchange: Exchange, query: SessionsQuery) -> shapes.Page[shapes.Session]:
    """List the caller's conversations, the most recently used first."""
    caller = exchange.caller
    if query.everyone and not is_auditor(caller):
        raise Refusal(403, "Only an auditor may list the conversations of all users.")
    user = user_filter(caller, query.user) or (None if query.everyone else caller.user)
    found = await exchange.service.ledger.asessions(
        tenant_id=caller.tenant_id, user=user, before=query.cursor, limit=query.limit + 1
    )
    page = found[: query.limit]
    return {
        "items": [
            {
                "session_id": session.session_id,
                "user": session.user,
                "title": session.title,
                "started_at": session.started_at,
                "updated_at": session.updated_at,
                "length": session.length,
            }
            for session in page
            if query.everyone or session.user == user
        ],
        "next": str(page[-1].id) if len(found) > query.limit else None,
    }


async def read_session(
    exchange: Exchange, session_id: str, query: TurnsQuery
) -> shapes.Page[shapes.Turn]:
    """Read a conversation's newest turns, oldest first. `next` leads to older ones."""
    service, caller = exchange.service, exchange.caller
    user = query.user or caller.user
    if not may_read(caller, user):
        raise not_found("session")
    turns, cursor = await service.transcript.page(
        (caller.tenant_id, user, session_id), before=query.cursor, limit=query.limit
    )
    if not turns and not query.cursor:
        raise not_found("session")
    turns = [await service.resumer.for_its_user(turn, caller) for turn in turns]
    return {"items": [await turn_view(service, caller, turn) for turn in turns], "next": cursor}


async def send_message(exchange: Exchange, session_id: str, body: NewMessage) -> shapes.Turn:
    """Add a message to a conversation, or begin one. The run goes on in the background."""
    service, caller = exchange.service, exchange.caller
    attachments = [(each.mime_type, each.data) for each in body.attachments]
    message = read_message(service.settings.limits, body.text, attachments)
    return await turn_view(service, caller, await service.runner.start(caller, session_id, message))
