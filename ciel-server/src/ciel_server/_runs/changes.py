"""Telling open streams what has changed, in this process or in the ledger.

A change in this process is passed on at once. For the others, `look` reads the ledger: two queries
for each tenant that has a stream open, however many streams that is.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Hashable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Generic, TypeVar

import attrs

import ciel
from ciel_ledger import Approval, Ledger, Session
from ciel_server._access import Approvers, may_read
from ciel_server._runs.turn import Conversation, Turn

Record = TypeVar("Record")

STREAM_SECONDS = 15 * 60  # A stream then ends, so that its caller is authenticated again.
_FEW, _PAGE = 4, 100
_INSTANT = timedelta(microseconds=1)
_OVERLAP = timedelta(seconds=5)  # A write can become visible after a later one.


@attrs.define(eq=False)
class Subscription:
    """What one stream has yet to hear.

    Attributes:
        turns: The turns of its conversation that this process has changed.
        is_stale: Its conversation may have changed in the ledger.
        approvals: The status of each approval that has appeared or been decided.
        has_run_news: A run that its caller may read has changed.
        is_over: Its time is up, or the server is stopping.
    """

    caller: ciel.Caller
    conversation: Conversation | None
    deadline: float
    turns: dict[str, Turn] = attrs.field(factory=dict)
    is_stale: bool = False
    approvals: dict[str, str] = attrs.field(factory=dict)
    has_run_news: bool = False
    is_over: bool = False
    news: asyncio.Event = attrs.field(factory=asyncio.Event)

    async def wait(self, seconds: float) -> bool:
        """Wait for news, and tell whether any came."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.news.wait()
        has_news = self.news.is_set()
        self.news.clear()
        self.is_over |= asyncio.get_running_loop().time() >= self.deadline
        return has_news


class _Seen(Generic[Record]):
    """Picks out the records that are new, from reads that overlap.

    Args:
        mark: It gives a record's time and what identifies it.
    """

    def __init__(self, mark: Callable[[Record], tuple[datetime, Hashable]]) -> None:
        self._mark = mark
        self._marks: set[tuple[datetime, Hashable]] = set()
        self._news_at = time.monotonic()
        self.since = datetime.now(UTC) - _OVERLAP

    def news_in(self, records: list[Record]) -> list[Record]:
        news = list(filter(self._is_new, records))
        self._marks.update(map(self._mark, news))
        if news:
            self._news_at = time.monotonic()
        if self._marks:
            is_settled = time.monotonic() - self._news_at > _OVERLAP.total_seconds()
            newest = max(at for at, _ in self._marks)
            self.since = max(self.since, newest + (_INSTANT if is_settled else -_OVERLAP))
            self._marks = {mark for mark in self._marks if mark[0] >= self.since}
        return news

    async def read_news(self, read_newest: Callable[..., Awaitable[list[Record]]]) -> list[Record]:
        """Read a few of the newest records, and a whole page only if one of them is new."""
        records = await read_newest(limit=_FEW)
        if len(records) == _FEW and any(map(self._is_new, records)):
            records = await read_newest(limit=_PAGE)
        return self.news_in(records)

    def _is_new(self, record: Record) -> bool:
        mark = self._mark(record)
        return mark[0] >= self.since and mark not in self._marks


class _Tenant:
    """A tenant's streams, and what they have been told of the ledger."""

    def __init__(self) -> None:
        self.all: set[Subscription] = set()
        self.of_lists: set[Subscription] = set()
        self.sessions = _Seen[Session](lambda each: (each.updated_at, (each.id, each.length)))
        self.approvals = _Seen[Approval](lambda each: (each.requested_at, each.id))


class Changes:
    def __init__(self, ledger: Ledger, approvers: Approvers) -> None:
        self._ledger = ledger
        self._approvers = approvers
        self._tenants: dict[str | None, _Tenant] = {}
        self._conversations: dict[Conversation | None, set[Subscription]] = {}
        self._decided = _Seen[Approval](
            lambda each: (each.decided_at or each.requested_at, (each.tenant_id, each.id))
        )
        self.is_closed = False

    @contextlib.contextmanager
    def subscribe(
        self, caller: ciel.Caller, conversation: Conversation | None, *, to_lists: bool = False
    ) -> Iterator[Subscription]:
        """Hear of a conversation and, with `to_lists`, of all that the caller may see."""
        deadline = asyncio.get_running_loop().time() + STREAM_SECONDS
        subscription = Subscription(caller, conversation, deadline, is_over=self.is_closed)
        tenant = self._tenants[caller.tenant_id] = self._tenants.get(caller.tenant_id) or _Tenant()
        followers = self._conversations.setdefault(conversation, set())
        groups = [tenant.all, followers, *([tenant.of_lists] if to_lists else [])]
        for group in groups:
            group.add(subscription)
        try:
            yield subscription
        finally:
            for group in groups:
                group.discard(subscription)
            if not followers:
                del self._conversations[conversation]
            if not tenant.all:
                del self._tenants[caller.tenant_id]

    def close(self) -> None:
        """End every stream."""
        self.is_closed = True
        for tenant in self._tenants.values():
            for subscription in tenant.all:
                subscription.is_over = True
                subscription.news.set()

    def turn_changed(self, turn: Turn) -> None:
        for subscription in self._conversations.get(turn.conversation, ()):
            subscription.turns[turn.run_id] = turn
            subscription.news.set()

    def conversation_changed(self, conversation: Conversation) -> None:
        tenant_id, user, _ = conversation
        for subscription in self._conversations.get(conversation, ()):
            subscription.is_stale = True
            subscription.news.set()
        for subscription in self._list_followers(tenant_id):
            if may_read(subscription.caller, user):
                subscription.has_run_news = True
                subscription.news.set()

    def approval_changed(self, approval: Approval) -> None:
        self.conversation_changed((approval.tenant_id, approval.user, approval.session_id))
        for subscription in self._list_followers(approval.tenant_id):
            if self._approvers.may_see(subscription.caller, approval):
                subscription.approvals[approval.id] = approval.status
                subscription.news.set()

    def watched_tenants(self) -> list[str | None]:
        return list(self._tenants)

    async def look(self, tenant_id: str | None) -> None:
        """Pass on a tenant's new approvals and changed conversations."""
        if (tenant := self._tenants.get(tenant_id)) is None:
            return
        changed = await tenant.sessions.read_news(
            partial(self._ledger.asessions, tenant_id=tenant_id)
        )
        for session in changed:
            self.conversation_changed((tenant_id, session.user, session.session_id))
        if len(changed) == _PAGE:  # More may have changed than one page shows.
            for conversation in {each.conversation for each in tenant.all}:
                if conversation:
                    self.conversation_changed(conversation)
        if tenant.of_lists:
            read = partial(self._ledger.aapprovals, tenant_id=tenant_id)
            for approval in await tenant.approvals.read_news(read):
                self.approval_changed(approval)

    async def look_for_decisions(self) -> list[Approval]:
        """Pass on, and return, the decisions of all tenants that are new since the last look."""
        news = self._decided.news_in(await self._ledger.adecided(since=self._decided.since))
        for approval in news:
            self.approval_changed(approval)
        return news

    def _list_followers(self, tenant_id: str | None) -> set[Subscription]:
        tenant = self._tenants.get(tenant_id)
        return tenant.of_lists if tenant else set()
