"""Ciel as users get it: installed outside the checkout, and run on a real model."""

import re
import shutil
import sys

import pytest

from support import ROOT, program, run

pytestmark = pytest.mark.slow

OWN_PROVIDER = """
import ciel
from ciel.runtime import ChatChoice, ChatMessage, ChatResponse

@ciel.tool
def who(ctx: ciel.Context): return ctx.tenant_id

class Mine:
    async def complete(self, request):
        last = request.messages[-1]
        calls = [{"id": "1", "name": "who", "arguments": {}}] if last.role == "user" else []
        message = ChatMessage("assistant", last.content, tool_calls=calls)
        return ChatResponse(choice=ChatChoice(message=message))

print(ciel.Agent(provider=Mine(), tools=[who]).run("Who?", tenant_id="acme").text)
try:
    from ciel.providers import OpenAICompatibleProvider
except ImportError as error:
    print(error)
try:
    from ciel.runtime.tools_builtins import register_builtin_tools
    register_builtin_tools(ciel.runtime.ToolRegistry())
except ciel.ConfigError as error:
    print(error)
"""


def output_of(python, script, folder):
    (folder / "script.py").write_text(script, "utf-8")
    return run(python, "script.py", cwd=folder).stdout


def assert_the_quickstart_runs(python, folder):
    shown = output_of(python, (ROOT / "examples/quickstart.py").read_text("utf-8"), folder)
    assert re.search(r"call +get_weather.*Lima.*\nresult .*21.*\nanswer .*21", shown), shown


def test_the_core_alone_runs_an_agent_and_says_what_else_to_install(clean_environment, tmp_path):
    python = clean_environment("ciel-core") / "python"
    answer, provider, builtins = output_of(python, OWN_PROVIDER, tmp_path).splitlines()
    assert answer == "acme"
    assert provider.endswith("pip install ./ciel-core './ciel-models[openai]'")
    assert builtins.endswith("./ciel-builtins")


def test_the_examples_run_from_built_wheels(clean_environment, tmp_path):
    python = clean_environment("ciel-core", "ciel-models[local]") / "python"
    assert_the_quickstart_runs(python, tmp_path)
    by_hand = output_of(python, (ROOT / "examples/lowlevel_agent.py").read_text("utf-8"), tmp_path)
    assert re.search(r"answer .*5,?555", by_hand)
    readme = re.search(r"(?s)```python no-run\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))
    assert "21" in output_of(python, readme[1], tmp_path)


def test_the_quickstart_runs_after_pip_installs_a_git_url(tmp_path):
    git, clone = program("git"), tmp_path / "ciel"
    unbuilt = shutil.ignore_patterns(
        ".git", ".*cache", ".tox", ".tools", ".venv", "__pycache__", "dist"
    )
    shutil.copytree(ROOT, clone, symlinks=True, ignore=unbuilt)
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "Copy"]):
        run(git, *command, cwd=clone)
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    wanted = f"ciel-framework[local] @ git+file://localhost{clone}"
    run(programs / "pip", "install", "--no-compile", wanted, cwd=tmp_path)
    shutil.rmtree(clone)
    assert_the_quickstart_runs(programs / "python", tmp_path)
    assert "builtins" in run(programs / "ciel", "toolsets", cwd=tmp_path).stdout


SERVED = """
import asyncio, re, httpx2, ciel, ciel_server
from ciel.testing import ScriptedProvider

config = {"ledger": {}, "mcp": {"tokens": [{"token": "0123456789abcdef", "user": "ana"}]}}
app = ciel_server.app(ciel.Agent(provider=ScriptedProvider("Hello."), config=config))

async def main():
    headers = {"Authorization": "Bearer 0123456789abcdef"}
    options = {"base_url": "http://localhost", "headers": headers}
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), **options) as client:
        message = {"id": "1", "role": "user", "content": "Hi."}
        await client.post("/ag-ui", json={"threadId": "s", "runId": "r", "messages": [message]})
        page = (await client.get("/chat?session=s")).text
        style = await client.get(re.search(r'href="([^"]+[.]css)"', page)[1])
        print("Hi." in page, style.status_code)

asyncio.run(main())
"""


def test_the_server_needs_neither_mcp_nor_temporal_nor_the_command(clean_environment, tmp_path):
    wanted = ("ciel-core", "ciel-ledger", "ciel-bridges", "ciel-server", "httpx2")
    assert output_of(clean_environment(*wanted) / "python", SERVED, tmp_path) == "True 200\n"


SCRIPTED_API = """
import ciel
from ciel_openapi import openapi_toolset

api = openapi_toolset("shop", spec="shop.yaml", base_url="https://shop.example")
with ciel.Toolbox(toolsets=[api, "code"]) as toolbox:
    print(toolbox.call("run_code", {"code": "await find_tools('orders')"}).text)
"""


def test_code_mode_and_openapi_declare_all_that_they_need(clean_environment, tmp_path):
    spec = "openapi: 3.1.0\npaths: {/orders: {get: {operationId: list_orders}}}"
    (tmp_path / "shop.yaml").write_text(spec, "utf-8")
    programs = clean_environment("ciel-core", "ciel-http", "ciel-openapi", "ciel-code")
    assert "async def list_orders(" in output_of(programs / "python", SCRIPTED_API, tmp_path)
