"""Who may see what, and who may decide an approval.

Every read of the ledger is already limited to the caller's tenant. These rules apply inside it.
"""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

import ciel
from ciel_ledger import Approval

APPROVER = "approver"
AUDITOR = "auditor"
SELF = "self"


def is_auditor(caller: ciel.Caller) -> bool:
    return AUDITOR in caller.roles


def may_read(caller: ciel.Caller, owner: str | None) -> bool:
    """Tell whether the caller may read the runs, conversations and usage of this user."""
    return owner == caller.user or is_auditor(caller)


class Approvers:
    """The rules of `[server.approvers]`."""

    def __init__(self, rules: Mapping[str, Sequence[str]]) -> None:
        self._rules = rules
        self._longest_first = sorted(rules, key=len, reverse=True)

    def of(self, tool: str) -> Sequence[str]:
        """Return the roles under the tool's name, or else under its longest matching pattern."""
        if tool in self._rules:
            return self._rules[tool]
        for pattern in self._longest_first:
            if fnmatchcase(tool, pattern):
                return self._rules[pattern]
        return [APPROVER]

    def may_decide(self, caller: ciel.Caller, approval: Approval) -> bool:
        allowed = self.of(approval.tool)
        if SELF in allowed and approval.user == caller.user:
            return True
        return _has_one_of(caller, allowed)

    def may_see(self, caller: ciel.Caller, approval: Approval) -> bool:
        return may_read(caller, approval.user) or self.may_decide(caller, approval)

    def is_approver(self, caller: ciel.Caller) -> bool:
        """Tell whether the caller may decide any approval that another user asks for."""
        return any(_has_one_of(caller, roles) for roles in [[APPROVER], *self._rules.values()])


def _has_one_of(caller: ciel.Caller, allowed: Sequence[str]) -> bool:
    # A role that happens to be named "self" grants nothing.
    return any(role != SELF and role in caller.roles for role in allowed)
