"""A caller's own connections: signing in, which resumes the runs that wait, and disconnecting."""

from collections.abc import Mapping

import attrs

import ciel
from ciel_ledger import Connections, ConnectionStatus, FinishedSignIn
from ciel_server._http.limits import Limiter
from ciel_server._refusals import Refusal, not_found
from ciel_server._runs.changes import Changes
from ciel_server._runs.resumer import Resumer

_LONGEST_NAME = 512


@attrs.frozen
class SignIns:
    """The ledger checks that an entry or a state is that of the tenant and user it is given."""

    _connections: Connections
    _changes: Changes
    _resumer: Resumer
    _limiter: Limiter

    async def list(self, caller: ciel.Caller) -> list[ConnectionStatus]:
        if not caller.user:
            return []
        return await self._connections.alist(tenant_id=caller.tenant_id, user=caller.user)

    async def begin(
        self, caller: ciel.Caller, name: str, *, redirect_uri: str, entry_id: str | None, note: str
    ) -> str:
        """Return the provider's URL, for the caller's browser alone."""
        user = _user_of(caller, name)
        self._limiter.sign_in_rate.take(caller)
        with self._limiter.requests.holding(caller):
            return await self._connections.abegin(
                name,
                tenant_id=caller.tenant_id,
                user=user,
                redirect_uri=redirect_uri,
                sign_in_id=entry_id,
                note=note,
            )

    async def finish(
        self, caller: ciel.Caller, name: str, query: Mapping[str, str]
    ) -> FinishedSignIn:
        user = _user_of(caller, name)
        with self._limiter.requests.holding(caller):
            done = await self._connections.afinish(
                name, query, tenant_id=caller.tenant_id, user=user
            )
        for entry in done.completed:
            await self._resumer.after_decision(entry)
            self._changes.approval_changed(entry)
        return done

    async def disconnect(self, caller: ciel.Caller, name: str) -> None:
        user = _user_of(caller, name)
        await self._connections.adisconnect(name, tenant_id=caller.tenant_id, user=user)


def _user_of(caller: ciel.Caller, name: str) -> str:
    if len(name) > _LONGEST_NAME or not name.isprintable():
        raise not_found("connection")
    if not caller.user:
        raise Refusal(403, "A connection belongs to a user, and your sign-in names none.")
    return caller.user
