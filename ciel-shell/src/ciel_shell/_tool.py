"""The toolset and its one tool."""

import asyncio
import os
import stat
import sys
import threading
from pathlib import Path

import ciel
from ciel.runtime import Secrets, ThreadPool
from ciel_sandbox import Sandbox, SandboxError
from ciel_shell._run import Outcome, Supervisor
from ciel_shell._settings import MAX_TIMEOUT, ShellSettings
from ciel_shell._terminal import Terminal

_MAX_COMMAND_BYTES = 120_000  # Linux takes 128 KiB in one argument

# Each command takes a thread, and the tenant's limit on calls bounds those. A limit on all
# tenants together would only let one make another wait.
_threads = ThreadPool(sys.maxsize, name="ciel-shell")

toolset = ciel.Toolset(
    "shell", description="Run commands in a sandboxed workspace.", settings=ShellSettings
)


# The deadline that counts is `settings.timeout`; this one only has to lie beyond it.
# The tools of `file` are in the same serial group, as they work on the same files.
# It declares no targets, so the guard always asks: a command is a program, and can reach anything.
@toolset.tool(timeout=MAX_TIMEOUT + 60, serial="workspace")
async def shell(command: str, settings: ShellSettings) -> Outcome:
    """Run a shell command in the workspace, and return its exit code, stdout and stderr.

    Each call starts a new shell with no input. Only files in the workspace last between calls;
    background processes end with the command. Use $TMPDIR for temporary files.

    Args:
        command: The command line or script, such as `grep -rn TODO . | head`.
    """
    _check_command(command)
    cancelled, running = threading.Event(), threading.Lock()

    def run_unless_cancelled() -> Outcome:
        with running:
            if cancelled.is_set():
                raise asyncio.CancelledError
            return _run_confined(command, settings, cancelled)

    try:
        return await _threads.run(run_unless_cancelled)
    except asyncio.CancelledError:
        cancelled.set()
        while running.locked():  # "cancelled" must mean that the command has stopped
            await asyncio.sleep(0.005)
        raise


def _run_confined(command: str, settings: ShellSettings, cancelled: threading.Event) -> Outcome:
    workspace = settings.root.resolve()
    sandbox = _sandbox(workspace, settings)
    if settings.sandbox != "none":
        _check_folders(workspace, settings)
    _prepare(workspace)
    with sandbox.open(command) as process:
        outcome = Supervisor(process, settings, workspace, cancelled).supervise()
    if altered := _secrets_as_shown(settings):
        mask = Secrets(*altered).mask
        outcome["stdout"], outcome["stderr"] = mask(outcome["stdout"]), mask(outcome["stderr"])
    return outcome


def _sandbox(workspace: Path, settings: ShellSettings) -> Sandbox:
    secrets = {name: text.get_secret_value() for name, text in settings.secret_env.items()}
    sandbox = Sandbox(
        backend=settings.sandbox,
        network=settings.network,
        read=settings.readable,
        workspace=workspace,
        env=settings.env | secrets,
        memory_mb=settings.memory_mb,
        max_processes=settings.max_processes,
    )
    try:
        Sandbox.require(settings.sandbox)
    except SandboxError as error:
        advice = 'To do without one, the operator can set sandbox = "none" in [settings.shell].'
        lines = [f"The command was not run: {error}", *([advice] if os.name == "posix" else [])]
        raise ciel.ToolError("\n".join(lines)) from None
    return sandbox


def _secrets_as_shown(settings: ShellSettings) -> list[str]:
    """The secrets that the core would miss, since a terminal alters them: a key with CR LF."""
    altered = []
    for secret in settings.secret_env.values():
        if not (text := secret.get_secret_value()).isprintable():
            terminal = Terminal(limit=2**30)
            terminal.add(text.encode(errors="replace"))
            altered.append(terminal.finish())
    return altered


def _prepare(workspace: Path) -> None:
    try:
        if not workspace.is_dir():
            workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
        mode = workspace.stat().st_mode
        if not mode & stat.S_IXUSR:  # after `chmod -R 644 .`, no command could start to undo it
            workspace.chmod(mode | stat.S_IXUSR)
    except OSError as error:
        raise _misconfigured(f"the folder `root` cannot be created ({error.strerror})") from error


def _check_command(command: str) -> None:
    if "\0" in command:
        raise ciel.ToolError(r"A command cannot hold a NUL character. Use printf '\0' to make one.")
    if (size := len(command.encode())) > _MAX_COMMAND_BYTES:
        raise ciel.ToolError(
            f"The command has {size:,} bytes, and the limit is {_MAX_COMMAND_BYTES:,}. "
            "Write it to a file in parts, and run that file."
        )


def _check_folders(workspace: Path, settings: ShellSettings) -> None:
    for folder in settings.readable:
        if not folder.exists():
            raise _misconfigured(f"{folder}, named in `readable`, does not exist")
        # A command could swap it for a link to anywhere.
        if any(step.resolve().is_relative_to(workspace) for step in (folder, *folder.parents)):
            raise _misconfigured(f"{folder}, named in `readable`, lies inside `root`")
    # The workspace's neighbours, which are other tenants', would be readable too.
    for name in (*Sandbox.system_paths(), *map(os.path.realpath, settings.readable)):
        if str(workspace).startswith(os.path.join(name, "")):
            raise _misconfigured(f"`root` lies inside {name}, which commands can read")


def _misconfigured(problem: str) -> ciel.ToolError:
    return ciel.ToolError(
        f"The command was not run: {problem}. The operator must change [settings.shell]."
    )
