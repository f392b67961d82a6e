"""How much a description may hold, and the error for one that cannot be used."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import ciel

MAX_DEPTH = 200
MAX_DESCRIPTION = 2000
MAX_SHOWN_SCHEMA = 12_000


class DocumentError(ciel.ToolError):
    """A description, or one operation in it, cannot be used."""


class UnmatchedName(ciel.ToolError):
    """A name in `fixed` or `exclude` matches nothing. The description itself is fine."""


class OutOfTime(ciel.ToolError):
    """Unlike a `DocumentError`, this ends the reading of the whole description."""


class Limits(NamedTuple):
    """`schema_characters` and `cpu_seconds` count for all the tools of one description."""

    size: int
    values: int
    is_trusted: bool
    tools: float = math.inf
    schema_characters: float = math.inf
    cpu_seconds: float = math.inf


OPERATOR = Limits(size=200_000_000, values=20_000_000, is_trusted=True)
TENANT = Limits(
    size=20_000_000,
    values=1_000_000,
    is_trusted=False,
    tools=2000,
    schema_characters=10_000_000,
    cpu_seconds=20,
)

_cpu_deadline = ContextVar("cpu_deadline", default=math.inf)


@contextmanager
def cpu_limit(seconds: float) -> Iterator[None]:
    """Make `check_cpu` raise once this thread has computed for so long."""
    token = _cpu_deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _cpu_deadline.reset(token)


def check_cpu() -> None:
    if (deadline := _cpu_deadline.get()) < math.inf and time.thread_time() > deadline:
        raise OutOfTime("it takes too long to read. Use a smaller description.")
