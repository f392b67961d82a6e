"""The toolset `builtins`: five tools that are useful and safe with no configuration."""

from ciel_builtins._tools import datetime, echo, toolset

__all__ = ["datetime", "echo", "toolset"]
