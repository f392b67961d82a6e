"""The routes of the audit trail and of usage."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

import ciel
from ciel.runtime import Limits
from ciel_ledger import Ledger, UsageTotal
from ciel_server._access import is_auditor, may_read
from ciel_server._api import shapes
from ciel_server._api.queries import NumberedCursor, OfUser, Paged, Period, user_filter
from ciel_server._api.timeline import call_facts
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Name
from ciel_server._refusals import Refusal

_DEFAULT_DAYS = 30


class AuditQuery(Paged, OfUser, Period):
    cursor: NumberedCursor | None = None
    session_id: Name | None = None
    run_id: Name | None = None
    tool: Name | None = None
    outcome: Name | None = None
    """`ok`, or the kind of an error."""


class UsageQuery(OfUser, Period):
    by: Literal["day", "user", "model"] = "day"


async def list_audit(exchange: Exchange, query: AuditQuery) -> shapes.Page[shapes.AuditRecord]:
    """List the records of the caller's calls, oldest first. An auditor sees all of the tenant's."""
    caller = exchange.caller
    filters: dict[str, Any] = query.model_dump(exclude={"cursor", "limit"})
    filters |= {
        "user": user_filter(caller, query.user),
        "after": query.cursor and int(query.cursor),
    }
    try:
        records = exchange.service.ledger.aaudit(tenant_id=caller.tenant_id, **filters)
    except ValueError as error:  # The outcome is unknown.
        raise Refusal(422, str(error)) from None
    items: list[shapes.AuditRecord] = []
    count = last_id = 0
    async for record in records:
        if count == query.limit:
            return {"items": items, "next": str(last_id)}
        count, last_id = count + 1, record.id
        if may_read(caller, record.user):
            items.append(
                {
                    **call_facts(record),
                    "id": record.id,
                    "user": record.user,
                    "session_id": record.session_id,
                    "run_id": record.run_id,
                    "tool_call_id": record.tool_call_id,
                    "idempotency_key": record.idempotency_key,
                    "parent_key": record.parent_key,
                }
            )
    return {"items": items, "next": None}


async def read_usage(exchange: Exchange, query: UsageQuery) -> shapes.UsageReport:
    """Total the caller's tokens and cost, by default over 30 days. An auditor gets the tenant's."""
    service, caller = exchange.service, exchange.caller
    user = user_filter(caller, query.user)
    if user is None and not is_auditor(caller):
        raise Refusal(403, "Usage is kept by user, and you are signed in without one.")
    since = query.since or _midnight(query.until) - timedelta(days=_DEFAULT_DAYS - 1)
    filters: dict[str, Any] = {
        "tenant_id": caller.tenant_id,
        "user": user,
        "since": since,
        "until": query.until,
    }
    rows = await service.ledger.ausage(by=query.by, **filters)
    limits = await service.toolbox.alimits(tenant_id=caller.tenant_id)
    budgets = await _budgets(service.ledger, caller, limits, None) if is_auditor(caller) else []
    if user is not None and limits.per_user:
        budgets += await _budgets(service.ledger, caller, limits.per_user, user)
    return {
        "items": [{**_total([row]), "key": _key(getattr(row, query.by))} for row in rows],
        "total": _total(rows),
        "budgets": budgets,
    }


async def _budgets(
    ledger: Ledger, caller: ciel.Caller, limits: Limits, user: str | None
) -> list[shapes.Budget]:
    today = _midnight(None)
    starts = {"usd_per_day": today, "usd_per_month": today.replace(day=1), "tokens_per_day": today}
    budgets: list[shapes.Budget] = []
    for name, since in starts.items():
        if (limit := getattr(limits, name)) is not None:
            total = _total(await ledger.ausage(tenant_id=caller.tenant_id, user=user, since=since))
            used = str(total["total_tokens"]) if name == "tokens_per_day" else total["cost"] or "0"
            scope: Literal["tenant", "user"] = "tenant" if user is None else "user"
            budgets.append(
                {"scope": scope, "name": name, "limit": f"{Decimal(limit):f}", "used": used}
            )
    return budgets


def _total(rows: list[UsageTotal]) -> shapes.UsageTotal:
    """Add rows up. The cost is that of the requests that have a price."""
    counts = shapes.UsageTotal.__required_keys__ - {"cost"}
    costs = [row.cost for row in rows if row.cost is not None]
    total: Any = {name: sum(getattr(row, name) for row in rows) for name in sorted(counts)}
    total["cost"] = f"{sum(costs):f}" if costs else None
    result: shapes.UsageTotal = total
    return result


def _key(value: object) -> str | None:
    return None if value is None else str(value)


def _midnight(time: datetime | None) -> datetime:
    return (time or datetime.now(UTC)).replace(hour=0, minute=0, second=0, microsecond=0)
