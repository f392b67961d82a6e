"""The schema as the code sees it. Each change to it needs a migration."""

from __future__ import annotations

import hashlib
import json

import sqlalchemy as sa

import ciel
from ciel_ledger._columns import ExactText, Instant, Json, TenantId
from ciel_ledger._values import ALL_TENANTS, AllUsers, Tenants, Users

JOINED = "joined"  # The status of a row that only says which approval its call has joined.

metadata = sa.MetaData()


def _index_if_set(name: str, *columns: str) -> sa.Index:
    """Return an index of the rows in which the last of its columns is set."""
    is_set = sa.text(f"{columns[-1]} IS NOT NULL")
    return sa.Index(name, *columns, sqlite_where=is_set, postgresql_where=is_set)


runs = sa.Table(
    "ciel_runs",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("run_id", ExactText, primary_key=True),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("status", sa.Text),
    sa.Column("updated_at", Instant, nullable=False),
    # The whole state, if the run has no `stamp`. Otherwise the state is in its steps.
    sa.Column("state", sa.Text, nullable=False),
    sa.Column("user_id", ExactText, key="user"),
    sa.Column("session_id", ExactText),
    sa.Column("started_at", Instant),
    # The number and the stamp of its last step.
    sa.Column("steps", sa.Integer),
    sa.Column("stamp", sa.Text),
    sa.Column("parent_run_id", ExactText),
    # These two are copies for listings: the start of the prompt, and `Usage.to_dict()`.
    sa.Column("prompt", ExactText),
    sa.Column("usage", Json),
    sa.Index("ciel_runs_started", "tenant_id", "started_at", "run_id"),
    sa.Index("ciel_runs_user", "tenant_id", "user", "started_at", "run_id"),
    sa.Index("ciel_runs_status", "tenant_id", "status", "started_at", "run_id"),
    sa.Index("ciel_runs_session", "tenant_id", "session_id", "started_at", "run_id"),
    _index_if_set("ciel_runs_parent", "tenant_id", "parent_run_id"),
)

