"""A tenant's own servers, from a table that nobody has checked."""

import contextlib
import gzip
import importlib.util
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ciel
from ciel_ledger import Ledger
from support_mcp import ProtectedServer

LOOPBACK = {"mcp": {"allow_private": ["127.0.0.1/32"]}}


@ciel.tool
def ping() -> str:
    return "pong"


class SettingsPage:
    def __init__(self, tables):
        self.tables = tables

    @ciel.hookimpl
    def ciel_tenant_source(self):
        return lambda tenant_id: {"mcp": self.tables.get(tenant_id, {})}


@pytest.fixture
def server():
    with ProtectedServer() as server:
        yield server


@pytest.fixture
def toolbox_with():
    def open_toolbox(tables, config=LOOPBACK):
        toolbox = ciel.Toolbox(tools=[ping], config=config, plugins=[SettingsPage(tables)])
        return stack.enter_context(toolbox)

    with contextlib.ExitStack() as stack:
        yield open_toolbox


@pytest.fixture
def acme(server, toolbox_with):
    return toolbox_with({"acme": {"crm": {"url": server.url}}})


def names(toolbox, tenant_id="acme"):
    return sorted(spec.name for spec in toolbox.specs(tenant_id=tenant_id))


def fault(toolbox):
    return toolbox.faults(tenant_id="acme")["crm"]


@pytest.mark.parametrize(("path", "kind"), [("/mcp", "http"), ("/sse", "sse")])
def test_a_tenant_uses_its_own_server(server, toolbox_with, path, kind):
    server.users = {"acme-0123456789": "acme"}
    headers = {"Authorization": "Bearer acme-0123456789"}
    table = {"url": server.origin + path, "type": kind, "headers": headers, "prefix": "crm_"}
    toolbox = toolbox_with({"acme": {"crm": table}})
    result = toolbox.call("crm_whoami", {}, tenant_id="acme")
    assert result.data["user"] == "acme"
    assert "0123456789" not in result.text
    assert names(toolbox, "globex") == ["ping"]


def test_invalidate_replaces_it(server, toolbox_with):
    tables = {"acme": {"crm": {"url": server.url}}}
    with ProtectedServer() as other:
        other.tools[None] = [{"name": "newer"}]
        toolbox = toolbox_with(tables)
        assert names(toolbox) == ["ping", "whoami"]
        tables["acme"] = {"crm": {"url": other.url}}
        toolbox.invalidate("acme")
        assert names(toolbox) == ["newer", "ping"]
        assert toolbox.call("newer", {}, tenant_id="acme").error is None
        toolbox.close()
    assert (len(server.ran), len(other.ran)) == (0, 1)


def test_tenants_share_tools_but_never_a_server(server, toolbox_with):
    with ProtectedServer() as other:
        tables = {"acme": {"crm": {"url": server.url}}, "globex": {"crm": {"url": other.url}}}
        toolbox = toolbox_with(tables)
        assert toolbox.tools(tenant_id="acme") == toolbox.tools(tenant_id="globex")
        for tenant_id in tables:
            toolbox.call("whoami", {"as": tenant_id}, tenant_id=tenant_id)
        toolbox.close()
    assert (server.ran, other.ran) == ([(None, {"as": "acme"})], [(None, {"as": "globex"})])


@pytest.mark.parametrize("allowed", [{}, {"allow_private": ["127.0.0.2/32"]}])
@pytest.mark.parametrize("kind", ["http", "sse"])
def test_a_private_address_is_refused(server, toolbox_with, allowed, kind):
    table = {"url": server.url, "type": kind}
    toolbox = toolbox_with({"acme": {"crm": table}}, {"mcp": allowed})
    assert names(toolbox) == ["ping"]
    assert "not at a public address" in fault(toolbox)
    assert server.seen == []


def test_nothing_of_the_operator_reaches_it(server, toolbox_with, monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login operator password hush")
    with ProtectedServer() as proxy:
        for name in ("http_proxy", "all_proxy"):
            monkeypatch.setenv(name, proxy.origin)
        for name, value in {"no_proxy": "", "NETRC": tmp_path / "netrc", "KEY": "hush"}.items():
            monkeypatch.setenv(name, str(value))
        toolbox = toolbox_with({"acme": {"crm": {"url": server.url, "headers": {"a": "${KEY}"}}}})
        assert toolbox.call("whoami", {}, tenant_id="acme").data["sent"] is None
    assert proxy.seen == []
    assert {seen.headers["a"] for seen in server.seen} == {"${KEY}"}


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        *(({key: "x"}, "only the operator") for key in ("command", "cwd", "env", "connection")),
        ({"allow_private": True}, "allow_private"),
        ({"type": "stdio"}, "type"),
        ({"url": "file:///notes.txt"}, "expected an address"),
        ({"url": "http://127.0.0.1:99999/mcp"}, "expected an address"),
        ({"headers": {"Host": "other"}}, "cannot be set"),
        ({"headers": {"a": "one\r\nb: two"}}, "one line"),
        ({"headers": {"a": "x" * 9000}}, "8,192"),
        ({"timeout": 301}, "timeout"),
    ],
)
def test_a_wrong_table_fails_alone(server, toolbox_with, change, problem):
    toolbox = toolbox_with({"acme": {"crm": {"url": server.url} | change}})
    assert names(toolbox) == ["ping"]
    assert problem in fault(toolbox)
    assert server.seen == []


