"""A tenant's own server, `mcp.NAME` in its table. Whoever wrote that table is not trusted.

The table has no key that starts a program, reads a file or names a connection, and nothing of the
operator's is merged into it.
"""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic

import ciel
from ciel_bridges._consume.config import Headers, Networks, Server, ServerConfig
from ciel_bridges._consume.limits import UNTRUSTED
from ciel_bridges._consume.secrets import likely_secrets
from ciel_bridges._consume.toolset import build_toolset
from ciel_bridges._extras import MissingExtra, require, require_sibling

_OPERATORS_KEYS = ("command", "args", "env", "cwd", "connection")
_LONGEST_HEADER = 8192
# With these, a request could pass for another one at a proxy, or get around the limits.
_RESERVED_HEADER = re.compile(
    r"host|connection|upgrade|te|expect|(content|transfer|proxy)-.*|accept-encoding"
)

Name = Annotated[str, pydantic.Field(max_length=200)]


class OwnServerSettings(ciel.Settings):
    url: str = pydantic.Field(max_length=2048, repr=False, exclude=True)
    headers: Headers = pydantic.Field(default={}, max_length=32, repr=False, exclude=True)
    type: Literal["http", "sse"] = "http"
    description: str = pydantic.Field(default="", max_length=2000)
    prefix: str = pydantic.Field(default="", pattern=r"^[A-Za-z0-9_.-]{0,64}$")
    tools: list[Name] | None = pydantic.Field(default=None, max_length=UNTRUSTED.tools)
    exclude: list[Name] = pydantic.Field(default=[], max_length=UNTRUSTED.tools)
    timeout: float = pydantic.Field(default=60, gt=0, le=300)
    start_timeout: float = pydantic.Field(default=20, gt=0, le=60)
    secrets: list[pydantic.SecretStr] = pydantic.Field(default=[], max_length=32)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _has_no_key_of_the_operator(cls, table: Any) -> Any:
        for key in _OPERATORS_KEYS if isinstance(table, dict) else ():
            if key in table:
                raise ValueError(f"only the operator may set {key}. Give a url and headers.")
        return table

    @pydantic.field_validator("url")
    @classmethod
    def _is_a_web_address(cls, url: str) -> str:
        url = url.strip()
        try:
            parts = urlsplit(url)
            is_usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:  # Its text would quote the address, which may hold a secret.
            is_usable = False
        if not is_usable or " " in url or not url.isprintable():
            raise ValueError("expected an address such as https://example.com/mcp.")
        return url

    @pydantic.field_validator("headers")
    @classmethod
    def _has_no_reserved_header(cls, headers: dict[str, str]) -> dict[str, str]:
        for name, value in headers.items():
            if len(name) + len(value) > _LONGEST_HEADER:
                raise ValueError(f"a header may have {_LONGEST_HEADER:,} characters.")
            if _RESERVED_HEADER.fullmatch(name):
                raise ValueError(f"the header {name} cannot be set. Remove it.")
        return headers

    @pydantic.field_validator("secrets")
    @classmethod
    def _gather_secrets(cls, named: list[Any], info: pydantic.ValidationInfo) -> list[Any]:
        return [*named, *map(pydantic.SecretStr, likely_secrets(info.data))]

    @pydantic.model_validator(mode="after")
    def _can_connect(self) -> Self:
        try:
            require("mcp")
            require_sibling("http", "A tenant's own MCP server")
        except MissingExtra as error:
            raise ValueError(str(error)) from None
        return self


def own_toolset(name: str, *, allow_private: Networks) -> ciel.Toolset:
    """Return the toolset that serves every tenant with an own server of this name."""

    def server_for(tenant_id: str | None, settings: OwnServerSettings) -> Server:
        keys = {key: value for key, value in settings if key != "secrets"}
        config = ServerConfig.model_construct(**keys)
        return Server(name, config, Path(), limits=UNTRUSTED, allow_private=allow_private)

    return build_toolset(name, OwnServerSettings, server_for)
