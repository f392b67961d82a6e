"""The agent loop, as a state machine with no I/O, ids or clock. Its rules:

1. With no open calls, ask the model. Each reply is one turn.
2. Go on if the reply has calls, whatever its finish reason says. A reply without calls ends the
   run, unless it is a pause, a malformed call, an invalid typed answer, only reasoning, or an
   empty reply straight after a tool's result.
3. In a reply that hit the token limit or is a refusal, no call runs; each is told why.
4. Every call gets an id of its own, arguments that are a JSON object, and exactly one result.
   The calls past `calls_per_reply` get theirs at once, and do not run.
5. The result of a pending call, and `in_progress`, are provisional. The run waits, and `resumed`
   opens those calls again.
6. After `max_turns` replies the run ends, once the last calls have their results.

A driver asks `next_step`, does what it says, and passes the outcome to `advance`.
"""

from collections.abc import Mapping

import attrs

from ciel._agent.state import RunState, call_ids_of
from ciel._values.arguments import InvalidArguments, read_arguments
from ciel._values.chat import NO_USAGE, ChatMessage, ToolCall, with_unique_ids
from ciel._values.markers import public
from ciel._values.names import wire_name
from ciel._values.provider import ChatResponse
from ciel._values.response import Status
from ciel._values.result import PROVISIONAL, ToolResult, refusals_past, sub_agent_usage
from ciel._values.secrets import without_surrogates

_LONGEST_NAME = 200
_ENDINGS: dict[str | None, Status] = {
    "length": "truncated",
    "max_tokens": "truncated",
    "refusal": "refused",
    "content_filter": "refused",
}
_FAULTS: dict[Status, str] = {
    "truncated": "The tool did not run: your reply hit the token limit, so the call may be cut "
    "off. Send it again, with less in it or with fewer calls at once.",
    "refused": "The tool did not run: the reply was stopped by a content filter.",
}
FROM_CIEL = "from_ciel"  # This key of `extra` marks a `user` message that no user has written.
INVALID_OUTPUT = "invalid_output"  # It is a finish reason, and the key of `extra` that says why.
_NO_CALL_WAS_MADE = ChatMessage(
    "user",
    "No tool was called: you wrote the call as text, or in a form that could not be read. "
    "Make the call through the tool-calling interface, or answer in plain words.",
    extra={FROM_CIEL: True},
)
_REPLY_WAS_EMPTY = ChatMessage(
    "user", "Your reply was empty. Go on, or give your answer.", extra={FROM_CIEL: True}
)


@public("ciel.runtime")
@attrs.frozen
class AskModel:
    """Send the conversation to the model. The outcome is its `ChatResponse`."""


@public("ciel.runtime")
@attrs.frozen
class RunCalls:
    """Run the open calls at these positions. The outcome maps each position to its result."""

    positions: tuple[int, ...]


@public("ciel.runtime")
@attrs.frozen
class Finished:
    """Nothing is left to do, for good or, with the status `waiting`, for now."""

    status: Status


_ASK_MODEL = AskModel()


def next_step(state: RunState) -> AskModel | RunCalls | Finished:
    """What a driver should do next."""
    if state.status:
        return Finished(state.status)
    if not state.answers:
        return _ASK_MODEL
    return RunCalls(tuple([place for place, answer in enumerate(state.answers) if answer is None]))


def advance(state: RunState, outcome: ChatResponse | Mapping[int, ToolResult]) -> RunState:
    """The state after the outcome of a step."""
    is_reply = isinstance(outcome, ChatResponse)
    if state.status or is_reply == bool(state.answers):
        raise ValueError(f"This outcome does not belong to the next step, {next_step(state)}.")
    if isinstance(outcome, ChatResponse):
        return _after_reply(state, outcome)
    return _after_calls(state, outcome)


