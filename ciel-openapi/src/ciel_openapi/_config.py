"""The config of an API: what the operator fixes, what each tenant adds, and a tenant's own API."""

import re
from collections.abc import Iterator, Mapping
from datetime import date
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, Self
from urllib.parse import parse_qsl, urlsplit

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

import ciel
from ciel.runtime import tenant_segment
from ciel_http import HttpSettings

TENANT = "{tenant_id}"

_SECRET_NAME = re.compile(
    r"(?i)key|token|secret|passw|auth(?!ors?\b|_?or_)|credential|cookie|session|signature"
)
# Jira and others call the public name of a project its key.
_PUBLIC_KEY_NAME = re.compile(r"keywords?|(project|space|issue|board|repo)[a-z_-]*keys?")
_LIKE_A_KEY = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+=.~-]{16,}")
_FRAMING_HEADERS = ("content-length", "transfer-encoding", "connection")
# With these, a tenant's request could pass for another one at the operator's proxy.
_ROUTING_HEADER = re.compile(r"host|upgrade|te|expect|proxy-.*")
_LONGEST_TENANT_VALUE = 8192


def is_url(text: object) -> bool:
    return isinstance(text, str) and bool(re.match(r"(?i)\s*https?://", text))


def _url(text: str) -> str:
    text = text.strip()
    parts = urlsplit(text)
    if not is_url(text) or not parts.hostname or parts.port == 0 or re.search(r"[\0- ]", text):
        raise ValueError("give a URL that starts with https:// or http://, without spaces.")
    if "@" in parts.netloc:
        raise ValueError("a URL cannot hold a user name or password. Put them in headers.")
    if re.search(r"[{}]", text.replace(TENANT, "")):
        raise ValueError("fill in what is between { and }.")
    return text


def _base_url(text: str) -> str:
    if re.search(r"[?#]", text):
        raise ValueError(
            "it cannot have a query. Put such a parameter in fixed, if the description has it."
        )
    return _url(text)


def _spec_url(text: str) -> str:
    if TENANT in text:
        raise ValueError(f"{TENANT} is not filled in here. Give one URL.")
    return _url(text)


def _plain(value: object) -> object:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    return value.isoformat() if isinstance(value, date) else value


def _header_text(value: object) -> object:
    """People write `X-Account = 42` and `X-Beta = true`."""
    return str(value).lower() if isinstance(value, int | float) else _plain(value)


def _headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ValueError("a header's name has only letters, digits and hyphens.")
        if name.lower() in _FRAMING_HEADERS or not re.fullmatch(r"[\t -~]*", value.strip()):
            raise ValueError(f"the header {name} cannot be set, or is not one line of ASCII.")
    return {name.lower(): value.strip() for name, value in headers.items()}


def _lower_keys(values: dict[str, Any]) -> dict[str, Any]:
    if None in values.values():
        raise ValueError("a fixed value cannot be None.")
    return {name.lower(): value for name, value in values.items()}


def _proxy(url: SecretStr) -> SecretStr:
    try:
        HttpSettings(proxy=url)
    except pydantic.ValidationError:
        raise ValueError("give a URL such as http://proxy.example.com:3128.") from None
    return url


Headers = Annotated[
    dict[str, Annotated[str, BeforeValidator(_header_text)]],
    AfterValidator(_headers),
    Field(repr=False, exclude=True, max_length=100),
]
Fixed = Annotated[
    dict[str, Annotated[pydantic.JsonValue, BeforeValidator(_plain)]],
    AfterValidator(_lower_keys),
    Field(repr=False, exclude=True, max_length=100),
]
Names = Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=2000)]
Proxy = Annotated[SecretStr, AfterValidator(_proxy)]


class Access(NamedTuple):
    """Where one tenant's calls go, and what the host adds to them. Names are in lower case."""

    base_url: str
    headers: dict[str, str]
    fixed: dict[str, Any]
    timeout: float


class NetworkConfig(pydantic.BaseModel):
    """The keys of `[openapi]` itself. They govern every address that the operator did not write."""

    allow_private: bool | tuple[pydantic.IPvAnyNetwork, ...] = False
    proxy: Proxy | None = None

    def rules(self) -> HttpSettings:
        return HttpSettings(allow_private=self.allow_private, proxy=self.proxy)


class SuppliedValues(ciel.Settings):
    """The table `[settings.NAME]`. It gathers the credentials in `secrets`, to be masked."""

    headers: Headers = Field(default={})
    fixed: Fixed = Field(default={})
    secrets: list[SecretStr] = Field(default=[])

    @pydantic.field_validator("secrets")
    @classmethod
    def _gather(cls, named: list[SecretStr], info: pydantic.ValidationInfo) -> list[SecretStr]:
        return [*named, *map(SecretStr, _secrets_in(info.data))]


