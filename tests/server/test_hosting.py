"""The app inside another one, and its OpenAPI description."""

import jsonschema
import pytest
from fastapi import FastAPI, HTTPException, Request
from openapi_spec_validator import validate
from starlette.testclient import TestClient

import ciel
import ciel_server
from support_server import Desk, Planner, agent_in, http_client, plan, refund_of, running

USERS = {"ana": ["customer"], "mia": ["manager"]}


def signed_in(request: Request) -> ciel.Caller:
    """The host's own authentication, which it also uses as a FastAPI dependency."""
    user = getattr(request.state, "user", None)
    if user not in USERS:
        raise HTTPException(401)
    return ciel.Caller("acme", user=user, roles=USERS[user])


def test_it_is_mounted_in_fastapi_under_a_path_with_that_apps_authentication(tmp_path):
    api = FastAPI()

    @api.middleware("http")
    async def read_session(request, call_next):
        request.state.user = request.cookies.get("session")
        return await call_next(request)

    with agent_in(tmp_path) as agent:
        api.mount("/desk/agent", ciel_server.app(agent, authenticate=signed_in))
        with running(api) as url, http_client() as customer, http_client() as manager:
            url += "/desk/agent"
            ana = Desk(customer, url, tmp_path, tenant="acme").ana
            mia = Desk(manager, url, tmp_path, tenant="acme").manager
            mia.get("/api/me", 401)  # Ciel's own tokens do not count here.
            customer.cookies.set("session", "ana")
            manager.cookies.set("session", "mia")
            message = {"id": "1", "role": "user", "content": plan(refund_of())}
            body = {"threadId": "s", "runId": "r", "messages": [message]}
            with ana.stream("/ag-ui?wait=true", body) as events:
                next(events)
                ana.turn(ana.get("/api/runs")["items"][0]["run_id"], "waiting")
                approval = mia.get("/api/approvals")["items"][0]["id"]
                mia.post(f"/api/approvals/{approval}/approve")
                assert "refunded 49" in [data.get("content") for _, data in events]
            assert mia.get("/api/openapi.json")["servers"] == [{"url": "/desk/agent"}]
            assert mia.request("GET", "/").headers["location"].startswith("/desk/agent/")
            assert mia.get("/api/nothing", 404)["error"]["code"] == "not_found"


def test_it_works_with_a_test_client_that_has_a_loop_for_each_request(tmp_path):
    with agent_in(tmp_path) as agent:
        client = TestClient(ciel_server.app(agent), headers={"Authorization": "Bearer acme:ana:"})
        for word in ("one", "two"):
            message = {"id": word, "role": "user", "parts": [{"type": "text", "text": word}]}
            assert word in client.post("/ai-sdk", json={"id": "s", "message": message}).text
            assert client.get("/health").status_code == 200
        assert len(client.get("/ai-sdk/s/messages").json()) == 4


@pytest.mark.slow
def test_the_openapi_description_is_valid_and_the_answers_match_it(desk):
    description = desk.auditor.get("/api/openapi.json")
    validate(description)
    run_id, approval = desk.ana.ask(("exchange", {"orders": ["A1"]}))
    ids = {"run_id": run_id, "approval_id": approval, "session_id": "s"}
    checked = []
    for path, methods in description["paths"].items():
        content = methods.get("get", {}).get("responses", {}).get("200", {}).get("content", {})
        if "application/json" in content:
            schema = content["application/json"]["schema"] | {
                "components": description["components"]
            }
            jsonschema.validate(desk.ana.get(path.format(**ids)), schema)
            checked.append(path)
    assert {"/api/runs/{run_id}", "/api/approvals/{approval_id}", "/api/usage"} < set(checked)


def test_the_list_of_tools_is_the_agents_own(http, tmp_path):
    with agent_in(tmp_path) as whole:
        agent = ciel.Agent(provider=Planner(tmp_path), toolbox=whole.toolbox, allowed_tools=["lo*"])
        with running(ciel_server.app(agent)) as url:
            tools = Desk(http, url, tmp_path).ana.get("/api/tools")["tools"]
    assert [tool["name"] for tool in tools] == ["look"]
