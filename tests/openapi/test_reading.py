"""Descriptions as people write and save them, and broken ones."""

import copy
import gzip
import json
import re

import jsonschema_rs
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import shared_data
from support_openapi import (
    FORM,
    TEXT,
    arguments_of,
    body,
    document,
    fault_of,
    is_refused,
    one,
    parameter,
    record,
    ref,
    tools_of,
)

YAML = """\
openapi: 3.0.3
x-common: &common {in: query, required: true}
paths:
  /año:
    get:
      operationId: op
      summary: "Smile \\ud83d\\ude00"
      parameters:
        - <<: *common
          name: on
          schema: {type: string, enum: [NO, yes, 2024-01-31, 12:30, 010, 1.10, 7, true]}
      responses:
        200: {description: fine}
"""


@pytest.fixture
def saved(offer, tmp_path):
    def save(data):
        (tmp_path / "api").write_bytes(data.encode() if isinstance(data, str) else data)
        return offer(tmp_path / "api")

    return save


@pytest.mark.parametrize(
    "data",
    [
        YAML,
        YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.encode("cp1252"),
        gzip.compress(f"---\n{YAML}...\n".encode()),
    ],
    ids=["plain", "windows", "utf-16", "cp1252", "gzip"],
)
def test_yaml_keeps_its_words_as_text(saved, api, data):
    shop = saved(data)
    spec = tools_of(shop)["op"].spec
    words = ["NO", "yes", "2024-01-31", "12:30", "010", "1.10", "7", "true"]
    assert spec.parameters["properties"]["on"]["enum"] == words
    assert spec.parameters["required"] == ["on"]
    assert spec.description.startswith("Smile 😀")
    shop.ok("op", on="NO")
    assert api.last.path == "/a%C3%B1o?on=NO"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)
)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        ('{\n\t"openapi": "3.0.0",\n\t"paths": {,}\n}', "line 3, column 12"),
        ("openapi: 3.0.0\npaths:\n  a: b: c\n", "line 3"),
        ("openapi: 3.0.0\npaths:\n\t/a: {}\n", "line 3.*spaces, not tabs"),
        ("openapi: 3.0.0\npaths: &a {b: *a}", "line 2: the alias"),
        (BOMB, r"line \d+: its aliases expand to over 1,000,000 values"),
        (MERGES, "its aliases expand"),
        ("a: " + "[" * 300 + "]" * 300, "nested more than 200"),
        ('{"a":' + "[" * 200_000, "nested too deeply"),
        ("<!doctype html>", "web page"),
        ("", 'no key "openapi"'),
        ("swagger: '1.2'", "its version is '1.2'"),
        (gzip.compress(YAML.encode())[:40], "damaged"),
    ],
    ids=range(12),
)
def test_a_broken_file_is_a_fault_with_its_cause(saved, data, problem):
    shop = saved(data)
    assert tools_of(shop) == {}
    assert re.search(f"description .*api cannot be used: .*{problem}", fault_of(shop))


def test_a_bad_operation_is_left_out_and_no_ref_is_fetched(offer, api):
    outside = {"$ref": f"{api.url}/other.json#/Pet"}
    operations = {
        "good": {},
        "partly": {"requestBody": body(record(pet=outside))},
        "outside": {"requestBody": body(outside)},
        "dangling": {"parameters": [{"$ref": "#/components/parameters/gone"}]},
        "circular": {"parameters": [{"$ref": "#/components/parameters/loop"}]},
        "nameless": {"parameters": [{"in": "query"}]},
    }
    paths = {f"/{n}": {"post": {"operationId": n, **each}} for n, each in operations.items()}
    paths |= {"/../up": {"get": {}}, "/text": {"get": "nonsense"}, "/file": outside}
    paths["/typo"] = {"gte": {}}
    shop = offer(document(paths, parameters={"loop": {"$ref": "#/components/parameters/loop"}}))
    assert set(tools_of(shop)) == {"good", "partly"}
    for word in (
        "'outside'",
        "'dangling'",
        "'circular'",
        "'nameless'",
        "get_up",
        "get_text",
        "/file",
    ):
        assert word in fault_of(shop)
    assert "'gte' in '/typo' is no HTTP method" in fault_of(shop)
    assert "A value is not checked" in fault_of(shop)
    assert api.requests == []


