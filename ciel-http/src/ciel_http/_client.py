"""What each tenant has of its own, so that its calls cannot hold up another tenant's."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import TYPE_CHECKING, Any

import attrs

from ciel import Context
from ciel.runtime import Secrets, ThreadPool
from ciel_http._settings import HttpSettings

if TYPE_CHECKING:
    import httpx2

_THREADS_PER_TENANT = 32
_MIN_TOKEN_LENGTH = 8


@attrs.frozen
class Client:
    """One tenant's connections, threads and secrets.

    The core masks every result, but would not recognise half a secret at the edge of a page. So
    a body is masked with `secrets` before it is cut into pages.
    """

    tenant_id: str | None
    transport: Any
    threads: ThreadPool
    secrets: Secrets


async def open_client(settings: HttpSettings, ctx: Context) -> AsyncIterator[Client]:
    with closing(ThreadPool(_THREADS_PER_TENANT)) as threads:
        async with await threads.run(_new_transport, settings, threads) as transport:
            yield Client(ctx.tenant_id, transport, threads, Secrets(settings, *_tokens(settings)))


@asynccontextmanager
async def guarded_transport(settings: HttpSettings) -> AsyncIterator["httpx2.AsyncBaseTransport"]:
    """Open an httpx2 transport that connects only to what `settings` allow.

    It applies `allow_hosts`, `deny_hosts`, `allow_private` and `proxy`, and raises
    `ciel.ToolError` for a refused address before anything is sent. Headers, redirects, deadlines
    and the size of a body are the caller's. It has at most 32 connections, on one event loop.
    """
    with closing(ThreadPool(_THREADS_PER_TENANT)) as threads:
        async with await threads.run(_new_transport, settings, threads) as transport:
            yield transport


def _new_transport(settings: HttpSettings, threads: ThreadPool) -> "httpx2.AsyncBaseTransport":
    """Importing httpx2 and loading the certificates are slow, so this runs in a thread."""
    from ciel_http._network import GuardedTransport

    return GuardedTransport(settings, threads)


def _tokens(settings: HttpSettings) -> list[str]:
    """Return each header's credentials without their scheme, which may be any word."""
    words = []
    for headers in settings.headers.values():
        for value in headers.values():
            words += value.get_secret_value().split()[1:]
    return [word for word in words if len(word) >= _MIN_TOKEN_LENGTH]
