"""The transport to a server at an HTTP address."""

import contextlib
import functools
import os
import re
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any

import httpx2
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

import ciel
from ciel_bridges._consume.config import Server
from ciel_bridges._consume.exchange import Exchange, current_exchange
from ciel_bridges._consume.limits import Limits
from ciel_bridges._consume.reader import MessageReader

_CONNECT_SECONDS = 30
_SHORTEST_RETRY_MS = 100
_PROXY_GOT_NO_REPLY = (502, 504, 520, 524)
_NEEDS_MORE_SCOPE = re.compile(r'(?i)\berror\s*=\s*"?insufficient_scope\b')
_ADVICE = {
    401: " Check the token in its headers.",
    403: " Check the token in its headers.",
    404: " Check its url, which usually ends in /mcp.",
    405: ' Check its url. A server from before 2025 needs type = "sse".',
}


class HttpTransport:
    is_broken = False  # Only a request can tell.

    def __init__(
        self, server: Server, reader: MessageReader, latest_token: Callable[[], str | None]
    ) -> None:
        config = server.config
        self.modes: tuple[str, ...] = ("legacy",) if config.type == "sse" else ("auto",)
        self.is_wedged = False
        self.rejection: ciel.TokenRejected | None = None
        self._server = server
        self._config = config
        self._latest_token = latest_token
        self._reader = reader
        self._last_error = ""

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[Any]:
        url, longest = self._config.url or "", self._server.limits.message_bytes
        async with contextlib.AsyncExitStack() as stack:
            transport = None
            if self._server.allow_private is not None:
                from ciel_bridges._consume.guarded import open_guarded

                guarded = open_guarded(self._server.allow_private)
                transport = await stack.enter_async_context(guarded)
            new_client = functools.partial(self._client, transport)
            if self._config.type == "sse":
                streams = sse_client(
                    url, httpx_client_factory=new_client, max_sse_event_size=longest
                )
            else:
                streams = streamable_http_client(
                    url,
                    http_client=await stack.enter_async_context(new_client()),
                    max_sse_event_size=longest,
                    keep_open_on_network_error=True,
                )
            yield await stack.enter_async_context(streams)

    def diagnosis(self) -> str:
        return self._last_error

    def _client(
        self, transport: httpx2.AsyncBaseTransport | None, *_: Any, **__: Any
    ) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            transport=transport,
            verify=_tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR")),
            trust_env=transport is None,  # A tenant's server gets none of the operator's proxies.
            # A compressed chunk could unpack to far more than the limit.
            headers={**self._config.headers, "accept-encoding": "identity"},
            timeout=httpx2.Timeout(_CONNECT_SECONDS, read=None),  # Each call has its own deadline.
            event_hooks={
                "request": [self._add_token] if self._config.connection else [],
                "response": [self._check_response],
            },
        )

    async def _add_token(self, request: httpx2.Request) -> None:
        """The SDK follows no redirect that leaves the origin, so only this server gets it."""
        exchange = current_exchange.get()
        token = (exchange and exchange.token) or self._latest_token()
        request.headers["authorization"] = f"Bearer {token}"

    async def _check_response(self, response: httpx2.Response) -> None:
        exchange, rejection, is_post = None, None, response.request.method == "POST"
        if self._config.connection and (is_post or self._config.type == "sse"):
            rejection = _rejection_in(response)
            # After a refusal, the SDK tries the older handshake, which may fail for another reason.
            self.rejection = rejection or self.rejection
        if is_post:
            status = response.status_code
            is_users_token = self._config.connection and status in (401, 403)
            problem = (
                f"It answered HTTP {status}.{'' if is_users_token else _ADVICE.get(status, '')}"
            )
            self._last_error = problem if response.is_error else ""
            exchange = _note_status(response)
            if exchange:
                exchange.rejection = rejection
            if rejection and self._config.type == "sse":
                raise OAuthError  # After any other error, the SDK leaves the request waiting.
            if status in _PROXY_GOT_NO_REPLY:
                raise httpx2.ReadError("A proxy got no reply from it.")
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        original = httpx2.Response(
            response.status_code,
            headers=response.headers,
            stream=response.stream,
            request=response.request,
        )
        response.headers.pop("content-encoding", None)  # The original undoes it.
        # Over the older transport, every answer comes in the one stream of events.
        answer_to = None if self._config.type == "sse" else exchange
        response.stream = _CheckedBody(original, self._reader, answer_to, self._server.limits)


@functools.lru_cache(maxsize=1)
def _tls_context(*variables: str | None) -> ssl.SSLContext:
    """Loading the certificates holds the loop for 40 ms, so all sessions share them."""
    return httpx2.create_ssl_context()


def _rejection_in(response: httpx2.Response) -> ciel.TokenRejected | None:
    challenge = response.headers.get("www-authenticate")
    needs_more_scope = response.status_code == 403 and _NEEDS_MORE_SCOPE.search(challenge or "")
    if response.status_code == 401 or needs_more_scope:
        return ciel.TokenRejected(challenge=challenge)
    return None


def _note_status(response: httpx2.Response) -> Exchange | None:
    """Return the exchange that a POST's response answers. Later POSTs of its task do not."""
    exchange = current_exchange.get()
    if exchange is None or exchange.status is not None or response.has_redirect_location:
        return None
    exchange.status = response.status_code
    return exchange


class _CheckedBody(httpx2.AsyncByteStream):
    """A response's body, limited in size, with each message passed through the reader."""

    def __init__(
        self,
        original: httpx2.Response,
        reader: MessageReader,
        answer_to: Exchange | None,
        limits: Limits,
    ) -> None:
        self._original = original
        self._reader = reader
        self._answer_to = answer_to
        self._limits = limits

    async def __aiter__(self) -> AsyncIterator[bytes]:
        kind = self._original.headers.get("content-type", "").lower()
        longest = self._limits.message_bytes
        if kind.startswith("text/event-stream"):
            async for event in httpx2.EventSource(self._original, max_event_size=longest):
                yield await self._checked_event(event)
            return
        body = bytearray()
        async for chunk in self._original.aiter_bytes():
            body += chunk
            if len(body) > longest:
                raise httpx2.ReadError(self._limits.too_large)
        if self._answer_to and kind.startswith("application/json"):
            yield (await self._checked(body.decode("utf-8-sig", "replace")) or "{}").encode()
        else:
            yield bytes(body)

    async def aclose(self) -> None:
        await self._original.aclose()

    async def _checked_event(self, event: httpx2.ServerSentEvent) -> bytes:
        fields = {"id": event.id}
        if event.retry is not None:  # The SDK would reconnect without any pause.
            fields["retry"] = str(max(event.retry, _SHORTEST_RETRY_MS))
        # An event that is no message is paced like one that cannot be read.
        fields["data"] = await self._checked(event.data if event.event == "message" else "")
        if event.event == "endpoint":
            fields |= {"event": event.event, "data": event.data.replace("\n", "")}
        lines = [f"{name}: {value}\n" for name, value in fields.items() if value]
        return "".join([*lines, "\n"]).encode()

    async def _checked(self, text: str) -> str:
        message = await self._reader.read(text, answer_to=self._answer_to)
        return message.model_dump_json(by_alias=True, exclude_unset=True) if message else ""
