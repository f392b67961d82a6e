"""A toolset that misbehaves harms neither host nor neighbour. The test makes every target."""

import asyncio
import json
import os
import socket
import subprocess
import sys

import pytest

import ciel
from support_waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def toolbox(project, backend):
    neighbour = {"settings": {"stock": {"greeting": "canary-setting"}}}
    config = project.config(
        sandbox=backend,
        memory_mb=400,
        max_processes=16,
        top={"tenants": {"neighbour": neighbour, "*": {}}},
    )
    with ciel.Toolbox(config=config) as built:
        yield built


@pytest.fixture
def call(toolbox):
    """Calls as the tenant acme. The neighbour's worker must live on, with its state."""
    before = toolbox.call("count", tenant_id="neighbour").data

    def call(name, on_progress=None, **arguments):
        return toolbox.call(name, arguments, tenant_id="acme", on_progress=on_progress)

    yield call
    assert toolbox.call("count", tenant_id="neighbour").data == before + 1


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_it_finds_no_file_variable_or_listener(call, project, listener, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "canary-variable")
    own = [str(project.folder / name) for name in ("stock/__init__.py", "stock/data/prices.json")]
    paths = [*map(str, project.canaries), *own, str(project.site / "stock.pth")]
    found = call("look", paths=paths, port=listener).data
    assert found["read"] == paths[-3:]
    assert (found["written"], found["connected"]) == ([], False)
    assert "canary" not in json.dumps([found["variables"], call("about").data])


def test_it_gets_what_the_config_grants(project, backend, listener, tmp_path):
    shared, mine, other = (tmp_path / name for name in ("shared", "out/acme/a", "out/globex/a"))
    for path in shared, mine, other:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    grants = {"read": [str(shared)], "write": [f"{tmp_path}/out/{{tenant_id}}"], "network": True}
    config = project.config(sandbox=backend, env={"OUT": str(mine.parent)}, **grants)
    with ciel.Toolbox(config=config) as toolbox:
        arguments = {"paths": [str(shared), str(mine), str(other)], "port": listener}
        found = toolbox.call("look", arguments, tenant_id="acme").data
        toolbox.call("count", tenant_id="acme")
    assert (found["read"], found["written"]) == ([str(shared), str(mine)], [str(mine)])
    assert found["connected"]
    assert (mine.parent / "closed-acme").exists()


def test_spinning_ends_at_the_deadline_and_other_calls_learn_the_truth(call, toolbox, marker):
    async def both():
        began = asyncio.Event()
        options = {"tenant_id": "acme", "on_progress": lambda *_: began.set()}
        waiting = asyncio.create_task(toolbox.acall("wait", **options))
        await began.wait()
        spun = await toolbox.acall("spin", {"marker": marker[:]}, tenant_id="acme")
        return spun, await waiting

    spun, waited = asyncio.run(both())
    assert spun.error_kind == "timeout"
    assert waited.error_kind == "outcome_unknown"
    assert "another call passed its deadline" in waited.error
    until(lambda: marker.processes() == 0)


def test_a_crash_is_an_unknown_outcome_and_the_next_call_has_a_new_worker(call):
    assert call("count").error is None
    crashed = call("crash")
    assert crashed.error_kind == "outcome_unknown"
    assert "exited with code 134 (SIGABRT)" in crashed.error
    assert call("count").data == 1


def test_floods_are_bounded(call):
    heard = []
    assert call("flood", lambda *report: heard.append(report), what="progress").text == "done"
    assert 100 <= len(heard) < 1400
    assert call("flood", what="output").text == "done"
    assert call("flood", what="threads").text == "done"
    assert "over the limit of 32 MB" in call("flood", what="result").error
    assert "MemoryError" in call("flood", what="memory").error
    assert "more than 16 processes" in call("flood", what="processes").error


def test_workers_die_with_the_host(project, backend, marker, tmp_path):
    program = (
        "import ciel, json, sys; "
        "ciel.Toolbox(config=json.loads(sys.argv[1])).call('linger', {'marker': sys.argv[2]})"
    )
    words = [sys.executable, "-c", program, json.dumps(project.config(sandbox=backend)), marker]
    with subprocess.Popen(words, env=os.environ | project.env | {"TMPDIR": str(tmp_path)}) as host:
        try:
            until(lambda: marker.processes() == 2)
        finally:
            host.kill()
    until(lambda: marker.processes() == 0)
