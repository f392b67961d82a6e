"""`open_deps=` gives each run a value that is open for as long as its tools can use it."""

import asyncio
import contextlib
import contextvars
import threading

import pytest

import ciel
from ciel.runtime import advance
from ciel.testing import ScriptedProvider, tool_call
from support_waiting import auntil, until


@ciel.tool(available=lambda ctx: ctx.deps is not None)
def use(ctx: ciel.Context) -> str:
    """Use the session."""
    return ctx.deps


def opener(log, form="generator"):
    def generator(caller):
        log.append("open")
        yield f"session of {caller.user}"
        log.append("close")

    manager = contextlib.contextmanager(generator)

    async def async_generator(caller):
        with manager(caller) as value:
            yield value

    async def coroutine(caller):
        return manager(caller)

    return {"generator": generator, "async": async_generator, "coroutine": coroutine}[form]


@pytest.mark.parametrize("form", ["generator", "async", "coroutine"])
def test_it_is_open_for_one_run(form):
    log, model = [], ScriptedProvider(tool_call(use), "Done.")
    agent = ciel.Agent(provider=model, tools=[use], open_deps=opener(log, form))
    assert agent.run("Go.", user="ana").tool_results[0].text == "session of ana"
    assert log == ["open", "close"]
    assert [tool.name for tool in agent.tools()] == ["use"]


@pytest.mark.anyio
async def test_a_worker_opens_it_for_each_step():
    log, model = [], ScriptedProvider(tool_call(use))
    steps = ciel.Agent(provider=model, tools=[use], open_deps=opener(log)).steps
    state = await steps.start("Go.", user="ana")
    state = advance(state, await steps.ask(state))
    assert (await steps.call(state, [0]))[0].text == "session of ana"
    assert log == ["open", "close"] * 3


@pytest.mark.anyio
@pytest.mark.parametrize("ending", ["timeout", "cancel", "timeout in a sub-agent"])
async def test_it_closes_only_when_an_overdue_thread_has_ended(ending):
    log, may_end = [], threading.Event()

    @ciel.tool(timeout=30 if ending == "cancel" else 0.2)
    def transfer() -> None:
        """Move money."""
        log.append("debit")
        may_end.wait(30)
        log.append("credit")

    helper = ciel.Agent(allowed_tools=["transfer"]).as_tool(name="helper", description="Helps.")
    replies = [tool_call(transfer), "Done."]
    if "sub-agent" in ending:
        replies = [tool_call("helper", prompt="Go."), *replies, "Done."]
    model = ScriptedProvider(*replies)
    agent = ciel.Agent(provider=model, tools=[transfer, helper], open_deps=opener(log))
    run = asyncio.create_task(agent.arun("Go."))
    await auntil(lambda: "debit" in log)
    if ending == "cancel":
        run.cancel()
    await asyncio.wait([run])
    await asyncio.sleep(0.1)
    may_end.set()
    await auntil(lambda: len(log) == 4)
    assert log == ["open", "debit", "credit", "close"]


def test_it_stays_open_for_a_thread_that_outlives_the_event_loop():
    log, may_end = [], threading.Event()

    @ciel.tool(timeout=0.2)
    def transfer() -> None:
        """Move money."""
        may_end.wait(30)
        log.append("credit")

    model = ScriptedProvider(tool_call(transfer), "Done.")
    asyncio.run(ciel.Agent(provider=model, tools=[transfer], open_deps=opener(log)).arun("Go."))
    may_end.set()
    until(lambda: len(log) == 3)
    assert log == ["open", "credit", "close"]


def test_a_sync_generator_opens_and_closes_in_one_context(caplog):
    current = contextvars.ContextVar("current")

    def connect(caller):
        with contextlib.ExitStack() as stack:
            stack.callback(current.reset, current.set("session"))
            yield "session"

    assert ciel.Agent(provider=ScriptedProvider("Hi."), open_deps=connect).run("Go.").text == "Hi."
    assert caplog.text == ""


def test_a_failed_run_closes_it_without_a_rollback():
    log, model = [], ScriptedProvider(ciel.providers.AuthenticationError("Wrong key."))
    with pytest.raises(ciel.providers.AuthenticationError):
        ciel.Agent(provider=model, open_deps=opener(log)).run("Go.")
    assert log == ["open", "close"]


def test_a_failure_to_open_raises_and_a_failure_to_close_is_logged(caplog):
    def connect(caller):
        if caller.user == "ana":
            raise ConnectionError("It is down.")
        yield "session"
        raise ConnectionError("It broke off.")

    agent = ciel.Agent(provider=ScriptedProvider("Hi."), open_deps=connect)
    with pytest.raises(ConnectionError, match="It is down"):
        agent.run("Go.", user="ana")
    assert agent.run("Go.", user="bob").text == "Hi."
    assert "It broke off." in caplog.text


def test_a_value_that_opens_too_late_is_still_closed(monkeypatch):
    monkeypatch.setattr("ciel._agent.deps.OPEN_SECONDS", 0.1)
    log, may_open = [], threading.Event()

    def connect(caller):
        may_open.wait(30)
        yield from opener(log)(caller)

    with pytest.raises(TimeoutError, match="open_deps= has not returned"):
        ciel.Agent(provider=ScriptedProvider(), open_deps=connect).run("Go.")
    may_open.set()
    assert until(lambda: log == ["open", "close"])


def test_it_must_be_a_function():
    with pytest.raises(TypeError, match="is a function"):
        ciel.Agent(provider=ScriptedProvider(), open_deps="session")
