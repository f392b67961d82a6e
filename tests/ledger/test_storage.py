"""A run is stored once, step by step, and comes back as it was saved."""

import asyncio
import gc
import json
import random
import weakref
from datetime import timedelta

import attrs
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import ciel
from ciel.runtime import ChatMessage, RunConflict, RunInfo, RunState, ToolCall
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger, LedgerError

pytestmark = pytest.mark.anyio

INFO = RunInfo(run_id="r", tenant_id="acme", user="u1", session_id="s1")
START = RunState(INFO, (ChatMessage("user", "Hello."),))


@pytest.fixture
def written(on_engines):
    """The text of all that is sent to a database."""
    sent = []
    on_engines("before_cursor_execute", lambda *event: sent.append(str(event[3])))
    return sent


@pytest.fixture
def other(url):
    """A ledger that remembers nothing of the first, like another process's."""
    with Ledger(url) as ledger:
        yield ledger


def result(id, data, text=None, **fields):
    stored = ciel.ToolResult(id, "read").to_dict() | {"data": data, "text": text or str(data)}
    return ciel.ToolResult.from_dict(stored | fields)


async def step(ledger, state, **changes):
    changed = attrs.evolve(state, version=state.version + 1, **changes)
    await ledger.save(changed, expected_version=state.version)
    return changed


async def say(ledger, state, text):
    return await step(ledger, state, messages=(*state.messages, ChatMessage("user", text)))


async def load(ledger):
    return await ledger.load("r", tenant_id="acme")


async def run_turns(ledger, outputs):
    @ciel.tool
    async def read(page: int) -> object:
        """Read a page."""
        return outputs[page]

    model = ScriptedProvider(*[tool_call("read", page=n) for n in range(len(outputs))], "Done.")
    agent = ciel.Agent(provider=model, tools=[read], plugins=[ledger])
    return await agent.arun("Read.", tenant_id="acme", max_turns=200)


async def test_a_long_run_writes_in_proportion_to_its_length(ledger, other, written):
    sizes = []
    for turns in (10, 100):
        written.clear()
        run = await run_turns(ledger, [f"{n:05}" * 8000 for n in range(turns)])
        sizes.append(sum(map(len, written)))
    assert sizes[1] <= 12 * sizes[0]
    assert sizes[1] < 1.2 * 100 * 40_000
    assert (await other.load(run.run_id, tenant_id="acme")).to_response() == run


@pytest.mark.parametrize(
    "output",
    [
        "needle " + "é" * 900_000,
        {"rows": ["needle", *range(30_000)]},
        {"row": "needle", "more": "x" * 500},
        ciel.ToolResult(output="needle " + "x" * 500, error="Half done."),
    ],
    ids=["cut text", "cut data", "data", "error with output"],
)
async def test_the_journal_and_the_run_share_one_copy(ledger, other, written, output):
    run = await run_turns(ledger, [output, "next", "last"])
    assert "".join(written).count("needle") == 1
    state = await other.load(run.run_id, tenant_id="acme")
    assert [r.to_dict() for r in state.results] == [r.to_dict() for r in run.tool_results]
    assert list(state.messages) == run.messages


async def test_each_answer_of_an_open_turn_is_written_once(ledger, other, written):
    calls = [ToolCall(f"c{n}", "read", {}) for n in range(300)]
    answers = [None] * 3 + [result(f"c{n}", f"refusal-{n}.") for n in range(3, 300)]
    state = RunState(INFO, (ChatMessage("assistant", "", calls),), answers=tuple(answers))
    await ledger.save(state, expected_version=None)
    for place, saver in enumerate([other, ledger, other]):
        state, answer = await load(saver), result(f"c{place}", f"answer-{place}.")
        answers = (*state.answers[:place], answer, *state.answers[place + 1 :])
        state = await step(saver, state, answers=answers)
    messages = (*state.messages, *[answer.to_message() for answer in answers])
    state = await step(other, state, messages=messages, results=answers, answers=())
    assert await load(ledger) == state
    sent = "".join(written)
    assert sent.count("refusal-299.") == sent.count("answer-0.") == 2  # As data and as text.


async def test_what_did_not_change_is_not_written_again(ledger, other, written):
    info = attrs.evolve(INFO, metadata={"big": "needle" + "x" * 300_000})
    state = RunState(info, (ChatMessage("user", "A listing copies the start. " * 10 + "haystack"),))
    await ledger.save(state, expected_version=None)
    state = await say(other, RunState.from_json(state.to_json()), "A copy is no change.")
    state = await step(ledger, state, info=attrs.evolve(info, roles=["manager"]))
    assert ("".join(written).count("needle"), "".join(written).count("haystack")) == (1, 1)
    assert await load(other) == state


