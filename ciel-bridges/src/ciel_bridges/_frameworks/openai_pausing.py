"""Pausing a run of the OpenAI Agents SDK from inside a call.

That SDK asks `needs_approval` once, before the tool starts. Ciel learns that a call waits only by
making it, and may have to pause again after a resume. The SDK lets only an agent-as-tool do that,
so each tool becomes a small agent whose model is plain code: it makes the call, and then either
ends or asks for approval. The SDK saves that agent's input with the run, and the input is the key.
"""

import contextvars
import dataclasses
import json
import sys
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import attrs
from agents import Agent, FunctionTool, Model, ModelResponse, RunConfig, Usage, UserError
from agents.tool_context import ToolContext
from openai.types.responses import (
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
)

import ciel
from ciel_bridges._frameworks import pausing
from ciel_bridges._frameworks.adapter import Adapter

_APPROVED = "ciel: approved in the framework"


@attrs.define
class _Invocation:
    """One start or resume of a call. Its outcome stays here, since an agent returns only text."""

    run: ToolContext[Any]
    arguments: str
    was_tried: bool = False
    outcome: ciel.ToolResult | None = None


_current: contextvars.ContextVar[_Invocation] = contextvars.ContextVar("ciel_invocation")


def pausing_tool(
    plain: FunctionTool, name: str, adapter: Adapter, to_output: Callable[[ciel.ToolResult], Any]
) -> FunctionTool:
    """Return a tool that the model sees as `plain`, and that pauses the run while a call waits."""
    approval = dataclasses.replace(
        plain, on_invoke_tool=_approve, needs_approval=True, is_enabled=True
    )
    agent = Agent(f"ciel:{plain.name}", model=_Caller(adapter, name, plain.name), tools=[approval])
    tool = agent.as_tool(
        plain.name,
        plain.description,
        is_enabled=plain.is_enabled,
        run_config=RunConfig(tracing_disabled=True, trace_include_sensitive_data=False),
        max_turns=sys.maxsize,  # Each resume is a turn.
        failure_error_function=None,
    )
    run_agent: Callable[[ToolContext[Any], str], Awaitable[Any]] = tool.on_invoke_tool

    async def invoke(run: ToolContext[Any], arguments: str) -> Any:
        invocation = _Invocation(run, arguments)
        token = _current.set(invocation)
        try:
            # On a resume, the SDK goes on with the saved input instead of this one.
            await run_agent(run, json.dumps({"input": uuid.uuid4().hex}))
        finally:
            _current.reset(token)
        return to_output(invocation.outcome) if invocation.outcome else None

    tool.on_invoke_tool = invoke
    tool.params_json_schema, tool.strict_json_schema = plain.params_json_schema, False
    return tool


async def _approve(run: ToolContext[Any], arguments: str) -> str:
    return _APPROVED


@attrs.frozen(eq=False)
class _Caller(Model):
    _adapter: Adapter
    _name: str
    _wire_name: str

    async def get_response(
        self, system_instructions: Any, input: Any, *_: Any, **__: Any
    ) -> ModelResponse:
        invocation = _current.get()
        if invocation.was_tried:
            raise UserError(
                f"The call of {self._name!r} still waits in Ciel's inbox, and always_approve=True "
                "keeps the run from pausing again. Resume the saved state without it."
            )
        invocation.was_tried = True
        nonce, answer = input[0]["content"], input[-1].get("output", _APPROVED)
        key, toolbox = pausing.key_of("openai-agents", nonce), self._adapter.toolbox
        caller = self._adapter.call_options(invocation.run)
        paused = pausing.PausedCalls(toolbox, caller)
        if answer != _APPROVED and await paused.reject(key):
            outcome = pausing.rejection(answer)
        else:
            outcome = await toolbox.acall(
                self._name,
                invocation.arguments,
                tool_call_id=invocation.run.tool_call_id,
                idempotency_key=key,
                **caller,
            )
        if await paused.must_pause(key, outcome):
            request = ResponseFunctionToolCall(
                type="function_call",
                call_id=f"ciel_{nonce}_{len(input)}",
                name=self._wire_name,
                arguments=json.dumps(pausing.pause_data(outcome)),
            )
            return ModelResponse([request], Usage(), None)
        invocation.outcome = outcome
        text = ResponseOutputText(type="output_text", text="Done.", annotations=[])
        end = ResponseOutputMessage(
            type="message", id="end", role="assistant", status="completed", content=[text]
        )
        return ModelResponse([end], Usage(), None)

    def stream_response(self, *_: Any, **__: Any) -> AsyncIterator[Any]:
        raise NotImplementedError("An agent-as-tool without on_stream= is never streamed.")
