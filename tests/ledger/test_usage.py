"""Recording model requests, pricing them, and limits."""

import asyncio
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

import ciel
from ciel.providers import ChatProvider, UnavailableError
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, Usage
from ciel.testing import ScriptedProvider, tool_call

PRICES = {"house": {"input_mtok": 0, "output_mtok": 1000}}  # A tenth of a cent for each token.


class Model(ChatProvider):
    """Uses all the output tokens that it may, or else 10."""

    model = "house"

    def __init__(self, pause=0):
        self.requests, self.pause = [], pause

    async def complete(self, request):
        self.requests.append(request)
        await asyncio.sleep(self.pause)
        usage = Usage(input_tokens=1, output_tokens=request.options.get("max_tokens", 10))
        return ChatResponse(ChatChoice(ChatMessage("assistant", "Hi.")), usage=usage)


def agent_of(ledger, limits, model=None, max_tokens=100, **config):
    return ciel.Agent(
        provider=model or Model(),
        options={"max_tokens": max_tokens} if max_tokens else {},
        plugins=[ledger],
        config={"limits": limits, "prices": PRICES, **config},
    )


def allowed(agent, most=20, **who):
    for count in range(most):
        try:
            agent.run("Hi", **{"tenant_id": "acme"} | who)
        except ciel.LimitExceeded:
            return count
    return most


def test_each_request_is_recorded_and_priced(ledger):
    usage = Usage(
        input_tokens=1000,
        cached_tokens=600,
        cache_write_tokens=100,
        output_tokens=50,
        reasoning_tokens=20,
    )

    def reply(model):
        return ChatResponse(ChatChoice(ChatMessage("assistant", "Hi.")), usage=usage, model=model)

    model = ScriptedProvider(
        reply("claude-sonnet-4-5"), UnavailableError("x", retry_after=0), reply("nobody-knows")
    )
    agent = ciel.Agent(provider=model, plugins=[ledger])
    priced, unpriced = (agent.run("Hi", tenant_id="acme", user=user) for user in ("ana", "bo"))
    # $3 for a million fresh tokens, $0.30 for read ones, $3.75 for written ones and $15 for output.
    assert (priced.usage.cost, unpriced.usage.cost) == (Decimal("0.002205"), None)
    assert agent.resume(priced.run_id, tenant_id="acme").usage.to_dict() == priced.usage.to_dict()
    last, failed, first = ledger.requests(tenant_id="acme")
    assert (first.user, first.model, first.usage.to_dict()) == (
        "ana",
        "claude-sonnet-4-5",
        priced.usage.to_dict(),
    )
    assert (failed.error, failed.usage.total_tokens, last.run_id) == (
        "UnavailableError",
        0,
        unpriced.run_id,
    )
    (day,) = ledger.usage(tenant_id="acme", by="day", since=first.at.date())
    assert (day.requests, day.unpriced_requests, day.reasoning_tokens, day.cost) == (
        3,
        1,
        40,
        priced.usage.cost,
    )
    assert [(t.user, t.cost) for t in ledger.usage(tenant_id="acme", by="user")] == [
        ("ana", day.cost),
        ("bo", None),
    ]
    assert ledger.usage(tenant_id="acme", until=first.at)[0].requests == 0
    assert ledger.usage(tenant_id="globex", by="model") == []


@pytest.mark.parametrize(
    "limit",
    [
        {"usd_per_day": 0.35},
        {"usd_per_month": 0.35},
        {"tokens_per_day": 350},
        {"requests_per_minute": 3},
    ],
)
def test_a_limit_holds_for_its_tenant_or_user_alone(ledger, limit):
    agent = agent_of(ledger, limit)
    assert [allowed(agent), allowed(agent, user="bo"), allowed(agent, tenant_id="globex")] == [
        3,
        0,
        3,
    ]
    ledger.erase(tenant_id="acme", user=None)
    ledger.prune(older_than=timedelta(0))
    assert "requests_per_minute" in limit or allowed(agent) == 0
    agent = agent_of(ledger, {"per_user": limit})
    assert [allowed(agent, user=user) for user in ("cy", "di", "cy")] == [3, 3, 0]


