"""Answering a call that needs approval: from its entry in the inbox, or by making one.

A call with a key, as every call in a run has, finds its approval by that key, for good. A call
without one finds it by user, tool and arguments, until the approval has been used or has expired.

A model repeats a call when its user writes again. So within one user's session, a model's call
joins the approval of an identical one that still waits, and then runs under that call's key.

A user may be allowed to decide what only the guard asks about. So such an entry never answers for
a call that the tool's rule, the config or middleware asks about: that call gets its own entry.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import sqlalchemy as sa

import ciel
from ciel import Decision
from ciel_ledger import _identity, _inbox
from ciel_ledger._database import Database
from ciel_ledger._engines import Transaction
from ciel_ledger._inbox import has_lapsed, is_approval
from ciel_ledger._tables import JOINED, approvals, calls, hashed, is_or_joins, owned_by, runs

EXPIRED = "its approval expired"
# For a call that has begun, but has no approval as it now is. It may only learn its outcome.
ONLY_TO_TELL = Decision.approve()
_MOST_CONCERNS = 100

# These run under a lock for each new request, so they are built once.
_IS_LIVE = sa.and_(
    approvals.c.tenant_id == sa.bindparam("tenant"),
    approvals.c.kind == "approval",
    sa.or_(approvals.c.status == "pending", approvals.c.status == "approved"),
)
_IN_SESSION = approvals.c.session_id == sa.bindparam("session")
_IS_IN_TIME = approvals.c.expires_at > sa.bindparam("now")
# Both hashes cover the user. Validation may add a fresh id, which only the likeness shows.
_ASKS_THE_SAME = sa.or_(
    approvals.c.fingerprint == sa.bindparam("fingerprint"),
    approvals.c.likeness == sa.bindparam("likeness"),
)
_HAS_BEGUN = sa.exists().where(
    calls.c.tenant_id == approvals.c.tenant_id,
    calls.c.key_hash == approvals.c.key_hash,
    calls.c.attempt > 0,
)
_JOINABLE = (
    approvals.select()
    .where(_IS_LIVE, _IN_SESSION, _ASKS_THE_SAME, _IS_IN_TIME, approvals.c.call_key.is_not(None))
    .order_by(approvals.c.requested_at)
)
_REPEATED = (
    sa.select(approvals.c.id, approvals.c.arguments, approvals.c.edits, _ASKS_THE_SAME)
    .where(
        _ASKS_THE_SAME | approvals.c.edits.is_not(None),
        _IS_LIVE,
        approvals.c.tool == sa.bindparam("tool"),
        approvals.c.user.is_not_distinct_from(sa.bindparam("user")),
        _HAS_BEGUN | _IS_IN_TIME,
    )
    .order_by(_HAS_BEGUN.desc(), approvals.c.requested_at.desc())
)
_REPEATED_IN_SESSION = _REPEATED.where(_IN_SESSION)
_REPEATED_IN_RUN = _REPEATED.where(approvals.c.run_id == sa.bindparam("run"))


def review(database: Database, call: ciel.Call, ttl: timedelta) -> Decision:
    _ = call.digest, call.masked_arguments  # They take long to make, so do that before locking.
    if call.keyed:
        return _review_by_key(database, call, ttl)
    return _review_by_content(database, call, ttl)


def _review_by_key(database: Database, call: ciel.Call, ttl: timedelta) -> Decision:
    tenant_id, key_hash = call.context.tenant_id, hashed(call.context.idempotency_key)
    with database.write("call", tenant_id, key_hash) as tx:
        begun = _identity.find_call(tx, tenant_id, key_hash)
        approval = _identity.find_approval(tx, tenant_id, key_hash)
        if approval and approval.kind == "sign_in":  # From here on, it can join an approval.
            _inbox.set_aside(tx, approval)
            approval = None
        if mismatch := _identity.mismatch(call, approval or begun):
            return ONLY_TO_TELL if _identity.is_same_step(call, begun) else Decision.deny(mismatch)
        is_approved = approval is not None and approval.status == "approved"
        # If policy has begun to ask about a suspended call, a person can still let it go on.
        if begun and not is_approved and not _identity.is_suspended(begun):
            return ONLY_TO_TELL
        key = None
        if approval and not begun and _is_too_weak(tx, approval, call):
            _inbox.set_aside(tx, approval)
            approval = None
        if approval is None:
            approval = _join(database, tx, call, ttl)
            if approval is None:
                repeats = _repeated_in_chat(tx, call) or _repeated_by_nested_call(tx, call)
                return _request(tx, call, ttl, repeats=repeats)
        if approval.status == JOINED:
            if not (approval := _joined_by(tx, approval)):
                return Decision.deny("its approval no longer exists")
            key, begun = approval.call_key, _identity.find_call(tx, tenant_id, approval.key_hash)
        if has_lapsed(tx, approval) and not (begun and approval.status == "approved"):
            return Decision.deny(EXPIRED, id=approval.id)
        _show_concerns(tx, approval, call)
        return _verdict(call, approval, key)


def _is_too_weak(tx: Transaction, approval: sa.Row[Any], call: ciel.Call) -> bool:
    """Tell whether an unused entry was only the guard's, while now more than the guard asks."""
    entry = _joined_by(tx, approval) if approval.status == JOINED else approval
    if entry is None or not entry.only_guard_asks or call.only_guard_asks or call.edited_from:
        return False
    is_live = entry.status in ("pending", "approved") and not has_lapsed(tx, entry)
    return is_live and not _identity.find_call(tx, entry.tenant_id, entry.key_hash)


