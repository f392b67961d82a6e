"""Refreshing tokens: once for everyone, and without losing one."""

import asyncio
import contextlib
import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest

import support
from ciel.runtime import Config
from ciel_ledger import Connections, Ledger
from ledger import servers
from ledger.signing_in import ANN, BACK, EXPIRED, STALE, Host
from support_oauth import CLIENT_ID, CLIENT_SECRET, KEY, as_json
from support_waiting import until

HERE = Path(__file__).parent
DOWN = (503, "text/html", "Down")


@contextlib.contextmanager
def held_refresh(provider):
    """Let the provider grant a refresh, but hold its answer back. Yields a wait for that."""
    granted, may_answer = threading.Event(), threading.Event()

    def answer(form, _):
        if form["grant_type"] == "refresh_token" and not granted.is_set():
            granted.set()
            may_answer.wait(60)

    provider.answer = answer
    try:
        yield lambda: granted.wait(60) or pytest.fail("No refresh came.")
    finally:
        may_answer.set()


@contextlib.contextmanager
def callers(count, url, table):
    """Start processes that each print their token when they read a line."""
    config = {"ledger": {"url": url, "token_keys": KEY}, "connections": {"git": table}}
    command = [sys.executable, HERE / "token_caller.py", json.dumps(config), str(count)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, bufsize=1, **pipes) as process:
        try:
            assert [process.stdout.readline() for _ in range(count)] == ["ready\n"] * count
            yield process
        finally:
            process.stdin.close()


@pytest.fixture
def host(host, sql):
    """A host whose user has an expired token."""
    host.sign_in()
    sql(EXPIRED)
    return host


def test_hosts_that_share_an_expired_token_make_one_refresh(host, open_host):
    hosts = [host, open_host(), open_host()] * 3
    with ThreadPoolExecutor(len(hosts)) as threads:
        assert {result.data for result in threads.map(Host.whoami, hosts)} == {"ann"}
    assert len(host.provider.sent("refresh_token")) == 1


@pytest.mark.parametrize("rotates", [True, False])
def test_the_latest_refresh_token_is_kept(host, sql, rotates):
    host.provider.rotates = rotates
    for _ in range(2):
        sql(STALE)
        assert host.whoami().data == "ann"
    assert len(set(host.tokens)) == 2


def test_a_token_without_an_expiry_is_refreshed_when_it_is_refused(host):
    host.provider.expires_in = None
    assert host.whoami().data == host.whoami().data == "ann"
    host.provider.expire_all()
    assert host.whoami().data == "ann"
    assert len(host.provider.sent("refresh_token")) == 2


def test_without_a_refresh_token_the_user_signs_in_again(host, sql):
    host.provider.answer = lambda _, fields: as_json(fields | {"refresh_token": None})
    host.sign_in()
    sql(STALE)
    assert host.whoami().data == "ann"
    sql(EXPIRED)
    assert not host.is_connected()
    assert host.whoami().error_kind == "sign_in_pending"


def test_an_outage_is_no_revocation(host, sql):
    host.provider.before_token = lambda _: DOWN
    assert "not available" in host.whoami().error
    sql("UPDATE ciel_grants SET expires_at = NULL")  # It is due for a refresh, but still valid.
    assert host.whoami().data == "ann"
    sql(EXPIRED)
    host.provider.before_token = None
    assert host.whoami().data == "ann"
    assert host.ledger.pending(tenant_id="acme") == []


def test_an_approved_call_outlasts_an_outage(host, open_host, sql):
    host = open_host(approval=True)
    run = host.start()
    host.ledger.approve(run.pending[0].id, tenant_id="acme", by="mia")
    sql(EXPIRED)
    host.provider.before_token = lambda _: DOWN
    assert host.resume(run).status == "waiting"
    host.provider.before_token = None
    assert (host.resume(run).status, host.posts) == ("done", [("ann", "Hi")])


@pytest.mark.parametrize(
    ("error", "kind", "is_kept"),
    [
        ("bad_refresh_token", "sign_in_pending", False),
        ("unauthorized_client", "sign_in_pending", True),
        ("invalid_client", "failed", True),
        ("temporarily_unavailable", "failed", True),
    ],
)
def test_only_the_end_of_a_grant_removes_it(host, error, kind, is_kept):
    host.provider.before_token = lambda _: as_json({"error": error})
    assert (host.whoami().error_kind, host.is_connected()) == (kind, is_kept)


def test_a_slow_provider_holds_no_lock_and_a_cancelled_caller_loses_no_token(host):
    async def call_and_leave(wait_for_refresh):
        task = asyncio.create_task(host.toolbox.acall("whoami", {}, **ANN))
        await asyncio.to_thread(wait_for_refresh)
        task.cancel()

    with held_refresh(host.provider) as wait_for_refresh:
        asyncio.run(call_and_leave(wait_for_refresh))
        host.sign_in(user="bob")
        assert host.whoami(user="bob").data == "bob"
    assert host.whoami().data == "ann"
    assert len(host.provider.sent("refresh_token")) == 1


