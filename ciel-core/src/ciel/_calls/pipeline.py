"""The way of every call, from a name and arguments to one result. It reads from top to bottom.

    find → validate → turn → middleware → connect → guard, approve → slot → claim → count
         → invoke, mask, encode, cap → (back out through middleware) → settle → observers

The rules:

1. Each call gets exactly one result, also when its caller is cancelled. Only cancellation and the
   host's own mistakes raise.
2. A stage returns None to let the call go on, or else the result that ends it.
3. A call's phase only moves forward. Once it has ended, its tool never starts, even if middleware
   has left `proceed` running in another task.
4. The caller is checked again just before the tool starts, since any wait may have outlasted it.
5. The journal stores only what leaves the pipeline, so it is settled after middleware.
6. If an approver edits the arguments, the call ends without running, and passes a second time
   from `validate` on. It keeps its key and its approval.
"""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from ciel._aio.cache import Cache
from ciel._aio.slots import Slots
from ciel._aio.tasks import before_leaving, despite_cancellation, keep, must_propagate
from ciel._calls import approval, connections, guard, telemetry
from ciel._calls.approval import Approver, Decision
from ciel._calls.attempt import Attempt, longest_seconds, pause_before_retry
from ciel._calls.connections import TokenSources
from ciel._calls.injection import Injector
from ciel._calls.journal import (
    CallJournal,
    HostOutage,
    began_earlier,
    is_open,
    names_of,
    suspended_key,
    to_store,
    unchecked,
    unrecorded,
)
from ciel._calls.meter import UsageMeter, required
from ciel._calls.nested import NestedCalls
from ciel._calls.observers import observe
from ciel._calls.scope import CallOptions, CallRecord, Phase, Scope
from ciel._calls.snapshot import ArgumentsSnapshot, ResultSnapshot
from ciel._config.config import Config, parsed
from ciel._config.limits import metered_limits, sets_any
from ciel._plugins.manager import Plugins, functions_of
from ciel._tenants.catalog import is_available
from ciel._tenants.registry import ToolRegistry
from ciel._tenants.resolver import TenantResolver
from ciel._tools.tool import Call, Tool, binding_of, is_repeatable
from ciel._values.chat import NO_USAGE
from ciel._values.context import Arguments, read_roles
from ciel._values.errors import (
    LimitExceeded,
    TokenRejected,
    ToolError,
    UnknownTenant,
    describe,
    log_failure,
)
from ciel._values.names import did_you_mean, new_id
from ciel._values.result import (
    AFTER_MIDDLEWARE,
    AUDIT_KEYS,
    PROVISIONAL,
    REFUSALS,
    SUB_AGENT_USAGE,
    ToolResult,
    with_fields,
)

Stage = Callable[["Pipeline", CallRecord], Awaitable[ToolResult | None]]

_LEASE_MARGIN = 5.0
_MOST_RESTARTS = 3
_FEWEST_PARENT_THREADS = 64
_NOT_RUN = "The tool did not run: the call was cancelled."
_WITHHELD = "The tool ran, but its result is withheld: {}."
_RAN_BEFORE = (
    "This call began earlier and may have taken effect, but its result is withheld: policy no "
    "longer allows the call. Check its effect before making it again."
)


