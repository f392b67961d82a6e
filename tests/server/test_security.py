"""Authentication, the guards against other sites, and the limits."""

import asyncio
import html.parser
import select
import socket
import subprocess
import sys

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

import ciel
import ciel_server
from ciel.testing import ScriptedProvider
from ciel_server._markdown import render
from support_server import PATIENCE, SECRET, Person, agent_in, http_client, plan, refund_of
from support_waiting import until

MESSAGES = "/api/sessions/s/messages"


def operations(desk):
    for path, methods in desk.ana.get("/api/openapi.json")["paths"].items():
        for method, operation in methods.items():
            yield method.upper(), path.replace("{", "").replace("}", ""), operation


def test_every_route_but_four_needs_a_caller(desk):
    is_open = set()
    for method, path, _ in operations(desk):
        response = desk.http.request(
            method, desk.url + path, json={"token": "a:b:c"} if path == "/api/sign-in" else {}
        )
        desk.http.cookies.clear()
        if response.status_code != 401:
            is_open.add(path)
    assert is_open == {"/health", "/sign-in", "/api/sign-in", "/api/sign-out"}


@pytest.mark.parametrize("header", ["Bearer wrong", "Basic YTpi", "Bearer", "Bearer a:b:c d"])
def test_a_bad_credential_is_refused(desk, header):
    response = desk.ana.request("GET", "/api/me", headers={"Authorization": header})
    assert (response.status_code, response.headers["www-authenticate"][:6]) == (401, "Bearer")


def test_the_tokens_of_mcp_are_accepted_with_their_roles(open_desk):
    token = {"token": "0123456789abcdef", "tenant": "acme", "user": "mia", "roles": ["manager"]}
    desk = open_desk(mcp={"tokens": [token]}, tenants={"acme": {}})
    me = Person(desk.http, desk.url, token["token"]).get("/api/me")
    assert (me["user"], me["roles"], me["is_approver"]) == ("mia", ["manager"], True)
    desk.outsider.get("/api/runs", 403)  # Its tenant is not declared.


def test_an_authenticator_that_fails_lets_nobody_in(open_desk, monkeypatch, caplog):
    async def authenticate(request):
        match request.headers["x-case"]:
            case "raises":
                raise RuntimeError(SECRET)
            case "refuses":
                raise HTTPException(403, SECRET)
            case "hangs":
                await asyncio.sleep(60)
        return True

    monkeypatch.setattr("ciel_server._http.authentication.HOST_SECONDS", 0.05)
    desk = open_desk(app={"authenticate": authenticate})
    for case, status in {"raises": 503, "refuses": 401, "hangs": 503, "no caller": 503}.items():
        response = desk.ana.request("GET", "/api/me", headers={"x-case": case})
        assert response.status_code == status
        assert SECRET not in response.text + caplog.text
    desk.ana.post("/api/sign-in", 404, token="acme:ana:")


def test_an_app_needs_a_ledger_and_a_way_to_sign_in(tmp_path):
    with pytest.raises(ciel.ConfigError, match="ledger"):
        ciel_server.app(ciel.Agent(provider=ScriptedProvider()), authenticate=lambda _: None)
    config = {"ledger": {"url": f"sqlite:///{tmp_path}/ciel.db"}}
    with pytest.raises(ciel.ConfigError, match="authenticate="):
        ciel_server.app(ciel.Agent(provider=ScriptedProvider(), config=config))


@pytest.mark.parametrize(
    ("table", "named"),
    [
        ({"approvers": {"refund": "manager"}}, "refund"),
        ({"aprovers": {}}, "approvers"),
        ({"allowed_hosts": ["https://desk.test"]}, "no scheme"),
        ({"allowed_origins": ["*"]}, "an origin is"),
        ({"limits": {"streams_per_caller": 0}}, "streams_per_caller"),
    ],
)
def test_a_mistake_in_the_config_is_named(tmp_path, table, named):
    with pytest.raises(ciel.ConfigError, match=named):
        agent_in(tmp_path, server=table)


