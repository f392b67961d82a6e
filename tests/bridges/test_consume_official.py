"""An agent on the reference servers of the MCP project."""

import json

import pytest

import ciel
from ciel.testing import ScriptedProvider, tool_call

pytestmark = pytest.mark.slow


def test_an_agent_uses_server_everything(node_programs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "of-the-host")
    server = {"command": str(node_programs / "mcp-server-everything"), "env": {"MOOD": "calm"}}
    (tmp_path / "desktop.json").write_text(json.dumps({"mcpServers": {"everything": server}}))
    (tmp_path / "ciel.toml").write_text('[mcp]\nimport = "desktop.json"\n')
    model = ScriptedProvider(
        [
            tool_call("get-sum", a="2", b=3),
            tool_call("get-tiny-image"),
            tool_call("get-structured-content", location="Chicago"),
            tool_call("get-env"),
            tool_call("get-resource-links", count=2),
            tool_call("get-resource-reference", resourceType="Blob"),
        ],
        "Done.",
    )
    with ciel.Toolbox(config=tmp_path / "ciel.toml") as toolbox:
        response = ciel.Agent(provider=model, toolbox=toolbox).run("Try them all.")
        reports = []
        slow = {"duration": 0.4, "steps": 2}
        toolbox.call(
            "trigger-long-running-operation", slow, on_progress=lambda *r: reports.append(r)
        )

    assert [result.error for result in response.tool_results] == [None] * 6
    total, image, weather, environment, links, blob = response.tool_results
    assert "is 5" in total.text
    assert image.media[0].data.startswith(b"\x89PNG")
    assert set(weather.data) == {"temperature", "conditions", "humidity"}
    assert json.loads(environment.text)["MOOD"] == "calm"
    assert "HOST_SECRET" not in environment.text
    assert links.text.count("demo://") == 2
    assert "base64 blob" in blob.text
    assert reports[0] == (1, 2, None)


def test_an_agent_uses_server_filesystem_for_two_tenants(node_programs, tmp_path):
    (tmp_path / "ciel.toml").write_text(f"""
        toolsets = ["fs"]

        [mcp.fs]
        command = '{node_programs / "mcp-server-filesystem"}'
        args = ["."]
        cwd = "workspace/{{tenant_id}}"
        prefix = "fs_"

        [tenants.acme]
        [tenants.globex]
        deny = ["fs_write_file"]
    """)
    note = str(tmp_path / "workspace" / "acme" / "note.txt")
    text = "Logroño\n" * 25_000
    script = [
        tool_call("fs_write_file", path=note, content=text),
        tool_call("fs_read_text_file", path=note),
        "Done.",
    ]
    model = ScriptedProvider(*script, *script)
    with ciel.Agent(provider=model, config=tmp_path / "ciel.toml") as agent:
        _, read = agent.run("Keep a note.", tenant_id="acme").tool_results
        write, peek = agent.run("Keep a note.", tenant_id="globex").tool_results
    assert read.data == text
    assert write.error_kind == "unknown_tool"
    assert "Access denied" in peek.error
