"""One exchange: follow redirects, then read the body up to its cap."""

import re
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

import attrs
import httpx2

from ciel import ToolError
from ciel.documents import media_type
from ciel_http._settings import HttpSettings, origin_of

MAX_REDIRECTS = 10
PDF = "application/pdf"
_PDF_BYTES = 30_000_000
_CHANGING_METHODS = (b"POST", b"PUT", b"PATCH", b"DELETE")
_DEFAULT_HEADERS = {"User-Agent": "Ciel/0.1", "Accept": "*/*", "Accept-Encoding": "gzip, deflate"}
_RESERVED_HEADER = re.compile(
    r"host|connection|upgrade|te|content-length|(transfer|accept)-encoding|proxy-.*", re.IGNORECASE
)


@attrs.define
class Exchange:
    """Filled in as it goes, so that a failure can still tell how far it came."""

    transport: httpx2.AsyncBaseTransport
    settings: HttpSettings
    url: httpx2.URL
    response: httpx2.Response | None = None
    body: bytearray = attrs.Factory(bytearray)
    cut: bool = False
    may_have_acted: bool = False

    async def run(
        self, method: str, headers: Mapping[str, str], content: bytes | None
    ) -> httpx2.Response:
        try:
            response = await self._follow(method, headers, content)
            async with aclosing(response):
                await self._read(response)
        except httpx2.HTTPError as error:
            raise ToolError(f"The request failed: {str(error) or type(error).__name__}.") from error
        return response

    async def _follow(
        self, method: str, headers: Mapping[str, str], content: bytes | None
    ) -> httpx2.Response:
        if reserved := next(filter(_RESERVED_HEADER.fullmatch, headers), None):
            raise ToolError(f"The header {reserved} is set by the tool. Leave it out.")
        origin = origin_of(str(self.url))
        sent = httpx2.Headers(_DEFAULT_HEADERS)
        sent.update({name: value.strip() for name, value in headers.items()})
        for name, secret in self.settings.headers.get(origin, {}).items():
            sent[name] = secret.get_secret_value()
        cookies = httpx2.Cookies()  # some sites set one and redirect to check it

        for _ in range(MAX_REDIRECTS + 1):
            request = httpx2.Request(
                method,
                self.url,
                headers=sent,
                content=content,
                cookies=cookies,
                extensions={"trace": self._trace},
            )
            self.response = None
            self.response = response = await self.transport.handle_async_request(request)
            if not response.has_redirect_location:
                return response
            async with aclosing(response):
                target = parse_url(response.headers["location"], base=self.url)
            cookies.extract_cookies(response)
            if method != "HEAD" and (
                response.status_code == 303 or (response.status_code < 303 and method == "POST")
            ):
                method, content = "GET", None
            if origin_of(str(target)) != origin:
                if method not in ("GET", "HEAD") or content:
                    raise ToolError(f"Redirected to {target}. To send it there, make a new call.")
                sent = httpx2.Headers(_DEFAULT_HEADERS)  # for good, even if it leads back
            self.url = target
        raise ToolError(f"Gave up after {MAX_REDIRECTS} redirects.")

    async def _trace(self, event: str, details: dict[str, Any]) -> None:
        if event.endswith("send_request_headers.started"):
            self.may_have_acted |= details["request"].method in _CHANGING_METHODS

    async def _read(self, response: httpx2.Response) -> None:
        async for chunk in response.aiter_bytes():  # inflates at most 1 MiB at a time
            self.body += chunk
            if len(self.body) > (limit := self._limit()):
                del self.body[limit:]
                self.cut = True
                break

    def _limit(self) -> int:
        """A PDF has a limit of its own, since it is often large and a part of one is of no use."""
        settings = self.settings
        if media_type(bytes(self.body[:2048])) != PDF:
            return settings.max_body_bytes
        is_set = "max_body_bytes" in settings.model_fields_set
        return settings.max_pdf_bytes or (settings.max_body_bytes if is_set else _PDF_BYTES)


def parse_url(text: str, *, base: httpx2.URL | None = None) -> httpx2.URL:
    """A URL from the model, where `https://` may be left out, or from a redirect."""
    text = text.strip()
    if base is None and re.match(r"[-\w]+(\.[-\w]+)+(:\d+)?([/?#]|$)", text):
        text = f"https://{text}"
    try:
        url = base.join(text) if base else httpx2.URL(text)
        if url.scheme not in ("http", "https") or not url.host or url.port == 0:
            raise ValueError("it must start with http:// or https:// and a host")
        if not re.fullmatch(rb"[-\w.:]+", url.raw_host):
            raise ValueError("its host is not a name or an address")
        if url.userinfo:
            raise ValueError("it must not hold a user name or password")
        origin_of(str(url))  # checks the port
    except (httpx2.InvalidURL, ValueError) as error:
        raise ToolError(f"The URL {text[:200]!r} cannot be fetched: {error}.") from None
    return url
