"""What the host decides: the choice of tools, fixed values, credentials and the guard."""

import json
import sys

import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_openapi import openapi_toolset
from support import run
from support_openapi import (
    FORM,
    TEXT,
    arguments_of,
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

REPOS = document(
    {
        "/repos/{owner}": {
            "get": {"operationId": "repos/list", "tags": ["Repo"]},
            "delete": {"operationId": "repos/delete", "tags": ["Repo"]},
        },
        "/me": {"get": {"operationId": "me", "tags": ["user"]}},
    }
)


@pytest.mark.parametrize(
    ("keys", "names", "fault"),
    [
        ({"tags": ["repo"], "exclude": ["*delete"]}, {"repos_list"}, ""),
        ({"tags": ["user"], "tools": ["repos/list"], "prefix": "g_"}, {"g_me", "g_repos_list"}, ""),
        ({"tools": []}, set(), ""),
        ({"tools": ["me", "repos_lost"]}, {"me"}, "Did you mean 'repos_list'?"),
        ({"tags": ["users"]}, set(), "Did you mean 'user'?"),
        ({"exclude": ["repos_delet"]}, set(), "Did you mean 'repos_delete'?"),
        ({"fixed": {"ownr": "acme"}}, set(), "Did you mean 'owner'?"),
        ({"fixed": {"x-key": "a"}}, set(), "belongs in headers. No tool is offered until"),
        ({"fixed": {"owner": "acme"}, "tags": ["user"], "exclude": ["repos/delete"]}, {"me"}, ""),
        ({"tags": list("abcdef"), "tools": list("ghijkl")}, set(), "2 more of the names"),
    ],
)
def test_choosing_tools(offer, keys, names, fault):
    shop = offer(REPOS, **keys)
    assert set(tools_of(shop)) == names
    assert fault in fault_of(shop) if fault else not fault_of(shop)


def test_a_config_file_with_fixed_values_and_headers_for_each_tenant(open_toolbox, api, tmp_path):
    (tmp_path / "git.json").write_text(json.dumps(REPOS))
    (tmp_path / "ciel.toml").write_text(f"""
        toolsets = ["git"]
        [openapi.git]
        spec = "git.json"
        base_url = "{api.url}/{{tenant_id}}"
        headers = {{ Authorization = "token the-common-one" }}
        approve_writes = true
        [tenants.acme.settings.git]
        fixed = {{ owner = "{{tenant_id}}-inc" }}
        [tenants.globex.settings.git]
        fixed = {{ owner = "globex-inc" }}
        headers = {{ authorization = "token {{tenant_id}}-has-its-own" }}
        [tenants.free]
    """)
    toolbox = open_toolbox(config=tmp_path / "ciel.toml")
    acme, globex, free = (Caller(toolbox, name) for name in ("acme", "globex", "free"))
    for caller, token in ((acme, "the-common-one"), (globex, "globex-has-its-own")):
        api.add(f"/{caller.tenant_id}/repos/{caller.tenant_id}-inc", token.encode())
        assert caller.ok("repos_list")["body"] == "[secret]"
        assert api.last.headers["authorization"] == f"token {token}"
    assert is_refused(acme, "repos_list", owner="globex-inc")
    assert arguments_of(free, "repos_list") == {"owner"}
    assert tools_of(acme)["repos_list"] is tools_of(globex)["repos_list"]
    assert acme.result("repos_delete").error_kind == "denied"
    assert {tool.serial for tool in tools_of(acme).values()} == {"openapi:git"}


@pytest.mark.parametrize("media_type", ["application/json", FORM, "multipart/form-data"])
def test_the_model_cannot_override_a_fixed_value(offer, api, media_type):
    schema = record(["owner"], owner=TEXT, more={}) | {"additionalProperties": True}
    whole = {"name": "q", "in": "querystring", "content": {FORM: {"schema": {}}}}
    parameters = [parameter("owner"), parameter("filter"), parameter("page"), whole]
    content = body(schema, media_type, encoding={"more": {"explode": True}})
    shop = offer(
        one(method="post", parameters=parameters, requestBody=content), fixed={"Owner": "acme"}
    )
    for key in ("owner", "OWNER", "owner[]", "owner.id", " owner"):
        assert is_refused(shop, **{key: "x"})
        assert is_refused(shop, filter={key: "x"})
        assert is_refused(shop, q=f"{key}=x")
        assert media_type == "application/json" or is_refused(shop, more={key: "x"})
    assert is_refused(shop, filter={"page": 2})
    assert api.requests == []
    shop.ok("op", filter={"state": "open"}, other="y")
    assert api.last.path == "/x?owner=acme&state=open"
    assert b"acme" in api.last.body
    assert b"other" in api.last.body


def test_a_fixed_value_holds_against_an_object_in_brackets(offer):
    parameters = [parameter("filter[owner]"), parameter("filter", style="deepObject")]
    shop = offer(one(parameters=parameters), fixed={"filter[owner]": "acme"})
    assert is_refused(shop, filter={"owner": "x"})
    assert not is_refused(shop, filter={"state": "x"})


def test_a_fixed_value_holds_in_a_body_without_described_fields(offer):
    spec = one("/{owner}", "patch", requestBody=body({}))
    shop = offer(spec, fixed={"owner": "acme"})
    assert is_refused(shop, body={"Owner": "x"})
    assert is_refused(shop, body=[{"owner": "x"}])
    assert not is_refused(shop, body={"owner": "acme"})


def test_a_fixed_credential_is_masked_but_not_the_key_of_a_project(offer, api):
    fixed = {"projectKey": "PLATFORM", "signing_key": "hush-hush", "repo_key": "0a1b2c3d4e5f6a7b"}
    shop = offer(one(parameters=list(map(parameter, fixed))), fixed=fixed)
    api.add("/x", " ".join(fixed.values()).encode())
    assert shop.ok("op")["body"] == "PLATFORM [secret] [secret]"


def test_security_parameters_are_never_shown(offer, api):
    security = {"key": {"type": "apiKey", "in": "query", "name": "appid"}}
    parameters = [parameter("appid", required=True), parameter("token", "header"), parameter("q")]
    spec = one(parameters=parameters, security=security)
    assert arguments_of(offer(spec)) == {"q"}
    assert is_refused(offer(spec), q={"appid": "x"})
    api.add("/x", lambda request: request.path.encode())
    assert (
        offer(one(security=security), fixed={"appid": "abc123"}).ok("op")["body"]
        == "/x?appid=[secret]"
    )
    assert api.last.path == "/x?appid=abc123"


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        ({"spec": "gone.json"}, "openapi.git.spec: there is no file"),
        ({"base_url": "git.example.com"}, "base_url: give a URL"),
        ({"base_url": "https://ana:s3cret@example.com"}, "user name or password"),
        ({"spec": "https://example.com/{tenant_id}.json"}, "is not filled in here"),
        ({"proxy": "s3cret"}, "proxy: give a URL"),
        ({"tag": []}, "Did you mean 'tags'"),
        ({"headers": {"X": "s3cret\nb"}}, "one line of ASCII"),
        ({"headers": {"Authorization": "s3cret"}, "connection": "git"}, "not both"),
    ],
)
def test_a_mistake_in_the_config_raises_at_once(table, problem):
    table = {"spec": REPOS, "base_url": "https://example.com"} | table
    with pytest.raises(ciel.ConfigError, match=problem) as raised:
        ciel.Toolbox(config={"openapi": {"git": table}})
    assert "s3cret" not in str(raised.value)
    with pytest.raises(ciel.DefinitionError):
        openapi_toolset("git", **table)


