"""The toolset as a host meets it: discovery, settings, the choice of a back end, cancellation."""

import asyncio
import ctypes
import os
import re
import socket
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ciel
import ciel_shell
from support import missing
from support_shell import Host
from support_waiting import auntil, until


def toolbox(root, **options):
    config = {"settings": {"shell": {"root": str(root), **options}}}
    return ciel.Toolbox(toolsets=["shell"], config=config)


def call(root, command, **options):
    with toolbox(root, **options) as box:
        return box.call("shell", {"command": command})


@pytest.fixture(params=["bubblewrap", "landlock"])
def sandbox(request):
    if fault := ciel_shell.probe_sandboxes()[request.param]:
        missing(fault)
    return request.param


def test_it_works_with_no_configuration(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ciel.Toolbox(toolsets=["shell"]) as box:
        [spec] = box.specs()
        assert (spec.name, list(spec.parameters["properties"])) == ("shell", ["command"])
        for tenant in "acme", None:
            assert box.call("shell", {"command": "touch f"}, tenant_id=tenant).error is None
    assert {path.parent.name for path in tmp_path.glob("workspace/*/f")} == {"acme", "_none"}


@pytest.mark.parametrize(
    ("command", "complaint"),
    [("echo \0", "NUL"), ("#" * 120_001, "the limit is 120,000")],
    ids=["nul", "long"],
)
def test_an_impossible_command_is_refused_with_the_reason(tmp_path, command, complaint):
    assert complaint in call(tmp_path, command).error


def test_the_longest_command_runs(tmp_path, sandbox):
    assert call(tmp_path, "echo a #".ljust(120_000), sandbox=sandbox).output["stdout"] == "a\n"


@pytest.mark.parametrize(
    "options",
    [{"sandbox": "docker"}, {"timeout": 0}, {"env": {"A=B": "c"}}, {"env": {"A": "\0--bind"}}],
)
def test_wrong_settings_are_refused(tmp_path, options):
    with pytest.raises(ciel.ConfigError, match=next(iter(options)) + "|NUL"):
        call(tmp_path, "true", **options)


def test_unsafe_or_missing_folders_are_refused(tmp_path):
    root = tmp_path / "root"
    (root / "tools").mkdir(parents=True)
    (tmp_path / "file").touch()
    for readable, complaint in [
        (tmp_path, "which commands can read"),
        (root / "tools", "lies inside `root`"),
        (tmp_path / "absent", "does not exist"),
    ]:
        assert complaint in call(root, "touch ran", readable=[str(readable)]).error
    assert not (root / "ran").exists()
    assert "cannot be created" in call(tmp_path / "file", "true").error


@pytest.mark.slow
def test_a_broken_bubblewrap_is_passed_over_or_refused(make_shell, tmp_path):
    fake = tmp_path / "bwrap"
    fake.write_text("#!/bin/sh\necho 'bwrap: no user namespaces' >&2; exit 1\n")
    fake.chmod(0o755)
    host = Host(env={"PATH": str(tmp_path)})
    try:
        assert re.search("no user namespaces.*apt install bubblewrap", host.faults["bubblewrap"])
        assert re.search("Ubuntu 24.04.*AppArmor.*bwrap-userns-restrict", host.faults["bubblewrap"])
        shell = make_shell(host, "landlock")
        assert "no user namespaces" in shell("touch ran", sandbox="bubblewrap")["error"]
        assert shell.out("ls; pwd", sandbox="auto") == f"{shell.workspace}\n"
    finally:
        host.close()


@pytest.mark.slow
def test_with_no_sandbox_nothing_runs_unless_the_operator_says_so(make_shell, tmp_path):
    (tmp_path / "landlockpy.py").write_text("raise OSError('no Landlock here')")
    host = Host(env={"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path)})
    try:
        shell = make_shell(host, "auto")
        error = shell("touch ran")["error"]
        assert re.search('apt install bubblewrap.*Linux 6.2.*sandbox = "none"', error, re.DOTALL)
        assert (
            "does not exist on this system" in shell("touch ran", sandbox="sandbox-exec")["error"]
        )
        assert shell.out("ls; echo ${HOST_CANARY-clean}", sandbox="none") == "clean\n"
    finally:
        host.close()


@pytest.mark.anyio
async def test_cancelling_the_call_kills_the_command(tmp_path, sandbox, sleeper):
    async with toolbox(tmp_path, sandbox=sandbox) as box:
        task = asyncio.create_task(box.acall("shell", {"command": f"{sleeper} & {sleeper}"}))
        await auntil(lambda: sleeper.count() == 2)
        task.cancel()
        await asyncio.wait([task])
        await auntil(lambda: sleeper.count() == 0)


@pytest.mark.anyio
async def test_commands_run_side_by_side(tmp_path, sandbox):
    meet = "touch {}; until [ $(ls | wc -l) = 8 ]; do sleep .05; done"
    async with toolbox(tmp_path, sandbox=sandbox) as box:
        calls = [box.acall("shell", {"command": meet.format(n)}) for n in range(8)]
        assert [result.output["exit_code"] for result in await asyncio.gather(*calls)] == [0] * 8


def test_the_host_keeps_its_rights_and_leaks_no_descriptor(tmp_path, sandbox):
    with toolbox(tmp_path / "root", sandbox=sandbox) as box:
        box.call("shell", {"command": "true"})
        before = len(os.listdir("/proc/self/fd"))
        for _ in range(5):
            assert box.call("shell", {"command": "touch f"}).output["exit_code"] == 0
        until(lambda: len(os.listdir("/proc/self/fd")) <= before)
    (tmp_path / "outside").write_text("still allowed")
    socket.socket().close()


@pytest.mark.slow
def test_a_host_that_inherits_orphans_collects_no_zombies(tmp_path, sandbox):
    libc, child_subreaper = ctypes.CDLL(None), 36  # how a container's first process behaves
    assert libc.prctl(child_subreaper, 1, 0, 0, 0) == 0
    try:
        before = children()
        assert call(tmp_path, "sleep 9 & sleep 9 &", sandbox=sandbox).output["exit_code"] == 0
        assert children() <= before
    finally:
        libc.prctl(child_subreaper, 0, 0, 0, 0)


def children():
    found = set()
    for status in Path("/proc").glob("[0-9]*/status"):
        with suppress(OSError):
            if f"PPid:\t{os.getpid()}\n".encode() in status.read_bytes():
                found.add(status)
    return found


def test_a_cut_falls_between_characters_and_is_counted(tmp_path):
    @settings(max_examples=50)
    @given(st.text(st.characters(codec="utf-8", exclude_characters="\a\b\r\x1b"), min_size=30))
    def check(text):
        (tmp_path / "text").write_bytes(text.encode())
        shown = box.call("shell", {"command": "cat text"}).output["stdout"]
        if len(text.encode()) <= 101:
            assert shown == text
            return
        head, count, tail = re.split(r"\n\[\.\.\. (\d+) bytes left out \.\.\.\]\n", shown)
        assert text.startswith(head)
        assert text.endswith(tail)
        assert len((head + tail).encode()) + int(count) == len(text.encode())

    with toolbox(tmp_path, sandbox="none", max_output_bytes=101) as box:
        check()
