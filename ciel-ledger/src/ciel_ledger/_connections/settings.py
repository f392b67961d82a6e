"""The config's `[connections.NAME]` tables."""

from __future__ import annotations

import importlib.util
import ipaddress
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import pydantic

import ciel
from ciel.runtime import Config, did_you_mean
from ciel_ledger._tables import hashed

_SET_BY_CIEL = frozenset(
    "client_assertion client_assertion_type client_id client_secret code code_challenge "  # noqa: SIM905
    "code_challenge_method code_verifier grant_type redirect_uri refresh_token response_type "
    "scope state".split()
)


def is_safe_url(url: object, allow_http: bool) -> bool:
    """Tell whether a secret may be sent to a URL: it uses https, or stays on this machine."""
    if not isinstance(url, str) or not re.fullmatch(r"[!\"$-\[\]-~]{1,2048}", url):
        return False
    try:
        parts = urlsplit(url)
        if not parts.hostname or "@" in parts.netloc or parts.port == 0:
            return False
        may_be_plain = allow_http or is_loopback(parts.hostname)
        return parts.scheme == "https" or (parts.scheme == "http" and may_be_plain)
    except ValueError:
        return False


def is_loopback(host: str) -> bool:
    """Only the spelling counts, since anyone can make a name of theirs resolve to loopback."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_url(url: str, info: pydantic.ValidationInfo) -> str:
    if not is_safe_url(url, info.data.get("allow_http", False)):
        raise ValueError(
            "expected an https URL in ASCII, without a user or a fragment. Plain http is for "
            "localhost, or needs allow_http = true."
        )
    return url


def _split_scopes(scopes: Any) -> Any:
    """Providers write scopes with spaces between them, so that spelling works too."""
    texts = [scopes] if isinstance(scopes, str) else scopes
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise ValueError('expected a list, such as ["read", "write"].')
    return tuple(dict.fromkeys(" ".join(texts).split()))


def _check_params(params: Mapping[str, str | bool | int]) -> dict[str, str]:
    if taken := sorted(_SET_BY_CIEL.intersection(params)):
        raise ValueError(f"Ciel sets {taken[0]} itself. Leave it out.")
    return {name: str(v).lower() if isinstance(v, bool) else str(v) for name, v in params.items()}


_Url = Annotated[str, pydantic.AfterValidator(_check_url)]
_Params = Annotated[dict[str, str | bool | int], pydantic.AfterValidator(_check_params)]


class ConnectionTable(pydantic.BaseModel):
    """One connection. Without `token_url`, its endpoints are discovered from an MCP server."""

    model_config = pydantic.ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True)

    allow_http: bool = False  # It comes first, because the URLs are checked against it.
    grant: Literal["authorization_code", "client_credentials"] = "authorization_code"
    authorize_url: _Url | None = None
    token_url: _Url | None = None
    revocation_url: _Url | None = None
    issuer: _Url | None = None
    resource: _Url | None = None
    client_id: Annotated[str, pydantic.Field(min_length=1)] | None = None
    client_secret: pydantic.SecretStr | None = None
    client_metadata_url: _Url | None = None
    auth_method: Literal["client_secret_basic", "client_secret_post", "none"] | None = None
    private_key: pydantic.SecretStr | None = None
    signing_algorithm: Literal["RS256", "PS256", "ES256", "ES384"] = "RS256"
    scopes: Annotated[tuple[str, ...], pydantic.BeforeValidator(_split_scopes)] = ()
    authorize_params: _Params = {}
    token_params: _Params = {}

    @pydantic.model_validator(mode="after")
    def _check_whole(self) -> Self:
        has_secret = self.client_secret or self.private_key
        if (self.authorize_url or self.revocation_url) and not self.token_url:
            raise ValueError("token_url is missing.")
        if self.token_url and self.is_for_users and not self.authorize_url:
            raise ValueError('authorize_url is missing. Add it, or grant = "client_credentials".')
        if (self.token_url or has_secret or not self.is_for_users) and not self.client_id:
            raise ValueError("client_id is missing.")
        if self.client_secret and self.private_key:
            raise ValueError("give client_secret or private_key, not both.")
        if not self.is_for_users and not has_secret:
            raise ValueError("client credentials need a client_secret or a private_key.")
        if self.auth_method not in (None, "none") and not self.client_secret:
            raise ValueError(f"auth_method {self.auth_method} needs a client_secret.")
        return self

    @property
    def is_for_users(self) -> bool:
        return self.grant == "authorization_code"

    @property
    def binding(self) -> str:
        """Tokens are used only while this stays the same. It is part of the stored format."""
        asked = None if self.is_for_users else (self.scopes, sorted(self.token_params.items()))
        return hashed(self.authorize_url, self.token_url, self.issuer, self.client_id, asked)


Tables = Mapping[str, ConnectionTable]


def read_tables(config: Config) -> Tables:
    written = config.section("connections")
    if not isinstance(written, Mapping):
        raise config.error("expected tables, such as [connections.gitea].", "connections")
    if not written:
        return {}
    fields: dict[str, Any] = {}
    for name, table in written.items():
        if not isinstance(table, Mapping):
            raise config.error("put this under a name: [connections.NAME].", "connections", name)
        for key in table:
            if key not in ConnectionTable.model_fields:
                hint = did_you_mean(str(key), ConnectionTable.model_fields, or_list=True)
                raise config.error(f"unknown key.{hint}", "connections", name, key)
        fields[f"table_{len(fields)}"] = (ConnectionTable, pydantic.Field(validation_alias=name))
    read = config.read("connections", pydantic.create_model("Connections", **fields))
    return {name: getattr(read, field) for name, field in zip(written, fields, strict=True)}


def check_installed() -> None:
    if not all(map(importlib.util.find_spec, ("authlib", "ciel_http", "cryptography"))):
        raise ciel.ConfigError(
            "Connections need Authlib. In Ciel's folder, run: "
            "pip install ./ciel-core ./ciel-http './ciel-ledger[connections]'"
        )
