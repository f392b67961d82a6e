"""Saving and loading runs. The rules:

1. A save appends one step to the run's log, in the transaction that moves the run's version.
2. Each step has a random stamp and names the one before it. The run's row names the last.
3. What this process remembers of a run is used only if the stored stamps follow on from it.
4. A row without a stamp holds its whole state, as the first release wrote it, until its next save.
"""

from __future__ import annotations

import json
import secrets

import attrs
import sqlalchemy as sa

from ciel.runtime import RunConflict, RunState
from ciel_ledger import _conversations, _steps, _transcripts, _waking
from ciel_ledger._contents import Contents, Damaged
from ciel_ledger._database import Database
from ciel_ledger._deadlines import paced
from ciel_ledger._engines import Transaction
from ciel_ledger._run_cache import RunCache
from ciel_ledger._steps import Outline, Replay
from ciel_ledger._tables import of_run, runs, steps
from ciel_ledger._values import LedgerError, Tenants

UNREADABLE = (Damaged, ValueError, LookupError, TypeError, AttributeError, RecursionError)

_MB = 2**20
_BYTES_PER_RUN = 4096
_BYTES_PER_ITEM = 400
_INLINE_CHARS = 8192
_SPARE_STEPS = 100
# A process of the first release that is still running reads this, and asks for an upgrade.
_STATE_IS_IN_STEPS = '{"format":"steps"}'