def resumed(state: RunState) -> RunState:
    """A waiting run with its provisional results dropped. Any other run is unchanged."""
    if state.status != "waiting":
        return state
    answers = [a if a and a.error_kind not in PROVISIONAL else None for a in state.answers]
    reopened = tuple([place for place, answer in enumerate(answers) if answer is None])
    return attrs.evolve(state, answers=tuple(answers), status=None, reopened=reopened)


def _after_reply(state: RunState, reply: ChatResponse) -> RunState:
    said, ids = reply.choice.message, call_ids_of(state)
    ending = _ENDINGS.get(reply.choice.finish_reason, "done")
    calls = []
    if said.tool_calls:
        fault = _FAULTS.get(ending)
        calls = [well_formed(call, fault) for call in with_unique_ids(said.tool_calls, ids)]
        ids = ids.union([call.id for call in calls])
    text = said.content if said.content.isascii() else without_surrogates(said.content)
    if calls or text is not said.content or said.role != "assistant":
        said = ChatMessage("assistant", text, calls, media=said.media, extra=said.extra)
    most = state.info.calls_per_reply
    added: tuple[ChatMessage, ...] = (said,)
    status: Status | None = None if calls else ending
    if status == "done" and (unfinished := _if_unfinished(state, said, reply.choice.finish_reason)):
        is_last_turn = state.turn + 1 >= state.info.max_turns
        added, status = (added, "max_turns") if is_last_turn else (unfinished, None)
    return RunState(
        state.info,
        state.messages + added,
        state.results,
        (None,) * min(len(calls), most) + tuple(refusals_past(calls, most)),
        state.usage if reply.usage is NO_USAGE else state.usage + reply.usage,
        state.turn + 1,
        state.version + 1,
        status,
        faults=state.faults,
        call_ids=ids,
    )


def _if_unfinished(
    state: RunState, said: ChatMessage, finish_reason: str | None
) -> tuple[ChatMessage, ...]:
    """If a reply without calls is no answer, return the messages with which to ask again."""
    if finish_reason == "pause":
        return (said,)
    is_empty = not (said.content.strip() or said.media)
    if finish_reason == INVALID_OUTPUT:
        advice = ChatMessage("user", said.extra.get(INVALID_OUTPUT), extra={FROM_CIEL: True})
        return (advice,) if is_empty else (said, advice)
    kept = (said,) if said.extra or not is_empty else ()  # Vendors refuse an empty message.
    if finish_reason == "malformed_call":
        return (*kept, _NO_CALL_WAS_MADE)
    last = state.messages[-1]
    has_only_reasoned = "think" in said.extra and FROM_CIEL not in last.extra
    is_cut_short = is_empty and (last.role == "tool" or has_only_reasoned)
    return (*kept, _REPLY_WAS_EMPTY) if is_cut_short else ()


def well_formed(call: ToolCall, fault: str | None) -> ToolCall:
    """Return a call with a legal name, and with arguments that are a JSON object."""
    try:
        arguments = read_arguments(call.arguments)
    except InvalidArguments as error:
        arguments, fault = {}, fault or str(error)
    name, written = wire_name(call.name), call.written_name
    if name is not call.name and len(call.name) <= _LONGEST_NAME:
        written = without_surrogates(call.name)
    fault = call.fault or fault
    return ToolCall(call.id, name, arguments, fault=fault, extra=call.extra, written_name=written)


def _after_calls(state: RunState, outcome: Mapping[int, ToolResult]) -> RunState:
    answers = tuple([answer or outcome.get(place) for place, answer in enumerate(state.answers)])
    settled = [answer for answer in answers if answer and answer.error_kind not in PROVISIONAL]
    if len(settled) < len(answers):
        status: Status | None = "waiting" if all(answers) else None
        return attrs.evolve(state, answers=answers, version=state.version + 1, status=status)
    return RunState(
        state.info,
        state.messages + tuple([result.to_message() for result in settled]),
        state.results + tuple(settled),
        (),
        sub_agent_usage(settled, state.usage),
        state.turn,
        state.version + 1,
        "max_turns" if state.turn >= state.info.max_turns else None,
        faults=state.faults,
        call_ids=call_ids_of(state),
    )
