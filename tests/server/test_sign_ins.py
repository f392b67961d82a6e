"""Signing in to another service from a waiting call or by name, and who may do what with it."""

import contextlib
import html
import logging
from urllib.parse import parse_qsl, urlencode, urlsplit

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import ciel_server
from ciel_server._settings import Settings
from support_accounts import Accounts
from support_console import HOSTILE
from support_oauth import Provider
from support_server import agent_in, plan, running

WHOAMI = ("whoami", {})
BEARER = {"Authorization": "Bearer acme:ana:"}


@pytest.fixture(scope="module")
def accounts():
    with Provider() as provider:
        yield Accounts(provider)


def agent_with(accounts, folder, sets=(), **server):
    config = accounts.config(f"sqlite:///{folder}/ciel.db")
    config["connections"]["old wiki"] = accounts.provider.table()
    server = {"limits": {"requests_per_minute": 100_000}, **server}
    return agent_in(folder, tools=accounts.tools, sets=sets, server=server, **config)


@pytest.fixture(scope="module")
def shared_server(accounts, tmp_path_factory):
    """It is mounted in a host, as most are."""
    folder = tmp_path_factory.mktemp("desk")
    with agent_with(accounts, folder, [accounts.desk]) as agent:
        host = Starlette(routes=[Mount("/agent", ciel_server.app(agent))])
        with running(host) as url:
            yield f"{url}/agent", folder, agent


def consent(accounts, person, path, **headers):
    """Open a link and agree at the provider. Return the path that the browser is sent back to."""
    response = person.request("GET", path, headers)
    assert response.status_code == 303, response.text
    account = person.token.split(":")[1]
    return accounts.provider.consent(response.headers["location"], account).removeprefix(person.url)


def link_of(person, id):
    return person.get(f"/api/approvals/{id}")["sign_in_path"]


def connected(person):
    return [each["name"] for each in person.get("/api/connections")["items"] if each["connected"]]


def answer(person, run_id):
    return person.turn(run_id, "done")["parts"][-1]["text"]


@pytest.mark.parametrize(("tool", "result"), [("whoami", "ana"), ("introduce", "I am ana")])
def test_a_sign_in_resumes_its_run(desk, accounts, tool, result):
    run_id, id = desk.ana.ask((tool, {}))
    entry = desk.ana.get(f"/api/approvals/{id}")
    assert (entry["kind"], entry["tool"], entry["can_edit"]) == ("sign_in", "whoami", False)
    back = desk.ana.request("GET", consent(accounts, desk.ana, entry["sign_in_path"]))
    assert (back.status_code, back.headers["location"]) == (303, "/agent/connect/crm/done")
    assert "You can close this tab" in desk.ana.request("GET", "/connect/crm/done").text
    assert answer(desk.ana, run_id) == f"Result: {result}"
    assert link_of(desk.ana, id) is None
    assert (connected(desk.ana), connected(desk.bob), connected(desk.outsider)) == (["crm"], [], [])

    desk_user = {"tenant_id": desk.tenant, "user": "ana"}
    read = str([each.content for each in desk.ledger.messages("s", **desk_user)])
    shown = str([desk.ana.get(path) for path in (f"/api/runs/{run_id}", "/api/connections")])
    assert "Result:" in read
    assert "/connect" not in read
    assert not any(token in read + shown for token in accounts.provider.issued)


def test_a_sign_in_is_not_an_approval(desk, accounts):
    run_id, id = desk.ana.ask(("close_deal", {"deal": 7}))
    for action, body in [("approve", {}), ("complete", {"output": "a token"})]:
        error = desk.ana.post(f"/api/approvals/{id}/{action}", 409, **body)["error"]
        assert "waits for a sign-in" in error["message"]
    desk.ana.request("GET", consent(accounts, desk.ana, link_of(desk.ana, id)))
    first, second = desk.ana.turn(run_id, "waiting")["parts"][-1]["waits_for"]
    assert (first["status"], second["kind"], second["can_decide"]) == (
        "completed",
        "approval",
        False,
    )
    assert ("ana", 7) not in accounts.done
    desk.person("amy", "approver").post(f"/api/approvals/{second['id']}/approve")
    assert (answer(desk.ana, run_id), accounts.done[-1]) == ("Result: closed", ("ana", 7))


