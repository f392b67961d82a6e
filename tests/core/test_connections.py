"""Access tokens from a host's own vault. The ledger's tests cover OAuth."""

from typing import Annotated

import pytest

import ciel
from ciel.runtime import Tool, ToolSpec, pending_calls
from ciel.testing import ScriptedProvider, tool_call
from support_core import MemoryStore, plugin

Token = Annotated[str, ciel.Connection("git")]


class Vault:
    def __init__(self, **tokens):
        self.tokens = tokens
        self.refreshed = {}
        self.requests = []

    @ciel.hookimpl
    def ciel_connection_source(self):
        return self.source

    async def source(self, request):
        self.requests.append(request)
        user = request.context.user
        if request.rejected in self.refreshed:
            self.tokens[user] = self.refreshed[request.rejected]
        if isinstance(token := self.tokens.get(user), Exception):
            raise token
        return token


@ciel.tool
async def whoami(token: Token) -> str:
    if "revoked" in token:
        raise ciel.TokenRejected(challenge="Bearer error=invalid_token")
    return f"{token[:3]} has {token}"


def call(vault, user="ann", **options):
    with ciel.Toolbox(tools=[whoami], plugins=[vault], **options) as toolbox:
        return toolbox.call("whoami", {"token": "the-models-own"}, user=user)


def test_each_user_gets_their_own_token_which_is_masked_and_not_a_parameter():
    vault = Vault(ann="ann-token-1", bob="bob-token-1")
    assert [call(vault, user).text for user in ("ann", "bob")] == [
        "ann has [secret]",
        "bob has [secret]",
    ]
    assert whoami.as_tool.spec.parameters["properties"] == {}


def test_a_run_waits_for_the_sign_in_and_only_then_asks_for_approval():
    vault, approvals = Vault(), []
    agent = ciel.Agent(
        provider=ScriptedProvider(tool_call(whoami), "Done."),
        tools=[whoami],
        config={"approval": ["whoami"]},
        plugins=[vault, plugin(run_store=MemoryStore())],
        approver=lambda call: not approvals.append(call),
    )
    waiting = agent.run("Who am I?", user="ann")
    (pending,) = waiting.pending
    assert (pending.kind, pending.data, approvals) == ("sign_in", {"connection": "git"}, [])
    vault.tokens["ann"] = "ann-token-1"
    assert agent.resume(waiting.run_id).tool_results[0].text == "ann has [secret]"
    assert len(approvals) == 1


@pytest.mark.parametrize(
    ("refreshed", "kind"),
    [("ann-token-2", None), ("ann-revoked", "sign_in_pending"), ("revoked-too", "failed")],
)
def test_a_refused_token_is_replaced_once(refreshed, kind):
    vault = Vault(ann="ann-revoked")
    vault.refreshed["ann-revoked"] = refreshed
    assert call(vault).error_kind == kind
    _, second = vault.requests
    assert (second.rejected, second.challenge) == ("ann-revoked", "Bearer error=invalid_token")


def test_a_token_is_fetched_again_after_a_long_wait(monkeypatch):
    monkeypatch.setattr("ciel._calls.connections.FRESH_SECONDS", -1)
    vault = Vault(ann="old-token-1")

    def slow_approver(call):
        vault.tokens["ann"] = "new-token-1"
        return True

    result = call(vault, config={"approval": ["whoami"]}, approver=slow_approver)
    assert result.text == "new has [secret]"


def test_without_a_user_a_source_or_a_working_vault_the_tool_does_not_run():
    assert "Pass user=" in call(Vault(), user=None).error
    assert "[connections]" in ciel.Toolbox(tools=[whoami]).call("whoami", user="ann").error
    assert call(Vault(ann=OSError("down"))).error_kind == "denied"
    assert call(Vault(ann=ciel.ToolUnavailable("It is down."))).error.endswith("It is down.")


def test_a_resource_cannot_keep_a_token():
    def client(token: Token): ...

    with pytest.raises(ciel.DefinitionError, match="outlive the token"):
        ciel.Resource(client, per="user")


def test_a_nested_call_that_cannot_wait_for_a_sign_in_is_denied():
    @ciel.tool
    async def outer(ctx: ciel.Context) -> str:
        return (await ctx.acall("whoami")).error_kind

    with ciel.Toolbox(tools=[outer, whoami], plugins=[Vault()]) as toolbox:
        assert toolbox.call("outer", user="ann").text == "denied"


def boards():
    async def discover(token: Token, ctx: ciel.Context):
        if "revoked" in token:
            raise ciel.TokenRejected
        return [Tool(ToolSpec(f"board_of_{ctx.user}"), lambda _: "board", approval=True)]

    return ciel.Toolset("boards", discover=discover)


def test_a_toolset_that_lists_with_a_token_lists_for_each_user():
    vault = Vault(ann="ann-token-1", eve="eve-revoked")
    with ciel.Toolbox(toolsets=[boards()], plugins=[vault]) as toolbox:
        names = {u: [s.name for s in toolbox.specs(user=u)] for u in ("ann", "bob", "eve", None)}
        assert names.pop("ann") == ["board_of_ann"]
        assert list(names.values()) == [["connect_boards"]] * 3
        assert toolbox.call("board_of_ann", user="bob").error_kind == "unknown_tool"
        assert pending_calls(toolbox.call("connect_boards", user="bob"))[0].kind == "sign_in"


def test_a_run_gets_a_toolsets_tools_once_its_user_has_signed_in():
    vault, store, answers = (
        Vault(),
        plugin(run_store=MemoryStore()),
        [ciel.Decision.wait(), True],
    )
    model = ScriptedProvider(tool_call("connect_boards"), tool_call("board_of_ann"), "Done.")

    def new_process():
        options = {"plugins": [vault, store], "approver": lambda _: answers.pop(0)}
        return ciel.Agent(provider=model, toolsets=[boards()], **options)

    run_id = new_process().run("Show my board", user="ann").run_id
    vault.tokens["ann"] = "ann-token-1"
    assert new_process().resume(run_id).pending[0].kind == "approval"
    assert [spec.name for spec in model.requests[1].tools] == ["board_of_ann"]
    vault.tokens.clear()
    assert new_process().resume(run_id).pending[0].kind == "sign_in"
    vault.tokens["ann"] = "ann-token-2"
    done = new_process().resume(run_id)
    assert [result.error for result in done.tool_results] == [None, None]
