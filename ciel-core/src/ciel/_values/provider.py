"""The seam between an agent and a model."""

from __future__ import annotations

import abc
from collections.abc import AsyncIterator

from ciel._values.chat import ChatRequest, ChatResponse


class ChatProvider(abc.ABC):
    """Talks to a model. Only `complete` is required.

    One provider serves every thread and event loop of its agent. It makes one attempt per
    request: the agent retries after a `RateLimitError` or an `UnavailableError`.
    """

    @abc.abstractmethod
    async def complete(self, request: ChatRequest) -> ChatResponse:
        """Ask the model and return its whole reply."""

    async def stream(self, request: ChatRequest) -> AsyncIterator[str | ChatResponse]:
        """Yield the reply's text in pieces as it comes, and last of all the whole reply."""
        yield await self.complete(request)

    async def aclose(self) -> None:  # noqa: B027
        """Release what this provider opened."""
