"""The seam through which runs become durable."""

from __future__ import annotations

from typing import Protocol

from ciel._agent.state import RunState


class RunStore(Protocol):
    """Keeps the latest state of each run. An agent saves after every step."""

    async def load(self, run_id: str, *, tenant_id: str | None) -> RunState | None:
        """The run, or None if there is none or it is another tenant's."""

    async def save(self, state: RunState, *, expected_version: int | None) -> None:
        """Store the state if the stored one has that version; None stands for a new run.

        Otherwise raise `RunConflict`.
        """
