"""`@ciel.tool`."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

import attrs
from pydantic.fields import FieldInfo

from ciel._tools.function import FunctionBinding
from ciel._tools.hints import layers
from ciel._tools.tool import Approval, Tool
from ciel._values.errors import DefinitionError, choices
from ciel._values.spec import ToolSpec

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    timeout: float
    retries: int
    approval: Approval
    read_only: bool
    idempotent: bool


class ToolFunction(Generic[P, R]):
    """A decorated function: still callable as plain Python, and a tool through `as_tool`."""

    # In slots, so that `functools.wraps` cannot copy them to a wrapper that they would bypass.
    __slots__ = ("__dict__", "__weakref__", "_binding", "_fields", "as_tool")

    def __init__(self, binding: FunctionBinding, as_tool: Tool) -> None:
        functools.update_wrapper(self, binding.function, updated=())
        # With these, `inspect.iscoroutinefunction` sees what it sees in the function itself.
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if hasattr(binding.function, name):
                setattr(self, name, getattr(binding.function, name))
        self.as_tool = as_tool
        self._binding = binding
        self._fields = {
            name: parameter.default
            for name, parameter in binding.signature.parameters.items()
            if isinstance(parameter.default, FieldInfo)
        }

    @property
    def name(self) -> str:
        """The name that the model calls it by."""
        return self.as_tool.name

    @property
    def description(self) -> str:
        """What the model is told that it does."""
        return self.as_tool.spec.description

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        function: Callable[..., R] = self._binding.function
        if not self._fields:
            return function(*args, **kwargs)
        bound = self._binding.signature.bind(*args, **kwargs)
        for name in self._fields.keys() - bound.arguments.keys():
            if self._fields[name].is_required():
                raise TypeError(f"{self.name}() is missing the required argument {name!r}")
            bound.arguments[name] = self._fields[name].get_default(
                call_default_factory=True, validated_data=dict(bound.arguments)
            )
        bound.apply_defaults()
        return function(*bound.args, **bound.kwargs)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: ToolFunction[Concatenate[Any, Rest], R], instance: object, owner: type | None = None
    ) -> ToolFunction[Rest, R]: ...
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None or not self._binding.needs_instance:
            return self
        binding = copy.copy(self._binding)
        binding.function = binding.function.__get__(instance)
        binding.needs_instance = False
        parameters = list(binding.signature.parameters.values())
        binding.signature = binding.signature.replace(parameters=parameters[1:])
        return ToolFunction(binding, attrs.evolve(self.as_tool, callable_=binding))

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name, as a function or method does."""
        function: Any = self._binding.function
        if inspect.ismethod(function):
            return getattr, (function.__self__, function.__name__)
        return str(function.__qualname__)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


ToolLike = Tool | Callable[..., Any]


@overload
def tool(function: Callable[P, R], /, **options: Unpack[ToolOptions]) -> ToolFunction[P, R]: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[P, R]], ToolFunction[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function: its hints become the schema, its docstring the description.

    Args:
        name: Instead of the function's name.
        description: Instead of the docstring.
        timeout: Seconds that one attempt may take; 60 by default.
        retries: Further attempts after a failure. Needs `read_only` or `idempotent`.
        approval: Whether an approver must agree first: a bool, or a function of the call.
        read_only: The tool changes nothing.
        idempotent: Running it twice has the effect of running it once.
    """
    if option := min(options.keys() - ToolOptions.__annotations__.keys(), default=None):
        hint = choices(option, ToolOptions.__annotations__)
        raise DefinitionError(f"@ciel.tool has no option {option!r}.{hint}")
    if function is None:
        return functools.partial(tool, **options)
    if isinstance(function, classmethod | staticmethod):
        return type(function)(tool(function.__func__, **options))
    if not callable(function):
        raise DefinitionError(
            f"A tool is made from a function, not from {function!r}. "
            'To name a tool, write @ciel.tool(name="…").'
        )

    # A wrapper or partial around a tool keeps the tool's rules, above all its approval.
    inner = next((f.as_tool for f in layers(function) if isinstance(f, ToolFunction)), None)
    rules: dict[str, Any] = dict(options)
    name, description = rules.pop("name", None), rules.pop("description", None)
    if name is None:
        name = inner.name if inner else _name_of(function)
    binding = FunctionBinding(function, name)
    if description is None:
        description = inner.spec.description if inner else binding.description
    spec = ToolSpec(name, description, binding.schema)
    if inner:
        return ToolFunction(binding, attrs.evolve(inner, spec=spec, callable_=binding, **rules))
    return ToolFunction(binding, Tool(spec, binding, **rules))


def as_tool(given: ToolLike) -> Tool:
    """The `Tool` of a decorated function; a plain function is decorated first."""
    if not isinstance(given, Tool) and not callable(given):
        raise DefinitionError(f"Expected a function or a Tool, not {given!r}.")
    if not isinstance(given, Tool):
        given = (given if isinstance(given, ToolFunction) else tool(given)).as_tool
    if isinstance(given.callable_, FunctionBinding) and given.callable_.needs_instance:
        raise DefinitionError(
            f"The tool {given.name!r} is a method. Take it from an instance, not from its class."
        )
    return given


def _name_of(function: Any) -> str:
    *_, inner = chain = list(layers(function))
    named = next((f for f in chain if hasattr(f, "__name__")), type(inner))
    if inspect.isfunction(named) and named.__name__ == "<lambda>":
        raise DefinitionError('A lambda has no name. Write ciel.tool(lambda …, name="…").')
    return str(named.__name__)
