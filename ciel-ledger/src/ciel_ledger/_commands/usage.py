"""`ciel usage`."""

from __future__ import annotations

import csv
import io
import re
from typing import Any

import click

import ciel_cli
from ciel_cli import Setup
from ciel_ledger._commands import shared
from ciel_ledger._values import UsageTotal

_HEADERS = {
    "requests": "REQUESTS",
    "input_tokens": "INPUT",
    "cached_tokens": "CACHE READ",
    "cache_write_tokens": "CACHE WRITE",
    "output_tokens": "OUTPUT",
    "reasoning_tokens": "REASONING",
}
_CSV_COLUMNS = (*_HEADERS, "total_tokens", "unpriced_requests", "cost")
# A spreadsheet may split at a semicolon or a comma whatever the quotes say, and may trim spaces.
_BEFORE_FORMULA = re.compile('(?:^|(?<=[,;]))(?=[ "]*[-=+@\uff0d\uff1d\uff0b\uff20])')


@click.command()
@shared.all_tenants_option
@click.option("--by", type=click.Choice(["day", "user", "model"]), help="Give a row for each.")
@click.option("--user", help="Only this user's requests.")
@shared.period_options(utc=True)
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@shared.json_option
@shared.ledger_option
@ciel_cli.pass_setup(tools=False)
def usage(
    setup: Setup,
    all_tenants: bool,
    by: Any,
    as_csv: bool,
    as_json: bool,
    url: str | None,
    **filters: Any,
) -> None:
    """Add up model requests, their tokens and their cost. Days and times are UTC."""
    if as_csv and as_json:
        raise click.UsageError("Give --csv or --json, not both.")
    ledger = shared.open_ledger(setup, url)
    totals = ledger.usage(tenant_id=shared.chosen_tenants(setup, all_tenants), by=by, **filters)
    if as_json:
        ciel_cli.print_json([total.to_dict() for total in totals])
    elif as_csv:
        _print_csv(totals, [by, *_CSV_COLUMNS] if by else [*_CSV_COLUMNS])
    elif any(total.requests for total in totals):
        _print_table(totals, by)
    else:
        ciel_cli.print_text("No model request matches.", err=True)


def _print_table(totals: list[UsageTotal], by: str | None) -> None:
    rows = [
        [
            *([getattr(total, by)] if by else []),
            *[f"{getattr(total, name):,}" for name in _HEADERS],
            shared.dollars(total.cost),
        ]
        for total in totals
    ]
    ciel_cli.print_table([*([by.upper()] if by else []), *_HEADERS.values(), "COST"], rows)
    if unpriced := sum(total.unpriced_requests for total in totals):
        ciel_cli.print_text(
            f"Requests without a price, which the cost leaves out: {unpriced:,}. "
            "The config's [prices] can give one.",
            err=True,
        )


def _print_csv(totals: list[UsageTotal], columns: list[str]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for total in totals:
        data = total.to_dict()
        writer.writerow([_cell(data[name]) for name in columns])
    click.echo(text.getvalue(), nl=False)


def _cell(value: object) -> str:
    """Return text that neither a spreadsheet nor a terminal acts on."""
    return "" if value is None else _BEFORE_FORMULA.sub("'", shared.printable(str(value)))
