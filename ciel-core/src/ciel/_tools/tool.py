"""What an author defines: tools, toolsets, and the call that a tool's rules are asked about."""

import copy
import functools
import inspect
import math
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypedDict, TypeVar, Unpack, overload

import attrs
from pydantic.fields import FieldInfo

from ciel._tools.binding import Binding, SchemaBinding
from ciel._tools.function import FunctionBinding
from ciel._tools.hints import layers, written_as
from ciel._tools.injection import (
    Injection,
    connections_in,
    injections_of,
    refuse_per_user,
    settings_needed,
)
from ciel._tools.settings import Settings
from ciel._values.arguments import read_arguments
from ciel._values.connections import Connection
from ciel._values.context import Context, read_roles, scope_of
from ciel._values.encoding import Encoder, digest_of
from ciel._values.errors import DefinitionError
from ciel._values.markers import hookimpl, public
from ciel._values.names import did_you_mean
from ciel._values.schema import Schema, secret_properties
from ciel._values.spec import ToolSpec

P = ParamSpec("P")
Rest = ParamSpec("Rest")
R = TypeVar("R")

Approval = bool | Callable[["Call"], bool | Awaitable[bool]]
Availability = Callable[[Context[Any]], object]


def _optional_roles(roles: Iterable[str] | None) -> frozenset[str] | None:
    try:
        return None if roles is None else read_roles(roles)
    except TypeError as error:
        raise DefinitionError(str(error)) from None


def _optional_targets(targets: Iterable[str] | None) -> tuple[str, ...] | None:
    if targets is None:
        return None
    is_list = isinstance(targets, Iterable) and not isinstance(targets, str)
    names = tuple(targets) if is_list else (targets,)
    if not all(isinstance(name, str) and name for name in names):
        raise DefinitionError(f'targets= names parameters, such as ["to"], not {targets!r:.100}.')
    return tuple(map(str, names))


@public("ciel.runtime")
@attrs.frozen(eq=False)
class Tool:
    """A `ToolSpec`, its callable and the options of `@ciel.tool`.

    `callable_(arguments)` may be sync or async, and also gets `tool_call_id`, `tenant_id` and
    `context` if it names them. `toolset` is the one that defines the tool and owns its settings.

    An unknown top-level argument is refused if the schema has `properties` and no
    `additionalProperties`. The schema's defaults are not filled in.

    Attributes:
        full_schema: Returns the schema to validate against, if `spec.parameters` is a shortened
            one for the model. It is asked at the first call.
        describe: Returns the description for one caller, given the other tools on offer. Such a
            tool is always offered.
    """

    spec: ToolSpec
    callable_: Callable[..., Any] = attrs.field(repr=False)
    timeout: float = attrs.field(default=60, kw_only=True)
    retries: int = attrs.field(default=0, kw_only=True)
    approval: Approval = attrs.field(default=False, kw_only=True)
    read_only: bool = attrs.field(default=False, kw_only=True)
    idempotent: bool = attrs.field(default=False, kw_only=True)
    roles: frozenset[str] | None = attrs.field(
        default=None, kw_only=True, converter=_optional_roles
    )
    available: Availability | None = attrs.field(default=None, kw_only=True)
    serial: str | None = attrs.field(default=None, kw_only=True)
    targets: tuple[str, ...] | None = attrs.field(
        default=None, kw_only=True, converter=_optional_targets
    )
    only_calls_tools: bool = attrs.field(default=False, kw_only=True)
    full_schema: Callable[[], Schema] | None = attrs.field(default=None, kw_only=True, repr=False)
    describe: Callable[[Sequence[Any]], str] | None = attrs.field(
        default=None, kw_only=True, repr=False
    )
    toolset: "Toolset | None" = attrs.field(default=None, kw_only=True)
    _binding: Binding = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        if fault := self._fault():
            raise DefinitionError(f"The tool {self.name!r} cannot be built: {fault}.")
        binding: object = self.callable_
        if not isinstance(binding, Binding):
            binding = SchemaBinding(self.spec, self.callable_, full_schema=self.full_schema)
        object.__setattr__(self, "_binding", binding)

    @property
    def name(self) -> str:
        """The name in its spec."""
        return self.spec.name

    @property
    def output_schema(self) -> Schema | None:
        """The JSON Schema of a function's return hint, where it has one."""
        return self._binding.output_schema

    @functools.cached_property
    def secret_parameters(self) -> frozenset[str]:
        """The names of the parameters that are a `SecretStr`, or contain one."""
        return secret_properties(self.spec.parameters)

    def validate(self, arguments: Mapping[str, Any]) -> None:
        """Raise a `ValueError` that says why the tool would refuse these arguments, if it would."""
        self._binding.validate(read_arguments(arguments))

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
        if self.available is not None and not _takes_one_argument(self.available):
            return f"available must be a function of the context, not {self.available!r}"
        if self.serial is not None and not (isinstance(self.serial, str) and self.serial):
            return f'serial must name a group, such as "files", not {self.serial!r}'
        if not isinstance(self.only_calls_tools, bool):
            return "only_calls_tools must be True or False"
        if self.targets and (target := unknown_target(self, self.targets)):
            hint = did_you_mean(target, self.spec.parameters["properties"], or_list=True)
            return f"targets names {target!r}, which is not a parameter.{hint}".rstrip(".")
        return None


