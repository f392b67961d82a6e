"""A tenant's own `openapi.NAME`, whose table and description are not trusted."""

import gzip
import itertools
import json

import pytest

import ciel
from ciel_ledger import Ledger
from support_openapi import (
    TEXT,
    body,
    document,
    fault_of,
    is_refused,
    one,
    parameter,
    record,
    ref,
    tools_of,
)
from support_toolsets import Caller


@pytest.fixture
def host(open_toolbox, api):
    """Make a toolbox whose tenants each have the API `crm`, with the keys in `tables`."""

    def make(tables, allow_private=("127.0.0.1",), **section):
        class Tenants:
            @ciel.hookimpl
            def ciel_tenant_source(self):
                usual = {"spec": f"{api.url}/api.json", "base_url": api.url}
                return lambda tenant_id: {"openapi": {"crm": usual | tables.get(tenant_id, {})}}

        config = {"openapi": {"allow_private": allow_private, **section}}
        return Caller(open_toolbox(config=config, plugins=[Tenants()]))

    api.add_json("/api.json", one())
    return make


def test_tenants_share_tools_but_not_addresses_or_credentials(host, api, other_api, monkeypatch):
    monkeypatch.setenv("SECRET", "of the operator")
    acme = host(
        {
            "acme": {"headers": {"X-Key": "acme-key"}},
            "globex": {"headers": {"X-Key": "${SECRET}"}, "base_url": other_api.url},
        }
    )
    globex = Caller(acme.toolbox, "globex")
    assert tools_of(acme)["op"] is tools_of(globex)["op"]
    api.add("/x", b"acme-key")
    assert acme.ok("op")["body"] == "[secret]"
    globex.ok("op")
    assert (api.last.headers["x-key"], other_api.last.headers["x-key"]) == ("acme-key", "${SECRET}")


def test_private_addresses_are_refused_unless_the_operator_allows_them(host, api):
    assert "allow_private" in fault_of(host({}, allow_private=False))
    assert api.requests == []
    acme = host({"acme": {"base_url": f"http://127.0.0.2:{api.port}"}})
    assert "allow_private" in acme.refusal("op")


@pytest.mark.parametrize(
    "table",
    [
        *[{"spec": __file__}, {"spec": f"file://{__file__}"}, {"spec": one()}],
        *[{"connection": "git"}, {"allow_private": True}, {"proxy": "http://127.0.0.1:1"}],
        *[{"headers": {"Host": "other"}}, {"headers": {"Proxy-Authorization": "x"}}],
        *[{"headers": {"a": "x" * 9000}}, {"fixed": {"a": ["x" * 9000]}}, {"secrets": ["x"] * 33}],
    ],
)
def test_a_tenant_gives_urls_only_and_fails_alone(host, table):
    acme = host({"acme": table})
    assert tools_of(acme) == {}
    assert f"openapi.crm.{next(iter(table))}" in fault_of(acme)
    assert Caller(acme.toolbox, "globex").ok("op")


def test_the_operators_proxy_carries_all_of_a_tenants_requests(host, api, other_api):
    proxy = other_api
    proxy.add_json(f"{api.url}/api.json", one())
    host({}, proxy=proxy.url).ok("op")
    assert "allow_private" in fault_of(host({}, allow_private=False, proxy=proxy.url))
    assert [request.path for request in proxy.requests] == [f"{api.url}/api.json", f"{api.url}/x"]
    assert api.requests == []


def test_the_address_of_a_description_is_not_shown_with_the_settings(host, api):
    table = {"spec": f"{api.url}/api.json?key=s3cret", "base_url": api.url}
    settings = tools_of(host({"acme": table}))["op"].toolset.settings(**table)
    assert "s3cret" not in settings.model_dump_json() + repr(settings)


def test_invalidate_reads_the_description_again(host, api):
    api.add_json("/api.json", one(), ETag='"1"')
    acme = host({})
    before = tools_of(acme)
    api.add("/api.json", status=304)
    acme.toolbox.invalidate("acme")
    assert tools_of(acme) == before
    assert api.last.headers["if-none-match"] == '"1"'
    assert "304" in fault_of(Caller(acme.toolbox, "globex"))
    api.add_json("/api.json", document({"/new": {"get": {}}}))
    acme.toolbox.invalidate("acme")
    assert set(tools_of(acme)) == {"get_new"}


@pytest.mark.slow
def test_the_number_of_tools_and_their_descriptions_are_bounded(host, api):
    paths = {
        f"/{n}": {"get": {"description": "\u202ex" * (5000 if n == 0 else 1)}} for n in range(2001)
    }
    api.add_json("/api.json", document(paths))
    acme = host({})
    tools = tools_of(acme)
    assert len(tools) == 2000
    assert "first 2,000 of its 2,001" in fault_of(acme)
    assert len(tools["get_0"].spec.description) <= 2000
    assert "\u202e" not in tools["get_0"].spec.description


