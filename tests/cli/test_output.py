"""The helpers that other distributions' commands use."""

import contextlib
import io
import json
import unicodedata

import click
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st

import ciel
import ciel_cli
from ciel.testing import ScriptedProvider, tool_call

texts = st.text(st.characters() | st.sampled_from("\x1b\x07\x9b\r\n\u202e[]\\"))


def printed(show, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        show(*arguments)
    shown = stdout.getvalue()
    assert not {c for c in shown if unicodedata.category(c) in ("Cc", "Cs")} - set("\n\t")
    assert "\u202e" not in shown
    return shown


@given(texts)
@example("\ud800")
def test_json_is_harmless_and_exact(text):
    assert json.loads(printed(ciel_cli.print_json, {text: [text]})) == {text: [text]}


@given(texts)
def test_text_is_harmless_and_printable_text_is_untouched(text):
    assert printed(ciel_cli.print_text, text) == text + "\n" or not text.isprintable()


@settings(max_examples=30)
@given(texts)
def test_a_piped_table_has_one_line_for_each_row(text):
    rows = [["a", text], ["[bold]b[/bold] :smile:", None]]
    lines = printed(ciel_cli.print_table, ["Id", "Note"], rows).splitlines()
    assert len(lines) == 3
    assert lines[2] == "[bold]b[/bold] :smile:"


def test_a_response_is_printed_with_its_results(capsys):
    with ciel.Agent(provider=ScriptedProvider(tool_call("absent"), "No\x1b[2J.")) as agent:
        response = agent.run("Go")
    ciel_cli.print_response(response)
    shown = capsys.readouterr()
    assert shown.out == "No\\x1b[2J.\n"
    assert "absent (unknown_tool)" in shown.err
    assert ciel_cli.exit_code(response) == 0


def test_a_setup_reads_nothing_until_it_is_asked(write):
    @click.command()
    @ciel_cli.pass_setup(tenant=False)
    def lazy(setup):
        ciel_cli.print_text(f"{setup.tool_files[0]} {setup.tenant_id}")

    write("ciel.toml", "not TOML")
    result = CliRunner().invoke(lazy, ["--tools", write("t.py", "1 / 0"), "--toolset", "absent"])
    assert result.output == "t.py None\n"
    assert CliRunner().invoke(lazy, ["--tenant", "acme"]).exit_code == 2
