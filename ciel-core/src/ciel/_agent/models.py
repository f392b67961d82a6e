"""Choosing each tenant's model, and asking it."""

from __future__ import annotations

import asyncio
import contextlib
import random
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ciel._aio.cache import Cache
from ciel._setup.plugins import load_provider, provider_from
from ciel._setup.table import ModelChoice
from ciel._setup.tenant import Tenant
from ciel._toolbox import Toolbox
from ciel._values.chat import ChatRequest, ChatResponse
from ciel._values.errors import ConfigError, RateLimitError, UnavailableError
from ciel._values.provider import ChatProvider

MAX_PROVIDERS = 10_000
LONGEST_WAIT = 60


class Model(NamedTuple):
    provider: ChatProvider
    vendor: str
    name: str | None
    options: Mapping[str, Any]


class Models:
    """A `provider` serves everyone. Otherwise: the tenant's model, the agent's, the config's."""

    def __init__(
        self,
        toolbox: Toolbox,
        provider: ChatProvider | None,
        model: str | None,
        options: Mapping[str, Any],
    ) -> None:
        if provider is not None and (
            isinstance(provider, type) or not hasattr(provider, "complete")
        ):
            raise TypeError(
                f"provider= takes an object with `async complete(request)`, not {provider!r}. "
                "To name a model, use model=."
            )
        self._toolbox = toolbox
        self._fixed = None
        if provider is not None:
            self._fixed = Model(provider, type(provider).__name__, model, options)
        self._asked = ModelChoice(model, options=options)
        self._built: Cache[object, ChatProvider] = Cache(MAX_PROVIDERS)
        if self._fixed is None and (model or not toolbox._engine.tenancy.is_declared):
            self._build(self._default())  # A mistake shows now, not in the first run.

    def choose(self, tenant: Tenant) -> Model:
        if self._fixed:
            return self._fixed
        choice = self._default()
        for layer in tenant.layers[1:]:
            choice = layer.model_choice().over(choice)
        return self._build(choice)

    def take_built(self) -> list[ChatProvider]:
        """The providers that were built here, for their owner to close."""
        return [provider for provider in self._built.drain() if hasattr(provider, "aclose")]

    def _default(self) -> ModelChoice:
        return self._asked.over(self._toolbox.config._common.model_choice())

    def _build(self, choice: ModelChoice) -> Model:
        if not choice.name:
            raise ConfigError(
                'No model is chosen. Pass model="local", model="openai:NAME" or provider=, '
                "or set `model` in the config."
            )
        scheme, _, name = choice.name.partition(":")
        key = (choice.name, choice.api_key, choice.base_url)
        if (provider := self._built.get(key)) is None:
            provider = provider_from(self._toolbox.plugins, *key) or load_provider(
                choice.name, api_key=choice.api_key, base_url=choice.base_url
            )
            self._built.put(key, provider)
        return Model(provider, scheme, name or None, choice.options or {})


async def ask(
    provider: ChatProvider,
    request: ChatRequest,
    retries: int,
    on_text: Callable[[str], None] | None,
) -> ChatResponse:
    """The model's reply. Only the request is retried, and only while none of it has been shown."""
    stream = _Stream(on_text) if on_text else None
    while True:
        try:
            reply = await (stream.read(provider, request) if stream else provider.complete(request))
        except (RateLimitError, UnavailableError) as error:
            wait = random.uniform(0.5, 1.5) if error.retry_after is None else error.retry_after
            if not retries or (stream and stream.has_shown_text) or wait > LONGEST_WAIT:
                raise
            retries -= 1
            await asyncio.sleep(wait)
        else:
            if not isinstance(reply, ChatResponse):
                raise TypeError(f"A provider answers with a ChatResponse, not {type(reply)}.")
            return reply


class _Stream:
    def __init__(self, on_text: Callable[[str], None]) -> None:
        self.has_shown_text = False
        self._on_text = on_text

    async def read(self, provider: ChatProvider, request: ChatRequest) -> ChatResponse:
        reply = None
        pieces: Any = getattr(type(provider), "stream", ChatProvider.stream)(provider, request)
        async with contextlib.aclosing(pieces):
            async for piece in pieces:
                if not isinstance(piece, str):
                    reply = piece
                elif piece:
                    self.has_shown_text = True
                    self._on_text(piece)
        if not isinstance(reply, ChatResponse):
            raise UnavailableError("The model's stream ended before its reply was whole.")
        if not self.has_shown_text and reply.choice.message.content:
            self._on_text(reply.choice.message.content)
        return reply
