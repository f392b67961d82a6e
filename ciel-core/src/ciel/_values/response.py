"""What a run gives back."""

from collections.abc import Iterable, Mapping
from typing import Any, Generic, Literal, NamedTuple

import attrs
import pydantic_core
from typing_extensions import TypeVar

from ciel._values.chat import ChatMessage, Usage
from ciel._values.markers import public
from ciel._values.result import PENDING, ErrorKind, ToolResult

Output = TypeVar("Output", default=Any, covariant=True)

Status = Literal["done", "waiting", "max_turns", "truncated", "refused", "interrupted"]
PendingKind = Literal["approval", "sign_in", "result"]


class Wait(NamedTuple):
    """How a result tells of one kind of pending call."""

    error_kind: ErrorKind
    id_key: str
    waits_for: str


WAITS: dict[PendingKind, Wait] = {
    "approval": Wait("approval_pending", "approval_id", "a person's approval"),
    "sign_in": Wait("sign_in_pending", "sign_in_id", "the user to sign in"),
    "result": Wait("result_pending", "result_id", "its result"),
}


def _as_tuple(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(texts)


@public("ciel.runtime")
@attrs.frozen
class PendingCall:
    """A call that waits. `id` is its id in the ledger's inbox, and `arguments` are masked.

    Attributes:
        kind: What it waits for: an `approval`, a `sign_in` or its `result`.
        tool_call_id: The model's call that waits. For a nested call, that is the outermost one.
        data: What the tool passed to `Deferred`. For a sign-in, it names the `connection`.
        concerns: Why the guard, or other policy, wants a person to look at the call.
    """

    id: str
    tool: str
    arguments: Mapping[str, Any]
    kind: PendingKind = attrs.field(default="approval", kw_only=True)
    tool_call_id: str = attrs.field(default="", kw_only=True, eq=False)
    data: Any = attrs.field(default=None, kw_only=True)
    concerns: tuple[str, ...] = attrs.field(default=(), kw_only=True, converter=_as_tuple)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return attrs.asdict(self) | {"concerns": list(self.concerns)}


def pending_calls(result: ToolResult) -> list[PendingCall]:
    """Return what a result waits for: the call itself, or its nested calls."""
    if result.error_kind not in PENDING:
        return []
    metadata = result.metadata
    if nested := metadata.get("pending"):
        return [PendingCall(**call | {"tool_call_id": result.id}) for call in nested]
    kind = next(kind for kind, wait in WAITS.items() if wait.error_kind == result.error_kind)
    call = PendingCall(
        metadata.get(WAITS[kind].id_key, result.id),
        result.name,
        metadata.get("arguments", {}),
        kind=kind,
        tool_call_id=result.id,
        data={"connection": metadata.get("connection")} if kind == "sign_in" else result.data,
        concerns=metadata.get("concerns", ()),
    )
    return [call]


@public("ciel")
@attrs.frozen(kw_only=True, slots=False)
class AgentResponse(Generic[Output]):
    """The outcome of a run.

    `tool_results` are those of all its turns, in call order, and `usage` covers the whole run,
    across resumes. `messages` can be passed back as `history`. `faults` maps each toolset that was
    out of reach to the reason. `output` is the validated answer if the run has an `output=` and
    is `done`, and otherwise None. The status `interrupted` belongs to the `run` of an exception.
    """

    text: str
    status: Status
    tool_results: list[ToolResult]
    messages: list[ChatMessage] = attrs.field(repr=False)
    usage: Usage
    run_id: str
    pending: list[PendingCall]
    faults: Mapping[str, str] = attrs.field(factory=dict)
    output: Output = attrs.field(default=None)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        return {
            "text": self.text,
            "status": self.status,
            "tool_results": [result.to_dict() for result in self.tool_results],
            "messages": [message.to_dict() for message in self.messages],
            "usage": self.usage.to_dict(),
            "run_id": self.run_id,
            "pending": [call.to_dict() for call in self.pending],
            "faults": dict(self.faults),
            "output": pydantic_core.to_jsonable_python(self.output, fallback=str),
        }
