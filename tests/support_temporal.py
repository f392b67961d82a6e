"""A real Temporal server, worker processes, and the shop whose agent they serve.

The shop's model is a test double that reads its plan from the prompt: a JSON list of turns, each
a list of `[tool, arguments]`. Its tools note every effect in `effects.log`, with no guard against
doing so twice.
"""

import asyncio
import contextlib
import functools
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pydantic
import temporalio.client

import ciel
import support_waiting
from ciel.providers import AuthenticationError, ChatProvider, UnavailableError
from ciel.testing import ScriptedProvider, tool_call
from support import program

TENANTS = ("acme", "globex", "initech", "Ünïcode & Co")
SECRET = "sk-shop-4f9a1c77e0b2"
PATIENCE = 120
until = functools.partial(support_waiting.until, seconds=PATIENCE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


async def workflow_of(address, run_id, execution=None):
    connection = await temporalio.client.Client.connect(address)
    return connection.get_workflow_handle(f"ciel-{run_id}", run_id=execution)


async def histories(address, run_id):
    """The history of each execution of a workflow, the latest first."""
    execution = None
    while execution != "":
        handle = await workflow_of(address, run_id, execution)
        yield (history := await handle.fetch_history())
        started = history.events[0].workflow_execution_started_event_attributes
        execution = started.continued_execution_run_id


async def events_of(address, run_id, kind):
    """The attributes of a workflow's events of one kind, such as "timer_started", oldest first."""
    name, parts = f"{kind}_event_attributes", [each async for each in histories(address, run_id)]
    events = [event for history in reversed(parts) for event in history.events]
    return [getattr(event, name) for event in events if event.HasField(name)]


async def history_bytes(address, run_id):
    parts = [each async for each in histories(address, run_id)]
    return b"".join(event.SerializeToString() for part in parts for event in part.events)


async def until_paused(address, run_id, times=1):
    """Wait until a workflow has paused that many times, and return each pause's seconds."""
    while len(timers := await events_of(address, run_id, "timer_started")) < times:
        await asyncio.sleep(0.1)
    return [timer.start_to_fire_timeout.ToTimedelta().total_seconds() for timer in timers]


@contextlib.contextmanager
def server(*dynamic_config):
    """Run the development server, and give its address."""
    port = free_port()
    command = [program("temporal"), "server", "start-dev", "--headless", "--log-level", "never"]
    command += ["--ip", "127.0.0.1", "--port", str(port)]
    command += [f"--dynamic-config-value={value}" for value in dynamic_config]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert any(str(port) in line for line in process.stdout), "the server did not start"
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


class Bank(ciel.Settings):
    api_key: pydantic.SecretStr


class Planner(ChatProvider):
    def __init__(self, folder):
        self._folder = folder
        self.requests = []

    async def complete(self, request):
        self.requests.append(request)
        last = max(n for n, message in enumerate(request.messages) if message.role == "user")
        prompt, since = request.messages[last], request.messages[last:]
        if (self._folder / "bad-key").exists():
            raise AuthenticationError(f"The vendor refuses the key for {prompt.content}.")
        if (self._folder / "outage").exists():
            raise UnavailableError("The vendor is down.")
        if (self._folder / "bug").exists():
            raise RuntimeError(SECRET)
        plan = [] if "from_ciel" in prompt.extra else json.loads(prompt.content)
        turn = sum(m.role == "assistant" for m in since)
        if turn < len(plan):
            reply = [tool_call(name, **arguments) for name, arguments in plan[turn]]
        else:
            reply = " | ".join(m.content[:200] for m in since if m.role == "tool") or "Hello."
        return await ScriptedProvider(reply).complete(request)


def plan(*turns):
    """A prompt for the shop's model. A turn is one `(tool, arguments)` or a list of them."""
    return json.dumps([turn if isinstance(turn, list) else [turn] for turn in turns])


def agent_in(folder):
    """The shop's agent, on the `ciel.toml` of a folder."""
    bank, yard = ciel.Toolset("bank", settings=Bank), ciel.Toolset("yard")

    def note(what, order, ctx):
        effect = {"what": what, "order": order, "tenant": ctx.tenant_id, "pid": os.getpid()}
        with open(folder / "effects.log", "a") as log:
            log.write(json.dumps(effect | {"key": ctx.idempotency_key}) + "\n")

    async def at_gate(gate):
        while gate and not (folder / gate).exists():
            await asyncio.sleep(0.05)

    async def hang_if_doomed():
        await at_gate("never" if (folder / f"doomed-{os.getpid()}").exists() else "")

    @bank.tool(timeout=4)
    async def charge(order: str, ctx: ciel.Context) -> str:
        """Take the money."""
        note("charge", order, ctx)
        await hang_if_doomed()
        return f"charged {order}"

    @bank.tool(approval=True)
    def refund(order: str, ctx: ciel.Context, settings: Bank) -> str:
        """Give the money back."""
        note("refund", order, ctx)
        return f"refunded {order} with {settings.api_key.get_secret_value()}"

    @bank.tool(read_only=True, timeout=4)
    async def look(order: str, ctx: ciel.Context) -> str:
        """Look an order up."""
        note("look", order, ctx)
        await hang_if_doomed()
        return f"found {order}"

    @bank.tool
    def statement(text: str, times: int, ctx: ciel.Context) -> str:
        """Print a long statement."""
        note("statement", text[:10], ctx)
        return text * times

    @bank.tool
    async def transfer(order: str, ctx: ciel.Context, gate: str = "") -> str:
        """Move money, slowly."""
        note("transfer", order, ctx)
        while (folder / "frozen").exists():
            time.sleep(0.05)  # This blocks the event loop, and so the worker's heartbeats.
        try:
            await at_gate(gate)
        except asyncio.CancelledError:
            note("stopped", order, ctx)
            raise
        return f"transferred {order}"

    @bank.tool(idempotent=True)
    async def exchange(old: list[str], new: str, ctx: ciel.Context) -> str:
        """Charge for a new order, and refund old ones."""
        charged = await ctx.acall("charge", {"order": new})
        refunds = await asyncio.gather(*(ctx.acall("refund", {"order": order}) for order in old))
        return " ".join(result.error_kind or "ok" for result in [charged, *refunds])

    @yard.tool(name="yard.ship")
    def ship(order: str, ctx: ciel.Context) -> str:
        """Send the goods."""
        note("ship", order, ctx)
        return f"shipped {order}"

    return ciel.Agent(
        provider=Planner(folder),
        toolsets=[bank, yard],
        config=folder / "ciel.toml",
        model_retries=0,
    )


class Shop:
    """A folder with a config, and the worker processes that were started in it."""

    def __init__(self, folder, address, *, url="sqlite:///ciel.db", ttl="7d", **temporal):
        self.folder, self.address, self._processes = folder, address, []
        table = {"address": address, "task_queue": folder.name} | temporal
        lines = ["[ledger]", f'url = "{url}"', f'approval_ttl = "{ttl}"']
        lines += ["[settings.bank]", f'api_key = "{SECRET}"']
        lines += [f'[tenants."{tenant}"]' for tenant in TENANTS]
        lines += ["[temporal]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
        (folder / "ciel.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")
        (folder / "app.py").write_text(
            "import pathlib, support_temporal\n"
            "agent = support_temporal.agent_in(pathlib.Path.cwd())\n"
        )
        self.agent = agent_in(folder)
        self.ledger = self.agent.toolbox.plugins.ask_one("ciel_run_store")

    def spawn(self, *options):
        """Start `ciel worker`, and give its process. `process.log` is the file of its output."""
        log = self.folder / f"worker-{len(self._processes)}.log"
        variables = {
            "PYTHONPATH": str(Path(__file__).parent),
            "PYTHONDONTWRITEBYTECODE": "",  # Compiling the libraries is most of a worker's start.
            "PYTHONPYCACHEPREFIX": str(self.folder.parent / "bytecode"),
        }
        with open(log, "w") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "ciel_cli", "worker", *(options or ["--agent=app:agent"])],
                cwd=self.folder,
                env=os.environ | variables,
                stdout=output,
                stderr=output,
            )
        process.log = log
        self._processes.append(process)
        return process

    def await_workers(self):
        for process in self._processes:
            until(lambda p=process: "Serving" in p.log.read_text() or p.poll() is not None)
            assert "Serving" in process.log.read_text(), process.log.read_text()

    def effects(self, what=None):
        log = self.folder / "effects.log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [effect for effect in map(json.loads, lines) if what in (None, effect["what"])]

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()
        self.agent.close()
