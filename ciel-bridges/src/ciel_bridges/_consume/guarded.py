"""The HTTP transport to a tenant's own server, which reaches only the addresses that it may."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

import httpx2

import ciel
from ciel_bridges._consume.config import Networks
from ciel_bridges._consume.rate import RateLimit
from ciel_http import HttpSettings, guarded_transport

BYTES_PER_SECOND = 2_000_000
_BURST_BYTES = 20_000_000
_COST_OF_A_LINE = 500  # Each line of a stream of events is parsed by itself, even an empty one.


@contextlib.asynccontextmanager
async def open_guarded(allow_private: Networks) -> AsyncIterator[httpx2.AsyncBaseTransport]:
    async with guarded_transport(HttpSettings(allow_private=allow_private)) as transport:
        yield _Guarded(transport)


class _Guarded(httpx2.AsyncBaseTransport):
    """Raises only the errors of httpx2, since any other would end the SDK's whole session."""

    def __init__(self, transport: httpx2.AsyncBaseTransport) -> None:
        self._transport = transport
        self._rate = RateLimit(burst=_BURST_BYTES, per_second=BYTES_PER_SECOND)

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
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        has_events = "event-stream" in response.headers.get("content-type", "").lower()
        response.stream = _PacedBody(response.stream, self._rate, has_events=has_events)
        return response


class _PacedBody(httpx2.AsyncByteStream):
    """Makes a server wait that sends without end, because all tenants share this event loop."""

    def __init__(self, body: httpx2.AsyncByteStream, rate: RateLimit, *, has_events: bool) -> None:
        self._body = body
        self._rate = rate
        self._line_cost = _COST_OF_A_LINE if has_events else 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._body:
            lines = max(chunk.count(b"\n"), chunk.count(b"\r"))
            if pause := self._rate.take(len(chunk) + lines * self._line_cost):
                await asyncio.sleep(pause)
            yield chunk

    async def aclose(self) -> None:
        await self._body.aclose()
