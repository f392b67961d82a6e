"""The contracts under `Agent` and `Toolbox`, for fine control and for extensions."""

from ciel._agent.loop import AskModel, Finished, RunCalls, advance, next_step, resumed
from ciel._agent.response import PendingCall
from ciel._agent.state import RunInfo, RunState
from ciel._agent.steps import Steps
from ciel._agent.store import RunStore
from ciel._aio.background import run_sync
from ciel._aio.pool import ResourcePool
from ciel._dispatch.dispatcher import DefaultToolDispatcher
from ciel._dispatch.journal import CallJournal
from ciel._dispatch.provider import ToolProvider
from ciel._setup.config import Config
from ciel._setup.discovery import Installed, installed
from ciel._setup.plugins import Plugins, load_toolset
from ciel._setup.registry import ToolRegistry, ToolsetSchema
from ciel._tools.settings import tenant_segment
from ciel._tools.tool import Tool
from ciel._values.chat import ChatChoice, ChatMessage, ChatRequest, ChatResponse, ToolCall, Usage
from ciel._values.errors import RunConflict
from ciel._values.result import ToolResult
from ciel._values.spec import ToolSpec

__all__ = [
    "AskModel",
    "CallJournal",
    "ChatChoice",
    "ChatMessage",
    "ChatRequest",
    "ChatResponse",
    "Config",
    "DefaultToolDispatcher",
    "Finished",
    "Installed",
    "PendingCall",
    "Plugins",
    "ResourcePool",
    "RunCalls",
    "RunConflict",
    "RunInfo",
    "RunState",
    "RunStore",
    "Steps",
    "Tool",
    "ToolCall",
    "ToolProvider",
    "ToolRegistry",
    "ToolResult",
    "ToolSpec",
    "ToolsetSchema",
    "Usage",
    "advance",
    "installed",
    "load_toolset",
    "next_step",
    "resumed",
    "run_sync",
    "tenant_segment",
]
