"""How much a server may send, by how far it is trusted."""

from typing import NamedTuple

MIB = 1024 * 1024


class Limits(NamedTuple):
    """Sizes are in characters, and None means that there is no limit."""

    message_bytes: int
    tools: int
    list_size: int | None = None
    description_size: int | None = None
    schema_size: int | None = None

    @property
    def too_large(self) -> str:
        return f"It sent a message of over {self.message_bytes // MIB} MiB."


TRUSTED = Limits(message_bytes=64 * MIB, tools=10_000)
UNTRUSTED = Limits(
    message_bytes=8 * MIB,
    tools=2000,
    list_size=8_000_000,
    description_size=2000,
    schema_size=50_000,
)
