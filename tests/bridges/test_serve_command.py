"""`ciel mcp serve` as a process."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from mcp import Client, StdioServerParameters

import ciel
from ciel_bridges import mcp_toolset
from support import run
from support_bridges import PROTOCOLS, SERVE, SERVERS, served_by_command
from support_waiting import auntil

NOISY = [*SERVE, "--tools", str(SERVERS / "noisy_tools.py"), "--tenant", "acme"]
PIPES = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
SCENARIOS = [
    "server-initialize",
    "ping",
    "tools-list",
    "tools-call-simple-text",
    "tools-call-image",
    "tools-call-audio",
    "tools-call-embedded-resource",
    "tools-call-mixed-content",
    "tools-call-error",
    "tools-call-with-progress",
    "json-schema-2020-12",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
]


def exchange(server, line):
    server.stdin.write(line.encode() + b"\r\n")
    server.stdin.flush()
    return json.loads(server.stdout.readline())


def call(name, progress=False, **arguments):
    meta = {
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
        **({"progressToken": 1} if progress else {}),
    }
    params = {"name": name, "arguments": arguments, "_meta": meta}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})


def test_nothing_that_tools_print_harms_the_protocol(tmp_path):
    with subprocess.Popen(NOISY, cwd=tmp_path, **PIPES) as server:
        assert exchange(server, call("shout"))["result"]["content"][0]["text"] == "acme read ''"
        too_long = exchange(server, call("repeat", text="x" * 9_000_000))
        assert "over the limit" in too_long["error"]["message"]
        reply = exchange(server, "no JSON\n\n" + call("repeat", text="Logroño\u2028"))
        assert reply["result"]["content"][0]["text"] == "Logroño\u2028"
        output, noise = server.communicate()
    assert (server.returncode, output) == (0, b"")
    for source in ("at import", "from print", "from a descriptor", "from a child", "at exit"):
        assert f"noise {source}".encode() in noise


@pytest.mark.slow
def test_a_terminated_server_closes_its_resources(tmp_path):
    with subprocess.Popen(NOISY, cwd=tmp_path, **PIPES) as server:
        assert exchange(server, call("wait", progress=True))["params"]["message"] == "waiting"
        server.terminate()
        assert server.wait() == 0
    assert {path.name for path in tmp_path.iterdir()} == {"cancelled", "closed"}


@pytest.mark.slow
def test_a_terminated_http_server_closes_its_resources(tmp_path):
    with served_by_command(*NOISY[len(SERVE) :], cwd=tmp_path) as url:
        server = mcp_toolset("noisy", url=url, timeout=2)
        with ciel.Toolbox(toolsets=[server]) as toolbox:
            assert toolbox.call("wait").error_kind in ("timeout", "outcome_unknown")
    assert {path.name for path in tmp_path.iterdir()} == {"server.log", "cancelled", "closed"}


@pytest.mark.slow
@pytest.mark.anyio
@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_the_client_of_the_sdk_over_stdio(protocol, tmp_path):
    server = StdioServerParameters(command=NOISY[0], args=NOISY[1:], cwd=tmp_path)
    # Pinned, because the client would fall back to the older protocol after a slow start.
    async with Client(server, mode="legacy" if protocol < "2026" else protocol) as client:
        assert client.protocol_version == protocol
        assert len((await client.list_tools()).tools) == 4
        assert (await client.call_tool("launch")).meta["ciel/error_kind"] == "denied"
        with anyio.CancelScope() as scope:

            async def give_up(*_):
                scope.cancel()

            await client.call_tool("wait", progress_callback=give_up)
        await auntil((tmp_path / "cancelled").exists)
        assert (await client.call_tool("shout")).content[0].text == "acme read ''"


@pytest.mark.slow
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_the_command_serves_a_user_with_roles(transport, tmp_path):
    (tmp_path / "desk.py").write_text(
        "import ciel\n"
        "@ciel.tool(roles=['manager'])\n"
        "def who(ctx: ciel.Context) -> str: return f'{ctx.user} {sorted(ctx.roles)}'\n"
    )
    options = ["--tools", "desk.py", "--user", "ana", "--role", "manager", "--role", "clerk"]
    with contextlib.ExitStack() as stack:
        if transport == "http":
            server = {"url": stack.enter_context(served_by_command(*options, cwd=tmp_path))}
        else:
            server = {"command": SERVE[0], "args": [*SERVE[1:], *options], "cwd": tmp_path}
        toolbox = stack.enter_context(ciel.Toolbox(toolsets=[mcp_toolset("desk", **server)]))
        assert toolbox.call("who").text == "ana ['clerk', 'manager']"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "problem"),
    [([], "--tenant"), (["--http"], "[[mcp.tokens]]"), (["--port", "1"], "need --http")],
)
def test_mistakes_stop_the_start(options, problem, tmp_path):
    (tmp_path / "ciel.toml").write_text("[tenants.acme]\n")
    done = run(*SERVE, *options, cwd=tmp_path, input="", check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert problem in done.stderr


@pytest.mark.slow
def test_the_official_conformance_suite(node_programs, tmp_path):
    def failure(scenario):
        command = [node_programs / "conformance", "server", "--url", url, "--scenario", scenario]
        done = run(*command, cwd=tmp_path, check=False)
        passed = done.returncode == 0 and " 0 failed, 0 warnings" in done.stdout
        return None if passed and "Passed: 0/" not in done.stdout else done.stdout + done.stderr

    tools = SERVERS / "conformance_tools.py"
    with served_by_command("--tools", tools, cwd=tmp_path) as url, ThreadPoolExecutor(2) as pool:
        assert list(filter(None, pool.map(failure, SCENARIOS))) == []


@pytest.mark.slow
def test_a_configured_server_costs_no_import_until_it_is_used():
    script = """
import sys, ciel, ciel_bridges
ciel.Toolbox(config={"mcp": {"later": {"command": "absent"}}})
print(sorted({"mcp", "uvicorn", "agents", "langchain", "pydantic_ai"} & sys.modules.keys()))
"""
    assert run(sys.executable, "-c", script).stdout == "[]\n"


@pytest.mark.slow
def test_a_missing_extra_says_what_to_install(clean_environment):
    python = clean_environment("ciel-core", "ciel-bridges") / "python"
    done = run(python, "-c", "from ciel_bridges import for_langchain", check=False)
    assert "pip install ./ciel-core './ciel-bridges[langchain]'" in done.stderr
