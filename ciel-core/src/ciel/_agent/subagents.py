"""An agent as a tool of another. The rules:

1. The sub-agent runs for the same caller, and each of its calls is a nested call.
2. Its calls pass its own guards and also those of every toolbox above it, and its model
   requests pass their model middleware.
3. Its run is stored under an id that is made from the call's key. When its parent is resumed, it
   goes on from where it stood, and its model is not asked the same again.
4. Its usage, its pending calls and the events of its calls rise to the parent. Its text does not.
5. If it has `allowed_tools` and no toolbox of its own, it borrows its parent's toolbox and model.
"""

from __future__ import annotations

import functools
from typing import Annotated, Any, cast

import attrs

from ciel._agent.driver import Driver
from ciel._agent.events import Event
from ciel._agent.steps import StepRunner
from ciel._calls.nested import NestedCalls
from ciel._calls.scope import CallRecord, Scope
from ciel._tools.tool import Tool, ToolOptions, binding_of, tool
from ciel._values.context import Context, nested_calls_of
from ciel._values.encoding import digest_of
from ciel._values.errors import CielError, LimitExceeded, PluginError, ProviderError, ToolError
from ciel._values.response import AgentResponse
from ciel._values.result import REFUSALS, ToolResult, failure

TIMEOUT_SECONDS = 600

_RESULT_CHARS = 300
_NOT_RUN = (*REFUSALS, "busy", "approval_pending", "sign_in_pending")
_LASTING_ERRORS = (ProviderError, PluginError, ToolError, ValueError)
_ENDINGS = {
    "max_turns": "it used up its turns",
    "truncated": "its reply hit the token limit",
    "refused": "its model refused",
    "waiting": "one of its calls has no result yet",
}


def agent_tool(runner: StepRunner, max_turns: int, options: ToolOptions) -> Tool:
    async def ask(
        prompt: Annotated[str, "The whole task. The agent sees nothing of this conversation."],
        ctx: Context,
    ) -> Any:
        nested = cast(NestedCalls, nested_calls_of(ctx))
        try:
            response = await _run(runner, nested, prompt, max_turns)
        except Exception as error:
            why = nested.parent.scope.report("A sub-agent failed.", error)
            return _without_answer(why.rstrip("."), nested, error)
        if response.status != "done":
            return _without_answer(_ENDINGS[response.status], nested, None)
        return response.text if response.output is None else response.output

    # Starting it again only continues its stored run.
    defaults = ToolOptions(timeout=TIMEOUT_SECONDS, idempotent=True, only_calls_tools=True)
    built = tool(ask, **defaults | options).as_tool
    binding_of(built).inner_tool_names = runner.pipeline.tenants.common_tool_names()
    return built


def _without_answer(why: str, nested: NestedCalls, error: Exception | None) -> ToolResult:
    """A model that is told only of a failure would have the same work done again."""
    so_far = nested.sub_run_results
    ran = [
        f"- {result.name}: {result.text[:_RESULT_CHARS]}"
        for result in so_far
        if result.error_kind not in _NOT_RUN
    ]
    if not ran:
        return failure("failed", f"The agent gave no answer: {why}.", error)
    text = f"The agent gave no answer: {why}. It made these calls, which must not be repeated:"
    return failure("outcome_unknown", "\n".join([text, *ran]), error)


async def _run(own: StepRunner, nested: NestedCalls, prompt: str, max_turns: int) -> AgentResponse:
    parent = nested.parent
    run_id = "sub_" + digest_of([parent.key, parent.scope.user])[:32]
    nested.begin_sub_run()
    try:
        runner = own.under(nested.pipeline, parent.scope.models)
        scope = await _inner_scope(runner, nested)
        async with runner.open_deps(scope):
            # Without its tools, a model would make its answer up. A resumed call waits for them.
            if not parent.has_waited and await runner.lacks_its_tools(scope):
                raise ToolError("none of its tools is available")
            response = await Driver(runner).run_inner(scope, run_id, prompt, max_turns)
    except BaseException as error:
        if isinstance(so_far := getattr(error, "run", None), AgentResponse):
            parent.add_usage(run_id, so_far.usage)
        if isinstance(error, Exception):
            if _will_pass(error, parent):
                nested.note_outage(error)
            await nested.end_sub_run(so_far.tool_results if so_far else ())
        raise
    parent.add_usage(run_id, response.usage)
    await nested.end_sub_run(response.tool_results)
    return response


def _will_pass(error: Exception, parent: CallRecord) -> bool:
    """After an outage of the store, or a limit, the parent's run can be resumed with this one."""
    if isinstance(error, LimitExceeded):
        return error.retry_after is not None and parent.scope.run_id is not None
    return isinstance(error, CielError) and not isinstance(error, _LASTING_ERRORS)


async def _inner_scope(runner: StepRunner, nested: NestedCalls) -> Scope:
    parent, outer = nested.parent, nested.parent.scope
    tenant = await runner.pipeline.tenants.resolve(outer.tenant.id, None, outer.user, outer.roles)
    scope = Scope(
        tenant, outer.user, outer.roles, outer.deps, outer.session_id, outer.metadata, outer.run_id
    )
    scope.outer, scope.outer_tenants = outer, nested.pipeline.tenants
    scope.attempts = outer.attempts
    scope.outer_approver = nested.pipeline.approver
    scope.parent_key, scope.adopt = parent.key, nested.adopt
    if outer.emit:
        scope.emit, scope.is_detailed = functools.partial(_emit_above, parent), outer.is_detailed
    return scope


def _emit_above(parent: CallRecord, event: Event) -> None:
    if parent.scope.emit and hasattr(event, "parent_call_id"):
        own: Any = event
        outermost = parent.outermost_in_scope()
        parent.scope.emit(attrs.evolve(own, parent_call_id=own.parent_call_id or outermost.id))
