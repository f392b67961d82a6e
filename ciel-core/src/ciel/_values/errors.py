"""The exceptions that Ciel raises, and the one that tools raise."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ciel._agent.response import AgentResponse


class CielError(Exception):
    """The base of Ciel's errors. One that ends a run carries the run so far as `run`."""

    run: AgentResponse | None = None


class ToolError(CielError):
    """Raise it in a tool to fail with a message that is worded for the model."""


class DefinitionError(CielError, ValueError):
    """A tool or toolset cannot be built as it is written."""


class ConfigError(CielError, ValueError):
    """The configuration, or a tenant's table, is wrong."""


class PluginError(CielError):
    """An installed toolset, provider or plugin is ambiguous or broken."""


class TenantRequired(CielError, ValueError):
    """A call came without a tenant where one is needed."""


class UnknownTenant(CielError, ValueError):
    """A tenant id is malformed, or is not among the declared tenants."""


class UnknownRun(CielError, LookupError):
    """This tenant has no stored run of that id."""


class RunConflict(CielError):
    """A run store holds another version of the run than the one that was expected."""


class ProviderError(CielError):
    """A model request failed. `status` is the HTTP status, `retry_after` is in seconds."""

    def __init__(
        self, message: str, *, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after


class AuthenticationError(ProviderError):
    """The key is missing, wrong, or not allowed to do this."""


class RateLimitError(ProviderError):
    """The vendor asks for fewer requests. An agent retries the request."""


class ContextTooLongError(ProviderError):
    """The conversation does not fit the model."""


class BadRequestError(ProviderError):
    """The vendor refuses the request as it is."""


class UnavailableError(ProviderError):
    """The service is down or out of reach, or its reply broke off. An agent retries the request."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a space before it, that names the nearest known name; or nothing."""
    import difflib

    by_folded = {candidate.casefold(): candidate for candidate in known}
    name = name[:200].casefold()
    # difflib is slow, so among many names it sees only those that share most pairs of letters.
    pairs = [name[at : at + 2] for at in range(min(len(name), 40))]
    likely = sorted(by_folded, key=lambda known: (-sum(map(known.__contains__, pairs)), len(known)))
    nearest = difflib.get_close_matches(name, likely[:30], n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def choices(name: str, known: Iterable[str]) -> str:
    """Like `did_you_mean`, but lists what there is when nothing is near."""
    names = sorted(known)
    listing = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
    return did_you_mean(name, names) or (f" Choose from: {listing}." if names else "")