def unknown_target(tool: Tool, targets: Iterable[str]) -> str | None:
    """Return a target that names none of a tool's parameters, where that can be told."""
    schema = tool.spec.parameters
    if tool.full_schema or "properties" not in schema or schema.get("additionalProperties"):
        return None
    for target in targets:
        if not any(f"{target}.".startswith(f"{name}.") for name in schema["properties"]):
            return target
    return None


def _takes_one_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # Some built-in callables have no signature.
        pass
    return True


def _read_only(arguments: Mapping[str, Any]) -> Mapping[str, Any]:
    return MappingProxyType(arguments)


@public("ciel")
@attrs.frozen(eq=False, slots=False)
class Call:
    """A call on its way to a tool. `arguments` are validated, with defaults included.

    An observer also sees refused calls: then `arguments` are as they came, and `tool` is None
    if there is no such tool. `run_id` is set inside an agent's run, and `parent` is the call of
    the tool that made this one. `keyed` says whether `context.idempotency_key` can come again,
    as one that the caller chose can. If an approver has edited the arguments, `edited_from` is
    the call as it was requested.

    `concerns` say why policy wants a person to look at the call. `only_guard_asks` is true if it
    would run unasked without the guard.
    """

    spec: ToolSpec
    arguments: Mapping[str, Any] = attrs.field(converter=_read_only, repr=False)
    context: Context
    tool: Tool | None = attrs.field(default=None, kw_only=True, repr=False)
    run_id: str | None = attrs.field(default=None, kw_only=True)
    keyed: bool = attrs.field(default=False, kw_only=True, repr=False)
    parent: "Call | None" = attrs.field(default=None, kw_only=True, repr=False)
    edited_from: "Call | None" = attrs.field(default=None, kw_only=True, repr=False)
    concerns: tuple[str, ...] = attrs.field(default=(), kw_only=True, repr=False)
    only_guard_asks: bool = attrs.field(default=False, kw_only=True, repr=False)
    _sent: dict[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False)

    @property
    def name(self) -> str:
        """The tool's name."""
        return self.spec.name

    @property
    def masked_arguments(self) -> dict[str, Any]:
        """The arguments as JSON data without secrets: fit to show, log or store."""
        # Before Python 3.12, functools.cached_property takes one lock for all instances.
        if "_masked" not in vars(self):
            # Every field is shown, so that nobody approves what they cannot see.
            encoder = Encoder(scope_of(self.context).mask, every_field=True)
            arguments = dict(self.arguments)
            shown = binding_of(self.tool).without_secrets(arguments) if self.tool else arguments
            vars(self)["_masked"] = encoder.encode(shown)
        masked: dict[str, Any] = vars(self)["_masked"]
        return masked

    @property
    def digest(self) -> str:
        """A SHA-256 of the tool's name and exact arguments, the same in every process."""
        if "_digest" not in vars(self):
            # It covers the arguments as sent, since validation may add a fresh id or time.
            sent = binding_of(self.tool).to_digest(self._sent) if self.tool else self._sent
            declared = self.spec.parameters.get("properties", {}).items()
            defaults = {
                n: p["default"] for n, p in declared if isinstance(p, dict) and "default" in p
            }
            vars(self)["_digest"] = digest_of([self.name, defaults | sent])
        digest: str = vars(self)["_digest"]
        return digest

    def with_arguments(self, arguments: Mapping[str, Any]) -> "Call":
        """This call with other arguments, for middleware to pass to `proceed`."""
        return attrs.evolve(self, arguments=dict(arguments))

    def with_concern(self, text: str) -> "Call":
        """Return this call with a reason to ask a person. Pass it to `proceed` for approval."""
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"A concern is a sentence for the approver, not {text!r:.100}.")
        return attrs.evolve(self, concerns=(*self.concerns, text))


