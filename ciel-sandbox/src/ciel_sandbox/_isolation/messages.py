"""What a worker may send: one JSON object a line, of a known shape and a bounded size.

The host sends `list`, `available`, `approval` and `call`, each with an `id` and the tenant's
settings. It also sends `cancel`, and an `answer` to each nested call.
"""

import json
import json.scanner
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NoReturn

import pydantic
from pydantic import BaseModel, ConfigDict, Field
from pydantic_core import to_jsonable_python

MAX_MESSAGE_BYTES = 32 * 2**20
MAX_TOOLS = 2000
MAX_SECRETS = 256
_MAX_SEPARATORS = 2_200_000  # The core encodes a million values, which have two each at most.
_MOST_PARSED_AT_ONCE = 50_000

Name = Annotated[str, Field(min_length=1, max_length=256)]


class BrokenMessage(Exception):
    """The worker has broken the protocol. The text completes "The worker was stopped: "."""


class _Message(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)


class ToolClaims(_Message):
    """What a worker says of one tool."""

    name: Name
    description: str
    parameters: dict[str, Any]
    timeout: float = Field(gt=0, allow_inf_nan=False)
    retries: int = Field(ge=0)
    approval: bool | Literal["rule"]
    has_available: bool
    read_only: bool
    idempotent: bool
    only_calls_tools: bool
    roles: list[Name] | None = Field(max_length=256)
    targets: list[Name] | None = Field(max_length=256)
    serial: Name | None
    connections: list[Name] = Field(max_length=16)


class Listing(_Message):
    tools: list[ToolClaims] = Field(max_length=MAX_TOOLS, fail_fast=True)
    faults: list[str] = Field(max_length=100)
    is_complete: bool
    may_change: bool


class Raised(_Message):
    base: Literal["TokenRejected", "ToolUnavailable", "ToolError", "ConfigError", "Exception"]
    name: str = Field(pattern=r"^\w{1,100}$")
    frames: str = Field(max_length=4000)
    pending: bool
    connection: Name | None


class MediaText(_Message):
    data: str
    mime_type: str = Field(max_length=255)


class Ready(_Message):
    kind: Literal["ready"]


class Reply(_Message):
    kind: Literal["reply"]
    id: int
    data: Any = None
    media: list[MediaText] = Field(default_factory=list, max_length=1000, fail_fast=True)
    metadata: dict[str, Any] = Field(default_factory=dict)
    error: str | None = None
    error_kind: str | None = None
    raised: Raised | None = None
    listing: Listing | None = None
    is_outdated: bool = False


class Progress(_Message):
    kind: Literal["progress"]
    id: int
    done: int | float
    total: int | float | None
    text: str | None


class Secret(_Message):
    kind: Literal["secret"]
    id: int
    value: str


class NestedCall(_Message):
    kind: Literal["nested"]
    id: int
    number: int
    name: str
    arguments: dict[str, Any] | str | None
    key: str | None


Message = Ready | Reply | Progress | Secret | NestedCall

_KINDS: dict[str, type[Message]] = {
    "ready": Ready,
    "reply": Reply,
    "progress": Progress,
    "secret": Secret,
    "nested": NestedCall,
}


def decode(line: bytes | bytearray) -> Message:
    separators = sum(map(line.count, b"[{,")) if len(line) > _MOST_PARSED_AT_ONCE else 0
    if separators > _MAX_SEPARATORS and _has_too_many_values(line):
        raise BrokenMessage("it sent too many values in one message")
    try:
        decoder = _yielding_decoder() if separators > _MOST_PARSED_AT_ONCE else _decoder
        fields = decoder.decode(line.decode())
        return _KINDS[fields["kind"]].model_validate(fields)
    except (ValueError, RecursionError, LookupError, TypeError):
        raise BrokenMessage("it sent a message that is not in the protocol") from None


def encode(message: Mapping[str, Any]) -> bytes:
    return f"{_encoder.encode(message)}\n".encode()


def _has_too_many_values(line: bytes | bytearray) -> bool:
    """Parsed, a line of `[],[],…` would take thirty times its size in memory."""
    bare = bytes(line).replace(b"\\\\", b"").replace(b'\\"', b"")
    if bare.count(b'"') > 2 * _MAX_SEPARATORS:
        return True
    outside_strings = bare.split(b'"')[::2]
    return sum(map(b"".join(outside_strings).count, b"[{,")) > _MAX_SEPARATORS


def _yielding_decoder() -> json.JSONDecoder:
    """The parser in C holds the interpreter's lock to the end, which would stall every tenant."""
    decoder = json.JSONDecoder(parse_constant=_refuse)
    decoder.scan_once = json.scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
    return decoder


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


def _plain(value: object) -> object:
    if isinstance(value, pydantic.SecretStr):  # A config that is a mapping may hold one.
        return value.get_secret_value()
    return dict(value) if isinstance(value, Mapping) else to_jsonable_python(value)


_decoder = json.JSONDecoder(parse_constant=_refuse)
_encoder = json.JSONEncoder(separators=(",", ":"), default=_plain)
