"""Whose a bearer token is."""

import hashlib
import re
from collections.abc import Callable
from typing import Any

import attrs
import pydantic

import ciel
from ciel_bridges._tables import Table, read, suggestion

SHORTEST_TOKEN = 16

Verifier = Callable[[str], Any]

_optional_text = attrs.validators.optional(attrs.validators.instance_of(str))


@attrs.frozen
class Caller:
    """Who holds a token. A verifier returns one, or None to refuse the token."""

    tenant_id: str | None = attrs.field(validator=_optional_text)
    user: str | None = attrs.field(default=None, kw_only=True, validator=_optional_text)


class _Entry(Table):
    token: pydantic.SecretStr
    tenant: str | None = None
    user: str | None = None


def verifiers_of(toolbox: ciel.Toolbox) -> list[Verifier]:
    """The verifier of `[[mcp.tokens]]` if the config has that, and then those of plugins."""
    entries = toolbox.config.section("mcp").get("tokens")
    static = [] if entries is None else [_static_verifier(entries, toolbox)]
    return [*static, *toolbox.plugins.ask("ciel_token_verifier")]


def _static_verifier(entries: object, toolbox: ciel.Toolbox) -> Verifier:
    config = toolbox.config
    admits_others = "*" in config.tenants or toolbox.plugins.ask("ciel_tenant_source")
    if not isinstance(entries, list):
        raise config.error("write each token under [[mcp.tokens]].", "mcp", "tokens")
    callers: dict[bytes, Caller] = {}
    for number, written in enumerate(entries, 1):

        def blame(problem: str, *keys: str, number: int = number) -> Exception:
            return config.error(": ".join([f"entry {number}", *keys, problem]), "mcp", "tokens")

        entry = read(_Entry, written, blame)
        token = entry.token.get_secret_value().strip()
        if len(token) < SHORTEST_TOKEN or not re.fullmatch(r"[!-~]+", token):
            raise blame(
                f"a token is at least {SHORTEST_TOKEN} ASCII characters, without spaces. "
                "Make one with: openssl rand -hex 24"
            )
        if _digest(token) in callers:
            raise blame("an earlier entry has the same token. Give each its own.")
        if config.tenants and not entry.tenant:
            raise blame("tenants are declared, so set tenant to say whose token it is.")
        if config.tenants and not admits_others and entry.tenant not in config.tenants:
            hint = suggestion(str(entry.tenant), list(config.tenants))
            raise blame(f"there is no such tenant. {hint}", "tenant")
        callers[_digest(token)] = Caller(entry.tenant, user=entry.user)

    async def verify(token: str) -> Caller | None:
        return callers.get(_digest(token))

    return verify


def _digest(token: str) -> bytes:
    """Digests are compared, so the time of a look-up says nothing about any token."""
    return hashlib.sha256(token.encode()).digest()
