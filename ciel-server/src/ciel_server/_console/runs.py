"""The list of runs, and one run as a timeline."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any

import attrs
from starlette.responses import Response

from ciel_server._console.visit import Visit
from ciel_server._refusals import Refusal
from ciel_server._runs.turn import WAITING_KINDS

Step = Mapping[str, Any]

_FILTERS = ("status", "user", "session_id", "since", "until")
_UNFINISHED = (*WAITING_KINDS, "running")
_LONGEST_DRAWN_PAUSE_MS = 1000
_THINNEST_BAR = 1.0  # In percent of the timeline.


@attrs.define
class Row:
    """A step of a timeline. `start` and `width` place its bar, in percent."""

    step: Step
    depth: int
    pause_ms: float = 0  # How long nothing ran before this step, if that is left out of the bars.
    start: float = 0
    width: float = 0


async def show_list(visit: Visit) -> Response:
    """Show the runs that match the filters, newest first."""
    filters = {name: visit.query(name) for name in _FILTERS}
    query = filters | {"until": _day_after(filters["until"])}
    listed = await visit.get("runs", cursor=visit.query("cursor"), **query)
    return await visit.page(
        "runs.html", listed=listed, filters=filters, cursor=visit.query("cursor")
    )


async def show_one(visit: Visit) -> Response:
    """Show a run's totals and its timeline."""
    run = await visit.get("runs", visit.request.path_params["id"])
    rows = timeline(run["timeline"])
    requests = [row.step for row in rows if row.step["type"] == "model"]
    outcomes = [row.step["outcome"] for row in rows if row.step["type"] == "call"]
    # A call that has waited is listed twice, and counts once it has an outcome.
    ended = [outcome for outcome in outcomes if outcome not in _UNFINISHED]
    return await visit.page(
        "run.html",
        run=run,
        rows=rows,
        requests=len(requests),
        model_ms=sum(step["duration_ms"] or 0 for step in requests),
        calls=len(ended),
        failed=len(ended) - ended.count("ok"),
    )


def timeline(steps: Sequence[Step]) -> list[Row]:
    """Flatten nested steps, and place their bars.

    A wait for a person may take a day, beside which every step would be invisible. So a long
    pause is reported in words, and takes no room on the axis.
    """
    rows = list(_rows(steps, 0))
    by_start = sorted(rows, key=_start_ms)
    origin = busy_until = _start_ms(by_start[0]) if rows else 0
    for row in by_start:
        pause = _start_ms(row) - busy_until
        if pause > _LONGEST_DRAWN_PAUSE_MS:
            row.pause_ms = pause
            origin += pause
        row.start, row.width = _start_ms(row) - origin, row.step["duration_ms"] or 0
        busy_until = max(busy_until, _start_ms(row) + row.width)
    length = max(busy_until - origin, 1)
    for row in rows:
        row.width = round(max(100 * row.width / length, _THINNEST_BAR), 2)
        row.start = round(min(100 * row.start / length, 100 - row.width), 2)
    return rows


def _rows(steps: Sequence[Step], depth: int) -> Iterator[Row]:
    for step in steps:
        yield Row(step, depth)
        yield from _rows(step.get("steps", ()), depth + 1)


def _start_ms(row: Row) -> float:
    return datetime.fromisoformat(row.step["at"]).timestamp() * 1000


def _day_after(day: str) -> date | None:
    """The form's last day is included, while the API's `until` is not."""
    try:
        return date.fromisoformat(day) + timedelta(days=1) if day else None
    except (ValueError, OverflowError):
        raise Refusal(400, "The last day must be a date, such as 2030-01-31.") from None
