"""A model with a toolbox."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping
from typing import Any, TypedDict, Unpack

from ciel._agent.driver import Driver, events_of
from ciel._agent.history import History, Prompt
from ciel._agent.models import Models
from ciel._agent.response import AgentResponse, Event
from ciel._agent.steps import Emit, Steps
from ciel._aio.background import run_sync
from ciel._aio.closable import Closable
from ciel._toolbox import Toolbox, ToolboxOptions
from ciel._values.provider import ChatProvider


class RunOptions(TypedDict, total=False):
    tenant_id: str | None
    session_id: str | None
    user: str | None
    metadata: Mapping[str, Any] | None
    history: History | None
    max_turns: int


class Agent(Closable):
    """Lets a model call tools until it can answer. It serves all tenants and threads at once.

    Args:
        provider: What talks to the model, for every tenant.
        model: Without a provider, such as `"local"` or `"openai:NAME"`; a tenant's own model
            comes first. With one, the name to ask it for.
        instructions: The system message.
        options: Generation options, such as `temperature` and `max_tokens`.
        max_tools: A tenant with more tools is offered the best matches and `search_tools`.
        model_retries: Further requests after a rate limit or an outage.
        toolbox: The tools. Or else give the options of `Toolbox`, such as `tools=`.
    """

    def __init__(
        self,
        *,
        provider: ChatProvider | None = None,
        model: str | None = None,
        instructions: str | None = None,
        options: Mapping[str, Any] | None = None,
        max_tools: int = 64,
        model_retries: int = 2,
        toolbox: Toolbox | None = None,
        **toolbox_options: Unpack[ToolboxOptions],
    ) -> None:
        if toolbox and toolbox_options:
            given = ", ".join(f"{name}=" for name in toolbox_options)
            raise TypeError(f"Give toolbox= or {given}, not both. Move {given} to the Toolbox.")
        self.toolbox = toolbox or Toolbox(**toolbox_options)
        self._owns_toolbox = toolbox is None
        self._models = Models(self.toolbox, provider, model, dict(options or {}))
        self.steps = Steps(
            self.toolbox,
            self._models,
            instructions=instructions,
            max_tools=max_tools,
            model_retries=max(model_retries, 0),
        )
        self._driver = Driver(self.steps)

    def run(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AgentResponse:
        """Answer a prompt: text, or a list of text and `Media`.

        `tenant_id`, `session_id`, `user` and `metadata` fill each tool's `Context`. `history` is
        an earlier response's `messages`. `max_turns`, 10 by default, limits the model's replies.
        An exception that ends the run, cancellation too, carries the run so far as `run`; under
        `asyncio.timeout` that exception is the `__cause__` of the `TimeoutError`.
        """
        return run_sync(self.arun(prompt, **options))

    async def arun(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AgentResponse:
        """The async twin of `run`."""
        return await self._driver.begin(await self.steps.start(prompt, **options))

    def astream(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AsyncGenerator[Event, None]:
        """Like `arun`, but yields the events of `ciel.events` as they happen."""

        async def run(emit: Emit) -> AgentResponse:
            return await self._driver.begin(await self.steps.start(prompt, **options), emit)

        return events_of(run)

    def resume(self, run_id: str, *, tenant_id: str | None = None) -> AgentResponse:
        """Go on with a stored run that is waiting or was interrupted."""
        return run_sync(self.aresume(run_id, tenant_id=tenant_id))

    async def aresume(self, run_id: str, *, tenant_id: str | None = None) -> AgentResponse:
        """The async twin of `resume`."""
        return await self._driver.resume(run_id, tenant_id)

    def close(self) -> None:
        """Close the toolbox and the providers, if this agent built them."""
        run_sync(self._close_providers())
        if self._owns_toolbox:
            self.toolbox.close()

    async def aclose(self) -> None:
        """The async twin of `close`."""
        await self._close_providers()
        if self._owns_toolbox:
            await self.toolbox.aclose()

    async def _close_providers(self) -> None:
        for provider in self._models.take_built():
            await provider.aclose()