def test_only_the_user_who_was_asked_has_the_link_or_may_decline(desk, accounts):
    run_id, id = desk.ana.ask(WHOAMI)
    link, approver = link_of(desk.ana, id), desk.person("amy", "approver", "manager")
    for other in (desk.bob, approver, desk.auditor, desk.outsider):
        refused = other.request("GET", link)
        assert (refused.status_code, "is for another user" in refused.text) == (404, True)
        other.post(f"/api/approvals/{id}/deny", 403 if other is desk.auditor else 404)
        assert other.get("/api/approvals", can_decide=True)["items"] == []
    assert desk.http.get(desk.url + link).status_code == 401
    assert desk.ana.request("GET", link.replace("crm", "old%20wiki")).status_code == 404
    assert link_of(desk.auditor, id) is None
    page = desk.auditor.request("GET", f"/inbox/{id}").text
    assert "Waiting for ana to sign in to crm" in page
    assert "/connect/" not in page
    assert "Decline" not in page

    desk.ana.post(f"/api/approvals/{id}/deny")
    assert "did not run" in answer(desk.ana, run_id)
    assert desk.ana.request("GET", link).status_code == 404


def test_only_the_user_who_began_can_finish_and_only_once(desk, accounts):
    run_id, id = desk.ana.ask(WHOAMI)
    callback = consent(accounts, desk.ana, link_of(desk.ana, id))
    exchanged = len(accounts.provider.sent("authorization_code"))
    for other in (desk.bob, desk.auditor, desk.outsider):
        assert other.request("GET", callback).status_code == 404
        assert connected(other) == []
    assert desk.http.get(desk.url + callback).status_code == 401
    assert desk.person("").request("GET", callback).status_code == 403
    assert desk.ana.request("GET", callback.replace("crm", "old%20wiki")).status_code == 404
    assert len(accounts.provider.sent("authorization_code")) == exchanged

    # Some browsers name the provider's consent form as the origin of the redirect.
    from_form = {"Origin": accounts.provider.url, "Sec-Fetch-Site": "cross-site"}
    assert desk.ana.request("GET", callback, from_form).status_code == 303
    assert answer(desk.ana, run_id) == "Result: ana"
    assert desk.ana.request("GET", callback).status_code == 404


def test_a_providers_error_is_text_and_the_call_still_waits(desk, accounts):
    _, id = desk.ana.ask(WHOAMI)
    callback = consent(accounts, desk.ana, link_of(desk.ana, id) + "&then=chat")
    error = {"error": "access_denied", "error_description": HOSTILE}
    page = desk.ana.request("GET", f"{callback}&{urlencode(error)}")
    assert page.status_code == 400
    assert "access_denied" in page.text
    assert "<script>document" in html.unescape(page.text)
    assert "<script>document" not in page.text
    assert 'href="/agent/chat?session=s"' in page.text
    assert link_of(desk.ana, id)


def test_code_and_state_reach_no_log_and_no_referrer(desk, accounts, caplog, monkeypatch):
    # Any earlier uvicorn in this process may have silenced its access log.
    monkeypatch.setattr(logging.getLogger("uvicorn.access"), "propagate", True)
    caplog.set_level(logging.DEBUG, "uvicorn.access")
    caplog.set_level(logging.DEBUG)
    callback = consent(accounts, desk.ana, "/connect/crm")
    responses = [person.request("GET", callback) for person in (desk.bob, desk.ana, desk.ana)]
    responses.append(desk.http.get(desk.url + callback))
    assert [each.headers["referrer-policy"] for each in responses] == ["no-referrer"] * 4
    own = [each for each in caplog.records if not each.name.startswith(("httpx", "httpcore"))]
    logged = "\n".join(each.getMessage() for each in own)
    assert "/agent/connect/crm/callback" in logged
    query = dict(parse_qsl(urlsplit(callback).query))
    for text in (logged, *(each.text for each in responses)):
        assert query["code"] not in text
        assert query["state"] not in text


