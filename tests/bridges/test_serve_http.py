"""The HTTP server, against the SDK's client and bare requests."""

import asyncio
import base64
import itertools
import threading

import anyio
import httpx2
import pydantic
import pytest
from mcp import MCPError
from starlette.applications import Starlette
from starlette.routing import Mount

import ciel
from ciel_bridges import Caller, mcp_app, serve_http
from support_bridges import HELLO, PROTOCOLS, Verifier, connected, hosted
from support_waiting import auntil

pytestmark = pytest.mark.anyio

ACME, GLOBEX, BROKEN = (f"{name}-token-0123456789" for name in ("acme", "globex", "broken"))


class ShopSettings(ciel.Settings):
    api_key: pydantic.SecretStr


class Category(pydantic.BaseModel):
    name: str
    children: list["Category"] = []


shop = ciel.Toolset("shop", settings=ShopSettings)
stopped = threading.Event()
seen = []


@shop.tool(read_only=True)
def whoami(ctx: ciel.Context, settings: ShopSettings) -> dict:
    """Who is calling."""
    return {"tenant": ctx.tenant_id, "user": ctx.user, "key": settings.api_key.get_secret_value()}


@shop.tool(idempotent=True)
def categories(depth: int = 1) -> list[Category]:
    return [Category(name="fruit", children=[Category(name="lime")] * depth)]


@shop.tool(name="catálogo.raíz")
def root() -> Category:
    return Category(name="all")


@shop.tool(description="Half of an emoji: \ud83d")
def miscount() -> int:
    return "many"


@shop.tool
def files():
    kinds = ("image/png", "audio/wav", "application/pdf")
    return [ciel.Media(b"\xff\x00", kind) for kind in kinds]


@shop.tool
def count(ctx: ciel.Context) -> None:
    for done in (1, 2, 2, 3):
        ctx.progress(done, 3, "with acme-secret")


@shop.tool
async def wait(ctx: ciel.Context) -> None:
    ctx.progress(0)
    try:
        await asyncio.sleep(600)
    finally:
        stopped.set()


@shop.tool(approval=True)
def refund(amount: int) -> str:
    return f"Refunded {amount}."


class Observer:
    @ciel.hookimpl
    def ciel_observer(self):
        return lambda call, result: seen.append((call.name, result.error_kind))


@ciel.tool(roles=["manager"])
def close(ctx: ciel.Context) -> str:
    return f"{ctx.user} {dict(ctx.deps)}"


@ciel.tool
def tenant(ctx: ciel.Context) -> str:
    return f"{ctx.tenant_id}/{ctx.user}"


@pytest.fixture(scope="module")
def url():
    """Mounted in a service that knows nothing of it."""
    config = {
        "tenants": {
            "acme": {"settings": {"shop": {"api_key": "acme-secret"}}},
            "globex": {"deny": ["refund"], "settings": {"shop": {"api_key": "globex-secret"}}},
            "broken": {"settings": {"shop": {"api_key": "${NO_SUCH_VARIABLE}"}}},
        },
        "mcp": {
            "tokens": [
                {"token": ACME, "tenant": "acme", "user": "support"},
                {"token": GLOBEX, "tenant": "globex"},
                {"token": BROKEN, "tenant": "broken"},
            ]
        },
    }

    def approver(call):
        return call.arguments["amount"] < 100

    toolbox = ciel.Toolbox(toolsets=[shop], config=config, plugins=[Observer()], approver=approver)
    app = mcp_app(toolbox, max_body_bytes=100_000)
    with toolbox, hosted(Starlette(routes=[Mount("/tools", app)])) as address:
        yield f"{address}/tools/"


@pytest.fixture(scope="module")
def http():
    accept = {"Accept": "application/json, text/event-stream"}
    with httpx2.Client(headers=accept, timeout=60, trust_env=False) as client:
        yield client


@pytest.fixture(params=PROTOCOLS)
async def client(request, url):
    async with connected(url, ACME, PROTOCOLS[request.param]) as client:
        assert client.protocol_version == request.param
        yield client


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