def test_a_link_signs_in_with_a_cookie_that_scripts_and_other_sites_cannot_use(desk):
    with http_client() as browser:
        link = f"{desk.url}/sign-in?token={desk.manager.token}"
        for refused in (
            browser.get(f"{desk.url}/sign-in?token=wrong"),
            browser.get(link, headers={"Sec-Fetch-Site": "cross-site"}),
        ):
            assert refused.headers["location"] == "/?sign_in=failed"
            assert not browser.cookies
        response = browser.get(link)
        assert response.headers["location"] == "/"
        assert {"HttpOnly", "SameSite=lax"} <= set(response.headers["set-cookie"].split("; "))
        assert browser.get(f"{desk.url}/api/me").json()["user"] == "mia"
        browser.post(f"{desk.url}/api/sign-out", json={})
        assert browser.get(f"{desk.url}/api/me").status_code == 401
        behind_tls = browser.get(link, headers={"X-Forwarded-Proto": "https"})
        assert "Secure" in behind_tls.headers["set-cookie"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Host": "evil.test"}, 400),
        ({"Host": "localhost.evil.test"}, 400),
        ({"Host": "localhost/@evil.test"}, 400),
    ],
)
def test_another_site_cannot_write(desk, headers, status):
    _, approval = desk.ana.ask(refund_of())
    path = f"/api/approvals/{approval}"
    response = desk.manager.request("POST", f"{path}/approve", headers=headers, json={})
    assert response.status_code == status
    assert desk.manager.get(path)["status"] == "pending"
    own = {"Origin": desk.url}
    assert desk.manager.request("POST", f"{path}/deny", headers=own, json={}).status_code == 200


def test_the_config_admits_hosts_and_origins(open_desk):
    desk = open_desk(
        server={"allowed_hosts": ["*.desk.test"], "allowed_origins": ["http://app.test:*"]}
    )

    def me(**headers):
        return desk.ana.request("GET", "/api/me", headers=headers)

    assert [me(Host=h).status_code for h in ("eu.desk.test:8443", "desk.test.evil")] == [200, 400]
    assert me(Origin="http://app.test:3000").headers["access-control-allow-origin"]
    assert me(Origin="http://app.test:3000.evil").status_code == 403
    asks = {"Origin": "http://app.test:3000", "Access-Control-Request-Method": "POST"}
    assert desk.http.options(f"{desk.url}/ag-ui", headers=asks).status_code == 200
    assert desk.http.get(f"{desk.url}/health", headers={"Host": "any.name"}).status_code == 200


@pytest.mark.parametrize("path", ["/", "/api/me", "/api/nothing", "/health", "/ag-ui"])
def test_every_response_has_the_security_headers(desk, path):
    headers = desk.ana.request("GET", path).headers
    policy = headers["content-security-policy"]
    assert policy.startswith("default-src 'none'")
    assert "unsafe" not in policy
    assert (headers["x-content-type-options"], headers["cache-control"]) == ("nosniff", "no-store")


def test_a_failure_of_the_server_is_a_reference_to_its_log(open_desk, monkeypatch, caplog):
    async def broken(**_):
        raise RuntimeError(SECRET)

    desk = open_desk()
    monkeypatch.setattr(desk.ledger, "aruns", broken)
    message = desk.ana.get("/api/runs", 500)["error"]["message"]
    assert SECRET not in message
    assert message.split()[-1] in caplog.text


def test_health_follows_the_ledger(open_desk):
    assert open_desk().ana.get("/health") == {"status": "ok"}
    open_desk(ledger={"url": "sqlite:////dev/null/ciel.db"}).ana.get("/health", 503)


def unfinished_post(desk, path, length):
    """A connection on which Ana has announced a body, and sends none."""
    connection = socket.create_connection(("127.0.0.1", int(desk.url.rpartition(":")[2])), PATIENCE)
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {desk.ana.token}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n".encode()
    )
    return connection


