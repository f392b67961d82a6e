"""The bounds and deadlines that keep one tenant from using up the HTTP server."""

import asyncio
import contextlib
from collections.abc import Callable

from mcp import types
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Receive, Send

BODY_SECONDS = 60
SEND_SECONDS = 60
STREAM_SECONDS = 15 * 60


def too_many(problem: str) -> Response:
    """Return the refusal for a tenant over its limit. Unlike 503, 429 says that nothing ran."""
    error = {"code": types.INVALID_REQUEST, "message": problem}
    return JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 429, {"Retry-After": "1"})


class TimedClient:
    """One request's ASGI channels. A client that passes a deadline counts as disconnected.

    `on_answered` is called with the last write of an answer, because the client may send its next
    request while the SDK still cleans up. It is not called for a 202, whose work is still to come.
    """

    def __init__(
        self, receive: Receive, send: Send, on_answered: Callable[[], None], *, is_stream: bool
    ) -> None:
        self._receive = receive
        self._send = send
        self._on_answered = on_answered
        self._status: int | None = None
        self._is_stream = is_stream
        seconds = STREAM_SECONDS if is_stream else BODY_SECONDS
        self._deadline: float | None = asyncio.get_running_loop().time() + seconds
        self._waiting: set[asyncio.Timeout] = set()
        self._has_stalled = False
        self._is_unfinished = False

    async def receive(self) -> Message:
        if not self._has_stalled:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout_at(self._deadline) as wait:
                    self._waiting.add(wait)
                    try:
                        message = await self._receive()
                    finally:
                        self._waiting.discard(wait)
                if not self._is_stream and not message.get("more_body"):
                    self._deadline = None  # From here on, the tool's own timeout applies.
                return message
        return {"type": "http.disconnect"}

    async def send(self, message: Message) -> None:
        if self._has_stalled:
            return
        try:
            async with asyncio.timeout(SEND_SECONDS):
                await self._send(message)
        except TimeoutError:
            self._has_stalled = True
            for wait in self._waiting:
                if not wait.expired():
                    wait.reschedule(0)
        self._is_unfinished = message["type"] == "http.response.start" or bool(
            message.get("more_body")
        )
        self._status = message.get("status", self._status)
        if not self._is_unfinished and self._status != 202:
            self._on_answered()

    async def finish(self) -> None:
        """End a stream properly after its deadline, so that its client simply opens another."""
        if self._is_stream and self._is_unfinished:
            await self.send({"type": "http.response.body", "body": b""})
