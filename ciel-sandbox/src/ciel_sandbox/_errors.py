"""The error of a sandbox that cannot be set up."""

import ciel


class SandboxError(ciel.ToolError):
    """The sandbox could not be set up, so the command was not run. The message says why."""
