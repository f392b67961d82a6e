"""Reading a function. Every hint in this file is a string, because of the first import."""

from __future__ import annotations

import asyncio
import dataclasses
import datetime as dt
import enum
import functools
import inspect
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Literal, Optional

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field

import ciel
from ciel.runtime import ToolSpec
from ciel.testing import ScriptedProvider, call_tool, tool_call

if TYPE_CHECKING:
    from decimal import Decimal

    from ciel import Context


def properties(function):
    return function.as_tool.spec.parameters["properties"]


def test_context_imported_only_for_type_checkers():
    @ciel.tool
    def who(ctx: Context) -> Decimal:
        return ctx.tenant_id

    assert properties(who) == {}
    assert call_tool(who, tenant_id="acme").output == "acme"


def test_types_local_to_the_enclosing_function():
    @dataclasses.dataclass
    class Line:
        qty: int

    @dataclasses.dataclass
    class Order:
        lines: list[Line]

    class Shop:
        @ciel.tool
        def list(self, order: Order, tags: list[str]):
            return order

    result = call_tool(Shop().list, {"order": {"lines": [{"qty": "2"}]}, "tags": []})
    assert result.output == Order([Line(2)])


def test_a_hint_that_cannot_resolve_names_tool_and_parameter():
    with pytest.raises(ciel.DefinitionError, match=r"'pay'.*'amount'.*Decimal"):

        @ciel.tool
        def pay(to: str, amount: Decimal): ...


def test_a_type_without_a_schema_names_tool_and_parameter():
    with pytest.raises(ciel.DefinitionError, match=r"'wait'.*'event'.*Resource"):

        @ciel.tool
        def wait(n: int, event: asyncio.Event): ...


class Mine(ciel.Context):
    def shout(self):
        return self.tenant_id.upper()


@pytest.mark.parametrize(
    "hint",
    [
        Optional[ciel.Context],  # noqa: UP045
        Annotated[ciel.Context, "x"],
        Annotated[ciel.Context | None, 1],
        Mine,
        "Mine | None",
    ],
)
def test_context_is_hidden_and_cannot_be_forged(hint):
    def who(ctx=None):
        return ctx

    who.__annotations__ = {"ctx": hint}
    assert properties(ciel.tool(who)) == {}
    got = call_tool(who, {"ctx": {"tenant_id": "globex"}}, tenant_id="acme").output
    assert got.tenant_id == "acme"
    assert isinstance(got, Mine) == ("Mine" in str(hint))


def test_field_constraints_and_defaults():
    @ciel.tool
    def order(
        n: Annotated[int, Field(ge=1, le=9)],
        qty: int = Field(gt=0),
        tags: list[str] = Field(default_factory=list),  # noqa: B008
        note: Annotated[str, "Free text."] = "",
    ):
        return n, qty, tags, note

    assert properties(order)["n"] == {"type": "integer", "minimum": 1, "maximum": 9}
    assert properties(order)["note"]["description"] == "Free text."
    assert order.as_tool.spec.parameters["required"] == ["n", "qty"]
    assert call_tool(order, {"n": 1, "qty": 0}).error_kind == "invalid_arguments"
    assert call_tool(order, {"n": 1, "qty": 2}).output == order(1, 2) == (1, 2, [], "")
    with pytest.raises(TypeError, match="qty"):
        order(1)


def test_a_mutable_default_is_not_shared_between_tenants():
    @ciel.tool
    def remember(ctx: ciel.Context, seen: list[str] = []):  # noqa: B006
        seen.append(ctx.tenant_id)
        return seen

    call_tool(remember, tenant_id="acme")
    assert call_tool(remember, tenant_id="globex").output == ["globex"]


class Counter:
    step = 10

    def __init__(self, start):
        self.start = start

    @ciel.tool
    def add(self, n: int = Field(default=1)):
        return self.start + n

    @ciel.tool
    @classmethod
    def inner(cls, n: int):
        return cls.step + n

    @classmethod
    @ciel.tool
    def outer(cls, n: int):
        return cls.step + n

    @ciel.tool
    @staticmethod
    def static(n: int):
        return 10 + n

    def plain(self, n: int):
        return self.start + n

    async def __call__(self, n: int):
        return self.start + n


@pytest.mark.parametrize("name", ["add", "inner", "outer", "static", "plain", "__call__", None])
def test_methods_and_callable_objects(name):
    function = getattr(Counter(10), name) if name else Counter(10)
    assert list(ciel.Toolbox(tools=[function]).specs()[0].parameters["properties"]) == ["n"]
    assert call_tool(function, {"n": 5}).output == 15


def test_a_decorated_method_is_still_a_method():
    assert (Counter(1).add(), Counter(2).add(5)) == (2, 7)
    with pytest.raises(ciel.DefinitionError, match="from an instance"):
        ciel.Toolbox(tools=[Counter.add])


def test_partial_hides_what_it_fixes():
    def convert(scale: int, value: float, unit: str):
        """Convert a length."""
        return f"{scale * value} {unit}"

    km = ciel.tool(functools.partial(convert, 2, unit="km"))
    assert (km.name, km.description) == ("convert", "Convert a length.")
    assert list(properties(km)) == ["value"]
    assert call_tool(km, {"value": 2}).output == "4.0 km"
    assert call_tool(km, {"value": 2, "unit": "mi"}).error_kind == "invalid_arguments"


def test_positional_only():
    def area(ctx: ciel.Context, w, /, h=1):
        return w * h

    assert call_tool(area, {"w": 3, "h": 2}).output == 6


