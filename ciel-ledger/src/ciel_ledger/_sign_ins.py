"""Calls that wait for their user to sign in. Each is an entry of the inbox, of the kind `sign_in`.

1. A call with a key finds its entry by that key, and one without by user, tool and arguments.
2. A finished sign-in completes every entry of its user and connection.
3. A call that lacks a token again gets a new entry. A refusal or an expiry stands for its key.
4. A model repeats a call when its user writes again. Such a call joins the one that waits, and is
   claimed under that call's key, so that one sign-in does not make both run.
5. A sign-in may end after the token sources have answered, and before the entry is stored. The
   call then gets no entry, and the sources are asked again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

import ciel
from ciel import Decision
from ciel.runtime import TokenRequest
from ciel_ledger import _identity, _inbox
from ciel_ledger._database import Database
from ciel_ledger._engines import Transaction
from ciel_ledger._tables import JOINED, approvals, hashed, one_tenant, owned_by, vault_sign_ins
from ciel_ledger._values import Approval

_CHALLENGE_CHARS = 8192
# It is far longer than a call takes from asking a vault to storing its entry.
_KEEP_VAULT_SIGN_IN = timedelta(minutes=10)


def lock_of(tenant_id: str | None, user: str | None, connection: str) -> tuple[object, ...]:
    """Return the subject under which a user's sign-ins are asked for and finished."""
    return ("sign-in", tenant_id, user, connection)


def ask(
    database: Database,
    call: ciel.Call,
    request: TokenRequest,
    ttl: timedelta,
    has_token_come: Callable[[Transaction], bool],
) -> Decision:
    _ = call.digest, call.masked_arguments  # They take long to make, so do that before locking.
    context, name = call.context, request.connection.name
    with database.write("call", context.tenant_id, hashed(context.idempotency_key)) as tx:
        database.lock(tx, *lock_of(context.tenant_id, context.user, name))
        if has_token_come(tx):
            return Decision.approve()
        entry = _own_entry(tx, call, name) or _joined_entry(tx, call, name)
        if entry is None:
            entry = _join(tx, call, name, ttl) or _add(tx, call, request, ttl)
        elif reason := refusal(tx, entry):
            if not call.keyed:  # Its caller is told once, and may then ask anew.
                _inbox.set_aside(tx, entry)
            return Decision.deny(reason, id=entry.id, by=entry.decided_by)
        elif entry.status != "pending":
            entry = _add(tx, call, request, ttl)
        return Decision.wait(id=entry.id)


def _own_entry(tx: Transaction, call: ciel.Call, name: str) -> sa.Row[Any] | None:
    """Return the call's entry. One that has served its purpose makes way for a new one."""
    if call.keyed:
        own = approvals.c.key_hash == _identity.sign_in_hash(call.context.idempotency_key)
    else:
        own = approvals.c.lookup == _lookup(call)
    query = approvals.select().where(owned_by(approvals, call.context.tenant_id), own)
    entry = tx.sql.execute(query.with_for_update()).first()
    if entry is None:
        return None
    is_same = (entry.user, entry.connection) == (call.context.user, name)
    is_stale = not call.keyed and (entry.status == "withdrawn" or entry.expires_at <= tx.now)
    if is_same and not is_stale and entry.status != "completed":
        return entry
    _inbox.set_aside(tx, entry)
    return None


def _joined_entry(tx: Transaction, call: ciel.Call, name: str) -> sa.Row[Any] | None:
    if not _identity.may_join(call):
        return None
    own = _identity.find_approval(tx, call.context.tenant_id, hashed(call.context.idempotency_key))
    entry = shared_by(tx, own)
    return entry if entry and entry.connection == name else None


def shared_by(tx: Transaction, row: sa.Row[Any] | None) -> sa.Row[Any] | None:
    """Return the sign-in that a call has joined, given the row under that call's key."""
    if row is None or row.kind != "sign_in":
        return None
    joined = _inbox.is_approval(row.joins, row.tenant_id)
    return tx.sql.execute(approvals.select().where(joined)).first()


def refusal(tx: Transaction, entry: sa.Row[Any]) -> str | None:
    """Say why an entry's call may not run, even if its user has a token by now."""
    what = f"the sign-in to {entry.connection!r}"
    if entry.status == "denied":
        return f"{what} was declined" + (f": {entry.reason}" if entry.reason else "")
    if entry.status == "withdrawn":
        return f"the request for {what} was withdrawn"
    return f"{what} was not made in time" if _inbox.has_lapsed(tx, entry) else None


