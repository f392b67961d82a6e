"""The toolset `builtins`: five tools that are useful and safe with no configuration."""

from ciel_builtins._tools import datetime, echo, toolset
from ciel_file import file_read
from ciel_http import http_get
from ciel_shell import shell

__all__ = ["datetime", "echo", "file_read", "http_get", "shell", "toolset"]