@pytest.mark.parametrize(
    ("then", "page"),
    [("chat", "chat?session=s"), ("inbox", "inbox/{id}"), ("//a.example", "connect/crm/done")],
)
def test_the_browser_comes_back_only_to_the_consoles_own_pages(desk, accounts, then, page):
    _, id = desk.ana.ask(WHOAMI)
    link = f"{link_of(desk.ana, id)}&then={then}"
    if then != "//a.example":
        assert html.escape(link) in desk.ana.request("GET", f"/{page.format(id=id)}").text
    back = desk.ana.request("GET", consent(accounts, desk.ana, link))
    assert back.headers["location"] == f"/agent/{page.format(id=id)}"
    assert desk.ana.request("GET", link).headers["location"] == back.headers["location"]


def test_a_user_connects_by_name_and_disconnects(desk, accounts):
    _, wiki = desk.ana.get("/api/connections")["items"]
    assert (wiki["name"], wiki["connected"], wiki["scopes"]) == ("old wiki", False, ["read"])
    desk.ana.request("GET", consent(accounts, desk.ana, wiki["sign_in_path"]))
    token = accounts.provider.issued[-2]
    desk.bob.post("/api/connections/old%20wiki/disconnect", 204)
    assert (connected(desk.ana), accounts.provider.user_of(token)) == (["old wiki"], "ana")
    desk.ana.post("/api/connections/old%20wiki/disconnect", 204)
    assert (connected(desk.ana), accounts.provider.user_of(token)) == ([], None)
    assert desk.person("").get("/api/connections")["items"] == []
    for name in ("none", "%00", "x" * 600):
        assert desk.ana.request("GET", f"/connect/{name}").status_code == 404
    desk.ana.post("/api/connections/%00/disconnect", 404)


def test_another_site_cannot_connect_a_user_without_a_click(desk, accounts):
    from_elsewhere = {"Sec-Fetch-Site": "cross-site"}
    assert desk.ana.request("GET", "/connect/crm", from_elsewhere).status_code == 200
    again = desk.http.get(f"{desk.url}/connect/crm", headers=from_elsewhere).headers["refresh"]
    repeated = "/connect/crm" + again.removeprefix("0; url=")
    assert desk.ana.request("GET", repeated, {"Sec-Fetch-Site": "same-origin"}).status_code == 200
    assert "refresh" not in desk.http.get(desk.url + repeated).headers
    _, id = desk.ana.ask(WHOAMI)
    assert consent(accounts, desk.ana, link_of(desk.ana, id), **from_elsewhere)


def test_beginning_sign_ins_is_limited(desk):
    statuses = (desk.ana.request("GET", "/connect/none").status_code for _ in range(1000))
    assert 429 in statuses
    assert desk.bob.request("GET", "/connect/crm").status_code == 303


def test_a_users_own_tools_appear_after_a_sign_in(desk, accounts):
    def names(person):
        return {tool["name"] for tool in person.get("/api/tools")["tools"]}

    run_id = desk.ana.send(plan(("connect_desk", {}), ("deals_of_ana", {})))
    [entry] = desk.ana.turn(run_id, "waiting")["parts"][-1]["waits_for"]
    desk.ana.request("GET", consent(accounts, desk.ana, entry["sign_in_path"]))
    assert answer(desk.ana, run_id).endswith("| no deals")
    assert names(desk.ana) ^ names(desk.bob) == {"deals_of_ana", "connect_desk"}


