"""The contract with a model, and its errors.

`OpenAICompatibleProvider`, `OpenAIProvider`, `AnthropicProvider` and `GeminiProvider` can be
imported from here too. They come from ciel-models.
"""

from typing import Any

from ciel._setup import discovery
from ciel._setup.plugins import load_provider
from ciel._values.errors import (
    AuthenticationError,
    BadRequestError,
    ConfigError,
    ContextTooLongError,
    ProviderError,
    RateLimitError,
    UnavailableError,
)
from ciel._values.provider import ChatProvider
from ciel._values.schema import map_schema

__all__ = [
    "AuthenticationError",
    "BadRequestError",
    "ChatProvider",
    "ContextTooLongError",
    "ProviderError",
    "RateLimitError",
    "UnavailableError",
    "load_provider",
    "map_schema",
]

_EXPORTED = ("OpenAICompatibleProvider", "OpenAIProvider", "AnthropicProvider", "GeminiProvider")


def __getattr__(name: str) -> Any:
    if name not in _EXPORTED:
        raise AttributeError(f"module 'ciel.providers' has no attribute {name!r}")
    try:
        return globals().setdefault(name, discovery.load(discovery.EXPORTS, name))
    except ConfigError as error:
        raise ImportError(str(error)) from None
