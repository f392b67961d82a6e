"""The provider behind `model="local"`."""

from __future__ import annotations

import functools
import re
import weakref
from contextlib import aclosing

import attrs

from ciel.providers import ChatProvider, ContextTooLongError
from ciel.runtime import ChatMessage, ChatRequest, ChatResponse
from ciel_models import OpenAICompatibleProvider
from ciel_models._deadline import WHOLE_SECONDS
from ciel_models._local._server import Server
from ciel_models._local._sharing import shared_model
from ciel_models._local._techniques import (
    Reply,
    Technique,
    coached,
    forced_tools,
    native,
    prompted,
    typed,
)
from ciel_models._local._weights import DEFAULT
from ciel_models._media import MediaLimits
from ciel_models._options import option
from ciel_models._repair import Rules, repair, with_user_messages_joined

# A small model can ramble until its context is full, and hold up every request behind it.
_DEFAULT_MODEL_OPTIONS = {"max_tokens": 1024, "temperature": 0}
_OTHER_MODEL_OPTIONS = {"max_tokens": 4096}
_RULES = Rules(api="local", media=MediaLimits(types=frozenset()))
# llama.cpp would read these, wherever they stand, as the end of one turn or the start of another.
_TEMPLATE_MARK = re.compile(r"<(?=\|\w{1,40}\|>|/?tool_(?:call|response)>|(?:start|end)_of_turn>)")


class LocalProvider(ChatProvider):
    """Runs the default model, or a GGUF file. Nothing is fetched or started before a request."""

    vendor = "llama.cpp"
    is_serial = True

    def __init__(self, model: str | None) -> None:
        self.model = model or DEFAULT.repository
        self._defaults = _OTHER_MODEL_OPTIONS if model else _DEFAULT_MODEL_OPTIONS
        self.default_max_tokens = self._defaults["max_tokens"]
        self._model = shared_model(model)
        self._chats: weakref.WeakKeyDictionary[Server, ChatProvider] = weakref.WeakKeyDictionary()

    def supports_output(self, request: ChatRequest) -> bool:
        return request.output is not None and not option(request, "response_format")

    async def complete(self, request: ChatRequest) -> ChatResponse:
        *_, response = [piece async for piece in self.stream(request)]
        assert isinstance(response, ChatResponse)
        return response

    async def stream(self, request: ChatRequest) -> Reply:
        server = await self._model.server(self)
        messages = with_user_messages_joined(repair(request, _RULES).request.messages)
        request = attrs.evolve(
            request,
            messages=tuple(map(_as_plain_text, messages)),
            model=None,
            search=None,
            # Requests take turns, and a long prompt takes minutes on a small CPU.
            options={**self._defaults, "timeout": WHOLE_SECONDS, **request.options},
        )
        chat = self._chats.setdefault(server, connect(server.url, server.api_key))
        ask = self._technique(server, request)
        if request.output:
            ask = functools.partial(typed, ask)
        try:
            async with aclosing(ask(chat, request)) as pieces:
                async for piece in pieces:
                    yield piece
        except ContextTooLongError as error:
            raise ContextTooLongError(
                f"{error} Shorten the conversation, offer fewer tools or raise CIEL_LOCAL_CONTEXT.",
                status=error.status,
            ) from error

    async def aclose(self) -> None:
        try:
            for chat in list(self._chats.values()):
                await chat.aclose()
        finally:
            self._model.release(self)

    def _technique(self, server: Server, request: ChatRequest) -> Technique:
        if forced_tools(request):  # under llama.cpp's own `required`, a model may talk on instead
            return prompted
        if self._model.name is None:
            return coached
        return native if server.template_has_tools else prompted


def connect(url: str, api_key: str) -> ChatProvider:
    def client() -> object:
        import openai

        from ciel_models._connections import http_client

        return openai.AsyncOpenAI(
            base_url=f"{url}/v1",
            api_key=api_key,
            max_retries=0,
            default_headers={"Connection": "close"},  # llama.cpp drops idle ones unannounced
            # It never goes through a proxy.
            http_client=http_client(openai.DefaultAsyncHttpx2Client, trust_env=False),
        )

    return OpenAICompatibleProvider(client=client, default_model="local")


def _as_plain_text(message: ChatMessage) -> ChatMessage:
    text = _TEMPLATE_MARK.sub("<\N{ZERO WIDTH SPACE}", message.content)
    return attrs.evolve(message, content=text)
