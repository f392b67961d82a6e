"""What Ciel's HTTP servers share. It needs no extra, except uvicorn for `serve_asgi`."""

from ciel_bridges._serve.in_flight import InFlight
from ciel_bridges._serve.network import is_loopback, read_origin, serve_asgi
from ciel_bridges._serve.tokens import BearerTokens

__all__ = ["BearerTokens", "InFlight", "is_loopback", "read_origin", "serve_asgi"]
