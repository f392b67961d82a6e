"""Reading and checking `--set NAME=VALUE`. A bad edit would end the call and waste its approval."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import click

import ciel
import ciel_cli
from ciel.runtime import Tool, did_you_mean
from ciel_cli import Setup
from ciel_ledger._commands import shared
from ciel_ledger._values import Approval

_JSON_TYPES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a JSON array",
    dict: "a JSON object",
}


def read_edits(
    setup: Setup, approval: Approval, assignments: Iterable[str], *, force: bool
) -> dict[str, Any]:
    """Return the arguments to change. Unless forced, refuse those that the tool would refuse."""
    texts = _split(assignments)
    tool = _find_tool(setup, approval)
    schemas = tool.spec.parameters.get("properties", {}) if tool else {}
    edits = {
        name: _read_value(text, approval.arguments.get(name), schemas.get(name))
        for name, text in texts.items()
    }
    if force:
        return edits
    known = [*approval.arguments, *schemas]
    problem = _unknown_name(edits, known) or (
        _refusal(tool, approval.arguments, edits)
        if tool
        else _wrong_type(approval.arguments, edits)
    )
    if problem:
        check = "" if tool else "Give --tools or --toolset to check it against the tool. "
        raise ciel.ConfigError(f"{problem}\nNothing was approved. {check}--force skips the check.")
    if tool is None:
        ciel_cli.print_text(
            f"Only names and types were checked, since {approval.tool!r} is not offered here. "
            "--tools or --toolset adds it.",
            err=True,
        )
    return edits


def _split(assignments: Iterable[str]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for assignment in assignments:
        name, has_value, text = assignment.partition("=")
        if not (name and has_value):
            raise click.UsageError(f"--set takes NAME=VALUE, not {assignment!r:.100}.")
        if name in texts:
            raise click.UsageError(f"--set gives {name!r:.100} twice.")
        texts[name] = text
    return texts


def _find_tool(setup: Setup, approval: Approval) -> Tool | None:
    try:
        tools = setup.toolbox().all_tools(tenant_id=approval.tenant_id)
    except ciel.CielError:
        if setup.tool_files or setup.toolsets:
            raise
        return None  # An approver's machine need not have the config's toolsets.
    return next((tool for tool in tools if tool.name == approval.tool), None)


def _read_value(text: str, current: object, schema: object) -> Any:
    """A value stays text where the parameter takes text, so that `zip=10115` is no number."""
    if text == "null" and _takes("null", schema):
        return None
    if isinstance(current, str) or (current is None and _takes("string", schema)):
        return text
    with contextlib.suppress(ValueError):
        return shared.read_json(text)
    return text


def _takes(kind: str, schema: object) -> bool:
    if not isinstance(schema, Mapping):
        return False
    return kind in schema.get("type", ()) or any(
        _takes(kind, each) for each in schema.get("anyOf", ())
    )


def _unknown_name(edits: Mapping[str, Any], known: list[str]) -> str | None:
    for name in edits:
        if name not in known:
            hint = did_you_mean(name, set(known), or_list=True)
            return f"The call has no argument {name!r:.100}.{hint}"
    return None


def _refusal(tool: Tool, requested: Mapping[str, Any], edits: Mapping[str, Any]) -> str | None:
    def problem(arguments: Mapping[str, Any]) -> str | None:
        try:
            tool.validate(arguments)
        except ValueError as error:
            return str(error)
        return None

    # The ledger shows secrets masked, and the mask may be what the tool refuses.
    found = problem({**requested, **edits})
    return None if found == problem(requested) else found


def _wrong_type(requested: Mapping[str, Any], edits: Mapping[str, Any]) -> str | None:
    for name, value in edits.items():
        old, new = type(requested[name]), type(value)
        if old in _JSON_TYPES and new is not old and (old, new) != (float, int):
            return f"{name} was {_JSON_TYPES[old]}, and {shared.exactly(value):.100} is not."
    return None
