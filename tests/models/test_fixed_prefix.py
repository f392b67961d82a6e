"""Whole runs against a server that binds thinking to all that came before it, as Claude's does."""

import hashlib
import itertools
import json

import pytest

import ciel
from ciel.providers import BadRequestError
from ciel.runtime import ChatRequest, ToolSearch, ToolSpec
from ciel_ledger import Ledger
from support_models import Answer, chat, event_stream, saved
from support_wires import CHAT, MESSAGES, RESPONSES, SIGNATURE, WIRES, Reply

pytestmark = pytest.mark.anyio

BOUND = (
    "messages.1.content.0: Invalid `signature` in `thinking` block. "
    "The block is bound to a different conversation."
)


class Claude:
    """Gives the replies in turn, each with thinking, and checks each request as the API does."""

    def __init__(self, server, *replies):
        self.replies, self.accepted, self.refusals = list(replies), [], []
        server.answers[:] = [self.answer] * 50

    def answer(self, request):
        body = request.body
        if problem := self.problem(body):
            self.refusals.append(problem)
            return Answer(MESSAGES.error(400, problem), 400)
        self.accepted.append(body)
        reply = self.replies.pop(0)
        assert {name for _, name, _ in reply.calls} <= self.visible_tools(body)
        events = MESSAGES.events(reply)
        halves = (e["delta"] for e in events if "signature" in e.get("delta", ()))
        next(halves)["signature"], next(halves)["signature"] = self.sign(body, body["messages"]), ""
        return Answer(event_stream(events))

    def sign(self, body, messages):
        prefix = json.dumps([body.get("system"), body.get("tools"), messages])
        return hashlib.sha256(prefix.encode()).hexdigest()

    def problem(self, body):
        for position, message in enumerate(body["messages"]):
            expected = self.sign(body, body["messages"][:position])
            if any(block.get("signature", expected) != expected for block in message["content"]):
                return BOUND
        if any({block["type"] for block in found} != {"tool_reference"} for found in lists(body)):
            return "Tool definitions cannot be mixed with other content."
        unknown = self.visible_tools(body) - {tool["name"] for tool in body.get("tools", ())}
        return unknown and f"Tools {unknown} are not defined."

    def visible_tools(self, body):
        loaded = {tool["name"] for tool in body.get("tools", ()) if not tool.get("defer_loading")}
        return loaded | {block["tool_name"] for found in lists(body) for block in found}


def lists(body):
    blocks = [block for message in body["messages"] for block in message["content"]]
    return [block["content"] for block in blocks if isinstance(block.get("content"), list)]


def calling(name, **arguments):
    return Reply("", [(f"call_{name}", name, arguments)], signed=True)


def saying(text):
    return Reply(text, signed=True)


def tools(count=200):
    def numbered(number):
        async def report() -> int:
            return number

        return ciel.tool(report, name=f"report_{number}", description=f"About topic{number}x.")

    return [numbered(number) for number in range(count)]


def two_searches():
    return [
        *(calling("search_tools", query="topic70x"), calling("report_70")),
        *(calling("search_tools", query="topic150x"), calling("report_150"), saying("Done.")),
    ]


def assert_each_starts_the_next(bodies, conversation):
    for earlier, later in itertools.pairwise(bodies):
        assert later[conversation][: len(earlier[conversation])] == earlier[conversation]
        assert json.dumps({**later, conversation: None}) == json.dumps(
            {**earlier, conversation: None}
        )


async def test_two_searches_among_200_tools_keep_the_prefix_across_runs(server, fresh):
    second_run = [calling("report_70"), calling("search_tools", query="topic9x")]
    replies = [
        calling("report_3"),
        *two_searches(),
        *second_run,
        calling("report_9"),
        saying("So."),
    ]
    claude, history, outputs = Claude(server, *replies), [], []
    for prompt in ("Tell me about topic3x.", "And now topic9x?"):
        provider = fresh(MESSAGES, default_model="claude-opus-5-5")
        async with ciel.Agent(provider=provider, tools=tools(), instructions="Be brief.") as agent:
            run = await agent.arun(prompt, history=history)
        history = list(map(saved, run.messages))
        outputs += [result.output for result in run.tool_results if result.name != "search_tools"]

    assert (outputs, claude.refusals, len(claude.accepted)) == ([3, 70, 150, 70, 9], [], 10)
    assert_each_starts_the_next(claude.accepted, "messages")
    first, last = claude.accepted[0], claude.accepted[-1]
    assert len(first["tools"]) == 201
    assert len(claude.visible_tools(first)) <= 17
    assert json.dumps(last).count('"signature"') == 9


async def test_a_deploy_adds_a_tool_while_a_run_waits_for_approval(server, fresh, tmp_path):
    paid = []

    @ciel.tool(approval=True)
    async def refund(order: int) -> None:
        paid.append(order)

    claude = Claude(server, calling("refund", order=7), calling("report_0"), saying("Refunded."))
    database = f"sqlite:///{tmp_path}/ciel.db"
    agent = ciel.Agent(provider=fresh(MESSAGES), tools=[refund], plugins=[Ledger(database)])
    async with agent:
        run = await agent.arun("Refund order 7.", tenant_id="acme")
    assert run.status == "waiting"

    ledger, deployed = Ledger(database), [refund, *tools(1)]
    async with ciel.Agent(provider=fresh(MESSAGES), tools=deployed, plugins=[ledger]) as agent:
        (approval,) = await ledger.apending(tenant_id="acme")
        await ledger.aapprove(approval.id, tenant_id="acme", by="manager")
        resumed = await agent.aresume(run.run_id, tenant_id="acme")
    assert (resumed.text, paid, claude.refusals) == ("Refunded.", [7], [BOUND])

    claude.replies.append(saying("Welcome."))
    agent = ciel.Agent(provider=fresh(MESSAGES), tools=deployed, plugins=[Ledger(database)])
    async with agent:
        stored = await agent.aresume(run.run_id, tenant_id="acme")
        await agent.arun("Thanks.", history=stored.messages, tenant_id="acme")
    assert claude.refusals == [BOUND]
    assert json.dumps(claude.accepted[-1]).count('"signature"') == 2


