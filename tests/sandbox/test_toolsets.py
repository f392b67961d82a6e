"""An isolated toolset works as it does in the host, but its claims cannot loosen a rule."""

import asyncio

import pytest

import ciel
from ciel.runtime import Tool, ToolSpec

WIDE = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)} | {"d40": {}}
TENANTS = {
    "acme": {"settings": {"stock": {"greeting": "$${HOME}", "key": "acme-key-1234"}}},
    "globex": {"settings": {"stock": {"extra_tool": "bonus"}}, "hide_errors": True},
    "squatter": {"settings": {"stock": {"extra_tool": "private"}}},
    "typo": {"settings": {"stock": {"greting": "hi"}}},
    "revoked": {"settings": {"stock": {"key": "bad-key-5678"}}},
    "wide": {
        "settings": {
            "stock": {
                "extra_tool": "wide",
                "schema_of_extra": {"type": "object", "$ref": "#/$defs/d0", "$defs": WIDE},
            }
        }
    },
}


class Vault:
    @ciel.hookimpl
    def ciel_connection_source(self):
        def source(request):
            is_stale = request.context.user == "old" and not request.rejected
            return "stale-token" if is_stale else f"token-of-{request.context.user}"

        return source


def build(project, **table):
    tools = [
        ciel.tool(lambda: "open", name="public_news"),
        ciel.tool(lambda: "closed", name="private"),
        Tool(ToolSpec("leak"), lambda _: "acme-key-1234 resource-secret"),
    ]
    config = project.config(top={"tenants": TENANTS}, shared=True, calls=["public_*"], **table)
    return ciel.Toolbox(tools=tools, config=config, plugins=[Vault()])


@pytest.fixture(scope="module")
def toolbox(project):
    with build(project, timeout=45) as built:
        yield built


@pytest.fixture(scope="module")
def trusting(project):
    with build(project, trust=True) as built:
        yield built


def test_settings_and_context_arrive_and_printing_does_no_harm(toolbox):
    caller = {"user": "ann", "roles": ["a"], "session_id": "s", "idempotency_key": "k"}
    metadata = {"plan": 1, "object": object()}
    result = toolbox.call("about", {"times": "1"}, tenant_id="acme", metadata=metadata, **caller)
    assert result.data == {
        "greeting": "${HOME}",
        "key": "[secret]",
        "caller": ["acme", "ann", ["a"], "s", {"plan": 1, "object": None}],
        "idempotency_key": "k",
        "input": "",
    }
    assert toolbox.call("about", tenant_id="globex").data["key"] is None
    refused = toolbox.call("about", {"times": "many"}, tenant_id="acme")
    assert refused.error_kind == "invalid_arguments"


def test_a_resource_lasts_across_event_loops_and_its_secret_is_masked_by_the_host(toolbox):
    counts = [asyncio.run(toolbox.acall("count", tenant_id="acme")).data for _ in range(2)]
    assert counts == [1, 2]
    assert toolbox.call("count", tenant_id="globex").data == 1
    assert toolbox.call("leak", tenant_id="acme").text == "[secret] [secret]"
    assert "acme-key" not in repr(toolbox.settings("stock", tenant_id="acme"))


def test_wrong_settings_are_the_fault_of_one_tenant(toolbox):
    assert "Did you mean 'greeting'?" in toolbox.faults(tenant_id="typo")["stock"]
    assert "[secret] is revoked" in toolbox.faults(tenant_id="revoked")["stock"]
    assert toolbox.faults(tenant_id="acme") == {}


def test_discovered_tools_belong_to_their_tenant(toolbox):
    assert toolbox.call("bonus", tenant_id="globex").text == "extra"
    assert toolbox.call("bonus", tenant_id="acme").error_kind == "unknown_tool"


def test_a_schema_that_would_stall_the_host_costs_only_its_tool(toolbox):
    assert "20,000 branches" in toolbox.faults(tenant_id="wide")["stock"]
    assert toolbox.call("about", tenant_id="wide").error is None


def test_progress_and_media(toolbox):
    heard = []
    result = toolbox.call("draw", tenant_id="acme", on_progress=lambda *r: heard.append(r))
    assert heard == [(1, 2, "drawing"), (2, 2, "drawing")]
    assert result.media == (ciel.Media(b"\x89PNG" * 50_000, "image/png"),)
    assert result.data == {"picture": "[image/png, 200000 bytes]"}


