"""The messages of a conversation, in no vendor's format."""

from collections.abc import Iterable, Mapping, Set
from decimal import Decimal
from typing import Any, Literal, Self, get_args

import attrs

from ciel._values.markers import public
from ciel._values.media import Media

Role = Literal["system", "user", "assistant", "tool"]
_ROLES = get_args(Role)

CALLS_PER_REPLY = 128
PICODOLLARS = 10**12  # In one dollar.


@public("ciel.runtime")
@attrs.frozen(slots=False)
class ToolCall:
    """A model's request to run a tool.

    A provider passes `id` and `arguments` on as they came, however broken. In a history the id
    is unique and the arguments are a JSON object. A call with a `fault`, such as being cut off,
    is answered with that text and never runs. `extra` is as in `ChatMessage`. If the model
    wrote a name that vendors refuse, `name` is a legal one, and `written_name` keeps the original.
    """

    id: str
    name: str
    arguments: Any = None
    fault: str | None = attrs.field(default=None, kw_only=True)
    extra: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False)
    written_name: str | None = attrs.field(default=None, kw_only=True, repr=False, eq=False)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form."""
        rare = _filled(fault=self.fault, extra=dict(self.extra), written_name=self.written_name)
        return {"id": self.id, "name": self.name, "arguments": self.arguments, **rare}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Read `{"id", "name", "arguments"}`, also with the last two under `"function"`."""
        function = stored.get("function") or stored
        return cls(
            stored.get("id") or "",
            str(function.get("name") or ""),
            function.get("arguments"),
            fault=stored.get("fault"),
            extra=stored.get("extra") or {},
            written_name=stored.get("written_name"),
        )


def as_tool_calls(calls: Iterable[ToolCall | Mapping[str, Any]] | None) -> tuple[ToolCall, ...]:
    if not calls:
        return ()
    return tuple([c if isinstance(c, ToolCall) else ToolCall.from_dict(c) for c in calls])


def with_unique_ids(calls: Iterable[ToolCall], taken: Set[str]) -> list[ToolCall]:
    """The calls, with a new id for each that has none or one that is in use."""
    unique: dict[str, ToolCall] = {}
    for call in calls:
        id, number = call.id, len(taken) + len(unique)
        while not (isinstance(id, str) and id and id.isascii()) or id in taken or id in unique:
            number += 1
            id = f"call_{number}"
        unique[id] = call if id is call.id else attrs.evolve(call, id=id)
    return list(unique.values())


def _text(content: str | None) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    raise TypeError(f"A message's content is text, not {type(content).__name__}. Use media= too.")


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


@public("ciel.runtime")
@attrs.frozen(slots=False)
class ChatMessage:
    """One message of a conversation.

    A `tool` message answers the call `tool_call_id` of the tool `name`. `extra` holds JSON that
    a provider must send back unchanged, such as signed reasoning, under a key of that provider.
    """

    role: Role
    content: str = attrs.field(default="", converter=_text)
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=as_tool_calls)
    media: tuple[Media, ...] = attrs.field(default=(), kw_only=True)
    tool_call_id: str | None = attrs.field(default=None, kw_only=True)
    name: str | None = attrs.field(default=None, kw_only=True)
    is_error: bool = attrs.field(default=False, kw_only=True)
    extra: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. A list of these is valid as `history`."""
        rest = _filled(
            tool_calls=[call.to_dict() for call in self.tool_calls],
            media=[media.to_dict() for media in self.media],
            tool_call_id=self.tool_call_id,
            name=self.name,
            is_error=self.is_error,
            extra=dict(self.extra),
        )
        return {"role": self.role, "content": self.content, **rest}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The reverse of `to_dict`."""
        if not isinstance(stored, Mapping) or stored.get("role") not in _ROLES:
            raise ValueError(f"A message is a mapping whose 'role' is one of {', '.join(_ROLES)}.")
        return cls(
            stored["role"],
            stored.get("content"),
            stored.get("tool_calls"),
            media=tuple(map(Media.from_dict, stored.get("media", ()))),
            tool_call_id=stored.get("tool_call_id"),
            name=stored.get("name"),
            is_error=stored.get("is_error", False),
            extra=stored.get("extra") or {},
        )


@public("ciel.runtime")
@attrs.frozen(kw_only=True)
class Usage:
    """Tokens spent, and what they cost. Equality compares the first three counts.

    Attributes:
        cached_tokens: The part of `input_tokens` that was read from a cache.
        cache_write_tokens: The part of `input_tokens` that was written to a cache.
        reasoning_tokens: The part of `output_tokens` that was reasoning.
        picodollars: The cost as a whole number of 10^-12 US dollars. The agent fills it in.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = attrs.field(default=0, eq=False)
    reasoning_tokens: int = attrs.field(default=0, eq=False)
    picodollars: int | None = attrs.field(default=None, eq=False)

    @property
    def total_tokens(self) -> int:
        """Input and output together."""
        return self.input_tokens + self.output_tokens

    @property
    def cost(self) -> Decimal | None:
        """The cost in US dollars, or None if any of these tokens has no price."""
        if self.picodollars is None:
            return None
        whole, fraction = divmod(self.picodollars, PICODOLLARS)
        return Decimal(f"{whole}.{fraction:012}".rstrip("0"))

    def __add__(self, other: "Usage") -> "Usage":
        costs = [u.picodollars for u in (self, other) if u.total_tokens or u.picodollars]
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            picodollars=sum(filter(None, costs)) if costs and None not in costs else None,
        )

    def to_dict(self) -> dict[str, Any]:
        """The JSON form. `cost` is a decimal number as text, or None."""
        counts = {name: getattr(self, name) for name in _COUNTS}
        return counts | {"cost": None if self.cost is None else f"{self.cost:f}"}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The reverse of `to_dict`."""
        cost = stored.get("cost")
        picodollars = None if cost is None else int(Decimal(cost) * PICODOLLARS)
        return cls(**{name: stored.get(name, 0) for name in _COUNTS}, picodollars=picodollars)


_COUNTS = [name for name in attrs.fields_dict(Usage) if name.endswith("_tokens")]
NO_USAGE = Usage()
