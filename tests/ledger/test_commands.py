"""The commands that the ledger adds, and those that need it."""

import csv
import io
import json
import random
import re
import shlex
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from click.testing import CliRunner

from ciel.runtime import advance, resumed, run_sync
from ciel_ledger import Ledger

TOOLS = '''
from typing import Annotated

import ciel
import pydantic

@ciel.tool(approval=True)
def refund(order: str) -> str:
    """Refund an order."""
    print("Refunding")
    with open("refunds", "a") as refunds:
        refunds.write(order)
    return "refunded"

@ciel.tool(approval=True)
def pay(
    cents: Annotated[int, pydantic.Field(gt=0)],
    pin: Annotated[pydantic.SecretStr, pydantic.Field(min_length=12)],
    zip: str | None = None,
    tags: list[str] = [],
) -> str:
    """Pay someone."""
    return repr([cents, len(pin.get_secret_value()), zip, tags])

@ciel.tool
def render(page: int) -> str:
    """Start a job."""
    return ciel.Deferred({"job": page})
'''
MODEL = """
import json

import ciel
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, Usage
from ciel.testing import ScriptedProvider, tool_call

def reply(request):
    last = request.messages[-1]
    if last.role != "user":
        return last.content
    if last.content.startswith("say "):
        heard = "|".join(m.content for m in request.messages if m.role == "user")
        usage = Usage(input_tokens=1000, output_tokens=100)
        return ChatResponse(ChatChoice(ChatMessage("assistant", heard)), usage=usage)
    if last.content.startswith('["'):
        name, arguments = json.loads(last.content)
        return tool_call(name, **arguments)
    return tool_call("refund", order=last.content)

@ciel.hookimpl
def ciel_provider(scheme):
    return ScriptedProvider(*[reply] * 4)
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


def ask(order="A1", tenant="acme", options=""):
    line = f"run --tools desk.py --tools script.py --tenant {tenant} --json {options}"
    response = json.loads(ciel(line, order, exits=3).stdout)
    return response["run_id"], response["pending"][0]["id"]


def resume(run_id, options="--tenant acme --tools desk.py", exits=0):
    return ciel(f"resume {run_id} --tools script.py {options}", exits=exits)


def say(words, options="", *more, exits=0):
    return ciel(
        f"run --tools script.py --tenant acme {options}", *more, f"say {words}", exits=exits
    )


def data(line):
    return json.loads(ciel(f"{line} --json").stdout)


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
    assert [item["kind"] for item in exported] == ["run", "approval", "audit", "request"]
    ciel("ledger erase --tenant acme", input="n\n", exits=1)
    assert ciel("ledger erase --tenant acme --yes").stdout == "Records deleted: 4\n"
    assert ciel("ledger prune --older-than 90d").stdout == "Records deleted: 0\n"
    assert ciel("ledger prune --older-than 0s").stdout == "Records deleted: 2\n"


PAY = json.dumps(["pay", {"cents": 4900, "pin": "123456789012345"}])
PRICES = '[prices."script:any"]\ninput_mtok = 1\noutput_mtok = 5\n'


def test_an_edit_is_paid_and_both_versions_are_audited():
    run_id, id = ask(PAY)
    edits = """--set cents=49 --set zip=10115 --set 'tags=["a=b"]'"""
    shown = ciel(f"approvals approve {id} --tenant acme --tools desk.py {edits}").stdout
    assert re.search(r'"cents": 49,.*"zip": "10115", "tags": \["a=b"\]} \(edited from.*4900', shown)
    assert resume(run_id).stdout.endswith("[49, 15, '10115', ['a=b']]\n")
    [record] = lines(ciel("audit --tenant acme --outcome ok"))
    assert (record["arguments"]["cents"], record["requested_arguments"]["cents"]) == (49, 4900)
    assert re.search('"cents": 49,.*edited from.*4900', ciel("audit --tenant acme --table").stdout)


def test_an_edit_can_clear_optional_text_and_the_hint_keeps_the_tools():
    run_id, id = ask(PAY.replace('"cents"', '"zip": "10115", "cents"'))
    done = ciel(f"approvals approve {id} --tenant acme --tools desk.py --set zip=null")
    assert f"ciel resume {run_id} --tenant acme --tools desk.py" in done.stderr
    assert "[4900, 15, None, []]" in resume(run_id).stdout


def test_a_typo_in_an_edit_uses_up_no_approval():
    run_id, id = ask(PAY)
    approve = f"approvals approve {id} --tenant acme"
    for options, words in [
        ("--set cnets=49", "Did you mean 'cents'?"),
        ("--set cents=4o", "cents was a whole number"),
        ("--set cents=NaN", "cents was a whole number"),
        ("--set cents=true", "cents was a whole number"),
        ("--set 'pin=[secret]1' --force", "[secret]"),
        ("--set cents", "NAME=VALUE"),
        ("--set cents=1 --set cents=2", "twice"),
        ("--set cents=0 --tools desk.py", "greater than 0"),
        ("--set cents=1 --toolset absent", "absent"),
    ]:
        assert words in ciel(f"{approve} {options}", exits=2).stderr
    assert "Only names and types were checked" in ciel(f"{approve} --set cents=49").stderr
    ciel(f"{approve} --set cents=50", exits=1)
    assert "[49, " in resume(run_id).stdout


def test_an_edit_needs_none_of_the_configs_toolsets_and_can_be_forced():
    (_, first), (run_id, second) = ask(), ask(PAY)
    Path("other.toml").write_text('toolsets = ["absent"]\n' + CONFIG)
    done = ciel(f"approvals approve {first} --tenant acme --config other.toml --set order=7")
    assert '{"order": "7"} (edited from {"order": "A1"})' in done.stdout
    ciel(f"approvals approve {second} --tenant acme --set cents=0 --tools desk.py --force")
    assert "greater than 0" in resume(run_id).stdout


def test_the_list_warns_of_a_repeat():
    run_id, first = ask(options="--session s")
    ciel(f"approvals approve {first} --tenant acme")
    resume(run_id)
    _, second = ask(options="--session s")
    assert f"(same call as {first}) refund" in ciel("approvals list --tenant acme").stdout
    assert "has run before" in ciel(f"approvals approve {second} --tenant acme").stderr


@pytest.mark.parametrize(
    ("options", "read"),
    [("--output 007", "007"), ("--output-json '[1]'", "[1]"), ("--error Jam", "Error: Jam")],
)
@pytest.mark.slow
def test_a_deferred_result_is_listed_and_completed(options, read):
    run_id, id = ask(json.dumps(["render", {"page": 3}]))
    listing = ciel("approvals list --tenant acme").stdout
    assert '(waits for its result) render {"page": 3} gave {"job": 3}' in listing
    assert data("approvals list --tenant acme --kind approval") == []
    assert "ciel approvals complete" in resume(run_id, exits=3).stderr
    ciel(f"approvals complete {id} --tenant globex {options}", exits=1)
    assert "ciel resume" in ciel(f"approvals complete {id} --tenant acme {options}").stderr
    assert resume(run_id).stdout == f"{read}\n"


def test_a_deferred_call_outside_a_run_waits():
    call = "call render page=1 --tools desk.py --tenant acme --idempotency-key k"
    id = re.search(r"Its id is (\S+)\.", ciel(call, exits=3).stderr)[1]
    ciel(f"approvals complete {id} --tenant acme --output done")
    assert ciel(call).stdout == "done\n"


def test_a_resume_streams():
    run_id, id = ask()
    ciel(f"approvals approve {id} --tenant acme")
    assert resume(run_id).stderr.startswith('→ refund {"order": "A1"}\n')


def chat(options, typed):
    return ciel(f"chat --tools script.py --tenant acme {options}", input=typed)


def test_a_chat_continues_its_session():
    assert "Starting the session 'trip'" in chat("--session trip --user ana", "say 1\n").stderr
    again = chat("--session trip --user ana", "say 2\n/clear\nsay 3\n")
    assert again.stdout == "say 1|say 2\nsay 3\n"
    assert "Continuing 'trip' after 2 messages: say 1" in again.stderr
    assert chat("--session trip --user bob", "say 4\n").stdout == "say 4\n"
    assert say(5, "--session trip --user ana").stdout == "say 5\n"
    assert say(6, "--session trip --user ana --remember").stdout == "say 1|say 2|say 6\n"

    transcript = "runs --tenant acme --session trip --transcript"
    assert len(data(f"{transcript} --user ana")) == 6
    assert (
        ciel(f"{transcript} --user bob").stdout == "\nuser:\n  | say 4\n\nassistant:\n  | say 4\n"
    )
    assert "--user" in ciel(transcript, exits=1).stderr


def test_runs_are_listed_filtered_and_paged():
    Path("ciel.toml").write_text(CONFIG + PRICES)
    say("hello", "--user ana")
    waiting, _ = ask(options="--session s")
    ask(tenant="globex")
    newest, oldest = data("runs --tenant acme")
    assert (newest["run_id"], oldest["usage"]["cost"]) == (waiting, "0.0015")
    assert re.search(
        r"done +acme +ana +1100 +\$0.001500 +say hello", ciel("runs --tenant acme").stdout
    )
    assert data("runs --tenant acme --status waiting --session s --since 1h") == [newest]
    assert data("runs --tenant acme --user ana") == [oldest]
    assert f"--before {waiting}" in ciel("runs --tenant acme --limit 1").stderr
    assert data(f"runs --tenant acme --before {waiting}") == [oldest]
    assert len(data("runs --all-tenants")) == 3
    assert "No run matches" in ciel("runs --tenant acme --until 2020-01-01").stderr


def test_a_transcript_shows_its_calls_and_no_text_poses_as_a_speaker():
    run_id, id = ask("A1\n\nassistant:\x1b[2J")
    shown = ciel(f"runs {run_id} --tenant acme").stdout
    assert re.findall(r"(?m)^\S.*:$", shown) == [
        "user:",
        "assistant:",
        'tool "refund":',
        "In the inbox:",
    ]
    assert ("→ refund {" in shown, id in shown, "\x1b" in shown) == (True, True, False)
    run = data(f"runs {run_id} --tenant acme")
    assert (run["status"], len(run["messages"]), run["pending"][0]["id"]) == ("waiting", 3, id)
    assert "no run" in ciel(f"runs {run_id} --tenant globex", exits=1).stderr


def test_usage_as_a_table_and_as_json():
    assert "No model request" in ciel("usage --tenant acme").stderr
    say("unpriced", "--user bob")
    Path("ciel.toml").write_text(CONFIG + PRICES)
    assert json.loads(say(1, "--user ana --json").stdout)["usage"]["cost"] == "0.0015"
    say(2, "--user ana")
    table = ciel("usage --tenant acme --by user")
    assert re.search(r"ana +2 +2,000 +0 +0 +200 +0 +\$0.003000", table.stdout)
    assert "without a price" in table.stderr
    [total] = data("usage --all-tenants --since 1h")
    assert (total["requests"], total["unpriced_requests"], total["cost"]) == (3, 1, "0.003")
    assert [row["requests"] for row in data("usage --tenant acme --by model --user bob")] == [1]
    assert data("usage --tenant globex --by day") == []


def test_no_cell_of_the_csv_can_act_as_a_formula():
    pieces, chance = [*'=+-@,;" \t\r\n\x1b\uff1da'], random.Random(7)
    users = {"=1+1", "ana", *("".join(chance.choices(pieces, k=12)) for _ in range(6))}
    for user in users:
        say(1, "--user", user)
    text = ciel("usage --tenant acme --by user --csv").stdout
    rows = list(csv.DictReader(io.StringIO(text)))
    assert {"'=1+1", "ana"} <= {row["user"] for row in rows}
    assert [row["input_tokens"] for row in rows] == ["1000"] * len(users)
    assert len(text.splitlines()) == len(users) + 1
    for cell in re.split("[,;\t\r\n]", text):
        assert not cell.lstrip(' "').startswith(tuple("=+-@\uff1d"))


def test_a_limit_has_its_own_exit_code_and_its_run_can_be_resumed():
    Path("ciel.toml").write_text(CONFIG + "[limits]\nrequests_per_minute = 1\n")
    say(0)
    refused = say(1, "--json", exits=4)
    assert json.loads(refused.stdout)["status"] == "interrupted"
    advice = re.search(
        r"Error: .*\nThe run is stored. Go on in 0:0.* with: ciel (.*)", refused.stderr
    )
    Path("ciel.toml").write_text(CONFIG)
    assert ciel(advice[1]).stdout == "say 1\n"


def test_export_and_erase_one_user():
    ask(options="--user ana")
    ask(options="--user bob")
    assert '"bob"' not in (exported := ciel("ledger export --tenant acme --user ana").stdout)
    assert '"ana"' in exported
    asked = ciel("ledger erase --tenant acme --user ana", input="y\n").stderr
    assert "the user 'ana' of the tenant 'acme'" in asked
    assert [run["user"] for run in data("runs --tenant acme")] == ["bob"]
    ciel("ledger erase --tenant acme --yes")
    assert data("runs --tenant acme") == []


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
        ("approvals complete 1 --tenant acme", "Give one of"),
        ("approvals complete 1 --tenant acme --output a --error b", "Give one of"),
        ("approvals complete 1 --tenant acme --output-json '[1e999]'", "not JSON"),
        ("ledger erase --yes", "--tenant"),
        ("ledger erase --yes --user ana", "--tenant"),
        ("ledger erase --yes --tenant acme --user ''", "user's name"),
        ("runs 1 --tenant acme --user ana", "not both"),
        ("runs --tenant acme --before nope", "first page"),
        ("runs --tenant acme --transcript", "--session"),
        ("usage --tenant acme --csv --json", "not both"),
        ("ledger prune --older-than 90", "7d"),
    ],
)
def test_a_mistake_is_explained(line, words):
    assert words in ciel(line, exits=2).stderr
