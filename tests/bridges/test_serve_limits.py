"""The HTTP server's origins, and its bounds and deadlines for each tenant."""

import asyncio
import contextlib
import json
import threading

import httpx2
import pytest

import ciel
from ciel_bridges import mcp_app
from support_bridges import HELLO, PATIENCE, Verifier, hosted
from support_waiting import auntil

pytestmark = pytest.mark.anyio

ACCEPT = {"Accept": "application/json, text/event-stream"}
ACME, GLOBEX = ({"Authorization": f"Bearer {name}"} for name in ("acme", "globex"))


async def tenant_of_token(token):
    return ciel.Caller(token)


def app_of(*tools, verify=tenant_of_token, **settings):
    return mcp_app(ciel.Toolbox(tools=tools, plugins=[Verifier(verify)], config={"mcp": settings}))


@contextlib.asynccontextmanager
async def client_of(app):
    with hosted(app) as url:
        options = {"headers": ACCEPT, "timeout": PATIENCE, "trust_env": False}
        async with httpx2.AsyncClient(base_url=url, **options) as http:
            yield http


async def open_session(http, token):
    opened = await http.post("/", json=HELLO, headers=token)
    return token | {"Mcp-Session-Id": opened.headers["Mcp-Session-Id"]}


async def post(app, send, body=HELLO, headers=ACME):
    """Call the ASGI app without a server, so that the test sees each write as it happens."""
    headers = headers | ACCEPT | {"Content-Type": "application/json"}
    scope = {"type": "http", "method": "POST", "path": "/", "query_string": b""}
    scope["headers"] = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    await app(scope, incoming.get, send)


def calling(name, id=2):
    params = {"name": name, "_meta": {"progressToken": 1}}
    return {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}


@pytest.fixture
def gate():
    """A tool that runs until `gate.open` is set. `gate.entered` counts its calls."""

    @ciel.tool
    async def gate(ctx: ciel.Context) -> None:
        gate.entered += 1
        while not gate.open.is_set():
            await asyncio.sleep(0.01)

    gate.entered, gate.open = 0, threading.Event()
    yield gate
    gate.open.set()


async def test_a_foreign_origin_is_refused_whatever_the_token_method_or_version():
    async with client_of(app_of(allowed_origins=["https://app.example.com:443/"])) as http:
        for origin, status in {
            "https://app.example.com": 200,
            "http://localhost:6274": 200,
            "https://example.org": 403,
            "https://app.example.com.example.org": 403,
            "http://localhost.example.org": 403,
            "http://app.example.com": 403,
            "null": 403,
        }.items():
            answer = await http.post("/", json=HELLO, headers=ACME | {"Origin": origin})
            assert answer.status_code == status, origin
        foreign = {"Origin": "https://example.org"}
        session = await open_session(http, ACME | {"Host": "tools.example.com"})
        newer = ACME | {"MCP-Protocol-Version": "2026-07-28"}
        for method, headers in [
            ("GET", session),
            ("DELETE", session),
            ("POST", newer),
            ("POST", {}),
        ]:
            assert (await http.request(method, "/", headers=headers | foreign)).status_code == 403


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"allowed_origins": ["app.example.com"]}, "mcp.allowed_origins.*a scheme and a host"),
        ({"allowed_origins": ["*"]}, "a scheme and a host"),
        ({"sessions_per_tenant": 0}, "mcp.sessions_per_tenant"),
        ({"session_per_tenant": 5}, "unknown key.*sessions_per_tenant"),
    ],
)
def test_a_wrong_setting_stops_the_start(settings, problem):
    with pytest.raises(ciel.ConfigError, match=problem):
        app_of(**settings)


async def test_sessions_that_are_never_closed_count_only_against_their_tenant():
    async with client_of(app_of(sessions_per_tenant=3)) as http:
        sessions = [await open_session(http, ACME) for _ in range(3)]
        refused = await http.post("/", json=HELLO, headers=ACME)
        assert refused.status_code == 429
        assert "has 3 open sessions" in refused.json()["error"]["message"]
        assert (await http.post("/", json=HELLO, headers=GLOBEX)).status_code == 200
        assert "unknown_tool" in (await http.post("/", json=calling("x"), headers=sessions[0])).text
        await http.delete("/", headers=sessions[0])
        assert (await http.post("/", json=HELLO, headers=ACME)).status_code == 200


@pytest.mark.slow
async def test_many_tenants_do_not_push_out_anothers_session():
    async with client_of(app_of()) as http:
        session = await open_session(http, ACME)
        for number in range(260):
            await open_session(http, {"Authorization": f"Bearer tenant{number}"})
        assert (await http.delete("/", headers=session)).status_code == 200


