"""Options and look-ups that several commands use."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import click

import ciel
from ciel.runtime import Tool, did_you_mean
from ciel_cli._setup import Setup

# The text is the same whether or not roles hide any tool.
NO_TOOLS = (
    "No tools are enabled for this caller. "
    "Pass --toolset NAME, --tools FILE.py or --role NAME, or run `ciel init`."
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
session_option = click.option(
    "--session", "session_id", metavar="ID", help="The session that this belongs to."
)
_user_option = click.option("--user", metavar="NAME", help="The user to act for.")
_role_option = click.option(
    "--role", "roles", metavar="NAME", multiple=True, help="A role of that user. Repeatable."
)


class CallerOptions(TypedDict):
    """Who is calling, as the keyword arguments that a toolbox or an agent takes."""

    tenant_id: str | None
    user: str | None
    roles: tuple[str, ...]


def pass_caller(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add `--user` and `--role` below `pass_setup`, and pass `CallerOptions` after the `Setup`."""

    @functools.wraps(command)
    def with_caller(setup: Setup, user: str | None, roles: tuple[str, ...], **options: Any) -> Any:
        caller = CallerOptions(tenant_id=setup.tenant_id, user=user, roles=roles)
        return command(setup, caller, **options)

    return _user_option(_role_option(with_caller))


def find_tool(tools: list[Tool], name: str, faults: Mapping[str, str]) -> Tool:
    """Return the tool of this name among a caller's tools, or raise an error with a suggestion."""
    for tool in tools:
        if name in (tool.name, tool.spec.wire_name):
            return tool
    problem = f"There is no tool {name!r}."
    hint = did_you_mean(name, [tool.name for tool in tools])
    if faults:  # The name may be right, so this does not count as a mistake in the command line.
        raise ciel.CielError(f"{problem}{hint} Some tools are out of reach at the moment.")
    advice = "`ciel tools` lists them." if tools else NO_TOOLS
    raise ciel.ConfigError(problem + (hint or f" {advice}"))


def complete_tool(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Complete a tool's name. It imports installed toolsets, but runs no `--tools` file."""
    given = context.params
    setup = Setup(config_path=given.get("config_path"), toolsets=given.get("toolsets") or ())
    # Without a handler, logging would print a toolset's fault into the line being typed.
    logging.getLogger("ciel").addHandler(logging.NullHandler())
    try:
        specs = setup.toolbox().specs(
            tenant_id=given.get("tenant_id"), user=given.get("user"), roles=given.get("roles")
        )
    except ciel.CielError:
        return []
    return [spec.wire_name for spec in specs if spec.wire_name.startswith(typed)]
