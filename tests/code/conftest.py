import asyncio
import contextlib
from typing import Literal

import pydantic
import pytest

import ciel


class Order(pydantic.BaseModel):
    id: int
    customer: str
    cents: int
    coupon: str | None = None


class Shop:
    """Some tools, the effects that they have had, and toolboxes that offer them in code mode."""

    def __init__(self, stack):
        self.effects = []
        self._stack = stack
        self.tools = [self.orders, self.note, self.refund, self.hang, self.unsure, self.payroll]

    @ciel.tool(read_only=True)
    def orders(self, count: int = 3, status: Literal["open", "paid"] = "open") -> list[Order]:
        """List orders."""
        return [Order(id=n, customer=f"c{n % 2}", cents=100 * n) for n in range(count)]

    @ciel.tool(targets=[])
    def note(self, text: str) -> str:
        """Add a note."""
        if text == "bad":
            raise ciel.ToolError("That note is refused.")
        self.effects.append(text)
        return "Noted."

    @ciel.tool(approval=True)
    def refund(self, order: int) -> str:
        """Refund an order."""
        self.effects.append(f"refund {order}")
        return "Refunded."

    @ciel.tool
    async def hang(self) -> None:
        """Never answer."""
        self.effects.append("hang")
        await asyncio.Event().wait()

    @ciel.tool
    def unsure(self) -> ciel.ToolResult:
        """Lose the answer."""
        return ciel.ToolResult(error="The line went dead.", error_kind="outcome_unknown")

    @ciel.tool(roles=["manager"], read_only=True)
    def payroll(self) -> int:
        """Read the salaries."""
        return 7

    def toolbox(self, *more, config=None, plugins=(), **settings):
        config = {"settings": {"code": settings}, **(config or {})}
        tools = [*self.tools, *more]
        toolbox = ciel.Toolbox(tools=tools, toolsets=["code"], config=config, plugins=plugins)
        return self._stack.enter_context(toolbox)

    def run(self, code, *more, **settings):
        return self.toolbox(*more, **settings).call("run_code", {"code": code})


@pytest.fixture
def shop():
    with contextlib.ExitStack() as stack:
        yield Shop(stack)
