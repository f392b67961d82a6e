"""The contract through which conversations are remembered, and how their runs take turns."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence
from typing import Protocol

import attrs

from ciel._agent.state import RunInfo, RunState
from ciel._aio.tasks import before_leaving
from ciel._values.chat import ChatMessage
from ciel._values.errors import LimitExceeded
from ciel._values.markers import public

TURN_SECONDS = 10.0  # A turn that is not renewed for this long passes to the next run.
LONGEST_WAIT = 300

_RENEWAL_SECONDS = TURN_SECONDS / 4
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0


@public("ciel.runtime")
@attrs.frozen
class Conversation:
    """What a model is shown of a stored conversation.

    Attributes:
        summary: The messages that stand for all those before `first`.
        messages: The later ones.
        first: The number of the first of `messages`. A transcript is numbered from 1.
    """

    summary: tuple[ChatMessage, ...] = ()
    messages: tuple[ChatMessage, ...] = ()
    first: int = 1


@public("ciel.runtime")
class ConversationStore(Protocol):
    """Keeps the transcript of each tenant, user and session.

    It works with the run store: when a run with `info.remember` is saved, its new messages join
    the transcript in the same transaction, and if it then waits or has ended, so has its turn.
    """

    async def take_turn(self, state: RunState, *, lease: float) -> int:
        """Queue a stored run, unless it is queued, and return how many runs are ahead of it.

        If there are none, its prompt joins the transcript.
        """

    async def renew_turn(self, info: RunInfo, *, lease: float) -> None:
        """Keep the run's place for `lease` more seconds, if it has one."""

    async def end_turn(self, info: RunInfo) -> None:
        """Give up the run's place, if it has one."""

    async def read(self, info: RunInfo, *, version: int | None = None) -> Conversation:
        """The run's conversation. With `version`, raise `RunConflict` if the run has moved on."""

    async def set_aside(self, state: RunState) -> None:
        """Let `read` give a note in place of this run's prompt, until its next turn."""

    async def summarize(self, info: RunInfo, summary: Sequence[ChatMessage], first: int) -> None:
        """From now on, let `read` give this summary in place of the messages before `first`."""


@contextlib.asynccontextmanager
async def turn(store: ConversationStore, state: RunState, *, keep: bool) -> AsyncIterator[None]:
    """Wait for the conversation's earlier runs, and hold the turn. With `keep`, do not end it."""
    renewal = asyncio.create_task(_renew(store, state.info))
    try:
        await _wait_for_turn(store, state)
        yield
    finally:
        renewal.cancel()
        if not keep:
            await before_leaving(_end(store, state.info))


async def _wait_for_turn(store: ConversationStore, state: RunState) -> None:
    began = moved = time.monotonic()
    place = 0
    while ahead := await store.take_turn(state, lease=TURN_SECONDS):
        now = time.monotonic()
        if now - began > LONGEST_WAIT:
            raise LimitExceeded(
                f"Earlier messages of this conversation were still being answered after "
                f"{LONGEST_WAIT} s. This one is stored: resume its run later.",
                retry_after=TURN_SECONDS,
            )
        if ahead != place:
            place, moved = ahead, now
        await asyncio.sleep(min(_SHORTEST_PAUSE * ahead + (now - moved) / 20, _LONGEST_PAUSE))


async def _renew(store: ConversationStore, info: RunInfo) -> None:
    while True:
        await asyncio.sleep(_RENEWAL_SECONDS)
        with contextlib.suppress(Exception):  # If the outage lasts, the run's next save reports it.
            await store.renew_turn(info, lease=TURN_SECONDS)


async def _end(store: ConversationStore, info: RunInfo) -> None:
    with contextlib.suppress(Exception):  # The lease ends by itself.
        await store.end_turn(info)
