"""The product's own tables."""

import os

from sqlalchemy import ForeignKey, create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, sessionmaker

new_session = sessionmaker(expire_on_commit=False)


class Table(DeclarativeBase):
    pass


class Shop(Table):
    __tablename__ = "shops"
    id: Mapped[str] = mapped_column(primary_key=True)
    prompt: Mapped[str]
    model_key: Mapped[str | None]
    usd_per_month: Mapped[int | None]
    mail_domain: Mapped[str]
    faq_url: Mapped[str | None]


class User(Table):
    __tablename__ = "users"
    shop: Mapped[str] = mapped_column(ForeignKey("shops.id"), primary_key=True)
    email: Mapped[str] = mapped_column(primary_key=True)
    roles: Mapped[str]  # Separated by spaces.


class Order(Table):
    __tablename__ = "orders"
    shop: Mapped[str] = mapped_column(ForeignKey("shops.id"), primary_key=True)
    customer: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    item: Mapped[str]
    status: Mapped[str]
    dollars: Mapped[int]
    refunded: Mapped[int] = mapped_column(default=0)


class Ticket(Table):
    __tablename__ = "tickets"
    id: Mapped[int] = mapped_column(primary_key=True)
    shop: Mapped[str] = mapped_column(ForeignKey("shops.id"))
    customer: Mapped[str]
    text: Mapped[str]
    team: Mapped[str | None]
    urgent: Mapped[bool | None]


class OutgoingEmail(Table):
    __tablename__ = "outbox"
    id: Mapped[int] = mapped_column(primary_key=True)
    shop: Mapped[str] = mapped_column(ForeignKey("shops.id"))
    to: Mapped[str]
    text: Mapped[str]


def connect() -> None:
    url = os.environ.get("DATABASE_URL", "sqlite:///helpdesk.db")
    new_session.configure(bind=create_engine(url))
