"""Knowing which runs can go on, so that a decision by any process resumes them.

While a run waits for an entry of the inbox, its row for that entry has a `wake_at`: the expiry, or
the time of the decision. It is cleared when the run next waits or ends, and not before, so a
resume that dies is due again.
"""

from __future__ import annotations

import secrets
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from ciel.runtime import RunState
from ciel_ledger import _listings
from ciel_ledger._database import Database
from ciel_ledger._engines import Transaction
from ciel_ledger._tables import JOINED, approvals, hashed, is_or_joins, of_run, owned_by, runs
from ciel_ledger._values import Run, Tenants

_SHARED_BY_A_JOIN = (
    "tenant_id",
    "fingerprint",
    "tool",
    "user",
    "session_id",
    "requested_at",
    "expires_at",
)
_HELD_UP_PAUSE = timedelta(seconds=10)

_SET = approvals.update().where(of_run(approvals))
_SET_ONE = _SET.where(is_or_joins(sa.bindparam("entry")))
_CLEAR = _SET.where(approvals.c.wake_at.is_not(None)).values(wake_at=None)
# With no call open, nothing that a person decides could still take effect.
_WITHDRAW = (
    _SET.where(approvals.c.status == "pending", approvals.c.expires_at > sa.bindparam("now"))
    .values(status="withdrawn")
    .returning(approvals.c.id)
)


def on_save(tx: Transaction, state: RunState) -> None:
    tenant_id = state.info.tenant_id
    this = {"tenant": tenant_id, "run": state.info.run_id}
    if not state.answers:
        for id in tx.sql.scalars(_WITHDRAW, this | {"now": tx.now}).all():
            wake(tx, tenant_id, id)
    if not state.status:
        return
    awaited = []
    if ids := [call.id for call in state.pending]:
        # With the lock, a decision either shows here or finds the times that are set below.
        query = approvals.select().where(owned_by(approvals, tenant_id), approvals.c.id.in_(ids))
        awaited = list(tx.sql.execute(query.order_by(approvals.c.id).with_for_update()))
    tx.sql.execute(_CLEAR, this)
    if _is_held_up(state):  # An approved call could not be made just now.
        decided = _SET.where(approvals.c.status != "pending")
        tx.sql.execute(decided, this | {"wake_at": tx.now + _HELD_UP_PAUSE})
    for entry in awaited:
        at = entry.expires_at if entry.status == "pending" else tx.now
        if not tx.sql.execute(_SET_ONE, this | {"entry": entry.id, "wake_at": at}).rowcount:
            _join(tx, state.info.run_id, entry, at)


def _join(tx: Transaction, run_id: str, entry: sa.Row[Any], at: datetime) -> None:
    """Link a run to an entry that a call which it shares with another run has added."""
    row: dict[str, Any] = {name: entry._mapping[approvals.c[name]] for name in _SHARED_BY_A_JOIN}
    row |= {
        "id": secrets.token_hex(8),
        "key_hash": hashed(run_id, entry.id),
        "status": JOINED,
        "joins": entry.id,
        "run_id": run_id,
        "arguments": {},
        "wake_at": at,
    }
    tx.sql.execute(approvals.insert(), row)


def _is_held_up(state: RunState) -> bool:
    held = [answer for answer in state.answers if answer and answer.error_kind == "in_progress"]
    return any("waits_for_earlier_call" not in answer.metadata for answer in held)


def wake(tx: Transaction, tenant_id: str | None, id: str) -> None:
    """Make the runs that wait for an entry due."""
    waiting = (owned_by(approvals, tenant_id), approvals.c.wake_at.is_not(None))
    for own in (approvals.c.id == id, approvals.c.joins == id):
        tx.sql.execute(approvals.update().where(*waiting, own).values(wake_at=tx.now))


def take_due(
    database: Database, tenants: Tenants, waiting_for: str | None, lease: timedelta, limit: int
) -> list[Run]:
    _listings.check_limit(limit)
    query = sa.select(approvals.c.tenant_id, approvals.c.run_id).where(
        owned_by(approvals, tenants), approvals.c.wake_at <= sa.bindparam("now")
    )
    if waiting_for is not None:
        query = query.where(is_or_joins(waiting_for))
    query = query.order_by(approvals.c.wake_at).limit(limit)
    with database.read() as tx:
        if not tx.sql.execute(query, {"now": tx.now}).first():
            return []
    due = []
    with database.write("due") as tx:
        for tenant_id, run_id in dict.fromkeys(tx.sql.execute(query, {"now": tx.now}).all()):
            this = {"tenant": tenant_id, "run": run_id}
            row = tx.sql.execute(_listings.RUNS.where(of_run(runs)), this).first()
            # A sub-agent's run goes on only through its parent, which is due as well.
            is_open = row is not None and row.status in (None, "waiting") and not row.parent_run_id
            later = {"wake_at": tx.now + lease if is_open else None}
            tx.sql.execute(_SET.where(approvals.c.wake_at <= tx.now), this | later)
            if row and is_open:
                due.append(_listings.as_run(tx, row))
    return due
