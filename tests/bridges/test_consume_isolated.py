"""Stdio servers in a sandbox."""

import contextlib
import importlib.util
import json
import socket
import sys
from pathlib import Path

import pytest

import ciel
import ciel_sandbox
from ciel_bridges import mcp_toolset
from support import missing, program
from support_bridges import SERVERS
from support_waiting import until

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

SCRIPT = SERVERS / "prying.py"
PRYING = {"command": sys.executable, "args": ["-S", str(SCRIPT)]}


@pytest.fixture(params=["bubblewrap", "landlock"])
def backend(request):
    if fault := ciel_sandbox.probe_sandboxes().get(request.param, "this is not Linux"):
        missing(fault)
    return request.param


@pytest.fixture
def isolated():
    def open_toolbox(server=PRYING, **table):
        table.setdefault("read", [str(SCRIPT)])
        config = {"isolate": ["box"], "mcp": {"box": server}, "isolation": {"box": table}}
        return stack.enter_context(ciel.Toolbox(config=config))

    with contextlib.ExitStack() as stack:
        yield open_toolbox


def evaluate(toolbox, code, **caller):
    return toolbox.call("evaluate", {"code": code}, **caller)


def test_it_reaches_only_what_it_is_granted(isolated, backend, monkeypatch):
    monkeypatch.setenv("LOGNAME", "of-the-host")
    canary = Path("canary").absolute()
    canary.write_text("of-the-host")
    own = "workspace/{tenant_id}"
    server = PRYING | {"cwd": own, "env": {"MOOD": "calm"}}
    toolbox = isolated(server, sandbox=backend, write=[own, "logs/{tenant_id}"])

    assert evaluate(toolbox, "open('note', 'w').write('a')", tenant_id="acme").error is None
    note = Path("workspace/acme/note").absolute()
    assert note.read_text() == "a"
    assert evaluate(toolbox, f"open({str(note)!r}).read()", tenant_id="globex").error
    assert evaluate(toolbox, f"open({str(canary)!r}).read()", tenant_id="acme").error
    assert evaluate(toolbox, f"open({str(SCRIPT)!r}, 'a')", tenant_id="acme").error
    variables = evaluate(toolbox, "dict(os.environ)", tenant_id="acme").text
    assert ("calm" in variables, "of-the-host" in variables) == (True, False)


@pytest.mark.parametrize("network", [False, True])
def test_it_has_the_network_only_if_granted(isolated, backend, network):
    toolbox = isolated(sandbox=backend, network=network)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        result = evaluate(toolbox, f"socket.create_connection({listener.getsockname()})")
    assert (result.error is None) == network


@pytest.mark.parametrize(
    ("backend", "trust"), [("bubblewrap", False), ("landlock", True)], indirect=["backend"]
)
def test_its_hints_count_only_with_trust(isolated, backend, trust):
    toolbox = isolated(sandbox=backend, trust=trust)
    [tool] = toolbox.tools()
    assert (tool.read_only, tool.idempotent) == (trust, trust)
    crash = evaluate(toolbox, "os._exit(3)")
    assert crash.error_kind == ("failed" if trust else "outcome_unknown")
    assert "exited with code 3" in crash.error
    assert evaluate(toolbox, "1 + 1").text == "2"


@pytest.mark.slow
def test_a_server_that_spins_is_killed_and_replaced(isolated, backend):
    fcntl = pytest.importorskip("fcntl")
    Path("lock").touch()
    toolbox = isolated(PRYING | {"timeout": 0.3}, sandbox=backend, write=["lock"])
    lock = f"__import__('fcntl').flock(os.open({str(Path('lock').absolute())!r}, 0), 2)"
    assert evaluate(toolbox, f"{lock}, all(iter(object, 0))").error_kind == "outcome_unknown"
    until(lambda: evaluate(toolbox, "1 + 1").text == "2")
    with open("lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # This returns once the first process has ended.


def test_a_file_that_is_not_granted_is_a_fault_that_says_so(isolated, backend):
    assert "[isolation.box]" in isolated(sandbox=backend, read=[]).faults()["box"]


def test_a_script_cannot_grant_itself_a_file_by_its_first_line(isolated, backend):
    for name, text in {"private": "#!/bin/sh\necho of-the-host >&2", "server": ""}.items():
        Path(name).write_text(text or f"#!{Path('private').absolute()}\n")
        Path(name).chmod(0o755)
    fault = isolated({"command": "./server"}, sandbox=backend).faults()["box"]
    assert "of-the-host" not in fault


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a back end that cannot work")
def test_without_its_sandbox_it_does_not_start(isolated):
    server = {"command": sys.executable, "args": ["-c", "open('ran', 'w')"]}
    assert "sandbox" in isolated(server, sandbox="sandbox-exec").faults()["box"]
    assert not Path("ran").exists()


def test_what_cannot_be_isolated_is_refused(isolated, monkeypatch):
    with pytest.raises(ciel.ConfigError, match="only a command can be isolated"):
        isolated({"url": "http://localhost/mcp"})
    with pytest.raises(ciel.ConfigError, match=r"shared.*not for an MCP server"):
        isolated(shared=True)
    with pytest.raises(ciel.CielError, match="box"):
        ciel.Toolbox(toolsets=[mcp_toolset("box", **PRYING)], config={"isolate": ["box"]})

    find = importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda n: find(n) if n == "mcp" else None)
    with pytest.raises(ciel.PluginError, match=r"pip install \./ciel-core \./ciel-sandbox"):
        isolated()


@pytest.mark.parametrize("backend", ["bubblewrap"], indirect=True)
def test_an_imported_server_can_be_isolated(backend):
    Path("desktop.json").write_text(json.dumps({"mcpServers": {"box": PRYING}}))
    mcp = {"import": "desktop.json", "box": {"timeout": 60}}
    table = {"sandbox": backend, "read": [str(SCRIPT)]}
    with ciel.Toolbox(config={"isolate": ["box"], "mcp": mcp, "isolation": {"box": table}}) as box:
        assert evaluate(box, "open('desktop.json').read()").error
        assert evaluate(box, "1 + 1").text == "2"


@pytest.mark.slow
@pytest.mark.parametrize("through_npx", [False, True])
def test_the_official_filesystem_server(isolated, backend, node_programs, through_npx):
    Path("granted").mkdir()
    Path("canary").write_text("of-the-host")
    name, folders = "mcp-server-filesystem", [str(Path("granted").absolute()), "/"]
    server, read = {"command": str(node_programs / name), "args": folders}, []
    if through_npx:
        read = [str(node_programs.parent.parent)]
        server = {"command": program("npx"), "args": ["--offline", name, *folders], "cwd": read[0]}
    toolbox = isolated(server, sandbox=backend, read=read, write=["granted"])
    assert toolbox.faults() == {}

    note = Path("granted/note").absolute()
    assert toolbox.call("write_file", {"path": str(note), "content": "a"}).error is None
    assert note.read_text() == "a"
    peek = toolbox.call("read_text_file", {"path": str(Path("canary").absolute())})
    assert peek.error_kind == "failed"


@pytest.mark.slow
def test_a_python_server_that_is_started_by_its_script(isolated, backend):
    command = str(Path(sys.executable).with_name("ciel"))
    tools = str(SERVERS / "conformance_tools.py")
    server = {"command": command, "args": ["mcp", "serve", "--tools", tools]}
    toolbox = isolated(server, sandbox=backend, read=[tools])
    assert toolbox.faults() == {}
    assert toolbox.call("test_simple_text", {}).error is None