async def test_requests_in_flight_count_only_against_their_tenant(gate):
    async with client_of(app_of(gate, requests_per_tenant=2)) as http:
        session = await open_session(http, ACME)
        posts = [http.post("/", json=calling("gate", id), headers=session) for id in (2, 3)]
        running = asyncio.gather(*posts)
        await auntil(lambda: gate.entered == 2)
        assert (await http.post("/", json=HELLO, headers=ACME)).status_code == 429
        assert (await http.post("/", json=HELLO, headers=GLOBEX)).status_code == 200
        gate.open.set()
        await running
        assert (await http.post("/", json=HELLO, headers=ACME)).status_code == 200


async def test_a_request_stops_counting_as_soon_as_it_is_answered():
    app, statuses, ended = app_of(requests_per_tenant=1), [], asyncio.Queue()

    async def send(message):
        if message["type"] == "http.response.start":
            statuses.append(message["status"])
        elif not message.get("more_body"):
            ended.put_nowait(None)

    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as requests:
        for _ in range(5):
            requests.create_task(post(app, send))
            await ended.get()
    assert statuses == [200] * 5


async def test_a_notification_counts_until_its_session_has_taken_it():
    app, starts, ended = app_of(requests_per_tenant=1), [], asyncio.Queue()

    async def send(message):
        if message["type"] == "http.response.start":
            starts.append(message)
        elif starts[-1]["status"] == 202:
            ended.put_nowait(None)

    await post(app, send)
    session = ACME | {"Mcp-Session-Id": dict(starts[0]["headers"])[b"mcp-session-id"].decode()}
    notice = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as requests:
        requests.create_task(post(app, send, notice, session))
        await ended.get()
        await post(app, send, notice, session)
    assert [start["status"] for start in starts] == [200, 202, 429]


async def test_calls_whose_client_has_hung_up_still_count(gate):
    async with client_of(app_of(gate, requests_per_tenant=2)) as http:
        session = await open_session(http, ACME)
        for id in (2, 3):
            async with http.stream("POST", "/", json=calling("gate", id), headers=session):
                await auntil(lambda id=id: gate.entered == id - 1)
        while (third := await http.post("/", json=calling("gate", 4), headers=session)).is_error:
            await asyncio.sleep(0.01)  # The server has yet to notice that the others are gone.
        assert '"ciel/error_kind":"busy"' in third.text


async def test_streams_are_bounded_for_each_tenant():
    async with client_of(app_of(requests_per_tenant=3)) as http:
        first, second, other = [await open_session(http, token) for token in (ACME, ACME, GLOBEX)]
        async with http.stream("GET", "/", headers=first) as stream:
            assert stream.status_code == 200
            async with http.stream("GET", "/", headers=second) as refused:
                assert refused.status_code == 405
            async with http.stream("GET", "/", headers=other) as neighbour:
                assert neighbour.status_code == 200


async def test_a_stream_ends_properly_at_its_deadline_and_its_session_stays(monkeypatch, caplog):
    monkeypatch.setattr("ciel_bridges._serve.limits.STREAM_SECONDS", 0.2)
    async with client_of(app_of()) as http:
        session = await open_session(http, ACME)
        for _ in range(2):
            assert (await http.get("/", headers=session)).status_code == 200
    assert "ERROR" not in caplog.text


async def test_a_body_has_a_deadline_and_a_running_call_does_not_share_it(monkeypatch):
    monkeypatch.setattr("ciel_bridges._serve.limits.BODY_SECONDS", 0.5)

    @ciel.tool
    async def slow() -> str:
        await asyncio.sleep(0.7)
        return "Finished."

    async with client_of(app_of(slow)) as http:
        session = await open_session(http, ACME)
        assert "Finished." in (await http.post("/", json=calling("slow"), headers=session)).text
        reader, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
        headers = session | ACCEPT | {"Host": "a", "Content-Type": "application/json"}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        writer.write(f"POST / HTTP/1.1\r\n{lines}Content-Length: 99\r\n\r\n{{".encode())
        assert b" 400 " in await asyncio.wait_for(reader.readline(), PATIENCE)
        writer.close()


async def test_a_client_that_does_not_read_is_dropped(monkeypatch):
    monkeypatch.setattr("ciel_bridges._serve.limits.SEND_SECONDS", 0.05)
    offered = []

    async def never_read(message):
        offered.append(message["type"])
        await asyncio.Event().wait()

    await asyncio.wait_for(post(app_of(), never_read), PATIENCE)
    assert offered == ["http.response.start"]


async def test_a_token_whose_verifier_hangs_holds_few_threads(monkeypatch):
    monkeypatch.setattr("ciel_bridges._serve.tokens.VERIFIER_SECONDS", 1)
    release, stuck = threading.Event(), []

    def verify(token):
        if token == "acme":
            stuck.append(token)
            release.wait(PATIENCE)
        return ciel.Caller(token)

    async with client_of(app_of(verify=verify)) as http:
        answers = await asyncio.gather(*(http.post("/", headers=ACME) for _ in range(40)))
        assert {answer.status_code for answer in answers} == {503}
        monkeypatch.undo()
        assert (await http.post("/", json=HELLO, headers=GLOBEX)).status_code == 200
        assert len(stuck) == 8
        release.set()
