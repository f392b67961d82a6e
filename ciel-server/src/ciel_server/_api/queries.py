"""What the queries of several routes share."""

from datetime import UTC, datetime
from typing import Annotated

import pydantic

import ciel
from ciel_server._access import is_auditor, may_read
from ciel_server._http.inputs import Id, Input, Name
from ciel_server._refusals import not_found


def _in_utc(time: datetime) -> datetime:
    if not 1970 <= time.year <= 9000:
        raise ValueError("Give a time between the years 1970 and 9000")
    return time.replace(tzinfo=UTC) if time.tzinfo is None else time.astimezone(UTC)


Time = Annotated[datetime, pydantic.AfterValidator(_in_utc)]
NumberedCursor = Annotated[str, pydantic.Field(pattern=r"^[0-9]{1,18}$")]


class Paged(Input):
    cursor: Id | None = None
    """The `next` of the page before."""
    limit: int = pydantic.Field(default=50, ge=1, le=100)


class OfUser(Input):
    user: Name | None = None
    """For an auditor: whose records to read."""


class Period(Input):
    since: Time | None = None
    """A date or a time, in UTC unless it names a zone."""
    until: Time | None = None
    """The first date or time that is left out."""


def user_filter(caller: ciel.Caller, asked: str | None) -> str | None:
    """Return the `user=` for a list: the caller's own, unless it is an auditor.

    To the ledger None means anybody, so for a caller without a user, check each record too.
    """
    if asked is not None and not may_read(caller, asked):
        raise not_found("user")
    return asked if is_auditor(caller) else caller.user
