"""The protocols' own clients each complete a request, a pause, an approval and the result."""

import json
import shutil
from pathlib import Path

import pytest

import ciel_server
from support import node_modules, program, run
from support_accounts import Accounts
from support_oauth import Provider
from support_server import agent_in, plan, refund_of, running

pytestmark = pytest.mark.slow

PACKAGES = ["@ag-ui/client@1.0.5", "ai6@npm:ai@6.0.347", "ai7@npm:ai@7.1.5", "zod@4.6.7"]
PROMPT = plan(("look", {"order": "A1"}), refund_of())
ANSWER = 'Result: {"order": "A1", "state": "shipped"} | refunded 49'


@pytest.fixture
def client(tmp_path):
    def client(script, *arguments):
        (tmp_path / "node_modules").symlink_to(node_modules(*PACKAGES))
        shutil.copy(Path(__file__).parent / "clients" / script, tmp_path)
        done = run(program("node"), tmp_path / script, *arguments, timeout=120)
        assert not done.stderr  # A client warns of what it has had to repair.
        return json.loads(done.stdout)

    return client


def test_ag_ui(desk, client):
    seen = client("ag_ui.mjs", desk.url, desk.manager.token, PROMPT)
    (interrupt,) = seen["interrupts"]
    assert interrupt["metadata"]["ciel"]["arguments"] == {"order": "A1", "cents": 49}
    assert (seen["afterReload"], seen["left"]) == ([interrupt], [])
    assert [effect["cents"] for effect in desk.effects()] == [49]
    roles = "user assistant tool assistant tool assistant user assistant"
    assert [message["role"] for message in seen["messages"]] == roles.split()
    assert seen["messages"][4]["toolCallId"] == interrupt["toolCallId"]
    assert seen["messages"][5]["content"].replace(" ", "") == ANSWER.replace(" ", "")
    assert seen["reloaded"] == seen["messages"]


def outline(message):
    return [(part["type"], part.get("text") or part.get("output")) for part in message["parts"]]


@pytest.mark.parametrize("module", ["ai6", "ai7"])
def test_ai_sdk(desk, client, module):
    seen = client("ai_sdk.mjs", module, desk.url, desk.manager.token, PROMPT)
    assert seen["paused"]["parts"][-1]["state"] == "approval-requested"
    assert seen["afterReload"] == seen["paused"]
    assert [effect["cents"] for effect in desk.effects()] == [49]
    assert [message["role"] for message in seen["messages"]] == ["user", "assistant"] * 2
    *steps, (_, answer) = outline(seen["messages"][1])
    assert steps == [
        *[
            ("step-start", None),
            ("text", "On it."),
            ("tool-look", {"order": "A1", "state": "shipped"}),
        ],
        *[("step-start", None), ("text", "On it."), ("tool-refund", "refunded 49")],
        ("step-start", None),
    ]
    assert answer.replace(" ", "") == ANSWER.replace(" ", "")
    assert list(map(outline, seen["reloaded"])) == list(map(outline, seen["messages"]))


def test_a_sign_in(client, tmp_path):
    with Provider() as provider:
        accounts = Accounts(provider)
        config = accounts.config(f"sqlite:///{tmp_path}/ciel.db")
        agent = agent_in(tmp_path, tools=accounts.tools, **config)
        with agent, running(ciel_server.app(agent)) as url:
            seen = client("sign_in.mjs", url, "acme", plan(("whoami", {})))
    said = ["On it.", "ann", "Result: ann"]
    assert seen == {"agUi": said, "ai6": [*said, "completed"], "ai7": [*said, "completed"]}
