"""The tutorial, followed block by block from installed wheels, on the local model."""

import os
import shlex

import pytest

from support import ROOT, run
from support_docs import BLOCK
from support_server import Person, http_client, process


@pytest.mark.slow
def test_the_tutorial_shows_what_really_happens(clean_environment, tmp_path):
    wanted = ("core", "cli", "models[local]", "bridges", "ledger", "server")
    programs = clean_environment(*(f"ciel-{name}" for name in wanted))
    variables = os.environ | {
        "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
        "PYTHONDONTWRITEBYTECODE": "",
    }
    _install, *steps, serve = BLOCK.findall((ROOT / "docs/tutorial.md").read_text("utf-8"))
    shown = []
    for language, options, code in steps:
        if language == "sh":
            ran = run("sh", "-ec", code, cwd=tmp_path, env=variables)
            shown.append(ran.stdout + ran.stderr)
        elif language == "text":
            assert code in shown[-1]
        else:
            (tmp_path / options.split('"')[1]).write_text(code, "utf-8")
    assert "delivered" in shown[1]

    command = ["-m", "ciel_cli", *shlex.split(serve[2])[1:], "--port=0"]
    with process(tmp_path, *command, ready=r"http\S+token=\w+") as server, http_client() as http:
        user = Person(http, *server.url.split("/sign-in?token="))
        turn = user.say("Please refund 15 dollars for order 1042.")
        (request,) = user.get("/api/approvals")["items"]
        user.post(f"/api/approvals/{request['id']}/approve")
        assert "15" in user.turn(turn["run_id"], "done")["parts"][-1]["text"]
