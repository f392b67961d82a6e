"""Signing in, and keeping tokens."""

import json
import random
import sys
from typing import Annotated
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

import pytest

import ciel
import support
from ciel_ledger import Ledger, SignInError
from ledger.signing_in import ANN, BACK, EXPIRED
from support_oauth import CLIENT_ID, CLIENT_SECRET, KEY, as_json

NEW_KEY = "n" * 32


@pytest.fixture(scope="module")
def migrated_url(tmp_path_factory):
    """What differs between the databases is tested with sign-ins and refreshes."""
    with Ledger(url := f"sqlite:///{tmp_path_factory.mktemp('ledger')}/ciel.db") as ledger:
        ledger.pending()
    return url


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


def refusal(call, *arguments, **options):
    with pytest.raises(SignInError) as raised:
        call(*arguments, **options)
    return raised.value


# Links and callbacks


def test_the_link_has_pkce_the_scopes_and_extra_parameters(open_host, provider):
    table = provider.table(scopes="read write", authorize_params={"offline": True})
    table["authorize_url"] += "?realm=a+b"
    query = query_of(open_host({"git": table}).begin())
    assert (query["scope"], query["offline"], query["realm"]) == ("read write", "true", "a b")
    assert (query["redirect_uri"], len(query["code_challenge"])) == (BACK, 43)
    assert "resource" not in query


@pytest.mark.parametrize("other", [{"user": "bob"}, {"tenant_id": "globex"}])
def test_only_the_user_who_was_asked_can_begin_and_finish(host, other):
    id = host.start().pending[0].id
    assert refusal(host.begin, sign_in_id=id, **other).kind == "unknown"
    answer = host.provider.consent(host.begin(sign_in_id=id, note="private"))
    error = refusal(host.finish, answer, **other)
    assert (error.kind, error.note, host.provider.sent("authorization_code")) == (
        "unknown",
        None,
        [],
    )
    assert host.finish(query_of(answer)).note == "private"
    assert not host.is_connected(**other)


def test_a_state_works_once_in_time_and_for_its_own_connection(open_host, provider, sql):
    host = open_host({"git": provider.table(), "other": provider.table()})
    answer = provider.consent(host.begin())
    assert refusal(host.connections.finish, "other", answer, **ANN).kind == "unknown"
    assert refusal(host.finish, answer + "&state=x").kind == "unknown"
    host.finish(urlsplit(answer).query)
    assert refusal(host.finish, answer).kind == "unknown"
    late = provider.consent(host.begin())
    sql("UPDATE ciel_authorizations SET expires_at = (SELECT signed_in_at FROM ciel_grants)")
    assert refusal(host.finish, late).kind == "unknown"
    assert len(provider.sent("authorization_code")) == 1


def test_a_user_has_a_bounded_number_of_links(host, sql):
    links = [host.begin() for _ in range(22)]
    assert len(sql("SELECT id FROM ciel_authorizations")) == 20
    host.finish(host.provider.consent(links[-1]))


def test_a_refused_consent_leaves_the_call_waiting(host):
    host.start()
    state = query_of(host.begin(note="/chat"))["state"]
    answer = {"state": state, "error": "access_denied", "error_description": "No\x1b[2J"}
    error = refusal(host.finish, answer)
    assert (error.kind, error.note) == ("refused", "/chat")
    assert "access_denied (No [2J)" in str(error)
    assert len(host.ledger.pending(tenant_id="acme")) == 1


def test_the_code_of_another_issuer_is_sent_nowhere(open_host, provider):
    host = open_host({"git": provider.table(issuer="https://id.example")})
    assert "another issuer" in str(refusal(host.sign_in))
    assert provider.sent("authorization_code") == []


