"""Serving tools that need a sign-in, differ by user, or are guarded."""

import json
from typing import Annotated

import pytest

import ciel
from ciel.runtime import Tool, ToolSpec
from ciel.testing import ScriptedProvider, tool_call
from ciel_bridges import mcp_app, mcp_toolset
from ciel_ledger import Ledger
from support_bridges import PROTOCOLS, connected, hosted

pytestmark = pytest.mark.anyio

TOKENS = {user: f"{user}-token-0123456789" for user in ("ann", "bob")}
CALLERS = [{"token": token, "tenant": "acme", "user": user} for user, token in TOKENS.items()]

Token = Annotated[str, ciel.Connection("crm")]


@ciel.tool(read_only=True)
def contacts(token: Token) -> int:
    return len(token)


def discover(token: Token, ctx: ciel.Context):
    def total() -> int:
        return 7

    return [ciel.tool(total, name=f"total_of_{ctx.user}", read_only=True)]


class Vault:
    def __init__(self, *users):
        self.users = set(users)

    @ciel.hookimpl
    def ciel_connection_source(self):
        return lambda request: "at-the-crm" if request.context.user in self.users else None


@pytest.fixture
def ledger(tmp_path):
    with Ledger(f"sqlite:///{tmp_path}/ledger.db", token_keys=["k" * 32]) as ledger:
        yield ledger


def served(*plugins, config=None, **tools):
    config = {"mcp": {"tokens": CALLERS}, **(config or {})}
    return ciel.Toolbox(config=config, plugins=plugins, **tools)


async def test_a_client_is_told_of_a_sign_in_without_its_link(ledger):
    table = {"authorize_url": "https://crm.invalid/a", "token_url": "https://crm.invalid/t"}
    config = {"connections": {"crm": table | {"client_id": "ciel"}}}
    with (
        served(ledger, config=config, tools=[contacts]) as toolbox,
        hosted(mcp_app(toolbox)) as url,
    ):
        async with connected(url, TOKENS["ann"]) as client:
            result = await client.call_tool("contacts", {})
        [entry] = await ledger.apending(tenant_id="acme", kind="sign_in")
    assert result.is_error
    assert result.meta["ciel/error_kind"] == "sign_in_pending"
    assert (result.meta["ciel/sign_in_id"], result.meta["ciel/connection"]) == (entry.id, "crm")
    text = result.content[0].text
    assert ("has not run" in text, f"sign-in id is {entry.id}" in text) == (True, True)
    assert "://" not in json.dumps([text, result.meta])


def test_a_ciel_client_waits_for_the_sign_in_and_then_has_the_tools(ledger):
    vault = Vault()
    model = ScriptedProvider(tool_call("connect_crm"), tool_call("total_of_ann"), "Done.")
    with (
        served(vault, toolsets=[ciel.Toolset("crm", discover=discover)]) as toolbox,
        hosted(mcp_app(toolbox)) as url,
    ):
        remote = mcp_toolset("far", url=url, headers={"Authorization": f"Bearer {TOKENS['ann']}"})
        with ciel.Agent(provider=model, toolsets=[remote], plugins=[ledger]) as agent:
            waiting = agent.run("Add them up.")
            assert waiting.status == "waiting"
            assert "sign in" in waiting.tool_results[0].text
            vault.users.add("ann")
            done = agent.resume(waiting.run_id)
    assert (done.status, done.tool_results[-1].data) == ("done", "7")


@pytest.mark.parametrize("mode", PROTOCOLS.values())
async def test_each_user_gets_their_own_tools_and_descriptions(mode):
    def describe(tools):
        return " ".join(tool.name for tool in tools)

    index = Tool(ToolSpec("index", "", {"type": "object"}), lambda _: "", describe=describe)
    crm = ciel.Toolset("crm", discover=discover)
    with (
        served(Vault("ann", "bob"), tools=[index], toolsets=[crm]) as toolbox,
        hosted(mcp_app(toolbox)) as url,
    ):
        for user, other in [("ann", "bob"), ("bob", "ann")]:
            async with connected(url, TOKENS[user], mode) as client:
                listed = await client.list_tools()
                own = await client.call_tool(f"total_of_{user}", {})
                foreign = await client.call_tool(f"total_of_{other}", {})
            descriptions = {tool.name: tool.description for tool in listed.tools}
            assert descriptions == {"index": f"total_of_{user}", f"total_of_{user}": ""}
            assert (listed.ttl_ms, listed.cache_scope) == (0, "private")
            assert own.structured_content == {"result": 7}
            assert foreign.meta["ciel/error_kind"] == "unknown_tool"


async def test_under_the_guard_only_known_targets_pass():
    sent = []

    @ciel.tool(targets=["to"])
    def send(to: str, text: str) -> None:
        sent.append(to)

    guard = {"guard": {"known": ["*@acme.example"]}}
    with served(config=guard, tools=[send]) as toolbox, hosted(mcp_app(toolbox)) as url:
        async with connected(url, TOKENS["ann"]) as client:
            for to in ("bob@acme.example", "eve@other.example"):
                result = await client.call_tool("send", {"to": to, "text": f"Write to {to}."})
    assert sent == ["bob@acme.example"]
    assert result.meta["ciel/error_kind"] == "denied"
