"""Talking to providers in threads of their own. The rules:

1. Work that has begun is finished, even if its caller is cancelled, its event loop closes or the
   process exits. A provider gives a rotated token only once, so it must reach the database.
2. Each tenant has its own threads for each connection, so a slow provider holds up nobody else.
3. Callers that ask for the same work at the same time share it.
"""

from __future__ import annotations

import asyncio
import collections
import os
import threading
import time
from collections.abc import Callable, Coroutine, Hashable
from concurrent.futures import Future
from typing import Any, TypeVar

import attrs

import ciel
from ciel_ledger._forks import fork_aware

T = TypeVar("T")

WAIT_SECONDS = 50  # The core gives a token source 60.
_THREADS = 8
_QUEUED = 1000
_LATE = f"The provider has not answered within {WAIT_SECONDS} s."


@attrs.frozen
class _Job:
    work: Callable[[], Coroutine[Any, Any, Any]]
    key: Hashable
    future: Future[Any] = attrs.Factory(Future)
    since: float = attrs.Factory(time.monotonic)


@attrs.define
class _Queue:
    jobs: collections.deque[_Job] = attrs.Factory(collections.deque)
    threads: int = 0


class Background:
    """Runs coroutines, each on an event loop of its own. A thread ends when its queue is empty."""

    def __init__(self) -> None:
        self.after_fork_in_child()
        fork_aware.add(self)

    def after_fork_in_child(self) -> None:
        self._lock = threading.Lock()
        self._queues: dict[Hashable, _Queue] = {}
        self._shared: dict[Hashable, Future[Any]] = {}

    async def run(
        self, owner: Hashable, work: Callable[[], Coroutine[Any, Any, T]], key: Hashable = None
    ) -> T:
        """Wait for work. It is shared with other callers if it has a `key`."""
        future = asyncio.wrap_future(self._submit(owner, _Job(work, key or object())))
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                result: T = await future
        except TimeoutError:
            raise ciel.ToolUnavailable(_LATE) from None
        return result

    def _submit(self, owner: Hashable, job: _Job) -> Future[Any]:
        job.future.set_running_or_notify_cancel()  # Now no caller can cancel it.
        with self._lock:
            if shared := self._shared.get(job.key):
                return shared
            queue = self._queues.setdefault(owner, _Queue())
            if len(queue.jobs) >= _QUEUED:
                raise ciel.ToolUnavailable("Too many requests are waiting for the provider.")
            queue.jobs.append(job)
            self._shared[job.key] = job.future
            if queue.threads >= _THREADS:
                return job.future
            queue.threads += 1
        try:
            threading.Thread(
                target=self._serve, args=(owner, queue), name="ciel-connections", daemon=False
            ).start()
        except RuntimeError:
            with self._lock:
                queue.threads -= 1
                if queue.threads or job not in queue.jobs:
                    return job.future
                queue.jobs.remove(job)
            self._end(job, error=ciel.ToolUnavailable("This process can start no thread."))
        return job.future

    def _serve(self, owner: Hashable, queue: _Queue) -> None:
        process = os.getpid()  # Under gevent, this loop goes on in a forked child.
        while process == os.getpid() and (job := self._next(owner, queue)):
            try:
                if time.monotonic() - job.since > WAIT_SECONDS:  # Its caller has left.
                    raise ciel.ToolUnavailable(_LATE)
                result = asyncio.run(job.work())
            except Exception as error:
                self._end(job, error=error)
            else:
                self._end(job, result)

    def _next(self, owner: Hashable, queue: _Queue) -> _Job | None:
        with self._lock:
            if queue.jobs:
                return queue.jobs.popleft()
            queue.threads -= 1
            if not queue.threads:
                del self._queues[owner]
            return None

    def _end(self, job: _Job, result: object = None, error: Exception | None = None) -> None:
        with self._lock:
            self._shared.pop(job.key, None)
        if error:
            job.future.set_exception(error)
        else:
            job.future.set_result(result)
