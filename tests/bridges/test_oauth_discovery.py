"""What an MCP server says about its OAuth settings is not trusted."""

import ipaddress
import socket
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ciel
import ciel_http._settings
from ciel_ledger import Connections, Ledger, SignInError
from ciel_ledger._connections.discovery import challenge_scopes, needs_more_scope
from support_mcp import ProtectedServer

RESOURCE = "/.well-known/oauth-protected-resource/mcp"
ISSUER = "/.well-known/oauth-authorization-server"
ELSEWHERE = "https://elsewhere.invalid"  # Each test expects a refusal before it is looked up.


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('ledger')}/ledger.db"
    with Ledger(url, token_keys=["k" * 32]) as ledger:
        yield ledger


@pytest.fixture
def server():
    with ProtectedServer(users={}) as server:
        server.documents = {
            RESOURCE: {"resource": server.url, "authorization_servers": [server.origin]},
            ISSUER: {
                "issuer": server.origin,
                "authorization_endpoint": f"{server.origin}/authorize",
                "token_endpoint": f"{server.origin}/token",
                "registration_endpoint": f"{server.origin}/register",
                "code_challenge_methods_supported": ["S256"],
            },
            "/register": {"client_id": "issued"},
        }
        yield server


@pytest.fixture
def begin(ledger, server, request):
    """A function that begins a sign-in, and returns the query of its link."""

    def begin():
        link = Connections(ledger, toolbox.config).begin(
            ciel.Connection("crm", resource=server.url),
            tenant_id=request.node.name[-100:],
            user="ann",
            redirect_uri="https://app.invalid/connect",
        )
        return {key: value for key, [value] in parse_qs(urlsplit(link).query).items()}

    with ciel.Toolbox() as toolbox:
        yield begin


def refusal(begin, kind="failed"):
    with pytest.raises(SignInError) as caught:
        begin()
    assert caught.value.kind == kind
    return str(caught.value)


def test_a_client_is_registered_once(server, begin):
    server.challenge = 'Basic scope="no", Bearer realm="a, scope=no", scope="read write"'
    query = begin()
    assert (query["client_id"], query["scope"]) == ("issued", "read write")
    assert (query["resource"], query["code_challenge_method"]) == (server.url, "S256")
    begin()
    [registration] = [seen.body for seen in server.seen if seen.path == "/register"]
    assert registration["application_type"] == "web"


@pytest.mark.parametrize(
    ("place", "key", "value", "problem"),
    [
        (RESOURCE, "resource", f"{ELSEWHERE}/mcp", "not this server"),
        (RESOURCE, "resource", "ORIGIN/mc", "not this server"),
        (RESOURCE, "resource", None, "not this server"),
        (RESOURCE, "authorization_servers", "ORIGIN", "no authorization server"),
        (RESOURCE, "padding", "x" * 300_000, "over 256 KiB"),
        (ISSUER, "issuer", "ORIGIN/other", "another issuer"),
        (ISSUER, "code_challenge_methods_supported", ["plain"], "PKCE"),
        (ISSUER, "code_challenge_methods_supported", None, "PKCE"),
        (ISSUER, "authorization_endpoint", "javascript:alert(1)", "must be an https address"),
        (ISSUER, "authorization_endpoint", "http://elsewhere.invalid/", "must be an https address"),
        (ISSUER, "token_endpoint", "http://elsewhere.invalid/", "must be an https address"),
        (ISSUER, "token_endpoint", "https://a@elsewhere.invalid/", "must be an https address"),
        (ISSUER, "token_endpoint", 7, "must be an https address"),
        (ISSUER, "registration_endpoint", None, "give its client_id"),
        ("/register", "client_id", ["a"], "no client_id"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_wrong_document_is_refused(server, begin, place, key, value, problem):
    value = value.replace("ORIGIN", server.origin) if isinstance(value, str) else value
    server.documents[place][key] = value
    assert problem in refusal(begin)


def test_an_outage_is_not_taken_for_an_older_server(server, begin):
    server.documents[RESOURCE] = (503, {}, b"")
    assert "HTTP 503" in refusal(begin, "unavailable")


def test_a_silent_server_meets_a_deadline(server, begin, monkeypatch):
    monkeypatch.setattr("ciel_ledger._connections.discovery.MOST_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        server.url = f"http://127.0.0.1:{silent.getsockname()[1]}/mcp"
        refusal(begin, "unavailable")


def test_a_redirect_is_followed_only_within_the_origin(server, begin):
    server.documents["/moved"] = server.documents[ISSUER]
    server.documents[ISSUER] = (302, {"location": "/moved"}, b"")
    assert begin()["client_id"] == "issued"
    with ProtectedServer() as other:
        server.documents[ISSUER] = (302, {"location": other.origin + ISSUER}, b"")
        assert "no metadata" in refusal(begin)
    assert other.seen == []


@pytest.mark.parametrize("named_as", ["resource_metadata", "issuer", "registration_endpoint"])
def test_a_public_server_cannot_name_a_private_address(server, begin, monkeypatch, named_as):
    public = ipaddress.ip_address("127.0.0.1")
    monkeypatch.setattr(ciel_http._settings, "is_public", lambda address: address == public)
    try:
        private = ProtectedServer(host="127.0.0.2")
    except OSError:
        pytest.skip("this system has only one loopback address")
    if named_as == "resource_metadata":
        server.challenge = f'Bearer resource_metadata="{private.origin}/"'
    elif named_as == "issuer":
        server.documents[RESOURCE]["authorization_servers"] = [private.origin]
    else:
        server.documents[ISSUER][named_as] = private.origin
    with private:
        assert "public address" in refusal(begin)
    assert private.seen == []


@given(st.text(), st.lists(st.from_regex(r"[a-z:.]{1,8}", fullmatch=True), unique=True, max_size=4))
def test_a_challenge_is_read_whatever_is_quoted_beside_it(text, scopes):
    quoted = (text + ', error="insufficient_scope"').replace("\\", "\\\\").replace('"', '\\"')
    challenge = f'Bearer realm="{quoted}", Scope = "{" ".join(scopes)}", DPoP scope="other"'
    assert (challenge_scopes(challenge), needs_more_scope(challenge)) == (tuple(scopes), False)
    challenge_scopes(text)
