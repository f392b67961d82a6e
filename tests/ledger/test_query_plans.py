"""On SQLite, the work of one run must not grow with its tenant's history."""

import contextlib
import re

import sqlalchemy as sa

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger
from ledger.signing_in import ANN, Host
from support_oauth import KEY

# The table of turns holds only the runs that are under way.
WHOLE_TENANT = re.compile(r"SCAN ciel_|(?!SEARCH ciel_turns).*\((tenant_id=\?|.*status=\?.*)\)")


@contextlib.contextmanager
def only_narrow_queries():
    plans = {}

    def explain(connection, cursor, statement, parameters, context, is_many):
        if statement.startswith(("SELECT", "UPDATE", "DELETE")) and not is_many:
            steps = cursor.connection.execute(f"EXPLAIN QUERY PLAN {statement}", parameters)
            plans[statement] = [step for *_, step in steps]

    sa.event.listen(sa.Engine, "before_cursor_execute", explain)
    try:
        yield
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", explain)
    steps = [step for plan in plans.values() for step in plan if "run_id=?" not in step]
    assert len(steps) > 20
    assert list(filter(WHOLE_TENANT.match, steps)) == []


def test_no_query_of_a_chat_reads_all_of_a_tenants_rows(tmp_path):
    @ciel.tool(approval=True)
    def refund(order: int):
        return ciel.Deferred()

    look = ciel.tool(lambda: "Seen.", name="look")
    reply = [tool_call(refund, order=1), tool_call(refund, order=2), tool_call(look)]
    acme = {"tenant_id": "acme"}

    with Ledger(tmp_path / "ledger.db") as ledger:
        ledger.pending()  # The migration does read whole tables.
        model = ScriptedProvider(reply, reply)
        agent = ciel.Agent(provider=model, tools=[refund, look], plugins=[ledger], remember=True)
        with only_narrow_queries():
            for _ in range(2):
                run = agent.run("Refund them.", user="ana", session_id="s", **acme)
            id = ledger.approve(run.pending[0].id, by="mia", **acme).id
            ledger.take_due_runs(waiting_for=id, **acme)
            agent.resume(run.run_id, **acme)
            ledger.runs(waiting_for=id, **acme)
            ledger.runs(session_id="s", **acme)
            ledger.runs(parent_run_id=run.run_id, **acme)
            ledger.approvals(run_id=run.run_id, **acme)
            ledger.requests(run_id=run.run_id, **acme)
            ledger.call_status("key", **acme)


def test_no_query_of_a_sign_in_reads_all_of_a_tenants_rows(tmp_path, provider):
    provider.expires_in = 1e-6  # So every call refreshes.
    with Ledger(tmp_path / "ledger.db", token_keys=KEY) as ledger:
        ledger.pending()
        host = Host(ledger, provider, {"git": provider.table()})
        with only_narrow_queries():
            runs = [host.start(session_id="s") for _ in range(2)]
            host.whoami(), host.sign_in()
            assert host.resume(runs[1]).status == "done"
            assert host.is_connected()
            host.connections.disconnect("git", **ANN)
