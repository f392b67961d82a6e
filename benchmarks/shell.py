"""What a sandboxed command costs, beside a bare call of bwrap: `python benchmarks/shell.py`."""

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


def main():
    if faults := {name: why for name, why in ciel_shell.probe_sandboxes().items() if why}:
        raise SystemExit(f"Both Linux back ends are needed: {faults}")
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


if __name__ == "__main__":
    main()
