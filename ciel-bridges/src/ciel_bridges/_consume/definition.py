"""How to reach a server: what the operator fixes, and what each tenant adds."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self

import pydantic

import ciel
from ciel.runtime import tenant_segment
from ciel_bridges._consume.secrets import likely_secrets
from ciel_bridges._tables import Table

TENANT = "{tenant_id}"


def _as_text(value: object) -> object:
    """People write `PORT = 8080` and `DEBUG = true`."""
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


class Additions(ciel.Settings):
    """`[settings.NAME]`. The command and the address are the same for every tenant."""

    args: list[Text] = pydantic.Field(default=[], repr=False, exclude=True)
    env: dict[str, Text] = pydantic.Field(default={}, repr=False, exclude=True)
    headers: Headers = pydantic.Field(default={}, repr=False, exclude=True)
    secrets: list[pydantic.SecretStr] = pydantic.Field(default=[])


class Definition(Table):
    """`[mcp.NAME]`."""

    command: Text | None = None
    args: list[Text] = pydantic.Field(default=[], repr=False)
    env: dict[str, Text] = pydantic.Field(default={}, repr=False)
    cwd: Text | None = None
    url: str | None = pydantic.Field(default=None, repr=False)
    headers: Headers = pydantic.Field(default={}, repr=False)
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
    def _has_one_way_in(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("set either command, for a program to start, or url.")
        if self.type and (self.type == "stdio") != bool(self.command):
            raise ValueError(f"type {self.type!r} needs {'url' if self.command else 'command'}.")
        if self.url and not re.match(r"(?i)https?://[^\s/]", self.url):
            raise ValueError("url must start with http:// or https://.")
        self.refuse_misplaced(dict(self))
        return self

    def refuse_misplaced(self, values: Mapping[str, Any]) -> None:
        other, keys = ("url", ["headers"]) if self.command else ("command", ["args", "env", "cwd"])
        for key in filter(values.get, keys):
            raise ValueError(f"{key} is for a server that has a {other}.")

    def under(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """This definition as a table, with another laid over it."""
        merged = dict(self) | dict(table)
        for key in ("env", "headers"):
            if isinstance(table.get(key), Mapping):
                merged[key] = getattr(self, key) | table[key]
        return merged

    def for_tenant(self, tenant_id: str | None, additions: Additions, folder: Path) -> Self:
        """With a tenant's additions and id filled in. A folder of its own is made if need be."""
        segment = tenant_segment(tenant_id)

        def placed(text: str) -> str:
            return text.replace(TENANT, segment)

        cwd = folder / Path(placed(self.cwd or ".")).expanduser()
        if TENANT in (self.cwd or ""):
            cwd.mkdir(parents=True, exist_ok=True)
        changes = {
            "args": [placed(arg) for arg in (*self.args, *additions.args)],
            "env": {k: placed(v) for k, v in (self.env | additions.env).items()},
            "headers": {k: placed(v) for k, v in (self.headers | additions.headers).items()},
            "cwd": str(cwd),
            "url": self.url and placed(self.url),
        }
        return self.model_copy(update=changes)


def settings_model(definition: Definition) -> type[Additions]:
    """A server's settings. The core masks what `secrets` holds, so that gathers them all."""

    class ServerSettings(Additions):
        @pydantic.field_validator("args", "env", "headers")
        @classmethod
        def _in_place(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
            definition.refuse_misplaced({str(info.field_name): value})
            return value

        @pydantic.field_validator("secrets")
        @classmethod
        def _gather(cls, named: list[Any], info: pydantic.ValidationInfo) -> list[Any]:
            found = [*likely_secrets(dict(definition)), *likely_secrets(info.data)]
            segment = tenant_segment((info.context or {}).get("tenant_id"))
            as_sent = (text.replace(TENANT, segment) for text in found if text != TENANT)
            return [*named, *map(pydantic.SecretStr, as_sent)]

    return ServerSettings
