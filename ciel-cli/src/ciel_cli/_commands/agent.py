"""`ciel run` and `ciel chat`."""

from __future__ import annotations

import contextlib
import sys
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import click

import ciel
from ciel.providers import ProviderError
from ciel.runtime import ChatMessage
from ciel_cli import _exits
from ciel_cli._commands.shared import CallerOptions, json_option, pass_caller, session_option
from ciel_cli._faults import read_faults, show_faults
from ciel_cli._input import read_lines, read_stdin
from ciel_cli._live import LiveOutput
from ciel_cli._output import columns, note, one_line
from ciel_cli._response import exit_code, show_error
from ciel_cli._setup import Setup, pass_setup
from ciel_cli._streaming import RunStream

_ADD_THE_LEDGER = 'Add plugins = ["ledger"] to ciel.toml.'

_instructions_option = click.option("--instructions", metavar="TEXT", help="The system message.")
_max_turns_option = click.option(
    "--max-turns",
    type=click.IntRange(1),
    default=10,
    metavar="N",
    help="The most replies to one prompt; 10 by default.",
)


@click.command()
@click.argument("words", metavar="PROMPT", nargs=-1, required=True)
@pass_setup(model=True)
@pass_caller
@_instructions_option
@_max_turns_option
@session_option
@click.option("--remember", is_flag=True, help="Continue the stored conversation of --session.")
@json_option
def run(
    setup: Setup, caller: CallerOptions, words: tuple[str, ...], remember: bool, **options: Any
) -> None:
    """Let a model answer a prompt with the tools.

    The answer goes to stdout, and the calls to stderr. `-` reads the prompt from stdin.
    """
    prompt = read_stdin() if words == ("-",) else " ".join(words)
    if not prompt.strip():
        raise click.UsageError("The prompt is empty.")
    if remember and not options["session_id"]:
        raise click.UsageError("Say which conversation to continue, with --session ID.")
    conversation = _Conversation(setup, remember=remember, **caller, **options)
    if remember and not conversation.is_stored:
        raise ciel.ConfigError(f"--remember needs the ledger. {_ADD_THE_LEDGER}")
    raise click.exceptions.Exit(exit_code(conversation.say(prompt)))


@click.command()
@pass_setup(model=True)
@pass_caller
@_instructions_option
@_max_turns_option
@session_option
def chat(setup: Setup, caller: CallerOptions, session_id: str | None, **options: Any) -> None:
    """Talk to a model that has the tools.

    With --session and the ledger, the conversation is stored, and the next chat continues it.

    Ctrl-C stops an answer, /clear starts a new conversation, and /exit or Ctrl-D ends the chat.
    """
    conversation = _Conversation(
        setup,
        remember=bool(session_id),
        session_id=session_id or uuid.uuid4().hex,
        **caller,
        **options,
    )
    if conversation.is_stored:
        conversation.show_where_it_stands()
    elif session_id:
        note(f"The conversation is not stored, for lack of a ledger. {_ADD_THE_LEDGER}", dim=True)
    attended, code = sys.stdin.isatty(), _exits.OK
    count = len(conversation.agent.toolbox.specs(**caller))
    if attended:
        note(f"Tools: {count}. Ctrl-C stops an answer, /clear forgets, /exit ends.", dim=True)
    for prompt in filter(None, map(str.strip, _typed() if attended else read_lines())):
        if prompt in ("/exit", "/quit"):
            break
        if prompt == "/clear":
            conversation.clear()
        elif attended:
            _answer_without_exiting(conversation, prompt)
        elif code := exit_code(conversation.say(prompt)):
            break
    raise click.exceptions.Exit(code)


def _answer_without_exiting(conversation: _Conversation, prompt: str) -> None:
    try:
        conversation.say(prompt)
    except KeyboardInterrupt:
        note("Stopped.", dim=True)
    except (ProviderError, ciel.LimitExceeded) as error:
        show_error(error)


def _typed() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  Importing it gives `input` editing and history.
    while True:
        try:
            with contextlib.redirect_stdout(sys.stdout if sys.stdout.isatty() else sys.stderr):
                line = input("\n> ")
        except EOFError:
            note("")
            return
        yield line


class _Conversation:
    """Shows runs as they happen. Each continues the last, even if that one was interrupted."""

    def __init__(
        self,
        setup: Setup,
        *,
        instructions: str | None,
        remember: bool,
        as_json: bool = False,
        **options: Any,
    ) -> None:
        live = LiveOutput(text=not as_json)
        toolbox = setup.toolbox(approver=live.approver)
        self.agent = setup.agent(toolbox=toolbox, instructions=instructions)
        self.is_stored = remember and bool(toolbox.plugins.ask_one("ciel_conversation_store"))
        self._history: list[ChatMessage] = []
        self._stream = RunStream(live, as_json=as_json)
        self._options = options
        self._faults: Mapping[str, str] = {}
        self._show_new_faults(read_faults(toolbox, setup.tenant_id))

    def say(self, prompt: str) -> ciel.AgentResponse:
        memory: dict[str, Any] = (
            {"remember": True} if self.is_stored else {"history": self._history}
        )
        try:
            response = self._stream.follow(self.agent.astream(prompt, **memory, **self._options))
        finally:
            if latest := self._stream.latest:
                self._show_new_faults(latest.faults)
                # A broken run is kept if it called tools: the model must know what was done.
                if latest.status != "interrupted" or latest.tool_results:
                    self._history = latest.messages
        self._stream.show_ending(response)
        return response

    def clear(self) -> None:
        """Start again. A stored conversation is a record, so it stays as it is."""
        self._history = []
        if self.is_stored:
            self._options["session_id"] = session_id = uuid.uuid4().hex
            note(f"The new session is {session_id}. The earlier one stays stored.", dim=True)

    def show_where_it_stands(self) -> None:
        """Tell a new session from an old one, so that a mistyped id or user is noticed."""
        ledger, options = self.agent.toolbox.plugins.ask_one("ciel_run_store"), self._options
        session_id = options["session_id"]
        if not hasattr(ledger, "messages"):  # Another plugin stores the conversations.
            return
        last = ledger.messages(
            session_id, tenant_id=options["tenant_id"], user=options["user"], last=1
        )
        line = f"Starting the session {session_id!r}."
        if last:
            line = f"Continuing {session_id!r} after {last[0].number} messages: {last[0].content}"
        note(one_line(line, 2 * columns()), dim=True)

    def _show_new_faults(self, faults: Mapping[str, str]) -> None:
        """Show a fault once, and again only if it changes or comes back."""
        show_faults({name: why for name, why in faults.items() if why != self._faults.get(name)})
        self._faults = faults
