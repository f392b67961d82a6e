"""Recording model requests, and holding tenants and users to their limits. The rules:

1. A request's upper bound is reserved before it is sent, under the tenant's lock, and only if what
   is spent, what is reserved and the bound together fit every limit.
2. A reservation is the request's row with a short lease. It stops counting if its process dies.
3. Recording replaces it, and adds to the day's totals in the same transaction. Budgets read those
   totals, so neither pruning requests nor erasing a user gives a tenant its money back.
4. Money is counted in whole picodollars.
"""

from __future__ import annotations

import asyncio
import functools
import math
import secrets
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, NamedTuple

import attrs
import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import Insert as PostgresInsert
from sqlalchemy.dialects.sqlite import Insert as SqliteInsert

import ciel
from ciel.runtime import Limits, Usage
from ciel_ledger._backlog import Backlog, Write
from ciel_ledger._database import Database
from ciel_ledger._engines import Transaction
from ciel_ledger._leases import SHORT_LEASE, Leases
from ciel_ledger._tables import account_of, owned_by, rates, requests, totals
from ciel_ledger._values import LedgerError

_WHOLE_TENANT = ""
_MINUTE = timedelta(minutes=1)
_LONGEST_REQUEST_SECONDS = 86_400
_LARGEST_COUNT = 2**56  # A server may report anything, and sums must fit 64 bits.

_RENEW = requests.update().where(
    requests.c.id.in_(
        sa.select(requests.c.id)
        .where(requests.c.id.in_(sa.bindparam("ids", expanding=True)))
        .where(requests.c.alive_until.is_not(None))
        .with_for_update(skip_locked=True)
        .correlate(None)
    )
)
_LEASE_OF = sa.select(requests.c.alive_until).where(requests.c.id == sa.bindparam("request"))
_SETTLE = requests.update().where(requests.c.id == sa.bindparam("request"))


def _adding(insert: PostgresInsert | SqliteInsert) -> sa.Executable:
    sums = {name: totals.c[name] + insert.excluded[name] for name in ("tokens", "picodollars")}
    return insert.on_conflict_do_update(index_elements=list(totals.primary_key), set_=sums)


_ADD = {"postgresql": _adding(PostgresInsert(totals)), "sqlite": _adding(SqliteInsert(totals))}


class Account(NamedTuple):
    """A tenant as a whole, or one of its users, with the limits that apply."""

    key: str
    limits: Limits

    @property
    def name(self) -> str:
        return "tenant" if self.key == _WHOLE_TENANT else "user"


class Budget(NamedTuple):
    """One limit, in tokens or picodollars."""

    description: str
    is_money: bool
    whole: int
    left: int
    reserved: int
    renews_in: float


