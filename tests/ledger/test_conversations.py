"""`Agent(remember=True)`: whose a conversation is, its order, and messages while a run waits."""

import asyncio
import itertools
import json
import random
from datetime import timedelta

import pytest

import ciel
from ciel.providers import BadRequestError, ChatProvider, ContextTooLongError, UnavailableError
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, Usage, repair_messages
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger
from ledger.conftest import TABLES

ANA = {"tenant_id": "acme", "user": "ana", "session_id": "s1"}


class Echo(ChatProvider):
    """Answers with the last prompt, and a request for a summary with "Summed up."."""

    def __init__(self, pause=0):
        self.requests, self.summaries, self.pause = [], [], pause

    async def complete(self, request):
        is_summary = request.messages[0].content.startswith("Summarize")
        (self.summaries if is_summary else self.requests).append(request)
        await asyncio.sleep(self.pause)
        text = "Summed up." if is_summary else f"re {request.messages[-1].content}"
        return ChatResponse(ChatChoice(ChatMessage("assistant", text)), usage=Usage(input_tokens=1))


def texts(messages):
    return [message.content for message in messages]


def transcript(ledger, **who):
    who = ANA | who
    return ledger.messages(who.pop("session_id"), **who)


def assert_valid(messages):
    messages = tuple(messages)
    assert repair_messages(messages) == messages


def chat(desk, *replies, **options):
    model = ScriptedProvider(*replies)
    return ciel.Agent(provider=model, toolbox=desk.toolbox(), remember=True, **options), model


def test_a_conversation_outlasts_its_process_and_is_one_users(url):
    def say(text, remember=True, **who):
        with Ledger(url) as ledger:
            model = Echo()
            agent = ciel.Agent(provider=model, plugins=[ledger], remember=remember)
            response = agent.run(text, **ANA | who)
            assert texts(response.messages) == [*texts(model.requests[0].messages), f"re {text}"]
            return texts(model.requests[0].messages)

    say("one")
    assert say("two") == ["one", "re one", "two"]
    for other in ({"tenant_id": "globex"}, {"user": "bo"}, {"user": None}, {"session_id": "s2"}):
        assert say("mine", **other) == ["mine"]
    assert say("label", remember=False) == ["label"]
    assert say("alone", session_id=None) == say("alone", session_id=None) == ["alone"]
    with Ledger(url) as ledger:
        assert texts(transcript(ledger)) == ["one", "re one", "two", "re two"]
        assert transcript(ledger, user="eve") == []


def test_memory_names_what_it_needs(ledger):
    with pytest.raises(ciel.ConfigError, match="ledger"):
        ciel.Agent(provider=Echo(), remember=True)
    agent = ciel.Agent(provider=Echo(), plugins=[ledger], remember=True)
    with pytest.raises(ValueError, match="Leave out history="):
        agent.run("Hi", history=[{"role": "user", "content": "x"}], **ANA)
    with pytest.raises(ValueError, match="non-empty"):
        agent.run("Hi", session_id="")


@pytest.mark.anyio
async def test_messages_at_once_take_turns(url):
    with Ledger(url) as one, Ledger(url) as other:
        model = Echo(pause=0.02)
        agents = [
            ciel.Agent(provider=model, plugins=[each], remember=True) for each in (one, other)
        ]
        await asyncio.gather(*[agents[n % 2].arun(f"m{n}", **ANA) for n in range(6)])
        said = texts(transcript(one))
    assert sorted(said[::2]) == [f"m{n}" for n in range(6)]
    assert said[1::2] == [f"re {text}" for text in said[::2]]
    assert [texts(r.messages) for r in model.requests] == [said[:n] for n in range(1, 12, 2)]


