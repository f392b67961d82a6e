"""What `[settings.http]` may hold, and the rules that follow from it. No I/O."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, IPvAnyNetwork, SecretStr

import ciel
from ciel_http._addresses import is_metadata, is_public, parse_address

MAX_TIMEOUT = 300
HEADER_NAME = r"^[-!#$%&'*+.^_`|~0-9A-Za-z]+$"
HEADER_VALUE = r"^[\t -~]*$"


def origin_of(url: str) -> str:
    """`scheme://host:port`, in one spelling."""
    parts = urlsplit(url)
    port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    host = _canonical(parts.hostname or "")
    return f"{parts.scheme}://{f'[{host}]' if ':' in host else host}:{port}"


def _canonical(host: str) -> str:
    if address := parse_address(host):
        return str(address)
    if not host.isascii():
        import idna

        host = idna.encode(host, uts46=True).decode()
    return host.lower().rstrip(".")


def _host_pattern(pattern: str) -> str:
    wildcard = "*." if pattern.startswith("*.") else ""
    host = _canonical(pattern.removeprefix(wildcard))
    if not (parse_address(host) or re.fullmatch(r"[-\w]+(\.[-\w]+)*", host)):
        raise ValueError("give a host alone, such as example.com or *.example.com")
    return wildcard + host


def _origin_key(key: str) -> str:
    url = key if "://" in key else f"https://{key}"
    if not re.fullmatch(r"https?://[^/@*?#\s]+/?", url):
        raise ValueError("give one host, such as api.example.com or http://localhost:8080")
    return origin_of(url)


def _header_value(secret: SecretStr) -> SecretStr:
    value = secret.get_secret_value().strip()  # a key read from a file ends in a line feed
    if not re.fullmatch(HEADER_VALUE, value):
        raise ValueError("a header value must be one line of ASCII")
    return SecretStr(value)


def _proxy_url(secret: SecretStr) -> SecretStr:
    if not re.fullmatch(r"https?://([^/\s]*@)?[-\w.:\[\]]+/?", secret.get_secret_value()):
        raise ValueError("give a URL such as http://user:password@proxy.example.com:3128")
    return secret


HostPattern = Annotated[str, AfterValidator(_host_pattern)]
SecretHeaders = dict[
    Annotated[str, Field(pattern=HEADER_NAME)], Annotated[SecretStr, AfterValidator(_header_value)]
]


class HttpSettings(ciel.Settings):
    """Where the HTTP tools may go, what they send along, and their limits.

    Proxy variables and `.netrc` are ignored. TLS is verified with the system's certificates or
    `SSL_CERT_FILE`. Behind a `proxy`, a name that does not resolve here is refused unless
    `allow_private` is true.

    Once a redirect leaves the origin, neither the secret headers nor the model's own are sent again
    in that call. A redirect that would take an approved body or a changing method to another origin
    is not followed. Cookies last for one call.
    """

    allow_hosts: tuple[HostPattern, ...] | None = None
    """When given, only these."""
    deny_hosts: tuple[HostPattern, ...] = ()
    """Never these, nor their subdomains."""
    allow_private: bool | tuple[IPvAnyNetwork, ...] = False
    """Addresses beyond the public ones: all but cloud metadata, or the networks listed."""
    proxy: Annotated[SecretStr, AfterValidator(_proxy_url)] | None = None
    headers: dict[Annotated[str, AfterValidator(_origin_key)], SecretHeaders] = Field(
        default_factory=dict
    )
    """Secret headers by host. A bare host means HTTPS on port 443."""
    timeout: float = Field(default=30, gt=0, le=MAX_TIMEOUT)
    """Seconds for a whole call: redirects, body and conversion."""
    max_body_bytes: int = Field(default=5_000_000, gt=0)
    """How much of a body is read, counted after decompression."""
    max_pdf_bytes: int | None = Field(default=None, gt=0)
    """The same for a PDF. Without it, `max_body_bytes` counts if it is set, and else 30 MB."""
    page_size: int = Field(default=30_000, ge=100)
    """The most characters of body in one result."""

    def allows_host(self, host: str) -> bool:
        """Whether `allow_hosts` and `deny_hosts` let a URL name this host."""
        host = _canonical(host)
        if self._denies(host):
            return False
        return self.allow_hosts is None or any(_matches(host, p) for p in self.allow_hosts)

    def allows_address(self, address: str) -> bool:
        """Whether a connection may be made to this IP address, in any spelling."""
        parsed = parse_address(address)
        if parsed is None or self._denies(str(parsed)):
            return False
        if is_public(parsed):
            return True
        if isinstance(self.allow_private, bool):
            return self.allow_private and not is_metadata(parsed)
        return any(parsed in network for network in self.allow_private)

    def _denies(self, host: str) -> bool:
        return any(_matches(host, p) or host.endswith(f".{p}") for p in self.deny_hosts)


def _matches(host: str, pattern: str) -> bool:
    return host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern
