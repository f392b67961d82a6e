"""Writing a run's messages into its conversation. The rules:

1. A transcript is always valid for a model: a reply with calls is written together with one tool
   message for each. A tool message is open until its call has a final result.
2. An open message is replaced in place, as long as no other run has written after it.
3. Otherwise nothing changes what a model has seen. A late result is appended, after a note and
   its call once more. That keeps it a tool message, and keeps a vendor's prompt cache useful.
4. A run that goes on after another has written first gets a note that says which request it is on.
5. A prompt that no model request can carry is set aside until its run is resumed. Otherwise every
   later message would fail with it.
6. The open message of a cancelled run is always replaced, or the model would wait for ever.
"""

from __future__ import annotations

import secrets
from typing import Any, NamedTuple

import attrs
import sqlalchemy as sa

from ciel import ToolResult
from ciel.runtime import ChatMessage, RunInfo, RunState, ToolCall, pending_calls
from ciel_ledger._columns import as_json_text
from ciel_ledger._engines import Transaction
from ciel_ledger._tables import hashed, messages, sessions

_NO_RESULT = "This call has no result yet. It may or may not have taken effect."
_CANCELLED = "The run was cancelled, so this call no longer waits, and no result will follow."
_LATE = (
    "A call that was waiting earlier in this conversation now has its result. It is shown again "
    "below, and was not made a second time. Tell the user the outcome."
)
_GO_ON = "The answer to this earlier request of the user was interrupted. Finish it now: {}"
_EXCERPT_CHARS = 200

_SESSION = sessions.select().where(
    sessions.c.tenant_id == sa.bindparam("tenant"), sessions.c.key_hash == sa.bindparam("key")
)
_UPDATE_SESSION = sessions.update().where(
    sessions.c.tenant_id == sa.bindparam("tenant"), sessions.c.id == sa.bindparam("of")
)
IN_CONVERSATION = sa.and_(
    messages.c.tenant_id == sa.bindparam("tenant"), messages.c.conversation == sa.bindparam("of")
)
_OF_RUN = (
    sa.select(messages.c.number, messages.c.position, messages.c.is_open, messages.c.is_set_aside)
    .where(IN_CONVERSATION, messages.c.run_id == sa.bindparam("run"))
    .where(messages.c.position.is_not(None))
    .order_by(messages.c.position)
)
_UPDATE_MESSAGE = messages.update().where(IN_CONVERSATION, messages.c.number == sa.bindparam("nth"))


class Entry(NamedTuple):
    """A message to write. `position` is its place in its run, unless Ciel has added it."""

    message: ChatMessage
    position: int | None = None
    is_open: bool = False

    def columns(self) -> dict[str, Any]:
        text = as_json_text(self.message.to_dict())
        return {"is_open": self.is_open, "is_set_aside": False, "size": len(text), "text": text}


def key_of(info: RunInfo) -> str:
    return hashed(info.user, info.session_id)


def find_session(tx: Transaction, tenant_id: str | None, key_hash: str) -> sa.Row[Any] | None:
    return tx.sql.execute(_SESSION, {"tenant": tenant_id, "key": key_hash}).first()


def excerpt(state: RunState) -> str:
    """Return the start of a run's prompt, on one line."""
    typed = (m for m in reversed(state.messages) if m.role == "user" and "from_ciel" not in m.extra)
    text = next(typed, ChatMessage("user")).content
    return " ".join(text[: 4 * _EXCERPT_CHARS].split())[:_EXCERPT_CHARS]