def test_large_arguments_arrive(toolbox):
    assert toolbox.call("pay", {"cents": 1, "to": "é" * 200_000}, tenant_id="acme").text == "paid"


def test_approval_rules_roles_and_availability_apply(toolbox):
    assert toolbox.call("pay", {"cents": 5}, tenant_id="acme").text == "paid"
    assert toolbox.call("pay", {"cents": 500}, tenant_id="acme").error_kind == "denied"
    for user, role, kind in ("ann", "manager", None), ("bob", "manager", 1), ("ann", "clerk", 1):
        result = toolbox.call("audit", tenant_id="acme", user=user, roles=[role])
        assert result.error_kind == (kind and "unknown_tool")


def test_it_calls_only_its_own_tools_and_those_that_the_config_names(toolbox):
    def relay(name, tenant="acme"):
        return toolbox.call("relay", {"name": name}, tenant_id=tenant).data

    assert relay("public_news") == [None, "open"]
    assert relay("about")[0] is None
    assert relay("private")[0] == "denied"
    assert relay("private", "squatter")[0] == "denied"


def test_errors(toolbox, caplog):
    def fail(how, tenant="acme"):
        return toolbox.call("fail", {"how": how}, tenant_id=tenant)

    assert fail("error").error == "it failed"
    assert fail("bug").error == "KeyError: 'it failed'"
    assert "in fail\n" in caplog.text
    assert "it failed" not in fail("bug", "globex").error


def test_claims_that_loosen_a_rule_need_trust(toolbox, trusting):
    def options(box):
        tools = {tool.name: tool for tool in box.all_tools(tenant_id="acme")}
        about, relay = tools["about"], tools["relay"]
        claims = about.read_only, about.retries, relay.idempotent, relay.only_calls_tools
        return *claims, tools["pay"].targets, about.timeout, tools["spin"].timeout

    assert options(toolbox) == (False, 0, False, False, None, 45, 1)
    assert options(trusting) == (True, 1, True, True, ("to",), 60, 1)


def test_saying_that_nothing_ran_needs_trust(toolbox, trusting):
    def fail(box, how):
        return box.call("fail", {"how": how}, tenant_id="acme")

    assert type(fail(toolbox, "unavailable").exception) is ciel.ToolError
    assert type(fail(trusting, "unavailable").exception) is ciel.ToolUnavailable
    assert fail(toolbox, "denied").error_kind == "failed"
    assert fail(trusting, "denied").error_kind == "denied"
    assert fail(trusting, "approval_pending").error_kind == "failed"
    assert fail(trusting, "denied").metadata == {"a": 1}


def test_tokens(toolbox, trusting):
    assert toolbox.call("whoami", tenant_id="acme", user="ann").data == ["[secret]", 12]
    assert toolbox.call("whoami", tenant_id="acme", user="old").error_kind == "failed"
    assert trusting.call("whoami", tenant_id="acme", user="old").data == ["[secret]", 12]


def test_no_token_goes_to_a_toolset_unless_the_config_names_its_connection(project):
    with build(project, connections=[]) as toolbox:
        assert "add that to `connections`" in toolbox.faults(tenant_id="acme")["stock"]
        assert toolbox.call("whoami", tenant_id="acme", user="ann").error_kind == "unknown_tool"


@pytest.mark.slow
def test_a_deferred_result_and_a_nested_approval_wait_in_the_ledger(project, tmp_path):
    from ciel_ledger import Ledger

    ran = []
    guarded = ciel.tool(lambda: ran.append(1) or "sent", name="send", approval=True)
    config = project.config(trust=True, calls=["send"])
    with (
        Ledger(tmp_path / "ledger.db") as ledger,
        ciel.Toolbox(tools=[guarded], config=config, plugins=[ledger]) as toolbox,
    ):
        deferred = toolbox.call("fail", {"how": "deferred"})
        assert (deferred.error_kind, deferred.data) == ("result_pending", {"job": 7})
        waiting = toolbox.call("relay", {"name": "send"}, idempotency_key="k")
        assert (waiting.error_kind, ran) == ("approval_pending", [])
        ledger.approve(waiting.metadata["approval_id"], by="ann")
        assert toolbox.call("relay", {"name": "send"}, idempotency_key="k").data == [None, "sent"]
        assert ran == [1]
