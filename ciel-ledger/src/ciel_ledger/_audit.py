"""Writing and reading the audit trail."""

from __future__ import annotations

import time
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, TypedDict, get_args, get_type_hints

import attrs
import sqlalchemy as sa

import ciel
from ciel_ledger._database import Database
from ciel_ledger._deadlines import paced
from ciel_ledger._engines import Transaction
from ciel_ledger._leases import SHORT_LEASE
from ciel_ledger._tables import approvals, audit, hashed, owned_by
from ciel_ledger._values import AuditRecord, Tenants

PAGE = 200
_ERROR_CHARS = 2000
_REFUSALS = ("denied", "invalid_arguments")
_FINISH = audit.update().where(audit.c.id == sa.bindparam("record"))
_ALIVE_UNTIL = sa.select(audit.c.alive_until).where(audit.c.id == sa.bindparam("record"))
_ERROR_KIND, _ = get_args(get_type_hints(ciel.ToolResult)["error_kind"])
OUTCOMES: tuple[str, ...] = ("ok", *get_args(_ERROR_KIND))


class Filters(TypedDict, total=False):
    user: str | None
    session_id: str | None
    run_id: str | None
    tool: str | None
    outcome: str | None
    since: datetime | None
    until: datetime | None
    after: int | None
    last: int | None


def begin(
    tx: Transaction, about: dict[str, Any], lease: timedelta, approval: sa.Row[Any] | None
) -> int:
    """Record a call before its tool runs, so that a crash leaves a trace. Returns the id."""
    row = about | {"at": tx.now, "outcome": "in_progress"}
    row |= {"lease_until": tx.now + lease, "alive_until": tx.now + SHORT_LEASE}
    if approval:
        row |= {"approval_id": approval.id, "approver": approval.decided_by}
    return _insert(tx, row)


def alive_until(tx: Transaction, id: int | None) -> datetime | None:
    """Return the end of a record's short lease, if it has one."""
    until: datetime | None = tx.sql.scalar(_ALIVE_UNTIL, {"record": id})
    return until


def is_record(id: int, at: datetime) -> sa.ColumnElement[bool]:
    """Match a record whose commit is in doubt. After a rollback, SQLite gives its id to another."""
    return (audit.c.id == id) & (audit.c.at == at)


def finish(tx: Transaction, id: int, result: ciel.ToolResult) -> None:
    tx.sql.execute(_FINISH, {"record": id, "lease_until": None, **_ending(result)})


def suspend(tx: Transaction, id: int, result: ciel.ToolResult) -> None:
    """Finish a parent's record. The approval that its result names is a nested call's."""
    finish(tx, id, result.replace(metadata={}))


@attrs.define
class Ending:
    """The record of a call that has ended. It has an `id` if `begin` made one."""

    database: Database
    call: ciel.Call
    result: ciel.ToolResult
    id: int | None
    _ended: float = attrs.field(init=False, factory=time.monotonic)
    _last_try: tuple[int, datetime] | None = attrs.field(init=False, default=None)

    def store(self) -> None:
        """Repeating this after a failure, even of the commit, leaves one record."""
        context, result = self.call.context, self.result
        row = about(self.call) | _ending(result)
        with self.database.write("record", context.tenant_id, context.idempotency_key) as tx:
            if self.call.edited_from and self.id is None and result.error_kind in _REFUSALS:
                _detach_approval(tx, self.call)
            if self.id is not None:
                finish(tx, self.id, result)
            elif not self._has_landed(tx):
                at = tx.now - timedelta(seconds=int(time.monotonic() - self._ended))
                row |= {"at": at, "replayed": result.metadata.get("replayed") is True}
                self._last_try = (_insert(tx, row), at)

    def _has_landed(self, tx: Transaction) -> bool:
        if self._last_try is None:
            return False
        return tx.sql.scalar(sa.select(audit.c.id).where(is_record(*self._last_try))) is not None


