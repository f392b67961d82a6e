"""What a long run writes to the ledger: `python benchmarks/storage.py [sqlite] [postgresql]`.

It needs Linux. PostgreSQL is found as the tests find it, and nobody else may write to its server.

Each turn has one result of 40,000 random characters, and a figure is the median of 7 runs. The
bytes are all that the process writes to SQLite's log and file until the ledger is closed, or else
PostgreSQL's write-ahead log. The processor time is the Python process's. The script fails if ten
times the turns cost over 12 times as much.
"""

import base64
import random
import statistics
import sys
import time
from pathlib import Path

import sqlalchemy as sa

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger
from ledger import new_database

ROUNDS = 7
TURNS = (10, 100)
CHARS = 40_000
MOST_RATIO = 12

# The text is random, so that the database can neither compress nor share it.
PAGES = [base64.b64encode(random.Random(n).randbytes(CHARS * 3 // 4)).decode() for n in range(100)]


@ciel.tool
async def read(page: int) -> str:
    """Read a page."""
    return PAGES[page]


def bytes_written(url):
    """All that this process has written so far, or the length of PostgreSQL's write-ahead log."""
    if url.startswith("sqlite"):
        return int(Path("/proc/self/io").read_text().split("wchar:")[1].split()[0])
    with sa.create_engine(url, poolclass=sa.NullPool).connect() as sql:
        return int(sql.scalar(sa.text("SELECT pg_current_wal_insert_lsn() - '0/0'")))


def cost_of_run(url, ledger, turns):
    """The megabytes and the milliseconds of processor time that one run takes."""
    model = ScriptedProvider(*[tool_call("read", page=n) for n in range(turns)], "Done.")
    with ciel.Agent(provider=model, tools=[read], plugins=[ledger]) as agent:
        ledger.pending()  # It connects.
        written, start = bytes_written(url), time.process_time()
        response = agent.run("Read.", tenant_id="acme", max_turns=turns + 1)
        ledger.close()  # SQLite now copies its log into the file, which a short run would leave.
        seconds = time.process_time() - start
    assert [result.text for result in response.tool_results] == PAGES[:turns]
    return (bytes_written(url) - written) / 1e6, seconds * 1000


def main(kinds):
    print(f"| ledger | median of {ROUNDS} runs | {TURNS[0]} turns | {TURNS[1]} turns | ratio |")
    print("|---|---|--:|--:|--:|")
    ratios = []
    for kind in kinds:
        with new_database(kind) as url, Ledger(url) as ledger:
            cost_of_run(url, ledger, 1)  # The first run is slower.
            rounds = [[cost_of_run(url, ledger, turns) for turns in TURNS] for _ in range(ROUNDS)]
        for place, name in enumerate(["written, MB", "processor time, ms"]):
            short, long = (statistics.median(each[n][place] for each in rounds) for n in (0, 1))
            ratios.append(long / short)
            print(f"| {kind} | {name} | {short:.1f} | {long:.1f} | {ratios[-1]:.1f} |", flush=True)
    if max(ratios) > MOST_RATIO:
        raise SystemExit(f"A ratio is over {MOST_RATIO}.")


if __name__ == "__main__":
    if not set(sys.argv[1:]) <= {"sqlite", "postgresql"}:
        sys.exit(__doc__)
    main(sys.argv[1:] or ["sqlite", "postgresql"])
