"""The example application, installed from wheels outside the checkout."""

import os
import re
import shutil
import socket
import sqlite3
import subprocess
import time
from contextlib import closing, contextmanager

import pytest
from starlette.responses import JSONResponse
from starlette.routing import Route, Router

from support import ROOT, run
from support_server import Person, http_client, running
from support_waiting import until

pytestmark = pytest.mark.slow

EXAMPLE = ROOT / "examples/helpdesk"


@pytest.fixture(scope="module")
def programs(clean_environment):
    lines = (EXAMPLE / "requirements.txt").read_text("utf-8").replace("-e ", "").splitlines()
    wanted = [line.removeprefix("../../") for line in lines if not line.startswith("#")]
    wanted = [EXAMPLE / line if line.startswith("./") else line for line in wanted]
    return clean_environment(*wanted, "pytest", "mypy")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(EXAMPLE, tmp_path / "app", ignore=shutil.ignore_patterns("*.db*"))


def environment(**more):
    # Without bytecode, every start would compile the libraries again.
    return os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | more


@contextmanager
def demo(programs, folder, **variables):
    """Run what `make console` runs, and give its people. It ends as in a crash."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log, url = folder / f"{port}.log", f"http://127.0.0.1:{port}/assistant"
    with open(log, "w") as output, http_client() as http:
        server = subprocess.Popen(
            [programs / "python", "demo.py"],
            cwd=folder,
            env=environment(PORT=str(port), **variables),
            stdout=output,
            stderr=output,
        )
        try:
            while not is_listening(port):  # The first start may download the model.
                assert server.poll() is None, log.read_text()
                time.sleep(0.2)
            people = {}
            for shop, who, link in re.findall(r"(\w+) +(\w+) +(http\S+)", log.read_text()):
                people[shop, who] = Person(http, url, http.get(link).cookies["session"])
            yield people
        finally:
            server.kill()
            server.wait()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def query(folder, sql):
    with closing(sqlite3.connect(folder / "helpdesk.db")) as db, db:
        return db.execute(sql).fetchall()


def test_its_own_tests_and_types_pass(programs, folder):
    run(programs / "pytest", "-q", cwd=folder, env=environment())
    run(programs / "mypy", "--strict", "demo.py", "ciel-shipping/src", cwd=folder)


def test_the_suggested_prompts_work_on_the_local_model_across_a_crash(programs, folder):
    with demo(programs, folder, MODEL="local") as people:
        customer = people["acme", "customer"]
        assert (
            "delivered"
            in customer.say("What is the status of order 1042?", "a")["parts"][-1]["text"]
        )
        assert "11" in customer.say("How much is shipping for 3 kg?", "b")["parts"][-1]["text"]
        policy = customer.say("What is your policy on returns?", "d")
        assert "30 days" in policy["parts"][-1]["text"]
        waiting = customer.say("Please refund 49 dollars for order 1042.", "c")
        assert waiting["status"] == "waiting"
    with demo(programs, folder, MODEL="local") as people:
        manager = people["acme", "manager"]
        (request,) = manager.get("/api/approvals")["items"]
        manager.post(f"/api/approvals/{request['id']}/approve", arguments={"dollars": 20})
        until(lambda: query(folder, "select 1 from orders where refunded"))
    assert query(folder, "select shop, refunded from orders order by 1") == [
        ("acme", 20),
        ("globex", 0),
    ]


def test_each_shop_pays_with_its_own_key_also_for_triage(programs, folder):
    keys = []

    async def complete(request):
        keys.append(request.headers["authorization"].removeprefix("Bearer "))
        message = {"role": "assistant", "content": '{"team": "billing", "urgent": false}'}
        return JSONResponse({"choices": [{"message": message, "finish_reason": "stop"}]})

    with running(Router([Route("/chat/completions", complete, methods=["POST"])])) as url:
        vendor = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "operators-key"}
        with demo(programs, folder, MODEL="openai-compatible:gpt-4o-mini", **vendor) as people:
            query(folder, "update shops set model_key = 'acmes-key' where id = 'acme'")
            for shop in ("acme", "globex"):
                customer = people[shop, "customer"]
                customer.url = customer.url.removesuffix("/assistant")
                assert customer.post("/tickets", 201, text="Charged twice.")["team"] == "billing"
    assert keys[-2:] == ["acmes-key", "operators-key"]
