"""Paged reads of conversations, runs and usage. A filter that is None matches everything."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, time
from typing import Any, Literal, TypedDict, get_args

import attrs
import sqlalchemy as sa

import ciel
from ciel.runtime import ChatMessage, Usage, did_you_mean
from ciel_ledger import _tables
from ciel_ledger._conversations import read_message
from ciel_ledger._database import Database
from ciel_ledger._deadlines import paced
from ciel_ledger._engines import Transaction
from ciel_ledger._tables import approvals, hashed, is_or_joins, of_run, owned_by, turns
from ciel_ledger._transcripts import IN_CONVERSATION, find_session
from ciel_ledger._values import Message, ModelRequest, Run, RunStatus, Session, Tenants, UsageTotal

Grouping = Literal["day", "user", "model"]

_MESSAGES_PER_PAGE = 200
_MILLION = 1_000_000
_TOKENS = [name for name in attrs.fields_dict(Usage) if name.endswith("_tokens")]

_TURN_UNTIL = sa.select(sa.func.max(turns.c.alive_until)).where(
    turns.c.tenant_id == _tables.runs.c.tenant_id, turns.c.run_id == _tables.runs.c.run_id
)
RUNS: sa.Select[Any] = sa.select(
    *[column for column in _tables.runs.c if column.key in attrs.fields_dict(Run)],
    _TURN_UNTIL.scalar_subquery().label("turn_until"),
)


class RunFilters(TypedDict, total=False):
    user: str | None
    session_id: str | None
    status: RunStatus | None
    since: datetime | date | None
    until: datetime | date | None
    parent_run_id: str | None
    waiting_for: str | None
    before: str | None
    limit: int | None


class MessageFilters(TypedDict, total=False):
    after: int | None
    before: int | None
    last: int | None
    limit: int | None


class UsageFilters(TypedDict, total=False):
    user: str | None
    since: datetime | date | None
    until: datetime | date | None
    by: Grouping | None


class RequestFilters(TypedDict, total=False):
    user: str | None
    run_id: str | None
    before: str | None
    limit: int | None


# What all listings share


def check_limit(limit: int | None, name: str = "limit") -> None:
    if limit is not None and limit < 1:
        raise ValueError(f"{name} must be at least 1, not {limit}.")


def check_filters(filters: Mapping[str, Any], known: Any) -> None:
    for name in filters.keys() - known.__annotations__.keys():
        raise TypeError(f"There is no filter {name}=. Use: {', '.join(known.__annotations__)}.")
    check_limit(filters.get("limit"))
    check_limit(filters.get("last"), "last")


def equal_to(table: sa.Table, filters: Mapping[str, Any], *names: str) -> list[Any]:
    return [table.c[name] == filters[name] for name in names if filters.get(name) is not None]


def in_order(
    tx: Transaction,
    query: sa.Select[Any],
    tenants: Tenants,
    order: tuple[sa.Column[Any], sa.Column[Any]],
    following: str | None,
    *,
    newest_first: bool = True,
) -> sa.Select[Any]:
    """Order a query by a time and an id, and start it after the row that has the id `following`."""
    owned = owned_by(order[0].table, tenants)
    query = query.where(owned).order_by(*[c.desc() if newest_first else c for c in order])
    if following is None:
        return query
    mark = tx.sql.execute(sa.select(*order).where(owned, order[1] == following)).first()
    if mark is None:
        raise ValueError(f"There is no {following!r:.80} to go on from. Start at the first page.")
    place = sa.tuple_(*[sa.literal(value, c.type) for value, c in zip(mark, order, strict=True)])
    return query.where(sa.tuple_(*order) < place if newest_first else sa.tuple_(*order) > place)


def _within(column: sa.Column[Any], filters: Mapping[str, Any]) -> Iterator[Any]:
    for name in ("since", "until"):
        if (bound := filters.get(name)) is None:
            continue
        if not isinstance(bound, date):
            raise TypeError(f"since and until take a datetime or a date, not {bound!r}.")
        if not isinstance(bound, datetime):
            bound = datetime.combine(bound, time(), UTC)
        yield column >= bound if name == "since" else column < bound


def _fields(row: sa.Row[Any], table: sa.Table, record: Any) -> dict[str, Any]:
    names = [field.name for field in attrs.fields(record) if field.name in table.c]
    return {name: row._mapping[table.c[name]] for name in names}


# Conversations


def sessions(
    database: Database, tenants: Tenants, user: str | None, before: str | None, limit: int | None
) -> list[Session]:
    check_limit(limit)
    table = _tables.sessions
    query = sa.select(*[table.c[field.name] for field in attrs.fields(Session)])
    query = query.where(*equal_to(table, {"user": user}, "user")).limit(limit)
    with database.read() as tx:
        query = in_order(tx, query, tenants, (table.c.updated_at, table.c.id), before)
        return [Session(**_fields(row, table, Session)) for row in paced(tx.sql.execute(query))]


def messages(
    database: Database,
    session_id: str,
    tenant_id: str | None,
    user: str | None,
    filters: MessageFilters,
) -> Iterator[list[Message]]:
    """Yield pages, so that a long transcript is not one long operation."""
    check_filters(filters, MessageFilters)
    with database.read() as tx:
        session = find_session(tx, tenant_id, hashed(user, session_id))
    if session is None:
        return
    first, end = max(filters.get("after") or 0, 0) + 1, session.length + 1
    if (before := filters.get("before")) is not None:
        end = min(end, before)
    first = max(first, end - (filters.get("last") or end))
    end = min(end, first + (filters.get("limit") or end))
    number = _tables.messages.c.number
    query = _tables.messages.select().where(IN_CONVERSATION).order_by(number)
    for start in range(first, end, _MESSAGES_PER_PAGE):
        page = query.where(number >= start, number < min(start + _MESSAGES_PER_PAGE, end))
        with database.read() as tx:
            rows = tx.sql.execute(page, {"tenant": tenant_id, "of": session.id}).all()
        yield [_as_message(row) for row in paced(rows)]


def _as_message(row: sa.Row[Any]) -> Message:
    said = read_message(row.text)
    own = {name: getattr(said, name) for name in attrs.fields_dict(ChatMessage)}
    return Message(**own, number=row.number, run_id=row.run_id, at=row.at, is_open=row.is_open)


# Runs


def runs(database: Database, tenants: Tenants, filters: RunFilters) -> list[Run]:
    check_filters(filters, RunFilters)
    table = _tables.runs
    query = RUNS.where(
        table.c.parent_run_id == filters.get("parent_run_id"),
        *equal_to(table, filters, "user", "session_id"),
        *_within(table.c.started_at, filters),
    )
    if (status := filters.get("status")) is not None:
        if status not in get_args(RunStatus):
            hint = did_you_mean(str(status), get_args(RunStatus), or_list=True)
            raise ValueError(f"There is no status {status!r}.{hint}")
        query = query.where(table.c.status == (None if status == "running" else status))
    if (id := filters.get("waiting_for")) is not None:
        asked = sa.select(approvals.c.run_id).where(owned_by(approvals, tenants), is_or_joins(id))
        is_open = sa.func.coalesce(table.c.status, "waiting") == "waiting"
        query = query.where(table.c.run_id.in_(asked), is_open)
    with database.read() as tx:
        order = (table.c.started_at, table.c.run_id)
        query = in_order(tx, query, tenants, order, filters.get("before"))
        rows = tx.sql.execute(query.limit(filters.get("limit", 100)))
        return [as_run(tx, row) for row in paced(rows)]


def run(database: Database, run_id: str, tenant_id: str | None) -> Run:
    with database.read() as tx:
        this = {"tenant": tenant_id, "run": run_id}
        if row := tx.sql.execute(RUNS.where(of_run(_tables.runs)), this).first():
            return as_run(tx, row)
    raise ciel.UnknownRun(f"There is no run {run_id!r:.80} for this tenant.")


def as_run(tx: Transaction, row: sa.Row[Any]) -> Run:
    derived: dict[str, Any] = {
        "is_active": row.turn_until is not None and row.turn_until > tx.now,
        "status": row.status or "running",
        "prompt": row.prompt or "",
        "usage": Usage.from_dict(row.usage or {}),
    }
    return Run(**_fields(row, _tables.runs, Run) | derived)


# Usage


def requests(database: Database, tenants: Tenants, filters: RequestFilters) -> list[ModelRequest]:
    check_filters(filters, RequestFilters)
    table = _tables.requests
    query = table.select().where(table.c.alive_until.is_(None))
    query = query.where(*equal_to(table, filters, "user", "run_id"))
    with database.read() as tx:
        query = in_order(tx, query, tenants, (table.c.at, table.c.id), filters.get("before"))
        rows = tx.sql.execute(query.limit(filters.get("limit", 1000)))
        return list(map(as_request, paced(rows)))


def as_request(row: sa.Row[Any]) -> ModelRequest:
    usage = Usage(**_fields(row, _tables.requests, Usage))
    return ModelRequest(**_fields(row, _tables.requests, ModelRequest), usage=usage)


def usage(database: Database, tenants: Tenants, filters: UsageFilters) -> list[UsageTotal]:
    check_filters(filters, UsageFilters)
    if (by := filters.get("by")) not in (None, *get_args(Grouping)):
        raise ValueError(f"by is day, user or model, not {by!r}.")
    table, total = _tables.requests, sa.func.sum
    money, groups = table.c.picodollars, [table.c[by]] if by else []
    is_unpriced = money.is_(None) & (table.c.input_tokens + table.c.output_tokens > 0)
    sums = [
        sa.func.count().label("requests"),
        total(sa.case((is_unpriced, 1), else_=0)).label("unpriced_requests"),
        *[total(table.c[name]).label(name) for name in _TOKENS],
    ]
    # In two parts, since SQLite's sums have 64 bits.
    query = sa.select(*groups, *sums, total(money // _MILLION), total(money % _MILLION)).where(
        owned_by(table, tenants),
        table.c.alive_until.is_(None),
        *equal_to(table, filters, "user"),
        *_within(table.c.at, filters),
    )
    with database.read() as tx:
        rows = tx.sql.execute(query.group_by(*groups)).all()
    totals = []
    for row in paced(sorted(rows, key=lambda row: row[0] or "")):
        counts: dict[str, Any] = {each.name: int(row._mapping[each.name] or 0) for each in sums}
        if by:
            counts[by] = date.fromisoformat(row[0]) if by == "day" else row[0]
        spent = None if row[-1] is None else int(row[-2]) * _MILLION + int(row[-1])
        totals.append(UsageTotal(**counts, cost=Usage(picodollars=spent).cost))
    return totals
