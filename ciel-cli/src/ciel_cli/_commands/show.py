"""`ciel show`."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import click
import pydantic

import ciel
from ciel_cli import _output
from ciel_cli._commands.listing import describe
from ciel_cli._commands.shared import complete_tool, find_tool, json_option
from ciel_cli._output import harmless, note, one_line, print_json, wrapped
from ciel_cli._setup import Setup, pass_setup

_MASK = "**********"


@click.command()
@click.argument("name", metavar="TOOL", shell_complete=complete_tool)
@pass_setup()
@json_option
def show(setup: Setup, name: str, as_json: bool) -> None:
    """Show a tool's schema, options and settings."""
    toolbox = setup.toolbox()
    tool = find_tool(toolbox.tools(tenant_id=setup.tenant_id), name)
    about = describe(tool) | {"returns": tool.output_schema, "settings": None}
    fault = None
    if tool.toolset and tool.toolset.settings:
        try:
            about["settings"] = _masked(
                toolbox.settings(tool.toolset.name, tenant_id=setup.tenant_id)
            )
        except ciel.ConfigError as error:
            fault = str(error)
    if as_json:
        print_json(about | {"settings_error": fault})
    else:
        _print(about)
        if fault:
            note(f"\nThe tool cannot run until its settings are mended:\n{fault}", fg="yellow")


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
            click.echo(textwrap.indent(harmless(body), "  "))


def _schema(schema: Mapping[str, Any] | None) -> str:
    return "" if schema is None else _output.as_json(schema, indent=2)


def _pairs(values: Mapping[str, Any]) -> str:
    return "\n".join(f"{key} = {_output.as_json(value)}" for key, value in values.items())


def _masked(settings: ciel.Settings) -> Any:
    """The settings as JSON data. A secret is also hidden where another value repeats it."""
    secrets = sorted(filter(None, _secrets_in(settings)), key=len, reverse=True)

    def mask(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: mask(item) for key, item in value.items()}
        if isinstance(value, list):
            return [mask(item) for item in value]
        for secret in secrets if isinstance(value, str) else ():
            value = value.replace(secret, _MASK)
        return value

    return mask(settings.model_dump(mode="json", by_alias=True, fallback=str))


def _secrets_in(value: object) -> Iterator[str]:
    if isinstance(value, pydantic.SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, pydantic.BaseModel | Mapping):
        yield from _secrets_in(list(dict(value).values()))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _secrets_in(item)
