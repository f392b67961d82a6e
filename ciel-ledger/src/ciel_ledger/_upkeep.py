"""Pruning by age, and erasing a tenant or a user. Each goes in short operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from ciel_ledger._contents import PART_CHARS
from ciel_ledger._database import Database
from ciel_ledger._tables import (
    JOINED,
    approvals,
    audit,
    authorizations,
    calls,
    contents,
    grants,
    messages,
    of_user,
    owned_by,
    rates,
    registrations,
    requests,
    runs,
    sessions,
    steps,
    totals,
    turns,
    vault_sign_ins,
)
from ciel_ledger._values import ALL_TENANTS, AllUsers, Tenants, Users

# In this order, an interruption repeats no call.
_RECORDS = (runs, approvals, calls, audit, sessions, requests)
_COUNTERS = (turns, totals, rates, authorizations, vault_sign_ins)
_PARTS_OF_RECORDS = (steps, contents, messages)

_ROWS_PER_SCAN = 1000
# These bound a transaction, so that calls do not wait long for SQLite's lock.
_ROWS_PER_DELETE = 250
_CHARS_PER_DELETE = 8 * PART_CHARS
_SIZES: dict[sa.Table, sa.ColumnElement[Any]] = {
    contents: contents.c.size,
    messages: messages.c.size,
    runs: sa.case((runs.c.stamp.is_(None), PART_CHARS // 4), else_=0),
}


def prune(database: Database, age: timedelta, tenant_id: Tenants, ttl: timedelta) -> Iterator[int]:
    """Whatever keeps a call from running twice goes only after what could start it again."""
    if not isinstance(age, timedelta) or age < timedelta(0):
        raise ValueError(f"older_than must be a timedelta of zero or more, not {age!r}.")
    with database.read() as tx:
        now = tx.now
    is_open = approvals.c.status.in_(["pending", "approved"]) & (approvals.c.expires_at > now)
    has_ended = runs.c.status.is_not(None) & (runs.c.status != "waiting")
    is_abandoned = (runs.c.updated_at < _before(now, ttl)) & ~_has(
        runs, approvals, "run_id", is_open
    )
    # A deferred call of a run is kept by that run instead.
    still_waits = (
        calls.c.waits_until.is_not(None)
        & (calls.c.waits_until > now)
        & (calls.c.result.is_(None) | calls.c.run_id.is_(None))
    )
    root = calls.alias()
    root_is_open = sa.exists().where(
        root.c.tenant_id == calls.c.tenant_id,
        root.c.key_hash == calls.c.root_hash,
        root.c.result.is_(None),
    )
    parent = runs.alias()
    parent_is_open = sa.exists().where(
        parent.c.tenant_id == runs.c.tenant_id,
        parent.c.run_id == runs.c.parent_run_id,
        sa.func.coalesce(parent.c.status, "waiting") == "waiting",
    )
    is_same_user = runs.c.user.is_not_distinct_from(sessions.c.user)
    joiner = approvals.alias()
    is_joined = sa.exists().where(
        joiner.c.tenant_id == approvals.c.tenant_id,
        joiner.c.joins == approvals.c.id,
        runs.c.tenant_id == joiner.c.tenant_id,
        runs.c.run_id == joiner.c.run_id,
    )
    cutoff = _before(now, age)
    old = {
        runs: (runs.c.updated_at < cutoff)
        & (has_ended | is_abandoned)
        & ~parent_is_open.correlate(runs),
        approvals: (sa.func.coalesce(approvals.c.decided_at, approvals.c.requested_at) < cutoff)
        & (
            (approvals.c.expires_at <= now)
            | (approvals.c.status == JOINED)
            | ((approvals.c.kind == "result") & approvals.c.run_id.is_not(None))
            | ((approvals.c.kind == "sign_in") & (approvals.c.status == "completed"))
            | _has(approvals, calls, "key_hash", calls.c.result.is_not(None))
        )
        & ~_has(approvals, calls, "key_hash", still_waits)
        & ~is_joined.correlate(approvals)
        & ~_has(approvals, runs, "run_id"),
        calls: (calls.c.lease_until < cutoff)
        & ~still_waits
        & ~root_is_open.correlate(calls)
        & ~_has(calls, runs, "run_id")
        & ~_has(calls, approvals, "key_hash"),
        audit: (audit.c.at < cutoff)
        & (audit.c.lease_until.is_(None) | (audit.c.lease_until <= now)),
        sessions: (sessions.c.updated_at < cutoff)
        & ~_has(sessions, runs, "session_id", is_same_user, ~has_ended),
        requests: (requests.c.at < cutoff)
        & (requests.c.alive_until.is_(None) | (requests.c.alive_until <= now)),
        turns: turns.c.alive_until <= now,
        # This month's totals are what a budget is checked against.
        totals: totals.c.day < min(cutoff.date(), now.date().replace(day=1)).isoformat(),
        rates: rates.c.at < now - timedelta(minutes=1),
        authorizations: authorizations.c.expires_at <= now,
        vault_sign_ins: vault_sign_ins.c.expires_at <= now,
        messages: _has_no_owner(messages),
        steps: _has_no_owner(steps),
        contents: (contents.c.stored_at < cutoff) & _has_no_owner(contents),
    }
    for table in (*_RECORDS, *_COUNTERS, *_PARTS_OF_RECORDS):
        yield from _delete(database, table, tenant_id, old[table])


def erase(database: Database, tenant_id: str | None, user: Users) -> Iterator[int]:
    for table in (grants, *_RECORDS, *_COUNTERS):
        yield from _delete(database, table, tenant_id, of_user(table, user))
    if isinstance(user, AllUsers):
        yield from _delete(database, registrations, tenant_id, sa.true())
    for table in _PARTS_OF_RECORDS:  # A run that has begun meanwhile must stay whole.
        yield from _delete(database, table, tenant_id, _has_no_owner(table))
    database.empty_log()


def _before(now: datetime, age: timedelta) -> datetime:
    return now - min(age, timedelta(days=36500))


def _has(table: sa.Table, other: sa.Table, column: str, *more: sa.ColumnElement[bool]) -> sa.Exists:
    """Whether `other` has a row of the same tenant that agrees in that column."""
    same = (other.c.tenant_id == table.c.tenant_id, other.c[column] == table.c[column])
    return sa.exists().where(*same, *more).correlate(table)


def _has_no_owner(table: sa.Table) -> sa.ColumnElement[bool]:
    if table is steps:
        return ~_has(steps, runs, "run_id")
    if table is messages:
        same = (
            sessions.c.tenant_id == messages.c.tenant_id,
            sessions.c.id == messages.c.conversation,
        )
        return ~sa.exists().where(*same).correlate(messages)
    return ~_owns(runs.c.run_id) & ~_owns(calls.c.run_id) & ~_owns(calls.c.key_hash)


def _owns(column: sa.Column[Any]) -> sa.Exists:
    same = (column.table.c.tenant_id == contents.c.tenant_id, column == contents.c.owner)
    return sa.exists().where(*same).correlate(contents)


def _delete(
    database: Database, table: sa.Table, tenant_id: Tenants, condition: sa.ColumnElement[bool]
) -> Iterator[int]:
    """Go through a table once, in the order of its key. Yield how many records each step took."""
    key = [c for c in table.primary_key if tenant_id is ALL_TENANTS or c.name != "tenant_id"]

    def key_of(row: sa.Row[Any]) -> sa.Tuple:
        return sa.tuple_(*[sa.literal(row._mapping[column], column.type) for column in key])

    owned = owned_by(table, tenant_id)
    size = sa.case((condition, _SIZES.get(table, 0)), else_=None).label("size_to_delete")
    scan = first = sa.select(*key, size).where(owned).order_by(*key).limit(_ROWS_PER_SCAN)
    while True:
        with database.read() as tx:
            rows: Sequence[Any] = tx.sql.execute(scan).all()
        if not rows:
            return
        yield 0
        for batch in _batches([row for row in rows if row.size_to_delete is not None]):
            span = (sa.tuple_(*key) >= key_of(batch[0]), sa.tuple_(*key) <= key_of(batch[-1]))
            with database.write() as tx:
                deleted = tx.sql.execute(table.delete().where(owned, *span, condition)).rowcount
            yield deleted if table in (*_RECORDS, messages, grants) else 0
        scan = first.where(sa.tuple_(*key) > key_of(rows[-1]))


def _batches(rows: Sequence[sa.Row[Any]]) -> Iterator[Sequence[sa.Row[Any]]]:
    start = size = 0
    for end, row in enumerate(rows, 1):
        size += row.size_to_delete
        if size >= _CHARS_PER_DELETE or end - start == _ROWS_PER_DELETE or end == len(rows):
            yield rows[start:end]
            start, size = end, 0
