"""The routes about the caller and the server: who am I, signing in, tools, and health."""

from starlette.responses import RedirectResponse, Response

import ciel
from ciel.runtime import Tool
from ciel_server._access import is_auditor
from ciel_server._api import shapes
from ciel_server._http.authentication import TokenSignIn
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import Input
from ciel_server._http.protection import base_of
from ciel_server._refusals import Refusal
from ciel_server._service import Service

_OUT_OF_REACH = "It cannot be reached just now."


class Token(Input):
    token: str


class TokenInLink(Input, extra="ignore"):
    token: str = ""


class Nothing(Input):
    pass


async def health(exchange: Exchange) -> shapes.Health:
    """Answer 200 while the ledger answers, and 503 if it does not or the server is draining."""
    if exchange.service.runner.is_draining:
        raise Refusal(503, "The server is stopping.", code="draining")
    if not await exchange.service.watcher.is_healthy():
        raise Refusal(503, "The database is out of reach.")
    return {"status": "ok"}


async def me(exchange: Exchange) -> shapes.Me:
    """Describe the caller."""
    return describe_caller(exchange.service, exchange.caller)


def describe_caller(service: Service, caller: ciel.Caller) -> shapes.Me:
    limits = service.settings.limits
    return {
        "tenant_id": caller.tenant_id,
        "user": caller.user,
        "roles": sorted(caller.roles),
        "is_auditor": is_auditor(caller),
        "is_approver": service.approvers.is_approver(caller),
        "can_sign_out": service.sign_in is not None,
        "limits": {
            "message_characters": limits.message_characters,
            "attachments": limits.attachments,
            "attachment_bytes": limits.attachment_bytes,
        },
    }


async def list_tools(exchange: Exchange) -> shapes.Tools:
    """List the tools that the caller may use, and the toolsets that are out of reach."""
    service, caller = exchange.service, exchange.caller
    tools = await service.agent.atools(
        tenant_id=caller.tenant_id, user=caller.user, roles=caller.roles, deps=caller.deps
    )
    faults = await service.toolbox.afaults(tenant_id=caller.tenant_id, user=caller.user)
    return {
        "tools": [_tool_view(service, tool) for tool in tools],
        # A reason may quote an exception, so it stays in the log and in `ciel check`.
        "faults": [{"toolset": name, "reason": _OUT_OF_REACH} for name in faults],
    }


def _tool_view(service: Service, tool: Tool) -> shapes.Tool:
    is_fixed = isinstance(tool.approval, bool)
    return {
        "name": tool.name,
        "description": tool.spec.description,
        "toolset": tool.toolset.name if tool.toolset else None,
        "schema": tool.spec.parameters,
        "approval": "sometimes" if not is_fixed else "always" if tool.approval else "never",
        "read_only": tool.read_only,
        "idempotent": tool.idempotent,
        "approvers": service.approvers.of(tool.name),
    }


async def sign_in_by_link(exchange: Exchange, query: TokenInLink) -> Response:
    """Set the console's cookie, and redirect to the console."""
    request, home = exchange.request, f"{base_of(exchange.request)}/"
    response = RedirectResponse(home, 303)
    # Another site must not sign a visitor in to an account of its own choice.
    is_from_elsewhere = request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    sign_in = _token_sign_in(exchange)
    if is_from_elsewhere or not await sign_in.sign_in(query.token, request, response):
        return RedirectResponse(f"{home}?sign_in=failed", 303)
    return response


async def sign_in(exchange: Exchange, body: Token) -> Response:
    """Set the console's cookie."""
    response = Response(status_code=204)
    if not await _token_sign_in(exchange).sign_in(body.token.strip(), exchange.request, response):
        raise Refusal(401, "The token is not valid.")
    return response


async def sign_out(exchange: Exchange, body: Nothing) -> Response:
    """Remove the console's cookie."""
    response = Response(status_code=204)
    _token_sign_in(exchange).sign_out(exchange.request, response)
    return response


def _token_sign_in(exchange: Exchange) -> TokenSignIn:
    if exchange.service.sign_in is None:
        raise Refusal(404, "Sign in and out through the application that hosts this server.")
    return exchange.service.sign_in
