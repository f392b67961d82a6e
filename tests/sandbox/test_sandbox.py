"""Long-lived commands, and the paths that a Python is given."""

import os
import shutil
import sys
import venv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ciel
from ciel_sandbox import Sandbox, SandboxError, python_paths
from support import ROOT, run


def test_a_command_has_pipes_and_can_be_killed(backend):
    sandbox = Sandbox(backend=backend, env={"A": "b"}, read=["/usr"])
    process = sandbox.start(["sh", "-c", "echo $A; exec cat"])
    with process.stdin, process.stdout, process.stderr:
        process.stdin.write(b"one\n")
        assert [process.stdout.readline() for _ in range(2)] == [b"b\n", b"one\n"]
        process.kill()
        assert process.exited.result(30) == 137


def test_paths_that_are_missing_or_could_be_swapped_are_refused(faults, tmp_path):
    (inner := tmp_path / "inner").mkdir()
    with pytest.raises(SandboxError, match="does not exist"):
        Sandbox(read=[tmp_path / "absent"]).start(["true"])
    with pytest.raises(SandboxError, match="the whole system"):
        Sandbox(read=["/"]).start(["true"])
    with pytest.raises(SandboxError, match="which is writable"):
        Sandbox(read=[inner], write=[tmp_path]).start(["true"])


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    home = tmp_path_factory.mktemp("paths")
    venv.create(home / "env", symlinks=True)
    for name in "pyproject.toml", "notes/a.txt", "a/__init__.py", "b.py", "src/ns/c/__init__.py":
        (home / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        (home / "project" / name).touch()
    (site,) = home.glob("env/lib/*/site-packages")

    def granted(name, text):
        (site / name).write_text(text, encoding="utf-8")
        try:
            paths = python_paths(home / "env/bin/python")
        finally:
            (site / name).unlink()
        assert not any(home.is_relative_to(path) for path in paths)
        inside = [path for path in paths if path.is_relative_to(home / "project")]
        return sorted(str(path.relative_to(home / "project")) for path in inside)

    return home / "project", granted


def test_an_environment_can_point_only_at_code(environment):
    project, granted = environment
    assert granted("a.pth", f"{project}\n{project}/notes\n") == ["a"]
    assert granted("a.pth", f"{project}/src\n") == ["src/ns/c"]
    mapping = {"b": f"{project}/b", "notes": f"{project}/notes"}
    assert granted("__editable___b_finder.py", f"MAPPING: dict = {mapping}") == ["b.py"]


@settings(max_examples=30)
@given(st.sampled_from(["a.pth", "_editable_a.py"]), st.text() | st.just("a" * 5000))
def test_any_text_in_an_environment_is_harmless(environment, name, text):
    assert environment[1](name, text) == []


@pytest.mark.slow
def test_the_other_environment_needs_only_the_core(clean_environment, faults, tmp_path):
    bin = clean_environment("ciel-core")
    source = shutil.copytree(ROOT / "ciel-file", tmp_path / "source")
    run(sys.executable, "-m", "uv", "pip", "install", "--python", bin.parent, "-e", source)
    table = {"python": str(bin.parent), "workspace": "write"}
    settings = {"file": {"root": str(tmp_path / "root")}}
    config = {"isolate": ["file"], "isolation": {"file": table}, "settings": settings}
    with ciel.Toolbox(toolsets=["file"], config=config) as toolbox:
        assert toolbox.call("file_write", {"path": "a", "content": "hi"}).error is None


def test_a_folder_that_holds_only_code_is_granted_whole(environment):
    project, granted = environment
    assert granted("a.pth", f"{project}/src/ns\n") == ["src/ns"]


@pytest.mark.slow
def test_a_command_that_keeps_a_core_busy_gets_a_lower_priority(backend, monkeypatch):
    monkeypatch.setattr("ciel_sandbox._process._BUSY_SHARE", 0.05)  # The machine may be loaded.
    wanted = min(os.nice(0) + 10, 19)
    work = "i=0; while [ $i -lt 50000 ]; do i=$((i + 1)); done"
    process = Sandbox(backend=backend).start(f"until [ $(nice) = {wanted} ]; do {work}; done")
    with process.stdout, process.stderr:
        try:
            assert process.exited.result(60) == 0
        finally:
            process.kill()
