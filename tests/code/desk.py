"""An agent with one script. As a program, it resumes a run: desk.py FOLDER RUN WHEN."""

import json
import os
import signal
import sys
from pathlib import Path

import ciel
from ciel.testing import ScriptedProvider, tool_call
from ciel_ledger import Ledger

# Each value here would differ between two processes in ordinary Python.
SCRIPT = """
import datetime
names = {"ana", "bo", "cy", "di", "ed", "flo"}
async def greet(name):
    await write(what="note", detail=[names, hash(name), random.random(), datetime.datetime.now()])
await asyncio.gather(*[greet(name) for name in list(names - {"bo"})[:2]])
try:
    await refund(order=1)
except ToolError:
    await write(what="apology", detail=names)
await write(what="close", detail=names.pop())
"""


def build(folder, die_at=None):
    def effect(what):
        with Path(folder, "effects").open("a") as file:
            file.write(f"{what}\n")
        if die_at == f"during {what}":
            os.kill(os.getpid(), signal.SIGKILL)

    @ciel.tool
    def write(what: str, detail: object) -> None:
        effect(what)

    @ciel.tool(approval=True)
    def refund(order: int) -> None:
        effect("refund")

    class Killer:
        @ciel.hookimpl
        def ciel_middleware(self):
            async def middleware(call, proceed):
                if die_at == f"before {call.arguments.get('what')}":
                    os.kill(os.getpid(), signal.SIGKILL)
                return await proceed(call)

            return middleware

    def reply(request):
        return (
            "Done." if request.messages[-1].role == "tool" else tool_call("run_code", code=SCRIPT)
        )

    ledger = Ledger(f"sqlite:///{folder}/ciel.db")
    options = {"tools": [write, refund], "toolsets": ["code"], "plugins": [ledger, Killer()]}
    return ciel.Agent(provider=ScriptedProvider(*[reply] * 9), **options), ledger


if __name__ == "__main__":
    folder, run_id, when = sys.argv[1:]
    agent, ledger = build(folder, when)
    ledger.pending()
    print("ready", flush=True)
    sys.stdin.read()
    print(json.dumps(agent.resume(run_id).status))
