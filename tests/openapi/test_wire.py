"""What a call sends, and where an argument can never go."""

import json
from email import message_from_bytes, policy
from urllib.parse import parse_qsl, unquote, urlsplit

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support_openapi import (
    FORM,
    TEXT,
    arguments_of,
    body,
    document,
    is_refused,
    one,
    parameter,
    record,
    ref,
    tools_of,
)

VALUES = ("blue", ["blue", "black"], {"R": 100, "G": 200})
BINARY = {"type": "string", "format": "binary"}


@pytest.mark.parametrize(
    ("location", "style", "explode", "expected"),
    [  # These follow the table of styles in the OpenAPI specification.
        ("path", "matrix", False, [";c=blue", ";c=blue,black", ";c=R,100,G,200"]),
        ("path", "matrix", True, [";c=blue", ";c=blue;c=black", ";R=100;G=200"]),
        ("path", "label", False, [".blue", ".blue,black", ".R,100,G,200"]),
        ("path", "label", True, [".blue", ".blue.black", ".R=100.G=200"]),
        ("path", "simple", False, ["blue", "blue,black", "R,100,G,200"]),
        ("path", "simple", True, ["blue", "blue,black", "R=100,G=200"]),
        ("query", "form", False, ["?c=blue", "?c=blue,black", "?c=R,100,G,200"]),
        ("query", "form", True, ["?c=blue", "?c=blue&c=black", "?R=100&G=200"]),
        ("query", "spaceDelimited", False, [None, "?c=blue%20black", "?c=R%20100%20G%20200"]),
        ("query", "pipeDelimited", False, [None, "?c=blue%7Cblack", "?c=R%7C100%7CG%7C200"]),
        ("query", "deepObject", True, [None, None, "?c%5BR%5D=100&c%5BG%5D=200"]),
        ("header", "simple", False, ["blue", "blue,black", "R,100,G,200"]),
        ("header", "simple", True, ["blue", "blue,black", "R=100,G=200"]),
        ("cookie", "form", False, ["c=blue", "c=blue,black", "c=R,100,G,200"]),
        ("cookie", "cookie", True, ["c=blue", "c=blue; c=black", "R=100; G=200"]),
    ],
)
def test_every_style(offer, api, location, style, explode, expected):
    path = "/{c}" if location == "path" else "/"
    shop = offer(one(path, parameters=[parameter("c", location, style=style, explode=explode)]))
    for value, wanted in zip(VALUES, expected, strict=True):
        shop.ok("op", c=value)
        sent = api.last.headers["c"] or api.last.headers["cookie"] or api.last.path[1:]
        assert wanted in (None, sent)


def test_swaggers_lists_and_forms(offer, api):
    lists = [
        {"name": name, "in": "query", "type": "array", "items": TEXT, "collectionFormat": name}
        for name in ("csv", "ssv", "tsv", "pipes", "multi")
    ]
    fields = [{"name": "on", "in": "formData", "type": "boolean", "required": True}]
    operation = {"operationId": "op", "parameters": lists + fields}
    shop = offer(
        {"swagger": "2.0", "paths": {"/x": {"post": operation}}}, base_url=api.url + "/v1/"
    )
    shop.ok("op", on=True, **{each["name"]: ["a", "b"] for each in lists})
    assert api.last.path == "/v1/x?csv=a,b&ssv=a%20b&tsv=a%09b&pipes=a%7Cb&multi=a&multi=b"
    assert (api.last.body, api.last.headers["content-type"]) == (b"on=true", FORM)
    assert is_refused(shop)


def test_content_parameters_reserved_characters_and_a_query_in_the_path(offer, api):
    parameters = [
        {"name": "where", "in": "query", "content": {"application/json": {"schema": {}}}},
        parameter("file", allowReserved=True),
        parameter("n", schema={"type": ["integer", "null"]}),
    ]
    shop = offer(one("/x?op=list#second", parameters=parameters))
    shop.ok("op", where={"a": [1]}, file="a/b:c&d=e#f", n=3.0)
    assert api.last.path == "/x?op=list&where=%7B%22a%22%3A%5B1%5D%7D&file=a/b:c%26d%3De%23f&n=3"
    shop.ok("op", n=None)
    assert api.last.path == "/x?op=list"


