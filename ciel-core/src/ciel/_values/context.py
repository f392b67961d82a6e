"""Who is calling, as the host declares it and as a tool sees it."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self

import attrs
from typing_extensions import TypeVar

from ciel._values.errors import CielError, DefinitionError
from ciel._values.markers import public
from ciel._values.secrets import Secrets

if TYPE_CHECKING:
    from ciel._tools.tool import Tool
    from ciel._values.result import ToolResult

T = TypeVar("T")
Deps = TypeVar("Deps", default=Any, covariant=True)

ProgressHandler = Callable[[float, float | None, str | None], object]
Arguments = Mapping[str, Any] | str | None

NO_ROLES: frozenset[str] = frozenset()


def read_roles(roles: Iterable[str] | None) -> frozenset[str]:
    """Return role names as a set. A single name counts as a list of one."""
    if roles is None or roles is NO_ROLES:
        return NO_ROLES
    if isinstance(roles, str):
        return frozenset([roles])
    # A mapping such as {"admin": False} must not grant its keys.
    is_list = isinstance(roles, Iterable) and not isinstance(roles, Mapping)
    names = list(roles) if is_list else []
    if not is_list or not all(isinstance(name, str) for name in names):
        raise TypeError(f'roles= is a list of names, such as ["manager"], not {roles!r:.100}.')
    return frozenset(names)


_optional_text = attrs.validators.optional(attrs.validators.instance_of(str))


@public("ciel")
@attrs.frozen
class Caller:
    """A tenant, a user and that user's roles. An authenticator returns one.

    `deps` is any object that the host wants the caller's tools to get as `ctx.deps`.
    """

    tenant_id: str | None = attrs.field(validator=_optional_text)
    user: str | None = attrs.field(default=None, kw_only=True, validator=_optional_text)
    roles: frozenset[str] = attrs.field(default=NO_ROLES, kw_only=True, converter=read_roles)
    deps: Any = attrs.field(default=None, kw_only=True, repr=False, hash=False)


class SecretKeeper(Protocol):
    """What a context needs of the scope behind it."""

    def add_secret(self, value: object) -> None: ...

    def mask(self, text: str) -> str: ...

    def error_text(self, text: str) -> str: ...

    def tenant_table(self, name: str) -> object: ...


class NestedCaller(Protocol):
    """What a context needs in order to call other tools."""

    async def acall(self, name: str, arguments: Arguments, key: str | None) -> "ToolResult": ...

    async def tools(self, query: str | None, limit: int) -> "list[Tool]": ...

    async def once(self, key: str, value: Any) -> Any: ...

    def wait_for(self, work: Coroutine[Any, Any, T]) -> T: ...


class _NoScope(Secrets):
    """Stands behind a context that was built by hand, as in a unit test."""

    add_secret = Secrets.add

    def error_text(self, text: str) -> str:
        return text

    def tenant_table(self, name: str) -> object:
        return None


@public("ciel")
@attrs.frozen(kw_only=True, slots=False, repr=False)
class Context(Generic[Deps]):
    """Who is calling. Annotate a parameter with it: the host fills it, and no model sees it.

    Write `Context[T]` to tell a type checker that `deps` is a `T`. `idempotency_key` is the same
    in every attempt at one call, so pass it on to services that take one. `run_id` is set inside
    an agent's run.
    """

    tenant_id: str | None = None
    session_id: str | None = None
    user: str | None = None
    tool_call_id: str = ""
    metadata: Mapping[str, Any] = attrs.field(factory=dict)
    idempotency_key: str = ""
    roles: frozenset[str] = attrs.field(default=NO_ROLES, converter=read_roles)
    deps: Deps = attrs.field(default=None, eq=False)
    run_id: str | None = None
    _on_progress: ProgressHandler | None = attrs.field(default=None, eq=False)
    _scope: SecretKeeper = attrs.field(factory=_NoScope, eq=False, alias="_scope")
    _nested: NestedCaller | None = attrs.field(default=None, eq=False, alias="_nested")

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Tell whoever is watching how far the call has come. Any thread may call it."""
        if self._on_progress is not None:
            self._on_progress(done, total, message)

    def add_secret(self, value: object) -> None:
        """Mask a secret from now on, wherever it appears in this tenant's results and logs.

        The value is text or a pydantic `SecretStr`, such as a token that the tool has fetched.

        This process remembers at least the latest 1,000 such secrets of each tenant. What was
        stored earlier, such as the call's own arguments, stays as it is.
        """
        if not isinstance(value, str) and not hasattr(value, "get_secret_value"):
            raise TypeError(f"A secret is text or a SecretStr, not {type(value).__name__}.")
        self._scope.add_secret(value)

    def mask(self, text: str) -> str:
        """Return the text with each of the tenant's secrets replaced by `[secret]`."""
        return self._scope.mask(text)

    def error_text(self, text: str) -> str:
        """Return what a model may read of an unexpected error, such as a server's.

        That is the text itself. Under `hide_errors` it is logged, and a reference is returned.
        """
        return self._scope.error_text(text)

    def call(
        self, name: str, arguments: Arguments = None, *, key: str | None = None
    ) -> "ToolResult":
        """Call another tool as the same caller, through every guard, and return its result.

        If that call has to wait for approval, this tool is stopped, and starts again when the
        run is resumed. Its earlier calls then get their recorded results. They are matched by
        their arguments, so give a `key` to a call whose arguments may differ the next time.

        `serial` groups do not order nested calls. If this tool is retried, its earlier calls get
        their earlier results, failures too, so give a flaky nested tool `retries` of its own.
        """
        return self._nested_caller().wait_for(self.acall(name, arguments, key=key))

    async def acall(
        self, name: str, arguments: Arguments = None, *, key: str | None = None
    ) -> "ToolResult":
        """The async version of `call`."""
        return await self._nested_caller().acall(name, arguments, key)

    def tools(self) -> "list[Tool]":
        """Return the tools that this caller may use."""
        return self._nested_caller().wait_for(self.atools())

    async def atools(self) -> "list[Tool]":
        """The async version of `tools`."""
        return await self._nested_caller().tools(None, 0)

    def search(self, query: str, *, limit: int = 5) -> "list[Tool]":
        """Return this caller's tools that best match any text, best first."""
        return self._nested_caller().wait_for(self.asearch(query, limit=limit))

    async def asearch(self, query: str, *, limit: int = 5) -> "list[Tool]":
        """The async version of `search`."""
        return await self._nested_caller().tools(query, limit)

    def once(self, key: str, value: Any) -> Any:
        """Record a JSON value under `key`, and return the value that this call first recorded.

        A tool starts again from its first line after a nested call has waited. Use this for values
        that must stay the same then, such as the current time or a random id.
        """
        return self._nested_caller().wait_for(self.aonce(key, value))

    async def aonce(self, key: str, value: Any) -> Any:
        """The async version of `once`."""
        return await self._nested_caller().once(key, value)

    def _nested_caller(self) -> NestedCaller:
        if self._nested is None:
            raise CielError(
                "Only the context that a running tool was given can call other tools. "
                "Anywhere else, use a Toolbox."
            )
        return self._nested

    def __repr__(self) -> str:
        shown = [f"{name}={value!r}" for name, value in vars(self).items() if name in _SHOWN]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A context that is pickled for another process leaves this one's objects behind."""
        return vars(self) | {"_on_progress": None, "_scope": _NoScope(), "_nested": None}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in _WHY_WITHHELD:
                raise DefinitionError(f"ctx.{name} cannot be read here: {_WHY_WITHHELD[name]}")
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")


_SHOWN = ("tenant_id", "session_id", "user", "roles", "run_id", "tool_call_id", "idempotency_key")
_FOR_ALL_USERS = (
    "a per-tenant resource, like discover, serves all of the tenant's users. For a resource, "
    'write ciel.Resource(factory, per="user"). For a tool, use roles= or available=.'
)
_WHY_WITHHELD = {
    "user": _FOR_ALL_USERS,
    "roles": _FOR_ALL_USERS,
    "deps": "a resource, like discover, outlives the run that brought deps. Read it in the tool.",
}


def without(context: Context, *names: str) -> Context:
    """Remove fields from a new context, so that reading them raises a clear error."""
    for name in names:
        del vars(context)[name]
    return context


def copy_as(kind: type[Context], context: Context) -> Context:
    """Return the same context as an instance of `kind`, which may be a user's subclass."""
    present = vars(context)
    fields = {str(f.alias): present[f.name] for f in attrs.fields(Context) if f.name in present}
    return without(kind(**fields), *_WHY_WITHHELD.keys() - present.keys())


def nested_calls_of(context: Context) -> NestedCaller:
    return context._nested_caller()


def scope_of(context: Context) -> SecretKeeper:
    return context._scope