def test_a_large_body_is_refused_before_it_is_read(open_desk):
    desk = open_desk(server={"limits": {"chat_body_bytes": 1000, "attachment_bytes": 2}})
    with unfinished_post(desk, "/ag-ui", 99_999_999_999) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    as_json = {"Content-Type": "application/json"}
    assert (
        desk.ana.request("POST", MESSAGES, as_json, content=iter([b" " * 600] * 2)).status_code
        == 413
    )
    desk.ana.post(MESSAGES, 413, attachments=[{"mime_type": "image/png", "data": "AAAA"}])
    desk.ana.post("/api/sign-in", 413, token="x" * 9000)


def test_a_body_that_never_comes_is_given_up(desk, monkeypatch):
    monkeypatch.setattr("ciel_server._http.inputs.BODY_SECONDS", 0.05)
    with unfinished_post(desk, MESSAGES, 9) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 408")


def test_rates_are_limited_for_each_caller(open_desk):
    desk = open_desk(
        server={
            "limits": {"requests_per_minute": 3, "messages_per_minute": 1, "bytes_per_minute": 999}
        }
    )
    desk.ana.send("one")
    assert "1 messages" in desk.ana.post(MESSAGES, 429, text="two")["error"]["message"]
    desk.ana.get("/api/me")
    refused = desk.ana.request("GET", "/api/me")
    assert (refused.status_code, int(refused.headers["retry-after"]) > 0) == (429, True)
    assert "999 bytes" in desk.bob.post(MESSAGES, 429, text="x" * 1000)["error"]["message"]
    desk.manager.get("/api/me")


def test_open_streams_are_limited_for_each_caller_and_tenant(open_desk):
    desk = open_desk(server={"limits": {"streams_per_caller": 1, "streams_per_tenant": 2}})
    message = {
        "threadId": "s",
        "runId": "r",
        "messages": [{"id": "1", "role": "user", "content": "Hi"}],
    }
    with desk.ana.stream("/api/events"):
        desk.ana.post("/ag-ui", 429, **message)
        assert desk.ana.get("/api/runs")["items"] == []
        with desk.bob.stream("/api/events"), desk.outsider.stream("/api/events"):
            assert "tenant" in desk.manager.get("/api/events", 429)["error"]["message"]
    until(lambda: desk.ana.request("POST", "/ag-ui", json=message).status_code == 200)


def test_runs_are_limited_for_each_caller_and_tenant(open_desk):
    desk = open_desk(server={"limits": {"runs_per_caller": 1, "runs_per_tenant": 2}})
    call, release = desk.gate()
    run_id = desk.ana.send(plan(call))
    desk.ana.post(MESSAGES, 429, text="more")
    desk.bob.send(plan(call))
    desk.manager.post(MESSAGES, 429, text="more")
    assert desk.outsider.say("hi")["status"] == "done"
    release()
    desk.ana.turn(run_id, "done")
    assert desk.ana.say("more")["status"] == "done"


def test_requests_in_flight_are_limited_for_each_caller(open_desk):
    desk = open_desk(server={"limits": {"requests_per_caller": 1}})
    with unfinished_post(desk, MESSAGES, 9) as one, unfinished_post(desk, MESSAGES, 9) as other:
        (refused,), _, _ = select.select([one, other], [], [], PATIENCE)
        assert refused.recv(100).startswith(b"HTTP/1.1 429")
        desk.bob.get("/api/me")
    until(lambda: desk.ana.request("GET", "/api/me").status_code == 200)


@pytest.mark.anyio
async def test_a_client_that_stops_reading_is_dropped(tmp_path, monkeypatch):
    async def never(message=None):
        if not message or message["type"] == "http.response.body":
            await asyncio.Event().wait()
        statuses.append(message["status"])

    monkeypatch.setattr("ciel_server._http.responses.SEND_SECONDS", 0.05)
    headers, statuses = [(b"host", b"localhost"), (b"authorization", b"Bearer acme:ana:")], []
    scope = {"type": "http", "method": "GET", "path": "/api/events", "query_string": b""}
    async with agent_in(tmp_path) as agent, (app := ciel_server.app(agent)).lifespan():
        await asyncio.wait_for(app(scope | {"headers": headers}, never, never), PATIENCE)
    assert statuses == [200]


