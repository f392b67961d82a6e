"""From a tenant id to that tenant's view, behind a bounded cache."""

from __future__ import annotations

import asyncio
import functools
import math
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

import attrs
import pydantic

from ciel._aio.cache import Cache
from ciel._aio.forks import new_lock
from ciel._aio.slots import NoFreeThread, Slots, call_in_slots
from ciel._aio.tasks import keep
from ciel._config.config import Config, check_tenant_id, parsed
from ciel._config.layer import KEYS, ConfigLayer, Location
from ciel._plugins.manager import Plugins, functions_of, toolsets_of
from ciel._tenants.catalog import Catalog, Policy
from ciel._tenants.discovery import Discovery, Listing
from ciel._tenants.integrations import NO_OWN_TOOLSETS, Integrations
from ciel._tenants.loader import ToolsetLoader
from ciel._tenants.registry import ToolRegistry, contents_of
from ciel._tenants.tenant import SettingsRules, StaticTools, Tenant
from ciel._tenants.workspaces import Workspaces
from ciel._tools.tool import Toolset
from ciel._values.context import NO_ROLES
from ciel._values.errors import CielError, PluginError, TenantRequired, UnknownTenant
from ciel._values.secrets import RecentSecrets

MAX_TENANTS = 10_000
MAX_CATALOGS = 1_000
SOURCE_SECONDS = 60  # A source's answer is kept this long.
SOURCE_TIMEOUT = 30
SOURCE_THREADS = 64
SOURCE_THREADS_PER_TENANT = 2

_TENANT_ID = (str, type(None))

ListTools = Callable[[Tenant, Toolset], Awaitable[Listing]]


class TenantSourceTimeout(CielError, TimeoutError):
    """A tenant source did not answer in time."""


@attrs.define
class _Cached:
    tenant: Tenant
    expires: float
    registry_version: tuple[int, int]
    checked_at_change: int = -1  # While the registry's count is the same, nothing has changed.


