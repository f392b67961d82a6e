"""Stored runs and conversations, approvals that run once, an audit trail and usage."""

from ciel_ledger._ledger import Ledger
from ciel_ledger._values import (
    ALL_TENANTS,
    Approval,
    ApprovalClosed,
    AuditRecord,
    LedgerError,
    Message,
    ModelRequest,
    Run,
    Session,
    UnknownApproval,
    UsageTotal,
)

__all__ = [
    "ALL_TENANTS",
    "Approval",
    "ApprovalClosed",
    "AuditRecord",
    "Ledger",
    "LedgerError",
    "Message",
    "ModelRequest",
    "Run",
    "Session",
    "UnknownApproval",
    "UsageTotal",
]

# Tracebacks and pickles name the module that users import from.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
