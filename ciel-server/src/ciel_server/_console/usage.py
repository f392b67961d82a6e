"""The usage page: cost or tokens by day, by user and by model, against the budgets."""

import math
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from typing import Any

import attrs
from starlette.responses import Response

from ciel_server._console.visit import Visit

Total = Mapping[str, Any]

_PERIODS = (7, 30, 90)
_DAILY_BUDGETS = {"cost": "usd_per_day", "tokens": "tokens_per_day"}
_MOST_RANKED = 20
_GRID_LINES = 4


@attrs.frozen
class Chart:
    """A column for each day, the amounts of the grid's lines, and the daily budget if any."""

    days: list[tuple[date, Decimal, Total | None]]
    limit: Decimal | None
    grid: list[Decimal]

    @property
    def top(self) -> Decimal:
        """The amount at the upper edge."""
        return self.grid[-1]

    @property
    def shows_limit(self) -> bool:
        """Whether the budget lies within the chart."""
        return self.limit is not None and self.limit <= self.top

    def percent(self, amount: Decimal) -> float:
        """Return the height of an amount."""
        return round(float(100 * amount / self.top), 2)


async def show(visit: Visit) -> Response:
    """Show the usage of the last days, today included."""
    period = next((days for days in _PERIODS if str(days) == visit.query("days")), 30)
    today = datetime.now(UTC).date()
    days = [today - timedelta(days=age) for age in reversed(range(period))]
    user = visit.query("user")
    by_day, by_user, by_model = [
        await visit.get("usage", by=by, since=days[0], user=user) for by in ("day", "user", "model")
    ]
    measure = visit.query("measure")
    if measure not in _DAILY_BUDGETS:
        measure = "cost" if _amount(by_day["total"], "cost") else "tokens"

    # The columns stand for one user or for the tenant, and only that one's budget fits them.
    scope = "tenant" if visit.me["is_auditor"] and not user else "user"
    limits = {(item["scope"], item["name"]): Decimal(item["limit"]) for item in by_day["budgets"]}
    return await visit.page(
        "usage.html",
        periods=_PERIODS,
        period=period,
        measure=measure,
        user=user,
        total=by_day["total"],
        budgets=by_day["budgets"],
        chart=chart(days, by_day["items"], measure, limits.get((scope, _DAILY_BUDGETS[measure]))),
        users=_ranked(by_user["items"], measure),
        models=_ranked(by_model["items"], measure),
        most_ranked=_MOST_RANKED,
    )


def chart(days: list[date], totals: Sequence[Total], measure: str, limit: Decimal | None) -> Chart:
    """Lay out the totals of these days under a grid of round amounts."""
    by_day = {total["key"]: total for total in totals}
    found = [by_day.get(day.isoformat()) for day in days]
    amounts = [_amount(total, measure) if total else Decimal(0) for total in found]
    highest = max(amounts)
    # A budget far above the use would flatten the columns, so it is then named and not drawn.
    if limit is not None and (limit <= 10 * highest or not highest):
        highest = max(highest, limit)
    step = _round_up(highest / _GRID_LINES) if highest else Decimal(1)
    lines = max(1, math.ceil(highest / step))
    grid = [step * line for line in range(lines + 1)]
    return Chart(list(zip(days, amounts, found, strict=True)), limit, grid)


def _round_up(amount: Decimal) -> Decimal:
    """Return the next amount that is 1, 2 or 5 times a power of ten."""
    power = Decimal(10) ** amount.adjusted()
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= amount)


def _amount(total: Total, measure: str) -> Decimal:
    return Decimal(total["cost"] or 0) if measure == "cost" else Decimal(total["total_tokens"])


def _ranked(totals: Sequence[Total], measure: str) -> list[tuple[Decimal, Total]]:
    amounts = [(_amount(total, measure), total) for total in totals]
    return sorted(amounts, key=lambda pair: pair[0], reverse=True)
