from pathlib import Path

import pytest

FORECAST = '["Looking.", tool_call("forecast", city="Lima")]'


def test_the_answer_goes_to_stdout_and_the_calls_to_stderr(cli, tools, model):
    result = cli("run", "Weather?", *tools, *model(f'{FORECAST}, "It is dry."'), "--tenant", "acme")
    assert result.stdout == "Looking.\nIt is dry.\n"
    started, progress, finished = result.stderr.splitlines()
    assert started == '→ forecast {"city": "Lima"}'
    assert progress == "… forecast: 1/1 asked the station"
    assert finished.startswith("← forecast: ")
    assert '"acme"' in finished


def test_json_is_one_object_even_if_a_tool_prints(cli, tools, model):
    run = cli("run", "Go", *tools, *model('tool_call("echo", text="hi"), "Done."'), "--json").data
    assert (run["status"], run["text"]) == ("done", "Done.")
    assert [result["data"] for result in run["tool_results"]] == ["hi"]


def test_the_prompt_may_be_words_or_stdin(cli, model):
    words = cli("run", "two", "words", "--instructions", "Be brief", *model("heard"))
    assert words.stdout == "heard Be brief|two words\n"
    assert cli("run", "-", *model("heard"), input="año".encode("utf-16")).stdout == "heard año\n"
    assert "empty" in cli("run", " ", *model("heard"), code=2).stderr


def test_a_run_that_stops_early_says_why_and_exits_with_1(cli, tools, model):
    result = cli("run", "Go", *tools, *model(FORECAST), "--max-turns", "1", code=1)
    assert "limit of turns" in result.stderr


def test_a_failed_run_still_reports_the_calls_that_it_made(cli, tools, model):
    script = f'{FORECAST}, AuthenticationError("The key is wrong.")'
    result = cli("run", "Go", *tools, *model(script), "--json", code=1)
    assert result.stderr.endswith("Error: The key is wrong.\n")
    assert result.data["status"] == "interrupted"
    assert result.data["tool_results"][0]["name"] == "forecast"


@pytest.mark.parametrize(
    ("words", "said"), [([], "--model local"), (["--model", "opnai:x"], "Did you mean 'openai'?")]
)
def test_a_missing_or_misspelt_model(cli, words, said):
    assert said in cli("run", "Hi", *words, code=2).stderr


def test_without_a_terminal_an_approval_is_denied(cli, tools, model):
    result = cli("run", "Go", *tools, *model('tool_call("refund", order="7"), "No."'), input="y\n")
    assert "refund (denied)" in result.stderr
    assert not Path("refunded-7").exists()


@pytest.mark.slow
def test_with_the_ledger_an_approval_waits(cli, tools, model, write):
    write("ciel.toml", 'plugins = ["ledger"]')
    words = "run", "Go", *tools, *model('tool_call("refund", order="7")'), "--tenant", "acme"
    run = cli(*words, "--json", code=3).data
    assert [(p["tool"], p["arguments"]) for p in run["pending"]] == [("refund", {"order": "7"})]
    shown = cli(*words, code=3).stderr
    assert '  refund {"order": "7"}' in shown
    assert "--tenant acme --tools tools.py --tools model.py --model scripted\n" in shown
    assert "Its id is " in cli("call", "refund", "order=7", *tools, code=3).stderr
    assert not Path("refunded-7").exists()


ACCOUNT_TOOLS = """
    from typing import Annotated
    import ciel

    @ciel.tool(read_only=True)
    def whoami(token: Annotated[str, ciel.Connection("crm")]): ...

    @ciel.tool(targets=["to"])
    def mail(to: str): ...
"""


def test_a_sign_in_and_a_concern_say_what_to_do(cli, model, write):
    write(
        "ciel.toml",
        f"""
        [guard]
        [ledger]
        token_keys = ["{"k" * 32}"]
        [connections.crm]
        authorize_url = "http://127.0.0.1/authorize"
        token_url = "http://127.0.0.1/token"
        client_id = "desk"
        """,
    )
    options = "--tools", write("mine.py", ACCOUNT_TOOLS), "--tenant", "acme", "--user", "Ana B"
    advice = "Sign in with: ciel connect crm --tenant acme --user 'Ana B'\n"
    concern = "! The target 'x@other.example' in 'to' is not in the user's own messages"
    assert advice in cli("call", "whoami", *options, code=3).stderr
    assert concern in cli("call", "mail", "to=x@other.example", *options, code=3).stderr

    script = '[tool_call("whoami"), tool_call("whoami"), tool_call("mail", to="x@other.example")]'
    shown = cli("run", "Go", *options, *model(script), code=3).stderr
    assert (shown.count(advice), concern in shown) == (1, True)
    assert "whoami {}  (a sign-in to crm)" in shown
    assert "Decide with `ciel approvals`, then: ciel resume" in shown
    assert advice in cli("chat", *options, *model(script), input="Go\n", code=3).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_chat_remembers_until_it_is_cleared(cli, model, encoding):
    typed = "one\r\n\ntwo\n/clear\nthree\n/exit\nfour\n".encode(encoding)
    answers = cli("chat", *model('"1", heard, heard'), input=typed).stdout
    assert answers.splitlines() == ["1", "heard one|1|two", "heard three"]


def test_a_session_is_only_a_label_without_the_ledger(cli, model):
    chat = cli("chat", "--session", "s", *model('"1", heard'), input="one\ntwo\n")
    assert (chat.stdout, "not stored" in chat.stderr) == ("1\nheard one|1|two\n", True)
    remember = "run", "Hi", "--remember", *model("heard")
    assert "--session" in cli(*remember, code=2).stderr
    assert "needs the ledger" in cli(*remember, "--session", "s", code=2).stderr


def test_the_calls_of_a_sub_agent_are_indented(cli, model, write):
    source = """
        import ciel
        from ciel.testing import ScriptedProvider, tool_call

        _inner = ciel.Agent(
            provider=ScriptedProvider(tool_call("look"), "Found."),
            tools=[ciel.tool(lambda: "here", name="look")],
        )
        research = _inner.as_tool(name="research", description="Finds things.")
    """
    script = 'tool_call("research", prompt="it"), "Done."'
    result = cli("run", "Go", "--tools", write("sub.py", source), *model(script))
    assert result.stderr.splitlines()[1:] == ["  → look {}", "  ← look: here", "← research: Found."]
    assert result.stdout == "Done.\n"
