"""What `[settings.file]` may hold."""

from pydantic import Field

import ciel


class FileSettings(ciel.WorkspaceSettings):
    """The workspace (`root`, `shared`) and the limits of the file tools."""

    read_only: bool = False
    page_size: int = Field(default=30_000, ge=100)
    """The most characters of content, entries or matches in one result."""
    max_write_bytes: int = Field(default=20_000_000, gt=0)
    """The largest file that can be written or edited."""
    max_image_bytes: int = Field(default=5_000_000, gt=0)
    search_timeout: float = Field(default=10, gt=0, le=45)
    """Seconds after which a search or a listing returns what it has."""

    @property
    def writable(self) -> bool:
        return not self.read_only
