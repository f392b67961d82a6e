"""Time and memory of the file tools on huge files. Needs 1.1 GB in the temporary folder.

Each case is one call in a new process, after a read of a small file, with the files in the page
cache. Memory is the growth of the process's peak resident size over the call.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ciel

LINE = "2026-01-01 12:00:00 INFO pedido enviado a Logroño en 12 ms, sin incidencias\n".encode()
LINES = 10**9 // len(LINE) // 10_000 * 10_000 + 10_000
CASES = {
    "first page of a 1 GB log": ("file_read", {"path": "big.log"}),
    "its last page, by offset": ("file_read", {"path": "big.log", "offset": -20_000}),
    "its last line, by number": ("file_read", {"path": "big.log", "line": LINES + 1}),
    "search through all of it": ("file_search", {"path": "big.log", "pattern": "ERROR|FATAL"}),
    "first page of a 50 MB line": ("file_read", {"path": "line.txt"}),
}


def peak_megabytes():
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def measure(root, tool, arguments):
    config = {"settings": {"file": {"root": root, "search_timeout": 45}}}
    with ciel.Toolbox(toolsets=["file"], config=config) as toolbox:
        toolbox.call("file_read", {"path": "small.txt"})
        memory, start = peak_megabytes(), time.perf_counter()
        result = toolbox.call(tool, arguments)
        seconds, memory = time.perf_counter() - start, peak_megabytes() - memory
    assert result.error is None, result.error
    assert result.data.get("content") or result.data["matches"], result.text
    return seconds, memory


def write_files(root):
    (root / "small.txt").write_text("warm up")
    with open(root / "big.log", "wb") as log:
        log.writelines(LINE * 10_000 for _ in range(LINES // 10_000))
        log.write(b"FATAL the end\n")
    with open(root / "line.txt", "wb") as line:
        line.writelines(b"x" * 500_000 for _ in range(100))


def main():
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as root:
        write_files(Path(root))
        print("| call | time | more memory |\n|---|---|---|")
        for name, case in CASES.items():
            with ProcessPoolExecutor(1, spawn) as process:
                seconds, memory = process.submit(measure, root, *case).result()
            print(f"| {name} | {seconds * 1000:,.0f} ms | {memory:.0f} MB |")


if __name__ == "__main__":
    main()
