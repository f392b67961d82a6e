"""The product's REST API. The routes with the tag `assistant` are also the assistant's tools."""

from typing import Annotated, Any

from accounts import SignedIn, owner_of, token_for
from database import Order, Ticket, new_session
from fastapi import APIRouter, Body, HTTPException, Request
from fastapi.responses import RedirectResponse
from sqlalchemy import select

import ciel

router = APIRouter()


@router.get("/sign-in")
def sign_in(token: str) -> RedirectResponse:
    """Follow the link that the user was sent."""
    caller, response = owner_of(token, "link"), RedirectResponse("/assistant/chat")
    response.set_cookie("session", token_for(caller.tenant_id, caller.user), httponly=True)
    return response


@router.get("/orders/{order_id}", operation_id="get_order", tags=["assistant"])
def get_order(order_id: int, caller: SignedIn) -> dict[str, Any]:
    """Get the status of an order."""
    with new_session() as db:
        order = db.get(Order, (caller.tenant_id, caller.user, order_id))
    if order is None:
        raise HTTPException(404, f"You have no order {order_id}.")
    return {name: getattr(order, name) for name in ("item", "status", "dollars", "refunded")}


@router.get("/tickets", operation_id="list_tickets", tags=["assistant"])
def list_tickets(caller: SignedIn) -> list[dict[str, Any]]:
    """List the tickets that customers have opened."""
    if "manager" not in caller.roles:
        raise HTTPException(403, "Only managers read tickets.")
    query = select(Ticket.customer, Ticket.text, Ticket.team, Ticket.urgent)
    with new_session() as db:
        return [row._asdict() for row in db.execute(query.where(Ticket.shop == caller.tenant_id))]


@router.post("/tickets", status_code=201)
def open_ticket(
    text: Annotated[str, Body(embed=True, max_length=5000)], caller: SignedIn, request: Request
) -> dict[str, Any]:
    """Open a ticket. If the model is down or the shop's budget is spent, it stays unsorted."""
    try:
        triage = request.app.state.triager.run(text, tenant_id=caller.tenant_id, user=caller.user)
        labels = triage.output.model_dump() if triage.output else {}
    except (ciel.providers.ProviderError, ciel.LimitExceeded):
        labels = {}
    with new_session.begin() as db:
        db.add(Ticket(shop=caller.tenant_id, customer=caller.user, text=text, **labels))
    return labels
