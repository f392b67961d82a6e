"""Whose tokens are meant, where they come from, and what a provider has issued."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import attrs

import ciel
from ciel_ledger._connections.settings import ConnectionTable, Tables
from ciel_ledger._tables import hashed


@attrs.frozen
class Account:
    """One user's account at one service. With client credentials, it has no user."""

    tenant_id: str | None
    user: str | None
    name: str
    resource: str | None
    table: ConnectionTable = attrs.field(repr=False)

    @property
    def id(self) -> str:
        return hashed(self.user, self.name, self.resource)


def account_of(
    tables: Tables, tenant_id: str | None, user: str | None, name: str, resource: str | None
) -> Account | None:
    """Return the account, or None if nothing says where its user would sign in."""
    table = tables.get(name)
    if table is None:
        return Account(tenant_id, user, name, resource, ConnectionTable()) if resource else None
    if resource and table.resource and resource.rstrip("/") != table.resource.rstrip("/"):
        raise ciel.ToolError(
            f"The connection {name!r} is for another server than this one. Correct or remove the "
            "resource in its table."
        )
    resource = table.resource or resource
    if not (resource or table.token_url):
        return None
    return Account(tenant_id, user if table.is_for_users else None, name, resource, table)


@attrs.frozen(kw_only=True)
class Provider:
    """The endpoints of a provider, and Ciel's client there. It is part of the stored format.

    Attributes:
        client_secret: It is set only for a client that Ciel has registered. The config has others.
        registration: The id of that client's row.
        public_only: It is None for endpoints from the config, which may be at any address.
    """

    token_url: str
    authorize_url: str | None
    revocation_url: str | None
    issuer: str | None
    sends_issuer: bool = False
    resource: str | None
    public_only: bool | None = None
    client_id: str
    auth_method: str
    client_secret: str | None = attrs.field(default=None, repr=False)
    registration: str | None = None


@attrs.frozen(kw_only=True)
class Tokens:
    """A provider's answer. `scopes` is None if it has not said what it granted."""

    access_token: str = attrs.field(repr=False)
    refresh_token: str | None = attrs.field(repr=False)
    seconds: float | None
    scopes: tuple[str, ...] | None


@attrs.frozen(kw_only=True)
class Grant:
    """An account's stored tokens, as they were at `read_at` by the database's clock."""

    access_token: str = attrs.field(repr=False)
    refresh_token: str | None = attrs.field(repr=False)
    provider: Provider
    asked_scopes: tuple[str, ...]
    scopes: tuple[str, ...]
    stamp: str
    signed_in_at: datetime
    refresh_at: datetime | None
    expires_at: datetime | None
    read_at: datetime

    @property
    def is_fresh(self) -> bool:
        return self.refresh_at is None or self.read_at < self.refresh_at

    @property
    def has_expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= self.read_at


def secrets_of(tokens: Tokens, provider: Provider, asked: tuple[str, ...]) -> dict[str, Any]:
    """Return the part of a grant that is encrypted."""
    return {
        "access_token": tokens.access_token,
        "refresh_token": tokens.refresh_token,
        "provider": attrs.asdict(provider),
        "asked_scopes": asked,
    }
