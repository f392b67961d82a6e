"""What one tenant's commands take from the host, which all tenants share."""

import asyncio
import os
import sys
import time
from contextlib import asynccontextmanager

import pytest

import ciel
from support_waiting import auntil

pytestmark = pytest.mark.anyio


@pytest.fixture
async def toolbox(tmp_path):
    shell = {"root": f"{tmp_path}/{{tenant_id}}", "max_processes": 12, "memory_mb": 32}
    async with ciel.Toolbox(toolsets=["shell"], config={"settings": {"shell": shell}}) as toolbox:
        yield toolbox


@asynccontextmanager
async def running(toolbox, command, count):
    arguments = {"command": command}
    calls = [toolbox.acall("shell", arguments, tenant_id="busy") for _ in range(count)]
    tasks = list(map(asyncio.create_task, calls))
    try:
        yield tasks
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@pytest.fixture(scope="module")
def proc_reads():
    """Counts each file of a process, and each list of processes, that this process opens."""
    count = [0]

    def hook(event, arguments):
        if event in ("open", "os.scandir", "os.listdir") and str(arguments[0]).startswith("/proc"):
            count[0] += 1

    sys.addaudithook(hook)
    return count


async def test_sleeping_commands_cost_no_reading_of_proc(toolbox, sleeper, proc_reads):
    def is_quiet():
        before = proc_reads[0]
        time.sleep(0.5)
        return proc_reads[0] == before

    await toolbox.acall("shell", {"command": "true"})
    descriptors = len(os.listdir("/proc/self/fd"))
    async with running(toolbox, str(sleeper), 16) as tasks:
        await auntil(lambda: sleeper.count() == 16)
        await auntil(is_quiet)
        assert not any(task.done() for task in tasks)
        assert len(os.listdir("/proc/self/fd")) - descriptors <= 16 * 5


@pytest.mark.parametrize(
    ("burst", "reason"),
    [
        ("for i in $(seq 20); do sleep 30 & done", "more than 12 processes"),
        ("for i in $(seq 20); do (setsid sleep 30 || sleep 30 &); done", "more than 12 processes"),
        ("dd if=/dev/zero bs=12M count=1 | sleep 30 &" * 4 + " :", "more than 32 MB"),
    ],
    ids=["processes", "orphans", "memory"],
)
@pytest.mark.slow
async def test_limits_hold_for_a_command_that_wakes_up(toolbox, sleeper, burst, reason):
    async with running(toolbox, str(sleeper), 4):
        result = await toolbox.acall("shell", {"command": f"sleep .6; {burst}; sleep 30"})
    assert reason in result.output["stopped"]


async def test_a_known_process_that_grows_late_is_seen(toolbox):
    late = "(read -t .6 <>fifo; exec dd if=/dev/zero bs=12M count=1) | sleep 30 &"
    result = await toolbox.acall("shell", {"command": f"mkfifo fifo; {late * 3} wait"})
    assert "more than 32 MB" in result.output["stopped"]


async def test_a_long_command_gets_a_lower_priority(toolbox):
    wanted = min(os.nice(0) + 10, 19)
    command = f"until [ $(nice) = {wanted} ]; do sleep .05; done"
    assert (await toolbox.acall("shell", {"command": command})).output["exit_code"] == 0


@pytest.mark.slow
async def test_a_flood_of_output_gets_a_share_of_the_host_and_loses_nothing(toolbox):
    await toolbox.acall("shell", {"command": "true"})
    async with running(toolbox, r"yes $'\e[2K 50%' | tr '\n' '\r'", 6):
        await asyncio.sleep(0.5)
        cpu, wall = time.process_time(), time.monotonic()
        await asyncio.sleep(1.5)
        assert time.process_time() - cpu < 0.5 * (time.monotonic() - wall)
        for tenant in "busy", "quiet":
            result = await toolbox.acall("shell", {"command": "seq 2000"}, tenant_id=tenant)
            assert result.output["stdout"].split() == [str(n + 1) for n in range(2000)]
