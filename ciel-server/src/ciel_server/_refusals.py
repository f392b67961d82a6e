"""What a client is told about an error. The text of an unexpected one stays in the log."""

import logging
import math
import re
import secrets

import ciel
from ciel.providers import ContextTooLongError, ProviderError
from ciel_ledger import ApprovalClosed, LedgerError, SignInError, UnknownApproval

log = logging.getLogger("ciel.server")

_INTERNAL = "An internal error occurred."
_EXCEPTION = re.compile(r"(The tool did not run: )?[A-Z_]\w*(: |$)")
_CODES = {
    400: "bad_request",
    401: "unauthenticated",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    408: "timeout",
    409: "conflict",
    413: "too_large",
    415: "unsupported_media_type",
    422: "invalid",
    429: "too_many",
    500: "internal",
    502: "model_failed",
    503: "unavailable",
}
_SIGN_IN_STATUSES = {"unknown": 404, "refused": 400, "unavailable": 503}


class Refusal(Exception):
    """An error whose message is written for the client."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.code = code or _CODES.get(status, "error")
        self.retry_after = None if retry_after is None else max(math.ceil(retry_after), 1)


STOPPED = Refusal(409, "The run was stopped.", code="cancelled")


def not_found(what: str) -> Refusal:
    """Return the one answer for what does not exist and for what is somebody else's."""
    return Refusal(404, f"There is no such {what}.")


def refusal_for(error: BaseException) -> Refusal:
    """Return what a client may read of an exception, and log one that is not expected."""
    match error:
        case Refusal():
            return error
        case ciel.UnknownRun():
            return not_found("run")
        case UnknownApproval():
            return not_found("approval")
        case ApprovalClosed():
            return Refusal(409, str(error))
        case SignInError():
            return Refusal(
                _SIGN_IN_STATUSES.get(error.kind, 502), str(error), code="sign_in_failed"
            )
        case ciel.UnknownTenant() | ciel.TenantRequired():
            return Refusal(403, "This server does not serve your tenant.")
        case ciel.LimitExceeded():
            return Refusal(429, str(error), code="limit_exceeded", retry_after=error.retry_after)
        case ContextTooLongError():
            return Refusal(413, "The message is too long for the model.", code="context_too_long")
        case ProviderError():
            return Refusal(502, _logged("The model did not answer.", error))
        case LedgerError():
            return Refusal(503, _logged("The database is out of reach.", error), retry_after=5)
    return Refusal(500, _logged(_INTERNAL, error))


def without_exception(error: str | None) -> str | None:
    """Return a call's error, unless it reads like an exception, as in `KeyError: 'x'`.

    The server's own runs hide those at their source. This is for the runs of other programs.
    """
    return _INTERNAL if error and _EXCEPTION.match(error) else error


def _logged(what: str, error: BaseException) -> str:
    reference = secrets.token_hex(6)
    if isinstance(error, ciel.CielError):
        log.error("%s Reference: %s. %s", what, reference, error)
    else:
        log.error("%s Reference: %s.", what, reference, exc_info=error)
    return f"{what} Its reference is {reference}."
