"""The HTTP transport to a tenant's own server, which reaches only the addresses that it may."""

import contextlib
from collections.abc import AsyncIterator

import httpx2

import ciel
from ciel_bridges._consume.config import Networks
from ciel_http import HttpSettings, guarded_transport


@contextlib.asynccontextmanager
async def open_guarded(allow_private: Networks) -> AsyncIterator[httpx2.AsyncBaseTransport]:
    async with guarded_transport(HttpSettings(allow_private=allow_private)) as transport:
        yield _Guarded(transport)


class _Guarded(httpx2.AsyncBaseTransport):
    """Raises only the errors of httpx2, since any other would end the SDK's whole session."""

    def __init__(self, transport: httpx2.AsyncBaseTransport) -> None:
        self._transport = transport

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            response = await self._transport.handle_async_request(request)
        except ciel.ToolError:
            raise httpx2.ConnectError(
                f"{request.url.host} is not at a public address. "
                "The operator can allow others with allow_private in [mcp]."
            ) from None
        # One compressed chunk could unpack to far more than the limit.
        if response.headers.get("content-encoding", "").lower() not in ("", "identity"):
            await response.aclose()
            raise httpx2.ReadError("It compressed its answer, though it was asked not to.")
        return response
