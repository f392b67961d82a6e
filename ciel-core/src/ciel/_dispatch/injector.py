"""Filling the parameters that the host provides."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Iterable
from typing import Any

from ciel._aio import threads
from ciel._aio.pool import ResourcePool
from ciel._dispatch.log import describe
from ciel._setup.tenant import Tenant
from ciel._tools.injection import Injection, Resource
from ciel._tools.tool import Tool
from ciel._tools.toolset import Toolset
from ciel._values.context import Context, copy_as
from ciel._values.errors import PluginError

DISCOVERY_SECONDS = 300


class Injector:
    """Supplies contexts and settings, and lends out each tenant's resources."""

    def __init__(self) -> None:
        self.pool = ResourcePool()

    async def fill(
        self,
        injections: dict[str, Injection],
        tenant: Tenant,
        owner: Toolset | None,
        context: Context,
        leases: contextlib.AsyncExitStack,
    ) -> dict[str, Any]:
        """A value for each parameter. Resources stay open until `leases` closes."""
        settings = tenant.settings(owner)
        values: dict[str, Any] = {}
        for name, wanted in injections.items():
            if wanted is Context:
                values[name] = context
            elif isinstance(wanted, Resource):
                key = (tenant.id, owner, wanted.factory)
                factory = functools.partial(self._open, wanted, tenant, owner)
                lease = self.pool.lease(key, factory, version=settings)
                values[name] = await leases.enter_async_context(lease)
            else:
                values[name] = copy_as(wanted, context) if issubclass(wanted, Context) else settings
        return values

    async def discover(self, tenant: Tenant, toolset: Toolset) -> Iterable[Tool]:
        """The tools that a toolset finds for a tenant at run time."""
        assert toolset.discover
        tenant.settings(toolset)  # Broken settings are the config's fault, not the toolset's.
        try:
            async with asyncio.timeout(DISCOVERY_SECONDS), contextlib.AsyncExitStack() as leases:
                context = Context(tenant_id=tenant.id)
                values = await self.fill(toolset._discovery_needs, tenant, toolset, context, leases)
                found = await threads.call(toolset.discover, **values)
                return [toolset._adopt(tool) for tool in found]
        except Exception as error:
            reason = tenant.secrets.mask(describe(error))
        raise PluginError(f"The toolset {toolset.name!r} could not list its tools. {reason}")

    def evict(self, tenant_id: str | None) -> None:
        self.pool.evict(lambda key: key[0] == tenant_id)

    @contextlib.asynccontextmanager
    async def _open(
        self, resource: Resource, tenant: Tenant, owner: Toolset | None
    ) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as stack:
            # It serves all of the tenant's calls, so it must not learn of one call's user.
            context = Context(tenant_id=tenant.id)
            values = await self.fill(resource._injections, tenant, owner, context, stack)
            if inspect.isasyncgenfunction(resource.factory):
                opened = resource.factory(**values)
            else:
                opened = await threads.call(resource.factory, **values)
            yield await _enter(opened, stack)


async def _enter(opened: Any, stack: contextlib.AsyncExitStack) -> Any:
    """Step into a generator, bare or under `contextmanager`. Any other value is the resource."""
    if inspect.isasyncgen(opened):
        return await stack.enter_async_context(contextlib.asynccontextmanager(lambda: opened)())
    if isinstance(opened, contextlib.AsyncContextDecorator):
        return await stack.enter_async_context(opened)  # type: ignore[arg-type]
    manager: Any = opened
    if inspect.isgenerator(opened):
        manager = contextlib.contextmanager(lambda: opened)()
    elif not isinstance(opened, contextlib.ContextDecorator):
        return opened
    value = await threads.call(manager.__enter__)
    stack.push_async_callback(threads.call, manager.__exit__, None, None, None)
    return value