class ApiKeys(SuppliedValues):
    """The keys that the operator's and a tenant's `openapi.NAME` have in common."""

    base_url: Annotated[str, AfterValidator(_base_url)]
    tags: Names | None = None
    tools: Names | None = None
    exclude: Names = Field(default=[])
    prefix: str = Field(default="", pattern=r"^[\w.-]{0,40}$")
    approve_writes: bool = False
    timeout: float = Field(default=60, gt=0, le=3600)
    description: str = Field(default="", max_length=2000)

    def access(self, tenant_id: str | None, added: SuppliedValues) -> Access:
        segment = tenant_segment(tenant_id)
        headers = {k: v.replace(TENANT, segment) for k, v in (self.headers | added.headers).items()}
        base_url = self.base_url.replace(TENANT, segment)
        fixed = {
            name: value.replace(TENANT, segment) if isinstance(value, str) else value
            for name, value in (self.fixed | added.fixed).items()
        }
        return Access(base_url, headers, fixed, self.timeout)


class OwnApi(ApiKeys):
    """`openapi.NAME` in a tenant's table. It can name no file and no connection."""

    spec: Annotated[str, AfterValidator(_spec_url)] = Field(repr=False, exclude=True)
    secrets: list[SecretStr] = Field(default=[], max_length=32)

    @pydantic.field_validator("headers")
    @classmethod
    def _has_no_routing_header(cls, headers: dict[str, str]) -> dict[str, str]:
        for name in filter(_ROUTING_HEADER.fullmatch, headers):
            raise ValueError(f"the header {name[:100]} cannot be set. Remove it.")
        return headers

    @pydantic.field_validator("spec", "base_url", "headers", "fixed")
    @classmethod
    def _is_short(cls, value: str | dict[str, Any]) -> object:
        texts = [value] if isinstance(value, str) else [*value, *map(str, value.values())]
        if any(len(text) > _LONGEST_TENANT_VALUE for text in texts):
            raise ValueError(f"a value may have {_LONGEST_TENANT_VALUE:,} characters.")
        return value


class OperatorApi(ApiKeys):
    """The table `[openapi.NAME]`."""

    spec: Any = Field(repr=False)
    connection: str | None = Field(default=None, min_length=1)
    proxy: Proxy | None = None

    @pydantic.field_validator("spec")
    @classmethod
    def _is_path_url_or_mapping(cls, spec: object) -> object:
        if not isinstance(spec, str | PurePath | Mapping):
            raise ValueError("give the path or the URL of the API's description, or a mapping.")
        return _spec_url(str(spec)) if is_url(spec) else spec

    @pydantic.model_validator(mode="after")
    def _has_one_authorization(self) -> Self:
        if self.connection and "authorization" in self.headers:
            raise ValueError("set either connection or an Authorization header, not both.")
        return self


def settings_model(api: OperatorApi) -> type[SuppliedValues]:
    """Return the model of `[settings.NAME]`, which also masks the operator's own credentials."""
    query = parse_qsl(urlsplit(api.spec).query) if is_url(api.spec) else []
    common = [secret.get_secret_value() for secret in (*api.secrets, api.proxy) if secret]
    common += _secrets_in({"fixed": dict(query)})

    class ApiSettings(SuppliedValues):
        @pydantic.field_validator("secrets")
        @classmethod
        def _add_common(
            cls, own: list[SecretStr], info: pydantic.ValidationInfo
        ) -> list[SecretStr]:
            segment = tenant_segment((info.context or {}).get("tenant_id"))
            secrets = [*(secret.get_secret_value() for secret in own), *common]
            return [SecretStr(secret.replace(TENANT, segment)) for secret in secrets]

    return ApiSettings


def _secrets_in(values: Mapping[str, Any]) -> Iterator[str]:
    """To mask every value would hide each "acme" in a result, so only likely secrets count."""
    for name, value in values.get("headers", {}).items():
        if _SECRET_NAME.search(name) or _LIKE_A_KEY.fullmatch(value):
            yield value
            parts = re.findall(r"(?:[ =])([^ ;]+)", value)  # They follow "Bearer " or "session=".
            yield from (part for part in parts if len(part) >= 8)
    for name, value in values.get("fixed", {}).items():
        if isinstance(value, str) and _SECRET_NAME.search(name) and len(value) >= 8:
            is_public = _PUBLIC_KEY_NAME.fullmatch(name) and not _LIKE_A_KEY.fullmatch(value)
            if not is_public:
                yield value