async def test_instructions_that_change_with_every_request_are_refused_once(server, fresh):
    claude, clock = Claude(server, *[calling("report_0")] * 4, saying("Done.")), itertools.count()
    options = {"tools": tools(1), "instructions": lambda _: f"It is {next(clock)} o'clock."}
    async with ciel.Agent(provider=fresh(MESSAGES), **options) as agent:
        run = [event async for event in agent.astream("Hi")][-1].response
    assert (run.text, claude.refusals) == ("Done.", [BOUND])


async def test_a_server_that_cannot_defer_gets_the_found_tools_in_the_list(server, fresh):
    claude = Claude(server, *two_searches())
    refusal = Answer(
        MESSAGES.error(400, "tools.1.defer_loading: Extra inputs are not permitted"), 400
    )
    server.answers.insert(0, refusal)
    async with ciel.Agent(provider=fresh(MESSAGES), tools=tools()) as agent:
        assert (await agent.arun("Hi")).text == "Done."
    assert "defer_loading" not in json.dumps(claude.accepted)
    assert claude.refusals == [BOUND]


async def test_a_found_tool_that_the_caller_has_lost_is_not_referred_to(server, fresh):
    claude = Claude(server, *two_searches(), saying("Welcome."))
    async with ciel.Agent(provider=fresh(MESSAGES), tools=tools()) as agent:
        run = await agent.arun("Hi")
    async with ciel.Agent(provider=fresh(MESSAGES), tools=tools(100)) as agent:
        assert (await agent.arun("Thanks.", history=run.messages)).text == "Welcome."
    assert "report_150" not in claude.visible_tools(claude.accepted[-1])


async def test_openai_is_given_found_tools_where_they_were_found(server, fresh):
    server.answers += map(RESPONSES.answer, two_searches())
    options = {"defer_tools": True}
    async with ciel.Agent(provider=fresh(RESPONSES), tools=tools(), options=options) as agent:
        assert (await agent.arun("Tell me about topic3x.")).text == "Done."
    bodies = [request.body for request in server.requests]
    assert_each_starts_the_next(bodies, "input")
    added = [item for item in bodies[-1]["input"] if item.get("type") == "additional_tools"]
    assert [item["tools"][0]["name"] for item in added] == ["report_70", "report_150"]
    assert bodies[1]["input"][-1] == {**added[0], "role": "developer"}
    assert SIGNATURE in json.dumps(bodies[-1])


def searching(model, count=2, description="", **options):
    search = ToolSearch("search_tools", tuple(ToolSpec(f"t{n}", description) for n in range(count)))
    offered = (ToolSpec("search_tools"), ToolSpec("t0"))
    return ChatRequest(chat().messages, offered, model, options=options, search=search)


@pytest.mark.parametrize(
    ("request_", "deferred"),
    [
        (searching("claude-haiku-4-5"), ["t1"]),
        (searching("claude-opus-5-5", 3, tool_choice="t2"), ["t1"]),
        (searching("claude-opus-5-5", defer_tools=False), []),
        (searching("claude-opus-5-5", 2_001), []),
        (searching("claude-opus-5-5", 2, "x" * 999_000), ["t1"]),
        (searching("claude-opus-5-5", 2, "x" * 1_000_000), []),
        (searching("claude-opus-4-1-20250805"), []),
        (searching("deepseek-chat"), []),
        (searching("deepseek-chat", defer_tools=True), ["t1"]),
    ],
)
async def test_tools_are_deferred_where_the_model_can_load_them(exchange, request_, deferred):
    body, _ = await exchange(MESSAGES, request_)
    assert [tool["name"] for tool in body["tools"] if tool.get("defer_loading")] == deferred


async def test_the_option_to_defer_reaches_no_vendor(exchange):
    for wire in WIRES:
        body, _ = await exchange(wire, searching("m", defer_tools=True))
        assert "defer_tools" not in json.dumps(body)
    with pytest.raises(BadRequestError, match="true or false"):
        await exchange(CHAT, searching("m", defer_tools="no"))


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        ({}, {"type": "ephemeral"}),
        ({"cache_control": False}, "nothing"),
        ({"cache_control": None}, "nothing"),
        ({"cache_control": {"type": "ephemeral", "ttl": "1h"}}, {"type": "ephemeral", "ttl": "1h"}),
    ],
)
async def test_anthropics_prompt_cache_is_on_by_default(exchange, options, sent):
    body, _ = await exchange(MESSAGES, chat(**options))
    assert body.get("cache_control", "nothing") == sent


@pytest.mark.parametrize(("limit", "stream"), [(None, True), (64_000, True), (1_000, None)])
async def test_a_long_reply_of_anthropic_is_streamed_inside(exchange, limit, stream):
    body, choice = await exchange(MESSAGES, chat(max_tokens=limit))
    assert (body["max_tokens"], body.get("stream")) == (limit or 32_000, stream)
    assert choice.message.content == "Fine."
