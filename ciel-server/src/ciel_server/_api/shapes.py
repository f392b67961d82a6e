"""The JSON that the API returns. The OpenAPI description is made from these types."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from typing_extensions import TypedDict

Item = TypeVar("Item")


class Page(TypedDict, Generic[Item]):
    """Pass `next` as `cursor` to read on. A page may be short although more follows."""

    items: list[Item]
    next: str | None


class ErrorDetail(TypedDict):
    code: str
    message: str


class Error(TypedDict):
    error: ErrorDetail


class Health(TypedDict):
    status: Literal["ok"]


class MessageLimits(TypedDict):
    message_characters: int
    attachments: int
    attachment_bytes: int


class Me(TypedDict):
    tenant_id: str | None
    user: str | None
    roles: list[str]
    is_auditor: bool
    is_approver: bool
    can_sign_out: bool
    limits: MessageLimits


class Usage(TypedDict):
    """`cost` is a decimal number of US dollars, or null without a price."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    total_tokens: int
    cost: str | None


class Session(TypedDict):
    session_id: str
    user: str | None
    title: str
    started_at: datetime
    updated_at: datetime
    length: int


class Approval(TypedDict):
    """A call that waits, or has waited, for approval, a sign-in or its result. Secrets are masked.

    `sign_in_path` is for a browser to open, and is relative to where the app is mounted. Only the
    user who is asked to sign in gets it.
    """

    id: str
    kind: str
    status: str
    tool: str
    arguments: Mapping[str, Any]
    edited_arguments: Mapping[str, Any] | None
    data: Any
    concerns: list[str]
    only_guard_asks: bool
    repeats: str | None
    user: str | None
    session_id: str | None
    run_id: str | None
    requested_at: datetime
    expires_at: datetime
    decided_at: datetime | None
    decided_by: str | None
    reason: str | None
    can_decide: bool
    can_edit: bool
    sign_in_path: str | None


class Attachment(TypedDict):
    """`url` is relative to where the app is mounted."""

    mime_type: str
    size: int
    url: str


class Prompt(TypedDict):
    text: str
    attachments: list[Attachment]


class TextPart(TypedDict):
    """`html` is the text as rendered Markdown, which runs and loads nothing."""

    type: Literal["text"]
    text: str
    html: str


class ReasoningPart(TypedDict):
    type: Literal["reasoning"]
    text: str


class CallPart(TypedDict):
    type: Literal["call"]
    id: str
    tool: str
    arguments: Mapping[str, Any] | None
    status: Literal["running", "waiting", "interrupted", "ok", "error"]
    error_kind: str | None
    output: str | None
    attachments: list[Attachment]
    progress: Mapping[str, Any] | None
    waits_for: list[Approval]
    calls: list["CallPart"]


Part = TextPart | ReasoningPart | CallPart


class RunError(ErrorDetail):
    retry_after: int | None


class Turn(TypedDict):
    """One run of a conversation: a prompt, and all that has followed it."""

    run_id: str
    session_id: str | None
    user: str | None
    started_at: datetime
    status: str
    error: RunError | None
    prompt: Prompt
    parts: list[Part]


class ApprovalDetail(Approval):
    description: str
    schema: Mapping[str, Any] | None
    repeated: Approval | None
    conversation: list[Turn]


class Run(TypedDict):
    run_id: str
    user: str | None
    session_id: str | None
    status: str
    prompt: str
    started_at: datetime
    updated_at: datetime
    parent_run_id: str | None
    usage: Usage


class ModelStep(TypedDict):
    type: Literal["model"]
    at: datetime
    duration_ms: float | None
    model: str | None
    usage: Usage
    error: str | None


class CallFacts(TypedDict):
    at: datetime
    duration_ms: float | None
    tool: str
    arguments: Mapping[str, Any]
    requested_arguments: Mapping[str, Any] | None
    outcome: str
    error: str | None
    approval_id: str | None
    approver: str | None
    replayed: bool


class CallStep(CallFacts):
    type: Literal["call"]
    steps: list["ModelStep | CallStep"]


class RunDetail(Run):
    """If `is_cut`, the run has more steps than `timeline` shows."""

    turn: Turn
    timeline: list[ModelStep | CallStep]
    is_cut: bool


class AuditRecord(CallFacts):
    id: int
    user: str | None
    session_id: str | None
    run_id: str | None
    tool_call_id: str | None
    idempotency_key: str
    parent_key: str | None


class UsageTotal(Usage):
    requests: int
    unpriced_requests: int


class UsageRow(UsageTotal):
    key: str | None


class Budget(TypedDict):
    """`used` is that of today or this month, in UTC."""

    scope: Literal["tenant", "user"]
    name: str
    limit: str
    used: str


class UsageReport(TypedDict):
    items: list[UsageRow]
    total: UsageTotal
    budgets: list[Budget]


class Tool(TypedDict):
    name: str
    description: str
    toolset: str | None
    schema: Mapping[str, Any]
    approval: Literal["always", "sometimes", "never"]
    read_only: bool
    idempotent: bool
    approvers: Sequence[str]


class Connection(TypedDict):
    """`sign_in_path` is for a browser to open, and is relative to where the app is mounted."""

    name: str
    connected: bool
    scopes: list[str]
    resource: str | None
    signed_in_at: datetime | None
    sign_in_path: str


class Fault(TypedDict):
    toolset: str
    reason: str


class Tools(TypedDict):
    tools: list[Tool]
    faults: list[Fault]
