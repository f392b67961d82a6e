"""Authenticating the requests of the HTTP server. Whatever goes wrong here refuses the request."""

import attrs
from mcp.server.transport_security import TransportSecurityMiddleware, TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

import ciel
from ciel_bridges._serve.network import is_loopback
from ciel_bridges._serve.tokens import BearerTokens

_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Authenticator:
    """Finds a request's caller by its token. Without verifiers, it admits only this machine."""

    def __init__(self, toolbox: ciel.Toolbox, local_caller: ciel.Caller) -> None:
        self._tokens = BearerTokens(toolbox)
        self._local_caller = local_caller
        self.has_authentication = self._tokens.are_set_up
        tenant_id, user, roles = local_caller.tenant_id, local_caller.user, local_caller.roles
        if self.has_authentication and (tenant_id is not None or user is not None or roles):
            raise ciel.ConfigError(
                "Tokens are set up, so each request's token names its tenant, user and roles. "
                "Name none of them here."
            )
        if not self.has_authentication and tenant_id is None and toolbox.config.tenants:
            raise ciel.ConfigError(
                "Tenants are declared. Give each a token under [[mcp.tokens]], or name the one "
                "tenant to serve to this machine."
            )

    def origin_check(self, allowed_origins: list[str]) -> TransportSecurityMiddleware:
        """Return the check that keeps foreign web pages out. With tokens, any `Host` will do."""
        hosts = [host + port for host in ("127.0.0.1", "localhost", "[::1]") for port in ("", ":*")]
        local_origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts]
        rules = TransportSecuritySettings(
            allowed_hosts=hosts,
            allowed_origins=[*local_origins, *allowed_origins],
            validate_host=not self.has_authentication,
        )
        return TransportSecurityMiddleware(rules)

    async def authenticate(self, scope: Scope) -> ciel.Caller | Response:
        """Return a request's caller, or the refusal to send."""
        headers = Headers(scope=scope)
        if self.has_authentication:
            return await self._caller_of_token(headers.getlist("authorization"))
        peer, _ = scope.get("client") or ("", 0)
        if is_loopback(peer) and not any(name in headers for name in _PROXY_HEADERS):
            return self._local_caller
        return _refusal(403, "This server has no tokens set up, so it serves its own machine only.")

    async def _caller_of_token(self, credentials: list[str]) -> ciel.Caller | Response:
        if (token := self._tokens.in_header(credentials)) is None:
            return _refusal(401, "Send the header Authorization: Bearer TOKEN.", 'realm="mcp"')
        try:
            caller = await self._tokens.verify(token)
        except ciel.PluginError:
            return _refusal(503, "The token could not be checked. Try again later.")
        if caller is None:
            return _refusal(401, "The token is not valid.", 'error="invalid_token"')
        if caller.deps is None:
            return attrs.evolve(caller, deps=self._local_caller.deps)
        return caller


def _refusal(status: int, reason: str, challenge: str = "") -> Response:
    headers = {"WWW-Authenticate": f"Bearer {challenge}"} if challenge else None
    return JSONResponse({"error": reason}, status, headers)
