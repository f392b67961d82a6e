"""Running a call at most once. The rules, for calls of one tenant and key:

1. The first takes a lease, and its audit record is written with it, before the tool begins.
2. One with another tool, arguments or user is refused. In a run, it is told of the first.
3. Once a result is stored, the others get that result.
4. While the lease lasts, they get `in_progress`. It lasts for as long as its holder renews it, and
   at most for the time that the holder asked for.
5. After it they get `outcome_unknown`, unless the tool is safe to repeat: then one takes it over.
6. Only the latest holder can store a result. It may do so after its lease has ended.
7. A call whose nested call must wait is suspended: its lease ends, and the next one takes it over.
8. A nested call's refusal is stored like a result, so that its parent always gets the same answer.
9. A deferred call's stored result only points to its entry in the inbox, which gives the real one.
   While it waits, a model's identical call in that session gets the same stored result.
10. A call that has joined an identical one's sign-in counts as a call of that one's key.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import Any

import attrs
import sqlalchemy as sa

import ciel
from ciel import ToolResult
from ciel_ledger import _audit, _deferred, _identity, _results, _sign_ins
from ciel_ledger._contents import Contents, Damaged
from ciel_ledger._database import Database
from ciel_ledger._engines import Transaction
from ciel_ledger._inbox import has_lapsed, withdraw_where
from ciel_ledger._review import EXPIRED, denial
from ciel_ledger._tables import JOINED, approvals, audit, calls, hashed
from ciel_ledger._values import LedgerError

_IN_PROGRESS = ToolResult(
    error="This call has already begun, and has no result yet.", error_kind="in_progress"
)
_UNKNOWN = ToolResult(
    error="This call began, but its process stopped before it had a result. It may or may not "
    "have taken effect. Check before you make it again.",
    error_kind="outcome_unknown",
)
_LONGEST_LEASE = timedelta(days=36500).total_seconds()


@attrs.frozen
class Hold:
    """One attempt at one call. It matches the call's row for as long as it is the latest."""

    tenant_id: str | None
    key_hash: str
    fingerprint: str
    attempt: int
    record_id: int | None

    def is_latest(self, tx: Transaction) -> bool:
        return tx.sql.execute(_FIND_HELD, self._as_parameters()).first() is not None

    def update(self, tx: Transaction, **values: object) -> None:
        tx.sql.execute(_UPDATE_HELD, self._as_parameters() | values)

    def delete(self, tx: Transaction) -> None:
        tx.sql.execute(calls.delete().where(_HELD), self._as_parameters())

    def _as_parameters(self) -> dict[str, Any]:
        return {f"held_{name}": value for name, value in attrs.asdict(self).items()}


_HELD = sa.and_(
    *[
        calls.c[name] == sa.bindparam(f"held_{name}")
        for name in ("tenant_id", "key_hash", "fingerprint", "attempt")
    ],
    calls.c.record_id.is_not_distinct_from(sa.bindparam("held_record_id")),
)
_FIND_HELD = sa.select(calls.c.attempt).where(_HELD)
_UPDATE_HELD = calls.update().where(_HELD)
_RESUME_KEY = (
    sa.select(calls.c.resume_key)
    .where(
        calls.c.tenant_id == sa.bindparam("tenant"),
        calls.c.fingerprint == sa.bindparam("fingerprint"),
        calls.c.resume_key.is_not(None),
        (calls.c.waits_until > sa.bindparam("now")) | (calls.c.claimed_at > sa.bindparam("since")),
    )
    .order_by(calls.c.claimed_at)
    .limit(1)
)


@attrs.frozen
class Claim:
    """The right to run a call. A call without an idempotency key has no `hold`."""

    subject: tuple[object, ...]
    record_id: int
    claimed_at: datetime
    hold: Hold | None = None
    run_id: str | None = None  # That of the call's first attempt, whose run owns the result.
    waits_until: datetime | None = None  # If the call was suspended, it can return to that state.


@attrs.frozen
class Unrenewed:
    """The holder's short lease has ended. It is dead, or else it could not reach the database."""

    since: datetime


@attrs.frozen
class Terms:
    """What a claim is asked with.

    Attributes:
        dead_since: A holder whose short lease still ends at this time is taken for dead.
        on_grant: It is called before the commit, so a caller who times out can revoke the claim.
    """

    seconds: float
    may_run: bool
    dead_since: datetime | None
    on_grant: Callable[[Claim], object]


