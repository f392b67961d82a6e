"""The steps of a request, which are the same for every vendor.

A provider supplies a client, a way to send JSON through it, and three steps without I/O: encode
a request, gather a stream into the reply that would have come whole, and decode a whole reply.
Before it is encoded, a request is repaired (`_repair`). After a refusal that has a remedy, it is
adjusted and sent again (`_recovery`).
"""

from __future__ import annotations

import abc
import asyncio
import contextlib
import functools
import importlib.util
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import Any, ClassVar, Protocol, cast
from urllib.parse import urlsplit

import attrs

import ciel
from ciel.events import ReasoningDelta
from ciel.providers import AuthenticationError, ChatProvider, ProviderError, UnavailableError
from ciel.runtime import ChatRequest, ChatResponse, ResourcePool, ThreadPool
from ciel_models._adjustments import NONE, Adjustments
from ciel_models._borrowed import BorrowedClient
from ciel_models._deadline import Deadline
from ciel_models._failures import ReplyError, error_body, explain
from ciel_models._hosts import host_of_client, vendor_of_client, vendor_of_host
from ciel_models._messages import Json, Piece
from ciel_models._output import with_output_as_tool
from ciel_models._recovery import Recovery
from ciel_models._repair import Repaired, Rules

BUILD_SECONDS = 120

_threads = ThreadPool(32)  # They build clients, which blocks while an SDK is imported.


@attrs.frozen(kw_only=True)
class SdkPackage:
    """Where a provider finds its SDK, and its settings in the environment."""

    module: str
    extra: str
    key_variables: tuple[str, ...]
    url_variable: str


@attrs.frozen
class WholeReply:
    """What a server answers if it ignores the wish for a stream."""

    reply: Json


class StreamAccumulator(Protocol):
    """Gathers the events of one stream."""

    def reasoning_in(self, event: Json) -> str:
        """Return the text that an event adds to the model's reasoning, or to its summary."""

    def add(self, event: Json) -> str:
        """Take an event, and return the text that it adds to the answer."""

    def whole(self) -> Json | None:
        """The reply as it would have come unstreamed, or None if its end has not come."""


