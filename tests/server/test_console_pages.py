"""What the console's pages say to whom, and what its forms accept. No browser is involved."""

import html
import re
import types
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.testclient import TestClient

from ciel.testing import tool_call
from ciel_server._console import chat, forms, runs
from ciel_server._pages import Pages
from support_console import PEOPLE, REFUND, Desk, Person, desk_app
from support_waiting import until

SECTIONS = ["/chat", "/inbox", "/runs", "/usage", "/tools", "/connections"]
PARCEL = {
    "parcel": 2**60 + 1,
    "to": {"city": "Lima", "floor": 2},
    "label": "one\r\ntwo",
    "pin": "48151623",
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    desk = Desk()
    desk.go_on.set()
    with (
        desk_app(tmp_path_factory.mktemp("desk"), desk) as app,
        TestClient(app, base_url="http://localhost") as client,
    ):
        people = {name: Person(client, name, desk) for name in PEOPLE}
        yield types.SimpleNamespace(desk=desk, client=client, **people)


@pytest.fixture(scope="module")
def parcel(shop):
    """The id of a request that stays waiting."""
    return shop.customer.ask(tool_call("ship", **PARCEL))[1]


def words(response, status=200):
    assert response.status_code == status, response.text
    assert response.headers["content-type"].startswith("text/html")
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def test_a_stranger_gets_only_the_sign_in_page(shop, parcel):
    for path in ["/", *SECTIONS, f"/inbox/{parcel}"]:
        assert "paste your token" in words(shop.client.get(path), 401)
    assert "link is not valid" in words(shop.client.get("/sign-in?token=wrong"), 401)
    assert shop.client.post(f"/inbox/{parcel}/approve", json={}).status_code == 401


def test_the_start_is_the_inbox_for_an_approver_and_the_chat_for_others(shop):
    assert shop.clerk.get("/").url.path == "/inbox"
    assert shop.customer.get("/").url.path == "/chat"


def test_each_page_says_when_it_is_empty(shop):
    said = [words(shop.outsider.get(path)) for path in SECTIONS[:4]]
    expected = ["How can I help?", "Nothing is waiting", "No runs yet", "Nothing was used"]
    assert [phrase in page for phrase, page in zip(expected, said, strict=True)] == [True] * 4


def test_other_people_see_nothing_of_a_request(shop):
    turn, id = shop.customer.ask(tool_call("refund", order=987654, dollars=1))
    for person in (shop.neighbour, shop.outsider):
        for path in (f"/inbox/{id}", f"/runs/{turn['run_id']}"):
            assert "There is no such" in words(person.get(path), 404)
        for path in ("/inbox", "/runs", f"/chat?session={turn['session_id']}"):
            assert not re.search("987654|Please call", person.get(path).text)
        assert person.post(f"/inbox/{id}/approve").status_code == 404


def test_whoever_asked_can_read_a_request_but_not_decide_it(shop, parcel):
    page = shop.customer.get(f"/inbox/{parcel}")
    assert "Waiting for someone to approve this" in words(page)
    assert "/approve" not in page.text
    assert shop.customer.post(f"/inbox/{parcel}/approve", {"/parcel": "1"}).status_code == 403


def test_an_approver_never_sees_a_secret_argument(shop, parcel):
    page = shop.manager.get(f"/inbox/{parcel}")
    assert "Asked by customer" in words(page)
    assert "pin **********" in words(page)
    assert PARCEL["pin"] not in page.text


def test_an_edit_changes_only_its_own_fields(shop):
    turn, id = shop.customer.ask(tool_call("ship", **PARCEL))
    texts = {"/to/floor": "7", "/speed": '"courier"', "/insured": "true", "/items": "lid\n\njug"}
    texts |= {"/kilos": "1.5", "/sizes": '{"cm": 30}'}
    assert shop.manager.post(f"/inbox/{id}/approve", texts).status_code == 200
    shop.customer.turn(turn)
    changed = {"to": {"city": "Lima", "floor": 7}, "speed": "courier", "insured": True}
    changed |= {"items": ["lid", "jug"], "kilos": 1.5, "sizes": {"cm": 30}}
    assert shop.desk.shipped.pop() == PARCEL | changed
    assert "speed was post changed to courier" in words(shop.manager.get(f"/inbox/{id}"))


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("/parcel", "1.5", "parcel must be a whole number."),
        ("/parcel", "", "parcel must be a whole number."),
        ("/kilos", "nan", "kilos must be a number, such as 12.5."),
        ("/speed", '"owl"', "speed must be one of post, courier."),
        ("/sizes", "[1e999]", "sizes must be valid JSON"),
        ("/sizes", "[" * 5000, "sizes must be valid JSON"),
        ("/pin", "**********9", "pin holds a hidden secret"),
        ("/gone", "1", "The tool has changed"),
    ],
    ids=lambda value: value[:12],
)
def test_a_field_that_cannot_be_read_is_named(shop, parcel, key, text, message):
    refused = shop.manager.post(f"/inbox/{parcel}/approve", {key: text})
    assert refused.status_code == 422
    assert refused.json()["error"]["field"] == key
    assert message in refused.json()["error"]["message"]
    assert shop.manager.get(f"/api/approvals/{parcel}").json()["status"] == "pending"


