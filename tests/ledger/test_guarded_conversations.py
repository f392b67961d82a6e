"""The guard in a remembered conversation, where calls wait in the inbox."""

import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger

WHO = {"tenant_id": "acme", "user": "ann", "session_id": "chat"}


@ciel.tool(targets=["to"])
async def send(to: str) -> str:
    return "sent"


@pytest.fixture
def ledger(tmp_path):
    with Ledger(tmp_path / "ciel.db") as opened:
        yield opened


def agent(ledger, *replies):
    options = {"config": {"guard": {}}, "plugins": [ledger], "remember": True}
    return ciel.Agent(provider=ScriptedProvider(*replies), tools=[send], **options)


def test_an_earlier_message_vouches_only_in_its_own_conversation(ledger):
    call = tool_call(send, to="bob@acme.com")
    agent(ledger, "Noted.").run("Bob is bob@acme.com", **WHO)
    assert agent(ledger, call, "Sent.").run("Mail him", **WHO).status == "done"
    assert agent(ledger, call).run("Mail him", **WHO | {"user": "eve"}).status == "waiting"


def test_a_later_message_does_not_release_a_waiting_call(ledger):
    waiting = agent(ledger, tool_call(send, to="x@other.example")).run("Read my mail", **WHO)
    agent(ledger, "I do not know.").run("Who is x@other.example?", **WHO)
    assert agent(ledger).resume(waiting.run_id, tenant_id="acme").status == "waiting"
    ledger.approve(waiting.pending[0].id, tenant_id="acme", by="ann")
    done = agent(ledger, "Sent.").resume(waiting.run_id, tenant_id="acme")
    assert done.tool_results[0].text == "sent"
