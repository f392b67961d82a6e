"""Showing how a call or a run ended."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterable
from datetime import timedelta

import click

import ciel
from ciel.runtime import PendingCall, pending_calls
from ciel_cli import _exits
from ciel_cli._faults import show_faults
from ciel_cli._output import as_json, columns, note, one_line, print_json, print_text
from ciel_cli._setup import options_given

_HOW_TO_ANSWER = {
    "approval": "decide with `ciel approvals`",
    "result": "supply a result with `ciel approvals complete`",
}
_ENDINGS = {
    "max_turns": "Stopped: the model was still calling tools at the limit of turns.",
    "truncated": "Stopped: the reply was cut off at the model's token limit.",
    "refused": "Stopped: the model refused.",
    "interrupted": "The run was interrupted.",
}


def print_response(response: ciel.AgentResponse, *, as_json: bool = False) -> None:
    """Print a run's answer; and to stderr its faults, its results and why it waits or stopped.

    With `as_json`, print one object instead, the same as `ciel run --json` does.
    """
    if as_json:
        print_json({key: value for key, value in response.to_dict().items() if key != "messages"})
        return
    show_faults(response.faults)
    for result in response.tool_results:
        show_result(result)
    if response.text:
        print_text(response.text)
    show_ending(response)


def exit_code(response: ciel.AgentResponse) -> int:
    """What a command exits with after a run: 0 if it is done, 3 if it waits, or else 1."""
    return {"done": _exits.OK, "waiting": _exits.WAITING}.get(response.status, _exits.FAILED)


def show_result(result: ciel.ToolResult, indent: str = "") -> None:
    width = columns() - len(indent)
    if result.error is None:
        media = "".join(f"[{item.mime_type}] " for item in result.media)
        note(indent + one_line(f"← {result.name}: {media}{result.text}", width), dim=True)
    elif pending_calls(result):  # Its text is meant for the model.
        note(indent + one_line(f"… {result.name} waits ({result.error_kind})", width), fg="yellow")
    else:
        line = f"✗ {result.name} ({result.error_kind}): {result.error}"
        note(indent + one_line(line, 3 * width), fg="yellow")


def show_pending(calls: Iterable[PendingCall]) -> None:
    for call in calls:
        line = f"  {call.id}  {one_line(call.tool)} {as_json(dict(call.arguments))}"
        if call.kind == "result":
            line += f"  (its result; {as_json(call.data)})"
        elif call.kind == "sign_in":
            line += f"  (a sign-in to {one_line(call.data['connection'])})"
        note(line)
        show_concerns(call.concerns, "    ")


def show_concerns(concerns: Iterable[str], indent: str = "  ") -> None:
    """Show each concern whole and on one line, so that a value in it cannot pose as another."""
    for concern in concerns:
        note(f"{indent}! {one_line(concern)}", fg="yellow")


def sign_in_advice(calls: Iterable[PendingCall], user: str | None = None) -> list[str]:
    """Say how to sign in, once for each connection that these calls wait for."""
    names = dict.fromkeys(call.data["connection"] for call in calls if call.kind == "sign_in")
    return [f"Sign in with: {_connect_command(name, user)}" for name in names]


def show_ending(response: ciel.AgentResponse, user: str | None = None) -> None:
    if response.status == "waiting":
        _show_waiting(response, user)
    elif response.status in _ENDINGS:
        note(_ENDINGS[response.status], fg="yellow")


def _show_waiting(response: ciel.AgentResponse, user: str | None) -> None:
    kinds = {call.kind for call in response.pending}
    reason = " for approval of:" if kinds == {"approval"} else " for:" if kinds else "."
    note(f"Run {response.run_id} is waiting{reason}")
    show_pending(response.pending)
    for line in sign_in_advice(response.pending, user):
        note(line)
    if steps := [how for kind, how in _HOW_TO_ANSWER.items() if kind in kinds]:
        advice = f"{' and '.join(steps)}, then".capitalize()
    else:
        advice = "Then" if kinds else "Try again later"
    note(f"{advice}: {_resume_command(response)}")


def show_error(error: Exception) -> None:
    message = str(error)
    if isinstance(error, ciel.TenantRequired):
        message = "Tenants are declared, so say whose call this is with --tenant ID."
    note(f"Error: {message}", fg="red")
    if isinstance(error, ciel.LimitExceeded):
        for advice in getattr(error, "__notes__", ()):
            note(advice)


def limit_advice(error: ciel.LimitExceeded, run: ciel.AgentResponse) -> str:
    """Say when and how a run that a limit has stopped can go on."""
    when = "Waiting will not help. Change the config, then"
    if error.retry_after is not None:
        when = f"Go on in {timedelta(seconds=math.ceil(error.retry_after))} with"
    return f"The run is stored. {when}: {_resume_command(run)}"


def _connect_command(name: str, user: str | None) -> str:
    """The token must be stored for the same tenant and user, in the same ledger."""
    context = click.get_current_context(silent=True)
    given = context.params if context else {}
    words = ["ciel", "connect", one_line(name)]
    for option, value in [("--config", "config_path"), ("--tenant", "tenant_id")]:
        if given.get(value):
            words += [option, str(given[value])]
    return shlex.join([*words, "--user", one_line(user or given.get("user") or "USER")])


def _resume_command(response: ciel.AgentResponse) -> str:
    return shlex.join(["ciel", "resume", response.run_id, *options_given()])
