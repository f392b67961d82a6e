"""The plugin `connections`. The ledger does the work, so this only checks that there is one."""

from __future__ import annotations

import ciel
from ciel.runtime import Config
from ciel_ledger._ledger import configs_with_ledger


@ciel.hookimpl
def ciel_connection_source(config: Config) -> None:
    if "ledger" not in config.plugins and config not in configs_with_ledger:
        raise config.error(
            "connections keep their tokens in the ledger. Add a [ledger] table, or pass "
            "plugins=[Ledger(url)].",
            "connections",
        )
