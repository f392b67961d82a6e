"""The config of an MCP server: what the operator fixes, and what each tenant adds."""

import os
import re
import shutil
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import pydantic

import ciel
from ciel.runtime import tenant_segment
from ciel_bridges._consume.limits import TRUSTED, UNTRUSTED, Limits
from ciel_bridges._consume.secrets import likely_secrets
from ciel_bridges._extras import MissingExtra, require

if TYPE_CHECKING:
    from ciel_sandbox import IsolationSettings

TENANT = "{tenant_id}"


def _as_text(value: object) -> object:
    """Convert a value to text, since people write `PORT = 8080` and `DEBUG = true`."""
    if isinstance(value, pydantic.SecretStr):
        return value.get_secret_value()
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | PurePath) else value


def _checked_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError("a header's name has only letters, digits and hyphens.")
        if not re.fullmatch(r"[\t -~]*", value.strip()):
            raise ValueError(f"the header {name} must be one line of ASCII text.")
    # In lower case, so that a tenant's header replaces the common one however it is spelt.
    return {name.lower(): value.strip() for name, value in headers.items()}


Text = Annotated[str, pydantic.BeforeValidator(_as_text)]
Headers = Annotated[dict[str, Text], pydantic.AfterValidator(_checked_headers)]
Seconds = Annotated[float, pydantic.Field(gt=0, allow_inf_nan=False)]
Networks = bool | tuple[pydantic.IPvAnyNetwork, ...]


class TenantSettings(ciel.Settings):
    """The table `[settings.NAME]`. The command and the URL are the same for every tenant."""

    args: list[Text] = pydantic.Field(default=[], repr=False, exclude=True)
    env: dict[str, Text] = pydantic.Field(default={}, repr=False, exclude=True)
    headers: Headers = pydantic.Field(default={}, repr=False, exclude=True)
    secrets: list[pydantic.SecretStr] = pydantic.Field(default=[])


