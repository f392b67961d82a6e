"""`ciel audit`, and `ciel ledger` for upkeep."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import click

import ciel
import ciel_cli
from ciel_cli import Setup
from ciel_ledger._audit import OUTCOMES
from ciel_ledger._commands import shared
from ciel_ledger._connections.api import Connections
from ciel_ledger._durations import read_duration
from ciel_ledger._values import ALL_TENANTS, AuditRecord


def _checked_user(text: str) -> str:
    if not text:  # An unset shell variable must not come to mean everyone.
        raise ValueError("expected a user's name")
    return text


_user_option = click.option(
    "--user", type=_checked_user, metavar="NAME", help="Only this user's records."
)


@click.command()
@shared.all_tenants_option
@click.option("--user", help="Only this user's calls.")
@click.option("--session", "session_id", metavar="ID", help="Only this session's calls.")
@click.option("--run", "run_id", metavar="ID", help="Only this run's calls.")
@click.option("--tool", metavar="NAME", help="Only calls of this tool.")
@click.option("--outcome", type=click.Choice(OUTCOMES), metavar="KIND", help="ok, denied, …")
@shared.period_options()
@click.option("--last", type=click.IntRange(1), metavar="N", help="Only the newest N.")
@click.option("--table", is_flag=True, help="Print a table instead.")
@shared.ledger_option
@ciel_cli.pass_setup(tools=False)
def audit(setup: Setup, all_tenants: bool, table: bool, url: str | None, **filters: Any) -> None:
    """Print the record of each call as JSON Lines, oldest first."""
    ledger, tenants = shared.open_ledger(setup, url), shared.chosen_tenants(setup, all_tenants)
    records = ledger.audit(tenant_id=tenants, **filters)
    if table:
        headers = ("TIME", "TENANT", "USER", "OUTCOME", "APPROVER", "CALL")
        ciel_cli.print_table(headers, map(_row, records))
    else:
        shared.print_lines(record.to_dict() for record in records)
    if tenants is None and not any(ledger.audit(last=1)):
        ciel_cli.print_text("No call was without a tenant. Try --all-tenants.", err=True)


@click.group()
def ledger() -> None:
    """Prune the ledger, or export or erase a tenant or a user."""


@ledger.command()
@click.option("--older-than", type=read_duration, required=True, metavar="AGE", help="Such as 90d.")
@shared.ledger_option
@ciel_cli.pass_setup(tools=False)
def prune(setup: Setup, older_than: timedelta, url: str | None) -> None:
    """Delete old records: of every tenant, unless --tenant names one."""
    tenants = ALL_TENANTS if setup.tenant_id is None else setup.tenant_id
    count = shared.open_ledger(setup, url).prune(older_than=older_than, tenant_id=tenants)
    ciel_cli.print_text(f"Records deleted: {count}")


@ledger.command()
@_user_option
@shared.ledger_option
@ciel_cli.pass_setup(tools=False)
def export(setup: Setup, user: str | None, url: str | None) -> None:
    """Print all that is stored for a tenant or one user, as JSON Lines."""
    opened = shared.open_ledger(setup, url)
    shared.print_lines(opened.export(tenant_id=shared.chosen_tenant(setup), **_only(user)))


@ledger.command()
@_user_option
@click.option("--yes", is_flag=True, help="Do not ask.")
@shared.ledger_option
@ciel_cli.pass_setup(tools=False)
def erase(setup: Setup, user: str | None, yes: bool, url: str | None) -> None:
    """Delete all that is stored for a tenant or one user, and revoke their tokens."""
    if setup.tenant_id is None and user is None:
        raise click.UsageError("Say whose records to erase, with --tenant ID or --user NAME.")
    opened, tenant_id = shared.open_ledger(setup, url), shared.chosen_tenant(setup)
    owners = {"user": user, "tenant": tenant_id}
    whose = " of ".join(f"the {kind} {name!r}" for kind, name in owners.items() if name is not None)
    what = "conversations, runs, approvals, connections, usage and audit trail"
    question = f"Erase the {what} of {whose} in {opened!r}?"
    if not yes and not click.confirm(question, err=True):
        raise click.ClickException("Nothing was erased.")
    count = 0
    try:
        count += Connections(opened, setup.config).disconnect_all(
            tenant_id=tenant_id, **_only(user)
        )
    except ciel.ConfigError as error:  # A lost key must not keep anybody's data from being erased.
        ciel_cli.print_text(f"Tokens are deleted without being revoked. {error}", err=True)
    count += opened.erase(tenant_id=tenant_id, **_only(user))
    ciel_cli.print_text(f"Records deleted: {count}")


def _only(user: str | None) -> dict[str, str]:
    """To the ledger, `user=None` would mean only the records that have no user."""
    return {} if user is None else {"user": user}


def _row(record: AuditRecord) -> tuple[object, ...]:
    outcome = f"{record.outcome} (replayed)" if record.replayed else record.outcome
    requested = record.requested_arguments
    versions = [record.arguments] if requested is None else [requested, record.arguments]
    call = shared.call_text(record.tool, *versions)
    time = shared.local_time(record.at)
    return time, record.tenant_id, record.user, outcome, record.approver, call
