"""Many tenants and users call tools that nest, hang, raise, flood and get cancelled. Linux only.

python benchmarks/soak.py                                # 10,000 tenants, 1,000,000 calls
python benchmarks/soak.py --tenants 500 --calls 50000

64 callers share one toolbox. Half of the calls go round all tenants, and half crowd on twenty. Each
tenant has its own settings, secret and resources, and three users with different roles. About one
call in 1,000 first invalidates its tenant. The script fails unless all of this holds:

- An observer sees exactly one result for each call, of a kind that fits, and the caller gets that
  one.
- No result names another tenant, no caller reaches a tool or a resource that is not theirs, and no
  result or log record holds a secret.
- Usage in the second half stays within a tenth of the first half's peak, or within 5 MiB, or within
  64 threads, descriptors or tasks.
- Once the toolbox is closed, no resource, descriptor or task is left.
"""

import argparse
import asyncio
import gc
import itertools
import logging
import os
import random
import re
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, NamedTuple

import pydantic

import ciel

ROUNDS = 10
CALLERS = 64
RESULT_CHARS = 40_000
DEADLINE = 0.1
LONGEST_CALL = 120
ROLES = {"user-0": [], "user-1": ["staff"], "user-2": ["manager"]}
open_connections = set()


class AccountSettings(ciel.Settings):
    owner: str
    key: pydantic.SecretStr


def connect(settings: AccountSettings):
    """A resource that holds a real descriptor, so that a leak shows."""
    with open(os.devnull, "rb") as file:
        open_connections.add(file)
        try:
            yield settings.owner
        finally:
            open_connections.discard(file)


async def aconnect(settings: AccountSettings):
    for owner in connect(settings):
        yield owner


account = ciel.Toolset("account", settings=AccountSettings)
premium = ciel.Toolset("premium")


def signature(settings):
    return f"{settings.owner} {settings.key.get_secret_value()}"


@account.tool
async def whoami(settings: AccountSettings, ctx: ciel.Context) -> str:
    """Say whose call and whose settings these are."""
    return f"{ctx.tenant_id} {signature(settings)}"


@account.tool
def whoami_plain(settings: AccountSettings, ctx: ciel.Context) -> str:
    """Say the same from a thread."""
    return f"{ctx.tenant_id} {signature(settings)}"


@account.tool
async def query(owner: Annotated[str, ciel.Resource(aconnect)], settings: AccountSettings) -> str:
    """Say whose connection this is."""
    await asyncio.sleep(0)
    return f"{owner} {signature(settings)}"


@account.tool
def query_plain(owner: Annotated[str, ciel.Resource(connect)], settings: AccountSettings) -> str:
    """Say the same from a thread."""
    return f"{owner} {signature(settings)}"


@account.tool
async def crash(settings: AccountSettings) -> str:
    """Raise, with the secret in the message."""
    raise RuntimeError(signature(settings))


@account.tool
def crash_plain(settings: AccountSettings) -> str:
    """Try to end the process."""
    raise SystemExit(signature(settings))


@account.tool
async def flood(settings: AccountSettings) -> str:
    """Return several times the cap."""
    return f"{signature(settings)} {'x' * 200} " * 1000


@account.tool
def flood_plain(settings: AccountSettings):
    """Return an iterator without end."""
    return itertools.repeat(f"{signature(settings)} ")


@account.tool(timeout=DEADLINE)
async def hang(owner: Annotated[str, ciel.Resource(aconnect)]) -> None:
    """Wait for ever, holding a connection."""
    await asyncio.Event().wait()


@account.tool(timeout=DEADLINE)
def hang_plain(owner: Annotated[str, ciel.Resource(connect)]) -> None:
    """Block a thread long past the deadline."""
    time.sleep(1)


@account.tool(timeout=DEADLINE)
async def hang_stubbornly() -> None:
    """Swallow the cancellation and go on."""
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.sleep(1)


@account.tool(roles=["manager"])
async def payroll(settings: AccountSettings, ctx: ciel.Context) -> str:
    """Exist for managers only."""
    return f"{ctx.tenant_id} {signature(settings)}"


def sign_in(settings: AccountSettings, ctx: ciel.Context):
    for owner in connect(settings):
        yield f"{owner} {ctx.user}"


@account.tool
async def mailbox(whose: Annotated[str, ciel.Resource(sign_in, per="user")]) -> str:
    """Say whose own connection this is. The config keeps it for staff and managers."""
    return whose


@account.tool
async def fan_out(ctx: ciel.Context) -> str:
    """Call four tools at once, of which one calls another and one needs a role."""
    results = await asyncio.gather(*map(ctx.acall, ["whoami", "crash", "payroll", "relay_plain"]))
    return " ".join(result.text for result in results)


