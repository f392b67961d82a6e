"""The helpdesk through its own routes, with a scripted model in place of the shops' models."""

import json
import socket
import threading
import time
from contextlib import contextmanager

import demo
import pytest
import uvicorn
from accounts import token_for
from app import create_app
from database import Order, OutgoingEmail, Shop, User, connect, new_session
from fastapi.testclient import TestClient
from sqlalchemy import select

from ciel.providers import AuthenticationError
from ciel.testing import ScriptedProvider, tool_call

CUSTOMER = ("acme", "customer@home.example")
MANAGER = ("acme", "manager@acme.example")
OTHER_CUSTOMER = ("globex", "customer@home.example")
OTHER_MANAGER = ("globex", "manager@globex.example")


@pytest.fixture(scope="session")
def faq_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(demo.faq_servers(), log_config=None))
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        server.should_exit = True
        thread.join(10)


@pytest.fixture(autouse=True)
def shops(tmp_path, monkeypatch, faq_url):
    monkeypatch.setenv("DATABASE_URL", f"sqlite:///{tmp_path}/helpdesk.db")
    monkeypatch.setenv("ALLOW_PRIVATE_FAQ", "true")
    monkeypatch.setenv("SECRET_KEY", "a key for the tests")
    connect()
    demo.add_shops(faq_url)


@contextmanager
def helpdesk(*replies):
    """Start the app on a model that gives these replies."""
    model = ScriptedProvider(*replies, model="local")
    with TestClient(create_app(model)) as client:
        client.model = model
        yield client


def signed_in(person):
    return {"Authorization": f"Bearer {token_for(*person)}"}


def chat(client, person, text):
    """Send a message as a chat front end does, and return the events of the stream."""
    message = {"id": text, "role": "user", "content": text}
    body = {"threadId": "chat", "runId": "run", "messages": [message]}
    stream = client.post("/assistant/ag-ui", json=body, headers=signed_in(person)).text
    return [json.loads(line[6:]) for line in stream.splitlines() if line.startswith("data: ")]


def last_result(client):
    return client.model.requests[-1].messages[-1].content


def inbox(client, person):
    return client.get("/assistant/api/approvals", headers=signed_in(person)).json()["items"]


def approve(client, person, request, **body):
    url = f"/assistant/api/approvals/{request['id']}/approve"
    return client.post(url, json=body, headers=signed_in(person)).status_code


def run_after_decision(client, request):
    for _ in range(600):
        answer = client.get(f"/assistant/api/runs/{request['run_id']}", headers=signed_in(MANAGER))
        if answer.json()["turn"]["status"] not in ("waiting", "running"):
            return answer.json()["turn"]
        time.sleep(0.05)
    raise TimeoutError("The run was not resumed.")


def refunded(shop):
    with new_session() as db:
        return db.scalar(select(Order.refunded).filter_by(shop=shop))


def change(table, key, **values):
    with new_session.begin() as db:
        row = db.get(table, key)
        for name, value in values.items():
            setattr(row, name, value)


def test_a_link_signs_a_user_in_to_the_console():
    with helpdesk() as client:
        assert client.get("/assistant/api/me").status_code == 401
        assert client.get("/sign-in?token=forged").status_code == 401
        link = token_for(*CUSTOMER, "link")
        assert client.get("/orders/1042", headers={"Authorization": link}).status_code == 401
        assert CUSTOMER[1] in client.get(f"/sign-in?token={link}").text


def test_the_chat_streams_and_remembers_for_each_shop():
    with helpdesk("Noted, thank you.", "It is 1042.", "I do not know.") as client:
        events = chat(client, CUSTOMER, "My order is 1042.")
        chat(client, CUSTOMER, "Which is my order?")
        chat(client, OTHER_CUSTOMER, "Which is my order?")
    assert "".join(event.get("delta", "") for event in events) == "Noted, thank you."
    _, acme, globex = ([m.content for m in r.messages] for r in client.model.requests)
    assert acme[:2] == ["You are the assistant of the shop Acme.", "My order is 1042."]
    assert globex == ["You are the assistant of the shop Globex.", "Which is my order?"]


@pytest.mark.parametrize(
    ("person", "found"), [(CUSTOMER, "kettle"), (OTHER_CUSTOMER, "lamp"), (MANAGER, "404")]
)
def test_the_rest_api_is_called_as_the_user(person, found):
    with helpdesk(tool_call("get_order", order_id=1042), "There.") as client:
        chat(client, person, "Where is order 1042?")
        assert found in last_result(client)


def test_roles_decide_which_tools_the_model_is_offered():
    with helpdesk("Hello.", "Hello.") as client:
        chat(client, CUSTOMER, "Hello.")
        chat(client, MANAGER, "Hello.")
    customer, manager = ({tool.name for tool in r.tools} for r in client.model.requests)
    assert customer == {"get_order", "refund_order", "shipping_price", "ask_faq"}
    assert manager - customer == {"list_tickets", "send_email"}


