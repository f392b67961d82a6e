"""One call of an operation, from its arguments to a result that tells what really happened."""

import asyncio
from collections.abc import Mapping
from typing import Any

import attrs
import httpx2

import ciel
from ciel_openapi._calling.answers import envelope, error_text, present
from ciel_openapi._calling.exchange import Client, Exchange, describe_failure
from ciel_openapi._calling.request import RequestBuilder, UnsendableValue
from ciel_openapi._config import Access
from ciel_openapi._reading.document import Document
from ciel_openapi._reading.signatures import Signature

MAX_RESPONSE_BYTES = 20_000_000

_LONGEST_CONNECT = 10
_SEND_ELSEWHERE = (301, 307, 308)  # A 302 or 303 may also follow a write that was carried out.
_IF_MOVED = "If the API has moved, its base_url must be changed."
_CHECK_FIRST = "The server may have carried it out, so check before you repeat it."


@attrs.frozen
class OperationCall:
    """`token` is the user's, if the toolset has a connection."""

    document: Document
    signature: Signature
    access: Access
    client: Client
    context: ciel.Context
    token: str | None

    async def run(self, arguments: Mapping[str, Any]) -> Any:
        try:
            request = await self.client.threads.run(self._request, arguments)
        except UnsendableValue as error:
            text = f"The arguments cannot be sent: {error}"
            return ciel.ToolResult(error=text, error_kind="invalid_arguments")
        exchange = Exchange(self.client, MAX_RESPONSE_BYTES, self.context.mask)
        try:
            async with asyncio.timeout(self.access.timeout):
                response = await exchange.run(request)
        except (TimeoutError, httpx2.HTTPError, ciel.ToolError) as error:
            return self._after_failure(exchange, error)
        if response.is_error:
            return await self._after_error_status(exchange, response)
        if response.status_code in _SEND_ELSEWHERE and not self.signature.is_read:
            raise ciel.ToolError(
                f"{self._label} was not carried out. The server answered {response.status_code} "
                f"{response.reason_phrase}, and such a redirect is not followed. {_IF_MOVED}"
            )
        if exchange.is_cut:
            problem = f"Its answer is longer than {MAX_RESPONSE_BYTES:,} bytes. Ask for less."
            return self._after_failure(exchange, ciel.ToolError(problem))
        selection = self.signature.selection
        answer = await self.client.threads.run(
            present, response, bytes(exchange.body), selection, arguments.get(selection) or []
        )
        if response.has_redirect_location:
            answer = {
                "note": "The server answered with a redirect, which is not followed."
            } | answer
        return envelope(response, self.context.mask) | answer

    @property
    def _label(self) -> str:
        """The template stands for the URL, which may hold values that the model must not see."""
        return f"{self.signature.method} {self.signature.path}"

    def _request(self, arguments: Mapping[str, Any]) -> httpx2.Request:
        access, headers = self.access, self.access.headers
        for field in self.signature.fixed:
            if field.name.lower() in self.document.credentials and field.location != "path":
                self.context.add_secret(str(access.fixed[field.name.lower()]))
        if self.token is not None:
            headers = headers | {"authorization": f"Bearer {self.token}"}
        builder = RequestBuilder(self.document, self.signature, access.fixed, headers)
        request = builder.build(access.base_url, arguments)
        request.extensions["timeout"] = {"connect": _LONGEST_CONNECT}
        request.read()
        return request

    def _after_failure(self, exchange: Exchange, error: Exception) -> Any:
        problem = describe_failure(error, self.access.timeout)
        if not exchange.was_sent and isinstance(error, ciel.ToolError):
            raise ciel.ToolError(f"{self._label} was not sent. {problem}")
        if not exchange.was_sent:
            raise ciel.ToolUnavailable(f"{self._label} could not reach the server. {problem}")
        response, is_read = exchange.response, self.signature.is_read
        if response is not None and response.is_success and not is_read:
            note = f"The request succeeded, so do not repeat it, but its answer is lost. {problem}"
            return envelope(response, self.context.mask) | {"note": note, "body": None}
        status = f" with status {response.status_code}" if response is not None else ""
        text = f"{self._label} broke off{status}. {problem}"
        if not is_read:
            return ciel.ToolResult(error=f"{text} {_CHECK_FIRST}", error_kind="outcome_unknown")
        kind = "timeout" if isinstance(error, TimeoutError) else "failed"
        return ciel.ToolResult(error=text, error_kind=kind)  # type: ignore[arg-type]

    async def _after_error_status(self, exchange: Exchange, response: httpx2.Response) -> Any:
        body, mask = bytes(exchange.body), self.context.mask
        told = await self.client.threads.run(error_text, response, body, mask)
        text = f"{self._label} answered {told}"
        if response.status_code == 401 and self.token is not None and not exchange.has_left:
            raise ciel.TokenRejected(text, challenge=response.headers.get("www-authenticate"))
        if response.status_code in (401, 403) and exchange.has_left:
            text += f"\nIt was redirected to another origin, which gets no credentials. {_IF_MOVED}"
        if response.is_server_error and not self.signature.is_read:
            return ciel.ToolResult(error=f"{text}\n{_CHECK_FIRST}", error_kind="outcome_unknown")
        raise ciel.ToolError(text)