@pytest.mark.parametrize("signs_in_again", [False, True])
def test_a_refresh_does_not_undo_a_disconnect(host, signs_in_again):
    with ThreadPoolExecutor() as threads, held_refresh(host.provider) as wait_for_refresh:
        call = threads.submit(host.whoami)
        wait_for_refresh()
        host.connections.disconnect("git", **ANN)
        if signs_in_again:
            host.sign_in()
    assert call.result().error_kind == (None if signs_in_again else "sign_in_pending")
    assert host.is_connected() is signs_in_again


@pytest.mark.slow
def test_a_rotated_token_outlasts_an_outage_of_the_database(tmp_path, provider):
    with Ledger(url := f"sqlite:///{tmp_path}/ciel.db", token_keys=KEY) as ledger:
        Host(ledger, provider, {"git": provider.table()}).sign_in()
    servers.execute(url, EXPIRED)
    with Ledger(url, token_keys=KEY, timeout=0.5) as ledger, ThreadPoolExecutor() as threads:
        host = Host(ledger, provider, {"git": provider.table()})
        with contextlib.ExitStack() as outage:
            with held_refresh(provider) as wait_for_refresh:
                while not provider.sent("refresh_token"):  # A slow machine may miss the timeout.
                    call = threads.submit(host.whoami)
                    until(lambda: call.done() or provider.sent("refresh_token"))  # noqa: B023
                wait_for_refresh()
                outage.enter_context(servers.outage(url))
            threading.Event().wait(1.2)
        until(lambda: host.whoami().data == "ann")
    assert len(provider.sent("refresh_token")) == 1


@pytest.mark.slow
def test_the_lease_of_a_killed_process_lapses(host, url, sql):
    asked, is_killed = threading.Event(), threading.Event()
    host.provider.before_token = lambda _: (asked.set(), is_killed.wait(60)) and DOWN
    with callers(1, url, host.provider.table()) as process:
        process.stdin.write("\n")
        assert asked.wait(60)
        first = sql("SELECT alive_until FROM ciel_grants")
        until(lambda: sql("SELECT alive_until FROM ciel_grants") != first)
        process.kill()
    host.provider.before_token = None
    is_killed.set()
    sql("UPDATE ciel_grants SET alive_until = signed_in_at")  # This saves waiting for it.
    assert host.whoami().data == "ann"


@pytest.fixture(scope="module")
def oidc_provider():
    """The URL of npm's `oidc-provider`, which revokes a grant whose refresh token comes twice."""
    package = support.node_modules("oidc-provider@9.16.1") / "oidc-provider/lib/index.js"
    client = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "redirect_uris": [BACK]}
    command = [support.program("node"), HERE / "oidc.mjs", package.as_uri(), json.dumps(client)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield next(line.strip() for line in server.stdout if line.startswith("http://"))
        finally:
            server.kill()


@pytest.mark.slow
def test_eight_processes_make_one_refresh_on_oidc_provider(oidc_provider, url, sql):
    table = {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET, "issuer": oidc_provider}
    paths = {"authorize_url": "auth", "token_url": "token", "revocation_url": "token/revocation"}
    table |= {key: f"{oidc_provider}/{path}" for key, path in paths.items()}
    table |= {"scopes": "openid offline_access", "authorize_params": {"prompt": "consent"}}

    def user_of(token):
        return browser.get("/me", headers={"Authorization": f"Bearer {token}"}).json().get("sub")

    with (
        Ledger(url, token_keys=KEY) as ledger,
        httpx2.Client(base_url=oidc_provider, trust_env=False, timeout=60) as browser,
    ):
        connections = Connections(ledger, Config({"connections": {"git": table}}))
        link = connections.begin("git", redirect_uri=BACK, **ANN)
        while not link.startswith(BACK):
            assert urlsplit(link).netloc in ("", urlsplit(oidc_provider).netloc)
            link = browser.get(link).headers["location"]
        connections.finish("git", link, **ANN)

        before, tokens = browser.get("/refreshes").json(), []
        with callers(8, url, table) as processes:
            for round in (1, 2):  # The second round needs the token that the first has stored.
                sql(EXPIRED)
                processes.stdin.write("\n" * 8)
                (token,) = {processes.stdout.readline().strip() for _ in range(8)}
                assert (user_of(token), browser.get("/refreshes").json()) == ("ann", before + round)
                tokens.append(token)
        assert tokens[0] != tokens[1]
        connections.disconnect("git", **ANN)
        assert user_of(token) is None
