"""Running one script in a Monty process of its own, which ends with the script."""

from __future__ import annotations

import contextlib
import datetime
import json
import sys
from collections.abc import AsyncIterator, Callable
from typing import Any

import pydantic_monty as monty

from ciel_code._calls import Calls, Stopped
from ciel_code._prelude import HOST_FUNCTION
from ciel_code._priority import giving_way
from ciel_code._settings import CodeSettings

MAX_PRINTED = 10_000_000


@contextlib.asynccontextmanager
async def open_session(
    settings: CodeSettings, *, stubs: str | None, now: datetime.datetime, seed: str
) -> AsyncIterator[monty.AsyncMontySession]:
    """Start a worker with every limit set. Leaving the block, also by cancellation, ends it."""
    limits: monty.ResourceLimits = {
        "max_feed_duration_secs": settings.cpu_seconds,
        "max_memory": settings.memory_mb * 2**20,
        "max_recursion_depth": settings.max_recursion,
        "max_suspensions": 4 * settings.max_calls + 1000,
    }
    pool = monty.AsyncMonty(
        min_processes=0,
        max_processes=1,
        max_checkouts_per_worker=1,
        # On the CPU's clock, a busy neighbour cannot make a script pass its limit.
        execution_clock="cpu" if sys.platform == "linux" else "wall",
        request_timeout=settings.timeout + 5,
    )
    async with (
        pool,
        pool.checkout(
            limits=limits,
            type_check=stubs is not None,
            type_check_stubs=stubs,
            type_check_format="jsonlines",
            os_policy={"datetime": now, "sleep": "call_host", "random_start": {"seed": seed}},
        ) as session,
    ):
        with giving_way(session.worker_pid):
            yield session


class Printed:
    """The start and the end of what a script prints. `on_flood` must stop the script."""

    def __init__(self, limit: int, on_flood: Callable[[], None]) -> None:
        self._on_flood = on_flood
        self._limit = limit
        self._head = self._tail = ""
        self._total = 0

    def __call__(self, _stream: str, text: str) -> None:
        self._total += len(text)
        self._head += text[: self._limit - len(self._head)]
        self._tail = (self._tail + text[-self._limit :])[-self._limit :]
        if self.is_flooded:  # Monty would hold an exception back until the script had ended.
            self._on_flood()

    @property
    def is_flooded(self) -> bool:
        return self._total > MAX_PRINTED

    def text(self, room: int) -> str:
        if self._total <= min(room, self._limit):
            return self._head.rstrip("\n")
        half = max(1, min(room, self._limit) // 2)
        note = f"[cut: {self._total - 2 * half:,} printed characters are missing here]"
        return f"{self._head[:half]}\n{note}\n{self._tail[-half:].rstrip()}"


class Driver:
    """Feeds source to a session, and answers all that it asks of the host."""

    def __init__(self, session: monty.AsyncMontySession, calls: Calls, printed: Printed) -> None:
        self._session = session
        self._calls = calls
        self._printed = printed
        self._answers: dict[int, monty.ExternalSettledResult] = {}
        self._slept = 0.0
        self._wake_times: dict[int, float] = {}

    async def run(self, code: str, *, check: bool = False) -> monty.MontyComplete:
        step = await self._session.feed_start(
            code, print_callback=self._printed, skip_type_check=not check
        )
        while not isinstance(step, monty.MontyComplete):
            if isinstance(step, monty.AsyncFutureSnapshot):
                step = await self._answer_oldest(step)
            elif isinstance(step, monty.AsyncFunctionSnapshot):
                step = await self._begin_call(step)
            else:
                step = await step.resume()  # The name stays undefined.
        return step

    async def works(self, statements: str) -> bool:
        """Tell whether some statements run. They leave no name behind."""
        try:
            await self.run(f"def _ciel_probe():\n    {statements}\n_ciel_probe()")
        except monty.MontyRuntimeError:
            return False
        return True

    async def result(self, room: int) -> tuple[Any, list[str]]:
        """Return the script's value, cut to `room`, and the functions that it did not await."""
        finished = await self.run(f"await _ciel_finish({room})")
        try:
            text, length, is_json, unawaited = json.loads(finished.output)
            if length > room:
                note = f"[cut: the result has {length:,} characters. Return less.]"
                return f"{text[:room]}\n{note}", list(unawaited)
            return json.loads(text) if is_json else text, list(unawaited)
        except (TypeError, ValueError, RecursionError):
            raise Stopped("its result is nested too deeply, or cannot be read") from None

    async def _begin_call(self, step: monty.AsyncFunctionSnapshot) -> monty.AsyncSnapshot:
        name = step.function_name
        if step.is_os_function:
            if name == "time.sleep":
                return await step.resume(await self._calls.sleep(step.args[0]))
            if name != "asyncio.sleep":  # This refuses files, the environment and imports.
                return await step.resume_not_handled()
            self._wake_times[step.call_id] = self._slept + step.args[0]
        elif name == HOST_FUNCTION and len(arguments := step.args) == 2:
            self._calls.add(step.call_id, *arguments)
        else:
            message = f"name {name!r} is not defined"
            return await step.resume({"exc_type": "NameError", "message": message})
        return await step.resume({"future": ...})

    async def _answer_oldest(self, step: monty.AsyncFutureSnapshot) -> monty.AsyncSnapshot:
        """Answers go in one at a time and in the order of the calls, which a replay repeats."""
        waiting = set(step.pending_call_ids)
        if waiting.isdisjoint(self._answers):
            self._answers = await self._calls.run_batch()
        if answered := waiting.intersection(self._answers):
            return await step.resume({min(answered): self._answers.pop(min(answered))})
        # To a script, calls take no time, so a sleep or a timeout ends only when none is left.
        sleepers = [(at, call_id) for call_id, at in self._wake_times.items() if call_id in waiting]
        if not sleepers:
            raise Stopped("it waits for a call that it never made")
        wake_time, call_id = min(sleepers)
        del self._wake_times[call_id]
        seconds, self._slept = wake_time - self._slept, wake_time
        return await step.resume({call_id: await self._calls.sleep(seconds)})
