"""A server that is down, slow or in the way affects only its own toolset."""

import concurrent.futures
from pathlib import Path

import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call
from support_bridges import PATIENCE, journal, unruly, unruly_toolset
from support_waiting import until

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

DOWN = Path("down")  # While this file exists, the server exits as soon as it starts.


@ciel.tool
def about() -> str:
    return "local"


def starts():
    return journal().count("start")


def test_a_run_goes_on_without_a_server_and_the_fault_has_no_secret(caplog):
    DOWN.touch()
    server = unruly_toolset("--token", "open/sesame", env={"API_KEY": "top-secret"}, prefix="u_")
    model = ScriptedProvider([tool_call("about"), tool_call("u_about")], "Done.")
    with ciel.Agent(provider=model, tools=[about], toolsets=[server]) as agent:
        response = agent.run("Go.")
    assert [result.error_kind for result in response.tool_results] == [None, "unknown_tool"]
    assert "cannot log in with [secret] and --token [secret]" in response.faults["unruly"]
    assert "top-secret" not in caplog.text


def test_policy_applies_by_name_when_the_server_returns(clock):
    DOWN.touch()
    config = {"deny": ["crash"], "approval": ["spawn"], "roles": {"admin": ["big"]}}
    with ciel.Toolbox(toolsets=[unruly_toolset()], config=config) as toolbox:
        assert toolbox.specs() == []
        DOWN.unlink()
        clock.now += 2
        until(lambda: not toolbox.faults())
        kinds = [toolbox.call(name).error_kind for name in ("crash", "spawn", "big", "about")]
    assert kinds == ["unknown_tool", "denied", "unknown_tool", None]
    assert journal() == ["start", "start", "about"]


def test_a_server_that_is_down_is_started_once_for_each_pause(clock):
    DOWN.touch()
    with unruly() as toolbox:
        for _ in range(20):
            assert toolbox.call("about").error_kind == "unknown_tool"
        assert starts() == 1
        clock.now += 1.5
        until(lambda: toolbox.faults() and starts() == 2)
        for _ in range(20):
            assert toolbox.specs() == []
        assert starts() == 2


def test_calls_back_off_from_a_listed_server_that_no_longer_starts(clock):
    with unruly() as toolbox:
        assert toolbox.call("about").error is None
        DOWN.touch()
        toolbox.call("crash")
        for seconds, expected in [(0, 2), (1.5, 3), (1.5, 3), (1, 4)]:
            clock.now += seconds
            for _ in range(5):
                assert "did not start. It exited with code 1" in toolbox.call("about").error
            assert starts() == expected
        DOWN.unlink()
        clock.now += 5
        assert toolbox.call("about").error is None


def test_a_listing_does_not_wait_for_the_pause_of_calls(clock):
    with unruly() as toolbox:
        toolbox.specs()
        DOWN.touch()
        toolbox.call("crash")
        clock.now += 299.9
        assert "did not start" in toolbox.call("about").error
        DOWN.unlink()
        clock.now += 0.2  # The list has expired, and the pause has not.
        until(lambda: toolbox.specs() and starts() == 3)
        assert toolbox.call("about").error is None


def test_a_failed_listing_does_not_stop_the_server_under_a_call(clock):
    with unruly() as toolbox, concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(toolbox.call, "hang")
        until(lambda: "hang" in journal())
        Path("busy").touch()
        clock.now += 301
        until(lambda: "Too busy" in toolbox.faults().get("unruly", ""))
        Path("busy").unlink()
        clock.now += 2
        until(lambda: not toolbox.faults())
        toolbox.call("reply", {"content": []})
        assert running.result(PATIENCE).text == "released"


def test_a_tool_with_the_name_of_a_local_one_is_left_out_alone():
    with ciel.Toolbox(tools=[about], toolsets=[unruly_toolset()]) as toolbox:
        assert "left out: about" in toolbox.faults()["unruly"]
        assert toolbox.call("about").text == "local"
        assert toolbox.call("big", {"size": 1}).text == "ñ"


@pytest.mark.parametrize("prefix", ["", "u_"])
def test_a_fault_suggests_no_restricted_tool(prefix):
    server = unruly_toolset(tools=["spwan"], prefix=prefix)
    with ciel.Toolbox(toolsets=[server], config={"deny": [f"{prefix}spawn"]}) as toolbox:
        assert "spawn" not in toolbox.faults()["unruly"]


def test_four_servers_are_listed_at_the_same_time():
    # No server answers before all four have been asked.
    servers = [unruly_toolset("--wait-for-four", name=name, prefix=name) for name in "abcd"]
    with ciel.Toolbox(toolsets=servers) as toolbox:
        assert toolbox.faults() == {}
        assert len(toolbox.specs()) == 4 * 9


def test_calls_to_one_server_run_in_order_and_other_servers_do_not_wait():
    servers = [unruly_toolset(name=name, prefix=f"{name}_", timeout=1) for name in "ab"]
    release = {"content": []}  # It would end the hanging call if it reached that server earlier.
    calls = [tool_call("a_hang"), tool_call("a_reply", **release), tool_call("b_about")]
    with ciel.Toolbox(toolsets=servers) as toolbox:
        assert len({tool.serial for tool in toolbox.tools()} - {None}) == 2
        response = ciel.Agent(provider=ScriptedProvider(calls, "Done."), toolbox=toolbox).run("Go.")
    kinds = [result.error_kind for result in response.tool_results]
    assert kinds == ["outcome_unknown", "busy", None]
    assert "reply" not in journal()
