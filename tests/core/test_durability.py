"""The seams for durable runs, on a store and a journal in memory."""

import asyncio
import json

import pytest
from pydantic import SecretBytes

import ciel
from ciel.runtime import (
    AskModel,
    Finished,
    RunConflict,
    RunState,
    advance,
    next_step,
)
from ciel.testing import ScriptedProvider, tool_call
from support import ROOT
from support_core import plugin


class Memory:
    def __init__(self):
        self.runs, self.calls, self.approved = {}, {}, set()

    async def load(self, run_id, *, tenant_id):
        return RunState.from_json(self.runs[run_id]) if run_id in self.runs else None

    async def save(self, state, *, expected_version):
        stored = await self.load(state.info.run_id, tenant_id=None)
        if (stored and stored.version) != expected_version:
            raise RunConflict
        self.runs[state.info.run_id] = state.to_json()

    async def review(self, call):
        key = call.context.idempotency_key
        return ciel.Decision.approve() if key in self.approved else ciel.Decision.wait(id=key)

    async def claim(self, call, *, lease):
        instead = self.calls.get(call.context.idempotency_key)
        self.calls.setdefault(
            call.context.idempotency_key, ciel.ToolResult(error_kind="in_progress")
        )
        return instead

    async def settle(self, call, result):
        self.calls[call.context.idempotency_key] = result

    async def has_begun(self, call):
        return call.context.idempotency_key in self.calls

    async def release(self, call):
        del self.calls[call.context.idempotency_key]


@pytest.fixture
def effects():
    return []


@pytest.fixture
def tools(effects):
    @ciel.tool(approval=True)
    async def refund(amount: int):
        await asyncio.sleep(0.01)
        effects.append("refund")

    @ciel.tool(read_only=True)
    def look():
        effects.append("look")

    def note():
        effects.append("note")

    return [refund, look, note]


@pytest.mark.anyio
async def test_a_run_waits_and_racing_resumes_run_the_call_once(tools, effects):
    memory = Memory()
    model = ScriptedProvider([tool_call("look"), tool_call("refund", amount=5)], *["Done."] * 8)
    durable = plugin(run_store=memory, call_journal=memory)
    agent = ciel.Agent(provider=model, tools=tools, plugins=[durable])

    waiting = await agent.arun("Refund", tenant_id="acme")
    (pending,) = waiting.pending
    assert (waiting.status, pending.tool, pending.arguments) == ("waiting", "refund", {"amount": 5})
    assert (await agent.aresume(waiting.run_id, tenant_id="acme")).pending == [pending]
    with pytest.raises(ciel.UnknownRun):
        await agent.aresume(waiting.run_id, tenant_id="globex")

    memory.approved.add(pending.id)
    await asyncio.gather(*(agent.aresume(waiting.run_id, tenant_id="acme") for _ in range(8)))
    done = await agent.aresume(waiting.run_id, tenant_id="acme")
    assert (done.status, done.text, effects) == ("done", "Done.", ["look", "refund"])


def test_a_broken_journal_lets_only_read_only_tools_run(tools, effects):
    class Broken(Memory):
        async def claim(self, call, *, lease):
            raise OSError("disk full")

    toolbox = ciel.Toolbox(tools=tools, plugins=[plugin(call_journal=Broken())])
    assert [toolbox.call(name).error_kind for name in ("note", "look")] == ["denied", None]
    assert effects == ["look"]


@pytest.mark.parametrize("step", ["review", "claim"])
def test_an_outage_of_the_journal_loses_no_approval(tools, effects, step):
    async def down(call, **_):
        raise OSError("connection dropped")

    memory = Memory()
    model = ScriptedProvider(tool_call("refund", amount=5), "Done.")
    durable = plugin(run_store=memory, call_journal=memory)
    agent = ciel.Agent(provider=model, tools=tools, plugins=[durable])
    waiting = agent.run("Refund")
    memory.approved.add(waiting.pending[0].id)
    setattr(memory, step, down)
    with pytest.raises(OSError, match="dropped"):
        agent.resume(waiting.run_id)
    delattr(memory, step)
    assert (agent.resume(waiting.run_id).status, effects) == ("done", ["refund"])


@pytest.mark.anyio
async def test_a_call_cancelled_before_it_began_gives_its_claim_back(tools, effects):
    class Slow(Memory):
        async def claim(self, call, *, lease):
            first.cancel()
            return await super().claim(call, lease=lease)

    toolbox = ciel.Toolbox(tools=tools, plugins=[plugin(call_journal=Slow())])
    first = asyncio.create_task(toolbox.acall("note", idempotency_key="k"))
    await asyncio.wait([first])
    assert (first.cancelled(), effects) == (True, [])
    assert (await toolbox.acall("note", idempotency_key="k")).error is None


@pytest.mark.anyio
async def test_a_call_that_ran_is_never_said_not_to_have(tools):
    journal = plugin(call_journal=Memory())
    model = ScriptedProvider(tool_call("note"))
    steps = ciel.Agent(provider=model, tools=tools, plugins=[journal]).steps
    state = await steps.start("Note")
    state = advance(state, await steps.ask(state))
    await steps.call(state, [0])
    stricter = ciel.Agent(provider=model, tools=tools, plugins=[journal], config={"deny": ["note"]})
    assert (await stricter.steps.call(state, [0]))[0].error_kind == "outcome_unknown"


def test_a_digest_tells_apart_what_looks_alike_when_shown():
    digests = []

    def keep(value): ...

    watcher = plugin(observer=lambda call, result: digests.append(call.digest))
    toolbox = ciel.Toolbox(tools=[keep], plugins=[watcher])
    for make in (bytes, SecretBytes, lambda data: ciel.Media(data, "a/b")):
        for data in (b"\xff\x01", b"\xff\x02", b"\xff\x02"):
            toolbox.call("keep", {"value": make(data)})
        assert digests[-3] != digests[-2] == digests[-1]


@pytest.mark.anyio
async def test_another_driver_takes_the_same_steps_through_json(tools):
    steps = ciel.Agent(provider=ScriptedProvider(tool_call("look"), "Seen."), tools=tools).steps
    state = await steps.start("Look", tenant_id="acme")
    while not isinstance(step := next_step(state), Finished):
        work = steps.ask(state) if isinstance(step, AskModel) else steps.call(state, step.positions)
        state = RunState.from_json(advance(state, await work).to_json())
    assert (step.status, state.to_response().text, state.version) == ("done", "Seen.", 3)


def test_a_run_stored_in_format_1_opens_whole():
    text = (ROOT / "tests/core/run-format-1.json").read_text()
    state = RunState.from_json(text)
    assert json.loads(state.to_json()) == json.loads(text)
    assert state.to_response().pending[0].arguments == {"amount": 5}
    with pytest.raises(ciel.CielError, match="Upgrade"):
        RunState.from_json('{"format": 99}')
