"""Which task queue each tool runs on."""

from __future__ import annotations

import ciel
from ciel.runtime import Tool, did_you_mean, installed, load_toolset
from ciel_temporal._settings import Settings


class Routes:
    """`[temporal.queues]`, applied to a toolbox.

    A tool follows the toolset that defines it, or else one that offers it again. A misspelt
    toolset is an error, since its tools would otherwise run on the main queue's workers.
    """

    def __init__(self, toolbox: ciel.Toolbox, settings: Settings) -> None:
        self._settings = settings
        self._by_tool: dict[str, str] = {}
        offers = _tool_names_by_toolset(toolbox) if settings.queues else {}
        installed_names = {entry.name for entry in installed()} if settings.queues else set()
        for name, queue in settings.queues.items():
            if name in offers:
                tools = offers[name]
            elif name in installed_names:
                tools = {tool.name for tool in load_toolset(name, config=toolbox.config).tools}
            else:
                hint = did_you_mean(name, {*offers, *installed_names}, or_list=True)
                problem = f"there is no such toolset.{hint}"
                raise toolbox.config.error(problem, "temporal", "queues", name)
            self._by_tool.update(dict.fromkeys(tools, queue))

    def queue_of(self, tool: Tool | None) -> str:
        return (tool and self.named_queue_of(tool)) or self._settings.task_queue

    def named_queue_of(self, tool: Tool) -> str | None:
        """Return the queue that the config gives a tool, if it gives one."""
        own = tool.toolset and self._settings.queues.get(tool.toolset.name)
        return own or self._by_tool.get(tool.name)


def _tool_names_by_toolset(toolbox: ciel.Toolbox) -> dict[str, set[str]]:
    """Return the tools of each toolset that the host or a plugin gave, whatever their roles."""
    offers: dict[str, set[str]] = {}
    for tenant_id in (None, *toolbox.config.tenants):
        for schema in toolbox.registry.toolsets(tenant_id=tenant_id):
            offers.setdefault(schema.name, set()).update(spec.name for spec in schema.tools)
    for answer in toolbox.plugins.ask("ciel_toolsets"):
        for toolset in [answer] if isinstance(answer, ciel.Toolset) else answer:
            offers.setdefault(toolset.name, set()).update(tool.name for tool in toolset.tools)
    return offers