@pytest.mark.anyio
async def test_the_turn_of_a_dead_process_passes_on(ledger, sql):
    agent = ciel.Agent(provider=Echo(), plugins=[ledger], remember=True)
    dead = await agent.steps.start("lost", **ANA)
    await ledger.save(dead, expected_version=None)
    store = agent.toolbox.plugins.ask_one("ciel_conversation_store")
    assert await store.take_turn(dead, lease=60) == 0
    assert ledger.run(dead.info.run_id, tenant_id="acme").is_active
    following = asyncio.create_task(agent.arun("next", **ANA))
    assert (await agent.arun("elsewhere", **ANA | {"session_id": "s2"})).status == "done"
    assert not following.done()
    sql(f"UPDATE ciel_turns SET alive_until = '2000-01-01' WHERE run_id = '{dead.info.run_id}'")
    await following
    assert texts(transcript(ledger)) == ["lost", "next", "re next"]


def test_a_failed_run_frees_the_turn_and_can_be_finished_later(desk, ledger):
    down = UnavailableError("Down.", retryable=False)
    agent, model = chat(desk, down, "Second.", "First.")
    with pytest.raises(UnavailableError) as failure:
        agent.run("first", **ANA)
    assert not ledger.run(failure.value.run.run_id, tenant_id="acme").is_active
    agent.run("second", **ANA)
    assert agent.resume(failure.value.run.run_id, tenant_id="acme").text == "First."
    last = model.requests[-1].messages[-1]
    assert (last.role, last.content.endswith(": first")) == ("user", True)


def test_a_result_takes_the_place_of_the_wait_if_nothing_came_between(desk, ledger):
    agent, _ = chat(desk, tool_call("refund", order="A1"), "Done.")
    run = agent.run("Refund A1.", **ANA)
    waiting = transcript(ledger)[-1]
    assert (waiting.is_open, waiting.is_error) == (True, False)
    assert waiting.extra["pending"] == [run.pending[0].id]
    assert "not an error" in waiting.content
    assert "Error" not in waiting.content
    desk.approve()
    response = agent.resume(run.run_id, tenant_id="acme")
    assert texts(transcript(ledger)) == ["Refund A1.", "", '{"refunded":100}', "Done."]
    assert texts(response.messages) == texts(transcript(ledger))


def test_a_message_while_a_run_waits_is_answered_and_the_resumed_run_sees_it(desk, ledger):
    agent, model = chat(desk, tool_call("refund", order="A1"), "Not yet.", "Done.", "Bye.")
    run = agent.run("Refund A1.", **ANA)
    assert agent.run("Any news?", **ANA).text == "Not yet."
    assert agent.resume(run.run_id, tenant_id="acme").status == "waiting"
    desk.approve()
    assert agent.resume(run.run_id, tenant_id="acme").text == "Done."
    agent.run("Thanks.", **ANA)
    _, meanwhile, resumed, last = (request.messages for request in model.requests)
    assert resumed[: len(meanwhile)] == meanwhile
    assert last[: len(resumed)] == resumed
    assert (resumed[-1].role, resumed[-1].content) == ("tool", '{"refunded":100}')
    assert list(resumed[-2].extra["repeats_calls"].values()) == [run.pending[0].tool_call_id]
    assert_valid(last)
    assert not any(message.is_open for message in transcript(ledger))