def _show_concerns(tx: Transaction, approval: sa.Row[Any], call: ciel.Call) -> None:
    """Add to an entry the concerns that have come up while it waits."""
    shown = approval.concerns or []
    new = [concern for concern in call.concerns if concern not in shown]
    if new and approval.status == "pending" and len(shown) < _MOST_CONCERNS:
        update = approvals.update().where(is_approval(approval.id, approval.tenant_id))
        tx.sql.execute(update.values(concerns=[*shown, *new]))


def _join(
    database: Database, tx: Transaction, call: ciel.Call, ttl: timedelta
) -> sa.Row[Any] | None:
    """If an identical call of the session waits, record that this one joins it."""
    if not _identity.may_join(call):
        return None
    database.lock(tx, "chat", call.context.tenant_id, call.context.user, call.context.session_id)
    for other in tx.sql.execute(_JOINABLE, _about(tx, call)).all():
        if _can_join(tx, call, other):
            row = _inbox.new_row(tx, call, ttl) | {"status": JOINED, "joins": other.id}
            return tx.sql.execute(approvals.insert().returning(approvals), row).one()
    return None


def _can_join(tx: Transaction, call: ciel.Call, other: sa.Row[Any]) -> bool:
    if other.root_hash is None and not _identity.is_in_chat(other.run_id, other.call_key):
        return False
    if (other.origin, other.toolset) != (_identity.origin(call), _discovering_toolset(call)):
        return False
    if other.only_guard_asks and not call.only_guard_asks:
        return False
    if other.status == "approved" and not set(call.concerns) <= set(other.concerns or ()):
        return False
    if _identity.is_made_by_tool(call):  # Unlike a model, code means it when it calls twice.
        is_taken = sa.exists().where(
            owned_by(approvals, other.tenant_id),
            is_or_joins(other.id),
            approvals.c.root_hash == _identity.root_hash(call),
        )
        if tx.sql.scalar(sa.select(is_taken)):
            return False
    if other.status == "pending":
        return True
    begun = _identity.find_call(tx, other.tenant_id, other.key_hash)
    if begun:
        return not begun.result or begun.result["error_kind"] == "result_pending"
    # It is approved and has not begun. Unless policy has refused it since, it is about to.
    if other.run_id is None:
        return other.edits is None
    is_open = sa.func.coalesce(runs.c.status, "waiting") == "waiting"
    its_run = sa.exists().where(
        owned_by(runs, other.tenant_id), runs.c.run_id == other.run_id, is_open
    )
    return other.run_id != call.run_id and bool(tx.sql.scalar(sa.select(its_run)))


def _joined_by(tx: Transaction, row: sa.Row[Any]) -> sa.Row[Any] | None:
    return tx.sql.execute(approvals.select().where(is_approval(row.joins, row.tenant_id))).first()


def has_begun(database: Database, call: ciel.Call) -> bool:
    """Tell whether a call was claimed before, by itself or by one that shares its approval."""
    tenant_id, key_hash = call.context.tenant_id, hashed(call.context.idempotency_key)
    with database.read() as tx:
        if _identity.may_join(call):
            approval = _identity.find_approval(tx, tenant_id, key_hash)
            if approval and approval.status == JOINED:
                approval = _joined_by(tx, approval)
            if approval and approval.status == "approved":
                return _identity.find_call(tx, tenant_id, approval.key_hash) is not None
        return _identity.is_same_step(call, _identity.find_call(tx, tenant_id, key_hash))


