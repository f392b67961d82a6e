"""What the model learns of a response, and of a request that went wrong."""

import gzip
import socket
import threading

import pytest

import ciel
from support_openapi import document, one
from support_toolsets import Caller

KEY = "key-0123456789"
BOTH = document({"/x": {"get": {"operationId": "read"}, "post": {"operationId": "write"}}})


def test_json_text_and_files(offer, api):
    shop = offer(one())
    api.add(
        "/x", gzip.compress(b'{"a":1}'), "application/json", Content_Encoding="gzip", Link="<n>"
    )
    assert shop.ok("op") == {"status": 200, "headers": {"link": "<n>"}, "body": {"a": 1}}
    api.add("/x", "año".encode("latin-1"), "text/csv; charset=latin-1")
    assert shop.ok("op")["body"] == "año"
    api.add("/x", b"[" * 5000, "application/json")
    assert shop.ok("op")["body"] == "[" * 5000
    api.add("/x", b"", status=204)
    assert shop.ok("op") == {"status": 204, "body": None}
    png = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(20)
    api.add("/x", png, "application/octet-stream")
    assert shop.result("op").media == (ciel.Media(png, "image/png"),)


def test_the_model_narrows_a_large_answer(offer, api):
    shop = offer(one())
    rows = [{"id": n, "user": {"login": "ana", "bio": "x" * 100}} for n in range(2000)]
    api.add_json("/x", {"@odata.count": 2000, "rows": rows})
    assert (
        "response_fields can narrow such an answer to: @odata.count, rows" in shop.result("op").text
    )
    narrowed = shop.ok("op", response_fields=["rows[].user.login", "@odata.count", "nope"])
    assert narrowed["body"] == {"@odata.count": 2000, "rows": [{"user": {"login": "ana"}}] * 2000}
    assert "has no nope" in narrowed["note"]
    assert api.last.path == "/x"


def test_an_errors_status_and_body_reach_the_model_without_secrets(offer, api):
    shop = offer(one(), headers={"X-Api-Key": KEY})
    api.add_json("/x", {"error": f"{KEY} is over its limit"}, status=429, Retry_After="7")
    assert shop.refusal("op") == (
        "GET /x answered 429 Too Many Requests (Retry-After: 7): "
        '{"error": "[secret] is over its limit"}'
    )
    api.add("/x", b"x" * 3995 + KEY.encode(), status=500)
    assert "key-" not in (error := shop.refusal("op"))
    assert "[cut" in error


def test_a_write_without_an_answer_has_an_unknown_outcome(offer, api):
    shop = offer(BOTH)

    def hang_up(_):
        raise OSError

    api.add("/x", hang_up)
    assert [shop.result(name).error_kind for name in ("read", "write")] == [
        "failed",
        "outcome_unknown",
    ]
    api.add("/x", b"It went wrong.", status=500)
    read, write = shop.result("read"), shop.result("write")
    assert (read.error_kind, write.error_kind) == ("failed", "outcome_unknown")
    assert "500 Internal Server Error: It went wrong." in write.error
    assert [request.method for request in api.requests].count("POST") == 2


@pytest.mark.slow
def test_a_write_that_times_out_has_an_unknown_outcome(offer, api):
    shop, ended = offer(BOTH, timeout=1), threading.Event()
    shop.ok("read")
    api.add("/x", lambda _: ended.wait(30) and b"")
    assert shop.result("write").error_kind == "outcome_unknown"
    ended.set()


def test_a_write_that_could_not_connect_did_nothing(offer):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = offer(BOTH, base_url=f"http://127.0.0.1:{closed.getsockname()[1]}").result("write")
    assert isinstance(result.exception, ciel.ToolUnavailable)


def test_an_answer_that_is_too_long_does_not_make_a_write_fail(offer, api):
    shop = offer(BOTH)
    api.add("/x", gzip.compress(bytes(21_000_000), 1), Content_Encoding="gzip")
    assert "longer than 20,000,000 bytes" in shop.refusal("read")
    assert "do not repeat it" in shop.ok("write")["note"]


def test_a_redirect_keeps_credentials_only_at_home(open_toolbox, api, other_api):
    table = {"spec": BOTH, "base_url": api.url, "headers": {"X-Api-Key": KEY, "X-Plain": "1"}}
    config = {"openapi": {"shop": table, "allow_private": True}, "toolsets": ["shop"]}
    shop = Caller(open_toolbox(config=config))
    api.add("/x", status=307, Location="/y")
    shop.ok("write")
    assert (api.last.method, api.last.path, api.last.headers["x-api-key"]) == ("POST", "/y", KEY)

    api.add("/x", status=307, Location=other_api.add("/z", status=302, Location=f"{api.url}/back"))
    assert "was not carried out" in shop.refusal("write")
    assert other_api.requests == []
    shop.ok("read")
    assert api.last.path == "/back"
    for request in (other_api.last, api.last):
        assert request.headers["x-api-key"] is request.headers["x-plain"] is None

    api.add("/x", status=302, Location=f"{other_api.url}/z?key={KEY}")
    assert shop.ok("read")["status"] == 302
    assert len(other_api.requests) == 1

    api.add("/x", status=301, Location=other_api.add("/z", status=401))
    assert "gets no credentials" in shop.refusal("read")
    assert "base_url must be changed" in shop.refusal("write")
    api.add("/x", status=303, Location="/made")
    assert shop.ok("write")["headers"] == {"location": "/made"}


def test_the_proxy_of_an_api_carries_its_description_and_its_calls(offer, api, other_api):
    proxy = other_api
    proxy.add_json(f"{api.url}/api.json", one())
    proxy.add(f"{api.url}/x", b"from the proxy")
    shop = offer(f"{api.url}/api.json", proxy=proxy.url.replace("//", "//ana:s3cret-word@"))
    assert shop.ok("op")["body"] == "from the proxy"
    assert proxy.last.headers["proxy-authorization"].startswith("Basic ")
    assert api.requests == []


def test_the_common_proxy_carries_redirects_but_not_the_operators_calls(
    open_toolbox, api, other_api
):
    proxy, elsewhere = other_api, api.url.replace("127.0.0.1", "localhost") + "/z"
    table = {"spec": one(), "base_url": api.url}
    config = {"openapi": {"shop": table, "allow_private": True, "proxy": proxy.url}}
    api.add("/x", status=302, Location=elsewhere)
    Caller(open_toolbox(config=config)).ok("op")
    assert [request.path for request in api.requests] == ["/x"]
    assert [request.path for request in proxy.requests] == [elsewhere]


def test_the_operators_private_api_cannot_redirect_to_another_private_address(
    offer, api, other_api
):
    api.add("/x", status=302, Location=other_api.url)
    assert "allow_private" in offer(one()).refusal("op")
    assert other_api.requests == []


def test_a_refused_token_is_replaced_once(offer, api):
    asked = []

    class Vault:
        @ciel.hookimpl
        def ciel_connection_source(self):
            def source(request):
                asked.append((request.rejected, request.challenge))
                if request.rejected:
                    api.add("/x", lambda request: request.headers["authorization"].encode())
                return "new-token" if request.rejected else "old-token"

            return source

    api.add("/x", status=401, WWW_Authenticate="Bearer")
    shop = offer(BOTH, connection="shop", plugins=[Vault()])
    assert shop.toolbox.call("write", user="ana").data["body"] == "Bearer [secret]"
    assert asked == [(None, None), ("old-token", "Bearer")]
    assert api.last.headers["authorization"] == "Bearer new-token"