class Pipeline:
    """Runs the calls of one toolbox, for every entrance, thread and event loop."""

    def __init__(
        self,
        registry: ToolRegistry,
        config: Config,
        plugins: Plugins,
        approver: Approver | None,
        toolset_names: Iterable[str] = (),
    ) -> None:
        self.limits = parsed(config).limits
        self.journal: CallJournal | None = plugins.ask_one("ciel_call_journal")
        self.meter: UsageMeter | None = plugins.ask_one("ciel_usage_meter")
        self.run_store: Any = plugins.ask_one("ciel_run_store")
        self.prices = parsed(config).prices
        self.ranker: Callable[..., Any] | None = plugins.ask_one("ciel_ranker")
        self._token_sources = TokenSources(functions_of(plugins, "ciel_connection_source"))
        self._known_targets = functions_of(plugins, "ciel_known_targets")
        self.injector = Injector(self._token_sources)
        self._middleware = functions_of(plugins, "ciel_middleware")
        self._middleware_names = names_of(self._middleware)
        self._observers = functions_of(plugins, "ciel_observer")
        self.approver = approver
        self._plugins = plugins
        self._slots = Slots(self.limits.calls_per_tenant)
        self._approver_threads = Slots(self.limits.calls_per_tenant)
        self._parent_threads = Slots(max(self.limits.calls_per_tenant, _FEWEST_PARENT_THREADS))
        self._stages: Cache[tuple[Tool, bool], list[tuple[Phase, Stage]]] = Cache(4096)
        self.tenants = TenantResolver(
            registry, config, plugins, toolset_names, self.injector.list_tools
        )
        layers = (parsed(config).common, *parsed(config).tenants.values())
        if metered_limits(layer.limits for layer in layers):
            required(self.meter)

    @functools.cached_property
    def model_middleware(self) -> list[Callable[..., Any]]:
        return functions_of(self._plugins, "ciel_model_middleware")

    def under(self, outer: Pipeline) -> Pipeline:
        """Return this pipeline for a sub-agent: inside another's middleware, and on its ledger."""
        if outer.tenants is self.tenants:
            return outer
        inner = copy.copy(self)
        inner._stages = Cache(4096)
        inner._middleware = [*outer._middleware, *self._middleware]
        inner._middleware_names = names_of(inner._middleware)
        inner.model_middleware = [*outer.model_middleware, *self.model_middleware]
        inner.approver = self.approver or outer.approver
        inner.meter, inner.prices = outer.meter or self.meter, self.prices | outer.prices
        inner._token_sources = TokenSources(
            [*outer._token_sources.sources, *self._token_sources.sources]
        )
        inner._known_targets = [*outer._known_targets, *self._known_targets]
        own_observers = self._observers
        if outer.journal:
            inner.journal, inner.run_store = outer.journal, outer.run_store
            # The journal that is replaced must not audit calls that it knows nothing of.
            own_observers = [
                o for o in own_observers if getattr(o, "__self__", o) is not self.journal
            ]
        inner._observers = [*outer._observers, *own_observers]
        return inner

    # The entrance

    async def open_scope(self, options: Mapping[str, Any], tool_name: str | None = None) -> Scope:
        """Resolve the caller that `ScopeOptions` describe. An unknown tenant raises."""
        get = options.get
        roles = read_roles(get("roles"))
        tenant = await self.tenants.resolve(get("tenant_id"), tool_name, get("user"), roles)
        return Scope(tenant, get("user"), roles, get("deps"), get("session_id"), get("metadata"))

    async def call(
        self,
        name: str,
        arguments: Arguments,
        options: CallOptions,
        first_toolset: str | None = None,
        only_toolset: str | None = None,
    ) -> ToolResult:
        """Run one call that comes from outside an agent's run."""
        if not isinstance(name, str):
            raise TypeError(f"A tool is called by its name, not by {name!r}. Pass tool.name.")
        scope = await self.open_scope(options, None if only_toolset else name)
        fresh, key = new_id(), options.get("idempotency_key")
        id = options.get("tool_call_id") or f"call_{fresh}"
        record = CallRecord(scope, id, name, arguments, key or fresh, self.limits.result_chars)
        record.keyed = bool(key)
        record.first_toolset, record.only_toolset = first_toolset, only_toolset
        if handler := options.get("on_progress"):
            record.on_progress = telemetry.ProgressRelay(handler, record)
        return await self.run(record)

    def run(self, record: CallRecord) -> Awaitable[ToolResult]:
        """Take a call to its result. Every entrance ends up here."""
        return telemetry.in_tool_span(self._run, record) if telemetry.is_on() else self._run(record)

    async def _run(self, record: CallRecord) -> ToolResult:
        try:
            result = (
                await self._find(record)
                or record.validate(record.given)
                or (await self._wait_for_turn(record.turn) if record.turn else None)
                or await (self._run_middleware if self._middleware else self._run_stages)(record)
            )
            if record.approval or "joined" in result.metadata:
                result = approval.with_notes(await self._run_edited(record) or result)
        except asyncio.CancelledError:
            # A nested call must be settled before its parent, whose caller may leave earlier.
            await (despite_cancellation if record.parent else before_leaving)(self.cancel(record))
            raise
        except Exception as error:
            if record.parent is None:
                raise
            result = unchecked(record, error)  # The parent must not take it for its own failure.
        if self.journal:
            return await despite_cancellation(self._settle_and_observe(record, result))
        record.deliver(result)
        if self._observers and (rest := observe(record, result, iter(self._observers))):
            await despite_cancellation(rest)
        return result

    def _stages_of(self, tool: Tool, may_have_concerns: bool) -> list[tuple[Phase, Stage]]:
        """List the stages inside the middleware that apply to a tool. The last one invokes it."""
        may_call_others = binding_of(tool).takes_context
        may_be_suspended = self.journal and may_call_others and is_repeatable(tool)
        stages: list[tuple[Phase, Stage, object]] = [
            (Phase.CHECKING, Pipeline._continue_if_suspended, may_be_suspended),
            (Phase.CHECKING, Pipeline._connect_first, binding_of(tool).connections),
            (Phase.CHECKING, Pipeline._approve, tool.approval is not False or may_have_concerns),
            (Phase.CHECKING, Pipeline._check_turn, tool.serial),
            (
                Phase.QUEUED,
                Pipeline._take_thread,
                may_call_others and not binding_of(tool).is_async,
            ),
            (Phase.QUEUED, Pipeline._take_slot, True),
            (Phase.CLAIMING, Pipeline._claim, self.journal),
            (Phase.CLAIMING, Pipeline._count, self.meter),
            (Phase.RUNNING, Pipeline._invoke, True),
        ]
        applied = [(phase, stage) for phase, stage, applies in stages if applies]
        return self._stages.put((tool, may_have_concerns), applied)

    # Find and validate

    async def _find(self, record: CallRecord) -> ToolResult | None:
        # A nested call's toolset may not have been waited for, or may have come back.
        if record.parent and (denial := await self._resolve_tenant_again(record)):
            return denial
        tool = self._look_up(record)
        if tool and tool.available:
            answer = await is_available(tool, record.context())
            if answer is None and record.may_have_approval():
                return record.postpone("it could not be checked, perhaps for lack of deps=")
            tool = tool if answer else None
        if tool is None and record.scope.tenant.user_views and not record.agent_tool:
            record.agent_tool = connections.find_sign_in_tool(record)
        record.tool = tool = tool or record.agent_tool
        if tool is None:
            return await self._refuse_unknown_tool(record)
        if tool.toolset:
            record.scope.tenant.settings(tool.toolset)  # Broken settings raise here.
        if record.scope.tenant.limits or record.scope.outer:
            self._check_meter(record.scope)
        if record.denial:
            return record.deny(record.denial)
        return record.fail("invalid_arguments", record.fault) if record.fault else None

    def _check_meter(self, scope: Scope) -> None:
        if sets_any(scope.limits(), "calls_per_minute"):
            required(self.meter)

    async def _resolve_tenant_again(self, record: CallRecord) -> ToolResult | None:
        scope = record.scope
        try:
            await scope.refresh(self.tenants, record.name)
            while scope.outer and (tenants := scope.outer_tenants):
                scope = scope.outer
                await scope.refresh(tenants)
        except UnknownTenant:
            return record.deny("its tenant no longer exists")
        except Exception as error:
            return unchecked(record, error)
        return None

    def _look_up(self, record: CallRecord) -> Tool | None:
        """Return the tenant's tool of the call's name, if the caller's roles allow it."""
        catalog = record.catalog = record.scope.tenant.catalog
        tool = None
        if toolset := record.only_toolset or record.first_toolset:
            tool = catalog.find(record.name, toolset)
        if tool is None and record.only_toolset is None:
            tool = catalog.find(record.name)
        if tool is None or not catalog.allows(tool, record.scope.roles):
            return None
        if not record.scope.agent_may_use(tool):
            return None
        return record.scope.as_outer_policies_allow(tool) if record.scope.outer else tool

    async def _refuse_unknown_tool(self, record: CallRecord) -> ToolResult:
        scope, name = record.scope, record.name[:200]
        has_outage = scope.tenant.has_outage()
        if has_outage and record.may_have_approval():  # Its toolset may be the missing one.
            return record.postpone("a toolset is out of reach")
        if record.may_have_approval() and (missing := connections.needed_to_list(scope.tenant)):
            waiting = await connections.connect(record, missing, self._token_sources, self.journal)
            return waiting or record.postpone("its toolset is not listed yet")
        known = await scope.visible_names(record.only_toolset)
        listing = f" The tools are: {', '.join(sorted(known))}." if 0 < len(known) <= 20 else ""
        outage = " Some tools are out of reach at the moment." if has_outage else ""
        hint = did_you_mean(name, known) or listing
        return record.fail("unknown_tool", f"There is no tool named {name!r}.{hint}{outage}")

    async def _wait_for_turn(self, turn: Awaitable[object]) -> ToolResult | None:
        """Wait for earlier `serial` calls before middleware can take a lock that they need."""
        await turn
        return None

    async def _run_edited(self, record: CallRecord) -> ToolResult | None:
        """If the approver has changed arguments, validate them and let policy see them."""
        if not record.edits:
            return None
        record.start_again()
        # The edits go over what the model sent, since middleware must not change a value twice.
        result = record.validate(record.given)
        edited = {**(record.sent or {}), **record.edits}
        record.set_arguments(edited, edited)
        result = result or record.validate(edited)
        if result is None and (dropped := record.edits.keys() - (record.sent or {}).keys()):
            text = f"The tool did not run: the approver's value for {min(dropped)!r} is not valid."
            result = record.fail("invalid_arguments", text)  # Repair would put a default there.
        if result is None:
            record.edits = {name: record.call().masked_arguments.get(name) for name in record.edits}
            result = await (self._run_middleware if self._middleware else self._run_stages)(record)
        if record.is_suspended:
            return result
        return with_fields(result, metadata={**result.metadata, **(record.approval or {})})

    # Middleware

    async def _run_middleware(self, record: CallRecord) -> ToolResult:
        result = await self._run_layer(record, 0, None, ResultSnapshot(record))
        outcome = record.outcome
        if outcome is None or result is outcome:
            return result
        # The same middleware must not change a stored result twice, but it may withhold it.
        if record.is_final and result.error_kind in (None, outcome.error_kind):
            return outcome
        kind = result.error_kind
        if record.has_begun and kind in PROVISIONAL and outcome.error_kind not in PROVISIONAL:
            kind = "failed"  # The call is over, so a resume could never get further.
        audit = {key: outcome.metadata[key] for key in AUDIT_KEYS if key in outcome.metadata}
        return with_fields(result, error_kind=kind, metadata={**result.metadata, **audit})

    async def _run_layer(
        self,
        record: CallRecord,
        layer: int,
        arguments: ArgumentsSnapshot | None,
        results: ResultSnapshot,
    ) -> ToolResult:
        call, may_proceed = record.call(), True

        async def proceed(changed: Call = call) -> ToolResult:
            nonlocal may_proceed
            if not may_proceed:
                raise RuntimeError(
                    "Middleware may call proceed() only once, and before it returns."
                )
            may_proceed = False
            assert arguments
            if changed.concerns:
                record.add_concerns(changed.concerns)
            replaced = arguments.to_validate(changed.arguments)
            if replaced is not None and (refusal := record.validate(replaced)):
                return refusal
            if layer + 1 == len(self._middleware):
                return results.watch(await self._run_stages(record))
            unchanged = arguments if replaced is None else None
            return await self._run_layer(record, layer + 1, unchanged, results)

        try:
            arguments = arguments or ArgumentsSnapshot(record)
            answer = self._middleware[layer](call, proceed)
            answer = await answer if inspect.isawaitable(answer) else answer
            reason = "a policy gave no result"
        except BaseException as error:
            if must_propagate(error):
                raise
            # A stored result may have a shape that the middleware which made it cannot read.
            is_harmless = record.is_final and not isinstance(error, ToolError)
            answer = record.outcome if is_harmless else None
            reason = "" if is_harmless else _reason_of_middleware(record, error)
        finally:
            may_proceed = False
        # Middleware may have left `proceed` unfinished, as under a timeout of its own.
        outcome = record.outcome or await self._stop(record)
        if answer is not None:
            return results.if_unchanged(answer) or await results.encode(answer)
        if outcome is None:
            return record.deny(reason)
        if outcome.error_kind in (None, "failed") and not record.is_suspended:
            return record.fail("failed", _WITHHELD.format(reason))
        return outcome

    # The stages between middleware and the tool

    async def _run_stages(self, record: CallRecord) -> ToolResult:
        tool, outcome = record.tool, None
        assert tool
        if self._observers:
            record.call().masked_arguments  # noqa: B018  Mask them before the tool can alter them.
        scope = record.scope
        which = tool, bool(record.concerns or scope.tenant.guard or scope.outer)
        for phase, stage in self._stages.get(which) or self._stages_of(*which):
            if outcome or record.phase is Phase.ENDED:
                break
            record.phase = phase
            outcome = await stage(self, record)
        return self._end(record, outcome or record.fail("cancelled", _NOT_RUN))

    async def _continue_if_suspended(self, record: CallRecord) -> ToolResult | None:
        """If an outside call repeats a suspended one, give it that call's idempotency key."""
        try:
            key = await suspended_key(self.journal, record)
        except Exception as error:
            denial = unrecorded(record, error)
            return None if record.tool and record.tool.read_only else denial
        if key:
            record.continue_as(key)
            record.has_waited = True
        return None

    async def _connect_first(self, record: CallRecord) -> ToolResult | None:
        """Get the user's tokens first, so that nobody approves a call that cannot be made."""
        try:  # A nested call that is replayed gets its stored result, and needs no token.
            if self.journal and record.parent and await began_earlier(self.journal, record):
                record.tokens_expire = 0.0  # If it must run again after all, it gets them then.
                return None
        except Exception as error:
            return unrecorded(record, error)
        return await self._connect(record)

    async def _connect(
        self, record: CallRecord, rejection: TokenRejected | None = None
    ) -> ToolResult | None:
        assert record.tool
        needed = binding_of(record.tool).connections
        return await connections.connect(
            record, needed, self._token_sources, self.journal, rejection
        )

    async def _approve(self, record: CallRecord) -> ToolResult | None:
        assert record.tool
        call = record.call()
        if record.edits and any(call.masked_arguments.get(n) != v for n, v in record.edits.items()):
            return record.deny("a policy has changed the values that the approver gave")
        by_rule = await approval.ask_rule(call, record.tool.approval)
        if isinstance(by_rule, Decision):
            return record.encode(approval.refusal(call, by_rule))
        policy_asks = by_rule or bool(record.concerns)
        if policy_asks and record.edited_from and record.edited_from.only_guard_asks:
            # The user may decide what only the guard asks, and must not edit it into more.
            return record.deny("with these edits it needs an approval of its own")
        try:
            if concerns := await guard.concerns_about(record, self._known_targets):
                record.add_concerns(concerns, only_guard_asks=not policy_asks)
        except Exception as error:
            return unchecked(record, error)
        if not (policy_asks or concerns):
            return None
        approver = self._approver_of(record)
        decision = await approval.ask_approver(call, approver, self._approver_threads)
        if record.edited_from and decision.verdict != "deny":
            return None
        if decision.verdict == "wait" and (reason := record.why_it_cannot_wait):
            decision = Decision.deny(f"it needs approval, and cannot wait for it: {reason}")
        elif decision.verdict == "wait" and self.journal and record.phase is not Phase.ENDED:
            try:
                decision = approval.as_decision(await self.journal.review(call))
            except Exception as error:
                return unrecorded(record, error)
        if not decision:
            return record.encode(approval.refusal(call, decision))
        record.approval = approval.audit_fields(decision)
        if decision.idempotency_key:
            if record.keyed and record.scope.run_id and decision.idempotency_key != record.key:
                record.approval["joined"] = True
            record.continue_as(decision.idempotency_key)
        if decision.arguments and record.phase is not Phase.ENDED:
            record.edits = decision.arguments
            record.approval["edited_arguments"] = record.masked(decision.arguments)
            return record.fail("in_progress", "The call starts again, with edited arguments.")
        return None

    def _approver_of(self, record: CallRecord) -> Approver:
        """A sub-agent's own approver does not decide what a toolbox above it has asked about."""
        approver, scope = self.approver, record.scope
        while scope.outer and record.tool:
            if record.tool.name in scope.outer.tenant.static.policy.approval or record.concerns:
                approver = scope.outer_approver
            scope = scope.outer
        if approver:
            return approver
        return approval.leave_to_journal if self.journal else approval.deny_for_lack_of_approver

    async def _check_turn(self, record: CallRecord) -> ToolResult | None:
        """Hold back a call that follows an unfinished one of its `serial` group.

        This comes after approval, so that a person sees all of a reply's requests at once.
        """
        turn = record.turn.result() if record.turn else "ended"
        if turn == "ended":
            return None
        if turn == "may_still_run":
            return record.fail(
                "busy", "The tool did not run: an earlier call may still be running."
            )
        text = "The tool has not run: an earlier call that must come first has no result yet."
        if record.scope.run_id is None:
            return record.fail("busy", text)
        metadata = {"waits_for_earlier_call": True}
        return record.encode(ToolResult(error=text, error_kind="in_progress", metadata=metadata))

    async def _take_thread(self, record: CallRecord) -> ToolResult | None:
        """Limit the threads of plain functions, which keep their thread during a nested call.

        Each depth has a limit of its own, so that parents cannot starve their own children.
        """
        key = (record.scope.tenant.id, record.depth)
        return await self._wait_for_slot(record, self._parent_threads, key)

    async def _take_slot(self, record: CallRecord) -> ToolResult | None:
        tenant_id = record.scope.tenant.id
        if self._slots.take_if_free(tenant_id):
            record.slots += ((self._slots, tenant_id),)
            return None
        return await self._wait_for_slot(record, self._slots, tenant_id)

    async def _wait_for_slot(self, record: CallRecord, slots: Slots, key: Any) -> ToolResult | None:
        assert record.tool
        # A nested call goes first, because its parent's deadline is running.
        if await slots.take(key, record.tool.timeout, first=record.parent is not None):
            record.slots += ((slots, key),)
            return None
        is_in_run = record.scope.run_id and not record.why_it_cannot_wait
        if self.journal and (is_in_run or record.may_have_approval()):
            # This is not final: the call may be approved, or be running in another process.
            text = "The call waits for a free slot. Resume it later."
            return record.fail("in_progress", text)
        return record.fail("busy", "The tool did not run: too many calls are in flight.")

    async def _claim(self, record: CallRecord) -> ToolResult | None:
        # It has a task of its own, so that a cancelled caller still learns what it holds.
        record.claim = keep(asyncio.create_task(self._ask_for_claim(record)))
        return await asyncio.shield(record.claim)

    async def _ask_for_claim(self, record: CallRecord) -> ToolResult | None:
        journal, tool = self.journal, record.tool
        assert journal
        try:
            stored = await journal.claim(record.call(), lease=longest_seconds(tool) + _LEASE_MARGIN)
        except Exception as error:
            denial = unrecorded(record, error)
            return None if tool and tool.read_only and record.approval is None else denial
        if not stored:
            record.holds_claim = True
            return None
        metadata = dict(stored.metadata)
        record.is_final = metadata.pop(AFTER_MIDDLEWARE, -1) == self._middleware_names
        return record.encode(with_fields(stored, metadata=metadata))

    async def _count(self, record: CallRecord) -> ToolResult | None:
        """Count the call against `calls_per_minute`. One with a stored result never gets here."""
        limits = record.scope.limits()
        is_recorded_value = record.parent and record.agent_tool and record.tool is record.agent_tool
        if is_recorded_value or not (limits and sets_any(limits, "calls_per_minute")):
            return None
        try:
            await required(self.meter).count_call(record.context(), limits)
        except LimitExceeded as error:
            if record.may_have_approval():
                return record.postpone(str(error).rstrip("."))
            metadata = {"retry_after": error.retry_after}
            text = f"The tool did not run. {error}"
            return record.encode(ToolResult(error=text, error_kind="busy", metadata=metadata))
        except Exception as error:
            return unrecorded(record, error)
        return None

    async def _invoke(self, record: CallRecord) -> ToolResult | None:
        """Run the tool, and run it again after a failure if it has retries."""
        outcome, attempts, restarts, was_rejected = None, 0, 0, False
        while True:
            if record.tokens_expire is not None and record.tokens_expire < time.monotonic():
                if missing := await self._connect(record):
                    return outcome or missing
                if record.phase is Phase.ENDED:
                    return None
            if not self._is_caller_unchanged(record):
                if denial := await self._check_caller_again(record):
                    return outcome or denial
                if record.phase is Phase.ENDED:
                    return None
            tool, nested = record.tool, None
            assert tool
            if binding_of(tool).takes_context:
                nested = NestedCalls(record, tool, self, self._slots)
            can_defer = hasattr(self.journal, "defer")
            is_current = self.tenants.is_current
            attempt = Attempt(record, tool, self.injector, is_current, nested, can_defer)
            record.attempt = attempt
            latest = await attempt.run()
            if attempt.tenant_has_changed:  # The tool has not begun, so check the caller again.
                restarts += 1
                if restarts <= _MOST_RESTARTS and record.phase is not Phase.ENDED:
                    continue
                return outcome or record.deny("its tenant keeps changing")
            if attempt.rejection and not was_rejected:  # The tool has done nothing.
                was_rejected, record.attempt = True, None
                if missing := await self._connect(record, attempt.rejection):
                    return missing
                if record.phase is Phase.ENDED:
                    return None
                continue
            outcome, attempts = latest, attempts + 1
            if not attempt.may_retry or attempts > tool.retries:
                return outcome
            await asyncio.sleep(pause_before_retry(attempts))
            if record.phase is Phase.ENDED:
                return None
            if nested:
                await nested.take_slot_back()

    def _is_caller_unchanged(self, record: CallRecord) -> bool:
        tenant, tool = record.scope.tenant, record.tool
        is_current = self.tenants.is_current(tenant) and tenant.catalog is record.catalog
        return is_current and tool is not None and tool.available is None

    async def _check_caller_again(self, record: CallRecord) -> ToolResult | None:
        """Deny a call that the tenant's latest table, or the tool's `available`, now refuses."""
        scope, earlier = record.scope, record.tool
        assert earlier
        if denial := await self._resolve_tenant_again(record):
            return denial
        try:
            tool = earlier if earlier is record.agent_tool else self._look_up(record)
            scope.tenant.settings(tool.toolset if tool else None)
        except Exception as error:
            return unchecked(record, error)
        if tool is None and scope.tenant.has_outage():
            outage = HostOutage(ConnectionError("The toolset of an open call is out of reach."))
            return record.deny("its toolset is out of reach", outage if record.approval else None)
        if tool is None or not await is_available(tool, record.context()):
            return record.deny("it is no longer available to this caller")
        if tool.spec != earlier.spec or tool.toolset is not earlier.toolset:
            return record.deny("it was replaced while the call waited")
        if tool.approval is True and earlier.approval is not True and record.approval is None:
            return record.deny("it has come to need approval while the call waited")
        record.tool = tool
        return None

    # Ending a call

    def _end(self, record: CallRecord, outcome: ToolResult) -> ToolResult:
        """Set a call's outcome, unless it has one already, and free its slots."""
        if record.outcome is None:
            if record.approval and not record.is_suspended:
                outcome = with_fields(outcome, metadata={**outcome.metadata, **record.approval})
            if record.sub_agent_usages:
                used = sum(record.sub_agent_usages.values(), NO_USAGE).to_dict()
                outcome = with_fields(outcome, metadata={**outcome.metadata, SUB_AGENT_USAGE: used})
            record.outcome = outcome
        record.phase = Phase.ENDED
        record.free_slots()
        return record.outcome

    async def _stop(self, record: CallRecord) -> ToolResult | None:
        """End a call from any task, wherever it stands. Return None if it has no outcome."""
        record.phase = Phase.ENDED
        if record.attempt:
            stopped = await record.attempt.stop("cancelled", "The call was cancelled")
            return self._end(record, stopped)
        if record.claim and not record.outcome:
            stored = await asyncio.shield(record.claim)
            return self._end(record, stored or record.fail("cancelled", _NOT_RUN))
        record.free_slots()
        return record.outcome

    async def cancel(self, record: CallRecord) -> None:
        """Give a call its result after its caller has left, or before it has begun."""
        result = await self._stop(record) or record.fail("cancelled", _NOT_RUN)
        may_hold_output = result.error_kind in (None, "failed") and not record.is_suspended
        if may_hold_output and self._middleware and not record.is_final:
            result = record.fail("failed", _WITHHELD.format("the call was cancelled"))
        await self._settle_and_observe(record, result)

    # Settle and observe

    async def _settle_and_observe(self, record: CallRecord, result: ToolResult) -> ToolResult:
        if self.journal and record.claim is None:
            result = await self._compare_with_journal(self.journal, record, result)
        record.result = result
        if self.journal and record.holds_claim:
            await self._settle(self.journal, record, result)
        record.deliver(result)
        if rest := observe(record, result, iter(self._observers)):
            await rest
        return result

    async def _compare_with_journal(
        self, journal: CallJournal, record: CallRecord, result: ToolResult
    ) -> ToolResult:
        """If policy now refuses a resumed call, ask the journal whether it started earlier.

        A nested call is also claimed, which gives its recorded answer or lets this one be stored.
        """
        if is_open(result):
            return result
        try:
            if result.error_kind in REFUSALS and await began_earlier(journal, record):
                result = record.fail("outcome_unknown", _RAN_BEFORE)
        except Exception as error:
            return unrecorded(record, error)
        if record.must_be_recorded:
            return await self._ask_for_claim(record) or result
        return result

    async def _settle(self, journal: CallJournal, record: CallRecord, result: ToolResult) -> None:
        call, record.is_settling = record.call(), True
        is_to_store = record.has_begun or (record.must_be_recorded and not is_open(result))
        try:
            if record.is_suspended and hasattr(journal, "suspend"):
                await journal.suspend(call, result)
            elif record.is_suspended or not is_to_store:
                await journal.release(call)
            elif result.error_kind == "result_pending" and hasattr(journal, "defer"):
                await journal.defer(call, result)
            else:
                await journal.settle(call, to_store(record, result, self._middleware_names))
        except Exception as error:
            log_failure(f"The journal could not settle {call.name!r}.", error, record.scope.mask)
        record.is_settling = False


def _reason_of_middleware(record: CallRecord, error: BaseException) -> str:
    if isinstance(error, ToolError):
        return describe(error).rstrip(".")
    log_failure("Middleware raised.", error, record.scope.mask)
    return "a policy failed"