def claim(database: Database, call: ciel.Call, terms: Terms) -> Claim | Unrenewed | ToolResult:
    lease = timedelta(seconds=min(terms.seconds, _LONGEST_LEASE))
    tenant_id, key = call.context.tenant_id, call.context.idempotency_key
    key_hash = hashed(key)
    subject, about = ("call", tenant_id, key_hash), _audit.about(call)
    if not call.keyed:  # A random key cannot come again.
        with database.write(*subject) as tx:
            terms.on_grant(granted := Claim(subject, _audit.begin(tx, about, lease, None), tx.now))
            return granted

    _ = call.digest  # It takes long to make, so do that before locking.
    with database.write(*subject) as tx:
        begun = _identity.find_call(tx, tenant_id, key_hash)
        approval, sign_in = _identity.find_approval_and_sign_in(tx, tenant_id, key)
        if shared := _sign_ins.shared_by(tx, approval):
            key_hash = hashed(shared.call_key)
            database.lock(tx, *(subject := ("call", tenant_id, key_hash)))
            begun = _identity.find_call(tx, tenant_id, key_hash)
            approval = _identity.find_approval(tx, tenant_id, key_hash)
        instead = _answer_instead(tx, call, begun, approval, terms)
        if instead is None and not begun and (entry := sign_in or shared):
            reason = _sign_ins.refusal(tx, entry)
            instead = _refusal(reason) if reason else None
        if instead is None and not (begun or approval or shared):
            instead = _join_deferred(tx, call)
        if instead is None:
            approved = approval if approval and approval.status == "approved" else None
            record_id = _audit.begin(tx, about, lease, approved)
            hold = _take_hold(tx, call, key_hash, begun, record_id, lease)
            _withdraw(tx, approval)
            _sign_ins.complete_unneeded(tx, sign_in)
            run_id, waits_until = (
                (begun.run_id, begun.waits_until) if begun else (call.run_id, None)
            )
            granted = Claim(subject, record_id, tx.now, hold, run_id, waits_until)
            terms.on_grant(granted)
            return granted
        is_first_nested = call.parent and not begun and not shared
        if is_first_nested and isinstance(instead, ToolResult) and instead.error_kind == "denied":
            _insert(tx, call, 0, None, lease_until=tx.now, result=instead.to_dict())
            _withdraw(tx, approval)
    if not isinstance(instead, sa.Row):
        return instead
    try:
        stored = stored_result(database, instead)
    except Damaged as error:
        raise LedgerError(f"The stored result of this call is damaged: {error}.") from None
    if stored.error_kind != "result_pending":
        return _replayed(stored)
    outcome = _deferred.outcome(database, call, stored)
    return _replayed(outcome) if instead.attempt else _replayed(outcome, joined=True)


def _join_deferred(tx: Transaction, call: ciel.Call) -> sa.Row[Any] | None:
    """Give a call the stored result of an identical one that waits, and return its new row."""
    if not (first := _deferred.identical_waiting(tx, call)):
        return None
    waiting = {"lease_until": tx.now, "waits_until": first.waits_until, "result": first.result}
    hold = _insert(tx, call, 0, None, **waiting)
    return _identity.find_call(tx, hold.tenant_id, hold.key_hash)


def _take_hold(
    tx: Transaction,
    call: ciel.Call,
    key_hash: str,
    begun: sa.Row[Any] | None,
    record_id: int,
    lease: timedelta,
) -> Hold:
    if begun is None:
        return _insert(tx, call, 1, record_id, key_hash, lease_until=tx.now + lease)
    attempt = {"attempt": begun.attempt + 1, "record_id": record_id}
    times = {"claimed_at": tx.now, "lease_until": tx.now + lease, "waits_until": None}
    _hold_of(begun).update(tx, **attempt, **times)
    return attrs.evolve(_hold_of(begun), **attempt)


def stored_result(database: Database, begun: sa.Row[Any]) -> ToolResult:
    contents = Contents(begun.tenant_id, begun.run_id or begun.key_hash)
    if digests := _results.digests_in(begun.result):
        with database.read() as tx:
            contents.read(tx, digests)
    return _results.unpack(begun.result, contents)


