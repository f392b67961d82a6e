"""Typed answers."""

import dataclasses
import datetime
import enum
import json
import subprocess
import sys
import typing

import attrs
import pydantic
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import ciel
from ciel.runtime import RunState, advance
from ciel.testing import ScriptedProvider, tool_call


class Ticket(pydantic.BaseModel):
    urgency: int = pydantic.Field(le=3)
    tags: list[str] = []


class Tree(pydantic.BaseModel):
    children: list["Tree"]


class Box(pydantic.BaseModel):
    result: int


@dataclasses.dataclass
class Due:
    day: datetime.date


class Mood(enum.Enum):
    CALM = "calm"


def answer(**arguments):
    return tool_call("final_answer", **arguments)


def run(kind, *replies, **options):
    model = ScriptedProvider(*replies)
    tools = [ciel.tool(lambda: "sunny", name="weather")]
    return ciel.Agent(provider=model, tools=tools).run("?", output=kind, **options), model


@pytest.mark.parametrize(
    ("kind", "reply", "expected"),
    [
        (Ticket, answer(urgency=2), Ticket(urgency=2)),
        (Ticket, answer(urgency="2", tags='["a"]'), Ticket(urgency=2, tags=["a"])),
        (Ticket, answer(urgency=2, tags=None), Ticket(urgency=2)),
        (Ticket, answer(result={"urgency": 2}), Ticket(urgency=2)),
        (Ticket, "Here it is:\n```json\n{'urgency': 2,}\n```", Ticket(urgency=2)),
        (Tree, answer(children=[{"children": []}]), Tree(children=[Tree(children=[])])),
        (Box, answer(result=1), Box(result=1)),
        (Due, '{"day": "2030-01-02"}', Due(datetime.date(2030, 1, 2))),
        (list[Ticket], answer(result=[{"urgency": 1}]), [Ticket(urgency=1)]),
        (list[int], "[1, 2]", [1, 2]),
        (dict[str, int], answer(result={"result": 1}), {"result": 1}),
        (int, answer(result="7"), 7),
        (bool, "false", False),
        (Mood, "calm", Mood.CALM),
        (typing.Literal["1", "2"], answer(result="1"), "1"),
        (Ticket | Due | None, answer(result=None), None),
        (str, '{"just": "text"}', '{"just": "text"}'),
    ],
)
def test_any_type_is_read_with_the_repairs_that_tools_get(kind, reply, expected):
    response, model = run(kind, reply)
    assert (response.status, response.output, response.tool_results) == ("done", expected, [])
    assert all(spec.parameters["type"] == "object" for spec in model.requests[0].tools)
    json.dumps(response.to_dict())


def test_an_invalid_answer_goes_back_to_the_model():
    response, model = run(Ticket, "It is urgent.", answer(urgency=9), "", answer(urgency=3))
    assert response.output == Ticket(urgency=3)
    assert '"urgency"' in model.requests[1].messages[-1].content
    assert "- urgency: got 9" in model.requests[2].messages[-1].content


def test_a_run_without_a_valid_answer_is_never_done():
    class Touchy(pydantic.BaseModel):
        n: typing.Annotated[int, pydantic.AfterValidator(lambda n: 1 // n)]

    response, _ = run(Touchy, "No.", answer(n=0), max_turns=2)
    assert (response.status, response.output) == ("max_turns", None)


def test_an_answer_beside_other_calls_is_asked_for_again():
    response, _ = run(Ticket, [tool_call("weather"), answer(urgency=1)], answer(urgency=2))
    assert response.output == Ticket(urgency=2)
    assert [result.text[:33] for result in response.tool_results] == [
        "sunny",
        "Error: This answer was not taken.",
    ]


def test_a_provider_that_can_hold_the_model_to_the_schema_gets_no_tool():
    class Native(ScriptedProvider):
        def supports_output(self, request):
            return True

    model = Native('{"urgency": 1}')
    assert ciel.Agent(provider=model, output=Ticket).run("?").output == Ticket(urgency=1)
    assert (model.requests[0].tools, model.requests[0].output.parameters["required"]) == (
        (),
        ["urgency"],
    )


@pytest.mark.anyio
async def test_a_process_without_the_type_holds_the_answer_to_the_stored_schema():
    steps = ciel.Agent(
        provider=ScriptedProvider("No.", answer(urgency=9), answer(urgency="3"))
    ).steps
    state = RunState.from_json((await steps.start("?", output=Ticket)).to_json())
    foreign = attrs.evolve(state.info, output={**state.info.output, "type": "this:Ticket"})
    state = attrs.evolve(state, info=foreign)
    while not state.status:
        state = advance(state, await steps.ask(state))
    assert (state.turn, (await steps.response(state)).output) == (3, {"urgency": 3})
    assert (await steps.response(state, output=Ticket)).output == Ticket(urgency=3)
    assert "this" not in sys.modules
    with pytest.raises(ciel.CielError, match="does not fit output="):
        await steps.response(state, output=Due)


@pytest.mark.anyio
async def test_a_process_without_the_type_checks_its_formats():
    class Visit(pydantic.BaseModel):  # A local class cannot be found by its name.
        day: datetime.date
        at: datetime.datetime

    good = {"day": "2026-03-01", "at": "2026-03-01T09:30:00"}
    answers = [answer(**good | bad) for bad in ({"day": "tomorrow"}, {"at": "noon"}, {})]
    steps = ciel.Agent(provider=ScriptedProvider(*answers)).steps
    state = await steps.start("?", output=Visit)
    foreign = attrs.evolve(state.info, output={**state.info.output, "type": "this:Visit"})
    state = attrs.evolve(state, info=foreign)
    while not state.status:
        state = advance(state, await steps.ask(state))
    assert (state.turn, (await steps.response(state)).output) == (3, good)


def test_forbidding_tools_does_not_forbid_the_answer():
    model, look = ScriptedProvider(answer(urgency=1)), ciel.tool(lambda: 1, name="look")
    agent = ciel.Agent(provider=model, tools=[look], options={"tool_choice": "none"})
    assert agent.run("?", output=Ticket).output == Ticket(urgency=1)
    [request] = model.requests
    assert ([tool.name for tool in request.tools], request.options) == (["final_answer"], {})


@pytest.mark.parametrize("kind", [subprocess.Popen, {"type": "object"}, "Ticket"])
def test_what_is_no_type_is_refused_at_once(kind):
    with pytest.raises(ciel.DefinitionError, match="output= takes a type"):
        ciel.Agent(provider=ScriptedProvider(), output=kind)


@seed(1)
@settings(max_examples=60, deadline=None)
@given(st.text('{}[]":,` \nurgency123-\\\ud800', max_size=30))
def test_no_text_ends_a_run_or_passes_unchecked(text):
    response, _ = run(Ticket, text, max_turns=1)
    assert (response.status == "done") == isinstance(response.output, Ticket)


@pytest.mark.slow
def test_the_output_is_typed_for_checkers(tmp_path):
    (tmp_path / "use.py").write_text(
        "import ciel\n"
        "agent = ciel.Agent(output=int)\n"
        "reveal_type(agent.run('').output)\n"
        "reveal_type(agent.resume('', output=list[str]).output)\n"
        "reveal_type(ciel.Agent().run('', output=int | str).output)\n"
    )
    checked = subprocess.run(
        [sys.executable, "-m", "mypy", "use.py"], cwd=tmp_path, capture_output=True, text=True
    )
    shown = [
        line.split('"')[1].replace("builtins.", "") for line in checked.stdout.splitlines()[:3]
    ]
    assert (shown, checked.returncode) == (["int", "list[str]", "int | str"], 0)
