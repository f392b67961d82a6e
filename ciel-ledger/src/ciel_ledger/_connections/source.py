"""The ledger's answer to the hook `ciel_connection_source`."""

from __future__ import annotations

import functools
import logging

import ciel
from ciel.runtime import TokenRequest, did_you_mean
from ciel_ledger._connections.accounts import Account, Grant, account_of
from ciel_ledger._connections.settings import Tables, check_installed
from ciel_ledger._connections.store import TokenStore
from ciel_ledger._values import LedgerError

_log = logging.getLogger("ciel.ledger")


class TokenSource:
    """Gives a stored token while it is fresh, and otherwise has it renewed."""

    def __init__(self, store: TokenStore, tables: Tables) -> None:
        if tables:
            check_installed()
            store.keys.check()
        self._store = store
        self._tables = tables
        self._is_checked = bool(tables)
        self._unknown: set[str] = set()

    async def __call__(self, request: TokenRequest) -> str | None:
        name, context = request.connection.name, request.context
        account = account_of(
            self._tables, context.tenant_id, context.user, name, request.connection.resource
        )
        if account is None and name in self._tables:
            raise ciel.ToolError(f"The connection {name!r} needs a token_url or a resource.")
        if account is None and self._tables and name not in self._unknown:
            self._unknown.add(name)  # It is no error, since the host's own vault may know it.
            _log.warning(
                "There is no table [connections.%s], so nobody can sign in to it through Ciel.%s",
                name,
                did_you_mean(name, self._tables),
            )
        if account is None or (account.table.is_for_users and not account.user):
            return None
        try:
            if not self._is_checked:
                check_installed()
                self._store.keys.check()
                self._is_checked = True
            token, stamp = await self._token(account, request)
        except ciel.ConfigError as error:
            raise ciel.ToolError(str(error)) from None
        except LedgerError as error:  # Its text names the database, so the model is not told.
            raise ciel.ToolUnavailable("The stored tokens cannot be read just now.") from error
        if token is None:
            self._store.note_no_token(request, account, stamp)
        return token

    async def _token(
        self, account: Account, request: TokenRequest
    ) -> tuple[str | None, str | None]:
        """Return the token, and the stamp of the row that it was looked for in."""
        store, tenant_id = self._store, account.tenant_id
        grant, stamp = await store.database.arun(tenant_id, store.read, account)
        if grant and grant.is_fresh and grant.access_token != request.rejected:
            return grant.access_token, stamp
        if grant is None and account.table.is_for_users:
            return None, stamp
        # Another process may have replaced the refused token already.
        rejected = request.rejected if grant and grant.access_token == request.rejected else None
        challenge = request.challenge if rejected else None
        work = functools.partial(_renew, store, account, grant, rejected, challenge)
        key = (tenant_id, account.id, account.table.binding, stamp, rejected, challenge)
        return await store.background.run((tenant_id, account.name), work, key), stamp


async def _renew(
    store: TokenStore,
    account: Account,
    grant: Grant | None,
    rejected: str | None,
    challenge: str | None,
) -> str | None:
    from ciel_ledger._connections import refresh  # It is slow to import, so not on the loop.

    return await refresh.renew(store, account, grant, rejected is not None, challenge)
