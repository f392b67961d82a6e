"""Calls that pass their timeout or are cancelled, and servers that no longer answer."""

import asyncio
import concurrent.futures
from pathlib import Path

import pytest

import ciel
from support_bridges import PATIENCE, is_running, journal, unruly
from support_waiting import auntil, until

pytestmark = pytest.mark.slow

NEVER = {"wait_for": "never"}


@pytest.fixture
def quick_check(monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.session.LONGEST_CHECK_SECONDS", 0.3)


def test_a_write_that_times_out_is_unknown_and_a_live_server_stays(scripted, way):
    toolbox = scripted(*way, timeout=2)
    assert toolbox.call("write", NEVER).error_kind == "outcome_unknown"
    assert toolbox.call("write").error is None
    assert journal().count("start") == 1


def test_a_read_that_times_out_is_a_timeout(scripted):
    assert scripted(timeout=0.3).call("read", NEVER).error_kind == "timeout"


def test_a_wedged_server_is_replaced_before_the_next_call_is_sent(scripted, way, quick_check):
    toolbox = scripted(*way, timeout=3)
    pid = int(toolbox.call("read").text)
    assert toolbox.call("write", {"wedge": True}).error_kind == "outcome_unknown"
    assert toolbox.call("write").error is None
    assert (journal().count("start"), journal().count("call")) == (2, 3)
    until(lambda: "--http" in way or not is_running(pid))


def test_a_server_that_lists_but_lets_three_calls_in_a_row_time_out_is_replaced(scripted):
    toolbox = scripted(timeout=1.5)
    pid = int(toolbox.call("read").text)
    for _ in range(3):
        assert journal().count("start") == 1
        toolbox.call("read", NEVER)
    until(lambda: not is_running(pid))
    until(lambda: toolbox.call("read").error is None)


def test_replacing_a_server_leaves_other_calls_and_other_tenants_their_results(
    scripted, quick_check
):
    toolbox = scripted(timeout=6, config={"tenants": {"acme": {}, "globex": {}}})
    pids = {id: toolbox.call("read", tenant_id=id).text for id in ("acme", "globex")}

    def call(tenant_id, arguments):
        calls = journal().count("call")
        running = threads.submit(toolbox.call, "write", arguments, tenant_id=tenant_id)
        until(lambda: journal().count("call") > calls)
        return running

    with concurrent.futures.ThreadPoolExecutor() as threads:
        stuck = call("acme", NEVER)
        concurrent.futures.wait([stuck], timeout=3)
        slow = {id: call(id, {"wait_for": "go"}) for id in pids}
        call("acme", {"wedge": True})
        assert stuck.result(PATIENCE).error_kind == "outcome_unknown"
        after = threads.submit(toolbox.call, "write", tenant_id="acme")
        until(lambda: journal().count("start") == 3)
        Path("go").touch()
        assert {id: running.result(PATIENCE).text for id, running in slow.items()} == pids
        assert after.result(PATIENCE).text not in pids.values()
    assert toolbox.call("read", tenant_id="globex").text == pids["globex"]
    until(lambda: not is_running(int(pids["acme"])))


@pytest.mark.anyio
async def test_a_cancelled_write_is_unknown_and_its_server_may_finish_it(scripted, quick_check):
    kinds = []

    class Observer:
        @ciel.hookimpl
        def ciel_observer(self):
            return lambda call, result: kinds.append(result.error_kind)

    toolbox = scripted("--one-at-a-time", plugins=[Observer()])
    running = asyncio.create_task(toolbox.acall("write", {"wait_for": "go"}))
    await auntil(lambda: "call" in journal())
    running.cancel()
    await auntil(lambda: kinds == ["outcome_unknown"])
    await asyncio.sleep(0.8)  # A check for life would have ended by now.
    Path("go").touch()
    assert (await toolbox.acall("read")).error is None
    assert journal().count("start") == 1


@pytest.mark.anyio
async def test_a_server_that_stays_silent_after_a_cancelled_call_is_replaced(scripted):
    toolbox = scripted("--one-at-a-time", timeout=2)
    pid = int((await toolbox.acall("read")).text)
    running = asyncio.create_task(toolbox.acall("write", NEVER))
    await auntil(lambda: journal().count("call") == 2)
    running.cancel()
    await auntil(lambda: not is_running(pid))


def test_a_write_that_times_out_before_it_is_sent_is_never_sent(in_an_empty_folder):
    with unruly(timeout=0.5) as toolbox:
        toolbox.call("crash")
        Path("slow").touch()
        late = toolbox.call("spawn")
        assert (late.error_kind, "before it could begin" in late.error) == ("timeout", True)
        Path("slow").unlink()
        until(lambda: toolbox.call("about").error is None)
    assert "spawn" not in journal()


def test_a_session_that_will_not_close_does_not_hold_its_connection(scripted, monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.session.CLOSE_SECONDS", 0.1)
    toolbox = scripted("--http", "--never-closes")
    assert toolbox.call("read").error is None
    toolbox.invalidate(None)
    until(lambda: "dropped" in journal())
