"""What a ledger returns and raises."""

import enum
from collections.abc import Mapping
from datetime import date, datetime
from decimal import Decimal
from typing import Any, Final, Literal

import attrs

import ciel
from ciel.runtime import ChatMessage, Usage


class LedgerError(ciel.CielError):
    """The ledger's database cannot be opened, read or written.

    If a commit had already begun at the deadline, the message says that the change may have been
    stored.
    """


class UnknownApproval(ciel.CielError, LookupError):
    """This tenant has no approval of that id."""


class ApprovalClosed(ciel.CielError):
    """The approval was decided the other way, has expired or was withdrawn."""


class SignInError(ciel.CielError):
    """A sign-in could not begin or finish. Its text may be shown to the user.

    Attributes:
        kind: `unknown` for a connection, entry or link that is not this user's, or is used up.
            `refused` if consent was not given, `unavailable` in an outage of the provider, and
            `failed` for a lasting fault.
        note: What was given to `Connections.begin`, if the link was this user's.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: Literal["unknown", "refused", "unavailable", "failed"] = "failed",
        note: str | None = None,
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.note = note


class _Everyone(enum.Enum):
    ALL_TENANTS = enum.auto()


ALL_TENANTS: Final = _Everyone.ALL_TENANTS
"""For an operator's view across tenants. `None` means only the calls that had no tenant."""

Tenants = str | None | _Everyone
Kind = Literal["approval", "sign_in", "result"]
RunStatus = Literal["running", "waiting", "done", "max_turns", "truncated", "refused"]


class AllUsers(enum.Enum):
    """The default of `user=` in `erase` and `export`, where None means the calls without a user."""

    ALL_USERS = enum.auto()


Users = str | None | AllUsers


@attrs.frozen(kw_only=True)
class _Record:
    def to_dict(self) -> dict[str, Any]:
        """The JSON form, with times in ISO 8601."""
        return as_json(attrs.asdict(self, recurse=False))


@attrs.frozen(kw_only=True)
class Approval(_Record):
    """A call that was put to a person, or that waits for a sign-in or its deferred result.

    Attributes:
        arguments: As they were requested, with secrets masked.
        edited_arguments: All the arguments as they were approved, if the approver changed any.
        data: What the tool passed to `ciel.Deferred`. For a sign-in, it is `{"connection": NAME}`.
        concerns: Why a policy, such as the guard, wants a person to look at the call.
        only_guard_asks: Neither the tool's rule, the config nor middleware asked for the approval.
        tool_call_id: The model's call that asked. For a nested call, that is the outermost one.
        status: `withdrawn` if policy has since let the call run, or refused it, by itself.
        run_id: The run to resume. None if the call came from outside an agent's run.
        repeats: The id of an earlier approval of the same call, which has run or may yet run.
    """

    id: str
    tenant_id: str | None
    tool: str
    arguments: Mapping[str, Any]
    status: Literal["pending", "approved", "denied", "completed", "expired", "withdrawn"]
    user: str | None
    session_id: str | None
    run_id: str | None
    repeats: str | None
    requested_at: datetime
    expires_at: datetime
    decided_at: datetime | None
    decided_by: str | None
    reason: str | None
    kind: Kind = "approval"
    edited_arguments: Mapping[str, Any] | None = None
    data: Any = None
    tool_call_id: str | None = None
    concerns: tuple[str, ...] = ()
    only_guard_asks: bool = False


@attrs.frozen(kw_only=True)
class ConnectionStatus(_Record):
    """A connection that a user has, or could have. It holds no token.

    Attributes:
        scopes: Those that were granted, or if it is not connected, those in the config.
        resource: The URL of the MCP server that its tokens are for.
    """

    name: str
    connected: bool
    scopes: tuple[str, ...]
    resource: str | None
    signed_in_at: datetime | None


@attrs.frozen(kw_only=True)
class FinishedSignIn:
    """A user has signed in.

    Attributes:
        note: What was given to `Connections.begin`.
        completed: The entries of the inbox that waited for it. Their runs are now due.
    """

    note: str | None
    completed: tuple[Approval, ...]


