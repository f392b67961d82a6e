"""A support desk behind ciel-server, and the people who use it.

The desk's model is a test double that reads its plan from the prompt: a JSON list of replies, each
a list of `[tool, arguments]`. Any other prompt is echoed. Its tools note every effect in
`effects.log`, with no guard against doing so twice.
"""

import asyncio
import contextlib
import json
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx2
import pydantic
import uvicorn

import ciel
from ciel.providers import ChatProvider, UnavailableError
from ciel.runtime import ChatResponse, Usage
from ciel.testing import ScriptedProvider, tool_call
from support_waiting import until

PATIENCE = 60
SECRET = "db-password-4f9a1c77"
APPROVERS = {"refund": ["manager"], "note_*": ["self"], "export": ["clerk"]}


def plan(*replies):
    """A prompt for the desk's model. A reply is one `(tool, arguments)` or a list of them."""
    return json.dumps([reply if isinstance(reply, list) else [reply] for reply in replies])


def refund_of(cents=49, order="A1"):
    return ("refund", {"order": order, "cents": cents})


class Planner(ChatProvider):
    model = "desk"

    def __init__(self, folder):
        self._folder = folder
        self.requests = []

    async def complete(self, request):
        self.requests.append(request)
        written = [m for m in request.messages if m.role == "user" and "from_ciel" not in m.extra]
        prompt = written[-1]
        since = request.messages[max(i for i, m in enumerate(request.messages) if m is prompt) :]
        if (self._folder / "outage").exists():
            raise UnavailableError(f"The vendor is down, and says {SECRET}.")
        if prompt.content == "bug":
            raise RuntimeError(SECRET)
        replies = json.loads(prompt.content) if prompt.content.startswith("[[") else []
        turn = sum(message.role == "assistant" for message in since)
        if turn < len(replies):
            reply = ["On it.", *(tool_call(name, **given) for name, given in replies[turn])]
        elif replies or turn:
            reply = "Result: " + " | ".join(m.content for m in since if m.role == "tool")
        else:
            reply = f"You said: {prompt.content}"
        answer = await ScriptedProvider(reply).complete(request)
        usage = Usage(input_tokens=100, output_tokens=10)
        return ChatResponse(answer.choice, usage=usage, model=self.model)

    async def stream(self, request):
        if request.stream_reasoning and "think" in request.messages[-1].content:
            yield ciel.events.ReasoningDelta("Let me see.")
        async for piece in ScriptedProvider.stream(self, request):
            yield piece


def tools_in(folder):
    def note(what, ctx, **facts):
        caller = {"tenant": ctx.tenant_id, "user": ctx.user, "roles": sorted(ctx.roles)}
        effect = {"what": what, **caller, "deps": ctx.deps, "pid": os.getpid(), **facts}
        with open(folder / "effects.log", "a") as log:
            log.write(json.dumps(effect) + "\n")

    @ciel.tool(approval=True)
    async def refund(order: str, cents: pydantic.PositiveInt, ctx: ciel.Context) -> str:
        """Give money back."""
        note("refund", ctx, order=order, cents=cents)
        return f"refunded {cents}"

    @ciel.tool(approval=True)
    async def note_address(street: str, ctx: ciel.Context) -> str:
        """Change the caller's address."""
        note("address", ctx, street=street)
        return "noted"

    @ciel.tool(approval=True)
    async def charge(card: pydantic.SecretStr, cents: int, ctx: ciel.Context) -> str:
        """Take money from a card."""
        note("charge", ctx, card=card.get_secret_value(), cents=cents)
        return "charged"

    @ciel.tool(read_only=True)
    async def look(order: str) -> dict:
        """Look an order up."""
        return {"order": order, "state": "shipped"}

    @ciel.tool(idempotent=True)
    async def slow(gate: str, ctx: ciel.Context) -> str:
        """Work until a file of that name exists."""
        note("slow", ctx, gate=gate)
        ctx.progress(1, 2, "halfway")
        while not (folder / gate).exists():
            await asyncio.sleep(0.02)
        return "worked"

    @ciel.tool
    async def export() -> ciel.Deferred:
        """Begin a job whose result comes later."""
        return ciel.Deferred({"job": 7})

    @ciel.tool(idempotent=True)
    async def exchange(orders: list[str], ctx: ciel.Context) -> str:
        """Refund several orders."""
        calls = [ctx.acall("refund", {"order": order, "cents": 5}) for order in orders]
        return " ".join(result.error_kind or "ok" for result in await asyncio.gather(*calls))

    @ciel.tool
    async def crash() -> str:
        """Fail in a way that nobody has planned for."""
        raise RuntimeError(SECRET)

    @ciel.tool(read_only=True)
    async def draw() -> ciel.Media:
        """Draw a chart."""
        return ciel.Media(b"<svg onload='alert(1)'/>", "image/svg+xml")

    @ciel.tool(roles=["manager"])
    async def payroll() -> str:
        """Only managers have this."""
        return "paid"

    return [refund, note_address, charge, look, slow, export, exchange, crash, draw, payroll]


class Tokens:
    """A plugin for which the token `TENANT:USER:ROLE,ROLE` stands for just that caller."""

    @ciel.hookimpl
    def ciel_token_verifier(self):
        async def verify(token):
            if token.count(":") != 2:
                return None
            tenant, user, roles = token.split(":")
            return ciel.Caller(tenant, user=user or None, roles=filter(None, roles.split(",")))

        return verify


