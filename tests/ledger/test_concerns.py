"""A policy's concerns in the inbox. Sharing an entry must never get a call a weaker approver."""

import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call

ANN = {"tenant_id": "acme", "user": "ann"}


class Mail:
    """Only the guard asks about `send`, unless a method is told `asks=True`."""

    def __init__(self, ledger):
        self.ledger, self.sent = ledger, []

    def toolbox(self, asks):
        @ciel.tool(targets=["to"], approval=asks)
        def send(to: list[str]) -> str:
            """Send a mail."""
            self.sent.append(to)
            return "Sent."

        return ciel.Toolbox(tools=[send], config={"guard": {}}, plugins=[self.ledger])

    def start(self, prompt="Send it.", *, asks=False):
        model = ScriptedProvider(tool_call("send", to=["a@x.example", "b@x.example"]))
        agent = ciel.Agent(provider=model, toolbox=self.toolbox(asks))
        return agent.run(prompt, session_id="s", **ANN)

    def resume(self, run, *, asks=False):
        agent = ciel.Agent(provider=ScriptedProvider("Done."), toolbox=self.toolbox(asks))
        return agent.resume(run.run_id, tenant_id="acme")

    def entry(self, id):
        return self.ledger.approval(id, tenant_id="acme")

    def approve(self, id, by="ann"):
        self.ledger.approve(id, tenant_id="acme", by=by)


@pytest.fixture
def mail(ledger):
    return Mail(ledger)


@pytest.mark.parametrize("asks", [False, True])
def test_an_entry_has_the_concerns_and_says_who_asks(mail, asks):
    (pending,) = (run := mail.start(asks=asks)).pending
    entry = mail.entry(pending.id)
    assert (entry.concerns, entry.only_guard_asks) == (pending.concerns, not asks)
    assert "a@x.example" in entry.to_dict()["concerns"][0]
    mail.approve(entry.id)
    assert mail.resume(run, asks=asks).status == "done"
    assert len(mail.sent) == 1


def test_a_call_that_policy_asks_about_does_not_join_the_guards_entry(mail):
    weak, strong = mail.start(), mail.start(asks=True)
    assert not mail.entry(strong.pending[0].id).only_guard_asks
    mail.approve(weak.pending[0].id)
    assert (mail.resume(strong, asks=True).status, mail.sent) == ("waiting", [])


@pytest.mark.parametrize("joins", [False, True])
def test_a_users_own_approval_does_not_count_once_policy_asks_too(mail, joins):
    run = [mail.start() for _ in range(1 + joins)][-1]
    mail.approve(run.pending[0].id)
    (again,) = mail.resume(run, asks=True).pending
    assert (mail.entry(again.id).only_guard_asks, mail.sent) == (False, [])
    assert mail.entry(run.pending[0].id).status == ("approved" if joins else "withdrawn")
    mail.approve(again.id, by="mia")
    assert run.run_id in [due.run_id for due in mail.ledger.take_due_runs()]
    assert (mail.resume(run, asks=True).status, len(mail.sent)) == ("done", 1)


@pytest.mark.parametrize("key", [None, "k"])
def test_nor_does_it_for_a_call_that_is_made_again(mail, key):
    def call(asks):
        return mail.toolbox(asks).call("send", {"to": ["a@x.example"]}, idempotency_key=key, **ANN)

    mail.approve(call(False).metadata["approval_id"])
    id = call(True).metadata["approval_id"]
    assert (mail.entry(id).only_guard_asks, mail.sent) == (False, [])
    mail.approve(id, by="mia")
    assert call(True).data == "Sent."


def test_a_joining_call_adds_its_concerns_while_the_entry_waits(mail):
    first, second = mail.start("Write to a@x.example."), mail.start("Write to b@x.example.")
    assert first.pending[0].id == second.pending[0].id
    assert len(mail.entry(first.pending[0].id).concerns) == 2


def test_a_call_does_not_join_an_approval_that_was_given_without_its_concerns(mail):
    id = mail.start("Write to a@x.example.").pending[0].id
    mail.approve(id)
    assert mail.entry(mail.start("Write to b@x.example.").pending[0].id).repeats == id
    assert mail.sent == []
