"""Sending a request to an ASGI app in this process, as a web server would.

httpx2's own ASGI transport cancels the handler with its caller, waits for background tasks and
buffers a whole answer. An app does not expect any of that from a server.
"""

import asyncio
import contextvars
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import httpx2

# It is not a loopback address, to which an app may grant more than the user's own rights.
_CLIENT = ("0.0.0.0", 0)

_log = logging.getLogger("ciel.openapi")
_handlers: set[asyncio.Task[None]] = set()


class AppTransport(httpx2.AsyncBaseTransport):
    def __init__(self, app: Callable[..., Any]) -> None:
        self._app = app

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.extensions["trace"]("send_request_headers.started", {"request": request})
        connection = _Connection(request)
        # The empty context keeps the variables of the request that began the run out of this one.
        handler = asyncio.create_task(connection.serve(self._app), context=contextvars.Context())
        _handlers.add(handler)
        handler.add_done_callback(_handlers.discard)
        try:
            start = await connection.next_message()
        except BaseException:
            await connection.aclose()
            raise
        return httpx2.Response(start["status"], headers=start.get("headers"), stream=connection)


class _Connection(httpx2.AsyncByteStream):
    """One request as the app sees it, and the body of its answer."""

    def __init__(self, request: httpx2.Request) -> None:
        self._request = request
        self._is_body_read = False
        self._sent: asyncio.Queue[Mapping[str, Any] | None] = asyncio.Queue(1)
        self._closed = asyncio.Event()

    async def serve(self, app: Callable[..., Any]) -> None:
        request, url = self._request, self._request.url
        scope = {
            "type": "http",
            "asgi": {"version": "3.0"},
            "http_version": "1.1",
            "method": request.method,
            "scheme": url.scheme,
            "path": url.path,
            "raw_path": url.raw_path.partition(b"?")[0],
            "root_path": "",
            "query_string": url.query,
            "headers": [(name.lower(), value) for name, value in request.headers.raw],
            "server": (url.host, url.port or (443 if url.scheme == "https" else 80)),
            "client": _CLIENT,
        }
        try:
            await app(scope, self._receive, self._send)
        except (Exception, SystemExit):
            _log.exception("The app raised an exception while it served a tool's request.")
        await self._send(None)

    async def next_message(self) -> Mapping[str, Any]:
        if (message := await self._sent.get()) is None:
            raise httpx2.RemoteProtocolError("The app stopped before its answer was complete.")
        return message

    async def __aiter__(self) -> AsyncIterator[bytes]:
        has_more = True
        while has_more:
            message = await self.next_message()
            has_more = message.get("more_body", False)
            yield message.get("body", b"")

    async def aclose(self) -> None:
        self._closed.set()
        if self._sent.full():  # This frees an app that waits to send more.
            self._sent.get_nowait()

    async def _receive(self) -> dict[str, Any]:
        if not self._is_body_read:
            self._is_body_read = True
            return {"type": "http.request", "body": self._request.content, "more_body": False}
        await self._closed.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message: Mapping[str, Any] | None) -> None:
        if self._closed.is_set():
            await asyncio.sleep(0)  # An app that goes on sending must not hold the loop.
        else:
            await self._sent.put(message)