@account.tool
def relay_plain(ctx: ciel.Context) -> str:
    """Call a tool from a thread."""
    return ctx.call("query").text


@account.tool(timeout=DEADLINE)
async def hang_nested(ctx: ciel.Context) -> None:
    """Pass the deadline while nested calls hang."""
    await asyncio.gather(ctx.acall("hang_stubbornly"), ctx.acall("hang"), asyncio.Event().wait())


@premium.tool
async def report(ctx: ciel.Context) -> str:
    """Exist for tenants with an even number only."""
    return f"{ctx.tenant_id}"


class Case(NamedTuple):
    tool: str
    weight: float
    kinds: set[str | None]
    arguments: str = "{}"
    is_cancelled: bool = False


# On a busy machine a deadline can pass before a thread starts, or a late tool can end in time.
LATE = {"timeout", "outcome_unknown", "busy", None}
STOPPED = {"cancelled", *LATE}
CASES = [
    Case("whoami", 37.5, {None}),
    Case("payroll", 4, {None, "unknown_tool"}),
    Case("mailbox", 2, {None, "unknown_tool"}),
    Case("fan_out", 3, {None}),
    Case("relay_plain", 2, {None}),
    Case("hang_nested", 0.5, {"timeout", "outcome_unknown"}),
    Case("fan_out", 0.5, STOPPED, is_cancelled=True),
    Case("relay_plain", 0.5, STOPPED, is_cancelled=True),
    Case("whoami_plain", 15, {None}),
    Case("query", 8, {None}),
    Case("query_plain", 2, {None}),
    Case("report", 10, {None, "unknown_tool"}),
    Case("whoami", 5, {"invalid_arguments"}, '{"cut": "o'),
    Case("crash", 3, {"failed"}),
    Case("crash_plain", 2, {"failed"}),
    Case("flood", 1, {None}),
    Case("flood_plain", 0.05, {None}),
    Case("hang", 0.5, {"timeout", "outcome_unknown"}),
    Case("hang_plain", 0.2, LATE),
    Case("hang_stubbornly", 0.2, LATE),
    Case("whoami_plain", 1, STOPPED, is_cancelled=True),
    Case("query", 0.5, STOPPED, is_cancelled=True),
    Case("query_plain", 0.5, STOPPED, is_cancelled=True),
    Case("hang", 1, STOPPED, is_cancelled=True),
    Case("hang_plain", 0.05, STOPPED, is_cancelled=True),
]


class Witness(logging.Handler):
    """Sees every result as an observer, and every log record as a handler."""

    def __init__(self):
        super().__init__()
        self.unclaimed = {}
        self.kinds = Counter()
        self.nested = 0
        self.faults = []

    @ciel.hookimpl
    def ciel_observer(self):
        return self.observe

    def observe(self, call, result):
        if call.parent:
            self.nested += 1
            callers = {(c.context.tenant_id, c.context.user) for c in (call, call.parent)}
            if len(callers) > 1 or call.context.roles != set(ROLES[call.context.user]):
                self.faults.append(f"{call} has another caller than its parent.")
            return
        self.kinds[result.error_kind or "ok"] += 1
        self.unclaimed.setdefault(result.id, []).append(result)

    def emit(self, record):
        message = self.format(record)
        if "sk-live" in message or not message.startswith("The tool 'crash"):
            self.faults.append(message)


def config_for(tenants):
    tables = {
        f"tenant-{number}": {
            "toolsets": [] if number % 2 else ["premium"],
            "settings": {"account": {"owner": f"tenant-{number}", "key": f"sk-live-{number}."}},
        }
        for number in range(tenants)
    }
    return {"tenants": tables, "roles": {"staff": ["mailbox"], "manager": ["mail*"]}}


