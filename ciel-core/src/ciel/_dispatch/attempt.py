"""One attempt at running a tool, in a task of its own, under its deadline."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Callable
from typing import Any

from ciel._aio import tasks, threads
from ciel._dispatch.injector import Injector
from ciel._dispatch.log import describe, log_failure
from ciel._setup.tenant import Tenant
from ciel._tools.call import Call
from ciel._tools.tool import Tool
from ciel._values.encoding import drained
from ciel._values.errors import ToolError
from ciel._values.result import PROVISIONAL, ErrorKind, ToolResult, failure

GRACE_SECONDS = 0.25  # How long a cancelled tool has to unwind before it counts as running.


class Attempt:
    """Starts at once. The caller can leave at the deadline whatever the tool does."""

    def __init__(self, tool: Tool, call: Call, tenant: Tenant, injector: Injector) -> None:
        self.may_retry = False
        self._tool = tool
        self._call = call
        self._tenant = tenant
        self._injector = injector
        self._job: threads.Job | None = None
        self._is_entered = self._is_stopping = False
        self._value: Any = None
        self._error: BaseException | None = None
        self._wake: asyncio.Future[None] | None = None
        self._task = tasks.start(self._guard(), asyncio.get_running_loop())

    async def outcome(self) -> Any:
        """What the tool returned, or a failed `ToolResult`."""
        if self._tool._binding.is_async and not self._task.done():
            await asyncio.sleep(0)  # A tool that ends in its first step needs no timer.
        if not self._task.done():
            loop = self._task.get_loop()
            self._wake = loop.create_future()
            timer = loop.call_later(self._tool.timeout, threads.resolve, self._wake)
            try:
                await self._wake
            finally:
                timer.cancel()
        if self._task.done() and not self._is_stopping:
            return self._own_outcome()
        result = await self.stop(
            "timeout", f"The call passed its limit of {self._tool.timeout:g} s"
        )
        self.may_retry = not self.is_running
        return result

    async def stop(self, kind: ErrorKind, why: str) -> Any:
        """Cancel the tool, and say truthfully how far it got."""
        if self._task.done() and not self._is_stopping:
            return self._own_outcome()
        self._is_stopping = True
        self._task.cancel()
        await asyncio.wait([tasks.keep(self._task)], timeout=GRACE_SECONDS)
        if self.is_running:
            warning = "" if self._tool.read_only else " Check its effect before calling it again."
            return failure("outcome_unknown", f"{why}, and may still be running.{warning}")
        if self._job and not self._job.started and kind == "timeout":
            return failure("busy", "The tool did not run: no thread was free. Try again later.")
        if not self.has_begun:
            return failure(kind, f"{why} before it could begin.")
        warning = "" if self._tool.read_only else " It may have done part of its work."
        return failure(kind, f"{why}, and was stopped.{warning}")

    @property
    def has_begun(self) -> bool:
        """Whether the tool's own code has been entered."""
        return self._job.started if self._job else self._is_entered

    @property
    def is_running(self) -> bool:
        return not self._task.done() or (self._job is not None and not self._job.stopped)

    def when_stopped(self, callback: Callable[[], object]) -> None:
        if not self._task.done():
            self._task.add_done_callback(lambda _: self.when_stopped(callback))
        elif self._job:
            self._job.when_stopped(callback)
        else:
            callback()

    def _own_outcome(self) -> Any:
        error = self._error
        if error is None:
            if self._task.cancelled() and not self.has_begun:
                return failure("cancelled", "The tool did not run: the call was cancelled.")
            return self._value
        if not isinstance(error, ToolError):
            self.may_retry = not self.is_running
            log_failure(f"The tool {self._tool.name!r} raised.", error, self._tenant.secrets)
        return failure("failed", describe(error), error)

    async def _guard(self) -> None:
        try:
            if self._tool._binding.injections:
                async with contextlib.AsyncExitStack() as leases:
                    self._value = await self._invoke(await self._inject(leases))
            else:
                self._value = await self._invoke({})
        except BaseException as error:  # SystemExit too: nothing a tool does ends the run.
            self._error = error
        if self._wake and not self._wake.get_loop().is_closed():
            threads.resolve(self._wake)

    async def _inject(self, leases: contextlib.AsyncExitStack) -> dict[str, Any]:
        tool, context = self._tool, self._call.context
        wanted = tool._binding.injections
        return await self._injector.fill(wanted, self._tenant, tool.toolset, context, leases)

    async def _invoke(self, injected: dict[str, Any]) -> Any:
        binding, context = self._tool._binding, self._call.context
        arguments = self._call.arguments.copy()  # type: ignore[attr-defined]
        if self._tool.retries:
            arguments = copy.deepcopy(arguments)  # The next attempt gets them unspoilt.
        if binding.is_async:
            self._is_entered = True
            value = await binding.call(arguments, injected, context)
        else:
            self._job = threads.Job(lambda: drained(binding.call(arguments, injected, context)))
            value = await self._job.result()
        while type(value) not in (str, dict, list) and inspect.isawaitable(value):
            value = await value
        if isinstance(value, ToolResult) and value.error_kind in PROVISIONAL:
            return value.replace(error_kind="failed")  # Only Ciel may make a run wait.
        return value if type(value) in (str, dict, list) else drained(value)
