"""Telling open streams what has changed, in this process or in the ledger.

A change in this process is passed on at once. For the others, `look` reads the ledger: two queries
for each tenant that has a stream open, however many streams that is.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import attrs

import ciel
from ciel_ledger import Approval, Ledger
from ciel_server._access import Approvers, may_read
from ciel_server._runs.turn import Conversation, Turn

STREAM_SECONDS = 15 * 60  # A stream then ends, so that its caller is authenticated again.
_PAGE = 100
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


@attrs.define
class _Tenant:
    """A tenant's streams, and what the last look at the ledger found."""

    since: datetime
    all: set[Subscription] = attrs.field(factory=set)
    of_lists: set[Subscription] = attrs.field(factory=set)
    sessions: set[Any] = attrs.field(factory=set)
    approvals: set[Any] = attrs.field(factory=set)


class Changes:
    def __init__(self, ledger: Ledger, approvers: Approvers) -> None:
        self._ledger = ledger
        self._approvers = approvers
        self._tenants: dict[str | None, _Tenant] = {}
        self._conversations: dict[Conversation | None, set[Subscription]] = {}
        self._decided_since = datetime.now(UTC)
        self._decided: set[tuple[str | None, str, str]] = set()
        self.is_closed = False

    @contextlib.contextmanager
    def subscribe(
        self, caller: ciel.Caller, conversation: Conversation | None, *, to_lists: bool = False
    ) -> Iterator[Subscription]:
        """Hear of a conversation and, with `to_lists`, of all that the caller may see."""
        deadline = asyncio.get_running_loop().time() + STREAM_SECONDS
        subscription = Subscription(caller, conversation, deadline, is_over=self.is_closed)
        tenant = self._tenants.setdefault(caller.tenant_id, _Tenant(datetime.now(UTC) - _OVERLAP))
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
        sessions = await self._ledger.asessions(tenant_id=tenant_id, limit=_PAGE)
        marks = {(s.id, s.updated_at, s.length): s for s in sessions if s.updated_at > tenant.since}
        changed = [marks[mark] for mark in marks.keys() - tenant.sessions]
        tenant.sessions = set(marks)
        for session in changed:
            self.conversation_changed((tenant_id, session.user, session.session_id))
        if len(changed) == _PAGE:  # More may have changed than one page shows.
            for conversation in {each.conversation for each in tenant.all}:
                if conversation:
                    self.conversation_changed(conversation)
        if tenant.of_lists:
            newest = await self._ledger.aapprovals(tenant_id=tenant_id, limit=_PAGE)
            for approval in newest:
                if approval.requested_at > tenant.since and approval.id not in tenant.approvals:
                    self.approval_changed(approval)
            tenant.approvals = {approval.id for approval in newest}

    async def look_for_decisions(self) -> list[Approval]:
        """Pass on, and return, the decisions of all tenants that are new since the last look."""
        decided = await self._ledger.adecided(since=self._decided_since - _OVERLAP)
        marks = {(each.tenant_id, each.id, each.status): each for each in decided}
        news = [approval for mark, approval in marks.items() if mark not in self._decided]
        self._decided = set(marks)
        for approval in news:
            self._decided_since = max(
                self._decided_since, approval.decided_at or self._decided_since
            )
            self.approval_changed(approval)
        return news

    def _list_followers(self, tenant_id: str | None) -> set[Subscription]:
        tenant = self._tenants.get(tenant_id)
        return tenant.of_lists if tenant else set()
