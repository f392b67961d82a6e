"""What a host calls to let its users sign in to other services."""

import asyncio
import builtins
import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import sqlalchemy as sa

import ciel
from ciel.runtime import Config, did_you_mean, run_sync
from ciel_ledger import _sign_ins
from ciel_ledger._connections.accounts import Account, Grant, account_of
from ciel_ledger._connections.settings import check_installed, is_safe_url, read_tables
from ciel_ledger._connections.store import LINK_MINUTES
from ciel_ledger._engines import Transaction
from ciel_ledger._ledger import Ledger, token_store
from ciel_ledger._tables import authorizations, grants, of_user, one_tenant, owned_by
from ciel_ledger._values import (
    ALL_TENANTS,
    AllUsers,
    ConnectionStatus,
    FinishedSignIn,
    SignInError,
    Users,
)

_LONGEST_NOTE = 2000
_LONGEST_QUERY = 32_000
_FIELDS = ("state", "code", "iss", "error", "error_description")
_ALL_USERS = AllUsers.ALL_USERS
_REVOKED_AT_ONCE = 8
_log = logging.getLogger("ciel.ledger")


class Connections:
    """Signs users in to the services of a config, and keeps their tokens in a ledger.

    In every method, `tenant_id` and `user` must be those that the host has itself authenticated.

    Args:
        ledger: The ledger that the toolbox uses.
        config: The toolbox's `config`.
    """

    def __init__(self, ledger: Ledger, config: Config) -> None:
        if not isinstance(ledger, Ledger) or not isinstance(config, Config):
            raise TypeError("Write Connections(ledger, toolbox.config).")
        self._store = token_store(ledger)
        self._database = self._store.database
        self._tables = read_tables(config)

    def begin(
        self,
        connection: str | ciel.Connection,
        *,
        tenant_id: str | None = None,
        user: str,
        redirect_uri: str,
        sign_in_id: str | None = None,
        note: str | None = None,
    ) -> str:
        """Return the provider's URL to send the user's browser to. Raises `SignInError`.

        Args:
            connection: A name, or a `ciel.Connection` with the URL of an MCP server.
            redirect_uri: Where the provider sends the browser back to, for `finish`.
            sign_in_id: The entry of the inbox that asked. It must be this user's, and still wait.
            note: Text to be given back by `finish`, such as the page to return to.
        """
        return run_sync(
            self.abegin(
                connection,
                tenant_id=tenant_id,
                user=user,
                redirect_uri=redirect_uri,
                sign_in_id=sign_in_id,
                note=note,
            )
        )

    async def abegin(
        self,
        connection: str | ciel.Connection,
        *,
        tenant_id: str | None = None,
        user: str,
        redirect_uri: str,
        sign_in_id: str | None = None,
        note: str | None = None,
    ) -> str:
        """The async version of `begin`."""
        _check_caller(tenant_id, user)
        name = connection.name if isinstance(connection, ciel.Connection) else connection
        resource = connection.resource if isinstance(connection, ciel.Connection) else None
        if not is_safe_url(redirect_uri, name in self._tables and self._tables[name].allow_http):
            raise ValueError("redirect_uri must be an https URL, or plain http on localhost.")
        if note is not None and (not isinstance(note, str) or len(note) > _LONGEST_NOTE):
            raise ValueError(f"note must be text of at most {_LONGEST_NOTE:,} characters.")
        with _as_sign_in_errors(note):
            account, challenges = await self._database.arun(
                tenant_id, self._asked_for, name, resource, tenant_id, user, sign_in_id
            )
            self._check_setup()

            async def work() -> str:
                from ciel_ledger._connections.authorization import begin

                return await begin(self._store, account, challenges, redirect_uri, note)

            return await self._store.background.run((tenant_id, account.name), work)

    def finish(
        self,
        connection: str,
        query: str | Mapping[str, str],
        *,
        tenant_id: str | None = None,
        user: str,
    ) -> FinishedSignIn:
        """Store the user's tokens, and make the runs that wait for them due. Raises `SignInError`.

        `query` is what the browser came back with: the parameters, their text, or the whole URL.
        """
        return run_sync(self.afinish(connection, query, tenant_id=tenant_id, user=user))

    async def afinish(
        self,
        connection: str,
        query: str | Mapping[str, str],
        *,
        tenant_id: str | None = None,
        user: str,
    ) -> FinishedSignIn:
        """The async version of `finish`."""
        _check_caller(tenant_id, user)
        self._check_setup()
        fields, take = _read_query(query), self._store.take_authorization
        state = fields.get("state", "")
        begun = await self._database.arun(tenant_id, take, tenant_id, user, connection, state)
        account = begun and self._account(tenant_id, user, connection, begun["resource"])
        if not account or account.table.binding != begun["binding"]:
            raise SignInError(
                "This sign-in was begun by another user, has been used, or is over "
                f"{LINK_MINUTES} minutes old. Begin it again.",
                kind="unknown",
            )

        async def work() -> FinishedSignIn:
            from ciel_ledger._connections.authorization import finish

            return await finish(self._store, account, begun, fields)

        with _as_sign_in_errors(begun["note"]):
            return await self._store.background.run((tenant_id, connection), work)

    def list(self, *, tenant_id: str | None = None, user: str) -> builtins.list[ConnectionStatus]:
        """Return the connections that a user has, or could sign in to, sorted by name."""
        _check_caller(tenant_id, user)
        return self._database.run(tenant_id, self._list, tenant_id, user)

    async def alist(
        self, *, tenant_id: str | None = None, user: str
    ) -> builtins.list[ConnectionStatus]:
        """The async version of `list`."""
        _check_caller(tenant_id, user)
        return await self._database.arun(tenant_id, self._list, tenant_id, user)

    def disconnect(self, connection: str, *, tenant_id: str | None = None, user: str) -> bool:
        """Delete a user's tokens, and revoke them if possible. Return False if there were none."""
        return run_sync(self.adisconnect(connection, tenant_id=tenant_id, user=user))

    async def adisconnect(
        self, connection: str, *, tenant_id: str | None = None, user: str
    ) -> bool:
        """The async version of `disconnect`."""
        _check_caller(tenant_id, user)
        had_any, removed = await self._database.arun(
            tenant_id, self._remove, tenant_id, user, connection
        )
        await self._revoke(removed, out_of_reach=set())
        return had_any

    def disconnect_all(self, *, tenant_id: str | None, user: Users = _ALL_USERS) -> int:
        """Disconnect a tenant, or one `user` of it, from every service. Return how many ended.

        Call it before `ledger.erase`, which deletes tokens but cannot revoke them.
        """
        return run_sync(self.adisconnect_all(tenant_id=tenant_id, user=user))

    async def adisconnect_all(self, *, tenant_id: str | None, user: Users = _ALL_USERS) -> int:
        """The async version of `disconnect_all`."""
        one_tenant(tenant_id)
        total, out_of_reach = 0, set[tuple[str, str | None]]()
        while True:
            count, removed = await self._database.arun(
                tenant_id, self._remove_some, tenant_id, user
            )
            if not count:
                return total
            total += count
            await self._revoke(removed, out_of_reach)

    async def _revoke(
        self, removed: Sequence[tuple[Account, Grant]], out_of_reach: set[tuple[str, str | None]]
    ) -> None:
        """Revoke deleted grants. After an outage, that provider is not waited for again."""

        async def revoke(account: Account, grant: Grant) -> None:
            provider = (account.name, account.resource)
            try:
                if provider in out_of_reach:
                    raise ciel.ToolUnavailable("Its provider has just failed to answer.")
                work = functools.partial(_revoke_at_provider, account, grant)
                await self._store.background.run((account.tenant_id, account.name), work)
            except ciel.ToolError as error:
                if isinstance(error, ciel.ToolUnavailable):
                    out_of_reach.add(provider)
                message = "A token of %r for the user %r was deleted, but could not be revoked. %s"
                _log.warning(message, account.name, account.user, error)

        await asyncio.gather(*(revoke(account, grant) for account, grant in removed))

    def rotate_key(self) -> int:
        """Encrypt all tenants' tokens under the first of `token_keys`. Returns how many changed.

        If some are under a key that is not given, it raises `ciel.ConfigError` after the others.
        """
        return run_sync(self.arotate_key())

    async def arotate_key(self) -> int:
        """The async version of `rotate_key`."""
        self._check_setup()
        pages, changed, unreadable = self._store.rotate(), 0, 0
        while page := await self._database.arun(ALL_TENANTS, lambda: next(pages, None)):
            changed, unreadable = changed + page[0], unreadable + page[1]
        await self._database.arun(ALL_TENANTS, self._database.empty_log)
        if unreadable:
            raise ciel.ConfigError(
                f"Encrypted anew: {changed}. Under a key that is not given: {unreadable}. Put the "
                "older key after the new one. If it is lost, those users must sign in again."
            )
        return changed

    def _check_setup(self) -> None:
        check_installed()
        self._store.keys.check()

    def _account(
        self, tenant_id: str | None, user: str, name: str, resource: str | None
    ) -> Account | None:
        """Return the account, if the config as it is now lets a user sign in to it."""
        with contextlib.suppress(ciel.ToolError):
            account = account_of(self._tables, tenant_id, user, name, resource)
            return account if account and account.table.is_for_users else None
        return None

    # Operations

    def _asked_for(
        self,
        name: str,
        resource: str | None,
        tenant_id: str | None,
        user: str,
        sign_in_id: str | None,
    ) -> tuple[Account, Sequence[str]]:
        """Return the account that is meant, and the challenges of the calls that wait for it."""
        with self._database.read() as tx:
            waiting = _sign_ins.waiting(tx, tenant_id, user, name)
            earlier = [row for row in _grants_of(tx, tenant_id, user) if row.connection == name]
        named = [row for row in waiting if sign_in_id in (None, row.id)]
        if sign_in_id is not None and not named:
            raise SignInError("You have no such sign-in, or it no longer waits.", kind="unknown")
        if named and resource is None:
            resource = named[-1].token_request["resource"]
        elif earlier and resource is None and not self._account(tenant_id, user, name, None):
            resource = earlier[-1].resource
        account = account_of(self._tables, tenant_id, user, name, resource)
        if account is None or not account.table.is_for_users:
            raise SignInError(self._why_no_sign_in(name), kind="unknown")
        requests = [row.token_request for row in waiting]
        same = [
            r for r in requests if self._account(tenant_id, user, name, r["resource"]) == account
        ]
        return account, [request["challenge"] for request in same if request["challenge"]]

    def _why_no_sign_in(self, name: str) -> str:
        if name not in self._tables:
            return f"There is no connection {name!r:.80}.{did_you_mean(name, self._tables)}"
        if self._tables[name].is_for_users:
            return f"The connection {name!r} can be signed in to once a tool has asked for it."
        return f"The connection {name!r} uses client credentials, so nobody signs in to it."

    def _list(self, tenant_id: str | None, user: str) -> builtins.list[ConnectionStatus]:
        with self._database.read() as tx:
            rows, waiting = _grants_of(tx, tenant_id, user), _sign_ins.waiting(tx, tenant_id, user)
        possible: builtins.list[tuple[str, str | None]] = [(name, None) for name in self._tables]
        possible += [(row.connection, row.token_request["resource"]) for row in waiting]
        found = {}
        for name, resource in possible:
            if account := self._account(tenant_id, user, name, resource):
                found[name] = _status(name, account.resource, account.table.scopes)
        for row in rows:
            account, grant = self._read(tx, row)
            if account and grant and (grant.refresh_token or not grant.has_expired):
                found[account.name] = _status(account.name, account.resource, grant.scopes, grant)
            else:  # It is listed all the same, so that its user can delete it.
                found.setdefault(row.connection, _status(row.connection, row.resource, ()))
        return [found[name] for name in sorted(found)]

    def _remove(
        self, tenant_id: str | None, user: str, name: str
    ) -> tuple[bool, Sequence[tuple[Account, Grant]]]:
        """Return whether there were any grants, and those that can be revoked."""

        def delete(table: sa.Table) -> sa.Delete:
            own = (owned_by(table, tenant_id), table.c.user == user, table.c.connection == name)
            return table.delete().where(*own)

        with self._database.write(*_sign_ins.lock_of(tenant_id, user, name)) as tx:
            tx.sql.execute(delete(authorizations))
            rows = tx.sql.execute(delete(grants).returning(grants)).all()
        return bool(rows), self._readable(tx, rows)

    def _remove_some(
        self, tenant_id: str | None, user: Users
    ) -> tuple[int, Sequence[tuple[Account, Grant]]]:
        """Delete a few grants. Return how many, and those that can be revoked."""
        own = (owned_by(grants, tenant_id), of_user(grants, user))
        with self._database.write() as tx:
            ids = tx.sql.scalars(sa.select(grants.c.id).where(*own).limit(_REVOKED_AT_ONCE)).all()
            if ids:
                self._check_setup()  # Without a key, they would be gone and could not be revoked.
            delete = grants.delete().where(*own, grants.c.id.in_(ids))
            rows = tx.sql.execute(delete.returning(grants)).all()
        return len(rows), self._readable(tx, rows)

    def _readable(
        self, tx: Transaction, rows: Sequence[sa.Row[Any]]
    ) -> Sequence[tuple[Account, Grant]]:
        read = [self._read(tx, row) for row in rows]
        return [(account, grant) for account, grant in read if account and grant]

    def _read(self, tx: Transaction, row: sa.Row[Any]) -> tuple[Account | None, Grant | None]:
        with contextlib.suppress(ciel.ToolError):
            account = account_of(
                self._tables, row.tenant_id, row.user, row.connection, row.resource
            )
            if account and account.id == row.id:
                return account, self._store.grant_in(tx, row, account)
        return None, None


