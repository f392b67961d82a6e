"""JSON responses and Server-Sent Events."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import pydantic_core
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from ciel_server._refusals import Refusal

SEND_SECONDS = 60
KEEP_ALIVE_SECONDS = 15
KEEP_ALIVE = ": keep-alive\n\n"


def to_json(value: Any) -> str:
    return pydantic_core.to_json(value, inf_nan_mode="null").decode()


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


def error_response(refusal: Refusal) -> Response:
    error = {"code": refusal.code, "message": refusal.message}
    response = json_response({"error": error}, refusal.status)
    if refusal.retry_after:
        response.headers["Retry-After"] = str(refusal.retry_after)
    if refusal.status == 401:
        response.headers["WWW-Authenticate"] = 'Bearer realm="ciel"'
    return response


def event(data: Any, name: str | None = None) -> str:
    """Return one Server-Sent Event. JSON has no line breaks, so data cannot start another."""
    head = f"event: {name}\n" if name else ""
    return f"{head}data: {to_json(data)}\n\n"


class EventStream(Response):
    """Sends a generator's text until it ends, the client leaves, or the client stops reading."""

    media_type = "text/event-stream"

    def __init__(
        self, events: AsyncGenerator[str, None], headers: Mapping[str, str] | None = None
    ) -> None:
        self.status_code = 200
        self._events = events
        # Without the first header, nginx holds the events back.
        self.init_headers({"X-Accel-Buffering": "no", **(headers or {})})

    @classmethod
    def of(cls, text: str) -> "EventStream":
        async def once() -> AsyncGenerator[str, None]:
            yield text

        return cls(once())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(TimeoutError, OSError):
            async with asyncio.timeout(None) as until_gone, contextlib.aclosing(self._events):
                listener = asyncio.create_task(_expire_on_disconnect(receive, until_gone))
                try:
                    await self._send_events(send)
                finally:
                    listener.cancel()

    async def _send_events(self, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(SEND_SECONDS):
                await send(message)

        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        async for text in self._events:
            body = text.encode()
            await send_in_time({"type": "http.response.body", "body": body, "more_body": True})
        await send_in_time({"type": "http.response.body", "body": b""})


async def _expire_on_disconnect(receive: Receive, timeout: asyncio.Timeout) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    timeout.reschedule(0)
