"""The state that is passed down the pipeline: who is calling, and how far one call has come."""

from __future__ import annotations

import asyncio
import enum
import logging
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping
from types import MappingProxyType
from typing import Any, Literal, Protocol, TypedDict

import attrs

from ciel._aio.slots import Slots
from ciel._calls.approval import Approver
from ciel._config.limits import Limits, tightest
from ciel._tenants.catalog import Catalog, ToolView, matches_any
from ciel._tenants.resolver import TenantResolver
from ciel._tenants.tenant import Tenant
from ciel._tools.tool import Call, Tool, binding_of
from ciel._values.arguments import InvalidArguments, copy_checked, read_arguments
from ciel._values.chat import Usage
from ciel._values.connections import Connection
from ciel._values.context import NO_ROLES, Context, NestedCaller, ProgressHandler
from ciel._values.encoding import Encoder
from ciel._values.errors import ToolError, describe, innermost, log_failure
from ciel._values.names import new_id
from ciel._values.result import ErrorKind, ToolResult, encode_result, failure, told_to_wait
from ciel._values.schema import HIDDEN
from ciel._values.secrets import Secrets, mask_all, values_of
from ciel._values.spec import ToolSpec

_HIDDEN_ERROR = "An internal error occurred. Its reference is {}."

_log = logging.getLogger("ciel")


class CallerOptions(TypedDict, total=False):
    tenant_id: str | None
    user: str | None
    roles: Iterable[str] | None
    deps: Any


class ScopeOptions(CallerOptions, total=False):
    session_id: str | None
    metadata: Mapping[str, Any] | None


class CallOptions(ScopeOptions, total=False):
    idempotency_key: str | None
    tool_call_id: str | None
    on_progress: ProgressHandler | None


