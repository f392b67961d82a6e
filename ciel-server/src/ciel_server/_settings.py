"""The table `[server]`. This module is also the plugin of that name."""

import re
from typing import Annotated

import pydantic
from pydantic import AfterValidator, Field, PositiveInt

import ciel
from ciel.runtime import Config
from ciel_bridges.serving import read_origin

MEGABYTE = 2**20
_PUBLIC_URL = 'give the https address of the console, as in "https://desk.example.com/agent".'


def _read_host(host: str) -> str:
    if not re.fullmatch(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*", host, re.ASCII):
        raise ValueError('a host has no scheme or port, as in "desk.example.com" or "*.test".')
    return host.lower()


def _read_public_url(url: str) -> str:
    scheme, _, rest = url.strip().partition("://")
    host, slash, path = rest.partition("/")
    origin, path = f"{scheme}://{host}", slash + path
    is_web = re.fullmatch(r"https://[^*]+|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", origin)
    if not is_web or not re.fullmatch(r"(/\.*[\w~%:@-][\w.~%:@-]*)*/?", path, re.ASCII):
        raise ValueError(_PUBLIC_URL)
    try:
        return read_origin(origin.lower()) + path.removesuffix("/")
    except ValueError:
        raise ValueError(_PUBLIC_URL) from None


class Limits(ciel.Settings):
    """The table `[server.limits]`. Each process counts for itself."""

    requests_per_minute: PositiveInt = 1200
    messages_per_minute: PositiveInt = 60
    bytes_per_minute: PositiveInt = 64 * MEGABYTE
    requests_per_caller: PositiveInt = 128
    streams_per_caller: PositiveInt = 32
    streams_per_tenant: PositiveInt = 2000
    runs_per_caller: PositiveInt = 16
    runs_per_tenant: PositiveInt = 1000
    body_bytes: PositiveInt = MEGABYTE
    chat_body_bytes: PositiveInt = 16 * MEGABYTE
    message_characters: PositiveInt = 100_000
    attachments: pydantic.NonNegativeInt = 10
    attachment_bytes: PositiveInt = 10 * MEGABYTE


class Settings(ciel.Settings):
    """The server's settings. `approvers` maps a tool's name, or a pattern, to roles."""

    approvers: dict[str, list[str]] = Field(default_factory=dict)
    allowed_hosts: list[Annotated[str, AfterValidator(_read_host)]] = Field(default_factory=list)
    allowed_origins: list[Annotated[str, AfterValidator(read_origin)]] = Field(default_factory=list)
    public_url: Annotated[str, AfterValidator(_read_public_url)] | None = None
    drain_seconds: float = Field(default=25, ge=0, le=3600)
    max_turns: PositiveInt = 10
    limits: Limits = Field(default_factory=Limits)


@ciel.hookimpl
def ciel_configure(config: Config) -> None:
    """Validate the table when the toolbox is built."""
    config.read("server", Settings)