@pytest.mark.anyio
async def test_racing_resumes_leave_one_answer(desk, ledger):
    run = await chat(desk, tool_call("refund", order="A1"))[0].arun("Refund A1.", **ANA)
    desk.approve()
    model = Echo(pause=0.01)
    agent = ciel.Agent(provider=model, toolbox=desk.toolbox(), remember=True)
    await asyncio.gather(*[agent.aresume(run.run_id, tenant_id="acme") for _ in range(6)])
    assert (await agent.aresume(run.run_id, tenant_id="acme")).status == "done"
    assert [m.role for m in transcript(ledger)] == ["user", "assistant", "tool", "assistant"]
    assert {request.messages[-1].role for request in model.requests} == {"tool"}
    assert len(desk.refunds) == 1


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_messages_decisions_and_resumes_keeps_a_valid_transcript(desk, ledger, seed):
    chance, waiting = random.Random(seed), set()

    def reply(request):
        if request.messages[0].content.startswith("Summarize"):
            return "Summed up."
        assert_valid(request.messages)
        assert request.messages[-1].role != "assistant"
        if request.messages[-1].role == "tool" or chance.random() < 0.3:
            return "Fine."
        return [
            tool_call("refund", order=f"A{chance.randrange(3)}")
            for _ in range(chance.randint(1, 2))
        ]

    agent, _ = chat(desk, *[reply] * 200, context_tokens=600)
    for step in range(20):
        if (inbox := ledger.pending(tenant_id="acme")) and chance.random() < 0.6:
            decide = chance.choice([ledger.approve, ledger.deny])
            decide(chance.choice(inbox).id, tenant_id="acme", by="manager")
        if waiting and chance.random() < 0.5:
            waiting.remove(run_id := chance.choice(sorted(waiting)))
            response = agent.resume(run_id, tenant_id="acme")
        else:
            response = agent.run(f"m{step}", **ANA)
        waiting |= {response.run_id} if response.status == "waiting" else set()
    assert_valid(transcript(ledger))
    approved = [a for a in ledger.approvals(tenant_id="acme") if a.status == "approved"]
    assert len(desk.refunds) <= len(approved)


def test_a_long_conversation_is_summarized_rarely_and_stays_whole(url):
    model, used = Echo(), 0
    for turn in range(40):
        with Ledger(url) as ledger:
            agent = ciel.Agent(provider=model, plugins=[ledger], remember=True, context_tokens=900)
            used += agent.run(f"{turn} " + "word " * 20, **ANA).usage.input_tokens
    requests = [request.messages for request in model.requests]
    assert max(sum(map(len, texts(messages))) for messages in requests) < 900 * 3.5
    changed = [new for old, new in itertools.pairwise(requests) if new[: len(old)] != old]
    assert 2 <= len(changed) == len(model.summaries) <= 5
    assert "Summed up." in model.summaries[-1].messages[-1].content
    assert used == 40 + len(model.summaries)
    with Ledger(url) as ledger:
        assert len(transcript(ledger)) == 80


def test_a_message_that_cannot_fit_does_not_enter_the_conversation(ledger):
    agent = ciel.Agent(provider=Echo(), plugins=[ledger], remember=True, context_tokens=500)
    with pytest.raises(ContextTooLongError, match=r"does not fit.*context_tokens is 500"):
        agent.run("word " * 1000, **ANA)
    assert texts(agent.run("Hi", **ANA).messages) == ["Hi", "re Hi"]


def test_a_conversation_recovers_from_a_message_that_the_vendor_refused(ledger):
    class Small(Echo):
        async def complete(self, request):
            if sum(map(len, texts(request.messages))) > 3000:
                raise ContextTooLongError("Too long.")
            return await super().complete(request)

    agent = ciel.Agent(provider=Small(), plugins=[ledger], remember=True)
    with pytest.raises(ContextTooLongError, match="newest message is too long"):
        agent.run("word " * 5000, **ANA)
    assert agent.run("Hi", **ANA).text == "re Hi"


def test_listings_are_paged_and_stay_within_their_tenant(ledger):
    agent = ciel.Agent(provider=Echo(), plugins=[ledger], remember=True)
    ids = [agent.run(f"m{n}", **ANA | {"session_id": f"s{n % 3}"}).run_id for n in range(7)]
    agent.run("other", **ANA | {"user": "bo"})
    foreign = agent.run("other", **ANA | {"tenant_id": "globex"}).run_id
    own = {"tenant_id": "acme", "user": "ana"}
    first = ledger.sessions(**own, limit=2)
    rest = ledger.sessions(**own, before=first[-1].id)
    assert [(s.session_id, s.title, s.length) for s in first + rest] == [
        ("s0", "m0", 6),
        ("s2", "m2", 4),
        ("s1", "m1", 4),
    ]
    assert len(ledger.sessions(tenant_id="acme")) == 4
    assert [run.run_id for run in ledger.runs(**own, before=ids[4], limit=3)] == ids[3:0:-1]
    assert [run.prompt for run in ledger.runs(**own, session_id="s1", status="done")] == [
        "m4",
        "m1",
    ]
    assert ledger.runs(**own, status="running") == []
    for filters, numbers in [
        ({"after": 2, "limit": 3}, [3, 4, 5]),
        ({"before": 5, "last": 2}, [3, 4]),
    ]:
        assert [m.number for m in ledger.messages("s0", **own, **filters)] == numbers
    with pytest.raises(ciel.UnknownRun):
        ledger.run(foreign, tenant_id="acme")
    with pytest.raises(ValueError, match="first page"):
        ledger.runs(**own, before=foreign)
    with pytest.raises(ValueError, match="Did you mean 'waiting'"):
        ledger.runs(status="wating")