class Meter:
    """A `ciel.runtime.UsageMeter`."""

    def __init__(self, database: Database, backlog: Backlog) -> None:
        self._database = database
        self._backlog = backlog
        self._leases = Leases(database, _RENEW)

    async def reserve(
        self, context: ciel.Context, model: str, bounds: Sequence[Usage], limits: Limits
    ) -> tuple[object, int]:
        id = secrets.token_hex(16)
        reserve = functools.partial(self._reserve, id, context, model, bounds, limits)
        chosen = await self._database.arun(context.tenant_id, reserve)
        self._leases.keep(id, _LONGEST_REQUEST_SECONDS, asyncio.get_running_loop())
        return id, chosen

    async def record(
        self,
        context: ciel.Context,
        model: str,
        usage: Usage,
        *,
        reservation: object,
        duration_ms: float,
        error: str | None,
    ) -> None:
        id = str(reservation or secrets.token_hex(16))
        ending = {"duration_ms": duration_ms, "error": error, "alive_until": None}
        write = Write(context.tenant_id, lambda: self._record(id, context, model, usage, ending))
        try:
            await self._database.arun(context.tenant_id, write)
        except (LedgerError, asyncio.CancelledError):
            self._backlog.add(write)
            raise
        except Exception:  # It can never be stored, so the reservation must lapse.
            self._leases.drop(id)
            raise

    async def count_call(self, context: ciel.Context, limits: Limits) -> None:
        await self._database.arun(context.tenant_id, self._count_call, context, limits)

    def _count_call(self, context: ciel.Context, limits: Limits) -> None:
        with self._database.write("rates", context.tenant_id) as tx:
            _count(tx, context, limits, "calls")

    def _reserve(
        self, id: str, context: ciel.Context, model: str, bounds: Sequence[Usage], limits: Limits
    ) -> int:
        with self._database.write("budget", context.tenant_id) as tx:
            accounts = _accounts(context, limits)
            budgets = [each for account in accounts for each in _budgets(tx, context, account)]
            chosen = _first_that_fits(bounds, budgets)
            _count(tx, context, limits, "requests")
            row = _row(context, model, bounds[chosen], tx.now)
            tx.sql.execute(requests.insert(), row | {"id": id, "alive_until": tx.now + SHORT_LEASE})
        return chosen

    def _record(
        self, id: str, context: ciel.Context, model: str, usage: Usage, ending: dict[str, Any]
    ) -> None:
        """Repeating this after a failure, even of the commit, counts the request once."""
        with self._database.write("budget", context.tenant_id) as tx:
            began = tx.now - timedelta(milliseconds=ending["duration_ms"])
            row = _row(context, model, usage, began) | ending
            stored = tx.sql.execute(_LEASE_OF, {"request": id}).first()
            if stored is None:
                tx.sql.execute(requests.insert(), row | {"id": id})
            elif stored.alive_until:
                tx.sql.execute(_SETTLE, row | {"request": id})
            tokens = row["input_tokens"] + row["output_tokens"]
            if tokens and (stored is None or stored.alive_until):
                spent = {
                    "day": row["day"],
                    "tokens": tokens,
                    "picodollars": row["picodollars"] or 0,
                }
                owners = [_WHOLE_TENANT, account_of(context.user)]
                added = [spent | {"tenant_id": context.tenant_id, "account": key} for key in owners]
                tx.sql.execute(_ADD[tx.sql.dialect.name], added)
        self._leases.drop(id)


def _row(context: ciel.Context, model: str, usage: Usage, at: datetime) -> dict[str, Any]:
    counts = {
        name: None if count is None else min(max(int(count), 0), _LARGEST_COUNT)
        for name, count in attrs.asdict(usage).items()
    }
    return counts | {
        "tenant_id": context.tenant_id,
        "at": at,
        "day": at.date().isoformat(),
        "user": context.user,
        "session_id": context.session_id,
        "run_id": context.run_id,
        "parent_key": context.idempotency_key or None,
        "model": model,
    }


def _accounts(context: ciel.Context, limits: Limits) -> list[Account]:
    own = [Account(account_of(context.user), limits.per_user)] if limits.per_user else []
    return [Account(_WHOLE_TENANT, limits), *own]


# Budgets


def _budgets(tx: Transaction, context: ciel.Context, account: Account) -> Iterator[Budget]:
    limits, today = account.limits, tx.now.date()
    if (limits.usd_per_day, limits.usd_per_month, limits.tokens_per_day) == (None, None, None):
        return
    month = totals.select().where(
        owned_by(totals, context.tenant_id),
        totals.c.account == account.key,
        totals.c.day >= today.replace(day=1).isoformat(),
    )
    days = tx.sql.execute(month).all()
    on_this_day = [day for day in days if day.day == today.isoformat()]
    held_tokens, held_money = _reserved(tx, context, account)
    midnight = datetime(today.year, today.month, today.day, tzinfo=UTC)
    day_left = (midnight + timedelta(days=1) - tx.now).total_seconds()
    next_month = (midnight.replace(day=1) + timedelta(days=32)).replace(day=1)
    if (tokens := limits.tokens_per_day) is not None:
        left = tokens - sum(day.tokens for day in on_this_day)
        description = f"{account.name}'s limit of {tokens:,} tokens a day"
        yield Budget(description, False, tokens, left, held_tokens, day_left)
    for dollars, period, counted, renews_in in (
        (limits.usd_per_day, "day", on_this_day, day_left),
        (limits.usd_per_month, "month", days, (next_month - tx.now).total_seconds()),
    ):
        if dollars is not None:
            whole = int(Decimal(dollars).scaleb(12))
            left = whole - sum(day.picodollars for day in counted)
            description = f"{account.name}'s limit of ${dollars:f} a {period}"
            yield Budget(description, True, whole, left, held_money, renews_in)


