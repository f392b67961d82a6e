"""The ledger's commands for the `ciel` program. Only that program imports this package."""

import click

import ciel
from ciel_ledger._commands.approvals import approvals, resume
from ciel_ledger._commands.audit import audit, ledger
from ciel_ledger._commands.connect import connect
from ciel_ledger._commands.runs import runs
from ciel_ledger._commands.usage import usage


@ciel.hookimpl
def ciel_commands() -> list[click.Command]:
    return [approvals, audit, connect, ledger, resume, runs, usage]
