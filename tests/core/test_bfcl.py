"""The functions and accepted calls of the Berkeley Function Calling Leaderboard."""

import json

import jsonschema_rs
import pytest

import ciel
from ciel.runtime import Tool, ToolSpec
from support import shared_data


def lines(name):
    return map(json.loads, (shared_data("bfcl") / f"{name}.jsonl").read_text("utf-8").splitlines())


def spelt_out(value, choice):
    """One of the accepted calls. In an answer, each key has a list of accepted values."""
    if isinstance(value, dict):
        picked = {key: options[choice % len(options)] for key, options in value.items() if options}
        return {key: spelt_out(item, choice) for key, item in picked.items() if item != ""}
    return [spelt_out(item, choice) for item in value] if isinstance(value, list) else value


@pytest.mark.anyio
@pytest.mark.slow
async def test_every_accepted_call_reaches_its_tool_unchanged():
    questions = fitting = 0
    for part in ("simple_python", "multiple", "parallel"):
        for question, answer in zip(
            lines(f"{part}.questions"), lines(f"{part}.answers"), strict=True
        ):
            questions += 1
            specs = {function["name"]: ToolSpec(**function) for function in question["function"]}
            toolbox = ciel.Toolbox(tools=[Tool(spec, unchanged) for spec in specs.values()])
            for name, accepted in (
                pair for call in answer["ground_truth"] for pair in call.items()
            ):
                schema = specs[name].parameters
                widest = max(map(len, accepted.values()), default=1)
                for sent in (spelt_out(accepted, choice) for choice in range(widest)):
                    if (
                        jsonschema_rs.is_valid(schema, sent)
                        and sent.keys() <= schema["properties"].keys()
                    ):
                        fitting += 1
                        result = await toolbox.acall(specs[name].wire_name, json.dumps(sent))
                        assert json.dumps(result.output) == json.dumps(sent), result.text
    assert questions == 800
    assert fitting > 2000


async def unchanged(arguments):
    return arguments
