"""Interrupting a LangGraph graph while a call waits."""

import contextlib
import json
import threading
from typing import Any, Literal, NotRequired

import attrs
import pydantic
from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.types import interrupt
from typing_extensions import TypedDict

import ciel
from ciel_bridges._frameworks import pausing
from ciel_bridges._frameworks.adapter import CallOptions

# The calls of one `ToolNode` share their task's answers, and `interrupt` is not thread-safe.
_interrupting = threading.Lock()


class Decision(TypedDict):
    """An answer, in the shape of LangChain's own. An edit is made in the ledger instead."""

    type: Literal["approve", "reject"]
    message: NotRequired[str]


_ANSWER: Any = Decision | pydantic.StrictBool


def _task_config() -> dict[str, Any]:
    config: dict[str, Any] = {}
    with contextlib.suppress(RuntimeError):
        config = get_config().get("configurable", {})
    if config.get("thread_id") is None or not config.get("checkpoint_ns"):
        raise ciel.ConfigError(
            "pause=True needs a graph that can be resumed. Give it a checkpointer=, and run it "
            'with config={"configurable": {"thread_id": …}}.'
        )
    return config


@attrs.frozen
class PausingCall:
    """A call in a task of a graph. The task starts again on each resume, and so does the call."""

    _toolbox: ciel.Toolbox
    _name: str
    _arguments: Any
    _id: str | None
    _caller: CallOptions
    _config: dict[str, Any] = attrs.field(factory=_task_config, init=False)

    async def make(self) -> ciel.ToolResult:
        """Return the call's final result, or else interrupt the graph."""
        key, paused = self._key(), pausing.PausedCalls(self._toolbox, self._caller)
        answers = self._answers()
        if answers and await _may_have_waited(paused, key):
            # An answer that is left over would go to the next interrupt of a subgraph.
            with contextlib.suppress(GraphInterrupt):
                self._interrupt(None)
            for answer in map(_as_decision, answers):
                if answer.get("type") == "reject" and await paused.reject(key):
                    return pausing.rejection(answer.get("message"))
        result = await self._toolbox.acall(
            self._name, self._arguments, tool_call_id=self._id, idempotency_key=key, **self._caller
        )
        if await paused.must_pause(key, result):
            about = {"type": "ciel_pending", "tool_call_id": self._id, "name": self._name}
            self._interrupt(about | pausing.pause_data(result))
        return result

    def _key(self) -> str:
        """The namespace holds the task's id, which is new in each step and kept by a resume."""
        task = str(self._config["thread_id"]), self._config["checkpoint_ns"]
        arguments = json.dumps(self._arguments, sort_keys=True, default=str)
        return pausing.key_of("langgraph", task, self._id, self._name, arguments)

    def _answers(self) -> list[Any]:
        """Read the task's answers without using them up, since they may be another tool's.

        LangGraph has no public way to do that.
        """
        scratchpad = self._config["__pregel_scratchpad"]
        with _interrupting:
            answers = [*scratchpad.resume, scratchpad.get_null_resume(False)]
        return [answer for answer in answers if answer is not None]

    def _interrupt(self, value: object) -> None:
        """Use up the answers so far, until `interrupt` has none left and raises."""
        with _interrupting:
            while True:
                interrupt(value, response_schema=_ANSWER)


async def _may_have_waited(paused: pausing.PausedCalls, key: str) -> bool:
    try:
        return await paused.has_waited(key)
    except ciel.CielError:  # The call meets the same outage, and pauses again.
        return True


def _as_decision(answer: object) -> dict[str, Any]:
    if isinstance(answer, dict):
        return answer
    return {"type": "reject" if answer is False else "approve"}
