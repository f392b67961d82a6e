"""Arguments, as models send them."""

import asyncio
import contextlib
import datetime
import http.server
import json
import sys
import threading
from typing import Annotated, Any, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict, Field

import ciel
from ciel.runtime import Tool, ToolSpec
from ciel.testing import call_tool


class Filter(BaseModel):
    ids: list[int]
    limit: int = 10


@ciel.tool
def find(
    ids: list[int] | None = None,
    note: str | None = None,
    page: Annotated[int, Field(ge=1, le=9)] = 1,
    order: Literal["asc", "desc"] = "asc",
    where: Filter | None = None,
    blob: Any = None,
):
    given = {"ids": ids, "note": note, "where": where, "blob": blob}
    return {"page": page} | {name: value for name, value in given.items() if value is not None}


TOOLBOX = ciel.Toolbox(tools=[find])


@pytest.mark.parametrize("sent", ["", "  \n", None, "null", "{}", {}, "[]", '""'])
def test_nothing_is_no_arguments(sent):
    assert TOOLBOX.call("find", sent).output == {"page": 1}


@pytest.mark.parametrize(
    "sent",
    [
        {"page": 2},
        '{"page": 2}',
        b'{"page": 2}',
        '```json\n{"page": 2}\n```',
        '```\n{"page": 2}\n```\n',
        '```{"page": 2}```',
        json.dumps('{"page": 2}'),
        "{'page': 2, 'note': None}",
        '{"page": 2, "note": null,}',
        '\ufeff{"page": "2"}',
    ],
)
def test_the_object_that_was_meant(sent):
    assert TOOLBOX.call("find", sent).output == {"page": 2}


def test_text_is_decoded_only_where_text_does_not_fit():
    sent = {"ids": "[1,2]", "note": "[1,2]", "blob": "[1,2]", "where": '{"ids": "[3]"}'}
    got = TOOLBOX.call("find", sent).output
    assert got == {**sent, "page": 1, "ids": [1, 2], "where": Filter(ids=[3])}


def test_null_means_the_default_at_any_depth():
    got = TOOLBOX.call("find", {"page": None, "where": {"ids": [], "limit": None}}).output
    assert got == {"page": 1, "where": Filter(ids=[], limit=10)}


def test_a_whole_number_is_text_and_empty_text_is_no_number():
    assert TOOLBOX.call("find", {"note": 15001, "page": ""}).output == {"page": 1, "note": "15001"}


class Add(BaseModel):
    op: Literal["add"]
    of: "Add | Mul | int"


class Mul(BaseModel):
    op: Literal["mul"]
    of: "Add | Mul | int"


@pytest.mark.parametrize(("depth", "kind"), [(8, None), (40, "invalid_arguments")])
def test_a_recursive_union_cannot_stall_the_process(depth, kind):
    def evaluate(term: Add | Mul): ...

    term = 1
    for _ in range(depth):
        term = {"op": "mul", "of": term}
    assert call_tool(evaluate, {"term": term}).error_kind == kind
    assert call_tool(evaluate, {"term": json.dumps(term)}).error_kind == kind


@pytest.mark.parametrize("sent", ["20300131", 20300131, "2030"])
def test_digits_are_no_date(sent):
    def book(day: datetime.datetime | None): ...

    assert "ISO 8601" in call_tool(book, {"day": sent}).error
    assert call_tool(book, {"day": "2030-01-31"}).error is None


