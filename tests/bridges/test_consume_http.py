"""Servers at an address as toolsets."""

import asyncio
import http.server
import json
import threading

import httpx2
import pytest
from mcp.server import MCPServer
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse

import ciel
from ciel_bridges import mcp_app, mcp_toolset
from support_bridges import hosted
from support_waiting import until

ACME, GLOBEX = "acme-token-0123456789", "globex-token-0123456789"


def sdk_server(calls):
    server = MCPServer("counter", log_level="ERROR")

    @server.tool()
    async def add(a: int, b: int) -> int:
        calls.append((a, b))
        return a + b

    return server


def from_2025(app):
    """The app as a server that knows only the protocols with sessions."""

    async def older(scope, receive, send):
        is_newer = (b"mcp-protocol-version", b"2026-07-28") in scope.get("headers", ())
        await (JSONResponse({}, 400) if is_newer else app)(scope, receive, send)

    return older


def test_each_tenant_sends_its_own_headers():
    @ciel.tool(read_only=True)
    async def whoami(ctx: ciel.Context, say: str = "") -> str:
        ctx.progress(1, 2, "half")
        await asyncio.sleep(0.05)
        return f"{ctx.tenant_id} {say}"

    tokens = [{"token": ACME, "tenant": "a"}, {"token": GLOBEX, "tenant": "g"}]
    with hosted(mcp_app(ciel.Toolbox(tools=[whoami], config={"mcp": {"tokens": tokens}}))) as url:
        config = {
            "toolsets": ["crm"],
            "mcp": {"crm": {"url": url, "headers": {"Authorization": f"Bearer {ACME}"}}},
            "tenants": {
                "acme": {},
                "globex": {"settings": {"crm": {"headers": {"authorization": f"Bearer {GLOBEX}"}}}},
                "initech": {"settings": {"crm": {"headers": {"Authorization": "Bearer wrong"}}}},
            },
        }
        with ciel.Toolbox(config=config) as toolbox:
            reports = []
            ours = toolbox.call(
                "whoami", tenant_id="acme", on_progress=lambda *r: reports.append(r)
            )
            assert (ours.text, reports) == ("a ", [(1, 2, "half")])
            assert toolbox.call("whoami", {"say": GLOBEX}, tenant_id="globex").text == "g [secret]"
            assert toolbox.tools(tenant_id="acme")[0].read_only
            assert "HTTP 401. Check the token" in toolbox.faults(tenant_id="initech")["crm"]
            assert toolbox.faults(tenant_id="acme") == {}


def test_a_server_with_sessions_is_used_across_its_restart():
    calls = []
    with hosted(from_2025(sdk_server(calls).streamable_http_app())) as url:
        toolbox = ciel.Toolbox(toolsets=[mcp_toolset("counter", url=f"{url}/mcp")])
        assert toolbox.call("add", {"a": 1, "b": 2}).text == "3"
        assert toolbox.call("add", {"a": "one"}).error_kind == "invalid_arguments"
        with ciel.Toolbox(toolsets=[mcp_toolset("lost", url=url)]) as lost:
            assert "HTTP 404" in lost.faults()["lost"]
    down = toolbox.call("add", {"a": 0, "b": 0})
    assert down.error.startswith("The tool did not run. The MCP server 'counter' is down.")
    with hosted(from_2025(sdk_server(calls).streamable_http_app()), httpx2.URL(url).port), toolbox:
        assert toolbox.call("add", {"a": 3, "b": 4}).text == "7"
    assert calls == [(1, 2), (3, 4)]


def test_a_restart_between_two_listings_is_no_fault(clock):
    with hosted(from_2025(sdk_server([]).streamable_http_app())) as url:
        toolbox = ciel.Toolbox(toolsets=[mcp_toolset("counter", url=f"{url}/mcp")])
        assert len(toolbox.specs()) == 1
    newer = sdk_server([])
    newer.tool(name="zero")(lambda: 0)
    with hosted(from_2025(newer.streamable_http_app()), httpx2.URL(url).port), toolbox:
        clock.now += 301
        until(lambda: len(toolbox.specs()) != 1)
        assert toolbox.faults() == {}


