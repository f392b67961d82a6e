"""The console in Chromium. Every test also fails on a script error, a refusal by the content
security policy, or a request to another origin."""

import base64
import contextlib
import re
import types
from datetime import timedelta
from urllib.parse import quote

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.responses import HTMLResponse, RedirectResponse
from starlette.routing import Mount, Route

import ciel
from ciel.providers import ProviderError
from ciel.testing import tool_call
from support import node_modules, program
from support_accounts import STRANGER, Accounts
from support_console import HOLD, HOSTILE, PEOPLE, REFUND, Desk, Person, desk_app, token_of
from support_oauth import KEY, Provider
from support_server import running

pytestmark = pytest.mark.slow

AXE = "axe-core@4.14.1"
PHONE = {"width": 360, "height": 700}
PIXEL = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
MARKDOWN = (
    "# Prices\n\n| item | price |\n|---|--:|\n| **kettle** | 49 |\n\n- `one`\n\n```\ntwo\n```"
)


def expect(target):
    # The quick tests are collected without Playwright.
    from playwright.sync_api import expect

    expect.set_options(timeout=30_000)
    return expect(target)


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def serve(browser, tmp_path):
    """Start a desk. Its `open(person, path)` gives a page in a browser profile of its own."""
    problems = []

    def start(mount="", provider=None, same_site="Lax", **options):
        desk, own = Desk(), []
        if provider:
            own.append(provider.site)
            table = provider.table(authorize_url=f"{provider.site}/authorize")
            options["config"] = {"connections": {"crm": table, "wiki": table}}
            options["config"]["guard"] = {"targets": {"count_stock": []}}
            approvers = {name: ["manager"] for name in ("refund", "ship", "count_stock")}
            options["config"]["server"] = {"approvers": approvers, "drain_seconds": 0}
            options |= {"tools": Accounts(provider).tools, "token_keys": [KEY]}
        app = stack.enter_context(desk_app(tmp_path, desk, **options))
        served = Starlette(routes=[Mount(mount, app)]) if mount else app

        async def noting_referrers(scope, receive, send):
            if b"code=" in (referrer := dict(scope.get("headers", ())).get(b"referer", b"")):
                problems.append(referrer)
            await served(scope, receive, send)

        url = stack.enter_context(running(noting_referrers)).rstrip("/") + mount
        client = stack.enter_context(httpx2.Client(base_url=url, timeout=60))
        stack.callback(desk.go_on.set)

        def note_request(request):
            is_stolen = "stolen" in request.url.partition("error_description=")[0]
            if not request.url.startswith((f"{url}/", *own)) or is_stolen:
                problems.append(request.url)

        def note_message(message):
            if message.type == "error" and "Failed to load resource" not in message.text:
                problems.append(message.text)

        def open_page(person, path="/"):
            context = browser.new_context()
            stack.callback(context.close)
            context.on("request", note_request)
            context.on("console", note_message)
            context.on("weberror", lambda error: problems.append(error.error))
            page = context.new_page()
            if person and options.get("authenticate"):
                cookie = {"name": "who", "value": person, "url": url, "sameSite": same_site}
                context.add_cookies([cookie])
            elif person:
                context.request.get(f"{url}/sign-in?token={token_of(person)}", max_redirects=0)
            page.goto(url + path)
            return page

        people = {name: Person(client, name, desk) for name in PEOPLE}
        return types.SimpleNamespace(desk=desk, url=url, open=open_page, **people)

    with contextlib.ExitStack() as stack:
        yield start
    assert problems == []


@pytest.fixture(scope="module")
def provider():
    """It asks for consent in a form at `site`. To a browser, that is not the console's site."""

    async def authorize(request):
        if request.method == "GET":
            buttons = '<button>Agree</button><button name="no">Refuse</button>'
            return HTMLResponse(f'<form method="post">{buttons}</form>')
        refusal = f"&error=access_denied&error_description={quote(HOSTILE)}"
        callback = provider.consent(f"{provider.url}/authorize?{request.url.query}")
        return RedirectResponse(callback + (refusal if await request.body() else ""), 303)

    pages = Starlette(routes=[Route("/authorize", authorize, methods=["GET", "POST"])])
    with Provider() as provider, running(pages) as url:
        provider.site = url.replace("127.0.0.1", "localhost")
        yield provider


def by_cookie(request):
    if person := request.cookies.get("who"):
        return ciel.Caller(PEOPLE[person][0], user=person, roles=PEOPLE[person][1])
    return None


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def messages(page):
    return page.get_by_role("log")