def test_an_edit_beside_a_nested_secret_never_sends_its_mask(shop):
    _, id = shop.customer.ask(tool_call("ship", parcel=1, to={"city": "Lima", "door_code": "2468"}))
    refused = shop.manager.post(f"/inbox/{id}/approve", {"/to/city": "Oslo"})
    assert "to holds a hidden secret" in refused.json()["error"]["message"]


@pytest.mark.parametrize("body", [["x"], {"/parcel": 1}])
def test_a_form_holds_only_text(shop, parcel, body):
    assert shop.manager.post(f"/inbox/{parcel}/approve", body).status_code == 400


@pytest.mark.parametrize(
    ("form", "text", "said"),
    [("text", "12", "12"), ("json", '{"left":12}', '"left"'), ("error", "No key", "Error: No key")],
)
def test_a_deferred_result_is_text_json_or_an_error(shop, form, text, said):
    turn, id = shop.customer.ask(tool_call("count_stock", item="lids"))
    assert "How many of lids are there?" in words(shop.manager.get(f"/inbox/{id}"))
    for wrong in ({"result": " "}, {"result": "{", "form": "json"}):
        assert shop.manager.post(f"/inbox/{id}/complete", wrong).status_code == 422
    shop.manager.post(f"/inbox/{id}/complete", {"result": text, "form": form})
    assert said in shop.customer.turn(turn)["parts"][-1]["text"]


def test_a_repeat_is_pointed_out(shop):
    call = tool_call("refund", order=7, dollars=5)
    turn, first = shop.customer.ask(call, session="twice")
    shop.manager.post(f"/api/approvals/{first}/approve")
    shop.customer.turn(turn)
    _, second = shop.customer.ask(call, session="twice")
    page = shop.manager.get(f"/inbox/{second}")
    assert "The same call was already approved" in words(page)
    assert f'href="/inbox/{first}"' in page.text
    assert "The same call" not in words(shop.manager.get(f"/inbox/{first}"))


def test_a_repeat_of_a_call_that_still_waits_is_pointed_out(shop):
    shop.customer.ask(tool_call("ask_billing", prompt=REFUND), session="both")
    _, second = shop.customer.ask(tool_call("refund", order=1042, dollars=49), session="both")
    assert "Approving both runs it twice." in words(shop.manager.get(f"/inbox/{second}"))


def test_an_approved_call_that_could_not_run_says_so(shop):
    _, id = shop.customer.ask(tool_call("refund", order=503, dollars=1), session="down")
    shop.manager.post(f"/api/approvals/{id}/approve")
    for page in (
        lambda: shop.manager.get(f"/inbox/{id}"),
        lambda: shop.customer.get("/chat", session="down"),
    ):
        assert until(lambda page=page: "its tool is busy or out of reach" in words(page()))


def test_invisible_characters_in_arguments_are_spelled_out(shop):
    _, id = shop.customer.ask(tool_call("refund", order=1, dollars=1, note="pay \u202e94"))
    assert "note pay U+202E 94" in words(shop.manager.get(f"/inbox/{id}"))


def test_a_timeline_has_requests_nested_calls_and_errors(shop):
    tracked = shop.customer.say("Where is it?", tool_call("track", order=1))
    page = words(shop.manager.get(f"/runs/{tracked['run_id']}"))
    assert re.search("request desk-1 .* call track .* Nested call echo .* request desk-1", page)
    assert "1,200 tokens $0.02" in page
    assert "Cost $0.04" in page
    failed = shop.customer.say("Fail.", tool_call("echo", text="No stock.", fails="politely"))
    assert "call echo Failed" in words(shop.manager.get(f"/runs/{failed['run_id']}"))


