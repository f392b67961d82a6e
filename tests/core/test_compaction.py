"""`Agent(context_tokens=)` without a store: within one run, and through `history=`."""

import json
import random

import pytest

import ciel
from ciel.providers import ContextTooLongError
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, repair_messages
from ciel.testing import ScriptedProvider, tool_call


def read(chars: int):
    return "x" * chars


class Model(ScriptedProvider):
    def __init__(self, *replies, most_chars=10**9):
        super().__init__(*replies)
        self.summaries, self.most_chars = [], most_chars

    async def complete(self, request):
        if chars_of(request) > self.most_chars:
            raise ContextTooLongError("Too long.")
        if request.messages[0].content.startswith("Summarize"):
            self.summaries.append(request)
            return await ScriptedProvider("Summed up.").complete(request)
        assert repair_messages(request.messages) == request.messages
        return await super().complete(request)


def chars_of(request):
    return sum(len(message.content) for message in request.messages)


def chatter(turns):
    return [
        {"role": role, "content": "word " * 40}
        for _ in range(turns)
        for role in ("user", "assistant")
    ]


def test_old_results_go_first_and_the_run_keeps_them_whole():
    model = Model(*[tool_call(read, chars=4000)] * 3, "Done.")
    response = ciel.Agent(provider=model, tools=[read], context_tokens=3000).run("Read.")
    assert [len(m.content) // 1000 for m in model.requests[-1].messages if m.role == "tool"] == [
        1,
        1,
        4,
    ]
    assert ([len(result.text) for result in response.tool_results], model.summaries) == (
        [4000] * 3,
        [],
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_long_run_fits_keeps_its_task_and_parts_no_call_from_its_result(seed):
    chance = random.Random(seed)
    replies = [
        [tool_call(read, chars=chance.choice([5, 300, 9000])) for _ in range(chance.randint(1, 3))]
        for _ in range(40)
    ]
    model = Model(*replies, "Done.")
    agent = ciel.Agent(provider=model, tools=[read], context_tokens=1500, instructions="Be brief.")
    assert agent.run("The task.", max_turns=50).status == "done"
    assert max(map(chars_of, model.requests + model.summaries)) <= 1500 * 3.5
    assert all("The task." in [m.content for m in request.messages] for request in model.requests)
    assert 0 < len(model.summaries) < 40


def test_a_summary_travels_with_the_history():
    model = Model("One.", "Two.", "Three.")
    agent, history = ciel.Agent(provider=model, context_tokens=1000), chatter(10)
    for prompt in "abc":
        history = json.loads(
            json.dumps([m.to_dict() for m in agent.run(prompt, history=history).messages])
        )
        if prompt == "a":
            paid = len(model.summaries)
    first, _, last = (request.messages for request in model.requests)
    assert (last[: len(first)], len(model.summaries), len(history)) == (first, paid, 26)
    assert json.dumps(history).count("Summed up.") == 1


def test_a_vendors_refusal_leads_to_a_summary():
    model = Model("Done.", most_chars=2500)
    assert ciel.Agent(provider=model).run("Hi", history=chatter(30)).text == "Done."
    assert "Summed up." in model.requests[0].messages[0].content


def test_the_tools_that_search_found_outlast_a_summary():
    tools = [ciel.tool(lambda: 1, name=f"tool_{n}", description=f"topic{n}") for n in range(20)]
    model = Model(tool_call("search_tools", query="topic7"), "Found.", "Ok.")
    agent = ciel.Agent(provider=model, tools=tools, max_tools=4, context_tokens=1000)
    history = [*agent.run("Hi").messages, *chatter(10)]
    agent.run("Go on", history=history)
    last = model.requests[-1]
    assert model.summaries
    assert "tool_7" in [spec.name for spec in last.tools]
    assert [name for message in last.messages for name in last.search.found_in(message)] == [
        "tool_7"
    ]


def test_what_cannot_fit_is_named():
    agent = ciel.Agent(provider=Model(), context_tokens=200, instructions="word " * 100)
    with pytest.raises(
        ContextTooLongError, match=r"newest message does not fit.*raise context_tokens"
    ):
        agent.run("word " * 100)
    with pytest.raises(ValueError, match="context_tokens is a whole number"):
        ciel.Agent(provider=Model(), context_tokens="8k")


@pytest.mark.parametrize("reason", ["refusal", "length"])
def test_a_reply_that_is_no_summary_is_not_taken_for_one(reason):
    def reply(request):
        return ChatResponse(ChatChoice(ChatMessage("assistant", "I can't"), reason))

    model = ScriptedProvider(*[reply] * 3)
    history = [{"role": "user", "content": "My order is 1042."}, *chatter(8)]
    ciel.Agent(provider=model, context_tokens=900).run("Hi", history=history)
    assert "1042" in model.requests[-1].messages[0].content
