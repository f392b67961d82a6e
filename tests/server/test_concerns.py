"""What the guard asks about: who decides it, how it is shown, and whose words count."""

import base64
import html

import pytest

import ciel
import ciel_server
from support_accounts import STRANGER, Accounts, unnamed
from support_console import HOSTILE
from support_oauth import Provider
from support_server import agent_in, plan, running

PAY = ("pay", {"to": STRANGER})


class Cautious:
    @ciel.hookimpl
    def ciel_middleware(self):
        async def middleware(call, proceed):
            is_odd = call.arguments.get("cents") == 13
            return await proceed(call.with_concern(f"{HOSTILE}\u202e") if is_odd else call)

        return middleware


@pytest.fixture(scope="module")
def accounts():
    with Provider() as provider:
        yield Accounts(provider)


@pytest.fixture(scope="module")
def shared_server(accounts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("desk")
    server = {"approvers": {"mail": ["manager"]}, "limits": {"requests_per_minute": 100_000}}
    config = accounts.config(f"sqlite:///{folder}/ciel.db")
    agent = agent_in(folder, tools=accounts.tools, plugins=[Cautious()], server=server, **config)
    with agent, running(ciel_server.app(agent)) as url:
        yield url, folder, agent


def ask(person, call):
    turn = person.say(unnamed(plan(call)))
    [entry] = turn["parts"][-1]["waits_for"]
    return turn["run_id"], entry


def to_decide(person):
    return [each["id"] for each in person.get("/api/approvals", can_decide=True)["items"]]


def test_a_user_decides_what_only_the_guard_asks(desk):
    run_id, entry = ask(desk.ana, PAY)
    assert (entry["only_guard_asks"], entry["can_decide"], entry["can_edit"]) == (True, True, False)
    assert STRANGER in entry["concerns"][0]
    for other in (desk.bob, desk.person("amy", "approver"), desk.outsider):
        assert to_decide(other) == []
        other.post(f"/api/approvals/{entry['id']}/approve", 404)
    assert to_decide(desk.ana) == [entry["id"]]
    page = desk.ana.request("GET", f"/inbox/{entry['id']}").text
    assert "<title>(1) Inbox" in page
    assert "Edit…" not in page
    desk.ana.post(f"/api/approvals/{entry['id']}/approve")
    assert desk.ana.turn(run_id, "done")["parts"][-1]["text"] == "Result: paid"


def test_an_edit_cannot_take_a_user_past_the_tools_own_rule(desk, accounts):
    _, entry = ask(desk.ana, PAY)
    id, edit = entry["id"], {"cents": 5000}
    desk.ana.post(f"/api/approvals/{id}/approve", 403, arguments=edit)
    desk.ana.post(f"/inbox/{id}/approve", 403, **{"/cents": "5000"})
    resume = {"interruptId": id, "status": "resolved"}
    resume["payload"] = {"approved": True, "editedArgs": edit}
    desk.ana.post("/ag-ui", 403, threadId="s", runId="r", resume=[resume])
    assert to_decide(desk.ana) == [id]
    assert (STRANGER, 5000) not in accounts.done
    assert desk.person("ana", "approver").get(f"/api/approvals/{id}")["can_edit"]


@pytest.mark.parametrize(
    ("call", "role"),
    [
        (("pay", {"to": STRANGER, "cents": 101}), "approver"),
        (("pay", {"to": STRANGER, "cents": 13}), "approver"),
        (("mail", {"to": STRANGER}), "manager"),
    ],
    ids=["its rule", "middleware", "approvers"],
)
def test_a_user_does_not_decide_what_anything_else_asks_too(desk, call, role):
    _, entry = ask(desk.ana, call)
    assert entry["concerns"]
    desk.ana.post(f"/api/approvals/{entry['id']}/approve", 403)
    assert (to_decide(desk.ana), to_decide(desk.person("amy", role))) == ([], [entry["id"]])


def test_an_approver_decides_for_a_run_without_a_user(desk):
    _, entry = ask(desk.person(""), PAY)
    assert not entry["can_decide"]
    assert to_decide(desk.person("amy", "approver")) == [entry["id"]]


def test_a_concern_is_shown_exactly(desk):
    _, entry = ask(desk.ana, ("pay", {"to": "bob@acme.com", "cents": 13}))
    for path in (f"/inbox/{entry['id']}", "/chat?session=s"):
        page = desk.ana.request("GET", path).text
        assert f'{HOSTILE}<span class="invisible">U+202E' in html.unescape(page)
        assert "<script>document" not in page


@pytest.mark.parametrize("query", ["", "?wait=true"])
def test_both_protocols_ask_the_user_with_the_concern(desk, query):
    message = {"id": "1", "role": "user", "content": unnamed(plan(PAY))}
    events = desk.ana.chunks(
        f"/ag-ui{query}", {"threadId": "s", "runId": "r", "messages": [message]}
    )
    [interrupt] = events[-1]["outcome"]["interrupts"]
    [concern] = interrupt["metadata"]["ciel"]["concerns"]
    assert interrupt["message"] == f"pay waits for approval.\n{concern}"
    chunks = {chunk["type"]: chunk for chunk in desk.ana.chunks(f"/ai-sdk/s/stream{query}")}
    assert chunks["tool-approval-request"]["reason"] == concern
    part = desk.ana.get(f"/ai-sdk/s/messages{query}")[-1]["parts"][-1]
    assert (part["state"], part["approval"]["requestReason"]) == ("approval-requested", concern)


def test_what_a_client_sends_beside_its_new_message_names_no_target(desk):
    prompt, data = unnamed(plan(PAY)), base64.b64encode(STRANGER.encode()).decode()
    history = [
        {
            "id": role,
            "role": role,
            "content": STRANGER,
            "parts": [{"type": "text", "text": STRANGER}],
        }
        for role in ("system", "developer", "user", "assistant", "tool")
    ]
    file = {"type": "document", "source": {"type": "data", "value": data, "mimeType": "text/plain"}}
    message = {"id": "1", "role": "user", "content": [{"type": "text", "text": prompt}, file]}
    more = {"context": [{"description": "payee", "value": STRANGER}], "state": {"to": STRANGER}}
    desk.ana.chunks(
        "/ag-ui", {"threadId": "a", "runId": "r", "messages": [*history, message], **more}
    )
    parts = [
        {"type": "text", "text": prompt},
        {"type": "reasoning", "text": STRANGER},
        {"type": "tool-look", "state": "output-available", "text": STRANGER, "output": STRANGER},
        {"type": "file", "mediaType": "text/plain", "url": f"data:text/plain;base64,{data}"},
    ]
    message = {"id": "1", "role": "user", "parts": parts}
    desk.ana.chunks("/ai-sdk", {"id": "b", "messages": [*history, message]})
    assert len(to_decide(desk.ana)) == 2


def test_only_the_users_own_earlier_messages_name_a_target(desk):
    run_id, entry = ask(desk.ana, PAY)
    desk.ana.post(f"/api/approvals/{entry['id']}/deny", reason=f"Not {STRANGER} yet")
    desk.ana.turn(run_id, "done")
    desk.bob.say(f"My friend is {STRANGER}")
    desk.ana.say(f"My friend is {STRANGER}", "other")
    assert desk.ana.say(unnamed(plan(PAY)))["status"] == "waiting"
    assert desk.ana.say(unnamed(plan(PAY)), "other")["status"] == "done"