def _detach_approval(tx: Transaction, call: ciel.Call) -> None:
    """After a refused edit, let the same call without a key ask for approval again."""
    own = approvals.c.key_hash == hashed(call.context.idempotency_key)
    update = approvals.update().where(owned_by(approvals, call.context.tenant_id), own)
    tx.sql.execute(update.values(lookup=None))


def _insert(tx: Transaction, row: dict[str, Any]) -> int:
    key = tx.sql.execute(audit.insert(), row).inserted_primary_key
    assert key
    return int(key[0])


def about(call: ciel.Call) -> dict[str, Any]:
    context = call.context
    return {
        "tenant_id": context.tenant_id,
        "user": context.user,
        "session_id": context.session_id,
        "run_id": call.run_id,
        "tool": call.name,
        "arguments": call.masked_arguments,
        "idempotency_key": context.idempotency_key,
        "replayed": False,
        "requested_arguments": call.edited_from and call.edited_from.masked_arguments,
        "tool_call_id": context.tool_call_id,
        "parent_key": call.parent and call.parent.context.idempotency_key,
    }


def _ending(result: ciel.ToolResult) -> dict[str, Any]:
    error = result.error
    if error and len(error) > _ERROR_CHARS:
        error = f"{error[:_ERROR_CHARS]} [cut]"
    ending = {
        "outcome": result.error_kind or "ok",
        "error": error,
        "duration_ms": result.duration_ms,
    }
    trail = {"approval_id": "approval_id", "approver": "decided_by"}
    return ending | {c: result.metadata[key] for c, key in trail.items() if key in result.metadata}


def check(filters: Filters) -> None:
    for name in filters.keys() - Filters.__annotations__.keys():
        raise TypeError(f"There is no filter {name}=. Use: {', '.join(Filters.__annotations__)}.")
    if (outcome := filters.get("outcome")) not in (None, *OUTCOMES):
        raise ValueError(f"There is no outcome {outcome!r}. Use: {', '.join(OUTCOMES)}.")
    if (last := filters.get("last")) is not None and last < 1:
        raise ValueError(f"last must be at least 1, not {last}.")
    for bound in (filters.get("since"), filters.get("until")):
        if not isinstance(bound, datetime | None):
            raise TypeError(f"since and until take a datetime, not {bound!r}.")


def pages(database: Database, tenant_id: Tenants, filters: Filters) -> Iterator[list[AuditRecord]]:
    """Matching records, oldest first. No connection is held between pages."""
    with database.read() as tx:
        query = _matching(tenant_id, filters, tx.now)
        ids = query.with_only_columns(audit.c.id).order_by(audit.c.id.desc()).limit(1)
        newest = tx.sql.scalar(ids) or 0
        last = filters.get("last")
        after = (last and tx.sql.scalar(ids.offset(min(last, 2**62)))) or 0
    after = max(after, filters.get("after") or 0)
    query = query.where(audit.c.id <= newest).order_by(audit.c.id).limit(PAGE)
    while after < newest:
        with database.read() as tx:
            rows = tx.sql.execute(query.where(audit.c.id > after)).mappings().all()
        yield [AuditRecord(**row) for row in paced(rows)]
        after = rows[-1]["id"] if rows else newest


def _matching(tenant_id: Tenants, filters: Filters, now: datetime) -> sa.Select[Any]:
    columns: dict[str, sa.ColumnElement[Any]] = {
        field.name: audit.c[field.name] for field in attrs.fields(AuditRecord)
    }
    # Nobody is left to finish the record of a call whose process died.
    has_lapsed = audit.c.lease_until.is_not(None) & (
        (audit.c.lease_until <= now) | (audit.c.alive_until <= now)
    )
    columns["outcome"] = sa.case((has_lapsed, "outcome_unknown"), else_=audit.c.outcome)
    conditions = [columns[n] == v for n, v in filters.items() if n in columns and v is not None]
    if since := filters.get("since"):
        conditions.append(audit.c.at >= since)
    if until := filters.get("until"):
        conditions.append(audit.c.at < until)
    query = sa.select(*[column.label(name) for name, column in columns.items()])
    return query.where(owned_by(audit, tenant_id), *conditions)
