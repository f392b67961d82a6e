"""The guards at work, against servers that each test starts on loopback."""

import json
import os
import ssl
import sys

import httpx2
import pytest
import trustme

import ciel
import ciel_http
from support import run
from support_toolsets import Caller, Site, serving

TOKEN = "s3cret/t0ken_0123456789"


@pytest.fixture
def inner_site(site):
    """On the site's port, at an address that the settings do not allow."""
    try:
        inner = Site("127.0.0.2", site.port)
    except OSError:
        pytest.skip("this system has one loopback address")
    with serving(inner):
        yield inner


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "site.test", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]"]
)
def test_loopback_is_reached_only_when_allowed(configure, site, dns, host):
    dns["site.test"] = ["127.0.0.1"]
    url = f"http://{host}:{site.port}/"
    assert "allow_private" in configure(allow_private=False).refusal("http_get", url=url)
    assert site.requests == []
    assert configure().ok("http_get", url=url)["status"] == 404


def test_each_redirect_is_checked(configure, site, inner_site, dns):
    dns.update({"inner.test": ["127.0.0.2"], "denied.test": ["127.0.0.1"]})
    web = configure(deny_hosts=["denied.test"])
    for target, cause in [
        (inner_site.url, "allow_private"),
        (f"http://inner.test:{site.port}/", "allow_private"),
        (f"http://denied.test:{site.port}/", "deny_hosts"),
        (f"ftp://127.0.0.1:{site.port}/", "http:// or https://"),
    ]:
        assert cause in web.refusal("http_get", url=site.add("/go", status=302, Location=target))
    assert inner_site.requests == []
    assert {request.path for request in site.requests} == {"/go"}


def test_the_connection_goes_to_the_address_that_was_checked(web, site, inner_site, dns):
    dns["fickle.test"] = ["127.0.0.1", "127.0.0.2"]
    site.add("/", b"outer", Connection="close")
    url = f"http://fickle.test:{site.port}/"
    assert web.ok("http_get", url=url)["body"] == "outer"
    assert "allow_private" in web.refusal("http_get", url=url)
    assert inner_site.requests == []


def test_unusable_urls(web, site, tmp_path):
    for url in [
        "",
        (tmp_path / "a.txt").as_uri(),
        f"http://user:password@127.0.0.1:{site.port}/",
        f"{site.url}/a\r\nX-Injected: 1",
        "http://site.test:99999/",
        "http://[site.test/",
    ]:
        assert "cannot be fetched" in web.refusal("http_get", url=url)
    assert "not known. URL: https://unknown.test" in web.refusal("http_get", url="unknown.test/a")
    assert site.requests == []


def test_secret_headers_stay_with_their_origin(configure, site, other_site):
    web = configure(headers={site.url: {"X-Key": TOKEN}})
    other_site.add("/away", status=302, Location=site.add("/back"))
    site.add("/next", status=302, Location=f"{other_site.url}/away")
    url = site.add("/", status=302, Location="/next")
    web.ok("http_request", method="GET", url=url, headers={"x-key": "mine", "Authorization": "a"})
    assert [request.headers.get_all("X-Key") for request in site.requests] == [[TOKEN]] * 2 + [None]
    assert not {"x-key", "authorization"} & set(map(str.lower, other_site.requests[0].headers))


def test_a_bare_host_gets_its_secrets_over_https_only(configure, site):
    configure(headers={f"127.0.0.1:{site.port}": {"X-Key": TOKEN}}).ok("http_get", url=site.url)
    assert "X-Key" not in site.requests[0].headers


@pytest.mark.parametrize("scheme", ["Bearer", "SSWS"])
def test_a_secret_that_is_sent_back_is_masked_on_every_page(configure, site, scheme):
    web = configure(headers={site.url: {"Authorization": f"{scheme} {TOKEN}"}}, page_size=100)
    text = site.add("/text", f"{'x' * 90}{TOKEN} end".encode(), ETag=TOKEN)
    escaped = site.add("/json", json.dumps([TOKEN]).replace("/", "\\/").encode(), "text/json")
    results = [web.result("http_get", url=text, offset=offset) for offset in (0, 92, 95)]
    results.append(web.result("http_get", url=escaped))
    for result in results:
        assert result.error is None
        assert not any(part in result.text for part in ("s3cret", "t0ken", "456789"))