async def test_a_client_is_not_invited_to_repeat_a_script():
    with ciel.Toolbox(toolsets=["code"]) as toolbox, hosted(mcp_app(toolbox)) as url:
        async with connected(url, ACME) as client:
            (tool,) = (await client.list_tools()).tools
    assert (tool.name, tool.annotations.idempotent_hint) == ("run_code", False)


async def test_schemas_hints_and_structured_results(client):
    tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    assert tools["whoami"].description == "Who is calling."
    assert tools["miscount"].description == "Half of an emoji: ?"
    assert tools["whoami"].input_schema["properties"] == {}
    assert tools["categories"].input_schema["properties"]["depth"]["type"] == "integer"
    hints = [tools[name].annotations for name in ("whoami", "categories", "refund")]
    assert [hint.read_only_hint for hint in hints] == [True, False, False]
    assert [hint.idempotent_hint for hint in hints] == [True, True, False]
    assert tools["refund"].output_schema is None

    # The client holds each result to the schema that was listed.
    result = await client.call_tool("categories", {"depth": "1"})
    lime = {"name": "lime", "children": []}
    assert result.structured_content == {"result": [{"name": "fruit", "children": [lime]}]}
    result = await client.call_tool(root.as_tool.spec.wire_name)
    assert result.structured_content == {"name": "all", "children": []}
    result = await client.call_tool("miscount")
    assert result.is_error
    assert result.content[0].text.endswith("does not fit its output schema:\nmany")


async def test_media_and_progress(client):
    _, image, audio, file = (await client.call_tool("files")).content
    assert (image.type, audio.type, file.resource.mime_type) == (
        "image",
        "audio",
        "application/pdf",
    )
    assert base64.b64decode(image.data) == base64.b64decode(file.resource.blob) == b"\xff\x00"

    reports = []

    async def hear(*report):
        reports.append(report)

    await client.call_tool("count", progress_callback=hear)
    await auntil(lambda: len(reports) == 3)
    assert reports == [(done, 3, "with [secret]") for done in (1, 2, 3)]


async def test_validation_approval_and_observers_hold(client):
    seen.clear()
    wrong = await client.call_tool("refund", {"amout": 5})
    assert wrong.is_error
    assert "amount" in wrong.content[0].text
    assert (await client.call_tool("refund", {"amount": 5})).content[0].text == "Refunded 5."
    denied = await client.call_tool("refund", {"amount": 500})
    assert denied.meta["ciel/error_kind"] == "denied"
    assert seen == [("refund", "invalid_arguments"), ("refund", None), ("refund", "denied")]


async def test_cancellation_stops_the_tool(client):
    stopped.clear()
    with anyio.CancelScope() as scope:

        async def give_up(*_):
            scope.cancel()

        await client.call_tool("wait", progress_callback=give_up)
    await auntil(stopped.is_set)
    assert not (await client.call_tool("whoami")).is_error


@pytest.mark.parametrize("mode", PROTOCOLS.values())
async def test_two_tokens_see_two_lists_at_once(url, mode):
    async with connected(url, ACME, mode) as acme, connected(url, GLOBEX, mode) as globex:
        lists = await asyncio.gather(acme.list_tools(), globex.list_tools())
        ours, theirs = ({tool.name for tool in listing.tools} for listing in lists)
        assert ours - theirs == {"refund"}
        assert lists[0].cache_scope == "private"

        claim = {"tenant_id": "acme", "user": "support"}
        answers = await asyncio.gather(
            acme.call_tool("whoami"), globex.call_tool("whoami", meta=claim)
        )
        assert [answer.structured_content for answer in answers] == [
            {"tenant": "acme", "user": "support", "key": "[secret]"},
            {"tenant": "globex", "user": None, "key": "[secret]"},
        ]
        hidden = await globex.call_tool("refund", {"amount": 1})
        assert hidden.meta["ciel/error_kind"] == "unknown_tool"


@pytest.mark.parametrize(
    "headers", [{}, bearer("wrong"), bearer(ACME[:-1]), {"Authorization": f"Basic {ACME}"}]
)
def test_a_missing_or_wrong_token_gets_401(url, http, headers):
    response = http.post(url, json=HELLO, headers=headers)
    assert response.status_code == 401
    assert response.headers["WWW-Authenticate"].startswith("Bearer")


