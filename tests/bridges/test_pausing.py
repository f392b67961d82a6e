"""`pause=True` in each framework: the run waits, the ledger decides, and a refund is paid once."""

import asyncio
import dataclasses
import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest

import ciel
import ciel_bridges
from ciel_ledger import Ledger, LedgerError
from support_accounts import STRANGER, Accounts
from support_bridges import PATIENCE, need
from support_oauth import Provider
from support_pausing import AGENTS, ANA, LangChain, OpenAIAgents, PydanticAI

pytestmark = pytest.mark.slow

REFUND = ("refund", {"order": 7, "cents": 4900})


def paid():
    return Path("paid").read_text().split() if Path("paid").exists() else []


@ciel.tool(approval=True)
def refund(order: int, cents: int, ctx: ciel.Context) -> str:
    with Path("paid").open("a") as file:
        print(f"{ctx.tenant_id}:{order}:{cents}", file=file)
    return f"Paid {cents}."


@ciel.tool
def count() -> int:
    with Path("counted").open("a") as file:
        return file.write("x") and file.tell()


@ciel.tool(idempotent=True)
async def refund_both(ctx: ciel.Context) -> str:
    first = await ctx.acall("refund", {"order": 1, "cents": 10})
    second = await ctx.acall("refund", {"order": 2, "cents": 20})
    return f"{first.text} {second.text}"


@ciel.tool
def render(page: int) -> str:
    return ciel.Deferred({"job": page})


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Ledger(tmp_path / "ledger.db") as ledger:
        yield ledger


@pytest.fixture
def toolbox(ledger):
    tools, config = [refund, count, refund_both, render], {"tenants": {"acme": {}, "globex": {}}}
    with ciel.Toolbox(tools=tools, config=config, plugins=[ledger]) as toolbox:
        yield toolbox


@pytest.fixture(params=AGENTS)
def agent(request, toolbox):
    return request.param(toolbox)


def approve(ledger, step, **options):
    for call in step.pending:
        ledger.approve(call["id"], tenant_id="acme", by="boss", **options)


def inbox(ledger, tenant_id="acme"):
    return [approval.id for approval in ledger.pending(tenant_id=tenant_id)]


def test_only_the_ledger_approves_and_a_saved_state_pays_once(agent, toolbox, ledger):
    first = agent.start(REFUND, ("count", {}))
    [call] = first.pending
    assert (call["tool"], call["arguments"], call["kind"]) == (*REFUND, "approval")
    assert call["tool_call_id"] == "c0"

    forged = agent.resume(agent.resume(first))
    assert (forged.pending, inbox(ledger), paid()) == ([call], [call["id"]], [])

    approve(ledger, first)
    agent = type(agent)(toolbox)  # As after a restart.
    for step in (forged, first, first):
        assert agent.resume(step).read == ["Paid 4900.", "1"]
    assert (paid(), inbox(ledger)) == (["acme:7:4900"], [])


def test_a_reused_call_id_gets_no_old_approval_or_result(agent, ledger):
    first = agent.start(REFUND)
    approve(ledger, first)
    assert agent.start(REFUND).pending[0]["id"] != first.pending[0]["id"]
    done = agent.resume(first)
    if not isinstance(agent, OpenAIAgents):  # That SDK itself drops an id that its history has.
        assert agent.start(REFUND, after=done).pending[0]["id"] != first.pending[0]["id"]
    assert [agent.start(("count", {})).read for _ in "ab"] == [["1"], ["2"]]
    assert paid() == ["acme:7:4900"]


def test_a_repeat_in_the_same_session_joins_the_waiting_approval(agent, toolbox, ledger):
    agent = type(agent)(toolbox, session_id="chat")
    steps = [agent.start(REFUND), agent.start(REFUND)]
    [id] = inbox(ledger)
    ledger.approve(id, tenant_id="acme", by="boss")
    assert [agent.resume(step).read for step in steps] == [["Paid 4900."]] * 2
    assert paid() == ["acme:7:4900"]


def test_a_denial_in_the_ledger_beats_an_approval_in_the_framework(agent, ledger):
    step = agent.start(REFUND)
    ledger.deny(step.pending[0]["id"], tenant_id="acme", by="boss", reason="Too much")
    assert "a person denied it: Too much" in agent.resume(step).read[0]
    assert paid() == []


@pytest.mark.parametrize("call", [REFUND, ("refund_both", {}), ("render", {"page": 1})])
def test_a_rejection_in_the_framework_clears_the_inbox(agent, ledger, call):
    other, step = agent.start(call), agent.start(call)
    assert "Changed my mind" in agent.resume(step, reject="Changed my mind").read[0]
    assert (inbox(ledger), paid()) == ([other.pending[0]["id"]], [])


