"""Stdio servers as toolsets, also when they misbehave."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

import ciel
from ciel_bridges import mcp_toolset
from support_bridges import UNRULY, is_running, journal, unruly
from support_waiting import auntil, until

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_it_starts_on_first_use_and_closes_with_the_toolbox(caplog):
    with unruly(prefix="u_", exclude=["flood", "u_halve", "carsh"]) as toolbox:
        assert journal() == []
        names = [spec.name for spec in toolbox.specs()]
        assert names == ["u_about", "u_reply", "u_big", "u_crash", "u_hang", "u_refuse", "u_spawn"]
        pid, child = toolbox.call("u_about").data["pid"], int(toolbox.call("u_spawn").text)
        assert journal() == ["start", "about", "spawn"]
    assert not is_running(pid)
    until(lambda: not is_running(child))
    assert "no tool 'carsh' to exclude. Did you mean 'crash'?" in caplog.text


def test_each_tenant_has_its_own_process_and_none_has_the_secrets_of_the_host(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "of-the-host")
    server = {
        "command": sys.executable,
        "args": [*UNRULY, "{tenant_id}"],
        "cwd": "work/{tenant_id}",
        "env": {"LOG_LEVEL": "info", "PORT": 8080, "SERVICE_TOKEN": "common-{tenant_id}"},
    }
    acme = {"args": ["--region=eu", "--password", "hunter22"], "env": {"API_KEY": "acme-key"}}
    config = {
        "mcp": {"unruly": server},
        "tenants": {
            "acme": {"toolsets": ["unruly"], "settings": {"unruly": acme}},
            "../globex": {"toolsets": ["unruly"]},
            "initech": {},
        },
    }
    with ciel.Toolbox(config=config) as toolbox:
        ours, theirs = (toolbox.call("about", tenant_id=id) for id in ("acme", "../globex"))
        assert toolbox.specs(tenant_id="initech") == []
        assert "acme-key" not in repr(toolbox.settings("unruly", tenant_id="acme"))
    assert ours.data["pid"] != theirs.data["pid"]
    assert ours.data["args"] == ["acme", "--region=eu", "--password", "[secret]"]
    assert Path(theirs.data["cwd"]).parent == Path(ours.data["cwd"]).parent == Path.cwd() / "work"
    assert ours.output["env"]["API_KEY"] == "acme-key"
    shown = [ours.data["env"][name] for name in ("API_KEY", "SERVICE_TOKEN", "LOG_LEVEL", "PORT")]
    assert shown == ["[secret]", "[secret]", "info", "8080"]
    assert not {"OPENAI_API_KEY", "API_KEY"} & theirs.output["env"].keys()


def test_an_exit_in_the_handshake_is_a_fault_with_its_code_and_stderr():
    with unruly("--die") as toolbox:
        fault = toolbox.faults()["unruly"]
    assert "It exited with code 3." in fault
    assert "no database at this address" in fault


def test_a_crash_is_reported_and_the_server_restarts_without_repeating_the_call():
    with unruly(env={"API_KEY": "top-secret"}) as toolbox:
        crashed = toolbox.call("crash")
        assert crashed.error_kind == "outcome_unknown"
        assert "It exited with code 7." in crashed.error
        assert "out of cheese, key [secret]" in crashed.error
        assert toolbox.call("about").error is None
    assert journal() == ["start", "crash", "start", "about"]


@pytest.mark.slow
def test_a_crash_is_noticed_although_a_child_holds_the_pipes():
    with unruly() as toolbox:
        child = int(toolbox.call("spawn").text)
        assert "code 7" in toolbox.call("crash").error
        until(lambda: not is_running(child))


@pytest.mark.anyio
async def test_a_server_that_died_between_calls_restarts_once_for_all_of_them():
    async with unruly() as toolbox:
        pid = (await toolbox.acall("about")).data["pid"]
        os.kill(pid, signal.SIGKILL)
        await auntil(lambda: not is_running(pid))
        await asyncio.sleep(0.05)
        results = await asyncio.gather(*(toolbox.acall("about") for _ in range(5)))
    assert len({result.data["pid"] for result in results}) == 1
    assert journal().count("start") == 2


@pytest.mark.parametrize("command", ["no-such-server", "/no such/server hunter22"])
def test_a_program_that_is_not_installed_is_a_fault(command):
    with ciel.Toolbox(toolsets=[mcp_toolset("wrong", command=command)]) as toolbox:
        fault = toolbox.faults()["wrong"]
    assert "was not found. Install it" in fault
    assert "hunter22" not in fault


@pytest.mark.parametrize("command", ["npx hunter22", "/opt/npx --pin hunter22"])
def test_a_command_with_arguments_raises_for_the_tenants_that_use_it(command):
    tenants = {"acme": {"toolsets": ["wrong"]}, "globex": {}}
    toolbox = ciel.Toolbox(config={"mcp": {"wrong": {"command": command}}, "tenants": tenants})
    with pytest.raises(ciel.ConfigError, match=r"'wrong' cannot start.*npx in args") as raised:
        toolbox.specs(tenant_id="acme")
    assert "hunter22" not in str(raised.value)
    assert toolbox.specs(tenant_id="globex") == []


def test_the_path_of_a_program_may_have_spaces():
    program = Path("my - tools", "the server")
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    program.chmod(0o700)
    with ciel.Toolbox(toolsets=[mcp_toolset("spaced", command=program, args=UNRULY)]) as toolbox:
        assert toolbox.call("about").error is None


def test_a_misspelt_choice_of_tools_is_a_fault():
    with unruly(tools=["abuot", "big"]) as toolbox:
        assert [spec.name for spec in toolbox.specs()] == ["big"]
        assert "Did you mean 'about'?" in toolbox.faults()["unruly"]


def test_a_server_that_knows_only_the_newer_protocol():
    with unruly("--newer") as toolbox:
        assert toolbox.call("big", {"size": 1}).text == "ñ"


def test_a_silent_server_is_a_fault():
    with unruly("--mute", start_timeout=0.2) as toolbox:
        fault = toolbox.faults()["unruly"]
    assert "did not answer in time" in fault
    assert "exited" not in fault


def test_a_call_that_overruns_is_cancelled_at_the_server():
    with unruly(timeout=0.3) as toolbox:
        assert toolbox.call("hang").error_kind == "outcome_unknown"
        until(lambda: "cancelled" in journal())


def test_replies_of_every_shape():
    def text(value):
        return {"type": "text", "text": value}

    with unruly() as toolbox:

        def reply(*content, **rest):
            return toolbox.call("reply", {"content": list(content), **rest})

        assert toolbox.call("big", {"size": 200_000}).data == "ñ" * 200_000
        assert (reply().data, reply().error) == ("", None)
        assert reply(text("one"), text("two")).text == "one\ntwo"
        assert reply(text('{"a": 1}'), structuredContent={"a": 1}).data == {"a": 1}
        image = reply(text("Look:"), {"type": "image", "data": "/wA", "mimeType": "image/png"})
        assert image.media == (ciel.Media(b"\xff\x00", "image/png"),)
        assert reply(text("No such file."), isError=True).error == "No such file."
        assert "Not today" in toolbox.call("refuse").error
        assert toolbox.call("halve").text == "cut ?"


@pytest.mark.anyio
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
async def test_connections_close_in_any_order_and_from_any_task(order):
    toolboxes = [unruly(), unruly()]
    pids = [(await toolbox.acall("about")).data["pid"] for toolbox in toolboxes]
    first, second = order
    await asyncio.create_task(toolboxes[first].aclose())
    assert not is_running(pids[first])
    assert (await toolboxes[second].acall("about")).data["pid"] == pids[second]
    await toolboxes[second].aclose()
    assert not is_running(pids[second])


@pytest.mark.slow
def test_a_server_that_will_not_stop_is_killed():
    with unruly("--stubborn") as toolbox:
        pid = toolbox.call("about").data["pid"]
    assert not is_running(pid)


@pytest.mark.slow
def test_an_endless_reply_is_cut_off():
    with unruly() as toolbox:
        assert "over 64 MiB" in toolbox.call("flood").error
        assert toolbox.call("about").error is None
