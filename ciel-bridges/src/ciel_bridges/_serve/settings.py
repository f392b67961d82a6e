"""The keys of `[mcp]` that are for the HTTP server."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

import pydantic

from ciel.runtime import Config, read_table
from ciel_bridges._serve.network import read_origin


class ServeSettings(pydantic.BaseModel):
    allowed_origins: list[Annotated[str, pydantic.AfterValidator(read_origin)]] = []
    sessions_per_tenant: pydantic.PositiveInt = 1000
    requests_per_tenant: pydantic.PositiveInt = 512

    @classmethod
    def keys_in(cls, section: Mapping[str, Any]) -> list[str]:
        """Return which of these keys a section sets. A table of such a name is a server."""
        return [key for key in cls.model_fields if not isinstance(section.get(key, {}), dict)]

    @classmethod
    def of(cls, config: Config) -> Self:
        section = config.section("mcp")
        table = {key: section[key] for key in cls.keys_in(section)}
        return read_table(cls, table, lambda problem, *keys: config.error(problem, "mcp", *keys))
