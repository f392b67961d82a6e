"""What the test suites of every distribution share."""

import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent


def missing(reason):
    """Skip on a user's machine; fail in CI, where everything must be there."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def need_threads_after_main():
    if (3, 12) <= sys.version_info < (3, 12, 3):
        pytest.skip("this Python starts no thread once the main thread has returned")


def program(name):
    """The path of a program that a test needs."""
    return shutil.which(name) or missing(f"{name} is not installed")


def node_modules(*packages):
    """The `node_modules` folder with these npm packages, installed once into the user's cache."""
    npm = program("npm")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "ciel-tests")
    home = cache / f"node-{zlib.crc32(' '.join(packages).encode()):08x}"
    if not home.exists():
        cache.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=cache))
        try:
            quietly = ["--no-audit", "--no-fund", "--no-package-lock", "--ignore-scripts"]
            run(npm, "install", "--prefix", draft, *quietly, *packages)
            if not home.exists():  # Another worker may have been quicker.
                draft.rename(home)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return home / "node_modules"


def shared_data(name):
    """A folder of outside test data, which lies beside the checkout."""
    folder = ROOT.parent / "shared" / "data" / name
    if not folder.is_dir():
        missing(f"the outside test data is not at {folder}")
    return folder


def run(*command, check=True, **options):
    """Run a command and capture its text. A failure shows all that it printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert not check or done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"
    return done
