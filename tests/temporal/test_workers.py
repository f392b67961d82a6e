"""`ciel worker` in processes of its own, and what happens when one of them dies."""

import collections
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import run
from support_temporal import PATIENCE, TENANTS, plan, until

pytestmark = pytest.mark.slow


def test_fifty_runs_outlive_a_killed_worker_and_repeat_no_effect(url, open_shop):
    shop = open_shop(url=url, heartbeat_seconds=5)
    victim, survivor = shop.spawn(), shop.spawn()
    shop.await_workers()
    (shop.folder / f"doomed-{victim.pid}").touch()  # Its charges and looks hang after their effect.
    tenant_of = {str(number): TENANTS[number % len(TENANTS)] for number in range(50)}

    def start(order):
        first = "look" if int(order) % 2 else "charge"
        last = "yard.ship" if int(order) % 5 else "refund"
        prompt = plan((first, {"order": order}), (last, {"order": order}))
        return shop.client.start(prompt, tenant_id=tenant_of[order])

    def hanging(tool):
        return [effect["order"] for effect in shop.effects(tool) if effect["pid"] == victim.pid]

    with ThreadPoolExecutor(4) as threads:
        started = threads.map(start, tenant_of)
        until(lambda: len(hanging("charge")) >= 2 and len(hanging("look")) >= 2)
        victim.kill()
        run_ids = dict(zip(tenant_of, started, strict=True))

    def result(order):
        return shop.client.result(run_ids[order], tenant_id=tenant_of[order], timeout=PATIENCE)

    for order in list(run_ids)[::5]:
        [pending] = result(order).pending
        shop.ledger.approve(pending.id, tenant_id=tenant_of[order], by="finance")
    responses = {order: result(order) for order in run_ids}

    assert {response.status for response in responses.values()} == {"done"}
    effects = shop.effects()
    assert all(effect["tenant"] == tenant_of[effect["order"]] for effect in effects)
    times = collections.Counter((effect["what"], effect["order"]) for effect in effects)
    kinds = collections.defaultdict(set)
    for order, response in responses.items():
        for call in response.tool_results:
            what = call.name.removeprefix("yard.")
            kinds[what].add(call.error_kind)
            if what != "look":
                assert times[what, order] in ((0, 1) if call.error else (1,))

    # Of what the kill cut short, a charge is told as unknown, and a look is made again.
    assert kinds["refund"] == {None}
    assert kinds["charge"] - {"timeout"} == {None, "outcome_unknown"}
    assert kinds["look"] - {"timeout"} == {None}
    assert all(responses[order].tool_results[0].error for order in hanging("charge"))
    looks = [effect for effect in shop.effects("look") if effect["order"] == hanging("look")[-1]]
    assert [look["pid"] for look in looks] == [victim.pid, survivor.pid]
    assert looks[0]["key"] == looks[1]["key"]


def test_queues_approvals_by_command_and_a_gentle_stop(open_shop):
    shop = open_shop(**{"queues.yard": "yard-machines"})
    first, yard = shop.spawn(), shop.spawn("--agent=app.py:agent", "--queue=yard-machines")
    shop.await_workers()
    order = {"order": "A1"}
    prompt = plan(("yard.ship", order), ("transfer", order | {"gate": "open"}), ("refund", order))
    run_id = shop.client.start(prompt, tenant_id="acme")

    until(lambda: shop.effects("transfer"))
    first.terminate()
    second = shop.spawn()
    until(lambda: "Stopping" in first.log.read_text())
    (shop.folder / "open").touch()
    assert first.wait(PATIENCE) == 0

    [pending] = shop.client.result(run_id, tenant_id="acme", timeout=PATIENCE).pending
    approve = ["approvals", "approve", pending.id, "--tenant=acme", "--by=finance"]
    run(sys.executable, "-m", "ciel_cli", *approve, cwd=shop.folder)
    until(lambda: shop.effects("refund"))

    response = shop.client.result(run_id, tenant_id="acme", timeout=PATIENCE)
    assert [result.error for result in response.tool_results] == [None] * 3
    assert [(effect["what"], effect["pid"]) for effect in shop.effects()] == [
        ("ship", yard.pid),
        ("transfer", first.pid),
        ("refund", second.pid),
    ]
    yard.send_signal(signal.SIGINT)
    assert yard.wait(PATIENCE) == 0


def test_a_worker_that_stalls_and_comes_back_delivers_its_result(open_shop):
    shop = open_shop(heartbeat_seconds=2)
    (shop.folder / "frozen").touch()
    shop.spawn()
    run_id = shop.client.start(plan(("transfer", {"order": "A", "gate": "open"})), tenant_id="acme")
    until(shop.effects)
    shop.spawn()
    # The first worker still renews its lease, so the second one leaves the call for later.
    until(
        lambda: (
            "in_progress"
            in [call.outcome for call in shop.ledger.audit(tenant_id="acme") if call.replayed]
        )
    )
    (shop.folder / "frozen").unlink()
    time.sleep(1.5)  # A few heartbeats, from which it learns that it was given up.
    (shop.folder / "open").touch()

    assert shop.client.result(run_id, tenant_id="acme", timeout=PATIENCE).text == "transferred A"
    assert [effect["what"] for effect in shop.effects()] == ["transfer"]