def test_a_sub_agents_request_is_decided_under_its_own_name(shop):
    turn, id = shop.manager.ask(tool_call("ask_billing", prompt=REFUND))
    own = shop.manager.get("/chat", session=turn["session_id"])
    assert re.search("ask_billing .* refund order 1042 dollars 49 .* Approve", words(own))
    assert shop.manager.post(f"/inbox/{id}/approve", {"/dollars": "3"}).status_code == 200
    shop.manager.turn(turn)
    page = words(shop.manager.get(f"/runs/{turn['run_id']}"))
    assert re.search("call ask_billing .* Nested model request .* Nested call refund Edited", page)


def test_a_long_conversation_is_read_in_pages(shop, monkeypatch):
    monkeypatch.setattr(chat, "_TURNS_PER_PAGE", 1)
    for text in ("Title.", "Second.", "Third."):
        shop.customer.say(text, session="long")
    latest = shop.customer.get("/chat", session="long")
    earlier = shop.customer.get(html.unescape(re.search(r'"([^"]*)">Earlier', latest.text)[1]))
    assert [re.findall("Second|Third", words(page)) for page in (latest, earlier)] == [
        ["Third"],
        ["Second"],
    ]


def test_a_long_wait_takes_no_room_on_the_timeline():
    steps = [{"at": f"2030-01-0{day}T00:00:00Z", "duration_ms": 100} for day in (1, 3)]
    rows = runs.timeline(steps)
    assert [(row.start, row.width) for row in rows] == [(0, 50), (50, 50)]
    assert [row.pause_ms for row in rows] == [0, 2 * 86_400_000 - 100]


def test_runs_can_be_filtered(shop):
    shop.neighbour.say("Find me.")
    today = datetime.now(UTC).date()
    for filters, is_found in [
        ({"user": "neighbour", "status": "done", "until": today}, True),
        ({"user": "customer"}, False),
        ({"status": "waiting"}, False),
        ({"since": today + timedelta(days=2)}, False),
        ({"until": today - timedelta(days=2)}, False),
    ]:
        assert ("Find me." in words(shop.manager.get("/runs", **filters))) == is_found, filters
    assert "must be a date" in words(shop.manager.get("/runs", until="9999-12-31"), 400)


def test_usage_is_shown_by_day_user_and_model_against_the_budget(shop):
    shop.clerk.say("Count this.")
    page = words(shop.manager.get("/usage"))
    assert re.search(r"Cost today, everyone \$[\d.]+ of \$5.00", page)
    assert re.search(r"Cost by day .* By user .* clerk 1 1,200 \$0.02 .*By model .* desk-1", page)
    own = words(shop.clerk.get("/usage", days="7", measure="tokens"))
    assert "Tokens by day" in own
    assert not re.search("customer|everyone", own)


def test_tools_are_those_of_the_caller(shop):
    page = words(shop.customer.get("/tools"))
    assert "refund Needs approval Decided by: manager" in page
    assert "The toolset crm is out of reach" in page
    assert not re.search("close_shop|password", page)
    found = words(shop.manager.get("/tools", search="CLOSE shop"))
    assert "close_shop" in found
    assert "refund" not in found


def test_an_unexpected_error_shows_only_a_reference(shop, monkeypatch):
    async def fail(*_, **__):
        raise RuntimeError("The password is swordfish.")

    monkeypatch.setattr(Pages, "get", fail)
    page = words(shop.manager.get("/runs"), 500)
    assert "Its reference is" in page
    assert "swordfish" not in page


def test_static_files_are_cached_only_under_their_own_version(shop):
    path = re.search(r'href="([^"]*base.css)"', shop.client.get("/").text)[1]
    assert "immutable" in shop.client.get(path).headers["cache-control"]
    assert shop.client.get("/static/older/base.css").headers["cache-control"] == "no-store"
    assert shop.client.get("/static/older/assets.py").status_code == 404


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)
TYPES = st.sampled_from(["string", "integer", "number", "boolean", "array", "object"])


@given(value=VALUES, kind=TYPES, is_nullable=st.booleans(), text=st.text(max_size=8))
def test_a_field_reads_back_what_it_shows_and_refuses_the_rest(value, kind, is_nullable, text):
    declared = {"type": [kind, "null"] if is_nullable else kind, "items": {"type": "string"}}
    schema = {"properties": {"a/b": declared}}
    (field,) = forms.fields_of(schema, {"a/b": value})
    if field.text:
        assert field.read(field.text) == value
    try:
        assert set(forms.changes_of([field], {"a/b": value}, {field.key: text})) <= {"a/b"}
    except forms.FormError as error:
        assert error.key == "/a~1b"  # noqa: PT017