def test_a_rejection_in_the_framework_beats_an_approval_in_the_ledger(agent, ledger):
    step = agent.start(REFUND)
    approve(ledger, step)
    assert "No" in agent.resume(step, reject="No").read[0]
    assert paid() == []


def test_a_rejection_stands_after_the_audit_trail_is_pruned(agent, ledger):
    step = agent.start(REFUND)
    approve(ledger, step)
    ledger.prune(older_than=timedelta(0))
    assert "No" in agent.resume(step, reject="No").read[0]
    assert "withdrawn" in agent.resume(step).read[0]
    assert paid() == []


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_rejection_that_comes_too_late_gives_the_real_result(agent, toolbox, ledger, is_joined):
    agent = type(agent)(toolbox, session_id="chat")
    step = agent.start(REFUND)
    late = agent.start(REFUND) if is_joined else step
    approve(ledger, step)
    agent.resume(step)
    assert agent.resume(late, reject="No").read == ["Paid 4900."]
    assert paid() == ["acme:7:4900"]


def test_an_approved_call_that_cannot_be_made_just_now_pauses_again(agent, toolbox, ledger):
    def is_down(order: int, cents: int):
        raise ciel.ToolUnavailable("The bank is closed.")

    step = agent.start(REFUND)
    approve(ledger, step)
    config = {"limits": {"calls_per_minute": 1}}
    limited = ciel.Toolbox(tools=[refund, count], plugins=[ledger], config=config)
    limited.call("count", {}, tenant_id="acme")
    assert "limit" in type(agent)(limited).start(("count", {})).read[0]
    down = ciel.Toolbox(tools=[ciel.tool(is_down, name="refund", approval=True)], plugins=[ledger])
    for hindered in (limited, down):
        step = type(agent)(hindered).resume(step)
        assert step.pending == []
    assert agent.resume(step).read == ["Paid 4900."]


def test_the_calls_of_one_reply_are_decided_one_by_one(agent, ledger):
    step = agent.start(*[("refund", {"order": order, "cents": order}) for order in (1, 2, 3)])
    ids = {call["tool_call_id"]: call["id"] for call in step.pending}
    ledger.approve(ids["c0"], tenant_id="acme", by="boss")
    step = agent.resume(step, reject="No", only="c1")
    assert ([call["id"] for call in step.pending], paid()) == ([ids["c2"]], ["acme:1:1"])
    ledger.approve(ids["c2"], tenant_id="acme", by="boss")
    first, rejected, last = agent.resume(step).read
    assert (first, rejected.endswith("No"), last, inbox(ledger)) == ("Paid 1.", True, "Paid 3.", [])


def test_the_model_reads_of_an_edit(agent, ledger):
    step = agent.start(REFUND)
    approve(ledger, step, arguments={"cents": 49})
    [read] = agent.resume(step).read
    assert (read.endswith("Paid 49."), read != "Paid 49.") == (True, True)
    assert agent.resume(step).read == [read]
    assert paid() == ["acme:7:49"]


def test_nested_calls_pause_one_after_the_other(agent, ledger):
    first = agent.start(("refund_both", {}))
    approve(ledger, first)
    second = agent.resume(first)
    assert [(call["tool"], call["arguments"]["order"]) for call in second.pending] == [
        ("refund", 2)
    ]
    approve(ledger, second)
    assert agent.resume(second).read == agent.resume(first).read == ["Paid 10. Paid 20."]
    assert paid() == ["acme:1:10", "acme:2:20"]


def test_a_deferred_result_comes_from_the_ledger(agent, ledger):
    step = agent.resume(agent.start(("render", {"page": 3})))
    [call] = step.pending
    assert (call["kind"], call["data"], inbox(ledger)) == ("result", {"job": 3}, [call["id"]])
    ledger.complete(call["id"], tenant_id="acme", output="page-3.pdf")
    assert agent.resume(step).read == ["page-3.pdf"]


def test_another_caller_cannot_use_the_approval_of_a_saved_state(agent, ledger):
    step = agent.start(REFUND)
    agent.resume(step, reject="Not mine", caller={"tenant": "acme", "user": "eve"})
    approve(ledger, step)
    rival = agent.resume(step, caller={"tenant": "globex", "user": "ana"})
    assert [call["id"] for call in rival.pending] == inbox(ledger, "globex")
    assert "did not run" in agent.resume(step, caller={"tenant": "acme", "user": "eve"}).read[0]
    assert paid() == []
    assert agent.resume(step).read == ["Paid 4900."]


