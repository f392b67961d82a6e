"""The options that most commands share, and what is built from them."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import attrs
import click

import ciel
from ciel.runtime import Config, installed
from ciel_cli._tool_files import read_files

DEFAULT_CONFIG = Path("ciel.toml")


@attrs.frozen(kw_only=True)
class Setup:
    """What the user chose with the usual options. Nothing is read until it is asked for.

    What it builds is closed when the command ends.
    """

    config_path: Path | None = None
    tenant_id: str | None = None
    toolsets: tuple[str, ...] = ()
    tool_files: tuple[Path, ...] = ()
    model: str | None = None

    @functools.cached_property
    def config(self) -> Config:
        """The file of `--config`, or else `ciel.toml` if it is here, or else an empty config."""
        # A plugin in a --tools file may own a key, so unknown keys are left to the toolbox.
        return Config(config_file(self), check_plugin_keys=False)

    def toolbox(
        self,
        *,
        approver: Callable[[ciel.Call], Any] | None = None,
        plugins: Iterable[object] = (),
    ) -> ciel.Toolbox:
        """Import the chosen toolsets and `--tools` files, and build a toolbox of them."""
        with contextlib.redirect_stdout(sys.stderr):  # An import that prints would spoil --json.
            files = read_files(self.tool_files)
            own = {toolset.name for toolset in files.toolsets}
            toolbox = ciel.Toolbox(
                tools=files.tools,
                toolsets=[*files.toolsets, *(name for name in self.toolsets if name not in own)],
                config=self.config,
                plugins=[*plugins, *files.plugins],
                approver=approver,
            )
        _close_with_command(toolbox.close)
        return toolbox

    def agent(self, *, toolbox: ciel.Toolbox | None = None, **options: Any) -> ciel.Agent:
        """An agent on `--model` or the config's model, with the options of `ciel.Agent`.

        Without a `toolbox` it gets `self.toolbox()`, which has no approver.
        """
        toolbox = toolbox or self.toolbox()
        if not (self.model or self.config.model or self.config.tenants or self.config.plugins):
            raise ciel.ConfigError(
                "No model is chosen. Pass --model local or --model openai:NAME, "
                "or set `model` in ciel.toml."
            )
        agent = ciel.Agent(model=self.model, toolbox=toolbox, **options)
        _close_with_command(agent.close)
        return agent


def config_file(setup: Setup) -> Path | None:
    # A broken link counts as there: its policies must not vanish in silence.
    return setup.config_path or (DEFAULT_CONFIG if os.path.lexists(DEFAULT_CONFIG) else None)


def pass_setup(
    *, tenant: bool = True, tools: bool = True, model: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add the usual options to a click command, and pass it a `Setup` as its first argument.

    Args:
        tenant: Add `--tenant`. `--config` is always added.
        tools: Add `--toolset` and `--tools`.
        model: Add `--model`.
    """
    wanted = {
        "config_path": True,
        "tenant_id": tenant,
        "toolsets": tools,
        "tool_files": tools,
        "model": model,
    }
    names = [name for name, is_wanted in wanted.items() if is_wanted]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def with_setup(*arguments: Any, **options: Any) -> Any:
            setup = Setup(**{name: options.pop(name) for name in names})
            return command(setup, *arguments, **options)

        for name in reversed(names):
            _OPTIONS[name](with_setup)
        return with_setup

    return decorate


def options_given() -> Iterator[str]:
    """The usual options of the running command, as words for a command that goes on from it."""
    if (context := click.get_current_context(silent=True)) is None:
        return
    for option in context.command.params:
        if option.name in (*_OPTIONS, "instructions") and (given := context.params[option.name]):
            for value in given if isinstance(given, tuple) else [given]:
                yield from (option.opts[0], str(value))


def complete_toolset(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    return sorted({entry.name for entry in installed() if entry.name.startswith(typed)})


def _complete_tenant(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    try:
        tenants = Setup(config_path=context.params.get("config_path")).config.tenants
    except ciel.CielError:
        return []
    return [name for name in tenants if name.startswith(typed) and name != "*"]


def _close_with_command(close: Callable[[], None]) -> None:
    if context := click.get_current_context(silent=True):
        context.call_on_close(close)


_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_OPTIONS = {
    "config_path": click.option(
        "--config", "config_path", type=_FILE, help="The config; ./ciel.toml by default."
    ),
    "tenant_id": click.option(
        "--tenant",
        "tenant_id",
        metavar="ID",
        shell_complete=_complete_tenant,
        help="The tenant to act for.",
    ),
    "toolsets": click.option(
        "--toolset",
        "toolsets",
        metavar="NAME",
        multiple=True,
        shell_complete=complete_toolset,
        help="Also offer this installed toolset. Repeatable.",
    ),
    "tool_files": click.option(
        "--tools",
        "tool_files",
        type=_FILE,
        metavar="FILE.py",
        multiple=True,
        help="Also offer the tools of this file. Repeatable.",
    ),
    "model": click.option(
        "--model", metavar="NAME", help="Such as local, openai:NAME or ollama:NAME."
    ),
}
