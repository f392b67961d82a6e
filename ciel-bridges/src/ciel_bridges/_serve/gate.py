"""Who may speak to the HTTP server, and as whom. Whatever goes wrong here, the answer is no."""

import asyncio
import inspect
import ipaddress
import logging

from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Scope

import ciel
from ciel_bridges._serve.tokens import Caller, verifiers_of

VERIFIER_SECONDS = 10
_PROXY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")

_log = logging.getLogger("ciel")


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class Gate:
    """With verifiers, the token names the caller. Without, only this machine gets in."""

    def __init__(self, toolbox: ciel.Toolbox, tenant_id: str | None) -> None:
        self._verifiers = verifiers_of(toolbox)
        self._local_caller = Caller(tenant_id)
        self.has_authentication = bool(self._verifiers)
        if self.has_authentication and tenant_id is not None:
            raise ciel.ConfigError(
                "Tokens are set up, so each request's token names its tenant. Name none here."
            )
        if not self.has_authentication and tenant_id is None and toolbox.config.tenants:
            raise ciel.ConfigError(
                "Tenants are declared. Give each a token under [[mcp.tokens]], or name the one "
                "tenant to serve to this machine."
            )

    def host_rules(self) -> TransportSecuritySettings | None:
        """Keeps out web pages, which can reach a local port but cannot know a token."""
        if self.has_authentication:
            return None
        hosts = [host + port for host in ("127.0.0.1", "localhost", "[::1]") for port in ("", ":*")]
        origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts]
        return TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)

    async def admit(self, scope: Scope) -> Caller | Response:
        """The caller, or the refusal to send."""
        headers = Headers(scope=scope)
        if self.has_authentication:
            return await self._holder(headers.getlist("authorization"))
        peer, _ = scope.get("client") or ("", 0)
        if is_loopback(peer) and not any(name in headers for name in _PROXY_HEADERS):
            return self._local_caller
        return _refusal(403, "This server has no tokens set up, so it serves its own machine only.")

    async def _holder(self, credentials: list[str]) -> Caller | Response:
        words = credentials[0].split() if len(credentials) == 1 else []
        if len(words) != 2 or words[0].lower() != "bearer":
            return _refusal(401, "Send the header Authorization: Bearer TOKEN.", 'realm="mcp"')
        try:
            async with asyncio.timeout(VERIFIER_SECONDS):
                caller = await self._verify(words[1])
        except Exception as error:
            # Only its type: the message may quote the token.
            _log.error("A token verifier raised %s.", type(error).__name__)
            return _refusal(503, "The token could not be checked. Try again later.")
        return caller or _refusal(401, "The token is not valid.", 'error="invalid_token"')

    async def _verify(self, token: str) -> Caller | None:
        for verifier in self._verifiers:
            if inspect.iscoroutinefunction(verifier):
                verdict = verifier(token)
            else:
                verdict = await asyncio.to_thread(verifier, token)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
            if isinstance(verdict, Caller):
                return verdict
            if verdict:
                kind = type(verdict).__name__
                _log.error("A token verifier must return a Caller or None, not %s.", kind)
        return None


def _refusal(status: int, reason: str, challenge: str = "") -> Response:
    headers = {"WWW-Authenticate": f"Bearer {challenge}"} if challenge else None
    return JSONResponse({"error": reason}, status, headers)
