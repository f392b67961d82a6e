"""A database that an earlier release wrote still opens whole. Its dump must never be edited."""

import contextlib
import sqlite3
from collections import Counter
from pathlib import Path

import pytest

from ciel_ledger import Ledger

DUMP = Path(__file__).with_name("schema_0001.sql")


@pytest.fixture
def ledger(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "ciel.db")) as database:
        database.executescript(DUMP.read_text("utf-8"))
        database.executescript("UPDATE ciel_approvals SET expires_at = '2999-01-01 00:00:00.0'")
    with Ledger(tmp_path / "ciel.db") as ledger:
        yield ledger


def test_every_record_is_read(ledger):
    items = list(ledger.export(tenant_id="acme"))
    assert Counter(i["kind"] for i in items) == {"run": 2, "approval": 4, "call": 1, "audit": 5}
    decisions = [(i["status"], i["decided_by"], i["reason"]) for i in items if "reason" in i]
    assert Counter(decisions) == {
        ("pending", None, None): 1,
        ("approved", "manager", None): 2,
        ("denied", "manager", "Año \\ \0"): 1,
    }
    (record,) = ledger.audit()
    assert (record.tenant_id, record.outcome, record.at.year) == (None, "unknown_tool", 2026)


def test_a_waiting_run_goes_on(desk, ledger):
    (waiting,) = ledger.pending(tenant_id="acme")
    assert (waiting.user, waiting.arguments) == ("u1", {"order": "A1", "cents": 100})
    assert [call.id for call in desk.resume(waiting).pending] == [waiting.id]
    desk.approve()
    assert desk.resume(waiting).text == "Done."
    assert desk.refunds == [("A1", 100)]


def test_keys_and_fingerprints_still_match(desk, ledger):
    assert desk.call("paid", key="k").metadata["replayed"]
    assert desk.call("approved").data == {"refunded": 100}
    assert desk.refunds == [("approved", 100)]
    denied = next(r for r in ledger.audit(tenant_id="acme") if r.run_id)
    assert "Año" in desk.resume(denied).tool_results[0].error
