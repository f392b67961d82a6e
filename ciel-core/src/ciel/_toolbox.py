"""The tools that a host offers, as each tenant sees them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from ciel._aio.background import run_sync
from ciel._aio.closable import Closable
from ciel._dispatch.approval import Approver
from ciel._dispatch.dispatcher import DefaultToolDispatcher
from ciel._dispatch.provider import ToolProvider, as_list
from ciel._setup.config import Config, ConfigLike
from ciel._setup.registry import ToolRegistry
from ciel._tools.decorator import ToolLike
from ciel._tools.settings import Settings
from ciel._tools.tool import Tool
from ciel._tools.toolset import Toolset
from ciel._values.context import ProgressHandler
from ciel._values.errors import ConfigError, choices
from ciel._values.result import ToolResult
from ciel._values.spec import ToolSpec


class ToolboxOptions(TypedDict, total=False):
    tools: Iterable[ToolLike]
    toolsets: Iterable[str | Toolset]
    config: ConfigLike
    plugins: Iterable[object]
    approver: Approver | None
    registry: ToolRegistry | None


class CallOptions(TypedDict, total=False):
    tenant_id: str | None
    session_id: str | None
    user: str | None
    metadata: Mapping[str, Any] | None
    idempotency_key: str | None
    tool_call_id: str | None
    on_progress: ProgressHandler | None


class Toolbox(Closable):
    """Lists and calls tools for tenants. It serves all threads and event loops at once.

    Args:
        tools: Decorated functions or `Tool`s, for every tenant.
        toolsets: `Toolset`s or the names of installed ones, for every tenant.
        config: The path of a config file, or a mapping of the same shape.
        plugins: Objects that answer hooks, or the names of installed ones.
        approver: Decides the calls that need approval. Without one they are denied.
        registry: The registry to use, such as one with tools for single tenants. The tools and
            toolsets above are added to it.
    """

    def __init__(
        self,
        *,
        tools: Iterable[ToolLike] = (),
        toolsets: Iterable[str | Toolset] = (),
        config: ConfigLike = None,
        plugins: Iterable[object] = (),
        approver: Approver | None = None,
        registry: ToolRegistry | None = None,
    ) -> None:
        self.registry = registry or ToolRegistry()
        for tool in as_list(tools):
            if isinstance(tool, Toolset | str):
                raise TypeError(f"{tool!r} is no tool. Pass a toolset, or its name, in toolsets=.")
            self.registry.register_tool(None, tool)
        names = []
        for toolset in as_list(toolsets):
            if isinstance(toolset, Toolset):
                self.registry.register_toolset(toolset)
            elif isinstance(toolset, str):
                names.append(toolset)
            else:
                raise TypeError(f"{toolset!r} is no toolset. Pass a tool in tools=.")
        self._provider = ToolProvider(
            self.registry,
            require_tenant_on_execution=False,
            config=config,
            plugins=plugins,
            approver=approver,
        )
        self.config: Config = self._provider.config
        self.plugins = self._provider.plugins
        self._engine = self._provider._engine
        self._engine.tenancy.enable_for_all(names)
        self._engine.tenancy.check()
        self._dispatcher = DefaultToolDispatcher(self._provider)

    def specs(self, *, tenant_id: str | None = None) -> list[ToolSpec]:
        """What a model may be told of a tenant's tools."""
        return run_sync(self.aspecs(tenant_id=tenant_id))

    async def aspecs(self, *, tenant_id: str | None = None) -> list[ToolSpec]:
        """The async twin of `specs`."""
        return await self._provider.specs(tenant_id=tenant_id)

    def tools(self, *, tenant_id: str | None = None) -> list[Tool]:
        """A tenant's tools with their options, the config's `approval` included."""
        return run_sync(self.atools(tenant_id=tenant_id))

    async def atools(self, *, tenant_id: str | None = None) -> list[Tool]:
        """The async twin of `tools`."""
        return list((await self._engine.tenancy.resolve(tenant_id)).catalog.tools)

    def settings(self, toolset: str, *, tenant_id: str | None = None) -> Settings:
        """A tenant's settings of a toolset. Raises `ConfigError` if they are broken."""
        return run_sync(self.asettings(toolset, tenant_id=tenant_id))

    async def asettings(self, toolset: str, *, tenant_id: str | None = None) -> Settings:
        """The async twin of `settings`."""
        tenant = await self._engine.tenancy.resolve(tenant_id)
        owners = {owner.name: owner for owner in tenant.catalog.settings_owners}
        if settings := tenant.settings(owners.get(toolset)):
            return settings
        raise ConfigError(f"No tool here has the settings {toolset!r}.{choices(toolset, owners)}")

    def search(self, query: str, *, tenant_id: str | None = None, limit: int = 5) -> list[ToolSpec]:
        """The tenant's tools that best match any text, best first."""
        return run_sync(self.asearch(query, tenant_id=tenant_id, limit=limit))

    async def asearch(
        self, query: str, *, tenant_id: str | None = None, limit: int = 5
    ) -> list[ToolSpec]:
        """The async twin of `search`."""
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}.")
        catalog = (await self._engine.tenancy.resolve(tenant_id)).catalog
        return [tool.spec for tool in await self._engine.search(catalog, query, limit)]

    def call(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        **options: Unpack[CallOptions],
    ) -> ToolResult:
        """Run a tool. Whatever goes wrong with the call itself is in the result.

        `tenant_id`, `session_id`, `user`, `metadata`, `idempotency_key` and `tool_call_id` fill
        the tool's `Context`. `on_progress(done, total, message)` hears its progress.
        """
        return run_sync(self._dispatcher.dispatch(name, arguments, **options))

    async def acall(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        **options: Unpack[CallOptions],
    ) -> ToolResult:
        """The async twin of `call`."""
        return await self._dispatcher.dispatch(name, arguments, **options)

    def invalidate(self, tenant_id: str | None) -> None:
        """Forget a tenant's table, settings and resources, because they have changed."""
        self._provider.invalidate(tenant_id)

    def close(self) -> None:
        """Close the resources that tools opened, and the plugins that the config built."""
        self._provider.close()

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await self._provider.aclose()
