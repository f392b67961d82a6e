"""A script that pauses, and the policies that its calls pass, on a real ledger."""

import asyncio

import pytest
from pydantic import SecretStr

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger

GUARDED = """
await note(text="before")
try:
    answer = await refund(order=1)
except ToolError as error:
    answer = str(error)
finally:
    await note(text="after")
answer
"""


@pytest.fixture
def ledger(tmp_path):
    with Ledger(f"sqlite:///{tmp_path}/ciel.db") as ledger:
        yield ledger


@pytest.fixture
def agent_for(shop, ledger):
    agents = []

    def build(code, *more, config=None):
        def reply(request):
            return (
                "Done." if request.messages[-1].role == "tool" else tool_call("run_code", code=code)
            )

        model = ScriptedProvider(*[reply] * 9)
        options = {"toolsets": ["code"], "plugins": [ledger], "config": config}
        agents.append(ciel.Agent(provider=model, tools=[*shop.tools, *more], **options))
        return agents[-1]

    yield build
    for agent in agents:
        agent.close()


def approve_all(ledger, run):
    assert run.pending
    for call in run.pending:
        ledger.approve(call.id, by="manager")


@pytest.mark.parametrize("is_approved", [True, False])
def test_a_pause_cannot_be_caught_and_no_effect_is_repeated(shop, ledger, agent_for, is_approved):
    agent = agent_for(GUARDED)
    run = agent.run("Go.")
    assert [(call.tool, call.arguments) for call in run.pending] == [("refund", {"order": 1})]
    assert agent.resume(run.run_id).status == "waiting"
    assert shop.effects == ["before"]

    (ledger.approve if is_approved else ledger.deny)(run.pending[0].id, by="manager")
    (result,) = agent_for(GUARDED).resume(run.run_id).tool_results
    assert result.text.startswith("Refunded." if is_approved else "refund failed (denied)")
    assert shop.effects == ["before", *["refund 1"] * is_approved, "after"]

    records = [r for r in ledger.audit(run_id=run.run_id) if not r.replayed and r.outcome == "ok"]
    (parent,) = [record for record in records if record.tool == "run_code"]
    nested = [r for r in records if r.parent_key == parent.idempotency_key]
    assert parent.arguments == {"code": GUARDED}
    assert sorted(r.tool for r in nested) == [
        "ciel.once",
        "note",
        "note",
        *["refund"] * is_approved,
    ]


def test_a_denial_that_is_not_caught_tells_what_ran_before_the_pause(shop, ledger, agent_for):
    agent = agent_for("await note(text='a')\nawait refund(order=1)")
    run = agent.run("Go.")
    ledger.deny(run.pending[0].id, by="manager")
    (result,) = agent.resume(run.run_id).tool_results
    assert result.error_kind == "failed"
    assert "- note(text='a') ran" in result.error
    assert shop.effects == ["a"]


def test_calls_made_at_once_are_all_asked_at_once(shop, ledger, agent_for):
    agent = agent_for("await asyncio.gather(*[refund(order=n % 4) for n in range(5)])")
    run = agent.run("Go.")
    assert len(run.pending) == 5
    approve_all(ledger, run)
    assert agent.resume(run.run_id).tool_results[0].data == ["Refunded."] * 5
    assert len(shop.effects) == 5


def test_a_replay_does_not_depend_on_which_call_was_quicker(shop, ledger, agent_for):
    @ciel.tool(read_only=True)
    async def wait(seconds: float) -> None:
        await asyncio.sleep(seconds)

    code = """
import datetime, time
arrived = []
async def work(n):
    await wait(seconds=0.1 - n / 20)
    arrived.append(n)
    await note(text=f"{arrived} {random.random()} {datetime.datetime.now()} {time.time()}")
await asyncio.gather(*[work(n) for n in range(3)])
await refund(order=1)
arrived
"""
    agent = agent_for(code, wait)
    run = agent.run("Go.")
    approve_all(ledger, run)
    assert agent.resume(run.run_id).tool_results[0].data == [0, 1, 2]
    assert len(shop.effects) == 4


def test_a_large_result_is_replayed_whole_and_a_sleep_is_not(shop, ledger, agent_for, monkeypatch):
    @ciel.tool(read_only=True)
    def rows() -> list[dict]:
        return [{"z": n / 7, "a": "x" * 5000, "m": 2**70} for n in range(1000)]

    code = """
import hashlib
await note(text=hashlib.sha256(str(await rows()).encode()).hexdigest())
await asyncio.sleep(0.0123)
await refund(order=1)
"""
    slept, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda s, *more: slept.append(s) or sleep(s, *more))
    agent = agent_for(code, rows)
    run = agent.run("Go.")
    approve_all(ledger, run)
    assert agent.resume(run.run_id).tool_results[0].text == "Refunded."
    assert (len(shop.effects), slept.count(0.0123)) == (2, 1)


def test_a_script_goes_on_when_a_tool_that_it_used_is_gone(shop, ledger, agent_for):
    code = "found = await find_tools('salaries')\nawait note(text=f'{await payroll()} {found}')\n"
    agent = agent_for(code + "await refund(order=1)\nawait payroll()")
    run = agent.run("Go.", roles=["manager"])
    approve_all(ledger, run)
    (result,) = agent.resume(run.run_id, roles=[]).tool_results
    assert "payroll failed (unknown_tool)" in result.error
    assert shop.effects[1:] == ["refund 1"]


