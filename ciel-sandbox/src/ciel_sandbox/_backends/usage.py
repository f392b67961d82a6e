"""What all the processes of a command use together, as /proc tells it."""

import os
import re
import time

from ciel_sandbox._backends.job import Job
from ciel_sandbox._backends.processes import read_status, recent_tree


class Usage:
    """Watches one command. A process that has not run cannot have grown or started another."""

    def __init__(self, group: int, first: int, job: Job) -> None:
        self._group = group
        self._first = first
        self._job = job
        self._has_proc = os.path.exists("/proc/self/stat")
        self._cpu_times: dict[int, int | None] = {}
        self._resident: dict[int, int] = {}
        self._last_ran = time.monotonic()
        self._last_listed = float("-inf")

    def excess(self) -> str | None:
        """Which limit the command is over, if any."""
        if not self._has_proc:
            return None
        ran = {pid for pid, before in self._cpu_times.items() if _has_run(pid, before)}
        if not ran and self._last_listed > self._last_ran:
            return None
        self._measure(ran)

        resident, job = self._resident, self._job
        if len(resident) > job.max_processes:
            return f"It had more than {job.max_processes} processes at once."
        limit = job.memory_mb * 2**20
        # The quick sum counts shared pages many times, so the slow one decides.
        if sum(resident.values()) > limit and sum(map(_share, resident, resident.values())) > limit:
            return f"It used more than {job.memory_mb} MB of memory."
        return None

    def cpu_seconds(self) -> float:
        """How long its present processes had run at the last look."""
        return sum(filter(None, self._cpu_times.values())) / 1e9

    def _measure(self, ran: set[int]) -> None:
        tree = recent_tree()
        self._last_listed = tree.time
        members = tree.members(self._group, self._first)
        known = self._cpu_times.keys()
        changed = ran | (members ^ known)
        for pid in changed:
            self._resident.pop(pid, None)
            self._cpu_times.pop(pid, None)
            if pid in members:
                self._cpu_times[pid] = _cpu_time(pid)
                if (status := read_status(pid)) and not status.is_zombie:
                    self._resident[pid] = status.resident_bytes
        if changed:  # what they have started shows only in a tree that is read after now
            self._last_ran = time.monotonic()


def _has_run(pid: int, before: int | None) -> bool:
    return before is None or _cpu_time(pid) != before


def _cpu_time(pid: int) -> int | None:
    """The clock that clock_getcpuclockid(3) names. Reading it costs far less than a file."""
    try:
        return time.clock_gettime_ns(~pid << 3 | 2)
    except OSError:
        return None


def _share(pid: int, resident: int) -> int:
    """A process's memory, with each shared page divided among its users."""
    try:
        with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
            found = re.search(rb"^Pss: +(\d+) kB", file.read(), re.MULTILINE)
    except (FileNotFoundError, ProcessLookupError):
        return 0
    except OSError:
        return resident
    return int(found[1]) * 1024 if found else resident
