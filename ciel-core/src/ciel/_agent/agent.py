"""A model with a toolbox."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from typing_extensions import TypeForm

from ciel._agent.deps import DepsOpener, OpenDeps
from ciel._agent.driver import Driver, events_of
from ciel._agent.events import Event
from ciel._agent.history import Prompt
from ciel._agent.models import Models
from ciel._agent.options import (
    RUN_OPTIONS,
    AgentSettings,
    Instructions,
    RunOptions,
    UntypedRunOptions,
)
from ciel._agent.output import format_of_type
from ciel._agent.step_api import Steps
from ciel._agent.steps import StepRunner
from ciel._agent.subagents import agent_tool
from ciel._aio.background import run_sync
from ciel._calls.low_level import Closable, pipeline_of
from ciel._calls.scope import CallerOptions
from ciel._config.config import parsed
from ciel._config.layer import ModelChoice
from ciel._toolbox import Toolbox, ToolboxOptions
from ciel._tools.tool import Tool, ToolOptions
from ciel._values.markers import public
from ciel._values.names import check_options
from ciel._values.provider import ChatProvider
from ciel._values.response import AgentResponse, Output

T = TypeVar("T")

_AGENT_OPTIONS = (
    *("provider", "model", "instructions", "options", "max_tools", "model_retries", "toolbox"),
    *("remember", "context_tokens", "output", "allowed_tools", "open_deps"),
    *ToolboxOptions.__annotations__,
)


class ResumeOptions(TypedDict, total=False):
    tenant_id: str | None
    roles: Iterable[str] | None
    deps: Any


class TypedResumeOptions(ResumeOptions, total=False):
    output: Any


_RESUME_OPTIONS = tuple(TypedResumeOptions.__annotations__)


@public("ciel")
class Agent(Closable, Generic[Output]):
    """Lets a model call tools until it can answer. It serves all tenants and threads at once.

    The sync methods work under gevent after `monkey.patch_all()`. They also work after the main
    thread has returned, except on Python 3.12.0 to 3.12.2, which then start no thread. A forked
    child starts with no calls in flight, and opens its own resources.

    Args:
        provider: What talks to the model, for every tenant.
        model: Without a provider, such as `"local"` or `"openai:NAME"`; a tenant's own model
            comes first. With one, the name to ask it for.
        instructions: The system message, as text or as a sync or async function of the
            `Context`. The config's instructions are added after it.
        options: Generation options, such as `temperature` and `max_tokens`.
        output: The type of `response.output`, which may be any that pydantic can describe.
        remember: A run with a `session_id` continues the stored conversation of its tenant, user
            and session. It needs the ledger.
        context_tokens: A request that is estimated to be larger is compacted.
        max_tools: A caller with more tools is offered the best matches and `search_tools`.
        model_retries: Further requests after a rate limit or an outage.
        toolbox: The tools. Or else give the options of `Toolbox`, such as `tools=`. Several
            agents may share one, and with it the tenants, their models and the ledger.
        allowed_tools: The names or patterns of the only tools that this agent may use. By default
            it may use all of its caller's tools. If you give no `toolbox` and no option of
            `Toolbox`, the agent is a sub-agent for `as_tool`, and uses its parent's toolbox and
            model.
        open_deps: A function of the `Caller` that gives each run its `deps`, such as a database
            session. It may be a generator or return a context manager, sync or async. The value is
            opened when the run starts or is resumed. It is closed when the run has ended or waits,
            and its tools have stopped. It is closed without an exception even if the run has
            failed, and an error in closing it is only logged. If the run was given `deps=`, the
            function gets them as `caller.deps`.
    """

    def __init__(
        self,
        *,
        provider: ChatProvider | None = None,
        model: str | None = None,
        instructions: Instructions = None,
        options: Mapping[str, Any] | None = None,
        output: TypeForm[Output] | None = None,
        remember: bool = False,
        context_tokens: int | None = None,
        max_tools: int = 64,
        model_retries: int = 2,
        toolbox: Toolbox | None = None,
        allowed_tools: Iterable[str] | None = None,
        open_deps: OpenDeps | None = None,
        **toolbox_options: Unpack[ToolboxOptions],
    ) -> None:
        check_options("Agent", toolbox_options, _AGENT_OPTIONS)
        if toolbox and toolbox_options:
            given = ", ".join(f"{name}=" for name in toolbox_options)
            raise TypeError(f"Give toolbox= or {given}, not both. Move {given} to the Toolbox.")
        settings = AgentSettings(
            instructions=instructions,
            context_tokens=context_tokens,
            allowed_tools=allowed_tools,
            borrows_toolbox=allowed_tools is not None and not (toolbox or toolbox_options),
            deps_opener=None if open_deps is None else DepsOpener(open_deps),
            max_tools=max_tools,
            remember=remember,
            output=None if output is None else format_of_type(output),
        )
        self.toolbox = toolbox or Toolbox(**toolbox_options)
        self._owns_toolbox = toolbox is None
        plugins, pipeline = self.toolbox.plugins, pipeline_of(self.toolbox)
        common, asked = (
            parsed(self.toolbox.config).common,
            ModelChoice(model, options=dict(options or {})),
        )
        self._models = Models(plugins, common, provider, asked, max(model_retries, 0))
        if model or not (pipeline.tenants.is_declared or settings.borrows_toolbox):
            self._models.check_default()
        conversations = plugins.ask_one("ciel_conversation_store")
        self._runner = StepRunner(pipeline, conversations, self._models, settings)
        self.steps = Steps(self._runner)
        self._driver = Driver(self._runner)

    @overload
    def run(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[UntypedRunOptions]
    ) -> AgentResponse[Output]: ...
    @overload
    def run(
        self, prompt: Prompt, *, output: TypeForm[T], **options: Unpack[UntypedRunOptions]
    ) -> AgentResponse[T]: ...
    def run(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AgentResponse[Any]:
        """Answer a prompt: text, or a list of text and `Media`.

        `tenant_id`, `user` and `roles` say who is calling. They fill each tool's `Context`, with
        `deps`, `session_id` and `metadata`. `history` is an earlier response's `messages`.
        `max_turns`, 10 by default, limits the model's replies. `output` and `remember` override
        the agent's. `hide_errors` turns that key of the config on for this run. With a `run_id`
        that the run store already has, nothing starts and `RunConflict` is raised.

        An exception that ends the run, cancellation too, carries the run so far as `run`; under
        `asyncio.timeout` that exception is the `__cause__` of the `TimeoutError`.
        """
        check_options("Agent.run", options, RUN_OPTIONS)
        return run_sync(self._driver.run(prompt, options))

    @overload
    async def arun(
        self, prompt: Prompt, *, output: None = None, **options: Unpack[UntypedRunOptions]
    ) -> AgentResponse[Output]: ...
    @overload
    async def arun(
        self, prompt: Prompt, *, output: TypeForm[T], **options: Unpack[UntypedRunOptions]
    ) -> AgentResponse[T]: ...
    async def arun(self, prompt: Prompt, **options: Unpack[RunOptions]) -> AgentResponse[Any]:
        """The async version of `run`."""
        check_options("Agent.arun", options, RUN_OPTIONS)
        return await self._driver.run(prompt, options)

    def astream(
        self, prompt: Prompt, *, detailed: bool = False, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Event, None]:
        """Like `arun`, but yields the events of `ciel.events` as they happen.

        `detailed` adds `RunStarted`, `ReasoningDelta`, `ModelReplied` and `CallPending`.

        Text is streamed before it is checked, so a stream also shows a call that was written as
        text, each invalid typed answer, and reasoning that has no opening tag. An answer that is
        given through `final_answer` sends no `TextDelta`.
        """
        check_options("Agent.astream", options, RUN_OPTIONS | {"detailed"})
        return events_of(lambda emit: self._driver.run(prompt, options, emit, detailed))

    @overload
    def resume(
        self, run_id: str, *, output: None = None, **options: Unpack[ResumeOptions]
    ) -> AgentResponse[Output]: ...
    @overload
    def resume(
        self, run_id: str, *, output: TypeForm[T], **options: Unpack[ResumeOptions]
    ) -> AgentResponse[T]: ...
    def resume(self, run_id: str, **options: Unpack[TypedResumeOptions]) -> AgentResponse[Any]:
        """Go on with a stored run that is waiting or was interrupted.

        The run keeps its user, its roles and its `output`, unless the last two are given. `deps`
        is never stored, so give it again.
        """
        check_options("Agent.resume", options, _RESUME_OPTIONS)
        return run_sync(self._driver.resume(run_id, options))

    @overload
    async def aresume(
        self, run_id: str, *, output: None = None, **options: Unpack[ResumeOptions]
    ) -> AgentResponse[Output]: ...
    @overload
    async def aresume(
        self, run_id: str, *, output: TypeForm[T], **options: Unpack[ResumeOptions]
    ) -> AgentResponse[T]: ...
    async def aresume(
        self, run_id: str, **options: Unpack[TypedResumeOptions]
    ) -> AgentResponse[Any]:
        """The async version of `resume`."""
        check_options("Agent.aresume", options, _RESUME_OPTIONS)
        return await self._driver.resume(run_id, options)

    def astream_resume(
        self,
        run_id: str,
        *,
        detailed: bool = False,
        output: object = None,
        **options: Unpack[ResumeOptions],
    ) -> AsyncGenerator[Event, None]:
        """Like `aresume`, but yields events as `astream` does."""
        check_options("Agent.astream_resume", options, (*_RESUME_OPTIONS, "detailed"))
        given = {**options, "output": output}
        return events_of(lambda emit: self._driver.resume(run_id, given, emit, detailed))

    def tools(self, **caller: Unpack[CallerOptions]) -> list[Tool]:
        """Return those of a caller's tools that this agent may use."""
        return run_sync(self.atools(**caller))

    async def atools(self, **caller: Unpack[CallerOptions]) -> list[Tool]:
        """The async version of `tools`."""
        check_options("Agent.tools", caller, CallerOptions.__annotations__)
        return await self._runner.tools(await self._runner.pipeline.open_scope(caller))

    def as_tool(self, *, max_turns: int = 10, **options: Unpack[ToolOptions]) -> Tool:
        """Return this agent as a tool of another, which gives it a `prompt`.

        It runs for the same caller, under its own guards and its parent's. `name` and
        `description` are required. The other options are those of `@ciel.tool`, and `timeout` is
        600 seconds by default.

        If it fails or gives no answer, that is the tool's error, which is `outcome_unknown` if any
        of its calls ran. If it reaches a limit that will renew, a stored parent run raises
        `LimitExceeded`, and resuming that continues both.
        """
        if not options.get("name") or not options.get("description"):
            raise TypeError("Give as_tool a name= and a description=, by which a model chooses it.")
        return agent_tool(self._runner, max_turns, options)

    def close(self) -> None:
        """Close the toolbox and the providers, if this agent built them."""
        run_sync(self._close_providers())
        if self._owns_toolbox:
            self.toolbox.close()

    async def aclose(self) -> None:
        """The async version of `close`."""
        await self._close_providers()
        if self._owns_toolbox:
            await self.toolbox.aclose()

    async def _close_providers(self) -> None:
        for provider in self._models.take_built():
            await provider.aclose()