@pytest.mark.parametrize(
    "options", [{}, {"mount": "/help/desk", "authenticate": by_cookie}], ids=["alone", "mounted"]
)
def test_a_manager_edits_a_refund_and_the_customers_chat_finishes(serve, options):
    shop = serve(**options)
    customer, manager = shop.open("customer"), shop.open("clerk")
    expect(manager.get_by_text("Nothing is waiting")).to_be_visible()
    loads = []
    customer.on("load", loads.append)

    send(customer, REFUND)
    expect(messages(customer)).to_contain_text("Waiting for someone to approve this")
    expect(button(customer, "Approve")).to_have_count(0)

    expect(manager).to_have_title("(1) Inbox · Ciel")
    manager.get_by_role("link", name="refund").click()
    expect(manager.get_by_role("region", name="Conversation")).to_contain_text(REFUND)
    button(manager, "Edit…").click()
    expect(button(manager, "Approve")).to_be_hidden()
    for wrong, complaint in [("many", "must be a whole number"), ("0", "dollars")]:
        manager.get_by_label("dollars").fill(wrong)
        button(manager, "Approve with changes").click()
        expect(manager.get_by_role("alert")).to_contain_text(complaint)
    manager.get_by_label("dollars").fill("20")
    button(manager, "Approve with changes").click()

    expect(messages(customer)).to_contain_text(re.compile(r"The tool said:.*Paid back \$20", re.S))
    expect(messages(customer)).to_contain_text("Approved with changes by clerk")
    expect(manager.get_by_role("region", name="The call")).to_contain_text("Paid back $20")
    expect(manager).to_have_title("Inbox · Ciel")
    assert shop.desk.paid == [(1042, 20, "")]
    assert loads == []


@pytest.mark.parametrize(
    "options",
    [{}, {"mount": "/help/desk", "authenticate": by_cookie, "same_site": "Strict"}],
    ids=["alone", "mounted with a strict cookie"],
)
def test_a_user_signs_in_from_the_chat_and_disconnects(serve, provider, options):
    shop = serve(provider=provider, **options)
    shop.desk.script["Who am I?"] = tool_call("whoami")
    page = shop.open("customer")
    send(page, "Who am I?")
    page.get_by_role("link", name="Sign in to continue").click()
    button(page, "Refuse").click()
    expect(page.locator("main")).to_contain_text("access_denied")
    assert page.locator("main script, main img").count() == 0
    page.get_by_role("link", name="Go back").click()
    page.get_by_role("link", name="Sign in to continue").click()
    button(page, "Agree").click()
    expect(messages(page)).to_contain_text("The tool said: ann")
    expect(messages(page)).to_contain_text("Signed in to crm")
    chat = page.url
    assert chat.startswith(f"{shop.url}/chat?session=")

    page.get_by_role("link", name="Connections").click()
    button(page, "Disconnect crm").click()
    expect(page.get_by_role("link", name="Connect crm")).to_be_visible()
    page.goto(chat)
    send(page, "Who am I?")
    button(page, "Decline").click()
    expect(messages(page)).to_contain_text("Sign-in declined")


def test_an_answer_streams_and_a_reload_catches_up(serve):
    shop = serve()
    shop.desk.script["Prices?"] = f"It costs **49**{HOLD} dollars."
    page = shop.open("customer")
    send(page, "Prices?")
    expect(page.locator(".markdown strong")).to_have_text("49")
    page.reload()
    expect(page.locator(".markdown")).to_have_text("It costs 49")
    page.get_by_label("Message", exact=True).fill("A draft")
    shop.desk.go_on.set()
    expect(page.locator(".markdown")).to_have_text("It costs 49 dollars.")
    expect(button(page, "Send")).to_be_visible()
    expect(page.get_by_label("Message", exact=True)).to_have_value("A draft")

    page.get_by_role("link", name="New conversation").click()
    expect(messages(page)).to_contain_text("How can I help?")
    page.get_by_role("link", name="Prices?").click()
    expect(messages(page)).to_contain_text("It costs 49 dollars.")


def test_a_call_shows_progress_and_can_be_stopped_and_tried_again(serve):
    shop = serve()
    shop.desk.script["Where?"] = tool_call("track", order=1)
    page = shop.open("customer")
    send(page, "Where?")
    expect(page.get_by_role("progressbar")).to_have_attribute("value", re.compile("^1"))
    expect(messages(page)).to_contain_text("Asking the depot")
    button(page, "Stop").click()
    expect(button(page, "Try again")).to_be_visible()
    shop.desk.go_on.set()
    button(page, "Try again").click()
    expect(messages(page)).to_contain_text("The tool said")


