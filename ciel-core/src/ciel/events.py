"""What `Agent.astream` yields."""

from ciel._agent.events import (
    CallFinished,
    CallPending,
    CallProgress,
    CallStarted,
    Event,
    ModelReplied,
    ReasoningDelta,
    RunFinished,
    RunStarted,
    TextDelta,
)

__all__ = [
    "CallFinished",
    "CallPending",
    "CallProgress",
    "CallStarted",
    "Event",
    "ModelReplied",
    "ReasoningDelta",
    "RunFinished",
    "RunStarted",
    "TextDelta",
]