class SdkProvider(ChatProvider):
    """A provider that reaches its model through the vendor's SDK."""

    _package: ClassVar[SdkPackage]
    _accumulator: ClassVar[type[StreamAccumulator]]

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        default_model: str | None = None,
        client: Any = None,
        strict: bool = False,
    ) -> None:
        """Set the provider up. Nothing is imported or opened before the first request.

        Args:
            base_url: The server, if it is not the vendor's own.
            api_key: `None` reads the vendor's usual variable, and `""` sends no key.
            default_model: The model for requests that name none.
            client: An async SDK client of your own, which is never closed and serves one event
                loop; or a function that builds one, which is called for each loop.
            strict: Have the vendor hold the model to each tool's schema, where it can.
        """
        if client is not None and (base_url or api_key is not None):
            raise ciel.ConfigError("A client has its own base_url and api_key. Set them there.")
        if client is None:
            _require_sdk(self._package, type(self).__name__)
            base_url = base_url or os.environ.get(self._package.url_variable)
        self.model = default_model
        self._base_url = _checked_url(base_url) if base_url else None
        self._api_key = api_key
        self._strict = strict
        self._build = client if callable(client) else None
        self._borrowed = None
        # It is None for the vendor's own server, and empty until a function has built a client.
        self._host = "" if self._build else None
        if self._base_url:
            self._host = urlsplit(self._base_url).hostname or ""
            self.vendor = vendor_of_host(self._host) or self.vendor
        if client is not None and not callable(client):
            self._borrowed = BorrowedClient(self._adopted(client))
        self._pool = ResourcePool()
        self._learned: dict[str, Adjustments] = {}

    def __repr__(self) -> str:
        return f"{type(self).__name__}(default_model={self.default_model!r})"

    @property
    def default_model(self) -> str | None:
        """The model for requests that name none. It is the same as `model`."""
        return self.model

    @default_model.setter
    def default_model(self, name: str | None) -> None:
        self.model = name

    def supports_output(self, request: ChatRequest) -> bool:
        """Tell whether the vendor can hold the answer to `request.output`, beside its tools."""
        model = request.model or self.model or ""
        if request.output is None or "output" in self._learned.get(model, NONE).without:
            return False
        return self._takes_output(attrs.evolve(request, model=model), request.output.parameters)

    async def complete(self, request: ChatRequest) -> ChatResponse:
        """Ask the model and return its whole reply."""
        *_, reply = [piece async for piece in self._exchange(request, streamed=False)]
        assert isinstance(reply, ChatResponse)
        return reply

    async def stream(self, request: ChatRequest) -> AsyncIterator[Piece]:
        """Yield the reply's text in pieces as it comes, and last of all the whole reply."""
        async with contextlib.aclosing(self._exchange(request, streamed=True)) as pieces:
            async for piece in pieces:
                yield piece

    async def aclose(self) -> None:
        """Close the clients that this provider built."""
        await self._pool.aclose()

    async def _exchange(self, request: ChatRequest, *, streamed: bool) -> AsyncGenerator[Piece]:
        request = self._with_model(request)
        if request.stream_reasoning and not streamed:
            request = attrs.evolve(request, stream_reasoning=False)
        async with self._client() as client:
            if not self.supports_output(request):  # Middleware may have changed the model.
                request = with_output_as_tool(request)
            deadline = Deadline(request.options.get("timeout"))
            encode = functools.partial(self._encode, client=client, streamed=streamed)
            with self._translating_errors(client):
                recovery = Recovery(request, self._rules(request, client), encode, self._learned)
                reply, has_shown_text = None, False
                while reply is None:
                    pieces = self._attempt(client, recovery, deadline)
                    try:
                        async for piece in pieces:
                            if isinstance(piece, ChatResponse):
                                reply = piece
                            elif streamed:
                                has_shown_text = True
                                yield piece
                    except Exception as error:
                        if has_shown_text or not self._adjusts(recovery, error, client):
                            raise
                    finally:
                        await pieces.aclose()
        yield recovery.remember(reply)

    async def _attempt(
        self, client: Any, recovery: Recovery, deadline: Deadline
    ) -> AsyncGenerator[Piece]:
        body = dict(recovery.body)
        if not body.pop("stream", False):
            reply = await deadline.wait_for(self._send(client, body))
            yield self._read(reply, recovery.sent, client)
            return
        accumulator, end = self._accumulator(), object()
        shows_reasoning = recovery.sent.request.stream_reasoning
        async with contextlib.aclosing(self._send_streamed(client, body)) as events:
            while (event := await deadline.wait_for(anext(events, end))) is not end:
                if isinstance(event, WholeReply):
                    response = self._read(event.reply, recovery.sent, client)
                    if response.choice.message.content:
                        yield response.choice.message.content
                    yield response
                    return
                with _expecting_format():
                    reasoning = shows_reasoning and accumulator.reasoning_in(cast(Json, event))
                    text = accumulator.add(cast(Json, event))
                if reasoning:
                    yield ReasoningDelta(reasoning)
                if text:
                    yield text
        with _expecting_format():
            whole = accumulator.whole()
        if whole is None:
            raise ReplyError("The reply broke off before its end.")
        yield self._read(whole, recovery.sent, client)

    def _adjusts(self, recovery: Recovery, error: Exception, client: Any) -> bool:
        if isinstance(error, ciel.CielError):
            return False
        return recovery.adjust(self._explained(error, client), str(error_body(error)))

    @abc.abstractmethod
    def _new_client(self, key: str) -> Any:
        """A client that never retries. It is built in a thread, as importing an SDK is slow."""

    @abc.abstractmethod
    def _checked_client(self, client: Any) -> Any:
        """A user's client in the form that this provider calls, or a `ConfigError`."""

    @abc.abstractmethod
    def _takes_output(self, request: ChatRequest, schema: Json) -> bool:
        """Tell whether the request's model can be held to this schema, and still call tools."""

    @abc.abstractmethod
    def _rules(self, request: ChatRequest, client: Any) -> Rules: ...

    @abc.abstractmethod
    def _encode(self, sent: Repaired, *, client: Any, streamed: bool) -> Json:
        """The request's body. Its key `stream` says whether the reply is to come as a stream."""

    @abc.abstractmethod
    async def _send(self, client: Any, body: Json) -> Json: ...

    @abc.abstractmethod
    def _send_streamed(self, client: Any, body: Json) -> AsyncGenerator[Json | WholeReply]: ...

    @abc.abstractmethod
    def _decode(self, reply: Json, sent: Repaired, client: Any) -> ChatResponse: ...

    def _advice(self, status: int | None) -> str:
        """What a user can do about a failure with this HTTP status."""
        if status == 401 and self._api_key is None and not (self._borrowed or self._build):
            return f"The key is read from {self._package.key_variables[0]}."
        return ""

    def _needs_key(self) -> bool:
        return True

    def _read(self, reply: Json, sent: Repaired, client: Any) -> ChatResponse:
        with _expecting_format():
            if reply.get("error"):
                raise ReplyError(reply)
            return self._decode(reply, sent, client)

    def _with_model(self, request: ChatRequest) -> ChatRequest:
        if request.model:
            return request
        if not self.default_model:
            raise ciel.ConfigError(f"No model is named. Give {type(self).__name__} default_model=.")
        return attrs.evolve(request, model=self.default_model)

    def _given_key(self) -> str:
        if self._api_key is not None:
            return self._api_key.strip()
        values = (os.environ.get(name, "").strip() for name in self._package.key_variables)
        return next(filter(None, values), "")

    def _checked_key(self) -> str:
        key = self._given_key()
        if not key and (self._api_key is None or not self._base_url) and self._needs_key():
            variables = " or ".join(self._package.key_variables)
            fix = f"Set {variables}, or pass api_key." if self._api_key is None else "It is empty."
            raise AuthenticationError(f"{type(self).__name__} has no API key. {fix}")
        if not (key.isascii() and key.isprintable()):
            raise AuthenticationError(
                "The API key holds a line break or a character outside ASCII. Copy it again."
            )
        return key

    def _client(self) -> contextlib.AbstractAsyncContextManager[Any]:
        if self._borrowed:
            return contextlib.nullcontext(self._borrowed.for_this_loop())
        key = "" if self._build else self._checked_key()
        return self._pool.lease(key, lambda: self._opened(key))

    @contextlib.asynccontextmanager
    async def _opened(self, key: str) -> AsyncIterator[Any]:
        timer = asyncio.timeout(BUILD_SECONDS)
        try:
            async with timer:
                if self._build:
                    client = self._adopted(await _threads.run(self._build))
                else:
                    client = await _threads.run(self._new_client, key)
        except TimeoutError:
            if not timer.expired():
                raise
            raise UnavailableError(f"The client was not built in {BUILD_SECONDS} s.") from None
        async with client:
            yield client

    def _adopted(self, client: Any) -> Any:
        checked = self._checked_client(client)
        self.vendor = vendor_of_client(client) or self.vendor
        self._host = host_of_client(client)
        return checked

    @contextlib.contextmanager
    def _translating_errors(self, client: Any) -> Iterator[None]:
        try:
            yield
        except ciel.CielError:
            raise
        except Exception as error:
            # The cause is left out, because a server may have echoed the key into it.
            raise self._explained(error, client) from None

    def _explained(self, error: Exception, client: Any) -> ProviderError:
        keys = [self._given_key(), getattr(client, "api_key", None)]
        return explain(error, keys=keys, advice=self._advice)


@contextlib.contextmanager
def _expecting_format() -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ReplyError(
            f"The reply is not in this API's format ({error!r}). Is base_url right?"
        ) from error


def _require_sdk(package: SdkPackage, provider: str) -> None:
    with contextlib.suppress(ModuleNotFoundError):
        if importlib.util.find_spec(package.module):
            return
    raise ciel.PluginError(
        f"{provider} needs the package {package.module}. In Ciel's folder, run: "
        f"pip install ./ciel-core './ciel-models[{package.extra}]'"
    )


def _checked_url(url: str) -> str:
    url = str(url).strip()
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    # The text itself is not shown, because a URL may hold a password.
    raise ciel.ConfigError("base_url must be a whole URL, such as http://localhost:8080/v1.")
