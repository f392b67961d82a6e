"""Requests to a provider's endpoints, and reading its answers as real providers write them.

An outage raises `ciel.ToolUnavailable`, and a refusal raises `Refused`. No error holds a secret.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import math
import re
from collections.abc import AsyncIterator, Iterable
from typing import Any
from urllib.parse import parse_qsl, quote, quote_plus, urlencode

import httpx2
from authlib.common.urls import add_params_to_uri
from authlib.oauth2.auth import ClientAuth
from authlib.oauth2.rfc7523 import PrivateKeyJWT
from authlib.oauth2.rfc7636 import create_s256_code_challenge

import ciel
from ciel_ledger._connections import discovery
from ciel_ledger._connections.accounts import Account, Provider, Tokens

REQUEST_SECONDS = 20
_LARGEST_ANSWER = 256 * 1024
_LONGEST_LIFE_SECONDS = 10 * 365 * 24 * 3600
_OUTAGES = ("server_error", "temporarily_unavailable", "slow_down", "ratelimited")
_SECRET_FIELDS = ("code", "code_verifier", "refresh_token", "token", "client_assertion")
_HEADERS = {
    "Accept": "application/json",
    "Accept-Encoding": "identity",  # A compressed body could unpack to far more than the limit.
    "Content-Type": "application/x-www-form-urlencoded",
}
# Loading the certificates takes longer than a request.
_tls = functools.cache(httpx2.create_ssl_context)


class Refused(ciel.ToolError):
    """The provider has answered with the OAuth error `code`."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


def authorize_url(
    account: Account,
    provider: Provider,
    *,
    redirect_uri: str,
    scopes: Iterable[str],
    state: str,
    verifier: str,
) -> str:
    assert provider.authorize_url
    query = account.table.authorize_params | _without_empty(
        response_type="code",
        client_id=provider.client_id,
        redirect_uri=redirect_uri,
        scope=" ".join(scopes),
        state=state,
        code_challenge=create_s256_code_challenge(verifier),
        code_challenge_method="S256",
        resource=provider.resource,
    )
    return str(add_params_to_uri(provider.authorize_url, list(query.items())))


async def fetch_tokens(account: Account, provider: Provider, **form: str) -> Tokens:
    sent = account.table.token_params | _without_empty(**form, resource=provider.resource)
    status, fields, hidden = await _post(account, provider, provider.token_url, sent)
    who, token = f"The provider of {account.name!r}", fields.get("access_token")
    # Some providers send their errors with the status 200.
    if 200 <= status < 300 and _is_token(token):
        refresh_token, scope = fields.get("refresh_token"), fields.get("scope")
        scopes = tuple(scope.replace(",", " ").split()) if isinstance(scope, str) else ()
        return Tokens(
            access_token=str(token),
            refresh_token=refresh_token if _is_token(refresh_token) else None,
            seconds=_seconds_in(fields.get("expires_in")),
            scopes=scopes[: discovery.MAX_SCOPES] or None,
        )
    code = fields.get("error")
    if discovery.is_outage(status) or code in _OUTAGES:
        raise ciel.ToolUnavailable(f"{who} is not available: it answered HTTP {status}.")
    if not isinstance(code, str):
        raise Refused(f"{who} answered HTTP {status} without a token. Check its token_url.")
    said = described(code, fields.get("error_description"), hidden)
    advice = " Check client_id, client_secret and auth_method." if code == "invalid_client" else ""
    raise Refused(f"{who} gave no token: {said}.{advice}", code)


async def revoke(account: Account, provider: Provider, access: str, refresh: str | None) -> None:
    """Revoking a refresh token also ends its access tokens (RFC 7009)."""
    if provider.revocation_url is None:
        return
    hint = "refresh_token" if refresh else "access_token"
    form = {"token": refresh or access, "token_type_hint": hint}
    status, _, _ = await _post(account, provider, provider.revocation_url, form)
    if not 200 <= status < 300:
        failure = ciel.ToolUnavailable if discovery.is_outage(status) else Refused
        raise failure(f"The provider of {account.name!r} answered HTTP {status}.")


