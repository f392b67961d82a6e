"""Fetching a description from a URL."""

import asyncio
from collections.abc import Mapping
from typing import NamedTuple

import httpx2

from ciel import ToolError
from ciel_http import HttpSettings
from ciel_openapi._calling.exchange import Exchange, describe_failure, open_client, same_origin
from ciel_openapi._calling.request import DEFAULT_HEADERS
from ciel_openapi._reading.limits import DocumentError

_SECONDS = 30


class Download(NamedTuple):
    """`data` is None if the server says that the copy with the given ETag is still good."""

    data: bytes | None
    etag: str | None


async def download(
    url: str,
    *,
    base_url: str,
    headers: Mapping[str, str],
    networks: tuple[HttpSettings, HttpSettings],
    limit: int,
    etag: str | None = None,
) -> Download:
    """The API's `headers` go along only if the description is at the API's own origin."""
    sent = DEFAULT_HEADERS | {"accept": "application/json, application/yaml, */*;q=0.8"}
    if same_origin(httpx2.URL(url), httpx2.URL(base_url)):
        sent = {**headers, **sent}
    if etag:
        sent["if-none-match"] = etag
    try:
        async with asyncio.timeout(_SECONDS), open_client(*networks) as client:
            exchange = Exchange(client, limit)
            response = await exchange.run(httpx2.Request("GET", url, headers=sent))
    except (TimeoutError, httpx2.HTTPError, ToolError) as error:
        raise DocumentError(f"it cannot be fetched. {describe_failure(error, _SECONDS)}") from None
    if etag and response.status_code == 304:
        return Download(None, etag)
    if not response.is_success:
        raise DocumentError(f"its URL answers {response.status_code} {response.reason_phrase}.")
    if exchange.is_cut:
        raise DocumentError(f"it is larger than {limit:,} bytes.")
    found = response.headers.get("etag", "")
    return Download(bytes(exchange.body), found if found.isascii() and len(found) < 200 else None)
