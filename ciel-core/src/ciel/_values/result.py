"""The one outcome of a call."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import attrs

from ciel._values.chat import ChatMessage, ToolCall, Usage
from ciel._values.encoding import NEVER_ENCODED, Encoder, as_text, capped
from ciel._values.markers import public
from ciel._values.media import Media
from ciel._values.names import wire_name
from ciel._values.secrets import without_surrogates

ErrorKind = Literal[
    "unknown_tool",
    "invalid_arguments",
    "denied",
    "approval_pending",
    "sign_in_pending",
    "result_pending",
    "in_progress",
    "busy",
    "failed",
    "timeout",
    "cancelled",
    "outcome_unknown",
]
PENDING = ("approval_pending", "sign_in_pending", "result_pending")
PROVISIONAL = (*PENDING, "in_progress")
REFUSALS = ("denied", "unknown_tool", "invalid_arguments")

# These keys of a result's metadata are Ciel's own, and a tool cannot set them.
SUB_AGENT_USAGE = "ciel.usage"
AUDIT_KEYS = (
    *("approval_id", "decided_by", "edited_arguments", "joined"),
    *("concerns", "replayed", "result_id", "sign_in_id", SUB_AGENT_USAGE),
)
AFTER_MIDDLEWARE = "ciel.after_middleware"
RESERVED_KEYS = frozenset([*AUDIT_KEYS, AFTER_MIDDLEWARE, "waits_for_earlier_call"])

_NO_ERROR = "This is not an error, and the call must not be repeated: its result will follow."


@public("ciel")
@attrs.frozen(slots=False)
class ToolResult:
    """What came of a call.

    `output` (the Python value) and `exception` are for the host alone, and are not masked. The
    pipeline derives the rest from `output` and `error`: `data`, the masked JSON form; `text`,
    which the model reads; and `media`.
    """

    id: str = ""
    name: str = ""
    output: Any = attrs.field(default=None, repr=False)
    error: str | None = None
    error_kind: ErrorKind | None = attrs.field(default=None, kw_only=True)
    duration_ms: float = attrs.field(default=0.0, kw_only=True)
    metadata: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False)
    exception: BaseException | None = attrs.field(
        default=None, kw_only=True, repr=False, eq=False, metadata={NEVER_ENCODED: True}
    )
    data: Any = attrs.field(default=None, init=False, repr=False)
    text: str = attrs.field(default="", init=False)
    media: tuple[Media, ...] = attrs.field(default=(), init=False)

    def replace(self, **changes: Any) -> "ToolResult":
        """A copy with another `output`, `error` or `metadata`, for middleware to return.

        A new `error` withholds the output, and `error=None` makes a success.
        """
        if "error" in changes:
            implied = ["output"] if changes["error"] else ["error_kind", "exception"]
            changes = dict.fromkeys(implied) | changes
        media = () if "output" in changes else self.media
        return _derive(attrs.evolve(self, **changes), None, "", media)

    def to_message(self) -> ChatMessage:
        """The `tool` message that answers the call."""
        return ChatMessage(
            "tool",
            self.text,
            media=self.media,
            tool_call_id=self.id,
            name=wire_name(self.name),
            is_error=self.error is not None and not _only_waits(self.error_kind, self.error),
        )

    def to_dict(self) -> dict[str, Any]:
        """The JSON form: all that may leave the process."""
        return {
            "id": self.id,
            "name": self.name,
            "data": self.data,
            "text": self.text,
            "media": [media.to_dict() for media in self.media],
            "error": self.error,
            "error_kind": self.error_kind,
            "duration_ms": self.duration_ms,
            "metadata": dict(self.metadata),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "ToolResult":
        """The reverse of `to_dict`. The Python value is gone, so `output` is `data`."""
        result = cls(
            stored["id"],
            stored["name"],
            stored["data"],
            stored["error"],
            error_kind=stored["error_kind"],
            duration_ms=stored["duration_ms"],
            metadata=stored["metadata"],
        )
        media = tuple(map(Media.from_dict, stored["media"]))
        return _derive(result, stored["data"], stored["text"], media)


_BLANK_FIELDS = vars(ToolResult())


def failure(kind: ErrorKind, message: str, exception: BaseException | None = None) -> ToolResult:
    return ToolResult(error=message, error_kind=kind, exception=exception)


def told_to_wait(result: ToolResult) -> ToolResult:
    """In a run a pending call goes on by itself, while outside one it must be made again."""
    if result.error_kind not in PENDING or _NO_ERROR in (result.error or ""):
        return result
    return with_fields(result, error=f"{result.error} {_NO_ERROR}")


def _only_waits(kind: ErrorKind | None, error: str) -> bool:
    return kind == "result_pending" or (kind in PENDING and _NO_ERROR in error)


def encode_result(
    outcome: Any, id: str, name: str, duration_ms: float, encoder: Encoder, limit: int
) -> ToolResult:
    """Mask, encode and cap an outcome, which is a `ToolResult` or a tool's plain value."""
    if not isinstance(outcome, ToolResult):
        data = encoder.encode(outcome)
        output = data if encoder.used_up_iterator else outcome
        text = capped(as_text(data), limit, encoder.cut_characters)
        success = object.__new__(ToolResult)  # The constructor takes three times as long.
        vars(success).update(
            _BLANK_FIELDS,
            id=id,
            name=name,
            output=output,
            duration_ms=duration_ms,
            metadata={},
            data=data,
            text=text,
            media=tuple(encoder.media),
        )
        return success

    # The error goes first, so that a huge output cannot use up the room for it.
    error = None
    if outcome.error or outcome.error_kind:
        error = as_text(encoder.encode(outcome.error or outcome.error_kind))
        error = capped(error, limit, encoder.cut_characters)
    data = encoder.encode(outcome.output)
    text = as_text(data)
    if error is not None and _only_waits(outcome.error_kind, error):
        text = error  # A model that reads "Error" tries the call again.
    elif error is not None:
        text = f"Error: {error}" if data is None else f"Error: {error}\n{text}"
    metadata = encoder.encode_apart(outcome.metadata)
    result = ToolResult(
        id,
        name,
        data if encoder.used_up_iterator else outcome.output,
        error,
        error_kind=None if error is None else outcome.error_kind or "failed",
        duration_ms=duration_ms,
        metadata=metadata if isinstance(metadata, dict) else {},
        exception=outcome.exception,
    )
    text = capped(text, limit, encoder.cut_characters)
    return _derive(result, data, text, tuple(encoder.media) or outcome.media)