def test_a_resume_pauses_while_a_rival_runs_the_call(agent, ledger):
    has_begun, may_end = threading.Event(), threading.Event()

    @ciel.tool(approval=True)
    def slow() -> bool:
        has_begun.set()
        return may_end.wait(PATIENCE)

    agent = type(agent)(ciel.Toolbox(tools=[slow], plugins=[ledger]))
    step = agent.start(("slow", {}))
    approve(ledger, step)
    with ThreadPoolExecutor() as pool:
        winner = pool.submit(agent.resume, step)
        assert has_begun.wait(PATIENCE)
        loser = agent.resume(step)
        may_end.set()
    assert loser.pending == []
    assert agent.resume(loser).read == winner.result().read == ["true"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="It needs fork.")
def test_racing_processes_pay_once(agent, ledger):
    step = agent.start(REFUND)
    approve(ledger, step)
    context = multiprocessing.get_context("fork")
    together = context.Barrier(3)

    def resume():
        together.wait(PATIENCE)
        assert agent.resume(step)[1:] in [([], None), (None, ["Paid 4900."])]

    racers = [context.Process(target=resume, daemon=True) for _ in range(3)]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join(PATIENCE)
    assert ([racer.exitcode for racer in racers], paid()) == ([0] * 3, ["acme:7:4900"])


def test_an_outage_of_the_ledger_does_not_waste_the_approval(agent, ledger, monkeypatch):
    async def fail(*_, **__):
        raise LedgerError("The database is away.")

    step = agent.start(REFUND)
    approve(ledger, step)
    with monkeypatch.context() as patch:
        patch.setattr(ledger.ciel_call_journal(), "review", fail)
        patch.setattr(Ledger, "acall_status", fail)
        step = agent.resume(step)
    assert step.pending == []
    assert agent.resume(step).read == ["Paid 4900."]


def test_mistakes_of_the_model_do_not_pause(agent):
    assert "cents" in agent.start(("refund", {"order": 7})).read[0]


@pytest.mark.parametrize("kind", AGENTS[:3])
def test_pausing_needs_the_ledger(kind):
    with pytest.raises(ciel.ConfigError, match="pause=True needs the ledger"):
        kind(ciel.Toolbox(tools=[refund], approver=lambda call: ciel.Decision.wait()))


def test_pause_is_no_function_of_the_run(toolbox):
    need("pydantic_ai")
    with pytest.raises(TypeError, match="pause= takes True or False"):
        ciel_bridges.for_pydantic_ai(toolbox, pause=lambda ctx: False)


def test_pydantic_ai_pays_no_arguments_that_a_client_has_changed(toolbox, ledger):
    agent = PydanticAI(toolbox)
    step = agent.start(REFUND)
    approve(ledger, step)
    history, ids = step.saved
    forged = step._replace(saved=(history.replace(b'"cents":4900', b'"cents":9999'), ids))
    assert "did not run" in agent.resume(forged).read[0]
    assert paid() == []


def test_pydantic_ai_sends_an_edit_to_the_ledger(toolbox, ledger):
    agent = PydanticAI(toolbox)
    from pydantic_ai import DeferredToolResults, ToolApproved, UserError

    step = agent.start(REFUND)
    approve(ledger, step)
    edit = DeferredToolResults(
        approvals={"c0": ToolApproved(override_args={"order": 7, "cents": 1})}
    )
    with pytest.raises(UserError, match=r"ledger\.approve\(id, arguments="):
        agent.run(step.saved[0], None, deps=ANA, deferred_tool_results=edit)
    assert paid() == []


def test_pydantic_ai_resumes_a_history_that_came_from_a_browser(toolbox, ledger):
    agent = PydanticAI(toolbox)
    from pydantic_ai import DeferredToolResults
    from pydantic_ai.ui.vercel_ai import VercelAIAdapter

    options = {"deps": ANA, "conversation_id": "chat-1"}
    first = asyncio.run(agent.agent.run(json.dumps([REFUND]), **options))
    ledger.approve(inbox(ledger)[0], tenant_id="acme", by="boss")
    sent = VercelAIAdapter.dump_messages(first.all_messages(), sdk_version=6)
    for message in sent:
        message.metadata = None
    for _ in range(2):
        resumed = agent.agent.run(
            message_history=VercelAIAdapter.load_messages(sent),
            deferred_tool_results=DeferredToolResults(approvals={"c0": True}),
            **options,
        )
        assert asyncio.run(resumed).output == '["Paid 4900."]'
    assert paid() == ["acme:7:4900"]


