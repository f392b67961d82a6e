"""Servers that are listed and called with each user's own token."""

import contextlib
import types

import pytest

import ciel
from ciel_bridges import mcp_toolset
from support_mcp import ProtectedServer
from support_waiting import until

ANN, ANN_LATER, BOB = (f"{name}-0123456789abcdef" for name in ("ann", "later", "bob"))
MORE_SCOPE = 'Bearer error="insufficient_scope", scope="write"'


class Vault:
    """It gives each user's first token that has not been refused."""

    def __init__(self):
        self.tokens = {"ann": [ANN], "bob": [BOB]}
        self.requests = []

    @ciel.hookimpl
    def ciel_connection_source(self):
        async def source(request):
            self.requests.append(request)
            tokens = self.tokens.get(request.context.user, [])
            if request.rejected in tokens:
                tokens.remove(request.rejected)
            return next(iter(tokens), None)

        return source


@pytest.fixture
def crm():
    def open_toolbox(path="/mcp", **options):
        table = {"url": server.origin + path, "connection": "crm", **options}
        toolbox = ciel.Toolbox(config={"mcp": {"crm": table}}, plugins=[vault])
        return stack.enter_context(toolbox)

    users, vault = {ANN: "ann", ANN_LATER: "ann", BOB: "bob"}, Vault()
    with ProtectedServer(users) as server, contextlib.ExitStack() as stack:
        yield types.SimpleNamespace(server=server, vault=vault, open=open_toolbox)


@pytest.fixture(params=[{}, {"path": "/sse", "type": "sse"}], ids=["http", "sse"])
def toolbox(crm, request):
    return crm.open(**request.param)


def names(toolbox, **caller):
    return [spec.name for spec in toolbox.specs(**caller)]


def test_each_user_has_their_own_tools_and_session(crm, toolbox):
    crm.server.tools["ann"] = [{"name": "whoami"}, {"name": "payroll"}]
    assert sorted(names(toolbox, user="ann")) == ["payroll", "whoami"]
    assert names(toolbox, user="bob") == ["whoami"]
    assert toolbox.call("payroll", {}, user="bob").error_kind == "unknown_tool"

    ann, bob, again = (toolbox.call("whoami", {}, user=u).data for u in ("ann", "bob", "ann"))
    assert (ann["user"], bob["user"]) == ("ann", "bob")
    assert ann["session"] == again["session"] != bob["session"]
    assert ANN not in ann["sent"]
    elsewhere = toolbox.call("whoami", {}, user="ann", tenant_id="globex").data
    assert elsewhere["session"] != ann["session"]


def test_a_fresh_token_is_sent_in_the_same_session(crm, toolbox):
    before = toolbox.call("whoami", {}, user="ann").data
    crm.vault.tokens["ann"] = [ANN_LATER]
    after = toolbox.call("whoami", {}, user="ann").data
    assert after["session"] == before["session"]
    assert crm.server.seen[-1].headers["authorization"] == f"Bearer {ANN_LATER}"


def test_a_user_without_a_token_is_asked_to_sign_in(crm):
    toolbox = crm.open()
    assert names(toolbox, user="cy") == ["connect_crm"]
    assert toolbox.call("connect_crm", {}, user="cy").error_kind == "sign_in_pending"
    assert crm.server.seen == []
    crm.vault.tokens["cy"] = [BOB]
    assert names(toolbox, user="cy") == ["whoami"]


@pytest.mark.parametrize("refusal", [(401, 'Bearer error="invalid_token"'), (403, MORE_SCOPE)])
def test_a_refused_call_runs_once_with_the_next_token(crm, toolbox, refusal):
    crm.vault.tokens["ann"].append(ANN_LATER)
    crm.server.refusals[ANN] = refusal
    assert toolbox.call("whoami", {}, user="ann").error is None
    assert len(crm.server.ran) == 1
    [asked] = [request for request in crm.vault.requests if request.rejected]
    assert (asked.rejected, asked.challenge) == (ANN, refusal[1])


