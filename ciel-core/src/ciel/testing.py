"""Test doubles and shortcuts. They work with any test runner, and load only when imported."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Unpack

from ciel._calls.approval import Approver
from ciel._calls.scope import CallOptions
from ciel._toolbox import Toolbox
from ciel._tools.tool import ToolLike, as_tool, settings_owner
from ciel._values.chat import ChatMessage, ToolCall
from ciel._values.provider import ChatChoice, ChatProvider, ChatRequest, ChatResponse
from ciel._values.result import ToolResult

__all__ = ["ScriptedProvider", "acall_tool", "call_tool", "tool_call"]

Reply = str | ToolCall | Sequence[str | ToolCall] | ChatResponse | BaseException


def tool_call(tool: str | ToolLike, /, **arguments: Any) -> ToolCall:
    """A call for a script: `tool_call("weather", city="Lima")`."""
    return ToolCall("", tool if isinstance(tool, str) else as_tool(tool).name, arguments)


class ScriptedProvider(ChatProvider):
    """A model that gives its replies in order, and keeps the `requests` that it got.

    A reply is text, a `tool_call`, a list of those, a whole `ChatResponse`, an exception to
    raise, or a function from the request to any of these.

    A budget in dollars refuses a model without a price. To test one, pass the name of a priced
    model as `model`.
    """

    def __init__(
        self, *replies: Reply | Callable[[ChatRequest], Reply], model: str | None = None
    ) -> None:
        self.model = model
        self.requests: list[ChatRequest] = []
        self._replies = replies

    async def complete(self, request: ChatRequest) -> ChatResponse:
        """The next reply of the script."""
        self.requests.append(request)
        if len(self.requests) > len(self._replies):
            raise AssertionError(
                f"The model was asked {len(self.requests)} times, but its script has "
                f"{len(self._replies)} replies. End the script with an answer in text."
            )
        reply = self._replies[len(self.requests) - 1]
        reply = reply(request) if callable(reply) else reply
        if isinstance(reply, BaseException):
            raise reply
        if isinstance(reply, ChatResponse):
            return reply
        parts = [reply] if isinstance(reply, str | ToolCall | Mapping) else reply
        calls = [part for part in parts if not isinstance(part, str)]
        text = "".join(part for part in parts if isinstance(part, str))
        message = ChatMessage("assistant", text, calls)
        return ChatResponse(ChatChoice(message, "tool_calls" if calls else "stop"))

    async def stream(self, request: ChatRequest) -> AsyncIterator[str | ChatResponse]:
        """The next reply, word by word."""
        reply = await self.complete(request)
        for word in re.findall(r"\s*\S+|\s+", reply.choice.message.content):
            yield word
        yield reply


def call_tool(
    tool: ToolLike,
    arguments: Mapping[str, Any] | str | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    approver: Approver | None = None,
    **options: Unpack[CallOptions],
) -> ToolResult:
    """Call one tool through the real path, with `settings` as its `[settings.NAME]` table.

    The other options are those of `Toolbox.call`. Its resources are closed afterwards.
    """
    with _toolbox(tool, settings, approver) as toolbox:
        return toolbox.call(as_tool(tool).name, arguments, **options)


async def acall_tool(
    tool: ToolLike,
    arguments: Mapping[str, Any] | str | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    approver: Approver | None = None,
    **options: Unpack[CallOptions],
) -> ToolResult:
    """The async version of `call_tool`."""
    async with _toolbox(tool, settings, approver) as toolbox:
        return await toolbox.acall(as_tool(tool).name, arguments, **options)


def _toolbox(
    tool: ToolLike, settings: Mapping[str, Any] | None, approver: Approver | None
) -> Toolbox:
    owner = settings_owner(as_tool(tool))
    if settings and owner is None:
        raise TypeError(f"{as_tool(tool).name!r} is not defined by a toolset that has settings.")
    config = {"settings": {owner.name: settings or {}}} if owner else None
    return Toolbox(tools=[tool], config=config, approver=approver)
