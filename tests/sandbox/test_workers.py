"""When workers start and stop, and what they may send."""

import asyncio
import json
import time

import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_sandbox import Sandbox
from support_waiting import until

SECRET = json.dumps({"kind": "secret", "id": 1, "value": "word"}) + "\n"
NESTED = {"kind": "nested", "id": 1, "number": 0, "name": "wait", "arguments": {}, "key": None}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"body": '{"kind":"reply","id":"one"}'}, "not in the protocol"),
        ({"body": "x" * 1000, "times": 34_000, "tail": ""}, "a message of over 32 MB"),
        ({"head": "[", "body": "[],", "times": 1_200_000, "tail": "1]\n"}, "too many values"),
        ({"body": SECRET, "times": 300}, "more secrets"),
        ({"body": json.dumps(NESTED) + "\n", "times": 300}, "more nested calls"),
    ],
)
def test_a_worker_that_breaks_the_protocol_is_stopped(project, arguments, said):
    with ciel.Toolbox(config=project.config()) as toolbox:
        result = toolbox.call("write_to_pipe", arguments)
    assert result.error_kind == "outcome_unknown"
    assert said in result.error


@pytest.mark.slow
def test_an_idle_worker_closes_its_resources_and_the_next_call_starts_another(project, tmp_path):
    config = project.config(idle_seconds=0.1, write=[str(tmp_path)], env={"OUT": str(tmp_path)})
    with ciel.Toolbox(config=config) as toolbox:
        assert toolbox.call("count", tenant_id="acme").data == 1
        until((tmp_path / "closed-acme").exists)
        assert toolbox.call("count", tenant_id="acme").data == 1


async def begin(toolbox, tenant_id, seconds=50):
    began = asyncio.Event()
    options = {"tenant_id": tenant_id, "on_progress": lambda *_: began.set()}
    task = asyncio.create_task(toolbox.acall("wait", {"seconds": seconds}, **options))
    await began.wait()
    return task


@pytest.mark.slow
@pytest.mark.anyio
async def test_at_the_cap_an_idle_worker_gives_way_and_a_busy_one_does_not(project):
    async with ciel.Toolbox(config=project.config(caps={"max_workers": 1})) as toolbox:
        assert (await toolbox.acall("count", tenant_id="acme")).data == 1
        busy = await begin(toolbox, "globex")
        queued = asyncio.create_task(toolbox.acall("count", tenant_id="acme"))
        await asyncio.wait([queued, busy], timeout=0.3)
        assert not queued.done()
        assert not busy.done()
        busy.cancel()
        assert (await queued).data == 1


@pytest.mark.slow
@pytest.mark.anyio
async def test_a_tenant_cannot_pass_its_cap_by_cancelling_and_its_other_call_goes_on(project):
    seen = []

    class Observer:
        @ciel.hookimpl
        def ciel_observer(self):
            return lambda call, result: seen.append(result.error_kind)

    config = project.config(caps={"max_workers_per_tenant": 1})
    async with ciel.Toolbox(config=config, plugins=[Observer()]) as toolbox:
        cancelled, other = await begin(toolbox, "acme"), await begin(toolbox, "acme")
        cancelled.cancel()
        await asyncio.wait([cancelled])
        refused, neighbour = await asyncio.gather(
            *(toolbox.acall("count", tenant_id=tenant) for tenant in ("acme", "globex"))
        )
        assert "max_workers_per_tenant = 1" in refused.error
        assert isinstance(refused.exception, ciel.ToolUnavailable)
        assert neighbour.data == 1
        assert not other.done()
        other.cancel()
        await asyncio.wait([other])
    assert (seen[0], seen[-1]) == ("outcome_unknown", "cancelled")


