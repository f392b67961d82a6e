"""Following the events of a run to its end."""

from __future__ import annotations

from collections.abc import AsyncIterator

import ciel
from ciel.events import CallStarted, Event, RunFinished, TextDelta
from ciel_cli._faults import show_faults
from ciel_cli._live import LiveOutput
from ciel_cli._output import print_text
from ciel_cli._response import limit_advice, print_response, show_ending, show_result


def print_stream(
    events: AsyncIterator[Event], *, as_json: bool = False, user: str | None = None
) -> ciel.AgentResponse:
    """Show the events of `astream` or `astream_resume` as `ciel run` does, and return the response.

    With `as_json`, stdout gets one object at the end, also if the run breaks off. `user` is the
    run's user, for the advice on how to sign in, if the command has no `--user`.
    """
    stream = RunStream(LiveOutput(text=not as_json), as_json=as_json)
    response = stream.follow(events)
    show_faults(response.faults)
    stream.show_ending(response, user)
    return response


class RunStream:
    """Shows one run at a time.

    Attributes:
        latest: The latest run, as far as it got.
    """

    def __init__(self, live: LiveOutput, *, as_json: bool = False) -> None:
        self.latest: ciel.AgentResponse | None = None
        self._live = live
        self._as_json = as_json
        self._has_answered = False

    def follow(self, events: AsyncIterator[Event]) -> ciel.AgentResponse:
        self.latest, self._has_answered = None, False
        try:
            return self._live.follow(self._relay(events))
        except (KeyboardInterrupt, ciel.CielError) as error:
            self._show_broken_run(error)
            raise

    def show_ending(self, response: ciel.AgentResponse, user: str | None = None) -> None:
        if self._as_json:
            print_response(response, as_json=True)
            return
        # A run that had already ended has no events, and a typed answer may have come as a call.
        if response.status == "done" and response.text and not self._has_answered:
            print_text(response.text)
        show_ending(response, user)

    async def _relay(self, events: AsyncIterator[Event]) -> ciel.AgentResponse:
        try:
            async for event in events:
                self._live.emit(event)
                if isinstance(event, TextDelta | CallStarted):
                    self._has_answered = isinstance(event, TextDelta)
                elif isinstance(event, RunFinished):
                    self.latest = event.response
        except BaseException as error:
            self.latest = getattr(error, "run", None)
            raise
        assert self.latest is not None
        return self.latest

    def _show_broken_run(self, error: BaseException) -> None:
        """The run's calls have had their effects, so the user must learn of them."""
        if self.latest is None:
            return
        for result in self.latest.tool_results:
            if result.error_kind in ("cancelled", "outcome_unknown"):
                show_result(result)
        if isinstance(error, ciel.LimitExceeded):
            error.add_note(limit_advice(error, self.latest))
        if self._as_json:
            print_response(self.latest, as_json=True)