def test_a_tenants_limits_lie_over_the_common_ones(ledger):
    tenants = {
        "acme": {"limits": {"usd_per_day": 0.5}},
        "globex": {"limits": {"tokens_per_day": 999}},
    }
    agent = agent_of(ledger, {"usd_per_day": 0.1}, tenants=tenants)
    assert [allowed(agent), allowed(agent, tenant_id="globex")] == [5, 1]
    assert agent.toolbox.limits(tenant_id="acme").usd_per_day == Decimal("0.5")


def test_a_refused_run_says_when_to_resume_it(ledger, sql):
    agent = agent_of(ledger, {"usd_per_day": 0.1})
    agent.run("Hi")
    with pytest.raises(ciel.LimitExceeded, match=r"tenant's limit of \$0.1 a day") as refusal:
        agent.run("Again")
    then = datetime.now(UTC) + timedelta(seconds=refusal.value.retry_after)
    assert (then.hour, then.minute) == (0, 0)
    sql("UPDATE ciel_totals SET day = '2000-01-01'")
    assert agent.resume(refusal.value.run.run_id).status == "done"


@pytest.mark.parametrize("unset", [None, -1])
def test_a_reply_is_bounded_by_what_is_left(ledger, unset):
    model = Model()
    assert allowed(agent_of(ledger, {"usd_per_day": 10.6}, model, max_tokens=unset)) == 3
    assert [request.options["max_tokens"] for request in model.requests] == [8192, 2048, 256]


@pytest.mark.anyio
async def test_requests_at_once_never_pass_a_budget(ledger):
    agent = agent_of(ledger, {"usd_per_day": 1}, Model(pause=0.05))
    runs = await asyncio.gather(*[agent.arun("Hi") for _ in range(24)], return_exceptions=True)
    assert sum(not isinstance(run, ciel.LimitExceeded) for run in runs) == 10
    assert ledger.usage()[0].cost == 1


@pytest.mark.anyio
async def test_a_request_that_is_left_or_reports_nothing_still_counts(ledger):
    model = Model(pause=60)
    run = asyncio.create_task(agent_of(ledger, {"tokens_per_day": 9999}, model).arun("word " * 70))
    while not model.requests:
        await asyncio.sleep(0.01)
    run.cancel()
    await asyncio.wait([run])
    await agent_of(ledger, {"tokens_per_day": 9999}, ScriptedProvider("Hi.")).arun("word " * 70)
    assert [100 <= each.usage.input_tokens < 120 for each in await ledger.arequests()] == [True] * 2


def test_limits_fail_closed(ledger):
    model = ScriptedProvider("Never.")
    with pytest.raises(ciel.LimitExceeded, match=r"has no price.*\[prices") as refusal:
        agent_of(ledger, {"per_user": {"usd_per_month": 5}}, model).run("Hi")
    assert refusal.value.retry_after is None
    with pytest.raises(ciel.ConfigError, match="ledger"):
        ciel.Toolbox(config={"tenants": {"acme": {"limits": {"calls_per_minute": 1}}}})

    class Source:
        @ciel.hookimpl
        def ciel_tenant_source(self):
            return lambda tenant_id: {"limits": {"tokens_per_day": 5, "calls_per_minute": 1}}

    agent = ciel.Agent(provider=model, tools=[ciel.tool(lambda: 1, name="one")], plugins=[Source()])
    with pytest.raises(ciel.ConfigError, match="ledger"):
        agent.run("Hi", tenant_id="acme")
    with pytest.raises(ciel.ConfigError, match="ledger"):
        agent.toolbox.call("one", tenant_id="acme")
    assert model.requests == []


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"limits": {"usd_per_day": "5"}}, "limits.usd_per_day: expected dollars"),
        ({"limits": {"usd_per_day": float("nan")}}, "expected dollars"),
        ({"limits": {"per_user": {"token_per_day": 1}}}, "Did you mean 'tokens_per_day'"),
        ({"tenants": {"a": {"limits": {"calls_per_tenant": 999}}}}, "unknown key"),
        ({"prices": {"m": {"input_mtok": 1}}}, "output_mtok is missing"),
        ({"prices": {"gpt-4": {"1": {"input_mtok": 1}}}}, "Quote a name"),
    ],
)
def test_a_mistake_in_limits_or_prices_is_named(config, message):
    with pytest.raises(ciel.ConfigError, match=message):
        ciel.Toolbox(config=config)


