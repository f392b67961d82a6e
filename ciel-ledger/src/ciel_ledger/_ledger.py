"""The ledger: an inbox and an audit trail for people, and the core's seams for durability."""

from __future__ import annotations

import os
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Self, TypeVar, TypeVarTuple, Unpack

import sqlalchemy as sa

import ciel
from ciel.runtime import Config, RunState
from ciel_ledger import (
    _audit,
    _deferred,
    _engines,
    _export,
    _inbox,
    _listings,
    _sign_ins,
    _upkeep,
    _waking,
)
from ciel_ledger._backlog import Backlog
from ciel_ledger._connections.encryption import Keys
from ciel_ledger._connections.settings import read_tables
from ciel_ledger._connections.source import TokenSource
from ciel_ledger._connections.store import TokenStore
from ciel_ledger._conversations import Conversations
from ciel_ledger._database import Database
from ciel_ledger._journal import Journal
from ciel_ledger._meter import Meter
from ciel_ledger._outages import Outages
from ciel_ledger._runs import Runs
from ciel_ledger._tables import one_tenant
from ciel_ledger._values import (
    ALL_TENANTS,
    AllUsers,
    Approval,
    AuditRecord,
    Message,
    ModelRequest,
    Run,
    Session,
    Tenants,
    UsageTotal,
    Users,
)

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

DEFAULT_URL = "sqlite:///ciel.db"
DEFAULT_TTL = timedelta(days=7)
DEFAULT_TIMEOUT = 15.0
DEFAULT_LEASE = timedelta(seconds=60)
_ALL_USERS = AllUsers.ALL_USERS
_LONGEST_TTL = timedelta(days=3650)
_LONGEST_TIMEOUT = 3600

# The plugin `connections` cannot see the other plugins, so it looks here for a ledger.
configs_with_ledger = weakref.WeakSet[Config]()


