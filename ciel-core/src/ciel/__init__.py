"""Plain Python functions as tools for LLM agents, run safely for many tenants."""

import importlib
from typing import TYPE_CHECKING, Any

from ciel._tools.injection import Resource
from ciel._tools.settings import Settings, WorkspaceSettings
from ciel._tools.tool import Call, ToolFunction, Toolset, tool
from ciel._values.connections import Connection
from ciel._values.context import Caller, Context
from ciel._values.deferred import Deferred
from ciel._values.errors import (
    CielError,
    ConfigError,
    DefinitionError,
    LimitExceeded,
    PluginError,
    TenantRequired,
    TokenRejected,
    ToolError,
    ToolUnavailable,
    UnknownRun,
    UnknownTenant,
)
from ciel._values.markers import hookimpl
from ciel._values.media import Media

if TYPE_CHECKING:
    from ciel import documents as documents
    from ciel import events as events
    from ciel import providers as providers
    from ciel import runtime as runtime
    from ciel._agent.agent import Agent
    from ciel._calls.approval import Decision
    from ciel._toolbox import Toolbox
    from ciel._values.response import AgentResponse
    from ciel._values.result import ToolResult

__all__ = [
    "Agent",
    "AgentResponse",
    "Call",
    "Caller",
    "CielError",
    "ConfigError",
    "Connection",
    "Context",
    "Decision",
    "Deferred",
    "DefinitionError",
    "LimitExceeded",
    "Media",
    "PluginError",
    "Resource",
    "Settings",
    "TenantRequired",
    "TokenRejected",
    "ToolError",
    "ToolFunction",
    "ToolResult",
    "ToolUnavailable",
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
    "AgentResponse": "ciel._values.response",
    "Decision": "ciel._calls.approval",
    "ToolResult": "ciel._values.result",
    "Toolbox": "ciel._toolbox",
}
_MODULES = ("documents", "events", "providers", "runtime", "testing")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in _MODULES:
            return importlib.import_module(f"ciel.{name}")
        if name not in _LAZY:
            raise AttributeError(f"module 'ciel' has no attribute {name!r}")
        return globals().setdefault(name, getattr(importlib.import_module(_LAZY[name]), name))

    def __dir__() -> list[str]:
        return [*__all__, *_MODULES]
