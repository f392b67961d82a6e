"""What a connection needs from the stdio and HTTP transports."""

from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import ciel


class Transport(Protocol):
    """One run of a server's program, or one session with its URL. It is opened once."""

    modes: tuple[str, ...]
    """The SDK's ways to agree on a protocol version, in the order in which to try them."""

    is_wedged: bool
    """The session sets it when the server no longer answers, so that closing does not wait."""

    rejection: ciel.TokenRejected | None
    """The server's latest refusal of the user's token, if there has been one."""

    @property
    def is_broken(self) -> bool:
        """Tell whether the server is known to be gone."""

    def open(self) -> AbstractAsyncContextManager[Any]:
        """Open the SDK's pair of message streams."""

    def diagnosis(self) -> str:
        """Return what is known about the server's failure, or "". The text is not masked yet."""