def logged(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def test_async_under_a_plain_decorator():
    @ciel.tool
    @logged
    async def double(n: int):
        await asyncio.sleep(0)
        return n * 2

    assert call_tool(double, {"n": 2}).output == 4


@pytest.mark.parametrize("wrap", [logged, functools.partial, ciel.tool])
def test_wrapping_a_tool_keeps_its_approval(wrap):
    @ciel.tool(approval=True)
    def refund(amount: int): ...

    assert call_tool(wrap(refund), {"amount": 1}).error_kind == "denied"


@ciel.tool
async def at_top_level(): ...


def test_a_tool_passes_for_its_function():
    assert inspect.iscoroutinefunction(at_top_level)
    assert at_top_level.__reduce__() == "at_top_level"


def lazy(items: Iterable[int]): ...
def star(*args): ...
def stars(**kwargs): ...
def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("function", "options", "reason"),
    [
        (star, {}, r"\*args"),
        (lazy, {}, "write list"),
        (stars, {}, r"\*\*kwargs"),
        (generator, {}, "generator"),
        (logged(async_generator), {}, "generator"),
        (lambda: 1, {}, "name="),
        ("weather", {}, "name="),
        (logged, {"retries": 1}, "read_only or idempotent"),
        (logged, {"timeout": 0}, "positive"),
        (logged, {"approval": "yes"}, "approval"),
        (logged, {"aproval": True}, "Did you mean 'approval'"),
    ],
)
def test_refused_at_decoration(function, options, reason):
    with pytest.raises(ciel.DefinitionError, match=reason):
        ciel.tool(function, **options)


def test_any_python_name_is_a_parameter():
    @ciel.tool
    def odd(model_config: int, schema: int, _id: int, title: int, type: int, cls: int, año: int):
        return model_config + schema + _id + title + type + cls + año

    assert properties(odd)["title"] == {"type": "integer"}
    assert call_tool(odd, dict.fromkeys(properties(odd), 1)).output == 7


def test_a_default_may_hold_the_word_title():
    @ciel.tool
    def page(meta: dict[str, str] = {"title": "Home"}): ...  # noqa: B006

    assert properties(page)["meta"]["default"] == {"title": "Home"}


class Node(BaseModel):
    children: list[Node] = []


class Card(BaseModel):
    kind: Literal["card"]
    number: str


class Bank(BaseModel):
    model_config = ConfigDict(strict=True)
    kind: Literal["bank"]
    opened: dt.date


class Level(enum.IntEnum):
    LOW = 1


def test_the_body_gets_validated_instances():
    @ciel.tool
    def pay(tree: Node, by: Card | Bank, level: Level, labels: dict[str, str]):
        return tree, by, level, labels

    by = {"kind": "bank", "opened": "2020-01-02"}
    sent = {"tree": {"children": [{}]}, "by": by, "level": 1, "labels": {"a": "b"}}
    tree, by, level, labels = call_tool(pay, sent).output
    assert (tree, labels) == (Node(children=[Node()]), {"a": "b"})
    assert by.opened == dt.date(2020, 1, 2)
    assert level is Level.LOW


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    city (str): The city,\n        in any language: local too.",
        "Parameters\n----------\ncity : str\n    The city,\n    in any language: local too.",
        ":param str city: The city,\n    in any language: local too.",
    ],
)
def test_docstring_styles(section):
    def weather(city: str): ...

    weather.__doc__ = f"Tell the weather.\n\nIt is live.\n\n{section}\n\nNever call it twice."
    made = ciel.tool(weather)
    assert made.description == "Tell the weather.\n\nIt is live.\n\nNever call it twice."
    assert properties(made)["city"]["description"] == "The city, in any language: local too."


PIECES = [
    "Args:",
    "Parameters",
    "----------",
    ":param ",
    "city",
    ":",
    "\n",
    "    ",
    "Returns:",
    "(",
]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=20).map("".join))
def test_an_odd_docstring_never_raises(docstring):
    def weather(city: str): ...

    weather.__doc__ = docstring
    assert isinstance(ciel.tool(weather).description, str)


@given(st.text(min_size=1, max_size=90).filter(str.strip))
def test_every_wire_name_is_legal(name):
    assert re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", ToolSpec(name).wire_name)


def test_odd_names_are_distinct_stable_and_mapped_back():
    names = ["año", "ano", "notes.list", "notes_list", "x" * 70, "x" * 71, "天气", "3d"]
    tools = [ciel.tool(functools.partial(lambda n: n, name), name=name) for name in names]
    model = ScriptedProvider(lambda request: [tool_call(t.name) for t in request.tools], "ok")
    results = ciel.Agent(provider=model, tools=tools).run("Go").tool_results
    assert [r.name for r in results] == [r.output for r in results] == names
    assert model.requests[0].tools[2].name == "notes_list_c82127e6"


def test_two_tools_of_one_name_name_both_sources():
    def one(): ...
    def other(): ...

    one, other = ciel.tool(one, name="same"), ciel.tool(other, name="same")
    with pytest.raises(ciel.DefinitionError, match=r"one, line.*other, line"):
        ciel.Toolbox(tools=[one, other])
    with pytest.raises(ciel.DefinitionError, match=r"one, line.*toolset 'extra'"):
        ciel.Toolbox(tools=[one], toolsets=[ciel.Toolset("extra", tools=[other])])
    twice = ciel.Toolbox(tools=[one, one], toolsets=[ciel.Toolset("extra", tools=[one])])
    assert len(twice.specs()) == 1
