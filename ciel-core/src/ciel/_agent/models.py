"""Choosing each tenant's model, and asking it through the model middleware."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import functools
import inspect
import random
from collections.abc import Mapping
from typing import Any, NamedTuple

import attrs

from ciel._agent.events import Emit, ReasoningDelta, TextDelta
from ciel._agent.output import with_output_tool
from ciel._agent.reply_text import ReasoningFilter, without_reasoning
from ciel._agent.spending import Spending
from ciel._aio.cache import Cache
from ciel._aio.slots import Slots
from ciel._calls import telemetry
from ciel._calls.pipeline import Pipeline
from ciel._calls.scope import Scope
from ciel._config import entry_points
from ciel._config.layer import ConfigLayer, ModelChoice
from ciel._plugins.manager import Plugins, load_provider, provider_from
from ciel._tenants.tenant import Tenant
from ciel._values.chat import NO_USAGE, ChatMessage, Usage
from ciel._values.context import Context
from ciel._values.errors import (
    ConfigError,
    PluginError,
    ProviderError,
    RateLimitError,
    UnavailableError,
)
from ciel._values.provider import ChatProvider, ChatRequest, ChatResponse, ToolSearch
from ciel._values.spec import ToolSpec

MAX_PROVIDERS = 10_000
REQUESTS_PER_TENANT = 512
LONGEST_WAIT = 60
LONGEST_SERIAL_WAIT = 3600
LONGEST_BACKOFF = 30

_OPTIONS_OF_THE_ANSWER = ("tool_choice", "parallel_tool_calls", "response_format", "stop")


class Model(NamedTuple):
    provider: ChatProvider
    vendor: str
    name: str | None
    options: Mapping[str, Any]


class Models:
    """A `provider` serves everyone. Otherwise: the tenant's model, the agent's, the config's."""

    def __init__(
        self,
        plugins: Plugins,
        common: ConfigLayer,
        provider: ChatProvider | None,
        asked: ModelChoice,
        retries: int,
    ) -> None:
        if provider is not None and (
            isinstance(provider, type) or not hasattr(provider, "complete")
        ):
            raise TypeError(
                f"provider= takes an object with `async complete(request)`, not {provider!r}. "
                "To name a model, use model=."
            )
        self._plugins = plugins
        self._common = common
        self._asked = asked
        self._retries = retries
        self._built: Cache[object, ChatProvider] = Cache(MAX_PROVIDERS)
        self._slots = Slots(REQUESTS_PER_TENANT)
        self._serial_slots = Slots(1)
        self._fixed = None
        if provider is not None:
            self._fixed = Model(provider, type(provider).__name__, asked.name, asked.options or {})

    def check_default(self) -> None:
        """Build the default model, so that a mistake shows now and not in the first run."""
        if self._fixed is None:
            self._build(self._asked.over(self._common.model_choice()))

    def under(self, parent: Models) -> Models:
        """Return a sub-agent's models. It uses its parent's, unless it names one of its own."""
        if self._fixed or (self._asked.name and parent._fixed):
            return self
        inner = copy.copy(parent)  # The parent owns the providers, and closes them.
        inner._asked = asked = self._asked.over(ModelChoice(parent._asked.name))
        inner._retries = self._retries
        if parent._fixed:
            inner._fixed = parent._fixed._replace(name=asked.name, options=asked.options or {})
        return inner

    def take_built(self) -> list[ChatProvider]:
        """Return the providers that were built here, for their owner to close."""
        return [provider for provider in self._built.drain() if hasattr(provider, "aclose")]

    async def ask(
        self,
        scope: Scope,
        pipeline: Pipeline,
        tools: tuple[ToolSpec, ...],
        search: ToolSearch | None,
        messages: tuple[ChatMessage, ...],
    ) -> ChatResponse:
        """Return the reply of the tenant's model. If the run is streamed, so is its text."""
        model = self._model_of(scope.tenant)
        request = ChatRequest(messages, tools, model.name, options=model.options, search=search)
        if scope.output or scope.is_detailed:
            output = scope.output and scope.output.tool and scope.output.tool.spec
            request = attrs.evolve(request, output=output, stream_reasoning=scope.is_detailed)
        stream = _Stream(scope.emit) if scope.emit else None
        send = self._through_middleware if pipeline.model_middleware else self._send
        reply = await send(scope, pipeline, model, request, stream)
        if stream:
            stream.show_if_unseen(reply)
        return reply

    async def ask_for_text(
        self, scope: Scope, pipeline: Pipeline, messages: tuple[ChatMessage, ...]
    ) -> ChatResponse:
        """Ask for a text of Ciel's own, such as a summary: without tools, and not streamed."""
        model = self._model_of(scope.tenant)
        options = {k: v for k, v in model.options.items() if k not in _OPTIONS_OF_THE_ANSWER}
        request = ChatRequest(messages, (), model.name, options=options)
        send = self._through_middleware if pipeline.model_middleware else self._send
        return await send(scope, pipeline, model, request, None)

    def expects_calls(self, scope: Scope) -> bool:
        """Tell whether text that looks like a call is a mistake, or may be what the host wants."""
        options = self._model_of(scope.tenant).options
        return options.get("tool_choice") != "none" and not options.get("response_format")

    async def _through_middleware(
        self,
        scope: Scope,
        pipeline: Pipeline,
        model: Model,
        request: ChatRequest,
        stream: _Stream | None,
    ) -> ChatResponse:
        context, spent = scope.context(), list[Usage]()

        async def send(request: ChatRequest) -> ChatResponse:
            chosen = model
            if request.model != model.name and (other := self._other_vendor(scope, request.model)):
                is_inherited = request.options == model.options
                options = other.options if is_inherited else request.options
                chosen, request = other, request.replace(model=other.name, options=options)
            reply = await self._send(scope, pipeline, chosen, request, stream)
            spent.append(reply.usage)
            return reply

        proceed: Any = send
        for middleware in reversed(pipeline.model_middleware):
            proceed = functools.partial(_run_layer, middleware, context, proceed)
        # Options are shared between tenants, so middleware gets a copy to change.
        reply: ChatResponse = await proceed(request.replace(options=dict(request.options)))
        # Every request was paid for, also one whose reply middleware has dropped.
        return attrs.evolve(reply, usage=sum(spent, NO_USAGE)) if spent else reply

    async def _send(
        self,
        scope: Scope,
        pipeline: Pipeline,
        model: Model,
        request: ChatRequest,
        stream: _Stream | None,
    ) -> ChatResponse:
        if request.output:
            supports = getattr(model.provider, "supports_output", None)
            request = (
                request if supports and supports(request) is True else with_output_tool(request)
            )
        spending = Spending(pipeline, scope, model.provider, model.vendor)
        slots, seconds, tenant_id = self._slots, LONGEST_WAIT, scope.tenant.id
        if getattr(model.provider, "is_serial", False) is True:
            slots, seconds = self._serial_slots, LONGEST_SERIAL_WAIT
        if not (slots.take_if_free(tenant_id) or await slots.take(tenant_id, seconds)):
            raise RateLimitError(
                f"This tenant's other model requests left no room for {seconds} s. Try again later."
            )
        try:
            if not telemetry.is_on():
                return await _ask_with_retries(spending, request, self._retries, stream)
            vendor = getattr(model.provider, "vendor", None) or model.vendor
            with telemetry.chat_span(scope, vendor, request.model) as span:
                reply = await _ask_with_retries(spending, request, self._retries, stream)
                if span:
                    telemetry.record_reply(span, request, reply, scope)
            return reply
        finally:
            slots.release(tenant_id)

    def _model_of(self, tenant: Tenant) -> Model:
        return self._fixed or self._build(self._choice_of(tenant))

    def _choice_of(self, tenant: Tenant) -> ModelChoice:
        choice = self._asked.over(tenant.layers[0].model_choice())
        for layer in tenant.layers[1:]:
            choice = layer.model_choice().over(choice)
        return choice

    def _other_vendor(self, scope: Scope, name: str | None) -> Model | None:
        """Return the model that middleware names in full, as in "anthropic:NAME", if it does."""
        if self._fixed or not name:
            return None
        choice = ModelChoice(name).over(self._choice_of(scope.tenant))
        key = (choice.name, choice.api_key, choice.base_url)
        if not self._built.get(key):
            if provider := provider_from(self._plugins, name, choice.api_key, choice.base_url):
                self._built.put(key, provider)
            elif name.partition(":")[0] not in self._installed_providers:
                return None  # It is one of the same provider's names, such as "qwen3:8b".
        return self._build(choice)

    @functools.cached_property
    def _installed_providers(self) -> set[str]:
        return entry_points.names(entry_points.PROVIDERS)

    def _build(self, choice: ModelChoice) -> Model:
        if not choice.name:
            raise ConfigError(
                'No model is chosen. Pass model="local", model="openai:NAME" or provider=, '
                "or set `model` in the config."
            )
        scheme, _, name = choice.name.partition(":")
        key = (choice.name, choice.api_key, choice.base_url)
        if (provider := self._built.get(key)) is None:
            provider = provider_from(self._plugins, *key) or load_provider(
                choice.name, api_key=choice.api_key, base_url=choice.base_url
            )
            self._built.put(key, provider)
        return Model(provider, scheme, name or None, choice.options or {})


