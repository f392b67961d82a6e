"""Finding the ledger that a command is about, and showing what it holds."""

from __future__ import annotations

import contextlib
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

import ciel
from ciel_cli import Setup
from ciel_ledger import _engines
from ciel_ledger._durations import read_duration
from ciel_ledger._ledger import Ledger
from ciel_ledger._plugin import configured
from ciel_ledger._values import ALL_TENANTS, Approval, Tenants

ledger_option = click.option(
    "--ledger", "url", metavar="URL", help="The ledger, if it is not the config's."
)
all_tenants_option = click.option("--all-tenants", is_flag=True, help="Across all tenants.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")

NO_LEDGER = (
    'No ledger is chosen. Add plugins = ["ledger"] to ciel.toml, or pass its URL, as in: '
    "--ledger sqlite:///ciel.db"
)


def period_options(*, utc: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Add `--since` and `--until`. A time without a zone is local, unless `utc` is set."""

    def read(text: str) -> datetime:
        with contextlib.suppress(ValueError, OverflowError):
            return datetime.now(UTC) - read_duration(text)
        with contextlib.suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(text.strip())
            return (time.replace(tzinfo=UTC) if utc and not time.tzinfo else time).astimezone(UTC)
        raise ValueError(
            f"expected an age such as 12h, or a time such as 2026-03-01T09:30: {text!r}"
        )

    since = click.option(
        "--since", type=read, metavar="WHEN", help="An age (12h, 7d), or an ISO time."
    )
    until = click.option("--until", type=read, metavar="WHEN", help="Likewise, but exclusive.")
    return lambda command: since(until(command))


def read_json(text: str) -> Any:
    """Read strict JSON, or raise `ValueError`."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"{number:.20} is no finite number")
        return value

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


@contextlib.contextmanager
def refusing_bad_values() -> Iterator[None]:
    """Show the ledger's `ValueError` as a mistake in the command line."""
    try:
        yield
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def open_ledger(setup: Setup, url: str | None) -> Ledger:
    """The ledger of `--ledger` or of the config, without importing any tool."""
    if url is None and "ledger" not in setup.config.plugins:
        raise ciel.ConfigError(NO_LEDGER)
    in_config, options = configured(setup.config)
    chosen = in_config if url is None else _engines.read_url(url, Path.cwd())
    # A mistyped path must not look like an empty inbox.
    if url and chosen.drivername == "sqlite" and not Path(chosen.database or "").exists():
        raise ciel.ConfigError(f"There is no ledger at {chosen.database}. Check --ledger.")
    return click.get_current_context().with_resource(Ledger(chosen, **options))


def chosen_tenant(setup: Setup) -> str | None:
    if setup.tenant_id is None and setup.config.tenants:
        raise ciel.TenantRequired
    return setup.tenant_id


def chosen_tenants(setup: Setup, all_tenants: bool) -> Tenants:
    if all_tenants and setup.tenant_id is not None:
        raise click.UsageError("Give --tenant or --all-tenants, not both.")
    if not all_tenants and setup.tenant_id is None and setup.config.tenants:
        raise click.UsageError("Tenants are declared, so give --tenant ID or --all-tenants.")
    return ALL_TENANTS if all_tenants else setup.tenant_id


def printable(text: str) -> str:
    """Spell out each character that cannot be seen, as JSON does."""
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def exactly(value: Any) -> str:
    """JSON in which a person can see every character that they approve."""
    text = printable(json.dumps(value, ensure_ascii=False, default=dict))
    return re.sub("(?<= ) ", r"\\u0020", text)  # A table would make one space of many.


def call_text(
    tool: str, requested: Mapping[str, Any], edited: Mapping[str, Any] | None = None
) -> str:
    """Return a call as it runs and, if an approver has edited it, as it was requested."""
    if edited is None:
        return f"{tool} {exactly(requested)}"
    return f"{tool} {exactly(edited)} (edited from {exactly(requested)})"


def describe(approval: Approval) -> str:
    """Return the call of an entry in the inbox. A warning comes first, where it is not missed."""
    call = call_text(approval.tool, approval.arguments)
    if approval.kind == "result":
        return f"(waits for its result) {call} gave {exactly(approval.data)}"
    if approval.kind == "sign_in":
        return f"(waits for a sign-in to {exactly(approval.data['connection'])}) {call}"
    warnings = [f"same call as {approval.repeats}"] if approval.repeats else []
    warnings += [f"concern: {printable(concern)}" for concern in approval.concerns]
    return "".join(f"({warning}) " for warning in warnings) + call


def dollars(cost: Decimal | None) -> str | None:
    """Round a cost for people. Six places show even one short request."""
    return None if cost is None else f"${cost:,.6f}"


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def print_lines(items: Iterable[Mapping[str, Any]]) -> None:
    """JSON Lines in ASCII, so that no character can act on a terminal or split a line."""
    for item in items:
        click.echo(json.dumps(item))