def test_any_callback_gets_a_sign_in_error(host):
    rng = random.Random(15)
    pieces = ["state=", "code=", "&", "?", "#", "%00", "%ff", "\ud800", "http://[", "x" * 40_000]
    for _ in range(60):
        assert refusal(host.finish, "".join(rng.choices(pieces, k=5))).kind == "unknown"
    assert refusal(host.finish, {"state": ["a"]}).kind == "unknown"


@pytest.mark.parametrize(
    "bad",
    [{"user": None}, {"note": "x" * 2001}, {"redirect_uri": "http://app.example/back"}],
)
def test_a_hosts_mistake_in_begin_raises(host, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        host.begin(**bad)


def test_plain_http_needs_the_operators_word(open_host, provider):
    table = provider.table(authorize_url="http://gitea:3000/authorize", allow_http=True)
    link = open_host({"git": table}).begin(redirect_uri="http://app:8000/back")
    assert link.startswith("http://gitea:3000/authorize?")


# Providers as they really answer


@pytest.mark.parametrize(
    ("method", "sent"),
    [
        (None, {"auth": (CLIENT_ID, CLIENT_SECRET)}),
        ("client_secret_post", {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}),
        ("none", {"client_id": CLIENT_ID}),
    ],
)
def test_each_way_to_authenticate_the_client(open_host, provider, method, sent):
    provider.clients[CLIENT_ID] = None if method == "none" else CLIENT_SECRET
    open_host({"git": provider.table(auth_method=method)}).sign_in()
    (form,) = provider.sent("authorization_code")
    assert {k: form[k] for k in ("auth", "client_id", "client_secret") if k in form} == sent


def test_an_answer_may_be_a_form_and_its_lifetime_text_or_nonsense(host, sql):
    for seconds, expires in (("3600", True), ("0", False), ("soon", False), ("1e999", False)):
        more = {"expires_in": seconds, "scope": "repo,gist"}
        host.provider.answer = lambda _, fields: (200, "text/html", urlencode(fields | more))  # noqa: B023
        host.sign_in()
        assert (sql("SELECT expires_at FROM ciel_grants")[0][0] is not None) is expires
    assert host.whoami().data == "ann"
    assert host.connections.list(**ANN)[0].scopes == ("repo", "gist")


def test_an_answer_without_a_usable_token_is_an_error(host):
    for answer, kind, text in [
        (as_json({"error": "bad_verification_code"}), "failed", "bad_verification_code"),
        (as_json({"access_token": "a\r\nX-Admin: 1"}), "failed", "without a token"),
        (as_json({"access_token": "a" * 300_000}), "failed", "without a token"),
        (as_json({"error": {"code": 1}}, 400), "failed", "HTTP 400"),
        ((200, "application/json", "[" * 100_000), "failed", "token_url"),
        ((302, "text/html", ""), "failed", "HTTP 302"),
        ((503, "text/html", "<h1>Down"), "unavailable", "HTTP 503"),
    ]:
        host.provider.answer = lambda *_: answer  # noqa: B023
        error = refusal(host.sign_in)
        assert (error.kind, text in str(error)) == (kind, True)
    assert not host.is_connected()


def test_a_provider_that_quotes_the_request_leaks_no_secret(host, sql, caplog):
    caplog.set_level("DEBUG")
    host.sign_in()
    sql(EXPIRED)

    def echo(form, _):
        quoted = f"{form} {quote(CLIENT_SECRET, safe='')}"
        return as_json({"error": "invalid_request", "error_description": quoted}, 400)

    host.provider.answer = echo
    result = host.whoami()
    assert "invalid_request" in result.error
    told = f"{result!r} {result.text} {refusal(host.sign_in)} {caplog.text}"
    code = host.provider.sent("authorization_code")[-1]
    for secret in ("of the tests", "of%20the", code["code"], code["code_verifier"]):
        assert secret not in told
    assert not any(token in told for token in host.provider.issued)


# Listing and disconnecting


def test_a_disconnect_deletes_and_revokes(open_host, provider):
    robot = provider.table(grant="client_credentials")
    host = open_host({"git": provider.table(), "mail": provider.table(), "robot": robot})
    host.sign_in(), host.sign_in(user="bob")
    git, mail = [status.to_dict() for status in host.connections.list(**ANN)]
    assert json.dumps(git)
    assert (git["connected"], git["scopes"], mail["signed_in_at"]) == (True, ["read"], None)
    assert host.connections.disconnect("git", **ANN)
    assert not host.connections.disconnect("git", **ANN)
    assert provider.user_of(provider.issued[0]) is None
    assert host.whoami().error_kind == "sign_in_pending"
    assert host.whoami(user="bob").data == "bob"


def test_a_disconnect_deletes_even_if_the_provider_cannot_revoke(open_host, provider, caplog):
    host = open_host({"git": provider.table(revocation_url=f"{provider.url}/gone")})
    host.sign_in()
    assert host.connections.disconnect("git", **ANN)
    assert (host.is_connected(), "could not be revoked" in caplog.text) == (False, True)


def test_disconnecting_all_stops_asking_a_provider_that_is_down(open_host, provider, caplog):
    host = open_host({"git": provider.table(revocation_url=f"{provider.url}/token")})
    for user in "abcdefghi":
        host.sign_in(user=user)
    with pytest.raises(ciel.ConfigError, match="need a key"):
        open_host({}, keys=[]).connections.disconnect_all(tenant_id="acme")
    asked = []
    provider.before_token = lambda form: asked.append(form) or (503, "text/plain", "Down")
    assert host.connections.disconnect_all(tenant_id="acme") == 9
    assert (len(asked), caplog.text.count("could not be revoked")) == (8, 9)


# What a token is bound to


@pytest.mark.parametrize("key", ["token_url", "authorize_url", "client_id"])
def test_a_changed_connection_gets_no_old_token(host, open_host, provider, key):
    host.sign_in()
    answer = provider.consent(host.begin())
    provider.requests.clear()
    changed = open_host({"git": provider.table(**{key: provider.table()[key] + "2"})})
    assert changed.whoami().error_kind == "sign_in_pending"
    assert refusal(changed.finish, answer).kind == "unknown"
    assert (changed.is_connected(), host.whoami().data) == (False, "ann")
    assert changed.connections.disconnect("git", **ANN)
    assert provider.requests == []


def test_a_token_for_one_resource_is_not_given_to_another(open_host, provider):
    one, other = [open_host(resource=f"{provider.url}/{path}") for path in ("mcp", "other")]
    one.whoami()
    one.sign_in()
    assert provider.sent("authorization_code")[0]["resource"] == f"{provider.url}/mcp"
    assert (one.whoami().data, other.whoami().error_kind) == ("ann", "sign_in_pending")
    pinned = provider.table(resource=f"{provider.url}/mcp")
    wrong = open_host({"git": pinned}, resource=f"{provider.url}/other")
    assert "another server" in wrong.whoami().error


@pytest.mark.parametrize("other", [{"user": "bob"}, {"tenant_id": "globex"}])
def test_the_ciphertext_of_one_row_is_useless_in_another(host, sql, other):
    host.sign_in(), host.sign_in(**other)
    own = "SELECT encrypted FROM ciel_grants WHERE user_id = 'ann' AND tenant_id = 'acme'"
    sql(f"UPDATE ciel_grants SET encrypted = ({own})")
    assert host.whoami(**other).error_kind == "sign_in_pending"
    assert host.whoami().data == "ann"


def test_a_connection_without_a_table_is_logged_once_with_the_nearest_name(tmp_path, caplog):
    @ciel.tool
    def whoami(token: Annotated[str, ciel.Connection("gitae")]) -> str:
        return token

    urls = {"authorize_url": "http://127.0.0.1/a", "token_url": "http://127.0.0.1/t"}
    config = {"connections": {"gitea": urls | {"client_id": "ciel"}}}
    with (
        Ledger(tmp_path / "ciel.db", token_keys=["k" * 32]) as ledger,
        ciel.Toolbox(tools=[whoami], config=config, plugins=[ledger]) as toolbox,
    ):
        for user in ("ann", "bob"):
            assert toolbox.call("whoami", {}, user=user).error_kind == "sign_in_pending"
    assert caplog.text.count("Did you mean 'gitea'?") == 1


# Discovered providers


def test_a_discovered_provider_needs_no_table_and_registers_once(open_host, provider, sql):
    host = open_host({}, resource=f"{provider.url}/mcp")
    assert host.connections.list(**ANN) == []
    host.whoami(), host.whoami(user="bob")
    assert [(s.name, s.connected) for s in host.connections.list(**ANN)] == [("git", False)]
    without_issuer = query_of(provider.consent(host.begin()))
    del without_issuer["iss"]
    assert "does not name its issuer" in str(refusal(host.finish, without_issuer))
    host.sign_in(), host.sign_in(user="bob"), host.sign_in()
    sql(EXPIRED)
    assert host.whoami().data == "ann"
    assert provider.sent("refresh_token")[0]["resource"] == f"{provider.url}/mcp"
    assert [path for path, _ in provider.requests].count("/register") == 1

    provider.clients.clear()  # It has forgotten the client.
    sql(EXPIRED)
    assert host.whoami().error_kind == "sign_in_pending"
    host.sign_in()
    assert host.whoami().data == "ann"
    host.ledger.erase(tenant_id="acme")
    assert sql("SELECT * FROM ciel_registrations") == []


def test_a_registered_client_is_sent_only_to_the_issuer_in_its_table(open_host, provider):
    table = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}
    table["resource"] = f"{provider.url}/mcp"
    pinned = open_host({"git": table | {"issuer": "https://id.example"}})
    assert "not the one in the config" in str(refusal(pinned.begin))
    open_host({"git": table | {"issuer": provider.url}}).sign_in()
    assert provider.sent("authorization_code")[0]["client_secret"] == CLIENT_SECRET


