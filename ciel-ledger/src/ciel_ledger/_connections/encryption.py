"""Encrypting what is secret, with AES-256-GCM. The result is part of the stored format.

It reads `KEY_ID.BASE64`, and the base64 holds a nonce and the ciphertext. The table, tenant and id
of its row are authenticated with it, so it cannot be read in any other row.
"""

from __future__ import annotations

import base64
import hmac
import json
import os
import secrets
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

import ciel

VARIABLE = "CIEL_TOKEN_KEYS"
_SHORTEST_KEY = 32
_NONCE_BYTES = 12
_ADVICE = "Make one with: ciel connect --new-key"


def new_key() -> str:
    return secrets.token_hex(32)


def read_keys(given: object) -> list[str]:
    """Return the keys in a list, or in text with commas between them. No error repeats one."""
    keys = given.split(",") if isinstance(given, str) else given
    if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
        raise ValueError("expected a list of keys, with the newest first.")
    keys = [key.strip() for key in keys if key.strip()]
    if any(len(key) < _SHORTEST_KEY for key in keys):
        raise ValueError(f"a key needs at least {_SHORTEST_KEY} characters. {_ADVICE}")
    return keys


class Keys:
    """The first key encrypts, and all of them decrypt."""

    def __init__(self, given: str | Sequence[str] | None) -> None:
        try:
            texts = read_keys(os.environ.get(VARIABLE, "") if given is None else given)
        except ValueError as error:
            where = VARIABLE if given is None else "token_keys"
            raise ciel.ConfigError(f"{where}: {error}") from None
        self._keys = {_derive(t, b"ciel key id").hex()[:16]: _derive(t, b"ciel key") for t in texts}

    def check(self) -> None:
        if not self._keys:
            raise ciel.ConfigError(
                f"Connections need a key to encrypt tokens with. Set the variable {VARIABLE}, or "
                f"token_keys in [ledger] or in Ledger(). {_ADVICE}"
            )

    def is_newest(self, encrypted: str) -> bool:
        return encrypted.partition(".")[0] == next(iter(self._keys))

    def encrypt(self, value: Any, table: sa.Table, tenant_id: str | None, id: str) -> str:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        key_id, key = next(iter(self._keys.items()))
        nonce, row = os.urandom(_NONCE_BYTES), _row(table, tenant_id, id)
        ciphertext = AESGCM(key).encrypt(nonce, json.dumps(value).encode(), row)
        return f"{key_id}.{base64.b64encode(nonce + ciphertext).decode()}"

    def decrypt(self, encrypted: str, table: sa.Table, tenant_id: str | None, id: str) -> Any:
        """Return the value, or None if its key is gone or it was not written for this row."""
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        key_id, _, text = encrypted.partition(".")
        try:
            data, cipher = base64.b64decode(text), AESGCM(self._keys[key_id])
            nonce, ciphertext = data[:_NONCE_BYTES], data[_NONCE_BYTES:]
            return json.loads(cipher.decrypt(nonce, ciphertext, _row(table, tenant_id, id)))
        except (InvalidTag, KeyError, ValueError):
            return None


def _derive(key: str, purpose: bytes) -> bytes:
    return hmac.digest(key.encode(errors="surrogatepass"), purpose, "sha256")


def _row(table: sa.Table, tenant_id: str | None, id: str) -> bytes:
    return json.dumps([table.name, tenant_id, id]).encode()
