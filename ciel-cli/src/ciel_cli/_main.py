"""The `ciel` program: finding a command, and turning its errors into words and an exit code."""

from __future__ import annotations

import io
import logging
import sys
import traceback
from typing import Any

import click
from click.shell_completion import CompletionItem

import ciel
from ciel.runtime import Plugins, installed
from ciel_cli import _exits
from ciel_cli._commands import agent, call, check, listing, scaffold, show
from ciel_cli._output import note, one_line
from ciel_cli._response import show_error

COMMANDS = "ciel.commands"

_OWN = [
    *(listing.toolsets, listing.tools, show.show, call.call, agent.run, agent.chat),
    *(check.check, scaffold.init, scaffold.new, scaffold.completion),
]
_MISTAKES = (ciel.ConfigError, ciel.DefinitionError, ciel.TenantRequired, ciel.UnknownTenant)
# Our own distributions are in no registry, so each is installed from its folder.
_SIBLINGS = {
    "mcp": "'./ciel-bridges[mcp]'",
    "serve": "./ciel-ledger ./ciel-bridges ./ciel-server",
    "worker": "./ciel-ledger ./ciel-temporal",
    **dict.fromkeys(["approvals", "audit", "ledger", "resume", "runs", "usage"], "./ciel-ledger"),
}


class _Program(click.Group):
    """Commands of other distributions are listed from metadata, and imported when invoked."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self.commands:
            return self.commands[cmd_name]
        if cmd_name in self._added():
            return _load(cmd_name)
        if cmd_name in _SIBLINGS and not ctx.resilient_parsing:
            raise ciel.ConfigError(
                f"The command {cmd_name!r} is not installed. In a checkout of Ciel, run: "
                f"pip install ./ciel-core ./ciel-cli {_SIBLINGS[cmd_name]}"
            )
        return None

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        super().format_commands(ctx, formatter)
        if added := self._added():
            with formatter.section("Added commands"):
                formatter.write_dl(list(added.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        added = [CompletionItem(name) for name in self._added() if name.startswith(incomplete)]
        return [*super().shell_complete(ctx, incomplete), *added]

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (KeyboardInterrupt, click.Abort):
            note("\nInterrupted.")
            ctx.exit(_exits.INTERRUPTED)
        except BrokenPipeError:  # Click ends quietly.
            raise
        except (ciel.CielError, OSError) as error:
            if ctx.params.get("verbose"):
                note(traceback.format_exc())
            show_error(error)
            if isinstance(error, ciel.LimitExceeded):
                ctx.exit(_exits.LIMITED)
            ctx.exit(_exits.MISTAKE if isinstance(error, _MISTAKES) else _exits.FAILED)

    def _added(self) -> dict[str, str]:
        return {
            one_line(entry.name): one_line(f"From {entry.distribution} {entry.version}.")
            for entry in installed(COMMANDS)
            if entry.name not in self.commands
        }


def _load(name: str) -> click.Command:
    for answer in Plugins([name], group=COMMANDS).ask("ciel_commands"):
        for command in [answer] if isinstance(answer, click.Command) else answer:
            if isinstance(command, click.Command) and command.name == name:
                return command
    raise ciel.PluginError(
        f"The entry point {name!r} offers no click command of that name. "
        "Give the entry point and its command the same name."
    )


class _LogHandler(logging.Handler):
    """Prints Ciel's log to stderr. Tracebacks are shown only with `--verbose`."""

    def __init__(self, *, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)
        what, has_traceback, _ = text.partition("\nTraceback (most recent call last)")
        if has_traceback and not self._verbose:
            text = f"{what} For the traceback: ciel --verbose …"
        note(text, dim=True)


@click.group(cls=_Program, commands=_OWN, context_settings={"help_option_names": ["-h", "--help"]})
@click.option("-v", "--verbose", is_flag=True, help="Show the tracebacks of tools and errors.")
@click.version_option(package_name="ciel-cli", message="ciel %(version)s")
@click.pass_context
def main(context: click.Context, verbose: bool) -> None:
    """List, call, check and create tools, and let a model use them."""
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # A daemon may have closed it.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A narrow code page must not end a run.
            stream.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("ciel"), _LogHandler(verbose=verbose)
    log.addHandler(handler)
    context.call_on_close(lambda: log.removeHandler(handler))
