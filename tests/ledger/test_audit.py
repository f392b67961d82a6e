"""The audit trail, and pruning, exporting and erasing."""

import json
from datetime import UTC, datetime, timedelta, timezone

import pydantic
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import ALL_TENANTS, Ledger
from support_core import plugin

ANY_AGE = timedelta(0)
LONG_AGO = "'2020-01-01 00:00:00.000000'"


def kinds(ledger, tenant_id="acme"):
    return sorted({item["kind"] for item in ledger.export(tenant_id=tenant_id)})


def test_a_record_says_who_did_what(desk, ledger):
    run = desk.start()
    approval = desk.approve()
    desk.resume(run)
    asked, ran = ledger.audit(tenant_id="acme")
    assert (asked.outcome, asked.approval_id, asked.approver) == (
        "approval_pending",
        approval.id,
        None,
    )
    assert ran.to_dict() == {
        "id": ran.id,
        "at": ran.at.isoformat(),
        "tenant_id": "acme",
        "user": "u1",
        "session_id": "s1",
        "run_id": run.run_id,
        "tool": "refund",
        "arguments": {"order": "A1", "cents": 100},
        "idempotency_key": asked.idempotency_key,
        "approval_id": approval.id,
        "approver": "manager",
        "outcome": "ok",
        "error": None,
        "replayed": False,
        "duration_ms": ran.duration_ms,
        "requested_arguments": None,
        "tool_call_id": run.pending[0].tool_call_id,
        "parent_key": None,
    }
    assert ran.duration_ms > 0
    assert asked.at <= approval.decided_at <= ran.at
    assert abs(ran.at - datetime.now(UTC)) < timedelta(minutes=10)


def test_each_call_leaves_one_record_refused_ones_too(desk, ledger):
    @ciel.tool
    def broken() -> None:
        """Fail at length."""
        raise RuntimeError("x" * 9000)

    toolbox = desk.toolbox(broken, approver=lambda call: ciel.Decision.deny("No", by="rule"))
    toolbox.call("refnud", {"order": "A1"})
    toolbox.call("refund", {"cents": "many"})
    toolbox.call("refund", "{broken")
    toolbox.call("refund", {"order": "A1"})
    toolbox.call("broken")
    records = list(ledger.audit())
    assert [(r.tool, r.outcome, r.arguments) for r in records] == [
        ("refnud", "unknown_tool", {"order": "A1"}),
        ("refund", "invalid_arguments", {"cents": "many"}),
        ("refund", "invalid_arguments", {}),
        ("refund", "denied", {"order": "A1", "cents": 100}),
        ("broken", "failed", {}),
    ]
    assert records[3].approver == "rule"
    assert records[4].error.endswith("xx [cut]")


def test_the_record_is_of_the_call_that_middleware_let_through(desk, ledger):
    class Halve:
        @ciel.hookimpl
        def ciel_middleware(self):
            return lambda call, proceed: proceed(
                call.with_arguments({**call.arguments, "cents": 50})
            )

    desk.call(plugins=[Halve()])
    assert desk.approve().arguments["cents"] == 50
    desk.call(plugins=[Halve()])
    assert [r.arguments["cents"] for r in ledger.audit(tenant_id="acme")] == [50, 50]
    assert desk.refunds == [("A1", 50)]


def test_filters(desk, ledger):
    desk.call("A", user="u2", approval=False)
    run = desk.start()
    desk.call("C", approval=False)
    desk.call("D", tenant_id="globex")
    middle = list(ledger.audit(tenant_id="acme"))[1].at.astimezone(timezone(timedelta(hours=-5)))

    def orders(tenant_id="acme", **filters):
        return [r.arguments["order"] for r in ledger.audit(tenant_id=tenant_id, **filters)]

    assert orders(ALL_TENANTS) == orders(ALL_TENANTS, last=10**30) == ["A", "A1", "C", "D"]
    assert orders(user="u2") == orders(until=middle) == ["A"]
    assert orders(session_id="s1") == orders(run_id=run.run_id) == ["A1"]
    assert orders(outcome="ok") == orders(outcome="ok", last=2) == ["A", "C"]
    assert orders(since=middle) == orders(last=2, tool="refund") == ["A1", "C"]
    assert orders(tool="other") == orders(user="' OR 1=1 --") == []
    for wrong in ({"outcome": "fine"}, {"last": 0}, {"tools": "refund"}, {"since": "today"}):
        with pytest.raises((TypeError, ValueError)):
            ledger.audit(**wrong)


