"""One request to a worker, with all that the worker may ask of the host meanwhile."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import ciel
from ciel_sandbox._isolation.messages import (
    MAX_SECRETS,
    BrokenMessage,
    Message,
    NestedCall,
    Progress,
    Reply,
    Secret,
)
from ciel_sandbox._isolation.pool import Lease

_MAX_NESTED_AT_ONCE = 256  # A worker keeps to half of it, so a late answer cannot break it.
_FREE_PROGRESS = 110
_PROGRESS_PER_SECOND = 50
_LONGEST_PROGRESS = 2000
_MAX_SECRET_CHARACTERS = 65_536

NestedCaller = Callable[[NestedCall], Awaitable[ciel.ToolResult]]


class WorkerLost(Exception):
    """The request was sent, but its reply will never come. The text completes "The worker …"."""


class Exchange:
    """Carries a worker's messages from its thread to the caller's loop, in their order.

    Attributes:
        secrets: What the worker has asked to have masked.
    """

    def __init__(
        self, lease: Lease, context: ciel.Context, deadline: float, call: NestedCaller | None
    ) -> None:
        self.deadline = deadline
        self.secrets: list[str] = []
        self._lease = lease
        self._context = context
        self._call = call
        self._loop = asyncio.get_running_loop()
        self._reply: asyncio.Future[Reply | str] = self._loop.create_future()
        self._id: int | None = None
        self._began = time.monotonic()
        self._reports = 0
        self._secret_room = _MAX_SECRET_CHARACTERS
        self._nested: set[asyncio.Task[None]] = set()
        self._asked = self._answered = 0  # Each is written by one thread only.

    async def run(self, request: dict[str, Any]) -> Reply:
        worker = self._lease.worker
        self._id = worker.request(request, self)
        if self._id is None:
            name = self._lease.recipe.key.toolset
            raise ciel.ToolUnavailable(f"The worker of {name!r} {worker.why_stopped}. Try again.")
        try:
            reply = await self._reply
        finally:
            for task in self._nested:
                task.cancel()
        if isinstance(reply, str):
            raise WorkerLost(reply)
        return reply

    def stop(self) -> bool:
        """Stop a call that its caller has given up on, and tell whether it has stopped."""
        worker = self._lease.worker
        assert self._id is not None
        if time.monotonic() >= self.deadline - 0.005:  # A loop's timers may be a little early.
            worker.kill("another call passed its deadline")
            return True
        if worker.kill_if_alone(self._id):
            return True
        # Its word that the call has stopped would prove nothing, so it ends with its other calls.
        self._lease.has_stray_call = True
        worker.send({"kind": "cancel", "id": self._id})
        worker.forget(self._id)
        return False

    # These two run in the worker's thread.

    def receive(self, message: Message) -> None:
        if isinstance(message, Reply):
            self._on_loop(self._finish, message)
        elif isinstance(message, Progress):
            if self._reports < _FREE_PROGRESS + _PROGRESS_PER_SECOND * (
                time.monotonic() - self._began
            ):
                self._reports += 1
                self._on_loop(self._report, message)
        elif isinstance(message, Secret):
            self._secret_room -= len(message.value)
            if len(self.secrets) >= MAX_SECRETS or self._secret_room < 0:
                raise BrokenMessage("it sent more secrets than can be masked")
            self.secrets.append(message.value)
            self._on_loop(self._context.add_secret, message.value)
        elif isinstance(message, NestedCall):
            self._asked += 1
            if self._call is None or self._asked - self._answered > _MAX_NESTED_AT_ONCE:
                raise BrokenMessage("it made more nested calls than it may")
            self._on_loop(self._start_nested, message)

    def lose(self, why: str) -> None:
        self._on_loop(self._finish, why)

    def _on_loop(self, function: Callable[[Any], object], argument: object) -> None:
        with suppress(RuntimeError):  # The caller's loop has closed.
            self._loop.call_soon_threadsafe(function, argument)

    def _finish(self, reply: Reply | str) -> None:
        if not self._reply.done():
            self._reply.set_result(reply)

    def _report(self, progress: Progress) -> None:
        if not self._reply.done():
            # It is masked before it is cut, with a margin, so that no secret is split.
            text = progress.text and progress.text[: _LONGEST_PROGRESS + _MAX_SECRET_CHARACTERS]
            text = text and self._context.mask(text)[:_LONGEST_PROGRESS]
            self._context.progress(progress.done, progress.total, text)

    def _start_nested(self, call: NestedCall) -> None:
        if not self._reply.done():
            task = self._loop.create_task(self._answer(call))
            self._nested.add(task)
            task.add_done_callback(self._nested.discard)

    async def _answer(self, call: NestedCall) -> None:
        assert self._call
        answer: dict[str, Any] = {"kind": "answer", "id": call.id, "number": call.number}
        try:
            answer["result"] = (await self._call(call)).to_dict()
        except Exception as error:
            answer["refusal"] = self._context.error_text(self._context.mask(str(error)))
        self._answered += 1
        self._lease.worker.send(answer)
