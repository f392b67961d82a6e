"""`ciel show`."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

import click

import ciel
from ciel.runtime import Secrets
from ciel_cli import _output
from ciel_cli._commands.listing import describe
from ciel_cli._commands.shared import (
    CallerOptions,
    complete_tool,
    find_tool,
    json_option,
    pass_caller,
)
from ciel_cli._faults import read_faults, show_faults
from ciel_cli._output import escape_controls, note, one_line, print_json, wrapped
from ciel_cli._setup import Setup, pass_setup


@click.command()
@click.argument("name", metavar="TOOL", shell_complete=complete_tool)
@pass_setup()
@pass_caller
@json_option
def show(setup: Setup, caller: CallerOptions, name: str, as_json: bool) -> None:
    """Show a tool's schema, options and settings."""
    toolbox = setup.toolbox()
    show_faults(faults := read_faults(toolbox, setup.tenant_id))
    tool = find_tool(toolbox.tools(**caller), name, faults)
    about: dict[str, Any] = describe(tool) | {"returns": tool.output_schema, "settings": None}
    about["options"] |= {
        "roles": None if tool.roles is None else sorted(tool.roles),
        "available": "depends" if tool.available else True,
        "serial": tool.serial,
    }
    problem = None
    if tool.toolset and tool.toolset.settings:
        try:
            settings = toolbox.settings(tool.toolset.name, tenant_id=setup.tenant_id)
        except ciel.ConfigError as error:
            problem = str(error)
        else:
            values = settings.model_dump(mode="json", by_alias=True, fallback=str)
            if tool.toolset.isolated:  # Only its worker knows which of them are secret.
                values |= dict.fromkeys(settings.model_extra or (), "[hidden]")
            about["settings"] = _masked(values, Secrets(settings))
    if as_json:
        print_json(about | {"settings_error": problem})
    else:
        _print(about)
        if problem:
            note(f"\nThe tool cannot run until its settings are fixed:\n{problem}", fg="yellow")


def _print(about: dict[str, Any]) -> None:
    click.secho(one_line(about["name"]), bold=True)
    click.echo(wrapped(about["description"] or "(no description)", "  "))
    sections = {
        "Parameters": _schema(about["parameters"]),
        "Returns": _schema(about["returns"]),
        "Options": _pairs(about["options"]),
        f"Settings, from [settings.{about['toolset']}]": _pairs(about["settings"] or {}),
    }
    for title, body in sections.items():
        if body:
            click.secho(f"\n{title}", bold=True)
            click.echo(textwrap.indent(escape_controls(body), "  "))


def _schema(schema: Mapping[str, Any] | None) -> str:
    return "" if schema is None else _output.as_json(schema, indent=2)


def _pairs(values: Mapping[str, Any]) -> str:
    return "\n".join(f"{key} = {_output.as_json(value)}" for key, value in values.items())


def _masked(value: Any, secrets: Secrets) -> Any:
    """Return JSON data without the secrets, which a plain setting such as a URL may repeat."""
    if isinstance(value, dict):
        return {secrets.mask(key): _masked(item, secrets) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, secrets) for item in value]
    return secrets.mask(value) if isinstance(value, str) else value
