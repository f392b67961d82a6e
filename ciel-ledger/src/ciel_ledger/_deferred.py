"""Results that come later. Each is an entry of the inbox, of the kind `result`."""

from __future__ import annotations

import json
import secrets
from datetime import timedelta
from typing import Any

import pydantic_core
import sqlalchemy as sa

import ciel
from ciel import ToolResult
from ciel_ledger import _identity, _inbox
from ciel_ledger._database import Database
from ciel_ledger._engines import Transaction
from ciel_ledger._tables import approvals, audit, hashed, one_tenant
from ciel_ledger._values import Approval, ApprovalClosed

_LARGEST_CHARS = 10_000_000
_CHECK = "The work may or may not have been done. Check before you make the call again."
_WAITING = approvals.select().where(
    approvals.c.tenant_id == sa.bindparam("tenant"),
    approvals.c.session_id == sa.bindparam("session"),
    approvals.c.tool == sa.bindparam("tool"),
    approvals.c.kind == "result",
    approvals.c.status == "pending",
    approvals.c.expires_at > sa.bindparam("now"),
)


def add(tx: Transaction, call: ciel.Call, result: ToolResult, ttl: timedelta) -> None:
    tenant_id, key_hash = (
        call.context.tenant_id,
        _identity.result_hash(call.context.idempotency_key),
    )
    own = {"id": result.metadata["result_id"], "data": result.data}
    if early := _identity.find_approval(tx, tenant_id, key_hash):
        tx.sql.execute(
            approvals.update().where(_inbox.is_approval(early.id, tenant_id)).values(own)
        )
    else:
        row = _inbox.new_row(tx, call, ttl) | {"kind": "result", "key_hash": key_hash}
        tx.sql.execute(approvals.insert(), row | own)


def identical_waiting(tx: Transaction, call: ciel.Call) -> sa.Row[Any] | None:
    """Return the row of the call that a model repeats, if that still waits for its result."""
    if not _identity.may_join(call) or _identity.is_made_by_tool(call):
        return None
    context = call.context
    session = {"tenant": context.tenant_id, "session": context.session_id, "tool": call.name}
    for entry in tx.sql.execute(_WAITING, session | {"now": tx.now}).all():
        is_same_reply = call.run_id is not None and entry.run_id == call.run_id
        if (
            not is_same_reply
            and _identity.is_in_chat(entry.run_id, entry.call_key)
            and entry.origin == _identity.origin(call)
            and (
                entry.fingerprint == _identity.fingerprint(call) or _identity.is_alike(call, entry)
            )
        ):
            return _identity.find_call(tx, context.tenant_id, hashed(entry.call_key))
    return None


def outcome(database: Database, call: ciel.Call, waiting: ToolResult) -> ToolResult:
    """Return what has become of a deferred call, whose stored result is `waiting`."""
    metadata = {"result_id": waiting.metadata["result_id"]}
    is_entry = _inbox.is_approval(metadata["result_id"], call.context.tenant_id)
    with database.read() as tx:
        row = tx.sql.execute(approvals.select().where(is_entry)).first()
        if row and row.status == "pending" and not _inbox.has_lapsed(tx, row):
            return waiting
    if row and row.status == "completed":
        return ToolResult(**row.outcome, metadata=metadata)
    why = "No result came in time."
    if row and row.status == "denied":
        why = f"A person stopped waiting for the result: {row.reason or 'no reason was given'}."
    return ToolResult(error=f"{why} {_CHECK}", error_kind="outcome_unknown", metadata=metadata)


def complete(
    database: Database,
    id: str,
    tenant_id: str | None,
    output: object,
    error: str | None,
    by: str | None,
    ttl: timedelta,
) -> Approval:
    """The first result stands. Supplying it again is no error, so that a retry is safe."""
    supplied = _as_stored(output, error)
    with database.write("call", one_tenant(tenant_id), hashed(id)) as tx:
        row = _identity.find_approval(tx, tenant_id, _identity.result_hash(id))
        row = (
            row or _entry_of_running_call(tx, tenant_id, id, ttl) or _inbox.find(tx, id, tenant_id)
        )
        entry = _inbox.as_approval(tx, row)
        if entry.kind != "result":
            if entry.kind == "sign_in":
                raise ApprovalClosed(f"{id!r} waits for its user to sign in, not for a result.")
            raise ApprovalClosed(
                f"{id!r} waits for approval, not for a result. Approve or deny it."
            )
        if entry.status == "pending":
            return _inbox.close(tx, row, status="completed", decided_by=by, outcome=supplied)
    if entry.status != "completed" or row.outcome != supplied:
        raise ApprovalClosed(f"The deferred call {id!r} {_inbox.ending(entry)}.")
    return entry


def _as_stored(output: object, error: str | None) -> dict[str, Any]:
    if error is not None and (output is not None or not isinstance(error, str) or not error):
        raise ValueError("Give either output=, or error= as text that says what went wrong.")
    try:
        text = pydantic_core.to_json({"output": output, "error": error}, inf_nan_mode="strings")
    except ValueError as failure:
        raise ValueError(f"output= must be JSON data or a pydantic model: {failure}") from None
    if len(text) > _LARGEST_CHARS:
        raise ValueError(f"A result may have {_LARGEST_CHARS:,} bytes of JSON. Send a summary.")
    stored: dict[str, Any] = json.loads(text)
    return stored


def _entry_of_running_call(
    tx: Transaction, tenant_id: str | None, call_key: str, ttl: timedelta
) -> sa.Row[Any] | None:
    """A quick job may end before the tool that started it has returned."""
    begun = _identity.find_call(tx, tenant_id, hashed(call_key))
    if begun is None or begun.result or begun.waits_until:
        return None
    record = tx.sql.execute(audit.select().where(audit.c.id == begun.record_id)).first()
    if record is None:
        return None
    copied = ("tenant_id", "tool", "arguments", "user", "session_id", "run_id", "tool_call_id")
    row = {name: record._mapping[audit.c[name]] for name in copied} | {
        "id": secrets.token_hex(8),
        "kind": "result",
        "status": "pending",
        "key_hash": _identity.result_hash(call_key),
        "fingerprint": begun.fingerprint,
        "requested_at": tx.now,
        "expires_at": tx.now + ttl,
    }
    return tx.sql.execute(approvals.insert().returning(approvals), row).one()