def settle(database: Database, claim: Claim, call: ciel.Call, result: ToolResult) -> None:
    # A parent has seen a nested call's `outcome_unknown`, and may have acted on it.
    open_kinds = ("cancelled",) if call.parent else ("cancelled", "outcome_unknown")
    hold = claim.hold
    if hold is None or (result.error_kind in open_kinds and _is_repeatable(call)):
        with database.write(*claim.subject) as tx:
            _audit.finish(tx, claim.record_id, result)
            if hold:
                hold.update(tx, lease_until=tx.now, waits_until=claim.waits_until)
        return
    contents = Contents(hold.tenant_id, claim.run_id or hold.key_hash)
    packed = _results.pack(result, contents)
    while True:
        with database.write(*claim.subject) as tx:
            is_wanted = contents.texts and hold.is_latest(tx)
            if not is_wanted or contents.write_some(tx, is_new_owner=claim.run_id is None):
                _audit.finish(tx, claim.record_id, result)
                hold.update(tx, lease_until=tx.now, result=packed, resume_key=None)
                if hold.attempt > 1 and call.parent is None:  # Its nested calls may still ask.
                    withdraw_where(tx, hold.tenant_id, approvals.c.root_hash == hold.key_hash)
                return


def defer(
    database: Database, claim: Claim, call: ciel.Call, result: ToolResult, ttl: timedelta
) -> None:
    """Store that a call waits for its result, for as long as that can be supplied."""
    with database.write(*claim.subject) as tx:
        _audit.finish(tx, claim.record_id, result)
        waiting = {"lease_until": tx.now, "waits_until": tx.now + ttl, "result": result.to_dict()}
        if claim.hold:
            claim.hold.update(tx, resume_key=None, **waiting)
        elif not _identity.find_call(
            tx, call.context.tenant_id, hashed(call.context.idempotency_key)
        ):
            _insert(tx, call, 1, claim.record_id, **waiting)
        _deferred.add(tx, call, result, ttl)


def suspend(
    database: Database, claim: Claim, call: ciel.Call, result: ToolResult, ttl: timedelta
) -> None:
    """Keep a call open for as long as the approvals that it has asked for can be decided."""
    with database.write(*claim.subject) as tx:
        _audit.suspend(tx, claim.record_id, result)
        times = {"lease_until": tx.now, "waits_until": tx.now + ttl}
        key = call.context.idempotency_key
        if claim.hold is None:
            if not _identity.find_call(tx, call.context.tenant_id, hashed(key)):
                _insert(tx, call, 1, claim.record_id, resume_key=key, **times)
        elif _identity.has_key_of_approval(call):  # It brought no key of its own either.
            claim.hold.update(tx, resume_key=key, **times)
        else:
            claim.hold.update(tx, **times)


def suspended_key(database: Database, call: ciel.Call, ttl: timedelta) -> str | None:
    """Return the key of the call that this one repeats, if that is suspended or going on again.

    A call without a key repeats the oldest equal one that had none either.
    """
    if call.keyed:
        own_key = call.context.idempotency_key
        with database.read() as tx:
            begun = _identity.find_call(tx, call.context.tenant_id, hashed(own_key))
        is_open = begun and not begun.result and (begun.waits_until or begun.attempt > 1)
        return own_key if is_open else None
    equal = {"tenant": call.context.tenant_id, "fingerprint": _identity.fingerprint(call)}
    with database.read() as tx:
        key: str | None = tx.sql.scalar(_RESUME_KEY, equal | {"now": tx.now, "since": tx.now - ttl})
    return key


def release(database: Database, claim: Claim) -> None:
    """Undo a claim whose tool never began."""
    if claim.hold:
        with database.write(*claim.subject) as tx:
            _let_go(tx, claim)


def revoke(database: Database, claim: Claim) -> None:
    """Undo a claim whose caller had left, with its audit record, if it was committed at all."""
    with database.write(*claim.subject) as tx:
        record = _audit.is_record(claim.record_id, claim.claimed_at)
        if tx.sql.execute(audit.delete().where(record)).rowcount:
            _let_go(tx, claim)


def _let_go(tx: Transaction, claim: Claim) -> None:
    if claim.hold and claim.hold.attempt == 1:
        claim.hold.delete(tx)
    elif claim.hold:  # An earlier attempt did begin.
        claim.hold.update(tx, lease_until=tx.now, waits_until=claim.waits_until)


