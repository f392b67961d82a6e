"""What a link needs of a way to a server."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

MAX_REPLY_BYTES = 64 * 1024 * 1024
TOO_LARGE = "It sent a message of over 64 MiB."


class Channel(Protocol):
    """One run of a program, or one session with an address. It is opened once."""

    modes: tuple[str, ...]
    """The SDK's ways to agree on a protocol version, in the order in which to try them."""

    @property
    def is_broken(self) -> bool:
        """Whether the server is known to be gone."""

    def open(self) -> AbstractAsyncContextManager[Any]:
        """The SDK's pair of message streams."""

    def diagnosis(self) -> str:
        """What is known of why it failed, in sentences; or nothing. It is not masked yet."""
