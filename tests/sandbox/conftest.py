import os
import shutil
import sys
import sysconfig
import uuid
import venv
from contextlib import suppress
from pathlib import Path

import pytest

import ciel
import ciel_sandbox
from support import missing


class Project:
    """A host's folder, in which the toolset `stock` is an editable install of a second Python."""

    def __init__(self, folder):
        self.folder = folder
        venv.create(folder / ".venv", symlinks=True)
        (self.site,) = folder.glob(".venv/lib/*/site-packages")
        self.python = folder / ".venv/bin/python"
        # Where Python is told to save no bytecode, compiling would be most of each worker's start.
        (cache := folder.with_name("workers-bytecode")).mkdir(exist_ok=True)
        is_compiled = Path(ciel.__file__).with_name("__pycache__").exists()
        saving = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(cache)}
        self.env, self._caches = ({}, []) if is_compiled else (saving, [str(cache)])
        self.write("stock/__init__.py", Path(__file__).with_name("stock.py").read_text())
        self.write("stock/data/prices.json", "{}")
        self.write(self.site / "stock-1.dist-info/METADATA", "Name: stock\nVersion: 1\n")
        entries = "[ciel.toolsets]\nstock = stock:toolset\nbroken = absent:toolset\n"
        self.write(self.site / "stock-1.dist-info/entry_points.txt", entries)
        roots = [folder, sysconfig.get_path("purelib"), Path(ciel.__file__).parent.parent]
        self.escaped = folder / "escaped"
        # If the host ever ran this Python itself, the last line would leave a file.
        code = f"import os; print('site'); os.system('touch {self.escaped} 2>/dev/null')"
        self.write(self.site / "stock.pth", "\n".join(map(str, [*roots, code])))
        names = ["ciel.toml", ".env", "ciel.db", "settings.py", "workspace/globex/a.txt"]
        self.canaries = [self.write(name, "# canary") for name in (*names, "stock/.env")]

    def write(self, name, text):
        (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def table(self, *, env=None, write=(), **keys):
        return {"env": self.env | (env or {}), "write": [*self._caches, *write], **keys}

    def config(self, *, caps=None, top=None, **table):
        table = self.table(**{"python": str(self.python), "connections": ["gitea"]} | table)
        isolation = {"stock": table, **(caps or {})}
        return {"toolsets": ["stock"], "isolate": ["stock"], "isolation": isolation, **(top or {})}


@pytest.fixture(scope="session")
def faults():
    if sys.platform != "linux":
        pytest.skip("these tests cover the Linux back ends")
    return ciel_sandbox.probe_sandboxes()


@pytest.fixture(scope="session")
def project(faults, tmp_path_factory):
    if all(faults.values()):
        missing(f"no sandbox works: {faults}")
    made = Project(tmp_path_factory.mktemp("project"))
    yield made
    assert not made.escaped.exists()
    assert "stock" not in sys.modules
    shutil.rmtree(made.folder)


@pytest.fixture(scope="module", params=["bubblewrap", "landlock"])
def backend(request, faults):
    if fault := faults[request.param]:
        missing(f"{request.param}: {fault}")
    return request.param


class Marker(str):
    """An argument of `sleep` that tells those processes from any other on the machine."""

    def processes(self):
        found = 0
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with suppress(OSError):
                found += Path("/proc", pid, "cmdline").read_bytes() == f"sleep\0{self}\0".encode()
        return found


@pytest.fixture
def marker():
    return Marker(f"100.{uuid.uuid4().int}")
