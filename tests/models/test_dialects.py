"""Schemas as each vendor is sent them."""

import datetime
import enum
import json
import math
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ciel.runtime import ToolSpec
from ciel_models._dialects import anthropic_strict, gemini, general, openai_strict
from support import shared_data
from support_dialects import check, check_bytes, validator


class Size(enum.IntEnum):
    SMALL = 1


class Card(pydantic.BaseModel):
    kind: Literal["card"]
    number: str = pydantic.Field(pattern=r"^\d+$", min_length=4)


class Bank(pydantic.BaseModel):
    kind: Literal["bank"]
    branch: str | None = None


class Order(pydantic.BaseModel):
    payment: Annotated[Card | Bank, pydantic.Field(discriminator="kind")]
    size: Size = pydantic.Field(description="How large.")
    day: datetime.date
    page: int = pydantic.Field(1, gt=0, description="Which page.")


class Tree(pydantic.BaseModel):
    title: str
    children: list["Tree"]


ORDER = Order.model_json_schema()
AN_ORDER = {"payment": {"kind": "card", "number": "1234"}, "size": 1, "day": "2020-01-01"}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


@given(st.binary(min_size=60, max_size=300))
def test_any_schema_keeps_each_vendors_rules(data):
    check_bytes(data)


def test_every_bfcl_function_keeps_each_vendors_rules_and_its_parameters():
    lines = (
        (shared_data("bfcl") / "simple_python.questions.jsonl")
        .read_text(encoding="utf-8")
        .splitlines()
    )
    for line in lines:
        for function in json.loads(line)["function"]:
            schema = ToolSpec("f", "", function["parameters"]).parameters
            check(schema, [])
            assert list(gemini(schema)["properties"]) == list(schema["properties"])


def test_a_pydantic_model_keeps_its_meaning():
    check(ORDER, [AN_ORDER])
    for dialect in (general, gemini, anthropic_strict):
        assert validator(dialect(ORDER)).is_valid(AN_ORDER)
        assert not validator(dialect(ORDER)).is_valid({**AN_ORDER, "payment": {"kind": "cash"}})


def test_what_a_vendor_refuses_is_told_in_the_description():
    page = gemini(ORDER)["properties"]["page"]
    assert page["description"] == "Which page. (default: 1; exclusiveMinimum: 0)"
    assert general(ORDER)["properties"]["page"] == ORDER["properties"]["page"]


def test_openai_strict_demands_everything_and_takes_null_for_what_is_optional():
    strict = validator(openai_strict(ORDER))
    assert strict.is_valid({**AN_ORDER, "page": None})
    assert not strict.is_valid(AN_ORDER)
    assert not strict.is_valid({**AN_ORDER, "page": 1, "size": None})


@pytest.mark.parametrize(
    "loose", [{}, {"type": "object"}, {"type": "array"}, {**having(), "additionalProperties": {}}]
)
def test_free_form_values_are_never_forced_into_strict_mode(loose):
    assert openai_strict(having(a=loose)) is None
    assert anthropic_strict(having(a=loose)) is None


def test_recursion():
    schema = ToolSpec("f", "", Tree.model_json_schema()).parameters
    check(schema, [{"title": "a", "children": [{"title": "b", "children": []}]}])
    assert general(schema)["required"] == ["title", "children"]
    assert gemini(schema)["$defs"]["Tree"]["required"] == ["title"]
    assert openai_strict(schema)
    assert anthropic_strict(schema) is None


def test_a_choice_at_the_top_becomes_one_object():
    choice = [having(id={"type": "integer"}), having(id={"type": "string"}, name={})]
    schema = general({"type": "object", "oneOf": choice})
    assert schema["properties"]["id"] == {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    assert (list(schema["properties"]), schema["required"]) == (["id", "name"], [])
    assert "anyOf" in schema["description"]
    assert openai_strict({"type": "object", "oneOf": [having(a={"type": "null"})]}) is None


@pytest.mark.parametrize("behind_a_reference", [False, True])
@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (True, {"anyOf": [{"type": "integer"}, {}]}),
        ({"type": "string"}, {"anyOf": [{"type": "integer"}, {"type": "string"}]}),
        (False, {"type": "integer"}),
    ],
)
def test_a_branch_does_not_type_the_parameters_of_another(others, expected, behind_a_reference):
    by_name = {**having(name={"type": "string"}), "additionalProperties": others}
    schema = {"anyOf": [having(id={"type": "integer"}), by_name]}
    if behind_a_reference:
        schema = {"allOf": [{"$ref": "#/$defs/choice"}], "$defs": {"choice": schema}}
    check(schema, [{"name": "a", "id": "text"}, {"id": 1, "name": 2}])
    assert general(schema)["properties"]["id"] == expected
    assert "anyOf" in general(schema)["description"]
    assert openai_strict(schema) is None


def test_a_reference_under_an_inner_id_is_not_taken_for_the_roots():
    inner = {"$id": "urn:a", "$defs": {"b": {"type": "string"}}, "$ref": "#/$defs/b"}
    check({**having(a=inner), "$defs": {"b": {"type": "integer"}}}, [{"a": "text"}])


def test_older_drafts_and_slips_are_mended():
    schema = having(
        pair={"type": "array", "items": [{"type": "string"}, {"$ref": "#/definitions/n"}]},
        name={"type": "string", "required": True, "pattern": r"^\p{L}+$"},
        limit={"type": "number", "maximum": math.inf, "default": math.nan},
        code={"type": "string", "pattern": "(unclosed"},
        far={"$ref": "other.json#/a"},
    )
    mended = general({"$schema": "draft-04", **schema, "definitions": {"n": {"type": "integer"}}})
    check(mended, [{"pair": ["a", 1], "name": "ñ", "limit": 1e300, "far": 1}])
    assert mended["properties"]["pair"]["prefixItems"][1] == {"$ref": "#/$defs/n"}
    assert mended["properties"]["name"].keys() == {"type", "description"}
    assert mended["properties"]["far"] == {}
