"""`ciel serve` as real processes: starting, stopping, several at once, and on Temporal."""

import contextlib
import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import ciel
import support_postgres
import support_temporal
from support import run
from support_server import PATIENCE, Desk, http_client, plan, process, refund_of, served_by_command
from support_waiting import until

pytestmark = pytest.mark.slow

SERVE = ["-m", "ciel_cli", "serve", "--port=0"]
TOOLS = '''
import ciel
from ciel.testing import ScriptedProvider, tool_call

@ciel.tool(approval=True)
def refund(cents: int, ctx: ciel.Context) -> str:
    """Give money back."""
    return f"refunded {cents} to {ctx.user}"

@ciel.hookimpl
def ciel_provider(scheme):
    return ScriptedProvider(tool_call("refund", cents=49), "Done.")
'''


def test_without_tokens_it_prints_a_link_and_keeps_a_ledger_here(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    (tmp_path / "ciel.toml").write_text('[server.approvers]\nrefund = ["boss"]\nrefnud = ["boss"]')
    options = ["--tools=tools.py", "--model=scripted"]
    with process(tmp_path, *SERVE, *options) as server, http_client() as browser:
        printed, url = server.log.read_text(), server.url
        assert "'refnud' in [server.approvers] matches no tool" in printed
        assert browser.get(f"{url}/api/me").status_code == 401
        browser.get(f"{url}/sign-in?token=ñ")
        assert not browser.cookies
        browser.get(re.search(r"http\S+token=\w+", printed)[0])
        browser.post(f"{url}/api/sessions/s/messages", json={"text": "Refund me."})
        (approval,) = until(lambda: browser.get(f"{url}/api/approvals").json()["items"])
        browser.post(f"{url}/api/approvals/{approval['id']}/approve", json={})
        until(lambda: "refunded 49 to local" in browser.get(f"{url}/api/sessions/s").text)
    assert (tmp_path / "ciel.db").exists()


def test_it_refuses_another_address_without_authentication(tmp_path):
    (tmp_path / "tools.py").write_text(TOOLS)
    # The name resolves nowhere, so nothing could listen even if the guard were missing.
    options = ["--tools=tools.py", "--model=scripted", "--host=desk.invalid"]
    done = run(sys.executable, *SERVE, *options, cwd=tmp_path, check=False, timeout=PATIENCE)
    assert (done.returncode, "Without authentication" in done.stderr) == (2, True)


HOST = """
import pathlib, fastapi, uvicorn, ciel_server, support_server
agent = support_server.agent_in(pathlib.Path.cwd(), server={"drain_seconds": 60})
api = fastapi.FastAPI()
api.mount("/", ciel_server.app(agent))
uvicorn.run(api, port=0)
"""


@pytest.mark.parametrize("how", ["ciel serve", "mounted"])
def test_sigterm_lets_runs_finish_and_then_ends_the_streams(http, tmp_path, how):
    if how == "mounted":
        serving = process(tmp_path, "-c", HOST)
    else:
        serving = served_by_command(tmp_path, server={"drain_seconds": 60})
    with serving as server:
        desk = Desk(http, server.url, tmp_path)
        call, release = desk.gate()
        run_id = desk.ana.send(plan(call))
        with desk.ana.stream("/api/events?session_id=s") as events:
            server.terminate()
            until(lambda: desk.ana.request("GET", "/health").status_code == 503)
            desk.bob.post("/api/sessions/s/messages", 503, text="Too late.")
            release()
            turns = [data for name, data in events if name == "turn"]
        assert (turns[-1]["run_id"], turns[-1]["status"]) == (run_id, "done")
        assert server.wait(PATIENCE) == (0 if how == "ciel serve" else -15)
        assert "Traceback" not in server.log.read_text()


def test_what_a_stopped_server_leaves_goes_on_after_a_restart(http, tmp_path):
    with served_by_command(tmp_path) as server:
        desk = Desk(http, server.url, tmp_path, tenant="acme")
        call, release = desk.gate()
        waiting, approval = desk.ana.ask(refund_of())
        cut = desk.bob.send(plan(call))
        until(lambda: desk.effects("slow"))
        server.terminate()
        assert server.wait(PATIENCE) == 0
    release()
    decide = ["approvals", "approve", approval, "--tenant=acme", "--ledger=sqlite:///ciel.db"]
    run(sys.executable, "-m", "ciel_cli", *decide, "--by=mia", cwd=tmp_path)
    with served_by_command(tmp_path) as server:
        desk = Desk(http, server.url, tmp_path, tenant="acme")
        assert [effect["pid"] for effect in until(desk.effects)] == [server.pid]
        desk.ana.turn(waiting, "done")
        desk.bob.turn(cut, "interrupted")
        desk.bob.post(f"/api/runs/{cut}/resume", 202)
        desk.bob.turn(cut, "done")


def test_two_processes_on_postgresql_pay_once_and_see_each_others_work(http, tmp_path):
    with support_postgres.database() as url, contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(served_by_command(tmp_path, ledger={"url": url})) for _ in "ab"
        ]
        desks = [Desk(http, server.url, tmp_path, tenant="acme") for server in servers]
        for number in range(4):
            here, there = desks[number % 2], desks[1 - number % 2]
            run_id, approval = here.ana.ask(refund_of(order=f"A{number}"))
            path = f"/api/approvals/{approval}/approve"
            with (
                there.ana.stream("/ai-sdk/s/stream?wait=true") as events,
                ThreadPoolExecutor(8) as pool,
            ):
                list(pool.map(lambda desk, path=path: desk.manager.post(path), desks * 4))
                assert "refunded 49" in [data.get("output") for _, data in events]
            here.ana.turn(run_id, "done")
        assert [effect["order"] for effect in here.effects()] == ["A0", "A1", "A2", "A3"]
        assert here.auditor.get("/api/usage")["total"]["requests"] == 8
        assert here.ana.say("A NUL: \x00")["status"] == "done"

        run_id, approval = desks[0].ana.ask(refund_of(order="B"))
        servers[0].kill()
        desks[1].manager.post(f"/api/approvals/{approval}/approve")
        desks[1].ana.turn(run_id, "done")