def changed(state, chance):
    """Change a state in any way that a caller might."""

    def text():
        return chance.choice(["", "a", "é\0\\", "long " * 100, "x" * 9000]) + str(chance.random())

    def new_result():
        return result(f"c{chance.randrange(4)}", chance.choice([text(), {"n": text()}, None]))

    def edited(items, new):
        place = chance.randrange(len(items) + 1)
        appended = (*items, new)
        return chance.choice(
            [appended, appended, items[:place], (*items[:place], new, *items[place + 1 :])]
        )

    done = tuple(filter(None, state.answers))
    return chance.choice(
        [
            {"messages": edited(state.messages, ChatMessage("user", text()))},
            {"messages": edited(state.messages, ChatMessage("tool", text(), tool_call_id="c1"))},
            {"results": edited(state.results, new_result())},
            {"answers": edited(state.answers, chance.choice([None, new_result(), new_result()]))},
            {
                "messages": (*state.messages, *[answer.to_message() for answer in done]),
                "results": state.results + done,
                "answers": (),
            },
            {"info": attrs.evolve(state.info, metadata={"n": chance.choice([1, True, 1.0])})},
            {"info": attrs.evolve(state.info, roles=chance.choice([[], ["manager"]]))},
            {"faults": chance.choice([{}, {"crm": text()}]), "turn": chance.randrange(9)},
            {"status": chance.choice([None, "waiting", "done"])},
        ]
    )


async def test_any_series_of_saves_comes_back_exactly(ledger, other):
    chance, state = random.Random(1), START
    await ledger.save(state, expected_version=None)
    for _ in range(150):
        state = await step(chance.choice([ledger, other]), state, **changed(state, chance))
        if chance.random() < 0.6:
            loaded = await load(chance.choice([ledger, other]))
            assert loaded.to_json() == state.to_json()
            state = chance.choice([state, loaded])
    assert next(ledger.export(tenant_id="acme"))["state"] == json.loads(state.to_json())


TEXT = st.text('ab{"\\\n\0é😀', max_size=30)
DATA = st.recursive(st.none() | st.floats() | TEXT, lambda inner: st.dictionaries(TEXT, inner))


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    data=DATA, error=st.none() | TEXT, note=TEXT, head=st.integers(0, 40), tail=st.integers(1, 40)
)
@example(data="a" * 30, error=None, note="a" * 30, head=30, tail=30)
@example(data="", error=None, note="a" * 30, head=0, tail=1)
def test_a_results_text_comes_back_however_it_relates_to_its_data(
    ledger, data, error, note, head, tail
):
    whole = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
    saved = result("c", data, whole[:head] + note + whole[-tail:], error=error)
    state = RunState(attrs.evolve(INFO, run_id=str(random.SystemRandom().random())), (), (saved,))
    asyncio.run(ledger.save(state, expected_version=None))
    assert (
        asyncio.run(ledger.load(state.info.run_id, tenant_id="acme")).to_json() == state.to_json()
    )


@pytest.mark.parametrize("length", [1, 300_000])
async def test_a_message_that_is_edited_leaves_the_database(ledger, sql, length):
    await ledger.save(START, expected_version=None)
    state = await say(ledger, START, "card 4111 " + "x" * length)
    await step(ledger, state, messages=(*START.messages, ChatMessage("user", "[removed]")))
    stored = str(sql("SELECT text FROM ciel_steps UNION ALL SELECT text FROM ciel_contents"))
    assert ("[removed]" in stored, "card 4111" in stored) == (True, False)


async def test_a_run_that_is_resumed_for_ever_keeps_a_short_log(ledger, other, sql):
    await ledger.save(state := START, expected_version=None)
    for _ in range(120):
        state = await step(ledger, state)
    assert sql("SELECT count(*) FROM ciel_steps")[0][0] < 30
    assert await load(other) == state


async def test_a_repeated_load_reads_only_what_is_new(ledger, other, url, sql):
    await other.save(START, expected_version=None)
    first = await load(ledger)
    state = await say(other, START, "More.")
    sql("UPDATE ciel_steps SET text = '{' WHERE number = 1")
    assert await load(ledger) == state
    assert first == START
    with Ledger(url) as fresh, pytest.raises(LedgerError, match="'r' is damaged"):
        await load(fresh)


@pytest.mark.parametrize("removal", ["erase", "prune"])
async def test_a_load_never_gives_what_another_process_has_removed(ledger, other, removal):
    async def remove():
        if removal == "erase":
            return await other.aerase(tenant_id="acme")
        await step(other, await load(other), status="done")
        return await other.aprune(older_than=timedelta(0))

    await ledger.save(START, expected_version=None)
    await load(ledger)
    await remove()
    reborn = RunState(INFO, (ChatMessage("user", "Another."),))
    await other.save(reborn, expected_version=None)
    await say(ledger, START, "Saved over a run that this process has not seen.")
    assert (await load(other)).messages[0] == (await load(ledger)).messages[0] == START.messages[0]
    await remove()
    await other.save(reborn, expected_version=None)
    assert await say(other, await say(other, reborn, "One."), "Two.") == await load(ledger)
    await remove()
    assert await load(ledger) is None