async def _revoke_at_provider(account: Account, grant: Grant) -> None:
    from ciel_ledger._connections.authorization import revoke

    await revoke(account, grant)


def _grants_of(tx: Transaction, tenant_id: str | None, user: str) -> Sequence[sa.Row[Any]]:
    query = grants.select().where(owned_by(grants, tenant_id), grants.c.user == user)
    return tx.sql.execute(query.order_by(grants.c.signed_in_at)).all()


def _status(
    name: str, resource: str | None, scopes: tuple[str, ...], grant: Grant | None = None
) -> ConnectionStatus:
    return ConnectionStatus(
        name=name,
        connected=grant is not None,
        scopes=scopes,
        resource=resource,
        signed_in_at=grant.signed_in_at if grant else None,
    )


def _check_caller(tenant_id: object, user: object) -> None:
    one_tenant(tenant_id)
    _sign_ins.check_user(user)


def _read_query(query: str | Mapping[str, str]) -> dict[str, str]:
    """Return the fields of a callback. One that is too long or ambiguous has none."""
    pairs: Sequence[tuple[str, Any]]
    if isinstance(query, Mapping):
        pairs = query.multi_items() if hasattr(query, "multi_items") else [*query.items()]
    elif not isinstance(query, str):
        raise TypeError(f"query is the callback's URL or parameters, not a {type(query).__name__}.")
    elif len(text := query.strip()) > _LONGEST_QUERY:
        return {}
    else:
        with contextlib.suppress(ValueError):
            text = urlsplit(text).query if text.startswith(("http", "/", "?")) else text
        pairs = parse_qsl(text)
    own = [(name, value) for name, value in pairs if name in _FIELDS]
    is_text = all(isinstance(value, str) for _, value in own)
    if not is_text or len(dict(own)) < len(own) or len(str(own)) > _LONGEST_QUERY:
        return {}
    return {name: value.encode(errors="replace").decode() for name, value in own}


@contextlib.contextmanager
def _as_sign_in_errors(note: str | None) -> Iterator[None]:
    try:
        yield
    except ciel.ToolUnavailable as error:
        raise SignInError(str(error), kind="unavailable", note=note) from None
    except ciel.ToolError as error:
        raise SignInError(str(error), kind="failed", note=note) from None
