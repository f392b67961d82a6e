"""What the adapters share for `pause=True`. The rules:

1. Each call has an idempotency key that is made from the framework's saved state. A resume repeats
   the call under that key, so the ledger runs it at most once.
2. Only the ledger can approve a call or end its wait for a sign-in. An approval in the framework
   means "ask the ledger again", because its saved state and its answers often come from a client.
3. A rejection in the framework stands, and withdraws what the call has left in the inbox.

Ciel does not hold the framework's state, so it cannot resume a run by itself. A run that is never
resumed leaves its entry in the inbox until it expires. So does one whose caller loses access to the
tool meanwhile, because the framework then does not pass the call to Ciel.
"""

import hashlib
from typing import Any

import attrs

import ciel
from ciel.runtime import Tool, pending_calls
from ciel_bridges._frameworks.adapter import CallOptions

_WAITING = ("approval_pending", "sign_in_pending", "result_pending")
_MOST_RECORDS = 1000
SIGN_IN_PREFIX = "connect_"
# With this prefix, the ledger lets a repeated call join the waiting approval of its session.
_MADE_BY_MODEL = "ciel-model"


def key_of(*parts: object, under: str = _MADE_BY_MODEL) -> str:
    """Saved runs find their approvals by this key, so its recipe must never change."""
    return f"{under}-{hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]}"


def is_sign_in_tool(tool: Tool) -> bool:
    """Tell whether a tool stands for a toolset's own until its user has signed in.

    Its call is resumed when it is no longer on offer, and a framework then needs it all the same.
    """
    toolset = tool.toolset
    return bool(toolset and toolset.discover and tool.name == SIGN_IN_PREFIX + toolset.name)


def pause_data(result: ciel.ToolResult) -> dict[str, Any]:
    """Return what a framework shows of a paused call. Its arguments are masked."""
    return {"pending": [call.to_dict() for call in pending_calls(result)]}


def rejection(message: object) -> ciel.ToolResult:
    """Return the result of a call that was rejected in the framework."""
    error = f"The call was rejected: {message}" if message else "The call was rejected."
    fields = {"error": error, "error_kind": "denied", "text": f"Error: {error}"}
    return ciel.ToolResult.from_dict(ciel.ToolResult().to_dict() | fields)


@attrs.frozen
class PausedCalls:
    """One caller's calls that have waited, as the ledger knows them."""

    _toolbox: ciel.Toolbox
    _caller: CallOptions

    async def must_pause(self, key: str, result: ciel.ToolResult) -> bool:
        """Tell whether a call waits, runs in another process, or could not be made just now."""
        kind = result.error_kind
        if kind == "busy" or (kind == "failed" and "approval_id" in result.metadata):
            return await self._status(key) == "waiting"  # Ending would waste its approval.
        is_outage = kind == "denied" and result.exception is not None
        return is_outage or kind in (*_WAITING, "in_progress")

    async def has_waited(self, key: str) -> bool:
        return await self._status(key) != "never_waited"

    async def reject(self, key: str) -> bool:
        """Withdraw what a call and its nested calls wait for. Return False if it is too late."""
        if await self._status(key) == "waiting":
            await self._ledger.awithdraw(key, tenant_id=self._caller["tenant_id"])
        return await self._status(key) != "went_on"

    async def latest_key(self, prefix: str) -> str | None:
        """Return the key of the latest call that has waited, among the keys with this prefix."""
        tenant_id, user = self._caller["tenant_id"], self._caller["user"]
        found = [
            (record.id, record.idempotency_key)
            for outcome in _WAITING
            async for record in self._ledger.aaudit(
                tenant_id=tenant_id, user=user, outcome=outcome, last=_MOST_RECORDS
            )
            if record.user == user and record.idempotency_key.startswith(prefix)
        ]
        return max(found)[1] if found else None

    @property
    def _ledger(self) -> Any:
        return self._toolbox.plugins.ask_one("ciel_run_store")

    async def _status(self, key: str) -> str:
        tenant_id, user = self._caller["tenant_id"], self._caller["user"]
        return str(await self._ledger.acall_status(key, tenant_id=tenant_id, user=user))
