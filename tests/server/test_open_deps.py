"""A served agent's `open_deps`, across requests, restarts and outages."""

from support_server import SECRET, refund_of
from support_waiting import until


def test_a_waiting_run_holds_nothing_and_opens_its_own_after_a_restart(open_desk):
    log = []

    def session(caller):
        log.append("open")
        yield f"session of {caller.user}"
        log.append("close")

    before = open_desk(open_deps=session)
    run_id, approval = before.ana.ask(refund_of())
    assert log == ["open", "close"]
    before.close()

    desk = open_desk(open_deps=session)
    desk.manager.post(f"/api/approvals/{approval}/approve")
    desk.auditor.turn(run_id, "done")
    assert [effect["deps"] for effect in desk.effects()] == ["session of ana"]
    assert log == ["open", "close"] * 2


def test_a_failure_starts_nothing_and_keeps_the_approval(open_desk):
    is_down = False

    def connect(caller):
        if is_down:
            raise ConnectionError(SECRET)
        return "session"

    desk = open_desk(open_deps=connect)
    run_id, approval = desk.ana.ask(refund_of())
    is_down = True
    assert SECRET not in str(desk.ana.post("/api/sessions/s/messages", 500, text="Hello?"))
    desk.manager.post(f"/api/approvals/{approval}/approve")
    desk.ana.turn(run_id, "interrupted")
    assert desk.effects() == []

    is_down = False
    desk.ana.post(f"/api/runs/{run_id}/resume", 202)
    assert [effect["deps"] for effect in until(desk.effects)] == ["session"]