def test_a_long_trail_is_read_and_pruned_whole(desk, ledger, sql):
    desk.call(approval=False)
    columns = "at, tenant_id, tool, idempotency_key, outcome, replayed, arguments"
    sql(*[f"INSERT INTO ciel_audit ({columns}) SELECT {columns} FROM ciel_audit"] * 13)
    ids = [record.id for record in ledger.audit(tenant_id="acme")]
    assert len(ids) == 8192
    assert ids == sorted(set(ids))
    assert [record.id for record in ledger.audit(tenant_id="acme", last=501)] == ids[-501:]
    assert ledger.prune(older_than=ANY_AGE) == 8192
    desk.call(approval=False)
    assert next(ledger.audit(tenant_id="acme")).id > ids[-1]


def test_no_secret_setting_is_stored(ledger, sql):
    class Bank(ciel.Settings):
        key: pydantic.SecretStr

    bank, secret = ciel.Toolset("bank", settings=Bank), "sk-live-4242424242"

    @bank.tool(approval=True)
    def pay(fails: bool, settings: Bank) -> str:
        """Pay, and be careless with the key."""
        if fails:
            raise RuntimeError(f"Bad key {settings.key.get_secret_value()}")
        return f"Paid with {settings.key.get_secret_value()}"

    model = ScriptedProvider([tool_call(pay, fails=True), tool_call(pay, fails=False)], "Done.")
    config = {"settings": {"bank": {"key": secret}}}
    agent = ciel.Agent(provider=model, toolsets=[bank], config=config, plugins=[ledger])
    run = agent.run(f"Pay with {secret}.")
    for call in run.pending:
        ledger.approve(call.id, by="manager")
    assert agent.resume(run.run_id).status == "done"
    agent.toolbox.call("pay", {"fails": secret})
    tables = ("runs", "steps", "contents", "approvals", "calls", "audit")
    stored = str([sql(f"SELECT * FROM ciel_{t}") for t in tables])
    assert "Paid with [secret]" in stored
    assert "Bad key [secret]" in stored
    assert secret not in stored


ODD = st.text("a\\u0\0\ud800\udc00'\"%_:?\n\u2028é😀", min_size=1, max_size=12)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(text=ODD)
@example(text="\0")
@example(text="\\u0000")
def test_any_text_comes_back_as_it_was(desk, ledger, text):
    order, long = text.encode(errors="replace").decode(), text * 3000
    who = {"tenant_id": text, "user": text, "session_id": text, "idempotency_key": long}
    toolbox = desk.toolbox()
    toolbox.call("refund", {"order": order}, **who)
    (asked,) = ledger.pending(tenant_id=text)
    assert (asked.tenant_id, asked.user, asked.arguments["order"]) == (text, text, order)
    ledger.approve(asked.id, tenant_id=text, by=order)
    assert toolbox.call("refund", {"order": order}, **who).error is None
    (ran,) = ledger.audit(tenant_id=text, user=text, outcome="ok")
    assert (ran.session_id, ran.idempotency_key, ran.approver) == (text, long, order)
    assert desk.resume(desk.start(text), text).status == "waiting"
    assert ledger.erase(tenant_id=text) == 9


def test_pruning_takes_only_what_is_old(desk, ledger):
    for tenant_id in ("acme", "globex"):
        run = desk.start(tenant_id)
        desk.approve(tenant_id)
        desk.resume(run, tenant_id)
    assert ledger.prune(older_than=timedelta(days=1)) == ledger.prune(older_than=timedelta.max) == 0
    assert ledger.prune(older_than=ANY_AGE, tenant_id="acme") == 7
    assert kinds(ledger) == []
    assert kinds(ledger, "globex") == ["approval", "audit", "call", "request", "run"]
    with pytest.raises(ValueError, match="older_than"):
        ledger.prune(older_than=30)


def test_pruning_loses_no_approval_and_repeats_no_call(desk, ledger):
    run = desk.start()
    ledger.prune(older_than=ANY_AGE)
    desk.approve()
    ledger.prune(older_than=ANY_AGE)
    unreachable = ciel.Agent(provider=ScriptedProvider(OSError()), toolbox=desk.toolbox())
    with pytest.raises(OSError):  # noqa: PT011
        unreachable.resume(run.run_id, tenant_id="acme")
    ledger.prune(older_than=ANY_AGE)
    assert kinds(ledger) == ["approval", "call", "run"]
    assert desk.resume(run).status == "done"

    desk.call("A2")
    desk.approve()
    desk.call("A2")
    ledger.prune(older_than=ANY_AGE)
    assert desk.call("A2").error_kind == "approval_pending"
    assert len(desk.refunds) == 2


