"""A support desk for two shops, in the web console. Run it with `make console`.

MODEL chooses the model: `local` needs no key, `openai:NAME` needs OPENAI_API_KEY. PORT chooses the
port. Conversations and approvals are kept in ciel.db, in the current folder.
"""

import asyncio
import os
import secrets
import sys
from pathlib import Path
from typing import Annotated

from pydantic import Field
from support_desk import ORDERS, find_order, get_order_status

import ciel
import ciel_server
from ciel_ledger import Ledger

PORT = int(os.environ.get("PORT", "8000"))

# A browser keeps one sign-in for each host name. With two names, it can be both people at once.
PEOPLE = {
    "customer": {"host": "localhost", "roles": []},
    "manager": {"host": "127.0.0.1", "roles": ["manager", "auditor"]},
}


@ciel.tool(approval=True)
def refund_order(order_id: int, dollars: Annotated[int, Field(ge=1)], ctx: ciel.Context) -> str:
    """Refund an order.

    Args:
        order_id: The number of the order.
        dollars: How much to pay back.
    """
    price = find_order(order_id, ctx)["dollars"]
    if dollars > price:
        raise ciel.ToolError(f"Order {order_id} cost only ${price}.")
    return f"${dollars} of order {order_id} has been refunded."


@ciel.tool(read_only=True)
async def track_parcel(order_id: int, ctx: ciel.Context) -> str:
    """Track the parcel of an order with the carrier."""
    order = find_order(order_id, ctx)
    places = ["the warehouse", "the depot", "the driver"]
    for done, place in enumerate(places):
        ctx.progress(done, len(places), f"Asking {place}")
        await asyncio.sleep(1)  # This stands for a carrier's slow API.
    return f"The parcel with the {order['item']} is {order['status']}."


@ciel.tool
def check_stock(item: str) -> ciel.Deferred:
    """Ask the warehouse whether an item is in stock."""
    return ciel.Deferred({"question": f"How many of “{item}” are on the shelf?"})


def new_tokens() -> list[dict[str, object]]:
    """Make a token for each person of each shop. It lasts as long as this process."""
    return [
        {"token": secrets.token_urlsafe(24), "tenant": shop, "user": user, "roles": person["roles"]}
        for shop in ORDERS
        for user, person in PEOPLE.items()
    ]


def main(ledger: Ledger) -> None:
    tokens = new_tokens()
    agent = ciel.Agent(
        model=os.environ.get("MODEL", "local"),
        options={"temperature": 0},
        tools=[get_order_status, track_parcel, refund_order, check_stock],
        config={
            "tenants": {shop: {} for shop in ORDERS},
            "limits": {"tokens_per_day": 200_000},
            "server": {"approvers": {"refund_order": ["manager"], "check_stock": ["manager"]}},
            "mcp": {"tokens": tokens},
        },
        plugins=[ledger],
    )
    with agent:
        # A missing key or a first download then shows here, and not in the chat.
        print("Trying the model…", flush=True)
        agent.run("Hello", tenant_id="acme", user="manager")

        print("\nOpen a customer's link and the manager's link of the same shop:\n")
        for entry in tokens:
            address = f"http://{PEOPLE[entry['user']]['host']}:{PORT}"
            print(
                f"  {entry['tenant']:7}{entry['user']:9} {address}/sign-in?token={entry['token']}"
            )
        print("\nAs the customer, try:\n")
        print("  Please refund 49 dollars for order 1042.")
        print("  Track the parcel of order 1042.")
        print("  Is the kettle in stock?\n", flush=True)
        ciel_server.serve(agent, port=PORT)


if __name__ == "__main__":
    try:
        with Ledger(Path("ciel.db")) as ledger:
            main(ledger)
    except ciel.CielError as error:
        sys.exit(f"error: {error}")
