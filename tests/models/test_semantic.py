"""The plugin `semantic`, on the real model."""

import importlib.util
import json
import logging
import os
import shutil
import sys
import time

import pytest

import ciel
from ciel.runtime import Tool, ToolSpec
from ciel.testing import ScriptedProvider
from support import missing, run

DESCRIPTIONS = {
    "get_forecast": "Tell the weather in a city.",
    "send_email": "Send a message to an address.",
    "refund_order": "Refund a customer's purchase.",
    "hire_vehicle": "Reserve a car.",
}
NO_KEYWORD = "zzzqqq"  # Keywords find nothing for it, and vectors always find something.


@pytest.fixture(autouse=True, scope="module")
def _libraries():
    if not (importlib.util.find_spec("onnxruntime") and importlib.util.find_spec("tokenizers")):
        missing("the semantic extra is not installed")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy of the default model. With an empty cache, this downloads it."""
    from ciel.providers import ProviderError
    from ciel_models._semantic._embedder import _file
    from ciel_models._semantic._settings import SemanticSettings, model_of

    folder = tmp_path_factory.mktemp("model")
    model = model_of(SemanticSettings(), folder)
    try:
        shutil.copy(_file(model, "tokenizer.json"), folder)
        shutil.copy(_file(model, model.file), folder / "model.onnx")
    except ProviderError as error:
        missing(str(error))
    return folder


def tools_of(descriptions, **options):
    specs = [ToolSpec(name, text) for name, text in descriptions.items()]
    return [Tool(spec, lambda arguments: None, **options) for spec in specs]


def fillers(count, words=1):
    return {f"ledger_{n}": f"Recompute checksum {n}. " * words for n in range(count)}


def toolbox(descriptions=DESCRIPTIONS, **table):
    config = {"semantic": table}
    return ciel.Toolbox(tools=tools_of(descriptions), plugins=["semantic"], config=config)


def ready(toolbox):
    deadline = time.monotonic() + 300
    while not toolbox.search(NO_KEYWORD):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return toolbox


def names(toolbox, query, **options):
    return [spec.name for spec in toolbox.search(query, **options)]


@pytest.mark.parametrize(
    ("table", "told"),
    [
        ({"modle": "x"}, "model"),
        ({"model": "./nowhere"}, "there is no folder"),
        ({"model": "."}, "has no tokenizer.json"),
        ({"file": "../x.onnx"}, "file"),
        ({"wait": 30}, "20"),
    ],
)
def test_a_mistake_in_the_table_raises_at_once(table, told):
    with pytest.raises(ciel.ConfigError, match=told):
        toolbox(**table)


def test_a_model_that_does_not_load_leaves_keyword_search(tmp_path, caplog):
    for name in ("tokenizer.json", "model.onnx"):
        (tmp_path / name).write_text("<html>")
    broken = toolbox(model=str(tmp_path), file="model.onnx", wait=20)
    with caplog.at_level(logging.WARNING, "ciel"):
        assert names(broken, "weather") == names(broken, "weather") == ["get_forecast"]
    assert caplog.text.count("keywords alone rank tools") == 1


@pytest.mark.slow
def test_a_tool_is_found_without_a_shared_word(folder):
    query = "do I need an umbrella tomorrow?"
    assert "get_forecast" not in names(ciel.Toolbox(tools=tools_of(DESCRIPTIONS)), query)
    for semantic in (toolbox(), toolbox(model=str(folder), file="model.onnx")):
        assert names(ready(semantic), query)[0] == "get_forecast"
        assert names(semantic, "rent an automobile", limit=1) == ["hire_vehicle"]
    for odd in ("\ud800", "\0", "é" * 100_000, "[SEP] " * 999):
        assert len(names(semantic, odd)) == 4
    assert names(semantic, " ") == []


@pytest.mark.slow
def test_keywords_settle_what_vectors_cannot(folder):
    semantic = ready(toolbox(fillers(30)))
    assert all(names(semantic, f"checksum {n}")[0] == f"ledger_{n}" for n in range(30))


@pytest.mark.slow
def test_an_agent_is_offered_matches_and_pins_but_no_tool_of_another_role(folder):
    tools = tools_of(DESCRIPTIONS | fillers(20))
    tools += tools_of({"rain_radar": "Tell whether to take an umbrella."}, roles=["pilot"])
    model = ScriptedProvider("No.")
    config = {"pinned_tools": ["refund_*"]}
    agent = ciel.Agent(
        provider=model, tools=tools, plugins=["semantic"], config=config, max_tools=4
    )
    ready(agent.toolbox)
    agent.run("Do I need an umbrella?")
    offered = {spec.name for spec in model.requests[0].tools}
    assert {"get_forecast", "refund_order"} <= offered
    assert "rain_radar" not in offered


@pytest.mark.slow
def test_a_large_catalogue_holds_up_neither_its_own_search_nor_another(folder):
    table = {"wait": 0, "cached_tools": 5010}
    large = toolbox(fillers(5000, words=30) | {"get_forecast": "The weather."}, **table)
    assert names(large, "weather") == ["get_forecast"]
    assert names(ready(toolbox(**table)), "umbrella")[0] == "get_forecast"
    assert names(large, NO_KEYWORD) == []
    ready(toolbox(fillers(20), **table))  # This takes the large one's room, which ends its work.


@pytest.mark.slow
def test_vectors_are_cached_by_text_in_bounded_memory(folder, monkeypatch):
    from ciel_models._semantic._embedder import Embedder

    embedded, embed = [], Embedder.embed
    monkeypatch.setattr(Embedder, "embed", lambda e, text: embedded.append(text) or embed(e, text))

    def times_embedded(descriptions):
        ready(toolbox(descriptions, cached_tools=6))
        return sum("weather" in text for text in embedded)

    assert times_embedded(DESCRIPTIONS) == times_embedded(DESCRIPTIONS | fillers(1)) == 1
    assert times_embedded(fillers(9)) == 1
    assert times_embedded(DESCRIPTIONS) == 2


PROGRAM = """
import json, sys, time, ciel
from ciel.runtime import Tool, ToolSpec
def toolbox(descriptions, wait):
    tools = [Tool(ToolSpec(*each), lambda arguments: None) for each in descriptions]
    return ciel.Toolbox(tools=tools, plugins=["semantic"], config={"semantic": {"wait": wait}})
first = toolbox(json.loads(sys.argv[1]), 20)
assert "onnxruntime" not in sys.modules
while not first.search("zzzqqq"):
    time.sleep(0.02)
print(json.dumps([spec.name for spec in first.search("money back", limit=50)]))
toolbox([(f"t{n}", "Exit while this is embedded.") for n in range(2000)], 0).search("exit")
"""


@pytest.mark.slow
def test_a_first_download_is_announced_and_ranks_as_here_in_another_order(folder, tmp_path):
    descriptions = DESCRIPTIONS | fillers(30, words=2)
    backwards = json.dumps(list(descriptions.items())[::-1])
    env = os.environ | {"CIEL_CACHE_DIR": str(tmp_path)}
    done = run(sys.executable, "-c", PROGRAM, backwards, env=env, timeout=300)
    assert "Downloading onnx/model_quantized.onnx from Xenova/all-MiniLM-L6-v2" in done.stderr
    assert json.loads(done.stdout) == names(ready(toolbox(descriptions)), "money back", limit=50)