class ToolOptions(TypedDict, total=False):
    name: str | None
    description: str | None
    timeout: float
    retries: int
    approval: Approval
    read_only: bool
    idempotent: bool
    roles: Iterable[str] | None
    available: Availability | None
    serial: str | None
    targets: Iterable[str] | None
    only_calls_tools: bool


@public("ciel")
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
        self: "ToolFunction[Concatenate[Any, Rest], R]", instance: object, owner: type | None = None
    ) -> "ToolFunction[Rest, R]": ...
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
        roles: The tool exists only for a caller with one of these roles.
        available: The tool exists only while this function of the context returns true.
        serial: A group. The calls of one reply that share it run in the order written.
        targets: The parameters that choose whom or what a call affects, for the guard.
        only_calls_tools: It acts only through `ctx.call`, so the guard checks those calls instead.
    """
    if option := min(options.keys() - ToolOptions.__annotations__.keys(), default=None):
        hint = did_you_mean(option, ToolOptions.__annotations__, or_list=True)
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


@public("ciel")
class Toolset:
    """Tools that are enabled together. It is also a plugin that offers itself.

    Args:
        name: As in the config, and as its entry point is named.
        description: What the tools are for.
        settings: The model of `[settings.NAME]`.
        tools: Tools to offer besides those made with `@toolset.tool`. One that another toolset
            defines keeps that toolset's settings.
        discover: For tools that are known only at run time. It is called for each tenant, may
            be async, may take settings, resources and a `Context`, and returns tools. If it
            takes a `Connection`, it is called for each user.
        isolated: Its code runs in a sandbox. A name in the config's `isolate` demands that.
    """

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        settings: type[Settings] | None = None,
        tools: Iterable[ToolLike] = (),
        discover: Callable[..., Any] | None = None,
        isolated: bool = False,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise DefinitionError(f"Name a toolset with letters, digits, _ and -, not {name!r}.")
        if settings and not (isinstance(settings, type) and issubclass(settings, Settings)):
            raise DefinitionError(f"settings= of {name!r} must be a subclass of ciel.Settings.")
        self.name = name
        self.description = description
        self.settings = settings
        self.discover = discover
        self.isolated = isolated
        self._discovery_needs = injections_of(discover, only=True) if discover else {}
        check_settings("discover", self._discovery_needs, self)
        if not connections_in(self._discovery_needs):
            refuse_per_user("discover", self._discovery_needs)
        self._prefix = ""
        self._original = self
        self._tools: dict[str, Tool] = {}
        for given in tools:
            self._add(adopt(self, given))

    @property
    def tools(self) -> tuple[Tool, ...]:
        """The tools that it offers, apart from discovered ones."""
        return tuple(self._tools.values())

    @overload
    def tool(
        self, function: Callable[P, R], /, **options: Unpack[ToolOptions]
    ) -> ToolFunction[P, R]: ...
    @overload
    def tool(
        self, /, **options: Unpack[ToolOptions]
    ) -> Callable[[Callable[P, R]], ToolFunction[P, R]]: ...
    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Like `@ciel.tool`, for a tool of this toolset."""
        if function is None:
            return functools.partial(self.tool, **options)
        decorated = tool(function, **options)
        decorated.as_tool = adopt(self, decorated)
        self._add(decorated.as_tool)
        return decorated

    def prefixed(self, prefix: str) -> "Toolset":
        """Return this toolset with `prefix` before each tool's name, to settle a clash of names.

        It keeps its own name and its settings. When one of its tools calls another with
        `ctx.call`, it goes on using the name without the prefix.
        """
        if not isinstance(prefix, str) or not prefix.strip():
            raise DefinitionError(f'A prefix is non-empty text, such as "crm_", not {prefix!r}.')
        renamed = copy.copy(self)
        renamed._prefix, renamed._tools = prefix + self._prefix, {}
        for tool in self.tools:
            owner = renamed if tool.toolset is self else tool.toolset
            renamed._add(_with_prefix(tool, prefix, owner))
        return renamed

    @hookimpl
    def ciel_toolsets(self) -> "list[Toolset]":
        return [self]

    def __repr__(self) -> str:
        return f"<toolset {self.name}>"

    def _add(self, new: Tool) -> None:
        present = self._tools.setdefault(new.name, new)
        if not is_same(present, new):
            raise clash((self.name, present), (self.name, new))