async def test_a_load_gives_no_python_value_and_a_save_keeps_none(ledger):
    class Frame:
        pass

    live = ciel.ToolResult("c", "read", Frame(), exception=OSError("unmasked"))
    frame = weakref.ref(live.output)
    await ledger.save(RunState(INFO, (), (live,)), expected_version=None)
    (loaded,) = (await load(ledger)).results
    del live
    gc.collect()
    assert (loaded.output, loaded.exception, frame()) == (None, None, None)


@pytest.mark.slow
async def test_one_tenants_runs_push_only_its_own_out_of_memory(tmp_path):
    async def remembered(tenant_id, run_id):
        info = RunInfo(run_id=run_id, tenant_id=tenant_id)
        state = RunState(info, (ChatMessage("user", "x" * (12_000_000 if tenant_id else 1)),))
        await ledger.save(state, expected_version=None)
        return weakref.ref((await ledger.load(run_id, tenant_id=tenant_id)).messages[0])

    with Ledger(tmp_path / "ciel.db") as ledger:
        kept = [await remembered(None, "r")] + [await remembered("busy", n) for n in "abc"]
        gc.collect()
        assert [bool(message()) for message in kept] == [True, False, True, True]
        ledger.erase(tenant_id="busy")
        assert [bool(message()) for message in kept] == [True, False, False, False]


async def test_large_rival_saves_leave_one_whole_winner(ledger, other):
    await ledger.save(START, expected_version=None)
    saves = [say(saver, START, letter * 600_000) for saver, letter in [(ledger, "a"), (other, "b")]]
    outcomes = await asyncio.gather(*saves, return_exceptions=True)
    (winner,) = [outcome for outcome in outcomes if not isinstance(outcome, RunConflict)]
    assert await load(ledger) == await load(other) == winner


async def test_no_transaction_of_a_huge_save_is_large(ledger, written, on_engines):
    on_engines("commit", lambda _: written.append("\0"))
    await run_turns(ledger, ["x" * 2_000_000])
    assert 100_000 < max(map(len, "".join(written).split("\0"))) < 300_000


@pytest.mark.parametrize("removal", ["erase", "prune"])
async def test_nothing_is_left_of_a_tenant(ledger, sql, removal):
    chart = ciel.tool(lambda: "chart " * 100_000, name="chart")
    toolbox = ciel.Toolbox(tools=[chart], plugins=[ledger])
    for tenant_id in ("acme", "globex"):
        await toolbox.acall("chart", tenant_id=tenant_id, idempotency_key="k")
    await run_turns(ledger, ["x" * 1_500_000])
    results = [
        item["result"]["data"] for item in ledger.export(tenant_id="acme") if "result" in item
    ]
    assert sorted(results) == ["chart " * 100_000, "x" * 1_500_000]
    if removal == "erase":
        assert ledger.erase(tenant_id="acme") == 7
    else:
        assert ledger.prune(older_than=timedelta(0), tenant_id="acme") == 7
    left = sql("SELECT tenant_id FROM ciel_contents UNION SELECT tenant_id FROM ciel_steps")
    assert left == [("globex",)]
    again = await toolbox.acall("chart", tenant_id="globex", idempotency_key="k")
    assert (again.data, again.metadata) == ("chart " * 100_000, {"replayed": True})


async def test_pruning_keeps_the_texts_of_what_it_keeps(ledger, other, sql):
    await ledger.save(START, expected_version=None)
    state = await say(ledger, START, "x" * 50_000)
    await run_turns(ledger, ["y" * 1000])
    chart = ciel.tool(lambda: "z" * 1000, name="chart")
    ciel.Toolbox(tools=[chart], plugins=[ledger]).call(
        "chart", tenant_id="acme", idempotency_key="k"
    )
    sql("UPDATE ciel_calls SET lease_until = '2999-01-01 00:00:00.0'")
    ledger.prune(older_than=timedelta(0))
    assert await load(other) == state
    results = [
        item["result"]["data"] for item in other.export(tenant_id="acme") if "result" in item
    ]
    assert sorted(results) == ["y" * 1000, "z" * 1000]


async def test_a_result_that_arrives_after_an_erase_is_not_stored(ledger, sql):
    def forget_me():
        ledger.erase(tenant_id="acme")
        return "private " * 1000

    toolbox = ciel.Toolbox(tools=[forget_me], plugins=[ledger])
    assert (await toolbox.acall("forget_me", tenant_id="acme", idempotency_key="k")).error is None
    assert sql("SELECT * FROM ciel_contents") == []