class Scope:
    """Who is calling. One is built for each run and each outside call, and `Context` shows it."""

    # These belong to a run.
    span: Any = None  # This is its span, if it is traced.
    emit: Callable[[Any], None] | None = None  # It gets the events, if the run is streamed.
    is_detailed = False
    hide_errors = False
    allowed_tools: tuple[str, ...] | None = None
    attempts: list[RunningTool] | None = None  # `open_deps` waits for these before it closes.
    models: Any = None  # These are its agent's models, which a sub-agent may borrow.
    output: Any = None  # This is the format of its answer, if that is typed.
    user_messages: Callable[[], Awaitable[list[str]]] | None = None  # The guard trusts these.

    # These belong to a sub-agent's run.
    outer: Scope | None = None
    outer_tenants: TenantResolver | None = None
    outer_approver: Approver | None = None
    parent_key = ""
    adopt: Callable[[CallRecord], None] | None = None  # It makes a call a nested one.

    _secrets: tuple[Secrets, ...] = ()  # It masks these whatever the tenant forgets meanwhile.
    _added: Secrets | None = None

    def __init__(
        self,
        tenant: Tenant,
        user: str | None = None,
        roles: frozenset[str] = NO_ROLES,
        deps: Any = None,
        session_id: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        run_id: str | None = None,
    ) -> None:
        self.tenant = tenant
        self.user = user
        self.roles = roles
        self.deps = deps
        self.session_id = session_id
        self.metadata = metadata
        self.run_id = run_id

    def context(
        self,
        tool_call_id: str = "",
        idempotency_key: str = "",
        on_progress: ProgressHandler | None = None,
        nested: NestedCaller | None = None,
        metadata: dict[str, Any] | None = None,
    ) -> Context:
        return Context(
            tenant_id=self.tenant.id,
            session_id=self.session_id,
            user=self.user,
            tool_call_id=tool_call_id,
            metadata=dict(self.metadata or ()) if metadata is None else metadata,
            idempotency_key=idempotency_key,
            roles=self.roles,
            deps=self.deps,
            run_id=self.run_id,
            on_progress=on_progress,
            _scope=self,
            _nested=nested,
        )

    def request_context(self) -> Context:
        return self.context(idempotency_key=self.parent_key)

    def limits(self) -> Limits | None:
        return (
            tightest(self.tenant.limits, self.outer.limits()) if self.outer else self.tenant.limits
        )

    def agent_may_use(self, tool: Tool) -> bool:
        return self.allowed_tools is None or matches_any(tool.name, self.allowed_tools)

    def as_outer_policies_allow(self, tool: Tool) -> Tool | None:
        """Return a sub-agent's tool as the toolboxes above it allow it, or None if they do not."""
        outer = self.outer
        while outer:
            policy = outer.tenant.static.policy
            if not policy.allows(tool.name, self.roles):
                return None
            if tool.name in policy.approval and tool.approval is not True:
                tool = attrs.evolve(tool, approval=True)
            outer = outer.outer
        return tool

    def _narrowed(self, view: ToolView) -> ToolView:
        if self.allowed_tools is not None:
            view = view.narrowed_to(self.allowed_tools)
        if self.outer is None:
            return view
        return ToolView(view.catalog, list(filter(self.as_outer_policies_allow, view.tools)))

    async def visible_tools(self) -> ToolView:
        """Return the tools that exist for this caller."""
        view = self._narrowed(self.tenant.catalog.view(self.roles))
        return await view.available_to(self.context()) if view.conditional else view

    async def visible_names(self, toolset: str | None) -> set[str]:
        """Return the wire names of this caller's tools, in one toolset or in all."""
        view = self._narrowed(self.tenant.catalog.candidates(self.roles, toolset))
        view = await view.available_to(self.context())
        return {tool.spec.wire_name for tool in view.tools}

    async def refresh(self, tenants: TenantResolver, tool_name: str | None = None) -> None:
        """Move on to a newer view of the tenant. Calls under way may still use its old secrets."""
        tenant = await tenants.resolve(self.tenant.id, tool_name, self.user, self.roles)
        if tenant is not self.tenant:
            self._secrets += self.tenant.secrets
            self.tenant = tenant

    def mask(self, text: str) -> str:
        secrets = self._secrets + self.tenant.secrets + self.tenant.added_secrets.groups
        if self.outer:
            text = self.outer.mask(text)
        return mask_all(text, secrets) if secrets or not text.isascii() else text

    def add_secret(self, value: object) -> None:
        if self._added is None:
            self._added = Secrets()
            self._secrets += (self._added,)
        self._added.add(value)
        self.tenant.added_secrets.add(value)
        if self.outer:
            self.outer.add_secret(value)

    def added_secrets(self) -> tuple[str, ...]:
        return values_of(self._added) if self._added else ()

    def tenant_table(self, name: str) -> object:
        return self.tenant.plugin_table(name)

    def report(self, what: str, error: BaseException) -> str:
        """Log an unexpected exception, and return what a model may read of it."""
        if isinstance(innermost(error), ToolError):
            return describe(error)
        if not self._hides_errors():
            log_failure(what, error, self.mask)
            return describe(error)
        reference = new_id()[:12]
        log_failure(f"{what} Reference: {reference}.", error, self.mask)
        return _HIDDEN_ERROR.format(reference)

    def _hides_errors(self) -> bool:
        is_asked_for = self.hide_errors or self.tenant.hides_errors
        return is_asked_for or (self.outer is not None and self.outer._hides_errors())

    def error_text(self, text: str) -> str:
        if not self._hides_errors():
            return text
        reference = new_id()[:12]
        _log.warning("A tool failed. Reference: %s.\n%s", reference, self.mask(text))
        return _HIDDEN_ERROR.format(reference)


class Phase(enum.Enum):
    """How far a call has come. It only moves forward, unless an approver edits the call."""

    CHECKING = enum.auto()  # It is being found, validated, wrapped or approved.
    QUEUED = enum.auto()  # It waits for its turn, or for a slot.
    CLAIMING = enum.auto()  # The journal is being asked.
    RUNNING = enum.auto()  # An attempt is under way, or the pause before the next one.
    ENDED = enum.auto()  # It has an outcome, so its tool will not start again.


# What the earlier calls of a `serial` group have come to.
Turn = Literal["ended", "waiting", "may_still_run"]


class RunningTool(Protocol):
    async def stop(self, kind: ErrorKind, why: str) -> ToolResult: ...

    def is_running(self) -> bool: ...

    def when_stopped(self, callback: Callable[[], None]) -> None: ...


