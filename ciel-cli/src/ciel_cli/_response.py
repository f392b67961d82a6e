"""Showing how a call or a run ended."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterable
from datetime import timedelta

import ciel
from ciel.runtime import PendingCall
from ciel_cli import _exits
from ciel_cli._faults import show_faults
from ciel_cli._output import as_json, columns, note, one_line, print_json, print_text
from ciel_cli._setup import options_given

WAITING_KINDS = ("approval_pending", "result_pending")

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
    elif result.error_kind in WAITING_KINDS:  # Its text is meant for the model.
        note(indent + one_line(f"… {result.name} waits ({result.error_kind})", width), fg="yellow")
    else:
        line = f"✗ {result.name} ({result.error_kind}): {result.error}"
        note(indent + one_line(line, 3 * width), fg="yellow")


def show_pending(calls: Iterable[PendingCall]) -> None:
    for call in calls:
        line = f"  {call.id}  {one_line(call.tool)} {as_json(dict(call.arguments))}"
        note(f"{line}  (its result; {as_json(call.data)})" if call.kind == "result" else line)


def show_ending(response: ciel.AgentResponse) -> None:
    if response.status == "waiting":
        if not response.pending:
            reason, advice = ".", "Try again later"
        elif all(call.kind == "approval" for call in response.pending):
            reason, advice = " for approval of:", "Decide with `ciel approvals`, then"
        else:
            reason, advice = " for:", "Supply a result with `ciel approvals complete`, then"
        note(f"Run {response.run_id} is waiting{reason}")
        show_pending(response.pending)
        note(f"{advice}: {_resume_command(response)}")
    elif response.status in _ENDINGS:
        note(_ENDINGS[response.status], fg="yellow")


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


def _resume_command(response: ciel.AgentResponse) -> str:
    return shlex.join(["ciel", "resume", response.run_id, *options_given()])
