"""A support desk with a scripted model, for the tests of the console."""

import asyncio
import contextlib
import json
import re
import threading
import uuid
from typing import Annotated, Literal

import pydantic

import ciel
import ciel_server
from ciel.providers import ChatProvider
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse, Usage
from ciel.testing import tool_call
from ciel_ledger import Ledger
from support_waiting import until

PEOPLE = {
    "customer": ("acme", []),
    "neighbour": ("acme", []),
    "manager": ("acme", ["manager", "auditor"]),
    "clerk": ("acme", ["manager"]),
    "outsider": ("globex", ["manager", "auditor"]),
}
HOSTILE = (
    '"><script>document.title="run"</script></textarea>'
    "<img src=/stolen onerror=\"document.title='run'\">{{ 7 * 7 }}"
)
REFUND = "Please refund my kettle."
HOLD = "<hold>"  # In a scripted reply, the stream stops here until `Desk.go_on` is set.


def token_of(person):
    return f"a-token-that-is-long-enough-{person}"


class Address(pydantic.BaseModel):
    city: str
    floor: int = 0
    door_code: pydantic.SecretStr | None = None


class Desk(ChatProvider):
    """The model, the tools and what they did. `script` maps a message to the first reply to it."""

    model = "desk-1"

    def __init__(self):
        self.script = {REFUND: tool_call("refund", order=1042, dollars=49)}
        self.paid, self.shipped, self.requests = [], [], []
        self.go_on = threading.Event()

    async def complete(self, request):
        self.requests.append(request)
        last = request.messages[-1]
        if last.role == "tool":
            reply = f"The tool said: {last.content}"
        else:
            reply = self.script.get(last.content, "Hello.")
        if isinstance(reply, Exception):
            raise reply
        text, calls = (reply, []) if isinstance(reply, str) else ("", [reply])
        choice = ChatChoice(ChatMessage("assistant", text, calls))
        usage = Usage(input_tokens=1000, output_tokens=200)
        return ChatResponse(choice, usage=usage, model=self.model)

    async def stream(self, request):
        reply = await self.complete(request)
        for piece in re.split(f"({HOLD})", reply.choice.message.content):
            if piece == HOLD:
                await self._held()
            elif piece:
                yield piece
        text = reply.choice.message.content.replace(HOLD, "")
        message = ChatMessage("assistant", text, reply.choice.message.tool_calls)
        yield ChatResponse(ChatChoice(message), usage=reply.usage, model=self.model)

    async def _held(self):
        while not self.go_on.is_set():
            await asyncio.sleep(0.01)

    def tools(self):
        @ciel.tool(approval=True)
        def refund(order: int, dollars: Annotated[int, pydantic.Field(ge=1)], note: str = ""):
            """Pay money back for an order."""
            if order == 503:
                raise ciel.ToolUnavailable("The bank is closed.")
            self.paid.append((order, dollars, note))
            return f"Paid back ${dollars}."

        @ciel.tool(approval=True)
        def ship(
            parcel: int,
            to: Address,
            speed: Literal["post", "courier"] = "post",
            insured: bool = False,
            kilos: float | None = None,
            items: list[str] = [],  # noqa: B006
            sizes: dict[str, float] | None = None,
            label: str = "",
            pin: pydantic.SecretStr | None = None,
        ):
            """Send a parcel."""
            arguments = {
                "parcel": parcel,
                "to": to.model_dump(exclude_none=True),
                "speed": speed,
                "label": label,
            }
            arguments |= {"insured": insured, "kilos": kilos, "items": items, "sizes": sizes}
            self.shipped.append(arguments | {"pin": pin and pin.get_secret_value()})
            return "Sent."

        @ciel.tool(read_only=True)
        async def track(order: int, ctx: ciel.Context):
            """Ask the carrier where a parcel is."""
            ctx.progress(1, 4, "Asking the depot")
            await self._held()
            await ctx.acall("echo", {"text": "Where is it?"})
            return "At the depot."

        @ciel.tool(read_only=True)
        def echo(text: str, fails: Literal["no", "politely", "by accident"] = "no"):
            """Repeat a text."""
            if fails != "no":
                raise (ciel.ToolError if fails == "politely" else RuntimeError)(text)
            return text

        @ciel.tool
        def count_stock(item: str):
            """Ask the warehouse to count."""
            return ciel.Deferred({"question": f"How many of {item} are there?"})

        @ciel.tool(roles=["manager"])
        def close_shop():
            """Close the shop."""

        billing = ciel.Agent(provider=self, tools=[refund])
        ask_billing = billing.as_tool(name="ask_billing", description="Ask the billing agent.")
        return [refund, ship, track, echo, count_stock, close_shop, ask_billing]


@contextlib.contextmanager
def desk_app(folder, desk, *, config=None, authenticate=None, tools=(), **ledger_options):
    """The ASGI app of a desk with two tenants, and a toolset that is out of reach."""

    def discover():
        raise ConnectionError("The password of the CRM is wrong.")

    tokens = [
        {"token": token_of(person), "tenant": tenant, "user": person, "roles": roles}
        for person, (tenant, roles) in PEOPLE.items()
    ]
    config = {
        "tenants": {"acme": {}, "globex": {}},
        "prices": {"desk-1": {"input_mtok": 10, "output_mtok": 50}},
        "limits": {"usd_per_day": 5},
        "server": {"approvers": {"*": ["manager"]}, "drain_seconds": 0},
        "mcp": {"tokens": tokens},
    } | (config or {})
    with Ledger(folder / "ciel.db", **ledger_options) as ledger:
        agent = ciel.Agent(
            provider=desk,
            tools=[*desk.tools(), *tools],
            toolsets=[ciel.Toolset("crm", discover=discover)],
            config=config,
            plugins=[ledger],
        )
        with agent:
            yield ciel_server.app(agent, authenticate=authenticate)


class Person:
    """Someone who reaches the desk through an HTTP client."""

    def __init__(self, client, name, desk):
        self._client, self._desk = client, desk
        self._headers = {"Authorization": f"Bearer {token_of(name)}"}

    def get(self, path, **query):
        return self._client.get(path, params=query or None, headers=self._headers)

    def post(self, path, body=None):
        headers = self._headers | {"Content-Type": "application/json"}
        return self._client.post(path, content=json.dumps(body or {}), headers=headers)

    def say(self, text, reply=None, session=None):
        """Send a message, and return its turn once that has come to rest."""
        if reply is not None:
            self._desk.script[text] = reply
        sent = self.post(f"/api/sessions/{session or uuid.uuid4().hex}/messages", {"text": text})
        assert sent.status_code == 202, sent.text
        return self.turn(sent.json(), until_not=["running"])

    def ask(self, call, session=None):
        """Have the model make a call that waits. Return its turn, and its id in the inbox."""
        turn = self.say(f"Please call {call.name}.", call, session)
        return turn, turn["parts"][0]["waits_for"][0]["id"]

    def turn(self, turn, until_not=("running", "waiting")):
        def read():
            return self.get(f"/api/runs/{turn['run_id']}").json()["turn"]

        until(lambda: read()["status"] not in until_not)
        return read()
