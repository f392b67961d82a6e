"""The I/O of a run, one step at a time, for any driver to use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs

from ciel._agent import models
from ciel._agent.history import History, Prompt, conversation
from ciel._agent.offer import Offer
from ciel._agent.response import CallFinished, CallProgress, CallStarted, Event, TextDelta
from ciel._agent.state import RunInfo, RunState
from ciel._agent.store import RunStore
from ciel._dispatch import tracing
from ciel._dispatch.journal import Unrecorded
from ciel._dispatch.parallel import run_all
from ciel._dispatch.passage import Passage
from ciel._dispatch.progress import Relay
from ciel._setup.tenant import Tenant
from ciel._toolbox import Toolbox
from ciel._values.chat import ChatMessage, ChatRequest, ChatResponse
from ciel._values.context import Context
from ciel._values.ids import new_id
from ciel._values.result import ToolResult

Emit = Callable[[Event], None]


class Steps:
    """What an agent does in each step of its loop. Get it as `agent.steps`."""

    def __init__(
        self,
        toolbox: Toolbox,
        choice: models.Models,
        *,
        instructions: str | None,
        max_tools: int,
        model_retries: int,
    ) -> None:
        self._engine = toolbox._engine
        self._store: RunStore | None = toolbox.plugins.ask_one("ciel_run_store")
        self._models = choice
        self._preamble = (ChatMessage("system", instructions),) if instructions else ()
        self._offer = Offer(self._engine, max_tools)
        self._retries = model_retries

    async def start(
        self,
        prompt: Prompt,
        *,
        tenant_id: str | None = None,
        session_id: str | None = None,
        user: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        history: History | None = None,
        max_turns: int = 10,
        run_id: str | None = None,
    ) -> RunState:
        """The first state of a run. An unknown tenant, or one with broken settings, raises."""
        if not isinstance(max_turns, int) or max_turns < 1:
            raise ValueError(f"max_turns must be at least 1, not {max_turns!r}.")
        tenant = await self._engine.tenancy.resolve(tenant_id)
        tenant.check()
        messages = conversation(history or (), prompt, tenant.secrets)
        info = RunInfo(
            run_id=run_id or new_id(),
            tenant_id=tenant_id,
            session_id=session_id,
            user=user,
            metadata=dict(metadata) if metadata else {},
            max_turns=max_turns,
            suggested=await self._offer.suggest(tenant.catalog, messages),
        )
        return RunState(info, messages)

    async def ask(self, state: RunState, *, emit: Emit | None = None) -> ChatResponse:
        """Do an `AskModel` step. With `emit`, the reply is streamed."""
        tenant = await self._engine.tenancy.resolve(state.info.tenant_id)
        model = self._models.choose(tenant)
        specs = self._offer.specs(tenant.catalog, state)
        request = ChatRequest(
            self._preamble + state.messages, specs, model.name, options=model.options
        )
        on_text = (lambda text: emit(TextDelta(text))) if emit else None
        with tracing.chat_span(tenant.id, model.vendor, model.name) as span:
            reply = await models.ask(model.provider, request, self._retries, on_text)
            if span:
                tracing.record_reply(span, request, reply, tenant.secrets)
        return reply

    async def call(
        self, state: RunState, positions: Iterable[int], *, emit: Emit | None = None
    ) -> dict[int, ToolResult]:
        """Do a `RunCalls` step, or a part of one."""
        results: dict[int, ToolResult] = {}
        await self._call_into(results, state, positions, emit)
        return results

    async def _call_into(
        self,
        results: dict[int, ToolResult],
        state: RunState,
        positions: Iterable[int],
        emit: Emit | None,
    ) -> None:
        """Fills `results` even if it is cancelled."""
        tenant = await self._engine.tenancy.resolve(state.info.tenant_id)
        passages = {place: self._passage(tenant, state, place, emit) for place in positions}
        outage = None
        try:
            await run_all(list(passages.values()))
        finally:
            for place, passage in passages.items():
                if not (result := passage.result):
                    continue
                if self._store and isinstance(result.exception, Unrecorded):
                    outage = result.exception.error  # The call stays open for a resume.
                else:
                    results[place] = result
        if outage:
            raise outage

    def _passage(self, tenant: Tenant, state: RunState, place: int, emit: Emit | None) -> Passage:
        info, request = state.info, state.calls[place]
        tool = tenant.catalog.find(request.name)
        if tool is None and (search := self._offer.search_tool(tenant.catalog)):
            tool = search if search.name == request.name else None
        relay = on_result = None
        if emit:
            shown = attrs.evolve(request, name=tool.name) if tool else request
            emit(CallStarted(shown))
            relay = Relay(lambda *progress: emit(CallProgress(shown, *progress)), tenant.secrets)
            on_result = functools.partial(_announce, relay, emit)
        context = Context(
            tenant_id=info.tenant_id,
            session_id=info.session_id,
            user=info.user,
            tool_call_id=request.id,
            metadata=dict(info.metadata),
            # Never from the model's ids, which it may repeat or change.
            idempotency_key=f"{info.run_id}-{state.turn}-{place}",
            on_progress=relay,
        )
        return Passage(
            self._engine,
            tenant,
            request,
            tool,
            context,
            run_id=info.run_id,
            keyed=True,
            on_result=on_result,
        )


def _announce(relay: Relay, emit: Emit, result: ToolResult) -> None:
    relay.close()
    emit(CallFinished(result))
