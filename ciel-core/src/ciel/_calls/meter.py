"""The contract through which usage is recorded and limited."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from ciel._config.limits import Limits
from ciel._values.chat import Usage
from ciel._values.context import Context
from ciel._values.errors import ConfigError
from ciel._values.markers import public


@public("ciel.runtime")
class UsageMeter(Protocol):
    """Counts what each tenant and user spends, across processes.

    The context says who is calling. For a sub-agent's request, its `idempotency_key` is that of
    the call that started the sub-agent.
    """

    async def reserve(
        self, context: Context, model: str, bounds: Sequence[Usage], limits: Limits
    ) -> tuple[object, int]:
        """Set aside the first of these bounds that the limits allow, or raise `LimitExceeded`.

        Return the reservation and the bound's index. It must lapse if this process dies.
        """

    async def record(
        self,
        context: Context,
        model: str,
        usage: Usage,
        *,
        reservation: object,
        duration_ms: float,
        error: str | None,
    ) -> None:
        """Store what a model request used, in place of its reservation if it had one."""

    async def count_call(self, context: Context, limits: Limits) -> None:
        """Count a call that is about to run, or raise `LimitExceeded`."""


def required(meter: UsageMeter | None) -> UsageMeter:
    """Return the meter for a tenant that has limits. Without one, no work may run."""
    if meter is None:
        raise ConfigError(
            "Limits of dollars, tokens or rates are counted in the ledger, and there is none. "
            "Add [ledger] to the config, or pass plugins=[ciel_ledger.Ledger(url)]."
        )
    return meter