def test_too_few_scopes_lead_to_one_wider_sign_in(host):
    host.sign_in()
    host.needed_scope = "write"
    run = host.start()
    assert (run.pending[0].kind, host.provider.sent("refresh_token")) == ("sign_in", [])
    assert query_of(host.begin())["scope"] == "read write"
    host.sign_in()
    assert host.resume(run).status == "done"
    host.provider.scopes_of = lambda _: []
    assert "too few rights" in host.whoami().error


# Client credentials


def test_client_credentials_need_no_user_and_are_fetched_once(open_host, provider, sql):
    table = provider.table(grant="client_credentials", token_params={"audience": "api"})
    host = open_host({"git": table})
    assert [host.whoami(user=user).data for user in (None, "ann")] == [CLIENT_ID] * 2
    (form,) = provider.sent("client_credentials")
    assert (form["scope"], form["audience"]) == ("read", "api")
    provider.expire_all()
    assert host.whoami().data == CLIENT_ID
    host.needed_scope = "write"
    assert host.whoami().data == CLIENT_ID
    assert "nobody signs in" in str(refusal(host.begin))
    provider.clients.clear()
    sql(EXPIRED)
    assert "Check client_id" in host.whoami().error


def test_a_client_can_sign_with_a_private_key(open_host, provider):
    from joserfc import jwk, jwt

    key = jwk.ECKey.generate_key("P-256")
    table = provider.table(grant="client_credentials", client_secret=None, issuer=provider.url)
    table["private_key"] = key.as_pem(private=True).decode()
    assert "no PEM key for RS256" in open_host({"git": table}).whoami().error
    assert open_host({"git": table | {"signing_algorithm": "ES256"}}).whoami().data == CLIENT_ID
    claims = jwt.decode(provider.sent("client_credentials")[0]["client_assertion"], key).claims
    assert (claims["iss"], claims["sub"], claims["aud"]) == (CLIENT_ID, CLIENT_ID, provider.url)


