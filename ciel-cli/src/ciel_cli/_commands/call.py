"""`ciel call`."""

from __future__ import annotations

import re
from typing import Any

import click

import ciel
from ciel.events import CallProgress
from ciel.runtime import ToolCall, pending_calls
from ciel_cli import _exits
from ciel_cli._commands.shared import (
    CallerOptions,
    complete_tool,
    find_tool,
    json_option,
    pass_caller,
    session_option,
)
from ciel_cli._faults import read_faults, show_faults
from ciel_cli._input import read_stdin
from ciel_cli._live import LiveOutput
from ciel_cli._output import as_json, note, print_json, print_text
from ciel_cli._response import show_concerns, show_pending, sign_in_advice
from ciel_cli._setup import Setup, pass_setup

_EXIT_CODES: dict[str | None, int] = {
    None: _exits.OK,
    "unknown_tool": _exits.MISTAKE,
    "invalid_arguments": _exits.MISTAKE,
}
_AWAITED = {"approval": "approval", "sign_in": "a sign-in", "result": "its result"}


@click.command()
@click.argument("name", metavar="TOOL", shell_complete=complete_tool)
@click.argument("words", metavar="[JSON | KEY=VALUE...]", nargs=-1)
@pass_setup()
@pass_caller
@session_option
@click.option("--idempotency-key", metavar="KEY", help="Marks a repeat of an earlier call.")
@json_option
def call(
    setup: Setup,
    caller: CallerOptions,
    name: str,
    words: tuple[str, ...],
    as_json: bool,
    **context: Any,
) -> None:
    """Call a tool, through every guard that a model's call meets.

    A value is text, or JSON where the parameter takes no text. `-` reads the JSON from stdin.

    \b
      ciel call forecast city=Lima days=3
      ciel call forecast '{"city": "Lima", "days": 3}'
    """
    arguments = _arguments(words)
    live = LiveOutput()
    toolbox = setup.toolbox(approver=live.approver)
    show_faults(faults := read_faults(toolbox, setup.tenant_id))
    if not as_json:
        find_tool(toolbox.tools(**caller), name, faults)

    def on_progress(done: float, total: float | None, message: str | None) -> None:
        live.emit(CallProgress(ToolCall("", name), done, total, message))

    result = live.follow(
        toolbox.acall(name, arguments, on_progress=on_progress, **caller, **context)
    )
    if as_json:
        print_json(result.to_dict())
    else:
        _print(result)
    if faults and result.error_kind == "unknown_tool":  # The name may be right.
        raise click.exceptions.Exit(_exits.FAILED)
    if pending_calls(result):
        raise click.exceptions.Exit(_exits.WAITING)
    raise click.exceptions.Exit(_EXIT_CODES.get(result.error_kind, _exits.FAILED))


def _arguments(words: tuple[str, ...]) -> str | dict[str, str]:
    """Return JSON text or pairs. The core decodes either by the tool's schema, as for a model."""
    if words == ("-",):
        return read_stdin()
    if len(words) == 1 and re.match(r"\s*[{\[]", words[0]):
        return words[0]
    pairs: dict[str, str] = {}
    for word in words:
        key, has_value, value = word.partition("=")
        if not (key and has_value) or key.startswith("{"):
            raise click.UsageError(
                f"{word!r:.100} is not KEY=VALUE. Put quotes around JSON and around a value "
                "with spaces: city='New York'."
            )
        if key in pairs:
            raise click.UsageError(f"""{key!r} is given twice. Write a list as '["a", "b"]'.""")
        pairs[key] = value
    return pairs


def _print(result: ciel.ToolResult) -> None:
    if (pending := pending_calls(result)) and result.metadata.get("pending"):
        note("The tool has not finished. It waits for:", fg="yellow")
        show_pending(pending)
    elif pending:
        [own] = pending
        note(f"The call is waiting for {_AWAITED[own.kind]}. Its id is {own.id}.", fg="yellow")
        show_concerns(own.concerns)
        if own.kind == "result" and own.data is not None:
            note(f"  {as_json(own.data)}")
    elif result.error is not None:
        note(result.text, fg="red")
    else:
        print_text(result.text.removesuffix("\n"))
    for line in sign_in_advice(pending):
        note(line)
    if result.media:
        note(f"With --json, the result includes {', '.join(map(str, result.media))}.", dim=True)
