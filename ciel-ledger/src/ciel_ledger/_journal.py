"""The ledger as the path of a call sees it."""

from __future__ import annotations

import asyncio
import functools
import time
import weakref
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import TypeVar, TypeVarTuple

import ciel
from ciel.runtime import TokenRequest
from ciel_ledger import _audit, _claims, _review, _sign_ins
from ciel_ledger._backlog import Backlog, Write
from ciel_ledger._connections.store import TokenStore
from ciel_ledger._database import Database
from ciel_ledger._engines import Transaction
from ciel_ledger._leases import LOOKS, RENEW_CALLS, RETRY_SECONDS, Leases
from ciel_ledger._outages import Outages
from ciel_ledger._values import LedgerError

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_SHORT_OUTAGE_SECONDS = 2.0


class Journal:
    """A `ciel.runtime.CallJournal`, and the observer that completes the audit trail."""

    def __init__(
        self,
        database: Database,
        backlog: Backlog,
        outages: Outages,
        tokens: TokenStore,
        ttl: timedelta,
    ) -> None:
        self._tokens = tokens
        self._database = database
        self._outages = outages
        self._backlog = backlog
        self._ttl = ttl
        self._leases = Leases(database, RENEW_CALLS)
        self._claims = weakref.WeakKeyDictionary[ciel.Call, _claims.Claim]()
        self._recorded = weakref.WeakSet[ciel.Call]()
        self._unapproved = weakref.WeakSet[ciel.Call]()
        self._met_outage = weakref.WeakSet[ciel.Call]()
        self._vault_sign_ins_seen = weakref.WeakKeyDictionary[ciel.Call, set[datetime]]()

    async def review(self, call: ciel.Call) -> ciel.Decision:
        """What a person has said of the call. A new one goes into the inbox."""
        decision = await self._run(call, _review.review, self._database, call, self._ttl)
        if decision is _review.ONLY_TO_TELL:
            self._unapproved.add(call)
        return decision

    async def sign_in(self, call: ciel.Call, request: TokenRequest) -> ciel.Decision:
        """What has become of the sign-in that the call needs. A new one goes into the inbox."""
        seen = self._vault_sign_ins_seen.setdefault(call, set())

        def has_token_come(tx: Transaction) -> bool:
            # The ledger cannot look into a host's vault, so it has the vault asked once more.
            latest = _sign_ins.recent_vault_sign_in(tx, request)
            if latest is not None and latest not in seen:
                seen.add(latest)
                return True
            return self._tokens.has_token_come(request, tx)

        return await self._run(
            call, _sign_ins.ask, self._database, call, request, self._ttl, has_token_come
        )

    async def claim(self, call: ciel.Call, *, lease: float) -> ciel.ToolResult | None:
        """Take the right to run the call, or return what to answer instead."""
        answer, looks = await self._try_claim(call, lease, None), 1
        while isinstance(answer, _claims.Unrenewed):
            await asyncio.sleep(RETRY_SECONDS)
            earlier = answer
            dead_since = earlier.since if looks >= LOOKS else None
            answer = await self._try_claim(call, lease, dead_since)
            looks = looks + 1 if answer == earlier else 1
        if not isinstance(answer, _claims.Claim):
            return answer
        self._claims[call] = answer
        self._leases.keep(answer.record_id, lease, asyncio.get_running_loop())
        return None

    async def _try_claim(
        self, call: ciel.Call, lease: float, dead_since: datetime | None
    ) -> _claims.Claim | _claims.Unrenewed | ciel.ToolResult:
        tenant_id, key = call.context.tenant_id, call.context.idempotency_key
        granted: list[_claims.Claim] = []
        terms = _claims.Terms(lease, call not in self._unapproved, dead_since, granted.append)

        def claim() -> _claims.Claim | _claims.Unrenewed | ciel.ToolResult:
            for write in self._backlog.about(tenant_id, key):
                write()
            return _claims.claim(self._database, call, terms)

        try:
            return await self._run(call, claim)
        except BaseException:
            if granted:  # Its commit may land, and nobody would run the tool.
                revoke = functools.partial(_claims.revoke, self._database, granted[0])
                self._backlog.add(Write(tenant_id, revoke, key))
            raise

    async def settle(self, call: ciel.Call, result: ciel.ToolResult) -> None:
        """Store the result of a claimed call."""
        self._recorded.add(call)
        await self._end_claim(call, _claims.settle, call, result)

    async def suspend(self, call: ciel.Call, result: ciel.ToolResult) -> None:
        """End the claim on a call whose nested call must wait, so that it can start again."""
        self._recorded.add(call)
        await self._end_claim(call, _claims.suspend, call, result, self._ttl)

    async def defer(self, call: ciel.Call, result: ciel.ToolResult) -> None:
        """End the claim on a call whose result will be supplied later."""
        self._recorded.add(call)
        await self._end_claim(call, _claims.defer, call, result, self._ttl)

    async def release(self, call: ciel.Call) -> None:
        """Give up the claim on a call whose tool never began."""
        await self._end_claim(call, _claims.release)

    async def suspended_key(self, call: ciel.Call) -> str | None:
        """Return the key of the suspended call that this one repeats, if there is one."""
        return await self._run(call, _claims.suspended_key, self._database, call, self._ttl)

    async def has_begun(self, call: ciel.Call) -> bool:
        """Whether an earlier attempt at this call of a run, or of a tool, was claimed."""
        return await self._run(call, _review.has_begun, self._database, call)

    async def observe(self, call: ciel.Call, result: ciel.ToolResult) -> None:
        """Put the call in the audit trail, unless `settle` has."""
        if call in self._recorded:
            return
        claim = self._claims.get(call)
        ending = _audit.Ending(self._database, call, result, claim.record_id if claim else None)
        write = Write(call.context.tenant_id, ending.store)
        if call in self._met_outage:  # Its caller has waited once already.
            self._backlog.add(write)
        else:
            await self._write(call, write)

    async def _end_claim(self, call: ciel.Call, end: Callable[..., None], *values: object) -> None:
        claim = self._claims[call]

        def work() -> None:
            end(self._database, claim, *values)
            self._leases.drop(claim.record_id)

        write = Write(call.context.tenant_id, work, call.context.idempotency_key)
        try:
            await self._write(call, write)
        except LedgerError:
            # The process may be about to exit, so it is worth waiting for a short outage to end.
            outage = self._outages.of(call)
            since = outage.since if outage else write.since
            until = since + min(_SHORT_OUTAGE_SECONDS, self._database.timeout)
            while not write.is_done:
                if time.monotonic() > until:
                    raise
                await asyncio.sleep(0.05)
        except Exception:  # The result cannot be stored, so the observer completes the record.
            self._leases.drop(claim.record_id)
            self._recorded.discard(call)
            raise

    async def _write(self, call: ciel.Call, write: Write) -> None:
        try:
            await self._run(call, write)
        except (LedgerError, asyncio.CancelledError):
            self._backlog.add(write)
            raise

    async def _run(self, call: ciel.Call, work: Callable[[*Ts], T], *args: *Ts) -> T:
        since = time.monotonic()
        try:
            if outage := self._outages.of(call):
                raise LedgerError(outage.message)
            return await self._database.arun(call.context.tenant_id, work, *args)
        except LedgerError as error:
            self._met_outage.add(call)
            self._outages.add(call, str(error), since)
            raise
