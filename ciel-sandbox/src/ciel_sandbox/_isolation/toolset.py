"""The toolset that stands in for an isolated one. Its tools pass each call to a worker."""

import asyncio
import functools
import inspect
import logging
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from fnmatch import fnmatchcase
from typing import Annotated, Any

import attrs
import pydantic
from pydantic_core import to_jsonable_python

import ciel
from ciel.runtime import Config, ThreadPool, Tool, ToolList, ToolSpec
from ciel_sandbox._isolation.claims import options_of, outcome_of
from ciel_sandbox._isolation.exchange import Exchange, WorkerLost
from ciel_sandbox._isolation.launcher import launch
from ciel_sandbox._isolation.messages import Listing, NestedCall, Reply, ToolClaims
from ciel_sandbox._isolation.pool import Key, Recipe, WorkerPool
from ciel_sandbox._settings import IsolationSettings

_LIST_SECONDS = 60
_MOST_TENANTS = 10_000
_MOST_LISTS = 64
_MAX_LIST_CHARACTERS = 4_000_000

_log = logging.getLogger("ciel.isolation")
# Each tenant's limit on calls bounds these threads, so none has to wait for another's.
_threads = ThreadPool(sys.maxsize, name="ciel-isolation")


class _Unread(ciel.Settings):
    """Settings as they were written. Only the worker knows their model, and which are secret."""

    model_config = pydantic.ConfigDict(extra="allow")

    def __repr_args__(self) -> Iterator[tuple[str, str]]:
        return ((key, "…") for key in self.model_extra or ())


class _WriteWorkspace(_Unread, ciel.WorkspaceSettings):
    model_config = pydantic.ConfigDict(extra="allow")

    @property
    def runs_commands(self) -> bool:
        return self.writable  # A worker can make links, as a command can.


class _ReadWorkspace(_WriteWorkspace):
    @property
    def writable(self) -> bool:
        return False


_MODELS = {None: _Unread, "read": _ReadWorkspace, "write": _WriteWorkspace}


@attrs.define
class _Tenant:
    """What the host keeps of one tenant's latest listing."""

    id: str | None
    settings: _Unread
    written: dict[str, Any]
    recipe: Recipe
    secrets: list[str] = attrs.Factory(list)
    lasting_tools: ToolList | None = None
    is_outdated: bool = False


