"""A named group of tools with its settings: what a package ships."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any, Unpack, overload

import attrs

from ciel._tools.decorator import P, R, ToolFunction, ToolLike, ToolOptions, as_tool, tool
from ciel._tools.injection import Injection, injections_of, settings_needed
from ciel._tools.settings import Settings
from ciel._tools.tool import Tool, clash, is_same
from ciel._values.errors import DefinitionError
from ciel._values.hookimpl import hookimpl


class Toolset:
    """Tools that are enabled together. It is also a plugin that offers itself.

    Args:
        name: As in the config, and as its entry point is named.
        description: What the tools are for.
        settings: The model of `[settings.NAME]`.
        tools: Tools to offer besides those made with `@toolset.tool`. One that another toolset
            defines keeps that toolset's settings.
        discover: For tools that are known only at run time. It is called once per tenant, may
            be async, may take settings, resources and a `Context`, and returns tools.
    """

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        settings: type[Settings] | None = None,
        tools: Iterable[ToolLike] = (),
        discover: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"\w[\w.-]*", name):
            raise DefinitionError(f"Name a toolset with letters, digits, _ and -, not {name!r}.")
        if settings and not (isinstance(settings, type) and issubclass(settings, Settings)):
            raise DefinitionError(f"settings= of {name!r} must be a subclass of ciel.Settings.")
        self.name = name
        self.description = description
        self.settings = settings
        self.discover = discover
        self._discovery_needs = injections_of(discover, only=True) if discover else {}
        check_settings("discover", self._discovery_needs, self)
        self._tools: dict[str, Tool] = {}
        for given in tools:
            self._add(self._adopt(given))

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
        decorated.as_tool = self._adopt(decorated)
        self._add(decorated.as_tool)
        return decorated

    @hookimpl
    def ciel_toolsets(self) -> list[Toolset]:
        return [self]

    def __repr__(self) -> str:
        return f"<toolset {self.name}>"

    def _adopt(self, given: ToolLike) -> Tool:
        """Become the definer of a tool that has none."""
        adopted = as_tool(given)
        if adopted.toolset is None:
            adopted = attrs.evolve(adopted, toolset=self)
        check_settings(adopted.name, adopted._binding.injections, adopted.toolset)
        return adopted

    def _add(self, new: Tool) -> None:
        present = self._tools.setdefault(new.name, new)
        if not is_same(present, new):
            raise clash((self.name, present), (self.name, new))


def check_settings(name: str, injections: dict[str, Injection], owner: Toolset | None) -> None:
    """Refuse a function that asks for settings which its toolset does not have."""
    for needed in settings_needed(injections):
        if not (owner and owner.settings and issubclass(owner.settings, needed)):
            raise DefinitionError(
                f"{name!r} asks for {needed.__name__}, but is not defined by a toolset with those "
                f"settings. Define it in ciel.Toolset(…, settings={needed.__name__})."
            )
