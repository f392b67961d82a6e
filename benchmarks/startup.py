"""What 50 installed but unused toolsets add to start-up.

Two new environments get the core, the CLI and one toolset from the template; the second gets 50
more. Each case is a new process, and the environments take turns, so that both meet the same noise.

A figure is the median processor time of 15 rounds.
"""

import resource
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cookiecutter.main import cookiecutter

ROOT = Path(__file__).resolve().parent.parent
UNUSED = 50
ROUNDS = 15
FIRST_CALL = """
import ciel
assert ciel.Toolbox(toolsets=["used"]).call("count_words", {"text": "hi"}).error is None
"""
CASES = {
    "import, Toolbox, first call": ["python", "-c", FIRST_CALL],
    "ciel call": ["ciel", "call", "count_words", "text=hi", "--toolset", "used"],
    "ciel --help": ["ciel", "--help"],
}


def uv(*words, folder):
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, words)]
    subprocess.run(command, cwd=folder, check=True)


def toolset(name, folder):
    return cookiecutter(
        str(ROOT / "plugins-template"),
        no_input=True,
        extra_context={"toolset_name": name},
        output_dir=folder,
        default_config={"replay_dir": str(folder / "replay")},
    )


def environment(home, wheels):
    uv("venv", "--python", sys.executable, home, folder=home.parent)
    uv("pip", "install", "--compile-bytecode", "--python", home, *wheels, folder=home)
    return home / "bin"


def wheel(project, folder):
    out = folder / "wheels" / Path(project).name
    uv("build", "--wheel", project, "--out-dir", out, folder=folder)
    return next(out.glob("*.whl"))


def processor_seconds():
    """Start-up waits for nothing, and other programs disturb this less than they do the clock."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def milliseconds(bin, command):
    start = processor_seconds()
    subprocess.run([bin / command[0], *command[1:]], cwd=bin, check=True, capture_output=True)
    return (processor_seconds() - start) * 1000


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        projects = [ROOT / "ciel-core", ROOT / "ciel-cli", toolset("used", folder)]
        projects += [toolset(f"unused-{number}", folder) for number in range(UNUSED)]
        with ThreadPoolExecutor(2) as pool:
            wheels = list(pool.map(lambda project: wheel(project, folder), projects))
        lean = environment(folder / "lean", wheels[:-UNUSED])
        crowded = environment(folder / "crowded", wheels)

        print(f"| Processor time, median of {ROUNDS} | 1 toolset | {UNUSED} more | Added |")
        print("|---|--:|--:|--:|")
        for name, command in CASES.items():
            pairs = [
                (milliseconds(lean, command), milliseconds(crowded, command)) for _ in range(ROUNDS)
            ]
            without, crowd = map(statistics.median, zip(*pairs, strict=True))
            print(f"| {name} | {without:.0f} ms | {crowd:.0f} ms | {crowd / without - 1:.1%} |")


if __name__ == "__main__":
    main()