def test_tenants_share_no_connection_cookie_or_secret(site):
    acme = {"settings": {"http": {"headers": {site.url: {"X-Key": TOKEN}}}}}
    config = {"settings": {"http": {"allow_private": True}}, "tenants": {"acme": acme, "b": {}}}
    url = site.add("/", Set_Cookie="session=1")
    with ciel.Toolbox(toolsets=["http"], config=config) as toolbox:
        for tenant_id in ("acme", "acme", "b"):
            Caller(toolbox, tenant_id).ok("http_get", url=url)
    first, second, third = site.requests
    assert first.peer == second.peer != third.peer
    assert [request.headers["X-Key"] for request in site.requests] == [TOKEN, TOKEN, None]
    assert [request.headers["Cookie"] for request in site.requests] == [None] * 3


def test_only_an_explicit_proxy_is_used(configure, site, other_site, monkeypatch):
    url, proxy = site.add("/", b"direct"), other_site
    proxy.add(url, b"proxied")
    monkeypatch.setenv("http_proxy", proxy.url)
    monkeypatch.setenv("no_proxy", "")
    assert configure().ok("http_get", url=url)["body"] == "direct"
    web = configure(proxy=proxy.url.replace("//", "//me:pw@"))
    assert web.ok("http_get", url=url)["body"] == "proxied"
    assert proxy.requests[0].headers["Proxy-Authorization"] == "Basic bWU6cHc="


def test_the_rules_hold_behind_a_proxy(configure, site, other_site):
    strict = configure(proxy=other_site.url, allow_private=False)
    assert "allow_private" in strict.refusal("http_get", url=site.url)
    assert "not known" in strict.refusal("http_get", url="http://unknown.test/")
    assert other_site.requests == []
    trusting = configure(proxy=other_site.url, allow_private=True)
    assert trusting.ok("http_get", url="http://unknown.test/")["status"] == 404


def test_tls_is_verified_against_the_name(web, dns, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    site = Site()
    site.socket = context.wrap_socket(site.socket, server_side=True)
    site.add("/", b"hello")
    script = """if True:
        import sys, ciel
        settings = {"allow_private": ["127.0.0.1"], "headers": {sys.argv[1]: {"X-Key": "the-key"}}}
        with ciel.Toolbox(toolsets=["http"], config={"settings": {"http": settings}}) as toolbox:
            toolbox.specs()
            assert "httpx2" not in sys.modules
            for host in sys.argv[1:]:
                print(toolbox.call("http_get", {"url": f"https://{host}/"}).text)
    """
    hosts = [f"localhost:{site.port}", f"127.0.0.1:{site.port}"]
    dns["localhost"] = ["127.0.0.1"]
    with serving(site):
        assert "CERTIFICATE_VERIFY_FAILED" in web.refusal("http_get", url=f"https://{hosts[0]}/")
        trusting = os.environ | {"SSL_CERT_FILE": str(tmp_path / "ca.pem")}
        named, unnamed = run(sys.executable, "-c", script, *hosts, env=trusting).stdout.splitlines()
    assert json.loads(named)["body"] == "hello"
    assert "mismatch" in unnamed
    assert [request.headers["X-Key"] for request in site.requests] == ["the-key"]


@pytest.mark.anyio
async def test_the_public_transport_applies_the_rules_and_raises_the_errors_of_httpx(site):
    async def post(url, **settings):
        async with ciel_http.guarded_transport(ciel_http.HttpSettings(**settings)) as transport:
            return await httpx2.AsyncClient(transport=transport).post(url, files={"a": b"b"})

    with pytest.raises(ciel.ToolError, match="allow_private"):
        await post(site.url)
    assert site.requests == []
    assert (await post(site.add("/a", b"hello"), allow_private=True)).text == "hello"
    with pytest.raises(httpx2.ConnectError):
        await post("http://unknown.test")


def test_the_guard_asks_before_a_fetch_of_an_address_that_nobody_named(site):
    config = {"guard": {}, "settings": {"http": {"allow_private": ["127.0.0.1"]}}}
    with ciel.Toolbox(toolsets=["http"], config=config) as toolbox:
        assert toolbox.call("http_get", {"url": site.url}).error_kind == "denied"
        assert {tool.targets for tool in toolbox.tools()} == {("url",)}
    assert site.requests == []
