"""An agent's runs as Temporal workflows, spread over many machines."""

import importlib
from typing import TYPE_CHECKING, Any

from ciel_temporal._errors import RunCancelled, RunFailed, TemporalError

if TYPE_CHECKING:
    from ciel_temporal._client import Client
    from ciel_temporal._worker import Worker

__all__ = ["Client", "RunCancelled", "RunFailed", "TemporalError", "Worker"]

# A config with `[temporal]` imports this package in every program, but few need the SDK.
_LAZY = {"Client": "ciel_temporal._client", "Worker": "ciel_temporal._worker"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'ciel_temporal' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)

    def __dir__() -> list[str]:
        return __all__
