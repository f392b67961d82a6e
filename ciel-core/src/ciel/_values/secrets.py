"""Keeping a tenant's secrets out of text."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import quote, quote_plus

import pydantic

MASK = "[secret]"
SHORTEST_SECRET = 4  # Masking anything shorter would garble ordinary text.


class Secrets:
    """Replaces known secrets in text, also where they are escaped or in base64."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        forms = {form for value in values for form in _forms(value) if len(form) >= SHORTEST_SECRET}
        # Longest first, so that a secret that contains another is replaced whole.
        self._forms = sorted(forms, key=len, reverse=True)

    def mask(self, text: str) -> str:
        """The text without secrets, and without lone surrogates, which UTF-8 cannot carry."""
        for form in self._forms:
            text = text.replace(form, MASK)
        return text if text.isascii() else without_surrogates(text)


def without_surrogates(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def secrets_in(value: object) -> Iterator[str]:
    """Every secret value inside settings, however deep."""
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes | pydantic.Secret):
        secret = value.get_secret_value()
        yield secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
    elif isinstance(value, Mapping):
        yield from secrets_in(list(value.values()))
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from secrets_in(item)
    elif isinstance(value, pydantic.BaseModel):
        yield from secrets_in(dict(value))
    elif hasattr(value, "__dataclass_fields__"):
        yield from secrets_in([getattr(value, name, None) for name in value.__dataclass_fields__])


def _forms(secret: str) -> Iterator[str]:
    secret = without_surrogates(secret).strip()
    if len(secret) < SHORTEST_SECRET:
        return
    yield from (secret, json.dumps(secret)[1:-1], repr(secret)[1:-1])
    yield from (quote(secret), quote(secret, safe=""), quote_plus(secret))
    yield base64.b64encode(secret.encode()).decode().rstrip("=")
    # Inside longer base64, as in Basic authentication, it has one of three spellings.
    for skipped in range(3):
        tail = secret.encode()[skipped:]
        if len(tail) >= 6:
            yield base64.b64encode(tail[: len(tail) // 3 * 3]).decode()
    # A header's credential, or a URL's password, is echoed without the rest as often as with it.
    if part := re.match(r"(?i)(?:bearer|basic|token) +(\S+)$|[\w+]+://[^/@:]*:([^/@]+)@", secret):
        yield from _forms(part[1] or part[2])


NO_SECRETS = Secrets()