def test_errors_of_models_and_tools_show_without_their_text(serve):
    shop = serve()
    shop.desk.script["Break."] = tool_call("echo", text="sword" + "fish", fails="by accident")
    shop.desk.script["Fail."] = ProviderError("The key is swordfish.")
    page = shop.open("customer")
    send(page, "Fail.")
    expect(messages(page)).to_contain_text("The model did not answer.")
    assert "swordfish" not in page.content()
    send(page, "Break.")
    expect(page.locator(".call .badge")).to_have_text("Failed")
    assert "swordfish" not in page.locator(".call .output").text_content()


def test_attachments_reach_the_model_and_too_many_are_refused(serve):
    shop = serve(config={"server": {"limits": {"attachments": 2}}})
    page = shop.open("customer")
    photo = {"name": f"{HOSTILE}.png", "mimeType": "image/png", "buffer": PIXEL}
    note = {"name": "note.txt", "mimeType": "text/plain", "buffer": b"It leaks."}
    page.set_input_files("#picker", [photo, note, note])
    expect(page.get_by_role("alert")).to_have_text("A message can have 2 files.")
    page.set_input_files("#picker", [photo, note])
    button(page, "Remove note.txt").click()
    expect(page.get_by_role("list", name="Attachments")).to_have_text(photo["name"])
    send(page, "Look.")
    expect(messages(page)).to_contain_text("Hello.")
    expect(page.get_by_alt_text("Attached image 1")).to_have_js_property("naturalWidth", 1)
    assert shop.desk.requests[0].messages[-1].media == (ciel.Media(PIXEL, "image/png"),)


def test_an_approver_decides_in_the_chat_and_supplies_a_result_there(serve):
    shop = serve()
    shop.desk.script["Count."] = tool_call("count_stock", item="lids")
    page = shop.open("manager", "/chat")
    send(page, REFUND)
    edit = page.get_by_role("link", name="Edit…").get_attribute("href")
    expect(shop.open("manager", edit).get_by_label("order", exact=True)).to_be_focused()
    button(page, "Approve").click()
    expect(messages(page)).to_contain_text("The tool said: Paid back $49.")
    expect(button(page, "Send")).to_be_visible()
    send(page, "Count.")
    button(page, "Enter the result…").click()
    page.get_by_label("Result", exact=True).fill("Twelve lids")
    button(page, "Send the result").click()
    expect(messages(page)).to_contain_text("The tool said: Twelve lids")


def test_a_request_is_denied_by_keyboard_while_the_inbox_changes(serve):
    shop = serve()
    turn = shop.customer.say(REFUND)
    page = shop.open("clerk")
    page.keyboard.press("j")
    with page.expect_navigation():
        page.keyboard.press("Enter")
    for _ in range(20):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent") == "Deny…":
            break
    page.keyboard.press("Enter")
    page.keyboard.type("The kettle is ")
    shop.neighbour.say(REFUND)
    expect(page).to_have_title("(2) Inbox · Ciel")
    page.keyboard.type("just fine")
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("region", name="The call")).to_contain_text("Denied by clerk")
    assert "The kettle is just fine" in shop.customer.turn(turn)["parts"][-1]["text"]
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Next request")).to_be_focused()
    assert shop.desk.paid == []


def test_an_expired_request_cannot_be_approved(serve):
    shop = serve(approval_ttl=timedelta(seconds=1))
    turn = shop.customer.say(REFUND)
    shop.customer.turn(turn)
    page = shop.open("manager", "/inbox?view=all")
    page.get_by_role("link", name="refund").click()
    expect(page.get_by_role("region", name="The call")).to_contain_text("before anyone answered")
    expect(button(page, "Approve")).to_have_count(0)


def test_signing_in_and_out_the_theme_and_a_lost_connection(serve):
    shop = serve()
    page = shop.open(None, "/runs")
    for token in ("wrong", token_of("customer")):
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        if token == "wrong":
            expect(page.get_by_role("alert")).to_have_text("The token is not valid.")
    expect(page).to_have_title("Runs · Ciel")

    button(page, "Switch the theme").click()
    page.goto(f"{shop.url}/chat")
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 22, 29)")

    page.context.set_offline(True)
    send(page, "Are you there?")
    expect(page.get_by_role("alert")).to_contain_text("did not answer")
    expect(page.get_by_role("status")).to_contain_text("Not up to date")
    page.context.set_offline(False)
    page.keyboard.press("Enter")
    expect(messages(page)).to_contain_text("Hello.")
    expect(page.locator("#connection")).to_be_hidden()

    button(page, "Sign out").click()
    expect(page).to_have_title("Sign in · Ciel")