def _join(tx: Transaction, call: ciel.Call, name: str, ttl: timedelta) -> sa.Row[Any] | None:
    """If an identical call of the session waits, record that this one joins it."""
    context, key_hash = call.context, hashed(call.context.idempotency_key)
    if call.tool is None or not _identity.may_join(call) or _identity.is_made_by_tool(call):
        return None
    if any(
        f(tx, context.tenant_id, key_hash) for f in (_identity.find_call, _identity.find_approval)
    ):
        return None
    same = (context.session_id, _identity.fingerprint(call), _identity.origin(call))
    for other in waiting(tx, context.tenant_id, context.user, name):
        if (
            (other.session_id, other.fingerprint, other.origin) == same
            and _identity.is_in_chat(other.run_id, other.call_key)
            and (call.run_id is None or other.run_id != call.run_id)
            and not _identity.find_call(tx, context.tenant_id, hashed(other.call_key))
        ):
            joined = {"kind": "sign_in", "status": JOINED, "joins": other.id}
            tx.sql.execute(approvals.insert(), _inbox.new_row(tx, call, ttl) | joined)
            return other
    return None


def _add(tx: Transaction, call: ciel.Call, request: TokenRequest, ttl: timedelta) -> sa.Row[Any]:
    connection, row = request.connection, _inbox.new_row(tx, call, ttl)
    challenge = request.challenge and request.challenge[:_CHALLENGE_CHARS]
    row |= {
        "kind": "sign_in",
        "key_hash": _identity.sign_in_hash(row["call_key"]),
        "lookup": None if call.keyed else _lookup(call),
        "connection": connection.name,
        "data": {"connection": connection.name},
        "token_request": {"resource": connection.resource, "challenge": challenge},
    }
    return tx.sql.execute(approvals.insert().returning(approvals), row).one()


def _lookup(call: ciel.Call) -> str:
    return hashed(_identity.fingerprint(call), "sign_in")


def waiting(
    tx: Transaction, tenant_id: str | None, user: str | None, connection: str | None = None
) -> Sequence[sa.Row[Any]]:
    """Return a user's entries that wait for one connection or for any, oldest first."""
    named = approvals.c.connection
    query = approvals.select().where(
        owned_by(approvals, one_tenant(tenant_id)),
        approvals.c.user == user,
        named.is_not(None) if connection is None else named == connection,
        # As an expression, it keeps SQLite from choosing the index of the tenant's whole inbox.
        approvals.c.status.concat("") == "pending",
        approvals.c.expires_at > tx.now,
    )
    return sorted(tx.sql.execute(query), key=lambda row: (row.requested_at, row.id))


def complete_in(
    tx: Transaction, tenant_id: str | None, user: str, connection: str
) -> list[Approval]:
    """Complete a user's entries. The caller holds `lock_of` them."""
    completed = []
    # A run that is being saved locks its entries in the order of their ids.
    for id in sorted(row.id for row in waiting(tx, tenant_id, user, connection)):
        if (row := _inbox.find(tx, id, tenant_id)).status == "pending":
            completed.append(_inbox.close(tx, row, status="completed", decided_by=user))
    return completed


def complete_unneeded(tx: Transaction, entry: sa.Row[Any] | None) -> None:
    """A call starts with a token from a host's vault, although its entry still waits."""
    if entry is not None and entry.status == "pending":
        _inbox.close(tx, entry, status="completed", decided_by=entry.user)


def complete(
    database: Database, connection: str, tenant_id: str | None, user: str
) -> list[Approval]:
    check_user(user)
    with database.write(*lock_of(one_tenant(tenant_id), user, connection)) as tx:
        row = {"tenant_id": tenant_id, "id": hashed(user, connection), "user": user}
        tx.sql.execute(
            vault_sign_ins.delete().where(_is_vault_sign_in(tenant_id, user, connection))
        )
        tx.sql.execute(vault_sign_ins.insert(), row | {"expires_at": tx.now + _KEEP_VAULT_SIGN_IN})
        return complete_in(tx, tenant_id, user, connection)


def recent_vault_sign_in(tx: Transaction, request: TokenRequest) -> datetime | None:
    """If `complete` was called lately, return a time that differs for each call of it."""
    context, expires_at = request.context, vault_sign_ins.c.expires_at
    own = _is_vault_sign_in(context.tenant_id, context.user, request.connection.name)
    found: datetime | None = tx.sql.scalar(sa.select(expires_at).where(own, expires_at > tx.now))
    return found


def _is_vault_sign_in(
    tenant_id: str | None, user: str | None, connection: str
) -> sa.ColumnElement[bool]:
    return owned_by(vault_sign_ins, tenant_id) & (vault_sign_ins.c.id == hashed(user, connection))


def check_user(user: object) -> None:
    if not isinstance(user, str) or not user:
        raise ValueError(f"user= must name the user who signs in, not {user!r:.100}.")