def _answer_instead(
    tx: Transaction,
    call: ciel.Call,
    begun: sa.Row[Any] | None,
    approval: sa.Row[Any] | None,
    terms: Terms,
) -> ToolResult | Unrenewed | sa.Row[Any] | None:
    """Return what to answer in place of running the call, or None if it may be claimed.

    A row stands for its stored result, which may be too long to read under the lock.
    """
    may_run = terms.may_run
    # An unknown tool has no fingerprint to compare. It is claimed only to store its refusal.
    mismatch = _identity.mismatch(call, begun or (approval if call.tool else None))
    if mismatch and not _identity.is_alike(call, approval):
        if not _identity.is_same_step(call, begun):
            return _refusal(mismatch)
        may_run = False
    if approval and approval.status == JOINED:  # Policy has stopped asking about it.
        return _refusal("it repeats an identical call, which was put up for approval")
    if approval and approval.edits and call.edited_from is None:
        if begun is None:
            return _refusal("it was approved only with other arguments")
        may_run = False
    if approval is None and _identity.has_key_of_approval(call):  # Pruned since its review.
        return _refusal("its approval no longer exists")
    if begun is None:
        return _objection(tx, approval) if may_run else _IN_PROGRESS
    if approval:
        # A suspended call began in time, so it may go on after its own approval has expired.
        is_too_late = has_lapsed(tx, approval) and not _identity.is_suspended(begun)
        may_run = may_run and approval.status != "denied" and not is_too_late
    return _earlier(tx, call, begun, terms.dead_since, may_run=may_run)


def _earlier(
    tx: Transaction,
    call: ciel.Call,
    begun: sa.Row[Any],
    dead_since: datetime | None,
    *,
    may_run: bool,
) -> ToolResult | Unrenewed | sa.Row[Any] | None:
    """What to tell of the call that has begun, or None if it is to run again."""
    if begun.result:
        return begun
    if begun.lease_until > tx.now:
        alive_until = _audit.alive_until(tx, begun.record_id)
        if alive_until is None or alive_until > tx.now:
            return _replayed(_IN_PROGRESS)
        if alive_until != dead_since:
            return Unrenewed(alive_until)
    if may_run and begun.repeatable and _is_repeatable(call):
        return None
    # It is stored, because the call counts as ended once that has been said.
    _hold_of(begun).update(tx, result=_UNKNOWN.to_dict(), waits_until=None, resume_key=None)
    return _replayed(_UNKNOWN)


def _replayed(result: ToolResult, **more: bool) -> ToolResult:
    return result.replace(metadata={**result.metadata, "replayed": True, **more})


def _objection(tx: Transaction, approval: sa.Row[Any] | None) -> ToolResult | None:
    """A denial stands even if the policy has stopped asking, and time passes after a review."""
    if approval and approval.status == "denied":
        return _refusal(denial(approval), approval_id=approval.id, decided_by=approval.decided_by)
    if approval and approval.status == "approved" and has_lapsed(tx, approval):
        return _refusal(EXPIRED, approval_id=approval.id)
    return None


def _insert(
    tx: Transaction,
    call: ciel.Call,
    attempt: int,
    record_id: int | None,
    key_hash: str = "",
    /,
    **values: object,
) -> Hold:
    """Add a call's row. Attempt 0 stands for a call that was answered without a claim."""
    key_hash = key_hash or hashed(call.context.idempotency_key)
    hold = Hold(call.context.tenant_id, key_hash, _identity.fingerprint(call), attempt, record_id)
    about = {
        "run_id": call.run_id,
        "user": call.context.user,
        "root_hash": _identity.root_hash(call),
        "repeatable": _is_repeatable(call),
        "claimed_at": tx.now,
    }
    tx.sql.execute(calls.insert(), attrs.asdict(hold) | about | values)
    return hold


def _withdraw(tx: Transaction, approval: sa.Row[Any] | None) -> None:
    """Take a request out of the inbox, because its call has been decided without it."""
    if approval and approval.status == "pending":
        withdraw_where(tx, approval.tenant_id, approvals.c.id == approval.id)


def _refusal(reason: str, **metadata: str) -> ToolResult:
    error = f"The tool did not run: {reason.rstrip('.')}."
    return ToolResult(error=error, error_kind="denied", metadata=metadata)


def _is_repeatable(call: ciel.Call) -> bool:
    return call.tool is not None and (call.tool.idempotent or call.tool.read_only)


def _hold_of(row: sa.Row[Any]) -> Hold:
    return Hold(row.tenant_id, row.key_hash, row.fingerprint, row.attempt, row.record_id)
