"""An SDK client that belongs to the user."""

from __future__ import annotations

import asyncio
import threading
from typing import Any

import ciel

ONE_PER_LOOP = "To serve several loops, pass a function that builds a client: client=lambda: ..."


class BorrowedClient:
    """Keeps a client to one event loop at a time, as its connections hang on any other."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()

    def for_this_loop(self) -> Any:
        loop = asyncio.get_running_loop()
        with self._lock:
            if self._loop is None or self._loop.is_closed():
                self._loop = loop
            if self._loop is loop:
                return self._client
        raise ciel.ConfigError(
            "This provider's client is in use on another event loop (run() has one of its own). "
            + ONE_PER_LOOP
        )
