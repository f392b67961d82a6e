"""The owner of policy, settings and resources."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterable
from typing import Any

from ciel._aio import threads
from ciel._aio.slots import Slots
from ciel._dispatch.approval import Approver, Gate
from ciel._dispatch.injector import Injector
from ciel._dispatch.journal import CallJournal
from ciel._setup.catalog import Catalog
from ciel._setup.config import Config, ConfigLike
from ciel._setup.plugins import Plugins
from ciel._setup.registry import ToolRegistry
from ciel._setup.tenancy import Tenancy
from ciel._setup.tenant import Tenant
from ciel._tools.tool import Tool
from ciel._values.errors import TenantRequired
from ciel._values.spec import ToolSpec


class ToolProvider:
    """A registry with everything that guards its tools. A dispatcher runs calls against it."""

    def __init__(
        self,
        registry: ToolRegistry,
        *,
        require_tenant_on_execution: bool = True,
        config: ConfigLike = None,
        plugins: Iterable[object] = (),
        approver: Approver | None = None,
    ) -> None:
        if approver is not None and not callable(approver):
            raise TypeError(f"approver= is a function of the call, not {approver!r}.")
        self.registry = registry
        self.require_tenant_on_execution = require_tenant_on_execution
        self.config = config if isinstance(config, Config) else Config(config)
        self.plugins = Plugins([*as_list(plugins), *self.config.plugins], config=self.config)
        self._middleware: list[Callable[..., Any]] = self.plugins.ask("ciel_middleware")
        self._observers: list[Callable[..., Any]] = self.plugins.ask("ciel_observer")
        self._journal: CallJournal | None = self.plugins.ask_one("ciel_call_journal")
        self._ranker: Callable[..., Any] | None = self.plugins.ask_one("ciel_ranker")
        self._limits = self.config._limits
        self._slots = Slots(self._limits.calls_per_tenant)
        self._gate = Gate(approver, self._journal, Slots(self._limits.calls_per_tenant))
        self._injector = Injector()
        self._tenancy = Tenancy(registry, self.config, self.plugins, self._injector.discover)

    async def specs(self, *, tenant_id: str | None = None) -> list[ToolSpec]:
        """What a model may be told of a tenant's tools."""
        return [tool.spec for tool in (await self._tenancy.resolve(tenant_id)).catalog.tools]

    def invalidate(self, tenant_id: str | None) -> None:
        """Forget a tenant's table, settings and resources, because they have changed."""
        self._tenancy.invalidate(tenant_id)
        self._injector.evict(tenant_id)

    def close(self) -> None:
        """Close the resources that tools opened, and the plugins that the config built."""
        self._injector.pool.close()
        self.plugins.close()

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await self._injector.pool.aclose()
        self.plugins.close()

    async def _admit(self, tenant_id: str | None) -> Tenant:
        if tenant_id is None and self.require_tenant_on_execution:
            raise TenantRequired(
                "Pass tenant_id=, or build the ToolProvider with require_tenant_on_execution=False."
            )
        return await self._tenancy.resolve(tenant_id)

    async def _search(self, catalog: Catalog, query: str, limit: int) -> list[Tool]:
        tools = catalog.tools
        if self._ranker:
            ranked = await threads.call(self._ranker, query, [t.spec for t in tools], limit)
            names = [getattr(item, "name", item) for item in ranked]
        else:
            index = catalog.index or await asyncio.to_thread(catalog.build_index)
            names = index.rank(query, limit)
        # Whatever a ranker says, only this tenant's tools come back.
        return list(dict.fromkeys(filter(None, map(catalog.find, names))))[:limit]


def as_list(given: Any) -> list[Any]:
    """Forgive one item where a list of them is expected."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