class TenantResolver:
    """Lays a tenant's table over the common one, and applies both to the registry."""

    def __init__(
        self,
        registry: ToolRegistry,
        config: Config,
        plugins: Plugins,
        toolset_names: Iterable[str],
        list_tools: ListTools,
    ) -> None:
        self._registry = contents_of(registry)
        self._config = parsed(config)
        self._list_tools = list_tools
        self._sources = functions_of(plugins, "ciel_tenant_source")
        self.is_declared = self._config.declares_tenants or bool(self._sources)
        open_ended = bool(self._sources) or "*" in self._config.tenants
        workspaces = Workspaces(self._config, open_ended=open_ended) if self.is_declared else None
        self._rules = SettingsRules(config.folder, workspaces, _plugin_tables(plugins))
        self._integrations = Integrations(plugins, config.folder)
        self._plugin_keys = [*self._rules.plugin_tables, *self._integrations.builders]

        self._tenants: Cache[str | None, _Cached] = Cache(MAX_TENANTS)
        self._static_tools: Cache[object, StaticTools] = Cache(MAX_CATALOGS)
        self._added_secrets: Cache[str | None, RecentSecrets] = Cache(MAX_TENANTS)
        # Calls that arrive together on one loop share one look-up.
        self._look_ups: dict[str | None, dict[object, asyncio.Task[Any]]] = {}
        self._lock = new_lock()
        self._source_threads = Slots(SOURCE_THREADS)
        self._source_threads_per_tenant = Slots(SOURCE_THREADS_PER_TENANT)

        self.loader = ToolsetLoader(registry, config, plugins)
        self.loader.add_from_plugins(toolsets_of(plugins).values(), enabled=not self.is_declared)
        self.loader.register(toolset_names)
        self.loader.enable_for_all(self._config.common)

    def check_keys(self) -> None:
        """Refuse a key of the config that neither Ciel nor a plugin owns."""
        owned = self._plugin_keys
        self._config.check_tables([*owned, *self._config.tables_read], owned)

    def check_names(self) -> None:
        """Refuse every wrong name of a toolset, setting or tool that shows without a tenant."""
        self.loader.check_isolated()
        catalog = self._select_tools(None, (self._config.common,)).catalog
        catalog.view(NO_ROLES)  # This raises if two tools have one name.
        for layer in (self._config.common, *self._config.tenants.values()):
            self.loader.check_toolsets(layer)
            if layer is self._config.common or not self._integrations.are_in(layer):
                self.loader.check_policy(layer, catalog.offered | catalog.of_sub_agents, [])

    def common_tool_names(self) -> frozenset[str]:
        """Return the names of the tools that are known without a tenant, with sub-agents' tools."""
        catalog = self._select_tools(None, (self._config.common,)).catalog
        return frozenset(catalog.offered | catalog.of_sub_agents)

    def cached(self, tenant_id: str | None) -> Tenant | None:
        """Return the tenant if nothing has changed since it was resolved."""
        entry = self._tenants.get(tenant_id) if isinstance(tenant_id, _TENANT_ID) else None
        if entry is None or entry.expires <= time.monotonic():
            return None
        if entry.checked_at_change != (changes := self._registry.changes):
            if entry.registry_version != self._registry.version(tenant_id):
                return None
            entry.checked_at_change = changes
        return entry.tenant

    def is_current(self, tenant: Tenant) -> bool:
        return self.cached(tenant.id) is (tenant.common or tenant)

    async def resolve(
        self,
        tenant_id: str | None,
        tool_name: str | None = None,
        user: str | None = None,
        roles: frozenset[str] = NO_ROLES,
    ) -> Tenant:
        """Return a tenant's view. With `tool_name`, it does not wait for unrelated toolsets."""
        tenant = self.cached(tenant_id) or await self._load(tenant_id)
        if tenant.discoveries:
            if user and tenant.user_views:
                tenant = tenant.as_seen_by(user, roles)
            await self._discover(tenant, tool_name)
        return tenant

    def invalidate(self, tenant_id: str | None) -> None:
        with self._lock:
            self._tenants.drop(tenant_id)
            self._look_ups.pop(tenant_id, None)
        if self._rules.workspaces and tenant_id:
            self._rules.workspaces.forget(tenant_id)

    # Finding a tenant's layers

    async def _load(self, tenant_id: str | None) -> Tenant:
        if tenant_id is not None:
            check_tenant_id(tenant_id)
        elif self.is_declared:
            raise TenantRequired(
                "Tenants are declared, so pass tenant_id= to say whose call it is."
            )

        earlier = self._tenants.get(tenant_id)
        if earlier and earlier.expires > time.monotonic():  # Only the registry has changed.
            return self._cache(tenant_id, earlier.tenant.layers, earlier.expires)
        if tenant_id is None or not self._sources or tenant_id in self._config.tenants:
            return self._cache(tenant_id, self._layers_in_config(tenant_id), math.inf)
        tenant: Tenant | None = None
        while tenant is None:  # An answer that was read before an invalidation is stale.
            tenant = await asyncio.shield(self._shared_look_up(tenant_id))
        return tenant

    def _layers_in_config(self, tenant_id: str | None) -> tuple[ConfigLayer, ...]:
        common, declared = self._config.common, self._config.tenants
        if not self.is_declared or tenant_id is None:
            return (common,)
        if own := declared.get(tenant_id) or declared.get("*"):
            return common, own
        # There is no suggestion, because this text may reach a tenant.
        raise UnknownTenant(
            f'There is no tenant {tenant_id!r}. Declare it, or admit any id with [tenants."*"].'
        )

    def _shared_look_up(self, tenant_id: str) -> asyncio.Task[Tenant | None]:
        loop = asyncio.get_running_loop()

        def forget(task: asyncio.Task[Tenant | None]) -> None:
            with self._lock:
                if self._look_ups.get(tenant_id, {}).get(loop) is task:
                    del self._look_ups[tenant_id][loop]
                    if not self._look_ups[tenant_id]:
                        del self._look_ups[tenant_id]
            if not task.cancelled():
                task.exception()  # Its callers may all have left.

        with self._lock:
            running = self._look_ups.setdefault(tenant_id, {})
            if loop not in running or running[loop].done():
                running[loop] = keep(loop.create_task(self._look_up(tenant_id)))
                running[loop].add_done_callback(forget)
            return running[loop]

    async def _look_up(self, tenant_id: str) -> Tenant | None:
        await asyncio.sleep(0)  # Under an eager task factory, this task is not registered yet.
        own = await self._ask_sources(tenant_id)
        layers = (self._config.common, own) if own else self._layers_in_config(tenant_id)
        with self._lock:
            if asyncio.current_task() not in self._look_ups.get(tenant_id, {}).values():
                return None
            return self._cache(tenant_id, layers, time.monotonic() + SOURCE_SECONDS)

    async def _ask_sources(self, tenant_id: str) -> ConfigLayer | None:
        slots = [(self._source_threads_per_tenant, tenant_id), (self._source_threads, None)]
        for source in self._sources:
            try:
                async with asyncio.timeout(SOURCE_TIMEOUT) as deadline:
                    answer = await call_in_slots(source, tenant_id, slots=slots)
            except TimeoutError as error:
                if not deadline.expired() and not isinstance(error, NoFreeThread):
                    raise
                raise TenantSourceTimeout(
                    f"The tenant source {getattr(source, '__qualname__', type(source).__name__)} "
                    f"does not answer: a look-up has passed the limit of {SOURCE_TIMEOUT} s. "
                    "Check its database, and give its queries a timeout."
                ) from None
            if answer is not None:
                location = Location(f"The tenant source, for {tenant_id!r}")
                return ConfigLayer.read(self._checked(answer, location), location, trusted=False)
        return None

    def _checked(self, answer: object, location: Location) -> Mapping[str, Any]:
        known = (*KEYS, *self._plugin_keys)
        for key in ("mcp", "openapi"):
            if key in location.table(answer) and key not in known:
                raise location.error(f'its plugin is off. Add plugins = ["{key}"].', key)
        return location.table(answer, known)

    # Building its view

    def _cache(
        self, tenant_id: str | None, layers: tuple[ConfigLayer, ...], expires: float
    ) -> Tenant:
        with self._lock:
            earlier, version = self._tenants.get(tenant_id), self._registry.version(tenant_id)
            if earlier is None or earlier.tenant.layers != layers:
                tenant = self._build(tenant_id, layers, [])
            elif earlier.registry_version != version:
                tenant = self._build(tenant_id, layers, earlier.tenant.discoveries)
            else:
                tenant = earlier.tenant
            self._tenants.put(tenant_id, _Cached(tenant, expires, version))
        return tenant

    def _build(
        self, tenant_id: str | None, layers: tuple[ConfigLayer, ...], earlier: list[Discovery]
    ) -> Tenant:
        static = self._select_tools(tenant_id, layers)
        for layer in layers:
            self.loader.check_toolsets(layer)
        kept = {discovery.toolset: discovery for discovery in earlier}
        own = NO_OWN_TOOLSETS
        if tenant_id and len(layers) > 1 and self._integrations.are_in(layers[-1]):
            taken = {name for name, _ in static.offers} | {t.name for t in static.discovering}
            own = self._integrations.read(layers[-1], tenant_id, taken)
        discovering = [*static.discovering, *own.settings]
        discoveries = [kept.get(toolset) or Discovery(toolset) for toolset in discovering]
        added = self._added_secrets.get(tenant_id) or self._added_secrets.put(
            tenant_id, RecentSecrets()
        )
        tenant = Tenant(tenant_id, layers, static, discoveries, added, self._rules, own)
        owners = [*static.catalog.settings_owners, *static.discovering]
        tenant.read_settings([*owners, *self._rules.plugin_tables])
        self._check_policy(tenant)
        return tenant

    def _select_tools(self, tenant_id: str | None, layers: tuple[ConfigLayer, ...]) -> StaticTools:
        """Tenants with the same toolsets and the same policy share the result."""
        self.loader.load(layers[-1], tenant_id)
        requested, policy = frozenset(layers[-1].toolsets), Policy.of(layers)
        common_version, own_version = self._registry.version(tenant_id)
        key = (requested, policy, common_version, own_version and (tenant_id, own_version))
        if cached := self._static_tools.get(key):
            return cached
        offers, toolsets = self.loader.select(tenant_id, requested)
        discovering = [toolset for toolset in toolsets if toolset.discover]
        catalog = Catalog(offers, (), policy)
        static = StaticTools(offers, policy, catalog, discovering, weakref.WeakValueDictionary())
        return self._static_tools.put(key, static)

    def _check_policy(self, tenant: Tenant) -> None:
        """Raise for a name that matches no tool, unless a missing toolset may yet offer it."""
        offered = tenant.catalog.offered
        if tenant.catalog.of_sub_agents:
            offered = offered | tenant.catalog.of_sub_agents
        if tenant.discoveries and (tenant.has_outage() or tenant.catalog is tenant.static.catalog):
            is_known = functools.partial(self.loader.names_only_known_tools, offered=offered)
            tenant.policy_is_checked = all(map(is_known, tenant.layers))
            return
        for layer in tenant.layers:
            discovered = tenant.static.discovering if layer is self._config.common else None
            is_mistake = functools.partial(tenant.is_mistake, layer)
            self.loader.check_policy(layer, offered, discovered, is_mistake)
        tenant.policy_is_checked = True

    # Waiting for the toolsets that discover their tools

    async def _discover(self, tenant: Tenant, tool_name: str | None) -> None:
        if tool_name and tenant.policy_is_checked and tenant.static.catalog.has(tool_name):
            return
        list_tools = functools.partial(self._list_tools, tenant)
        for discovery in tenant.discoveries:
            tenant.settings(discovery.toolset)  # Broken settings are the host's mistake.
            discovery.start_if_due(list_tools)
        while True:
            attempts = [a for each in tenant.discoveries if (a := each.attempt_to_wait_for())]
            tenant.update_catalog()
            if not tenant.policy_is_checked:
                self._check_policy(tenant)
            if not attempts or (tool_name and _can_call_now(tenant, tool_name)):
                return
            seconds = min(attempt.wait_until for attempt in attempts) - time.monotonic()
            await asyncio.wait(
                [attempt.task for attempt in attempts],
                timeout=None if seconds == math.inf else seconds,
                return_when=asyncio.FIRST_COMPLETED,
            )


def _can_call_now(tenant: Tenant, tool_name: str) -> bool:
    """Tell whether a call need not wait for the toolsets that have yet to answer."""
    listings = tenant.listings()
    if all(listings):
        return tenant.catalog.has(tool_name)
    if not tenant.policy_is_checked:  # A first listing may yet reveal a misspelt policy.
        return False
    # If two toolsets offer a name, it belongs to the earlier one, however slow that is.
    for listing in listings:
        if listing is None:
            break
        if any(tool_name in (tool.name, tool.spec.wire_name) for tool in listing.tools or ()):
            return True
    return tenant.static.catalog.has(tool_name)


def _plugin_tables(plugins: Plugins) -> dict[str, type[pydantic.BaseModel]]:
    tables: dict[str, type[pydantic.BaseModel]] = {}
    for answer in plugins.ask("ciel_tenant_tables"):
        for name, model in answer.items() if hasattr(answer, "items") else [("", None)]:
            if not (isinstance(model, type) and issubclass(model, pydantic.BaseModel)):
                raise PluginError("ciel_tenant_tables must map each key to a pydantic model.")
            if name in KEYS or name in tables:
                raise PluginError(f"The key {name!r} of a tenant's table has an owner. Rename it.")
            tables[name] = model
    return tables
