"""Where a toolset's description comes from, and when it is read.

The operator's is read once. A tenant's is fetched by that tenant, with its own credentials, each
time its tools are listed, so that no tenant gets a description which only another may fetch.
"""

import time
import weakref
from collections.abc import Mapping
from pathlib import Path

import ciel
from ciel.runtime import ThreadPool, ToolList, run_sync
from ciel_http import HttpSettings
from ciel_openapi._calling.download import download
from ciel_openapi._config import TENANT, Access, OperatorApi, OwnApi, is_url
from ciel_openapi._documents import as_bytes, document_of, slot_for
from ciel_openapi._reading.document import Document
from ciel_openapi._reading.limits import OPERATOR, DocumentError, UnmatchedName
from ciel_openapi._reading.limits import TENANT as TENANT_LIMITS
from ciel_openapi._tools import ToolMaker, choices_of

Networks = tuple[HttpSettings, HttpSettings]

_FAILURE_SECONDS = 1  # The tenants that have waited for a failed attempt do not each repeat it.

# Each tenant reads one description at a time, whatever the number of its toolsets.
_threads = weakref.WeakValueDictionary[str | None, ThreadPool]()


class OperatorSource:
    def __init__(
        self,
        toolset: ciel.Toolset,
        session: ciel.Resource,
        api: OperatorApi,
        folder: Path,
        networks: Networks,
    ) -> None:
        self._api = api
        self._folder = folder
        self._networks = networks
        self._maker = ToolMaker(toolset, session, api.connection, OPERATOR)
        self._threads = ThreadPool(2, name="ciel-openapi")
        self._document: Document | None = None
        self._failure = -float("inf"), ""
        self._latest: object = None  # It keeps the tools while all their tenants are idle.

    async def list_tools(self, access: Access) -> ToolList:
        choices = choices_of(self._api, access)
        try:
            document = self._document or await self._threads.run(self._read_once)
            shared = self._maker.cached(document, choices)
            shared = shared or await self._threads.run(self._maker.make, document, choices)
        except ciel.ToolError as error:
            spec = self._api.spec
            is_file = not isinstance(spec, Mapping) and not is_url(spec)
            raise _unusable(error, f" {spec}" if is_file else "") from None
        self._latest = shared
        return shared.as_list()

    def _read_once(self) -> Document:
        slot = slot_for(self)
        with slot.lock:
            failed_at, problem = self._failure
            if self._document is None and time.monotonic() < failed_at + _FAILURE_SECONDS:
                raise DocumentError(problem)
            try:
                self._document = self._document or document_of(self._read(), OPERATOR)
            except DocumentError as error:
                self._failure = time.monotonic(), str(error)
                raise
            return self._document

    def _read(self) -> bytes:
        api = self._api
        if isinstance(api.spec, Mapping):
            return as_bytes(api.spec)
        if is_url(api.spec):
            headers = {name: text for name, text in api.headers.items() if TENANT not in text}
            fetching = download(
                api.spec,
                networks=self._networks,
                limit=OPERATOR.size,
                base_url=api.base_url.replace(TENANT, "-"),
                headers=headers,
            )
            return run_sync(fetching).data or b""
        try:
            with open(self._folder / Path(api.spec).expanduser(), "rb") as file:
                return file.read()
        except OSError as error:
            raise DocumentError(f"it cannot be read ({error.strerror}).") from None


class TenantSource:
    def __init__(self, toolset: ciel.Toolset, session: ciel.Resource, networks: Networks) -> None:
        self._networks = networks
        self._maker = ToolMaker(toolset, session, None, TENANT_LIMITS)
        self._known = weakref.WeakValueDictionary[tuple[str | None, str], Document]()
        self._etags = weakref.WeakKeyDictionary[Document, dict[str, str]]()

    async def list_tools(self, api: OwnApi, access: Access, tenant_id: str | None) -> ToolList:
        threads = _threads.setdefault(tenant_id, ThreadPool(1, name="ciel-openapi"))
        choices = choices_of(api, access)
        try:
            document = await self._fetch(api, access, tenant_id, threads)
            shared = self._maker.cached(document, choices)
            shared = shared or await threads.run(self._maker.make, document, choices)
        except ciel.ToolError as error:
            raise _unusable(error, "") from None
        finally:
            threads.close()
        return shared.as_list()

    async def _fetch(
        self, api: OwnApi, access: Access, tenant_id: str | None, threads: ThreadPool
    ) -> Document:
        known = self._known.get((tenant_id, api.spec))
        data, etag = await download(
            api.spec,
            base_url=access.base_url,
            headers=access.headers,
            networks=self._networks,
            limit=TENANT_LIMITS.size,
            etag=self._etags.get(known, {}).get(api.spec) if known else None,
        )
        if known and data is None:
            return known
        document = await threads.run(document_of, data or b"", TENANT_LIMITS)
        if etag:
            self._known[tenant_id, api.spec] = document
            self._etags.setdefault(document, {})[api.spec] = etag
        return document


def _unusable(error: ciel.ToolError, name: str) -> ciel.ToolError:
    if isinstance(error, UnmatchedName):
        return error
    return ciel.ToolError(f"The API description{name} cannot be used: {error}")