def test_one_user_is_exported_and_erased(desk, ledger, sql):
    limits = {"limits": {"per_user": {"requests_per_minute": 9, "tokens_per_day": 10**6}}}
    for user in ("ana", "bo", None):
        model = ScriptedProvider(tool_call("refund", order=f"of-{user}"), "Done." * 999)
        agent = ciel.Agent(provider=model, toolbox=desk.toolbox(config=limits), remember=True)
        run = agent.run(f"I am of-{user}. " * 999, **ANA | {"user": user})
        desk.approve()
        agent.resume(run.run_id, tenant_id="acme")
    items = list(ledger.export(tenant_id="acme", user="ana"))
    kinds = {"run", "approval", "call", "audit", "session", "message", "request"}
    assert {item["kind"] for item in items} == kinds
    assert "of-bo" not in json.dumps(items)
    assert "of-bo" not in json.dumps(list(ledger.export(tenant_id="acme", user=None)))

    def rows():
        return [row for table in TABLES for row in sql(f"SELECT * FROM ciel_{table}")]

    assert ledger.erase(tenant_id="acme", user="ana") == len(items)
    assert "of-ana" not in str(rows())
    assert "'ana'" not in str(rows())
    ledger.erase(tenant_id="acme", user=None)
    assert len(list(ledger.export(tenant_id="acme"))) == len(items)
    ledger.erase(tenant_id="acme")
    assert rows() == []


def test_pruning_takes_an_idle_conversation_but_not_one_that_waits(desk, ledger, sql):
    agent, _ = chat(desk, "Hello.", tool_call("refund", order="A1"), "Done.", "Who?")
    agent.run("Hi.", **ANA)
    run = agent.run("Refund A1.", **ANA)
    ledger.prune(older_than=timedelta(0))
    desk.approve()
    assert texts(agent.resume(run.run_id, tenant_id="acme").messages)[:2] == ["Hi.", "Hello."]
    ledger.prune(older_than=timedelta(0))
    assert sql("SELECT * FROM ciel_messages") == []
    assert texts(agent.run("Again.", **ANA).messages) == ["Again.", "Who?"]


@pytest.mark.parametrize("refusal", [BadRequestError, ciel.LimitExceeded])
def test_a_refused_message_is_set_aside_until_its_run_is_resumed(url, ledger, refusal):
    class Picky(Echo):
        async def complete(self, request):
            if refusal is BadRequestError and paste in texts(request.messages):
                raise BadRequestError("No.")
            return await super().complete(request)

    paste = "word " * 9000
    config = {"limits": {"tokens_per_day": 20_000}} if refusal is ciel.LimitExceeded else None
    agent = ciel.Agent(provider=Picky(), plugins=[ledger], remember=True, config=config)
    with pytest.raises(refusal) as refused:
        agent.run(paste, **ANA)
    assert refused.value.retry_after is None
    assert "left out" in agent.run("Never mind.", **ANA).messages[0].content
    assert transcript(ledger)[0].content == paste
    with Ledger(url) as other:
        lenient = ciel.Agent(provider=Echo(), plugins=[other])
        assert (
            lenient.resume(refused.value.run.run_id, tenant_id="acme").messages[0].content == paste
        )