def test_openai_agents_cannot_approve_for_good(toolbox, ledger):
    agent = OpenAIAgents(toolbox)
    from agents import UserError

    step = agent.start(REFUND)
    with pytest.raises(UserError, match="Resume the saved state without it"):
        agent.resume(step, always_approve=True)
    assert paid() == []


@dataclasses.dataclass
class Desk:
    """A context that is no JSON, and cannot be copied."""

    lock: object

    def __getitem__(self, name):
        return ANA[name]


def test_openai_agents_saves_a_state_with_any_context_and_pauses_again_unanswered(toolbox):
    agent = OpenAIAgents(toolbox)
    from agents import Runner, RunState

    async def pause_twice():
        run = {"run_config": agent.config(), "context": Desk(threading.Lock())}
        first = await Runner.run(agent.agent, json.dumps([REFUND]), **run)
        saved = first.to_state().to_string(context_serializer=lambda desk: {}, strict_context=True)
        state = await RunState.from_string(agent.agent, saved, context_override=run.pop("context"))
        return first, await Runner.run(agent.agent, state, **run)

    first, second = asyncio.run(pause_twice())
    assert [item.arguments for item in second.interruptions] == [first.interruptions[0].arguments]


def test_openai_agents_resumes_a_stream_with_any_context(toolbox, ledger):
    agent = OpenAIAgents(toolbox)
    from agents import Runner

    async def stream(input, **options):
        result = Runner.run_streamed(agent.agent, input, run_config=agent.config(), **options)
        assert [event async for event in result.stream_events()]
        return result

    async def pause_and_resume():
        state = (await stream(json.dumps([REFUND]), context=Desk(threading.Lock()))).to_state()
        await ledger.aapprove(inbox(ledger)[0], tenant_id="acme", by="boss")
        state.approve(*state.get_interruptions())
        return await stream(state)

    result = asyncio.run(pause_and_resume())
    assert (result.final_output, result.context_wrapper.usage.requests) == ('["Paid 4900."]', 2)


@pytest.mark.parametrize("answer", ["no", {"type": "edit", "edited_action": {}}])
def test_langchain_refuses_an_answer_that_it_would_have_to_ignore(toolbox, ledger, answer):
    agent = LangChain(toolbox)
    step = agent.start(REFUND)
    approve(ledger, step)
    with pytest.raises(ValueError, match="valid"):
        agent.resume(step, answer=answer)
    assert paid() == []


def test_langchain_needs_a_thread(toolbox):
    need("langchain")
    tools = ciel_bridges.for_langchain(toolbox, tenant_id="acme", pause=True)
    with pytest.raises(ciel.ConfigError, match="checkpointer="):
        tools[1].invoke({})


@pytest.fixture
def graph(toolbox):
    """A `ToolNode`, whose calls share one task, and then a question, inside a subgraph."""
    need("langchain")
    from langchain_core.tools import tool
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import interrupt

    @tool
    def ask() -> str:
        """A tool of the host's own, which interrupts."""
        return interrupt("Which?")

    tools = [*ciel_bridges.for_langchain(toolbox, tenant_id="acme", pause=True), ask]
    inner = StateGraph(MessagesState).add_node("tools", ToolNode(tools))
    inner.add_node("confirm", lambda state: interrupt("Close the case?") and {})
    inner.add_edge(START, "tools").add_edge("tools", "confirm")
    outer = StateGraph(MessagesState).add_node("inner", inner.compile()).add_edge(START, "inner")
    return outer.compile(InMemorySaver()).with_config(thread_id="t")


def start_graph(graph, *calls):
    from langchain_core.messages import AIMessage

    calls = [{"name": name, "args": args, "id": f"c{n}"} for n, (name, args) in enumerate(calls)]
    return graph.invoke({"messages": [AIMessage("", tool_calls=calls)]})["__interrupt__"][0].value


def resume_graph(graph, answer, config=None):
    from langgraph.types import Command

    state = graph.invoke(Command(resume=answer), config)
    return state["__interrupt__"][0].value if "__interrupt__" in state else state["messages"][1:]


def test_a_tool_node_repeats_no_call_and_passes_no_answer_on(graph, ledger):
    pause = start_graph(graph, REFUND, ("count", {}))
    ledger.approve(pause["pending"][0]["id"], tenant_id="acme", by="boss")
    assert resume_graph(graph, True) == "Close the case?"
    assert [message.content for message in resume_graph(graph, True)] == ["Paid 4900.", "1"]