def test_others_see_neither_a_pasted_secret_nor_why_a_toolset_is_down(open_desk):
    class Keys(ciel.Settings):
        key: pydantic.SecretStr

    async def discover():
        raise RuntimeError("10.0.0.7 refused the connection")

    bank = ciel.Toolset("bank", settings=Keys, discover=discover)
    desk = open_desk(sets=[bank], settings={"bank": {"key": SECRET}})
    (fault,) = desk.auditor.get("/api/tools")["faults"]
    assert (fault["toolset"], "10.0.0.7" in fault["reason"]) == ("bank", False)
    run_id = desk.ana.send(plan(desk.gate()[0], ("look", {"order": SECRET})))
    assert SECRET not in str(desk.auditor.turn(run_id, "running"))


WORDS = ["id", "role", "user", "assistant", "content", "parts", "type", "text", "file", "source"]
WORDS += ["approval", "state", "toolCallId", "interruptId", "status", "resolved", "payload", "\x00"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(WORDS),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(WORDS), inner),
    max_leaves=8,
)
MESSAGE = st.fixed_dictionaries(
    {"id": st.just("m"), "role": st.sampled_from(["user", "assistant"])},
    optional={"content": JSON, "parts": JSON, "toolCallId": JSON},
)


def test_no_body_is_an_internal_error(desk):
    @settings(max_examples=60)
    @given(st.sampled_from(["/ag-ui", "/ai-sdk"]), MESSAGE | JSON, st.none() | JSON)
    def check(path, message, resume):
        body = {"id": "s", "threadId": "s", "runId": "r", "messages": [message], "resume": resume}
        response = desk.ana.request("POST", path, json=body)
        assert response.status_code < 500
        assert "internal error" not in response.text

    check()
    for broken in (b"{", b"[" * 5000, b'{"text": "\\ud800"}', b'{"text": NaN}', b"\xff"):
        sent = desk.ana.request(
            "POST", MESSAGES, {"Content-Type": "application/json"}, content=broken
        )
        assert sent.status_code == 400


class Elements(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.found = []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.found.append((tag, dict(attributes)))


PIECES = ["![a](", "[a](", ")", "http://x.test/?q=1", "javascript:alert(1)", "data:text/html,x"]
PIECES += [
    "//x.test",
    "<img src=x>",
    "<script>",
    '"',
    " onclick=x ",
    "<",
    ">",
    "\n",
    "```",
    "&#106;",
]
PIECES += ["|a|b|\n|:-|-:|\n", "[r]: ", "![r]", "# ", "*", "\\"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_markdown_can_run_nothing_and_load_nothing(text):
    for tag, attributes in Elements(render(text)).found:
        assert tag not in ("img", "script", "iframe", "style", "link", "svg")
        assert attributes.keys() <= {"href", "target", "rel", "class", "tabindex", "start"}
        assert attributes.get("href", "http:").startswith(("http:", "https:", "mailto:"))


def test_a_remote_image_becomes_a_link_that_shows_its_host(desk):
    page = desk.ana.say("![logo](https://evil.test/?secret=1)")["parts"][0]["html"]
    assert [tag for tag, _ in Elements(page).found] == ["p", "a", "span"]
    assert "(evil.test)" in page


@pytest.mark.slow
def test_a_config_with_a_server_table_loads_no_web_framework():
    code = "import sys, ciel; ciel.Toolbox(config={'server': {}}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "ciel_server._settings" in loaded
    assert not {"starlette", "uvicorn", "ag_ui", "jinja2", "sqlalchemy"}.intersection(loaded)
