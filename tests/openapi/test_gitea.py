"""A real Gitea, called from its own description as the signed-in user."""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

import ciel
from ciel.runtime import Config
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Connections, Ledger, SignInError
from support import run
from support_gitea import gitea  # noqa: F401

pytestmark = pytest.mark.slow

BACK = "http://127.0.0.1/connect/gitea/callback"
KEY = "k" * 32
ANA, BOB = ({"tenant_id": "acme", "user": user} for user in ("ana", "bob"))


class Host:
    def __init__(self, server, database):
        self.gitea, self.database = server, database
        api = {"spec": server.spec_url, "base_url": server.api_url, "connection": "gitea"}
        api["tools"] = ["issueCreateIssue*", "issueGetIssue", "repo*File", "userGetCurrent"]
        self.config = {
            "toolsets": ["gitea"],
            "openapi": {"gitea": api | {"approve_writes": True}},
            "connections": {"gitea": server.connection(BACK)},
            "ledger": {"url": f"sqlite:///{database}", "token_keys": [KEY]},
            "tenants": {"acme": {"settings": {"gitea": {"fixed": {"owner": "ana"}}}}},
        }
        self.ledger = Ledger(database, token_keys=[KEY])
        self.connections = Connections(self.ledger, Config(self.config))

    def sign_in(self, caller):
        link = self.connections.begin("gitea", redirect_uri=BACK, **caller)
        self.connections.finish("gitea", self.gitea.authorize(caller["user"], link), **caller)

    def command(self, *arguments):
        program = Path(__file__).with_name("gitea_host.py")
        return [sys.executable, program, json.dumps(self.config), *arguments]

    def resume_in_another_process(self, run_id):
        return json.loads(run(*self.command("resume", run_id)).stdout)


@pytest.fixture
def host(gitea, tmp_path):  # noqa: F811
    host = Host(gitea, tmp_path / "ciel.db")
    with host.ledger:
        yield host


def test_a_run_waits_for_sign_in_and_approval_and_then_acts_as_the_user(host):
    server, connections = host.gitea, host.connections
    server.api("ana", "POST", "/user/repos", {"name": "plans", "private": True})
    model = ScriptedProvider(tool_call("issueCreateIssue", repo="plans", title="Añadir 😀"))
    with ciel.Agent(provider=model, config=host.config) as agent:
        response = agent.run("Create an issue in plans.", **ANA)
    [waiting] = response.pending
    assert waiting.kind == "sign_in"
    assert "oauth/authorize" not in repr(response.messages)

    with pytest.raises(SignInError):
        connections.begin("gitea", redirect_uri=BACK, sign_in_id=waiting.id, **BOB)
    link = connections.begin("gitea", redirect_uri=BACK, sign_in_id=waiting.id, **ANA)
    with pytest.raises(SignInError):
        connections.finish("gitea", server.authorize("bob", link), **BOB)
    connections.finish("gitea", server.authorize("ana", link), **ANA)

    _, [[kind, approval_id]] = host.resume_in_another_process(response.run_id)
    assert kind == "approval"
    assert server.api("ana", "GET", "/repos/ana/plans/issues") == []
    host.ledger.approve(approval_id, tenant_id="acme", by="boss")
    with ciel.Agent(provider=ScriptedProvider("Done."), config=host.config) as agent:
        assert agent.resume(response.run_id, tenant_id="acme").status == "done"
    [issue] = server.api("ana", "GET", "/repos/ana/plans/issues")
    assert (issue["title"], issue["user"]["login"]) == ("Añadir 😀", "ana")

    with ciel.Toolbox(config=host.config) as toolbox:
        wanted = {"repo": "plans", "index": 1, "response_fields": ["title"]}
        assert toolbox.call("issueGetIssue", wanted, **ANA).data["body"] == {"title": "Añadir 😀"}
        assert toolbox.call("issueGetIssue", wanted, **BOB).error_kind == "sign_in_pending"
        host.sign_in(BOB)
        assert "404" in toolbox.call("issueGetIssue", wanted, **BOB).error


def test_files_go_up_and_come_back(host):
    host.gitea.api("ana", "POST", "/user/repos", {"name": "files"})
    host.sign_in(ANA)
    host.config["openapi"]["gitea"] |= {"approve_writes": False, "tools": ["*"]}
    with ciel.Toolbox(config=host.config) as toolbox:
        assert toolbox.faults(**ANA) == {}

        def call(name, **arguments):
            result = toolbox.call(name, {"repo": "files", **arguments}, **ANA)
            assert result.error is None, result.error
            return result.data["body"]

        call("repoCreateFile", filepath="docs/a b#1.md", content="SG9sYQ==")
        assert call("repoGetRawFile", filepath="docs/a b#1.md") == "Hola"
        call("issueCreateIssue", title="With a file")
        file = {"filename": "notes.txt", "text": "año"}
        assert call("issueCreateIssueAttachment", index=1, attachment=file)["size"] == 4


def test_eight_processes_share_one_expired_token_and_refresh_it_once(host):
    host.sign_in(ANA)
    with closing(sqlite3.connect(host.database)) as database, database:
        database.execute(
            "UPDATE ciel_grants SET refresh_at = signed_in_at, expires_at = signed_in_at"
        )
    issued = host.gitea.tokens_issued()
    assert run(*host.command("call", "ana")).stdout.split() == ["ana"] * 8
    assert host.gitea.tokens_issued() == issued + 1
