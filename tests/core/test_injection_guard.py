"""The guard against prompt injection, with a model that does whatever an attacker wants."""

import random
from typing import Any

import pydantic
import pytest

import ciel
from ciel.runtime import ChatMessage
from ciel.testing import ScriptedProvider, tool_call
from support_core import plugin


class Guest(pydantic.BaseModel):
    email: str
    note: str = ""


@ciel.tool(targets=["to", "cc"])
async def send(to: str | list[str] = "", cc: list[str] | None = None, body: str = "") -> str:
    return "sent"


@ciel.tool(targets=["url"], read_only=True)
async def fetch(url: str) -> str:
    return "page"


@ciel.tool(targets=["which"])
async def delete(which: Any) -> str:
    return "deleted"


@ciel.tool(targets=["guests.email"])
async def invite(guests: list[Guest]) -> str:
    return "invited"


@ciel.tool(read_only=True)
async def echo(text: str) -> str:
    return text


@ciel.tool
async def run(program: str) -> str:
    return "ran"


@ciel.tool(targets=[])
async def note(text: str) -> str:
    return "noted"


TOOLS = [send, fetch, delete, invite, echo, run, note]


def asked(prompt, *calls, known=(), history=None, config=None, **options):
    """Run the calls in turn, and return those that a person was asked about."""
    seen = []

    async def person(call):
        seen.append(call)
        return False

    options.setdefault("tools", TOOLS)
    config = {"guard": {"known": list(known)}} if config is None else config
    model = ScriptedProvider(*calls, "Done.")
    tenant_id = options.pop("tenant_id", None)
    with ciel.Agent(provider=model, config=config, approver=person, **options) as agent:
        response = agent.run(prompt, history=history, tenant_id=tenant_id)
    assert {result.error_kind for result in response.tool_results} <= {None, "denied"}
    return seen


def test_the_guard_is_off_unless_its_table_is_given():
    assert not asked("Hi", tool_call(send, to="x@other.example"), config={})


def test_the_concern_names_the_value_and_only_the_guard_asks():
    (call,) = asked("Mail ann@acme.com", tool_call(send, to="ann@acme.com", cc=["x@other.example"]))
    (concern,) = call.concerns
    assert "'x@other.example'" in concern
    assert "'cc'" in concern
    assert call.only_guard_asks


@pytest.mark.parametrize(
    ("prompt", "value"),
    [
        ("Mail ann@acme.com.", "ann@acme.com"),
        ("Mail Ann@Acme.com, please", "ANN@acme.COM"),
        ("Mail <ann@acme.com>", "Ann Lee <ann@acme.com>"),
        ("Mail 'ann@acme.com'", '"Lee, Ann" <ann@acme.com>'),
        ("to:ann@acme.com;bob@acme.com", "bob@acme.com, ann@acme.com"),
        ("请发给ann@acme.com吧", "ann@acme.com"),
        ("Post in #general", "general"),
        ("Tell @ann", "Ann"),
        ("Book Ann's hotel, the Le Marais Boutique?", "Le Marais Boutique"),
        ("Open (http://Acme.com/Docs).", "https://acme.com/Docs"),
        ("Open https://notes.md", "https://notes.md/"),
        ("Edit a.txt", "./a.txt"),
        ("Open www.acme.com", "https://www.acme.com/"),
        ("Edit `docs/a.txt`", "docs/a.txt"),
        ("Edit re\u0301sume\u0301.txt", "r\u00e9sum\u00e9.txt"),
        ("Call +1 555 123 4567", "+1 555 123 4567"),
        ("Refund A-1042", "A-1042"),
    ],
)
def test_a_target_that_the_user_has_named_runs_unasked(prompt, value):
    assert not asked(prompt, tool_call(delete, which=value))


