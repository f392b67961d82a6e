"""Deciding an approval, a sign-in or a deferred result on behalf of a caller."""

import re
from collections.abc import Mapping
from typing import Any, Literal

import attrs

import ciel
from ciel.runtime import Tool
from ciel_ledger import Approval, Ledger
from ciel_server._access import Approvers
from ciel_server._refusals import Refusal, not_found
from ciel_server._runs.changes import Changes
from ciel_server._runs.resumer import Resumer


@attrs.frozen
class Decision:
    """What a person has answered. `reason` is that of a denial, or the error of a result."""

    action: Literal["approve", "deny", "complete"]
    arguments: Mapping[str, Any] | None = None
    reason: str | None = None
    output: Any = None


@attrs.frozen
class Decisions:
    _toolbox: ciel.Toolbox
    _ledger: Ledger
    _approvers: Approvers
    _changes: Changes
    _resumer: Resumer

    async def find(self, caller: ciel.Caller, id: str) -> Approval:
        approval = await self._ledger.aapproval(id, tenant_id=caller.tenant_id)
        if not self._approvers.may_see(caller, approval):
            raise not_found("approval")
        return approval

    async def tool_of(self, approval: Approval) -> Tool | None:
        """Return the tool whatever the approver's own roles are, since the requester calls it."""
        tools = await self._toolbox.aall_tools(tenant_id=approval.tenant_id, user=approval.user)
        return next((tool for tool in tools if tool.name == approval.tool), None)

    async def check(self, caller: ciel.Caller, approval: Approval, decision: Decision) -> None:
        if not self._approvers.may_decide(caller, approval):
            raise Refusal(403, "You may not decide this. It waits for somebody who may.")
        if decision.action != "deny" and approval.kind == "sign_in":
            raise Refusal(409, "This call waits for a sign-in. Open its link, or decline it.")
        if decision.action == "approve" and approval.kind != "approval":
            raise Refusal(409, "This call waits for a result, not for approval. Complete it.")
        if decision.action == "complete" and approval.kind != "result":
            raise Refusal(409, "This call waits for approval, not for a result.")
        if decision.arguments and not self._approvers.may_edit(caller, approval):
            raise Refusal(403, "You may approve this call only as it is. Deny it, and ask again.")
        if decision.arguments and approval.status == "pending":
            await self._check_edit(approval, decision.arguments)

    async def decide(self, caller: ciel.Caller, approval: Approval, decision: Decision) -> Approval:
        """Store the decision, and resume the runs that wait for it."""
        await self.check(caller, approval, decision)
        return await self._store(caller, approval, decision)

    async def take_back(self, caller: ciel.Caller, run_id: str) -> None:
        """Deny all that a caller's own run waits for. The caller needs no role for that."""
        denial = Decision("deny", reason="The user took the request back.")
        for entry in await self._ledger.apending(tenant_id=caller.tenant_id, run_id=run_id):
            await self._store(caller, entry, denial)

    async def _store(self, caller: ciel.Caller, approval: Approval, decision: Decision) -> Approval:
        whose: dict[str, Any] = {"tenant_id": caller.tenant_id, "by": caller.user or "(no user)"}
        if decision.action == "approve":
            arguments = decision.arguments or None
            try:
                decided = await self._ledger.aapprove(approval.id, arguments=arguments, **whose)
            except ValueError as error:  # The edit holds a masked value, or is too large.
                raise Refusal(422, str(error)) from None
        elif decision.action == "deny":
            decided = await self._ledger.adeny(approval.id, reason=decision.reason, **whose)
        else:
            decided = await self._ledger.acomplete(
                approval.id, output=decision.output, error=decision.reason, **whose
            )
        await self._resumer.after_decision(decided)
        self._changes.approval_changed(decided)
        return decided

    async def _check_edit(self, approval: Approval, arguments: Mapping[str, Any]) -> None:
        """Refuse a bad edit now, because a decision cannot be taken back."""
        if (tool := await self.tool_of(approval)) is None:
            if await self._toolbox.afaults(tenant_id=approval.tenant_id, user=approval.user):
                raise Refusal(409, "A toolset is out of reach, so an edit cannot be checked now.")
            _check_types(approval.arguments, arguments)
            return
        problem = _problem(tool, {**approval.arguments, **arguments})
        # A masked secret may be what the tool refuses, and it keeps its real value.
        if problem and problem != _problem(tool, approval.arguments):
            raise Refusal(422, problem)


def _problem(tool: Tool, arguments: Mapping[str, Any]) -> str | None:
    """Return why the tool refuses these arguments, without the schema that a model would get."""
    try:
        tool.validate(arguments)
    except ValueError as error:
        faults = re.findall(r"^- (.*?)(?: Allowed: .*)?$", str(error), re.MULTILINE)
        return " ".join(faults) or str(error)
    return None


def _check_types(requested: Mapping[str, Any], edits: Mapping[str, Any]) -> None:
    """Check an edit's names and types. A sub-agent's own tool is not at hand to check more."""
    for name, value in edits.items():
        if name not in requested:
            raise Refusal(422, f"The call has no argument {name!r:.100}.")
        old, new = type(requested[name]), type(value)
        if requested[name] is not None and new is not old and (old, new) != (float, int):
            raise Refusal(422, f"{name} must keep its type.")
