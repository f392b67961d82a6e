import pytest


def test_a_request_needs_approval(configure, site):
    result = configure(approver=None).result("http_request", method="POST", url=site.url)
    assert result.error_kind == "denied"
    assert site.requests == []


@pytest.mark.parametrize(
    ("body", "headers", "sent", "content_type"),
    [
        ({"a": "ñ"}, None, '{"a": "ñ"}', "application/json"),
        ('{"a":1}', None, '{"a":1}', "application/json"),
        ("año", None, "año", "text/plain; charset=utf-8"),
        ("a,b", {"Content-Type": "text/csv"}, "a,b", "text/csv"),
    ],
)
def test_bodies(web, site, body, headers, sent, content_type):
    url = site.add("/", status=201, Location="/items/1")
    answer = web.ok("http_request", method="post", url=url, body=body, headers=headers)
    assert (answer["status"], answer["headers"]) == (201, {"location": "/items/1"})
    [request] = site.requests
    assert (request.method, request.body.decode()) == ("POST", sent)
    assert request.headers.get_all("Content-Type") == [content_type]


@pytest.mark.parametrize(
    "headers",
    [{"Host": "a"}, {"content-length": "0"}, {"A": "b\r\nC: d"}, {"A b": "c"}, {"A": "ñ"}],
)
def test_headers_cannot_reshape_the_request(web, site, headers):
    assert "header" in web.refusal("http_request", method="GET", url=site.url, headers=headers)
    assert site.requests == []


@pytest.mark.parametrize(
    ("status", "then"), [(302, ("GET", b"")), (303, ("GET", b"")), (307, ("POST", b"data"))]
)
def test_redirects_of_a_post(web, site, status, then):
    url = site.add("/", status=status, Location="/next", Set_Cookie="seen=1")
    web.ok("http_request", method="POST", url=url, body="data")
    assert (site.requests[1].method, site.requests[1].body) == then
    assert site.requests[1].headers["Cookie"] == "seen=1"


def test_an_approved_body_does_not_go_to_another_origin(web, site, other_site):
    url = site.add("/", status=307, Location=other_site.url)
    assert "new call" in web.refusal("http_request", method="PUT", url=url, body="data")
    assert other_site.requests == []


def test_a_failure_tells_whether_the_server_may_have_acted(web, site):
    broken = site.add("/", b"short", Content_Length="99", Connection="close")
    assert "may have carried out" in web.refusal("http_request", method="DELETE", url=broken)
    unsent = web.refusal("http_request", method="DELETE", url="http://unknown.test/")
    assert "may have" not in unsent


def test_head_and_long_answers(web, site):
    url = site.add("/", b"x" * 50_000)
    assert web.ok("http_request", method="HEAD", url=url)["body"] == ""
    assert "sends the POST again" in web.ok("http_request", method="POST", url=url)["note"]


def test_an_object_is_sent_as_a_form_when_the_header_says_so(web, site):
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    body = {"q": "ñ &b", "tag": [1, 2], "all": True, "unset": None}
    web.ok("http_request", method="POST", url=site.add("/"), headers=headers, body=body)
    assert site.requests[0].body == b"q=%C3%B1+%26b&tag=1&tag=2&all=true"
