"""One server serves a host's event loops and threads, and a forked child gets its own."""

import asyncio
import concurrent.futures
import os
import sys
import threading

import pytest

from support import run
from support_bridges import UNRULY, is_running, journal, unruly
from support_waiting import auntil, until

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

HOST = f"""
import asyncio, os, sys, threading, time, ciel, ciel_bridges
server = ciel_bridges.mcp_toolset("unruly", command=sys.executable, args={UNRULY!r})
toolbox = ciel.Toolbox(toolsets=[server])
def pid(): return asyncio.run(toolbox.acall("about")).data["pid"]
"""


def test_a_server_stays_up_under_a_loop_for_each_request():
    def request(_):
        return asyncio.run(toolbox.acall("about")).data["pid"]

    with unruly() as toolbox, concurrent.futures.ThreadPoolExecutor(4) as threads:
        first = request(None)
        assert {*threads.map(request, range(20)), toolbox.call("about").data["pid"]} == {first}
    assert journal().count("start") == 1
    assert not is_running(first)


def test_progress_and_cancellation_cross_between_loops():
    heard = []

    def hear(*report):
        heard.append((report, threading.current_thread()))

    async def request():
        call = asyncio.create_task(toolbox.acall("hang", on_progress=hear))
        await auntil(lambda: heard)
        call.cancel()
        await asyncio.wait([call])

    with unruly() as toolbox:
        asyncio.run(request())
        until(lambda: "cancelled" in journal())
        assert toolbox.call("about").error is None
    assert heard == [((1, None, None), threading.current_thread())]
    assert journal() == ["start", "hang", "cancelled", "about"]


def test_loops_that_are_closed_without_clean_up_leak_no_descriptors():
    def request():
        loop = asyncio.new_event_loop()
        assert loop.run_until_complete(toolbox.acall("big", {"size": 1})).text == "ñ"
        loop.close()
        return len(os.listdir("/dev/fd"))

    with unruly() as toolbox:
        counts = [request() for _ in range(200)]
    assert counts[-1] <= counts[0]
    assert journal().count("start") == 1


@pytest.mark.slow
def test_a_server_ends_with_a_host_that_never_closes_its_toolbox():
    done = run(sys.executable, "-c", f"{HOST}print(pid())")
    assert done.stderr.count("Traceback") == 0
    assert not is_running(int(done.stdout))


@pytest.mark.slow
def test_a_forked_child_starts_its_own_server_and_leaves_the_call_of_its_parent_alone():
    script = """
before = pid()
hanging = threading.Thread(target=lambda: print(toolbox.call("hang").text))
hanging.start()
while "hang" not in open("journal").read():
    time.sleep(0.01)
if os.fork() == 0:
    print("own" if pid() != before else "shared")
    toolbox.close()
    sys.exit()
assert os.wait()[1] == 0
toolbox.call("reply", {"content": []})
hanging.join()
print("same" if pid() == before else "restarted")
"""
    done = run(sys.executable, "-c", HOST + script)
    assert done.stdout.split() == ["own", "released", "same"]
    assert done.stderr.count("Traceback") == 0
