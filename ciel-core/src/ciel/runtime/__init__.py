"""The contracts under `Agent` and `Toolbox`, for fine control and for extensions."""

from ciel._agent.conversations import Conversation, ConversationStore
from ciel._agent.history import repair_messages
from ciel._agent.loop import AskModel, Finished, RunCalls, advance, next_step, resumed
from ciel._agent.state import RunInfo, RunState, RunStore
from ciel._agent.step_api import Steps
from ciel._aio.background import run_sync
from ciel._aio.pool import ResourcePool
from ciel._aio.threads import ThreadPool
from ciel._calls.journal import CallJournal
from ciel._calls.low_level import DefaultToolDispatcher, ToolProvider
from ciel._calls.meter import UsageMeter
from ciel._calls.runner import ToolHost, ToolRunner
from ciel._config.config import Config
from ciel._config.entry_points import Installed, installed
from ciel._config.limits import Limits
from ciel._config.tables import read_table
from ciel._plugins.manager import Plugins, load_toolset
from ciel._tenants.discovery import ToolList
from ciel._tenants.registry import ToolRegistry, ToolsetSchema
from ciel._tenants.search import KeywordIndex
from ciel._tools.settings import tenant_segment
from ciel._tools.tool import Call, Tool, Toolset  # noqa: F401  The hints of Tool name the others.
from ciel._values.chat import ChatMessage, ToolCall, Usage
from ciel._values.connections import TokenRequest
from ciel._values.errors import RunConflict
from ciel._values.names import did_you_mean
from ciel._values.provider import ChatChoice, ChatRequest, ChatResponse, ToolSearch
from ciel._values.response import PendingCall, pending_calls
from ciel._values.result import ToolResult
from ciel._values.secrets import Secrets
from ciel._values.spec import ToolSpec

__all__ = [
    "AskModel",
    "CallJournal",
    "ChatChoice",
    "ChatMessage",
    "ChatRequest",
    "ChatResponse",
    "Config",
    "Conversation",
    "ConversationStore",
    "DefaultToolDispatcher",
    "Finished",
    "Installed",
    "KeywordIndex",
    "Limits",
    "PendingCall",
    "Plugins",
    "ResourcePool",
    "RunCalls",
    "RunConflict",
    "RunInfo",
    "RunState",
    "RunStore",
    "Secrets",
    "Steps",
    "ThreadPool",
    "TokenRequest",
    "Tool",
    "ToolCall",
    "ToolHost",
    "ToolList",
    "ToolProvider",
    "ToolRegistry",
    "ToolResult",
    "ToolRunner",
    "ToolSearch",
    "ToolSpec",
    "ToolsetSchema",
    "Usage",
    "UsageMeter",
    "advance",
    "did_you_mean",
    "installed",
    "load_toolset",
    "next_step",
    "pending_calls",
    "read_table",
    "repair_messages",
    "resumed",
    "run_sync",
    "tenant_segment",
]
