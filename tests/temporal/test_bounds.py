"""The queues that tenants share inside a worker are bounded for each tenant."""

import asyncio
import contextlib
import types

import pytest

from ciel_temporal import _admission, _signals
from ciel_temporal._messages import Job

pytestmark = pytest.mark.anyio


def job(tenant_id, run_id):
    return Job(run_id, tenant_id, attempts=1, heartbeat_seconds=1, poll_seconds=1)


class Connection:
    """Notes each signal, and holds those for runs named "stuck" until `is_free` is set."""

    namespace = "default"

    def __init__(self):
        self.sent, self.is_free = asyncio.Queue(), asyncio.Event()
        self.workflow_service = types.SimpleNamespace(signal_workflow_execution=self._send)

    async def connect(self):
        return self

    async def _send(self, request, timeout):
        if "stuck" in request.workflow_execution.workflow_id:
            await self.is_free.wait()
        self.sent.put_nowait(request)

    async def next_run(self):
        async with asyncio.timeout(30):
            return (await self.sent.get()).workflow_execution.workflow_id.removeprefix("ciel-")


@contextlib.asynccontextmanager
async def waking(admission):
    """Give a queue of the ids of the runs that are woken."""
    woken = asyncio.Queue()
    task = asyncio.create_task(admission.keep_waking(lambda _, run_id: woken.put_nowait(run_id)))
    await asyncio.sleep(0)
    try:
        async with asyncio.timeout(30):
            yield woken
    finally:
        task.cancel()
        await asyncio.wait([task])


def test_each_flooding_tenant_takes_half_of_the_slots_that_are_left():
    admission = _admission.Admission(100)
    shares = [sum(admission.enter(job(name, str(n))) for n in range(110)) for name in "abcdefg"]
    assert shares == [50, 25, 13, 6, 3, 2, 1]


async def test_a_tenant_cannot_fill_the_list_of_runs_that_wait_for_a_slot(monkeypatch):
    monkeypatch.setattr(_admission, "_MOST_WAITING", 2)
    admission = _admission.Admission(1)
    async with waking(admission) as woken:
        for run_id in ("holder", "a", "b", "c"):
            admission.enter(job("noisy", run_id))
        admission.enter(job("quiet", "q"))
    assert [woken.get_nowait() for _ in range(woken.qsize())] == ["a", "b", "q"]


async def test_a_free_slot_goes_to_the_tenant_that_holds_fewest():
    admission = _admission.Admission(3)
    runs = [("noisy", "n1"), ("noisy", "n2"), ("other", "o"), ("noisy", "n3"), ("quiet", "q")]
    assert [admission.enter(job(*run)) for run in runs] == [True] * 3 + [False] * 2
    admission.leave(job("noisy", "n1"))
    admission.leave(job("other", "o"))
    async with waking(admission) as woken:
        assert await woken.get() == "q"


async def test_a_woken_run_that_never_arrives_does_not_keep_its_place(monkeypatch):
    monkeypatch.setattr(_admission, "_ARRIVAL_SECONDS", 0.1)
    admission = _admission.Admission(1)
    for run_id in ("holder", "cancelled", "next"):
        admission.enter(job("acme", run_id))
    admission.leave(job("acme", "holder"))
    async with waking(admission) as woken:
        assert [await woken.get(), await woken.get()] == ["cancelled", "next"]


async def test_one_tenants_signals_neither_delay_nor_displace_anothers(monkeypatch):
    monkeypatch.setattr(_signals, "_MOST_QUEUED", 2)
    connection = Connection()
    signals = _signals.Signals(connection)
    for run_id in ("stuck", "second", "dropped"):
        signals.wake("noisy", run_id)
    signals.wake("quiet", "neighbour")
    assert await connection.next_run() == "neighbour"
    connection.is_free.set()
    await signals.aclose()
    assert [await connection.next_run(), await connection.next_run()] == ["stuck", "second"]
    assert connection.sent.empty()


async def test_a_signal_for_two_decisions_is_no_duplicate_of_the_first():
    connection, ids = Connection(), []
    for causes in (["first"], ["first"], ["first", "second"]):
        signals = _signals.Signals(connection)
        for cause in causes:
            signals.wake("acme", "run", cause)
        await signals.aclose()
        ids.append(connection.sent.get_nowait().request_id)
    assert ids[0] == ids[1] != ids[2]
