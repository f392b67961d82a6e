"""The plugin `ledger`: a ledger built from the config's `[ledger]` table."""

from __future__ import annotations

from datetime import timedelta
from typing import Annotated, Any

import pydantic
import sqlalchemy as sa

import ciel
from ciel.runtime import Config
from ciel_ledger import _engines
from ciel_ledger._connections.encryption import read_keys
from ciel_ledger._durations import read_duration, read_seconds
from ciel_ledger._ledger import DEFAULT_TIMEOUT, DEFAULT_TTL, DEFAULT_URL, Ledger


class LedgerTable(pydantic.BaseModel):
    """The table `[ledger]`. In a mapping, `url` may also be a path or SQLAlchemy's `URL`."""

    url: Any = DEFAULT_URL
    approval_ttl: Annotated[timedelta, pydantic.BeforeValidator(read_duration)] = DEFAULT_TTL
    timeout: Annotated[float, pydantic.BeforeValidator(read_seconds)] = DEFAULT_TIMEOUT
    token_keys: Annotated[list[str] | None, pydantic.BeforeValidator(read_keys)] = None


@ciel.hookimpl
def ciel_configure(config: Config) -> Ledger:
    url, options = configured(config)
    return Ledger(url, **options)


def configured(config: Config) -> tuple[sa.URL, dict[str, Any]]:
    """Return the ledger's URL, and its other arguments."""
    table = config.read("ledger", LedgerTable)
    options = {name: value for name, value in table if name != "url"}
    try:
        return _engines.read_url(table.url, config.folder), options
    except ValueError as error:
        raise config.error(str(error), "ledger", "url") from None
