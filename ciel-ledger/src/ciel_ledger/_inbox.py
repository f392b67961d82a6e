"""The calls that wait, as people see and decide them."""

from __future__ import annotations

import json
import secrets
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import Any, Literal, TypedDict

import attrs
import pydantic_core
import sqlalchemy as sa

import ciel
from ciel_ledger import _identity, _waking
from ciel_ledger._columns import as_json_text
from ciel_ledger._database import Database
from ciel_ledger._deadlines import paced
from ciel_ledger._engines import Transaction
from ciel_ledger._listings import check_filters, check_limit, equal_to, in_order
from ciel_ledger._tables import JOINED, approvals, calls, hashed, one_tenant, owned_by
from ciel_ledger._values import Approval, ApprovalClosed, Kind, Tenants, UnknownApproval

_NEW_SECRET = "[new secret]"
_MASKS = ("[secret]", "**********", _NEW_SECRET)
_LARGEST_EDIT = 2_000_000
CallStatus = Literal["never_waited", "waiting", "went_on"]
_ORDER = (approvals.c.requested_at, approvals.c.id)


class _Filters(TypedDict, total=False):
    run_id: str | None
    user: str | None
    session_id: str | None
    kind: Kind | None
    tools: Collection[str] | None
    limit: int | None


class PendingFilters(_Filters, total=False):
    after: str | None


class ApprovalFilters(_Filters, total=False):
    before: str | None


# Reading


def pending(database: Database, tenants: Tenants, filters: PendingFilters) -> list[Approval]:
    check_filters(filters, PendingFilters)
    with database.read() as tx:
        is_open = (approvals.c.status == "pending") & (approvals.c.expires_at > tx.now)
        query = _matching(tx, tenants, filters).where(is_open).limit(filters.get("limit"))
        query = in_order(tx, query, tenants, _ORDER, filters.get("after"), newest_first=False)
        return [as_approval(tx, row) for row in paced(tx.sql.execute(query).all())]


def all_entries(database: Database, tenants: Tenants, filters: ApprovalFilters) -> list[Approval]:
    check_filters(filters, ApprovalFilters)
    with database.read() as tx:
        query = _matching(tx, tenants, filters).where(approvals.c.status != JOINED)
        query = in_order(tx, query, tenants, _ORDER, filters.get("before"))
        rows = tx.sql.execute(query.limit(filters.get("limit", 100))).all()
        return [as_approval(tx, row) for row in paced(rows)]


def _matching(tx: Transaction, tenants: Tenants, filters: _Filters) -> sa.Select[Any]:
    query = approvals.select().where(*equal_to(approvals, filters, "user", "session_id", "kind"))
    if (tools := filters.get("tools")) is not None:
        query = query.where(approvals.c.tool.in_([tools] if isinstance(tools, str) else tools))
    if (run_id := filters.get("run_id")) is not None:
        own = sa.select(approvals.c.joins, approvals.c.id).where(
            owned_by(approvals, tenants), approvals.c.run_id == run_id
        )
        query = query.where(approvals.c.id.in_([joins or id for joins, id in tx.sql.execute(own)]))
    return query


def decided(database: Database, since: datetime, limit: int | None) -> list[Approval]:
    if not isinstance(since, datetime):
        raise TypeError(f"since takes a datetime, not {since!r}.")
    check_limit(limit)
    query = approvals.select().where(approvals.c.decided_at >= since)
    query = query.order_by(approvals.c.decided_at, approvals.c.id).limit(limit)
    with database.read() as tx:
        return [as_approval(tx, row) for row in paced(tx.sql.execute(query).all())]


def get(database: Database, id: str, tenant_id: str | None) -> Approval:
    with database.read() as tx:
        return as_approval(tx, find(tx, id, tenant_id))


def find(tx: Transaction, id: str, tenant_id: str | None) -> sa.Row[Any]:
    """Return an entry's row, locked."""
    query = approvals.select().where(is_approval(id, tenant_id), approvals.c.status != JOINED)
    if row := tx.sql.execute(query.with_for_update()).first():
        return row
    raise UnknownApproval(f"There is no approval {id!r:.80} for this tenant.")


def is_approval(id: str, tenant_id: str | None) -> sa.ColumnElement[bool]:
    return owned_by(approvals, one_tenant(tenant_id)) & (approvals.c.id == id)


