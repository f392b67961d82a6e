"""A turn in a long stored conversation: `python benchmarks/conversation.py [sqlite] [postgresql]`.

Two conversations grow to 100 and 1,000 turns. Then they take their next turns alternately, so that
both meet the same noise. The mean is used, because it includes the turns that write a summary.

Each turn has one call and two requests to a scripted model, with `context_tokens=16_000`. A time is
the mean of 60 turns. The script fails if the longer conversation takes over twice as long for a
turn, or stores over 11 times as much.
"""

import random
import statistics
import sys
import time

import sqlalchemy as sa

import ciel
from ciel.providers import ChatProvider
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, Usage
from ciel.testing import tool_call
from ciel_ledger import Ledger
from ledger import new_database

TURNS = (100, 1000)
MEASURED = 60
CONTEXT_TOKENS = 16_000
MOST_TIME_RATIO, MOST_SIZE_RATIO = 2, 11

chance = random.Random(0)


def prose(words):
    return " ".join(chance.randbytes(3).hex() for _ in range(words))


@ciel.tool
async def look_up(order: int) -> str:
    """Look up an order."""
    return prose(100)


class Model(ChatProvider):
    """Calls the tool for every prompt, and then answers."""

    model = "gpt-4o-mini"

    def __init__(self):
        self.summaries = 0

    async def complete(self, request):
        self.summaries += not request.tools
        message = ChatMessage("assistant", prose(40))
        if request.tools and request.messages[-1].role == "user":
            message = ChatMessage("assistant", "", [tool_call(look_up, order=1)])
        return ChatResponse(ChatChoice(message), usage=Usage(input_tokens=9000, output_tokens=80))


def seconds_of_turn(agent, tenant_id):
    start = time.perf_counter()
    assert agent.run(prose(20), tenant_id=tenant_id, user="u", session_id="s").status == "done"
    return time.perf_counter() - start


def megabytes(url, tenant_id):
    """The length of every value in every row of a tenant."""
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as sql:
        tables = set(sa.inspect(sql).get_table_names()) - {"ciel_ledger_version"}
        queries = [f"SELECT * FROM {table} WHERE tenant_id = '{tenant_id}'" for table in tables]
        rows = [row for query in queries for row in sql.exec_driver_sql(query)]
    return sum(len(str(value)) for row in rows for value in row if value is not None) / 1e6


def new_agent(model, ledger):
    options = {"remember": True, "context_tokens": CONTEXT_TOKENS}
    return ciel.Agent(provider=model, tools=[look_up], plugins=[ledger], **options)


def measure(url):
    model, tenants = Model(), [f"t{turns}" for turns in TURNS]
    with Ledger(url) as ledger:
        agent = new_agent(model, ledger)
        for tenant_id, turns in zip(tenants, TURNS, strict=True):
            model.summaries = 0
            for _ in range(turns):
                seconds_of_turn(agent, tenant_id)
        print(f"{model.summaries} summaries in {TURNS[-1]:,} turns", file=sys.stderr)
        yield "stored, MB", MOST_SIZE_RATIO, [megabytes(url, tenant) for tenant in tenants]
        for name, is_cold in [("a turn, ms", False), ("with nothing cached, ms", True)]:
            rounds = []
            for _ in range(MEASURED):
                if is_cold:
                    ledger.close()
                    ledger.pending()  # It connects.
                rounds.append([seconds_of_turn(agent, tenant) * 1000 for tenant in tenants])
            yield name, MOST_TIME_RATIO, map(statistics.mean, zip(*rounds, strict=True))


def main(kinds):
    print(f"| ledger | | {TURNS[0]} turns | {TURNS[1]:,} turns | ratio |\n|---|---|--:|--:|--:|")
    is_over = False
    for kind in kinds:
        with new_database(kind) as url:
            for name, most, (short, long) in measure(url):
                print(f"| {kind} | {name} | {short:.2f} | {long:.2f} | {long / short:.2f} |")
                is_over |= long / short > most
    if is_over:
        raise SystemExit("A ratio is over its limit.")


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= {"sqlite", "postgresql"}:
        sys.exit(__doc__)
    main(sys.argv[1:] or ["sqlite", "postgresql"])
