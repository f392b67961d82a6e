"""A tool: what the model is told, what runs, and under which rules."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import attrs

from ciel._tools.binding import Binding, SchemaBinding
from ciel._tools.hints import written_as
from ciel._values.errors import DefinitionError
from ciel._values.schema import Schema
from ciel._values.spec import ToolSpec

if TYPE_CHECKING:
    from ciel._tools.call import Call
    from ciel._tools.toolset import Toolset

Approval = bool | Callable[["Call"], bool | Awaitable[bool]]


@attrs.frozen(eq=False)
class Tool:
    """A `ToolSpec`, its callable and the options of `@ciel.tool`.

    `callable_(arguments)` may be sync or async, and also gets `tool_call_id`, `tenant_id` and
    `context` if it names them. `toolset` is the one that defines the tool and owns its settings.
    """

    spec: ToolSpec
    callable_: Callable[..., Any] = attrs.field(repr=False)
    timeout: float = attrs.field(default=60, kw_only=True)
    retries: int = attrs.field(default=0, kw_only=True)
    approval: Approval = attrs.field(default=False, kw_only=True)
    read_only: bool = attrs.field(default=False, kw_only=True)
    idempotent: bool = attrs.field(default=False, kw_only=True)
    toolset: Toolset | None = attrs.field(default=None, kw_only=True)
    _binding: Binding = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if fault := self._fault():
            raise DefinitionError(f"The tool {self.name!r} cannot be built: {fault}.")
        function = self.callable_
        binding = function if isinstance(function, Binding) else SchemaBinding(self.spec, function)
        object.__setattr__(self, "_binding", binding)

    @property
    def name(self) -> str:
        """The name in its spec."""
        return self.spec.name

    @property
    def output_schema(self) -> Schema | None:
        """The JSON Schema of a function's return hint, where it has one."""
        return self._binding.output_schema

    def _fault(self) -> str | None:
        if not callable(self.callable_):
            return "callable_ must be a function"
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            return f"timeout must be a positive number of seconds, not {self.timeout!r}"
        if not isinstance(self.retries, int) or self.retries < 0:
            return f"retries must be 0 or more, not {self.retries!r}"
        if not isinstance(self.read_only, bool) or not isinstance(self.idempotent, bool):
            return "read_only and idempotent must be True or False"
        if self.retries and not (self.read_only or self.idempotent):
            return "a retry could repeat its effect, so retries needs read_only or idempotent"
        if not isinstance(self.approval, bool) and not callable(self.approval):
            return f"approval must be True, False or a function of the call, not {self.approval!r}"
        return None


def is_same(one: Tool, other: Tool) -> bool:
    """Whether two tools are one, offered twice."""
    fields = (field.name for field in attrs.fields(Tool) if field.init and field.name != "toolset")
    return one is other or (
        all(getattr(one, name) == getattr(other, name) for name in fields)
        and settings_owner(one) is settings_owner(other)
    )


def settings_owner(tool: Tool) -> Toolset | None:
    return tool.toolset if tool.toolset and tool.toolset.settings else None


def clash(*offers: tuple[str, Tool]) -> DefinitionError:
    """The error for different tools of one name, each with the toolset that offers it."""
    sources = []
    for toolset, tool in offers:
        function = written_as(tool._binding.function)
        place = f"{getattr(function, '__module__', '?')}.{function.__qualname__}"
        if code := getattr(function, "__code__", None):
            place += f", line {code.co_firstlineno}"
        sources.append(f"{place} (toolset {toolset!r})")
    return DefinitionError(
        f"Two tools are named {offers[0][1].name!r}: {' and '.join(sources)}. "
        "Give one of them another name=, or offer only one."
    )