class ServerConfig(pydantic.BaseModel):
    """The table `[mcp.NAME]`."""

    model_config = pydantic.ConfigDict(frozen=True, hide_input_in_errors=True)

    command: Text | None = None
    args: list[Text] = pydantic.Field(default=[], repr=False)
    env: dict[str, Text] = pydantic.Field(default={}, repr=False)
    cwd: Text | None = None
    url: str | None = pydantic.Field(default=None, repr=False)
    headers: Headers = pydantic.Field(default={}, repr=False)
    connection: str | None = pydantic.Field(default=None, pattern=r"\S")
    type: Literal["stdio", "http", "sse"] | None = None
    description: str = ""
    prefix: str = ""
    tools: list[str] | None = None
    exclude: list[str] = pydantic.Field(default=[])
    timeout: Seconds = 60
    start_timeout: Seconds = 60

    @pydantic.field_validator("command", "url")
    @classmethod
    def _trimmed(cls, value: str | None) -> str | None:
        return value and value.strip()

    @pydantic.model_validator(mode="after")
    def _has_command_or_url(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set either command, for a program to start, or url.")
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError(f"type {self.type!r} needs {'url' if self.command else 'command'}.")
        if self.url and not re.match(r"(?i)https?://[^\s/]", self.url):
            raise ValueError("url must start with http:// or https://.")
        self.refuse_keys_of_other_transport(dict(self))
        return self

    def refuse_keys_of_other_transport(self, values: Mapping[str, Any]) -> None:
        other = "url" if self.command else "command"
        keys = ["headers", "connection"] if self.command else ["args", "env", "cwd"]
        for key in filter(values.get, keys):
            raise ValueError(f"{key} is for a server that has a {other}.")
        if self.connection and "authorization" in values.get("headers", ()):
            raise ValueError("connection sends the user's token. Remove the header Authorization.")

    @property
    def account(self) -> ciel.Connection | None:
        """The connection whose token the server gets, with the URL that discovery starts from."""
        if not (self.connection and self.url):
            return None
        if TENANT in self.url:  # There is no one address, so [connections] must have the settings.
            return ciel.Connection(self.connection)
        # The URL is stored, and is sent to the authorization server, so it must hold no secret.
        parts = urlsplit(self.url)
        has_secret = any(likely_secrets({"url": f"https://host?{parts.query}"}))
        host, query = parts.netloc.rpartition("@")[2], "" if has_secret else parts.query
        resource = parts._replace(netloc=host, query=query, fragment="").geturl()
        return ciel.Connection(self.connection, resource=resource)

    def find_program(self, folder: Path, search_path: str | None) -> str | None:
        """Return the full path of the command, or None if this machine does not have it."""
        wanted = os.path.expanduser(self.command or "")
        is_path = bool(os.path.dirname(wanted))
        program = shutil.which(folder / wanted if is_path else wanted, path=search_path)
        return program and os.path.abspath(program)

    def refuse_command_line(self, folder: Path, search_path: str | None) -> None:
        """Refuse a command that includes arguments. A program's own path may contain spaces."""
        command = self.command or ""
        starts_with_path = bool(os.path.dirname(command.partition(" ")[0]))
        _, *arguments = command.split(" -" if starts_with_path else " ")
        if arguments and not self.find_program(folder, search_path):
            # Only the first word is quoted, because the rest may hold a secret.
            program = command.partition(" ")[0]
            raise ValueError(
                f"command must be a program alone. Put what follows {program} in args."
            )

    def for_tenant(self, tenant_id: str | None, settings: TenantSettings, folder: Path) -> Self:
        """Return this config with a tenant's settings and id. It creates the tenant's `cwd`."""
        segment = tenant_segment(tenant_id)

        def with_id(text: str) -> str:
            return text.replace(TENANT, segment)

        cwd = folder / Path(with_id(self.cwd or ".")).expanduser()
        if TENANT in (self.cwd or ""):
            cwd.mkdir(parents=True, exist_ok=True)
        changes = {
            "args": [with_id(arg) for arg in (*self.args, *settings.args)],
            "env": {k: with_id(v) for k, v in (self.env | settings.env).items()},
            "headers": {k: with_id(v) for k, v in (self.headers | settings.headers).items()},
            "cwd": str(cwd),
            "url": self.url and with_id(self.url),
        }
        return self.model_copy(update=changes)


class Server(NamedTuple):
    """A server as one tenant uses it.

    Attributes:
        allow_private: If it is not None, only public addresses and these may be reached.
        isolation: If it is not None, the command runs in this sandbox.
    """

    name: str
    config: ServerConfig
    folder: Path
    limits: Limits = TRUSTED
    allow_private: Networks | None = None
    isolation: "IsolationSettings | None" = None

    @property
    def believes_hints(self) -> bool:
        return self.isolation is None or self.isolation.trust

    def isolated(self, isolation: "IsolationSettings") -> "Server":
        return self._replace(isolation=isolation, limits=TRUSTED if isolation.trust else UNTRUSTED)


def settings_model(name: str, config: ServerConfig, folder: Path) -> type[TenantSettings]:
    """Return a server's settings model. It gathers every secret in `secrets`, to be masked."""

    class ServerSettings(TenantSettings):
        @pydantic.field_validator("args", "env", "headers")
        @classmethod
        def _fits_the_transport(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
            config.refuse_keys_of_other_transport({str(info.field_name): value})
            return value

        @pydantic.field_validator("secrets")
        @classmethod
        def _gather_secrets(cls, named: list[Any], info: pydantic.ValidationInfo) -> list[Any]:
            found = [*likely_secrets(dict(config)), *likely_secrets(info.data)]
            segment = tenant_segment((info.context or {}).get("tenant_id"))
            as_sent = (text.replace(TENANT, segment) for text in found if text != TENANT)
            return [*named, *map(pydantic.SecretStr, as_sent)]

        @pydantic.model_validator(mode="after")
        def _can_ever_start(self) -> Self:
            # Broken settings raise for the tenants that use this server. A later error would
            # count as an outage, and an earlier one would stop the other tenants too.
            try:
                require("mcp")
                config.refuse_command_line(folder, (config.env | self.env).get("PATH"))
            except (MissingExtra, ValueError) as error:
                raise ValueError(f"the MCP server {name!r} cannot start: {error}") from None
            return self

    return ServerSettings
