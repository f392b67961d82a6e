"""What the three adapters share: finding out who is calling, and copying schemas."""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypedDict

import attrs

import ciel
from ciel.runtime import Tool

# An option is a fixed value, or a function that reads it from the framework's context of a run.
TextOption = str | Callable[[Any], str | None] | None
RolesOption = Iterable[str] | Callable[[Any], Iterable[str] | None] | None


class ListingOptions(TypedDict):
    tenant_id: str | None
    user: str | None
    roles: Iterable[str] | None
    deps: Any


class CallOptions(ListingOptions):
    session_id: str | None


def _checked_roles(roles: RolesOption) -> RolesOption:
    """Read fixed roles once, so that a mistake raises now and an iterator is not used up."""
    return roles if callable(roles) else ciel.Caller(None, roles=roles).roles


def _refuse_async(_: object, option: "attrs.Attribute[Any]", value: object) -> None:
    if inspect.iscoroutinefunction(value):
        raise TypeError(
            f"{option.name}= takes a value or a plain function, not an async one. Look the value "
            "up before the run, and put it in the run's context."
        )


@attrs.frozen(eq=False)
class Adapter:
    """A toolbox, with the options that say who is calling it in each run of a framework."""

    toolbox: ciel.Toolbox = attrs.field()
    tenant_id: TextOption = attrs.field(validator=_refuse_async)
    user: TextOption = attrs.field(validator=_refuse_async)
    session_id: TextOption = attrs.field(validator=_refuse_async)
    roles: RolesOption = attrs.field(converter=_checked_roles, validator=_refuse_async)
    deps: Any = attrs.field(validator=_refuse_async, repr=False)
    pause: bool = attrs.field()

    @toolbox.validator
    def _check_toolbox(self, _: object, toolbox: object) -> None:
        if not isinstance(toolbox, ciel.Toolbox):
            raise TypeError("Pass a toolbox, as in ciel.Toolbox(tools=[…], toolsets=[…]).")

    @pause.validator
    def _check_pause(self, _: object, pause: object) -> None:
        if not isinstance(pause, bool):
            raise TypeError(f"pause= takes True or False, not {pause!r}.")
        if pause and not hasattr(self.toolbox.plugins.ask_one("ciel_run_store"), "awithdraw"):
            raise ciel.ConfigError(
                "pause=True needs the ledger, which lets a resumed call run only once. "
                "Build the toolbox with plugins=[ciel_ledger.Ledger()]."
            )

    @property
    def reads_the_run(self) -> bool:
        """Tell whether any option is a function of the run."""
        options = (self.tenant_id, self.user, self.session_id, self.roles, self.deps)
        return any(map(callable, options))

    def listing_options(self, run: Any) -> ListingOptions:
        """Return a run's caller, as the keywords of `Toolbox.tools`."""
        return ListingOptions(
            tenant_id=_read(self.tenant_id, run),
            user=_read(self.user, run),
            roles=_read(self.roles, run),
            deps=_read(self.deps, run),
        )

    def call_options(self, run: Any) -> CallOptions:
        """Return a run's caller, as the keywords of `Toolbox.call`."""
        return CallOptions(**self.listing_options(run), session_id=_read(self.session_id, run))


def _read(option: Any, run: Any) -> Any:
    return option(run) if callable(option) else option


def parameters_of(tool: Tool) -> dict[str, Any]:
    """Copy a tool's schema, because frameworks edit it in place and all tenants share it."""
    return {"properties": {}} | copy.deepcopy(tool.spec.parameters)
