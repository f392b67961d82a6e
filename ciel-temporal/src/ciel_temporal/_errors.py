"""The exceptions of a run on Temporal."""

import ciel


class TemporalError(ciel.CielError):
    """The Temporal server is out of reach, or it refuses a request."""


class RunFailed(ciel.CielError):
    """A step failed for good. `run` is the run so far, and `Client.resume` goes on from there."""


class RunCancelled(ciel.CielError):
    """The run was cancelled or terminated. `run` is the run so far."""