def test_hostile_text_stays_text(serve):
    shop = serve()
    elsewhere = shop.url.replace("127.0.0.1", "localhost")
    reply = f"{HOSTILE}\n\n![logo]({elsewhere}/stolen) ![logo](/stolen) [a](javascript:alert(1))"
    shop.desk.script[HOSTILE] = reply + HOLD
    page = shop.open("manager", "/chat")

    def assert_is_text():
        expect(page.locator("main")).to_contain_text(HOSTILE[:30])
        assert page.locator("main script, main img, [onerror], [href^=javascript]").count() == 0
        assert page.title().endswith("Ciel")

    send(page, HOSTILE)
    expect(page.locator(".markdown")).to_contain_text(HOSTILE)
    expect(page.locator(".markdown")).to_contain_text("Image: logo (localhost)")
    assert_is_text()
    shop.desk.go_on.set()
    expect(button(page, "Send")).to_be_visible()
    session = page.url.partition("session=")[2]
    failed = shop.manager.say("1", tool_call("echo", text=HOSTILE, fails="politely"), session)
    unknown = shop.manager.say("2", tool_call(HOSTILE, **{HOSTILE: HOSTILE}), session)
    _, id = shop.manager.ask(tool_call("refund", order=1, dollars=1, note=HOSTILE), session)

    page.goto(f"{shop.url}/inbox/{id}")
    button(page, "Edit…").click()
    expect(page.get_by_label("note")).to_have_value(HOSTILE)
    assert_is_text()
    shop.manager.post(f"/api/approvals/{id}/deny", {"reason": HOSTILE})
    paths = [f"/runs/{turn['run_id']}" for turn in (failed, unknown)]
    for path in [*paths, "/runs", f"/inbox/{id}?view=all", f"/chat?session={session}"]:
        page.goto(shop.url + path)
        assert_is_text()


def test_every_page_passes_axe_in_both_themes_and_fits_a_phone(serve, provider):
    axe = (node_modules(AXE) / "axe-core/axe.min.js").read_text("utf-8")
    shop = serve(provider=provider)
    shop.manager.say("Prices?", MARKDOWN, "all")
    paid, first = shop.manager.ask(tool_call("refund", order=1, dollars=9), "all")
    shop.manager.post(f"/api/approvals/{first}/approve", {"arguments": {"note": "long" * 40}})
    shop.manager.turn(paid)
    failed = shop.manager.say("Fail.", tool_call("echo", text="No.", fails="politely"), "all")
    _, parcel = shop.manager.ask(tool_call("ship", parcel=1, to={"city": "Lima"}), "all")
    shop.manager.ask(tool_call("pay", to=STRANGER), "all")
    shop.manager.ask(tool_call("whoami"), "all")
    _, stock = shop.customer.ask(tool_call("count_stock", item="lids"))
    page = shop.open("manager")
    found = []

    def check(path, opener=None):
        page.set_viewport_size({"width": 1280, "height": 900})
        assert page.goto(shop.url + path).status < 500
        if opener:
            button(page, opener).click()
        page.evaluate("document.querySelectorAll('details').forEach((each) => each.open = true)")
        page.evaluate(axe)
        # The second theme is checked at a phone's width, which covers both in half the time.
        for theme in ("light", "dark"):
            page.emulate_media(color_scheme=theme)
            if theme == "dark":
                page.set_viewport_size(PHONE)
            report = page.evaluate("axe.run({resultTypes: ['violations']})")
            for violation in report["violations"]:
                if violation["impact"] in ("serious", "critical"):
                    found.append((path, theme, violation["id"], violation["nodes"][0]["html"]))
        too_wide = page.evaluate(
            """[...document.querySelectorAll("html, main, .list, .detail, .transcript")]
               .filter((each) => each.scrollWidth > each.clientWidth).map((each) => each.tagName)"""
        )
        found.extend((path, "too wide", name) for name in too_wide)

    check(f"/inbox/{parcel}", "Edit…")
    check(f"/inbox/{stock}", "Enter the result…")
    for path in ["/chat?session=all", "/chat?list=1", "/inbox", f"/inbox/{first}?view=all"]:
        check(path)
    for path in ["/runs", f"/runs/{paid['run_id']}", f"/runs/{failed['run_id']}", "/runs/none"]:
        check(path)
    check("/usage")
    check("/tools")
    page.goto(f"{shop.url}/connect/wiki")
    button(page, "Agree").click()
    expect(page.get_by_role("heading")).to_have_text("You are connected")
    check("/connect/wiki/done")
    check("/connections")
    page.context.clear_cookies()
    check("/?sign_in=failed")
    assert found == []