def _about(tx: Transaction, call: ciel.Call) -> dict[str, Any]:
    """Return the parameters of the queries for identical calls."""
    context = call.context
    return {
        "tenant": context.tenant_id,
        "user": context.user,
        "session": context.session_id,
        "run": call.run_id,
        "tool": call.name,
        "fingerprint": _identity.fingerprint(call),
        "likeness": _identity.likeness(call),
        "now": tx.now,
    }


def _repeated_in_chat(tx: Transaction, call: ciel.Call) -> str | None:
    """Return the approval of an identical call that has run, or may yet, as asked or as edited."""
    if call.context.session_id is None and call.run_id is None:
        return None
    query = _REPEATED_IN_RUN if call.context.session_id is None else _REPEATED_IN_SESSION
    for id, arguments, edits, is_identical in tx.sql.execute(query, _about(tx, call)):
        if is_identical or _as_text(arguments | edits) == _as_text(call.masked_arguments):
            return str(id)
    return None


def _as_text(arguments: Mapping[str, Any]) -> dict[str, str]:
    """An edit is not validated yet, so it may have "5" where a call has 5."""
    return {name: str(value) for name, value in arguments.items()}


def _review_by_content(database: Database, call: ciel.Call, ttl: timedelta) -> Decision:
    tenant_id, lookup = call.context.tenant_id, _identity.fingerprint(call)
    with database.write("request", tenant_id, lookup) as tx:
        query = approvals.select().where(
            owned_by(approvals, tenant_id), approvals.c.lookup == lookup
        )
        approval = tx.sql.execute(query).first()
        if approval is None:
            return _request(tx, call, ttl, lookup=lookup, repeats=_repeated_in_chat(tx, call))
        begun = _identity.find_call(tx, tenant_id, approval.key_hash)
        is_running = (
            begun and not begun.result and (begun.waits_until or begun.lease_until) > tx.now
        )
        is_open = approval.expires_at > tx.now and not (begun and begun.result)
        if _is_too_weak(tx, approval, call):
            _inbox.set_aside(tx, approval)
        elif is_running or is_open:
            _show_concerns(tx, approval, call)
            return _verdict(call, approval, _identity.key_of_approval(approval.id))
        tx.sql.execute(
            approvals.update().where(is_approval(approval.id, tenant_id)).values(lookup=None)
        )
        return _request(
            tx, call, ttl, lookup=lookup, repeats=approval.id if begun else approval.repeats
        )


def _repeated_by_nested_call(tx: Transaction, call: ciel.Call) -> str | None:
    """Outside a run, a caller's retry of a finished parent asks for its nested calls again."""
    if call.parent is None or call.run_id is not None:
        return None
    query = sa.select(approvals.c.id).where(
        owned_by(approvals, call.context.tenant_id),
        approvals.c.status == "approved",
        approvals.c.expires_at > tx.now,
        approvals.c.fingerprint == _identity.fingerprint(call),
        calls.c.tenant_id == approvals.c.tenant_id,
        calls.c.key_hash == approvals.c.key_hash,
        calls.c.attempt > 0,
        calls.c.root_hash != _identity.root_hash(call),
    )
    id: str | None = tx.sql.scalar(query.order_by(approvals.c.expires_at.desc()).limit(1))
    return id


def _discovering_toolset(call: ciel.Call) -> str | None:
    toolset = call.tool.toolset if call.tool else None
    return toolset.name if toolset and toolset.discover else None


def _verdict(call: ciel.Call, approval: sa.Row[Any], key: str | None) -> Decision:
    if approval.toolset not in (None, _discovering_toolset(call)):
        reason = f"its approval is for the toolset {approval.toolset!r}, and another has its name"
        return Decision.deny(reason, id=approval.id)
    if approval.status == "pending":
        return Decision.wait(id=approval.id)
    if approval.status == "approved":
        return Decision.approve(
            id=approval.id, by=approval.decided_by, idempotency_key=key, arguments=approval.edits
        )
    return Decision.deny(denial(approval), id=approval.id, by=approval.decided_by)


def denial(approval: sa.Row[Any]) -> str:
    if approval.status == "withdrawn":
        return "its request for approval was withdrawn"
    return f"a person denied it: {approval.reason}" if approval.reason else "a person denied it"


def _request(tx: Transaction, call: ciel.Call, ttl: timedelta, **more: str | None) -> Decision:
    row = _inbox.new_row(tx, call, ttl) | {"toolset": _discovering_toolset(call)} | more
    row |= {"concerns": list(call.concerns) or None, "only_guard_asks": call.only_guard_asks}
    tx.sql.execute(approvals.insert(), row)
    return Decision.wait(id=row["id"])
