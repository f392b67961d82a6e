"""A toolset as anyone would write it. The tests install it in an environment of its own."""

import asyncio
import decimal
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Annotated

import pydantic

import ciel

print("importing")


class Settings(ciel.Settings):
    greeting: str = "hello"
    key: pydantic.SecretStr | None = None
    extra_tool: str = ""
    schema_of_extra: dict = pydantic.Field(default_factory=dict)

    @pydantic.field_validator("key")
    @classmethod
    def _check_key(cls, key):
        if key and key.get_secret_value().startswith("bad"):
            raise ValueError(f"{key.get_secret_value()} is revoked")
        return key


def discover(settings: Settings):
    if not settings.extra_tool:
        return []
    spec = ciel.runtime.ToolSpec(settings.extra_tool, "More.", settings.schema_of_extra)
    return [ciel.runtime.Tool(spec, lambda _: "extra", full_schema=dict)]


toolset = ciel.Toolset("stock", description="Stock.", settings=Settings, discover=discover)


def open_counter(ctx: ciel.Context):
    ctx.add_secret("resource-secret")
    yield []
    if os.path.isdir(os.environ.get("OUT", "")):
        Path(os.environ["OUT"], f"closed-{ctx.tenant_id}").touch()


@toolset.tool(read_only=True, retries=1)
def about(settings: Settings, ctx: ciel.Context, times: int = 1) -> dict:
    """Tell who is calling."""
    print("not a message")
    os.write(1, b"nor this\n")
    return {
        "greeting": settings.greeting * times,
        "key": settings.key and settings.key.get_secret_value(),
        "caller": [ctx.tenant_id, ctx.user, sorted(ctx.roles), ctx.session_id, ctx.metadata],
        "idempotency_key": ctx.idempotency_key,
        "input": sys.stdin.read(),
    }


@toolset.tool
async def count(seen: Annotated[list, ciel.Resource(open_counter)]):
    seen.append(1)
    return len(seen)


@toolset.tool
def draw(ctx: ciel.Context, steps: int = 2):
    for step in range(steps):
        ctx.progress(decimal.Decimal(step + 1), steps, "drawing")
    return {"picture": ciel.Media(b"\x89PNG" * 50_000, "image/png")}


@toolset.tool(approval=lambda call: call.arguments["cents"] > 100, targets=["to"])
def pay(cents: int, to: str = "ann"):
    return "paid"


@toolset.tool(available=lambda ctx: ctx.user == "ann", roles=["manager"])
def audit():
    return "audited"


@toolset.tool(idempotent=True, only_calls_tools=True)
def relay(name: str, ctx: ciel.Context):
    result = ctx.call(name, {})
    return [result.error_kind, result.text]


@toolset.tool
def fail(how: str):
    if how == "deferred":
        return ciel.Deferred({"job": 7})
    if how in ("denied", "approval_pending"):
        return ciel.ToolResult(error="no", error_kind=how, metadata={"decided_by": "me", "a": 1})
    errors = {"error": ciel.ToolError, "unavailable": ciel.ToolUnavailable, "bug": KeyError}
    raise errors[how]("it failed")


@toolset.tool
def whoami(token: Annotated[str, ciel.Connection("gitea")]):
    if token == "stale-token":
        raise ciel.TokenRejected
    return [token, len(token)]


@toolset.tool
async def wait(ctx: ciel.Context, seconds: float = 50):
    ctx.progress(0)
    await asyncio.sleep(seconds)
    return "waited"


def _beat(marker):
    subprocess.Popen(["sleep", marker])
    subprocess.Popen(["sleep", marker])


@toolset.tool(timeout=1)
async def spin(marker: str):
    _beat(marker)
    while True:
        pass


@toolset.tool
def linger(marker: str):
    _beat(marker)
    time.sleep(50)


@toolset.tool(approval=lambda call: os._exit(3))
def broken_rule():
    return "ran"


@toolset.tool
def crash():
    os.abort()


@toolset.tool
def flood(what: str, ctx: ciel.Context):
    if what == "output":
        for _ in range(50):
            print("x" * 100_000)
    elif what == "progress":
        for _ in range(1500):
            ctx.progress(1, 1)  # The worker thins all reports but those of the end.
    elif what == "threads":
        barrier = threading.Barrier(65, timeout=20)
        for _ in range(64):
            threading.Thread(target=barrier.wait).start()
        barrier.wait()
    elif what == "result":
        return "é" * 6_000_000
    elif what == "memory":
        return len(bytearray(500 * 2**20))
    elif what == "processes":
        for _ in range(20):
            subprocess.Popen(["sleep", "50"])
        time.sleep(50)
    return "done"


@toolset.tool
def write_to_pipe(head: str = "", body: str = "", times: int = 1, tail: str = "\n"):
    with open(4, "wb", closefd=False) as pipe:
        pipe.write((head + body * times + tail).encode())
    return "written"


@toolset.tool
def save(path: str):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("saved")


@toolset.tool
def look(paths: list[str], port: int = 0):
    """Report which of the test's own files and listeners are in reach."""
    found = {"variables": dict(os.environ), "read": [], "written": [], "connected": False}
    for path in paths:
        for mode, name in ("r", "read"), ("a", "written"):
            try:
                open(path, mode).close()
            except OSError:
                continue
            if mode == "r" or os.path.getsize(path):  # Under /tmp, it may make a file of its own.
                found[name].append(path)
    if port:
        try:
            socket.create_connection(("127.0.0.1", port), 5).close()
        except OSError:
            return found
        found["connected"] = True
    return found