@attrs.frozen(kw_only=True)
class AuditRecord(_Record):
    """One call.

    The record is written as `in_progress` before the tool begins. If its process dies, it reads
    `outcome_unknown` once the call's lease has ended. It holds the outcome as it left the
    middleware, and the first 2,000 characters of an error. A call that waits leaves a record each
    time that it is tried, and each nested call has its own.

    Attributes:
        outcome: `ok`, or the result's `error_kind`.
        replayed: The tool did not run for this call, which was told of an earlier one.
        duration_ms: None while the tool runs, and if its process died.
        requested_arguments: What was asked for, if an approver edited that into `arguments`.
        parent_key: For a nested call, the `idempotency_key` of the call that made it.
    """

    id: int
    at: datetime
    tenant_id: str | None
    user: str | None
    session_id: str | None
    run_id: str | None
    tool: str
    arguments: Mapping[str, Any]
    idempotency_key: str
    approval_id: str | None
    approver: str | None
    outcome: str
    error: str | None
    replayed: bool
    duration_ms: float | None
    requested_arguments: Mapping[str, Any] | None = None
    tool_call_id: str | None = None
    parent_key: str | None = None


@attrs.frozen(kw_only=True)
class Session(_Record):
    """A stored conversation. `title` is the start of its first prompt, and `id` is for paging."""

    id: str
    tenant_id: str | None
    user: str | None
    session_id: str
    title: str
    started_at: datetime
    updated_at: datetime
    length: int


@attrs.frozen(kw_only=True, slots=False)
class Message(ChatMessage):
    """A message of a transcript. A tool message `is_open` until its call has a final result.

    A chat window should know these keys of `extra`:

    - `from_ciel`: No user wrote this `user` message, so hide it.
    - `pending`: The call waits for the approvals with these ids.
    - `error_kind`: The call did not succeed.
    - `repeats_calls`: These calls only carry late results. It maps each id to that of the original
      call.
    """

    number: int
    run_id: str
    at: datetime
    is_open: bool

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. A list of these is valid as `history`."""
        own = {name: getattr(self, name) for name in ("number", "run_id", "at", "is_open")}
        return super().to_dict() | as_json(own)


@attrs.frozen(kw_only=True)
class Run(_Record):
    """A stored run. It is `running` while it is under way, and also if it was interrupted.

    Attributes:
        prompt: The start of its prompt.
        version: It grows with each step.
        parent_run_id: For a sub-agent's run, the outermost run.
        is_active: A process is working on it, or waits to. This is known only if it is remembered.
    """

    run_id: str
    tenant_id: str | None
    user: str | None
    session_id: str | None
    status: RunStatus
    version: int
    prompt: str
    started_at: datetime
    updated_at: datetime
    parent_run_id: str | None
    usage: Usage
    is_active: bool


@attrs.frozen(kw_only=True)
class ModelRequest(_Record):
    """One request to a model.

    Attributes:
        parent_key: For a sub-agent's request, the `idempotency_key` of the call that started it.
        error: The class of the exception, if it failed.
    """

    id: str
    at: datetime
    tenant_id: str | None
    user: str | None
    session_id: str | None
    run_id: str | None
    parent_key: str | None
    model: str
    usage: Usage
    duration_ms: float
    error: str | None


@attrs.frozen(kw_only=True)
class UsageTotal(_Record):
    """The sum of some model requests. Of `day`, `user` and `model`, the one in `by` is set.

    `cost` is in US dollars, and leaves out the `unpriced_requests`. It is None if none had a price.
    """

    day: date | None = None
    user: str | None = None
    model: str | None = None
    requests: int
    unpriced_requests: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    total_tokens: int = attrs.field(init=False)
    cost: Decimal | None

    @total_tokens.default
    def _input_and_output(self) -> int:
        return self.input_tokens + self.output_tokens


def as_json(fields: Mapping[Any, Any]) -> dict[str, Any]:
    return {str(name): _as_json_value(value) for name, value in fields.items()}


def _as_json_value(value: object) -> object:
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    return value.to_dict() if isinstance(value, Usage) else value
