"""The tools of a description. Tenants that make the same choices share the very same tools."""

import weakref
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import ciel
from ciel.runtime import Tool, ToolList, ToolSpec
from ciel_openapi._calling.call import OperationCall
from ciel_openapi._config import Access, ApiKeys
from ciel_openapi._documents import remembering_refusal, slot_for
from ciel_openapi._reading.document import Document
from ciel_openapi._reading.endpoints import Endpoint, EndpointReader, Selection
from ciel_openapi._reading.limits import Limits, cpu_limit
from ciel_openapi._reading.signatures import Supplied

_SPARE_SECONDS = 10  # The call's own deadline comes first, since it knows what was sent.


class Choices(NamedTuple):
    """All that shapes the tools. The values of `fixed` and `headers` are no part of it."""

    selection: Selection
    supplied: Supplied
    approve_writes: bool
    timeout: float


def choices_of(keys: ApiKeys, access: Access) -> Choices:
    selection = Selection(
        None if keys.tags is None else tuple(keys.tags),
        None if keys.tools is None else tuple(keys.tools),
        tuple(keys.exclude),
        keys.prefix,
    )
    supplied = Supplied(frozenset(access.fixed), frozenset(access.headers))
    return Choices(selection, supplied, keys.approve_writes, keys.timeout)


class SharedTools:
    """Each of its tools refers to it, so it lives for as long as any tenant has one."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.tools: list[Tool] = []
        self.faults: list[str] = []

    def as_list(self) -> ToolList:
        return ToolList(self.tools, faults=self.faults, is_complete=not self.faults)


class ToolMaker:
    """Makes one toolset's tools.

    Args:
        session: The resource that gives a tenant's `Access` and its client.
    """

    def __init__(
        self, toolset: ciel.Toolset, session: ciel.Resource, connection: str | None, limits: Limits
    ) -> None:
        self._toolset = toolset
        self._session = session
        self._connection = connection
        self._limits = limits
        self._made = weakref.WeakValueDictionary[tuple[Document, Choices], SharedTools]()

    def cached(self, document: Document, choices: Choices) -> SharedTools | None:
        return self._made.get((document, choices))

    def make(self, document: Document, choices: Choices) -> SharedTools:
        """This blocks, so call it in a thread."""
        slot = slot_for((self, document, choices))
        inputs = document.digest, choices, self._limits
        with slot.lock, remembering_refusal(inputs), cpu_limit(self._limits.cpu_seconds):
            if (shared := self.cached(document, choices)) is None:
                shared = SharedTools(document)
                reader = EndpointReader(document, choices.selection, choices.supplied, self._limits)
                shared.tools = [self._tool(shared, each, choices) for each in reader.read()]
                shared.faults = reader.faults
                self._made[document, choices] = shared
            return shared

    def _tool(self, shared: SharedTools, endpoint: Endpoint, choices: Choices) -> Tool:
        is_read = endpoint.signature.is_read
        return Tool(
            ToolSpec(endpoint.name, endpoint.description, endpoint.shown_schema),
            self._callable(shared, endpoint),
            full_schema=endpoint.full_schema,
            timeout=choices.timeout + _SPARE_SECONDS,
            read_only=is_read,
            approval=choices.approve_writes and not is_read,
            targets=endpoint.targets,
            serial=f"openapi:{self._toolset.name}",
            toolset=self._toolset,
        )

    def _callable(self, shared: SharedTools, endpoint: Endpoint) -> Callable[..., Any]:
        signature, resource = endpoint.signature, self._session

        async def call(
            arguments: dict[str, Any],
            context: ciel.Context,
            session: Annotated[Any, resource],
            token: str | None = None,
        ) -> Any:
            access, client = session
            operation = OperationCall(shared.document, signature, access, client, context, token)
            return await operation.run(arguments)

        if self._connection is None:
            return call
        connection = ciel.Connection(self._connection)

        async def call_as_user(
            arguments: dict[str, Any],
            context: ciel.Context,
            session: Annotated[Any, resource],
            token: Annotated[str, connection],
        ) -> Any:
            return await call(arguments, context, session, token)

        return call_as_user
