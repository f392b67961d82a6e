"""What isolating a toolset costs: a warm call, a worker's memory, and its cold start.

It installs a toolset of two trivial tools in a temporary folder, and calls it in turns in this
process and in a worker. Linux only.

A warm call is the median of 3,000, and a first call is the median of seven, with compiled bytecode.
Memory counts the pages that only the worker has. Each call switches to the worker's process and
back, so expect a higher ratio on a busy machine.
"""

import asyncio
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import ciel
from ciel_sandbox import probe_sandboxes

ROUNDS, CALLS, COLD_STARTS = 10, 300, 7
NAME = "benchmark_stock"
SOURCE = f"""
import ciel

toolset = ciel.Toolset("{NAME}")

@toolset.tool
async def add(a: int, b: int) -> int:
    return a + b

@toolset.tool
def add_sync(a: int, b: int) -> int:
    return a + b
"""


def install(folder: Path) -> None:
    (info := folder / f"{NAME}-1.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {NAME}\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[ciel.toolsets]\n{NAME} = {NAME}:toolset\n")
    (folder / f"{NAME}.py").write_text(SOURCE)
    sys.path.append(str(folder))


def isolated(folder: Path, backend: str) -> ciel.Toolbox:
    # The first worker saves bytecode for the others, as if the environment had been compiled.
    env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    table = {"sandbox": backend, "write": [str(folder)], "env": env | {"PYTHONPATH": str(folder)}}
    return ciel.Toolbox(toolsets=[NAME], config={"isolate": [NAME], "isolation": {NAME: table}})


async def milliseconds(toolbox: ciel.Toolbox, tool: str, tenant_id: str = "acme") -> float:
    start = time.perf_counter()
    result = await toolbox.acall(tool, {"a": 1, "b": 2}, tenant_id=tenant_id)
    assert result.data == 3, result
    return (time.perf_counter() - start) * 1000


def private_mib() -> float:
    """The pages that only the worker, or a process that wraps it, has in memory."""
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            parents[folder.name] = (folder / "stat").read_text().rpartition(")")[2].split()[1]
        except OSError:
            continue
    own, kib = [Path("/proc/self").resolve().name], 0
    for parent in own:
        own += [pid for pid in parents if parents[pid] == parent]
    for pid in own[1:]:
        rollup = Path("/proc", pid, "smaps_rollup").read_text()
        kib += sum(map(int, re.findall(r"^Private_\w+: +(\d+)", rollup, re.MULTILINE)))
    return kib / 1024


async def measure(folder: Path, backend: str) -> None:
    async with isolated(folder, backend) as compiling:
        await milliseconds(compiling, "add")
    async with ciel.Toolbox(toolsets=[NAME]) as here, isolated(folder, backend) as there:
        await milliseconds(there, "add")
        for tool in "add", "add_sync":
            times: dict[ciel.Toolbox, list[float]] = {here: [], there: []}
            for _ in range(ROUNDS):
                for toolbox, taken in times.items():
                    taken += [await milliseconds(toolbox, tool) for _ in range(CALLS)]
            inside, outside = map(statistics.median, times.values())
            print(
                f"{backend}, {tool}: {outside:.3f} ms isolated, {inside:.3f} ms in process, "
                f"{outside / inside:.1f} times"
            )
        print(f"{backend}: {private_mib():.1f} MiB of private memory")
        cold = [await milliseconds(there, "add", f"t{n}") for n in range(COLD_STARTS)]
        print(f"{backend}: a tenant's first call takes {statistics.median(cold):.0f} ms")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder))
        for backend, fault in probe_sandboxes().items():
            if fault:
                print(f"{backend}: {fault}")
            else:
                asyncio.run(measure(Path(folder), backend))


if __name__ == "__main__":
    main()
