"""What the workflow and its activities send each other.

These names and fields are a stored format, because runs under way replay against them. They hold
ids and numbers, never a prompt, an argument, a result or the text of an error.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

STEP, CALLS, WITHDRAW = "ciel.step", "ciel.calls", "ciel.withdraw"
WAKE = "ciel.wake"

BATCHES_PER_QUEUE = 8
APPROVAL_POLL_SECONDS = 3600


@dataclass(frozen=True)
class Delay:
    """How long a run has been held up, which decides its next pause and when it gives up.

    Attributes:
        call_seconds: For how long calls of this turn could not be made.
        ledger_seconds: For how long the ledger has been failing.
    """

    turn: int = 0
    call_seconds: float = 0
    ledger_seconds: float = 0


@dataclass(frozen=True)
class Job:
    """The input of the workflow and its activities: a stored run's ids, and its settings."""

    run_id: str
    tenant_id: str | None
    attempts: int
    heartbeat_seconds: float
    poll_seconds: float
    delay: Delay = Delay()


@dataclass(frozen=True)
class Batch:
    """The open calls that one activity makes, with its task queue and its timeout."""

    turn: int
    positions: list[int]
    queue: str
    seconds: float


@dataclass(frozen=True)
class Step:
    """What comes next for the stored state of that version.

    The kinds are:

    - `ask`: Ask the model.
    - `call`: Start the `batches`.
    - `wait`: A decision, a sign-in or a result must come. Check again within `seconds`.
    - `retry`: Some calls cannot be made at the moment. Try them again after a pause.
    - `end`: The run has ended.

    Three more say that the activity could not do its work. They have no version and no turn:

    - `full`: The tenant has its share of the worker, or another run of the conversation has the
      turn. The worker signals when that has changed.
    - `limited`: A limit of `[limits]` refuses the model request for `seconds`.
    - `outage`: The ledger failed.
    """

    kind: Literal["ask", "call", "wait", "retry", "end", "full", "limited", "outage"]
    version: int = 0
    turn: int = 0
    batches: list[Batch] = field(default_factory=list)
    seconds: float = 0


def workflow_id(run_id: str) -> str:
    return f"ciel-{run_id}"
