"""The encrypted rows. Each method is one operation of the database, and calls no provider."""

from __future__ import annotations

import logging
import secrets
import weakref
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from ciel.runtime import TokenRequest
from ciel_ledger import _sign_ins
from ciel_ledger._connections.accounts import Account, Grant, Provider, Tokens, secrets_of
from ciel_ledger._connections.background import Background
from ciel_ledger._connections.encryption import Keys
from ciel_ledger._database import Database
from ciel_ledger._engines import Transaction
from ciel_ledger._leases import SHORT_LEASE, Leases
from ciel_ledger._tables import authorizations, grants, hashed, owned_by, registrations
from ciel_ledger._values import Approval

LINK_MINUTES = 15
_LINKS_PER_USER = 20
_REFRESH_EARLY_SECONDS = 60
_ROWS_PER_ROTATION = 100
_RENEW = grants.update().where(grants.c.lease.in_(sa.bindparam("ids", expanding=True)))
_log = logging.getLogger("ciel.ledger")


class TokenStore:
    """What all connections of one ledger share."""

    def __init__(self, database: Database, keys: Keys) -> None:
        self.database = database
        self.keys = keys
        self.background = Background()
        self.leases = Leases(database, _RENEW)
        self._unanswered: dict[int, tuple[str, str | None]] = {}

    # Grants

    def read(self, account: Account) -> tuple[Grant | None, str | None]:
        """Return the account's grant if it may be used, and the stamp of its row in any case."""
        with self.database.read() as tx:
            row = _find(tx, grants, account.tenant_id, account.id)
        return self.grant_in(tx, row, account), row.stamp if row else None

    def grant_in(self, tx: Transaction, row: sa.Row[Any] | None, account: Account) -> Grant | None:
        if row is None or row.binding != account.table.binding:
            return None
        hidden = self.keys.decrypt(row.encrypted, grants, account.tenant_id, account.id)
        if hidden is None:
            _log.error(
                "A token of the connection %r cannot be decrypted, so its user must sign in again. "
                "Is an older key missing from token_keys?",
                account.name,
            )
            return None
        return Grant(
            access_token=hidden["access_token"],
            refresh_token=hidden["refresh_token"],
            provider=Provider(**hidden["provider"]),
            asked_scopes=tuple(hidden["asked_scopes"]),
            scopes=tuple(row.scopes),
            stamp=row.stamp,
            signed_in_at=row.signed_in_at,
            refresh_at=row.refresh_at,
            expires_at=row.expires_at,
            read_at=tx.now,
        )

    def add(
        self, account: Account, tokens: Tokens, provider: Provider, asked: tuple[str, ...]
    ) -> list[Approval]:
        """Store a new grant in place of any other, and complete the entries that wait for it."""
        tenant_id, user, name = account.tenant_id, account.user, account.name
        with self.database.write(*_sign_ins.lock_of(tenant_id, user, name)) as tx:
            row = {"tenant_id": tenant_id, "id": account.id, "user": user, "connection": name}
            row |= {"resource": account.resource, "binding": account.table.binding}
            values = self._values(tx, account, tokens, secrets_of(tokens, provider, asked))
            tx.sql.execute(grants.delete().where(_is_row(grants, tenant_id, account.id)))
            tx.sql.execute(
                grants.insert(), row | {"scopes": asked, "signed_in_at": tx.now} | values
            )
            return _sign_ins.complete_in(tx, tenant_id, user, name) if user else []

    def replace(self, account: Account, old: Grant, tokens: Tokens) -> bool:
        """Store refreshed tokens. Return False if the grant has been removed meanwhile."""
        hidden = secrets_of(tokens, old.provider, old.asked_scopes)
        with self.database.write() as tx:
            values = self._values(tx, account, tokens, hidden)
            tx.sql.execute(grants.update().where(_is_grant(account, old)).values(values))
            return _find(tx, grants, account.tenant_id, account.id) is not None

    def _values(
        self, tx: Transaction, account: Account, tokens: Tokens, hidden: dict[str, Any]
    ) -> dict[str, Any]:
        values: dict[str, Any] = dict.fromkeys(("refresh_at", "expires_at", "lease", "alive_until"))
        if tokens.seconds is not None:
            early = min(_REFRESH_EARLY_SECONDS, tokens.seconds / 2)
            values["refresh_at"] = tx.now + timedelta(seconds=tokens.seconds - early)
            values["expires_at"] = tx.now + timedelta(seconds=tokens.seconds)
        if tokens.scopes is not None:
            values["scopes"] = tokens.scopes
        encrypted = self.keys.encrypt(hidden, grants, account.tenant_id, account.id)
        return values | {"encrypted": encrypted, "stamp": secrets.token_hex(8)}

    def remove(self, account: Account, grant: Grant) -> None:
        """Remove a grant that the provider has ended, unless a newer one has taken its place."""
        with self.database.write() as tx:
            tx.sql.execute(grants.delete().where(_is_grant(account, grant)))

    # The lease on a refresh

    def take_lease(
        self, account: Account, grant: Grant, lease: str, dead_since: datetime | None
    ) -> tuple[bool, datetime | None]:
        """Return whether the lease was taken and, if its holder's time is up, since when.

        A holder whose time still ends at `dead_since` is taken for dead.
        """
        is_free = grants.c.lease.is_(None) | (grants.c.alive_until == dead_since)
        is_same = _is_grant(account, grant)
        with self.database.read() as tx:
            query = sa.select(is_free.label("is_free"), grants.c.alive_until).where(is_same)
            row = tx.sql.execute(query).first()
        if row is None or not row.is_free:
            return False, row.alive_until if row and row.alive_until <= tx.now else None
        with self.database.write() as tx:
            held = {"lease": lease, "alive_until": tx.now + SHORT_LEASE}
            taken = tx.sql.execute(grants.update().where(is_same, is_free).values(held))
            return bool(taken.rowcount), None

    def release_lease(self, lease: str) -> None:
        with self.database.write() as tx:
            tx.sql.execute(_RENEW, {"ids": [lease], "lease": None, "alive_until": None})

    # A sign-in that ends between the source's answer and the journal's entry

    def note_no_token(self, request: TokenRequest, account: Account, stamp: str | None) -> None:
        if id(request) not in self._unanswered:
            weakref.finalize(request, self._unanswered.pop, id(request), None)
        self._unanswered[id(request)] = (account.id, stamp)

    def has_token_come(self, request: TokenRequest, tx: Transaction) -> bool:
        if id(request) not in self._unanswered:
            return False
        account_id, stamp = self._unanswered[id(request)]
        row = _find(tx, grants, request.context.tenant_id, account_id)
        return row is not None and row.stamp != stamp

    # Sign-ins that are under way

    def add_authorization(self, account: Account, state: str, hidden: dict[str, Any]) -> None:
        tenant_id, id = account.tenant_id, hashed(state)
        own = (owned_by(authorizations, tenant_id), authorizations.c.user == account.user)
        newest = sa.select(authorizations.c.id).where(*own)
        newest = newest.order_by(authorizations.c.expires_at.desc()).limit(_LINKS_PER_USER - 1)
        row: dict[str, Any] = {"tenant_id": tenant_id, "id": id, "user": account.user}
        row["encrypted"] = self.keys.encrypt(hidden, authorizations, tenant_id, id)
        with self.database.write("authorizations", tenant_id, account.user) as tx:
            surplus = authorizations.c.id.not_in(tx.sql.scalars(newest).all())
            tx.sql.execute(authorizations.delete().where(*own, surplus))
            row["expires_at"] = tx.now + timedelta(minutes=LINK_MINUTES)
            tx.sql.execute(authorizations.insert(), row | {"connection": account.name})

    def take_authorization(self, tenant_id: str | None, user: str, name: str, state: str) -> Any:
        """Use a state up, and return what was stored with it. Only its own user can do so."""
        id = hashed(state)
        with self.database.write() as tx:
            delete = authorizations.delete().where(
                _is_row(authorizations, tenant_id, id),
                authorizations.c.user == user,
                authorizations.c.connection == name,
                authorizations.c.expires_at > tx.now,
            )
            encrypted = tx.sql.scalar(delete.returning(authorizations.c.encrypted))
        return encrypted and self.keys.decrypt(encrypted, authorizations, tenant_id, id)

    # Registered clients

    def registration(self, tenant_id: str | None, id: str) -> Any:
        with self.database.read() as tx:
            row = _find(tx, registrations, tenant_id, id)
        return row and self.keys.decrypt(row.encrypted, registrations, tenant_id, id)

    def set_registration(self, tenant_id: str | None, id: str, client: object) -> None:
        """Store a client, or with None, forget it. Each grant has a copy of its own client."""
        with self.database.write("registration", tenant_id, id) as tx:
            tx.sql.execute(registrations.delete().where(_is_row(registrations, tenant_id, id)))
            if client is not None:
                encrypted = self.keys.encrypt(client, registrations, tenant_id, id)
                row = {"tenant_id": tenant_id, "id": id, "encrypted": encrypted}
                tx.sql.execute(registrations.insert(), row)

    # Keys

    def rotate(self) -> Iterator[tuple[int, int]]:
        """Encrypt all rows anew, in pages. Yield how many were changed, and how many unreadable."""
        for table in (grants, registrations, authorizations):
            key = (table.c.tenant_id, table.c.id)
            page = first = table.select().order_by(*key).limit(_ROWS_PER_ROTATION)
            while True:
                with self.database.write() as tx:
                    rows = tx.sql.execute(page).all()
                    old = [row for row in rows if not self.keys.is_newest(row.encrypted)]
                    changed = sum(self._encrypt_anew(tx, table, row) for row in old)
                if not rows:
                    break
                yield changed, len(old) - changed
                last = [sa.literal(rows[-1]._mapping[column], column.type) for column in key]
                page = first.where(sa.tuple_(*key) > sa.tuple_(*last))

    def _encrypt_anew(self, tx: Transaction, table: sa.Table, row: sa.Row[Any]) -> bool:
        place = (table, row.tenant_id, row.id)
        if (value := self.keys.decrypt(row.encrypted, *place)) is None:
            return False
        # A refresh may have written newer tokens since the row was read.
        update = table.update().where(_is_row(*place), table.c.encrypted == row.encrypted)
        tx.sql.execute(update.values(encrypted=self.keys.encrypt(value, *place)))
        return True


def _is_row(table: sa.Table, tenant_id: str | None, id: str) -> sa.ColumnElement[bool]:
    return owned_by(table, tenant_id) & (table.c.id == id)


def _is_grant(account: Account, grant: Grant) -> sa.ColumnElement[bool]:
    return _is_row(grants, account.tenant_id, account.id) & (grants.c.stamp == grant.stamp)


def _find(tx: Transaction, table: sa.Table, tenant_id: str | None, id: str) -> sa.Row[Any] | None:
    return tx.sql.execute(table.select().where(_is_row(table, tenant_id, id))).first()
