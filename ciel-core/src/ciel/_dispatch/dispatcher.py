"""The entrance to the path of a call."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ciel._dispatch.parallel import run_all
from ciel._dispatch.passage import Passage
from ciel._dispatch.progress import Relay
from ciel._dispatch.provider import ToolProvider
from ciel._setup.tenant import Tenant
from ciel._tools.tool import Tool
from ciel._values.chat import ToolCall, as_tool_calls, with_unique_ids
from ciel._values.context import Context, ProgressHandler
from ciel._values.ids import new_id
from ciel._values.result import ToolResult


class DefaultToolDispatcher:
    """Runs calls against a `ToolProvider`. A name is looked up in `default_toolset` first."""

    def __init__(self, provider: ToolProvider, *, default_toolset: str | None = None) -> None:
        self.provider = provider
        self.default_toolset = default_toolset or provider.registry.default_toolset

    async def dispatch(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        tool_call_id: str | None = None,
        toolset: str | None = None,
        tenant_id: str | None = None,
        session_id: str | None = None,
        user: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        idempotency_key: str | None = None,
        on_progress: ProgressHandler | None = None,
    ) -> ToolResult:
        """Run one call. With `toolset`, only that toolset's tools are found.

        `on_progress(done, total, message)` is called on the caller's event loop.
        """
        if not isinstance(name, str):
            raise TypeError(f"A tool is called by its name, not by {name!r}. Pass tool.name.")
        tenant = await self.provider._admit(tenant_id)
        relay = on_progress and Relay(on_progress, tenant.secrets)
        fresh = new_id()
        request = ToolCall(tool_call_id or f"call_{fresh}", name, arguments)
        context = Context(
            tenant_id=tenant_id,
            session_id=session_id,
            user=user,
            tool_call_id=request.id,
            metadata=dict(metadata) if metadata else {},
            idempotency_key=idempotency_key or fresh,
            on_progress=relay,
        )
        tool = self._find(tenant, name, toolset)
        engine, keyed = self.provider._engine, bool(idempotency_key)
        passage = Passage(engine, tenant, request, tool, context, toolset, keyed=keyed)
        try:
            return await passage.run()
        finally:
            if relay:
                relay.close()

    async def dispatch_all(
        self,
        calls: Iterable[ToolCall | Mapping[str, Any]],
        *,
        toolset: str | None = None,
        tenant_id: str | None = None,
        session_id: str | None = None,
        user: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> list[ToolResult]:
        """Run calls side by side. The results are in the order of the calls."""
        tenant = await self.provider._admit(tenant_id)
        passages = []
        for request in with_unique_ids(as_tool_calls(calls), frozenset()):
            context = Context(
                tenant_id=tenant_id,
                session_id=session_id,
                user=user,
                tool_call_id=request.id,
                metadata=dict(metadata or {}),
                idempotency_key=new_id(),
            )
            tool = self._find(tenant, request.name, toolset)
            passages.append(Passage(self.provider._engine, tenant, request, tool, context, toolset))
        return await run_all(passages)

    def _find(self, tenant: Tenant, name: str, toolset: str | None) -> Tool | None:
        if toolset is not None:
            return tenant.catalog.find(name, toolset)
        return tenant.catalog.find(name, self.default_toolset) or tenant.catalog.find(name)
