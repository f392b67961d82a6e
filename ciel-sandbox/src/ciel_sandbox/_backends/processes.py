"""Which processes belong to a command. All commands share one reading of /proc."""

import mmap
import os
import threading
import time
from collections import defaultdict
from contextlib import suppress

import attrs

CHECK_EVERY = 0.1  # seconds between looks at memory and processes


@attrs.frozen
class Status:
    parent: int
    group: int
    resident_bytes: int
    is_zombie: bool


def read_status(pid: int) -> Status | None:
    """What /proc says of a process now, or None if it has gone."""
    with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        fields = file.read(4096).rpartition(b")")[2].split()
        is_zombie = fields[0] == b"Z" and int(fields[17]) <= 1  # its other threads may live on
        return Status(int(fields[1]), int(fields[2]), int(fields[21]) * mmap.PAGESIZE, is_zombie)
    return None


@attrs.frozen
class ProcessTree:
    """The parents and groups of all processes, as they were no earlier than `time`."""

    time: float = float("-inf")
    # By pid and the inode of its folder, which tells a process from an earlier one with that pid.
    statuses: dict[tuple[int, int], Status] = attrs.Factory(dict)
    by_parent: dict[int, list[int]] = attrs.Factory(dict)
    by_group: dict[int, list[int]] = attrs.Factory(dict)

    def members(self, group: int, first: int) -> set[int]:
        """A command's first process, its process group, and all their descendants."""
        found: set[int] = set()
        pending = [first, *self.by_group.get(group, ())]
        while pending:
            if (pid := pending.pop()) not in found:
                found.add(pid)
                pending += self.by_parent.get(pid, ())
        return found

    def updated(self) -> "ProcessTree":
        """Read only the processes that are new, or whose parent is new or has ended."""
        now, listed = time.monotonic(), _list_processes()
        lasting = {0} | {pid for pid, _ in self.statuses.keys() & listed}
        tree = ProcessTree(now, {}, defaultdict(list), defaultdict(list))
        for key in listed:
            pid, status = key[0], self.statuses.get(key)
            if status is None or status.parent not in lasting:
                status = read_status(pid)
            if status:
                tree.statuses[key] = status
                tree.by_parent[status.parent].append(pid)
                tree.by_group[status.group].append(pid)
        return tree


def _list_processes() -> list[tuple[int, int]]:
    with os.scandir("/proc") as entries:
        return [(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()]


_tree = ProcessTree()
_updating = threading.Lock()


def recent_tree() -> ProcessTree:
    """The shared tree. Whoever finds it old updates it, and nobody waits for that."""
    global _tree
    if time.monotonic() - _tree.time >= CHECK_EVERY and _updating.acquire(blocking=False):
        try:
            _tree = _tree.updated()
        finally:
            _updating.release()
    return _tree


def _unlock_after_fork() -> None:
    global _updating
    _updating = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_after_fork)
