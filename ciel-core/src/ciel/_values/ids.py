"""Random ids of runs and calls. They are drawn in batches, to spare each a system call."""

import os

_unused: list[str] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unused.clear)


def new_id() -> str:
    while True:
        try:
            return _unused.pop()
        except IndexError:
            _unused.extend(os.urandom(16 * 256).hex(" ", 16).split())
