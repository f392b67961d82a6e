"""Sending one request, and reading its answer up to a limit.

Credentials go only to the origin of the first request. A redirect to another origin is followed
only by a GET, without them, and only to the addresses that anyone may reach.
"""

import re
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from typing import Any, NamedTuple

import attrs
import httpx2

import ciel
from ciel.runtime import ThreadPool
from ciel_http import HttpSettings, guarded_transport
from ciel_openapi._calling.in_process import AppTransport
from ciel_openapi._calling.request import DEFAULT_HEADERS

_MAX_REDIRECTS = 10
_THREADS = 4


class Client(NamedTuple):
    """One tenant's connections to one API, and to wherever that API redirects."""

    own: httpx2.AsyncBaseTransport
    elsewhere: httpx2.AsyncBaseTransport
    threads: ThreadPool


@asynccontextmanager
async def open_client(
    own: HttpSettings, elsewhere: HttpSettings, app: Callable[..., Any] | None = None
) -> AsyncIterator[Client]:
    async with AsyncExitStack() as stack:
        yield Client(
            await stack.enter_async_context(AppTransport(app) if app else guarded_transport(own)),
            await stack.enter_async_context(guarded_transport(elsewhere)),
            stack.enter_context(closing(ThreadPool(_THREADS, name="ciel-openapi"))),
        )


@attrs.define
class Exchange:
    """It is filled in as it goes, so that after a failure it can tell how far it came.

    Attributes:
        was_sent: The server may have got the request.
        has_left: The response is from another origin.
        is_cut: The body is longer than `limit`, and was not read to its end.
    """

    client: Client
    limit: int
    mask: Callable[[str], str] = str
    response: httpx2.Response | None = None
    body: bytearray = attrs.Factory(bytearray)
    was_sent: bool = False
    has_left: bool = False
    is_cut: bool = False

    async def run(self, request: httpx2.Request) -> httpx2.Response:
        first = request.url
        for _ in range(_MAX_REDIRECTS + 1):
            is_at_home = same_origin(request.url, first)
            transport = self.client.own if is_at_home else self.client.elsewhere
            request.extensions["trace"] = self._trace
            self.response = None
            self.response = response = await transport.handle_async_request(request)
            async with aclosing(response):
                if (following := self._redirected(request, response)) is None:
                    await self._read(response)
                    return response
            request = following
        raise ciel.ToolError(f"It was redirected more than {_MAX_REDIRECTS} times.")

    def _redirected(
        self, request: httpx2.Request, response: httpx2.Response
    ) -> httpx2.Request | None:
        """Return the request that follows a redirect, or None if the response is the answer."""
        if not response.has_redirect_location:
            return None
        try:
            url = request.url.join(response.headers["location"])
        except httpx2.InvalidURL:
            return None
        if url.scheme not in ("http", "https") or url.userinfo or not 0 < (url.port or 1) < 2**16:
            return None
        is_fetch = request.method in ("GET", "HEAD") and not request.content
        if same_origin(url, request.url) and (is_fetch or response.status_code in (307, 308)):
            return httpx2.Request(
                request.method, url, headers=request.headers, content=request.content
            )
        if not is_fetch or self.mask(str(url)) != str(url):
            return None
        self.has_left = True  # The credentials stay off for good, even if it leads back.
        return httpx2.Request(request.method, url, headers=DEFAULT_HEADERS | {"accept": "*/*"})

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith("send_request_headers.started"):
            self.was_sent |= details["request"].method != b"CONNECT"

    async def _read(self, response: httpx2.Response) -> None:
        async for chunk in response.aiter_bytes():  # It inflates at most 1 MiB at a time.
            self.body += chunk
            if len(self.body) > self.limit:
                self.is_cut = True
                return


def same_origin(one: httpx2.URL, other: httpx2.URL) -> bool:
    return (one.scheme, one.raw_host, one.port) == (other.scheme, other.raw_host, other.port)


def describe_failure(error: Exception, seconds: float) -> str:
    if isinstance(error, TimeoutError):
        return f"No complete answer came within {seconds:g} s."
    return re.sub(r"\.?$", ".", str(error) or type(error).__name__, count=1)
