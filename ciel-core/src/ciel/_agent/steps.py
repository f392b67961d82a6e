"""The I/O of a run, one step at a time, for any driver to use."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import attrs

from ciel._agent import conversations, tokens
from ciel._agent.compaction import Compaction, was_compacted
from ciel._agent.conversations import Conversation, ConversationStore
from ciel._agent.events import CallFinished, CallProgress, CallStarted, Emit, ModelReplied
from ciel._agent.history import Prompt, conversation, joined_system_messages
from ciel._agent.models import Models
from ciel._agent.options import AgentSettings, RunOptions
from ciel._agent.output import OUTPUT_TOOL, OutputFormat, format_of_stored, format_of_type
from ciel._agent.reply_text import is_call_in_text
from ciel._agent.state import RunInfo, RunState
from ciel._agent.summaries import Summarizer, is_from_user
from ciel._agent.tool_selection import ToolSelection
from ciel._aio.slots import Slots, call_in_slots
from ciel._aio.tasks import deadline
from ciel._calls import telemetry
from ciel._calls.approval import with_notes
from ciel._calls.journal import HostOutage
from ciel._calls.parallel import run_all, serial_batches
from ciel._calls.pipeline import Pipeline
from ciel._calls.scope import CallRecord, Scope
from ciel._calls.telemetry import ProgressRelay
from ciel._tenants.catalog import ToolView, meant_if_unmatched
from ciel._tools.tool import Tool
from ciel._values.chat import CALLS_PER_REPLY, ChatMessage, ToolCall
from ciel._values.errors import BadRequestError, ConfigError, ContextTooLongError, LimitExceeded
from ciel._values.names import new_id
from ciel._values.provider import ChatResponse, ToolSearch
from ciel._values.response import AgentResponse
from ciel._values.result import PROVISIONAL, ToolResult, with_fields

INSTRUCTIONS_SECONDS = 60

_LARGE_PROMPT_TOKENS = 500
_NOT_STORED = Conversation()
_NOTHING_TO_OPEN = contextlib.nullcontext()
_NO_MESSAGES: tuple[ChatMessage, ...] = ()

_log = logging.getLogger("ciel")


class StepRunner:
    """Does the steps of an agent's runs. Each takes the run's scope, which a driver keeps."""

    def __init__(
        self,
        pipeline: Pipeline,
        conversation_store: ConversationStore | None,
        models: Models,
        settings: AgentSettings,
    ) -> None:
        self.pipeline = pipeline
        _ = pipeline.model_middleware  # A broken hook shows now, and not in the first run.
        self._conversations = conversation_store
        self._models = models
        self._settings = settings
        self._instruction_threads = Slots(pipeline.limits.calls_per_tenant)
        self._selection = ToolSelection(settings.max_tools, pipeline.ranker)
        # The copies that `under` makes share this list, so a typo is logged only once.
        self._unchecked_entries = list(settings.allowed_tools or ())
        if settings.remember:
            self.conversations()

    def under(self, outer: Pipeline, outer_models: Models | None) -> StepRunner:
        """Return these steps for a sub-agent, whose call came through that pipeline."""
        inner = copy.copy(self)
        if self._settings.borrows_toolbox:
            inner.pipeline = outer
            inner._selection = ToolSelection(self._settings.max_tools, outer.ranker)
            inner._models = self._models.under(outer_models) if outer_models else self._models
        else:
            inner.pipeline = self.pipeline.under(outer)
        return inner

    def open_deps(self, scope: Scope) -> AbstractAsyncContextManager[None]:
        """Within this block, the scope has the `deps` that the agent's `open_deps` gives."""
        opener = self._settings.deps_opener
        return opener.opened_for(scope) if opener else _NOTHING_TO_OPEN

    async def tools(self, scope: Scope) -> list[Tool]:
        """Return the tools that a new run of this caller could use."""
        self._limit_tools(scope)
        async with self.open_deps(scope):
            return list((await scope.visible_tools()).described_tools)

    async def lacks_its_tools(self, scope: Scope) -> bool:
        """Tell whether `allowed_tools` names tools, and the caller has none of them."""
        self._limit_tools(scope)
        return bool(scope.allowed_tools) and not (await scope.visible_tools()).tools

    def conversations(self) -> ConversationStore:
        if self._conversations is None:
            raise ConfigError(
                "remember=True keeps conversations in the ledger, and this agent has none. "
                "Add [ledger] to the config, or pass plugins=[ciel_ledger.Ledger(url)]."
            )
        return self._conversations

    def turn(self, state: RunState, *, keep: bool) -> AbstractAsyncContextManager[None]:
        if not state.info.remember:
            return contextlib.nullcontext()
        return conversations.turn(self.conversations(), state, keep=keep)

    # Starting and ending

    async def start(self, scope: Scope, prompt: Prompt, options: RunOptions) -> RunState:
        max_turns = options.get("max_turns", 10)
        if not isinstance(max_turns, int) or max_turns < 1:
            raise ValueError(f"max_turns must be at least 1, not {max_turns!r}.")
        scope.tenant.check_settings()
        run_id, scope.metadata = options.get("run_id") or new_id(), dict(scope.metadata or ())
        if not isinstance(run_id, str):
            raise TypeError(f"run_id= is text, not {run_id!r:.100}.")
        if scope.outer is None:  # A sub-agent's calls belong to the outermost run.
            scope.run_id = run_id
        kind, scope.hide_errors = options.get("output"), bool(options.get("hide_errors"))
        scope.output = self._settings.output if kind is None else format_of_type(kind)
        self._limit_tools(scope)
        messages = conversation(options.get("history") or (), prompt, scope.mask)
        if self._settings.context_tokens:
            _check_prompt_fits(messages[-1], self._settings.context_tokens)
        info = RunInfo(
            run_id=run_id,
            tenant_id=scope.tenant.id,
            session_id=scope.session_id,
            user=scope.user,
            roles=scope.roles,
            metadata=scope.metadata,
            max_turns=max_turns,
            calls_per_reply=scope.tenant.calls_per_reply or CALLS_PER_REPLY,
            remember=scope.session_id is not None and self._remembers(scope, options),
            hide_errors=scope.hide_errors,
            output=scope.output and scope.output.stored,
            parent_run_id=(scope.run_id or scope.parent_key) if scope.outer else None,
            allowed_tools=scope.allowed_tools,
        )
        if self._selection.is_needed(scope):
            earlier = (await self.conversations().read(info)).messages if info.remember else ()
            suggested = await self._selection.suggest(scope, earlier + messages)
            info = attrs.evolve(info, suggested=suggested)
        return RunState(info, messages, faults=scope.tenant.faults())

    def _limit_tools(self, scope: Scope) -> None:
        """Apply `allowed_tools` to a scope. The first time, warn of its likely typos.

        An entry that matches nothing is not an error, since another tenant may have its tool.
        """
        scope.allowed_tools = self._settings.allowed_tools
        entries = self._unchecked_entries.copy()
        self._unchecked_entries.clear()
        for entry in entries:
            if meant := meant_if_unmatched(entry, scope.tenant.catalog.offered):
                _log.warning(
                    "%r in allowed_tools matches no tool. Did you mean %r?", entry, min(meant)
                )

    def _remembers(self, scope: Scope, options: RunOptions) -> bool:
        if not (self._settings.remember if (own := options.get("remember")) is None else own):
            return False
        self.conversations()
        if not isinstance(scope.session_id, str) or not scope.session_id:
            raise ValueError(f"A session_id is non-empty text, not {scope.session_id!r:.100}.")
        if options.get("history"):
            raise ValueError(
                "A remembered conversation has its own history. Leave out history=, or pass "
                "remember=False."
            )
        return True

    async def open_scope(self, info: RunInfo, deps: Any) -> Scope:
        """Return the scope of a stored run."""
        tenant = await self.pipeline.tenants.resolve(info.tenant_id, None, info.user, info.roles)
        scope = Scope(
            tenant, info.user, info.roles, deps, info.session_id, info.metadata, info.run_id
        )
        scope.output, scope.hide_errors = self.output_of(info), info.hide_errors
        scope.allowed_tools = info.allowed_tools
        return scope

    async def open_worker_scope(self, info: RunInfo, deps: Any) -> Scope:
        """Like `open_scope`, but this agent's `allowed_tools` hold if the run has none."""
        scope = await self.open_scope(info, deps)
        if scope.allowed_tools is None:
            scope.allowed_tools = self._settings.allowed_tools
        return scope

    def output_of(self, info: RunInfo) -> OutputFormat | None:
        own = self._settings.output
        if not info.output or (own and own.stored == info.output):
            return own if info.output else None
        return format_of_stored(info.output)

    async def response(self, state: RunState, output: OutputFormat | None) -> AgentResponse:
        """Return a run's response, with its typed answer and its conversation."""
        response = state.to_response()
        if output and response.status == "done":
            response = attrs.evolve(response, output=output.value_of(response.text))
        if state.info.remember and state.turn:
            stored = await self.conversations().read(state.info)
            response = attrs.evolve(response, messages=[*stored.summary, *stored.messages])
        return response

    # Asking the model

    async def ask(self, scope: Scope, state: RunState) -> ChatResponse:
        try:
            return await self._ask(scope, state)
        except (BadRequestError, ContextTooLongError, LimitExceeded) as error:
            if state.info.remember and not state.turn and _may_be_due_to(state.messages, error):
                await self.conversations().set_aside(state)
            raise

    async def _ask(self, scope: Scope, state: RunState) -> ChatResponse:
        await scope.refresh(self.pipeline.tenants)
        view, info, messages = await scope.visible_tools(), state.info, state.messages
        stored, system = _NOT_STORED, _NO_MESSAGES
        if info.remember:
            stored = await self.conversations().read(info, version=state.version)
            messages = stored.messages
        if self._settings.instructions or scope.tenant.has_instructions:
            system = await self._system_messages(scope)
        if messages[0].role == "system":
            system, messages = tuple(joined_system_messages([*system, messages[0]])), messages[1:]
        specs, search = self._selection.offer(view, info, stored.summary + messages)
        ask = functools.partial(self._models.ask, scope, self.pipeline, specs, search)
        refusal = None
        if not (self._settings.context_tokens or stored.summary or was_compacted(messages)):
            try:
                reply = await ask(system + messages)
            except ContextTooLongError as error:
                refusal = error
            else:
                return self._checked(scope, info, reply, messages, view, search)
        compaction = self._compaction(scope, info, stored, messages, search)
        if limit := self._settings.context_tokens:
            answer = [scope.output.tool.spec] if scope.output and scope.output.tool else []
            await compaction.fit(limit - tokens.estimate(system, [*specs, *answer]))
        reply = await compaction.ask(lambda shown: ask(system + shown), refusal)
        return compaction.recorded_in(self._checked(scope, info, reply, messages, view, search))

    def _compaction(
        self,
        scope: Scope,
        info: RunInfo,
        stored: Conversation,
        messages: tuple[ChatMessage, ...],
        search: ToolSearch | None,
    ) -> Compaction:
        async def store(summary: Sequence[ChatMessage], covered: int) -> None:
            await self.conversations().summarize(info, summary, stored.first + covered)

        ask = functools.partial(self._models.ask_for_text, scope, self.pipeline)
        summarizer = Summarizer(ask, search)
        return Compaction(
            stored.summary, messages, search, summarizer, store if info.remember else None
        )

    def _checked(
        self,
        scope: Scope,
        info: RunInfo,
        reply: ChatResponse,
        earlier: Sequence[ChatMessage],
        view: ToolView,
        search: ToolSearch | None,
    ) -> ChatResponse:
        """Mark a reply that is no answer, and give its calls ids of their own."""
        if scope.output and scope.output.tool:
            report = functools.partial(scope.report, "A validator of output= raised.")
            reply = scope.output.check_reply(reply, report)
        elif (
            view.tools
            and is_call_in_text(reply, view, search)
            and self._models.expects_calls(scope)
        ):
            choice = attrs.evolve(reply.choice, finish_reason="malformed_call")
            reply = attrs.evolve(reply, choice=choice)
        if info.remember or scope.outer:
            reply = _with_new_call_ids(reply, earlier)
        if scope.emit and scope.is_detailed:
            scope.emit(ModelReplied(reply.choice.message, reply.usage, reply.model))
        return reply

    async def _system_messages(self, scope: Scope) -> tuple[ChatMessage, ...]:
        own: Any = self._settings.instructions
        if callable(own):
            slots = [(self._instruction_threads, scope.tenant.id)]
            late = f"instructions= has not returned within {INSTRUCTIONS_SECONDS} s."
            async with deadline(INSTRUCTIONS_SECONDS, late):
                own = await call_in_slots(own, scope.context(), slots=slots)
            if not isinstance(own, str | None):
                raise TypeError(f"instructions= must return text, not {type(own).__name__}.")
        text = "\n\n".join(filter(None, [own, *scope.tenant.instructions()]))
        return (ChatMessage("system", scope.mask(text)),) if text else ()

    # Making calls

    async def call(
        self,
        scope: Scope,
        state: RunState,
        positions: Iterable[int],
        results: dict[int, ToolResult],
    ) -> None:
        """Run open calls, and put their results in `results`, even if it is cancelled."""
        await scope.refresh(self.pipeline.tenants)
        scope.models = self._models
        scope.user_messages = functools.partial(self._user_messages, state)
        calls, emit, view = state.calls, scope.emit, None
        if emit or any(map(self._selection.may_be_search, calls)):
            view = await scope.visible_tools()
        records = {place: self._record(scope, state, place, view, emit) for place in positions}
        groups, waiting = [], []
        if len(calls) > 1:
            groups = serial_batches(scope.tenant.catalog, [call.name for call in calls])
            waiting = _waiting_positions(state, records)
        outage = None
        try:
            await run_all(self.pipeline, records, groups, waiting)
            if len(records) > 1:
                _share_results(records.values())
        finally:
            for place, record in records.items():
                if not (result := record.result):
                    continue
                if self.pipeline.run_store and isinstance(result.exception, HostOutage):
                    outage = result.exception.error  # The call stays open for a resume.
                else:
                    results[place] = result
        if outage:
            raise outage

    async def _user_messages(self, state: RunState) -> list[str]:
        """Return what the user wrote before the model made its open calls.

        A later "Who is x@other.example?" must not let a waiting call run unasked.
        """
        messages = state.messages
        if state.info.remember:
            stored = await self.conversations().read(state.info)
            for place, message in enumerate(stored.messages):
                if any(call.id == state.calls[0].id for call in message.tool_calls):
                    messages = (*stored.summary, *stored.messages[:place], *messages)
                    break
        return [message.content for message in messages if is_from_user(message)]

    async def startable(self, state: RunState) -> list[int]:
        info = state.info
        tenant = await self.pipeline.tenants.resolve(info.tenant_id, None, info.user, info.roles)
        unanswered = {place for place, answer in enumerate(state.answers) if answer is None}
        for batches in serial_batches(tenant.catalog, [call.name for call in state.calls]):
            open_batches = [batch for batch in batches if unanswered.intersection(batch)]
            unanswered.difference_update(*open_batches[1:])
        return sorted(unanswered)

    def _record(
        self, scope: Scope, state: RunState, place: int, view: ToolView | None, emit: Emit | None
    ) -> CallRecord:
        call = state.calls[place]
        # The key never comes from the model's ids, which it may repeat or change.
        key = f"{state.info.run_id}-{state.turn}-{place}"
        limit = self.pipeline.limits.result_chars
        record = CallRecord(
            scope, call.id, call.written_name or call.name, call.arguments, key, limit
        )
        record.keyed, record.fault, record.has_waited = True, call.fault, place in state.reopened
        record.is_checked = type(call.arguments) is dict  # The loop has read them.
        if view and (search := self._selection.search_tool(view)) and search.name == call.name:
            record.agent_tool = search
        if scope.output and call.fault and call.name == OUTPUT_TOOL:
            record.agent_tool = scope.output.tool
        if scope.adopt:
            scope.adopt(record)
        if view and emit:
            tool = view.find(call.name)
            shown = attrs.evolve(call, name=tool.name) if tool else call
            emit(CallStarted(shown))
            record.on_progress = ProgressRelay(functools.partial(_progress, emit, shown), record)
            record.on_result = lambda result: emit(CallFinished(result))
        return record


