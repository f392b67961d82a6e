"""From a tenant id to that tenant's view, behind a bounded cache."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from ciel._aio import tasks, threads
from ciel._aio.cache import Cache
from ciel._setup.catalog import Catalog
from ciel._setup.config import Config, check_tenant_id
from ciel._setup.plugins import Plugins, toolsets_of
from ciel._setup.registry import ToolRegistry
from ciel._setup.shelf import Shelf
from ciel._setup.table import Place, Table
from ciel._setup.tenant import Tenant
from ciel._setup.workspaces import Workspaces
from ciel._tools.tool import Tool
from ciel._tools.toolset import Toolset
from ciel._values.errors import TenantRequired, UnknownTenant

MAX_TENANTS = 10_000
MAX_CATALOGS = 1_000
SOURCE_SECONDS = 60  # How long a source's answer is kept.
SOURCE_TIMEOUT = 30

Discover = Callable[[Tenant, Toolset], Awaitable[Iterable[Tool]]]


class _Entry(NamedTuple):
    tenant: Tenant
    version: tuple[int, int]
    expires: float


class Tenancy:
    """Lays a tenant's table over the common one, and applies both to the registry."""

    def __init__(
        self, registry: ToolRegistry, config: Config, plugins: Plugins, discover: Discover
    ) -> None:
        self._registry = registry
        self._config = config
        self._discover = discover
        self._sources: list[Callable[[str], Any]] = plugins.ask("ciel_tenant_source")
        self.is_declared = config._declares_tenants or bool(self._sources)
        open_ended = bool(self._sources) or "*" in config._tenants
        self._workspaces = Workspaces(config, open_ended=open_ended) if self.is_declared else None
        self._tenants: Cache[str | None, _Entry] = Cache(MAX_TENANTS)
        self._catalogs: Cache[object, tuple[Catalog, list[Toolset]]] = Cache(MAX_CATALOGS)
        self._flights: dict[object, asyncio.Task[Tenant]] = {}
        self._invalidations = 0

        for toolset in toolsets_of(plugins).values():
            is_common = registry._has(toolset.name, None) or not self.is_declared
            registry.register_toolset(toolset, enabled=is_common)
        self._shelf = Shelf(registry, config)
        self.enable_for_all(config._common.toolsets, config._common.place)

    def enable_for_all(self, names: Iterable[str], place: Place | None = None) -> None:
        layer = Table(place=place or Place(""), toolsets=tuple(names))
        self._shelf.fetch(layer)
        for name in layer.toolsets:
            self._registry.enable_toolset(name)

    def check(self) -> None:
        """Raise for every mistake that shows without a tenant."""
        catalog, _ = self._catalog(None, (self._config._common,))
        offered = {tool.name for tool in catalog.tools}
        for layer in (self._config._common, *self._config._tenants.values()):
            self._shelf.check_toolsets(layer)
            self._shelf.check_policy(layer, offered, [])

    async def resolve(self, tenant_id: str | None) -> Tenant:
        version = self._registry._version(tenant_id if isinstance(tenant_id, str) else None)
        entry = self._tenants.get(tenant_id) if isinstance(tenant_id, str | None) else None
        if entry and entry.version == version and entry.expires > time.monotonic():
            return entry.tenant
        self._admit(tenant_id)
        if not self._sources and not self._registry._can_discover:
            return await self._refresh(tenant_id, entry, version)
        # Calls that arrive together share one look-up.
        flight = (asyncio.get_running_loop(), tenant_id, version, self._invalidations)
        if flight not in self._flights:
            task = tasks.keep(asyncio.create_task(self._refresh(tenant_id, entry, version)))
            task.add_done_callback(lambda _: self._land(flight))
            self._flights[flight] = task
        return await asyncio.shield(self._flights[flight])

    def _land(self, flight: object) -> None:
        task = self._flights.pop(flight)
        if not task.cancelled():
            task.exception()  # Its callers may all have left.

    async def _refresh(
        self, tenant_id: str | None, entry: _Entry | None, version: tuple[int, int]
    ) -> Tenant:
        invalidations = self._invalidations
        layers = await self._layers(tenant_id)
        if entry and entry.version == version and entry.tenant.layers == layers:
            tenant = entry.tenant
        else:
            tenant = await self._build(tenant_id, layers)
        # What was read before an invalidation is stale, and a missing variable may yet be set.
        if invalidations == self._invalidations and tenant.is_sound:
            from_source = self._sources and tenant_id not in self._config._tenants
            expires = time.monotonic() + SOURCE_SECONDS if from_source else math.inf
            self._tenants.put(tenant_id, _Entry(tenant, version, expires))
        return tenant

    def invalidate(self, tenant_id: str | None) -> None:
        self._invalidations += 1
        self._tenants.drop(tenant_id)
        if self._workspaces and tenant_id:
            self._workspaces.forget(tenant_id)

    def _admit(self, tenant_id: str | None) -> None:
        if tenant_id is not None:
            check_tenant_id(tenant_id)
        elif self.is_declared:
            raise TenantRequired(
                "Tenants are declared, so pass tenant_id= to say whose call it is."
            )

    async def _layers(self, tenant_id: str | None) -> tuple[Table, ...]:
        common, declared = self._config._common, self._config._tenants
        if not self.is_declared or tenant_id is None:
            return (common,)
        if tenant_id in declared:
            return common, declared[tenant_id]
        for source in self._sources:
            async with asyncio.timeout(SOURCE_TIMEOUT):
                answer = await threads.call(source, tenant_id)
            if answer is not None:
                place = Place(f"The tenant source, for {tenant_id!r}")
                return common, Table.read(answer, place, trusted=False)
        if "*" in declared:
            return common, declared["*"]
        # No suggestion: this text may reach a tenant, who must not learn of the others.
        raise UnknownTenant(
            f'There is no tenant {tenant_id!r}. Declare it, or admit any id with [tenants."*"].'
        )

    async def _build(self, tenant_id: str | None, layers: tuple[Table, ...]) -> Tenant:
        catalog, dynamic = self._catalog(tenant_id, layers)
        tenant = Tenant(
            tenant_id, layers, catalog, folder=self._config.folder, workspaces=self._workspaces
        )
        if dynamic:
            tenant.prepare(dynamic)
            offers, _ = self._registry._select(tenant_id, _own_toolsets(layers))
            for toolset in dynamic:
                offers += [(toolset.name, tool) for tool in await self._discover(tenant, toolset)]
            tenant.catalog = Catalog(offers, *_policy(layers))
            tenant.prepare(tenant.catalog.settings_owners)
        for layer in layers:
            self._shelf.check_toolsets(layer)
            is_common = layer is self._config._common
            self._shelf.check_policy(layer, tenant.catalog.offered, dynamic if is_common else None)
        return tenant

    def _catalog(
        self, tenant_id: str | None, layers: tuple[Table, ...]
    ) -> tuple[Catalog, list[Toolset]]:
        """The tools that are known in advance, and the toolsets that discover more."""
        self._shelf.fetch(layers[-1], tenant_id)
        also, policy = _own_toolsets(layers), _policy(layers)
        common_version, own_version = self._registry._version(tenant_id)
        key = (also, policy, common_version, own_version and (tenant_id, own_version))
        if cached := self._catalogs.get(key):
            return cached
        offers, sources = self._registry._select(tenant_id, also)
        dynamic = [source for source in dict.fromkeys(sources) if source.discover]
        return self._catalogs.put(key, (Catalog(offers, *policy), dynamic))


def _own_toolsets(layers: tuple[Table, ...]) -> frozenset[str]:
    return frozenset(name for layer in layers[1:] for name in layer.toolsets)


def _policy(layers: tuple[Table, ...]) -> tuple[frozenset[str], frozenset[str]]:
    """The names under `deny`, and those under `approval`."""
    return (
        frozenset(name for layer in layers for name in layer.deny),
        frozenset(name for layer in layers for name in layer.approval),
    )