@pytest.mark.slow
def test_restarts_back_off(project, monkeypatch):
    starts, start = [], Sandbox.start
    monkeypatch.setattr(Sandbox, "start", lambda *a: starts.append(time.monotonic()) or start(*a))
    with ciel.Toolbox(config=project.config()) as toolbox:
        toolbox.call("crash")
        toolbox.tools(roles=["manager"])  # Asking `available` starts the second worker.
        before_second_crash = time.monotonic()
        toolbox.call("crash")
        assert toolbox.call("count").data == 1
    assert starts[2] - before_second_crash >= 0.5


def test_a_toolset_that_cannot_be_imported_is_a_fault(project):
    table = project.table(python=str(project.python))
    config = {"isolate": ["broken"], "isolation": {"broken": table}}
    with ciel.Toolbox(toolsets=["broken"], config=config) as toolbox:
        assert "No module named 'absent'" in toolbox.faults()["broken"]


@pytest.mark.slow
def test_an_approval_outlasts_a_worker_that_cannot_answer_the_rule(project, tmp_path):
    from ciel_ledger import Ledger

    (needed := tmp_path / "needed").mkdir()
    config = project.config(read=[str(needed)])
    model = ScriptedProvider(tool_call("pay", cents=500), "Done.")
    with (
        Ledger(tmp_path / "ledger.db") as ledger,
        ciel.Agent(provider=model, config=config, plugins=[ledger]) as agent,
    ):
        run = agent.run("Pay.")
        ledger.approve(run.pending[0].id, by="ann")
        assert agent.toolbox.call("broken_rule").error_kind == "approval_pending"
        needed.rmdir()
        assert agent.resume(run.run_id).status == "waiting"
        needed.mkdir()
        assert [result.text for result in agent.resume(run.run_id).tool_results] == ["paid"]


def test_a_write_beside_the_config_fails_instead_of_being_lost(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ciel.Toolbox(config=project.config(write=["kept/{tenant_id}"])) as toolbox:
        lost = toolbox.call("save", {"path": f"{tmp_path}/lost/a"}, tenant_id="acme")
        toolbox.call("save", {"path": f"{tmp_path}/kept/acme/a"}, tenant_id="acme")
    assert lost.error_kind == "failed"
    assert (tmp_path / "kept/acme/a").read_text() == "saved"


@pytest.fixture
def files(project, tmp_path):
    def toolbox(root=f"{tmp_path}/{{tenant_id}}", **table):
        config = {
            "isolate": ["file"],
            "isolation": {"file": project.table(**table)},
            "settings": {"file": {"root": root}},
            "tenants": {"acme": {}, "globex": {}},
        }
        return ciel.Toolbox(toolsets=["file"], config=config)

    return toolbox


def test_a_workspace_is_the_tenants_own(files, backend, tmp_path):
    with files(workspace="write", sandbox=backend) as toolbox:
        toolbox.call("file_write", {"path": "a", "content": "mine"}, tenant_id="acme")
    assert (tmp_path / "acme/a").read_text() == "mine"


@pytest.mark.slow
def test_only_the_config_opens_a_workspace(files, project, tmp_path):
    with files() as toolbox:
        assert 'Set workspace = "write"' in toolbox.faults(tenant_id="acme")["file"]
    assert not list(tmp_path.iterdir())
    with files(workspace="read") as toolbox:
        assert toolbox.call("file_write", {"path": "a", "content": ""}, tenant_id="acme").error
    assert not list((tmp_path / "acme").iterdir())
    top = {"settings": {"stock": {"root": str(tmp_path)}}}
    with ciel.Toolbox(config=project.config(workspace="write", top=top)) as toolbox:
        assert "use `write`, not `workspace`" in toolbox.faults()["stock"]


def test_a_root_that_other_tenants_could_reach_is_refused(files, tmp_path):
    with (
        files(workspace="write", root=str(tmp_path)) as toolbox,
        pytest.raises(ciel.ConfigError, match="other tenants can reach"),
    ):
        toolbox.tools(tenant_id="acme")
    with files(workspace="write", read=[str(tmp_path)]) as toolbox:
        assert "`root` lies inside" in toolbox.faults(tenant_id="acme")["file"]