def test_a_token_that_is_refused_at_the_start_starts_no_pause(crm, toolbox, clock):
    del crm.server.users[ANN]
    assert names(toolbox, user="ann") == ["connect_crm"]
    assert [r.challenge for r in crm.vault.requests if r.rejected] == ["Bearer"]
    crm.vault.tokens["ann"] = [ANN_LATER]
    assert toolbox.call("whoami", {}, user="ann").error is None

    del crm.server.users[ANN_LATER]
    for _ in range(2):  # The call is refused first, and then a new session.
        crm.vault.tokens["ann"] = [ANN_LATER]
        assert toolbox.call("whoami", {}, user="ann").error_kind == "sign_in_pending"
    crm.vault.tokens["ann"] = [BOB]
    assert toolbox.call("whoami", {}, user="ann").error is None


def test_a_token_that_is_refused_for_a_later_list_is_replaced(crm):
    toolbox = crm.open()
    toolbox.call("whoami", {}, user="ann")
    del crm.server.users[ANN]
    crm.vault.tokens["ann"].append(ANN_LATER)
    assert names(toolbox, user="ann", roles=["new"]) == ["whoami"]


def test_a_refusal_counts_when_the_older_handshake_then_fails_too(crm):
    crm.server.documents["server/discover"] = (403, {"www-authenticate": MORE_SCOPE})
    crm.server.documents["initialize"] = (400, {})
    assert names(crm.open(), user="ann") == ["connect_crm"]


def test_a_plain_403_fails_and_keeps_the_token(crm):
    crm.server.refusals[ANN] = (403, "Bearer")
    result = crm.open().call("whoami", {}, user="ann")
    assert (result.error_kind, "HTTP 403" in result.error) == ("failed", True)
    assert crm.vault.tokens["ann"] == [ANN]


def test_a_token_does_not_follow_a_redirect_to_another_origin(crm):
    with ProtectedServer() as other:
        crm.server.documents["/mcp"] = (307, {"location": other.url}, b"")
        assert names(crm.open(), user="ann") == []
    assert other.seen == []


def test_the_oldest_idle_session_closes_past_the_limit(crm, monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.users.MAX_IDLE", 1)
    toolbox = crm.open()
    first = toolbox.call("whoami", {}, user="ann").data["session"]
    toolbox.call("whoami", {}, user="bob")
    until(lambda: crm.server.count("DELETE"))
    [closed] = [seen.headers for seen in crm.server.seen if seen.method == "DELETE"]
    assert (closed["mcp-session-id"], closed["authorization"]) == (first, f"Bearer {ANN}")
    assert toolbox.call("whoami", {}, user="ann").data["session"] != first


def test_an_idle_session_closes_while_its_tenant_stays(crm, monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.users.IDLE_SECONDS", 0.05)
    crm.open().call("whoami", {}, user="ann")
    until(lambda: crm.server.count("DELETE"))


@pytest.mark.parametrize(
    ("path", "resource"),
    [
        ("/mcp?project=7", "/mcp?project=7"),
        ("/mcp?api_key=hush-hush", "/mcp"),
        ("/{tenant_id}/mcp", None),
    ],
)
def test_discovery_is_given_the_url_without_its_secrets(crm, path, resource):
    crm.open(path).specs(user="cy")
    expected = resource and crm.server.origin + resource
    assert crm.vault.requests[0].connection == ciel.Connection("crm", resource=expected)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"command": "server"}, "connection is for a server that has a url"),
        ({"url": "http://localhost/", "headers": {"Authorization": "x"}}, "Remove the header"),
    ],
)
def test_a_connection_is_the_only_credential_of_a_url(options, problem):
    with pytest.raises(ciel.DefinitionError, match=problem):
        mcp_toolset("crm", connection="crm", **options)
