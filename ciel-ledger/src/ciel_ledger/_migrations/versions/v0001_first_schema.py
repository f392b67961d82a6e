"""Runs, approvals, calls and the audit trail."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

_INSTANT = sa.DateTime(timezone=True)


def upgrade() -> None:
    op.create_table(
        "ciel_runs",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("status", sa.Text),
        sa.Column("updated_at", _INSTANT, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
    )
    op.create_table(
        "ciel_approvals",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("lookup", sa.Text),
        sa.Column("key_hash", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("user_id", sa.Text),
        sa.Column("session_id", sa.Text),
        sa.Column("run_id", sa.Text),
        sa.Column("repeats", sa.Text),
        sa.Column("requested_at", _INSTANT, nullable=False),
        sa.Column("expires_at", _INSTANT, nullable=False),
        sa.Column("decided_at", _INSTANT),
        sa.Column("decided_by", sa.Text),
        sa.Column("reason", sa.Text),
        sa.Column("arguments", sa.Text, nullable=False),
        sa.Index("ciel_approvals_lookup", "tenant_id", "lookup", unique=True),
        sa.Index("ciel_approvals_key", "tenant_id", "key_hash", unique=True),
        sa.Index("ciel_approvals_inbox", "status", "tenant_id", "expires_at"),
    )
    op.create_table(
        "ciel_calls",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("key_hash", sa.Text, primary_key=True),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("run_id", sa.Text),
        sa.Column("repeatable", sa.Boolean, nullable=False),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("claimed_at", _INSTANT, nullable=False),
        sa.Column("lease_until", _INSTANT, nullable=False),
        sa.Column("result", sa.Text),
    )
    op.create_table(
        "ciel_audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("at", _INSTANT, nullable=False),
        sa.Column("tenant_id", sa.Text, nullable=False),
        sa.Column("user_id", sa.Text),
        sa.Column("session_id", sa.Text),
        sa.Column("run_id", sa.Text),
        sa.Column("tool", sa.Text, nullable=False),
        sa.Column("idempotency_key", sa.Text, nullable=False),
        sa.Column("approval_id", sa.Text),
        sa.Column("approver", sa.Text),
        sa.Column("outcome", sa.Text, nullable=False),
        sa.Column("replayed", sa.Boolean, nullable=False),
        sa.Column("duration_ms", sa.Double),
        sa.Column("lease_until", _INSTANT),
        sa.Column("error", sa.Text),
        sa.Column("arguments", sa.Text, nullable=False),
        sa.Index("ciel_audit_tenant", "tenant_id", "id"),
        sa.Index("ciel_audit_at", "at"),
        sqlite_autoincrement=True,
    )
