"""The ledger as an agent's memory: whose turn it is in a conversation, and what a model sees.

Each run that wants a turn has a numbered row with a lease, and the lowest live number has the
turn. A lost lease only lets two runs overlap, since `_transcripts.py` keeps any order valid.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

from ciel.runtime import ChatMessage, Conversation, RunConflict, RunInfo, RunState
from ciel_ledger import _transcripts
from ciel_ledger._database import Database
from ciel_ledger._deadlines import paced
from ciel_ledger._engines import Transaction
from ciel_ledger._run_cache import RunCache
from ciel_ledger._tables import messages, owned_by, runs, sessions, turns
from ciel_ledger._transcripts import IN_CONVERSATION, find_session, key_of
from ciel_ledger._values import LedgerError, Tenants

_MB = 2**20
_BYTES_PER_MESSAGE = 400
_SET_ASIDE = ChatMessage(
    "user",
    "A message of the user is left out here, because it was too large or was refused.",
    extra={"from_ciel": True},
)

_IN_QUEUE = (turns.c.tenant_id == sa.bindparam("tenant")) & (
    turns.c.key_hash == sa.bindparam("key")
)
_OWN_TURN = _IN_QUEUE & (turns.c.run_id == sa.bindparam("run"))
_QUEUE = turns.select().where(_IN_QUEUE).order_by(turns.c.number)
_DROP_LAPSED = turns.delete().where(_IN_QUEUE, turns.c.alive_until <= sa.bindparam("now"))
_RENEW = turns.update().where(_OWN_TURN)
_END_TURN = turns.delete().where(_OWN_TURN)
_RUN = sa.select(runs.c.version, runs.c.status).where(
    runs.c.tenant_id == sa.bindparam("tenant"), runs.c.run_id == sa.bindparam("run")
)
_MESSAGES = (
    sa.select(messages.c.number, messages.c.is_open, messages.c.is_set_aside, messages.c.text)
    .where(IN_CONVERSATION, messages.c.number.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(messages.c.number)
)

# The number of a first message, and from there those that cannot change, each with its size.
Settled = tuple[int, tuple[ChatMessage, ...], tuple[int, ...]]


def _ids(info: RunInfo) -> dict[str, Any]:
    return {"tenant": info.tenant_id, "key": key_of(info), "run": info.run_id}


def _subject(info: RunInfo) -> tuple[object, ...]:
    return ("conversation", info.tenant_id, key_of(info))


def on_save(database: Database, tx: Transaction, state: RunState) -> None:
    """Write a remembered run's new messages, in the transaction that saves it."""
    if state.turn:  # Until its turn has come, a run's prompt stays out of the transcript.
        database.lock(tx, *_subject(state.info))
        _transcripts.extend(tx, state)
    if state.status:
        tx.sql.execute(_END_TURN, _ids(state.info))