def test_restore_is_refused_on_temporal(open_desk):
    with pytest.raises(ciel.ConfigError, match="restore="):
        open_desk(app={"restore": lambda stored: stored}, temporal={"address": "127.0.0.1:1"})


def test_a_message_gets_503_while_temporal_is_out_of_reach(open_desk):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        desk = open_desk(temporal={"address": f"127.0.0.1:{closed.getsockname()[1]}"})
        desk.ana.post("/api/sessions/s/messages", 503, text="Hi")


def test_on_temporal_the_workers_run_everything(open_desk, tmp_path):
    with support_temporal.server() as address:
        config = {"temporal": {"address": address, "attempts": 1}}
        desk = open_desk(**config)
        (tmp_path / "desk.py").write_text(
            "import pathlib, support_server\n"
            f"agent = support_server.agent_in(pathlib.Path.cwd(), **{config!r})\n"
        )
        with process(
            tmp_path, "-m", "ciel_cli", "worker", "--agent=desk:agent", ready="Serving"
        ) as worker:
            message = {"id": "1", "role": "user", "content": plan(refund_of())}
            body = {"threadId": "s", "runId": "r", "messages": [message]}
            (interrupt,) = desk.ana.chunks("/ag-ui", body)[-1]["outcome"]["interrupts"]
            with desk.ana.stream("/ag-ui?wait=true", body) as events:
                desk.manager.post(
                    f"/api/approvals/{interrupt['id']}/approve", arguments={"cents": 9}
                )
                assert any("refunded 9" in data.get("content", "") for _, data in events)
            assert [(e["pid"], e["roles"]) for e in desk.effects()] == [(worker.pid, ["customer"])]

            assert "db-password" not in str(desk.ana.say(plan(("crash", {}))))
            assert len(desk.ana.get("/api/sessions/s")["items"]) == 2

            call, release = desk.gate()
            run_id = desk.ana.send(plan(call))
            until(lambda: desk.effects("slow"))
            desk.ana.post(f"/api/runs/{run_id}/cancel", 204)
            assert desk.ana.turn(run_id, "interrupted")["error"]["code"] == "cancelled"
            release()
            desk.ana.post(f"/api/runs/{run_id}/resume", 202)
            desk.ana.turn(run_id, "done")
