"""Why a run has stopped, as notes in its metadata.

They are kept with the run and not in its history, since an error's text may quote a prompt.
"""

from __future__ import annotations

import time
from typing import Any

import attrs

import ciel
from ciel.runtime import RunState

_FAILURE = "ciel.failure"
_LIMIT = "ciel.limit"
_CANCELLED = "ciel.cancelled"  # It holds a turn, so it lapses if the run is resumed in process.


def has_ended(state: RunState) -> bool:
    return state.status not in (None, "waiting")


def is_cancelled(state: RunState) -> bool:
    return bool(state.info.metadata.get(_CANCELLED) == state.turn)


def is_stopped(state: RunState) -> bool:
    return is_cancelled(state) or not state.info.metadata.keys().isdisjoint((_FAILURE, _LIMIT))


def failure_of(state: RunState) -> str | None:
    return state.info.metadata.get(_FAILURE)


def limit_of(state: RunState) -> ciel.LimitExceeded | None:
    """Return the refusal that stopped a run, with the seconds that are left of its wait."""
    if (limit := state.info.metadata.get(_LIMIT)) is None:
        return None
    left = limit["until"] and max(limit["until"] - time.time(), 0)
    return ciel.LimitExceeded(limit["message"], retry_after=left)


def with_failure(state: RunState, failure: str) -> RunState | None:
    return _with_notes(state, {_FAILURE: failure})


def with_limit(state: RunState, error: ciel.LimitExceeded) -> RunState | None:
    until = None if error.retry_after is None else time.time() + error.retry_after
    return _with_notes(state, {_LIMIT: {"message": str(error), "until": until}})


def with_cancellation(state: RunState) -> RunState | None:
    if has_ended(state):
        return None
    return _with_metadata(state, {**state.info.metadata, _CANCELLED: state.turn})


def with_cancelled_calls(state: RunState, denied: set[str]) -> RunState | None:
    """Mark the calls whose requests were denied, so that the transcript shows them cancelled."""
    ids = {call.tool_call_id for call in state.pending if call.id in denied}
    if not ids:
        return None
    answers = [_marked(each) if each and each.id in ids else each for each in state.answers]
    return attrs.evolve(state, answers=tuple(answers))


def _marked(answer: ciel.ToolResult) -> ciel.ToolResult:
    metadata = {**answer.metadata, "run_cancelled": True}
    return ciel.ToolResult.from_dict(answer.to_dict() | {"metadata": metadata})


def without_stop(state: RunState) -> RunState | None:
    return _with_notes(state, {})


def _with_notes(state: RunState, notes: dict[str, Any]) -> RunState | None:
    """Return the state with only these notes, or None if that changes nothing."""
    old = (_FAILURE, _LIMIT, _CANCELLED)
    kept = {key: value for key, value in state.info.metadata.items() if key not in old}
    return _with_metadata(state, kept | notes)


def _with_metadata(state: RunState, metadata: dict[str, Any]) -> RunState | None:
    if metadata == state.info.metadata:
        return None
    return attrs.evolve(state, info=attrs.evolve(state.info, metadata=metadata))