def test_names_and_the_parameters_of_a_path(offer):
    item = {
        "parameters": [parameter("n", schema={"type": "integer"}), parameter("m")],
        "get": {"operationId": "pets/list", "parameters": [parameter("n", schema=TEXT)]},
        "put": {"operationId": "pets/list"},
        "delete": {},
    }
    shop = offer(document({"/pets/{id}": item}))
    assert set(tools_of(shop)) == {"pets_list", "pets_list_2", "delete_pets_id"}
    assert arguments_of(shop, "pets_list") == {"id", "n", "m"}
    assert not is_refused(shop, "pets_list", id="1", n="a")
    assert is_refused(shop, "pets_list_2", id="1", n="a")


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        (ref("Tree") | {"nullable": True}, None, [1]),
        (ref("Tree"), {"kids": [{"kids": []}]}, {"kids": [{"kids": [1]}]}),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"type": "string", "pattern": "([", "required": True, "minLength": "x"}, "a", []),
        ({"type": "integer", "maximum": "3"}, 3, 4),
        ({"type": "string", "pattern": "^a"}, "a", "b"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, 1, []),
        (ref("Loop"), 1, []),
    ],
)
def test_schemas_of_every_dialect(offer, schema, good, bad):
    schemas = {
        "Tree": record(kids={"type": "array", "items": ref("Tree")}),
        "Loop": {"type": "integer", "allOf": [ref("Loop")]},
    }
    shop = offer(one(method="post", schemas=schemas, requestBody=body(record(["v"], v=schema))))
    assert not is_refused(shop, v=good)
    assert is_refused(shop, v=bad)


@pytest.mark.parametrize("width", [3, pytest.param(1500, marks=pytest.mark.slow)])
def test_a_long_schema_is_cut_for_the_model_but_checked_in_full(offer, width):
    schemas = {"L0": {"type": "integer"}}
    for level in range(1, 5):
        schemas[f"L{level}"] = record(**{f"field_{n}": ref(f"L{level - 1}") for n in range(90)})
    fields = {f"p{n}": ref("L4") for n in range(width)} | {"last": TEXT}
    shop = offer(one(method="post", schemas=schemas, requestBody=body(record(["last"], **fields))))
    shown = tools_of(shop)["op"].spec.parameters
    assert len(json.dumps(shown)) <= 12_000
    assert "[cut]" in json.dumps(shown["properties"])
    assert shown["required"] == ["last"]
    for leaf, refused in ((1, False), ("a", True)):
        deep = {"field_1": {"field_2": {"field_3": {"field_4": leaf}}}}
        assert is_refused(shop, last="a", **{f"p{width - 1}": deep}) is refused


def test_json_may_have_half_an_emoji(offer):
    shop = offer(
        one(parameters=[parameter("q", schema=record(**{"😀\ud83d\ude00\ude00\ud83d": {}}))])
    )
    shown = tools_of(shop)["op"].spec.parameters["properties"]["q"]
    assert list(shown["properties"]) == ["😀😀\ufffd\ufffd"]


def _places(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


@pytest.mark.slow
def test_any_damage_to_one_operation_leaves_valid_schemas_and_the_other_operations(offer):
    value = {"type": "array", "items": ref("A"), "enum": [[]], "nullable": True, "maxItems": 1}
    schema = {"allOf": [record(["a"], a=value)], "oneOf": [record(b=TEXT), ref("A")]}
    operation = {
        "tags": ["t"],
        "summary": "s",
        "parameters": [parameter("p", "path", value, style="label"), parameter("h", "header")],
        "requestBody": body(schema, FORM, encoding={"a": {"style": "form", "contentType": "a/b"}}),
        "responses": {"200": {"content": {"text/csv": {}}}},
    }
    junk = [
        None,
        True,
        -1,
        1e999,
        "",
        "\ud800",
        [],
        [None],
        [[]],
        {},
        {"$ref": "#/paths"},
        {"$ref": 1},
    ]

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=False))
    def check(random):
        damaged = json.loads(json.dumps(operation))
        for node, key in random.sample(list(_places(damaged)), 3):
            node[key] = copy.deepcopy(random.choice(junk))
        paths = {"/a/{p}": {"post": damaged}, "/b": {"get": {}}}
        tools = tools_of(offer(document(paths, schemas={"A": record(c=ref("A"))})))
        assert "get_b" in tools
        for tool in tools.values():
            jsonschema_rs.validator_for(tool.spec.parameters)
            jsonschema_rs.validator_for(tool.full_schema())

    check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "count"),
    [
        *[("stripe.yaml.gz", 468), ("xero.yaml.gz", 235), ("discord.json.gz", 242)],
        *[("slack.json.gz", 174), ("kubernetes.json.gz", 1123), ("oai-3.2-tags.yaml", 4)],
        *[("oai-petstore-expanded.yaml", 4), ("oai-tictactoe.yaml", 3)],
    ],
)
def test_real_descriptions_load_with_all_their_operations(offer, api, name, count):
    shop = offer(shared_data("openapi") / name)
    tools = tools_of(shop)
    assert (len(tools), fault_of(shop)) == (count, "")
    for tool in tools.values():
        assert len(json.dumps(tool.spec.parameters)) <= 12_000
        jsonschema_rs.validator_for(tool.spec.parameters)
    for tool in list(tools.values())[::7]:
        jsonschema_rs.validator_for(tool.full_schema())
    if name.startswith("slack"):
        assert not any("token" in tool.spec.parameters["properties"] for tool in tools.values())
    if name.startswith("stripe"):
        shop.ok("PostCheckoutSessions", line_items=[{"price": "p", "quantity": 2}], success_url="s")
        assert (
            api.last.body
            == b"line_items%5B0%5D%5Bprice%5D=p&line_items%5B0%5D%5Bquantity%5D=2&success_url=s"
        )
