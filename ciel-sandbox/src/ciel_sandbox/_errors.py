"""The error of a sandbox that cannot be set up."""

import ciel


class SandboxError(ciel.ToolError):
    """Nothing was run, because it could not be confined. The message completes "Not run: "."""