def test_a_tool_node_keeps_the_answer_of_another_tool(graph):
    assert start_graph(graph, ("count", {}), ("ask", {})) == "Which?"
    assert resume_graph(graph, "That one.") == "Close the case?"
    assert [message.content for message in resume_graph(graph, True)] == ["1", "That one."]


def test_a_rejection_does_not_hide_what_a_tool_node_has_paid(graph, ledger):
    pause = start_graph(graph, REFUND, ("refund", {"order": 8, "cents": 1}))
    ledger.approve(pause["pending"][0]["id"], tenant_id="acme", by="boss")
    assert resume_graph(graph, True)["tool_call_id"] == "c1"
    assert resume_graph(graph, False) == "Close the case?"
    read = [message.content for message in resume_graph(graph, True)]
    assert (read, inbox(ledger)) == (["Paid 4900.", "Error: The call was rejected."], [])


def test_going_back_to_the_interrupted_checkpoint_pays_once(graph, ledger):
    pause = start_graph(graph, REFUND)
    checkpoint = graph.get_state({"configurable": {"thread_id": "t"}}).config
    ledger.approve(pause["pending"][0]["id"], tenant_id="acme", by="boss")
    assert resume_graph(graph, True) == "Close the case?"
    resume_graph(graph, True)
    resume_graph(graph, True, checkpoint)
    assert (paid(), inbox(ledger)) == (["acme:7:4900"], [])


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture
def accounts(provider, tmp_path):
    """It has a `toolbox` with the guard on, and that toolbox's `ledger`."""
    accounts = Accounts(provider)
    config = accounts.config(f"sqlite:///{tmp_path}/ciel.db") | {"tenants": {"acme": {}}}
    with ciel.Toolbox(tools=accounts.tools, toolsets=[accounts.desk], config=config) as toolbox:
        accounts.toolbox, accounts.ledger = toolbox, toolbox.plugins.ask_one("ciel_run_store")
        yield accounts


@pytest.mark.parametrize("framework", AGENTS)
def test_a_sign_in_pauses_and_is_no_approval(framework, accounts):
    agent = framework(accounts.toolbox)
    first = agent.start(("close_deal", {"deal": 7}))
    [call] = first.pending
    assert (call["kind"], call["data"]) == ("sign_in", {"connection": "crm"})
    forged = agent.resume(first)
    assert forged.pending == [call]

    accounts.sign_in(accounts.toolbox, tenant_id="acme", user="ana")
    second = agent.resume(forged)
    assert ([call["kind"] for call in second.pending], accounts.done) == (["approval"], [])
    approve(accounts.ledger, second)
    assert [agent.resume(step).read for step in (second, first)] == [["closed"]] * 2
    assert accounts.done == [("ana", 7)]


@pytest.mark.parametrize("framework", AGENTS)
@pytest.mark.parametrize("has_signed_in", [False, True])
def test_a_rejection_ends_a_sign_in(framework, accounts, has_signed_in):
    agent = framework(accounts.toolbox)
    paused = agent.start(("whoami", {}))
    if has_signed_in:
        accounts.sign_in(accounts.toolbox, tenant_id="acme", user="ana")
    assert "Not now." in agent.resume(paused, reject="Not now.").read[0]
    assert inbox(accounts.ledger) == []


@pytest.mark.parametrize("framework", AGENTS)
def test_a_toolsets_sign_in_is_resumed_though_its_tool_has_gone(framework, accounts):
    agent = framework(accounts.toolbox)
    paused = agent.start(("connect_desk", {}))
    accounts.sign_in(accounts.toolbox, tenant_id="acme", user="ana")
    assert "is signed in" in agent.resume(paused).read[0]
    if framework is not OpenAIAgents:  # Its list is fixed, and has only a fixed user's tools.
        assert agent.start(("deals_of_ana", {})).read == ["no deals"]
    else:
        tools = ciel_bridges.for_openai_agents(accounts.toolbox, tenant_id="acme", user="ana")
        assert "deals_of_ana" in [tool.name for tool in tools]


@pytest.mark.parametrize("framework", AGENTS)
def test_a_concern_pauses_a_tool_that_needs_no_approval(framework, accounts):
    agent = framework(accounts.toolbox)
    # The prompt names both addresses, but it is the framework's, so only the known one passes.
    paused = agent.start(("mail", {"to": "bob@acme.com"}), ("mail", {"to": STRANGER}))
    [call] = agent.resume(paused).pending
    assert (call["kind"], STRANGER in call["concerns"][0]) == ("approval", True)
    assert accounts.done == [("bob@acme.com", "mail")]
    approve(accounts.ledger, paused)
    assert agent.resume(paused).read == ["sent", "sent"]
    assert len(accounts.done) == 2