def _reserved(tx: Transaction, context: ciel.Context, account: Account) -> tuple[int, int]:
    query = sa.select(
        requests.c.input_tokens + requests.c.output_tokens, requests.c.picodollars
    ).where(owned_by(requests, context.tenant_id), requests.c.alive_until > tx.now)
    if account.key != _WHOLE_TENANT:
        query = query.where(requests.c.user == context.user)
    rows = tx.sql.execute(query).all()
    return sum(row[0] for row in rows), sum(row[1] or 0 for row in rows)


def _first_that_fits(bounds: Sequence[Usage], budgets: list[Budget]) -> int:
    def need(bound: Usage, budget: Budget) -> int:
        return (bound.picodollars or 0) if budget.is_money else bound.total_tokens

    for index, bound in enumerate(bounds):
        short = [each for each in budgets if need(bound, each) > each.left - each.reserved]
        if not short:
            return index
    if used_up := [each for each in short if need(bound, each) > each.left]:
        budget = max(used_up, key=lambda each: (need(bound, each) > each.whole, each.renews_in))
        size = f"${bound.cost:f}" if budget.is_money else f"{bound.total_tokens:,} tokens"
        raise ciel.LimitExceeded(
            f"The {budget.description} has no room for a request that may take up to {size}.",
            retry_after=budget.renews_in if need(bound, budget) <= budget.whole else None,
        )
    raise ciel.LimitExceeded(
        f"What is left of the {short[0].description} is reserved for requests that are under way.",
        retry_after=SHORT_LEASE.total_seconds(),
    )


# Rates


def _count(tx: Transaction, context: ciel.Context, limits: Limits, kind: str) -> None:
    """Count one request or call, unless the last minute has had as many as a limit allows."""
    of_kind = owned_by(rates, context.tenant_id) & (rates.c.kind == kind)
    is_limited = False
    for account in _accounts(context, limits):
        if (most := getattr(account.limits, f"{kind}_per_minute")) is None:
            continue
        is_limited = True
        recent = sa.select(rates.c.at).where(of_kind, rates.c.at > tx.now - _MINUTE)
        if account.key != _WHOLE_TENANT:
            recent = recent.where(rates.c.account == account.key)
        reached = f"The {account.name}'s limit of {most:,} {kind} a minute is reached."
        if most == 0:
            raise ciel.LimitExceeded(reached)
        nth_newest = recent.order_by(rates.c.at.desc()).offset(min(most, 2**62) - 1).limit(1)
        if oldest := tx.sql.scalar(nth_newest):
            seconds = (oldest + _MINUTE - tx.now).total_seconds()
            advice = f"{reached} Try again in {math.ceil(seconds)} s."
            raise ciel.LimitExceeded(advice, retry_after=seconds)
    if is_limited:
        tx.sql.execute(rates.delete().where(of_kind, rates.c.at <= tx.now - _MINUTE))
        row = {"id": secrets.token_hex(8), "kind": kind, "account": account_of(context.user)}
        tx.sql.execute(rates.insert(), row | {"tenant_id": context.tenant_id, "at": tx.now})
