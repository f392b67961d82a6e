"""The `shell` toolset: commands that run in a sandbox, in the tenant's workspace."""

from ._sandboxes import probe_sandboxes
from ._settings import ShellSettings
from ._tool import shell, toolset

__all__ = ["ShellSettings", "probe_sandboxes", "shell", "toolset"]