def test_what_openapi_3_2_adds(offer, api):
    whole = {"name": "q", "in": "querystring", "content": {FORM: {"schema": record(a=TEXT)}}}
    item = {
        "query": {"operationId": "find", "requestBody": body(record(text=TEXT))},
        "additionalOperations": {"COPY": {"operationId": "copy", "parameters": [whole]}},
    }
    shop = offer(document({"/x": item}, version="3.2.0"))
    shop.ok("find", text="é")
    assert (api.last.method, api.last.body.decode()) == ("QUERY", '{"text":"é"}')
    shop.ok("copy", q={"a": "b c"})
    assert (api.last.method, api.last.path) == ("COPY", "/x?a=b%20c")
    assert [tool.read_only for tool in map(tools_of(shop).get, ["find", "copy"])] == [True, False]


def test_a_form_has_brackets_where_the_description_says_so(offer, api):
    schema = record(items={}, tags={}, options={})
    encoding = {"items": {"style": "deepObject", "explode": True}}
    shop = offer(one(method="post", requestBody=body(schema, FORM, encoding=encoding)))
    shop.ok("op", items=[{"price": {"id": "p"}, "gift": False}], tags=["a", "b"], options={"k": 1})
    assert parse_qsl(api.last.body.decode()) == [
        *[("items[0][price][id]", "p"), ("items[0][gift]", "false")],
        *[("tags", "a"), ("tags", "b"), ("options", '{"k":1}')],
    ]


def test_files_are_uploaded_in_the_order_of_the_description(offer, api):
    schema = record(about={"type": "object"}, files={"type": "array", "items": BINARY})
    shop = offer(one(method="post", requestBody=body(schema, "multipart/form-data")))
    image = {"base64": "AP8=", "filename": 'a"\r\nX-Other: 1.png'}
    shop.ok("op", files=[image, "/etc/hostname"], about={"n": 1})
    head = f"Content-Type: {api.last.headers['content-type']}\r\n\r\n".encode()
    parts = list(message_from_bytes(head + api.last.body, policy=policy.HTTP).iter_parts())
    assert [(part.get_content_type(), part.get_payload(decode=True)) for part in parts] == [
        ("application/json", b'{"n":1}'),
        ("image/png", b"\0\xff"),
        ("application/octet-stream", b"/etc/hostname"),
    ]
    assert parts[1]["X-Other"] is None
    for file in ({"base64": "?"}, {}, {"text": "a", "content_type": "a/b\r\nX-Other: 1"}):
        assert is_refused(shop, files=[file])


@pytest.mark.parametrize(
    ("schema", "media_type", "value", "sent"),
    [
        ({"type": "array"}, "application/json", [1, None], b"[1,null]"),
        (TEXT, "application/json", "a", b'"a"'),
        ({"type": "object"}, "application/merge-patch+json", {"a": None}, b'{"a":null}'),
        ({"type": "object"}, FORM, {"a": "b"}, b"a=b"),
        (record(a=TEXT), "application/xml", "<a/>", b"<a/>"),
        (BINARY, "image/png", {"base64": "AP8"}, b"\0\xff"),
    ],
)
def test_other_bodies_are_one_argument(offer, api, schema, media_type, value, sent):
    offer(one(method="put", requestBody=body(schema, media_type))).ok("op", body=value)
    assert (api.last.body, api.last.headers["content-type"]) == (sent, media_type)


def test_all_of_and_one_of_become_arguments_without_read_only_fields(offer, api):
    schemas = {
        "Id": {"type": "integer", "readOnly": True},
        "Pet": record(["id", "tag"], id=ref("Id"), tag=TEXT),
        "Cat": record(["lives"], lives={"type": "integer"}),
        "Dog": record(["bark"], bark=TEXT, mate={"allOf": [ref("Pet"), {"required": ["id"]}]}),
    }
    schema = {"allOf": [ref("Pet"), {"oneOf": [ref("Cat"), ref("Dog")]}]}
    shop = offer(one(method="post", schemas=schemas, requestBody=body(schema)))
    assert arguments_of(shop) == {"tag", "lives", "bark", "mate"}
    assert "(lives) or (bark, mate)" in tools_of(shop)["op"].spec.description
    shop.ok("op", tag="a", lives="9")
    assert json.loads(api.last.body) == {"tag": "a", "lives": 9}
    assert not is_refused(shop, tag="a", bark="b", mate={"tag": "c"})
    assert is_refused(shop, tag="a")
    assert is_refused(shop, tag="a", lives=9, id=1)


def test_a_subtype_has_its_parents_fields_although_the_parent_lists_it(offer):
    schemas = {
        "Pet": record(tag=TEXT) | {"oneOf": [ref("Cat"), ref("Dog")]},
        "Cat": {"allOf": [ref("Pet"), record(lives={}, mate=ref("Pet"))]},
        "Dog": {"allOf": [ref("Pet"), record(bark={})]},
    }
    shop = offer(one(method="post", schemas=schemas, requestBody=body(ref("Cat"))))
    assert arguments_of(shop) == {"tag", "lives", "mate"}
    assert not is_refused(shop, mate={"tag": "a", "bark": 1})
    assert is_refused(shop, mate={"tag": []})


