"""The `shell` toolset: commands that run in a sandbox, in the tenant's workspace."""

from ciel_sandbox import probe_sandboxes
from ciel_shell._settings import ShellSettings
from ciel_shell._tool import shell, toolset

__all__ = ["ShellSettings", "probe_sandboxes", "shell", "toolset"]

ShellSettings.__module__ = __name__  # Reprs and pickles name the public module.
