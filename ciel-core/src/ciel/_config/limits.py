"""The tables `[limits]` and `[prices]`."""

import math
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Self

import attrs

from ciel._values.markers import public

if TYPE_CHECKING:
    from ciel._config.layer import Location

_DOLLARS = ("usd_per_day", "usd_per_month")
_COUNTS = ("tokens_per_day", "requests_per_minute", "calls_per_minute")
_METERED = (*_DOLLARS, *_COUNTS)
_LOWEST = {"result_chars": 100, "calls_per_tenant": 1, "calls_per_reply": 1}
_PRICE_KEYS = ("input_mtok", "output_mtok", "cache_read_mtok", "cache_write_mtok")
_TOOLBOX_KEYS = ("result_chars", "calls_per_tenant")

Price = Mapping[str, Decimal]


@attrs.frozen(kw_only=True)
class ToolboxLimits:
    """The limits that are the same for all tenants."""

    result_chars: int = 40_000
    calls_per_tenant: int = 64

    @classmethod
    def of(cls, table: Mapping[str, Any]) -> Self:
        return cls(**{key: table[key] for key in _TOOLBOX_KEYS if key in table})


@public("ciel.runtime")
@attrs.frozen(kw_only=True)
class Limits:
    """What a tenant may spend, and in `per_user` what each of its users may. None is no limit.

    Days and months are those of UTC. A minute is the last 60 seconds.
    """

    usd_per_day: Decimal | None = None
    usd_per_month: Decimal | None = None
    tokens_per_day: int | None = None
    requests_per_minute: int | None = None
    calls_per_minute: int | None = None
    per_user: "Limits | None" = None


def sets_any(limits: Limits | None, *names: str) -> bool:
    """Tell whether one of these limits is set, for the tenant or for its users."""
    if limits is None:
        return False
    is_set = any(getattr(limits, name) is not None for name in names)
    return is_set or sets_any(limits.per_user, *names)


def tightest(one: Limits | None, other: Limits | None) -> Limits | None:
    if one is None or other is None:
        return one or other
    lowest: dict[str, Any] = {}
    for name in _METERED:
        given = [value for each in (one, other) if (value := getattr(each, name)) is not None]
        lowest[name] = min(given, default=None)
    return Limits(**lowest, per_user=tightest(one.per_user, other.per_user))


def metered_limits(tables: Iterable[Mapping[str, Any]]) -> Limits | None:
    """Lay checked tables over each other, key by key. Return None if they set no such limit."""
    own: dict[str, Any] = {}
    per_user: dict[str, Any] = {}
    for table in tables:
        own |= {name: table[name] for name in _METERED if name in table}
        per_user |= table.get("per_user", {})
    if not own and not per_user:
        return None
    return Limits(**own, per_user=Limits(**per_user) if per_user else None)


def read_limits(written: object, location: "Location", *, is_top_level: bool) -> dict[str, Any]:
    """Check a table `limits`, and return it with its dollars as `Decimal`."""
    keys = (*_METERED, "calls_per_reply", "per_user", *(_TOOLBOX_KEYS if is_top_level else ()))
    table = location.filled(written, keys)
    per_user = (location / "per_user").filled(table.pop("per_user", {}), _METERED)
    return _numbers(table, location) | {"per_user": _numbers(per_user, location / "per_user")}


def read_prices(written: object, location: "Location") -> dict[str, Price]:
    """Check the table `prices`, which gives each model's dollars per million tokens."""
    prices: dict[str, Price] = {}
    for model, given in location.table(written).items():
        place = location / model
        if isinstance(given, Mapping) and any(isinstance(v, Mapping) for v in given.values()):
            raise place.error('expected prices. Quote a name that has dots: [prices."gpt-4.1"].')
        table = place.table(given, _PRICE_KEYS)
        for key in _PRICE_KEYS[:2]:
            if key not in table:
                raise place.error(f"{key} is missing. Give the dollars for a million tokens.")
        prices[model] = {key: _dollars(value, place / key) for key, value in table.items()}
    return prices


def _numbers(table: Mapping[str, Any], location: "Location") -> dict[str, Any]:
    numbers: dict[str, Any] = {}
    for name, value in table.items():
        lowest = _LOWEST.get(name, 0)
        if name in _DOLLARS:
            value = _dollars(value, location / name)
        elif type(value) is not int or value < lowest:
            raise location.error(f"expected a whole number of at least {lowest}.", name)
        numbers[name] = value
    return numbers


def _dollars(value: Any, location: "Location") -> Decimal:
    if type(value) not in (int, float, Decimal) or not math.isfinite(value) or value < 0:
        raise location.error("expected dollars as a number of at least 0, such as 2.50.")
    return Decimal(str(value))