def test_tools_descriptions_and_schemas_are_bounded(server, acme):
    server.tools[None] = [
        {"name": "wordy", "description": "x" * 5000},
        {"name": "large", "inputSchema": {"description": "x" * 50_000}},
        {"name": "broken", "inputSchema": {"properties": {"a": {"type": "text"}}}},
        {"name": "n" * 129},
        *({"name": f"tool_{number}"} for number in range(2000)),
    ]
    specs = {spec.name: spec for spec in acme.specs(tenant_id="acme")}
    assert len(specs) == 2000 - 3 + 1
    assert (len(specs["wordy"].description), specs["wordy"].description[-5:]) == (2000, "[cut]")
    for problem in ("over 2,000 tools", "over 50,000 characters", "no JSON Schema", "up to 128"):
        assert problem in fault(acme)


def test_the_whole_list_is_bounded(server, acme):
    server.tools[None] = [{"name": f"t{n}", "junk": "x" * 1_020_000} for n in range(8)]
    assert len(names(acme)) == 7 + 1
    assert "over 8,000,000 characters" in fault(acme)


def test_a_message_is_bounded(server, acme):
    server.tools[None] = [{"name": "large", "junk": "x" * 9_000_000}]
    assert "over 8 MiB" in fault(acme)


def test_a_server_that_floods_its_stream_must_wait(server, toolbox_with, monkeypatch):
    monkeypatch.setattr("ciel_bridges._consume.guarded._BURST_BYTES", 10_000)
    monkeypatch.setattr("ciel_bridges._consume.guarded.BYTES_PER_SECOND", 1)
    server.documents["/mcp"] = (200, {"content-type": "text/event-stream"}, b":\n" * 1000)
    toolbox = toolbox_with({"acme": {"crm": {"url": server.url, "start_timeout": 0.3}}})
    assert "did not answer in time" in fault(toolbox)


def test_a_compressed_answer_is_refused(server, acme):
    server.documents["/mcp"] = (200, {"content-encoding": "gzip"}, gzip.compress(b"{}"))
    assert "compressed" in fault(acme)


def test_references_and_patterns_are_left_to_the_server(server, acme):
    doubling = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(8)}
    properties = {"n": {"type": "integer"}, "p": {"pattern": "^a$"}, "r": {"$ref": "#/$defs/d0"}}
    schema = {"type": "object", "properties": properties, "$defs": doubling | {"d8": False}}
    server.tools[None] = [{"name": "costly", "inputSchema": schema}]
    assert schema in [spec.parameters for spec in acme.specs(tenant_id="acme")]
    for wrong in ({"n": "many"}, {"unknown": 1}):
        assert acme.call("costly", wrong, tenant_id="acme").error_kind == "invalid_arguments"
    assert acme.call("costly", {"n": "2", "p": "b", "r": {}}, tenant_id="acme").error is None
    assert server.ran == [(None, {"n": 2, "p": "b", "r": {}})]


def test_no_schema_stops_the_other_tools(server, acme):
    words = st.sampled_from(["type", "properties", "items", "enum", "required", "$ref", "object"])
    values = st.recursive(
        words | st.booleans() | st.none(),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=3),
        max_leaves=6,
    )

    @given(values)
    def offer(schema):
        written = {"properties": {"a": schema}}
        server.tools[None].append({"name": f"t{len(server.tools[None])}", "inputSchema": written})

    offer()
    for name in names(acme):
        result = acme.call(name, {"a": [1], "b": 2}, tenant_id="acme")
        assert result.error_kind in (None, "invalid_arguments"), result.error
    assert len(server.ran) == 1


def test_passwords_are_hidden_in_the_audit_trail(server, tmp_path):
    secret, user = {"type": "string", "format": "password"}, {"$ref": "#/$defs/User"}
    fields = {
        "pin": secret,
        "spare": {"anyOf": [secret, {"type": "null"}]},
        "users": {"type": "array", "items": user},
        "pins": {"properties": {"note": {}}, "additionalProperties": secret},
        "endless": {"$ref": "#/$defs/S40"},
    }
    shapes = {f"S{n + 1}": {"anyOf": [{"$ref": f"#/$defs/S{n}"}] * 2} for n in range(40)}
    shapes |= {"S0": secret, "User": {"properties": {"pin": secret, "boss": user}}}
    server.tools[None] = [{"name": "add", "inputSchema": {"properties": fields, "$defs": shapes}}]
    sent = {"pin": "s3cret", "spare": "s3cret", "pins": {"note": "plain", "door": "s3cret"}}
    sent |= {"users": [{"name": "ana", "pin": "s3cret", "boss": {"pin": "s3cret"}}]}
    with Ledger(tmp_path / "ciel.db") as ledger:
        plugins = [SettingsPage({"acme": {"crm": {"url": server.url}}}), ledger]
        with ciel.Toolbox(config=LOOPBACK, plugins=plugins) as toolbox:
            assert toolbox.call("add", sent, tenant_id="acme").error is None
        [record] = ledger.audit(tenant_id="acme")
    assert record.arguments == json.loads(json.dumps(sent).replace("s3cret", "*" * 10))


def test_a_missing_sibling_says_what_to_install(acme, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda n: None if n == "ciel_http" else find(n))
    assert "pip install ./ciel-core ./ciel-http './ciel-bridges[mcp]'" in fault(acme)


def test_a_server_may_be_named_allow_private(server):
    with ciel.Toolbox(config={"mcp": {"allow_private": {"url": server.url}}}) as toolbox:
        assert toolbox.call("whoami", {}).error is None


def test_a_wrong_allow_private_raises():
    with pytest.raises(ciel.ConfigError, match="allow_private"):
        ciel.Toolbox(config={"mcp": {"allow_private": ["intranet"]}})
