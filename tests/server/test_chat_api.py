"""Conversations and runs, through the JSON API."""

import base64

import pytest

from support_server import SECRET, agent_in, plan, refund_of
from support_waiting import until

PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)


def attachment(data, mime_type):
    return {"mime_type": mime_type, "data": base64.b64encode(data).decode()}


def test_a_conversation_is_kept_on_the_server_and_read_in_pages(open_desk):
    desk = open_desk()
    for word in ("one", "two", "three"):
        desk.ana.say(word)
    desk.ana.say("apart", session="other")
    newest = desk.ana.get("/api/sessions/s", limit=2)
    older = desk.ana.get("/api/sessions/s", cursor=newest["next"])
    turns = older["items"] + newest["items"]
    assert [turn["prompt"]["text"] for turn in turns] == ["one", "two", "three"]
    assert turns[0]["parts"] == [
        {"type": "text", "text": "You said: one", "html": "<p>You said: one</p>\n"}
    ]
    assert older["next"] is None
    stored = desk.ledger.messages("s", tenant_id="acme", user="ana")
    assert [message.content for message in stored][::2] == ["one", "two", "three"]
    first = desk.ana.get("/api/sessions", limit=1)
    second = desk.ana.get("/api/sessions", cursor=first["next"])
    assert [s["title"] for s in first["items"] + second["items"]] == ["apart", "one"]


def test_a_message_waits_its_turn_behind_one_that_is_being_answered(desk):
    call, release = desk.gate()
    first = desk.ana.send(plan(call))
    until(lambda: desk.effects("slow"))
    second = desk.ana.send("and then")
    assert desk.ana.turn(second, "running")["parts"] == []
    release()
    assert desk.ana.turn(first)["status"] == desk.ana.turn(second)["status"] == "done"


def test_a_run_has_a_timeline_with_nested_calls_and_costs(desk):
    run_id, approval = desk.ana.ask(("exchange", {"orders": ["A1"]}))
    desk.manager.post(f"/api/approvals/{approval}/approve")
    turn = desk.ana.turn(run_id, "done")
    assert turn["parts"][1]["waits_for"][0]["decided_by"] == "mia"
    run = desk.auditor.get(f"/api/runs/{run_id}")
    steps = [(s.get("tool"), s.get("outcome")) for s in run["timeline"]]
    assert steps == [
        (None, None),
        ("exchange", "approval_pending"),
        ("exchange", "ok"),
        (None, None),
    ]
    nested = run["timeline"][2]["steps"]
    assert [(s["tool"], s["outcome"], s["approver"]) for s in nested] == [("refund", "ok", "mia")]
    assert (run["usage"]["total_tokens"], run["usage"]["cost"]) == (220, "0.22")


def test_runs_and_the_audit_trail_are_filtered_and_paged(desk):
    looks = [desk.ana.say(plan(("look", {"order": n})), session=n)["run_id"] for n in "abc"]
    waiting, _ = desk.bob.ask(refund_of())

    def ids(**query):
        return [run["run_id"] for run in desk.auditor.get("/api/runs", **query)["items"]]

    assert ids() == [waiting, *looks[::-1]]
    assert ids(status="waiting") == ids(user="bob") == [waiting]
    assert ids(session_id="b") == [looks[1]]
    assert ids(until="2020-01-01") == []
    assert ids(cursor=desk.auditor.get("/api/runs", limit=3)["next"]) == looks[:1]
    first = desk.auditor.get("/api/audit", tool="look", limit=2)
    rest = desk.auditor.get("/api/audit", tool="look", cursor=first["next"])
    assert [r["arguments"]["order"] for r in first["items"] + rest["items"]] == ["a", "b", "c"]
    assert rest["next"] is None


@pytest.mark.parametrize(
    "path",
    [
        "/api/runs?cursor=nowhere",
        "/api/approvals?cursor=nowhere",
        "/api/runs?limit=0",
        "/api/runs?status=asleep",
        "/api/runs?since=yesterday",
        "/api/runs?since=0001-01-01T00:00:00%2B14:00",
        "/api/runs?user=%00",
        "/api/runs?stauts=done",
        "/api/audit?outcome=fine",
        "/api/audit?cursor=x",
        "/api/usage?by=hour",
        "/api/events?session_id=..",
    ],
)
def test_a_bad_query_is_refused_with_its_reason(desk, path):
    assert desk.auditor.get(path, 422)["error"]["message"]


def test_usage_is_totalled_against_the_budgets(open_desk):
    desk = open_desk(limits={"usd_per_day": 500, "per_user": {"tokens_per_day": 900_000}})
    for person in (desk.ana, desk.ana, desk.bob):
        person.say("hi")
    report = desk.auditor.get("/api/usage", by="user")
    assert [(row["key"], row["cost"]) for row in report["items"]] == [
        ("ana", "0.22"),
        ("bob", "0.11"),
    ]
    assert report["total"]["requests"] == 3
    assert report["budgets"] == [
        {"scope": "tenant", "name": "usd_per_day", "limit": "500", "used": "0.33"}
    ]
    own = desk.bob.get("/api/usage", by="user")
    assert [row["key"] for row in own["items"]] == ["bob"]
    assert own["budgets"] == [
        {"scope": "user", "name": "tokens_per_day", "limit": "900000", "used": "110"}
    ]