# What each save added to a run: in `text`, or if that is long, under the digest `content`.
steps = sa.Table(
    "ciel_steps",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("run_id", ExactText, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("stamp", sa.Text, nullable=False),
    sa.Column("follows", sa.Text),
    sa.Column("content", sa.Text),
    sa.Column("text", sa.Text),
)

contents = sa.Table(
    "ciel_contents",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("owner", ExactText, primary_key=True),
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("part", sa.Integer, primary_key=True),
    sa.Column("stored_at", Instant, nullable=False),
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("text", sa.Text, nullable=False),
)

approvals = sa.Table(
    "ciel_approvals",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("id", ExactText, primary_key=True),
    # How the repeat of a call without a key finds this row, until a newer one takes its place.
    sa.Column("lookup", sa.Text),
    sa.Column("key_hash", sa.Text, nullable=False),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("tool", ExactText, nullable=False),
    sa.Column("user_id", ExactText, key="user"),
    sa.Column("session_id", ExactText),
    sa.Column("run_id", ExactText),
    sa.Column("repeats", ExactText),
    sa.Column("requested_at", Instant, nullable=False),
    sa.Column("expires_at", Instant, nullable=False),
    sa.Column("decided_at", Instant),
    sa.Column("decided_by", ExactText),
    sa.Column("reason", ExactText),
    sa.Column("arguments", Json, nullable=False),
    # For a discovered tool, its toolset. Another one may take its name during an outage.
    sa.Column("toolset", ExactText),
    sa.Column("kind", sa.Text, nullable=False, server_default="approval"),
    sa.Column("call_key", ExactText),  # A call that joins this approval runs under that key.
    sa.Column("joins", ExactText),
    sa.Column("tool_call_id", ExactText),
    sa.Column("root_hash", sa.Text),
    sa.Column("likeness", sa.Text),
    sa.Column("origin", sa.Text),
    sa.Column("edits", Json),  # It has the arguments that the approver changed.
    sa.Column("secret_names", Json),  # An edit of one of these arguments is shown masked.
    # For a deferred result: what the tool gave to `Deferred`, and what was then supplied.
    sa.Column("data", Json),
    sa.Column("outcome", Json),
    sa.Column("wake_at", Instant),  # `_waking.py` explains it.
    sa.Column("concerns", Json),
    sa.Column("only_guard_asks", sa.Boolean),
    # For a sign-in: its connection, and the `resource` and `challenge` that the call named.
    sa.Column("connection", ExactText),
    sa.Column("token_request", Json),
    _index_if_set("ciel_approvals_connection", "tenant_id", "user", "connection"),
    sa.Index("ciel_approvals_order", "tenant_id", "status", "requested_at", "id"),
    sa.Index("ciel_approvals_time", "tenant_id", "requested_at", "id"),
    _index_if_set("ciel_approvals_session", "tenant_id", "session_id"),
    _index_if_set("ciel_approvals_joins", "tenant_id", "joins"),
    _index_if_set("ciel_approvals_root", "tenant_id", "root_hash"),
    _index_if_set("ciel_approvals_wake", "wake_at"),
    sa.Index("ciel_approvals_lookup", "tenant_id", "lookup", unique=True),
    sa.Index("ciel_approvals_key", "tenant_id", "key_hash", unique=True),
    sa.Index("ciel_approvals_inbox", "status", "tenant_id", "expires_at"),
    sa.Index("ciel_approvals_run", "tenant_id", "run_id", "status"),
    sa.Index("ciel_approvals_decided", "decided_at", "id"),
)

_CAN_BE_RESUMED = sa.text("resume_key IS NOT NULL")

# A row says that the call has begun, or that a nested call was refused. Its result is NULL until
# it has ended.
calls = sa.Table(
    "ciel_calls",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("key_hash", sa.Text, primary_key=True),
    sa.Column("fingerprint", sa.Text, nullable=False),
    sa.Column("run_id", ExactText),
    sa.Column("repeatable", sa.Boolean, nullable=False),
    sa.Column("attempt", sa.Integer, nullable=False),
    sa.Column("claimed_at", Instant, nullable=False),
    sa.Column("lease_until", Instant, nullable=False),
    sa.Column("result", Json),
    # For a nested call, the key hash of the outermost call.
    sa.Column("root_hash", sa.Text),
    # It is set while the call is suspended, because a nested call waits.
    sa.Column("waits_until", Instant),
    # The random key of a suspended call that brought none. An equal call takes it over.
    sa.Column("resume_key", sa.Text),
    sa.Column("user_id", ExactText, key="user"),
    # The audit record of the latest attempt, which holds the short lease.
    sa.Column("record_id", sa.BigInteger),
    sa.Index("ciel_calls_run", "tenant_id", "run_id"),
    sa.Index(
        "ciel_calls_resume",
        "tenant_id",
        "fingerprint",
        sqlite_where=_CAN_BE_RESUMED,
        postgresql_where=_CAN_BE_RESUMED,
    ),
)

audit = sa.Table(
    "ciel_audit",
    metadata,
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("at", Instant, nullable=False),
    sa.Column("tenant_id", TenantId, nullable=False),
    sa.Column("user_id", ExactText, key="user"),
    sa.Column("session_id", ExactText),
    sa.Column("run_id", ExactText),
    sa.Column("tool", ExactText, nullable=False),
    sa.Column("idempotency_key", ExactText, nullable=False),
    sa.Column("approval_id", ExactText),
    sa.Column("approver", ExactText),
    sa.Column("outcome", sa.Text, nullable=False),
    sa.Column("replayed", sa.Boolean, nullable=False),
    sa.Column("duration_ms", sa.Double),
    # Set while the tool runs, to the latest time at which it can end.
    sa.Column("lease_until", Instant),
    sa.Column("error", ExactText),
    sa.Column("arguments", Json, nullable=False),
    # The end of the short lease, which the process that runs the tool renews.
    sa.Column("alive_until", Instant),
    sa.Column("requested_arguments", Json),
    sa.Column("tool_call_id", ExactText),
    sa.Column("parent_key", ExactText),
    sa.Index("ciel_audit_run", "tenant_id", "run_id", "id"),
    sa.Index("ciel_audit_tenant", "tenant_id", "id"),
    sa.Index("ciel_audit_at", "at"),
    sqlite_autoincrement=True,  # So that no id is used again after pruning.
)

# A conversation. Its random id keeps a new one apart from a deleted one of the same name.
sessions = sa.Table(
    "ciel_sessions",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("id", ExactText, primary_key=True),
    sa.Column("key_hash", sa.Text, nullable=False),  # It is made of the user and the session.
    sa.Column("user_id", ExactText, key="user"),
    sa.Column("session_id", ExactText, nullable=False),
    sa.Column("title", ExactText, nullable=False),
    sa.Column("started_at", Instant, nullable=False),
    sa.Column("updated_at", Instant, nullable=False),
    sa.Column("length", sa.Integer, nullable=False),
    # The run that wrote last, and the number since which no other run has written.
    sa.Column("last_run", ExactText, nullable=False),
    sa.Column("last_run_since", sa.Integer, nullable=False),
    # A model is shown `summary` in place of the messages before this number.
    sa.Column("first_shown", sa.Integer, nullable=False),
    sa.Column("summary", Json),
    sa.Column("revision", sa.Integer, nullable=False),  # It grows when an old message changes.
    sa.Index("ciel_sessions_key", "tenant_id", "key_hash", unique=True),
    sa.Index("ciel_sessions_used", "tenant_id", "updated_at", "id"),
    sa.Index("ciel_sessions_user", "tenant_id", "user", "updated_at", "id"),
)

messages = sa.Table(
    "ciel_messages",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("conversation", sa.Text, primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("run_id", ExactText, nullable=False),
    sa.Column("position", sa.Integer),
    sa.Column("at", Instant, nullable=False),
    sa.Column("is_open", sa.Boolean, nullable=False),
    sa.Column("is_set_aside", sa.Boolean, nullable=False),  # A model is shown a note instead.
    sa.Column("size", sa.Integer, nullable=False),
    sa.Column("text", sa.Text, nullable=False),  # It is `ChatMessage.to_dict()` as JSON.
    sa.Index("ciel_messages_run", "tenant_id", "conversation", "run_id", "position"),
)

# The runs that have, or wait for, the turn in a conversation.
turns = sa.Table(
    "ciel_turns",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("key_hash", sa.Text, primary_key=True),
    sa.Column("run_id", ExactText, primary_key=True),
    sa.Column("user_id", ExactText, key="user"),
    sa.Column("number", sa.Integer, nullable=False),
    sa.Column("alive_until", Instant, nullable=False),
)

# A model request. While it has `alive_until`, it is a reservation, and its counts are bounds.
requests = sa.Table(
    "ciel_requests",
    metadata,
    sa.Column("id", ExactText, primary_key=True),
    sa.Column("tenant_id", TenantId, nullable=False),
    sa.Column("at", Instant, nullable=False),
    sa.Column("day", sa.Text, nullable=False),
    sa.Column("user_id", ExactText, key="user"),
    sa.Column("session_id", ExactText),
    sa.Column("run_id", ExactText),
    sa.Column("parent_key", ExactText),
    sa.Column("model", ExactText, nullable=False),
    sa.Column("input_tokens", sa.BigInteger, nullable=False),
    sa.Column("output_tokens", sa.BigInteger, nullable=False),
    sa.Column("cached_tokens", sa.BigInteger, nullable=False),
    sa.Column("cache_write_tokens", sa.BigInteger, nullable=False),
    sa.Column("reasoning_tokens", sa.BigInteger, nullable=False),
    sa.Column("picodollars", sa.BigInteger),
    sa.Column("duration_ms", sa.Double),
    sa.Column("error", ExactText),
    sa.Column("alive_until", Instant),
    sa.Index("ciel_requests_time", "tenant_id", "at", "id"),
    sa.Index("ciel_requests_run", "tenant_id", "run_id"),
    _index_if_set("ciel_requests_reserved", "tenant_id", "alive_until"),
)

# What an account has spent on a day. An account is a user's hash, or "" for the whole tenant.
totals = sa.Table(
    "ciel_totals",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("account", sa.Text, primary_key=True),
    sa.Column("day", sa.Text, primary_key=True),
    sa.Column("tokens", sa.BigInteger, nullable=False),
    sa.Column("picodollars", sa.BigInteger, nullable=False),
)

# The requests and calls of the last minute, for tenants whose rate is limited.
rates = sa.Table(
    "ciel_rates",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("account", sa.Text, nullable=False),
    sa.Column("at", Instant, nullable=False),
    sa.Index("ciel_rates_time", "tenant_id", "kind", "at"),
)


def _encrypted(name: str, *more: sa.schema.SchemaItem) -> sa.Table:
    """Return a table with secrets. `_connections/encryption.py` writes its column `encrypted`."""
    return sa.Table(
        name,
        metadata,
        sa.Column("tenant_id", TenantId, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("encrypted", sa.Text, nullable=False),
        *more,
    )


# The tokens of one user, connection and resource. Those of client credentials have no user.
grants = _encrypted(
    "ciel_grants",
    sa.Column("user_id", ExactText, key="user"),
    sa.Column("connection", ExactText, nullable=False),
    sa.Column("resource", ExactText),
    sa.Column("binding", sa.Text, nullable=False),  # It is a hash of the endpoints and the client.
    sa.Column("scopes", Json, nullable=False),
    sa.Column("signed_in_at", Instant, nullable=False),
    sa.Column("stamp", sa.Text, nullable=False),  # It changes whenever the tokens do.
    sa.Column("refresh_at", Instant),
    sa.Column("expires_at", Instant),
    # They are set while a process refreshes the tokens.
    sa.Column("lease", sa.Text),
    sa.Column("alive_until", Instant),
    sa.Index("ciel_grants_user", "tenant_id", "user", "connection"),
    _index_if_set("ciel_grants_lease", "lease"),
)

# A user has been sent to a provider, and has not come back. The id is the hash of the `state`.
authorizations = _encrypted(
    "ciel_authorizations",
    sa.Column("user_id", ExactText, key="user", nullable=False),
    sa.Column("connection", ExactText, nullable=False),
    sa.Column("expires_at", Instant, nullable=False),
    sa.Index("ciel_authorizations_user", "tenant_id", "user", "connection"),
)

# The clients that Ciel has registered with discovered providers.
registrations = _encrypted("ciel_registrations")

# A host has just said that its own vault has a token. The id is the hash of user and connection.
vault_sign_ins = sa.Table(
    "ciel_vault_sign_ins",
    metadata,
    sa.Column("tenant_id", TenantId, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("user_id", ExactText, key="user", nullable=False),
    sa.Column("expires_at", Instant, nullable=False),
)


def of_run(table: sa.Table) -> sa.ColumnElement[bool]:
    """Match the rows of the run that the parameters `tenant` and `run` name."""
    return (table.c.tenant_id == sa.bindparam("tenant")) & (table.c.run_id == sa.bindparam("run"))


def is_or_joins(id: str | sa.BindParameter[str]) -> sa.ColumnElement[bool]:
    """Match an approval, and the rows of the calls that have joined it."""
    return (approvals.c.id == id) | (approvals.c.joins == id)


def owned_by(table: sa.Table, tenant_id: Tenants) -> sa.ColumnElement[bool]:
    """The condition that keeps a query inside one tenant."""
    if tenant_id is ALL_TENANTS:
        return sa.true()
    return table.c.tenant_id == (one_tenant(tenant_id) or "")


def account_of(user: str | None) -> str:
    return hashed(user)


def of_user(table: sa.Table, user: Users) -> sa.ColumnElement[bool]:
    """The condition that keeps a query to one user's rows."""
    if isinstance(user, AllUsers):
        return sa.true()
    if not isinstance(user, str | None):
        raise TypeError(f"user= is one user's id as text, not {user!r:.100}.")
    return table.c.user == user if "user" in table.c else table.c.account == account_of(user)


def one_tenant(tenant_id: object) -> str | None:
    if tenant_id is None or (isinstance(tenant_id, str) and tenant_id):
        return tenant_id
    raise ciel.UnknownTenant(f"Give one tenant's id as text, or None, not {tenant_id!r:.140}.")


def hashed(*parts: object) -> str:
    """Text of any length, as a value that fits an index."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()
