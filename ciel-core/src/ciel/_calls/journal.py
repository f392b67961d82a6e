"""The contract through which calls become durable, and what the pipeline asks and tells it."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Protocol

from ciel._calls.approval import Decision
from ciel._calls.scope import CallRecord
from ciel._tools.tool import Call
from ciel._values.errors import log_failure
from ciel._values.markers import public
from ciel._values.result import AFTER_MIDDLEWARE, PROVISIONAL, REFUSALS, ToolResult, with_fields


@public("ciel.runtime")
class CallJournal(Protocol):
    """Keeps approvals, and lets each call run at most once across processes.

    A call is known by its tenant and `context.idempotency_key`. If `review` or `claim` raises,
    the call is denied, unless its tool is read-only and needs no approval. A stored run ends with
    that exception instead, so that it can be resumed with its approvals intact.

    A nested call whose parent may start again is claimed and settled even when it is refused.
    A journal may also have these two methods, for a parent whose nested call must wait:

    - `async suspend(call, result)` ends its claim and lets it be claimed again. Without this
      method, `release` is called.
    - `async suspended_key(call)` returns the idempotency key of the suspended call that this one
      repeats: one with its key or, if it has none, an equal one. Without this method, only a call
      with a key can be suspended.

    With `async sign_in(call, request)`, a journal keeps the calls that wait for an access token.
    Its `Decision` is `wait` under an id, `deny`, or `approve` if a token has come meanwhile.

    A tool can return `Deferred` only if the journal has `async defer(call, result)`. It is called
    in place of `settle`, and later claims get that result until the real one has been supplied.
    """

    async def review(self, call: Call) -> Decision:
        """Decide a call that needs approval, when there is no approver or it says to wait."""

    async def claim(self, call: Call, *, lease: float) -> ToolResult | None:
        """Take the right to run the call for `lease` seconds, and return None.

        Or return what to answer instead: the stored result, `in_progress` or `outcome_unknown`.
        """

    async def settle(self, call: Call, result: ToolResult) -> None:
        """Store the result of a claimed call. It gets the very `call` that `claim` got."""

    async def release(self, call: Call) -> None:
        """Give up a claim, in place of `settle`, because the tool never began."""

    async def has_begun(self, call: Call) -> bool:
        """Whether a run's call, or a nested one, was claimed before. It is now being refused."""


class HostOutage(Exception):
    """The `exception` of a call that stopped because the journal or a tenant source raised.

    A stored run raises `error` and keeps the call open, so that no approval is lost.
    """

    def __init__(self, error: Exception) -> None:
        self.error = error


def is_open(result: ToolResult) -> bool:
    """Tell whether a resume would make the call again, instead of keeping this result."""
    return result.error_kind in PROVISIONAL or isinstance(result.exception, HostOutage)


def unrecorded(record: CallRecord, error: Exception) -> ToolResult:
    log_failure(f"The journal failed for {record.call().name!r}.", error, record.scope.mask)
    return record.deny("the call could not be recorded", HostOutage(error))


def unchecked(record: CallRecord, error: Exception) -> ToolResult:
    log_failure("A call's tenant or settings could not be read.", error, record.scope.mask)
    return record.deny("its caller could not be checked", HostOutage(error))


async def suspended_key(journal: CallJournal | None, record: CallRecord) -> str | None:
    """Return the key of the suspended call that an outside call repeats, if there is one."""
    is_outside = record.parent is None and record.scope.run_id is None
    ask = getattr(journal, "suspended_key", None)
    key: str | None = await ask(record.call()) if ask and is_outside else None
    return key


async def began_earlier(journal: CallJournal, record: CallRecord) -> bool:
    """Tell whether a call that is now refused has begun before, and is being resumed."""
    if record.must_be_recorded if record.parent else record.scope.run_id:
        return await journal.has_begun(record.call())
    return record.keyed and await suspended_key(journal, record) is not None


def names_of(middleware: Sequence[object]) -> int | None:
    """Return a checksum of the middleware's names, which is the same in every process."""
    names = [getattr(each, "__qualname__", type(each).__qualname__) for each in middleware]
    return zlib.crc32(ascii(names).encode()) if names else None


def to_store(record: CallRecord, result: ToolResult, middleware_names: int | None) -> ToolResult:
    """Return a result as the journal keeps it."""
    kind, metadata = result.error_kind, result.metadata
    if record.has_begun and result is not record.outcome and kind in (*REFUSALS, "busy"):
        kind = "failed"  # The audit trail must not say that the tool did not run.
    if kind == "cancelled" and record.must_be_recorded:
        kind = "timeout"  # Its parent gave up on it and went on, so it must never run again.
    if middleware_names is not None:
        metadata = {**metadata, AFTER_MIDDLEWARE: middleware_names}
    return with_fields(result, error_kind=kind, metadata=metadata)