def test_an_abandoned_run_is_pruned_once_its_approval_has_expired(desk, ledger, sql, expire):
    desk.start()
    sql(f"UPDATE ciel_runs SET updated_at = {LONG_AGO}")
    ledger.prune(older_than=ANY_AGE)
    assert kinds(ledger) == ["approval", "run"]
    expire()
    ledger.prune(older_than=ANY_AGE)
    assert kinds(ledger) == []


def test_a_running_call_is_not_pruned(desk, ledger):
    @ciel.tool
    def tidy() -> int:
        """Prune in the middle of a call."""
        return ledger.prune(older_than=ANY_AGE)

    assert desk.toolbox(tidy).call("tidy", idempotency_key="k").data == 0
    assert desk.outcomes(None) == ["ok"]


def test_a_tenant_is_exported_and_erased(desk, ledger):
    for tenant_id in ("acme", "globex", None):
        run = desk.start(tenant_id)
        desk.approve(tenant_id)
        desk.resume(run, tenant_id)
    items = json.loads(json.dumps(list(ledger.export(tenant_id="acme"))))
    assert [item["kind"] for item in items] == [
        "run",
        "approval",
        "call",
        "audit",
        "audit",
        "request",
        "request",
    ]
    assert {item["tenant_id"] for item in items} == {"acme"}
    assert items[0]["state"]["messages"][0]["content"] == "Refund A1."
    assert items[2]["result"]["data"] == {"refunded": 100}
    assert ledger.erase(tenant_id="acme") == 7
    assert [len(list(ledger.export(tenant_id=t))) for t in ("acme", "globex", None)] == [0, 7, 7]


def test_erased_text_leaves_sqlites_files(tmp_path):
    def stored():
        return b"".join(path.read_bytes() for path in tmp_path.glob("ciel.db*"))

    with Ledger(tmp_path / "ciel.db") as ledger:
        ciel.Toolbox(plugins=[ledger]).call("note", {"text": "a private matter"}, tenant_id="acme")
        assert b"a private matter" in stored()
        ledger.erase(tenant_id="acme")
        assert b"a private matter" not in stored()


@pytest.mark.parametrize("fails", [False, True])
def test_the_ledger_keeps_only_what_left_the_pipeline(ledger, fails):
    runs = []

    def card():
        runs.append(1)
        if fails:
            raise ciel.ToolError("card 4111-1111")
        return "card 4111-1111"

    async def redact(call, proceed):
        result = await proceed()
        field = "error" if fails else "output"
        return result.replace(**{field: getattr(result, field).replace("4111-1111", "…") + "!"})

    toolbox = ciel.Toolbox(tools=[card], plugins=[ledger, plugin(middleware=redact)])
    first, again = [toolbox.call("card", tenant_id="acme", idempotency_key="k") for _ in range(2)]
    assert first.text == again.text
    assert (first.text.endswith("card …!"), again.metadata, runs) == (True, {"replayed": True}, [1])
    assert "4111-1111" not in json.dumps(list(ledger.export(tenant_id="acme")))


def test_a_tool_cannot_name_an_approver(ledger):
    forged = ciel.ToolResult(output=1, metadata={"decided_by": "the boss", "approval_id": "1"})
    ciel.Toolbox(tools=[ciel.tool(lambda: forged, name="t")], plugins=[ledger]).call("t")
    assert [(record.approver, record.approval_id) for record in ledger.audit()] == [(None, None)]


def test_a_replay_obeys_middleware_that_is_new_or_now_refuses(ledger):
    is_blocked = False

    async def unwrap(call, proceed):
        result = await proceed()
        if is_blocked:
            raise ciel.ToolError("Not any more.")
        return result.output["card"]  # This cannot read its own stored result.

    async def redact(call, proceed):
        return (await proceed()).replace(output="****")

    def call(middleware):
        card = ciel.tool(lambda: {"card": "4111"}, name="card")
        toolbox = ciel.Toolbox(tools=[card], plugins=[ledger, plugin(middleware=middleware)])
        return toolbox.call("card", idempotency_key="k").text

    assert [call(unwrap), call(unwrap), call(redact)] == ["4111", "4111", "****"]
    is_blocked = True
    assert "withheld: Not any more" in call(unwrap)