class CallRecord:
    """Everything that is known about one call. The pipeline's stages fill it in."""

    # The entrance may set these.
    keyed = False  # The idempotency key can come again.
    is_checked = False  # The arguments have been through `read_arguments` already.
    fault: str | None = None  # The arguments must be refused with this text.
    denial: str | None = None  # The call must be denied for this reason.
    only_toolset: str | None = None
    first_toolset: str | None = None
    agent_tool: Tool | None = None  # A tool of the agent's own, which no catalog has.
    on_progress: ProgressHandler | None = None
    on_result: Callable[[ToolResult], object] | None = None
    turn: asyncio.Future[Turn] | None = None  # It is set once earlier calls have results.
    has_waited = False  # It is being resumed, so it may have been approved.

    # These describe a nested call.
    parent: CallRecord | None = None
    depth = 0
    why_it_cannot_wait: str | None = None
    must_be_recorded = False  # Its parent may start again, and must then get the same answer.

    # The stages set these.
    phase = Phase.CHECKING
    catalog: Catalog | None = None
    tool: Tool | None = None
    arguments: dict[str, Any] | None = None  # As the tool takes them.
    sent: dict[str, Any] | None = None  # As they were sent, after repair.
    tokens: Mapping[Connection, str] = MappingProxyType({})
    tokens_expire: float | None = None
    concerns: tuple[str, ...] = ()
    only_guard_asks = False
    approval: dict[str, Any] | None = None  # The id and the approver, once it is approved.
    edits: Mapping[str, Any] | None = None  # The arguments that the approver has changed.
    edited_from: Call | None = None  # The call as it was before those changes.
    sub_agent_usages: dict[str, Usage] | None = None
    slots: tuple[tuple[Slots, Hashable], ...] = ()
    claim: asyncio.Task[ToolResult | None] | None = None
    holds_claim = False
    attempt: RunningTool | None = None
    nested_answers: dict[str, ToolResult] | None = None  # They are kept for the tool's retries.
    nested_count = 0
    is_settling = False  # The journal is storing the result.
    has_begun = False  # The tool's own code has been entered.
    is_suspended = False  # The tool was stopped, because a nested call must wait.
    is_final = False  # The outcome comes from the journal, and has passed this middleware.
    outcome: ToolResult | None = None  # What the stages inside the middleware came to.
    result: ToolResult | None = None  # What left the pipeline.
    _call: Call | None = None
    _metadata: dict[str, Any] | None = None

    def __init__(
        self, scope: Scope, id: str, name: str, given: Any, key: str, result_chars: int
    ) -> None:
        self.scope = scope
        self.id = id
        self.name = name
        self.given = given
        self.key = key
        self._result_chars = result_chars
        self._started = time.perf_counter()

    def new_child(self, id: str, name: str, given: Any, key: str) -> CallRecord:
        child = CallRecord(self.scope, id, name, given, key, self._result_chars)
        child.parent, child.depth, child.has_waited = self, self.depth + 1, self.has_waited
        return child

    def set_arguments(self, sent: dict[str, Any], arguments: dict[str, Any]) -> None:
        self.sent, self.arguments, self._call = sent, arguments, None

    def validate(self, given: Any) -> ToolResult | None:
        """Validate and set the arguments. If the tool refuses them, return that result."""
        assert self.tool
        read = copy_checked if self.is_checked and given is self.given else read_arguments
        try:
            self.set_arguments(*binding_of(self.tool).validate(read(given)))
        except InvalidArguments as error:
            return self.fail("invalid_arguments", str(error))
        except (Exception, SystemExit) as error:  # A validator of the tool's own broke.
            text = self.scope.report(f"A validator of {self.tool.name!r} raised.", error)
            return self.fail("invalid_arguments", f"The tool did not run: {text}", error)
        return None

    def add_concerns(self, concerns: Iterable[str], *, only_guard_asks: bool = False) -> None:
        self.concerns = tuple(dict.fromkeys([*self.concerns, *map(self.scope.mask, concerns)]))
        self.only_guard_asks = only_guard_asks
        if self._call:  # It stays the same object, which has masked its arguments already.
            vars(self._call).update(concerns=self.concerns, only_guard_asks=only_guard_asks)

    def continue_as(self, key: str) -> None:
        """Make this call the same as the earlier one that had this idempotency key."""
        self.key, self.keyed, self._call = key, True, None

    def start_again(self) -> None:
        """Prepare a second pass, for edited arguments. In the first, the tool did not start."""
        self.edited_from = self.call()
        self.phase, self.outcome, self._call = Phase.CHECKING, None, None
        self.concerns, self.only_guard_asks = (), False

    def add_usage(self, source: str, usage: Usage) -> None:
        """Note all that a sub-agent, or a nested call with sub-agents, has used so far."""
        self.sub_agent_usages = {**(self.sub_agent_usages or {}), source: usage}

    def outermost_in_scope(self) -> CallRecord:
        """Return the call of this run's model that this one is, or is nested in."""
        record = self
        while record.parent and record.parent.scope is self.scope:
            record = record.parent
        return record

    def context(self, nested: NestedCaller | None = None) -> Context:
        if self._metadata is None:  # Middleware, the tool and observers share one copy.
            self._metadata = dict(self.scope.metadata or ())
        return self.scope.context(self.id, self.key, self.on_progress, nested, self._metadata)

    def call(self) -> Call:
        """Return the call as middleware, approvers, the journal and observers see it."""
        if self._call is None:
            sent, arguments = self.sent, self.arguments
            if sent is None or arguments is None:  # It was refused before validation.
                sent = arguments = _read_if_possible(self.given)
            self._call = Call(
                self.tool.spec if self.tool else ToolSpec(self._name().strip() or "(unnamed)"),
                arguments,
                self.context(),
                tool=self.tool,
                run_id=self.scope.run_id,
                keyed=self.keyed,
                parent=self.parent.call() if self.parent else None,
                edited_from=self.edited_from,
                concerns=self.concerns,
                only_guard_asks=self.only_guard_asks,
                sent=sent,
            )
            if arguments is not self.arguments and self.tool and self.tool.secret_parameters:
                vars(self._call)["_masked"] = self.masked(sent)
        return self._call

    def masked(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Mask arguments before validation, when a secret in them is still a plain string."""
        shown = dict(arguments)
        if self.tool and (secret := self.tool.secret_parameters):
            # An unknown name may be a secret's, misspelt.
            harmless = self.tool.spec.parameters["properties"].keys() - secret
            shown = {name: shown[name] if name in harmless else HIDDEN for name in shown}
        masked: dict[str, Any] = Encoder(self.scope.mask, every_field=True).encode(shown)
        return masked

    def encode(self, value: Any, encoder: Encoder | None = None) -> ToolResult:
        """Mask, encode and cap a plain value or a `ToolResult`, as this call's result."""
        milliseconds = (time.perf_counter() - self._started) * 1000
        encoder = encoder or Encoder(self.scope.mask)
        if isinstance(value, ToolResult) and self.scope.run_id:
            value = told_to_wait(value)
        return encode_result(
            value, self.id, self._name(), milliseconds, encoder, self._result_chars
        )

    def fail(self, kind: ErrorKind, text: str, error: BaseException | None = None) -> ToolResult:
        return self.encode(failure(kind, text, error))

    def deny(self, reason: str, error: BaseException | None = None) -> ToolResult:
        return self.fail("denied", f"The tool did not run: {reason}.", error)

    def may_have_approval(self) -> bool:
        """Tell whether the call may have a person's approval, and can wait for a resume."""
        is_from_inbox = self.parent is not None and "approval_id" in (self.approval or ())
        return (self.has_waited or is_from_inbox) and not self.why_it_cannot_wait

    def postpone(self, reason: str) -> ToolResult:
        return self.fail("in_progress", f"The tool has not run: {reason}. Resume the call later.")

    def deliver(self, result: ToolResult) -> None:
        self.result = result
        if self.on_result:
            self.on_result(result)

    def free_slots(self) -> None:
        """Release the call's slots. A tool that could not be stopped keeps them until it ends."""
        attempt, slots = self.attempt, self.slots
        self.attempt, self.slots = None, ()
        for limit, key in slots:
            if attempt and attempt.is_running():
                limit.release_later(key, attempt.when_stopped)
            else:
                limit.release(key)

    def _name(self) -> str:
        return self.tool.spec.name if self.tool else self.scope.mask(self.name[:200])


def _read_if_possible(arguments: Any) -> dict[str, Any]:
    try:
        return read_arguments(arguments)
    except InvalidArguments:
        return {}
