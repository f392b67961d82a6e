"""The `ciel` command, and what another distribution needs to add a command to it.

Name an entry point in the group `ciel.commands` after the command, and let its target answer the
hook `ciel_commands`. It is imported only when that command is invoked.

    @click.command()
    @ciel_cli.pass_setup()
    def count(setup: ciel_cli.Setup) -> None:
        ciel_cli.print_json(len(setup.toolbox().specs(tenant_id=setup.tenant_id)))

    @ciel.hookimpl
    def ciel_commands() -> list[click.Command]:
        return [count]

A `ciel.CielError` that a command raises is shown without a traceback, and sets the exit code.
"""

from ciel_cli._agent_import import import_agent
from ciel_cli._output import print_json, print_table, print_text
from ciel_cli._response import exit_code, print_response
from ciel_cli._setup import Setup, pass_setup
from ciel_cli._streaming import print_stream

__all__ = [
    "Setup",
    "exit_code",
    "import_agent",
    "pass_setup",
    "print_json",
    "print_response",
    "print_stream",
    "print_table",
    "print_text",
]

Setup.__module__ = __name__  # Reprs and pickles name the public module.