def test_a_spent_budget_interrupts_the_turn_with_its_reason(open_desk):
    desk = open_desk(limits={"requests_per_minute": 1})
    turn = desk.ana.say(plan(("look", {"order": "A1"})))
    assert (turn["status"], turn["error"]["code"]) == ("interrupted", "limit_exceeded")
    assert turn["error"]["retry_after"] >= 1


def test_a_failed_run_can_be_tried_again(open_desk):
    desk = open_desk()
    (desk.folder / "outage").touch()
    turn = desk.ana.say("hello")
    assert (turn["status"], turn["error"]["code"]) == ("interrupted", "model_failed")
    assert SECRET not in str(turn)
    assert desk.ana.get("/api/runs", status="interrupted")["items"][0]["run_id"] == turn["run_id"]
    (desk.folder / "outage").unlink()
    desk.auditor.post(f"/api/runs/{turn['run_id']}/resume", 403)
    desk.ana.post(f"/api/runs/{turn['run_id']}/resume", 202)
    assert desk.ana.turn(turn["run_id"], "done")["parts"][0]["text"] == "You said: hello"


def test_only_its_user_stops_a_run(desk):
    run_id = desk.ana.send(plan(desk.gate()[0]))
    until(lambda: desk.effects("slow"))
    desk.bob.post(f"/api/runs/{run_id}/cancel", 404)
    desk.auditor.post(f"/api/runs/{run_id}/cancel", 403)
    desk.ana.post(f"/api/runs/{run_id}/cancel", 204)
    stopped = desk.ana.turn(run_id)
    assert (stopped["error"]["code"], stopped["parts"][-1]["status"]) == (
        "cancelled",
        "interrupted",
    )
    desk.ana.post(f"/api/runs/{run_id}/cancel", 409)
    assert desk.ana.say("next")["status"] == "done"


def test_an_attachment_is_shown_only_if_a_browser_can_run_nothing_in_it(desk):
    sent = [attachment(PNG, "image/png"), attachment(b"<script>1</script>", "text/html")]
    turn = desk.ana.say(plan(("draw", {})), attachments=sent)
    listed = turn["prompt"]["attachments"] + turn["parts"][1]["attachments"]
    image, page, drawing = (desk.ana.request("GET", each["url"]) for each in listed)
    assert (image.content, image.headers["content-type"]) == (PNG, "image/png")
    assert drawing.content.startswith(b"<svg")
    for response in (page, drawing):
        assert response.headers["content-type"] == "application/octet-stream"
        assert response.headers["content-disposition"].startswith("attachment;")
        assert "sandbox" in response.headers["content-security-policy"]
    desk.ana.get(f"/api/runs/{turn['run_id']}/attachments/3", 404)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ({"text": " "}, 422),
        ({"text": 7}, 422),
        ({"text": "hi", "history": []}, 422),
        ({"text": "x" * 100_001}, 413),
        ({"attachments": [attachment(b"x", "image/png")] * 11}, 413),
        ({"attachments": [attachment(b"x", "image/png\r\nSet-Cookie: a=b")]}, 422),
        ({"attachments": [{"mime_type": "image/png", "data": "not base64!"}]}, 422),
    ],
)
def test_a_bad_message_begins_no_run(desk, body, status):
    desk.ana.post("/api/sessions/s/messages", status, **body)
    assert desk.ana.get("/api/runs")["items"] == []


def test_the_text_of_an_unexpected_exception_reaches_no_client(desk, caplog):
    crashed, broken = desk.ana.say(plan(("crash", {}))), desk.ana.say("bug")
    assert crashed["parts"][1]["status"] == "error"
    assert broken["error"]["message"].split()[-1].rstrip(".") in caplog.text
    # This run is not the server's, so its model has read the exception.
    with agent_in(desk.folder) as agent:
        other = agent.run(plan(("crash", {})), tenant_id=desk.tenant, user="ana").run_id
    detail = desk.ana.get(f"/api/runs/{other}")
    shown = [
        crashed,
        broken,
        desk.ana.get("/api/audit"),
        detail["timeline"],
        detail["turn"]["parts"][1],
    ]
    assert SECRET not in str(shown)
    assert SECRET in caplog.text


def test_tools_are_listed_as_the_caller_sees_them(desk):
    def tools(person):
        return {tool["name"]: tool for tool in person.get("/api/tools")["tools"]}

    assert tools(desk.manager).keys() - tools(desk.ana).keys() == {"payroll"}
    refund = tools(desk.ana)["refund"]
    assert (refund["approval"], refund["approvers"]) == ("always", ["manager"])
