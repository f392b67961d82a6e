"""The bounds that keep one caller, or one tenant, from using up the server."""

import collections
import contextlib
import time
from collections.abc import Hashable, Iterator

import ciel
from ciel_bridges.serving import InFlight
from ciel_server._refusals import Refusal
from ciel_server._settings import Limits

BYTES_PER_REQUEST = 64 * 1024  # A body costs one more request for each of these.
_MINUTE = 60


class Rate:
    """A token bucket for each caller, which holds one minute's allowance."""

    def __init__(self, per_minute: int, what: str) -> None:
        self._per_minute = per_minute
        self._what = what
        self._full_at = collections.OrderedDict[Hashable, float]()

    def take(self, caller: ciel.Caller) -> None:
        if (wait := self._debt(caller) + _MINUTE / self._per_minute - _MINUTE) > 0:
            problem = f"You may send {self._per_minute:,} {self._what} a minute. Try again soon."
            raise Refusal(429, problem, retry_after=wait)
        self.charge(caller, 1)

    def charge(self, caller: ciel.Caller, count: int) -> None:
        """Count work that has been done, even if that overdraws the bucket."""
        now, owner = time.monotonic(), (caller.tenant_id, caller.user)
        self._full_at[owner] = now + self._debt(caller) + count * _MINUTE / self._per_minute
        self._full_at.move_to_end(owner)
        while self._full_at and next(iter(self._full_at.values())) < now:
            self._full_at.popitem(last=False)

    def _debt(self, caller: ciel.Caller) -> float:
        """Return the seconds until the caller's bucket is full again."""
        return max(self._full_at.get((caller.tenant_id, caller.user), 0) - time.monotonic(), 0)


class Capacity:
    """How many of something a caller, and its tenant, may have at once."""

    def __init__(self, what: str, per_caller: int, per_tenant: int | None = None) -> None:
        self._what = what
        self._callers = InFlight(per_caller)
        self._tenants = InFlight(per_tenant) if per_tenant else None

    @contextlib.contextmanager
    def holding(self, caller: ciel.Caller) -> Iterator[None]:
        counts: list[tuple[str, InFlight | None, Hashable]] = [
            ("You have", self._callers, (caller.tenant_id, caller.user)),
            ("Your tenant has", self._tenants, caller.tenant_id),
        ]
        with contextlib.ExitStack() as held:
            for whose, count, owner in counts:
                if count and not held.enter_context(count.entering(owner)):
                    problem = f"{whose} {count.limit:,} {self._what}. Try again when one has ended."
                    raise Refusal(429, problem, retry_after=1)
            yield


class Limiter:
    """The counters of `[server.limits]`."""

    def __init__(self, limits: Limits) -> None:
        self.request_rate = Rate(limits.requests_per_minute, "requests")
        self.message_rate = Rate(limits.messages_per_minute, "messages")
        self.requests = Capacity("requests in flight", limits.requests_per_caller)
        self.streams = Capacity(
            "open streams", limits.streams_per_caller, limits.streams_per_tenant
        )
        self.runs = Capacity("runs under way", limits.runs_per_caller, limits.runs_per_tenant)