def sub_agent_usage(results: Iterable[ToolResult | None], usage: Usage) -> Usage:
    """Add to a usage what sub-agents have used during these calls."""
    for result in results:
        if result and SUB_AGENT_USAGE in result.metadata:
            usage += Usage.from_dict(result.metadata[SUB_AGENT_USAGE])
    return usage


def unanswered(call: ToolCall) -> ToolResult:
    return _error_result(call, "outcome_unknown", "The run ended before this call had a result.")


def refusals_past(calls: Sequence[ToolCall], limit: int) -> list[ToolResult]:
    """Return the results of the calls that are past the limit of one reply."""
    if len(calls) <= limit:
        return []
    text = f"The tool did not run: a reply may make {limit} calls at most."
    refusal = _error_result(calls[limit], "busy", text)
    return [with_fields(refusal, id=call.id, name=call.name, metadata={}) for call in calls[limit:]]


def _error_result(call: ToolCall, kind: ErrorKind, text: str) -> ToolResult:
    encoder = Encoder(without_surrogates)
    return encode_result(failure(kind, text), call.id, call.name, 0.0, encoder, 1000)


def with_fields(result: ToolResult, **changes: Any) -> ToolResult:
    """Copy an encoded result with some fields changed, without encoding it again."""
    copy = object.__new__(ToolResult)
    vars(copy).update(vars(result), **changes)
    return copy


def _derive(result: ToolResult, data: Any, text: str, media: tuple[Media, ...]) -> ToolResult:
    # These are no arguments of the constructor, so that nobody can hand in unmasked text.
    fields = vars(result)
    fields["data"], fields["text"], fields["media"] = data, text, media
    return result
