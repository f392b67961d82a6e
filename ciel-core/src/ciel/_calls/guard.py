"""Asking the guard about a call, with all that may vouch for its targets."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from ciel._aio.slots import Slots, call_in_slots
from ciel._aio.tasks import deadline
from ciel._calls.scope import CallRecord, Scope
from ciel._guard.rules import Guard, Value, concern_about, not_known, not_named
from ciel._guard.trust import KnownTargets, UserMessages
from ciel._values.errors import log_failure
from ciel._values.secrets import MASK

MOST_CONCERNS = 20
HOOK_SECONDS = 30

_LARGEST_ON_LOOP = 20_000
_hook_threads = Slots(16)
_text_threads = Slots(2)


async def concerns_about(record: CallRecord, hooks: Sequence[Callable[..., Any]]) -> list[str]:
    """Return why a person must look at a call. A sub-agent's meets every guard above it too."""
    assert record.tool
    scopes = list(_outwards(record.scope))
    guards = [s.tenant.guard for s in scopes if s.tenant.guard]
    concerns: list[str] = []
    for guard in guards:
        if guard.looks_at(record.tool):
            # Only the outermost run has a user's messages. A model wrote a sub-agent's prompt.
            concerns += await _ask(guard, record, scopes[-1], hooks)
    concerns = list(dict.fromkeys(concerns))
    if len(concerns) > MOST_CONCERNS:
        concerns[MOST_CONCERNS:] = [f"There are {len(concerns) - MOST_CONCERNS} more like these."]
    return concerns


def _outwards(scope: Scope | None) -> Iterator[Scope]:
    while scope:
        yield scope
        scope = scope.outer


async def _ask(
    guard: Guard, record: CallRecord, outermost: Scope, hooks: Sequence[Callable[..., Any]]
) -> list[str]:
    tool, scope = record.tool, record.scope
    assert tool

    async def compute(size: int, work: Callable[[], Any]) -> Any:
        if size <= _LARGEST_ON_LOOP:
            return work()
        return await call_in_slots(work, slots=[(_text_threads, scope.tenant.id)])

    arguments = to_jsonable_python(record.sent, fallback=str, bytes_mode="base64")
    size = len(to_json(arguments))
    concerns, found = await compute(size, lambda: guard.examine(tool, arguments))
    values: list[Value] = await compute(size, lambda: not_known(found, guard.known))
    if values and outermost.user_messages:
        messages = await outermost.user_messages()
        size = len(values) * sum(map(len, messages))
        values = await compute(size, lambda: not_named(values, UserMessages(messages)))
    for hook in hooks:
        if values and (known := await _ask_hook(hook, scope)):
            size = len(values) * len(known) * 100
            values = await compute(size, lambda: not_known(values, KnownTargets(known)))  # noqa: B023
    for value in values:
        is_secret = value.parameter.partition(".")[0] in tool.secret_parameters
        concerns.append(concern_about(value, MASK if is_secret else scope.mask(value.text)))
    return list(concerns)


async def _ask_hook(hook: Callable[..., Any], scope: Scope) -> list[str]:
    """If a hook fails, it vouches for nothing, and a person is asked."""
    try:
        async with deadline(HOOK_SECONDS, f"It has not answered within {HOOK_SECONDS} s."):
            slots = [(_hook_threads, scope.tenant.id)]
            known = await call_in_slots(hook, scope.context(), slots=slots) or ()
        # Taken letter by letter, "*@acme.com" would hold the pattern "*".
        return [known] if isinstance(known, str) else [str(pattern) for pattern in known]
    except Exception as error:
        log_failure("ciel_known_targets failed.", error, scope.mask)
        return []
