"""What a script cannot use up or reach."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest

import ciel
from support_waiting import auntil

SPIN = "while True:\n    try:\n        while True: pass\n    except BaseException: pass"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def workers():
    """The live Monty processes that this process has started."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            pid, name, state, parent, *rest = path.read_text().split()
        except OSError:
            continue
        if name == "(monty)" and state != "Z" and int(parent) == os.getpid():
            found.append((int(pid), int(rest[14])))
    return dict(found)


@pytest.mark.parametrize(
    ("code", "settings", "kind", "told"),
    [
        (SPIN, {"cpu_seconds": 0.1}, "timeout", "0.1 s of CPU time"),
        ("x = 'a' * 10**9", {}, "failed", "256 MiB of memory"),
        ("x = []\nwhile True: x.append([1] * 999)", {"memory_mb": 32}, "failed", "32 MiB"),
        ("def f(n): return n and f(n - 1)\nf(50)", {"max_recursion": 30}, "failed", "Recursion"),
        ("while True: await orders()", {"max_calls": 3}, "failed", "limit of 3 calls"),
        ("while True: print('x' * 100_000)", {}, "failed", "printed over 10,000,000"),
        ("await note(text='x' * 3_000_000)", {}, "failed", "over 2,000,000 characters"),
        (
            "await asyncio.gather(*[note(text='x' * 1_900_000) for _ in range(11)])",
            {},
            "failed",
            "may hold 20,000,000 characters",
        ),
        ("while True: await find_tools('x')", {}, "failed", "limit of 20 searches"),
    ],
)
def test_a_limit_stops_the_script_and_tells_what_ran(shop, code, settings, kind, told):
    result = shop.run(f"await note(text='a')\n{code}", **settings)
    assert (result.error_kind, shop.effects) == (kind, ["a"])
    assert told in result.error
    assert "- note(text='a') ran" in result.error


def test_the_wall_clock_ends_a_script_that_waits(shop):
    assert "a sleep of 1e+09 s would pass its limit" in shop.run("await asyncio.sleep(1e9)").error
    result = shop.run("while True:\n    await asyncio.sleep(0.05)", timeout=0.1)
    assert (result.error_kind, result.error.split("\n")[1]) == ("timeout", "No call ran.")
    for timeout in (0.3, 3, 30):  # A slow machine may need longer to reach the call.
        result = shop.run("await note(text='a')\nawait hang()", timeout=timeout)
        if "hang" in shop.effects:
            break
    assert result.error_kind == "outcome_unknown"
    assert "- note(text='a') ran: Noted.\n- hang() may have run" in result.error


def test_a_call_that_timed_out_is_listed_as_such(shop):
    @ciel.tool(timeout=0.01)
    async def stall() -> None:
        await asyncio.Event().wait()

    result = shop.run("await stall()", stall)
    assert result.error_kind == "failed"
    assert "- stall() timed out and may have run: " in result.error


def test_code_and_output_are_bounded(shop):
    assert "limit of 100 characters" in shop.run("1" * 101, max_code_chars=100).error
    text = shop.run("await orders(count=100)", max_output_chars=200).text
    assert len(text) < 300
    assert "[cut: the result has " in text
    text = shop.run("for n in range(1000): print(n)", max_output_chars=200).text
    assert (text[:3], text[-3:], "[cut: " in text, len(text) < 300) == ("0\n1", "999", True, True)


@pytest.mark.parametrize(
    "code",
    ["(" * 5000 + ")" * 5000, "1" + "+1" * 20_000, "a = []\nfor _ in range(5000): a = [a]\na"],
)
def test_deep_nesting_harms_nobody(shop, code):
    assert shop.run(code).exception is None
    assert shop.run("1").data == 1


def test_a_script_has_no_files_environment_or_modules_of_the_host(shop, tmp_path, monkeypatch):
    monkeypatch.setenv("CANARY", "yellow")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "canary.py").write_text("colour = 'yellow'")
    for code in (
        f"open({str(tmp_path / 'canary.py')!r}).read()",
        f"import pathlib\npathlib.Path({str(tmp_path / 'new')!r}).write_text('x')",
        "import os\nos.getenv('CANARY')",
        "import canary\ncanary.colour",
        "import socket",
    ):
        result = shop.run(code, type_check=False)
        assert result.error
        assert "yellow" not in result.text
    assert not (tmp_path / "new").exists()


def test_nothing_is_kept_between_scripts(shop):
    toolbox = shop.toolbox(type_check=False)
    first = toolbox.call("run_code", {"code": "kept = random.random()\nkept"})
    assert "NameError" in toolbox.call("run_code", {"code": "kept"}).error
    assert toolbox.call("run_code", {"code": "random.random()"}).data != first.data


@on_linux
@pytest.mark.slow
@pytest.mark.anyio
async def test_one_tenants_spinning_scripts_leave_room_for_another(shop):
    config = {"tenants": {"acme": {}, "globex": {}}}
    toolbox = shop.toolbox(config=config, max_scripts=2, cpu_seconds=100)

    def start(code, tenant_id):
        call = toolbox.acall("run_code", {"code": code}, tenant_id=tenant_id)
        return asyncio.create_task(call)

    await auntil(lambda: not workers())
    spinning = [start(f"await note(text='a')\n{SPIN}", "acme") for _ in range(4)]
    await auntil(lambda: len(shop.effects) == 2)
    assert all(niceness >= 5 for niceness in workers().values())
    await auntil(lambda: 19 in workers().values())
    assert (await start("1 + 1", "globex")).data == 2
    assert len(shop.effects) == 2
    for task in spinning:
        task.cancel()
    await asyncio.wait(spinning)
    await auntil(lambda: not workers())


@on_linux
def test_a_crash_of_the_interpreter_tells_what_ran(shop):
    others = workers()

    @ciel.tool
    def pull_plug() -> None:
        (pid,) = workers().keys() - others.keys()
        os.kill(pid, signal.SIGKILL)

    result = shop.run("await note(text='a')\nawait pull_plug()\nawait note(text='b')", pull_plug)
    assert "crashed" in result.error
    assert "- note(text='a') ran" in result.error
    assert shop.effects == ["a"]