def adopt(toolset: Toolset, given: ToolLike) -> Tool:
    """Return a tool as a toolset offers it. The toolset becomes the definer of one with none."""
    adopted = as_tool(given)
    owner = toolset if adopted.toolset in (None, original_of(toolset)) else adopted.toolset
    check_settings(adopted.name, binding_of(adopted).injections, owner)
    if prefix_of(toolset) or owner is not adopted.toolset:
        return _with_prefix(adopted, prefix_of(toolset), owner)
    return adopted


def _with_prefix(tool: Tool, prefix: str, owner: Toolset | None) -> Tool:
    spec = attrs.evolve(tool.spec, name=prefix + tool.name) if prefix else tool.spec
    return attrs.evolve(tool, spec=spec, toolset=owner)


def binding_of(tool: Tool) -> Binding:
    return tool._binding


def prefix_of(toolset: Toolset) -> str:
    return toolset._prefix


def original_of(toolset: Toolset) -> Toolset:
    """Return the toolset that a prefixed one was made from, or else the toolset itself."""
    return toolset._original


def discovery_needs(toolset: Toolset) -> dict[str, Injection]:
    return toolset._discovery_needs


def connections_to_list(toolset: Toolset) -> list[Connection]:
    """Return the connections that `discover` takes. With any, each user has their own tools."""
    return connections_in(toolset._discovery_needs)


def is_repeatable(tool: Tool) -> bool:
    """Tell whether it is safe to start a tool again for the same call."""
    return tool.read_only or tool.idempotent


def check_settings(name: str, injections: dict[str, Injection], owner: Toolset | None) -> None:
    """Refuse a function that asks for settings which its toolset does not have."""
    for needed in settings_needed(injections):
        if not (owner and owner.settings and issubclass(owner.settings, needed)):
            raise DefinitionError(
                f"{name!r} asks for {needed.__name__}, but is not defined by a toolset with those "
                f"settings. Define it in ciel.Toolset(…, settings={needed.__name__})."
            )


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
        function = written_as(binding_of(tool).function)
        place = f"{getattr(function, '__module__', '?')}.{function.__qualname__}"
        if code := getattr(function, "__code__", None):
            place += f", line {code.co_firstlineno}"
        sources.append(f"{place} (toolset {toolset!r})")
    return DefinitionError(
        f"Two tools are named {offers[0][1].name!r}: {' and '.join(sources)}. "
        "Give one of them another name=, rename a toolset's tools with prefixed(), or offer one."
    )
