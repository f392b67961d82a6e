"""A support desk for two shops, where a refund waits for a person and is paid once.

MODEL chooses the model: `local` needs no key, `openai:NAME` needs OPENAI_API_KEY. In a terminal
you are the manager who decides. Without one, the refund is approved.
"""

import os
import sys
import tempfile
from pathlib import Path

import ciel
from ciel_ledger import ALL_TENANTS, Ledger, UnknownApproval

# Both shops have an order 1042.
ORDERS = {
    "acme": {1042: {"item": "kettle", "dollars": 49, "status": "delivered"}},
    "globex": {1042: {"item": "desk lamp", "dollars": 25, "status": "in transit"}},
}
payments: list[str] = []


def find_order(order_id: int, ctx: ciel.Context) -> dict[str, object]:
    if order_id not in ORDERS[ctx.tenant_id]:
        raise ciel.ToolError(f"There is no order {order_id}.")
    return ORDERS[ctx.tenant_id][order_id]


@ciel.tool(read_only=True)
def get_order_status(order_id: int, ctx: ciel.Context) -> dict[str, object]:
    """Get the status of an order."""
    return find_order(order_id, ctx)


@ciel.tool(approval=True)
def refund_order(order_id: int, ctx: ciel.Context) -> str:
    """Refund an order."""
    dollars = find_order(order_id, ctx)["dollars"]
    payments.append(f"{ctx.tenant_id} paid back ${dollars}")
    return f"Order {order_id} is refunded: ${dollars}."


def new_agent(ledger: Ledger) -> ciel.Agent:
    return ciel.Agent(
        model=os.environ.get("MODEL", "local"),
        options={"temperature": 0},
        tools=[get_order_status, refund_order],
        config={"tenants": {shop: {} for shop in ORDERS}},
        plugins=[ledger],
    )


def say(label: str, text: object) -> None:
    print(f"{label:9} {text}", flush=True)


def ask(agent: ciel.Agent, shop: str, question: str) -> ciel.AgentResponse:
    say(shop, question)
    response = agent.run(question, tenant_id=shop, user="customer-7")
    say(response.status, response.text or f"run {response.run_id}")
    return response


def work_through_inbox(ledger: Ledger) -> None:
    for request in ledger.pending(tenant_id="acme"):
        say("inbox", f"{request.user} asks for {request.tool}({request.arguments})")
        try:
            ledger.approve(request.id, tenant_id="globex", by="manager")
        except UnknownApproval as error:
            say("globex", f"cannot approve it: {error}")
        if not sys.stdin.isatty() or input("Approve it? [y/N] ").lower().startswith("y"):
            decided = ledger.approve(request.id, tenant_id="acme", by="manager")
        else:
            decided = ledger.deny(request.id, tenant_id="acme", by="manager", reason="Not today")
        say("acme", f"{decided.status} by {decided.decided_by}")


def main(ledger: Ledger) -> None:
    with new_agent(ledger) as agent:
        ask(agent, "globex", "What is the status of order 1042?")
        response = ask(agent, "acme", "Please refund order 1042.")
    if response.status != "waiting":
        sys.exit("The model did not ask for the refund. Try another MODEL.")

    # From here on only the ledger knows the run: this could be another process, days later.
    work_through_inbox(ledger)
    with new_agent(ledger) as agent:
        for label in ("resumed", "again"):
            say(label, agent.resume(response.run_id, tenant_id="acme").text)
    say("payments", payments)
    for record in ledger.audit(tenant_id=ALL_TENANTS):
        approver = f" ({record.approver})" if record.approver else ""
        say("audit", f"{record.tenant_id} {record.tool}: {record.outcome}{approver}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Ledger(Path(folder, "ciel.db")) as ledger:
        try:
            main(ledger)
        except ciel.CielError as error:
            sys.exit(f"error     {error}")
