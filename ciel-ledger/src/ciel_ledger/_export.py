"""All that is stored for a tenant or a user, as JSON data, in pages that are each one operation."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import sqlalchemy as sa

from ciel_ledger import _audit, _claims, _listings, _runs
from ciel_ledger._database import Database
from ciel_ledger._deadlines import paced
from ciel_ledger._engines import Transaction
from ciel_ledger._identity import find_call
from ciel_ledger._inbox import as_approval
from ciel_ledger._tables import (
    JOINED,
    approvals,
    calls,
    grants,
    of_user,
    one_tenant,
    owned_by,
    requests,
    runs,
    sessions,
)
from ciel_ledger._values import Session, Users, as_json

Page = list[dict[str, Any]]

_ROWS = 50
_RUN = [runs.c[name] for name in ("tenant_id", "run_id", "version", "status", "updated_at")]
_SESSION = [sessions.c[name] for name in (*attrs.fields_dict(Session), "summary")]
_GRANT = ("tenant_id", "user", "connection", "resource", "scopes", "signed_in_at")  # No token.
_CALL = [column for column in calls.c if column is not calls.c.result]


def pages(database: Database, tenant_id: str | None, user: Users) -> Iterator[Page]:
    """A run or a result may be large, so each has a page of its own."""
    rows_of = functools.partial(_rows, database, one_tenant(tenant_id), user)
    for rows in rows_of(_RUN, runs.c.run_id):
        for row in rows:
            yield _item(database, "run", row, "state", _state)
    for rows in rows_of(list(approvals.c), approvals.c.id):
        with database.read() as tx:
            page = [_entry(tx, row) for row in paced(rows) if row.status != JOINED]
        yield page
    for rows in rows_of(_CALL, calls.c.key_hash):
        for row in rows:
            yield _item(database, "call", row, "result", _result)
    only_user: _audit.Filters = {"user": user} if isinstance(user, str) else {}
    for records in _audit.pages(database, tenant_id, only_user):
        own = [record for record in records if user is not None or record.user is None]
        yield [{"kind": "audit", **record.to_dict()} for record in paced(own)]
    for rows in rows_of(_SESSION, sessions.c.id):
        for row in rows:
            yield from _conversation(database, row)
    for rows in rows_of(list(requests.c), requests.c.id):
        ended = [_listings.as_request(row) for row in rows if row.alive_until is None]
        yield [{"kind": "request", **request.to_dict()} for request in ended]
    for rows in rows_of([grants.c[name] for name in ("id", *_GRANT)], grants.c.id):
        about = [{name: row._mapping[grants.c[name]] for name in _GRANT} for row in rows]
        yield [{"kind": "connection", **as_json(fields)} for fields in about]


def _rows(
    database: Database,
    tenant_id: str | None,
    user: Users,
    columns: list[sa.Column[Any]],
    key: sa.Column[Any],
) -> Iterator[Sequence[sa.Row[Any]]]:
    own = (owned_by(key.table, tenant_id), of_user(key.table, user))
    rest = first = sa.select(*columns).where(*own)
    while True:
        with database.read() as tx:
            rows = tx.sql.execute(rest.order_by(key).limit(_ROWS)).all()
        if not rows:
            return
        yield rows
        rest = first.where(key > rows[-1]._mapping[key])


def _entry(tx: Transaction, row: sa.Row[Any]) -> dict[str, Any]:
    """The entry's own kind (`approval`, `sign_in` or `result`) is also that of the item."""
    return as_approval(tx, row).to_dict() | (row.outcome or {})


def _conversation(database: Database, row: sa.Row[Any]) -> Iterator[Page]:
    session = {column.key: row._mapping[column] for column in _SESSION}
    yield [{"kind": "session", **as_json(session)}]
    owner = {name: session[name] for name in ("tenant_id", "user", "session_id")}
    for page in _listings.messages(database, row.session_id, row.tenant_id, owner["user"], {}):
        yield [{"kind": "message", **owner, **message.to_dict()} for message in paced(page)]


def _item(
    database: Database,
    kind: str,
    row: sa.Row[Any],
    name: str,
    read: Callable[[Database, sa.Row[Any]], object],
) -> Page:
    item = {"kind": kind, **as_json(row._mapping), name: None}
    try:
        item[name] = read(database, row)
    except _runs.UNREADABLE as error:  # It must not keep the rest from being exported.
        item["damaged"] = _runs.reason(error)
    return [item]


def _state(database: Database, row: sa.Row[Any]) -> dict[str, Any] | None:
    found = _runs.read(database, row.tenant_id, row.run_id)
    state = found.replay.to_state() if isinstance(found, _runs.Log) else found
    if state is None:
        return None
    bare: dict[str, Any] = json.loads(
        attrs.evolve(state, messages=(), results=(), answers=()).to_json()
    )
    return bare | {
        "messages": [message.to_dict() for message in paced(state.messages)],
        "results": [result.to_dict() for result in paced(state.results)],
        "answers": [answer and answer.to_dict() for answer in paced(state.answers)],
    }


def _result(database: Database, row: sa.Row[Any]) -> dict[str, Any] | None:
    with database.read() as tx:
        begun = find_call(tx, row.tenant_id, row.key_hash)
    return _claims.stored_result(database, begun).to_dict() if begun and begun.result else None