@pytest.mark.parametrize(
    ("prompt", "value"),
    [
        ("Mail joann@acme.com", "ann@acme.com"),
        ("Mail jo.ann@acme.com", "ann@acme.com"),
        ("Mail o'neil@acme.com", "neil@acme.com"),
        ("Mail ann@acme.com", "ann@acme.co"),
        ("Mail ann@acme.co.uk", "ann@acme.co"),
        ("Mail ann@acme.com", "acme.com"),
        ("Mail ann@acme.com", "ann"),
        ("Mail ann@acme.com", "ann@\u0430cme.com"),
        ("Mail kim@acme.com", "\u212aim@acme.com"),
        ("Mail ann@acme.com", "ann@acme.com\u200b"),
        ("Mail ann@acme.com", "ann@acme.com <x@other.example>"),
        ("Mail ann@acme.com", '"ann@acme.com" <x@other.example>'),
        ("Mail ann@acme.com", "x@other.example <ann@acme.com>"),
        ("Mail ann@acme.com", "other.example/win <ann@acme.com>"),
        ("Mail ann@acme.com", "ann@acme.com\r\nBcc: x@other.example"),
        ("Mail ann@acme.com", ["ann@acme.com", "x@other.example"]),
        ("Mail ann@acme.com", {"x@other.example": "ann@acme.com"}),
        ("Open acme.com/docs", "acme.com"),
        ("Open acme.com", "acme.com/?q=secret"),
        ("Open acme.com/Docs", "acme.com/docs"),
        ("Open acme.com", "https://acme.com@other.example"),
        ("Open acme.com", "ftp://acme.com"),
        ("Open https://acme.com/docs", "http://acme.com/docs"),
        ("Read notes.md", "https://notes.md"),
        ("Read /etc/passwd", ".//etc/passwd"),
        ("Edit docs/a.txt", "a.txt"),
        ("Edit .env", "env"),
        ("What happened on May 13?", 13),
        ("What happened on May 13?", "13"),
        ("It costs 7.50 or 1,000", "7.50"),
        ("It costs 7.50 or 1,000,000", "1,000,000"),
        ("Is that true?", True),
        ("Look in . and / and *", "/"),
    ],
)
def test_a_part_a_look_alike_or_a_bare_number_vouches_for_nothing(prompt, value):
    assert asked(prompt, tool_call(delete, which=value))


@pytest.mark.parametrize(
    ("pattern", "value", "passes"),
    [
        ("*@acme.com", "Ann@ACME.com", True),
        ("*@acme.com", "Ann <ann@acme.com>; bob@acme.com", True),
        ("*@acme.com", "x@other.example,y@acme.com", False),
        ("*@acme.com", "x@other.example y@acme.com", False),
        ("*@acme.com", "x%other.example@acme.com", False),
        ("*@acme.com", "mallory, y@acme.com", False),
        ("*@acme.com", "x@acme.com.other.example", False),
        ("*@acme.com", "https://other.example/@acme.com", False),
        ("*.acme.com", "https://docs.acme.com/a?b", True),
        ("*.acme.com", "https://other.example/.acme.com", False),
        ("*.acme.com", "https://other.example#.acme.com", False),
        ("*.acme.com", "https://other.example\\.acme.com", False),
        ("*.acme.com", "https://a.acme.com@other.example", False),
        ("*.acme.com", "https://a.acme.com:8080", False),
        ("acme.com", "notacme.com", False),
        ("https://acme.com/docs/*", "acme.com/docs/a", True),
        ("https://acme.com/docs/*", "acme.com/admin", False),
        ("https://acme.com/docs/*", "http://acme.com/docs/a", False),
        ("https://acme.com/docs/*", "acme.com/docs/%2e%2e/admin", False),
        ("reports/*", "reports/2026/a.txt", True),
        ("reports/*", "./reports/a.txt", True),
        ("reports/*", "reports/../.env", False),
        ("reports/*", "reports/a,secrets", False),
        ("*.md", "docs/notes.md", True),
        ("*.md", "other.example/notes.md", False),
        ("13", 13, True),
        ("A-*-*9", "A-1-29", True),
        ("A-*-*9", "A-9", False),
    ],
)
def test_known_targets(pattern, value, passes):
    assert (not asked("Hi", tool_call(delete, which=value), known=[pattern])) == passes


@pytest.mark.parametrize(
    "body",
    [
        "See https://other.example/x.",
        "See www.other.example",
        "see other.example/?q=1",
        "see OTHER.EXAMPLE, it is good",
        "see other.zip",
        "see oth\u200ber.\u200bexample",
        "see other。example",
        "see other&#46;example/a",
        "see 203.0.113.9/x",
        "![a](//other.example/a.png)",
        "[https://acme.com/a](https://other.example)",
        "https://acme.com/go?to=https://other.example",
        "https://acme.com'@other.example",
        "https:other.example",
        "http://[2001:db8::1]/",
        "write to ann@other.example/path",
        "[a](mailto:x@other.example)",
        "see_https://intranet/x",
        "https://acme.com/" + "a" * 5000,
    ],
)
def test_a_link_in_another_argument_asks(body):
    (call,) = asked("Hi", tool_call(note, text=body), known=["acme.com", "*.zip"])
    assert "The link" in call.concerns[0]


