"""Plain Python functions as tools for LLM agents, run safely for many tenants."""

import importlib
from typing import TYPE_CHECKING, Any

from ciel._tools.decorator import ToolFunction, tool
from ciel._tools.injection import Resource
from ciel._tools.settings import Settings, WorkspaceSettings
from ciel._tools.toolset import Toolset
from ciel._values.context import Context
from ciel._values.errors import (
    CielError,
    ConfigError,
    DefinitionError,
    PluginError,
    TenantRequired,
    ToolError,
    UnknownRun,
    UnknownTenant,
)
from ciel._values.hookimpl import hookimpl
from ciel._values.media import Media

if TYPE_CHECKING:
    from ciel import events as events
    from ciel import providers as providers
    from ciel import runtime as runtime
    from ciel._agent.agent import Agent
    from ciel._agent.response import AgentResponse
    from ciel._toolbox import Toolbox
    from ciel._tools.call import Call, Decision
    from ciel._values.result import ToolResult

__all__ = [
    "Agent",
    "AgentResponse",
    "Call",
    "CielError",
    "ConfigError",
    "Context",
    "Decision",
    "DefinitionError",
    "Media",
    "PluginError",
    "Resource",
    "Settings",
    "TenantRequired",
    "ToolError",
    "ToolFunction",
    "ToolResult",
    "Toolbox",
    "Toolset",
    "UnknownRun",
    "UnknownTenant",
    "WorkspaceSettings",
    "hookimpl",
    "tool",
]

# Defining a tool does not need these, nor asyncio, so they load on first use.
_LAZY = {
    "Agent": "ciel._agent.agent",
    "AgentResponse": "ciel._agent.response",
    "Call": "ciel._tools.call",
    "Decision": "ciel._tools.call",
    "ToolResult": "ciel._values.result",
    "Toolbox": "ciel._toolbox",
}
_MODULES = ("events", "providers", "runtime", "testing")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"ciel.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'ciel' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_LAZY[name]), name))

    def __dir__() -> list[str]:
        return [*__all__, *_MODULES]
