"""A run as a value, its stored form, and the contract of its store."""

import json
from collections.abc import Mapping
from typing import Any, Protocol, Self

import attrs

from ciel._values.chat import CALLS_PER_REPLY, NO_USAGE, ChatMessage, ToolCall, Usage
from ciel._values.context import NO_ROLES, read_roles
from ciel._values.errors import CielError
from ciel._values.markers import public
from ciel._values.response import AgentResponse, PendingCall, Status, pending_calls
from ciel._values.result import ToolResult, sub_agent_usage, unanswered

FORMAT = 1

_OPTIONAL_INFO = ("traceparent", "remember", "hide_errors", "output", "parent_run_id")
_OPTIONAL_USAGE = ("cache_write_tokens", "reasoning_tokens", "cost")


@public("ciel.runtime")
@attrs.frozen(kw_only=True, slots=False)
class RunInfo:
    """Whose run it is, and its limits. Only a resume may change it, by `roles` or `output`.

    In a large catalogue, `suggested` names the tools that best match the prompt. If the run is
    traced, `traceparent` names its first span, in the W3C format. `remember` says that the run
    belongs to a stored conversation, and `output` describes its typed answer. A sub-agent's run
    has a `parent_run_id`: the outermost run's id, or outside a run the key of the call.
    `allowed_tools` comes from the agent that began the run, and still applies after a resume.
    """

    run_id: str
    tenant_id: str | None = None
    session_id: str | None = None
    user: str | None = None
    metadata: Mapping[str, Any] = attrs.field(factory=dict, repr=False)
    max_turns: int = 10
    suggested: tuple[str, ...] = ()
    roles: frozenset[str] = attrs.field(default=NO_ROLES, converter=read_roles)
    calls_per_reply: int = CALLS_PER_REPLY
    traceparent: str | None = attrs.field(default=None, repr=False)
    remember: bool = False
    hide_errors: bool = False
    output: Mapping[str, Any] | None = attrs.field(default=None, repr=False)
    parent_run_id: str | None = None
    allowed_tools: tuple[str, ...] | None = None


@public("ciel.runtime")
@attrs.frozen(slots=False)
class RunState:
    """All that a run needs in order to go on, in this process or another.

    Attributes:
        messages: The conversation, or with `info.remember` this run's part of it. If it ends in
            calls, their results are still in `answers`.
        results: Those of earlier turns.
        answers: One place for each open call: None, or its result so far.
        turn: How many replies the model has given.
        version: How many steps the run has taken; what a store compares.
        status: None while the run is under way.
        faults: The toolsets that were out of reach at its latest step, each with the reason.
        reopened: The positions of the open calls that have waited, and are being resumed.
    """

    info: RunInfo
    messages: tuple[ChatMessage, ...]
    results: tuple[ToolResult, ...] = ()
    answers: tuple[ToolResult | None, ...] = ()
    usage: Usage = NO_USAGE
    turn: int = 0
    version: int = 0
    status: Status | None = None
    faults: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    reopened: tuple[int, ...] = attrs.field(default=(), kw_only=True)
    _call_ids: frozenset[str] = attrs.field(repr=False, eq=False, kw_only=True)

    @_call_ids.default
    def _ids_in_use(self) -> frozenset[str]:
        return frozenset([call.id for message in self.messages for call in message.tool_calls])

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The open calls."""
        return self.messages[-1].tool_calls if self.answers else ()

    @property
    def pending(self) -> list[PendingCall]:
        """What the open calls wait for. Calls that have joined one approval each have an item."""
        return [call for answer in self.answers if answer for call in pending_calls(answer)]

    def to_response(self) -> AgentResponse:
        """The run as it stands, with a result for every call in its messages."""
        results, messages = list(self.results), list(self.messages)
        for call, answer in zip(self.calls, self.answers, strict=True):
            answer = answer or unanswered(call)
            results.append(answer)
            messages.append(answer.to_message())
        replies = (m.content for m in reversed(self.messages) if m.role == "assistant")
        return AgentResponse(
            text=next(replies) if self.turn else "",
            status=self.status or "interrupted",
            tool_results=results,
            messages=messages,
            usage=sub_agent_usage(self.answers, self.usage),
            run_id=self.info.run_id,
            pending=self.pending if self.answers else [],
            faults=dict(self.faults),
        )

    def to_json(self) -> str:
        """The stored form, which every later release can read."""
        stored: dict[str, Any] = {
            "format": FORMAT,
            **attrs.asdict(self.info, recurse=False),
            "messages": [message.to_dict() for message in self.messages],
            "results": [result.to_dict() for result in self.results],
            "answers": [answer and answer.to_dict() for answer in self.answers],
            "usage": self.usage.to_dict(),
            "turn": self.turn,
            "version": self.version,
            "status": self.status,
        }
        # Format 1 need not have these keys, so they are left out when they say nothing.
        if self.info.calls_per_reply == CALLS_PER_REPLY:
            del stored["calls_per_reply"]
        if self.info.allowed_tools is None:
            del stored["allowed_tools"]
        for key in _OPTIONAL_USAGE:
            if not stored["usage"][key]:
                del stored["usage"][key]
        optional = {
            "roles": sorted(stored.pop("roles")),
            **{key: stored.pop(key) for key in _OPTIONAL_INFO},
            "faults": dict(self.faults),
            "reopened": self.reopened,
        }
        stored |= {key: value for key, value in optional.items() if value}
        try:
            return json.dumps(stored, separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise CielError(f"A stored run's metadata must be JSON data: {error}.") from None

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """The reverse of `to_json`."""
        stored = json.loads(text)
        if stored.get("format") != FORMAT:
            raise CielError(
                f"This run is stored in format {stored.get('format')!r}, and this release reads "
                f"format {FORMAT}. Upgrade Ciel."
            )
        info = {name: stored[name] for name in attrs.fields_dict(RunInfo) if name in stored}
        info["suggested"] = tuple(info["suggested"])
        if "allowed_tools" in info:
            info["allowed_tools"] = tuple(info["allowed_tools"])
        return cls(
            RunInfo(**info),
            tuple(map(ChatMessage.from_dict, stored["messages"])),
            tuple(map(ToolResult.from_dict, stored["results"])),
            tuple(answer and ToolResult.from_dict(answer) for answer in stored["answers"]),
            Usage.from_dict(stored["usage"]),
            stored["turn"],
            stored["version"],
            stored["status"],
            faults=stored.get("faults", {}),
            reopened=tuple(stored.get("reopened", ())),
        )


@public("ciel.runtime")
class RunStore(Protocol):
    """Keeps the latest state of each run. An agent saves after every step."""

    async def load(self, run_id: str, *, tenant_id: str | None) -> RunState | None:
        """The run, or None if there is none or it is another tenant's."""

    async def save(self, state: RunState, *, expected_version: int | None) -> None:
        """Store the state if the stored one has that version; None stands for a new run.

        Otherwise raise `RunConflict`.
        """


def call_ids_of(state: RunState) -> frozenset[str]:
    """Return the ids of all calls in a run's messages."""
    return state._call_ids