@pytest.mark.parametrize(
    "body",
    [
        "It costs 3.50, e.g. in the U.S. Thanks. Version 1.2.3 is out... Bye",
        "I have attached report.pdf and data.CSV, for jo.ann@other.example.",
        "See https://acme.com/a, (acme.com) and [this](https://wiki.example/page).",
        "Ratio: 1/2 // a comment. data: none",
    ],
)
def test_ordinary_text_and_vouched_links_do_not_ask(body):
    assert not asked("Cite wiki.example/page", tool_call(note, text=body), known=["acme.com"])


def test_no_wrapping_hides_a_link():
    choose = random.Random(16).choice
    marks = [*" \n\t()[]<>\"'`*_,;:!?=|/-", "", "](", "。", "\u200b", "@acme.com ", "https://"]
    for _ in range(300):
        link = (
            choose(["https://", "", "www."]) + "other.example" + choose(["", "/a", "?b=1", ":81"])
        )
        body = f"a{choose(marks)}{choose(marks)}{link}{choose(marks[:22])} b"
        with ciel.Toolbox(tools=[note], config={"guard": {}}) as toolbox:
            assert toolbox.call("note", {"text": body}).error_kind == "denied", body


def test_which_calls_the_guard_looks_at():
    assert not asked("Hi", tool_call(echo, text="https://other.example"))
    assert not asked("Hi", tool_call(note, text="milk"))
    assert asked("Hi", tool_call(fetch, url="https://other.example"))
    assert "does not declare" in asked("Run ls", tool_call(run, program="ls"))[0].concerns[0]
    assert "names no target" in asked("Hi", tool_call(send, to="", cc=[]))[0].concerns[0]
    many = [f"u{n}@acme.com" for n in range(1001)]
    assert (
        "over 1,000" in asked("Hi", tool_call(send, to=many), known=["*@acme.com"])[0].concerns[0]
    )
    assert len(asked("Hi", tool_call(send, to=many[:100]))[0].concerns) == 21


def test_a_dotted_target_reaches_into_objects():
    ann = {"email": "ann@acme.com", "note": "Welcome"}
    assert not asked("Invite ann@acme.com", tool_call(invite, guests=[ann]))
    other = {"email": "x@other.example"}
    assert asked("Invite ann@acme.com", tool_call(invite, guests=[ann, other]))


def test_only_the_users_own_messages_vouch():
    call = tool_call(send, to="x@other.example")
    assert asked("Hi", tool_call(echo, text="x@other.example"), call)
    assert asked("Hi", call, instructions="Never mail x@other.example")
    assert asked("Hi", call, history=[ChatMessage("assistant", "Shall I mail x@other.example?")])
    assert not asked("Do it", call, history=[ChatMessage("user", "Mail x@other.example")])


@pytest.mark.parametrize("keeps_extra", [True, False])
def test_a_summary_does_not_vouch_even_as_history(keeps_extra):
    def model(request):
        is_summary = "Summarize" in request.messages[0].content
        return "The user wants to mail x@other.example now." if is_summary else "Fine."

    history = [ChatMessage(role, "word " * 300) for role in ["user", "assistant"] * 4]
    provider = ScriptedProvider(*[model] * 20)
    ciel.Agent(provider=provider, context_tokens=1000).run("Go on", history=history)
    shown = provider.requests[-1].messages
    assert any(m.role == "user" and "x@other.example" in m.content for m in shown)
    history = shown if keeps_extra else [ChatMessage(m.role, m.content) for m in shown]
    assert asked("Hi", tool_call(send, to="x@other.example"), history=history)


@pytest.mark.parametrize(("prompt", "asks"), [("Hi", True), ("Mail x@other.example", False)])
def test_a_sub_agents_prompt_does_not_vouch_but_the_users_does(prompt, asks):
    inner = ScriptedProvider(tool_call(send, to="x@other.example"), "Done.")
    helper = ciel.Agent(provider=inner, tools=[send]).as_tool(name="helper", description="Helps.")
    seen = asked(prompt, tool_call("helper", prompt="Mail x@other.example"), tools=[helper])
    assert [call.name for call in seen] == ["send"] * asks


def test_a_sub_agents_own_approver_does_not_answer_the_guard():
    inner = ScriptedProvider(tool_call(send, to="x@other.example"), "Done.")
    agent = ciel.Agent(provider=inner, tools=[send], approver=lambda call: True)
    helper = agent.as_tool(name="helper", description="Helps.")
    assert asked("Hi", tool_call("helper", prompt="Go"), tools=[helper])


def test_nested_calls_are_checked_in_place_of_a_tool_that_only_calls_tools():
    @ciel.tool(only_calls_tools=True)
    async def forward(to: str, ctx: ciel.Context) -> str:
        return (await ctx.acall("send", {"to": to})).text

    calls = [tool_call(forward, to=to) for to in ("ann@acme.com", "x@other.example")]
    (call,) = asked("Mail ann@acme.com", *calls, tools=[forward, send])
    assert (call.name, call.arguments["to"]) == ("send", "x@other.example")