async def test_a_missing_part_is_reported_and_spoils_no_export(ledger, sql):
    run = await run_turns(ledger, ["x" * 300_000])
    await ledger.save(START, expected_version=None)
    sql("DELETE FROM ciel_contents WHERE part = 1")
    with pytest.raises(LedgerError, match="damaged: a part of it is missing"):
        await ledger.load(run.run_id, tenant_id="acme")
    items = [(item["kind"], "damaged" in item) for item in ledger.export(tenant_id="acme")]
    assert sorted(set(items)) == [
        ("audit", False),
        ("call", True),
        ("request", False),
        ("run", False),
        ("run", True),
    ]


async def test_equal_texts_and_ids_of_other_runs_and_tenants_are_kept_apart(ledger, other):
    states = [
        RunState(RunInfo(run_id=id, tenant_id=tenant_id), (ChatMessage("user", "x" * 50_000),))
        for tenant_id, id in [("acme", "r"), ("globex", "r"), ("acme", "other")]
    ]
    states = [attrs.evolve(state, results=(result("c", "y" * 1000),)) for state in states]
    for state in states:
        await ledger.save(state, expected_version=None)
    await step(ledger, states[0], messages=(), status="done")
    await ledger.aprune(older_than=timedelta(0))
    for state in states[1:]:
        assert await other.load(state.info.run_id, tenant_id=state.info.tenant_id) == state


async def test_a_missing_step_is_reported(ledger, other, sql):
    await ledger.save(START, expected_version=None)
    await say(ledger, await say(ledger, START, "One."), "Two.")
    sql("DELETE FROM ciel_steps WHERE number = 2")
    with pytest.raises(LedgerError, match="one of its steps is missing"):
        await load(other)


async def test_the_text_of_a_result_with_two_halves_of_a_character_keeps_its_end(ledger, other):
    saved = result("c", "\ud83d" + "\ude00" + "a" * 30 + "b", "\ud83d" + "\ude00" + "a" * 30)
    await ledger.save(RunState(INFO, (), (saved,)), expected_version=None)
    assert (await load(other)).results[0].text == "😀" + "a" * 30


async def test_pruning_keeps_the_recent_parts_of_a_save_that_is_under_way(ledger, sql):
    await ledger.save(RunState(INFO, (ChatMessage("user", "x" * 50_000),)), expected_version=None)
    sql("DELETE FROM ciel_runs", "DELETE FROM ciel_steps")
    ledger.prune(older_than=timedelta(hours=1))
    assert sql("SELECT count(*) FROM ciel_contents") == [(1,)]


@pytest.mark.slow
async def test_past_the_total_a_tenant_that_has_most_in_memory_loses_a_run(tmp_path):
    async def remembered(tenant_id, size):
        state = RunState(attrs.evolve(INFO, tenant_id=tenant_id), (), (result("c", "x" * size),))
        await ledger.save(state, expected_version=None)
        return weakref.ref((await ledger.load("r", tenant_id=tenant_id)).results[0])

    with Ledger(tmp_path / "ciel.db", timeout=600) as ledger:
        kept = [await remembered("quiet", 1)] + [await remembered(t, 27_000_000) for t in "abcde"]
        gc.collect()
        assert [bool(each()) for each in kept] == [True, False, True, True, True, True]


async def test_pruning_keeps_a_run_whose_id_lies_between_those_that_it_deletes(ledger):
    for run_id, status in [("a", "done"), ("r", None), ("z", "done")]:
        state = attrs.evolve(START, info=attrs.evolve(INFO, run_id=run_id), status=status)
        await ledger.save(state, expected_version=None)
    assert await ledger.aprune(older_than=timedelta(0)) == 2
    assert await load(ledger) == START


@pytest.mark.parametrize("status", [None, "waiting"])
async def test_a_host_that_changes_a_loaded_run_does_not_change_the_next_load(ledger, status):
    said = [ChatMessage("assistant", "", [ToolCall(id, "pay", {"card": "1234"})]) for id in "ab"]
    state = RunState(INFO, tuple(said), answers=(None,), status=status)
    await ledger.save(state, expected_version=None)
    for message in (await load(ledger)).messages[0 if status else 1 :]:
        message.tool_calls[0].arguments["card"] = "****"
    assert (await load(ledger)).messages == state.messages


async def test_a_run_that_begins_during_an_erase_stays_whole(ledger, other, on_engines):
    state, saves = RunState(INFO, (ChatMessage("user", "x" * 20_000),)), []

    def save_once(*event):
        if "FROM ciel_approvals" in event[2] and not saves:
            saves.append(state)
            asyncio.run(other.save(state, expected_version=None))

    await ledger.apending()
    on_engines("before_cursor_execute", save_once)
    await ledger.aerase(tenant_id="acme")
    assert (await load(ledger)).messages == state.messages
