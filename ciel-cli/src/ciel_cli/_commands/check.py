"""`ciel check`."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator

import attrs
import click

import ciel
from ciel.runtime import Tool, installed, load_toolset
from ciel_cli import _exits
from ciel_cli._check.definitions import check_toolset
from ciel_cli._check.finding import Finding
from ciel_cli._check.imports import check_import
from ciel_cli._check.isolating import IsolatingSetup
from ciel_cli._check.machine import check_sandboxes
from ciel_cli._check.tenants import ConfigCheck, findings_of
from ciel_cli._commands.shared import json_option
from ciel_cli._output import one_line, print_json, wrapped
from ciel_cli._setup import Setup, complete_toolset, pass_setup

_COLOURS = {"ok": "green", "warning": "yellow", "error": "red"}
_MARGIN = " " * len("warning ")


@click.command()
@click.argument("name", metavar="[TOOLSET]", required=False, shell_complete=complete_toolset)
@pass_setup()
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--isolated", is_flag=True, help="Run TOOLSET in a sandbox, and never import it.")
@json_option
def check(setup: Setup, name: str | None, strict: bool, isolated: bool, as_json: bool) -> None:
    """Lint toolsets, each tenant's config, and this machine.

    Without TOOLSET, all that are enabled are linted, with every tool whatever its roles. No tool
    runs and no model is asked.
    """
    if isolated and not name:
        raise click.UsageError("--isolated needs the name of a toolset.")
    if isolated and name:
        setup = IsolatingSetup(**attrs.asdict(setup, recurse=False), isolate=name)
    with contextlib.redirect_stdout(sys.stderr):
        config = ConfigCheck(setup)
        findings = list(config.findings())
        findings += _lint_named(name, config, setup) if name else _lint(config.tools)
        findings += check_sandboxes(config.sandboxes)

    counts = Counter(finding.level for finding in findings)
    if as_json:
        print_json([attrs.asdict(finding) for finding in findings])
    else:
        for finding in findings:
            _print(finding)
        click.echo(f"\nErrors: {counts['error']}. Warnings: {counts['warning']}.")
    if counts["error"] or (strict and counts["warning"]):
        raise click.exceptions.Exit(_exits.FAILED)


def _lint(tools: Iterable[Tool]) -> Iterator[Finding]:
    groups: dict[ciel.Toolset | None, dict[str, Tool]] = {}
    for tool in tools:
        groups.setdefault(tool.toolset, {})[tool.name] = tool
    packaged = {entry.name for entry in installed()}
    for toolset, by_name in groups.items():
        yield from check_toolset(toolset, list(by_name.values()))
        if toolset and toolset.name in packaged and not toolset.isolated:
            yield from check_import(toolset.name)


def _lint_named(name: str, config: ConfigCheck, setup: Setup) -> Iterator[Finding]:
    if not config.is_readable and _may_isolate(setup):
        return  # The config's mistake is reported already.
    is_isolated = config.is_readable and name in setup.config.isolated
    enabled = [tool for tool in config.tools if tool.toolset and tool.toolset.name == name]
    is_installed = name in {entry.name for entry in installed()}
    if (is_isolated or not is_installed) and (enabled or name in config.faulty):
        yield from _lint(enabled)
        return
    if is_isolated:  # No tenant has it, so it is enabled for this check.
        extended = ConfigCheck(attrs.evolve(setup, toolsets=(*setup.toolsets, name)))
        yield from (found for found in extended.findings() if found.level == "error")
        yield from _lint(t for t in extended.tools if t.toolset and t.toolset.name == name)
        return
    try:
        toolset = load_toolset(name)
    except ciel.CielError as error:
        yield from findings_of(f"toolset {name}", error)
    else:
        yield from check_toolset(toolset, toolset.tools)
        yield from check_import(name)


def _may_isolate(setup: Setup) -> bool:
    try:
        return "isolation" in setup.config.plugins
    except ciel.CielError:
        return True


def _print(finding: Finding) -> None:
    level = click.style(finding.level.ljust(len(_MARGIN)), fg=_COLOURS[finding.level])
    message = wrapped(f"{one_line(finding.subject)}: {finding.message}", _MARGIN)
    click.echo(level + message.removeprefix(_MARGIN))
    if finding.mend:
        click.secho(wrapped(f"→ {finding.mend}", _MARGIN), dim=True)
