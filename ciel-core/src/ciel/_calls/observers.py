"""Showing a call's result to its observers, in order. A failure of one is only logged."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from ciel._aio.tasks import must_propagate
from ciel._calls.scope import CallRecord
from ciel._values.errors import log_failure
from ciel._values.result import ToolResult

Observers = Iterator[Callable[..., Any]]


def observe(record: CallRecord, result: ToolResult, observers: Observers) -> Any:
    """Call observers until one is async. Return a coroutine that does the rest, or None."""
    for observer in observers:
        try:
            if inspect.isawaitable(pending := observer(record.call(), result)):
                return _finish(record, result, pending, observers)
        except BaseException as error:
            _log_failure(record, error)
    return None


async def _finish(
    record: CallRecord, result: ToolResult, pending: Awaitable[object], observers: Observers
) -> None:
    try:
        await pending
    except BaseException as error:
        _log_failure(record, error)
    if rest := observe(record, result, observers):
        await rest


def _log_failure(record: CallRecord, error: BaseException) -> None:
    if must_propagate(error):
        raise error
    log_failure("An observer raised.", error, record.scope.mask)
