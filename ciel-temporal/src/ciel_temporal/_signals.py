"""Sending waiting workflows the signal to look at their run again."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from collections.abc import Callable

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest
from temporalio.service import RPCError, RPCStatusCode

from ciel_temporal._messages import APPROVAL_POLL_SECONDS, WAKE, workflow_id
from ciel_temporal._server import REQUEST_TIMEOUT, Server

Wake = Callable[[str | None, str], None]

_log = logging.getLogger("ciel.temporal")

_MOST_QUEUED = 10_000
_RETRY_SECONDS = 2
_CLOSING_SECONDS = 5
_TEMPORARY = (
    RPCStatusCode.CANCELLED,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.UNAVAILABLE,
    RPCStatusCode.UNKNOWN,
)


class Signals:
    """Each tenant has its own queue and sender. If a signal is lost, the run's timer wakes it."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._queues: dict[str | None, dict[str, uuid.UUID]] = {}
        self._senders: set[asyncio.Task[None]] = set()

    def wake(self, tenant_id: str | None, run_id: str, cause: str | None = None) -> None:
        """Queue a signal. Of those with the same `cause`, the server keeps only the first."""
        if tenant_id not in self._queues:
            self._queues[tenant_id] = {}
            sender = asyncio.create_task(self._send_all(tenant_id))
            self._senders.add(sender)
            sender.add_done_callback(self._senders.discard)
        queue = self._queues[tenant_id]
        if run_id in queue:  # One signal now stands for two causes, so it must not be dropped.
            queue[run_id] = uuid.uuid4()
        elif len(queue) < _MOST_QUEUED:
            queue[run_id] = uuid.uuid5(uuid.NAMESPACE_OID, cause) if cause else uuid.uuid4()

    async def aclose(self) -> None:
        if self._senders:
            _, late = await asyncio.wait(self._senders, timeout=_CLOSING_SECONDS)
            for sender in late:
                sender.cancel()

    async def _send_all(self, tenant_id: str | None) -> None:
        queue = self._queues[tenant_id]
        try:
            while queue:
                run_id = next(iter(queue))
                await self._send(run_id, queue.pop(run_id))
        finally:
            del self._queues[tenant_id]

    async def _send(self, run_id: str, request_id: uuid.UUID) -> None:
        connection = await self._server.connect()
        # A workflow's handle cannot set the id by which the server recognises a duplicate.
        request = SignalWorkflowExecutionRequest(
            namespace=connection.namespace,
            workflow_execution=WorkflowExecution(workflow_id=workflow_id(run_id)),
            signal_name=WAKE,
            request_id=str(request_id),
        )
        service, deadline = connection.workflow_service, time.monotonic() + APPROVAL_POLL_SECONDS
        while True:
            try:
                await service.signal_workflow_execution(request, timeout=REQUEST_TIMEOUT)
                return
            except RPCError as error:
                if error.status == RPCStatusCode.NOT_FOUND:  # It has ended, or is not on Temporal.
                    return
                if error.status not in _TEMPORARY or time.monotonic() > deadline:
                    _log.warning("The run %s could not be signalled: %s", run_id, error.message)
                    return
            await asyncio.sleep(_RETRY_SECONDS)
