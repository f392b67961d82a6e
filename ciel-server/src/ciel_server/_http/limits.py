"""The bounds that keep one caller, or one tenant, from using up the server."""

import collections
import contextlib
import time
from collections.abc import Hashable, Iterator

import ciel
from ciel_bridges.serving import InFlight
from ciel_server._refusals import Refusal
from ciel_server._settings import Limits

_MINUTE = 60
_SIGN_INS_PER_MINUTE = 30


class Rate:
    """A token bucket for each caller, which holds one minute's allowance."""

    def __init__(self, per_minute: int, what: str) -> None:
        self._per_minute = per_minute
        self._what = what
        self._full_at = collections.OrderedDict[Hashable, float]()

    def take(self, caller: ciel.Caller, count: int = 1) -> None:
        now, owner = time.monotonic(), (caller.tenant_id, caller.user)
        debt = max(self._full_at.get(owner, 0) - now, 0) + count * _MINUTE / self._per_minute
        if debt > _MINUTE:
            problem = f"You may send {self._per_minute:,} {self._what} a minute. Try again soon."
            raise Refusal(429, problem, retry_after=min(debt - _MINUTE, _MINUTE))
        self._full_at[owner] = now + debt
        self._full_at.move_to_end(owner)
        while next(iter(self._full_at.values())) < now:  # A full bucket need not be kept.
            self._full_at.popitem(last=False)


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
        self.sign_in_rate = Rate(_SIGN_INS_PER_MINUTE, "requests to sign in")
        self.byte_rate = Rate(limits.bytes_per_minute, "bytes")
        self.requests = Capacity("requests in flight", limits.requests_per_caller)
        self.streams = Capacity(
            "open streams", limits.streams_per_caller, limits.streams_per_tenant
        )
        self.runs = Capacity("runs under way", limits.runs_per_caller, limits.runs_per_tenant)