_HEAD = sa.select(runs.c.version, runs.c.steps, runs.c.stamp).where(of_run(runs))
_WHOLE_STATE = sa.select(runs.c.state).where(of_run(runs), runs.c.stamp.is_(None))
_UPDATE = runs.update().where(of_run(runs))
_STEPS = (
    steps.select()
    .where(of_run(steps), steps.c.number.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(steps.c.number)
)
_DELETE_STEPS = steps.delete().where(of_run(steps)).returning(steps.c.content)


@attrs.frozen
class Log:
    """A run's log up to one step. `replay` is empty if it was written here rather than read."""

    steps: int = 0
    stamp: str | None = None
    outline: Outline = attrs.Factory(Outline)
    replay: Replay = attrs.Factory(Replay)


class Runs:
    """Each method runs inside an operation."""

    def __init__(self, database: Database) -> None:
        self._database = database
        # With a cache for outlines, a run that is too large to keep is still saved step by step.
        self._outlines = RunCache[Log](per_tenant=16 * _MB, total=64 * _MB)
        self._replays = RunCache[Log](per_tenant=32 * _MB, total=128 * _MB)

    def forget(self, tenants: Tenants, run_id: str | None = None) -> None:
        self._outlines.forget(tenants, run_id)
        self._replays.forget(tenants, run_id)

    def load(self, run_id: str, tenant_id: str | None) -> RunState | None:
        try:
            found = read(self._database, tenant_id, run_id, self._replays.get(tenant_id, run_id))
            state = found.replay.to_state() if isinstance(found, Log) else found
        except UNREADABLE as error:
            raise LedgerError(f"The stored run {run_id!r} is damaged: {reason(error)}.") from None
        if state and isinstance(found, Log):
            self._remember(state, found)
        else:
            self.forget(tenant_id, run_id)
        return state

    def save(self, state: RunState, expected_version: int | None) -> None:
        tenant_id, run_id = state.info.tenant_id, state.info.run_id
        log = None if expected_version is None else self._outlines.get(tenant_id, run_id)
        while not (saved := self._append(state, expected_version, log)):
            log = None
        self._remember(state, saved)

    def _append(self, state: RunState, expected: int | None, known: Log | None) -> Log | None:
        """Return the longer log, or None if the stored one is not the one that is known."""
        tenant_id, run_id = state.info.tenant_id, state.info.run_id
        stored = known or (Log() if expected is None else self._stored_log(tenant_id, run_id))
        # A run that is resumed again and again would otherwise take ever longer to read.
        is_bloated = stored.steps > _SPARE_STEPS + 4 * len(stored.outline)
        before = stored if not is_bloated and _steps.extends(state, stored.outline) else Log()
        contents = Contents(tenant_id, run_id)
        text, outline = _steps.encode(state, before.outline, contents)
        body = {"text": text} if len(text) <= _INLINE_CHARS else {"content": contents.add(text)}
        after = Log(before.steps + 1, secrets.token_hex(8), outline)
        while True:
            with self._database.write("run", tenant_id, run_id) as tx:
                head = tx.sql.execute(_HEAD, {"tenant": tenant_id, "run": run_id}).first()
                if (version := head.version if head else None) != expected:
                    raise RunConflict(
                        f"The run {run_id!r} is at version {version}, not {expected}."
                    )
                if head and before.steps and head.stamp != before.stamp:
                    return None
                if contents.write_some(tx, is_new_owner=head is None):
                    _write_step(tx, state, contents, before, after, body)
                    _write_head(tx, state, after, is_new=head is None)
                    if state.info.remember:
                        _conversations.on_save(self._database, tx, state)
                    if head:
                        _waking.on_save(tx, state)
                    return after

    def _stored_log(self, tenant_id: str | None, run_id: str) -> Log:
        try:
            found = read(self._database, tenant_id, run_id, self._replays.get(tenant_id, run_id))
        except UNREADABLE:
            return Log()  # The save replaces what is damaged.
        return found if isinstance(found, Log) else Log()

    def _remember(self, state: RunState, log: Log) -> None:
        tenant_id, run_id = state.info.tenant_id, state.info.run_id
        if state.status not in (None, "waiting"):
            self.forget(tenant_id, run_id)
            return
        size = _BYTES_PER_RUN + _BYTES_PER_ITEM * len(log.outline)
        self._outlines.put(tenant_id, run_id, Log(log.steps, log.stamp, log.outline), size)
        if state.status == "waiting":  # The host gets its messages, and may change them in place.
            self._replays.forget(tenant_id, run_id)
        elif log.replay.size:
            self._replays.put(tenant_id, run_id, log, size + log.replay.size)


def _write_step(
    tx: Transaction,
    state: RunState,
    contents: Contents,
    before: Log,
    after: Log,
    body: dict[str, str],
) -> None:
    tenant_id, run_id = state.info.tenant_id, state.info.run_id
    if not before.steps:
        replaced = tx.sql.scalars(_DELETE_STEPS, {"tenant": tenant_id, "run": run_id}).all()
        contents.delete(tx, set(filter(None, replaced)) - contents.texts.keys())
    place = {"number": after.steps, "stamp": after.stamp, "follows": before.stamp}
    tx.sql.execute(steps.insert(), {"tenant_id": tenant_id, "run_id": run_id} | place | body)


def _write_head(tx: Transaction, state: RunState, log: Log, *, is_new: bool) -> None:
    info = state.info
    row = {
        "version": state.version,
        "status": state.status,
        "updated_at": tx.now,
        "state": _STATE_IS_IN_STEPS,
        "user": info.user,
        "session_id": info.session_id,
        "steps": log.steps,
        "stamp": log.stamp,
        "usage": state.usage.to_dict(),
    }
    if is_new:
        new = {"tenant_id": info.tenant_id, "run_id": info.run_id, "started_at": tx.now}
        about = {"parent_run_id": info.parent_run_id, "prompt": _transcripts.excerpt(state)}
        tx.sql.execute(runs.insert(), row | new | about)
    else:
        tx.sql.execute(_UPDATE, row | {"tenant": info.tenant_id, "run": info.run_id})


def read(
    database: Database, tenant_id: str | None, run_id: str, known: Log | None = None
) -> Log | RunState | None:
    """Return a run's log, its whole state if it has no log yet, or None if there is no such run.

    A save or an erase can come between two queries, so damage counts only if it is seen twice.
    """
    this, failed_at = {"tenant": tenant_id, "run": run_id}, None
    while True:
        with database.read() as tx:
            head = tx.sql.execute(_HEAD, this).first()
            if head is None:
                return None
            if head.stamp is None:
                if (whole := tx.sql.scalar(_WHOLE_STATE, this)) is not None:
                    return RunState.from_json(whole)
                continue
            if known and known.stamp == head.stamp:
                return known
            try:
                return _read_on(
                    tx, Contents(tenant_id, run_id), known or Log(), head.steps, head.stamp
                )
            except Damaged:
                if failed_at == head.stamp:
                    raise
                known, failed_at = None, head.stamp


def _read_on(tx: Transaction, contents: Contents, known: Log, last: int, stamp: str) -> Log:
    this = {"tenant": contents.tenant_id, "run": contents.owner}
    rows = tx.sql.execute(_STEPS, this | {"first": known.steps + 1, "last": last}).all()
    if [*[row.follows for row in rows], stamp] != [known.stamp, *[row.stamp for row in rows]]:
        raise Damaged("one of its steps is missing")
    contents.read(tx, [row.content for row in rows if row.content])
    parsed = [json.loads(row.text or contents.texts[row.content]) for row in paced(rows)]
    contents.read(tx, [digest for step in parsed for digest in _steps.digests_in(step)])
    size = sum(len(row.text or "") for row in rows) + sum(map(len, contents.texts.values()))
    replay = _steps.replay(known.replay, parsed, contents, size)
    return Log(last, stamp, replay.outline, replay)


def reason(error: Exception) -> str:
    """Say why something stored cannot be read, without quoting it."""
    return str(error) if isinstance(error, Damaged) else f"reading it raised {type(error).__name__}"
