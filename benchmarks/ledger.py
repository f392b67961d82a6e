"""What the ledger adds to a call, and its inbox as the audit trail grows.

`python benchmarks/ledger.py [sqlite] [postgresql]`. PostgreSQL is found as the tests find it.

Each time is the median of 300. The calls are of a tool that does nothing, one at a time, through
`Toolbox.call`. The inbox holds one tenant's 20 waiting approvals, among 100 tenants. The history is
generated, with a decided approval for every tenth record. The script fails if the inbox is over
twice as slow at 1,000,000 records as at 100,000.
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import sqlalchemy as sa

import ciel
from ciel_ledger import Ledger

ROUNDS = 300
TENANTS = 100
WAITING = 20  # In the inbox that is read.
SIZES = (100_000, 1_000_000)

# Every tenth call of the history had an approval, so that table grows as well.
NUMBERS = """WITH RECURSIVE n(i) AS
    (SELECT {first} UNION ALL SELECT i + {step} FROM n WHERE i + {step} < {end})"""
RECORDS = f"""
INSERT INTO ciel_audit (at, tenant_id, tool, idempotency_key, outcome, replayed, arguments)
{NUMBERS} SELECT CURRENT_TIMESTAMP, 't' || (i % {TENANTS}), 'note', 'k' || i, 'ok', false,
    '{{{{"order":' || i || '}}}}' FROM n"""
DECIDED = f"""
INSERT INTO ciel_approvals
    (tenant_id, id, key_hash, fingerprint, status, tool, requested_at, expires_at, arguments)
{NUMBERS} SELECT 't' || (i / 10 % {TENANTS}), 'a' || i, 'k' || i, 'f', 'approved', 'refund',
    CURRENT_TIMESTAMP, CURRENT_TIMESTAMP, '{{{{}}}}' FROM n"""


@ciel.tool
async def note(order: int) -> str:
    """Change something."""
    return "noted"


@ciel.tool(approval=True)
async def refund(order: int) -> str:
    """Change something, once a person agrees."""
    return "refunded"


@contextlib.contextmanager
def new_database(kind):
    if kind == "sqlite":
        with tempfile.TemporaryDirectory() as folder:
            yield f"sqlite:///{folder}/ciel.db"
    else:
        sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
        import support_postgres

        with support_postgres.database() as url:
            yield url


def median_ms(*works):
    """The median of each. They take turns, so that noise falls on all alike."""
    times = [[] for _ in works]
    for number, (work, own) in itertools.product(
        range(ROUNDS), list(zip(works, times, strict=True))
    ):
        start = time.perf_counter()
        work(number)
        own.append((time.perf_counter() - start) * 1000)
    return [statistics.median(own) for own in times]


def cost_of_calls(url):
    with Ledger(url) as ledger:
        bare = ciel.Toolbox(tools=[note])
        recorded = ciel.Toolbox(tools=[note, refund], plugins=[ledger])

        def call(toolbox, name, order, key=None):
            result = toolbox.call(name, {"order": order}, tenant_id="acme", idempotency_key=key)
            assert result.error_kind in (None, "approval_pending"), result.error
            return result

        def approved(order):
            id = call(recorded, "refund", order).metadata["approval_id"]
            ledger.approve(id, tenant_id="acme", by="manager")
            assert call(recorded, "refund", order).data == "refunded"

        works = {
            "a call without the ledger": lambda n: call(bare, "note", n),
            "a recorded call": lambda n: call(recorded, "note", n),
            "a call with a key, as in a run": lambda n: call(recorded, "note", n, f"k{n}"),
            "the same again: a replay": lambda n: call(recorded, "note", n, f"k{n}"),
            "request, approve and run": approved,
        }
        return dict(zip(works, median_ms(*works.values()), strict=True))


def ledger_with_history(url, size):
    ledger = Ledger(url)
    toolbox = ciel.Toolbox(tools=[refund], plugins=[ledger])
    for order in range(WAITING):
        toolbox.call("refund", {"order": order}, tenant_id="t0")
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as sql:
        sql.execute(sa.text(RECORDS.format(first=WAITING, step=1, end=size)))
        sql.execute(sa.text(DECIDED.format(first=0, step=10, end=size)))
        assert sql.scalar(sa.text("SELECT count(*) FROM ciel_audit")) == size
    assert len(ledger.pending(tenant_id="t0")) == WAITING
    return ledger


def cost_of_queries(kind):
    with contextlib.ExitStack() as stack:
        ledgers = []
        for size in SIZES:
            url = stack.enter_context(new_database(kind))
            ledgers.append(stack.enter_context(ledger_with_history(url, size)))
        small, large = median_ms(
            *[lambda _, own=own: own.pending(tenant_id="t0") for own in ledgers]
        )
        (newest,) = median_ms(lambda _: list(ledgers[-1].audit(tenant_id="t0", last=50)))
    return {
        f"the inbox at {SIZES[0]:,} records": small,
        f"the inbox at {SIZES[1]:,} records": large,
        f"a tenant's last 50 records of {SIZES[1]:,}": newest,
    }, large / small


def main(kinds):
    columns, ratios = {}, {}
    for kind in kinds:
        with new_database(kind) as url:
            calls = cost_of_calls(url)
        queries, ratios[kind] = cost_of_queries(kind)
        columns[kind] = calls | queries
    print(f"| median of {ROUNDS} | {' | '.join(kinds)} |\n|---{'|---' * len(kinds)}|")
    for row in columns[kinds[0]]:
        print(f"| {row} | {' | '.join(f'{columns[kind][row]:.2f} ms' for kind in kinds)} |")
    print(f"| the inbox, larger over smaller | {' | '.join(f'{r:.2f}' for r in ratios.values())} |")
    if max(ratios.values()) > 2:
        sys.exit("The inbox is more than twice as slow with the larger audit trail.")


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= {"sqlite", "postgresql"}:
        sys.exit(__doc__)
    main(sys.argv[1:] or ["sqlite", "postgresql"])
