"""Connections that reach only the addresses that the settings allow.

A name is resolved once, at connect time, and the connection goes to the very address that was
checked, so a second DNS answer cannot change it. TLS is still verified against the name.
"""

import functools
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpcore2
import httpx2

from ciel import ToolError
from ciel.runtime import ThreadPool
from ciel_http._addresses import parse_address
from ciel_http._settings import HttpSettings

_SECONDS_PER_ADDRESS = 4  # before the next one is tried
_MAX_CONNECTIONS = 32
_KEEP_ALIVE_SECONDS = 30

_FAILURES = (
    httpcore2.NetworkError,
    httpcore2.ProtocolError,
    httpcore2.ProxyError,
    httpcore2.TimeoutException,
    httpcore2.UnsupportedProtocol,
)

# Loading the certificates takes 30 ms, so all tenants share them.
_tls_context = functools.cache(httpx2.create_ssl_context)


class GuardedTransport(httpx2.AsyncBaseTransport):
    """One tenant's pool. It keeps no cookies and ignores proxy variables and `.netrc`."""

    def __init__(self, settings: HttpSettings, threads: ThreadPool) -> None:
        self._settings = settings
        self._threads = threads
        proxy = None
        if settings.proxy:
            parsed = httpx2.Proxy(settings.proxy.get_secret_value())
            proxy = httpcore2.Proxy(str(parsed.url), auth=parsed.raw_auth)
        self._pool = httpcore2.AsyncConnectionPool(
            ssl_context=_tls_context(),
            proxy=proxy,
            network_backend=None if proxy else _GuardedBackend(settings, threads),
            max_connections=_MAX_CONNECTIONS,
            keepalive_expiry=_KEEP_ALIVE_SECONDS,
        )

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        host = url.raw_host.decode()
        if not self._settings.allows_host(host):
            raise ToolError(f"The host {host} is not allowed (allow_hosts, deny_hosts).")
        target = httpcore2.URL(
            scheme=url.raw_scheme, host=url.raw_host, port=url.port, target=url.raw_path
        )
        with _as_httpx_errors():
            if self._settings.proxy:
                await self._check_for_proxy(host)
            response = await self._pool.handle_async_request(
                httpcore2.Request(
                    request.method,
                    target,
                    headers=request.headers.raw,
                    content=await request.aread(),
                    extensions=request.extensions,
                )
            )
        return httpx2.Response(
            response.status, headers=response.headers, stream=_Body(response), request=request
        )

    async def aclose(self) -> None:
        await self._pool.aclose()

    async def _check_for_proxy(self, host: str) -> None:
        """The proxy makes the connection, so the most we can do is to look the name up first."""
        try:
            await _allowed_addresses(host, self._settings, self._threads)
        except socket.gaierror:
            if self._settings.allow_private is not True:
                raise


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    """Raise the error of httpx2 that has the same name, as its own transport does."""
    try:
        yield
    except _FAILURES as error:
        raise getattr(httpx2, type(error).__name__, httpx2.TransportError)(str(error)) from error
    except socket.gaierror as error:
        raise httpx2.ConnectError(str(error)) from error
    except OSError as error:
        raise httpx2.NetworkError(str(error)) from error


class _Body(httpx2.AsyncByteStream):
    def __init__(self, response: httpcore2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if "," in httpx2.Headers(self._response.headers).get("content-encoding", ""):
            # Nested layers can inflate for minutes without giving a byte to count.
            raise ToolError("The body is compressed more than once, which is not supported.")
        with _as_httpx_errors():
            async for chunk in self._response.aiter_stream():
                yield chunk

    async def aclose(self) -> None:
        await self._response.aclose()


class _GuardedBackend(httpcore2.AsyncNetworkBackend):
    def __init__(self, settings: HttpSettings, threads: ThreadPool) -> None:
        self._settings = settings
        self._threads = threads

    async def connect_tcp(
        self,
        host: str,
        port: int,
        timeout: float | None = None,
        *_: Any,
        **__: Any,
    ) -> httpcore2.AsyncNetworkStream:
        backend = httpcore2.AnyIOBackend()
        *others, last = await _allowed_addresses(host, self._settings, self._threads)
        for address in others:
            with suppress(httpcore2.ConnectError, httpcore2.ConnectTimeout):
                return await backend.connect_tcp(address, port, _SECONDS_PER_ADDRESS)
        return await backend.connect_tcp(last, port, timeout)


async def _allowed_addresses(host: str, settings: HttpSettings, threads: ThreadPool) -> list[str]:
    if literal := parse_address(host):
        addresses = [str(literal)]
    else:
        answers = await threads.run(
            socket.getaddrinfo, host.encode(), None, type=socket.SOCK_STREAM
        )
        addresses = list(dict.fromkeys(str(answer[4][0]) for answer in answers))
    allowed = [address for address in addresses if settings.allows_address(address)]
    # A proxy may pick any of them, so then all must pass.
    if not allowed or (settings.proxy and allowed != addresses):
        raise ToolError(f"{host} is not at an allowed public address (allow_private, deny_hosts).")
    return allowed
