"""The assistant's own tools. They share the run's database session, so they run one at a time."""

from database import Order, OutgoingEmail
from pydantic import PositiveInt
from sqlalchemy import update
from sqlalchemy.orm import Session

import ciel


@ciel.tool(approval=True, serial="database", targets=[])
def refund_order(order_id: int, dollars: PositiveInt, ctx: ciel.Context[Session]) -> str:
    """Refund an order.

    Args:
        order_id: The number of the order.
        dollars: How much to pay back.
    """
    refund = (
        update(Order)
        .filter_by(shop=ctx.tenant_id, customer=ctx.user, number=order_id)
        .where(Order.refunded + dollars <= Order.dollars)
        .values(refunded=Order.refunded + dollars)
    )
    with ctx.deps.begin():
        if ctx.deps.scalar(refund.returning(Order.number)) is None:
            raise ciel.ToolError(f"The user has no order {order_id} with ${dollars} left on it.")
    return f"${dollars} of order {order_id} has been refunded."


@ciel.tool(roles=["manager"], serial="database", targets=["to"])
def send_email(to: str, text: str, ctx: ciel.Context[Session]) -> str:
    """Send an email."""
    with ctx.deps.begin():
        ctx.deps.add(OutgoingEmail(shop=ctx.tenant_id, to=to, text=text))
    return f"The email to {to} is in the outbox."
