"""A script's calls of tools, and the account of them that the model gets when it fails.

Calls run in batches. A batch is all that the script has started by the time that it can only
wait, and the script goes on once the whole batch has ended. So what it does next never depends
on which call was quicker, and a replay makes the same calls in the same order.
"""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NotRequired, TypedDict

from pydantic_core import to_json
from pydantic_monty import ExternalSettledResult

import ciel
from ciel_code._names import SEARCH
from ciel_code._prelude import MAX_ARGUMENT_CHARACTERS
from ciel_code._settings import CodeSettings

_MAX_BATCH_CHARACTERS = 10 * MAX_ARGUMENT_CHARACTERS
_MAX_SEARCHES = 20
_ACCOUNT_CHARACTERS = 8000
_MOST_LISTED = 10
_HIDDEN = "**********"
_NEVER_BEGAN = ("unknown_tool", "invalid_arguments", "denied", "busy")


class Stopped(Exception):
    """The host ends the script. It is never resumed, so no `except` or `finally` of it runs."""


class Binding(TypedDict):
    """What a function of a script stands for. It is stored, and read again by a replay.

    If the tool has a secret parameter, `harmless` names its others. Only their values are shown,
    since an unknown name may be a secret's, misspelt.
    """

    tool: str
    renamed: dict[str, str]
    read_only: bool
    harmless: NotRequired[list[str]]


@dataclasses.dataclass
class _Call:
    function: str
    shown: str
    read_only: bool
    outcome: str = "may have run"
    answer: str = ""
    note: str = ""


class Calls:
    """The calls of one script.

    Attributes:
        is_catching_up: This is a replay, and so far it has only had recorded answers.
        not_begun: The functions of the calls in the next batch.
    """

    def __init__(
        self,
        ctx: ciel.Context,
        bindings: Mapping[str, Binding],
        search: Callable[[str], Awaitable[str]],
        settings: CodeSettings,
        *,
        is_replay: bool,
    ) -> None:
        self.is_catching_up = is_replay
        self.not_begun: set[str] = set()
        self._ctx = ctx
        self._bindings = bindings
        self._search = search
        self._settings = settings
        self._batch: dict[int, Callable[[], Awaitable[ExternalSettledResult]]] = {}
        self._batch_characters = 0
        self._count = 0
        self._searches = 0
        self._made: list[_Call] = []
        self._unknown = ""

    def add(self, call_id: int, function: object, text: object) -> None:
        """Put a call into the next batch. Both values come from the script."""
        is_known = isinstance(function, str) and function in (SEARCH, *self._bindings)
        if not is_known or not isinstance(text, str) or len(text) > MAX_ARGUMENT_CHARACTERS:
            raise Stopped("it called a function that is not one of its tools")
        self._count += 1
        self._batch_characters += len(text)
        if self._count > self._settings.max_calls:
            raise Stopped(f"it passed its limit of {self._settings.max_calls:,} calls")
        if self._batch_characters > _MAX_BATCH_CHARACTERS:
            raise Stopped(f"calls made at once may hold {_MAX_BATCH_CHARACTERS:,} characters")
        self.not_begun.add(str(function))
        if function == SEARCH:
            self._batch[call_id] = lambda: self._find(text)
        else:
            self._batch[call_id] = lambda: self._call(str(function), text)

    async def sleep(self, seconds: float) -> ExternalSettledResult:
        if not self.is_catching_up:
            if seconds >= (limit := self._settings.timeout):
                raise Stopped(f"a sleep of {seconds:g} s would pass its limit of {limit:g} s")
            await asyncio.sleep(seconds)
        return {"return_value": None}

    async def run_batch(self) -> dict[int, ExternalSettledResult]:
        """Make the calls that have been added, side by side, and return their answers."""
        batch, self._batch, self._batch_characters = self._batch, {}, 0
        self.not_begun.clear()
        tasks = {call_id: asyncio.ensure_future(start()) for call_id, start in batch.items()}
        # Even if this is cancelled, it returns only once every call has ended.
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        if self._unknown:
            raise Stopped(self._unknown)
        return {call_id: task.result() for call_id, task in tasks.items()}

    @property
    def may_have_had_unknown_effect(self) -> bool:
        unsure = [call for call in self._made if call.outcome == "may have run"]
        return bool(self._unknown) or any(not call.read_only for call in unsure)

    def notes(self) -> list[str]:
        """Say which calls did not run as they were written. The script cannot see that."""
        return _first_few([f"{call.shown}: {call.note}" for call in self._made if call.note])

    def account(self) -> str:
        """Say which calls have run, so that the model's next script does not repeat them."""
        # An exception names only one of the calls that were refused, and not its arguments.
        refused = [call for call in self._made if call.outcome == "did not run"]
        lines = _first_few([f"- {call.shown}{call.answer}" for call in refused])
        return "\n".join(
            [self._effects(), *(["These calls did not run:", *lines] if lines else [])]
        )

    def _effects(self) -> str:
        begun = [call for call in self._made if call.outcome != "did not run"]
        writes = [call for call in begun if not call.read_only]
        if not writes:
            return "Only read-only calls ran, so nothing has changed." if begun else "No call ran."
        totals = collections.Counter((call.function, call.outcome) for call in writes)
        summary = "; ".join(f"{name}: {n} {outcome}" for (name, outcome), n in totals.items())
        heading = f"These calls are not undone. Do not repeat those that ran ({summary[:1000]}):"
        lines = [f"- {call.shown} {call.outcome}{call.answer}" for call in writes]
        if sum(map(len, lines)) > _ACCOUNT_CHARACTERS:
            lines = _shortened(writes)
        return "\n".join([heading, *lines])

    async def _call(self, function: str, text: str) -> ExternalSettledResult:
        binding, given = self._bindings[function], _arguments(text)
        harmless = binding.get("harmless", given)
        masked = {name: value if name in harmless else _HIDDEN for name, value in given.items()}
        call = _Call(function, _shown(function, masked), binding["read_only"])
        self._made.append(call)
        arguments = {binding["renamed"].get(name, name): value for name, value in given.items()}
        result = await self._ctx.acall(binding["tool"], arguments)
        self.is_catching_up &= bool(result.metadata.get("replayed"))
        call.note = _note_on(result)
        if result.error is None:
            call.outcome, call.answer = "ran", f": {_brief(result.text, 100)}"
            # `data` is masked, and unlike `output` it is the same when it comes from the ledger.
            return {"return_value": to_json(result.data).decode()}
        call.answer = f": {_brief(result.error, 100)}"
        if result.error_kind == "outcome_unknown":
            why = _brief(result.error, 500).rstrip(".")
            self._unknown = self._unknown or f"the outcome of {function} is unknown. {why}"
        elif result.error_kind == "timeout":
            call.outcome = "timed out and may have run"
        else:
            call.outcome = "did not run" if result.error_kind in _NEVER_BEGAN else "failed"
        message = f"{function} failed ({result.error_kind}): {result.error}"
        return {"exc_type": "RuntimeError", "message": message}

    async def _find(self, text: str) -> ExternalSettledResult:
        query = _arguments(text).get("query")
        if not isinstance(query, str):
            return {"exc_type": "TypeError", "message": f"{SEARCH}() takes a query, as text."}
        self._searches += 1
        if self._searches > _MAX_SEARCHES:
            raise Stopped(f"it passed its limit of {_MAX_SEARCHES} searches")
        # A script may branch on what it finds, so a replay must find the same.
        key = f"search {self._searches}"
        found = await self._ctx.aonce(key, await self._search(query[:1000]))
        return {"return_value": json.dumps(found)}


