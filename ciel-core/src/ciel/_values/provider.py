"""The contract between an agent and a model: the request, the reply and the provider."""

import abc
import functools
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self

import attrs

from ciel._values.chat import NO_USAGE, ChatMessage, Usage
from ciel._values.markers import public
from ciel._values.spec import ToolSpec

_LISTED_TOOL = re.compile(r"(?m)^- ([\w-]+):")


@public("ciel.runtime")
@attrs.frozen(slots=False)
class ToolSearch:
    """What a provider needs if its vendor can defer tools until a search has found them.

    Attributes:
        name: The name of the tool that searches.
        tools: All the caller's other tools, in a fixed order.
    """

    name: str
    tools: tuple[ToolSpec, ...] = attrs.field(repr=False)

    def found_in(self, message: ChatMessage) -> list[str]:
        """Return the names of the caller's tools that a search result lists."""
        if message.role != "tool" or message.name != self.name:
            return []
        return [name for name in _LISTED_TOOL.findall(message.content) if name in self._names]

    @functools.cached_property
    def _names(self) -> frozenset[str]:
        return frozenset([spec.name for spec in self.tools])


@public("ciel.runtime")
@attrs.frozen(slots=False)
class ChatRequest:
    """What a provider is asked.

    Instructions come first, as a `system` message, and tool names are legal for every vendor.
    `model=None` means the provider's default. `options` are generation options, such as
    `temperature` and `max_tokens`. `search` is set if `tools` are only some of the caller's.

    `output` is set if the final answer must be a JSON object that fits its `parameters`. A
    provider gets it only if its `supports_output` agrees, and otherwise gets one more tool. With
    `stream_reasoning`, `stream` may also yield `ciel.events.ReasoningDelta`.
    """

    messages: tuple[ChatMessage, ...]
    tools: tuple[ToolSpec, ...] = ()
    model: str | None = None
    options: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)
    search: ToolSearch | None = attrs.field(default=None, kw_only=True)
    output: ToolSpec | None = attrs.field(default=None, kw_only=True)
    stream_reasoning: bool = attrs.field(default=False, kw_only=True)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other `messages`, `tools`, `model` or `options`, for middleware."""
        for name in changes.keys() & {"messages", "tools"}:
            changes[name] = tuple(changes[name])
        if "tools" in changes:  # A tool that middleware removes must not be sent as a deferred one.
            changes["search"] = None
        return attrs.evolve(self, **changes)


@public("ciel.runtime")
@attrs.frozen(slots=False)
class ChatChoice:
    """A model's message, and why it ended: `stop`, `tool_calls`, `length` or `refusal`.

    After `pause`, an agent asks the model to go on. After `malformed_call`, it tells the model
    that no call was made, and asks again.
    """

    message: ChatMessage
    finish_reason: str | None = "stop"


@public("ciel.runtime")
@attrs.frozen(slots=False)
class ChatResponse:
    """What a provider answers. `model` is the model that the vendor says it used."""

    choice: ChatChoice
    usage: Usage = attrs.field(default=NO_USAGE, kw_only=True)
    model: str | None = attrs.field(default=None, kw_only=True)


@public("ciel.providers")
class ChatProvider(abc.ABC):
    """Talks to a model. Only `complete` is required.

    One provider serves every thread and event loop of its agent. It makes one attempt per
    request: the agent retries after a `ProviderError` that is `retryable`.

    Attributes:
        vendor: The value of `gen_ai.provider.name` in spans, such as `"openai"`.
        model: The model that it asks if a request names none. A budget needs it for the price.
        is_serial: Its model answers one request at a time. The agent then sends it one request
            of each tenant, so that tenants take turns.
    """

    vendor: str | None = None
    model: str | None = None
    is_serial: bool = False

    @abc.abstractmethod
    async def complete(self, request: ChatRequest) -> ChatResponse:
        """Ask the model and return its whole reply."""

    def supports_output(self, request: ChatRequest) -> bool:
        """Tell whether the vendor can hold the answer to `request.output`, beside its tools."""
        return False

    async def stream(self, request: ChatRequest) -> AsyncIterator[Any]:
        """Yield the reply's text in pieces as it comes, and last of all the whole reply."""
        yield await self.complete(request)

    async def aclose(self) -> None:  # noqa: B027
        """Release what this provider opened."""