def test_raw_line_breaks_and_lone_surrogates():
    assert TOOLBOX.call("find", '{"note": "a\nb\\ud800"}').output["note"] == "a\nb\ufffd"


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ({"pgae": 2}, ["pgae", "Did you mean 'page'"]),
        ({"page": 12}, ["page", "12", '"minimum": 1', '"maximum": 9']),
        ({"page": True}, ["page", "true"]),
        ({"where": {"ids": [True]}}, ["where.ids.0", "not a number"]),
        ({"ids": ["NaN"]}, ["not a number"]),
        ('{"blob": ["a" "b"]}', ["valid JSON"]),
        ('{"ids": [10,000]}', ["valid JSON"]),
        ({"order": "up"}, ["order", "up", "asc", "desc"]),
        ({"where": {"ids": [], "limt": 1}}, ["where.limt", "Did you mean 'limit'"]),
        ({"where": {}}, ["where.ids", "required"]),
        ({"ids": [1, "x"]}, ["ids.1", '"x"']),
        ({"ids": "[1,2"}, ["ids"]),
        ('{"blob": NaN}', ["finite"]),
        ('{"blob": 1e999}', ["finite"]),
        ('{"page": 1}{"page": 2}', ["one whole JSON object"]),
        ("[1]", ["one JSON object"]),
        ({"note": "x" * 2_000_001}, ["2,000,000"]),
        ('{"blob": "' + "x" * 2_000_001 + '"}', ["2,000,000"]),
        ('{"blob": ' + "[" * 70 + "]" * 70 + "}", ["64 levels"]),
        ('{"blob": ' + "[" * 200_000 + "]" * 200_000 + "}", ["64 levels"]),
        ({"ids": ["x"] * 5000}, ["5,000 values"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals_say_what_to_mend(sent, words):
    result = TOOLBOX.call("find", sent)
    assert result.error_kind == "invalid_arguments"
    assert [word for word in words if word not in result.text] == []
    assert len(result.text) < 1000


def test_a_circular_argument_is_refused():
    loop = []
    loop.append(loop)
    assert TOOLBOX.call("find", {"blob": loop}).error_kind == "invalid_arguments"


def test_a_model_that_allows_extra_keys_gets_them():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")

    def keep(value: Open):
        return value.model_extra

    assert call_tool(keep, {"value": {"a": 1}}).output == {"a": 1}


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(JSON, st.data())
@pytest.mark.slow
def test_whole_json_arrives_unchanged_and_no_prefix_of_it_runs(value, data):
    text = json.dumps({"blob": [value]})
    assert TOOLBOX.call("find", text).output["blob"] == [value]
    cut = text[: data.draw(st.integers(1, len(text) - 1))]
    assert TOOLBOX.call("find", cut).error_kind == "invalid_arguments"


@given(st.text() | st.dictionaries(st.sampled_from(["ids", "where", "page", ""]), JSON))
def test_anything_gets_a_result(sent):
    assert TOOLBOX.call("find", sent).error_kind in (None, "invalid_arguments")


def low_level(parameters):
    return Tool(spec=ToolSpec(name="low", parameters=parameters), callable_=lambda args: args)


NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}


def test_low_level_arguments_are_held_to_the_schema():
    tool = low_level(NUMBERS)
    assert call_tool(tool, {"a": "2", "b": None}).output == {"a": 2}
    assert 'got "two"' in call_tool(tool, {"a": "two"}).error
    assert "c: is unknown" in call_tool(tool, {"c": 1}).error
    assert call_tool(low_level(NUMBERS | {"additionalProperties": True}), {"c": 1}).output == {
        "c": 1
    }


@pytest.mark.parametrize("name", ["text", "type", "properties", "required", "description"])
def test_bare_properties(name):
    tool = low_level({name: {"type": "string"}})
    assert tool.spec.parameters == {"type": "object", "properties": {name: {"type": "string"}}}
    assert call_tool(tool, {name: "hi"}).output == {name: "hi"}
    assert low_level({"text": "string"}).spec == low_level({"text": {"type": "string"}}).spec
    assert call_tool(tool, {name: [1]}).error_kind == "invalid_arguments"


@pytest.mark.parametrize(
    "schema", [{"type": "array"}, {"type": "object", "properties": {"a": {"type": "whole"}}}]
)
def test_a_broken_schema_is_the_hosts_mistake(schema):
    with pytest.raises(ciel.DefinitionError, match="'low'"):
        low_level(schema)


def test_a_reference_is_never_fetched(tmp_path):
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)

    (tmp_path / "s.json").write_text("{}")
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        for target in (f"http://127.0.0.1:{server.server_port}/s", (tmp_path / "s.json").as_uri()):
            with pytest.raises(ciel.DefinitionError, match="never fetched"):
                low_level({"a": {"$ref": target}})
    assert requests == []


@pytest.mark.parametrize("tags", ["", "null", '["a"]', None])
def test_unrelated_text_changes_nothing(tags):
    def label(team: str, urgent: bool = False, tags: list[str] | None = None, days: int = 1):
        return tags

    others = [{"team": "sales"}, {"team": "finance"}, {"team": "true", "urgent": True}]
    results = [call_tool(label, {**other, "tags": tags}) for other in others]
    assert len({result.text for result in results}) == 1


def test_a_huge_list_of_wrong_values_is_refused_without_trying_to_repair_each():
    events = 0

    def count(frame, event, argument):
        nonlocal events
        events += 1

    async def refuse():
        sys.setprofile(count)
        try:
            return await TOOLBOX.acall("find", json.dumps({"ids": ["x"] * 300_000}))
        finally:
            sys.setprofile(None)

    assert "300,000 values" in asyncio.run(refuse()).text
    assert events < 10 * 300_000  # Reading a value takes a few calls, and decoding one takes 30.
