"""What a sandboxed command costs its caller and its neighbours: `python benchmarks/shell.py`.

The cost is the median of 300 runs of `true` through `Toolbox.call`, taken in turns with a minimal
`bwrap` call of the same shell. Under bubblewrap, Ciel's extra time goes mostly to the seccomp
filter, further mounts and hand-overs between threads, so the ratio rises on a busy machine.

The second table times one tenant's calls while another has 64 commands running.
"""

import asyncio
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial

import ciel
import ciel_shell

ROUNDS = 300
COMMAND = "true"
LOADS = {  # what each of one tenant's 64 commands does, while another tenant calls a tool
    "sleep": "sleep 60",
    "50 sleeping processes": "for i in $(seq 50); do sleep 60 & done; wait",
    "endless progress bar": r"yes $'\e[2K 50% |#####     |' | tr '\n' '\r'",
    "busy loop": "while :; do :; done",
}


def bare_bwrap(workspace):
    """About the least that a hand-written sandbox asks for, with the same shell."""
    argv = [shutil.which("bwrap"), "--unshare-all", "--die-with-parent"]
    for path in filter(os.path.exists, ["/usr", "/bin", "/lib", "/lib64"]):
        link = os.path.islink(path)
        argv += ["--symlink", os.readlink(path), path] if link else ["--ro-bind", path, path]
    argv += ["--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
    argv += ["--bind", workspace, "/workspace", "--chdir", "/workspace", "/bin/bash", "-c", COMMAND]
    return partial(subprocess.run, argv, env={"LANG": "C.UTF-8"}, capture_output=True, check=True)


def through_ciel(toolbox):
    result = toolbox.call("shell", {"command": COMMAND})
    assert result.error is None, result.error
    assert result.output["exit_code"] == 0, result.text


def cost_of_a_command():
    with ExitStack() as stack:
        workspace = stack.enter_context(tempfile.TemporaryDirectory())
        ways = {"bare bwrap": bare_bwrap(workspace)}
        for sandbox in "bubblewrap", "landlock", "none":
            config = {"settings": {"shell": {"root": workspace, "sandbox": sandbox}}}
            toolbox = stack.enter_context(ciel.Toolbox(toolsets=["shell"], config=config))
            ways[f"shell, {sandbox}"] = partial(through_ciel, toolbox)

        times = {name: [] for name in ways}
        for _ in range(ROUNDS):  # in turns, so that noise falls on all alike
            for name, way in ways.items():
                start = time.perf_counter()
                way()
                times[name].append(time.perf_counter() - start)

    medians = {name: statistics.median(values) for name, values in times.items()}
    print(f"{'':20}{'median ms':>10}{'ratio':>8}")
    for name, median in medians.items():
        print(f"{name:20}{median * 1000:10.1f}{median / medians['bare bwrap']:8.2f}")


@ciel.tool
def add(a: int, b: int) -> int:
    return a + b


async def neighbour(toolbox):
    """The median and the 95th percentile of a quiet tenant's calls, in milliseconds."""
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        result = await toolbox.acall("add", {"a": 1, "b": 2}, tenant_id="quiet")
        times.append((time.perf_counter() - start) * 1000)
        assert result.output == 3
        await asyncio.sleep(0.005)
    return statistics.median(times), statistics.quantiles(times, n=20)[-1]


async def cost_to_a_neighbour(folder):
    config = {"settings": {"shell": {"root": folder + "/{tenant_id}"}}}
    print(f"\n{'64 commands':24}{'alone ms':>10}{'median ms':>11}{'p95 ms':>8}{'ratio':>8}")
    async with ciel.Toolbox(toolsets=["shell"], tools=[add], config=config) as toolbox:
        call = partial(toolbox.acall, "shell", tenant_id="busy")
        for name, command in LOADS.items():
            alone, _ = await neighbour(toolbox)
            calls = [asyncio.create_task(call({"command": command})) for _ in range(64)]
            await asyncio.sleep(8)  # until all have started
            median, slow = await neighbour(toolbox)
            assert not any(each.done() for each in calls)
            for each in calls:
                each.cancel()
            await asyncio.wait(calls)
            await asyncio.sleep(2)
            print(f"{name:24}{alone:10.2f}{median:11.2f}{slow:8.2f}{median / alone:8.2f}")


if __name__ == "__main__":
    if faults := {name: why for name, why in ciel_shell.probe_sandboxes().items() if why}:
        raise SystemExit(f"Both Linux back ends are needed: {faults}")
    cost_of_a_command()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(cost_to_a_neighbour(folder))
