"""Living with the native threads that Monty starts in the host, and that cannot be stopped."""

from __future__ import annotations

import atexit
import os
import sys
import time
from types import FrameType

_EXIT_SECONDS = 2

_owner: int | None = None  # The process in which the threads were started.


def claim_threads() -> bool:
    """Tell whether Monty can run here. In the fork of a process that has used it, it would hang."""
    global _owner
    if _owner is None:
        _owner = os.getpid()
        atexit.register(_wait_for_threads)
    return _owner == os.getpid()


def _wait_for_threads() -> None:
    """Python aborts if it exits while one of the threads is still handing a result to a loop."""
    deadline = time.monotonic() + _EXIT_SECONDS
    while _owner == os.getpid() and time.monotonic() < deadline:
        time.sleep(0.01)
        if not any(map(_is_native_callback, sys._current_frames().values())):
            return


def _is_native_callback(frame: FrameType) -> bool:
    while frame.f_back:
        frame = frame.f_back
    return frame.f_code.co_name == "call_soon_threadsafe"
