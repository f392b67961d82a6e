"""What Alembic runs for `upgrade`."""

from alembic import context

from ciel_ledger._migrations import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
context.run_migrations()
