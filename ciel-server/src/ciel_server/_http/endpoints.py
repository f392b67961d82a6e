"""An endpoint: its description, and the steps that each request to it passes."""

import contextlib
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any

import attrs
import pydantic
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

import ciel
from ciel_server._http.inputs import ID_PATTERN, LONGEST_ID, read_json, validate
from ciel_server._http.responses import json_response
from ciel_server._refusals import Refusal, not_found, refusal_for
from ciel_server._service import Service

EVENT_STREAM = "text/event-stream"
_OPEN_BODY_BYTES = 8192


@attrs.frozen
class Exchange:
    """One request, as a handler gets it."""

    service: Service
    _request: Request | None
    _caller: ciel.Caller | None

    @property
    def request(self) -> Request:
        assert self._request is not None, "A page cannot call an endpoint that reads its request."
        return self._request

    @property
    def caller(self) -> ciel.Caller:
        assert self._caller is not None, "An open endpoint has no caller."
        return self._caller


Handler = Callable[..., Awaitable[Any]]


@attrs.frozen
class Endpoint:
    """A route. Its handler gets an `Exchange`, the ids in its path, and `query` and `body`.

    Attributes:
        returns: The type of its JSON, the media type of anything else, or None for no content.
        is_open: It needs no caller.
        takes_messages: Its body may hold attachments, and so has the larger limit.
    """

    method: str
    path: str
    handler: Handler
    returns: Any = attrs.field(default=None, kw_only=True)
    query: type[pydantic.BaseModel] | None = attrs.field(default=None, kw_only=True)
    body: type[pydantic.BaseModel] | None = attrs.field(default=None, kw_only=True)
    status: int = attrs.field(default=200, kw_only=True)
    is_open: bool = attrs.field(default=False, kw_only=True)
    takes_messages: bool = attrs.field(default=False, kw_only=True)

    async def call(
        self, exchange: Exchange, ids: Mapping[str, str], query: Mapping[str, Any], body: Any
    ) -> Any:
        """Validate the input, and return the handler's answer. An exception becomes a refusal."""
        # A host's mount path may have parameters of its own.
        arguments: dict[str, Any] = {name: ids[name] for name in re.findall(r"{(\w+)}", self.path)}
        for name, value in arguments.items():
            is_id = len(value) <= LONGEST_ID and re.fullmatch(ID_PATTERN, value)
            if not is_id and name != "name":  # A connection's name is any text.
                raise not_found(name.removesuffix("_id"))
        if self.query:
            given = {name: value for name, value in query.items() if value != ""}
            arguments["query"] = validate(self.query, given)
        if self.body:
            arguments["body"] = validate(self.body, body)
        try:
            return await self.handler(exchange, **arguments)
        except Exception as error:
            if type(error) is ValueError and query.get("cursor"):  # The ledger does not know it.
                raise Refusal(422, "cursor: It is not valid. Start at the first page.") from None
            raise refusal_for(error) from None


def routes(service: Service, endpoints: Iterable[Endpoint]) -> list[Route]:
    return [Route(each.path, _Served(service, each), methods=[each.method]) for each in endpoints]


@attrs.frozen
class _Served:
    _service: Service
    _endpoint: Endpoint

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, endpoint, request = self._service, self._endpoint, Request(scope, receive)
        with contextlib.ExitStack() as held:
            caller = None if endpoint.is_open else await self._admit(request, held)
            answer = await endpoint.call(
                Exchange(service, request, caller),
                request.path_params,
                request.query_params,
                await self._read_body(request, caller),
            )
            if answer is None:
                answer = Response(status_code=204)
            elif not isinstance(answer, Response):
                answer = json_response(answer, endpoint.status)
            await answer(scope, receive, send)

    async def _admit(self, request: Request, held: contextlib.ExitStack) -> ciel.Caller:
        if (caller := await self._service.caller_of(request)) is None:
            raise Refusal(401, "Sign in first, or send valid credentials with the request.")
        limiter = self._service.limiter
        is_stream = self._endpoint.returns == EVENT_STREAM
        held.enter_context((limiter.streams if is_stream else limiter.requests).holding(caller))
        return caller

    async def _read_body(self, request: Request, caller: ciel.Caller | None) -> Any:
        endpoint, limits = self._endpoint, self._service.settings.limits
        if endpoint.body is None:
            return None
        if caller is None:
            return await read_json(request, _OPEN_BODY_BYTES)
        limit = limits.chat_body_bytes if endpoint.takes_messages else limits.body_bytes
        return await read_json(
            request, limit, partial(self._service.limiter.byte_rate.take, caller)
        )
