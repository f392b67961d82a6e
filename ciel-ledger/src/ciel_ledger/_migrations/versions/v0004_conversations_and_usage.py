"""Conversations, usage, deferred results, and approvals that can be joined and edited."""

import hashlib
import json

import sqlalchemy as sa
from alembic import op

from ciel_ledger._columns import ExactText

revision = "0004"
down_revision = "0003"

_INSTANT = sa.DateTime(timezone=True)
_PAGE = 1000
_TOKENS = ("input", "output", "cached", "cache_write", "reasoning")
_NEW_COLUMNS = {
    "ciel_runs": ("parent_run_id", "prompt", "usage"),
    "ciel_approvals": (
        *("call_key", "joins", "tool_call_id", "root_hash"),
        *("likeness", "origin", "edits", "secret_names", "data", "outcome"),
    ),
    "ciel_audit": ("requested_arguments", "tool_call_id", "parent_key"),
}
_INDEXES = {
    "ciel_runs_started": ("tenant_id", "started_at", "run_id"),
    "ciel_runs_user": ("tenant_id", "user_id", "started_at", "run_id"),
    "ciel_runs_session": ("tenant_id", "session_id", "started_at", "run_id"),
    "ciel_runs_status": ("tenant_id", "status", "started_at", "run_id"),
    "ciel_approvals_order": ("tenant_id", "status", "requested_at", "id"),
    "ciel_approvals_time": ("tenant_id", "requested_at", "id"),
    "ciel_audit_run": ("tenant_id", "run_id", "id"),
    "ciel_sessions_used": ("tenant_id", "updated_at", "id"),
    "ciel_sessions_user": ("tenant_id", "user_id", "updated_at", "id"),
    "ciel_messages_run": ("tenant_id", "conversation", "run_id", "position"),
    "ciel_requests_time": ("tenant_id", "at", "id"),
    "ciel_requests_run": ("tenant_id", "run_id"),
    "ciel_rates_time": ("tenant_id", "kind", "at"),
}
# Each of these covers only the rows in which its last column is set.
_PARTIAL_INDEXES = {
    "ciel_runs_parent": ("tenant_id", "parent_run_id"),
    "ciel_approvals_session": ("tenant_id", "session_id"),
    "ciel_approvals_joins": ("tenant_id", "joins"),
    "ciel_approvals_root": ("tenant_id", "root_hash"),
    "ciel_approvals_wake": ("wake_at",),
    "ciel_requests_reserved": ("tenant_id", "alive_until"),
}


def upgrade() -> None:
    for table, names in _NEW_COLUMNS.items():
        for name in names:
            op.add_column(table, sa.Column(name, sa.Text))
    op.add_column("ciel_approvals", sa.Column("wake_at", _INSTANT))
    op.add_column(
        "ciel_approvals", sa.Column("kind", sa.Text, nullable=False, server_default="approval")
    )
    _create_conversations()
    _create_usage()
    for name, columns in _INDEXES.items():
        op.create_index(name, name.rpartition("_")[0], list(columns))
    for name, columns in _PARTIAL_INDEXES.items():
        is_set = sa.text(f"{columns[-1]} IS NOT NULL")
        table = name.rpartition("_")[0]
        op.create_index(name, table, list(columns), sqlite_where=is_set, postgresql_where=is_set)
    op.create_index("ciel_sessions_key", "ciel_sessions", ["tenant_id", "key_hash"], unique=True)
    _fill_in(op.get_bind())


