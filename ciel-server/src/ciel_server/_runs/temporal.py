"""Handing runs to Temporal's workers. This module is imported only if they are used."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator

import ciel
import ciel_temporal
from ciel_ledger import Run
from ciel_server._refusals import STOPPED, Refusal, log, refusal_for

_FAILED = Refusal(502, "The run failed on its worker. Try it again.", code="run_failed")
_LOOK_SECONDS = 2


class TemporalRuns:
    def __init__(self, agent: ciel.Agent, client: ciel_temporal.Client | None) -> None:
        if not isinstance(client, ciel_temporal.Client | None):
            raise TypeError(f"temporal= is a ciel_temporal.Client, not {type(client).__name__}.")
        self.client = client or ciel_temporal.Client(agent)

    @contextlib.contextmanager
    def refusing_outages(self) -> Iterator[None]:
        try:
            yield
        except ciel_temporal.TemporalError as error:
            log.error("%s", error)
            raise Refusal(503, "The workers are out of reach. Try again.", retry_after=5) from None

    async def failure_of(self, run: Run) -> Refusal | None:
        """Return why the workers have given an unfinished run up, if they have."""
        try:
            async with asyncio.timeout(_LOOK_SECONDS):
                await self.client.aresult(run.run_id, tenant_id=run.tenant_id, timeout=0)
        except ciel_temporal.RunCancelled:
            return STOPPED
        except ciel.LimitExceeded as error:
            return refusal_for(error)
        except ciel_temporal.RunFailed as error:
            log.info("%s", error)
            return _FAILED
        except (TimeoutError, ciel.CielError):  # It goes on, or nobody can tell just now.
            pass
        return None
