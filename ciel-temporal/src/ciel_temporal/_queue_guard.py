"""Middleware that keeps a tool from running on a worker that does not serve its task queue.

The workflow routes the model's calls. It cannot route a nested call, which runs in its parent's
activity, so without this guard any tool could run a sandboxed one on its own machine.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections.abc import Awaitable, Callable, Iterator

import ciel

IsServed = Callable[[ciel.Call], bool]

_log = logging.getLogger("ciel.temporal")


class QueueGuard:
    """A plugin and its middleware. It ignores calls that no worker in this process is making."""

    def __init__(self) -> None:
        self._checks_by_run: dict[str | None, list[IsServed]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, toolbox: ciel.Toolbox) -> QueueGuard:
        """Return a toolbox's guard. Without `[temporal.queues]`, return one that nothing calls."""
        guards = [each for each in toolbox.plugins.ask("ciel_middleware") if isinstance(each, cls)]
        return guards[0] if guards else cls()

    @ciel.hookimpl
    def ciel_middleware(self) -> QueueGuard:
        return self

    @contextlib.contextmanager
    def checking(self, run_id: str, is_served: IsServed) -> Iterator[None]:
        """Check a run's calls. A context variable would miss those from a tool's own threads."""
        with self._lock:
            self._checks_by_run.setdefault(run_id, []).append(is_served)
        try:
            yield
        finally:
            with self._lock:
                self._checks_by_run[run_id].remove(is_served)
                if not self._checks_by_run[run_id]:
                    del self._checks_by_run[run_id]

    async def __call__(
        self, call: ciel.Call, proceed: Callable[[ciel.Call], Awaitable[ciel.ToolResult]]
    ) -> ciel.ToolResult:
        checks = list(self._checks_by_run.get(call.run_id, ()))
        if not checks or any(is_served(call) for is_served in checks):
            return await proceed(call)
        if call.parent is None:  # Its toolset has just come back, and the activity will reroute it.
            return ciel.ToolResult(error="The call is being rerouted.", error_kind="in_progress")
        _log.warning(
            "%r may not call %r, whose task queue this worker does not serve. "
            "Send both toolsets to the same queue in [temporal.queues].",
            call.parent.name,
            call.name,
        )
        raise ciel.ToolError("it runs on other machines than the tool that called it")
