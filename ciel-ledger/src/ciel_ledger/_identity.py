"""When two calls are the same call."""

from __future__ import annotations

import dataclasses
import json
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

import pydantic
import sqlalchemy as sa

import ciel
from ciel_ledger._engines import Transaction
from ciel_ledger._tables import approvals, calls, hashed

_APPROVAL_KEY = "ciel-approval-"


def fingerprint(call: ciel.Call) -> str:
    """What an approval and an idempotency key are bound to. An approver's edit leaves it as is."""
    return hashed(call.context.user, (call.edited_from or call).digest)


def likeness(call: ciel.Call) -> str:
    """Like a fingerprint, but of the validated arguments, since a model may write 5 or "5"."""
    try:
        values = json.dumps(dict(call.arguments), sort_keys=True, default=_as_exact_data)
    except (TypeError, ValueError, RecursionError):
        values = call.digest
    return hashed(call.context.user, call.name, values)


def origin(call: ciel.Call) -> str | None:
    """Say through which calls a nested one came. A sub-agent's prompt may be worded anew."""
    if call.parent is None:
        return None
    return hashed(
        origin(call.parent), likeness(call.parent) if is_made_by_tool(call) else call.parent.name
    )


def _as_exact_data(value: Any) -> object:
    """Return what tells a value from any other, or raise if that is not certain."""
    if isinstance(value, Decimal):
        return ["Decimal", *value.as_integer_ratio()]
    if isinstance(value, date | time | timedelta | UUID | Enum | PurePath | bytes):
        return repr(value)
    if isinstance(value, pydantic.BaseModel):
        return [type(value).__qualname__, dict(value)]
    if dataclasses.is_dataclass(value):
        return [type(value).__qualname__, vars(value)]
    raise TypeError


def is_alike(call: ciel.Call, approval: sa.Row[Any] | None) -> bool:
    """Tell whether a call is the one that was put up for approval, however it was spelled."""
    return approval is not None and approval.likeness == likeness(call.edited_from or call)


def key_of_approval(id: str) -> str:
    """The key for an approved call that brought none."""
    return _APPROVAL_KEY + id


def has_key_of_approval(call: ciel.Call) -> bool:
    return call.context.idempotency_key.startswith(_APPROVAL_KEY)


def result_hash(call_key: str) -> str:
    """Return the key hash of a call's deferred result. The plain one is that of its approval."""
    return hashed(call_key, "result")


def sign_in_hash(call_key: str) -> str:
    """Return the key hash of the latest sign-in that a call has asked for."""
    return hashed(call_key, "sign_in")


def is_in_chat(run_id: str | None, call_key: str) -> bool:
    """Tell whether a call stems from a model's reply: in a run, or in another framework's."""
    return run_id is not None or call_key.startswith("ciel-model-")


def may_join(call: ciel.Call) -> bool:
    """Tell whether a call may join an identical one. One with a key from its host may not."""
    root_key = outermost(call).context.idempotency_key
    return call.context.session_id is not None and is_in_chat(call.run_id, root_key)


def is_made_by_tool(call: ciel.Call) -> bool:
    """Tell a call that a tool's code has made from one that a sub-agent's model has."""
    return call.context.idempotency_key.startswith("ciel-nested-")


def outermost(call: ciel.Call) -> ciel.Call:
    while call.parent:
        call = call.parent
    return call


def root_hash(call: ciel.Call) -> str | None:
    """Return the key hash of the outermost call, or None if this call is not nested."""
    return hashed(outermost(call).context.idempotency_key) if call.parent else None


def is_same_step(call: ciel.Call, begun: sa.Row[Any] | None) -> bool:
    """In a run or inside a tool, a key names one call, whatever has become of its arguments."""
    if begun is None:
        return False
    if call.parent:
        return bool(begun.root_hash == root_hash(call))
    return call.run_id is not None and begun.run_id == call.run_id


def is_suspended(begun: sa.Row[Any] | None) -> bool:
    """Tell whether a call was stopped because a nested call must wait, and has not gone on."""
    return begun is not None and begun.waits_until is not None


def mismatch(call: ciel.Call, first: sa.Row[Any] | None) -> str | None:
    """Why the call is not the one that first used its key, if it is not."""
    if first is None or first.fingerprint == fingerprint(call):
        return None
    if call.parent or is_same_step(call, first):
        return "its arguments have changed since it was put up for approval"
    return "its idempotency key belongs to a call with another tool, arguments or user"


def _by_key(table: sa.Table) -> sa.ColumnElement[bool]:
    return (table.c.tenant_id == sa.bindparam("tenant")) & (table.c.key_hash == sa.bindparam("key"))


_CALL = calls.select().where(_by_key(calls))
_APPROVAL = approvals.select().where(_by_key(approvals)).with_for_update()
_EITHER = approvals.select().where(
    approvals.c.tenant_id == sa.bindparam("tenant"),
    approvals.c.key_hash.in_([sa.bindparam("key"), sa.bindparam("sign_in")]),
)
_APPROVAL_AND_SIGN_IN = _EITHER.order_by(approvals.c.id).with_for_update()


def find_call(tx: Transaction, tenant_id: str | None, key_hash: str) -> sa.Row[Any] | None:
    return tx.sql.execute(_CALL, {"tenant": tenant_id, "key": key_hash}).first()


def find_approval_and_sign_in(
    tx: Transaction, tenant_id: str | None, call_key: str
) -> tuple[sa.Row[Any] | None, sa.Row[Any] | None]:
    """Every claim needs both, so they are read in one query."""
    keys = {"key": hashed(call_key), "sign_in": sign_in_hash(call_key)}
    rows = tx.sql.execute(_APPROVAL_AND_SIGN_IN, {"tenant": tenant_id, **keys})
    found = {row.key_hash: row for row in rows}
    return found.get(keys["key"]), found.get(keys["sign_in"])


def find_approval(tx: Transaction, tenant_id: str | None, key_hash: str) -> sa.Row[Any] | None:
    return tx.sql.execute(_APPROVAL, {"tenant": tenant_id, "key": key_hash}).first()
