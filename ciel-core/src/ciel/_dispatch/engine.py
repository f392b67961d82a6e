"""The parts that every call draws on, assembled once from a config and its plugins."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

from ciel._aio import threads
from ciel._aio.slots import Slots
from ciel._dispatch.approval import Approver, Gate
from ciel._dispatch.injector import Injector
from ciel._dispatch.journal import CallJournal
from ciel._setup.catalog import Catalog
from ciel._setup.config import Config
from ciel._setup.plugins import Plugins
from ciel._setup.registry import ToolRegistry
from ciel._setup.tenancy import Tenancy
from ciel._tools.tool import Tool
from ciel._values.errors import PluginError


class Engine:
    def __init__(
        self, registry: ToolRegistry, config: Config, plugins: Plugins, approver: Approver | None
    ) -> None:
        self.limits = config._limits
        self.middleware = _functions(plugins, "ciel_middleware")
        self.observers = _functions(plugins, "ciel_observer")
        self.journal: CallJournal | None = plugins.ask_one("ciel_call_journal")
        self.gate = Gate(approver, self.journal, Slots(self.limits.calls_per_tenant))
        self.slots = Slots(self.limits.calls_per_tenant)
        self.injector = Injector()
        self.tenancy = Tenancy(registry, config, plugins, self.injector.discover)
        self._ranker: Callable[..., Any] | None = plugins.ask_one("ciel_ranker")

    async def search(self, catalog: Catalog, query: str, limit: int) -> list[Tool]:
        if self._ranker:
            specs = [tool.spec for tool in catalog.tools]
            ranked = await threads.call(self._ranker, query, specs, limit)
            names = [getattr(item, "name", item) for item in ranked]
        else:
            index = catalog.index or await asyncio.to_thread(catalog.build_index)
            names = index.rank(query, limit)
        # Whatever a ranker says, only this tenant's tools come back.
        return list(dict.fromkeys(filter(None, map(catalog.find, names))))[:limit]


def _functions(plugins: Plugins, hook: str) -> list[Callable[..., Any]]:
    answers = plugins.ask(hook)
    if not all(map(callable, answers)):
        raise PluginError(f"{hook} must return one function. For several, use several plugins.")
    return answers
