"""The characters that a model reads on three data-heavy tasks, with plain calls and with a script.

No model runs here. The data is generated from a seed, and the scripts are fixed. Plain calls get
their best case: no call is wasted, and each result counts once, not with every later request.

The count covers the tools' definitions, the calls and their results. The tasks are revenue by month
over 5,000 orders, a join of large open orders to their customers, and errors by service in 20,000
log lines. The tools have no filters of their own, which would narrow the gap.

It also times a plain call and the script `1 + 1`, with its process and its type check, both alone
and while another tenant's scripts spin.
"""

import asyncio
import collections
import json
import random
import statistics
import time
from typing import Literal

from pydantic import BaseModel

import ciel

PAGE = 100
seeded = random.Random(1)


class Order(BaseModel):
    id: int
    customer: int
    cents: int
    status: Literal["paid", "open", "refunded"]
    placed: str


class Customer(BaseModel):
    id: int
    name: str
    country: str
    email: str


def new_order(n):
    status = seeded.choice(["paid"] * 8 + ["open", "refunded"])
    placed = f"2026-{seeded.randint(1, 12):02}-{seeded.randint(1, 28):02}"
    customer, cents = seeded.randrange(300), seeded.randrange(50_000)
    return Order(id=n, customer=customer, cents=cents, status=status, placed=placed)


def new_line(n):
    level = seeded.choice(["INFO"] * 49 + ["ERROR"])
    service = seeded.choice(["billing", "search", "mail", "auth"])
    return f"{n:06} {level} {service} request took {seeded.randrange(900)} ms"


ORDERS = [new_order(n) for n in range(5000)]
LINES = [new_line(n) for n in range(20_000)]
CUSTOMERS = [
    Customer(id=n, name=f"Name {n}", country=seeded.choice(["PE", "ES"]), email=f"c{n}@x.example")
    for n in range(300)
]


@ciel.tool(read_only=True)
async def list_orders(page: int) -> list[Order]:
    """List 100 orders. The pages are 0 to 49."""
    return ORDERS[page * PAGE : (page + 1) * PAGE]


@ciel.tool(read_only=True)
async def get_customer(id: int) -> Customer:
    """Get one customer."""
    return CUSTOMERS[id]


@ciel.tool(read_only=True)
async def read_log(part: int) -> str:
    """Read 400 lines of the log. The parts are 0 to 49."""
    return "\n".join(LINES[part * 400 : (part + 1) * 400])


ALL_PAGES = [("list_orders", {"page": page}) for page in range(50)]
READ_ORDERS = """\
pages = await asyncio.gather(*[list_orders(page=n) for n in range(50)])
orders = [order for page in pages for order in page]
"""


def revenue():
    script = """\
totals = {}
for order in orders:
    if order["status"] == "paid":
        month = order["placed"][:7]
        totals[month] = totals.get(month, 0) + order["cents"]
totals"""
    totals = collections.Counter()
    for order in ORDERS:
        totals[order.placed[:7]] += order.cents * (order.status == "paid")
    return "revenue by month, 5,000 orders", ALL_PAGES, READ_ORDERS + script, dict(totals)


def debtors():
    script = """\
ids = sorted({o["customer"] for o in orders if o["status"] == "open" and o["cents"] > 45_000})
customers = await asyncio.gather(*[get_customer(id=n) for n in ids])
[customer["email"] for customer in customers if customer["country"] == "PE"]"""
    ids = sorted({o.customer for o in ORDERS if o.status == "open" and o.cents > 45_000})
    calls = ALL_PAGES + [("get_customer", {"id": n}) for n in ids]
    emails = [CUSTOMERS[n].email for n in ids if CUSTOMERS[n].country == "PE"]
    return "join large open orders to customers", calls, READ_ORDERS + script, emails


def errors():
    script = """\
parts = await asyncio.gather(*[read_log(part=n) for n in range(50)])
lines = [line.split() for part in parts for line in part.splitlines()]
collections.Counter(words[2] for words in lines if words[1] == "ERROR")"""
    counts = collections.Counter(line.split()[2] for line in LINES if " ERROR " in line)
    calls = [("read_log", {"part": part}) for part in range(50)]
    return "errors by service, 20,000 log lines", calls, script, dict(counts)


async def characters(toolbox, calls):
    """The tools' definitions, and each call with its result."""
    specs = await toolbox.aspecs()
    total = sum(len(s.name + s.description + json.dumps(s.parameters)) for s in specs)
    for name, arguments in calls:
        result = await toolbox.acall(name, arguments)
        assert result.error is None, result.error
        assert "[cut" not in result.text
        total += len(name + json.dumps(arguments) + result.text)
    return total, result


async def milliseconds(toolbox, code, **caller):
    times = []
    for _ in range(9):
        started = time.perf_counter()
        await toolbox.acall("run_code", {"code": code}, **caller)
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


async def beside_spinners():
    """Time one tenant's call and script, alone and while another tenant's scripts all spin."""
    config = {"tenants": {"calm": {}, "noisy": {}}}
    async with ciel.Toolbox(tools=[get_customer], toolsets=["code"], config=config) as toolbox:
        for count in (0, 20):
            spin = {"code": "while True: pass"}
            calls = [toolbox.acall("run_code", spin, tenant_id="noisy") for _ in range(count)]
            spinners = asyncio.gather(*calls, asyncio.sleep(60))
            await asyncio.sleep(3 if count else 0)
            started = time.perf_counter()
            for _ in range(5000):
                await toolbox.acall("get_customer", {"id": 1}, tenant_id="calm")
            call = (time.perf_counter() - started) / 5000 * 1000
            script = await milliseconds(toolbox, "1 + 1", tenant_id="calm")
            print(f"beside {count} spinning: a call {call:.3f} ms, `1 + 1` {script:.0f} ms")
            spinners.cancel()
            await asyncio.gather(spinners, return_exceptions=True)


async def main():
    tools = [list_orders, get_customer, read_log]
    plain, scripted = ciel.Toolbox(tools=tools), ciel.Toolbox(tools=tools, toolsets=["code"])
    async with plain, scripted:
        print("| task | calls | plain calls | script | ratio | script's time |")
        for task, calls, code, expected in (revenue(), debtors(), errors()):
            before, _ = await characters(plain, calls)
            after, result = await characters(scripted, [("run_code", {"code": code})])
            assert result.data == expected
            figures = f"{len(calls)} | {before:,} | {after:,} | {before / after:.0f}"
            print(f"| {task} | {figures} | {await milliseconds(scripted, code):.0f} ms |")
        added = await scripted.aspecs()
        print(f"run_code's description: {max(len(s.description) for s in added):,} characters")
    await beside_spinners()


if __name__ == "__main__":
    asyncio.run(main())
