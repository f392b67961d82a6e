"""One script from its text to its result: check, run, report.

A script that must wait for a person is stopped, and on resume it runs again from its first line.
All that could differ between the two is stored when it first starts: the time, and which tool
each name stands for. The seed of `random` comes from the call's key.
"""

from __future__ import annotations

import asyncio
import datetime
import hashlib
import os
from typing import Any, Literal

import pydantic_monty as monty

import ciel
from ciel_code._calls import Binding, Calls, Stopped
from ciel_code._diagnostics import runtime_error, type_errors
from ciel_code._names import Functions
from ciel_code._prelude import prelude, prelude_stubs
from ciel_code._runtime import claim_threads
from ciel_code._settings import MAX_TIMEOUT, CodeSettings
from ciel_code._source import Source
from ciel_code._stubs import checked_stubs, parameters_of, shown_stubs
from ciel_code._worker import MAX_PRINTED, Driver, Printed, open_session

_Kind = Literal["failed", "timeout", "outcome_unknown"]
_MAX_FUNCTIONS = 100
_MOST_FOUND = 5
_FOUND_CHARACTERS = 8000
_FORKED = (
    "No script can run in this process, which was forked after its parent had run one. "
    "The host must fork before the first script, or start its processes with 'spawn'."
)
_NO_SLOT = "Too many scripts are running. Try again later."
_NOT_RESUMED = (
    "The script could not be resumed. The calls that it made before it paused are not undone, "
    "so check their effects, and do not send it again as it is."
)
_NO_RESULT = (
    "The script ended without a result. To get one, end it with an expression that is not indented."
)
_MAY_HAVE_GONE_FURTHER = (
    "The script was being resumed, and may have made further calls before it paused. "
    "Check their effects before you go on."
)


