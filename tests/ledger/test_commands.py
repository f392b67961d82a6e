"""`ciel approvals`, `ciel resume`, `ciel audit` and `ciel ledger`."""

import json
import re
import shlex
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from click.testing import CliRunner

from ciel.runtime import advance, resumed, run_sync
from ciel_ledger import Ledger

TOOLS = '''
import ciel

@ciel.tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    print("Refunding")
    with open("refunds", "a") as refunds:
        refunds.write(order)
    return "refunded"
'''
MODEL = """
import ciel
from ciel.testing import ScriptedProvider, tool_call

def reply(request):
    last = request.messages[-1]
    return tool_call("refund", order=last.content) if last.role == "user" else last.content

@ciel.hookimpl
def ciel_provider(scheme):
    return ScriptedProvider(reply, reply)
"""
CONFIG = 'model = "script:any"\nplugins = ["ledger"]\n[tenants.acme]\n[tenants.globex]\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ciel.toml").write_text(CONFIG)
    Path("desk.py").write_text(TOOLS)
    Path("script.py").write_text(MODEL)


def ciel(line, *more, exits=0, input=None):
    (program,) = entry_points(group="console_scripts", name="ciel")
    done = CliRunner().invoke(
        program.load(), [*shlex.split(line), *more], input, catch_exceptions=False
    )
    assert done.exit_code == exits, done.output
    return done


def ask(order="A1", tenant="acme"):
    line = f"run --tools desk.py --tools script.py --tenant {tenant} --json"
    response = json.loads(ciel(line, order, exits=3).stdout)
    return response["run_id"], response["pending"][0]["id"]


def resume(run_id, options="--tenant acme --tools desk.py", exits=0):
    return ciel(f"resume {run_id} --tools script.py {options}", exits=exits)


def lines(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_list_approve_resume_audit():
    run_id, id = ask()
    listing = ciel("approvals list --tenant acme").stdout
    assert re.search(rf'{id} +acme .* refund {{"order": "A1"}}', listing)
    assert id in resume(run_id, exits=3).stderr

    approved = ciel(f"approvals approve {id} --tenant acme --by manager")
    assert approved.stdout == 'Approved by manager: refund {"order": "A1"}\n'
    assert f"ciel resume {run_id} --tenant acme" in approved.stderr
    done = resume(run_id, "--tenant acme --tools desk.py --json")
    assert json.loads(done.stdout)["text"] == "refunded"
    assert resume(run_id).stdout == "refunded\n"
    assert Path("refunds").read_text() == "A1"

    (record,) = lines(ciel(f"audit --tenant acme --outcome ok --since 1h --run {run_id}"))
    assert (record["approver"], record["arguments"]) == ("manager", {"order": "A1"})
    assert lines(ciel("audit --all-tenants --last 1")) == [record]
    assert lines(ciel("audit --all-tenants --until 2020-01-01")) == []
    assert re.search("ok +manager +refund", ciel("audit --tenant acme --table").stdout)


def test_deny_as_the_login_name(monkeypatch):
    monkeypatch.setenv("LOGNAME", "night-shift")
    run_id, id = ask()
    assert "night-shift" in ciel(f"approvals deny {id} --tenant acme --reason 'Too late'").stdout
    assert "already denied" in ciel(f"approvals approve {id} --tenant acme", exits=1).stderr
    assert "Too late" in resume(run_id).stdout


def test_another_tenant_finds_nothing():
    run_id, id = ask()
    assert json.loads(ciel("approvals list --tenant globex --json").stdout) == []
    assert "--all-tenants" in ciel("approvals list --tenant globex").stderr
    assert [a["id"] for a in json.loads(ciel("approvals list --all-tenants --json").stdout)] == [id]
    assert "no approval" in ciel(f"approvals approve {id} --tenant globex", exits=1).stderr
    assert "no run" in resume(run_id, "--tenant globex", exits=1).stderr


def test_a_forgotten_tools_option_wastes_no_approval():
    run_id, id = ask()
    ciel(f"approvals approve {id} --tenant acme")
    assert "--tools" in resume(run_id, "--tenant acme", exits=2).stderr
    assert resume(run_id).stdout == "refunded\n"
    assert "no tool named" in resume(ask()[0], "--tenant acme --force").stdout


def test_nor_does_it_end_a_call_that_another_process_is_making():
    run_id, id = ask()
    ciel(f"approvals approve {id} --tenant acme")
    with Ledger("sqlite:///ciel.db") as ledger:
        waiting = run_sync(ledger.load(run_id, tenant_id="acme"))
        busy = waiting.answers[0].replace(error_kind="in_progress")
        run_sync(
            ledger.save(advance(resumed(waiting), {0: busy}), expected_version=waiting.version)
        )
    assert "--tools" in resume(run_id, "--tenant acme", exits=2).stderr


def test_with_temporal_a_decision_does_not_send_people_to_resume():
    _, id = ask()
    Path("ciel.toml").write_text(CONFIG + "[temporal]\n")
    assert "goes on by itself" in ciel(f"approvals approve {id} --tenant acme").stderr


def test_a_person_sees_every_character_that_they_approve():
    order = "é  [b]\x1b[2J\u200b\u202e\n\x85"
    ask(order)
    for line in ("approvals list --tenant acme", "audit --tenant acme --table"):
        shown = ciel(line).stdout.splitlines()[1].partition("refund ")[2]
        assert shown.isprintable()
        assert json.loads(shown) == {"order": order}
    assert lines(ciel("audit --tenant acme"))[0]["arguments"] == {"order": order}


def test_a_ledger_that_no_config_names():
    run_id, id = ask()
    Path("ciel.toml").unlink()
    for line in ("approvals list", "audit", f"resume {run_id}"):
        assert "--ledger" in ciel(line, exits=2).stderr
    assert "no ledger at" in ciel("audit --ledger sqlite:///typo.db", exits=2).stderr
    assert not Path("typo.db").exists()
    ledger = "--ledger sqlite:///ciel.db"
    assert "--all-tenants" in ciel(f"audit {ledger}").stderr
    ciel(f"approvals approve {id} --tenant acme {ledger}")
    done = resume(run_id, f"--tenant acme --tools desk.py --model script:any {ledger}")
    assert done.stdout == "refunded\n"


def test_export_erase_and_prune():
    ask()
    ask(tenant="globex")
    exported = lines(ciel("ledger export --tenant acme"))
    assert [item["kind"] for item in exported] == ["run", "approval", "audit"]
    ciel("ledger erase --tenant acme", input="n\n", exits=1)
    assert ciel("ledger erase --tenant acme --yes").stdout == "Records deleted: 3\n"
    assert ciel("ledger prune --older-than 90d").stdout == "Records deleted: 0\n"
    assert ciel("ledger prune --older-than 0s").stdout == "Records deleted: 1\n"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("approvals list", "--tenant ID or --all-tenants"),
        ("approvals approve 1", "--tenant"),
        ("approvals approve 1 --tenant acme --by ''", "--by"),
        ("audit --tenant acme --all-tenants", "not both"),
        ("audit --tenant ''", "tenant's id"),
        ("audit --tenant acme --since yesterday", "12h"),
        ("audit --tenant acme --since 9999999w", "12h"),
        ("audit --tenant acme --outcome fine", "denied"),
        ("ledger erase --yes", "--tenant"),
        ("ledger prune --older-than 90", "7d"),
    ],
)
def test_a_mistake_is_explained(line, words):
    assert words in ciel(line, exits=2).stderr