def test_a_fault_quotes_no_secret_that_the_server_echoes(caplog):
    async def echo(scope, receive, send):
        if scope["type"] == "http":
            request = Request(scope, receive)
            message = f"Bad {request.headers['authorization']} at {request.url}"
            error = {"code": -32600, "message": message}
            reply = {"jsonrpc": "2.0", "id": (await request.json()).get("id"), "error": error}
            await JSONResponse(reply)(scope, receive, send)

    with hosted(echo) as url:
        headers = {"Authorization": f"Bearer {ACME}"}
        server = mcp_toolset("crm", url=f"{url}/mcp?api_key=open%2Fsesame", headers=headers)
        with ciel.Toolbox(toolsets=[server]) as toolbox:
            fault = toolbox.faults()["crm"]
    assert f"Bad [secret] at {url}/mcp?api_key=[secret]" in fault
    assert ACME not in caplog.text


def test_a_reply_that_breaks_off_is_not_asked_for_again():
    calls = []
    app = sdk_server(calls).streamable_http_app()

    async def flaky(scope, receive, send):
        async def send_or_break(message):
            if calls == [(1, 2)] and message["type"] == "http.response.body":
                raise ConnectionResetError
            if calls[-1:] == [(5, 6)] and message["type"] == "http.response.start":
                message = {"type": message["type"], "status": 504}  # A proxy lost patience.
            await send(message)

        await app(scope, receive, send_or_break)

    with (
        hosted(flaky) as url,
        ciel.Toolbox(toolsets=[mcp_toolset("counter", url=f"{url}/mcp")]) as toolbox,
    ):
        assert toolbox.call("add", {"a": 1, "b": 2}).error_kind == "outcome_unknown"
        assert toolbox.call("add", {"a": 3, "b": 4}).text == "7"
        late = toolbox.call("add", {"a": 5, "b": 6})
        assert (late.error_kind, "HTTP 504" in late.error) == ("outcome_unknown", True)
    assert calls == [(1, 2), (3, 4), (5, 6)]


def test_a_server_that_compresses_unasked_is_read():
    app = GZipMiddleware(sdk_server([]).streamable_http_app(json_response=True), minimum_size=1)

    async def always_compressing(scope, receive, send):
        headers = [(b"accept-encoding", b"gzip"), *scope.get("headers", ())]
        await app(scope | {"headers": headers}, receive, send)

    with (
        hosted(always_compressing) as url,
        ciel.Toolbox(toolsets=[mcp_toolset("counter", url=f"{url}/mcp")]) as toolbox,
    ):
        assert toolbox.call("add", {"a": 1, "b": 2}).text == "3"


def test_the_older_sse_transport():
    with hosted(sdk_server([]).sse_app()) as url:
        config = {"mcp": {"counter": {"url": f"{url}/sse", "type": "sse"}}}
        with ciel.Toolbox(config=config) as toolbox:
            assert toolbox.call("add", {"a": 1, "b": 2}).text == "3"


@pytest.mark.slow
def test_a_reply_over_the_limit_is_refused():
    server = MCPServer("big", log_level="ERROR")

    @server.tool(structured_output=False)
    async def dump(size: int) -> str:
        return "x" * size

    with (
        hosted(server.streamable_http_app()) as url,
        ciel.Toolbox(toolsets=[mcp_toolset("big", url=f"{url}/mcp")]) as toolbox,
    ):
        assert "over 64 MiB" in toolbox.call("dump", {"size": 68_000_000}).error
        assert len(toolbox.call("dump", {"size": 2_000_000}).output) == 2_000_000


def test_a_server_that_dies_during_a_resumable_call_is_not_said_never_to_have_got_it():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            if request["method"] == "tools/call":
                server.socket.close()
                return self.reply(200, "text/event-stream", "id: 1\nretry: 10\ndata: \n\n")
            if result := results.get(request["method"]):
                body = json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result})
                return self.reply(200, "application/json", body)
            return self.reply(400 if "id" in request else 202, "text/plain", "")

        def reply(self, status, kind, body):
            self.send_response(status)
            self.send_header("content-type", kind)
            self.end_headers()
            self.wfile.write(body.encode())

    def serve():
        while server.socket.fileno() != -1:
            server.handle_request()

    results = {
        "initialize": {
            "protocolVersion": "2025-11-25",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "bank", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "pay", "inputSchema": {"type": "object"}}]},
    }
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=serve, daemon=True).start()
        bank = mcp_toolset("bank", url=f"http://127.0.0.1:{server.server_port}/mcp")
        with ciel.Toolbox(toolsets=[bank]) as toolbox:
            assert toolbox.call("pay").error_kind == "outcome_unknown"
