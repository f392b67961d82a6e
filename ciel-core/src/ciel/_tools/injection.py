"""Parameters that the host fills: the context, settings and resources."""

from __future__ import annotations

import functools
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any

from ciel._tools.hints import Scope, signature_of
from ciel._tools.settings import Settings
from ciel._values.context import Context
from ciel._values.errors import DefinitionError


class Resource:
    """Marks a parameter as a connection or client: `Annotated[Client, Resource(connect)]`.

    `connect` returns the value, or yields it and cleans up afterwards; it may be sync or async,
    and may take settings, a `Context` (for `tenant_id`) and other resources. The value opens on
    first use, once per tenant and event loop, and is given up when idle or with the toolbox.
    That tenant's calls share it, at the same time and from several threads.
    """

    def __init__(self, factory: Callable[..., Any]) -> None:
        self.factory = factory
        self._injections = injections_of(factory, only=True)

    def __repr__(self) -> str:
        return f"Resource({getattr(self.factory, '__qualname__', self.factory)})"


Injection = type[Context] | type[Settings] | Resource


def injection_in(hint: Any) -> Injection | None:
    """What a hint asks the host for, also inside `Annotated`, a union or an alias."""
    origin = typing.get_origin(hint)
    if origin is Annotated:
        marked = (extra for extra in hint.__metadata__ if isinstance(extra, Resource))
        return next(marked, None) or injection_in(hint.__origin__)
    if origin is typing.Union or origin is types.UnionType:
        return next(filter(None, map(injection_in, typing.get_args(hint))), None)
    if origin is None and isinstance(hint, type):
        return hint if Context in hint.__mro__ or Settings in hint.__mro__ else None
    if type(origin or hint).__name__ == "TypeAliasType":
        return next(filter(None, map(injection_in, [hint.__value__, *typing.get_args(hint)])), None)
    return None


def injections_of(function: Callable[..., Any], *, only: bool) -> dict[str, Injection]:
    """The injected parameters of a function. With `only`, it may require no others."""
    scope, found = Scope(function), {}
    fixed = function.keywords if isinstance(function, functools.partial) else ()
    for name, parameter in signature_of(function).parameters.items():
        cause = ""
        try:
            injection = injection_in(scope.resolve(parameter.annotation))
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


def settings_needed(injections: dict[str, Injection]) -> set[type[Settings]]:
    needed: set[type[Settings]] = set()
    for injection in injections.values():
        if isinstance(injection, Resource):
            needed |= settings_needed(injection._injections)
        elif issubclass(injection, Settings):
            needed.add(injection)
    return needed
