"""The chat page: past conversations, and one of them with a box to write in."""

import uuid
from typing import Any

from starlette.responses import Response

from ciel_server._console.visit import Visit
from ciel_server._refusals import Refusal

_TURNS_PER_PAGE = 20


async def show(visit: Visit) -> Response:
    """Show the conversation that the address names, or else a new one."""
    session_id = visit.query("session") or uuid.uuid4().hex
    sessions = await visit.get("sessions", cursor=visit.query("older"))
    turns = await _turns(visit, session_id)
    titles = {session["session_id"]: session["title"] for session in sessions["items"]}
    return await visit.page(
        "chat.html",
        session_id=session_id,
        title=titles.get(session_id) or ("Conversation" if turns["items"] else "New conversation"),
        sessions=sessions,
        turns=turns,
        older=visit.query("older"),
        earlier=visit.query("earlier"),
        shows_list=bool(visit.query("list")),
    )


async def _turns(visit: Visit, session_id: str) -> Any:
    try:
        cursor = visit.query("earlier")
        return await visit.get("sessions", session_id, cursor=cursor, limit=_TURNS_PER_PAGE)
    except Refusal as refusal:
        if refusal.status != 404:
            raise
    # A conversation exists only once its first message is sent.
    return {"items": [], "next": None}
