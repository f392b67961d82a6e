"""The exceptions that Ciel and its tools raise, and how one is told to a model or a log."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ciel._values.markers import public

if TYPE_CHECKING:
    from ciel._values.response import AgentResponse


@public("ciel")
class CielError(Exception):
    """The base of Ciel's errors. One that ends a run carries the run so far as `run`."""

    run: "AgentResponse | None" = None


@public("ciel")
class ToolError(CielError):
    """Raise it in a tool to fail with a message that is worded for the model."""


@public("ciel")
class ToolUnavailable(ToolError):
    """Raise it in a tool that has done nothing, because its service is out of reach.

    The call may then be made again under the same approval and idempotency key. With `pending`,
    the service waits for an approval of its own, so the result is `approval_pending`.
    """

    pending = False

    def __init__(self, *args: object, pending: bool = False) -> None:
        super().__init__(*args)
        self.pending = pending


@public("ciel")
class TokenRejected(ToolUnavailable):
    """Raise it in a tool that has done nothing, because the service refused its access token.

    The tool starts again with a refreshed token, or else the call waits for a sign-in.

    Args:
        challenge: The `WWW-Authenticate` header of the refusal.
        connection: The name of the connection, if the tool has several.
    """

    challenge: str | None = None
    connection: str | None = None

    def __init__(
        self, *args: object, challenge: str | None = None, connection: str | None = None
    ) -> None:
        super().__init__(*args or ["The service refused the user's access token."])
        self.challenge = challenge
        self.connection = connection


@public("ciel")
class DefinitionError(CielError, ValueError):
    """A tool or toolset cannot be built as it is written."""


@public("ciel")
class ConfigError(CielError, ValueError):
    """The configuration, or a tenant's table, is wrong."""


@public("ciel")
class PluginError(CielError):
    """An installed toolset, provider or plugin is ambiguous or broken."""


@public("ciel")
class TenantRequired(CielError, ValueError):
    """A call came without a tenant where one is needed."""


@public("ciel")
class UnknownTenant(CielError, ValueError):
    """A tenant id is malformed, or is not among the declared tenants."""


@public("ciel")
class UnknownRun(CielError, LookupError):
    """This tenant has no stored run of that id."""


@public("ciel")
class LimitExceeded(CielError):
    """A limit of `[limits]` refuses a model request. The `run` is stored, and can be resumed.

    `retry_after` is the number of seconds until that may succeed, or None if waiting cannot help.
    """

    def __init__(self, message: str, *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


@public("ciel.runtime")
class RunConflict(CielError):
    """A run store holds another version of the run than the one that was expected."""


@public("ciel.providers")
class ProviderError(CielError):
    """A model request failed. `status` is the HTTP status, and `retry_after` is in seconds.

    `retryable` says whether the same request may succeed later. An agent retries only then.
    """

    retryable = False

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        if retryable is not None:
            self.retryable = retryable


@public("ciel.providers")
class AuthenticationError(ProviderError):
    """The key is missing, wrong, or not allowed to do this."""


@public("ciel.providers")
class RateLimitError(ProviderError):
    """The vendor asks for fewer requests. It is retryable, unless a quota is used up."""

    retryable = True


@public("ciel.providers")
class ContextTooLongError(ProviderError):
    """The conversation does not fit the model."""


@public("ciel.providers")
class BadRequestError(ProviderError):
    """The vendor refuses the request as it is."""


@public("ciel.providers")
class UnavailableError(ProviderError):
    """The service is down or out of reach, or its reply broke off. It is usually retryable."""

    retryable = True


def describe(error: BaseException) -> str:
    """Return an exception as one line for a model to read. It is not masked yet."""
    error = innermost(error)
    try:
        message = str(error)
    except Exception:
        message = ""
    if isinstance(error, ToolError) and message:
        return message
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def innermost(error: BaseException) -> BaseException:
    """Unwrap the exception groups that task groups put around a single exception."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def log_failure(what: str, error: BaseException, mask: Callable[[str], str]) -> None:
    """Log a traceback as masked text. `exc_info` would hand the secrets to every handler."""
    import logging
    import traceback

    log = logging.getLogger("ciel")
    if log.isEnabledFor(logging.WARNING):
        log.warning("%s\n%s", what, mask("".join(traceback.format_exception(error)).rstrip()))