def as_approval(tx: Transaction, row: sa.Row[Any]) -> Approval:
    names = [field.name for field in attrs.fields(Approval) if field.name in approvals.c]
    fields = {name: row._mapping[approvals.c[name]] for name in names}
    fields |= {"concerns": tuple(row.concerns or ()), "only_guard_asks": bool(row.only_guard_asks)}
    if has_lapsed(tx, row):
        begun = _identity.find_call(tx, row.tenant_id, row.key_hash)
        if row.status == "pending" or not (begun and begun.attempt):
            fields["status"] = "expired"
    return Approval(**fields, edited_arguments=row.edits and row.arguments | _masked_edits(row))


def _masked_edits(row: sa.Row[Any]) -> dict[str, Any]:
    """Return the edits, and mask each that replaces a secret or fills a secret parameter."""
    was_masked = (name for name, value in row.arguments.items() if _mask_in(value))
    secret = {*was_masked, *(row.secret_names or ())}
    return {name: _NEW_SECRET if name in secret else value for name, value in row.edits.items()}


def _mask_in(value: object) -> str | None:
    text = as_json_text(value)
    return next((mask for mask in _MASKS if mask in text), None)


def has_lapsed(tx: Transaction, row: sa.Row[Any]) -> bool:
    """Whether it is too late to decide the approval, or to start its call."""
    return row.status in ("pending", "approved") and row.expires_at <= tx.now


# Writing


def new_row(tx: Transaction, call: ciel.Call, ttl: timedelta) -> dict[str, Any]:
    """Return a pending entry for a call."""
    id, context = secrets.token_hex(8), call.context
    key = context.idempotency_key if call.keyed else _identity.key_of_approval(id)
    return {
        "tenant_id": context.tenant_id,
        "id": id,
        "kind": "approval",
        "call_key": key,
        "key_hash": hashed(key),
        "root_hash": _identity.root_hash(call),
        "fingerprint": _identity.fingerprint(call),
        "origin": _identity.origin(call),
        "likeness": _identity.likeness(call),
        "status": "pending",
        "tool": call.name,
        "arguments": call.masked_arguments,
        "secret_names": sorted(call.tool.secret_parameters if call.tool else ()) or None,
        "user": context.user,
        "session_id": context.session_id,
        "run_id": call.run_id,
        "tool_call_id": _identity.outermost(call).context.tool_call_id,
        "requested_at": tx.now,
        "expires_at": tx.now + ttl,
        # It is set from the start, since the run may be cut off before it is saved as waiting.
        "wake_at": tx.now + ttl if call.run_id else None,
    }


def approve(
    database: Database, id: str, tenant_id: str | None, by: str, arguments: Mapping[str, Any] | None
) -> Approval:
    """The first decision stands. Making it again is no error, so that a retry is safe."""
    _check_decider(by)
    with database.write() as tx:
        row = find(tx, id, tenant_id)
        entry, edits = as_approval(tx, row), _edits(row, arguments)
        if entry.kind == "result":
            raise ApprovalClosed(f"{id!r} waits for a result, not for approval. Complete it.")
        if entry.kind == "sign_in":
            raise ApprovalClosed(f"{id!r} waits for its user to sign in, not for approval.")
        if entry.status == "pending":
            return close(tx, row, status="approved", decided_by=by, edits=edits)
    if entry.status != "approved":
        raise ApprovalClosed(f"The approval {id!r} {ending(entry)}.")
    if edits != row.edits:
        raise ApprovalClosed(f"The approval {id!r} {ending(entry)}, with other arguments.")
    return entry


def deny(
    database: Database, id: str, tenant_id: str | None, by: str, reason: str | None
) -> Approval:
    _check_decider(by)
    with database.write() as tx:
        entry = as_approval(tx, row := find(tx, id, tenant_id))
        if entry.status == "pending":
            return close(tx, row, status="denied", decided_by=by, reason=reason)
    if entry.status != "denied":
        raise ApprovalClosed(f"The approval {id!r} {ending(entry)}.")
    return entry


def call_status(
    database: Database, call_key: str, tenant_id: str | None, user: str | None
) -> CallStatus:
    key_hash = hashed(call_key)
    query = approvals.select().where(
        owned_by(approvals, one_tenant(tenant_id)), approvals.c.user == user, _asked_by(call_key)
    )
    with database.read() as tx:
        entries = tx.sql.execute(query).all()
        for entry in entries:
            if entry.key_hash == key_hash and entry.status == JOINED:  # It runs under another key.
                shared = sa.select(approvals.c.call_key).where(is_approval(entry.joins, tenant_id))
                key_hash = hashed(tx.sql.scalar(shared) or call_key)
        begun = _identity.find_call(tx, tenant_id, key_hash)
        if begun is None or begun.user != user:
            return "waiting" if entries else "never_waited"
        if begun.result and begun.result["error_kind"] == "result_pending":
            own = is_approval(begun.result["metadata"]["result_id"], tenant_id)
            status = tx.sql.scalar(sa.select(approvals.c.status).where(own))
            return "went_on" if status == "completed" else "waiting"
    if _identity.is_suspended(begun) and not begun.result:
        return "waiting"
    return "went_on" if entries else "never_waited"


