"""A paused script under real processes that race, and real SIGKILLs."""

import contextlib
import json
import os
import runpy
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

from support import run

pytestmark = pytest.mark.slow

DESK = Path(__file__).with_name("desk.py")


class Desk:
    def __init__(self, folder):
        self._folder = folder
        self.agent, self.ledger = runpy.run_path(str(DESK))["build"](folder)
        paused = self.agent.run("Go.")
        self._run_id, self.approval = paused.run_id, paused.pending[0].id

    def resume_elsewhere(self, count=1, when="never"):
        """Start processes with different hash seeds, let them go together, and wait for them."""
        command = [sys.executable, "-P", DESK, self._folder, self._run_id, when]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with contextlib.ExitStack() as stack:
            racers = []
            for seed in range(count):
                env = os.environ | {"PYTHONHASHSEED": str(seed + 1)}
                racers.append(stack.enter_context(subprocess.Popen(command, env=env, **pipes)))
            assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * count
            for racer in racers:
                racer.stdin.close()
            return [racer.wait() or json.loads(racer.stdout.read()) for racer in racers]

    def end_leases(self):
        with contextlib.closing(sqlite3.connect(self._folder / "ciel.db")) as sql, sql:
            sql.execute("UPDATE ciel_calls SET lease_until = claimed_at")
            sql.execute("UPDATE ciel_audit SET lease_until = at WHERE lease_until > at")

    def result(self):
        (result,) = self.agent.resume(self._run_id).tool_results
        return result

    def effects(self):
        return (self._folder / "effects").read_text().split()


@pytest.fixture
def desk(tmp_path, monkeypatch):
    # Compiling the libraries is most of a process's start, so they share one cache.
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "")
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path.parent / "bytecode"))
    desk = Desk(tmp_path)
    with desk.ledger, desk.agent:
        yield desk


def test_a_denial_is_resumed_in_another_process(desk):
    desk.ledger.deny(desk.approval, by="manager")
    assert desk.resume_elsewhere() == ["done"]
    assert desk.effects() == ["note", "note", "apology", "close"]


def test_four_processes_resume_one_script(desk):
    desk.ledger.approve(desk.approval, by="manager")
    assert {"done"} <= set(desk.resume_elsewhere(4)) <= {"done", "waiting"}
    assert desk.result().error is None
    assert desk.effects() == ["note", "note", "refund", "close"]


def test_a_script_that_is_killed_between_calls_goes_on(desk):
    desk.ledger.approve(desk.approval, by="manager")
    assert desk.resume_elsewhere(when="before close") == [-signal.SIGKILL]
    desk.end_leases()
    assert desk.result().error is None
    assert desk.effects() == ["note", "note", "refund", "close"]


def test_a_script_that_is_killed_during_a_call_stops_there(desk):
    desk.ledger.approve(desk.approval, by="manager")
    assert desk.resume_elsewhere(when="during refund") == [-signal.SIGKILL]
    desk.end_leases()
    result = desk.result()
    assert result.error_kind == "outcome_unknown"
    assert "write: 2 ran; refund: 1 may have run" in result.error
    assert desk.effects() == ["note", "note", "refund"]


FORKING = """
import asyncio, os, ciel
def run():
    return asyncio.run(ciel.Toolbox(toolsets=["code"]).acall("run_code", {"code": "1 + 1"})).text
def in_child():
    if (pid := os.fork()) == 0:
        print(run(), flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
in_child()
print(run(), flush=True)
in_child()
print(run(), flush=True)
"""


def test_a_fork_runs_scripts_or_says_why_not_and_the_host_exits_cleanly():
    early, parent, late, last = run(sys.executable, "-c", FORKING, timeout=100).stdout.split(
        "\n", 3
    )
    assert (early, parent, last) == ("2", "2", "No call ran.\n2\n")
    assert "fork before the first script" in late
