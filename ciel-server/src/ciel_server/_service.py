"""The parts of one server, put together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from starlette.requests import Request

import ciel
from ciel_ledger import Connections, Ledger
from ciel_server._access import Approvers
from ciel_server._http.authentication import HostFunction, TokenSignIn
from ciel_server._http.limits import Limiter
from ciel_server._runs.changes import Changes
from ciel_server._runs.decisions import Decisions
from ciel_server._runs.requesters import Requesters
from ciel_server._runs.resumer import Resumer
from ciel_server._runs.runner import Runner
from ciel_server._runs.sign_ins import SignIns
from ciel_server._runs.transcript import Transcript
from ciel_server._runs.watcher import Watcher
from ciel_server._settings import Settings

if TYPE_CHECKING:
    from ciel_server._runs.temporal import TemporalRuns


class Service:
    def __init__(
        self,
        agent: ciel.Agent,
        authenticate: HostFunction | TokenSignIn,
        restore: HostFunction | None,
        temporal: TemporalRuns | None,
    ) -> None:
        self.agent = agent
        self.toolbox = agent.toolbox
        self.ledger = ledger = ledger_of(agent)
        self.settings = settings = agent.toolbox.config.read("server", Settings)
        self.sign_in = authenticate if isinstance(authenticate, TokenSignIn) else None
        self.approvers = Approvers(settings.approvers)
        self.limiter = Limiter(settings.limits)
        self.changes = changes = Changes(ledger, self.approvers)
        self.transcript = transcript = Transcript(ledger, temporal)
        self._authenticate = authenticate
        self._requesters = requesters = Requesters(restore)
        self.runner = Runner(
            agent,
            ledger,
            transcript,
            changes,
            requesters,
            self.limiter,
            temporal,
            settings.max_turns,
        )
        self.resumer = Resumer(ledger, self.runner, transcript, requesters)
        self.watcher = Watcher(changes, self.resumer)
        self.decisions = Decisions(agent.toolbox, ledger, self.approvers, changes, self.resumer)
        connections = Connections(ledger, agent.toolbox.config)
        self.sign_ins = SignIns(connections, changes, self.resumer, self.limiter)

    async def caller_of(self, request: Request) -> ciel.Caller | None:
        """Authenticate a request, and count it against its caller's rate."""
        if (caller := await self._authenticate(request)) is None:
            return None
        self.limiter.request_rate.take(caller)
        # This raises for a tenant that is not served, whose old records must stay closed too.
        await self.toolbox.alimits(tenant_id=caller.tenant_id)
        self._requesters.remember(caller)
        return caller


def ledger_of(agent: ciel.Agent) -> Ledger:
    if not isinstance(agent, ciel.Agent):
        raise TypeError(f"Expected a ciel.Agent, not {type(agent).__name__}.")
    ledger = agent.toolbox.plugins.ask_one("ciel_run_store")
    if not isinstance(ledger, Ledger):
        raise ciel.ConfigError(
            "The server keeps conversations and approvals in a ledger, and this agent has none. "
            "Add [ledger] to the config, or pass plugins=[ciel_ledger.Ledger(url)]."
        )
    return ledger
