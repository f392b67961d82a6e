"""The operator's `[settings.code]`."""

from pydantic import Field

import ciel

MAX_TIMEOUT = 600


class CodeSettings(ciel.Settings):
    """How much one script may use, and how many scripts a tenant may run at once."""

    timeout: float = Field(default=120, gt=0, le=MAX_TIMEOUT)
    cpu_seconds: float = Field(default=10, gt=0, le=MAX_TIMEOUT)
    memory_mb: int = Field(default=256, ge=32, le=65_536)
    max_calls: int = Field(default=500, ge=1, le=10_000)
    max_output_chars: int = Field(default=16_000, ge=200, le=1_000_000)
    max_recursion: int = Field(default=200, ge=20, le=1000)
    max_code_chars: int = Field(default=50_000, ge=100, le=200_000)
    max_scripts: int = Field(default=4, ge=1, le=256)
    type_check: bool = True
