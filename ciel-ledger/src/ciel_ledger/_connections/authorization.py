"""The authorization code flow with PKCE, from the link to the stored tokens. The rules:

1. A state belongs to one tenant, user and connection. It works once, and for a short time.
2. The code goes only to the provider that the link was made for, and only if `iss` agrees.
3. A new sign-in keeps the scopes of the earlier one, and adds those that waiting calls lack.
"""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ciel_ledger._connections import discovery, oauth, providers
from ciel_ledger._connections.accounts import Account, Grant, Provider
from ciel_ledger._connections.refresh import keep_trying
from ciel_ledger._connections.store import TokenStore
from ciel_ledger._values import FinishedSignIn, SignInError


async def begin(
    store: TokenStore,
    account: Account,
    challenges: Sequence[str],
    redirect_uri: str,
    note: str | None,
) -> str:
    latest = challenges[-1] if challenges else None
    provider, scopes = await providers.find_provider(store, account, latest, redirect_uri)
    grant, _ = await store.database.arun(account.tenant_id, store.read, account)
    earlier = grant.asked_scopes if grant and grant.provider.issuer == provider.issuer else ()
    lacking = [
        scope
        for challenge in filter(discovery.needs_more_scope, challenges)
        for scope in discovery.challenge_scopes(challenge)
    ]
    scopes = tuple(dict.fromkeys([*earlier, *scopes, *lacking]))[: discovery.MAX_SCOPES]
    state, verifier = secrets.token_urlsafe(32), secrets.token_urlsafe(64)
    begun = {
        "resource": account.resource,
        "binding": account.table.binding,
        "provider": attrs.asdict(provider),
        "redirect_uri": redirect_uri,
        "scopes": scopes,
        "verifier": verifier,
        "note": note,
    }
    await store.database.arun(account.tenant_id, store.add_authorization, account, state, begun)
    return oauth.authorize_url(
        account, provider, redirect_uri=redirect_uri, scopes=scopes, state=state, verifier=verifier
    )


async def finish(
    store: TokenStore, account: Account, begun: Mapping[str, Any], query: Mapping[str, str]
) -> FinishedSignIn:
    provider, name, note = Provider(**begun["provider"]), account.name, begun["note"]
    if refusal := _refusal(provider, query):
        message = f"The sign-in to {name!r} was not completed: {refusal}."
        raise SignInError(message, kind="refused", note=note)
    try:
        tokens = await oauth.fetch_tokens(
            account,
            provider,
            grant_type="authorization_code",
            code=query["code"],
            redirect_uri=begun["redirect_uri"],
            code_verifier=begun["verifier"],
        )
    except oauth.Refused as error:
        if error.code == "invalid_client":
            await providers.forget_client(store, account, provider)
        raise
    scopes = tuple(begun["scopes"])
    completed = await keep_trying(
        store, account, lambda: store.add(account, tokens, provider, scopes)
    )
    return FinishedSignIn(note=note, completed=tuple(completed))


def _refusal(provider: Provider, query: Mapping[str, str]) -> str | None:
    """Another issuer's error is not shown, since anyone could have written it (RFC 9207)."""
    issuer = query.get("iss")
    if issuer is None and provider.sends_issuer:
        return "the answer does not name its issuer"
    if issuer is not None and provider.issuer not in (None, issuer):
        return "the answer is from another issuer"
    if "error" in query:
        return (
            f"the provider said {oauth.described(query['error'], query.get('error_description'))}"
        )
    return None if query.get("code") else "the answer has no code"


async def revoke(account: Account, grant: Grant) -> None:
    provider = providers.current(account, grant.provider)
    await oauth.revoke(account, provider, grant.access_token, grant.refresh_token)
