"""The low-level API, as thin wrappers around the pipeline."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Mapping
from typing import Any, Self, Unpack

from ciel._calls.approval import Approver
from ciel._calls.parallel import run_all, serial_batches
from ciel._calls.pipeline import Pipeline
from ciel._calls.scope import CallerOptions, CallOptions, CallRecord, ScopeOptions
from ciel._config.config import Config, ConfigLike
from ciel._plugins.manager import Plugins
from ciel._tenants.registry import ToolRegistry
from ciel._values.chat import ToolCall, as_tool_calls, with_unique_ids
from ciel._values.context import Arguments
from ciel._values.errors import TenantRequired
from ciel._values.markers import public
from ciel._values.names import check_options, new_id
from ciel._values.result import ToolResult, refusals_past
from ciel._values.spec import ToolSpec


class Closable(abc.ABC):
    """Adds `with` and `async with` to whatever can be closed."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    async def aclose(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class PipelineOwner(Closable):
    """Builds a pipeline from a config and plugins, and closes what it opens."""

    def __init__(
        self,
        registry: ToolRegistry,
        config: ConfigLike,
        plugins: Iterable[object],
        approver: Approver | None,
        toolset_names: Iterable[str] = (),
    ) -> None:
        if approver is not None and not callable(approver):
            raise TypeError(f"approver= is a function of the call, not {approver!r}.")
        given = as_list(plugins)
        if not isinstance(config, Config):
            config = Config(config, check_plugin_keys=not given)
        self.registry = registry
        self.config = config
        self.plugins = Plugins([*given, *config.plugins], config=config)
        self._pipeline = Pipeline(registry, config, self.plugins, approver, toolset_names)
        self._pipeline.tenants.check_keys()

    def invalidate(self, tenant_id: str | None) -> None:
        """Forget a tenant's table, settings, faults and resources, because they have changed."""
        self._pipeline.tenants.invalidate(tenant_id)
        self._pipeline.injector.evict(tenant_id)

    def close(self) -> None:
        """Close the resources that tools opened, and the plugins that the config built."""
        self._pipeline.injector.pool.close()
        self.plugins.close()

    async def aclose(self) -> None:
        """The async version of `close`."""
        await self._pipeline.injector.pool.aclose()
        self.plugins.close()


def pipeline_of(owner: PipelineOwner) -> Pipeline:
    return owner._pipeline


@public("ciel.runtime")
class ToolProvider(PipelineOwner):
    """A registry with everything that guards its tools. A dispatcher runs calls against it.

    A call without a tenant raises `TenantRequired`, unless `require_tenant_on_execution` is false.
    Its `config` and `plugins` affect no other user of the registry.
    """

    def __init__(
        self,
        registry: ToolRegistry,
        *,
        require_tenant_on_execution: bool = True,
        config: ConfigLike = None,
        plugins: Iterable[object] = (),
        approver: Approver | None = None,
    ) -> None:
        super().__init__(registry, config, plugins, approver)
        self.require_tenant_on_execution = require_tenant_on_execution

    async def specs(self, **caller: Unpack[CallerOptions]) -> list[ToolSpec]:
        """What a model may be told of a caller's tools."""
        check_options("ToolProvider.specs", caller, CallerOptions.__annotations__)
        scope = await self._pipeline.open_scope(caller)
        return [tool.spec for tool in (await scope.visible_tools()).described_tools]


@public("ciel.runtime")
class DefaultToolDispatcher:
    """Runs calls against a `ToolProvider`. A name is looked up in `default_toolset` first.

    Two toolsets may have a tool of one name, but it is an error to list both or to call it
    ambiguously.
    """

    def __init__(self, provider: ToolProvider, *, default_toolset: str | None = None) -> None:
        self.provider = provider
        self.default_toolset = default_toolset or provider.registry.default_toolset

    async def dispatch(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        toolset: str | None = None,
        **options: Unpack[CallOptions],
    ) -> ToolResult:
        """Run one call, with the options of `Toolbox.call`. `toolset` limits it to that one."""
        check_options("DefaultToolDispatcher.dispatch", options, CallOptions.__annotations__)
        pipeline = self._admit(options.get("tenant_id"))
        return await pipeline.call(name, arguments, options, self.default_toolset, toolset)

    async def dispatch_all(
        self,
        calls: Iterable[ToolCall | Mapping[str, Any]],
        *,
        toolset: str | None = None,
        **options: Unpack[ScopeOptions],
    ) -> list[ToolResult]:
        """Run calls side by side, as those of one reply. The results are in their order."""
        check_options("DefaultToolDispatcher.dispatch_all", options, ScopeOptions.__annotations__)
        pipeline = self._admit(options.get("tenant_id"))
        scope, limit = await pipeline.open_scope(options), pipeline.limits.result_chars
        unique = with_unique_ids(as_tool_calls(calls), frozenset())
        # A host's own batch is capped only if the config sets the key.
        most, records = scope.tenant.calls_per_reply or len(unique), []
        for call in unique[:most]:
            record = CallRecord(
                scope, call.id, call.written_name or call.name, call.arguments, new_id(), limit
            )
            record.fault = call.fault
            record.first_toolset, record.only_toolset = self.default_toolset, toolset
            records.append(record)
        groups = serial_batches(scope.tenant.catalog, [record.name for record in records])
        await run_all(pipeline, dict(enumerate(records)), groups)
        results = [record.result for record in records if record.result]
        return results + refusals_past(unique, most)

    def _admit(self, tenant_id: str | None) -> Pipeline:
        if tenant_id is None and self.provider.require_tenant_on_execution:
            raise TenantRequired(
                "Pass tenant_id=, or build the ToolProvider with require_tenant_on_execution=False."
            )
        return pipeline_of(self.provider)


def as_list(given: Any) -> list[Any]:
    """Forgive one item where a list of them is expected."""
    if given is None:
        return []
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