async def _run_layer(
    middleware: Any, context: Context, inner: Any, request: ChatRequest
) -> ChatResponse:
    async def proceed(changed: ChatRequest = request) -> ChatResponse:
        if not isinstance(changed, ChatRequest):
            raise TypeError(f"proceed() takes a ChatRequest, not {type(changed).__name__}.")
        reply: ChatResponse = await inner(changed)
        return reply

    answer = middleware(request, context, proceed)
    answer = await answer if inspect.isawaitable(answer) else answer
    if not isinstance(answer, ChatResponse):
        raise PluginError(
            f"Model middleware must return a ChatResponse, not {type(answer).__name__}. "
            "End it with `return await proceed(request)`."
        )
    return answer


async def _ask_with_retries(
    spending: Spending, request: ChatRequest, retries: int, stream: _Stream | None
) -> ChatResponse:
    """Only the request is retried, and only while none of its reply has been shown."""
    provider, failures = spending.provider, 0
    while True:
        bounded = await spending.reserve(request) if spending.is_metered else request
        try:
            reply = await (stream.read(provider, bounded) if stream else provider.complete(bounded))
            if not isinstance(reply, ChatResponse):
                raise TypeError(f"A provider answers with a ChatResponse, not {type(reply)}.")
        except BaseException as error:
            shown = "".join(stream.shown) if stream else ""
            await spending.settle_failure(bounded, error, shown)
            if not isinstance(error, ProviderError) or not error.retryable:
                raise
            if failures == retries or shown or (error.retry_after or 0) > LONGEST_WAIT:
                raise
            await asyncio.sleep(_pause(failures, error.retry_after))
            failures += 1
        else:
            if spending.is_metered or reply.usage is not NO_USAGE:
                reply = await spending.settle(bounded, reply)
            return without_reasoning(reply)


