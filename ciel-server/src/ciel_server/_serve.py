"""Serving the app on an address, with a sign-in link if no tokens are set up."""

import hmac
import secrets
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import ciel
from ciel.runtime import did_you_mean
from ciel_bridges.serving import BearerTokens, is_loopback, serve_asgi
from ciel_server._access import APPROVER, AUDITOR, SELF
from ciel_server._app import App, Authenticate, Restore, app
from ciel_server._http.authentication import TokenSignIn
from ciel_server._refusals import log
from ciel_server._service import ledger_of
from ciel_server._settings import Settings

LOCAL_USER = "local"
_TENANTS_CHECKED = 20


def serve(
    agent: ciel.Agent,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    authenticate: Authenticate | None = None,
    restore: Restore | None = None,
    temporal: Any = None,
    tenant_id: str | None = None,
    user: str | None = None,
    roles: Iterable[str] | None = None,
) -> None:
    """Serve `app` until SIGTERM or Ctrl-C, and then drain. The address goes to standard error.

    Without `authenticate` and tokens it serves only loopback, and prints a link that signs in as
    `tenant_id`, `user` and `roles`. By default, that user may decide and audit everything.
    """
    ledger_of(agent)
    settings, link = agent.toolbox.config.read("server", Settings), ""
    if authenticate is not None or BearerTokens(agent.toolbox).are_set_up:
        if tenant_id is not None or user is not None or roles:
            raise ciel.ConfigError(
                "Authentication is set up, so each request names its own tenant, user and roles. "
                "Name none of them here."
            )
        served = app(agent, authenticate=authenticate, restore=restore, temporal=temporal)
    elif not is_loopback(host):
        raise ciel.ConfigError(
            f"Without authentication, the server does not listen on {host!r}. "
            "Add [[mcp.tokens]] to the config, or serve on 127.0.0.1."
        )
    else:
        agent.toolbox.all_tools(tenant_id=tenant_id)  # A wrong tenant stops the start.
        named = {role for listed in settings.approvers.values() for role in listed} - {SELF}
        roles = {APPROVER, AUDITOR, *named} if roles is None else roles
        caller = ciel.Caller(tenant_id, user=user or LOCAL_USER, roles=roles)
        token = secrets.token_hex(24)
        served = App(agent, _only(token, caller), restore, temporal)
        link = f"/sign-in?token={token}"
    _warn_of_unmatched_rules(agent.toolbox, settings)

    def announce(url: str) -> None:
        how = f"\nSign in with this link:\n\n    {url}{link}\n" if link else ""
        print(f"Serving the console at {url}/{how}", file=sys.stderr, flush=True)

    serve_asgi(served, host=host, port=port, on_listening=announce)


def _only(token: str, caller: ciel.Caller) -> TokenSignIn:
    async def verify(given: str) -> ciel.Caller | None:
        is_right = hmac.compare_digest(given.encode(errors="replace"), token.encode())
        return caller if is_right else None

    return TokenSignIn(verify)


def _warn_of_unmatched_rules(toolbox: ciel.Toolbox, settings: Settings) -> None:
    """A misspelt name would leave its tool to the default role, without a sign."""
    tenants: list[str | None] = [*toolbox.config.tenants] or [None]
    has_unlisted_tenants = "*" in tenants or toolbox.plugins.ask("ciel_tenant_source")
    if not settings.approvers or has_unlisted_tenants or len(tenants) > _TENANTS_CHECKED:
        return
    names = {tool.name for id in tenants for tool in toolbox.all_tools(tenant_id=id)}
    if any(name.startswith("connect_") for name in names):  # Some tools are each user's own.
        return
    for pattern in settings.approvers:
        if pattern not in names and not any(fnmatchcase(name, pattern) for name in names):
            hint = did_you_mean(pattern, names)
            log.warning("%r in [server.approvers] matches no tool.%s", pattern, hint)
