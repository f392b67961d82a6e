"""How numbers, times and untrusted values are written on a page."""

import json
import unicodedata
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

from markupsafe import Markup, escape

_INVISIBLE_CATEGORIES = ("Cc", "Cf", "Cs", "Zl", "Zp")


def number(amount: int | Decimal | str) -> str:
    """Write a whole number with separators."""
    return f"{Decimal(amount):,.0f}"


def short_number(amount: Decimal) -> str:
    """Write a number in a few characters, for the axis of a chart."""
    for unit, letter in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if amount >= unit:
            return f"{float(amount) / unit:.3g}{letter}"
    return f"{float(amount):g}"


def plural(count: int, noun: str) -> str:
    """Write a count with its noun, as in `1 call` and `2 calls`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def dollars(cost: Decimal | str | None) -> str:
    """Write a cost. Amounts below a dollar keep four places, since one request costs little."""
    if cost is None:
        return "no price"
    amount = Decimal(cost)
    if 0 < amount < Decimal("0.0001"):
        return "<$0.0001"
    if amount >= 1 or amount == round(amount, 2):
        return f"${amount:,.2f}"
    return f"${amount:.4f}".removesuffix("0")


def size(length: int) -> str:
    """Write a number of bytes."""
    return f"{length / 2**20:.3g} MB" if length >= 2**20 else f"{-(-length // 1024)} kB"


def duration(milliseconds: float) -> str:
    """Write a duration in the one or two units that suit it."""
    if milliseconds < 1:
        return "<1 ms"
    if milliseconds < 999.5:
        return f"{milliseconds:.0f} ms"
    if milliseconds < 59_950:
        return f"{milliseconds / 1000:.1f} s"
    minutes, seconds = divmod(round(milliseconds / 1000), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days} d {hours} h"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s"


def moment(time: str, style: str = "relative") -> Markup:
    """Write a time in UTC. The page's script rewrites it for the reader's own time zone."""
    at = datetime.fromisoformat(time).astimezone(UTC)
    return Markup('<time datetime="{}" data-style="{}">{}</time>').format(
        at.isoformat(timespec="seconds"), style, f"{at:%Y-%m-%d %H:%M} UTC"
    )


def is_soon(time: str) -> bool:
    """Whether a time is less than an hour away."""
    return datetime.fromisoformat(time) - datetime.now(UTC) < timedelta(hours=1)


def as_text(value: Any, indent: int | None = 2) -> str:
    """Return text as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, indent=indent, default=str)


def exact(value: Any, longest: int | None = None) -> Markup:
    """Write a value that somebody decides on, with every invisible character spelled out.

    A right-to-left override, for example, would show 94 where the tool gets 49. With `longest`,
    only the start of the value is written, for a summary.
    """
    text = as_text(value, None if longest else 2)
    if longest and len(text) > longest:
        text = f"{text[:longest]}…"
    html = str(escape(text.replace("\r\n", "\n")))
    spelled_out = {
        ord(character): f'<span class="invisible">U+{ord(character):04X}</span>'
        for character in set(html) - {"\t", "\n"}
        if unicodedata.category(character) in _INVISIBLE_CATEGORIES
    }
    return Markup(html.translate(spelled_out))
