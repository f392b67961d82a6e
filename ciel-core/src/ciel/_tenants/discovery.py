"""One toolset's run-time tools for one tenant, with their own fault, expiry and back-off.

1. The first attempt is waited for to its end.
2. After a failure the toolset is missing, and has a fault. It is tried again after a pause that
   doubles. A caller waits briefly for a retry, and then goes on without the toolset.
3. A list of tools expires, and is then read again while callers go on using it.
4. A list that says that it is outdated is read again at once, and callers wait briefly for that.
"""

from __future__ import annotations

import asyncio
import functools
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from ciel._aio.tasks import keep
from ciel._tools.tool import Tool, ToolLike, Toolset
from ciel._values.markers import public

LIST_SECONDS = 300
FIRST_PAUSE = 1
LONGEST_PAUSE = 60
RETRY_PATIENCE = 1
UPDATE_PATIENCE = 5

_log = logging.getLogger("ciel.faults")


@public("ciel.runtime")
class ToolList(list[ToolLike]):
    """A list of tools with its faults and freshness, for a toolset's `discover` to return.

    Args:
        faults: Sentences about tools that were left out. They become the toolset's fault.
        is_outdated: Tells whether the list must be read again. It is asked at every use, from
            any thread, so it must be quick.
        is_complete: If false, the service may have other tools, now or later. A policy may then
            name a tool that is not in the list, unless the name nearly spells one that is.
    """

    def __init__(
        self,
        tools: Iterable[ToolLike] = (),
        *,
        faults: Iterable[str] = (),
        is_outdated: Callable[[], bool] | None = None,
        is_complete: bool = True,
    ) -> None:
        super().__init__(tools)
        self.faults = tuple(faults)
        self.is_outdated = is_outdated
        self.is_complete = is_complete


class Listing(NamedTuple):
    """What an attempt found. `tools` is None if it failed, and `fault` is masked already."""

    tools: tuple[Tool, ...] | None
    fault: str | None = None
    is_outdated: Callable[[], bool] | None = None
    is_complete: bool = True
    needs_sign_in: bool = False  # Its one tool stands for the others until the user signs in.


class RunningAttempt(NamedTuple):
    task: asyncio.Task[None]
    wait_until: float


class Discovery:
    """`listing` is the outcome of the latest attempt, or None before the first has ended."""

    def __init__(self, toolset: Toolset) -> None:
        self.toolset = toolset
        self.listing: Listing | None = None
        self._due_at = 0.0
        self._failures = 0
        self._unfinished = 0
        # An attempt runs on its caller's loop, since `discover` may use that loop's connections.
        self._attempts: dict[asyncio.AbstractEventLoop, RunningAttempt] = {}

    @property
    def is_up(self) -> bool:
        return self.listing is not None and self.listing.tools is not None

    def start_if_due(self, list_tools: Callable[[Toolset], Awaitable[Listing]]) -> None:
        loop, now = asyncio.get_running_loop(), time.monotonic()
        if loop in self._attempts:
            return
        is_outdated = self._is_outdated()
        if now < self._due_at and not is_outdated:
            return
        if self.listing is None:
            patience = math.inf
        elif is_outdated:
            patience = UPDATE_PATIENCE
        else:
            self._due_at = now + self._pause()
            # A host that ends its loop after each request cancels what nobody waits for.
            is_urgent = not self.is_up or self._unfinished
            patience = RETRY_PATIENCE * 2**self._unfinished if is_urgent else 0
            self._unfinished = min(self._unfinished + 1, 10)
        task = keep(loop.create_task(self._attempt(list_tools)))
        task.add_done_callback(functools.partial(self._forget, loop))
        for closed in [other for other in list(self._attempts) if other.is_closed()]:
            self._forget(closed)
        self._attempts[loop] = RunningAttempt(task, now + patience)

    def attempt_to_wait_for(self) -> RunningAttempt | None:
        attempt = self._attempts.get(asyncio.get_running_loop())
        if attempt and not attempt.task.done() and attempt.wait_until > time.monotonic():
            return attempt
        return None

    async def _attempt(self, list_tools: Callable[[Toolset], Awaitable[Listing]]) -> None:
        earlier, self.listing = self.listing, await list_tools(self.toolset)
        self._unfinished = 0
        self._failures = 0 if self.is_up else self._failures + 1
        self._due_at = time.monotonic() + (LIST_SECONDS if self.is_up else self._pause())
        if self.listing.fault and self.listing.fault != (earlier and earlier.fault):
            _log.warning("The toolset %r has a fault. %s", self.toolset.name, self.listing.fault)

    def _is_outdated(self) -> bool:
        try:
            return bool(self.listing and self.listing.is_outdated and self.listing.is_outdated())
        except Exception:  # A toolset's fault must not end a run, and the list expires anyway.
            return False

    def _pause(self) -> float:
        return float(min(FIRST_PAUSE * 2 ** min(max(self._failures - 1, 0), 10), LONGEST_PAUSE))

    def _forget(self, loop: asyncio.AbstractEventLoop, _: object = None) -> None:
        self._attempts.pop(loop, None)
