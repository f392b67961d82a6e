"""Opening `deps` for a run, and closing them once none of its tools can still use them."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

from ciel._aio import tasks
from ciel._aio.background import run_in_background
from ciel._aio.slots import Slots, call_in_slots
from ciel._calls.attempt import GRACE_SECONDS
from ciel._calls.injection import as_context_manager, enter_in_thread
from ciel._calls.scope import RunningTool, Scope
from ciel._values.context import Caller
from ciel._values.errors import log_failure

OpenDeps = Callable[[Caller], Any]

OPEN_SECONDS = 30
_THREADS = 32  # This many may open, and as many close, the values of one tenant.


class DepsOpener:
    def __init__(self, function: OpenDeps) -> None:
        if not callable(function):
            raise TypeError(f"open_deps= is a function of a ciel.Caller, not {function!r:.100}.")
        self._function = function
        self._threads = Slots(_THREADS)

    @contextlib.asynccontextmanager
    async def opened_for(self, scope: Scope) -> AsyncIterator[None]:
        """Set the scope's `deps` for the length of the block."""
        loop = asyncio.get_running_loop()
        opened: asyncio.Future[tuple[Any, Exception | None]] = loop.create_future()
        has_left = asyncio.Event()
        scope.attempts = attempts = list[RunningTool]()
        # One task opens and closes the value, as task groups require. It may outlive the run.
        owner = tasks.keep(loop.create_task(self._own(scope, opened, has_left, attempts)))
        try:
            late = f"open_deps= has not returned within {OPEN_SECONDS} s."
            async with tasks.deadline(OPEN_SECONDS, late):
                scope.deps, error = await opened
            if error:
                raise error
            yield
        finally:
            has_left.set()
            if not opened.cancelled() and not any(each.is_running() for each in attempts):
                await tasks.before_leaving(asyncio.wait([owner]))

    async def _own(
        self,
        scope: Scope,
        opened: asyncio.Future[tuple[Any, Exception | None]],
        has_left: asyncio.Event,
        attempts: list[RunningTool],
    ) -> None:
        """Open the value, and close it once the run has left and its tools have stopped.

        The run's exception is not passed in, since a rollback would undo what its tools did.
        """
        try:
            async with contextlib.AsyncExitStack() as exits:
                tasks.resolve(opened, (await self._enter(scope, exits), None))
                try:
                    await has_left.wait()
                    # To close a session under an overdue thread could commit half of its work.
                    await _until_stopped(attempts)
                except asyncio.CancelledError:  # The loop is ending, but threads outlive it.
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(_until_stopped(attempts), GRACE_SECONDS)
                    if any(attempt.is_running() for attempt in attempts):
                        in_use = exits.pop_all()
                        _when_stopped(attempts, lambda: run_in_background(_close(in_use, scope)))
        except Exception as error:
            if opened.done():
                log_failure("open_deps= failed.", error, scope.mask)
            tasks.resolve(opened, (None, error))

    async def _enter(self, scope: Scope, exits: contextlib.AsyncExitStack) -> Any:
        """Call `open_deps`, and enter its value if that is a context manager.

        Sync code has no deadline here, so a value that a thread opens too late is still closed.
        """
        caller = Caller(scope.tenant.id, user=scope.user, roles=scope.roles, deps=scope.deps)
        opening = [(self._threads, (scope.tenant.id, "open"))]
        closing = [(self._threads, (scope.tenant.id, "close"))]
        if inspect.iscoroutinefunction(self._function):
            value = await asyncio.wait_for(self._function(caller), 2 * OPEN_SECONDS)
        else:
            value = await call_in_slots(self._function, caller, slots=opening)
        manager = as_context_manager(value)
        if hasattr(manager, "__aenter__"):
            async with asyncio.timeout(2 * OPEN_SECONDS):
                return await exits.enter_async_context(manager)
        if hasattr(manager, "__enter__"):
            return await enter_in_thread(manager, exits, opening, closing)
        return value


def _when_stopped(attempts: list[RunningTool], callback: Callable[[], object]) -> None:
    if running := [attempt for attempt in attempts if attempt.is_running()]:
        running[0].when_stopped(lambda: _when_stopped(running[1:], callback))
    else:
        callback()


async def _until_stopped(attempts: list[RunningTool]) -> None:
    loop = asyncio.get_running_loop()
    stopped = loop.create_future()
    _when_stopped(attempts, lambda: tasks.call_soon(loop, tasks.resolve, stopped))
    await stopped


async def _close(exits: contextlib.AsyncExitStack, scope: Scope) -> None:
    try:
        await exits.aclose()
    except Exception as error:
        log_failure("open_deps= failed.", error, scope.mask)
