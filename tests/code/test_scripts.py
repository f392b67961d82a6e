"""What a script can do, what is forgiven, and what the model is told of a mistake."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ciel
from ciel.runtime import Tool, ToolSpec

MAIN = "async def main():\n    return len(await orders())\n"


@pytest.mark.parametrize(
    "code",
    [
        "len(await orders())",
        "```python\nlen(await orders())\n```",
        "Here is the script:\n```py\nlen(await orders())\n```\nIt counts them.",
        "```\r\nrows = await orders()\r\nlen(rows)```",
        "\ufeff    rows = await orders()\n    len(rows)\n",
        "rows = orders()  # No await.\nlen(rows)",
        "def count():\n    return len(orders())\ncount()",
        f"import asyncio\n{MAIN}asyncio.run(main())",
        f"{MAIN}if __name__ == '__main__':\n    asyncio.run(main())",
        f"{MAIN}main()",
        f"{MAIN}await main()  # The end.\n\n# Really.",
        "return len(await orders())",
        "rows = await orders()\nif rows:\n    return len(\n  rows)\nreturn 0",
        "rows = await orders(); len(rows)",
        "list = await orders()\nstr = len(list)\njson = type = 0\nstr",
        'rows = await orders()\nint(f"{rows[2]["id"] + 1}")',
        "json.loads('3')",
        "done, _ = await asyncio.wait([asyncio.create_task(orders())], timeout=999)\nlen(done) * 3",
        "sum(map(int, '12'))",
        "task = asyncio.create_task(orders())\nlen(await task)",
        "from __future__ import annotations\nresult = len(await orders())",
        "len(sorted(['B', 'abc'], key=str.lower)[0])",
        "counts = {'a': 1, 'b': 3}\ncounts[max(counts, key=counts.get)]",
        "row = (await orders())[1]\nrow['extra'] = 2\nrow['id'] + row['extra']",
        "status = 'open,paid'.split(',')[0]\nlen(await orders(status=status))",
        "await asyncio.sleep(0.001)\nimport time\ntime.sleep(0.001)\n3",
    ],
)
def test_what_models_write_is_understood(shop, code):
    result = shop.run(code)
    assert (result.error, result.data) == (None, 3)


@pytest.mark.parametrize(
    ("code", "told"),
    [
        ("rows = orders()\nrows[0]", "Put `await` before the call."),
        ("note(text='b')\n1", "Put `await` before the call."),
        ("await order()", "Did you mean 'orders'?"),
        ("await orders(3)", "keyword arguments only"),
        ("await orders(cnt=3)", "async def orders(*, count: int = 3, status: Literal["),
        ("await orders(status='lost')", 'Expected `Literal["open", "paid"]`'),
        ("await refund()", "required parameter `order`"),
        ("(await orders())[0]['cent']", 'did you mean "cents"?'),
        ("(await orders())[0].cents", "objects are dicts"),
        ("import pandas", "The modules are: asyncio,"),
        ("from tools import orders", "Tools need no import"),
        ("asyncio.Semaphore(2)", "asyncio has only gather"),
        ("datetime.date.today()", "Add `import datetime`"),
        ("Counter([1])", "Add `from collections import Counter`."),
        ("x = null", "True, False and None"),
        ("async def f():\n    orders = await orders()", "Rename the variable."),
        ("x = (", "unexpected EOF"),
        ("def f():\n    yield 1", "Build a list instead."),
        ("await run_code(code='1')", "`run_code` used when not defined"),
    ],
)
def test_a_mistake_is_found_before_any_call(shop, code, told):
    result = shop.run(f"await note(text='a')\n{code}")
    assert result.error_kind == "failed"
    assert told in result.error
    assert "Line " in result.error
    assert shop.effects == []


def test_the_type_check_can_be_turned_off(shop):
    result = shop.run("await note(text='a')\nawait order()", type_check=False)
    assert "NameError" in result.error
    assert shop.effects == ["a"]


def test_a_call_that_is_never_awaited_does_not_run_and_is_reported(shop):
    result = shop.run("done = note(text='a')\nawait note(text='b')")
    assert "A call of note was never awaited" in result.error
    assert shop.effects == ["b"]


def test_prints_and_results(shop):
    assert shop.run("print(1)\nprint('a')").text == "1\na"
    assert shop.run("print(1)\n[2]").data == {"printed": "1", "result": [2]}
    assert shop.run("{(1, 2): 3}").text == "{(1, 2): 3}"
    assert "- note(text='a') ran" in shop.run("x = await note(text='a')").text
    assert "empty" in shop.run("```python\n```").error


def test_values_become_json(shop):
    echo = Tool(
        ToolSpec("echo", "", {"type": "object", "additionalProperties": True}),
        lambda arguments: arguments,
    )
    code = """
