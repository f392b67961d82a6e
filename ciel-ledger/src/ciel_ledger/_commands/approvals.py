"""`ciel approvals` and `ciel resume`."""

from __future__ import annotations

import contextlib
import getpass
import shlex
import sys
from typing import Any

import click

import ciel
import ciel_cli
from ciel.runtime import RunState, resumed, run_sync
from ciel_cli import Setup
from ciel_ledger._commands import shared
from ciel_ledger._commands.edits import read_edits
from ciel_ledger._values import ALL_TENANTS, Approval

_by_option = click.option("--by", metavar="NAME", help="Who decides; your login name by default.")


@click.group()
def approvals() -> None:
    """See and decide the calls that wait for a person, a sign-in or a result."""


@approvals.command("list")
@shared.all_tenants_option
@click.option("--user", help="Only this user's calls.")
@click.option(
    "--kind", type=click.Choice(["approval", "sign_in", "result"]), help="Only what waits for that."
)
@shared.ledger_option
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
@ciel_cli.pass_setup(tools=False)
def list_pending(
    setup: Setup, all_tenants: bool, url: str | None, as_json: bool, **filters: Any
) -> None:
    """List the calls that wait, oldest first."""
    ledger = shared.open_ledger(setup, url)
    pending = ledger.pending(tenant_id=shared.chosen_tenants(setup, all_tenants), **filters)
    if as_json:
        ciel_cli.print_json([approval.to_dict() for approval in pending])
    elif pending:
        headers = ("ID", "TENANT", "USER", "EXPIRES", "CALL")
        ciel_cli.print_table(headers, map(_row, pending))
    elif ledger.pending(tenant_id=ALL_TENANTS, limit=1, **filters):
        ciel_cli.print_text("Nothing waits here. Other tenants' calls do: --all-tenants", err=True)
    else:
        ciel_cli.print_text("Nothing waits for approval or for a result.", err=True)


@approvals.command()
@click.argument("id")
@click.option(
    "--set",
    "assignments",
    metavar="NAME=VALUE",
    multiple=True,
    help="Change an argument; repeatable.",
)
@click.option("--force", is_flag=True, help="Do not check the changes first.")
@_by_option
@shared.ledger_option
@ciel_cli.pass_setup()
def approve(
    setup: Setup,
    id: str,
    assignments: tuple[str, ...],
    force: bool,
    by: str | None,
    url: str | None,
) -> None:
    """Let a call run, once.

    Changes are checked first: against the tool, if the config, --tools or --toolset offers it.
    """
    ledger, tenant_id = shared.open_ledger(setup, url), shared.chosen_tenant(setup)
    by, edits = _decider(by), None
    if assignments:
        edits = read_edits(
            setup, ledger.approval(id, tenant_id=tenant_id), assignments, force=force
        )
    with shared.refusing_bad_values():
        approval = ledger.approve(id, tenant_id=tenant_id, by=by, arguments=edits)
    _show_decision(setup, approval)


@approvals.command()
@click.argument("id")
@click.option("--reason", help="Why; the model reads it.")
@_by_option
@shared.ledger_option
@ciel_cli.pass_setup(tools=False)
def deny(setup: Setup, id: str, reason: str | None, by: str | None, url: str | None) -> None:
    """Refuse a call."""
    ledger, tenant_id = shared.open_ledger(setup, url), shared.chosen_tenant(setup)
    _show_decision(setup, ledger.deny(id, tenant_id=tenant_id, by=_decider(by), reason=reason))


@approvals.command()
@click.argument("id")
@click.option("--output", "text", metavar="TEXT", help="The result, as text.")
@click.option("--output-json", "data", metavar="JSON", help="The result, as JSON.")
@click.option("--error", metavar="TEXT", help="Why the work failed; the model reads it.")
@_by_option
@shared.ledger_option
@ciel_cli.pass_setup(tools=False)
def complete(
    setup: Setup,
    id: str,
    text: str | None,
    data: str | None,
    error: str | None,
    by: str | None,
    url: str | None,
) -> None:
    """Supply the result that a deferred call waits for."""
    if [text, data, error].count(None) != 2 or error == "":
        raise click.UsageError("Give one of --output TEXT, --output-json JSON and --error TEXT.")
    try:
        output = text if data is None else shared.read_json(data)
    except ValueError as problem:
        raise click.UsageError(f"--output-json is not JSON: {problem}.") from None
    ledger, tenant_id = shared.open_ledger(setup, url), shared.chosen_tenant(setup)
    with shared.refusing_bad_values():
        entry = ledger.complete(
            id, tenant_id=tenant_id, by=_decider(by), output=output, error=error
        )
    _show_decision(setup, entry)