def test_a_session_belongs_to_the_caller_who_opened_it(url, http):
    opened = http.post(url, json=HELLO, headers=bearer(ACME))
    session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
    assert http.delete(url, headers=session | bearer(GLOBEX)).status_code == 404
    assert http.delete(url, headers=session | bearer(ACME)).status_code == 200


def test_a_session_outlives_its_deps_but_not_its_roles(http):
    roles, requests = ["manager", "clerk"], itertools.count()

    class Connection(dict):
        """It is new in each request, and can be neither hashed nor printed."""

        __repr__ = None

    def verify(token):
        return Caller("acme", user="ana", roles=roles, deps=Connection(request=next(requests)))

    def call(opened):
        session = {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}
        message = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "close"}}
        return http.post(url, json=message, headers=session | bearer("any"))

    with hosted(mcp_app(ciel.Toolbox(tools=[close], plugins=[Verifier(verify)]))) as url:
        opened = http.post(url, json=HELLO, headers=bearer("any"))
        assert "{'request': 1}" in call(opened).text
        roles.reverse()
        assert "{'request': 2}" in call(opened).text
        roles.remove("manager")
        assert call(opened).status_code == 404
        assert "unknown_tool" in call(http.post(url, json=HELLO, headers=bearer("any"))).text


@pytest.mark.parametrize("with_token", [False, True])
async def test_tools_get_the_roles_and_the_deps_of_the_app(with_token):
    caller = {"user": "ana", "roles": ["manager"]}
    config = {"mcp": {"tokens": [{"token": ACME, **caller}]}} if with_token else None
    toolbox = ciel.Toolbox(tools=[close], config=config)
    with hosted(mcp_app(toolbox, deps={"db": 1}, **({} if with_token else caller))) as url:
        async with connected(url, ACME) as client:
            assert (await client.call_tool("close")).content[0].text == "ana {'db': 1}"


def test_bodies_have_a_size_limit(url, http):
    headers = bearer(ACME) | {"Content-Type": "application/json"}
    assert http.post(url, content=b" " * 100_001, headers=headers).status_code == 413
    assert http.post(url, content=iter([b" " * 60_000] * 2), headers=headers).status_code == 413


async def test_a_broken_config_is_explained_only_in_the_log(url, caplog):
    async with connected(url, BROKEN) as client:
        with pytest.raises(MCPError, match="not set up for this caller") as raised:
            await client.call_tool("whoami")
    assert "NO_SUCH_VARIABLE" not in str(raised.value)
    assert "NO_SUCH_VARIABLE" in caplog.text


async def test_a_verifier_names_the_caller_and_fails_closed(http, caplog):
    def verify(token):
        return {"good": Caller("acme", user="7"), "vague": True, "bad": None}[token]

    with hosted(mcp_app(ciel.Toolbox(tools=[tenant], plugins=[Verifier(verify)]))) as url:
        async with connected(url, "good") as client:
            assert (await client.call_tool("tenant")).content[0].text == "acme/7"
        for token, status in {"bad": 401, "vague": 401, "unheard-of": 503}.items():
            assert http.post(url, json=HELLO, headers=bearer(token)).status_code == status
    assert "KeyError" in caplog.text
    assert "unheard-of" not in caplog.text


@pytest.mark.parametrize(
    ("peer", "headers", "status"),
    [
        ("127.0.0.1", {}, 200),
        ("::1", {"Origin": "http://localhost:3000"}, 200),
        ("192.0.2.7", {}, 403),
        ("127.0.0.1", {"X-Forwarded-For": "192.0.2.7"}, 403),
        ("127.0.0.1", {"Origin": "https://example.com"}, 403),
        ("127.0.0.1", {"Host": "example.com"}, 421),
    ],
)
async def test_without_tokens_only_this_machine_is_served(peer, headers, status):
    in_process = httpx2.ASGITransport(mcp_app(ciel.Toolbox(tools=[tenant])), client=(peer, 1))
    async with httpx2.AsyncClient(transport=in_process) as http:
        response = await http.post("http://localhost/", json=HELLO, headers=headers)
    assert response.status_code == status


