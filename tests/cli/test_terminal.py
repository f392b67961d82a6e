"""What needs a real terminal: questions, Ctrl-C, escape codes and width."""

from pathlib import Path

import pytest

CTRL_C, CTRL_D = "\x03", "\x04"


def test_parallel_approvals_are_asked_one_by_one(terminal, tools, model):
    script = '[tool_call("refund", order=n) for n in "123"], "Done."'
    screen = terminal("run", "Go", *tools, *model(script), "--tenant", "acme")
    screen.type("y\ny\ny\n")  # Typed before any question, so it answers none.
    for order, answer in zip("123", ["\n", "Y\n", CTRL_D], strict=True):
        screen.expect(f'refund needs approval for acme:\n  order = "{order}"\nRun it? [y/N] ')
        screen.type(answer)
    assert screen.finish() == 0
    assert [path.name for path in Path().glob("refunded-*")] == ["refunded-2"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "cue"), [(["refund", "order=1"], "[y/N] "), (["wait"], "dozing")]
)
def test_ctrl_c_ends_a_call(terminal, tools, words, cue):
    screen = terminal("call", *words, *tools)
    screen.expect(cue)
    screen.type(CTRL_C)
    assert screen.finish() == 130
    assert not Path("refunded-1").exists()


@pytest.mark.slow
def test_ctrl_c_ends_a_run_and_says_what_came_of_its_call(terminal, tools, model):
    screen = terminal("run", "Go", *tools, *model('["Wait.", tool_call("wait")]'))
    screen.expect("Wait.")
    screen.expect("dozing")
    screen.type(CTRL_C)
    screen.expect("✗ wait (")
    assert screen.finish() == 130


def test_chat_goes_on_after_ctrl_c_and_after_an_error(terminal, tools, model):
    script = 'tool_call("refund", order="1"), BadRequestError("Refused."), heard'
    screen = terminal("chat", *tools, *model(script))
    for cue, keys in [("> ", "one\n"), ("[y/N] ", CTRL_C), ("Stopped.\n\n> ", "two\n")]:
        screen.expect(cue)
        screen.type(keys)
    screen.expect("Error: Refused.\n\n> ")
    screen.type("three\n")
    screen.expect("heard one||Error: ")
    screen.expect("|three\n\n> ")
    screen.type(CTRL_D)
    assert screen.finish() == 0
    assert not Path("refunded-1").exists()


def test_text_of_models_and_tools_stays_text(terminal, tools, model, write):
    write("ciel.toml", '[guard]\nknown = []\ntargets = { refund = ["order"], echo = [] }')
    text = "[bold]\x1b]0;title\x07\x1b[2J\x9b2J\r\u202e"
    calls = f'tool_call("echo", text={text!r}), tool_call("refund", order={text!r})'
    screen = terminal("run", "Go", *tools, *model(f"[{calls}, tool_call({text!r})], {text!r}"))
    screen.expect("\n  ! The target ")
    screen.expect("[y/N] ")
    screen.type("n\n")
    assert screen.finish() == 0
    assert screen.text.endswith(r"[bold]\x1b]0;title\x07\x1b[2J\x9b2J\r\u202e" + "\n")
    for code in ("\x1b]", "\x1b[2J", "\x07", "\x9b", "\u202e"):
        assert code.encode() not in screen.raw


@pytest.mark.slow
@pytest.mark.parametrize("words", ["--help", "toolsets", "tools --toolset builtins", "check file"])
def test_output_fits_80_columns(terminal, words):
    screen = terminal(*words.split())
    assert screen.finish() == 0
    assert 40 < max(map(len, screen.text.splitlines())) <= 80


@pytest.mark.slow
def test_runs_stay_readable_in_80_columns(terminal, cli, model, write):
    write("ciel.toml", 'plugins = ["ledger"]')
    run = cli("run", "Weather in Lima?", *model('"Dry."'), "--user", "ana", "--json").data
    screen = terminal("runs")
    assert screen.finish() == 0
    heading, facts, prompt = screen.text.strip().splitlines()
    assert (heading[:32], heading[-4:], prompt) == (run["run_id"], "done", "  Weather in Lima?")
    assert facts.startswith('  user "ana"')