class Script:
    """A script for one caller, whose tools are `functions`."""

    _calls: Calls
    _deadline: asyncio.Timeout

    def __init__(
        self, source: Source, functions: Functions, ctx: ciel.Context, settings: CodeSettings
    ) -> None:
        self._source = source
        self._functions = functions
        self._ctx = ctx
        self._settings = settings
        self._printed = Printed(settings.max_output_chars, self._stop_now)
        self._used = {n: tool for n, tool in functions.tools.items() if n in source.words}

    async def run(self, slots: asyncio.Semaphore) -> Any:
        """Return the script's result, or a `ToolResult` that says why it has none."""
        if len(self._used) > _MAX_FUNCTIONS:
            raise ciel.ToolError(f"A script may use {_MAX_FUNCTIONS} different tools. Split it up.")
        mine = self._starting_point()
        start = await self._ctx.aonce("start", mine)
        is_replay, settings = start["id"] != mine["id"], self._settings
        self._calls = Calls(
            self._ctx, start["bindings"], self._search, settings, is_replay=is_replay
        )
        # A failure would waste a replay's approval, so its own time starts once it has a slot.
        self._deadline = asyncio.timeout(MAX_TIMEOUT if is_replay else settings.timeout)
        has_begun = False
        if not claim_threads():
            return self._not_begun(_FORKED)
        try:
            async with self._deadline, slots:
                has_begun = True
                self._stop_within(settings.timeout)
                # A replay is not checked again, since the caller's tools may have changed.
                return await self._run(start, check=settings.type_check and not is_replay)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            return self._failure_of(error)
        except Stopped as why:
            return self._failure(f"The script was stopped: {why}.")
        except monty.MontyError as error:
            if isinstance(error, monty.MontyCrashedError) and error.timed_out:
                return self._out_of_cpu_time()
            detail = self._ctx.error_text(str(error)[:500])
            return self._failure(f"The script's interpreter crashed: {detail}")
        except TimeoutError:
            if self._printed.is_flooded:
                return self._failure(f"The script printed over {MAX_PRINTED:,} characters.")
            if not has_begun:
                return self._not_begun(_NO_SLOT)
            return self._failure(
                f"The script passed its limit of {settings.timeout:g} s.", "timeout"
            )
        except Exception as error:  # Whatever went wrong, the model must learn which calls ran.
            detail = self._ctx.error_text(f"{type(error).__name__}: {error}"[:500])
            return self._failure(f"The script could not go on: {detail}")

    def _not_begun(self, cause: str) -> ciel.ToolResult:
        """Storing the start was a nested call, so it is too late for `busy` or an outage."""
        if self._calls.is_catching_up:
            return ciel.ToolResult(error=f"{cause}\n{_NOT_RESUMED}", error_kind="outcome_unknown")
        return self._failure(cause)

    def _stop_within(self, seconds: float) -> None:
        when = asyncio.get_running_loop().time() + seconds
        self._deadline.reschedule(min(when, self._deadline.when() or when))

    def _stop_now(self) -> None:
        if not self._deadline.expired():
            self._deadline.reschedule(0)

    def _starting_point(self) -> dict[str, Any]:
        """This is stored with a paused script, so later releases must be able to read it."""
        bindings: dict[str, Binding] = {}
        for name, tool in self._used.items():
            parameters = parameters_of(tool).items()
            renamed = {new: own for new, own in parameters if new != own}
            bindings[name] = {"tool": tool.name, "renamed": renamed, "read_only": tool.read_only}
            if secret := tool.secret_parameters:
                bindings[name]["harmless"] = [new for new, own in parameters if own not in secret]
        now = datetime.datetime.now(datetime.UTC).isoformat()
        return {"id": os.urandom(8).hex(), "now": now, "bindings": bindings}

    async def _run(self, start: dict[str, Any], *, check: bool) -> Any:
        source, stubs = self._source, None
        if check:
            stubs = (
                f"{checked_stubs(self._used, is_async=source.is_async)}\n{prelude_stubs(source)}"
            )
        caller = [self._ctx.tenant_id, self._ctx.user, self._ctx.idempotency_key]
        seed = hashlib.sha256(ascii(caller).encode()).hexdigest()
        now = datetime.datetime.fromisoformat(start["now"])
        async with open_session(self._settings, stubs=stubs, now=now, seed=seed) as session:
            driver = Driver(session, self._calls, self._printed)
            await driver.run(prelude(source, sorted(start["bindings"])))
            try:
                await driver.run(source.runnable, check=check)
            except monty.MontyTypingError as error:
                if mistakes := await type_errors(error, source, self._functions, driver.works):
                    text = f"The script did not run. Fix it and send it again.\n{mistakes}"
                    return ciel.ToolResult(error=text, error_kind="failed")
            else:
                return self._report(*await driver.result(self._settings.max_output_chars))
        # A new worker is in the very state that a replay will begin in, even as to `id()`.
        return await self._run(start, check=False)

    def _report(self, value: Any, unawaited: list[str]) -> Any:
        if forgotten := sorted({*map(str, unawaited), *self._calls.not_begun}):
            names = ", ".join(forgotten)[:500]
            return self._failure(f"A call of {names} was never awaited, so it did not run.")
        room = self._settings.max_output_chars
        printed = self._printed.text(room if value is None else room // 2)
        if value is None:
            value, printed = printed or f"{_NO_RESULT}\n{self._calls.account()}", ""
        extras = {"notes": self._calls.notes(), "printed": printed}
        extras = {key: extra for key, extra in extras.items() if extra}
        return {**extras, "result": value} if extras else value

    async def _search(self, query: str) -> str:
        names = {tool.name: name for name, tool in self._functions.tools.items()}
        ranked = await self._ctx.asearch(query, limit=_MOST_FOUND + 1)
        found = [names[tool.name] for tool in ranked if tool.name in names][:_MOST_FOUND]
        tools = {name: self._functions.tools[name] for name in found}
        stubs, left_out = shown_stubs(tools, _FOUND_CHARACTERS, detailed=True)
        if left_out:
            stubs += f"\n# These match too, but their stubs do not fit: {', '.join(left_out)}"
        return stubs.strip() or "No tool matches. Try other words."

    def _failure_of(self, error: monty.MontyRuntimeError | monty.MontySyntaxError) -> Any:
        message = error.display("type-msg")[:200]
        if message.startswith("TimeoutError: feed time limit"):
            return self._out_of_cpu_time()
        if message.startswith("MemoryError") and "memory limit" in message:
            limit = self._settings.memory_mb
            return self._failure(f"The script passed its limit of {limit} MiB of memory.")
        text = f"The script failed.\n{runtime_error(error, self._source)}"
        # An exception of the script's own comes at the same point in every replay.
        return self._failure(text, is_repeatable=True)

    def _out_of_cpu_time(self) -> ciel.ToolResult:
        limit = self._settings.cpu_seconds
        return self._failure(f"The script passed its limit of {limit:g} s of CPU time.", "timeout")

    def _failure(
        self, cause: str, kind: _Kind = "failed", *, is_repeatable: bool = False
    ) -> ciel.ToolResult:
        parts = [cause, self._calls.account(), *self._calls.notes()]
        if self._calls.is_catching_up and not is_repeatable:
            parts, kind = [*parts, _MAY_HAVE_GONE_FURTHER], "outcome_unknown"
        if self._calls.may_have_had_unknown_effect:
            kind = "outcome_unknown"
        if printed := self._printed.text(min(2000, self._settings.max_output_chars)):
            parts.append(f"It printed:\n{printed}")
        return ciel.ToolResult(error="\n".join(parts), error_kind=kind)