class Conversations:
    """A `ciel.runtime.ConversationStore`."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._settled = RunCache[Settled](per_tenant=16 * _MB, total=64 * _MB)

    def forget(self, tenants: Tenants) -> None:
        self._settled.forget(tenants)

    async def take_turn(self, state: RunState, *, lease: float) -> int:
        return await self._database.arun(state.info.tenant_id, self._take_turn, state, lease)

    async def renew_turn(self, info: RunInfo, *, lease: float) -> None:
        await self._database.arun(info.tenant_id, self._renew_turn, info, lease)

    async def end_turn(self, info: RunInfo) -> None:
        await self._database.arun(info.tenant_id, self._end_turn, info)

    async def read(self, info: RunInfo, *, version: int | None = None) -> Conversation:
        return await self._database.arun(info.tenant_id, self._read, info, version)

    async def summarize(self, info: RunInfo, summary: Sequence[ChatMessage], first: int) -> None:
        await self._database.arun(info.tenant_id, self._summarize, info, summary, first)

    async def set_aside(self, state: RunState) -> None:
        await self._database.arun(state.info.tenant_id, self._set_aside, state)

    def _set_aside(self, state: RunState) -> None:
        info = state.info
        with self._database.write(*_subject(info)) as tx:
            run = tx.sql.execute(_RUN, _ids(info)).first()
            session = find_session(tx, info.tenant_id, key_of(info))
            if session and run and run.version == state.version:
                _transcripts.set_aside(tx, session, info.run_id, is_set_aside=True)

    def _take_turn(self, state: RunState, lease: float) -> int:
        info, ids = state.info, _ids(state.info)
        with self._database.read() as tx:  # A run that only waits need not write.
            live = [row for row in tx.sql.execute(_QUEUE, ids) if row.alive_until > tx.now]
            for ahead, row in enumerate(live):
                is_fresh = row.alive_until - tx.now > timedelta(seconds=lease / 2)
                if ahead and row.run_id == info.run_id and is_fresh:
                    return ahead
        with self._database.write(*_subject(info)) as tx:
            run = tx.sql.execute(_RUN, ids).first()
            is_current = run is not None and run.version == state.version
            if run is None or (run.status and not is_current):
                return 0  # Another driver has been faster, as this one is about to learn.
            ahead = _queue(tx, info, lease)
            if not ahead and is_current and not state.answers and not state.status:
                _transcripts.extend(tx, state, is_about_to_ask=True)
            return ahead

    def _renew_turn(self, info: RunInfo, lease: float) -> None:
        with self._database.write(*_subject(info)) as tx:
            tx.sql.execute(_RENEW, _ids(info) | {"alive_until": tx.now + timedelta(seconds=lease)})

    def _end_turn(self, info: RunInfo) -> None:
        with self._database.read() as tx:  # Mostly the run's last save has ended it.
            queued = [row.run_id for row in tx.sql.execute(_QUEUE, _ids(info))]
        if info.run_id in queued:
            with self._database.write(*_subject(info)) as tx:
                tx.sql.execute(_END_TURN, _ids(info))

    def _read(self, info: RunInfo, version: int | None) -> Conversation:
        with self._database.read() as tx:
            session = find_session(tx, info.tenant_id, key_of(info))
            shown = self._shown_messages(tx, session) if session else ()
            if version is not None:
                run = tx.sql.execute(_RUN, _ids(info)).first()
                if run is None or run.version != version:
                    raise RunConflict(
                        f"The run {info.run_id!r} is not stored at version {version}."
                    )
                if not shown:
                    raise LedgerError(f"The conversation of the run {info.run_id!r} was deleted.")
        if session is None:
            return Conversation()
        summary = tuple(map(ChatMessage.from_dict, session.summary or ()))
        return Conversation(summary, shown, session.first_shown)

    def _shown_messages(self, tx: Transaction, session: sa.Row[Any]) -> tuple[ChatMessage, ...]:
        """Read only what is new since this process last read the conversation."""
        first, key = session.first_shown, f"{session.id} {session.revision}"
        start, known, sizes = self._settled.get(session.tenant_id, key) or (first, (), ())
        wanted = slice(first - start, session.length + 1 - start) if start <= first else slice(0)
        known, sizes = known[wanted], sizes[wanted]
        span = {"first": first + len(known), "last": session.length}
        rows = tx.sql.execute(
            _MESSAGES, span | {"tenant": session.tenant_id, "of": session.id}
        ).all()
        shown = known + tuple(
            [_SET_ASIDE if row.is_set_aside else read_message(row.text) for row in paced(rows)]
        )
        for row in rows:
            if row.is_open and row.number >= session.last_run_since:
                break
            sizes += (len(row.text) + _BYTES_PER_MESSAGE,)
        settled = (first, shown[: len(sizes)], sizes)
        self._settled.put(session.tenant_id, key, settled, sum(sizes))
        return shown

    def _summarize(self, info: RunInfo, summary: Sequence[ChatMessage], first: int) -> None:
        update = sessions.update().where(
            owned_by(sessions, info.tenant_id),
            sessions.c.key_hash == key_of(info),
            sessions.c.first_shown < first,
            sessions.c.length >= first,
        )
        stored = [message.to_dict() for message in summary]
        with self._database.write(*_subject(info)) as tx:
            tx.sql.execute(update.values(summary=stored, first_shown=first))


def read_message(text: str) -> ChatMessage:
    try:
        return ChatMessage.from_dict(json.loads(text))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise LedgerError(
            f"A stored message is damaged: reading it raised {type(error).__name__}."
        ) from None


def _queue(tx: Transaction, info: RunInfo, lease: float) -> int:
    """Give a run a place, or renew the one that it has. Return how many are ahead of it."""
    ids, until = _ids(info), {"alive_until": tx.now + timedelta(seconds=lease)}
    tx.sql.execute(_DROP_LAPSED, ids | {"now": tx.now})
    queue = tx.sql.execute(_QUEUE, ids).all()
    for ahead, row in enumerate(queue):
        if row.run_id == info.run_id:
            tx.sql.execute(_RENEW, ids | until)
            return ahead
    owner = {"tenant_id": info.tenant_id, "key_hash": ids["key"], "user": info.user}
    place = {"run_id": info.run_id, "number": queue[-1].number + 1 if queue else 1}
    tx.sql.execute(turns.insert(), owner | place | until)
    return len(queue)
