"""Who a resumed run acts as: the user who asked, and never the one who decided.

The ledger stores that user's roles with the run. It cannot store `deps`, so they come from the
host's `restore=` function, or else from that user's latest request to this process.
"""

import collections
from typing import Any

import attrs

import ciel
from ciel.runtime import RunInfo
from ciel_server._http.authentication import HostFunction
from ciel_server._refusals import Refusal
from ciel_server._runs.turn import METADATA_KEY

_USERS_KEPT = 10_000


class Requesters:
    def __init__(self, restore: HostFunction | None) -> None:
        self._restore = restore
        self._deps = collections.OrderedDict[tuple[str | None, str | None], Any]()

    def remember(self, caller: ciel.Caller) -> None:
        if caller.deps is not None and self._restore is None:
            self._deps[caller.tenant_id, caller.user] = caller.deps
            self._deps.move_to_end((caller.tenant_id, caller.user))
            if len(self._deps) > _USERS_KEPT:
                self._deps.popitem(last=False)

    def has_deps_of(self, tenant_id: str | None, user: str | None) -> bool:
        return (tenant_id, user) in self._deps

    async def of(self, info: RunInfo) -> ciel.Caller:
        """Return the caller of a stored run. Raises `Refusal` if it must not go on now."""
        stored = ciel.Caller(info.tenant_id, user=info.user, roles=info.roles)
        if self._restore:
            return _checked(await self._restore(stored), stored)
        deps = self._deps.get((info.tenant_id, info.user))
        if deps is None and info.metadata.get(METADATA_KEY, {}).get("has_deps"):
            raise Refusal(
                409, "The run goes on when its user opens the conversation.", code="needs_user"
            )
        return attrs.evolve(stored, deps=deps)


def _checked(restored: ciel.Caller | None, stored: ciel.Caller) -> ciel.Caller:
    if restored is None:
        raise Refusal(403, "The user who asked no longer has access, so the run cannot go on.")
    if (restored.tenant_id, restored.user) != (stored.tenant_id, stored.user):
        raise ciel.ConfigError("restore= must return the same tenant and user that it was given.")
    return restored
