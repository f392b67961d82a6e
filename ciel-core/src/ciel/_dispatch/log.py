"""Telling the model and the host about an exception."""

from __future__ import annotations

import logging
import traceback

from ciel._values.errors import ToolError
from ciel._values.secrets import Secrets

_log = logging.getLogger("ciel")


def describe(error: BaseException) -> str:
    """One line for the model. It is not masked yet."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    try:
        message = str(error)
    except Exception:
        message = ""
    if isinstance(error, ToolError) and message:
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def log_failure(what: str, error: BaseException, secrets: Secrets) -> None:
    """Log the traceback as masked text. `exc_info` would hand the secrets to every handler."""
    if _log.isEnabledFor(logging.WARNING):
        trace = "".join(traceback.format_exception(error)).rstrip()
        _log.warning("%s\n%s", what, secrets.mask(trace))
