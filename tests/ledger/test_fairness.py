"""One tenant's backlog does not come before another tenant's call."""

import asyncio

import pytest
import sqlalchemy as sa

from ciel_ledger import ALL_TENANTS, Ledger, LedgerError
from ledger import servers
from support_waiting import auntil

pytestmark = pytest.mark.anyio


async def test_tenants_are_served_in_turn(own_url, open_desk):
    desk = open_desk(own_url, timeout=120)
    desk.ledger.pending()
    toolbox = desk.toolbox()

    def ask(tenant_id, count):
        orders = [{"order": str(n)} for n in range(count)]
        return asyncio.gather(*[toolbox.acall("refund", o, tenant_id=tenant_id) for o in orders])

    with servers.outage(own_url):  # So that all are queued before any is served.
        floods = [ask(tenant_id, 60) for tenant_id in ("a", "b", "c")]
        await asyncio.sleep(0.3)
        quiet = ask("quiet", 1)
        await asyncio.sleep(0.1)
    await asyncio.gather(quiet, *floods)
    order = [approval.tenant_id for approval in desk.ledger.pending(tenant_id=ALL_TENANTS)]
    assert len(order) == 181
    assert order.index("quiet") < 90


@pytest.mark.slow
async def test_a_tenant_that_waits_for_locks_holds_only_its_share_of_connections(open_desk):
    url = servers.own_database()
    desk = open_desk(url, timeout=120)
    id = desk.call().metadata["approval_id"]
    waiting = "SELECT pid FROM pg_stat_activity WHERE wait_event_type = 'Lock'"
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as sql:
        sql.exec_driver_sql("SELECT * FROM ciel_approvals FOR UPDATE")
        stuck = asyncio.gather(
            *[desk.ledger.adeny(id, tenant_id="acme", by="x") for _ in range(40)]
        )
        await auntil(lambda: len(servers.execute(url, waiting)) >= 6)
        assert desk.call(tenant_id="globex", approval=False).error is None
        assert len(servers.execute(url, waiting)) == 6
    assert {approval.status for approval in await stuck} == {"denied"}


@pytest.mark.slow
async def test_a_full_queue_refuses_only_its_own_tenant(tmp_path):
    url = f"sqlite:///{tmp_path}/ciel.db"
    with Ledger(url, timeout=120) as ledger:
        ledger.pending()
        with servers.outage(url):
            denials = [ledger.adeny("id", tenant_id="busy", by="x") for _ in range(10_006)]
            tasks = list(map(asyncio.create_task, denials))
            await asyncio.sleep(0)
            with pytest.raises(LedgerError, match="10,000 operations of this tenant are queued"):
                await ledger.apending(tenant_id="busy")
            assert await ledger.apending(tenant_id="quiet") == []
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            assert await ledger.apending(tenant_id="busy") == []
