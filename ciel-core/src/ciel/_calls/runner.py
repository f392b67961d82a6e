"""Running a toolset's tools for another process, which applies the policy."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

import attrs

from ciel._calls.approval import ask_rule
from ciel._calls.attempt import Attempt
from ciel._calls.connections import TokenSources
from ciel._calls.injection import Injector
from ciel._calls.nested import wait_from_thread
from ciel._calls.scope import CallRecord, Scope
from ciel._config.layer import ConfigLayer, Location
from ciel._tenants.catalog import Catalog, Policy, is_available
from ciel._tenants.discovery import ToolList
from ciel._tenants.tenant import SettingsRules, StaticTools, Tenant
from ciel._tools.settings import Settings
from ciel._tools.tool import Tool, Toolset, binding_of
from ciel._values.connections import Connection
from ciel._values.context import Arguments, Context, NestedCaller
from ciel._values.errors import ToolError
from ciel._values.markers import public
from ciel._values.result import ToolResult
from ciel._values.secrets import RecentSecrets

T = TypeVar("T")

_NO_DEADLINE = 10_000_000
_LONGEST_TEXT = 10_000_000


@public("ciel.runtime")
class ToolHost(Protocol):
    """What a `ToolRunner` may ask of the host process during one call."""

    async def acall(self, name: str, arguments: Arguments, key: str | None) -> ToolResult:
        """Make a nested call."""

    async def token(self, connection: Connection) -> str:
        """Return the user's access token."""

    def add_secret(self, value: str) -> None:
        """Have a secret masked. Any thread may call it."""

    def progress(self, done: float, total: float | None, message: str | None) -> None:
        """Report progress. Any thread may call it."""


@public("ciel.runtime")
class ToolRunner:
    """Lists, validates and runs one toolset's tools for one tenant, inside a worker.

    It fills in settings and resources, and encodes results. It applies no roles, approval,
    deadline or retries, since the host does. A `context` is a plain `ciel.Context(...)` with the
    caller's fields. Broken settings raise `ConfigError`.

    Args:
        settings: The tenant's table for the toolset, with its variables filled in already.
        folder: Where relative paths in the settings start.
    """

    def __init__(
        self,
        toolset: Toolset,
        *,
        tenant_id: str | None = None,
        settings: Mapping[str, Any] | None = None,
        folder: str | os.PathLike[str] = ".",
    ) -> None:
        table = {"settings": {toolset.name: settings or {}}}
        layer = ConfigLayer.read(table, Location("The config"), trusted=False)
        if settings and toolset.settings is None:
            raise layer.location.error("this toolset has no settings.", "settings", toolset.name)
        offers, policy = [(toolset.name, tool) for tool in toolset.tools], Policy.of(())
        catalog = Catalog(offers, (), policy)
        static = StaticTools(offers, policy, catalog, [], weakref.WeakValueDictionary())
        rules = SettingsRules(Path(folder).absolute(), None, {})
        self._toolset = toolset
        self._tenant = Tenant(tenant_id, (layer,), static, [], RecentSecrets(), rules)
        self._tenant.read_settings([toolset, *catalog.settings_owners])
        self._tenant.check_settings()
        self._injector = Injector(TokenSources([]))
        self._without_deadline: dict[Tool, Tool] = {}

    @property
    def settings(self) -> Settings | None:
        """The tenant's settings for the toolset, after validation."""
        return self._tenant.settings(self._toolset)

    async def tools(self) -> ToolList:
        """Return the toolset's tools, with discovered ones. If `discover` fails, this raises."""
        if not self._toolset.discover:
            return ToolList(self._toolset.tools)
        listing = await self._injector.list_tools(self._tenant, self._toolset)
        if listing.tools is None:
            raise ToolError(listing.fault)
        self._tenant.read_settings([tool.toolset for tool in listing.tools if tool.toolset])
        self._without_deadline.clear()
        return ToolList(
            [*self._toolset.tools, *listing.tools],
            faults=[listing.fault] if listing.fault else [],
            is_outdated=listing.is_outdated,
            is_complete=listing.is_complete,
        )

    def connections(self, tool: Tool) -> list[Connection]:
        """Return the connections whose tokens a tool takes."""
        return list(binding_of(tool).connections)

    async def is_available(self, tool: Tool, context: Context) -> bool:
        """Tell whether the tool's `available` function lets this caller use it."""
        return bool(await is_available(tool, _Record(self._tenant, tool, context, None).context()))

    async def needs_approval(self, tool: Tool, arguments: Arguments, context: Context) -> bool:
        """Ask a tool's approval rule. For invalid arguments, or if it raises, the answer is yes."""
        record = _Record(self._tenant, tool, context, None)
        if record.validate(arguments):
            return True
        return await ask_rule(record.call(), tool.approval) is not False

    async def run(
        self, tool: Tool, arguments: Arguments, context: Context, host: ToolHost
    ) -> ToolResult:
        """Run a tool once. Cancelling this cancels an async tool.

        If the tool raised, the result has the `exception`. If it returned `Deferred`, the result
        is `result_pending`, with its `data`.
        """
        record = _Record(self._tenant, tool, context, host)
        if refusal := record.validate(arguments):
            return refusal
        record.tokens = {each: await host.token(each) for each in binding_of(tool).connections}
        if not (unlimited := self._without_deadline.get(tool)):
            unlimited = self._without_deadline[tool] = attrs.evolve(tool, timeout=_NO_DEADLINE)
        attempt = Attempt(record, unlimited, self._injector, lambda _: True, None, can_defer=True)
        try:
            return await attempt.run()
        except asyncio.CancelledError:
            await attempt.stop("cancelled", "The call was cancelled")
            raise

    async def aclose(self) -> None:
        """Close the resources that tools opened."""
        await self._injector.pool.aclose()


class _HostScope(Scope):
    on_secret: Callable[[str], None] | None = None

    def add_secret(self, value: Any) -> None:
        super().add_secret(value)
        if self.on_secret:
            self.on_secret(value if isinstance(value, str) else str(value.get_secret_value()))


class _Record(CallRecord):
    """A call whose context leads back to the host."""

    def __init__(self, tenant: Tenant, tool: Tool, given: Context, host: ToolHost | None) -> None:
        caller = given.user, given.roles, given.deps, given.session_id, given.metadata
        scope = _HostScope(tenant, *caller, given.run_id)
        super().__init__(
            scope, given.tool_call_id, tool.name, None, given.idempotency_key, _LONGEST_TEXT
        )
        self.tool, self.keyed, self._host_calls = tool, True, _HostCalls(host) if host else None
        if host:
            scope.on_secret, self.on_progress = host.add_secret, host.progress

    def context(self, nested: NestedCaller | None = None) -> Context:
        return super().context(self._host_calls)


class _HostCalls:
    def __init__(self, host: ToolHost) -> None:
        self._host = host
        self._loop = asyncio.get_running_loop()
        self._thread = threading.get_ident()

    async def acall(self, name: str, arguments: Arguments, key: str | None) -> ToolResult:
        return await self._host.acall(name, arguments, key)

    async def tools(self, query: str | None, limit: int) -> list[Tool]:
        raise ToolError("An isolated toolset cannot list the caller's other tools.")

    async def once(self, key: str, value: Any) -> Any:
        raise ToolError("An isolated toolset cannot use ctx.once. Give its calls a key= instead.")

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return wait_from_thread(work, self._loop, self._thread)
