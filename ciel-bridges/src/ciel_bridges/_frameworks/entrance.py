"""A toolbox as one framework's runs reach it."""

import copy
from collections.abc import Callable
from typing import Any, TypedDict

import attrs

import ciel
from ciel.runtime import Tool

FromRun = str | Callable[[Any], str | None] | None
"""A fixed value, or a function that reads it from the framework's context of a run."""


class Who(TypedDict):
    tenant_id: str | None
    user: str | None
    session_id: str | None


@attrs.frozen
class Entrance:
    toolbox: ciel.Toolbox = attrs.field()
    tenant_id: FromRun
    user: FromRun
    session_id: FromRun

    @toolbox.validator
    def _check(self, _: object, toolbox: object) -> None:
        if not isinstance(toolbox, ciel.Toolbox):
            raise TypeError("Pass a toolbox, as in ciel.Toolbox(tools=[…], toolsets=[…]).")

    def tenant(self, run: Any) -> str | None:
        return _read(self.tenant_id, run)

    def who(self, run: Any) -> Who:
        return Who(
            tenant_id=self.tenant(run),
            user=_read(self.user, run),
            session_id=_read(self.session_id, run),
        )


def _read(source: FromRun, run: Any) -> str | None:
    return source(run) if callable(source) else source


def parameters_of(tool: Tool) -> dict[str, Any]:
    """A copy, because frameworks edit schemas in place and every tenant shares the original."""
    return {"properties": {}} | copy.deepcopy(tool.spec.parameters)
