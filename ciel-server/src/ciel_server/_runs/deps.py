"""Opening the host's `deps` for as long as a run is under way, since it outlives its request."""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Callable
from typing import Any

import ciel
from ciel.runtime import ThreadPool
from ciel_server._http.authentication import HOST_SECONDS
from ciel_server._refusals import Refusal, log

OpenDeps = Callable[[ciel.Caller], Any]


class DepsOpener:
    """Calls `open_deps=`, if the host has given it. Otherwise a run has its caller's `deps`."""

    def __init__(self, function: OpenDeps | None) -> None:
        if inspect.isgeneratorfunction(function):
            function = contextlib.contextmanager(function)
        elif inspect.isasyncgenfunction(function):
            function = contextlib.asynccontextmanager(function)
        elif function is not None and not callable(function):
            raise TypeError("open_deps= is a function that takes a ciel.Caller.")
        self._function = function
        self._closing: set[asyncio.Task[None]] = set()

    @contextlib.asynccontextmanager
    async def open(self, caller: ciel.Caller) -> AsyncIterator[Any]:
        if self._function is None:
            yield caller.deps
            return
        deps = _RunDeps()
        try:
            try:
                async with asyncio.timeout(HOST_SECONDS):
                    value = await deps.enter(self._function, caller)
            except Exception as error:
                _log_failure(error)
                raise Refusal(
                    503, "The application is not ready. Try again.", retry_after=5
                ) from None
            yield value
        finally:
            await self._close(deps)

    async def _close(self, deps: "_RunDeps") -> None:
        """Close without passing on the run's exception, which would undo what its tools did."""
        # A task of its own lets a thread that is still opening the value close it afterwards.
        closing = asyncio.create_task(deps.exit_in_thread())
        self._closing.add(closing)
        closing.add_done_callback(self._closing.discard)
        try:
            async with asyncio.timeout(HOST_SECONDS):
                await deps.async_exits.aclose()
                await asyncio.shield(closing)
        except Exception as error:
            _log_failure(error)


class _RunDeps:
    """One run's value. Its sync code has a thread of its own, so it delays no other run."""

    def __init__(self) -> None:
        self.async_exits = contextlib.AsyncExitStack()
        self._exits = contextlib.ExitStack()
        self._thread = ThreadPool(1, name="ciel-open-deps")

    async def enter(self, function: OpenDeps, caller: ciel.Caller) -> Any:
        def enter_if_sync(value: Any) -> Any:
            is_sync = hasattr(value, "__enter__") and not hasattr(value, "__aenter__")
            return (self._exits.enter_context(value), True) if is_sync else (value, False)

        value, is_entered = await self._thread.run(lambda: enter_if_sync(function(caller)))
        if not is_entered and inspect.iscoroutine(value):
            value, is_entered = await self._thread.run(enter_if_sync, await value)
        self._thread.close()
        if not is_entered and hasattr(value, "__aenter__"):
            return await self.async_exits.enter_async_context(value)
        return value

    async def exit_in_thread(self) -> None:
        try:
            await self._thread.run(self._exits.close)
        except Exception as error:
            _log_failure(error)
        finally:
            self._thread.close()


def _log_failure(error: Exception) -> None:
    # Only its type: the message may quote a credential.
    log.error("open_deps= raised %s.", type(error).__name__)
