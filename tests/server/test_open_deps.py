"""`open_deps=` gives each run a value that is open for as long as the run is under way."""

import contextlib
import threading

import pytest

import ciel
import ciel_server
from support_server import SECRET, agent_in, plan, refund_of
from support_waiting import until


def opener(form, log):
    def generator(caller):
        log.append("open")
        yield f"session of {caller.user}"
        log.append("close")

    async def async_generator(caller):
        with contextlib.contextmanager(generator)(caller) as value:
            yield value

    async def coroutine(caller):
        return contextlib.contextmanager(generator)(caller)

    return {"generator": generator, "async": async_generator, "coroutine": coroutine}[form]


@pytest.mark.parametrize("form", ["generator", "async", "coroutine"])
def test_a_waiting_run_holds_nothing_and_opens_its_own_after_a_restart(open_desk, form):
    log = []
    before = open_desk(app={"open_deps": opener(form, log)})
    run_id, approval = before.ana.ask(refund_of())
    assert log == ["open", "close"]
    before.close()

    desk = open_desk(app={"open_deps": opener(form, log)})
    desk.manager.post(f"/api/approvals/{approval}/approve")
    desk.auditor.turn(run_id, "done")
    assert [effect["deps"] for effect in desk.effects()] == ["session of ana"]
    assert log == ["open", "close"] * 2


def test_it_outlives_the_request_and_closes_normally_when_the_run_is_stopped(open_desk):
    log = []
    desk = open_desk(app={"open_deps": opener("generator", log)})
    run_id = desk.ana.send(plan(desk.gate()[0]))
    until(lambda: desk.effects("slow"))
    assert log == ["open"]
    desk.ana.request("POST", f"/api/runs/{run_id}/cancel", json={})
    until(lambda: log == ["open", "close"])


def test_a_failure_starts_nothing_and_keeps_the_approval(open_desk, caplog):
    is_down = False

    def connect(caller):
        if is_down:
            raise ConnectionError(SECRET)
        return "session"

    desk = open_desk(app={"open_deps": connect})
    run_id, approval = desk.ana.ask(refund_of())
    is_down = True
    desk.ana.post("/api/sessions/s/messages", 503, text="Hello?")
    desk.manager.post(f"/api/approvals/{approval}/approve")
    desk.ana.turn(run_id, "interrupted")
    assert desk.effects() == []
    assert "open_deps= raised ConnectionError" in caplog.text
    assert SECRET not in caplog.text

    is_down = False
    desk.ana.post(f"/api/runs/{run_id}/resume", 202)
    assert [effect["deps"] for effect in until(desk.effects)] == ["session"]


def test_a_value_that_opens_too_late_is_still_closed(open_desk, monkeypatch):
    monkeypatch.setattr("ciel_server._runs.deps.HOST_SECONDS", 0.2)
    may_open, is_closed = threading.Event(), threading.Event()

    def connect(caller):
        if caller.user == "ana":
            may_open.wait(30)
        yield "session"
        if caller.user == "ana":
            is_closed.set()

    desk = open_desk(app={"open_deps": connect})
    desk.ana.post("/api/sessions/s/messages", 503, text="Hello?")
    assert desk.bob.say("Hello.")["status"] == "done"
    may_open.set()
    assert is_closed.wait(30)


def test_it_must_be_a_function_and_cannot_reach_temporals_workers(tmp_path):
    with agent_in(tmp_path) as agent, pytest.raises(TypeError, match="is a function"):
        ciel_server.app(agent, open_deps="session")
    with (
        agent_in(tmp_path, temporal={}) as agent,
        pytest.raises(ciel.ConfigError, match="Resource"),
    ):
        ciel_server.app(agent, open_deps=lambda caller: None)
