"""A database that a released commit wrote opens, and each call in it runs at most once."""

import contextlib
import json
from pathlib import Path

import pytest

import support_postgres
from released.desk import CASES, STAGES, WAYS, Desk
from support_released import FOLDER, run_on

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def upgraded(request, source, tmp_path_factory):
    """The current code on a database that the released code wrote, and what that wrote there."""
    with contextlib.ExitStack() as stack:
        if request.param == "sqlite":
            url = f"sqlite:///{tmp_path_factory.mktemp('ledger')}/ciel.db"
        else:
            url = stack.enter_context(support_postgres.database())
        written = json.loads(run_on(source, FOLDER / "desk.py", url))
        assert all(Path(file).is_relative_to(source) for file in written["code"])
        calls = {call["tenant_id"]: call for call in written["calls"]}
        yield stack.enter_context(contextlib.closing(Desk(url))), calls


class Stored:
    """One call that the released code left, as the current code finds it."""

    def __init__(self, desk, left, case):
        self.desk, self.left, self.case = desk, left, case
        self.tenant_id, self.approval_id = left["tenant_id"], left["approval"]["id"]
        self.effect = repr(CASES[case][2])

    def assert_it_reads_as_written(self):
        ledger, tenant_id = self.desk.ledger, self.tenant_id
        read = [ledger.approval(self.approval_id, tenant_id=tenant_id)]
        read += ledger.audit(tenant_id=tenant_id)
        for record, written in zip(read, [self.left["approval"], *self.left["audit"]], strict=True):
            assert {name: record.to_dict()[name] for name in written} == written

    def again(self):
        """Resume its run or make the call again, and give the result."""
        if not self.left["run_id"]:
            return self.desk.call(self.tenant_id, self.case, self.left["key"])
        response = self.desk.resume(self.tenant_id, self.left["run_id"])
        (result,) = response.tool_results
        assert response.status == ("waiting" if result.error_kind == "approval_pending" else "done")
        return result

    def pending(self):
        return self.desk.ledger.pending(tenant_id=self.tenant_id)

    def effects(self):
        return self.left["effects"] + self.desk.effects.get(self.tenant_id, [])

    def assert_it_is_over(self):
        result = self.again()
        if self.left["run_id"] or self.left["key"]:
            assert (result.error, result.data) == (None, {"did": self.effect})
        else:  # Without a key it is a new call, and the approval has been used.
            assert result.error_kind == "approval_pending"
            assert [approval.repeats for approval in self.pending()] == [self.approval_id]
        assert self.effects() == [self.effect]

    def assert_it_runs_once(self):
        assert self.effects() == []
        result = self.again()
        assert (result.error, result.data) == (None, {"did": self.effect})
        self.assert_it_is_over()


@pytest.fixture(params=WAYS)
def find(request, upgraded, case):
    def find(stage):
        desk, calls = upgraded
        stored = Stored(desk, calls[f"{request.param}-{stage}-{case}"], case)
        stored.assert_it_reads_as_written()
        return stored

    return find


@pytest.mark.parametrize("case", STAGES["waiting"])
def test_a_waiting_call_keeps_its_digest_and_runs_once_when_approved(find):
    stored = find("waiting")
    if stored.left["run_id"]:  # The user asks again after the upgrade, and joins the old approval.
        assert stored.desk.start(stored.tenant_id, stored.case).status == "waiting"
    result = stored.again()
    assert stored.desk.digests[stored.tenant_id] == stored.left["digest"]
    assert result.error_kind == "approval_pending"
    assert [approval.id for approval in stored.pending()] == [stored.approval_id]
    stored.desk.ledger.approve(stored.approval_id, tenant_id=stored.tenant_id, by="manager")
    stored.assert_it_runs_once()


@pytest.mark.parametrize("case", STAGES["approved"])
def test_an_approved_call_runs_once(find):
    find("approved").assert_it_runs_once()


@pytest.mark.parametrize("case", STAGES["denied"])
def test_a_denied_call_stays_denied(find):
    stored = find("denied")
    result = stored.again()
    assert (result.error_kind, stored.effects(), stored.pending()) == ("denied", [], [])
    assert "too much" in result.text


@pytest.mark.parametrize("case", STAGES["finished"])
def test_a_finished_call_does_not_run_again(find):
    find("finished").assert_it_is_over()
