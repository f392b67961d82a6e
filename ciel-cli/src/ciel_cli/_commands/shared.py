"""Options and look-ups that several commands use."""

from __future__ import annotations

import difflib

import click

import ciel
from ciel.runtime import Tool
from ciel_cli._setup import Setup

NO_TOOLS = "No tools are enabled. Pass --toolset NAME or --tools FILE.py, or run `ciel init`."

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
user_option = click.option("--user", metavar="NAME", help="The user, for a tool's context.")
session_option = click.option(
    "--session", "session_id", metavar="ID", help="The session, for a tool's context."
)


def find_tool(tools: list[Tool], name: str) -> Tool:
    for tool in tools:
        if name in (tool.name, tool.spec.wire_name):
            return tool
    nearest = difflib.get_close_matches(name[:200], [tool.name for tool in tools], n=1)
    mend = f"Did you mean {nearest[0]!r}?" if nearest else "`ciel tools` lists them."
    raise ciel.ConfigError(f"There is no tool {name!r}. {mend if tools else NO_TOOLS}")


def complete_tool(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Unlike `--tools` files, which a Tab must not run, installed toolsets are imported."""
    given = context.params
    setup = Setup(config_path=given.get("config_path"), toolsets=given.get("toolsets") or ())
    try:
        specs = setup.toolbox().specs(tenant_id=given.get("tenant_id"))
    except ciel.CielError:
        return []
    return [spec.wire_name for spec in specs if spec.wire_name.startswith(typed)]
