"""Draining before the ASGI server hears SIGTERM.

A mounted app gets no lifespan events, and any app gets them only after its streams have ended. So
the app puts itself in front of the server's signal handler, and calls that handler once drained.
"""

import asyncio
import contextlib
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from types import FrameType
from typing import Any


@contextlib.contextmanager
def draining_first(drain: Callable[[], Coroutine[Any, Any, None]]) -> Iterator[None]:
    """It does nothing unless a server handles SIGTERM. A second signal is passed on at once."""
    of_server = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or not callable(of_server):
        yield
        return
    loop, tasks = asyncio.get_running_loop(), []
    has_heard = False

    def begin(number: int) -> None:
        tasks.append(loop.create_task(drain()))
        tasks[-1].add_done_callback(lambda _: of_server(number, None))

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal has_heard
        if has_heard or not loop.is_running():
            of_server(number, frame)
        else:
            has_heard = True
            loop.call_soon_threadsafe(begin, number)

    numbers = [n for n in (signal.SIGTERM, signal.SIGINT) if signal.getsignal(n) == of_server]
    for number in numbers:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number in numbers:
            if signal.getsignal(number) is handle:
                signal.signal(number, of_server)
