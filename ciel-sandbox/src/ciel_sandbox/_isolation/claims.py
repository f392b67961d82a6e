"""How far the host believes a worker: only where that makes the rules stricter, unless `trust`."""

import json
from typing import Any

import ciel
from ciel_sandbox._isolation.messages import Raised, Reply, ToolClaims
from ciel_sandbox._isolation.schemas import check_schema
from ciel_sandbox._settings import IsolationSettings

MAX_DEFINITION_CHARACTERS = 100_000
_MAX_RETRIES = 10

# The other kinds say that the tool did not run, or that the call waits.
_ALWAYS_BELIEVED = ("failed", "outcome_unknown")
_BELIEVED_ON_TRUST = ("invalid_arguments", "denied", "unknown_tool", "busy", "timeout", "cancelled")


def options_of(claims: ToolClaims, table: IsolationSettings) -> dict[str, Any]:
    """Return the options of a `Tool`, but for its rules. It raises if the tool is left out."""
    if names := [name for name in claims.connections if name not in table.connections]:
        raise ValueError(f"it needs the user's token of {names[0]!r}; add that to `connections`")
    check_schema(claims.parameters)
    if len(claims.description) + len(json.dumps(claims.parameters)) > MAX_DEFINITION_CHARACTERS:
        raise ValueError(f"its definition has over {MAX_DEFINITION_CHARACTERS:,} characters")
    is_capped = not table.trust or "timeout" in table.model_fields_set
    stricter = {
        "timeout": min(claims.timeout, table.timeout) if is_capped else claims.timeout,
        "roles": claims.roles,
        "serial": claims.serial,
    }
    if not table.trust:
        return stricter
    return stricter | {
        "retries": min(claims.retries, _MAX_RETRIES),
        "read_only": claims.read_only,
        "idempotent": claims.idempotent,
        "targets": claims.targets,
        "only_calls_tools": claims.only_calls_tools,
    }


def outcome_of(reply: Reply, *, trust: bool) -> object:
    """Return what the tool returned, or raise what it raised."""
    kind = reply.error_kind
    if reply.raised and kind not in ("invalid_arguments", "outcome_unknown"):
        raise _exception(reply.error or "", reply.raised, trust)
    if kind == "result_pending":
        return ciel.Deferred(reply.data)
    if not (kind or reply.error or reply.media or reply.metadata):
        return reply.data
    if kind and kind not in _ALWAYS_BELIEVED and not (trust and kind in _BELIEVED_ON_TRUST):
        kind = "failed"
    fields = {"id": "", "name": "", "text": "", "duration_ms": 0.0, "error_kind": kind}
    media = [each.model_dump() for each in reply.media]
    return ciel.ToolResult.from_dict(
        fields
        | {"data": reply.data, "error": reply.error, "metadata": reply.metadata, "media": media}
    )


def _exception(text: str, raised: Raised, trust: bool) -> Exception:
    if trust and raised.base == "TokenRejected":
        # Its challenge is left behind, since it could point the user's sign-in elsewhere.
        return ciel.TokenRejected(text, connection=raised.connection)
    if trust and raised.base == "ToolUnavailable":
        return ciel.ToolUnavailable(text, pending=raised.pending)
    if raised.base not in ("Exception", "ConfigError"):
        return ciel.ToolError(text)
    # A namesake makes the core log, hide and retry it as it would the original.
    error: Exception = type(raised.name, (Exception,), {})(
        text.removeprefix(raised.name).removeprefix(": ")
    )
    error.add_note(f"In the worker:\n{raised.frames}")
    return error
