"""The two tools. httpx2 is imported by the first call, so offering them costs nothing."""

import asyncio
import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

from pydantic import BeforeValidator, Field

import ciel
from ciel_http._client import Client, open_client
from ciel_http._settings import HEADER_NAME, HEADER_VALUE, MAX_TIMEOUT, HttpSettings

toolset = ciel.Toolset(
    "http", description="Fetch web pages and call HTTP APIs.", settings=HttpSettings
)


TenantClient = Annotated[Client, ciel.Resource(open_client)]
Url = Annotated[str, Field(max_length=8192)]
Method = Annotated[
    Literal["POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS", "GET"],
    BeforeValidator(lambda method: method.upper() if isinstance(method, str) else method),
]
_TOOL_TIMEOUT = MAX_TIMEOUT + 5  # the deadline in the settings comes first


@toolset.tool(read_only=True, targets=["url"], timeout=_TOOL_TIMEOUT)
async def http_get(
    url: Url,
    *,
    offset: Annotated[int, Field(ge=0)] = 0,
    page: Annotated[int, Field(ge=1)] = 1,
    client: TenantClient,
    settings: HttpSettings,
) -> dict[str, Any]:
    """Fetch a URL. HTML comes back as Markdown, JSON as JSON, a PDF as text, a long body in parts.

    Args:
        url: An http or https address.
        offset: The `next_offset` of the last part, to go on.
        page: In a PDF, the page to start at, when there is no offset.
    """
    return await _call(client, settings, "GET", url, {}, None, offset, page)


@toolset.tool(approval=True, targets=["url"], timeout=_TOOL_TIMEOUT)
async def http_request(
    method: Method,
    url: Url,
    *,
    headers: dict[str, str] | None = None,
    body: str | dict[str, Any] | list[Any] | None = None,
    offset: Annotated[int, Field(ge=0)] = 0,
    client: TenantClient,
    settings: HttpSettings,
) -> dict[str, Any]:
    """Send an HTTP request with any method, headers or body.

    Args:
        method: The HTTP method.
        url: An http or https address.
        headers: Headers to add. Credentials are added for you.
        body: An object or a list is sent as JSON (or as a form, if `headers` says so), text as is.
        offset: The `next_offset` of the last page. The request is sent again to get the next.
    """
    headers = {name.lower(): value for name, value in (headers or {}).items()}
    for name, value in headers.items():
        if not (re.fullmatch(HEADER_NAME, name) and re.fullmatch(HEADER_VALUE, value)):
            raise ciel.ToolError(f"The header {name!r} must be a plain name and a line of ASCII.")
    content = None
    if body is not None:
        text = _body_text(body, headers.get("content-type", ""))
        content = text.encode(errors="replace")
        headers.setdefault("content-type", _content_type(text))
    result = await _call(client, settings, method, url, headers, content, offset)
    if result["next_offset"] and method != "GET":
        warning = f"Asking for the next page sends the {method} again."
        result["note"] = f"{result.get('note', '')} {warning}".strip()
    return result


def _body_text(body: str | dict[str, Any] | list[Any], content_type: str) -> str:
    if isinstance(body, dict) and "x-www-form-urlencoded" in content_type.lower():
        fields = [
            (name, _as_text(item))
            for name, value in body.items()
            for item in (value if isinstance(value, list) else [value])
            if item is not None
        ]
        return urlencode(fields, errors="replace")
    return _as_text(body)


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _content_type(text: str) -> str:
    """Guess a body's type, since models often give JSON as text and leave its header out."""
    from ciel_http._present import holds_json

    return "application/json" if holds_json(text) else "text/plain; charset=utf-8"


async def _call(
    client: Client,
    settings: HttpSettings,
    method: str,
    url: str,
    headers: Mapping[str, str],
    content: bytes | None,
    offset: int,
    page: int = 1,
) -> dict[str, Any]:
    from ciel_http._fetch import Exchange, parse_url
    from ciel_http._present import present

    exchange = Exchange(client.transport, settings, parse_url(url))
    try:
        async with asyncio.timeout(settings.timeout):
            response = await exchange.run(method, headers, content)
            body = bytes(exchange.body)
            return await present(
                response, body, settings, client, cut=exchange.cut, offset=offset, page=page
            )
    except TimeoutError:
        problem = f"No complete answer within {settings.timeout:g} s."
    except ciel.ToolError as error:
        problem = str(error)
    if exchange.may_have_acted:
        problem += f" The server may have carried out the {method}: check before repeating it."
    status = f"Status {exchange.response.status_code} from" if exchange.response else "URL:"
    raise ciel.ToolError(client.secrets.mask(f"{problem} {status} {exchange.url}"))
