"""Users' tokens, calls that wait for a sign-in, and the concerns of a policy."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"

_INSTANT = sa.DateTime(timezone=True)


def upgrade() -> None:
    for name in ("concerns", "connection", "token_request"):
        op.add_column("ciel_approvals", sa.Column(name, sa.Text))
    op.add_column("ciel_approvals", sa.Column("only_guard_asks", sa.Boolean))
    _create_encrypted(
        "ciel_grants",
        sa.Column("user_id", sa.Text),
        sa.Column("connection", sa.Text, nullable=False),
        sa.Column("resource", sa.Text),
        sa.Column("binding", sa.Text, nullable=False),
        sa.Column("scopes", sa.Text, nullable=False),
        sa.Column("signed_in_at", _INSTANT, nullable=False),
        sa.Column("stamp", sa.Text, nullable=False),
        sa.Column("refresh_at", _INSTANT),
        sa.Column("expires_at", _INSTANT),
        sa.Column("lease", sa.Text),
        sa.Column("alive_until", _INSTANT),
    )
    _create_encrypted(
        "ciel_authorizations",
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("connection", sa.Text, nullable=False),
        sa.Column("expires_at", _INSTANT, nullable=False),
    )
    _create_encrypted("ciel_registrations")
    op.create_table(
        "ciel_vault_sign_ins",
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("user_id", sa.Text, nullable=False),
        sa.Column("expires_at", _INSTANT, nullable=False),
    )
    for table in ("ciel_grants", "ciel_authorizations"):
        op.create_index(f"{table}_user", table, ["tenant_id", "user_id", "connection"])
    _create_index_if_set("ciel_grants", "lease")
    _create_index_if_set("ciel_approvals", "tenant_id", "user_id", "connection")


def _create_encrypted(table: str, *columns: sa.schema.SchemaItem) -> None:
    op.create_table(
        table,
        sa.Column("tenant_id", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("encrypted", sa.Text, nullable=False),
        *columns,
    )


def _create_index_if_set(table: str, *columns: str) -> None:
    is_set = sa.text(f"{columns[-1]} IS NOT NULL")
    name = f"{table}_{columns[-1]}"
    op.create_index(name, table, list(columns), sqlite_where=is_set, postgresql_where=is_set)