def _check_prompt_fits(prompt: ChatMessage, limit: int) -> None:
    """Refuse it before it is stored, so that it does not burden the rest of its conversation."""
    if (size := tokens.estimate([prompt])) > limit:
        raise ContextTooLongError(
            f"This message does not fit: it takes about {size:,} tokens, and context_tokens is "
            f"{limit:,}. Shorten it, or raise context_tokens."
        )


def _may_be_due_to(prompt: Sequence[ChatMessage], error: Exception) -> bool:
    """Tell whether a refusal may be due to the prompt, and so would hit later messages too."""
    return not isinstance(error, LimitExceeded) or tokens.estimate(prompt) > _LARGE_PROMPT_TOKENS


def _with_new_call_ids(reply: ChatResponse, earlier: Sequence[ChatMessage]) -> ChatResponse:
    """Replace the ids that other runs of a conversation, or a sub-agent's parent, may have used."""
    said = reply.choice.message
    if not said.tool_calls:
        return reply
    taken = {call.id for message in earlier for call in message.tool_calls}
    calls = []
    for call in said.tool_calls:
        # A short id is a counter, which may start again with each reply.
        is_unique = isinstance(call.id, str) and len(call.id) > 8 and call.id not in taken
        calls.append(call if is_unique else attrs.evolve(call, id=f"call_{new_id()[:24]}"))
    said = attrs.evolve(said, tool_calls=calls)
    return attrs.evolve(reply, choice=attrs.evolve(reply.choice, message=said))


def traced(state: RunState, span: telemetry.Span) -> RunState:
    """Return a new run's state with the span that its later steps are linked to."""
    if not span:
        return state
    info = attrs.evolve(state.info, traceparent=telemetry.traceparent_of(span))
    return attrs.evolve(state, info=info)


def _progress(
    emit: Emit, call: ToolCall, done: float, total: float | None, message: str | None
) -> None:
    emit(CallProgress(call, done, total, message))


def _share_results(records: Collection[CallRecord]) -> None:
    """Of two calls that have joined one approval, the later one finds the other still running."""
    ended = {r.key: r.result for r in records if r.result and r.result.error_kind != "in_progress"}
    for record in records:
        if record.result and record.result.error_kind == "in_progress" and record.key in ended:
            metadata = {**ended[record.key].metadata, "joined": True, "replayed": True}
            shared = record.encode(with_fields(ended[record.key], metadata=metadata))
            record.deliver(with_notes(shared))


def _waiting_positions(state: RunState, running: Mapping[int, object]) -> list[int]:
    answers = [
        (place, answer) for place, answer in enumerate(state.answers) if place not in running
    ]
    return [place for place, answer in answers if answer and answer.error_kind in PROVISIONAL]
