"""Carrying a tool's progress to whoever watches."""

from __future__ import annotations

import asyncio

from ciel._aio.tasks import keep
from ciel._aio.threads import call_soon
from ciel._dispatch.log import log_failure
from ciel._values.context import ProgressHandler
from ciel._values.secrets import Secrets

_LONGEST_MESSAGE = 1000


class Relay:
    """Calls a handler on the caller's loop, with the message masked, until it is closed."""

    def __init__(self, handler: ProgressHandler, secrets: Secrets) -> None:
        self._handler: ProgressHandler | None = handler
        self._secrets = secrets
        self._loop = asyncio.get_running_loop()

    def __call__(self, done: float, total: float | None, message: str | None) -> None:
        if self._handler is None:
            return
        if message is not None:
            message = self._secrets.mask(str(message))[:_LONGEST_MESSAGE]
        if asyncio._get_running_loop() is self._loop:
            self._deliver(done, total, message)
        else:
            call_soon(self._loop, self._deliver, done, total, message)

    def close(self) -> None:
        """A tool that was left running may go on reporting, but its call is over."""
        self._handler = None

    def _deliver(self, done: float, total: float | None, message: str | None) -> None:
        try:
            if self._handler and asyncio.iscoroutine(
                pending := self._handler(done, total, message)
            ):
                keep(self._loop.create_task(pending))
        except Exception as error:
            log_failure("A progress handler raised.", error, self._secrets)
