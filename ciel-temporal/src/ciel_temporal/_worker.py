"""The process that does the steps of runs."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import signal
from collections.abc import Callable, Iterable
from datetime import timedelta

import temporalio.worker
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

import ciel
from ciel.runtime import did_you_mean
from ciel_temporal import _released
from ciel_temporal._activities import Activities
from ciel_temporal._decisions import DecisionWatcher
from ciel_temporal._runs import StoredRuns
from ciel_temporal._server import REQUEST_TIMEOUT, Connection, Server, wrap_rpc_errors
from ciel_temporal._settings import Settings
from ciel_temporal._signals import Signals
from ciel_temporal._workflow import RunWorkflow

_log = logging.getLogger("ciel.temporal")


class Worker:
    """Serves an agent's runs. Start as many as you like, on the same ledger.

    Give every worker the same toolsets, queues, `[connections]`, `token_keys` and `[guard]`. If a
    worker gets a call that its own config sends elsewhere, it fails the run without running the
    tool. A call whose queue has no worker waits for one.

    Args:
        agent: An agent with a ledger. Its config's `[temporal]` names the server and the queues.
        queues: The task queues to serve; by default the main one. On any other, a worker only
            runs the tools that `[temporal.queues]` sends there.
        connection: A `temporalio.client.Client` of your own, such as one with certificates.
    """

    __module__ = "ciel_temporal"

    def __init__(
        self,
        agent: ciel.Agent,
        *,
        queues: Iterable[str] = (),
        connection: Connection | None = None,
    ) -> None:
        self._settings = settings = Settings.of(agent)
        self._server = Server(settings, connection)
        named = [queues] if isinstance(queues, str) else list(dict.fromkeys(queues))
        self._queues = named or [settings.task_queue]
        self._runs, self._signals = StoredRuns(agent), Signals(self._server)
        self._activities = Activities(agent, settings, self._queues, self._signals.wake)
        known = {settings.task_queue, *settings.queues.values()}
        for queue in self._queues:
            if queue not in known:
                hint = did_you_mean(queue, known, or_list=True)
                raise ciel.ConfigError(f"[temporal] sends nothing to the queue {queue!r}.{hint}")

    def run(self) -> None:
        """Serve until Ctrl-C or SIGTERM. Steps under way get `shutdown_seconds` to finish."""

        async def until_signal() -> None:
            serving = asyncio.create_task(self.arun())
            # Only the main thread gets signals, and on Windows no event loop does.
            with contextlib.suppress(NotImplementedError, RuntimeError):
                for number in (signal.SIGINT, signal.SIGTERM):
                    asyncio.get_running_loop().add_signal_handler(number, stop, serving)
            with contextlib.suppress(asyncio.CancelledError):
                await serving

        def stop(serving: asyncio.Task[None]) -> None:
            serving.cancel()
            for number in (signal.SIGINT, signal.SIGTERM):  # A second one ends the process.
                signal.signal(number, signal.SIG_DFL)

        asyncio.run(until_signal())

    async def arun(self) -> None:
        """The async version of `run`. It serves until its task is cancelled."""
        connection = await self._server.connect()
        with wrap_rpc_errors(f"open the namespace {connection.namespace!r}"):
            await connection.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=connection.namespace), timeout=REQUEST_TIMEOUT
            )
        workers = [self._for_queue(connection, queue) for queue in self._queues]
        serving = [asyncio.create_task(worker.run()) for worker in workers]
        waking = self._start_waking()
        _log.info("Serving %s.", ", ".join(self._queues))
        try:
            await asyncio.wait([*serving, *waking], return_when=asyncio.FIRST_COMPLETED)
        finally:
            _log.info("Stopping, once the steps under way have finished.")
            stopping = asyncio.gather(*(worker.shutdown() for worker in workers))
            try:
                for task in waking:  # The runs that wait for room here are sent to other workers.
                    task.cancel()
                await asyncio.wait(waking)
                await stopping
            finally:
                self._activities.turn_watcher.hand_over()
                await self._signals.aclose()
            await asyncio.gather(*serving, *(task for task in waking if not task.cancelled()))

    def _start_waking(self) -> list[asyncio.Task[None]]:
        signals = self._signals
        loops = [each.keep_waking(signals.wake) for each in self._activities.admissions.values()]
        if self._settings.task_queue in self._queues:
            loops.append(DecisionWatcher(self._runs, signals).keep_watching())
        return [asyncio.create_task(loop) for loop in loops]

    def _for_queue(self, connection: Connection, queue: str) -> temporalio.worker.Worker:
        settings, steps = self._settings, self._activities
        is_main = queue == settings.task_queue
        on_main: list[Callable[..., object]] = [
            steps.step,
            steps.withdraw,
            _released.ask,
            _released.wait,
        ]
        heartbeat = timedelta(seconds=settings.heartbeat_seconds)
        return temporalio.worker.Worker(
            connection,
            task_queue=queue,
            workflows=[RunWorkflow] if is_main else [],
            activities=[steps.calls, _released.call, *(on_main if is_main else [])],
            max_concurrent_activities=settings.concurrency,
            max_heartbeat_throttle_interval=heartbeat / 5,
            sticky_queue_schedule_to_start_timeout=min(heartbeat, timedelta(seconds=5)),
            graceful_shutdown_timeout=timedelta(seconds=settings.shutdown_seconds),
        )
