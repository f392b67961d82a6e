"""What a run gives back, and the events on the way there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import attrs

from ciel._values.chat import ChatMessage, ToolCall, Usage
from ciel._values.result import ToolResult

Status = Literal["done", "waiting", "max_turns", "truncated", "refused", "interrupted"]


@attrs.frozen
class PendingCall:
    """A call that waits for approval. `id` is the approval's; `arguments` are masked."""

    id: str
    tool: str
    arguments: Mapping[str, Any]


@attrs.frozen(kw_only=True)
class AgentResponse:
    """The outcome of a run.

    `tool_results` are those of all its turns, in call order. `messages` can be passed back as
    `history`. The status `interrupted` belongs to the `run` of an exception.
    """

    text: str
    status: Status
    tool_results: list[ToolResult]
    messages: list[ChatMessage] = attrs.field(repr=False)
    usage: Usage
    run_id: str
    pending: list[PendingCall]


@attrs.frozen
class TextDelta:
    """A piece of the model's text."""

    text: str


@attrs.frozen
class CallStarted:
    """A call is on its way. Its `name` is the tool's own, and its arguments are as sent."""

    call: ToolCall


@attrs.frozen
class CallProgress:
    """A tool called `ctx.progress`."""

    call: ToolCall
    done: float
    total: float | None
    message: str | None


@attrs.frozen
class CallFinished:
    """A call has its result."""

    result: ToolResult


@attrs.frozen
class RunFinished:
    """The last event of a run."""

    response: AgentResponse


Event = TextDelta | CallStarted | CallProgress | CallFinished | RunFinished
