"""Calls that wait in the inbox for their user to sign in."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import ciel
from ciel_ledger import ApprovalClosed, SignInError
from ledger.signing_in import ANN, EXPIRED

ACME = {"tenant_id": "acme"}


def due(host):
    return {run.run_id for run in host.ledger.take_due_runs()}


def test_a_run_waits_for_a_sign_in_and_goes_on_in_another_host(host, open_host):
    run = host.start()
    (entry,) = host.ledger.pending(kind="sign_in", **ACME)
    assert [(call.id, call.kind) for call in run.pending] == [(entry.id, "sign_in")]
    assert (entry.data, entry.user, entry.run_id) == ({"connection": "git"}, "ann", run.run_id)
    assert host.resume(run).pending == run.pending
    assert due(host) == set()

    done = host.finish(host.provider.consent(host.begin(sign_in_id=entry.id, note="/chat")))
    assert (done.note, [each.id for each in done.completed]) == ("/chat", [entry.id])
    (decided,) = host.ledger.decided(since=datetime.now(UTC) - timedelta(hours=1))
    assert (decided.status, decided.decided_by) == ("completed", "ann")
    assert due(host) == {run.run_id}
    other = open_host()
    assert other.resume(run).status == "done"
    assert other.posts == [("ann", "Hi")]
    outcomes = [record.outcome for record in host.ledger.audit(**ACME)]
    assert outcomes == ["sign_in_pending", "sign_in_pending", "ok"]


def test_one_sign_in_wakes_all_of_that_users_runs_and_no_others(host):
    own = {host.start().run_id, host.start("whoami").run_id}
    host.start(user="bob"), host.start(tenant_id="globex")
    assert len(host.sign_in().completed) == 2
    assert due(host) == own
    assert host.whoami(user="bob").error_kind == "sign_in_pending"
    assert host.whoami(tenant_id="globex").error_kind == "sign_in_pending"


def test_a_sign_in_can_be_declined_but_neither_approved_nor_given_a_result(host):
    run = host.start()
    id = run.pending[0].id
    with pytest.raises(ApprovalClosed, match="sign in"):
        host.ledger.approve(id, by="mia", **ACME)
    with pytest.raises(ApprovalClosed, match="sign in"):
        host.ledger.complete(id, output="x", **ACME)
    host.ledger.deny(id, by="ann", reason="not today", **ACME)
    with pytest.raises(SignInError, match="no longer waits"):
        host.begin(sign_in_id=id)
    assert due(host) == {run.run_id}
    (result,) = host.resume(run).tool_results
    assert result.error_kind == "denied"
    assert "'git' was declined: not today" in result.error


def test_a_refusal_stands_if_the_user_signs_in_later(host):
    run = host.start()
    host.ledger.deny(run.pending[0].id, by="ann", **ACME)
    host.sign_in()
    assert "declined" in host.resume(run).tool_results[0].error
    assert host.posts == []


@pytest.mark.parametrize("user", ["ann", "bob"])
def test_a_sign_in_expires(host, expire, user):
    run = host.start()
    expire()
    assert host.sign_in(user=user).completed == ()
    assert "not made in time" in host.resume(run).tool_results[0].error


def test_one_call_may_need_a_sign_in_an_approval_and_a_sign_in_again(open_host):
    host = open_host(approval=True)
    run, ids = host.start(), []

    def waits_for(kind):
        (pending,) = host.resume(run).pending
        ids.append(pending.id)
        return pending.kind == kind

    assert waits_for("sign_in")
    host.sign_in()
    assert waits_for("approval")
    host.ledger.approve(ids[-1], by="mia", **ACME)
    host.provider.revoke_all()
    assert waits_for("sign_in")
    assert (due(host), host.is_connected()) == (set(), False)
    host.sign_in()
    assert due(host) == {run.run_id}
    assert host.resume(run).status == "done"
    assert (host.posts, len(set(ids))) == ([("ann", "Hi")], 3)


def test_a_revoked_grant_pauses_the_run_again(host, sql):
    host.sign_in()
    host.provider.revoke_all()
    sql(EXPIRED)
    assert host.start().pending[0].kind == "sign_in"
    assert (host.tokens, sql("SELECT * FROM ciel_grants")) == ([], [])


@pytest.mark.parametrize(("order", "approval"), [(1, False), (-1, False), (-1, True)])
def test_a_call_that_the_model_repeats_while_it_waits_runs_once(open_host, order, approval):
    host = open_host(approval=approval)
    runs = [host.start(session_id="s", remember=True) for _ in range(3)][::order]
    (entry,) = host.ledger.pending(**ACME)
    assert {run.pending[0].id for run in runs} == {entry.id}
    assert host.resume(runs[0], remember=True).pending[0].id == entry.id
    host.sign_in()
    assert due(host) == {run.run_id for run in runs}
    if approval:
        (id,) = {host.resume(run, remember=True).pending[0].id for run in runs}
        host.ledger.approve(id, by="mia", **ACME)
    for run in runs:
        assert host.resume(run, remember=True).tool_results[0].data == "Posted with [secret]."
    assert host.posts == [("ann", "Hi")]
    assert not any(message.is_open for message in host.ledger.messages("s", **ANN))


def test_equal_calls_of_other_sessions_each_run(host):
    runs = [host.start(session_id=session) for session in "ab"]
    host.sign_in()
    assert [host.resume(run).status for run in runs] == ["done", "done"]
    assert len(host.posts) == 2


def test_a_nested_call_waits_for_a_sign_in(host):
    run = host.start("post_twice")
    assert [(call.tool, call.kind) for call in run.pending] == [("post", "sign_in")]
    host.sign_in()
    assert due(host) == {run.run_id}
    assert host.resume(run).tool_results[0].data == "Posted both."
    assert host.posts == [("ann", "a"), ("ann", "b")]


def test_a_parent_names_the_connection_that_its_nested_call_waits_for(host):
    assert host.toolbox.call("post_twice", **ANN).metadata["connection"] == "git"


def test_a_nested_call_that_has_run_needs_no_sign_in_when_it_is_replayed(open_host):
    host = open_host(approval=True)
    host.sign_in()
    run = host.start("post_twice")
    host.ledger.approve(run.pending[0].id, by="mia", **ACME)
    host.resume(run)
    host.connections.disconnect("git", **ANN)
    assert [call.arguments for call in host.resume(run).pending] == [{"text": "b"}]
    assert host.posts == [("ann", "a")]


def test_a_call_with_a_key_has_a_status_and_can_be_withdrawn(host):
    for key in "ab":
        assert host.whoami(idempotency_key=key).error_kind == "sign_in_pending"
        assert host.ledger.call_status(key, **ANN) == "waiting"
    host.ledger.withdraw("b", **ACME)
    assert "withdrawn" in host.whoami(idempotency_key="b").error
    host.sign_in()
    assert host.ledger.call_status("a", **ANN) == "waiting"
    assert host.whoami(idempotency_key="a").data == "ann"
    assert host.ledger.call_status("a", **ANN) == "went_on"


def test_a_call_without_a_key_finds_its_entry_and_hears_of_a_refusal_once(host):
    (id,) = {host.whoami().metadata["sign_in_id"] for _ in range(2)}
    host.ledger.deny(id, by="ann", **ACME)
    assert "declined" in host.whoami().error
    assert host.whoami().metadata["sign_in_id"] != id


def test_a_sign_in_that_ends_just_after_the_source_has_answered_is_not_missed(host, monkeypatch):
    journal = host.ledger.ciel_call_journal()
    ask, answer = journal.sign_in, host.provider.consent(host.begin())

    async def sign_in(call, request):
        await host.connections.afinish("git", answer, **ANN)
        return await ask(call, request)

    monkeypatch.setattr(journal, "sign_in", sign_in)
    assert host.whoami().data == "ann"
    assert host.ledger.pending(**ACME) == []


class Vault:
    def __init__(self, source):
        self.source = source

    @ciel.hookimpl
    def ciel_connection_source(self):
        return self.source


def test_a_hosts_own_vault_needs_neither_a_table_nor_a_key(host, open_host):
    tokens = {}
    own = open_host({}, keys=[], plugins=[Vault(lambda request: tokens.get(request.context.user))])
    run = own.start()
    with pytest.raises(SignInError, match="no connection 'git'"):
        own.begin(sign_in_id=run.pending[0].id)
    host.sign_in(user="bob")
    tokens["ann"] = host.provider.issued[0]
    assert [entry.id for entry in own.ledger.complete_sign_ins("git", **ANN)] == [run.pending[0].id]
    assert due(own) == {run.run_id}
    assert own.resume(run).status == "done"

    tokens.clear()
    run = own.start()
    assert run.pending[0].kind == "sign_in"
    tokens["ann"] = host.provider.issued[0]  # This time, the host does not tell the ledger.
    assert own.resume(run).status == "done"
    assert (own.ledger.pending(**ACME), due(own)) == ([], set())


def test_a_token_that_enters_a_vault_just_after_it_has_answered_is_not_missed(host, open_host, sql):
    host.sign_in()
    answers = iter([None, host.provider.issued[0]])

    def source(_):
        if (token := next(answers)) is None:
            assert host.ledger.complete_sign_ins("git", **ANN) == []
        return token

    assert open_host({}, plugins=[Vault(source)]).start().status == "done"
    assert host.ledger.pending(**ACME) == []
    host.ledger.erase(**ANN)
    assert sql("SELECT * FROM ciel_vault_sign_ins") == []


def test_pruning_keeps_what_waits_and_the_tokens(host, sql):
    host.resume((host.start(), host.sign_in())[0])
    waiting = host.start(user="bob")
    host.begin(user="bob")
    sql("UPDATE ciel_authorizations SET expires_at = (SELECT min(at) FROM ciel_audit)")
    host.ledger.prune(older_than=timedelta(0))
    assert [entry.run_id for entry in host.ledger.approvals(**ACME)] == [waiting.run_id]
    assert sql("SELECT * FROM ciel_authorizations") == []
    assert host.whoami().data == "ann"


def test_no_secret_is_exported_or_stored_in_the_clear(host, sql):
    run = host.start()
    host.sign_in(), host.resume(run), host.begin()
    exported = list(host.ledger.export(**ANN))
    assert {"connection", "sign_in"} <= {item["kind"] for item in exported}
    tables = ("grants", "authorizations", "approvals", "calls", "audit", "steps", "contents")
    everything = json.dumps(exported) + str([sql(f"SELECT * FROM ciel_{t}") for t in tables])
    assert not any(token in everything for token in host.provider.issued)
    assert sql("SELECT encrypted FROM ciel_grants")[0][0] not in json.dumps(exported)


def test_disconnecting_all_revokes_the_tokens_of_one_user_or_tenant(host):
    def accepted():
        return sorted(filter(None, map(host.provider.user_of, host.provider.issued)))

    host.sign_in(), host.sign_in(user="bob"), host.sign_in(tenant_id="globex")
    assert host.connections.disconnect_all(**ANN) == 1
    assert (accepted(), host.is_connected(user="bob")) == (["ann", "bob"], True)
    assert host.connections.disconnect_all(**ACME) == 1
    assert (accepted(), host.is_connected(tenant_id="globex")) == (["ann"], True)


def test_erasing_a_user_removes_their_tokens_and_links(host):
    host.sign_in(), host.sign_in(user="bob")
    answer = host.provider.consent(host.begin())
    assert host.ledger.erase(**ANN) == 1
    with pytest.raises(SignInError):
        host.finish(answer)
    assert (host.is_connected(), host.is_connected(user="bob")) == (False, True)
    host.ledger.erase(**ACME)
    assert not host.is_connected(user="bob")
