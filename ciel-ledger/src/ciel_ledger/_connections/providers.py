"""Finding an account's provider: in the config, or by discovery and registration."""

from __future__ import annotations

import time

import attrs

import ciel
from ciel_ledger._connections import discovery
from ciel_ledger._connections.accounts import Account, Provider
from ciel_ledger._connections.discovery import SECRET_METHODS, AuthorizationServer, RegisteredClient
from ciel_ledger._connections.settings import ConnectionTable
from ciel_ledger._connections.store import TokenStore
from ciel_ledger._tables import hashed

_SECRET_MARGIN_SECONDS = 3600


async def find_provider(
    store: TokenStore, account: Account, challenge: str | None, redirect_uri: str = ""
) -> tuple[Provider, tuple[str, ...]]:
    """Return the provider, and the scopes to ask it for."""
    table = account.table
    if table.token_url:
        return configured(account), table.scopes
    assert account.resource
    server = await discovery.discover(account.resource, challenge, for_user=table.is_for_users)
    if table.issuer and table.issuer.rstrip("/") != server.issuer.rstrip("/"):
        raise ciel.ToolError(
            f"The server of {account.name!r} names the issuer {server.issuer!r}, which is not the "
            "one in the config."
        )
    registration = None
    if table.client_id:
        client = RegisteredClient(
            client_id=table.client_id,
            client_secret=None,
            auth_method=_auth_method(table, server.auth_methods),
        )
    elif table.client_metadata_url and server.accepts_client_metadata_url:
        client = RegisteredClient(
            client_id=table.client_metadata_url, client_secret=None, auth_method="none"
        )
    else:
        registration = hashed(account.name, server.issuer, server.token_url, redirect_uri)
        client = await _registered(store, account.tenant_id, registration, server, redirect_uri)
    provider = Provider(
        token_url=server.token_url,
        authorize_url=server.authorize_url,
        revocation_url=server.revocation_url,
        issuer=server.issuer,
        sends_issuer=server.sends_issuer,
        resource=server.resource,
        public_only=server.public_only,
        client_id=client.client_id,
        client_secret=client.client_secret,
        auth_method=client.auth_method,
        registration=registration,
    )
    return provider, table.scopes or server.scopes


def configured(account: Account) -> Provider:
    table = account.table
    assert table.token_url
    assert table.client_id
    return Provider(
        token_url=table.token_url,
        authorize_url=table.authorize_url,
        revocation_url=table.revocation_url,
        issuer=table.issuer,
        resource=account.resource,
        client_id=table.client_id,
        auth_method=_auth_method(table, SECRET_METHODS),
    )


def current(account: Account, stored: Provider) -> Provider:
    """Return where a grant's tokens may be sent. A discovered provider is never found anew."""
    return configured(account) if account.table.token_url else stored


async def forget_client(store: TokenStore, account: Account, provider: Provider) -> None:
    """The provider no longer knows a client that Ciel registered, so the next sign-in registers."""
    if id := provider.registration:
        tenant_id = account.tenant_id
        await store.database.arun(tenant_id, store.set_registration, tenant_id, id, None)


def _auth_method(table: ConnectionTable, offered: tuple[str, ...]) -> str:
    if not table.client_secret:
        return "none"
    usable = [method for method in (*SECRET_METHODS, "none") if method in offered]
    return table.auth_method or (usable or SECRET_METHODS)[0]


async def _registered(
    store: TokenStore, tenant_id: str | None, id: str, server: AuthorizationServer, uri: str
) -> RegisteredClient:
    if stored := await store.database.arun(tenant_id, store.registration, tenant_id, id):
        client = RegisteredClient(**stored)
        expiry = client.secret_expires_at
        if expiry is None or expiry > time.time() + _SECRET_MARGIN_SECONDS:
            return client
    client = await discovery.register(server, uri)
    await store.database.arun(
        tenant_id, store.set_registration, tenant_id, id, attrs.asdict(client)
    )
    return client
