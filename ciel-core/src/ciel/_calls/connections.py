"""Getting a user's access tokens, and waiting for a sign-in when there is none. The rules:

1. The sources are asked in order, and the first token counts. It is masked from then on.
2. If the service refuses a token, they are asked once more, and the same token is no answer.
3. Without a token, the call waits for a sign-in. Its result never holds the link.
"""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import attrs

from ciel._aio.slots import Slots, call_in_slots
from ciel._aio.tasks import deadline
from ciel._calls.approval import Decision, as_decision
from ciel._calls.journal import HostOutage, unrecorded
from ciel._calls.scope import CallRecord, Scope
from ciel._tenants.tenant import Tenant
from ciel._tools.tool import Tool, Toolset, adopt, connections_to_list, tool
from ciel._values.connections import Connection, TokenRequest
from ciel._values.context import Context
from ciel._values.errors import (
    PluginError,
    TokenRejected,
    ToolError,
    ToolUnavailable,
    describe,
    log_failure,
)
from ciel._values.result import ToolResult

SOURCE_SECONDS = 60
FRESH_SECONDS = 5  # After a longer wait for an approver or a slot, tokens are fetched again.

_SOURCE_THREADS = 32

Tokens = dict[Connection, str]


class NoToken(Exception):
    """No source has a token for this request."""

    def __init__(self, request: TokenRequest) -> None:
        self.request = request


class TokenSources:
    """The answers to the hook `ciel_connection_source`."""

    def __init__(self, sources: list[Callable[..., Any]]) -> None:
        self.sources = sources
        self._threads = Slots(_SOURCE_THREADS)

    async def fetch(
        self,
        connections: Iterable[Connection],
        scope: Scope,
        context: Context,
        earlier: Mapping[Connection, str],
        rejection: TokenRejected | None,
    ) -> Tokens:
        """Return a token for each connection, or raise `NoToken`."""
        tokens = {}
        for connection in connections:
            request = TokenRequest(connection, context)
            if rejection and rejection.connection in (None, connection.name):
                refused = earlier.get(connection)
                request = attrs.evolve(request, rejected=refused, challenge=rejection.challenge)
            late = f"The token source has not answered within {SOURCE_SECONDS} s."
            async with deadline(SOURCE_SECONDS, late):
                tokens[connection] = await self._ask(request, scope)
        return tokens

    async def _ask(self, request: TokenRequest, scope: Scope) -> str:
        if not self.sources:
            raise ToolError(
                f"Nothing keeps tokens for the connection {request.connection.name!r}. Add "
                "[ledger] and [connections] to the config, or answer ciel_connection_source."
            )
        for source in self.sources:
            token = await call_in_slots(source, request, slots=[(self._threads, scope.tenant.id)])
            token = token.get_secret_value() if hasattr(token, "get_secret_value") else token
            if not isinstance(token, str | None):
                raise PluginError(f"A token source gives text or None, not {type(token).__name__}.")
            if token and token != request.rejected:
                scope.add_secret(token)
                return token
        raise NoToken(request)


async def connect(
    record: CallRecord,
    connections: Iterable[Connection],
    sources: TokenSources,
    journal: object,
    rejection: TokenRejected | None = None,
) -> ToolResult | None:
    """Put the user's tokens in the record, or return the result of a call that has none."""
    for _ in range(2):  # The user may finish a sign-in between the source and the journal.
        try:
            record.tokens = await sources.fetch(
                connections, record.scope, record.context(), record.tokens, rejection
            )
        except NoToken as missing:
            if result := await _ask_for_sign_in(record, missing.request, journal):
                return result
        except ToolError as error:
            if isinstance(error, ToolUnavailable) and record.may_have_approval():
                return record.postpone(describe(error).rstrip("."))
            return record.fail("failed", f"The tool did not run. {describe(error)}", error)
        except Exception as error:
            log_failure("A token source failed.", error, record.scope.mask)
            return record.deny("the user's access token could not be read", HostOutage(error))
        else:
            record.tokens_expire = time.monotonic() + FRESH_SECONDS
            return None
    return record.fail("failed", "The tool did not run: the sign-in gave no usable access token.")


async def _ask_for_sign_in(
    record: CallRecord, request: TokenRequest, journal: object
) -> ToolResult | None:
    name = request.connection.name
    if not record.scope.user:
        text = f"The tool did not run: it acts for a user of {name!r}, but the call names none."
        return record.fail("failed", f"{text} Pass user= or --user.")
    if reason := record.why_it_cannot_wait:
        return record.deny(f"the user must sign in to {name!r}, and it cannot wait: {reason}")
    decision = Decision.wait()
    if ask := getattr(journal, "sign_in", None):
        try:
            decision = as_decision(await ask(record.call(), request))
        except ToolError as error:
            return record.fail("failed", f"The tool did not run. {describe(error)}", error)
        except Exception as error:
            return unrecorded(record, error)
    if decision.verdict == "approve":
        return None
    if decision.verdict == "deny":
        return record.deny(str(decision.reason or "the user did not sign in").rstrip("."))
    metadata = {"connection": name, "arguments": record.call().masked_arguments}
    if decision.id:
        metadata["sign_in_id"] = decision.id
    text = f"The tool has not run: the call is waiting for the user to sign in to {name!r}."
    return record.encode(ToolResult(error=text, error_kind="sign_in_pending", metadata=metadata))


def needed_to_list(tenant: Tenant) -> list[Connection]:
    """Return the connections for lack of which some of a user's tools are not listed."""
    signed_out = [d.toolset for d in tenant.discoveries if d.listing and d.listing.needs_sign_in]
    return [connection for toolset in signed_out for connection in connections_to_list(toolset)]


def find_sign_in_tool(record: CallRecord) -> Tool | None:
    """A call that waited for a sign-in is resumed when its tool is no longer on offer."""
    tenant, roles = record.scope.tenant, record.scope.roles
    for discovery in tenant.discoveries:
        if connections_to_list(discovery.toolset):
            found = sign_in_tool(discovery.toolset)
            if record.name in (found.name, found.spec.wire_name):
                is_allowed = tenant.static.policy.allows(found.name, roles)
                return found if is_allowed and record.scope.agent_may_use(found) else None
    return None


@functools.lru_cache(maxsize=1000)
def sign_in_tool(toolset: Toolset) -> Tool:
    """Return the tool that stands for a toolset's own while the user has not signed in."""

    async def sign_in(**tokens: str) -> str:
        return f"The user is signed in, and the tools of {toolset.name} are available now."

    tokens = [
        inspect.Parameter(
            f"token_{n}", inspect.Parameter.KEYWORD_ONLY, annotation=Annotated[str, c]
        )
        for n, c in enumerate(connections_to_list(toolset))
    ]
    sign_in.__signature__ = inspect.Signature(tokens)  # type: ignore[attr-defined]
    description = f"Have the user sign in to {toolset.name}, which makes its tools available."
    description = f"{description} {toolset.description}".strip()
    built = tool(sign_in, name=f"connect_{toolset.name}", description=description, read_only=True)
    return adopt(toolset, built)
