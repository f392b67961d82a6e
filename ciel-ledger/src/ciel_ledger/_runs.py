"""The latest state of each run."""

from __future__ import annotations

import sqlalchemy as sa

from ciel.runtime import RunConflict, RunState
from ciel_ledger._database import Database, Transaction
from ciel_ledger._tables import approvals, one_tenant, owned_by, runs


def load(database: Database, run_id: str, tenant_id: str | None) -> RunState | None:
    with database.read() as tx:
        stored = tx.sql.scalar(sa.select(runs.c.state).where(_is(run_id, tenant_id)))
    return RunState.from_json(stored) if stored else None


def save(database: Database, state: RunState, expected_version: int | None) -> None:
    run_id, tenant_id = state.info.run_id, state.info.tenant_id
    row = {"version": state.version, "status": state.status, "state": state.to_json()}
    with database.write("run", tenant_id, run_id) as tx:
        version = tx.sql.scalar(sa.select(runs.c.version).where(_is(run_id, tenant_id)))
        if version != expected_version:
            raise RunConflict(
                f"The run {run_id!r} is at version {version}, not {expected_version}."
            )
        if version is None:
            new = {"tenant_id": tenant_id, "run_id": run_id, "updated_at": tx.now}
            tx.sql.execute(runs.insert(), row | new)
        else:
            tx.sql.execute(
                runs.update().where(_is(run_id, tenant_id)), row | {"updated_at": tx.now}
            )
            if not state.answers:
                _withdraw_requests(tx, run_id, tenant_id)


def _withdraw_requests(tx: Transaction, run_id: str, tenant_id: str | None) -> None:
    """With no call open, nothing that a person decides could still take effect."""
    waiting = (approvals.c.status == "pending") & (approvals.c.expires_at > tx.now)
    of_run = owned_by(approvals, tenant_id) & (approvals.c.run_id == run_id)
    tx.sql.execute(approvals.update().where(waiting, of_run).values(status="withdrawn"))


def _is(run_id: str, tenant_id: str | None) -> sa.ColumnElement[bool]:
    return owned_by(runs, one_tenant(tenant_id)) & (runs.c.run_id == run_id)