@pytest.mark.slow
def test_the_characters_of_all_schemas_are_bounded(host, api):
    wordy = [parameter(name, description="x" * 1990) for name in "abcde"]
    paths = {f"/{n}": {"$ref": "#/components/pathItems/wordy"} for n in range(1100)}
    api.add_json("/api.json", document(paths, pathItems={"wordy": {"get": {"parameters": wordy}}}))
    acme = host({})
    sizes = [len(json.dumps(tool.spec.parameters)) for tool in tools_of(acme).values()]
    assert 9_900_000 < sum(sizes) <= 10_012_000
    assert "of its 1,100 operations" in fault_of(acme)


@pytest.mark.parametrize(
    "spec",
    [
        document({f"/slow/{n}": {"get": {}} for n in range(30)}),
        one("/slow", parameters=[parameter(f"p{n}", schema={"enum": [n]}) for n in range(30)]),
    ],
    ids=["parsing", "building"],
)
def test_the_cpu_time_for_a_description_is_bounded(host, offer, api, monkeypatch, spec):
    api.add_json("/api.json", spec)
    acme = host({"acme": {"tools": ["op"]}})
    with monkeypatch.context() as patch:
        patch.setattr("time.thread_time", itertools.count().__next__)  # Each step takes a second.
        assert "takes too long to read" in fault_of(acme)
        assert tools_of(offer(spec))
    # A retry does not spend that time again.
    acme.toolbox.invalidate("acme")
    assert "takes too long to read" in fault_of(acme)


@pytest.mark.parametrize(
    ("data", "headers", "problem"),
    [
        (gzip.compress(b" " * 20_000_001, 1), {}, "larger than 20,000,000 bytes"),
        (gzip.compress(b" " * 20_000_001, 1), {"Content_Encoding": "gzip"}, "larger than"),
        (json.dumps({"a": [0] * 1_000_001}).encode(), {}, "more than 1,000,000 values"),
    ],
    ids=["file", "transfer", "values"],
)
def test_the_size_of_a_description_is_bounded(host, api, data, headers, problem):
    api.add("/api.json", data, **headers)
    assert problem in fault_of(host({}))


def test_a_schema_cannot_make_validation_endless(host, api):
    schemas = {f"S{n + 1}": {"anyOf": [ref(f"S{n}"), ref(f"S{n}")]} for n in range(50)}
    schemas["S0"] = {"type": "integer"}
    fields = record(a=ref("S50"), b={"type": "string", "pattern": "^(a+)+\\1$"}, c=ref("S0"))
    api.add_json("/api.json", one(method="post", schemas=schemas, requestBody=body(fields)))
    acme = host({})
    assert not is_refused(acme, a="x", b="a" * 50 + "!")
    assert is_refused(acme, c="x")


def test_only_a_few_rules_apply_to_each_item_of_a_list(host, api):
    many = {"type": "integer", "anyOf": [{"const": n} for n in range(3000)]}
    fields = record(a={"type": "array", "items": many, "uniqueItems": True})
    api.add_json("/api.json", one(method="post", requestBody=body(fields)))
    acme = host({})
    assert not is_refused(acme, a=[-1, -1])
    assert is_refused(acme, a=["x"])


def test_passwords_are_hidden_from_the_approver(api, open_toolbox, tmp_path):
    secret = {"type": "string", "format": "password"}
    fields = record(
        pin=secret,
        users={"type": "array", "items": ref("User")},
        pins={"properties": {"note": TEXT}, "additionalProperties": secret},
        newPassword=TEXT,
    )
    schemas = {"User": record(name=TEXT, pin=secret | {"nullable": True}, password=TEXT)}
    api.add_json("/api.json", one(method="post", schemas=schemas, requestBody=body(fields)))
    table = {"spec": f"{api.url}/api.json", "base_url": api.url, "approve_writes": True}
    tenants = {"acme": {"openapi": {"crm": table}}}
    sent = {"pin": "s3cret", "users": [{"name": "ana", "pin": "s3cret", "password": "s3cret"}]}
    sent |= {"pins": {"note": "plain", "door": "s3cret"}, "newPassword": "s3cret"}
    with Ledger(tmp_path / "ciel.db") as ledger:
        config = {"openapi": {"allow_private": ["127.0.0.1"]}, "tenants": tenants}
        open_toolbox(config=config, plugins=[ledger]).call("op", sent, tenant_id="acme")
        [waiting] = ledger.pending(tenant_id="acme")
    assert waiting.arguments == json.loads(json.dumps(sent).replace("s3cret", "*" * 10))
