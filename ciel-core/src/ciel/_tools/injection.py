"""Parameters that the host fills: the context, settings, resources and access tokens."""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Literal

from ciel._tools.hints import Namespace, signature_of
from ciel._tools.settings import Settings
from ciel._values.connections import Connection
from ciel._values.context import Context
from ciel._values.errors import DefinitionError
from ciel._values.markers import public


@public("ciel")
class Resource:
    """Marks a parameter as a connection or client: `Annotated[Client, Resource(connect)]`.

    The value opens on first use, and closes when it is idle or with the toolbox. Calls share
    it, at the same time and from several threads.

    Args:
        factory: Returns the value, or yields it and cleans up afterwards. It may be sync or
            async, and may take settings, a `Context` and other resources.
        per: Whether each `"tenant"` has a value of its own, or each `"user"` of a tenant. Only
            a per-user factory may read the user and the roles.
        any_loop: One value serves every event loop, and opens on Ciel's own, so it must be safe
            to use from other threads. By default each event loop has a value of its own.
    """

    def __init__(
        self,
        factory: Callable[..., Any],
        *,
        per: Literal["tenant", "user"] = "tenant",
        any_loop: bool = False,
    ) -> None:
        if per not in ("tenant", "user"):
            raise DefinitionError(f'per= of a resource is "tenant" or "user", not {per!r}.')
        self.factory = factory
        self.per = per
        self.any_loop = any_loop
        self._injections = injections_of(factory, only=True)
        if connections_in(self._injections):
            raise DefinitionError(
                f"{self!r} cannot take a ciel.Connection, since it would outlive the token. "
                "Take the token in the tool, and pass it with each request."
            )
        if per == "tenant":
            refuse_per_user(repr(self), self._injections)

    def __repr__(self) -> str:
        return f"Resource({getattr(self.factory, '__qualname__', self.factory)})"


Injection = type[Context] | type[Settings] | Resource | Connection


def injection_in(hint: Any) -> Injection | None:
    """What a hint asks the host for, also inside `Annotated`, a union or an alias."""
    origin = typing.get_origin(hint)
    if origin is Annotated:
        marked = (mark for mark in hint.__metadata__ if isinstance(mark, Resource | Connection))
        return next(marked, None) or injection_in(hint.__origin__)
    if origin is typing.Union or origin is types.UnionType:
        return next(filter(None, map(injection_in, typing.get_args(hint))), None)
    if isinstance(kind := origin or hint, type):  # The origin of Context[Desk] is Context.
        return kind if Context in kind.__mro__ or Settings in kind.__mro__ else None
    if type(origin or hint).__name__ == "TypeAliasType":
        return next(filter(None, map(injection_in, [hint.__value__, *typing.get_args(hint)])), None)
    return None


def injections_of(function: Callable[..., Any], *, only: bool) -> dict[str, Injection]:
    """The injected parameters of a function. With `only`, it may require no others."""
    namespace, found = Namespace(function), {}
    fixed = function.keywords if isinstance(function, functools.partial) else ()
    for name, parameter in signature_of(function).parameters.items():
        cause = ""
        try:
            injection = injection_in(namespace.resolve(parameter.annotation))
        except Exception as error:
            injection, cause = None, f" ({error})"
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if injection and name not in fixed:
            found[name] = injection
        elif only and parameter.default is parameter.empty and not variadic:
            raise DefinitionError(
                f"Nothing can fill the parameter {name!r} of {function!r}{cause}. "
                "Annotate it as the toolset's settings, as ciel.Context or as a ciel.Resource."
            )
    return found


def needs_of(resource: Resource) -> dict[str, Injection]:
    """Return the injected parameters of a resource's factory."""
    return resource._injections


def asks_for_context(injections: dict[str, Injection]) -> bool:
    return any(isinstance(i, type) and issubclass(i, Context) for i in injections.values())


def connections_in(injections: dict[str, Injection]) -> list[Connection]:
    return list(dict.fromkeys(i for i in injections.values() if isinstance(i, Connection)))


def refuse_per_user(name: str, injections: dict[str, Injection]) -> None:
    """Refuse a function that serves a whole tenant, but asks for one user's resource."""
    for injection in injections.values():
        if isinstance(injection, Resource) and injection.per == "user":
            raise DefinitionError(
                f"{name} serves all users of a tenant, so it cannot take the per-user "
                f"{injection!r}. Take that resource in a tool, or in another per-user resource."
            )


def settings_needed(injections: dict[str, Injection]) -> set[type[Settings]]:
    needed: set[type[Settings]] = set()
    for injection in injections.values():
        if isinstance(injection, Resource):
            needed |= settings_needed(needs_of(injection))
        elif isinstance(injection, type) and issubclass(injection, Settings):
            needed.add(injection)
    return needed
