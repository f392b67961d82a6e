"""Which workers exist: one for each toolset and tenant, within the caps.

1. A worker starts on first use, and closes when it has been idle or its room is needed.
2. Changed settings, or a cancelled call that may still run, retire it. It then takes no new call,
   and stops with its last one.
3. After a failure its successor starts at once. After each further one, the pause doubles.
"""

import asyncio
import concurrent.futures
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import attrs

import ciel
from ciel_sandbox._isolation.worker import CLOSE_SECONDS, Worker
from ciel_sandbox._process import SandboxedProcess

_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.05
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 30
_MOST_FAILURES_KEPT = 10_000


class Key(NamedTuple):
    """`tenant` is empty for a shared worker, and otherwise holds the tenant's id."""

    toolset: str
    tenant: tuple[str | None, ...]


class Recipe(NamedTuple):
    """How to start a worker. One that was started for another `version` is replaced."""

    key: Key
    version: object
    idle_seconds: float
    start: Callable[[], SandboxedProcess]


@attrs.define(eq=False)
class Lease:
    recipe: Recipe
    worker: Worker = attrs.field(init=False)
    users: int = 0
    used_at: float = attrs.Factory(time.monotonic)
    has_stray_call: bool = False


class WorkerPool:
    def __init__(self, *, most: int, most_per_tenant: int) -> None:
        self._most = most
        self._most_per_tenant = most_per_tenant
        self._forget_all()

    async def borrow(self, recipe: Recipe) -> Lease:
        """Return a worker that is ready. If this raises, nothing has been sent to one."""
        give_up_at = time.monotonic() + _PATIENCE_SECONDS
        while isinstance(lease := self._try_to_borrow(recipe, give_up_at), str):
            if time.monotonic() >= give_up_at:
                raise ciel.ToolUnavailable(lease)
            await asyncio.sleep(_POLL_SECONDS)
        ready = lease.worker.ready
        try:
            if fault := ready.result() if ready.done() else await asyncio.wrap_future(ready):
                raise ciel.ToolUnavailable(f"The worker of {recipe.key.toolset!r} {fault}")
        except BaseException:
            self.give_back(lease)
            raise
        return lease

    def give_back(self, lease: Lease, *, has_served: bool = False) -> None:
        with self._lock:
            lease.users -= 1
            lease.used_at = time.monotonic()
            if has_served:
                self._failures.pop(lease.recipe.key, None)
            if lease.has_stray_call or self._current.get(lease.recipe.key) is not lease:
                self._retire(lease)

    def close(self) -> None:
        """Close each worker, a busy one after its calls. The pool can be used again."""
        if self._pid != os.getpid():
            return
        with self._lock:
            unused = [lease.worker.ended for lease in self._alive if not lease.users]
            for lease in list(self._alive):
                self._retire(lease)
        concurrent.futures.wait(unused, CLOSE_SECONDS + 1)

    def _forget_all(self) -> None:
        self._lock = threading.RLock()
        self._current: dict[Key, Lease] = {}
        self._alive: set[Lease] = set()
        self._failures: dict[Key, tuple[int, float]] = {}  # How many in a row, and when to retry.
        self._pid = os.getpid()

    def _try_to_borrow(self, recipe: Recipe, give_up_at: float) -> Lease | str:
        """Return a worker, or the reason why there is none yet."""
        if self._pid != os.getpid():  # The workers are the parent's, and their threads are gone.
            self._forget_all()
        with self._lock:
            lease = self._current.get(recipe.key)
            if lease and (lease.worker.why_stopped or lease.recipe.version != recipe.version):
                self._retire(lease)
                lease = None
            if lease is None:
                if obstacle := self._pause(recipe.key, give_up_at) or self._make_room(recipe.key):
                    return obstacle
                lease = self._start(recipe)
            lease.users += 1
            return lease

    def _pause(self, key: Key, give_up_at: float) -> str | None:
        count, retry_at = self._failures.get(key, (0, 0))
        if (left := retry_at - time.monotonic()) <= 0:
            return None
        why = (
            f"The worker of {key.toolset!r} has failed {count} times in a row. "
            f"Try again in {left + 0.5:.0f} s."
        )
        if retry_at > give_up_at:
            raise ciel.ToolUnavailable(why)
        return why

    def _make_room(self, key: Key) -> str | None:
        """Close an unused worker if a cap is reached. It counts until it has gone."""
        own = [lease for lease in self._alive if lease.recipe.key.tenant == key.tenant]
        if key.tenant and len(own) >= self._most_per_tenant:
            rivals, cap = own, f"max_workers_per_tenant = {self._most_per_tenant}"
        elif len(self._alive) >= self._most:
            rivals, cap = list(self._alive), f"max_workers = {self._most}"
        else:
            return None
        unused = [lease for lease in rivals if not lease.users]
        if unused and not any(lease.worker.why_stopped for lease in unused):
            self._retire(min(unused, key=lambda lease: lease.used_at))
        return f"No worker is free ({cap} in [isolation]). Try again later."

    def _start(self, recipe: Recipe) -> Lease:
        lease = Lease(recipe)
        lease.worker = Worker(recipe.start, lambda: self._close_if_idle(lease))
        lease.worker.ended.add_done_callback(lambda _: self._remove(lease))
        lease.worker.start()
        self._current[recipe.key] = lease
        self._alive.add(lease)
        return lease

    def _retire(self, lease: Lease) -> None:
        key, worker = lease.recipe.key, lease.worker
        if self._current.get(key) is lease:
            del self._current[key]
            if worker.has_failed:
                self._count_failure(key)
        if lease.users or worker.why_stopped:
            return
        if lease.has_stray_call:
            worker.kill("a call was cancelled", is_failure=False)
        else:
            worker.close()

    def _count_failure(self, key: Key) -> None:
        count, _ = self._failures.pop(key, (0, 0))
        pause = min(_FIRST_PAUSE * 2 ** min(count - 1, 10), _LONGEST_PAUSE) if count else 0
        self._failures[key] = count + 1, time.monotonic() + pause
        if len(self._failures) > _MOST_FAILURES_KEPT:
            del self._failures[next(iter(self._failures))]

    def _close_if_idle(self, lease: Lease) -> None:
        with self._lock:
            if not lease.users and time.monotonic() - lease.used_at >= lease.recipe.idle_seconds:
                self._retire(lease)

    def _remove(self, lease: Lease) -> None:
        with self._lock:
            self._retire(lease)
            self._alive.discard(lease)
