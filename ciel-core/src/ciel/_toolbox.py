"""The tools that a host offers, as each caller sees them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypedDict, Unpack

from ciel._aio.background import run_sync
from ciel._calls.approval import Approver
from ciel._calls.low_level import PipelineOwner, as_list
from ciel._calls.scope import CallerOptions, CallOptions
from ciel._config.config import ConfigLike
from ciel._config.limits import Limits
from ciel._tenants.catalog import ToolView
from ciel._tenants.registry import ToolRegistry, contents_of
from ciel._tools.settings import Settings
from ciel._tools.tool import Tool, ToolLike, Toolset
from ciel._values.context import Arguments
from ciel._values.errors import ConfigError
from ciel._values.markers import public
from ciel._values.names import check_options, did_you_mean
from ciel._values.result import ToolResult
from ciel._values.spec import ToolSpec

_CALLER_OPTIONS = frozenset(CallerOptions.__annotations__)
_CALL_OPTIONS = frozenset(CallOptions.__annotations__)


class ToolboxOptions(TypedDict, total=False):
    tools: Iterable[ToolLike]
    toolsets: Iterable[str | Toolset]
    config: ConfigLike
    plugins: Iterable[object]
    approver: Approver | None
    registry: ToolRegistry | None


@public("ciel")
class Toolbox(PipelineOwner):
    """Lists and calls tools for callers. It serves all threads and event loops at once.

    A caller is given as `tenant_id=`, `user=` and `roles=`, and `deps=` is any object for its
    tools. A tool that the caller may not use is unknown to it in every method.

    Args:
        tools: Decorated functions or `Tool`s, for every tenant.
        toolsets: `Toolset`s or the names of installed ones, for every tenant.
        config: The path of a config file, or a mapping of the same shape.
        plugins: Objects that answer hooks, or the names of installed ones.
        approver: Decides the calls that need approval. Without one they are denied.
        registry: The registry to use, such as one with tools for single tenants. The tools and
            toolsets above are added to it, but what the config and plugins bring is not.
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
        target = registry or ToolRegistry()
        for tool in as_list(tools):
            if isinstance(tool, Toolset | str):
                raise TypeError(f"{tool!r} is no tool. Pass a toolset, or its name, in toolsets=.")
            target.register_tool(None, tool)
        names = []
        for toolset in as_list(toolsets):
            if isinstance(toolset, Toolset):
                target.register_toolset(toolset)
            elif isinstance(toolset, str):
                names.append(toolset)
            else:
                raise TypeError(f"{toolset!r} is no toolset. Pass a tool in tools=.")
        super().__init__(target, config, plugins, approver, names)
        self._pipeline.tenants.check_names()
        if registry is None:
            contents_of(target).own_overlay = self._pipeline.tenants.loader.overlay

    def call(
        self, name: str, arguments: Arguments = None, **options: Unpack[CallOptions]
    ) -> ToolResult:
        """Run a tool. Whatever goes wrong with the call itself is in the result.

        The options fill the tool's `Context`. `on_progress(done, total, message)` hears its
        progress.

        Every call with the same `idempotency_key` gets the first one's result from the ledger, with
        `metadata["replayed"]`. The same key with another tool, arguments or user is denied. A call
        that is cancelled while its tenant is still being looked up has no result, and observers do
        not see it.
        """
        check_options("Toolbox.call", options, _CALL_OPTIONS)
        return run_sync(self.acall(name, arguments, **options))

    async def acall(
        self, name: str, arguments: Arguments = None, **options: Unpack[CallOptions]
    ) -> ToolResult:
        """The async version of `call`."""
        if not _CALL_OPTIONS.issuperset(options):
            check_options("Toolbox.acall", options, _CALL_OPTIONS)
        return await self._pipeline.call(name, arguments, options)

    def specs(self, **caller: Unpack[CallerOptions]) -> list[ToolSpec]:
        """What a model may be told of a caller's tools."""
        return [tool.spec for tool in run_sync(self._view("specs", caller)).described_tools]

    async def aspecs(self, **caller: Unpack[CallerOptions]) -> list[ToolSpec]:
        """The async version of `specs`."""
        return [tool.spec for tool in (await self._view("aspecs", caller)).described_tools]

    def tools(self, **caller: Unpack[CallerOptions]) -> list[Tool]:
        """A caller's tools with their options, the config's `approval` included."""
        return list(run_sync(self._view("tools", caller)).described_tools)

    async def atools(self, **caller: Unpack[CallerOptions]) -> list[Tool]:
        """The async version of `tools`."""
        return list((await self._view("atools", caller)).described_tools)

    def all_tools(self, *, tenant_id: str | None = None, user: str | None = None) -> list[Tool]:
        """A tenant's tools whatever their `roles` and `available` say. Never show it to a user.

        With `user`, it has the tools that are listed with that user's access token.
        """
        return run_sync(self.aall_tools(tenant_id=tenant_id, user=user))

    async def aall_tools(
        self, *, tenant_id: str | None = None, user: str | None = None
    ) -> list[Tool]:
        """The async version of `all_tools`."""
        return list((await self._pipeline.tenants.resolve(tenant_id, None, user)).catalog.tools)

    def search(
        self, query: str, *, limit: int = 5, **caller: Unpack[CallerOptions]
    ) -> list[ToolSpec]:
        """The caller's tools that best match any text, best first."""
        check_options("Toolbox.search", caller, _CALLER_OPTIONS | {"limit"})
        return run_sync(self.asearch(query, limit=limit, **caller))

    async def asearch(
        self, query: str, *, limit: int = 5, **caller: Unpack[CallerOptions]
    ) -> list[ToolSpec]:
        """The async version of `search`."""
        if limit < 1:
            raise ValueError(f"limit must be at least 1, not {limit}.")
        view = await self._view("asearch", caller)
        found = await view.search(query, limit, self._pipeline.ranker, caller.get("tenant_id"))
        return [tool.spec for tool in found]

    def faults(self, *, tenant_id: str | None = None, user: str | None = None) -> dict[str, str]:
        """Each of a tenant's toolsets that is out of reach, wholly or in part, with the reason."""
        return run_sync(self.afaults(tenant_id=tenant_id, user=user))

    async def afaults(
        self, *, tenant_id: str | None = None, user: str | None = None
    ) -> dict[str, str]:
        """The async version of `faults`."""
        return (await self._pipeline.tenants.resolve(tenant_id, None, user)).faults()

    def limits(self, *, tenant_id: str | None = None) -> Limits:
        """What a tenant and each of its users may spend."""
        return run_sync(self.alimits(tenant_id=tenant_id))

    async def alimits(self, *, tenant_id: str | None = None) -> Limits:
        """The async version of `limits`."""
        return (await self._pipeline.tenants.resolve(tenant_id)).limits or Limits()

    def settings(self, toolset: str, *, tenant_id: str | None = None) -> Settings:
        """A tenant's settings of a toolset. Raises `ConfigError` if they are broken."""
        return run_sync(self.asettings(toolset, tenant_id=tenant_id))

    async def asettings(self, toolset: str, *, tenant_id: str | None = None) -> Settings:
        """The async version of `settings`."""
        tenant = await self._pipeline.tenants.resolve(tenant_id)
        candidates = [*tenant.catalog.settings_owners, *tenant.static.discovering]
        owners = {owner.name: owner for owner in candidates if owner.settings}
        if settings := tenant.settings(owners.get(toolset)):
            return settings
        hint = did_you_mean(toolset, owners, or_list=True)
        raise ConfigError(f"No tool here has the settings {toolset!r}.{hint}")

    async def _view(self, method: str, caller: CallerOptions) -> ToolView:
        check_options(f"Toolbox.{method}", caller, _CALLER_OPTIONS)
        return await (await self._pipeline.open_scope(caller)).visible_tools()