@click.command()
@click.argument("run_id")
@click.option("--instructions", help="The system message, which a stored run does not hold.")
@click.option(
    "--role", "roles", metavar="NAME", multiple=True, help="Replaces the run's roles; repeatable."
)
@click.option("--force", is_flag=True, help="Go on even if a waiting call's tool is missing.")
@shared.ledger_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@ciel_cli.pass_setup(model=True)
def resume(
    setup: Setup,
    run_id: str,
    instructions: str | None,
    roles: tuple[str, ...],
    force: bool,
    url: str | None,
    as_json: bool,
) -> None:
    """Go on with a run that waits, met a limit or was interrupted."""
    if url and "ledger" in setup.config.plugins:
        raise click.UsageError("The config names a ledger already. Leave out --ledger.")
    toolbox = setup.toolbox(plugins=[shared.open_ledger(setup, url)] if url else [])
    if (store := toolbox.plugins.ask_one("ciel_run_store")) is None:
        raise ciel.ConfigError(shared.NO_LEDGER)
    state = run_sync(store.load(run_id, tenant_id=setup.tenant_id))
    if not force:
        _check_tools(toolbox, state, setup.tenant_id)
    agent = setup.agent(toolbox=toolbox, instructions=instructions)
    events = agent.astream_resume(run_id, tenant_id=setup.tenant_id, roles=roles or None)
    user = state.info.user if state else None
    sys.exit(ciel_cli.exit_code(ciel_cli.print_stream(events, as_json=as_json, user=user)))


def _check_tools(toolbox: ciel.Toolbox, state: RunState | None, tenant_id: str | None) -> None:
    """A forgotten `--tools` would end the call as `unknown_tool`, and waste its approval."""
    offered = {tool.spec.wire_name for tool in toolbox.all_tools(tenant_id=tenant_id)}
    if state is None or toolbox.faults(tenant_id=tenant_id):  # During an outage, the call waits.
        return
    for call, answer in zip(state.calls, resumed(state).answers, strict=True):
        if answer is None and call.name not in offered:
            raise ciel.ConfigError(
                f"The run waits to call {call.name!r}, which this tenant is not offered. Add it "
                "with --tools or --toolset, or pass --force to tell the model that it is gone."
            )


def _row(approval: Approval) -> tuple[object, ...]:
    expires = shared.local_time(approval.expires_at)
    return approval.id, approval.tenant_id, approval.user, expires, shared.describe(approval)


def _decider(by: str | None) -> str:
    if by is None:
        with contextlib.suppress(KeyError, OSError):
            by = getpass.getuser()
    if not by or by.isspace():
        raise click.UsageError("Say who decides, with --by NAME.")
    return by


def _show_decision(setup: Setup, approval: Approval) -> None:
    call = shared.call_text(approval.tool, approval.arguments, approval.edited_arguments)
    ciel_cli.print_text(f"{approval.status.capitalize()} by {approval.decided_by}: {call}")
    for concern in approval.concerns:
        ciel_cli.print_text(f"Concern: {shared.printable(concern)}", err=True)
    if approval.repeats and approval.status == "approved":
        warning = f"The same call has run before, or may yet run, under {approval.repeats}."
        ciel_cli.print_text(warning, err=True)
    if approval.run_id:
        tenant = ["--tenant", approval.tenant_id] if approval.tenant_id else []
        tools = [word for file in setup.tool_files for word in ("--tools", str(file))]
        tools += [word for name in setup.toolsets for word in ("--toolset", name)]
        command = shlex.join(["ciel", "resume", approval.run_id, *tenant, *tools])
        lead = "To go on"
        if "temporal" in setup.config.plugins:  # Resuming here would ignore the task queues.
            lead = "A run on Temporal goes on by itself. For any other"
        ciel_cli.print_text(f"{lead}: {command}", err=True)
    elif approval.status == "approved":
        ciel_cli.print_text("It runs when its caller makes the call again.", err=True)