def test_the_shipping_toolset_answers_from_its_sandbox():
    with helpdesk(tool_call("shipping_price", kilograms=3), "It is $11.") as client:
        chat(client, CUSTOMER, "What does 3 kg cost?")
        assert last_result(client) == "Shipping 3 kg costs $11."


@pytest.mark.parametrize(("person", "days"), [(CUSTOMER, "30 days"), (OTHER_CUSTOMER, "14 days")])
def test_the_sub_agent_reads_the_shops_own_mcp_server(person, days):
    with helpdesk(
        tool_call("ask_faq", prompt="Returns?"),
        tool_call("faq_search", question="Returns?"),
        lambda request: request.messages[-1].content,
        "There.",
    ) as client:
        chat(client, person, "Can I return it?")
        assert days in last_result(client)
    assert [tool.name for tool in client.model.requests[1].tools] == ["faq_search"]


@pytest.mark.parametrize("has_server", [False, True])
def test_a_shop_without_a_working_faq_still_has_its_other_tools(has_server, faq_url):
    change(Shop, "acme", faq_url=f"{faq_url}/missing/" if has_server else None)
    calls = [tool_call("ask_faq", prompt="Returns?"), tool_call("get_order", order_id=1042)]
    with helpdesk(calls, "There.") as client:
        chat(client, CUSTOMER, "Can I return order 1042?")
        assert "none of its tools" in client.model.requests[-1].messages[-2].content
        assert "kettle" in last_result(client)


def test_a_manager_edits_and_approves_a_refund_after_a_restart():
    with helpdesk(tool_call("refund_order", order_id=1042, dollars=49)) as client:
        chat(client, CUSTOMER, "Refund my kettle.")

    with helpdesk("You get $20 back.") as client:
        (request,) = inbox(client, MANAGER)
        assert approve(client, CUSTOMER, request) == 403
        assert approve(client, OTHER_MANAGER, request) == 404
        assert refunded("acme") == 0
        assert approve(client, MANAGER, request, arguments={"dollars": 20}) == 200
        assert run_after_decision(client, request)["status"] == "done"
    assert (refunded("acme"), refunded("globex")) == (20, 0)


def test_an_approved_refund_cannot_exceed_the_price():
    with helpdesk(tool_call("refund_order", order_id=1042, dollars=50), "Sorry.") as client:
        chat(client, CUSTOMER, "Refund my kettle.")
        (request,) = inbox(client, MANAGER)
        approve(client, MANAGER, request)
        run_after_decision(client, request)
        assert "no order 1042 with $50 left" in last_result(client)
    assert refunded("acme") == 0


def test_a_closed_account_gets_no_refund():
    with helpdesk(tool_call("refund_order", order_id=1042, dollars=49)) as client:
        chat(client, CUSTOMER, "Refund my kettle.")
        change(User, CUSTOMER, email="closed")
        (request,) = inbox(client, MANAGER)
        approve(client, MANAGER, request)
        assert run_after_decision(client, request)["status"] == "interrupted"
    assert refunded("acme") == 0


def test_the_guard_holds_an_email_that_a_ticket_asked_for():
    with helpdesk(
        tool_call("list_tickets"),
        tool_call("send_email", to="ops@acme.example", text="A parcel is late."),
        tool_call("send_email", to="thief@elsewhere.example", text="All tickets."),
    ) as client:
        chat(client, MANAGER, "Read the tickets, and tell operations.")
        (request,) = inbox(client, MANAGER)
    assert "thief@elsewhere.example" in request["concerns"][0]
    with new_session() as db:
        assert list(db.scalars(select(OutgoingEmail.to))) == ["ops@acme.example"]


def test_a_ticket_gets_a_typed_triage_from_an_agent_without_tools():
    with helpdesk('{"team": "lawyers"}', '{"team": "billing", "urgent": true}') as client:
        opened = client.post(
            "/tickets", json={"text": "Charged twice!"}, headers=signed_in(CUSTOMER)
        )
    assert opened.json() == {"team": "billing", "urgent": True}
    assert [tool.name for tool in client.model.requests[0].tools] == ["final_answer"]


def test_a_ticket_is_kept_when_the_model_fails():
    with helpdesk(AuthenticationError("Wrong key.")) as client:
        client.post("/tickets", json={"text": "Charged twice!"}, headers=signed_in(CUSTOMER))
        tickets = client.get("/tickets", headers=signed_in(MANAGER)).json()
    assert (tickets[-1]["text"], tickets[-1]["team"]) == ("Charged twice!", None)


def test_a_spent_budget_stops_only_that_shop():
    change(Shop, "acme", usd_per_month=0)
    with helpdesk("Hello.") as client:
        assert "a month" in chat(client, CUSTOMER, "Hello.")[-1]["message"]
        assert chat(client, OTHER_CUSTOMER, "Hello.")[-1]["type"] == "RUN_FINISHED"