def _arguments(text: str) -> dict[str, Any]:
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise Stopped("the arguments of a call are nested too deeply, or are not JSON")
    return arguments


def _note_on(result: ciel.ToolResult) -> str:
    notes = []
    if edits := result.metadata.get("edited_arguments"):
        notes.append(
            f"The approver changed these arguments: {_brief(to_json(edits).decode(), 500)}."
        )
    if result.metadata.get("joined"):
        notes.append("It was identical to an earlier call, and the two ran only once.")
    return " ".join(notes)


def _first_few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LISTED
    return [*lines[:_MOST_LISTED], f"[cut: there are {more} more]"] if more > 0 else lines


def _shown(function: str, arguments: Mapping[str, Any]) -> str:
    pairs = [f"{name}={_brief(repr(value), 60)}" for name, value in arguments.items()]
    if sum(map(len, pairs)) > 200:  # An id tells two calls apart better than a long text does.
        pairs.sort(key=len)
    return f"{function}({_brief(', '.join(pairs), 200)})"


def _brief(text: str, limit: int) -> str:
    line = " ".join(text[:limit].split())
    return line if len(text) <= limit else f"{line}…"


def _shortened(writes: list[_Call]) -> list[str]:
    """Keep the calls that did not simply run, then the last and the first of the others."""
    lines = [f"- {call.shown} {call.outcome}" for call in writes]
    ends_first = sorted(
        range(len(writes)), key=lambda at: (writes[at].outcome == "ran", min(at, len(writes) - at))
    )
    kept, room = set(), _ACCOUNT_CHARACTERS
    for at in ends_first:
        room -= len(lines[at]) + 1
        if room >= 0:
            kept.add(at)
    shown = [lines[at] for at in sorted(kept)]
    if missing := len(lines) - len(kept):
        shown.append(f"[cut: {missing} calls from the middle are counted above, but not listed]")
    return shown