def test_the_operators_url_is_fetched_once_with_headers_only_at_home(offer, api, other_api):
    for server, expected in ((api, "the-key"), (other_api, None)):
        shop = offer(server.add_json("/api.json", REPOS), headers={"X-Key": "the-key"})
        assert all(tools_of(Caller(shop.toolbox, tenant)) for tenant in ("a", "b"))
        assert [request.headers["x-key"] for request in server.requests] == [expected]


@pytest.mark.parametrize(
    ("method", "path", "schema", "targets"),
    [
        ("get", "/{id}", record(email=TEXT), ()),
        ("get", "/", record(imageUrl=TEXT), ("imageUrl",)),
        (
            "post",
            "/{repo}",
            record(text=TEXT, CcEmails=TEXT, is_user={"type": "boolean"}),
            ("repo", "CcEmails"),
        ),
        ("post", "/", record(lines={"type": "array", "items": record(iban=TEXT)}), ("lines.iban",)),
        ("get", "/", record(source={"format": "uri"}), ("source",)),
        ("post", "/", record(charge={"description": "The identifier of a charge."}), ("charge",)),
        ("post", "/", record(text=TEXT), None),
        ("post", "/{id}", {"type": "object"}, None),
        ("post", "/{id}", record(a=TEXT) | {"additionalProperties": True}, None),
        ("post", "/{id}", record(tree=ref("Tree")), None),
    ],
)
def test_targets(offer, method, path, schema, targets):
    schemas = {"Tree": record(to=TEXT, next=ref("Tree"))}
    shop = offer(one(path, method, schemas=schemas, requestBody=body(schema)))
    assert tools_of(shop)["op"].targets == targets


def test_the_guard_stops_a_write_to_a_target_that_the_user_did_not_name(api):
    toolset = openapi_toolset("git", spec=REPOS, base_url=api.url)
    calls = [tool_call("repos_delete", owner=owner) for owner in ("acme", "globex")]
    model = ScriptedProvider(calls, "Done.")
    with ciel.Agent(provider=model, toolsets=[toolset], config={"guard": {}}) as agent:
        agent.run("Delete the repositories of acme.")
    assert [request.path for request in api.requests] == ["/repos/acme"]


@pytest.mark.slow
def test_an_unused_toolset_imports_no_client_and_no_parser():
    code = """if True:
        import sys, ciel
        ciel.Toolbox(config={"openapi": {"a": {"spec": {}, "base_url": "https://example.com"}}})
        assert not {"httpx2", "yaml", "jsonschema_rs"} & set(sys.modules)
    """
    run(sys.executable, "-c", code)
