"""Renewing an access token. The rules:

1. Only the holder of a grant's lease refreshes it. The others wait, and use what it has stored.
2. The lease is a row's value, not a lock. It lapses a few seconds after its holder has died.
3. An outage changes nothing, and the old token serves for as long as it is valid.
4. Only the provider's word that a grant has ended removes it.
5. A refresh cannot widen a grant, so a token with too few scopes leads to a new sign-in.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import Callable
from datetime import datetime
from typing import TypeVar

import attrs

import ciel
from ciel_ledger._connections import discovery, oauth, providers
from ciel_ledger._connections.accounts import Account, Grant
from ciel_ledger._connections.store import TokenStore
from ciel_ledger._deadlines import Operation
from ciel_ledger._leases import LOOKS, RETRY_SECONDS
from ciel_ledger._values import LedgerError

T = TypeVar("T")

_WAIT_FOR_LEASE_SECONDS = 30
_KEEP_TRYING_SECONDS = 120
# The standard's word, and those of GitHub and Slack.
_ENDED = ("invalid_grant", "bad_refresh_token", "invalid_refresh_token", "token_revoked")
_log = logging.getLogger("ciel.ledger")


async def renew(
    store: TokenStore,
    account: Account,
    grant: Grant | None,
    is_rejected: bool,
    challenge: str | None,
) -> str | None:
    """Return a token in place of a stale or refused one, or None if the user must sign in."""
    more_scopes: tuple[str, ...] = ()
    if grant and discovery.needs_more_scope(challenge):
        more_scopes = discovery.challenge_scopes(challenge)
        if {*grant.asked_scopes, *grant.scopes}.issuperset(more_scopes):
            raise ciel.ToolError(
                f"The service says that the account at {account.name!r} has too few rights, "
                "although it was asked for every scope that the service names."
            )
        if account.table.is_for_users:
            return None
    try:
        if not account.table.is_for_users:
            asked = (*(grant.asked_scopes if grant else ()), *more_scopes)
            return await _fetch_for_client(store, account, asked, challenge)
        assert grant
        if grant.refresh_token:
            return await _refresh_once(store, account, grant)
    except ciel.ToolUnavailable:
        if grant is None or is_rejected or not await _is_valid(store, account, grant):
            raise
        return grant.access_token
    if not is_rejected and not grant.has_expired:
        return grant.access_token
    await store.database.arun(account.tenant_id, store.remove, account, grant)
    return None


async def _is_valid(store: TokenStore, account: Account, grant: Grant) -> bool:
    now, _ = await store.database.arun(account.tenant_id, store.read, account)
    return now is not None and now.stamp == grant.stamp and not now.has_expired


async def _fetch_for_client(
    store: TokenStore, account: Account, earlier: tuple[str, ...], challenge: str | None
) -> str:
    """Client credentials use nothing up, so they need no lease."""
    provider, scopes = await providers.find_provider(store, account, challenge)
    scopes = tuple(dict.fromkeys([*scopes, *earlier]))
    tokens = await oauth.fetch_tokens(
        account, provider, grant_type="client_credentials", scope=" ".join(scopes)
    )
    await store.database.arun(account.tenant_id, store.add, account, tokens, provider, scopes)
    return tokens.access_token


async def _refresh_once(store: TokenStore, account: Account, grant: Grant) -> str | None:
    lease = secrets.token_hex(16)
    if await _take_lease(store, account, grant, lease):
        longest = oauth.REQUEST_SECONDS + 2 * _KEEP_TRYING_SECONDS
        store.leases.keep(lease, longest, asyncio.get_running_loop())
        try:
            if not await _refresh(store, account, grant):
                return None
        finally:
            store.leases.drop(lease)
            with contextlib.suppress(LedgerError):  # It then lapses.
                await store.database.arun(account.tenant_id, store.release_lease, lease)
    latest, _ = await store.database.arun(account.tenant_id, store.read, account)
    return latest.access_token if latest else None


async def _take_lease(store: TokenStore, account: Account, grant: Grant, lease: str) -> bool:
    """Wait for the lease. Return False if the grant has changed, so that none is needed."""
    run = functools.partial(store.database.arun, account.tenant_id)
    lapsed: datetime | None = None
    looks, until = 0, time.monotonic() + _WAIT_FOR_LEASE_SECONDS
    while time.monotonic() < until:
        earlier, dead_since = lapsed, lapsed if looks >= LOOKS else None
        is_taken, lapsed = await run(store.take_lease, account, grant, lease, dead_since)
        if is_taken:
            return True
        if (await run(store.read, account))[1] != grant.stamp:
            return False
        looks = looks + 1 if lapsed and lapsed == earlier else 1
        await asyncio.sleep(RETRY_SECONDS)
    raise ciel.ToolUnavailable(f"Another process is still refreshing a token of {account.name!r}.")


async def _refresh(store: TokenStore, account: Account, grant: Grant) -> bool:
    """Refresh and store a grant. Return False if the provider will not refresh it."""
    assert grant.refresh_token
    provider, tenant_id = providers.current(account, grant.provider), account.tenant_id
    try:
        tokens = await oauth.fetch_tokens(
            account, provider, grant_type="refresh_token", refresh_token=grant.refresh_token
        )
    except oauth.Refused as refusal:
        if refusal.code == "invalid_client" and provider.registration:
            await providers.forget_client(store, account, provider)
        elif refusal.code == "unauthorized_client":
            # Gitea says this of a used token. It may also be a mistake in the config, so the
            # grant is kept.
            _log.warning("%s Its user must sign in again.", refusal)
            return False
        elif refusal.code not in _ENDED:
            raise
        await store.database.arun(tenant_id, store.remove, account, grant)
        return True
    tokens = attrs.evolve(tokens, refresh_token=tokens.refresh_token or grant.refresh_token)
    if not await keep_trying(store, account, lambda: store.replace(account, grant, tokens)):
        with contextlib.suppress(ciel.ToolError):  # The user has disconnected meanwhile.
            await oauth.revoke(account, provider, tokens.access_token, tokens.refresh_token)
    return True


async def keep_trying(store: TokenStore, account: Account, write: Callable[[], T]) -> T:
    """Store tokens that the provider will not give again, through a short outage of the database.

    It writes in this thread, since Python may start no worker while the process exits.
    """
    database, until = store.database, time.monotonic() + _KEEP_TRYING_SECONDS
    while True:
        try:
            return database.perform(Operation(account.tenant_id, database.timeout), write)
        except LedgerError:
            if time.monotonic() > until:
                _log.error(
                    "The ledger has refused new tokens of %r, so they are lost.", account.name
                )
                raise
        await asyncio.sleep(RETRY_SECONDS)