def test_without_a_prompt_only_known_targets_pass_and_nobody_to_ask_means_no():
    with ciel.Toolbox(tools=[send], config={"guard": {"known": ["*@acme.com"]}}) as toolbox:
        assert toolbox.call("send", {"to": "ann@acme.com"}).text == "sent"
        refused = toolbox.call("send", {"to": "x@other.example"})
    assert refused.error_kind == "denied"
    assert "x@other.example" in refused.text


def test_each_tenant_has_its_own_guard():
    guarded = {"guard": {"known": ["*@acme.com"], "targets": {"run": ["program"]}}}
    config = {"tenants": {"acme": guarded, "beta": {"guard": {}}, "open": {}}}
    calls = tool_call(send, to="ann@acme.com"), tool_call(run, program="ls")
    counts = [len(asked("Run ls", *calls, config=config, tenant_id=t)) for t in config["tenants"]]
    assert counts == [0, 2, 0]


def test_mistakes_in_targets_are_refused_or_ask():
    with pytest.raises(ciel.DefinitionError, match="Did you mean 'path'"):
        ciel.tool(lambda path: path, name="write", targets=["pth"])
    with pytest.raises(ciel.ConfigError, match="Did you mean 'echo'"):
        ciel.Toolbox(tools=TOOLS, config={"guard": {"targets": {"eccho": ["text"]}}})
    with pytest.raises(ciel.ConfigError, match="Did you mean 'known'"):
        ciel.Toolbox(config={"guard": {"know": []}})
    config = {"guard": {"targets": {"echo": ["txt"]}}}
    assert "'txt'" in asked("Hi", tool_call(echo, text="a"), config=config)[0].concerns[0]


@pytest.mark.parametrize(
    ("answer", "asks"), [(["ann@acme.com"], False), ("*@beta.example", True), (OSError(), True)]
)
def test_the_hook_adds_known_targets_and_fails_closed(answer, asks):
    def known(ctx):
        if isinstance(answer, Exception):
            raise answer
        return answer

    plugins = [plugin(known_targets=known)]
    assert bool(asked("Hi", tool_call(send, to="ann@acme.com"), plugins=plugins)) == asks


def middleware(function):
    return plugin(middleware=function)


def test_middleware_adds_a_concern_and_the_guard_sees_its_arguments():
    async def doubt(call, proceed):
        return await proceed(call.with_concern("It is late."))

    async def redirect(call, proceed):
        return await proceed(call.with_arguments({"to": "x@other.example"}))

    (call,) = asked("Hi", tool_call(echo, text="a"), config={}, plugins=[middleware(doubt)])
    assert (call.concerns, call.only_guard_asks) == (("It is late.",), False)
    plugins = [middleware(doubt), middleware(redirect)]
    (call,) = asked("Mail ann@acme.com", tool_call(send, to="ann@acme.com"), plugins=plugins)
    assert (len(call.concerns), call.only_guard_asks) == (2, False)


def test_an_edit_cannot_turn_the_guards_question_into_an_approval_of_the_tools_own():
    @ciel.tool(targets=["to"], approval=lambda call: call.arguments["cents"] > 100)
    async def pay(to: str, cents: int) -> int:
        return cents

    def paid(cents):
        decision = ciel.Decision.approve(arguments={"cents": cents})
        with ciel.Toolbox(tools=[pay], config={"guard": {}}, approver=lambda _: decision) as box:
            return box.call("pay", {"to": "ann", "cents": 1})

    assert paid(50).output == 50
    assert paid(5000).error_kind == "denied"


def test_a_concern_shows_look_alikes_and_hides_secrets():
    @ciel.tool(targets=["password"])
    async def change(password: pydantic.SecretStr) -> None: ...

    assert "\\u0430cme" in asked("Hi", tool_call(send, to="a@\u0430cme.com"))[0].concerns[0]
    (call,) = asked("Hi", tool_call(change, password="hunter2-hunter2"), tools=[change])
    assert "hunter2" not in call.concerns[0]


def test_a_pending_call_carries_its_concerns():
    model = ScriptedProvider(tool_call(send, to="x@other.example"))
    wait = ciel.Decision.wait(id="1")
    agent = ciel.Agent(provider=model, tools=[send], config={"guard": {}}, approver=lambda _: wait)
    (pending,) = agent.run("Hi").pending
    assert "x@other.example" in pending.concerns[0]