def test_setups_that_would_expose_tools_are_refused():
    with pytest.raises(ciel.ConfigError, match="Without authentication"):
        serve_http(ciel.Toolbox(), host="0.0.0.0")
    with pytest.raises(ciel.ConfigError, match="Give each a token"):
        mcp_app(ciel.Toolbox(config={"tenants": {"acme": {}}}))
    for caller in ({"tenant_id": "acme"}, {"user": "ana"}, {"roles": ["manager"]}):
        with pytest.raises(ciel.ConfigError, match="token names its tenant, user and roles"):
            mcp_app(ciel.Toolbox(config={"mcp": {"tokens": []}}), **caller)


def test_a_port_in_use_is_a_clear_error(url):
    with pytest.raises(ciel.ConfigError, match="Cannot listen"):
        serve_http(ciel.Toolbox(), port=httpx2.URL(url).port)


@pytest.mark.parametrize(
    ("tokens", "problem"),
    [
        ([{"token": "", "tenant": "acme"}], "at least 16"),
        ([{"token": ACME}], "set tenant"),
        ([{"token": ACME, "tenant": "amce"}], "entry 1: tenant: .*Did you mean 'acme'"),
        ([{"token": ACME, "tennant": "acme"}], "Did you mean 'tenant'"),
        ([{"token": ACME, "tenant": "acme"}] * 2, "entry 2: an earlier entry"),
        ([{"token": ACME, "tenant": "acme", "role": "x"}], "Did you mean 'roles'"),
        ([{"token": ACME, "tenant": "acme", "roles": "x"}], "entry 1: roles: expected a list"),
        ({ACME: "acme"}, r"\[\[mcp.tokens\]\]"),
    ],
)
def test_wrong_tokens_stop_the_start_and_are_not_quoted(tokens, problem):
    with pytest.raises(ciel.ConfigError, match=problem) as raised:
        mcp_app(ciel.Toolbox(config={"tenants": {"acme": {}}, "mcp": {"tokens": tokens}}))
    assert ACME not in str(raised.value)


@pytest.mark.slow
async def test_a_client_learns_the_id_of_a_pending_approval(tmp_path):
    from ciel_ledger import Ledger

    @ciel.tool(approval=True)
    def pay() -> str:
        return "Paid."

    ledger = Ledger(f"sqlite:///{tmp_path}/ledger.db")
    with hosted(mcp_app(ciel.Toolbox(tools=[pay], plugins=[ledger]), tenant_id="acme")) as url:
        async with connected(url) as client:
            waiting = await client.call_tool("pay")
            assert waiting.meta["ciel/error_kind"] == "approval_pending"
            assert waiting.meta["ciel/approval_id"] in waiting.content[0].text
            ledger.approve(waiting.meta["ciel/approval_id"], tenant_id="acme", by="finance")
            assert (await client.call_tool("pay")).content[0].text == "Paid."
            assert (await client.call_tool("pay")).is_error
    ledger.close()


@pytest.mark.slow
async def test_a_client_learns_every_approval_that_nested_calls_wait_for(tmp_path):
    from ciel_ledger import Ledger

    paid = []

    @ciel.tool(approval=True)
    def pay(cents: int) -> None:
        paid.append(cents)

    @ciel.tool(idempotent=True)
    async def pay_all(ctx: ciel.Context) -> int:
        return len(await asyncio.gather(*(ctx.acall("pay", {"cents": n}) for n in (1, 2))))

    ledger = Ledger(f"sqlite:///{tmp_path}/ledger.db")
    toolbox = ciel.Toolbox(tools=[pay, pay_all], plugins=[ledger])
    with hosted(mcp_app(toolbox, tenant_id="acme")) as url:
        async with connected(url) as client:
            waiting = await client.call_tool("pay_all")
            assert waiting.meta["ciel/error_kind"] == "approval_pending"
            assert "its call of pay waits for a person's approval" in waiting.content[0].text
            assert [call["tool"] for call in waiting.meta["ciel/pending"]] == ["pay", "pay"]
            for call in waiting.meta["ciel/pending"]:
                assert f"{call['id']} (pay)" in waiting.content[0].text
                ledger.approve(call["id"], tenant_id="acme", by="finance")
            assert (await client.call_tool("pay_all")).structured_content == {"result": 2}
    assert sorted(paid) == [1, 2]
    ledger.close()
