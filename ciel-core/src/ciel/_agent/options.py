"""The options of an agent and of its runs."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import attrs

from ciel._agent.deps import DepsOpener
from ciel._agent.history import History
from ciel._agent.output import OutputFormat
from ciel._calls.scope import ScopeOptions
from ciel._values.context import Context

FEWEST_CONTEXT_TOKENS = 100

Instructions = str | Callable[[Context[Any]], str | Awaitable[str | None] | None] | None


class UntypedRunOptions(ScopeOptions, total=False):
    history: History | None
    max_turns: int
    remember: bool | None
    hide_errors: bool
    run_id: str | None


class RunOptions(UntypedRunOptions, total=False):
    output: Any


RUN_OPTIONS = frozenset(RunOptions.__annotations__)


def read_allowed_tools(given: Iterable[str] | None) -> tuple[str, ...] | None:
    if given is None:
        return None
    if isinstance(given, Iterable) and not isinstance(given, str):
        names = tuple(given)
        if all(isinstance(name, str) for name in names):
            return names
    raise TypeError(
        f'allowed_tools= is a list of names or patterns, as in ["crm_*"], not {given!r:.100}.'
    )


@attrs.frozen(kw_only=True)
class AgentSettings:
    """The options of `Agent` that its steps need."""

    instructions: Instructions = attrs.field()
    context_tokens: int | None = attrs.field()
    allowed_tools: tuple[str, ...] | None = attrs.field(converter=read_allowed_tools)
    borrows_toolbox: bool
    deps_opener: DepsOpener | None
    max_tools: int
    remember: bool
    output: OutputFormat | None

    @instructions.validator
    def _check_instructions(self, _: object, given: object) -> None:
        if not (given is None or isinstance(given, str) or callable(given)):
            raise TypeError(
                f"instructions= is text or a function of the context, not {given!r:.100}."
            )

    @context_tokens.validator
    def _check_context_tokens(self, _: object, given: object) -> None:
        if given is not None and (type(given) is not int or given < FEWEST_CONTEXT_TOKENS):
            raise ValueError(
                f"context_tokens is a whole number of at least {FEWEST_CONTEXT_TOKENS}, "
                f"not {given!r:.100}."
            )