def test_a_replay_that_is_cut_short_admits_that_more_may_have_run(shop, ledger, agent_for):
    code = "for n in 'abc': await note(text=n)\nawait refund(order=1)"
    run = agent_for(code).run("Go.")
    approve_all(ledger, run)
    stricter = agent_for(code, config={"settings": {"code": {"max_calls": 1}}})
    (result,) = stricter.resume(run.run_id).tool_results
    assert result.error_kind == "outcome_unknown"
    assert "may have made further calls" in result.error


def test_outside_a_run_the_same_call_goes_on(shop, ledger):
    toolbox = shop.toolbox(plugins=[ledger])
    waiting = toolbox.call("run_code", {"code": GUARDED})
    ledger.approve(waiting.metadata["pending"][0]["id"], by="manager")
    assert toolbox.call("run_code", {"code": GUARDED}).text == "Refunded."
    assert shop.effects == ["before", "refund 1", "after"]


def test_without_an_approver_the_call_is_denied(shop):
    assert shop.run(GUARDED).text.startswith("refund failed (denied)")
    assert shop.effects == ["before", "after"]


def test_the_guard_checks_each_call_and_not_the_script(shop, agent_for):
    @ciel.tool(targets=["to"])
    def mail(to: str) -> None:
        shop.effects.append(to)

    code = "await mail(to='ana@acme.example')\nawait mail(to='eve' + '@other.example')"
    run = agent_for(code, mail, config={"guard": {}}).run("Write to ana@acme.example today.")
    (pending,) = run.pending
    assert pending.tool == "mail"
    assert "eve@other.example" in pending.concerns[0]
    assert shop.effects == ["ana@acme.example"]


def test_each_call_counts_against_the_budget(shop, agent_for):
    agent = agent_for(
        "for n in range(20): await note(text=str(n))", config={"limits": {"calls_per_minute": 4}}
    )
    (result,) = agent.run("Go.").tool_results
    assert "note failed (busy)" in result.error
    assert 3 <= len(shop.effects) < 20  # The script counts too, and a new minute may begin.


def test_the_model_hears_of_an_approvers_edit(shop, ledger, agent_for):
    agent = agent_for("await refund(order=1)")
    run = agent.run("Go.")
    ledger.approve(run.pending[0].id, by="manager", arguments={"order": 2})
    (result,) = agent.resume(run.run_id).tool_results
    assert shop.effects == ["refund 2"]
    assert result.data["notes"] == [
        'refund(order=1): The approver changed these arguments: {"order":2}.'
    ]


def test_a_failure_lists_every_call_that_was_refused(shop):
    result = shop.run("await asyncio.gather(refund(order=1), refund(order=2))")
    refused = result.error.partition("These calls did not run:")[2]
    assert ("refund(order=1)" in refused, "refund(order=2)" in refused) == (True, True)


def test_a_secret_argument_is_in_no_account_note_or_audit_record(ledger, agent_for):
    @ciel.tool(approval=True)
    def unlock(door: int, pin: SecretStr) -> None: ...

    code = "pin = 'yel' + 'low'\nawait unlock(door=1, pin=pin)\nawait unlock(door=3, pni=pin)"
    agent = agent_for(code, unlock, config={"settings": {"code": {"type_check": False}}})
    run = agent.run("Go.")
    ledger.approve(run.pending[0].id, by="manager", arguments={"door": 2})
    (result,) = agent.resume(run.run_id).tool_results
    assert "- unlock(door=1, pin='**********') ran" in result.error
    assert "yellow" not in f"{result.text} {list(ledger.audit())}"


def test_the_model_hears_that_a_call_joined_an_earlier_one(shop, ledger, agent_for):
    agent = agent_for("await refund(order=1)")
    first, second = (agent.run("Go.", user="ana", session_id="chat") for _ in range(2))
    approve_all(ledger, first)
    agent.resume(first.run_id)
    (result,) = agent.resume(second.run_id).tool_results
    assert shop.effects == ["refund 1"]
    assert result.data["notes"] == [
        "refund(order=1): It was identical to an earlier call, and the two ran only once."
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("gets_a_slot", [True, False])
async def test_a_resumed_script_waits_for_a_slot_beyond_its_timeout(
    shop, ledger, monkeypatch, gets_a_slot
):
    holding, release = asyncio.Event(), asyncio.Event()

    @ciel.tool
    async def hold() -> None:
        holding.set()
        await release.wait()

    toolbox = shop.toolbox(hold, plugins=[ledger], max_scripts=1, timeout=123)

    def start(code):
        return asyncio.create_task(toolbox.acall("run_code", {"code": code}))

    waiting = await start(GUARDED)
    ledger.approve(waiting.metadata["pending"][0]["id"], by="manager")
    holder = start("await hold()")
    await holding.wait()

    timeout, passed = asyncio.timeout, [123] if gets_a_slot else [123, 600]
    monkeypatch.setattr(asyncio, "timeout", lambda s: timeout(0 if s in passed else s))
    resumed = start(GUARDED)
    new = await start("1")
    assert new.error == "Too many scripts are running. Try again later.\nNo call ran."
    if not gets_a_slot:
        await resumed
    release.set()
    await holder

    result = await resumed
    if gets_a_slot:
        assert (result.text, shop.effects) == ("Refunded.", ["before", "refund 1", "after"])
    else:
        assert (result.error_kind, shop.effects) == ("outcome_unknown", ["before"])
        assert "before it paused are not undone" in result.error
