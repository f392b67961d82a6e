"""A call as policies see it, and what an approver can say about it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Set
from types import MappingProxyType
from typing import Any, Literal

import attrs
import pydantic
from pydantic_core import to_jsonable_python

from ciel._tools.tool import Tool
from ciel._values.context import Context
from ciel._values.encoding import Encoder
from ciel._values.secrets import NO_SECRETS, Secrets
from ciel._values.spec import ToolSpec


def _exact(value: Any) -> Any:
    """A host's Python value as JSON data that, unlike what is shown, leaves nothing out."""
    if hasattr(value, "get_secret_value"):
        return value.get_secret_value()
    if isinstance(value, bytes | bytearray):
        return value.hex()
    if isinstance(value, Set):
        return sorted(json.dumps(item, default=_exact) for item in value)
    if isinstance(value, pydantic.BaseModel):
        return dict(value)
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False)
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return to_jsonable_python(value, fallback=repr)


def _read_only(arguments: Mapping[str, Any]) -> MappingProxyType[str, Any]:
    return MappingProxyType(arguments)


@attrs.frozen(eq=False)
class Call:
    """A call on its way to a tool. `arguments` are validated, with defaults included.

    An observer also sees refused calls: then `arguments` are as they came, and `tool` is None
    if there is no such tool. `run_id` is set inside an agent's run. `keyed` says whether the
    caller chose `context.idempotency_key`; if not, it is random.
    """

    spec: ToolSpec
    arguments: Mapping[str, Any] = attrs.field(converter=_read_only, repr=False)
    context: Context
    tool: Tool | None = attrs.field(default=None, kw_only=True, repr=False)
    run_id: str | None = attrs.field(default=None, kw_only=True)
    keyed: bool = attrs.field(default=False, kw_only=True, repr=False)
    _sent: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False)
    _secrets: Secrets = attrs.field(default=NO_SECRETS, kw_only=True, repr=False)

    @property
    def name(self) -> str:
        """The tool's name."""
        return self.spec.name

    @functools.cached_property
    def masked_arguments(self) -> dict[str, Any]:
        """The arguments as JSON data without secrets: fit to show, log or store."""
        # Every field, even one that its model excludes: nobody may approve what they cannot see.
        masked: dict[str, Any] = Encoder(self._secrets, every_field=True).encode(
            dict(self.arguments)
        )
        return masked

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 of the tool's name and exact arguments, the same in every process."""
        # Of the arguments as sent: validation may add a fresh id or time whenever it runs.
        declared = self.spec.parameters.get("properties", {}).items()
        defaults = {n: p["default"] for n, p in declared if isinstance(p, dict) and "default" in p}
        text = json.dumps([self.name, {**defaults, **self._sent}], sort_keys=True, default=_exact)
        return hashlib.sha256(text.encode()).hexdigest()

    def with_arguments(self, arguments: Mapping[str, Any]) -> Call:
        """This call with other arguments, for middleware to pass to `proceed`."""
        return attrs.evolve(self, arguments=dict(arguments))


@attrs.frozen
class Decision:
    """An approver's answer. Build it with `approve`, `deny` or `wait`."""

    verdict: Literal["approve", "deny", "wait"]
    reason: str | None = attrs.field(default=None, kw_only=True)
    by: str | None = attrs.field(default=None, kw_only=True)
    id: str | None = attrs.field(default=None, kw_only=True)
    idempotency_key: str | None = attrs.field(default=None, kw_only=True)

    @classmethod
    def approve(
        cls, *, by: str | None = None, id: str | None = None, idempotency_key: str | None = None
    ) -> Decision:
        """Let the call run. With `idempotency_key`, it runs as the earlier call of that key."""
        return cls("approve", by=by, id=id, idempotency_key=idempotency_key)

    @classmethod
    def deny(
        cls, reason: str | None = None, *, by: str | None = None, id: str | None = None
    ) -> Decision:
        """Refuse the call. The model reads the reason."""
        return cls("deny", reason=reason, by=by, id=id)

    @classmethod
    def wait(cls, *, id: str | None = None) -> Decision:
        """Leave the call pending, under the approval `id`, until a person has decided."""
        return cls("wait", id=id)

    def __bool__(self) -> bool:
        return self.verdict == "approve"