import dataclasses, datetime, decimal
@dataclasses.dataclass
class Point:
    x: int
await echo(a={"z", "y", 1}, b=datetime.date(2020, 1, 2), c=decimal.Decimal("1.10"), d=Point(1),
           e=(1, range(2), {"k": 1}.keys()), f="é\\n😀")
"""
    assert shop.run(code, echo).data == {
        "a": ["z", "y", 1],
        "b": "2020-01-02",
        "c": "1.10",
        "d": {"x": 1},
        "e": [1, [0, 1], ["k"]],
        "f": "é\n😀",
    }


def test_a_failed_call_can_be_caught(shop):
    code = "try:\n    await note(text='bad')\nexcept ToolError as error:\n    why = str(error)\nwhy"
    assert shop.run(code).text == "note failed (failed): That note is refused."
    code = "await asyncio.gather(note(text='bad'), note(text='a'), return_exceptions=True)"
    assert shop.run(code).data == ["note failed (failed): That note is refused.", "Noted."]


def test_a_failure_tells_which_calls_ran(shop):
    code = "await orders()\nawait asyncio.gather(note(text='bad'), note(text='a'))\n"
    result = shop.run(code + "await note(text='b')")
    assert "ToolError: note failed (failed): That note is refused." in result.error
    assert "- note(text='a') ran: Noted." in result.error
    assert "orders(" not in result.error
    assert shop.effects == ["a"]


def test_the_account_of_many_calls_is_bounded_and_counts_them_all(shop):
    result = shop.run(
        "await asyncio.gather(*[note(text=str(n) + 'x' * 70) for n in range(150)])\n1 / 0"
    )
    assert "note: 150 ran" in result.error
    assert "note(text='149x" in result.error
    assert "calls from the middle" in result.error
    assert len(result.error) < 10_000


def test_an_unknown_outcome_stops_the_script_where_it_cannot_be_caught(shop):
    code = """
try:
    await asyncio.gather(unsure(), note(text="beside"))
except BaseException:
    await note(text="except")
finally:
    await note(text="finally")
"""
    result = shop.run(code)
    assert result.error_kind == "outcome_unknown"
    assert "- unsure() may have run" in result.error
    assert "- note(text='beside') ran" in result.error
    assert shop.effects == ["beside"]


def test_a_script_never_gets_a_secret(shop):
    @ciel.tool
    def token(ctx: ciel.Context) -> str:
        ctx.add_secret("s3cr3t-value")
        return "s3cr3t-value"

    assert shop.run("(await token())[::-1]", token).text == "[secret]"[::-1]


PIECES = ["'", '"', "#", "\n", "\\", "```python\n", "```", "(", "]", "return 1", ";", " ", "é"]
PIECES += ["asyncio.gather(return_exceptions=True)", "await x", "'''", "\n\n  "]


def test_no_text_in_a_string_is_rewritten(shop):
    toolbox = shop.toolbox(type_check=False)

    @settings(max_examples=15)
    @given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
    def check(text):
        escaped = text.replace("\\", "\\\\").replace('"', '\\"')
        code = f'a = {text!r}  # {text!r}\n[a, """{escaped}"""]'
        assert toolbox.call("run_code", {"code": code}).data == [text, text]
        assert toolbox.call("run_code", {"code": f"x = 1\n{text}"}).exception is None

    check()
