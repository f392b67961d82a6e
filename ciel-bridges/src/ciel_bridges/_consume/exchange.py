"""What is known about one request to a server, and noting it as the SDK sends the request."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import anyio
from anyio.abc import ObjectSendStream
from mcp import types
from mcp.shared.message import SessionMessage

import ciel


class Exchange:
    """One request and its answer. The SDK's exceptions do not tell how far a request got.

    Attributes:
        token: The user's access token to send with it.
        rejection: It is set if the server has refused that token, and so has done nothing.
        was_sent: The request may have reached the server.
        is_abandoned: The caller has left, so the request must not be sent any more.
        on_abandoned: It is called on the connection's loop if the caller leaves after the sending.
        status: The HTTP status of the answer.
        result: The answer's result, as the server wrote it.
        error_code: The code of an error that the server itself has sent.
    """

    def __init__(self, token: str | None = None) -> None:
        self.token = token
        self.rejection: ciel.TokenRejected | None = None
        self.was_sent = False
        self.is_abandoned = False
        self.on_abandoned: Callable[[], None] = lambda: None
        self.request: types.JSONRPCRequest | None = None
        self.status: int | None = None
        self.result: dict[str, Any] | None = None
        self.error_code: int | None = None


# The SDK carries the sender's context to its transport, and so to the HTTP client's hooks.
current_exchange = contextvars.ContextVar[Exchange | None]("ciel_mcp_exchange", default=None)


class Exchanges:
    """A session's requests that wait for an answer."""

    def __init__(self) -> None:
        self._by_id: dict[str, Exchange] = {}

    @contextlib.contextmanager
    def recording(self, exchange: Exchange) -> Iterator[None]:
        """Record in `exchange` what becomes of the requests that this task makes."""
        token = current_exchange.set(exchange)
        try:
            yield
        finally:
            current_exchange.reset(token)
            self._remove(exchange)

    def add(self, exchange: Exchange, request: types.JSONRPCRequest) -> None:
        self._remove(exchange)
        exchange.request = request
        exchange.status = exchange.result = exchange.error_code = exchange.rejection = None
        self._by_id[str(request.id)] = exchange

    def take(self, request_id: object) -> Exchange | None:
        """Return the exchange that an answer belongs to. Only the first answer counts."""
        return self._by_id.pop(str(request_id), None)

    def _remove(self, exchange: Exchange) -> None:
        if exchange.request and self._by_id.get(str(exchange.request.id)) is exchange:
            del self._by_id[str(exchange.request.id)]


class RecordingStream(ObjectSendStream[SessionMessage]):
    """Passes the SDK's messages to a transport, and notes which requests have been sent."""

    def __init__(self, stream: ObjectSendStream[SessionMessage], exchanges: Exchanges) -> None:
        self._stream = stream
        self._exchanges = exchanges

    async def send(self, item: SessionMessage) -> None:
        exchange = current_exchange.get()
        if exchange is None or not isinstance(item.message, types.JSONRPCRequest):
            await self._stream.send(item)
            return
        self._exchanges.add(exchange, item.message)
        # A caller in another thread sets its flag and then reads this one, so one sees the other.
        exchange.was_sent = True
        try:
            if exchange.is_abandoned:
                raise anyio.ClosedResourceError
            await self._stream.send(item)
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            exchange.was_sent = False
            raise

    async def aclose(self) -> None:
        await self._stream.aclose()
