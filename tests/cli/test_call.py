import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st


@pytest.mark.parametrize("words", [["city=Lima", "days=3"], ['{"city": "Lima", "days": 3}']])
def test_both_forms_of_arguments(cli, tools, words):
    result = cli("call", "forecast", *words, *tools, "--tenant", "acme", "--user", "u1")
    assert json.loads(result.stdout) == {"city": "Lima", "days": 3, "tenant": "acme", "user": "u1"}
    assert "1/1 asked the station" in result.stderr


def test_a_value_is_json_only_where_text_does_not_fit(cli, tools):
    result = cli("call", "echo", "text=[1,2]", "tags=[1,2]", *tools, "--json")
    assert result.data["data"] == ["[1,2]", [1, 2]]


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.text() | st.sampled_from(["007", "null", "a=b", "", "-", '"x"']))
def test_any_text_arrives_as_typed(cli, tools, text):
    assert cli("call", "echo", f"text={text}", *tools, "--json").data["data"] == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_arguments_from_stdin(cli, tools, encoding):
    sent = '{"text": "Logroño"}\r\n'.encode(encoding)
    assert cli("call", "echo", "-", *tools, input=sent).stdout == "Logroño\n"


def test_json_is_exact_in_a_narrow_code_page(cli, tools):
    result = cli("call", "echo", "text=año 😀", *tools, "--json", charset="cp1252")
    assert result.data["data"] == "año 😀"


def test_endless_stdin_is_refused(cli, tools):
    assert "16 MiB" in cli("call", "echo", "-", *tools, input=b" " * 2**25, code=2).stderr


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["forcast"], "Did you mean 'forecast'?"),
        (["forecast"], "city"),
        (["forecast", "city=Lima", "days=many"], "days"),
        (["forecast", "city=New", "York"], "'York' is not KEY=VALUE"),
        (["forecast", "city=a", "city=b"], "given twice"),
        (["forecast", '{"city": "Li'], "not complete, valid JSON"),
        (["forecast", "--toolset", "fiel"], "Did you mean 'file'?"),
        (["forecast", "--tenant", ""], "1 to 128 characters"),
        (["forecast", "--config", "absent.toml"], "does not exist"),
    ],
)
def test_a_mistake_is_named_and_exits_with_2(cli, tools, words, said):
    result = cli("call", *words, *tools, code=2)
    assert said in result.stderr
    assert result.stdout == ""


def test_json_also_reports_an_unknown_tool(cli, tools):
    assert cli("call", "nope", *tools, "--json", code=2).data["error_kind"] == "unknown_tool"


def test_a_failure_exits_with_1_and_its_traceback_is_on_demand(cli, tools):
    quiet = cli("call", "broken", *tools, code=1).output
    verbose = cli("--verbose", "call", "broken", *tools, code=1).output
    assert "RuntimeError: bad key" in quiet
    assert "Traceback" not in quiet
    assert "Traceback" in verbose
    assert "k-0123456789" not in quiet + verbose


def test_without_a_terminal_a_piped_yes_approves_nothing(cli, tools):
    result = cli("call", "refund", "order=7", *tools, "--json", input="y\n", code=1)
    assert result.data["error_kind"] == "denied"
    assert not Path("refunded-7").exists()
