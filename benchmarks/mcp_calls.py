"""Calls per second of one function, served by Ciel and by FastMCP over stdio and HTTP.

    pip install ./ciel-core './ciel-bridges[mcp]' 'fastmcp>=4.2,<5'
    python benchmarks/mcp_calls.py

A bare JSON-RPC client makes one call at a time and checks each answer, so the time is the
server's. The two servers take turns, and a figure is the median of the rounds.

The function is the plain `add(a, b)`. There are 7 rounds of half a second for each transport and
each version of the protocol.
"""

import contextlib
import http.client
import importlib.metadata
import itertools
import json
import socket
import statistics
import subprocess
import sys
import time

ROUNDS = 7
ROUND_SECONDS = 0.5
OLDER, NEWER = "2025-11-25", "2026-07-28"


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def serve_ciel(port):
    import ciel
    import ciel_bridges

    toolbox = ciel.Toolbox(tools=[ciel.tool(add)])
    if port:
        ciel_bridges.serve_http(toolbox, port=port)
    else:
        ciel_bridges.serve_stdio(toolbox)


def serve_fastmcp(port):
    import fastmcp

    server = fastmcp.FastMCP("benchmark")
    server.tool(add)
    options = {"transport": "http", "port": port, "uvicorn_config": {"access_log": False}}
    server.run(show_banner=False, log_level="warning", **(options if port else {}))


SERVERS = {"Ciel": serve_ciel, "FastMCP": serve_fastmcp}


@contextlib.contextmanager
def started(server, port):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, __file__, server, str(port)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def over_stdio(server, protocol):
    def send(message):
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()
        return json.loads(process.stdout.readline()) if "id" in message else None

    with started(server, 0) as process:
        yield send


@contextlib.contextmanager
def over_http(server, protocol):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = {
        "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream",
        "MCP-Protocol-Version": protocol,
        **({"Mcp-Method": "tools/call", "Mcp-Name": "add"} if protocol == NEWER else {}),
    }

    last_used = 0.0

    def send(message):
        nonlocal last_used
        if time.monotonic() - last_used > 2:  # Both servers drop a connection that idles.
            connection.close()
        last_used = time.monotonic()
        connection.request("POST", "/mcp", json.dumps(message), headers)
        response = connection.getresponse()
        if session := response.getheader("Mcp-Session-Id"):
            headers["Mcp-Session-Id"] = session
        body = response.read().rpartition(b"data: ")[2]
        return json.loads(body) if "id" in message else None

    with started(server, port) as process, contextlib.closing(connection):
        while connection.sock is None:
            assert process.poll() is None, f"{server} did not start."
            time.sleep(0.1)
            with contextlib.suppress(ConnectionRefusedError):
                connection.connect()
        yield send


def caller(send, protocol):
    """Greet the server as the protocol demands, and give a function that makes one call."""
    params = {"name": "add"}
    if protocol == OLDER:
        about = {"name": "benchmark", "version": "1"}
        hello = {"protocolVersion": protocol, "capabilities": {}, "clientInfo": about}
        send({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello})
        send({"jsonrpc": "2.0", "method": "notifications/initialized"})
    else:
        params["_meta"] = {
            "io.modelcontextprotocol/protocolVersion": protocol,
            "io.modelcontextprotocol/clientCapabilities": {},
        }
    numbers = itertools.count(1)

    def call():
        number = next(numbers)
        params["arguments"] = {"a": number, "b": 1}
        reply = send({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params})
        assert reply["result"]["structuredContent"] == {"result": number + 1}, reply

    call()
    return call


def rate(call):
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < ROUND_SECONDS:
        call()
        calls += 1
    return calls / elapsed


def compare(transport, protocol):
    with contextlib.ExitStack() as stack:
        calls = [caller(stack.enter_context(transport(s, protocol)), protocol) for s in SERVERS]
        rounds = [[rate(call) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(rates) for rates in zip(*rounds, strict=True)]


def main():
    print(f"| transport | protocol | Ciel | FastMCP {importlib.metadata.version('fastmcp')} |")
    print("|---|---|--:|--:|")
    for name, transport in {"stdio": over_stdio, "HTTP": over_http}.items():
        for protocol in (OLDER, NEWER):
            ours, theirs = compare(transport, protocol)
            print(f"| {name} | {protocol} | {ours:,.0f} | {theirs:,.0f} |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        SERVERS[sys.argv[1]](int(sys.argv[2]))
    else:
        main()
