"""What the console's pages need of the server."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import pydantic_core
from starlette.requests import Request
from starlette.routing import compile_path

import ciel
from ciel_server._api.account import describe_caller
from ciel_server._api.shapes import Me
from ciel_server._api.table import ENDPOINTS
from ciel_server._api.views import sign_in_path
from ciel_server._http.addresses import public_url
from ciel_server._http.endpoints import Exchange
from ciel_server._http.inputs import read_json
from ciel_server._http.protection import base_of
from ciel_server._refusals import Refusal, log
from ciel_server._service import Service

_PATTERNS = [(endpoint, compile_path(endpoint.path)[0]) for endpoint in ENDPOINTS]


class Pages:
    """`get` and `post` call the JSON API's handlers, for a caller that has been authenticated."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.has_sign_in = service.sign_in is not None
        self.sign_ins = service.sign_ins

    async def caller(self, request: Request) -> ciel.Caller | None:
        return await self._service.caller_of(request)

    def base(self, request: Request) -> str:
        return base_of(request)

    async def me(self, caller: ciel.Caller) -> Me:
        return describe_caller(self._service, caller)

    async def read_json(self, request: Request) -> Any:
        return await read_json(request, self._service.settings.limits.body_bytes)

    async def begin_sign_in(
        self, request: Request, caller: ciel.Caller, name: str, *, entry_id: str | None, note: str
    ) -> str:
        """Each connection has its own callback, so that no provider can answer for another."""
        if (url := public_url(request, self._service.settings)) is None:
            log.error("A sign-in needs this server's address. Set public_url under [server].")
            raise Refusal(500, "The server does not know its address. Set public_url in [server].")
        redirect_uri = f"{url}{sign_in_path(name)}/callback"
        return await self.sign_ins.begin(
            caller, name, redirect_uri=redirect_uri, entry_id=entry_id, note=note
        )

    async def get(self, caller: ciel.Caller, path: str, /, **query: Any) -> Any:
        return await self._call(caller, "GET", path, query, None)

    async def post(self, caller: ciel.Caller, path: str, body: Any) -> Any:
        return await self._call(caller, "POST", path, {}, body)

    async def _call(
        self, caller: ciel.Caller, method: str, path: str, query: Mapping[str, Any], body: Any
    ) -> Any:
        for endpoint, pattern in _PATTERNS:
            if endpoint.method == method and (match := pattern.match(path)):
                ids = {name: unquote(value) for name, value in match.groupdict().items()}
                exchange = Exchange(self._service, None, caller)
                with self._service.limiter.requests.holding(caller):
                    answer = await endpoint.call(exchange, ids, query, body)
                return pydantic_core.to_jsonable_python(answer)
        raise Refusal(404, "There is nothing at this path.")
