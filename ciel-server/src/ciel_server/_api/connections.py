"""The routes of a caller's connections. Signing in needs a browser, and is under `/connect/`."""

from ciel_server._api import shapes
from ciel_server._api.account import Nothing
from ciel_server._api.views import sign_in_path
from ciel_server._http.endpoints import Exchange


async def list_connections(exchange: Exchange) -> shapes.Page[shapes.Connection]:
    """List the services that the caller has signed in to, or can. No token is ever shown."""
    return {
        "items": [
            {
                "name": each.name,
                "connected": each.connected,
                "scopes": list(each.scopes),
                "resource": each.resource,
                "signed_in_at": each.signed_in_at,
                "sign_in_path": sign_in_path(each.name),
            }
            for each in await exchange.service.sign_ins.list(exchange.caller)
        ],
        "next": None,
    }


async def disconnect(exchange: Exchange, name: str, body: Nothing) -> None:
    """Delete the caller's tokens for a service, and revoke them if its provider can."""
    await exchange.service.sign_ins.disconnect(exchange.caller, name)