def test_calls_past_the_rate_are_busy_and_lose_no_approval(desk, ledger, sql):
    config = {"limits": {"calls_per_minute": 1}}
    run = desk.start(config=config)
    desk.approve()
    first, replay, second = (desk.call(key=key, approval=False, config=config) for key in "aab")
    assert (first.error, replay.error, second.error_kind) == (None, None, "busy")
    assert 0 < second.metadata["retry_after"] <= 60
    assert desk.resume(run, config=config).status == "waiting"
    sql("DELETE FROM ciel_rates")
    assert (desk.resume(run, config=config).status, len(desk.refunds)) == ("done", 2)


def test_a_tenant_has_its_own_calls_per_reply_without_a_ledger():
    config = {"tenants": {"acme": {"limits": {"calls_per_reply": 1}}}}
    model = ScriptedProvider([tool_call("one")] * 2, "Ok.")
    agent = ciel.Agent(provider=model, tools=[ciel.tool(lambda: 1, name="one")], config=config)
    assert [r.error_kind for r in agent.run("Go", tenant_id="acme").tool_results] == [None, "busy"]


SPENDER = """
import asyncio, sys
from ciel_ledger import Ledger
from ledger.test_usage import Model, agent_of

async def main(url, count, pause):
    agent = agent_of(Ledger(url), {"usd_per_day": 1}, Model(float(pause)))
    await agent.toolbox.plugins.ask_one("ciel_run_store").apending()
    print("ready", flush=True)
    sys.stdin.readline()
    await asyncio.gather(*[agent.arun("Hi") for _ in range(int(count))], return_exceptions=True)

asyncio.run(main(*sys.argv[1:]))
"""


def spenders(request, count, *arguments):
    command = [sys.executable, "-c", SPENDER, *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    started = [
        subprocess.Popen(command, cwd=request.path.parents[1], **pipes) for _ in range(count)
    ]
    for process in started:
        request.addfinalizer(process.kill)
        assert process.stdout.readline() == b"ready\n"
    for process in started:
        process.stdin.close()
    return started


@pytest.mark.slow
def test_64_requests_from_4_processes_never_pass_a_budget(request, url, ledger):
    assert [process.wait(60) for process in spenders(request, 4, url, 16, 0.2)] == [0] * 4
    assert (ledger.usage()[0].cost, len(ledger.runs(status="done"))) == (1, 10)


@pytest.mark.slow
def test_a_reservation_lasts_as_long_as_its_process(request, url, ledger, sql):
    (process,) = spenders(request, 1, url, 10, 600)
    leases = "SELECT alive_until FROM ciel_requests ORDER BY id"
    while len(first := sql(leases)) < 10:
        time.sleep(0.05)
    while sql(leases) == first:  # They are renewed.
        time.sleep(0.05)
    agent = agent_of(ledger, {"usd_per_day": 1})
    with pytest.raises(ciel.LimitExceeded, match="under way") as refusal:
        agent.run("Hi")
    process.send_signal(signal.SIGKILL)
    process.wait()
    time.sleep(refusal.value.retry_after + 0.1)
    assert allowed(agent, tenant_id=None) == 10
