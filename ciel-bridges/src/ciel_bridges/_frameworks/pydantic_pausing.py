"""Pausing a run of Pydantic AI while a call waits.

A sign-in and a deferred result also pause as an approval, and their `kind` tells them apart. With
`CallDeferred`, whoever resumes the run would supply the result, and the ledger would never hear it.
"""

import uuid
from datetime import UTC
from itertools import takewhile
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    ModelRequest,
    ModelResponse,
    RunContext,
    ToolCallPart,
    ToolReturnPart,
    UserError,
)

import ciel
from ciel.runtime import Tool
from ciel_bridges._frameworks import pausing
from ciel_bridges._frameworks.adapter import Adapter


async def call_or_pause(
    adapter: Adapter, ctx: RunContext[Any], name: str, arguments: dict[str, Any]
) -> ciel.ToolResult:
    """Return a call's final result, or else raise `ApprovalRequired`."""
    caller = adapter.call_options(ctx)
    paused = pausing.PausedCalls(adapter.toolbox, caller)
    found = _find_call(ctx, ctx.tool_call_id)
    key = await _key(ctx, *found, paused) if found else uuid.uuid4().hex
    result = await adapter.toolbox.acall(
        name, arguments, tool_call_id=ctx.tool_call_id, idempotency_key=key, **caller
    )
    if found and await paused.must_pause(key, result):
        raise ApprovalRequired(pausing.pause_data(result))
    is_refused_unasked = result.error_kind == "denied" and "approval_id" not in result.metadata
    if found and ctx.tool_call_approved and is_refused_unasked:
        _refuse_override(name, found[1], arguments)
    return result


def _refuse_override(name: str, call: ToolCallPart, arguments: dict[str, Any]) -> None:
    if arguments != call.args_as_dict():
        raise UserError(
            f"override_args cannot change the waiting call of {name!r}. Edit it with "
            "ledger.approve(id, arguments=…), and resume without override_args."
        )


async def close_rejected_calls(adapter: Adapter, ctx: RunContext[Any]) -> None:
    """Find the calls of the latest reply that were rejected, since no toolset is told of them."""
    since_reply = takewhile(lambda message: isinstance(message, ModelRequest), ctx.messages[::-1])
    for part in [part for request in since_reply for part in request.parts]:
        if not isinstance(part, ToolReturnPart) or part.outcome != "denied":
            continue
        if not (found := _find_call(ctx, part.tool_call_id)):
            continue
        caller, call = adapter.call_options(ctx), found[1]
        paused = pausing.PausedCalls(adapter.toolbox, caller)
        if not await paused.reject(key := await _key(ctx, *found, paused)):
            # The call has begun elsewhere, and the model must not tell the user that it did not.
            result = await adapter.toolbox.acall(
                call.tool_name,
                call.args_as_dict(),
                tool_call_id=call.tool_call_id,
                idempotency_key=key,
                **caller,
            )
            part.content, part.outcome = result.text, "failed" if result.error else "success"


async def awaited_sign_in_tools(adapter: Adapter, ctx: RunContext[Any]) -> list[Tool]:
    """Return the tools like `connect_crm` whose calls are being resumed."""
    names, answered = set(), set[str | None]()
    for message in reversed(ctx.messages):
        if isinstance(message, ModelResponse):
            names = {c.tool_name for c in message.tool_calls if c.tool_call_id not in answered}
            break
        answered |= {getattr(part, "tool_call_id", None) for part in message.parts}
    if not any(name.startswith(pausing.SIGN_IN_PREFIX) for name in names):
        return []
    tools = await adapter.toolbox.aall_tools(tenant_id=adapter.listing_options(ctx)["tenant_id"])
    return [t for t in tools if t.spec.wire_name in names and pausing.is_sign_in_tool(t)]


def _find_call(ctx: RunContext[Any], id: str | None) -> tuple[ModelResponse, ToolCallPart] | None:
    """Return the latest reply and its one call of this id. Only such a call can be resumed."""
    for message in reversed(ctx.messages):
        if isinstance(message, ModelResponse):
            calls = [call for call in message.tool_calls if call.tool_call_id == id]
            return (message, calls[0]) if len(calls) == 1 else None
    return None


async def _key(
    ctx: RunContext[Any], reply: ModelResponse, call: ToolCallPart, paused: pausing.PausedCalls
) -> str:
    """A model may reuse an id, so the reply's run and time tell its calls apart."""
    prefix = pausing.key_of("pydantic-ai", ctx.conversation_id, call.tool_call_id)
    # A history that a UI adapter has rebuilt from a client's messages has lost both.
    if reply.run_id is None and (key := await paused.latest_key(prefix)):
        return key
    return pausing.key_of(reply.run_id, reply.timestamp.astimezone(UTC).isoformat(), under=prefix)