def test_an_optional_body_may_be_left_out_but_not_half_given(offer, api):
    shop = offer(one(method="post", requestBody=body(record(["a"], a={}, b={}), required=False)))
    shop.ok("op")
    assert api.last.body == b""
    assert "a" in shop.result("op", b=1).error
    assert not is_refused(shop, a=1)


def test_odd_and_clashing_names(offer, api):
    names = ["$top", "ids[]", "ids", "Sent<", "page.size", "id", "response_fields"]
    parameters = [parameter("id", "path"), *map(parameter, names)]
    shop = offer(one("/{id}", "put", parameters=parameters, requestBody=body(record(id={}))))
    shop.ok("op", id=1, query_id=2, body_id=3, top=4, query_ids=5, ids=6, Sent_lt=7, page_size=8)
    assert unquote(api.last.path) == "/1?$top=4&ids[]=5&ids=6&Sent<=7&page.size=8&id=2"
    assert api.last.body == b'{"id":3}'


def test_a_value_cannot_leave_its_path_segment(offer, api):
    paths = {"/files/{name}": {"get": {"operationId": "op"}}, "/files/{name}/key": {"get": {}}}
    shop = offer(document(paths), tools=["op"])
    for value in [
        "",
        ".",
        "..",
        "../admin",
        "a/../../b",
        "..\\b",
        "%2e%2e",
        "..;",
        "a/key",
        "a//b",
    ]:
        assert shop.toolbox.call("op", {"name": value}).error_kind == "invalid_arguments", value
    assert api.requests == []
    shop.toolbox.call("op", {"name": "docs/a b?c#d"})
    assert api.last.path == "/files/docs%2Fa%20b%3Fc%23d"


def test_a_value_cannot_spell_the_path_of_another_operation(offer, api):
    paths = ["/users/me", "/users/{who}/files/{file}", "/{kind}/all"]
    spec = document({path: {"delete": {}} for path in paths} | {"/users/list": {"get": {}}})
    spec["paths"]["/users/{who}"] = {"delete": {"operationId": "op"}}
    shop = offer(spec, tools=["op"])
    for name in ("me", "ME", "ana/files/a", "ana/files/docs/a"):
        assert "another operation" in shop.result("op", who=name).error, name
    assert api.requests == []
    for name in ("all", "list", "ana/other/a"):
        shop.ok("op", who=name)


def test_a_whole_number_is_sent_without_a_fraction(offer, api):
    shop = offer(one(method="post", parameters=[parameter("n")], requestBody=body(record(a={}))))
    shop.ok("op", n=3.0, a=[{"b": 3.0}, 0.5])
    assert (api.last.path, api.last.body) == ("/x?n=3", b'{"a":[{"b":3},0.5]}')


def test_a_value_cannot_set_another_header_or_cookie(offer, api):
    headers = [
        "X-Note",
        "Host",
        "Authorization",
        "Content-Length",
        "X-HTTP-Method-Override",
        "X-Own",
    ]
    parameters = [parameter(name, "header") for name in headers]
    parameters += [parameter("c", "cookie"), parameter("raw", "cookie", style="cookie")]
    shop = offer(one(parameters=parameters), headers={"x-own": "1", "Cookie": "sid=the-hosts"})
    assert arguments_of(shop) == {"X-Note", "c", "raw"}
    assert is_refused(shop, **{"X-Note": "a\r\nX-Other: 1"})
    assert is_refused(shop, raw="a;sid=mine")
    assert is_refused(shop, c={"sid": "mine"})
    shop.ok("op", c="a; sid=mine")
    assert api.last.headers["cookie"] == "sid=the-hosts; c=a%3B%20sid%3Dmine"


def test_any_text_arrives_as_it_was_given_or_is_refused(offer, api):
    parameters = [parameter("p", "path", TEXT), parameter("q", schema=TEXT)]
    shop = offer(
        one("/a/{p}/b", "post", parameters=parameters, requestBody=body(record(f=TEXT), FORM))
    )

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(st.text("./\\%&=?#;+ \r\n2eé😀a", min_size=1, max_size=6))
    def check(text):
        if not is_refused(shop, p=text, q=text, f=text):
            url = urlsplit(api.last.path)
            assert list(map(unquote, url.path.split("/"))) == ["", "a", text, "b"]
            assert parse_qsl(url.query) + parse_qsl(api.last.body.decode()) == [
                ("q", text),
                ("f", text),
            ]

    check()
