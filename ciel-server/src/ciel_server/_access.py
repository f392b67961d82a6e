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
        """Return the roles that decide a call which needs approval whatever the guard says."""
        rule = self._rule_of(tool)
        return [APPROVER] if rule is None else rule

    def is_left_to_its_user(self, approval: Approval) -> bool:
        """Tell whether only the user who asked can answer, though no rule says so.

        That user alone has the account to sign in to, and knows whether a target was meant.
        """
        if approval.kind == "sign_in":
            return True
        is_the_guards = approval.kind == "approval" and approval.only_guard_asks
        return is_the_guards and approval.user is not None and self._rule_of(approval.tool) is None

    def may_decide(self, caller: ciel.Caller, approval: Approval) -> bool:
        if self.is_left_to_its_user(approval):
            return approval.user == caller.user
        return self._is_approver_of(caller, approval)

    def may_edit(self, caller: ciel.Caller, approval: Approval) -> bool:
        """An edit is approved with its call, and may be one that the tool's own rule asks about."""
        if approval.kind != "approval":
            return False
        return self.may_decide(caller, approval) and self._is_approver_of(caller, approval)

    def may_see(self, caller: ciel.Caller, approval: Approval) -> bool:
        return may_read(caller, approval.user) or self.may_decide(caller, approval)

    def tools_of(self, caller: ciel.Caller) -> list[str] | None:
        """Return the tools that the caller's roles decide, or None if they cannot be listed."""
        names = [name for name, roles in self._rules.items() if _has_one_of(caller, roles)]
        has_pattern = any(character in name for name in names for character in "*?[")
        return None if has_pattern or APPROVER in caller.roles else names

    def is_approver(self, caller: ciel.Caller) -> bool:
        """Tell whether the caller may decide any approval that another user asks for."""
        return self.tools_of(caller) != []

    def _rule_of(self, tool: str) -> Sequence[str] | None:
        """Return the roles under the tool's name, or else under its longest matching pattern."""
        if tool in self._rules:
            return self._rules[tool]
        for pattern in self._longest_first:
            if fnmatchcase(tool, pattern):
                return self._rules[pattern]
        return None

    def _is_approver_of(self, caller: ciel.Caller, approval: Approval) -> bool:
        allowed = self.of(approval.tool)
        if SELF in allowed and approval.user == caller.user:
            return True
        return _has_one_of(caller, allowed)


def _has_one_of(caller: ciel.Caller, allowed: Sequence[str]) -> bool:
    # A role that happens to be named "self" grants nothing.
    return any(role != SELF and role in caller.roles for role in allowed)
