"""Showing a call or a run as it happens, and asking for its approvals.

The work runs on Ciel's background loop and only queues what it has to say. The main thread alone
writes and reads, so lines never mix, and Ctrl-C always finds it in a place that it can leave.
"""

from __future__ import annotations

import asyncio
import contextlib
import getpass
import queue
import select
import sys
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import click

import ciel
from ciel.events import CallFinished, CallProgress, CallStarted, TextDelta
from ciel.runtime import run_sync
from ciel_cli._output import as_json, columns, escape_controls, note, one_line
from ciel_cli._response import show_concerns, show_result

T = TypeVar("T")

_WIND_DOWN_SECONDS = 5
_WAKE_SECONDS = 0.2  # A Ctrl-C that lands just before a wait begins does not interrupt it.
_LOGGED_PROGRESS_SECONDS = 1
_ERASE_LINE = "\r\x1b[K"
_SUB_AGENT_INDENT = "  "
_END = object()


class _Question(NamedTuple):
    call: ciel.Call
    answer: Future[ciel.Decision]


class LiveOutput:
    """Prints the model's text to stdout, unless `text` is off, and all else to stderr."""

    def __init__(self, *, text: bool = True) -> None:
        self._shows_text = text
        self._stdout = sys.stdout
        self._queue: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._held = ""
        self._mid_text = self._mid_progress = False
        self._progress_due: dict[str, float] = {}

    @property
    def approver(self) -> Callable[[ciel.Call], Any] | None:
        """The approver that asks at the terminal, or None if there is no terminal."""
        return self._approve if sys.stdin.isatty() and sys.stderr.isatty() else None

    def emit(self, event: object) -> None:
        """Queue an event of `ciel.events`. Safe from any thread."""
        self._queue.put(event)

    def follow(self, work: Coroutine[Any, Any, T]) -> T:
        """Show queued events until the work ends. Ctrl-C cancels it and waits for it."""
        with contextlib.redirect_stdout(sys.stderr):  # What a tool prints is not the answer.
            task = run_sync(self._start(work))
            try:
                while (event := self._next()) is not _END:
                    self._show(event)
            except BaseException:
                run_sync(_cancel(task))
                raise
            finally:
                self._queue = queue.SimpleQueue()
                self._end_line()
        return task.result()

    def _next(self) -> object:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._queue.get(timeout=_WAKE_SECONDS)

    async def _start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task, own_queue = asyncio.create_task(work), self._queue
        task.add_done_callback(lambda _: own_queue.put(_END))
        return task

    async def _approve(self, call: ciel.Call) -> ciel.Decision:
        await asyncio.sleep(0)  # The event that announces the call comes first.
        question = _Question(call, Future())
        self.emit(question)
        return await asyncio.wrap_future(question.answer)

    def _show(self, event: object) -> None:
        match event:
            case TextDelta(text) if self._shows_text:
                self._write(text)
            case CallStarted(call, parent_call_id=parent):
                self._end_line()
                sent = "" if call.arguments is None else as_json(call.arguments)
                indent = _SUB_AGENT_INDENT if parent else ""
                note(indent + one_line(f"→ {call.name} {sent}", columns() - len(indent)), fg="cyan")
            case CallProgress():
                self._show_progress(event)
            case CallFinished(result, parent_call_id=parent):
                self._end_line()
                show_result(result, _SUB_AGENT_INDENT if parent else "")
            case _Question(call, answer) if answer.set_running_or_notify_cancel():
                self._end_line()
                answer.set_result(_ask(call))

    def _write(self, piece: str) -> None:
        piece = self._held + piece
        self._held = "\r" if piece.endswith("\r") else ""  # Its \n may be in the next piece.
        if text := escape_controls(piece.removesuffix("\r")):
            click.echo(text, file=self._stdout, nl=False)
            self._mid_text = not text.endswith("\n")

    def _show_progress(self, event: CallProgress) -> None:
        count = _number(event.done) + ("" if event.total is None else f"/{_number(event.total)}")
        line = one_line(f"… {event.call.name}: {count} {event.message or ''}", columns() - 1)
        now = time.monotonic()
        if sys.stderr.isatty():
            self._end_line()
            note(line, dim=True, nl=False)
            self._mid_progress = True
        elif event.done == event.total or now >= self._progress_due.get(event.call.id, 0):
            self._progress_due[event.call.id] = now + _LOGGED_PROGRESS_SECONDS
            note(line)

    def _end_line(self) -> None:
        if self._mid_progress:
            click.echo(_ERASE_LINE, err=True, nl=False)
        if self._mid_text:
            click.echo(file=self._stdout)
        self._held = ""
        self._mid_text = self._mid_progress = False


async def _cancel(task: asyncio.Task[Any]) -> None:
    task.cancel()
    await asyncio.wait([task], timeout=_WIND_DOWN_SECONDS)


def _number(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _ask(call: ciel.Call) -> ciel.Decision:
    """Show every argument in full, since what is cut off would be approved unseen."""
    tenant = f" for {call.context.tenant_id}" if call.context.tenant_id else ""
    note(one_line(f"{call.name} needs approval{tenant}:"), fg="yellow", bold=True)
    for name, value in call.masked_arguments.items():
        note(f"  {one_line(name)} = {as_json(value)}")
    show_concerns(call.concerns)
    _forget_typed_ahead()
    note("Run it? [y/N] ", nl=False)
    answer = _typed_line()
    if not answer.endswith(b"\n"):
        note("")
    if answer.strip().lower() in (b"y", b"yes"):
        return ciel.Decision.approve(by=_user())
    return ciel.Decision.deny("the user declined it", by=_user())


def _typed_line() -> bytes:
    while sys.platform != "win32" and not select.select([sys.stdin], [], [], _WAKE_SECONDS)[0]:
        pass
    return sys.stdin.buffer.readline()


def _forget_typed_ahead() -> None:
    """Discard pending input, so that a `y` typed before the question does not answer it."""
    if sys.platform == "win32":
        import msvcrt

        while msvcrt.kbhit():
            msvcrt.getwch()
    else:
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _user() -> str | None:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return None