def described(code: str, description: object, hidden: Iterable[str] = ()) -> str:
    """Return a provider's error as one short line. It may have quoted what it was sent."""
    text = f"{code} ({description})" if isinstance(description, str) and description else code
    for secret in sorted(filter(None, hidden), key=len, reverse=True):
        for spelling in (secret, quote(secret, safe=""), quote_plus(secret)):
            text = text.replace(spelling, "[secret]")
    return "".join(c if c.isprintable() else " " for c in text[:300])


async def _post(
    account: Account, provider: Provider, url: str, form: dict[str, Any]
) -> tuple[int, dict[str, Any], list[str]]:
    """Return the answer's status and fields, and the secrets that were sent."""
    auth = _client_auth(account, provider)
    try:
        _, headers, body = auth.prepare("POST", url, dict(_HEADERS), urlencode(form))
    except Exception:  # The error may quote the key.
        raise Refused(
            f"The private_key of {account.name!r} is no PEM key for "
            f"{account.table.signing_algorithm}. Check it and signing_algorithm."
        ) from None
    hidden = [value for name, value in parse_qsl(body) if name in _SECRET_FIELDS]
    hidden += [auth.client_secret or "", headers.get("Authorization", "").removeprefix("Basic ")]
    answer = bytearray()
    try:
        async with (
            asyncio.timeout(REQUEST_SECONDS),
            _client(provider) as http,
            http.stream("POST", url, headers=headers, content=body) as response,
        ):
            async for chunk in response.aiter_raw():
                answer += chunk
                if len(answer) > _LARGEST_ANSWER:
                    return response.status_code, {}, hidden
    except (httpx2.HTTPError, OSError) as error:  # A timeout is an OSError.
        raise ciel.ToolUnavailable(
            f"The provider of {account.name!r} could not be reached: {type(error).__name__}."
        ) from None
    return response.status_code, _fields_in(answer.decode("utf-8-sig", "replace")), hidden


def _client_auth(account: Account, provider: Provider) -> ClientAuth:
    table = account.table
    if table.private_key:
        audience = provider.issuer or provider.token_url
        sign = PrivateKeyJWT(audience, alg=table.signing_algorithm, expires_in=300)
        return ClientAuth(provider.client_id, table.private_key.get_secret_value(), sign)
    if not table.client_secret:
        return ClientAuth(provider.client_id, provider.client_secret, provider.auth_method)
    secret = table.client_secret.get_secret_value()
    return ClientAuth(provider.client_id, secret, table.auth_method or provider.auth_method)


@contextlib.asynccontextmanager
async def _client(provider: Provider) -> AsyncIterator[httpx2.AsyncClient]:
    """No redirect is followed, since it would take the secrets along."""
    if provider.public_only is None:
        async with httpx2.AsyncClient(timeout=REQUEST_SECONDS, verify=_tls()) as http:
            yield http
    else:
        async with discovery.transport_for(provider.public_only) as transport:
            yield httpx2.AsyncClient(transport=transport, timeout=REQUEST_SECONDS, trust_env=False)


def _fields_in(text: str) -> dict[str, Any]:
    """The content type is not to be trusted, and some providers answer with a form."""
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError):
        return dict(parse_qsl(text.strip()))
    return fields if isinstance(fields, dict) else {}


def _is_token(value: object) -> bool:
    """A token goes into a header, so it must be one line of ASCII."""
    return isinstance(value, str) and re.fullmatch(r"[!-~]([ -~]*[!-~])?", value) is not None


def _seconds_in(value: Any) -> float | None:
    """Some providers send the number as text, and some send 0 for a token that never expires."""
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    is_time = math.isfinite(seconds) and seconds > 0 and value is not True
    return min(seconds, _LONGEST_LIFE_SECONDS) if is_time else None


def _without_empty(**fields: str | None) -> dict[str, str]:
    return {name: value for name, value in fields.items() if value}
