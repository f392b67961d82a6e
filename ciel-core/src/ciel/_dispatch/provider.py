"""The owner of policy, settings and resources."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ciel._aio.closable import Closable
from ciel._dispatch.approval import Approver
from ciel._dispatch.engine import Engine
from ciel._setup.config import Config, ConfigLike
from ciel._setup.plugins import Plugins
from ciel._setup.registry import ToolRegistry
from ciel._setup.tenant import Tenant
from ciel._values.errors import TenantRequired
from ciel._values.spec import ToolSpec


class ToolProvider(Closable):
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
        self._engine = Engine(registry, self.config, self.plugins, approver)

    async def specs(self, *, tenant_id: str | None = None) -> list[ToolSpec]:
        """What a model may be told of a tenant's tools."""
        return [tool.spec for tool in (await self._engine.tenancy.resolve(tenant_id)).catalog.tools]

    def invalidate(self, tenant_id: str | None) -> None:
        """Forget a tenant's table, settings and resources, because they have changed."""
        self._engine.tenancy.invalidate(tenant_id)
        self._engine.injector.evict(tenant_id)

    def close(self) -> None:
        """Close the resources that tools opened, and the plugins that the config built."""
        self._engine.injector.pool.close()
        self.plugins.close()

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await self._engine.injector.pool.aclose()
        self.plugins.close()

    async def _admit(self, tenant_id: str | None) -> Tenant:
        if tenant_id is None and self.require_tenant_on_execution:
            raise TenantRequired(
                "Pass tenant_id=, or build the ToolProvider with require_tenant_on_execution=False."
            )
        return await self._engine.tenancy.resolve(tenant_id)


def as_list(given: Any) -> list[Any]:
    """Forgive one item where a list of them is expected."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
