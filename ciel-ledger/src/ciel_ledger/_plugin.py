"""The plugin `ledger`: a ledger built from the config's `[ledger]` table."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta

import sqlalchemy as sa

import ciel
from ciel.runtime import Config
from ciel_ledger import _engines
from ciel_ledger._durations import read_duration
from ciel_ledger._ledger import DEFAULT_TTL, DEFAULT_URL, Ledger

_KEYS = ("url", "approval_ttl")


@ciel.hookimpl
def ciel_configure(config: Config) -> Ledger:
    url, ttl = read_table(config)
    return Ledger(url, approval_ttl=ttl)


def read_table(config: Config) -> tuple[sa.URL, timedelta]:
    table = config.section("ledger")
    if not isinstance(table, Mapping):
        raise config.error('expected a table. Write [ledger], and url = "..." below it.', "ledger")
    for key in table.keys() - _KEYS:
        raise config.error(f"unknown key. Choose from: {', '.join(_KEYS)}.", "ledger", key)
    try:
        url = _engines.read_url(table.get("url", DEFAULT_URL), config.folder)
    except ValueError as error:
        raise config.error(str(error), "ledger", "url") from None
    try:
        ttl = read_duration(table.get("approval_ttl", DEFAULT_TTL))
    except ValueError as error:
        raise config.error(str(error), "ledger", "approval_ttl") from None
    return url, ttl