# Keys and the config


def test_the_key_can_be_rotated(host, open_host, caplog):
    host.sign_in(), host.sign_in(tenant_id=None)
    answer = host.provider.consent(host.begin(user="bob"), "bob")
    only_new, both = open_host(keys=[NEW_KEY]), open_host(keys=[NEW_KEY, KEY])
    assert only_new.whoami().error_kind == "sign_in_pending"
    assert "older key missing" in caplog.text
    with pytest.raises(ciel.ConfigError, match="not given: 3"):
        only_new.connections.rotate_key()
    assert both.whoami().data == "ann"
    assert [both.connections.rotate_key() for _ in range(2)] == [3, 0]
    only_new.finish(answer, user="bob")
    assert only_new.whoami().data == only_new.whoami(tenant_id=None).data == "ann"
    assert not host.is_connected()


def test_a_missing_ledger_or_key_is_explained(url, provider, open_host, monkeypatch):
    monkeypatch.delenv("CIEL_TOKEN_KEYS", raising=False)
    config = {"connections": {"git": provider.table()}}
    with pytest.raises(ciel.ConfigError, match=r"Add a \[ledger\] table"):
        ciel.Toolbox(config=config)
    with pytest.raises(ciel.ConfigError, match="CIEL_TOKEN_KEYS"):
        ciel.Toolbox(config=config | {"ledger": {"url": url}})
    assert "need a key" in open_host({}, keys=[], resource=provider.url).whoami().error
    with pytest.raises(ciel.ConfigError, match="at least 32") as raised:
        ciel.Toolbox(config={"ledger": {"url": url, "token_keys": ["hunter2"]}})
    assert "hunter2" not in str(raised.value)
    ciel.Toolbox(config=config | {"ledger": {"url": url, "token_keys": [KEY]}}).close()
    monkeypatch.setenv("CIEL_TOKEN_KEYS", f"{'n' * 64}, {KEY}")
    ciel.Toolbox(config=config, plugins=[Ledger(url)]).close()


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"scope": "read"}, r"connections\.git\.scope.*Did you mean 'scopes'"),
        ({"scopes": [1]}, "expected a list"),
        ({"token_url": "http://id.example/token"}, r"git\.token_url.*https"),
        ({"token_url": "https://a:b@id.example/token"}, "without a user"),
        ({"token_url": None}, "token_url is missing"),
        ({"authorize_url": None}, "authorize_url is missing"),
        ({"client_id": None}, "client_id is missing"),
        ({"grant": "client_credentials", "client_secret": None}, "need a client_secret"),
        ({"authorize_params": {"state": "x"}}, "Ciel sets state"),
    ],
)
def test_a_mistake_in_a_table_is_named(ledger, change, problem):
    urls = {"authorize_url": "https://id.example/a", "token_url": "https://id.example/t"}
    table = urls | {"client_id": "c", "client_secret": CLIENT_SECRET} | change
    with pytest.raises(ciel.ConfigError, match=problem) as raised:
        ciel.Toolbox(config={"connections": {"git": table}}, plugins=[ledger])
    assert CLIENT_SECRET not in str(raised.value)


@pytest.mark.slow
def test_oauth_libraries_are_imported_only_when_a_token_is_needed(url):
    table = {"grant": "client_credentials", "token_url": "https://id.example/t"}
    config = {"ledger": {"url": url, "token_keys": KEY}}
    config["connections"] = {"git": table | {"client_id": "c", "client_secret": "s"}}
    script = f"import ciel, sys; ciel.Toolbox(config={config}); print(*sys.modules)"
    loaded = support.run(sys.executable, "-c", script).stdout.split()
    assert not {"authlib", "cryptography", "httpx2", "ciel_http"}.intersection(loaded)
