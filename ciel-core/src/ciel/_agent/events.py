"""The events of a run."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import attrs

from ciel._values.chat import ChatMessage, ToolCall, Usage
from ciel._values.markers import public
from ciel._values.response import AgentResponse, PendingCall
from ciel._values.result import ToolResult


class _Event:
    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. Its `type` is the name of the class, as in `text_delta`."""
        kind: Any = type(self)
        data = {"type": re.sub(r"\B(?=[A-Z])", "_", kind.__name__).lower()}
        for field in attrs.fields(kind):
            value = getattr(self, field.name)
            data[field.name] = value.to_dict() if hasattr(value, "to_dict") else value
        return data


@public("ciel.events")
@attrs.frozen
class RunStarted(_Event):
    """The first event of a detailed stream. If there is a store, the run is in it by now."""

    run_id: str
    session_id: str | None = None
    resumed: bool = False


@public("ciel.events")
@attrs.frozen
class TextDelta(_Event):
    """A piece of the model's text."""

    text: str


@public("ciel.events")
@attrs.frozen
class ReasoningDelta(_Event):
    """A piece of the model's reasoning, in a detailed stream."""

    text: str


@public("ciel.events")
@attrs.frozen
class ModelReplied(_Event):
    """A model's whole reply, with what it used, in a detailed stream."""

    message: ChatMessage
    usage: Usage
    model: str | None = None
    parent_call_id: str | None = attrs.field(default=None, kw_only=True)

    @property
    def cost(self) -> Decimal | None:
        """The reply's cost in US dollars, or None if its model has no price."""
        return self.usage.cost


@public("ciel.events")
@attrs.frozen
class CallStarted(_Event):
    """A call is on its way. Its `name` is the tool's own, and its arguments are as sent.

    In the events of a sub-agent, `parent_call_id` is the id of the call that started it.
    """

    call: ToolCall
    parent_call_id: str | None = attrs.field(default=None, kw_only=True)


@public("ciel.events")
@attrs.frozen
class CallProgress(_Event):
    """A tool called `ctx.progress`."""

    call: ToolCall
    done: float
    total: float | None
    message: str | None
    parent_call_id: str | None = attrs.field(default=None, kw_only=True)


@public("ciel.events")
@attrs.frozen
class CallFinished(_Event):
    """A call has its result."""

    result: ToolResult
    parent_call_id: str | None = attrs.field(default=None, kw_only=True)


@public("ciel.events")
@attrs.frozen
class CallPending(_Event):
    """The run has been saved and waits for this call, in a detailed stream."""

    pending: PendingCall


@public("ciel.events")
@attrs.frozen
class RunFinished(_Event):
    """The last event of a run."""

    response: AgentResponse


Event = (
    RunStarted
    | TextDelta
    | ReasoningDelta
    | ModelReplied
    | CallStarted
    | CallProgress
    | CallFinished
    | CallPending
    | RunFinished
)
Emit = Callable[[Event], None]
