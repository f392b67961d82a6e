"""Servers and clients for the tests of ciel-bridges."""

import asyncio
import contextlib
import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

import ciel
import ciel_bridges
from support import ROOT, missing
from support_server import running as hosted  # noqa: F401  The tests import it from here.
from support_waiting import until

SERVERS = ROOT / "tests" / "bridges" / "servers"
SERVE = [sys.executable, "-m", "ciel_cli", "mcp", "serve"]
PROTOCOLS = {"2025-11-25": "legacy", "2026-07-28": "auto"}
PATIENCE = 60
UNRULY = ["-S", str(SERVERS / "unruly.py")]
HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}


def unruly_toolset(*flags, name="unruly", **options):
    return ciel_bridges.mcp_toolset(name, command=sys.executable, args=[*UNRULY, *flags], **options)


def unruly(*flags, **options):
    return ciel.Toolbox(toolsets=[unruly_toolset(*flags, **options)])


def journal():
    """Return what the unruly servers in the current folder have done."""
    return Path("journal").read_text().split() if Path("journal").exists() else []


class Verifier:
    """A plugin that brings a token verifier."""

    def __init__(self, verify):
        self.verify = verify

    @ciel.hookimpl
    def ciel_token_verifier(self):
        return self.verify


@contextlib.contextmanager
def served_by_command(*options, cwd):
    """Run `ciel mcp serve --http` on a free port, and give its address."""
    log = cwd / "server.log"
    command = [*SERVE, "--http", "--port", "0", *map(str, options)]
    with log.open("w") as file, subprocess.Popen(command, stderr=file, cwd=cwd) as server:
        try:
            until(lambda: "/mcp" in log.read_text() or server.poll() is not None)
            found = re.search(r"http://\S+", log.read_text())
            assert found, log.read_text()
            yield found[0]
        finally:
            server.terminate()


@contextlib.asynccontextmanager
async def connected(url, token=None, mode="auto"):
    """The SDK's client."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=PATIENCE, trust_env=False) as http,
        Client(streamable_http_client(url, http_client=http), mode=mode) as client,
    ):
        yield client


def is_running(pid):
    """A zombie that nobody has collected does not count."""
    try:
        os.kill(pid, 0)
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] != "Z"
    except ProcessLookupError:
        return False
    return True


# Each `in_…` function runs one agent once for each context, and its model makes the given calls.
# It returns, for each run, the names that the model was offered and the results that it read.
# An option that is a function gets the context, which by default is the tenant's id.


def _reading(attribute, options):
    def from_run(read):
        return lambda run: read(getattr(run, attribute))

    options = {"tenant_id": str, "user": "u"} | options
    return {name: from_run(given) if callable(given) else given for name, given in options.items()}


def need(package):
    if importlib.util.find_spec(package) is None:
        missing(f"{package} is not installed")


def in_pydantic_ai(toolbox, calls, contexts, **options):
    need("pydantic_ai")
    from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart(*call, f"c{n}") for n, call in enumerate(calls)])
        return ModelResponse([TextPart(" ".join(tool.name for tool in info.function_tools) or "-")])

    tools = ciel_bridges.for_pydantic_ai(toolbox, **_reading("deps", options))
    agent = Agent(FunctionModel(respond), toolsets=[tools])

    async def run(context):
        result = await agent.run("Go.", deps=context)
        return result.output.strip("-").split(), [
            part.content for part in result.all_messages()[2].parts
        ]

    return at_once(run, contexts)


def in_openai_agents(toolbox, calls, contexts, **options):
    need("agents")
    from agents import Agent, RunConfig, Runner
    from agents.testing import ScriptedModel, assistant_message, function_call

    agent = Agent(
        "a", tools=ciel_bridges.for_openai_agents(toolbox, **_reading("context", options))
    )

    async def run(context):
        step = [function_call(*call, call_id=f"c{n}") for n, call in enumerate(calls)]
        model = ScriptedModel([step, [assistant_message("Done.")]])
        config = RunConfig(
            model=model, tracing_disabled=True, tool_not_found_behavior="return_error_to_model"
        )
        await Runner.run(agent, "Go.", context=context, run_config=config)
        outputs = {item["call_id"]: item for item in model.last_call.input if "output" in item}
        read = [outputs[f"c{n}"]["output"] for n in range(len(calls))]
        return [tool.name for tool in model.last_call.tools], read

    return at_once(run, contexts)


def in_langchain(toolbox, calls, contexts, sync=False, **options):
    need("langchain")
    from langchain.agents import create_agent
    from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langchain_core.runnables import RunnableLambda
    from langchain_core.utils.function_calling import convert_to_openai_tool

    step = [{"name": name, "args": args, "id": f"c{n}"} for n, (name, args) in enumerate(calls)]

    class Model(GenericFakeChatModel):
        """LangChain's fake models cannot be given tools."""

        def bind_tools(self, tools, **_):
            names = " ".join(convert_to_openai_tool(tool)["function"]["name"] for tool in tools)
            return RunnableLambda(lambda messages: scripted(messages, names))

    def scripted(messages, names):
        reply = AIMessage(names) if len(messages) > 1 else AIMessage("", tool_calls=step)
        return GenericFakeChatModel(messages=iter([reply]))

    made = ciel_bridges.for_langchain(toolbox, **_reading("context", options))
    given = {"tools": made} if isinstance(made, list) else {"middleware": [made]}
    agent = create_agent(Model(messages=iter([])), **given)

    def outcome(state):
        *results, last = state["messages"][2:]
        assert all((r.status == "error") == r.text.startswith("Error") for r in results)
        return last.text.split(), [result.content for result in results]

    async def run(context):
        return outcome(await agent.ainvoke({"messages": "Go."}, context=context))

    if sync:
        return [outcome(agent.invoke({"messages": "Go."}, context=context)) for context in contexts]
    return at_once(run, contexts)


def in_langchain_sync(*arguments, **options):
    return in_langchain(*arguments, **options, sync=True)


def at_once(run, contexts):
    async def run_all():
        return await asyncio.gather(*map(run, contexts))

    return asyncio.run(run_all())


FRAMEWORKS = [in_pydantic_ai, in_openai_agents, in_langchain, in_langchain_sync]