class Ledger:
    """Stores runs, conversations, approvals, usage and every call. Pass it in `plugins=`.

    It serves all tenants, threads and event loops at once, and connects on first use. In every
    method, `tenant_id=None` means the calls that were made without a tenant.

    A new SQLite file is readable only by its owner. On PostgreSQL, the user must be allowed to
    create tables, and a ledger opens up to 17 connections. Leases and expiry then go by the
    database's clock, so the machines' clocks need not agree.

    Args:
        url: `sqlite:///PATH`, a `Path`, or `postgresql://USER:PASSWORD@HOST/DATABASE`.
        approval_ttl: How long after its request a call can be approved and started.
        timeout: The seconds after which an operation raises `LedgerError`. They include waiting
            for its turn, for a connection and for locks.
        token_keys: The keys that encrypt users' tokens, with the newest first. By default, they
            are those in the variable `CIEL_TOKEN_KEYS`, with commas between them.
    """

    def __init__(
        self,
        url: str | os.PathLike[str] | sa.URL = DEFAULT_URL,
        *,
        approval_ttl: timedelta = DEFAULT_TTL,
        timeout: float = DEFAULT_TIMEOUT,
        token_keys: str | Sequence[str] | None = None,
    ) -> None:
        if (
            not isinstance(approval_ttl, timedelta)
            or not timedelta(0) < approval_ttl <= _LONGEST_TTL
        ):
            raise ciel.ConfigError(
                f"approval_ttl must be a timedelta above zero and up to {_LONGEST_TTL.days} days, "
                f"not {approval_ttl!r}."
            )
        if type(timeout) not in (int, float) or not 0 < timeout <= _LONGEST_TIMEOUT:
            raise ciel.ConfigError(
                f"The ledger's timeout must be a number of seconds above zero and up to "
                f"{_LONGEST_TIMEOUT}, not {timeout!r}."
            )
        self._ttl = approval_ttl
        self._database = Database(_engines.read_url(url, Path.cwd()), timeout)
        self._runs = Runs(self._database)
        self._backlog = Backlog(self._database)
        self._outages = Outages(self._database)
        self._tokens = TokenStore(self._database, Keys(token_keys))
        self._journal = Journal(
            self._database, self._backlog, self._outages, self._tokens, approval_ttl
        )
        self._conversations = Conversations(self._database)
        self._meter = Meter(self._database, self._backlog)

    def __repr__(self) -> str:
        return f"Ledger({self._database.name!r})"

    # The inbox

    def pending(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_inbox.PendingFilters]
    ) -> list[Approval]:
        """The approvals, sign-ins and deferred results that wait, oldest first.

        `run_id`, `user`, `session_id` and `kind` match exactly, and `tools` is a list of names.
        For pages, give a `limit`, and as `after` the last id of the page before.
        """
        return self._run(tenant_id, _inbox.pending, tenant_id, filters)

    async def apending(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_inbox.PendingFilters]
    ) -> list[Approval]:
        """The async version of `pending`."""
        return await self._arun(tenant_id, _inbox.pending, tenant_id, filters)

    def approvals(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_inbox.ApprovalFilters]
    ) -> list[Approval]:
        """Like `pending`, but decided ones too: the newest 100, or those `before` an id."""
        return self._run(tenant_id, _inbox.all_entries, tenant_id, filters)

    async def aapprovals(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_inbox.ApprovalFilters]
    ) -> list[Approval]:
        """The async version of `approvals`."""
        return await self._arun(tenant_id, _inbox.all_entries, tenant_id, filters)

    def decided(self, *, since: datetime, limit: int | None = None) -> list[Approval]:
        """The approvals of all tenants that were approved or denied since then, oldest first."""
        return self._run(ALL_TENANTS, _inbox.decided, since, limit)

    async def adecided(self, *, since: datetime, limit: int | None = None) -> list[Approval]:
        """The async version of `decided`."""
        return await self._arun(ALL_TENANTS, _inbox.decided, since, limit)

    def approval(self, id: str, *, tenant_id: str | None = None) -> Approval:
        """One approval, decided or not. Raises `UnknownApproval`."""
        return self._run(tenant_id, _inbox.get, id, tenant_id)

    async def aapproval(self, id: str, *, tenant_id: str | None = None) -> Approval:
        """The async version of `approval`."""
        return await self._arun(tenant_id, _inbox.get, id, tenant_id)

    def approve(
        self,
        id: str,
        *,
        tenant_id: str | None = None,
        by: str,
        arguments: Mapping[str, Any] | None = None,
    ) -> Approval:
        """Let the call run once, when its run is resumed or it is made again.

        `arguments` are laid over the requested ones. Before the call runs, they are validated and
        meet policy again. Raises `UnknownApproval` or `ApprovalClosed`.

        A masked value that you leave as it is keeps its real one. Middleware sees an edited call
        twice: first as requested, with the result `in_progress`, and then as edited. If it refuses
        the edit or changes an edited value, nothing runs and the approval is spent.
        """
        return self._run(tenant_id, _inbox.approve, id, tenant_id, by, arguments)

    async def aapprove(
        self,
        id: str,
        *,
        tenant_id: str | None = None,
        by: str,
        arguments: Mapping[str, Any] | None = None,
    ) -> Approval:
        """The async version of `approve`."""
        return await self._arun(tenant_id, _inbox.approve, id, tenant_id, by, arguments)

    def deny(
        self, id: str, *, tenant_id: str | None = None, by: str, reason: str | None = None
    ) -> Approval:
        """Refuse the call. The model reads the reason. Raises as `approve` does.

        The reason is stored as it is given, without masking. A deferred call that is denied becomes
        `outcome_unknown`. Outside a run and without an idempotency key, a denial stands until its
        request would have expired.
        """
        return self._run(tenant_id, _inbox.deny, id, tenant_id, by, reason)

    async def adeny(
        self, id: str, *, tenant_id: str | None = None, by: str, reason: str | None = None
    ) -> Approval:
        """The async version of `deny`."""
        return await self._arun(tenant_id, _inbox.deny, id, tenant_id, by, reason)

    def call_status(
        self, idempotency_key: str, *, tenant_id: str | None = None, user: str | None = None
    ) -> _inbox.CallStatus:
        """Tell whether a user's call outside a run has waited, and whether it has gone on since.

        A call that was approved or denied is `waiting` for as long as it has not begun.
        """
        return self._run(tenant_id, _inbox.call_status, idempotency_key, tenant_id, user)

    async def acall_status(
        self, idempotency_key: str, *, tenant_id: str | None = None, user: str | None = None
    ) -> _inbox.CallStatus:
        """The async version of `call_status`."""
        return await self._arun(tenant_id, _inbox.call_status, idempotency_key, tenant_id, user)

    def withdraw(self, idempotency_key: str, *, tenant_id: str | None = None) -> None:
        """Take back all that a call outside a run, and its nested calls, wait for or may start."""
        self._run(tenant_id, _inbox.withdraw, idempotency_key, tenant_id)

    async def awithdraw(self, idempotency_key: str, *, tenant_id: str | None = None) -> None:
        """The async version of `withdraw`."""
        await self._arun(tenant_id, _inbox.withdraw, idempotency_key, tenant_id)

    def complete(
        self,
        id: str,
        *,
        tenant_id: str | None = None,
        output: object = None,
        error: str | None = None,
        by: str | None = None,
    ) -> Approval:
        """Supply the result of a call whose tool returned `ciel.Deferred`.

        `id` is the pending call's, or the tool's `ctx.idempotency_key`. Raises as `approve` does.

        The result is JSON data of up to 10 MB, and the first one stands. It is masked and passes
        middleware on its way to the model, but the inbox keeps it as it was supplied. Outside a
        run, make the call again with the same `idempotency_key` to get it. If you gave none, the
        key is in the first result's `metadata["idempotency_key"]`.
        """
        return self._run(tenant_id, _deferred.complete, id, tenant_id, output, error, by, self._ttl)

    async def acomplete(
        self,
        id: str,
        *,
        tenant_id: str | None = None,
        output: object = None,
        error: str | None = None,
        by: str | None = None,
    ) -> Approval:
        """The async version of `complete`."""
        return await self._arun(
            tenant_id, _deferred.complete, id, tenant_id, output, error, by, self._ttl
        )

    def complete_sign_ins(
        self, connection: str, *, tenant_id: str | None = None, user: str
    ) -> list[Approval]:
        """Say that a host's own vault now has a user's token, and return the entries that waited.

        Their runs become due. `Connections.finish` does this by itself.
        """
        return self._run(tenant_id, _sign_ins.complete, connection, tenant_id, user)

    async def acomplete_sign_ins(
        self, connection: str, *, tenant_id: str | None = None, user: str
    ) -> list[Approval]:
        """The async version of `complete_sign_ins`."""
        return await self._arun(tenant_id, _sign_ins.complete, connection, tenant_id, user)

    def take_due_runs(
        self,
        *,
        tenant_id: Tenants = ALL_TENANTS,
        waiting_for: str | None = None,
        lease: timedelta = DEFAULT_LEASE,
        limit: int = 100,
    ) -> list[Run]:
        """The runs to resume, because what they wait for was decided, was supplied or has expired.

        Each is given to one caller. If it has neither ended nor come to wait again after `lease`,
        it is given out again. `waiting_for` is the id of one approval.
        """
        return self._run(tenant_id, _waking.take_due, tenant_id, waiting_for, lease, limit)

    async def atake_due_runs(
        self,
        *,
        tenant_id: Tenants = ALL_TENANTS,
        waiting_for: str | None = None,
        lease: timedelta = DEFAULT_LEASE,
        limit: int = 100,
    ) -> list[Run]:
        """The async version of `take_due_runs`."""
        return await self._arun(tenant_id, _waking.take_due, tenant_id, waiting_for, lease, limit)

    # Conversations, runs and usage

    def sessions(
        self,
        *,
        tenant_id: Tenants = None,
        user: str | None = None,
        before: str | None = None,
        limit: int | None = 100,
    ) -> list[Session]:
        """The conversations of a user or of all, the most recently used first.

        For the next page, give the last one's `id` as `before`.
        """
        return self._run(tenant_id, _listings.sessions, tenant_id, user, before, limit)

    async def asessions(
        self,
        *,
        tenant_id: Tenants = None,
        user: str | None = None,
        before: str | None = None,
        limit: int | None = 100,
    ) -> list[Session]:
        """The async version of `sessions`."""
        return await self._arun(tenant_id, _listings.sessions, tenant_id, user, before, limit)

    def messages(
        self,
        session_id: str,
        *,
        tenant_id: str | None = None,
        user: str | None = None,
        **filters: Unpack[_listings.MessageFilters],
    ) -> list[Message]:
        """The transcript of one user's conversation, oldest first. It is empty if there is none.

        `after` and `before` are message numbers. `limit` keeps that many of the oldest, and
        `last` of the newest.
        """
        pages = _listings.messages(self._database, session_id, tenant_id, user, filters)
        return list(self._each(one_tenant(tenant_id), pages))

    async def amessages(
        self,
        session_id: str,
        *,
        tenant_id: str | None = None,
        user: str | None = None,
        **filters: Unpack[_listings.MessageFilters],
    ) -> list[Message]:
        """The async version of `messages`."""
        pages = _listings.messages(self._database, session_id, tenant_id, user, filters)
        return [message async for message in self._aeach(one_tenant(tenant_id), pages)]

    def runs(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_listings.RunFilters]
    ) -> list[Run]:
        """The newest 100 runs, or `limit`. For the next page, give the last one's id as `before`.

        `user`, `session_id` and `status` match exactly, and `since` and `until` bound the start.
        `waiting_for` is an approval's id. Sub-agents' runs are listed only by `parent_run_id`.
        """
        return self._run(tenant_id, _listings.runs, tenant_id, filters)

    async def aruns(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_listings.RunFilters]
    ) -> list[Run]:
        """The async version of `runs`."""
        return await self._arun(tenant_id, _listings.runs, tenant_id, filters)

    def run(self, run_id: str, *, tenant_id: str | None = None) -> Run:
        """One run. Raises `ciel.UnknownRun`."""
        return self._run(one_tenant(tenant_id), _listings.run, run_id, tenant_id)

    async def arun(self, run_id: str, *, tenant_id: str | None = None) -> Run:
        """The async version of `run`."""
        return await self._arun(one_tenant(tenant_id), _listings.run, run_id, tenant_id)

    def usage(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_listings.UsageFilters]
    ) -> list[UsageTotal]:
        """Tokens and cost: one total, or one for each value of `by`, which is day, user or model.

        `since` and `until` bound the time, and `until` is not included. Days are those of UTC.
        """
        return self._run(tenant_id, _listings.usage, tenant_id, filters)

    async def ausage(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_listings.UsageFilters]
    ) -> list[UsageTotal]:
        """The async version of `usage`."""
        return await self._arun(tenant_id, _listings.usage, tenant_id, filters)

    def requests(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_listings.RequestFilters]
    ) -> list[ModelRequest]:
        """The newest 1,000 model requests, or those `before` an id, by `run_id` or `user`."""
        return self._run(tenant_id, _listings.requests, tenant_id, filters)

    async def arequests(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_listings.RequestFilters]
    ) -> list[ModelRequest]:
        """The async version of `requests`."""
        return await self._arun(tenant_id, _listings.requests, tenant_id, filters)

    # The audit trail

    def audit(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_audit.Filters]
    ) -> Iterator[AuditRecord]:
        """Records of calls, oldest first.

        `user`, `session_id`, `run_id`, `tool` and `outcome` match exactly. `since` and `until`
        bound the time. `after` is a record's id, and `last` keeps only that many of the newest.
        """
        _audit.check(filters)
        return self._each(tenant_id, _audit.pages(self._database, tenant_id, filters))

    def aaudit(
        self, *, tenant_id: Tenants = None, **filters: Unpack[_audit.Filters]
    ) -> AsyncIterator[AuditRecord]:
        """The async version of `audit`, for `async for`."""
        _audit.check(filters)
        return self._aeach(tenant_id, _audit.pages(self._database, tenant_id, filters))

    def prune(self, *, older_than: timedelta, tenant_id: Tenants = ALL_TENANTS) -> int:
        """Delete old records, except what a run or approval still needs. Returns how many.

        It covers every tenant unless `tenant_id` names one. A conversation is deleted whole, once
        it has not been used for that long and none of its runs is open. An old run is deleted if it
        has ended, or if it has been idle for `approval_ttl` with no open approval. Users'
        connections are never pruned.

        A pruned idempotency key counts as new, and pruned requests no longer count in `usage`.
        """
        return sum(self._each(tenant_id, self._prune(older_than, tenant_id)))

    async def aprune(self, *, older_than: timedelta, tenant_id: Tenants = ALL_TENANTS) -> int:
        """The async version of `prune`."""
        return sum([n async for n in self._aeach(tenant_id, self._prune(older_than, tenant_id))])

    def export(
        self, *, tenant_id: str | None, user: Users = _ALL_USERS
    ) -> Iterator[dict[str, Any]]:
        """All that is stored for a tenant or one `user` of it, as JSON data with a `kind`.

        The kinds are `session`, `message`, `request`, `run`, `approval`, `sign_in`, `result`,
        `call`, `connection` and `audit`. A connection comes without its tokens. `user=None` means
        the records that have no user.
        """
        return self._each(tenant_id, _export.pages(self._database, tenant_id, user))

    def aexport(
        self, *, tenant_id: str | None, user: Users = _ALL_USERS
    ) -> AsyncIterator[dict[str, Any]]:
        """The async version of `export`, for `async for`."""
        return self._aeach(tenant_id, _export.pages(self._database, tenant_id, user))

    def erase(self, *, tenant_id: str | None, user: Users = _ALL_USERS) -> int:
        """Delete all that is stored for a tenant or one `user` of it. Returns how many records.

        Stop their traffic first, and call `Connections.disconnect_all`, since this cannot revoke
        tokens. `user=None` means the records that have no user. On SQLite, the deleted text is
        overwritten. Erasing a tenant resets its budgets, but erasing a user does not give the
        tenant its budget back.
        """
        return sum(self._each(tenant_id, self._erase(tenant_id, user)))

    async def aerase(self, *, tenant_id: str | None, user: Users = _ALL_USERS) -> int:
        """The async version of `erase`."""
        return sum([n async for n in self._aeach(tenant_id, self._erase(tenant_id, user))])

    def _prune(self, age: timedelta, tenant_id: Tenants) -> Iterator[list[int]]:
        for count in _upkeep.prune(self._database, age, tenant_id, self._ttl):
            yield [count]
        self._forget(tenant_id)

    def _erase(self, tenant_id: str | None, user: Users) -> Iterator[list[int]]:
        if user is _ALL_USERS:
            self._backlog.discard(one_tenant(tenant_id))
        for count in _upkeep.erase(self._database, one_tenant(tenant_id), user):
            yield [count]
        self._forget(tenant_id)

    def _forget(self, tenants: Tenants) -> None:
        self._runs.forget(tenants)
        self._conversations.forget(tenants)

    # ciel.runtime.RunStore

    async def load(self, run_id: str, *, tenant_id: str | None) -> RunState | None:
        """The run, or None if there is none or it is another tenant's."""
        self._outages.forget(one_tenant(tenant_id), run_id)
        return await self._database.arun(tenant_id, self._runs.load, run_id, tenant_id)

    async def save(self, state: RunState, *, expected_version: int | None) -> None:
        """Store the state if the stored one has that version, or else raise `RunConflict`."""
        tenant_id = one_tenant(state.info.tenant_id)
        await self._database.arun(tenant_id, self._runs.save, state, expected_version)

    # Hooks

    @ciel.hookimpl
    def ciel_configure(self, config: Config) -> None:
        configs_with_ledger.add(config)

    @ciel.hookimpl(trylast=True)
    def ciel_connection_source(self, config: Config) -> TokenSource:
        return TokenSource(self._tokens, read_tables(config))

    @ciel.hookimpl
    def ciel_run_store(self) -> Self:
        return self

    @ciel.hookimpl
    def ciel_call_journal(self) -> Journal:
        return self._journal

    @ciel.hookimpl
    def ciel_conversation_store(self) -> Conversations:
        return self._conversations

    @ciel.hookimpl
    def ciel_usage_meter(self) -> Meter:
        return self._meter

    @ciel.hookimpl
    def ciel_observer(self) -> Callable[[ciel.Call, ciel.ToolResult], Awaitable[None]]:
        return self._journal.observe

    def close(self) -> None:
        """Close the connections and threads. Using the ledger again opens new ones."""
        self._forget(ALL_TENANTS)
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # Operations

    def _run(self, tenants: Tenants, work: Callable[[Database, *Ts], T], *args: *Ts) -> T:
        return self._database.run(_checked(tenants), work, self._database, *args)

    async def _arun(self, tenants: Tenants, work: Callable[[Database, *Ts], T], *args: *Ts) -> T:
        return await self._database.arun(_checked(tenants), work, self._database, *args)

    def _each(self, tenants: Tenants, pages: Iterator[list[T]]) -> Iterator[T]:
        """Yield the items of each page, which is an operation with its own turn and deadline."""
        while (page := self._run(tenants, lambda _: next(pages, None))) is not None:
            yield from page

    async def _aeach(self, tenants: Tenants, pages: Iterator[list[T]]) -> AsyncIterator[T]:
        while (page := await self._arun(tenants, lambda _: next(pages, None))) is not None:
            for item in page:
                yield item


def token_store(ledger: Ledger) -> TokenStore:
    return ledger._tokens


def _checked(tenants: Tenants) -> Tenants:
    return tenants if tenants is ALL_TENANTS else one_tenant(tenants)
