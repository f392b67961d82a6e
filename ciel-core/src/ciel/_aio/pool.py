"""Connections that are opened once, shared, and never cross or outlive their event loop."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar

from ciel._aio.tasks import keep
from ciel._aio.threads import call_soon, resolve

T = TypeVar("T")
Factory = Callable[[], AbstractAsyncContextManager[T]]

CLOSE_SECONDS = 5
_log = logging.getLogger("ciel")


class ResourcePool:
    """Shares one value per key and event loop.

    A value closes after `idle_seconds` unused, when more than `max_idle` are unused, when its
    loop ends, or with the pool. A closed pool can be used again.
    """

    def __init__(self, *, idle_seconds: float = 300, max_idle: int = 256) -> None:
        self._idle_seconds = idle_seconds
        self._max_idle = max_idle
        self._lock = threading.RLock()
        self._current: dict[tuple[asyncio.AbstractEventLoop, Hashable], _Owner] = {}
        self._idle: dict[_Owner, asyncio.TimerHandle] = {}
        self._alive: set[_Owner] = set()

    @contextlib.asynccontextmanager
    async def lease(
        self, key: Hashable, factory: Factory[T], *, version: object = None
    ) -> AsyncIterator[T]:
        """Borrow the value, opening it if need be. One of another `version` is replaced."""
        owner = self._borrow(key, factory, version)
        try:
            if not owner.opened.done():
                await asyncio.shield(owner.opened)
            if owner.error is not None:
                raise owner.error
            yield owner.value
        finally:
            self._give_back(owner)

    def evict(self, matches: Callable[[Any], bool]) -> None:
        """Close the values whose key matches, each as soon as it is unused."""
        with self._lock:
            for owner in [owner for owner in self._current.values() if matches(owner.key)]:
                self._retire(owner)

    def close(self) -> None:
        """Close every value. It cannot wait for those of the caller's own running loop."""
        here = asyncio._get_running_loop()
        for closing in self._close_all():
            others = [owner.closed for owner in closing if owner.loop is not here]
            concurrent.futures.wait(others, CLOSE_SECONDS)

    async def aclose(self) -> None:
        """Close every value, on whichever loop it lives, and wait for that."""
        for closing in self._close_all():
            if waits := [asyncio.wrap_future(owner.closed) for owner in closing]:
                await asyncio.wait(waits, timeout=CLOSE_SECONDS)

    def _borrow(self, key: Hashable, factory: Factory[Any], version: object) -> _Owner:
        loop = asyncio.get_running_loop()
        with self._lock:
            owner = self._current.get((loop, key))
            if owner and owner.version is not version and owner.version != version:
                self._retire(owner)
                owner = None
            if owner is None:
                owner = self._current[loop, key] = _Owner(key, version, factory, self._forget)
                self._alive.add(owner)
            owner.users += 1
            if timer := self._idle.pop(owner, None):
                timer.cancel()
            return owner

    def _give_back(self, owner: _Owner) -> None:
        with self._lock:
            owner.users -= 1
            if owner.users:
                return
            # One that is still opening when all have given up on it may be stuck.
            if not owner.opened.done() or self._current.get((owner.loop, owner.key)) is not owner:
                self._retire(owner)
                return
            self._idle[owner] = owner.loop.call_later(self._idle_seconds, self._retire, owner)
            if len(self._idle) > self._max_idle:
                self._retire(next(iter(self._idle)))

    def _retire(self, owner: _Owner) -> None:
        """Hand it out no more, and close it if it is unused."""
        with self._lock:
            if self._current.get((owner.loop, owner.key)) is owner:
                del self._current[owner.loop, owner.key]
            if timer := self._idle.pop(owner, None):
                call_soon(owner.loop, timer.cancel)
            if not owner.users and not call_soon(owner.loop, owner.stop):
                self._alive.discard(owner)

    def _forget(self, owner: _Owner) -> None:
        with self._lock:
            self._retire(owner)
            self._alive.discard(owner)

    def _close_all(self) -> Iterator[list[_Owner]]:
        """Whom to wait for: first as each value falls out of use, then by force."""
        with self._lock:
            # After a fork, the parent's loops have no thread here, and the parent closes them.
            owners = [owner for owner in self._alive if owner.process == os.getpid()]
            for owner in owners:
                self._retire(owner)
        yield [owner for owner in owners if owner.loop.is_running()]
        left = [owner for owner in owners if not owner.closed.done()]
        yield [o for o in left if call_soon(o.loop, o.stop) and o.loop.is_running()]


class _Owner:
    """The one task that opens and closes a value, as task groups and cancel scopes demand."""

    def __init__(
        self, key: Hashable, version: object, factory: Factory[Any], gone: Callable[[_Owner], None]
    ) -> None:
        self.key = key
        self.version = version
        self.process = os.getpid()
        self.users = 0
        self.value: Any = None
        self.error: BaseException | None = None
        self.loop = asyncio.get_running_loop()
        self.opened: asyncio.Future[None] = self.loop.create_future()
        self.closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._stopping: asyncio.Future[None] = self.loop.create_future()
        self._gone = gone
        # An empty context, so that the first caller's variables do not live on in it.
        self._task = keep(self.loop.create_task(self._own(factory), context=contextvars.Context()))
        self._task.add_done_callback(self._finish)

    def stop(self) -> None:
        if not self.opened.done() and not self._stopping.done():
            self._task.cancel()
        resolve(self._stopping)

    async def _own(self, factory: Factory[Any]) -> None:
        try:
            async with factory() as self.value:
                resolve(self.opened)
                try:
                    await asyncio.wait([self._stopping])
                except asyncio.CancelledError:
                    # The loop is ending: a normal close, after whatever depends on this value.
                    self._gone(self)
                    await asyncio.wait([self._stopping], timeout=1)
        except (Exception, SystemExit) as error:
            if self.opened.done():
                # The message may hold a secret, and no tenant is known here to mask it for.
                _log.warning("A resource failed while open or closing: %s", type(error).__name__)
            else:
                self.error = error

    def _finish(self, _: object) -> None:
        if not self.opened.done():
            self.error = self.error or RuntimeError("The resource was closed while it opened.")
        self._gone(self)
        resolve(self.opened)
        self.closed.set_result(None)
