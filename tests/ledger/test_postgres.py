"""A real PgBouncer in transaction mode, and servers with unusual settings."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa

import ciel
from ciel_ledger import Ledger, LedgerError
from ledger.servers import execute, outage, own_database, pgbouncer, silent_connections
from support_waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.anyio]

UNUSUAL = {
    "DateStyle": "SQL, DMY",
    "TimeZone": "<+0530>-05:30",
    "IntervalStyle": "sql_standard",
    "default_transaction_isolation": "serializable",
    "client_encoding": "LATIN1",
    "standard_conforming_strings": "off",
    "extra_float_digits": "-10",
    "search_path": "Odd Schema",
}
TABLES = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename ~ '^ciel_'"


async def assert_it_works(desk):
    began, ledger = datetime.now(UTC), desk.ledger
    run = desk.start("añil 😀")
    approval = desk.approve("añil 😀")
    assert abs(approval.decided_at - began) < timedelta(minutes=5)
    assert approval.expires_at - approval.requested_at == timedelta(days=7)
    assert ledger.decided(since=approval.decided_at) == [approval]
    assert desk.resume(run, "añil 😀").status == "done"

    toolbox = desk.toolbox(approval=False)
    calls = [
        toolbox.acall("refund", {"order": str(n % 20)}, idempotency_key=str(n % 20))
        for n in range(60)
    ]
    assert {result.error_kind for result in await asyncio.gather(*calls)} <= {None, "in_progress"}
    assert len(desk.refunds) == 21
    assert ledger.prune(older_than=timedelta(hours=1)) == 0
    assert len(list(ledger.export(tenant_id="añil 😀"))) == ledger.erase(tenant_id="añil 😀") == 7


@pytest.fixture
def unusual_url():
    url = own_database()
    name = sa.make_url(url).database
    settings = [f"ALTER DATABASE {name} SET {key} = '{value}'" for key, value in UNUSUAL.items()]
    execute(url, 'CREATE SCHEMA "Odd Schema"', *settings)
    return url


async def test_unusual_settings(unusual_url, open_desk, caplog):
    await assert_it_works(open_desk(unusual_url))
    assert execute(unusual_url, TABLES) == ["Odd Schema"]
    assert not caplog.records


async def test_a_pooler_and_nothing_is_left_on_its_connections(unusual_url, open_desk):
    with pgbouncer(unusual_url) as url:
        await assert_it_works(open_desk(url))
        for _ in range(3):
            assert execute(url, "SELECT name FROM pg_prepared_statements") == []
            assert (
                execute(
                    url,
                    "SELECT name FROM pg_settings WHERE name ~ '_timeout' AND source = 'session'",
                )
                == []
            )
        assert execute(url, "SELECT pid FROM pg_locks WHERE locktype = 'advisory'") == []


@pytest.mark.parametrize("is_pooled", [False, True])
async def test_options_in_the_url(open_desk, is_pooled):
    direct = own_database()
    execute(direct, "CREATE SCHEMA theirs")
    with pgbouncer(direct) as pooled:
        options = "?options=-csearch_path%3Dtheirs+-c+DateStyle%3DGerman,%5C+DMY"
        await assert_it_works(open_desk((pooled if is_pooled else direct) + options))
    assert execute(direct, TABLES) == ["theirs"]


def test_a_server_that_stops_behind_a_pooler(open_desk):
    direct = own_database()
    with pgbouncer(direct) as url:
        patient = open_desk(url)
        id = patient.call().metadata["approval_id"]
        with outage(direct), pytest.raises(LedgerError, match="timeout"):
            open_desk(url, timeout=0.5).ledger.deny(id, tenant_id="acme", by="manager")
        assert patient.approve().status == "approved"


def test_connections_that_the_server_closes_when_idle(open_desk):
    url = own_database()
    execute(url, f"ALTER DATABASE {sa.make_url(url).database} SET idle_session_timeout = '700ms'")
    desk = open_desk(url)
    desk.call(approval=False)
    connections = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    until(lambda: len(execute(url, connections)) == 1)
    assert desk.call(approval=False).error is None


def test_the_server_does_not_go_on_waiting_for_a_caller_that_has_left(open_desk):
    url = own_database()
    id = open_desk(url).call().metadata["approval_id"]
    with (
        sa.create_engine(url, poolclass=sa.NullPool).begin() as sql,
        Ledger(url, timeout=1) as ledger,
    ):
        sql.exec_driver_sql("LOCK TABLE ciel_approvals")
        with pytest.raises(LedgerError):
            ledger.approve(id, tenant_id="acme", by="manager")
        until(lambda: not execute(url, "SELECT pid FROM pg_locks WHERE NOT granted"))


async def test_a_lease_is_renewed_after_the_open_connections_have_gone_silent(open_desk):
    url = own_database()
    ledger = open_desk(url, timeout=3600).ledger
    tool = ciel.tool(lambda: None, name="sync").as_tool
    call = ciel.Call(tool.spec, {}, ciel.Context(idempotency_key="k"), tool=tool, keyed=True)
    await asyncio.gather(*[ledger.apending() for _ in range(6)])
    assert await ledger.ciel_call_journal().claim(call, lease=900) is None
    with silent_connections(url):
        until(lambda: execute(url, "SELECT alive_until > at + '6 s' FROM ciel_audit")[0])