def _pause(failures: int, retry_after: float | None) -> float:
    """Return how long to wait. Jitter keeps the runs that failed together from returning so."""
    if retry_after is not None:
        return retry_after * random.uniform(1, 1.25)
    return min(2.0 ** min(failures, 10), LONGEST_BACKOFF) * random.uniform(0.75, 1.25)


class _Stream:
    """Emits the text of a reply as it comes. `shown` has the pieces of the latest request."""

    def __init__(self, emit: Emit) -> None:
        self.shown: list[str] = []
        self._emit = emit

    async def read(self, provider: ChatProvider, request: ChatRequest) -> ChatResponse:
        reply, self.shown = None, []
        answer = ReasoningFilter(self._show_reasoning if request.stream_reasoning else None)
        pieces: Any = getattr(type(provider), "stream", ChatProvider.stream)(provider, request)
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                if isinstance(piece, ReasoningDelta):
                    if request.stream_reasoning:
                        self._emit(piece)
                elif not isinstance(piece, str):
                    reply = piece
                elif text := answer.add(piece):
                    self.shown.append(text)
                    self._emit(TextDelta(text))
        if not isinstance(reply, ChatResponse):
            raise UnavailableError("The model's stream ended before its reply was whole.")
        return reply

    def show_if_unseen(self, reply: ChatResponse) -> None:
        if not self.shown and reply.choice.message.content:
            self._emit(TextDelta(reply.choice.message.content))

    def _show_reasoning(self, text: str) -> None:
        self._emit(ReasoningDelta(text))
