"""`ciel runs`."""

from __future__ import annotations

import shutil
import sys
import textwrap
from collections.abc import Iterable
from typing import Any, get_args

import click

import ciel
import ciel_cli
from ciel.runtime import ChatMessage, run_sync
from ciel_cli import Setup
from ciel_ledger._commands import shared
from ciel_ledger._ledger import Ledger
from ciel_ledger._values import Run, RunStatus

_STATUSES = get_args(RunStatus)
_DEFAULT_LIMIT = 50
_PROMPT_CHARS = 60
_TABLE_COLUMNS = 160


@click.command()
@click.argument("run_id", required=False)
@shared.all_tenants_option
@click.option("--user", help="Only this user's runs.")
@click.option("--session", "session_id", metavar="ID", help="Only this session's runs.")
@click.option("--status", type=click.Choice(_STATUSES), metavar="NAME", help="waiting, done, …")
@shared.period_options()
@click.option("--before", metavar="RUN_ID", help="Only older runs, for the next page.")
@click.option(
    "--limit", type=click.IntRange(1, 999), metavar="N", help="The newest N; 50 by default."
)
@click.option("--transcript", is_flag=True, help="Show the stored conversation of --session.")
@shared.ledger_option
@shared.json_option
@ciel_cli.pass_setup(tools=False)
def runs(
    setup: Setup,
    run_id: str | None,
    all_tenants: bool,
    transcript: bool,
    url: str | None,
    as_json: bool,
    **filters: Any,
) -> None:
    """List runs, newest first, or show the transcript of one."""
    filters = {name: value for name, value in filters.items() if value is not None}
    ledger = shared.open_ledger(setup, url)
    if run_id is not None:
        if filters or all_tenants or transcript:
            raise click.UsageError("Give a run's id and its --tenant, or else filters, not both.")
        _show_run(ledger, run_id, shared.chosen_tenant(setup), as_json)
    elif transcript:
        if all_tenants or filters.keys() - {"user"} != {"session_id"}:
            raise click.UsageError(
                "--transcript needs --session, and takes only --tenant and --user."
            )
        _show_conversation(ledger, shared.chosen_tenant(setup), as_json, **filters)
    else:
        _list(ledger, as_json, tenant_id=shared.chosen_tenants(setup, all_tenants), **filters)


def _list(ledger: Ledger, as_json: bool, limit: int = _DEFAULT_LIMIT, **filters: Any) -> None:
    with shared.refusing_bad_values():
        found = ledger.runs(limit=limit + 1, **filters)
    if as_json:
        ciel_cli.print_json([run.to_dict() for run in found[:limit]])
    elif found:
        _print_table(found[:limit])
    else:
        ciel_cli.print_text("No run matches.", err=True)
    if len(found) > limit:
        ciel_cli.print_text(f"There are more: --before {found[limit - 1].run_id}", err=True)


def _print_table(found: Iterable[Run]) -> None:
    headers = ("RUN", "STARTED", "STATUS", "TENANT", "USER", "SESSION", "TOKENS", "COST", "PROMPT")
    if not sys.stdout.isatty() or shutil.get_terminal_size().columns >= _TABLE_COLUMNS:
        ciel_cli.print_table(headers, map(_row, found))
        return
    for run in found:  # A narrow terminal would break each cell of that table into pieces.
        ciel_cli.print_text(f"{_heading(run)}\n  {shared.printable(_short_prompt(run))}\n")


def _heading(run: Run) -> str:
    about = {
        "tenant": run.tenant_id,
        "user": run.user,
        "session": run.session_id,
        "parent": run.parent_run_id,
    }
    facts = [f"{name} {shared.exactly(value)}" for name, value in about.items() if value]
    facts.append(f"{run.usage.input_tokens:,} tokens in, {run.usage.output_tokens:,} out")
    if cost := shared.dollars(run.usage.cost):
        facts.append(cost)
    return f"{run.run_id}  {shared.local_time(run.started_at)}  {run.status}\n  {', '.join(facts)}"


def _short_prompt(run: Run) -> str:
    is_long = len(run.prompt) > _PROMPT_CHARS
    return f"{run.prompt[: _PROMPT_CHARS - 1]}…" if is_long else run.prompt


def _row(run: Run) -> tuple[object, ...]:
    who = run.tenant_id, run.user, run.session_id
    spent = run.usage.total_tokens, shared.dollars(run.usage.cost)
    return (
        run.run_id,
        shared.local_time(run.started_at),
        run.status,
        *who,
        *spent,
        _short_prompt(run),
    )


def _show_run(ledger: Ledger, run_id: str, tenant_id: str | None, as_json: bool) -> None:
    run = ledger.run(run_id, tenant_id=tenant_id)
    state = run_sync(ledger.load(run_id, tenant_id=tenant_id))
    if state is None:
        raise ciel.UnknownRun(f"The run {run_id!r} has just been deleted.")
    response = state.to_response()
    waiting = ledger.pending(tenant_id=tenant_id, run_id=run_id)
    inner = ledger.runs(tenant_id=tenant_id, parent_run_id=run_id)
    if as_json:
        parts = {
            "messages": [message.to_dict() for message in response.messages],
            "pending": [approval.to_dict() for approval in waiting],
            "sub_agent_runs": [each.to_dict() for each in inner],
        }
        ciel_cli.print_json(run.to_dict() | parts)
        return
    ciel_cli.print_text(_heading(run))
    for message in response.messages:
        _print_message(message)
    if waiting:
        ciel_cli.print_text("\nIn the inbox:")
        for approval in waiting:
            ciel_cli.print_text(f"  {approval.id}  {shared.describe(approval)}")
    if inner:
        ciel_cli.print_text("\nSub-agents:")
        _print_table(inner)


def _show_conversation(
    ledger: Ledger, tenant_id: str | None, as_json: bool, session_id: str, user: str | None = None
) -> None:
    messages = ledger.messages(session_id, tenant_id=tenant_id, user=user)
    if not messages:
        whose = "without a user" if user is None else f"of {user!r}"
        raise ciel.CielError(
            f"No conversation {whose} is stored as {session_id!r}. Check --tenant and --user."
        )
    if as_json:
        ciel_cli.print_json([message.to_dict() for message in messages])
        return
    for message in messages:
        _print_message(message)


def _print_message(message: ChatMessage) -> None:
    """Every line of the content is indented, so that no text can pose as another speaker."""
    speaker: str = "ciel" if message.extra.get("from_ciel") else message.role
    if message.role == "tool":
        speaker = f"tool {shared.exactly(message.name)}{' (error)' if message.is_error else ''}"
    ciel_cli.print_text(f"\n{speaker}:")
    if message.content:
        ciel_cli.print_text(textwrap.indent(message.content, "  | ", lambda _: True))
    for media in message.media:
        ciel_cli.print_text(f"  attached {shared.exactly(media.mime_type)}")
    for call in message.tool_calls:
        ciel_cli.print_text(f"  → {call.name} {shared.exactly(call.arguments)}")