def extend(tx: Transaction, state: RunState, *, is_about_to_ask: bool = False) -> None:
    """Bring the transcript up to a run's stored state. The caller has locked the conversation."""
    info = state.info
    session = find_session(tx, info.tenant_id, key_of(info)) or _begin(tx, state)
    this = {"tenant": info.tenant_id, "of": session.id}
    rows = tx.sql.execute(_OF_RUN, this | {"run": info.run_id}).all()
    is_last = session.last_run == info.run_id
    if any(row.is_set_aside for row in rows):
        set_aside(tx, session, info.run_id, is_set_aside=False)
    late = []
    changes: dict[str, Any] = {"updated_at": tx.now}
    for row in rows:
        if not row.is_open or not _has_answer(state, row.position):
            continue
        entry, one = _entry(state, row.position), this | {"nth": row.number}
        if is_last and row.number >= session.last_run_since:
            tx.sql.execute(_UPDATE_MESSAGE, one | entry.columns())
        elif entry.message.content == _CANCELLED and entry.is_open:
            tx.sql.execute(_UPDATE_MESSAGE, one | entry.columns())
            changes["revision"] = session.revision + 1
        elif not entry.is_open and all(state.answers):
            tx.sql.execute(_UPDATE_MESSAGE, one | {"is_open": False})
            late.append(entry.message)

    new = _late_results(state, late) if late else []
    positions = range(len(rows), len(state.messages) + len(state.answers))
    new += [_entry(state, position) for position in positions]
    if is_about_to_ask and not new and not is_last:
        new.append(_note(_GO_ON.format(excerpt(state))))
    for number, entry in enumerate(new, session.length + 1):
        owner = {"tenant_id": info.tenant_id, "conversation": session.id, "run_id": info.run_id}
        place = {"number": number, "position": entry.position, "at": tx.now}
        tx.sql.execute(messages.insert(), owner | place | entry.columns())
    changes["length"] = session.length + len(new)
    if new and not is_last:
        changes |= {"last_run": info.run_id, "last_run_since": session.length + 1}
    tx.sql.execute(_UPDATE_SESSION, this | changes)


def set_aside(tx: Transaction, session: sa.Row[Any], run_id: str, *, is_set_aside: bool) -> None:
    this = {"tenant": session.tenant_id, "of": session.id}
    update = messages.update().where(IN_CONVERSATION, messages.c.run_id == sa.bindparam("run"))
    tx.sql.execute(update, this | {"run": run_id, "is_set_aside": is_set_aside})
    tx.sql.execute(_UPDATE_SESSION, this | {"revision": session.revision + 1})


def _begin(tx: Transaction, state: RunState) -> sa.Row[Any]:
    info = state.info
    row = {
        "tenant_id": info.tenant_id,
        "id": secrets.token_hex(12),
        "key_hash": key_of(info),
        "user": info.user,
        "session_id": info.session_id,
        "title": excerpt(state),
        "started_at": tx.now,
        "updated_at": tx.now,
        "length": 0,
        "last_run": info.run_id,
        "last_run_since": 1,
        "first_shown": 1,
        "revision": 0,
    }
    return tx.sql.execute(sessions.insert().returning(sessions), row).one()


def _has_answer(state: RunState, position: int) -> bool:
    place = position - len(state.messages)
    return place < 0 or state.answers[place] is not None


def _entry(state: RunState, position: int) -> Entry:
    place = position - len(state.messages)
    if place < 0:
        message = state.messages[position]
        if message.is_error:
            results = (each for each in reversed(state.results) if each.id == message.tool_call_id)
            message = _as_message(found) if (found := next(results, None)) else message
        return Entry(message, position)
    if answer := state.answers[place]:
        message = _as_message(answer)
        waits = [call.id for call in state.pending if call.tool_call_id == answer.id]
        is_open = bool(pending_calls(answer)) or answer.error_kind == "in_progress"
        if answer.metadata.get("run_cancelled") and is_open:
            message = attrs.evolve(message, content=_CANCELLED, is_error=True)
        if waits:
            message = attrs.evolve(message, extra={**message.extra, "pending": waits})
        return Entry(message, position, is_open)
    call = state.calls[place]
    return Entry(
        ChatMessage("tool", _NO_RESULT, tool_call_id=call.id, name=call.name), position, True
    )


def _as_message(result: ToolResult) -> ChatMessage:
    extra = {"error_kind": result.error_kind} if result.error_kind else {}
    return attrs.evolve(result.to_message(), extra=extra)


def _late_results(state: RunState, results: list[ChatMessage]) -> list[Entry]:
    originals = {call.id: call for message in state.messages for call in message.tool_calls}
    calls, answers, repeated = [], [], {}
    for result in results:
        original, id = originals[result.tool_call_id or ""], f"call_{secrets.token_hex(12)}"
        calls.append(ToolCall(id, original.name, original.arguments))
        answers.append(Entry(attrs.evolve(result, tool_call_id=id)))
        repeated[id] = original.id
    again = ChatMessage("assistant", "", calls, extra={"repeats_calls": repeated})
    return [_note(_LATE), Entry(again), *answers]


def _note(text: str) -> Entry:
    return Entry(ChatMessage("user", text, extra={"from_ciel": True}))