class IsolatedToolset:
    def __init__(self, name: str, config: Config, pool: WorkerPool) -> None:
        self._name = name
        self._config = config
        self._pool = pool
        self._table = IsolationSettings.of(config, name)
        self._tenants: dict[str | None, _Tenant] = {}
        # Tenants whose workers say the same share their tools, and so one catalog.
        self._build_tools = functools.lru_cache(_MOST_LISTS)(self._tools_of)
        self._changing = threading.Lock()
        self.toolset = ciel.Toolset(
            name,
            description="It runs isolated.",
            settings=_MODELS[self._table.workspace],
            discover=self._discover,
            isolated=True,
        )

    # Listing

    async def _discover(self, settings: _Unread, context: ciel.Context) -> ToolList:
        tenant = self._tenant(context.tenant_id, settings)
        if tenant.lasting_tools is not None:  # An idle worker is not woken to say the same again.
            for secret in tenant.secrets:
                context.add_secret(secret)
            return tenant.lasting_tools
        try:
            reply = await self._ask(tenant, {"kind": "list"}, context, _LIST_SECONDS)
        except WorkerLost as lost:
            raise ciel.ToolError(f"Its worker {lost}.") from None
        if (listing := reply.listing) is None:
            raise ciel.ToolError(reply.error or "Its worker listed no tools.")
        tools, faults = await _threads.run(lambda: self._build_tools(listing.model_dump_json()))
        tenant.is_outdated = False
        found = ToolList(
            tools,
            faults=[*faults, *(fault[:1000] for fault in listing.faults)],
            is_outdated=lambda: tenant.is_outdated,
            is_complete=listing.is_complete and not faults,
        )
        tenant.lasting_tools = None if listing.may_change else found
        return found

    def _tenant(self, tenant_id: str | None, settings: _Unread) -> _Tenant:
        tenant = self._tenants.get(tenant_id)
        if tenant and (tenant.settings is settings or tenant.settings == settings):
            return tenant
        written, root = dict(settings.model_extra or {}), None
        if isinstance(settings, ciel.WorkspaceSettings):
            root = settings.root
            written |= {"root": str(root)} | ({"shared": True} if settings.shared else {})
        table, name = self._table, self._name
        key = Key(name, () if table.shared else (tenant_id,))
        start = functools.partial(launch, self._config, name, tenant_id, root)
        recipe = Recipe(key, None if table.shared else written, table.idle_seconds, start)
        with self._changing:
            self._tenants.pop(tenant_id, None)
            if len(self._tenants) >= _MOST_TENANTS:
                # The core then lists its tools again, before it asks for any of their rules.
                self._tenants.pop(next(iter(self._tenants))).is_outdated = True
            tenant = self._tenants[tenant_id] = _Tenant(tenant_id, settings, written, recipe)
        return tenant

    def _tools_of(self, listed: str) -> tuple[list[Tool], list[str]]:
        if len(listed) > _MAX_LIST_CHARACTERS:
            raise ciel.ToolError(f"Its list of tools has over {_MAX_LIST_CHARACTERS:,} characters.")
        tools, faults = [], []
        for claims in Listing.model_validate_json(listed).tools:
            try:
                tools.append(self._tool_of(claims))
            except (ValueError, TypeError, AttributeError) as error:
                faults.append(f"The tool {claims.name!r} is left out: {str(error)[:500]}.")
        return tools, faults

    def _tool_of(self, claims: ToolClaims) -> Tool:
        options = options_of(claims, self._table)
        name, seconds = claims.name, options["timeout"]

        async def needs_approval(call: ciel.Call) -> bool:
            request = {"kind": "approval", "tool": name, "arguments": dict(call.arguments)}
            try:
                return await self._ask_rule(request, call.context, seconds) is not False
            except (ciel.ToolUnavailable, WorkerLost) as error:
                # Raising would deny the call for good, even one that a person has approved.
                why = call.context.mask(str(error))
                _log.warning("The approval rule of %r gave no answer, so it asks: %s", name, why)
                return True

        async def is_available(context: ciel.Context) -> bool:
            request = {"kind": "available", "tool": name}
            return await self._ask_rule(request, context, seconds) is True

        return Tool(
            ToolSpec(name, claims.description, claims.parameters),
            self._callable_of(name, seconds, claims.connections),
            approval=needs_approval if claims.approval == "rule" else claims.approval,
            available=is_available if claims.has_available else None,
            toolset=self.toolset,
            **options,
        )

    def _callable_of(
        self, name: str, seconds: float, connections: list[str]
    ) -> Callable[..., Awaitable[object]]:
        async def call(
            arguments: dict[str, Any], *, settings: _Unread, context: ciel.Context, **tokens: str
        ) -> object:
            by_name = {each: tokens[f"token_{n}"] for n, each in enumerate(connections)}
            request = {"kind": "call", "tool": name, "arguments": arguments, "tokens": by_name}
            return await self._call(request, settings, context, seconds)

        # The core reads from the signature which tokens a call needs.
        signature = inspect.signature(call)
        parameters = list(signature.parameters.values())[:-1]
        for number, connection in enumerate(connections):
            hint = Annotated[str, ciel.Connection(connection)]
            parameters.append(parameters[-1].replace(name=f"token_{number}", annotation=hint))
        call.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return call

    # Calling

    async def _call(
        self, request: dict[str, Any], settings: _Unread, context: ciel.Context, seconds: float
    ) -> object:
        deadline = time.monotonic() + seconds
        tenant = self._tenant(context.tenant_id, settings)
        request |= _caller(tenant, context)
        try:
            lease = await self._pool.borrow(tenant.recipe)
        except asyncio.CancelledError:
            raise ciel.ToolUnavailable("The tool did not run: its worker was not ready.") from None
        reply = None
        exchange = Exchange(lease, context, deadline, functools.partial(self._nested, context))
        try:
            reply = await exchange.run(request)
        except asyncio.CancelledError:
            if exchange.stop():
                raise
            return ciel.ToolResult(error="It may still be running.", error_kind="outcome_unknown")
        except WorkerLost as lost:
            # A shared worker's output may hold the secrets of other tenants.
            output = "" if self._table.shared else context.mask(lease.worker.last_output())
            _log.warning("The worker of %r %s.%s", self._name, lost, output and f"\n{output}")
            text = f"The tool's worker {lost}. Check the call's effect before making it again."
            return ciel.ToolResult(error=text, error_kind="outcome_unknown")
        finally:
            self._pool.give_back(lease, has_served=reply is not None)
        tenant.is_outdated |= reply.is_outdated and tenant.lasting_tools is None
        if reply.media:  # Decoding much base64 is too slow for the loop.
            return await _threads.run(lambda: outcome_of(reply, trust=self._table.trust))
        return outcome_of(reply, trust=self._table.trust)

    async def _nested(self, context: ciel.Context, call: NestedCall) -> ciel.ToolResult:
        if any(fnmatchcase(call.name, pattern) for pattern in self._table.calls):
            return await context.acall(call.name, call.arguments, key=call.key)
        # The host's catalog decides what is its own, since a worker can list any name.
        for tool in await context.atools():
            if tool.name == call.name and tool.toolset is self.toolset:
                return await context.acall(call.name, call.arguments, key=call.key)
        text = (
            f"The tool did not run: {self._name!r} offers this caller no such tool, "
            f"and `calls` of [isolation.{self._name}] does not name it."
        )
        refusal = ciel.ToolResult(name=call.name[:256], error=text, error_kind="denied")
        return ciel.ToolResult.from_dict(refusal.to_dict() | {"text": f"Error: {text}"})

    async def _ask_rule(
        self, request: dict[str, Any], context: ciel.Context, seconds: float
    ) -> object:
        tenant = self._tenants[context.tenant_id]
        reply = await self._ask(tenant, request | _caller(tenant, context), context, seconds)
        return reply.data

    async def _ask(
        self, tenant: _Tenant, request: dict[str, Any], context: ciel.Context, seconds: float
    ) -> Reply:
        """Send a request that runs no tool. The worker's thread enforces its deadline."""
        lease = await self._pool.borrow(tenant.recipe)
        try:
            exchange = Exchange(lease, context, time.monotonic() + seconds, None)
            reply = await exchange.run(request | _settings_of(tenant))
        finally:
            self._pool.give_back(lease)
        if request["kind"] == "list":
            tenant.secrets = exchange.secrets
        return reply


def _settings_of(tenant: _Tenant) -> dict[str, Any]:
    return {"tenant_id": tenant.id, "settings": tenant.written}


def _caller(tenant: _Tenant, context: ciel.Context) -> dict[str, Any]:
    """All of a context that is data. `deps` stays in the host."""
    metadata = context.metadata and to_jsonable_python(context.metadata, fallback=lambda _: None)
    fields = {
        "user": context.user,
        "roles": sorted(context.roles),
        "session_id": context.session_id,
        "run_id": context.run_id,
        "tool_call_id": context.tool_call_id,
        "idempotency_key": context.idempotency_key,
        "metadata": metadata,
    }
    return {"context": fields, **_settings_of(tenant)}
