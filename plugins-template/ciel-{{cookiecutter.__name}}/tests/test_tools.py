"""`call_tool` takes the path of a model's call: validation, settings, masking and encoding."""

import ciel
import pytest
from ciel.testing import ScriptedProvider, call_tool, tool_call

from {{ cookiecutter.__package }} import count_words, sign_text, toolset


def test_words_are_counted() -> None:
    result = call_tool(count_words, {"text": "To be, or not to be", "top": 2})
    assert result.data == {"total": 6, "most_frequent": {"to": 2, "be": 2}}


def test_a_tenant_can_ignore_words() -> None:
    settings = {"ignored_words": ["the"]}
    result = call_tool(count_words, {"text": "The end"}, tenant_id="acme", settings=settings)
    assert result.data["most_frequent"] == {"end": 1}


def test_bad_arguments_never_reach_the_tool() -> None:
    assert call_tool(count_words, {"text": "hi", "top": 0}).error_kind == "invalid_arguments"


def test_the_signature_is_that_of_rfc_4231() -> None:
    arguments = {"text": "what do ya want for nothing?"}
    result = call_tool(sign_text, arguments, settings={"signing_key": "Jefe"})
    assert result.text == "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843"


def test_signing_needs_a_key() -> None:
    assert "signing_key" in call_tool(sign_text, {"text": "hi"}).text


def test_an_agent_finds_the_installed_toolset_by_name() -> None:
    model = ScriptedProvider(tool_call(count_words, text="one two"), "Two words.")
    with ciel.Agent(provider=model, toolsets=[toolset.name]) as agent:
        response = agent.run("How long is 'one two'?")
    assert [result.data["total"] for result in response.tool_results] == [2]


def test_it_works_isolated() -> None:
    pytest.importorskip("ciel_sandbox", reason="run `tox -e isolated`")
    name = toolset.name
    config = {"isolate": [name], "settings": {name: {"ignored_words": ["the"]}}}
    with ciel.Toolbox(toolsets=[name], config=config) as toolbox:
        assert toolbox.faults() == {}
        result = toolbox.call("count_words", {"text": "The end"})
    assert result.data == {"total": 2, "most_frequent": {"end": 1}}