def agent_in(folder, *, server=(), tools=(), sets=(), plugins=(), open_deps=None, **config):
    """The desk's agent. Its ledger is in the folder, unless `ledger` says otherwise."""
    tables = {
        "ledger": {"url": f"sqlite:///{folder}/ciel.db"},
        "server": {"approvers": APPROVERS, "drain_seconds": 0, **dict(server)},
        "prices": {"desk": {"input_mtok": 1000, "output_mtok": 1000}},
    }
    return ciel.Agent(
        provider=Planner(folder),
        tools=[*tools_in(folder), *tools],
        toolsets=sets,
        config=tables | config,
        plugins=[Tokens(), *plugins],
        model_retries=0,
        open_deps=open_deps,
    )


def events_in(lines):
    """Yield the name and the data of each Server-Sent Event."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: ") and line != "data: [DONE]":
            yield name, json.loads(line.removeprefix("data: "))
            name = None


class Person:
    """One caller's client. `get` and `post` check the status, and give the JSON."""

    def __init__(self, http, url, token):
        self._http, self.url, self.token = http, url, token
        self._headers = {"Authorization": f"Bearer {token}"}

    def request(self, method, path, headers=(), **options):
        headers = self._headers | dict(headers)
        return self._http.request(method, self.url + path, headers=headers, **options)

    def get(self, path, expect=200, **query):
        return self._checked(self.request("GET", path, params=query or None), expect)

    def post(self, path, expect=200, **body):
        return self._checked(self.request("POST", path, json=body), expect)

    def send(self, text, session="s", **more):
        return self.post(f"/api/sessions/{session}/messages", 202, text=text, **more)["run_id"]

    def turn(self, run_id, status=None):
        """A run's turn, once it has that status or else once it is at rest."""

        def look():
            turn = self.get(f"/api/runs/{run_id}")["turn"]
            return (
                turn
                if (turn["status"] == status or (not status and turn["status"] != "running"))
                else None
            )

        return until(look)

    def say(self, text, session="s", **more):
        return self.turn(self.send(text, session, **more))

    def ask(self, call, session="s"):
        """Make a call that waits, and give the ids of its run and of its approval."""
        turn = self.say(plan(call), session)
        assert turn["status"] == "waiting", turn
        return turn["run_id"], turn["parts"][-1]["waits_for"][0]["id"]

    @contextlib.contextmanager
    def stream(self, path, body=None):
        method = "GET" if body is None else "POST"
        with self._http.stream(method, self.url + path, headers=self._headers, json=body) as answer:
            assert answer.status_code == 200, answer.read()
            yield events_in(answer.iter_lines())

    def chunks(self, path, body=None):
        with self.stream(path, body) as events:
            return [data for _, data in events]

    def _checked(self, response, expect):
        assert response.status_code == expect, response.text
        return response.json() if response.content else None


class Desk:
    """A served desk, as one new tenant sees it."""

    def __init__(self, http, url, folder, agent=None, tenant=None):
        self.http, self.url, self.folder, self.agent = http, url, folder, agent
        self.ledger = agent and agent.toolbox.plugins.ask_one("ciel_run_store")
        self.tenant = tenant or f"t{secrets.token_hex(4)}"
        self.ana, self.bob = self.person("ana", "customer"), self.person("bob", "customer")
        self.manager, self.auditor = self.person("mia", "manager"), self.person("abe", "auditor")
        self.outsider = Person(http, url, "elsewhere:ana:manager,auditor,approver,clerk")

    def person(self, user, *roles):
        return Person(self.http, self.url, f"{self.tenant}:{user}:{','.join(roles)}")

    def effects(self, what="refund"):
        log = self.folder / "effects.log"
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return [
            e for e in map(json.loads, lines) if (e["what"], e["tenant"]) == (what, self.tenant)
        ]

    def gate(self):
        """A call that works until the function that comes with it is called."""
        name = secrets.token_hex(4)
        return ("slow", {"gate": name}), (self.folder / name).touch


@contextlib.contextmanager
def running(app, port=0):
    """Run an ASGI app on loopback in a thread, and give its address."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        settings = uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=0.2)
        server = uvicorn.Server(settings)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def http_client():
    return httpx2.Client(timeout=PATIENCE, trust_env=False, verify=False)


@contextlib.contextmanager
def process(folder, *command, ready=r"http://127\.0\.0\.1:\d+"):
    """Run Python until it has printed `ready`. Its process has that match as `url`, and a `log`."""
    log = folder / f"server-{secrets.token_hex(4)}.log"
    variables = {
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), *sys.path]),
        "PYTHONDONTWRITEBYTECODE": "",  # Compiling the libraries is most of a server's start.
        "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"),
    }
    with open(log, "w") as output:
        child = subprocess.Popen(
            [sys.executable, *command],
            cwd=folder,
            env=os.environ | variables,
            stdout=output,
            stderr=output,
        )
    try:
        address = re.compile(ready)
        until(lambda: address.search(log.read_text()) or child.poll() is not None)
        assert child.poll() is None, log.read_text()
        child.url, child.log = address.search(log.read_text())[0], log
        yield child
    finally:
        child.kill()
        child.wait()


def served_by_command(folder, **config):
    """Run `ciel serve` on the desk's agent, with these arguments of `agent_in`."""
    (folder / "desk.py").write_text(
        "import pathlib, support_server\n"
        f"agent = support_server.agent_in(pathlib.Path.cwd(), **{config!r})\n"
    )
    return process(folder, "-m", "ciel_cli", "serve", "--agent=desk:agent", "--port=0")