async def make_call(toolbox, witness, case, number, call_id, chance):
    tenant_id, user = f"tenant-{number}", chance.choice(list(ROLES))
    caller = {"tenant_id": tenant_id, "user": user, "roles": ROLES[user]}
    call = toolbox.acall(case.tool, case.arguments, tool_call_id=call_id, **caller)
    if case.is_cancelled:
        task = asyncio.create_task(call)
        for _ in range(chance.randint(1, 6)):  # Catch it at each stage of its way.
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        returned = None if task.cancelled() else task.result()
        await asyncio.sleep(0)  # Observers may finish just after the caller has left.
    else:
        returned = await call

    results = witness.unclaimed.pop(call_id, [])
    assert len(results) == 1, (case, results)
    [result] = results
    assert returned in (result, None), (returned, result)
    assert result.error_kind in case.kinds, (case, result)
    assert len(result.text) <= RESULT_CHARS
    assert "sk-live" not in result.text, result
    if result.error_kind in (None, "failed") and not case.tool.startswith("hang"):
        # The space after an id tells a whole one from one that the cap has cut.
        assert set(re.findall(r"(tenant-\d+) ", f"{result.text} ")) == {tenant_id}, result
    if case.tool in ("payroll", "mailbox"):
        may_use = ROLES[user] == ["manager"] or (case.tool == "mailbox" and ROLES[user])
        assert (result.error is None) == bool(may_use), (user, result)
    if case.tool == "mailbox" and result.error is None:
        assert result.text == f"{tenant_id} {user}", result
    if case.tool == "fan_out" and result.error is None:
        assert ("no tool named" in result.text) == (ROLES[user] != ["manager"]), (user, result)
    if result.error_kind == "unknown_tool" and case.tool != "payroll" and user != "user-2":
        assert "payroll" not in result.text, result
    if case.tool == "report":
        assert (result.error_kind == "unknown_tool") == bool(number % 2), result


async def run_round(toolbox, witness, call_numbers, tenants, chance):
    weights = [case.weight for case in CASES]

    async def caller():
        for call_number in call_numbers:
            [case] = chance.choices(CASES, weights)
            # Half of the calls go round all tenants. The rest crowd on twenty of them.
            number = (call_number // 2 if call_number % 2 else chance.randrange(20)) % tenants
            if chance.random() < 0.001:
                toolbox.invalidate(f"tenant-{number}")
            async with asyncio.timeout(LONGEST_CALL):
                await make_call(toolbox, witness, case, number, f"call_{call_number}", chance)

    await asyncio.gather(*(caller() for _ in range(CALLERS)))


class Usage(NamedTuple):
    mebibytes: int
    objects: int
    threads: int
    descriptors: int
    tasks: int

    @classmethod
    def now(cls):
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return cls(
            pages * os.sysconf("SC_PAGE_SIZE") >> 20,
            len(gc.get_objects()),
            threading.active_count(),
            len(os.listdir("/proc/self/fd")),
            len(asyncio.all_tasks()),
        )


def check_level(samples):
    """The second half may pass the first half's peak by a tenth, or by the callers' own share."""
    slack = Usage(mebibytes=5, objects=0, threads=CALLERS, descriptors=CALLERS, tasks=CALLERS)
    for name, values, room in zip(Usage._fields, zip(*samples, strict=True), slack, strict=True):
        early, late = max(values[: ROUNDS // 2]), max(values[ROUNDS // 2 :])
        assert late <= early + max(early / 10, room), f"{name} did not level off: {values}"


async def soak(tenants, calls):
    witness, chance, samples = Witness(), random.Random(0), []
    logging.getLogger().addHandler(witness)
    registry = ciel.runtime.ToolRegistry()
    registry.register_toolset(premium, enabled=False)
    ciel.runtime.run_sync(asyncio.sleep(0))  # Ciel's own loop keeps its three descriptors.
    before, started = Usage.now(), time.perf_counter()
    print(*(f"{title:>11}" for title in ("calls", "seconds", *Usage._fields)))
    async with ciel.Toolbox(
        toolsets=[account], registry=registry, config=config_for(tenants), plugins=[witness]
    ) as toolbox:
        for done in range(ROUNDS):
            first, last = calls * done // ROUNDS, calls * (done + 1) // ROUNDS
            await run_round(toolbox, witness, iter(range(first, last)), tenants, chance)
            samples.append(Usage.now())
            row = (last, round(time.perf_counter() - started), *samples[-1])
            print(*(f"{value:>11,}" for value in row), flush=True)
    await asyncio.sleep(2)  # The tools that were left running end by then.
    after = Usage.now()
    print(", ".join(f"{count:,} {kind}" for kind, count in witness.kinds.most_common()))
    print(f"They made {witness.nested:,} nested calls.")

    assert witness.kinds.total() == calls
    assert not witness.unclaimed, "Some calls got a second result."
    assert not witness.faults, witness.faults[:3]
    assert not open_connections, f"{len(open_connections)} resources were never closed."
    assert (after.descriptors, after.tasks) == (before.descriptors, before.tasks), (before, after)
    check_level(samples)
    print("Each call got one result, nothing crossed tenants or users, and usage levelled off.")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tenants", type=int, default=10_000)
    parser.add_argument("--calls", type=int, default=1_000_000)
    options = parser.parse_args()
    if not 0 < options.tenants * 10 <= options.calls:
        parser.error("Give ten calls or more per tenant, so that all are seen in the first half.")
    asyncio.run(soak(options.tenants, options.calls))


if __name__ == "__main__":
    main()
