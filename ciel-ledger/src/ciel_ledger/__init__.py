"""Stored runs and conversations, approvals that run once, an audit trail, usage and tokens."""

from ciel_ledger._connections.api import Connections
from ciel_ledger._ledger import Ledger
from ciel_ledger._values import (
    ALL_TENANTS,
    Approval,
    ApprovalClosed,
    AuditRecord,
    ConnectionStatus,
    FinishedSignIn,
    LedgerError,
    Message,
    ModelRequest,
    Run,
    Session,
    SignInError,
    UnknownApproval,
    UsageTotal,
)

__all__ = [
    "ALL_TENANTS",
    "Approval",
    "ApprovalClosed",
    "AuditRecord",
    "ConnectionStatus",
    "Connections",
    "FinishedSignIn",
    "Ledger",
    "LedgerError",
    "Message",
    "ModelRequest",
    "Run",
    "Session",
    "SignInError",
    "UnknownApproval",
    "UsageTotal",
]

# Tracebacks and pickles name the module that users import from.
for _name in __all__:
    if isinstance(_public := globals()[_name], type):
        _public.__module__ = __name__