@pytest.mark.parametrize("path", ["/ag-ui", "/ag-ui?wait=true"])
def test_ag_ui_interrupts_with_the_link(desk, accounts, path):
    def run(**more):
        return desk.ana.chunks(path, {"threadId": "s", "runId": "r", **more})

    asked = run(messages=[{"id": "1", "role": "user", "content": plan(WHOAMI)}])[-1]
    [interrupt] = asked["outcome"]["interrupts"]
    url = interrupt["metadata"]["ciel"]["sign_in_url"]
    assert interrupt["reason"] == "ciel:sign_in"
    assert url == f"{desk.url}/connect/crm?request={interrupt['id']}"
    resolved = {"interruptId": interrupt["id"], "status": "resolved"}
    for claim in (resolved, resolved | {"payload": {"approved": True}}):
        assert run(resume=[claim])[-1]["outcome"] == asked["outcome"]

    desk.ana.request("GET", consent(accounts, desk.ana, url.removeprefix(desk.url)))
    events = run(resume=[resolved])
    assert [e["content"] for e in events if e["type"] == "TOOL_CALL_RESULT"] == ["ana"]
    assert events[-1]["outcome"] == {"type": "success"}


def test_ag_ui_declines_by_cancelling(desk):
    run_id, id = desk.ana.ask(WHOAMI)
    resume = [{"interruptId": id, "status": "cancelled"}]
    desk.ana.chunks("/ag-ui", {"threadId": "s", "runId": "r", "resume": resume})
    assert "did not run" in answer(desk.ana, run_id)


@pytest.mark.parametrize("query", ["", "?wait=true"])
def test_the_ai_sdk_gets_a_data_part_and_no_request_for_approval(desk, accounts, query):
    message = {"id": "1", "role": "user", "parts": [{"type": "text", "text": plan(WHOAMI)}]}
    chunks = desk.ana.chunks(f"/ai-sdk{query}", {"id": "s", "message": message})
    assert "tool-approval-request" not in [chunk["type"] for chunk in chunks]
    [part] = [chunk for chunk in chunks if chunk["type"] == "data-sign-in"]
    assert desk.ana.get(f"/ai-sdk/s/messages{query}")[-1]["parts"][-1] == part

    link = part["data"]["sign_in_url"].removeprefix(desk.url)
    desk.ana.request("GET", consent(accounts, desk.ana, link))
    chunks = {chunk["type"]: chunk for chunk in desk.ana.chunks(f"/ai-sdk/s/stream{query}")}
    assert chunks["tool-output-available"]["output"] == "ana"
    later = chunks["data-sign-in"]
    assert (later["id"], later["data"]["status"]) == (part["id"], "completed")
    assert "sign_in_url" not in later["data"]


@pytest.mark.parametrize(
    ("server", "expected"),
    [
        (
            {"allowed_hosts": ["desk.example.com", "*"]},
            {
                "localhost:81": "http://localhost:81/agent",
                "desk.example.com": "https://desk.example.com/agent",
                "desk.example.com:81": None,
                "other.example": None,
                "192.0.2.1": None,
            },
        ),
        (
            {"public_url": "https://www.example.com/help/"},
            dict.fromkeys(["localhost", "www.example.com"], "https://www.example.com/help"),
        ),
    ],
)
def test_the_callbacks_address_is_never_a_clients_choice(accounts, desk, server, expected):
    with agent_with(accounts, desk.folder, **server) as agent:
        host = Starlette(routes=[Mount("/agent", ciel_server.app(agent))])
        client = TestClient(host, follow_redirects=False)  # It opens no socket.
        for name, url in expected.items():
            forged = {"Host": name, "X-Forwarded-Host": "other.example"}
            response = client.get("/agent/connect/crm", headers=BEARER | forged)
            if url is None:
                assert (response.status_code, "public_url" in response.text) == (500, True)
            else:
                query = dict(parse_qsl(urlsplit(response.headers["location"]).query))
                assert query["redirect_uri"] == f"{url}/connect/crm/callback"


@settings(max_examples=50)
@given(
    st.sampled_from(["https://a.example", "http://a.example", "a.example", "https://u@a", ""]),
    st.text("/.a?#* \\:", max_size=6),
)
def test_a_public_url_is_plain_https_or_is_refused(start, rest):
    with contextlib.suppress(pydantic.ValidationError):
        url = urlsplit(Settings(public_url=start + rest).public_url)
        assert (url.scheme, url.query, url.fragment, url.username) == ("https", "", "", None)
        assert ".." not in url.path.split("/")