def _create_conversations() -> None:
    op.create_table(
        "ciel_sessions",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("key_hash", sa.Text, nullable=False),
        sa.Column("user_id", sa.Text),
        sa.Column("session_id", sa.Text, nullable=False),
        sa.Column("title", sa.Text, nullable=False),
        sa.Column("started_at", _INSTANT, nullable=False),
        sa.Column("updated_at", _INSTANT, nullable=False),
        sa.Column("length", sa.Integer, nullable=False),
        sa.Column("last_run", sa.Text, nullable=False),
        sa.Column("last_run_since", sa.Integer, nullable=False),
        sa.Column("first_shown", sa.Integer, nullable=False),
        sa.Column("summary", sa.Text),
        sa.Column("revision", sa.Integer, nullable=False),
    )
    op.create_table(
        "ciel_messages",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("conversation", sa.Text, primary_key=True),
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("run_id", sa.Text, nullable=False),
        sa.Column("position", sa.Integer),
        sa.Column("at", _INSTANT, nullable=False),
        sa.Column("is_open", sa.Boolean, nullable=False),
        sa.Column("is_set_aside", sa.Boolean, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("text", sa.Text, nullable=False),
    )
    op.create_table(
        "ciel_turns",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("key_hash", sa.Text, primary_key=True),
        sa.Column("run_id", sa.Text, primary_key=True),
        sa.Column("user_id", sa.Text),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("alive_until", _INSTANT, nullable=False),
    )


def _create_usage() -> None:
    op.create_table(
        "ciel_requests",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("tenant_id", sa.Text, nullable=False),
        sa.Column("at", _INSTANT, nullable=False),
        sa.Column("day", sa.Text, nullable=False),
        *[sa.Column(name, sa.Text) for name in ("user_id", "session_id", "run_id", "parent_key")],
        sa.Column("model", sa.Text, nullable=False),
        *[sa.Column(f"{name}_tokens", sa.BigInteger, nullable=False) for name in _TOKENS],
        sa.Column("picodollars", sa.BigInteger),
        sa.Column("duration_ms", sa.Double),
        sa.Column("error", sa.Text),
        sa.Column("alive_until", _INSTANT),
    )
    op.create_table(
        "ciel_totals",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("account", sa.Text, primary_key=True),
        sa.Column("day", sa.Text, primary_key=True),
        sa.Column("tokens", sa.BigInteger, nullable=False),
        sa.Column("picodollars", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "ciel_rates",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("account", sa.Text, nullable=False),
        sa.Column("at", _INSTANT, nullable=False),
    )


def _fill_in(sql: sa.Connection) -> None:
    """Let older rows be listed, woken, joined and erased by user, like new ones."""
    sql.exec_driver_sql("UPDATE ciel_runs SET started_at = updated_at WHERE started_at IS NULL")
    sql.exec_driver_sql(
        "UPDATE ciel_approvals SET wake_at = expires_at, call_key = ("
        "SELECT min(a.idempotency_key) FROM ciel_audit a WHERE a.approval_id = ciel_approvals.id"
        " AND a.tenant_id = ciel_approvals.tenant_id AND a.run_id = ciel_approvals.run_id)"
        " WHERE status = 'pending' AND run_id IS NOT NULL AND expires_at > CURRENT_TIMESTAMP"
    )
    sql.exec_driver_sql(
        "UPDATE ciel_calls SET user_id = (SELECT r.user_id FROM ciel_runs r"
        " WHERE r.tenant_id = ciel_calls.tenant_id AND r.run_id = ciel_calls.run_id)"
        " WHERE user_id IS NULL AND run_id IS NOT NULL"
    )
    _fill_in_users_of_outside_calls(sql)


def _fill_in_users_of_outside_calls(sql: sa.Connection) -> None:
    """Only its audit record says whose such a call was."""
    owner = ("tenant_id", "user_id", "run_id")
    key = sa.column("idempotency_key", ExactText)
    audit = sa.table("ciel_audit", *map(sa.column, (*owner, "id", "outcome")), key)
    calls = sa.table("ciel_calls", *map(sa.column, (*owner, "key_hash")))
    update = calls.update().where(
        calls.c.tenant_id == sa.bindparam("tenant"),
        calls.c.key_hash == sa.bindparam("key"),
        calls.c.user_id.is_(None),
    )
    records = (
        sa.select(audit.c.id, audit.c.tenant_id, audit.c.user_id, key)
        .where(audit.c.user_id.is_not(None), audit.c.run_id.is_(None), audit.c.outcome != "denied")
        .order_by(audit.c.id)
        .limit(_PAGE)
    )
    last = 0
    while rows := sql.execute(records.where(audit.c.id > last)).all():
        found = [{"tenant": row[1], "user_id": row[2], "key": _hashed(row[3])} for row in rows]
        sql.execute(update, found)
        last = rows[-1][0]


def _hashed(key: str) -> str:
    return hashlib.sha256(json.dumps([key]).encode()).hexdigest()