def _asked_by(call_key: str) -> sa.ColumnElement[bool]:
    """Match the entries of a call and of its nested calls."""
    own = [hashed(call_key), _identity.result_hash(call_key), _identity.sign_in_hash(call_key)]
    return approvals.c.key_hash.in_(own) | (approvals.c.root_hash == hashed(call_key))


def withdraw(database: Database, call_key: str, tenant_id: str | None) -> None:
    key_hash, asked = hashed(call_key), _asked_by(call_key)
    has_begun = sa.exists().where(
        calls.c.tenant_id == approvals.c.tenant_id, calls.c.key_hash == approvals.c.key_hash
    )
    is_unused = approvals.c.status.in_(["approved", JOINED]) & ~has_begun
    with database.write("call", tenant_id, key_hash) as tx:
        withdraw_where(tx, tenant_id, asked)
        unused = approvals.update().where(owned_by(approvals, tenant_id), asked, is_unused)
        tx.sql.execute(unused.values(status="withdrawn"))


def withdraw_where(tx: Transaction, tenant_id: str | None, which: sa.ColumnElement[bool]) -> None:
    """Take entries out of the inbox, because nothing waits for them any more."""
    is_open = (approvals.c.status == "pending") & (approvals.c.expires_at > tx.now)
    update = approvals.update().where(owned_by(approvals, tenant_id), which, is_open)
    for id in tx.sql.scalars(update.values(status="withdrawn").returning(approvals.c.id)).all():
        _waking.wake(tx, tenant_id, id)


def set_aside(tx: Transaction, row: sa.Row[Any]) -> None:
    """Part an entry from its call, so that the call can have a new one. It no longer counts."""
    own = is_approval(row.id, row.tenant_id)
    withdraw_where(tx, row.tenant_id, own)
    status = sa.case((approvals.c.status == "approved", "withdrawn"), else_=approvals.c.status)
    parted = {"key_hash": hashed(row.id, "set aside"), "lookup": None, "status": status}
    tx.sql.execute(approvals.update().where(own).values(parted))


def close(tx: Transaction, row: sa.Row[Any], **decision: object) -> Approval:
    update = approvals.update().where(is_approval(row.id, row.tenant_id)).returning(approvals)
    closed = tx.sql.execute(update.values(decided_at=tx.now, **decision)).one()
    _waking.wake(tx, row.tenant_id, row.id)
    return as_approval(tx, closed)


def ending(approval: Approval) -> str:
    if approval.status == "expired":
        return f"expired at {approval.expires_at:%Y-%m-%d %H:%M} UTC. The call must be made again"
    if approval.status == "withdrawn":
        return "was withdrawn, because its call was run or refused without it"
    by = f" by {approval.decided_by!r}" if approval.decided_by else ""
    return f"was already {approval.status}{by}"


def _check_decider(by: object) -> None:
    if not isinstance(by, str) or not by.strip():
        raise ValueError(f"by= must name who decides, for the audit trail, not {by!r}.")


def _edits(row: sa.Row[Any], arguments: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """Return only what differs from the request, so that a masked value keeps its real one."""
    if arguments is None:
        return None
    if not isinstance(arguments, Mapping):
        raise TypeError(f"arguments= maps names to their new values, not {arguments!r:.100}.")
    try:
        text = pydantic_core.to_json(dict(arguments))
    except ValueError as error:
        raise ValueError(f"arguments= must be JSON data: {error}") from None
    if len(text) > _LARGEST_EDIT:
        raise ValueError(f"arguments= is over the limit of {_LARGEST_EDIT:,} bytes of JSON.")
    edits = {}
    for name, value in json.loads(text).items():
        if name in row.arguments and value == row.arguments[name]:
            continue
        if mask := _mask_in(value):
            raise ValueError(
                f"The new value of {name!r} holds {mask}, which would reach the tool as that "
                "text. Leave this argument as it is, or deny the call."
            )
        edits[name] = value
    return edits or None
